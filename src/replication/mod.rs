//! The ISR protocol for one replica of one partition, as a pure state machine.
//!
//! Events and the current time go in, and [`Effect`]s come out. This module has no clock, randomness or I/O, and no
//! other module makes a decision of the protocol. Time decides only when a replica sends a request. Safety never
//! depends on time.

mod backoff;
mod copying;
mod follower;
mod isr;
mod leader;
mod link;
mod messages;
mod pacing;
mod produce;
mod reads;
mod repair;
mod shard_health;
mod stalls;
mod timeline;
mod tombstones;
mod transactions;

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_config::{ClusterSettings, TopicSettings};
use abreast_record::{NodeId, Offset};
use abreast_storage::{LogMetadata, ProducerStates, Progress, RecoveredLog};
pub(crate) use backoff::Backoff;
pub use copying::{COPIED_PRODUCER, CopiedBatches, abort_marker};
pub use link::{KEEP_ALIVE_INTERVAL, LinkMonitor};
pub use messages::{
    Effect, HandOverReason, LinkId, LogReport, Peer, Proposal, ReadRequest, RemovalReason, ReplicaRequest, Route,
    TrafficClass,
};
pub use produce::{Acks, Write};
pub use reads::IsolationLevel;
pub use shard_health::ShardHealth;
pub use transactions::{TransactionContext, TransactionVersion, Verification, Verified};

use self::follower::FollowerState;
use self::leader::LeaderState;
use self::repair::RepairState;
use crate::metadata::{FeatureLevel, Nodes, PartitionState};

/// The cluster and topic settings that the protocol depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub lag_timeout: Duration,
    pub stall_timeout: Option<Duration>,
    /// Only synced records count as stored (`flush.messages=1`).
    pub strict: bool,
    pub max_batch_bytes: usize,
    pub needs_keys: bool,
    /// Decides which requests the replica may send to the controller.
    pub level: FeatureLevel,
    /// Only the mirror appends to the partition.
    pub is_mirrored: bool,
}

impl Policy {
    pub fn new(cluster: &ClusterSettings, topic: &TopicSettings, level: FeatureLevel) -> Policy {
        Policy {
            lag_timeout: cluster.lag_timeout,
            stall_timeout: topic.stall_timeout,
            strict: topic.flush_records == 1,
            max_batch_bytes: topic.max_batch_bytes,
            needs_keys: topic.cleanup.compact,
            level,
            is_mirrored: false,
        }
    }
}

/// The newest metadata that a replica has about its partition.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub state: Arc<PartitionState>,
    pub nodes: Arc<Nodes>,
    pub policy: Policy,
}

/// The part that a replica plays in its partition, with the state that only this part needs.
enum Role<W> {
    /// The partition has no leader, or this replica must first repair or truncate its log.
    Idle,
    Leader(Box<LeaderState<W>>),
    Follower(FollowerState),
}

/// The state that a replica has in every role.
struct LocalReplica<W> {
    me: NodeId,
    shard_health: Rc<ShardHealth>,
    assignment: Assignment,
    /// Covers every batch that the replica has accepted, including batches that are not written yet.
    log: LogMetadata,
    /// The progress that the log last reported.
    disk: Progress,
    truncations_requested: u64,
    high_watermark: Offset,
    /// The generation of the last cursor that this replica opened as a follower.
    generation: u64,
    /// The number of the last [`Verification`].
    verifications: u64,
    effects: Vec<Effect<W>>,
}

impl<W> LocalReplica<W> {
    fn state(&self) -> &PartitionState {
        &self.assignment.state
    }

    fn is_truncating(&self) -> bool {
        self.disk.truncations < self.truncations_requested
    }

    /// The offset up to which this replica counts as storing the log.
    fn stored_end(&self) -> Offset {
        if self.assignment.policy.strict || self.disk.strict || self.is_being_added() {
            self.disk.synced
        } else {
            self.disk.written
        }
    }

    /// Whether a move is adding this replica. The old replicas are deleted once it has joined the ISR, and they synced
    /// most of their records long ago. To keep those records as durable as before, a new replica counts only synced
    /// records until it has joined.
    fn is_being_added(&self) -> bool {
        self.state().is_being_added(self.me)
    }

    /// Empties a compacted log when a move begins to add this replica. Call it only before the replica has acked
    /// anything in that move.
    ///
    /// The log may be left from an earlier time when this node was a replica. Tombstones may have been removed since
    /// then without waiting for this log, so its records could bring deleted keys back.
    fn discard_stale_log(&mut self) {
        let is_stale =
            self.is_being_added() && !self.state().is_election_candidate(self.me) && self.log.end > Offset(0);
        if is_stale && self.assignment.policy.needs_keys {
            self.reset(Offset(0), ProducerStates::default());
        }
    }

    fn truncate(&mut self, end: Offset) {
        self.log.truncate(end);
        self.high_watermark = self.high_watermark.clamp(self.log.start, self.log.end);
        self.truncations_requested += 1;
        self.effects.push(Effect::Truncate(end));
    }

    fn reset(&mut self, start: Offset, producers: ProducerStates) {
        self.log = LogMetadata::resuming_at(start, producers.clone());
        self.high_watermark = start;
        self.truncations_requested += 1;
        self.effects.push(Effect::Reset(start, producers));
    }

    fn advance_start(&mut self, start: Offset) {
        let start = start.min(self.high_watermark);
        if start > self.log.start && !self.is_truncating() {
            self.log.advance_start(start);
            self.effects.push(Effect::AdvanceStart(start));
        }
    }
}

/// The replication protocol of one replica: as leader, as follower, or idle. `W` represents a producer that waits for
/// its response.
///
/// It owns the role, the high watermark, the metadata of the log, the leader's view of its followers, and the waiting
/// producers. It owns no records, files, sockets or timers. It shares one [`ShardHealth`] with the other replicas of
/// its shard.
///
/// Create it with [`new`](Self::new) from a recovered log. Pass each event to the matching `on_*` method, with a time
/// that never goes back. After `new`, and after every other call that takes `&mut self`:
///
/// 1. If [`route`](Self::route) has changed, switch to the link of the new route. Call
///    [`on_link_opened`](Self::on_link_opened) each time that link connects.
/// 2. Call [`take_effects`](Self::take_effects), and carry out the effects in order. Report the log's progress with
///    [`on_disk`](Self::on_disk), and the result of each read with [`on_read`](Self::on_read).
/// 3. Set a timer for [`deadline`](Self::deadline), which calls [`on_timer`](Self::on_timer). An early call is
///    harmless.
///
/// Last, call [`stop`](Self::stop), and carry out its effects too, so that every waiting producer gets a response.
pub struct Replica<W> {
    local: LocalReplica<W>,
    role: Role<W>,
    repair: RepairState,
}

impl<W> Replica<W> {
    pub fn new(
        now: Instant,
        me: NodeId,
        shard_health: Rc<ShardHealth>,
        recovered: RecoveredLog,
        assignment: Assignment,
    ) -> Replica<W> {
        let end = recovered.log_metadata.end;
        let mut local = LocalReplica {
            me,
            shard_health,
            assignment,
            log: recovered.log_metadata,
            disk: Progress { truncations: 0, written: end, synced: end, strict: recovered.strict },
            truncations_requested: 0,
            high_watermark: recovered.high_watermark,
            generation: 0,
            verifications: 0,
            effects: Vec::new(),
        };
        local.discard_stale_log();
        let mut replica =
            Replica { local, role: Role::Idle, repair: RepairState::new(recovered.damage, recovered.known_damage) };
        replica.update_role(now);
        replica
    }

    pub fn take_effects(&mut self, into: &mut Vec<Effect<W>>) {
        into.append(&mut self.local.effects);
    }

    /// When [`on_timer`](Self::on_timer) next has something to do. An idle, healthy partition has no deadline.
    pub fn deadline(&self) -> Option<Instant> {
        let role_deadline = match &self.role {
            Role::Idle => None,
            Role::Leader(leader_state) => leader_state.deadline(&self.local),
            Role::Follower(follower_state) => follower_state.deadline(),
        };
        role_deadline.into_iter().chain(self.repair.deadline()).min()
    }

    pub fn on_timer(&mut self, now: Instant) {
        match &mut self.role {
            Role::Idle => {}
            Role::Leader(leader_state) => leader_state.on_timer(&mut self.local, now),
            Role::Follower(follower_state) => follower_state.on_timer(&mut self.local, now),
        }
        self.repair.update(&mut self.local, now);
    }

    pub fn on_assignment(&mut self, now: Instant, assignment: Assignment) {
        let old = self.local.state();
        if assignment.state.partition_epoch < old.partition_epoch {
            return;
        }
        let since = |state: &PartitionState| state.moving.as_ref().map(|moving| moving.since);
        let is_another_move = since(old) != since(&assignment.state);
        if old.isr.iter().any(|member| !assignment.state.isr.contains(member)) {
            self.local.effects.push(Effect::Sync);
        }
        self.local.assignment = assignment;
        if is_another_move {
            self.local.discard_stale_log();
        }
        self.update_role(now);
    }

    pub fn on_disk(&mut self, now: Instant, progress: Progress) {
        let local = &mut self.local;
        if progress.truncations < local.truncations_requested {
            return;
        }
        let finished_truncation = local.is_truncating();
        local.disk = progress;
        if finished_truncation {
            // A truncation to an offset inside a batch removes that whole batch.
            local.log.truncate(progress.written);
            local.high_watermark = local.high_watermark.clamp(local.log.start, local.log.end);
            return self.update_role(now);
        }
        match &mut self.role {
            Role::Idle => {}
            Role::Leader(leader_state) => leader_state.advance(local, now),
            Role::Follower(follower_state) => follower_state.on_written(local),
        }
    }

    pub fn on_damage(&mut self, now: Instant, damage: abreast_storage::Damage) {
        self.repair.on_damage(damage, self.local.is_truncating());
        self.update_role(now);
    }

    /// Deletes the committed records below `start`. Only a leader does this: a follower takes its start offset from the
    /// leader.
    pub fn on_retention(&mut self, now: Instant, start: Offset) {
        if let Role::Leader(leader_state) = &mut self.role {
            self.local.advance_start(start);
            leader_state.advance(&mut self.local, now);
            self.repair.update(&mut self.local, now);
        }
    }

    /// Takes the role that the assignment gives this replica, if the state of the log allows that.
    fn update_role(&mut self, now: Instant) {
        let local = &mut self.local;
        let truncations_before = local.truncations_requested;
        self.repair.update(local, now);
        let leader = local
            .state()
            .leader
            .filter(|_| self.repair.can_serve() && local.truncations_requested == truncations_before);
        self.role = match (std::mem::replace(&mut self.role, Role::Idle), leader) {
            (Role::Leader(mut leader_state), Some(leader)) if leader == local.me => {
                leader_state.on_assignment(local, now);
                Role::Leader(leader_state)
            }
            (Role::Follower(mut follower_state), Some(leader)) if follower_state.continues(local, leader) => {
                follower_state.on_assignment(local);
                Role::Follower(follower_state)
            }
            (old, leader) => {
                if let Role::Leader(leader_state) = old {
                    leader_state.step_down(local);
                }
                match leader {
                    Some(leader) if leader != local.me => Role::Follower(FollowerState::begin(local, leader)),
                    Some(_) if !local.is_truncating() => Role::Leader(Box::new(LeaderState::begin(local, now))),
                    _ => Role::Idle,
                }
            }
        };
        if !self.local.assignment.policy.is_mirrored {
            self.abort_copied_transactions(now);
        }
    }

    /// Gives up the replica's role, and responds to every waiting producer.
    pub fn stop(&mut self) {
        if let Role::Leader(leader_state) = std::mem::replace(&mut self.role, Role::Idle) {
            leader_state.step_down(&mut self.local);
        }
    }

    pub fn is_leader(&self) -> bool {
        matches!(self.role, Role::Leader(_))
    }

    /// The route to the leader, or `None` if this replica is not a follower.
    pub fn route(&self) -> Option<Route> {
        if let Role::Follower(follower_state) = &self.role { Some(follower_state.route) } else { None }
    }

    pub fn assignment(&self) -> &Assignment {
        &self.local.assignment
    }

    pub fn log_metadata(&self) -> &LogMetadata {
        &self.local.log
    }

    /// The offset up to which this replica counts as storing the log.
    pub fn stored_end(&self) -> Offset {
        self.local.stored_end()
    }

    /// On a leader, how many records each follower is behind. A follower that has not fetched in this epoch is left
    /// out.
    pub fn lags(&self) -> Vec<(NodeId, u64)> {
        let Role::Leader(leader_state) = &self.role else { return Vec::new() };
        let lag = |follower: &leader::FollowerProgress| {
            Some((follower.node, self.local.log.end.past(follower.stored_end(&self.local)?)))
        };
        leader_state.followers.iter().filter_map(lag).collect()
    }

    /// Forgets the idempotent producers whose last batch is committed and ends at or before `offset`.
    pub fn expire_producers(&mut self, offset: Offset) {
        let offset = offset.min(self.local.high_watermark);
        if self.local.log.producers.expire(offset) {
            self.local.effects.push(Effect::ExpireProducers(offset));
        }
    }

    pub fn high_watermark(&self) -> Offset {
        self.local.high_watermark
    }
}
