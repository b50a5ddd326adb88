//! The ISR protocol for one replica of one partition, as a pure state machine.
//!
//! Events and the time go in, and [`Effect`]s come out. There is no clock, randomness or I/O here, and no protocol
//! decision anywhere else. Time only ever decides when to ask for something, never what is safe.

mod backoff;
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

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_config::{ClusterSettings, TopicSettings};
use abreast_record::{NodeId, Offset};
use abreast_storage::{LogMetadata, ProducerStates, Progress, RecoveredLog};
pub(crate) use backoff::Backoff;
pub use link::{KEEP_ALIVE_INTERVAL, LinkMonitor};
pub use messages::{
    Departure, Effect, Lane, LinkId, LogReport, Peer, Proposal, ReadOrder, ReplicaRequest, Route, Unfit,
};
pub use produce::{Acks, Write};
pub use shard_health::ShardHealth;

use self::follower::Following;
use self::leader::Leading;
use self::repair::RepairState;
use crate::metadata::{Nodes, PartitionState};

/// The settings that the rules depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub lag_timeout: Duration,
    pub stall_timeout: Option<Duration>,
    /// Only synced records count (`flush.messages=1`).
    pub strict: bool,
    pub max_batch_bytes: usize,
    pub needs_keys: bool,
}

impl Policy {
    pub fn new(cluster: &ClusterSettings, topic: &TopicSettings) -> Policy {
        Policy {
            lag_timeout: cluster.lag_timeout,
            stall_timeout: topic.stall_timeout,
            strict: topic.flush_records == 1,
            max_batch_bytes: topic.max_batch_bytes,
            needs_keys: topic.cleanup.compact,
        }
    }
}

/// What the controller has last been seen to say about the partition.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub state: Arc<PartitionState>,
    pub nodes: Arc<Nodes>,
    pub policy: Policy,
}

enum Role<W> {
    /// There is no leader, or this replica cannot take its part yet.
    Idle,
    Leader(Box<Leading<W>>),
    Follower(Following),
}

/// What a replica has in any role.
struct Local<W> {
    me: NodeId,
    shard_health: Rc<ShardHealth>,
    assignment: Assignment,
    /// Of all that has been accepted, written or not.
    log: LogMetadata,
    disk: Progress,
    truncations_requested: u64,
    high_watermark: Offset,
    generation: u64,
    effects: Vec<Effect<W>>,
}

impl<W> Local<W> {
    fn state(&self) -> &PartitionState {
        &self.assignment.state
    }

    fn is_truncating(&self) -> bool {
        self.disk.truncations < self.truncations_requested
    }

    /// How far this replica may be counted as holding the log.
    fn held(&self) -> Offset {
        if self.assignment.policy.strict || self.disk.strict || self.is_being_added() {
            self.disk.synced
        } else {
            self.disk.written
        }
    }

    /// Once it has joined, the old replicas are deleted. Records that were long on their disks must by then be on its
    /// own, so until then it counts only what is synced.
    fn is_being_added(&self) -> bool {
        self.state().is_being_added(self.me)
    }

    /// For a replica that has acked nothing in its part as a newcomer. What it holds may be from before it was last
    /// dropped, and tombstones have since expired without waiting for it.
    fn forget_former_life(&mut self) {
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
        (self.log, self.high_watermark) = (LogMetadata::resuming_at(start, producers.clone()), start);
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

/// `W` stands for a producer that is waiting for an answer.
pub struct Replica<W> {
    local: Local<W>,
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
        let mut local = Local {
            me,
            shard_health,
            assignment,
            log: recovered.log_metadata,
            disk: Progress { truncations: 0, written: end, synced: end, strict: recovered.strict },
            truncations_requested: 0,
            high_watermark: recovered.high_watermark,
            generation: 0,
            effects: Vec::new(),
        };
        local.forget_former_life();
        let mut replica =
            Replica { local, role: Role::Idle, repair: RepairState::new(recovered.damage, recovered.known_damage) };
        replica.settle(now);
        replica
    }

    pub fn take_effects(&mut self, into: &mut Vec<Effect<W>>) {
        into.append(&mut self.local.effects);
    }

    /// When [`on_timer`](Self::on_timer) next has something to do. An idle, healthy partition has no deadline.
    pub fn deadline(&self) -> Option<Instant> {
        let of_role = match &self.role {
            Role::Idle => None,
            Role::Leader(leading) => leading.deadline(&self.local),
            Role::Follower(following) => following.deadline(),
        };
        of_role.into_iter().chain(self.repair.deadline()).min()
    }

    pub fn on_timer(&mut self, now: Instant) {
        match &mut self.role {
            Role::Idle => {}
            Role::Leader(leading) => leading.on_timer(&mut self.local, now),
            Role::Follower(following) => following.on_timer(&mut self.local, now),
        }
        self.repair.review(&mut self.local, now);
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
            self.local.forget_former_life();
        }
        self.settle(now);
    }

    pub fn on_disk(&mut self, now: Instant, progress: Progress) {
        let local = &mut self.local;
        if progress.truncations < local.truncations_requested {
            return;
        }
        let finished_cut = local.is_truncating();
        local.disk = progress;
        if finished_cut {
            // A cut that was asked for in the middle of a batch lands at that batch's beginning.
            local.log.truncate(progress.written);
            local.high_watermark = local.high_watermark.clamp(local.log.start, local.log.end);
            return self.settle(now);
        }
        match &mut self.role {
            Role::Idle => {}
            Role::Leader(leading) => leading.advance(local, now),
            Role::Follower(following) => following.on_written(local),
        }
    }

    pub fn on_damage(&mut self, now: Instant, damage: abreast_storage::Damage) {
        self.repair.on_damage(damage, self.local.is_truncating());
        self.settle(now);
    }

    /// Deletes records below `start`, as far as they are committed. Followers take their start from the leader.
    pub fn on_retention(&mut self, now: Instant, start: Offset) {
        if let Role::Leader(leading) = &mut self.role {
            self.local.advance_start(start);
            leading.advance(&mut self.local, now);
            self.repair.review(&mut self.local, now);
        }
    }

    /// Brings the role into line with the assignment.
    fn settle(&mut self, now: Instant) {
        let local = &mut self.local;
        let cuts_before = local.truncations_requested;
        self.repair.review(local, now);
        let leader =
            local.state().leader.filter(|_| self.repair.can_serve() && local.truncations_requested == cuts_before);
        self.role = match (std::mem::replace(&mut self.role, Role::Idle), leader) {
            (Role::Leader(mut leading), Some(leader)) if leader == local.me => {
                leading.on_assignment(local, now);
                Role::Leader(leading)
            }
            (Role::Follower(mut following), Some(leader)) if following.continues(local, leader) => {
                following.on_assignment(local);
                Role::Follower(following)
            }
            (old, leader) => {
                if let Role::Leader(leading) = old {
                    leading.step_down(local);
                }
                match leader {
                    Some(leader) if leader != local.me => Role::Follower(Following::begin(local, leader)),
                    Some(_) if !local.is_truncating() => Role::Leader(Box::new(Leading::begin(local, now))),
                    _ => Role::Idle,
                }
            }
        };
    }

    /// Gives up its role, and answers every producer that is waiting.
    pub fn stop(&mut self) {
        if let Role::Leader(leading) = std::mem::replace(&mut self.role, Role::Idle) {
            leading.step_down(&mut self.local);
        }
    }

    pub fn is_leader(&self) -> bool {
        matches!(self.role, Role::Leader(_))
    }

    /// Where this replica's fetches go, if it follows.
    pub fn route(&self) -> Option<Route> {
        if let Role::Follower(following) = &self.role { Some(following.route) } else { None }
    }

    pub fn assignment(&self) -> &Assignment {
        &self.local.assignment
    }

    pub fn log_metadata(&self) -> &LogMetadata {
        &self.local.log
    }

    /// How far this replica counts as holding the log.
    pub fn held(&self) -> Offset {
        self.local.held()
    }

    /// If it leads, how many records each follower that it has heard is behind.
    pub fn lags(&self) -> Vec<(NodeId, u64)> {
        let Role::Leader(leading) = &self.role else { return Vec::new() };
        let lag =
            |follower: &leader::Follower| Some((follower.node, self.local.log.end.past(follower.held(&self.local)?)));
        leading.followers.iter().filter_map(lag).collect()
    }

    pub fn high_watermark(&self) -> Offset {
        self.local.high_watermark
    }
}
