//! The follower's side of fetching.
//!
//! A follower truncates its log only where the current leader says that the two logs diverge, and never to its own high
//! watermark. It fetches again only after the truncation is durable. It ignores replies on any cursor but the newest.
//! Before it removes records that it knows to be committed, it makes sure that the loss is in the cluster's events.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use abreast_net::peer::{Ack, Cursor, FollowerMessage, LeaderMessage, Position};
use abreast_record::{NodeId, Offset};
use abreast_storage::{Batch, ProducerStates};

use super::{Backoff, Effect, LocalReplica, Replica, ReplicaRequest, Role, Route, TrafficClass};
use crate::metadata::FeatureLevel;

/// How many bytes of one partition may be sent to a follower and not yet be written there.
const WINDOW_BYTES: u64 = 4 << 20;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(5);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

/// The state of a follower under one leader in one leader epoch. It owns the current cursor.
pub(super) struct FollowerState {
    pub route: Route,
    cursor: Cursor,
    phase: Phase,
    /// `None` until a fetch fails, and again once one succeeds.
    retry: Option<Backoff>,
    /// Nothing has been appended since the log was reset. Only then may a batch begin before the log's start offset.
    just_reset: bool,
    /// The offset up to which every replica is compacted, as the leader last reported it.
    all_cleaned: Offset,
}

/// What a follower is doing or waiting for.
enum Phase {
    /// The follower waits for a truncation or reset to become durable.
    Truncating,
    /// A fetch has failed, and the follower fetches again at this time.
    WaitingUntil(Instant),
    Fetching(OpenCursor),
}

/// The follower's end of an open cursor.
#[derive(Default)]
struct OpenCursor {
    has_reply: bool,
    received_bytes: u64,
    /// For each batch that is not written yet: its end offset, and the value of `received_bytes` after it.
    unwritten: VecDeque<(Offset, u64)>,
    written_bytes: u64,
    acked: Ack,
    leader_high_watermark: Offset,
    leader_start: Offset,
}

fn route_to<W>(local: &LocalReplica<W>, leader: NodeId) -> Route {
    let epoch = local.assignment.nodes.get(&leader).map(|node| node.epoch).unwrap_or_default();
    let class = match local.state().isr.contains(&local.me) {
        true => TrafficClass::InSync,
        false if local.is_being_added() => TrafficClass::Move,
        false => TrafficClass::CatchUp,
    };
    Route { leader, epoch, class }
}

impl OpenCursor {
    fn ack<W>(&self, local: &LocalReplica<W>) -> Ack {
        Ack {
            written: local.stored_end(),
            synced: local.disk.synced,
            start: local.log.start,
            grant: self.written_bytes + WINDOW_BYTES,
        }
    }
}

impl FollowerState {
    pub fn begin<W>(local: &mut LocalReplica<W>, leader: NodeId) -> FollowerState {
        // Removes an epoch that this replica began as leader and in which it wrote nothing.
        local.log.truncate(local.log.end);
        let cursor = Cursor { leader_epoch: local.state().leader_epoch, generation: local.generation };
        let route = route_to(local, leader);
        let mut follower_state = FollowerState {
            route,
            cursor,
            phase: Phase::Truncating,
            retry: None,
            just_reset: false,
            all_cleaned: Offset(0),
        };
        follower_state.fetch(local);
        follower_state
    }

    /// Whether this state is still valid under `leader`. A new epoch needs a new state, even if the leader is the same
    /// node.
    pub fn continues<W>(&self, local: &LocalReplica<W>, leader: NodeId) -> bool {
        (self.route.leader, self.cursor.leader_epoch) == (leader, local.state().leader_epoch)
    }

    pub fn on_assignment<W>(&mut self, local: &mut LocalReplica<W>) {
        let route = route_to(local, self.route.leader);
        if std::mem::replace(&mut self.route, route) != route || matches!(self.phase, Phase::Truncating) {
            self.fetch(local);
        } else {
            self.acknowledge(local, true);
        }
    }

    /// Whether the leader has found this log to be a prefix of its own.
    pub fn is_reconciled(&self) -> bool {
        matches!(&self.phase, Phase::Fetching(fetching) if fetching.has_reply)
    }

    /// Reports to the leader how far this log is compacted, and returns the leader's last report for all replicas.
    pub fn share_cleaned<W>(&self, local: &mut LocalReplica<W>, cleaned: Offset) -> Offset {
        if self.is_reconciled() {
            let message = FollowerMessage::Cleaned(cleaned);
            local.effects.push(Effect::ToLeader { route: self.route, cursor: self.cursor, message });
        }
        self.all_cleaned
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Phase::WaitingUntil(until) = self.phase { Some(until) } else { None }
    }

    pub fn on_timer<W>(&mut self, local: &mut LocalReplica<W>, now: Instant) {
        if self.deadline().is_some_and(|until| now >= until) {
            self.fetch(local);
        }
    }

    pub fn on_written<W>(&mut self, local: &mut LocalReplica<W>) {
        self.acknowledge(local, false);
    }

    /// Opens a new cursor, unless a truncation has to finish first.
    fn fetch<W>(&mut self, local: &mut LocalReplica<W>) {
        if local.is_truncating() {
            self.phase = Phase::Truncating;
            return;
        }
        local.generation += 1;
        self.cursor.generation = local.generation;
        let mut fetching = OpenCursor::default();
        fetching.acked = fetching.ack(local);
        let position =
            Position { offset: local.log.end, last_epoch: local.log.last_epoch(), restarted: self.just_reset };
        let message = FollowerMessage::Fetch { position, ack: fetching.acked };
        local.effects.push(Effect::ToLeader { route: self.route, cursor: self.cursor, message });
        self.phase = Phase::Fetching(fetching);
    }

    fn retry_later(&mut self, now: Instant) {
        let retry = self.retry.get_or_insert_with(|| Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY));
        self.phase = Phase::WaitingUntil(now + retry.next_delay());
    }

    /// Sends an ack if there is progress that the leader needs. A sync alone is such progress only under the strict
    /// policy, or with `report_sync`, which is for when the policy may just have changed.
    fn acknowledge<W>(&mut self, local: &mut LocalReplica<W>, report_sync: bool) {
        let Phase::Fetching(fetching) = &mut self.phase else { return };
        while let Some((_, bytes)) = fetching.unwritten.pop_front_if(|&mut (end, _)| end <= local.disk.written) {
            fetching.written_bytes = bytes;
        }
        local.high_watermark = local.high_watermark.max(fetching.leader_high_watermark.min(local.disk.written));
        local.advance_start(fetching.leader_start);
        let written = local.disk.written;
        let synced = local.disk.synced;
        if local.is_being_added() && synced < written && written >= fetching.leader_high_watermark {
            local.effects.push(Effect::Sync);
        }
        let ack = fetching.ack(local);
        let acked = fetching.acked;
        let sync_counts = report_sync || local.assignment.policy.strict;
        if ack.written > acked.written
            || ack.start > acked.start
            || ack.grant >= acked.grant + WINDOW_BYTES / 4
            || (sync_counts && ack.synced > acked.synced)
        {
            fetching.acked = ack;
            local.effects.push(Effect::ToLeader {
                route: self.route,
                cursor: self.cursor,
                message: FollowerMessage::Ack(ack),
            });
        }
    }

    fn on_leader<W>(&mut self, local: &mut LocalReplica<W>, now: Instant, message: LeaderMessage, batches: Vec<Batch>) {
        match message {
            LeaderMessage::NotLeader => self.retry_later(now),
            LeaderMessage::AllCleaned(offset) => self.all_cleaned = offset,
            LeaderMessage::Restart { log_start } => {
                if self.prepare_to_remove(local, now, log_start) {
                    local.reset(log_start, ProducerStates::from_batches(&batches));
                    self.just_reset = true;
                }
            }
            LeaderMessage::Diverged { epoch, end } => {
                let own_end = local.log.epochs.end_of(epoch, local.log.end).map_or(local.log.start, |own| own.end);
                if self.prepare_to_remove(local, now, end.min(own_end)) {
                    local.truncate(end.min(own_end));
                }
            }
            // This is a duplicate of an earlier reply.
            LeaderMessage::Records { from, .. } if from < local.log.end => {}
            LeaderMessage::Records { from, .. } if from > local.log.end => self.fetch(local),
            LeaderMessage::Records { high_watermark, log_start, .. } => {
                for batch in batches {
                    if !self.accept(local, now, batch) {
                        return;
                    }
                }
                let Phase::Fetching(fetching) = &mut self.phase else { return };
                fetching.leader_high_watermark = fetching.leader_high_watermark.max(high_watermark);
                fetching.has_reply = true;
                fetching.leader_start = fetching.leader_start.max(log_start);
                self.retry = None;
                self.acknowledge(local, false);
            }
        }
    }

    /// Returns whether the records from `from` on may be removed now, which the caller must then do.
    ///
    /// If some of them are committed and no election has reported a loss since, the leader has lost data without anybody
    /// noticing. The follower then tells the controller, and fetches again later.
    fn prepare_to_remove<W>(&mut self, local: &mut LocalReplica<W>, now: Instant, from: Offset) -> bool {
        let offsets = from..local.high_watermark;
        if !offsets.is_empty() {
            let leader_epoch = self.cursor.leader_epoch;
            let written_in = local.log.epochs.at(Offset(offsets.end.0 - 1));
            let reported_in = local.state().possible_loss_epoch;
            let is_reported = reported_in > written_in || reported_in == Some(leader_epoch);
            if !is_reported && local.assignment.policy.level >= FeatureLevel(2) {
                local.effects.push(Effect::ToController(ReplicaRequest::LeaderLacks { leader_epoch, offsets }));
                self.retry_later(now);
                return false;
            }
            local.effects.push(Effect::LoseCommitted(offsets));
        }
        self.phase = Phase::Truncating;
        true
    }

    /// Appends the batch if it can continue the log. Otherwise abandons the cursor, and returns false.
    fn accept<W>(&mut self, local: &mut LocalReplica<W>, now: Instant, batch: Batch) -> bool {
        let header = &batch.header;
        let log_metadata = &local.log;
        let in_range = header.end_offset() > log_metadata.end && header.end_offset() <= Offset(i64::MAX as u64);
        // A deposed leader may be sending from a log that it has since refilled from the new leader.
        let plausible = in_range && header.leader_epoch <= self.cursor.leader_epoch;
        let follows =
            header.base_offset >= log_metadata.end && Some(header.leader_epoch) >= log_metadata.epochs.latest();
        match &mut self.phase {
            Phase::Fetching(fetching) if plausible && (follows || self.just_reset) => {
                fetching.received_bytes += batch.bytes.len() as u64;
                fetching.unwritten.push_back((header.end_offset(), fetching.received_bytes));
                self.just_reset = false;
                local.log.record(header);
                local.effects.push(Effect::Append(batch));
                return true;
            }
            _ => self.retry_later(now),
        }
        false
    }
}

impl<W> Replica<W> {
    pub fn on_leader(&mut self, now: Instant, cursor: Cursor, message: LeaderMessage, batches: Vec<Batch>) {
        if let Role::Follower(follower_state) = &mut self.role
            && follower_state.cursor == cursor
            && matches!(follower_state.phase, Phase::Fetching(_))
        {
            follower_state.on_leader(&mut self.local, now, message, batches);
        }
    }

    /// Handles a reply whose batches do not fit on the disk. The replica still takes the high watermark and the start
    /// offset from it, and fetches the batches again later.
    pub fn on_leader_with_full_disk(&mut self, now: Instant, cursor: Cursor, message: LeaderMessage) {
        self.on_leader(now, cursor, message, Vec::new());
        self.on_leader(now, cursor, LeaderMessage::NotLeader, Vec::new());
    }

    /// Reports that the link of this route has connected. Messages in either direction on an earlier link may have been
    /// lost.
    pub fn on_link_opened(&mut self, route: Route) {
        if let Role::Follower(follower_state) = &mut self.role
            && follower_state.route == route
        {
            follower_state.fetch(&mut self.local);
        }
    }
}
