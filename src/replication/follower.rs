//! The follower's side of fetching.
//!
//! A follower cuts its log only where the current leader says that the two differ, never to its own high watermark,
//! and fetches again only once the cut is durable. Replies on any cursor but the newest are ignored.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use abreast_net::peer::{Ack, Cursor, FollowerMessage, LeaderMessage, Position};
use abreast_record::{NodeId, Offset};
use abreast_storage::{Batch, ProducerStates};

use super::{Backoff, Effect, Lane, Local, Replica, Role, Route};

/// How many bytes may be on their way to a follower's disk, for one partition.
const WINDOW: u64 = 4 << 20;
const FIRST_RETRY: Duration = Duration::from_millis(5);
const LONGEST_RETRY: Duration = Duration::from_millis(500);

pub(super) struct Following {
    pub route: Route,
    cursor: Cursor,
    phase: Phase,
    /// `None` until a fetch fails, and again once one succeeds.
    retry: Option<Backoff>,
    /// Nothing has been appended since the log was reset. Only then may a batch begin before the log does.
    just_reset: bool,
    all_cleaned: Offset,
}

enum Phase {
    Cutting,
    WaitingUntil(Instant),
    Fetching(Fetching),
}

#[derive(Default)]
struct Fetching {
    has_reply: bool,
    received_bytes: u64,
    /// For each reply that is not yet written: its end, and the bytes received up to there.
    unwritten: VecDeque<(Offset, u64)>,
    written_bytes: u64,
    acked: Ack,
    leader_high_watermark: Offset,
    leader_start: Offset,
}

fn route_to<W>(local: &Local<W>, leader: NodeId) -> Route {
    let epoch = local.assignment.nodes.get(&leader).map(|node| node.epoch).unwrap_or_default();
    let lane = match local.state().isr.contains(&local.me) {
        true => Lane::InSync,
        false if local.is_being_added() => Lane::Move,
        false => Lane::CatchUp,
    };
    Route { leader, epoch, lane }
}

impl Fetching {
    fn ack<W>(&self, local: &Local<W>) -> Ack {
        Ack {
            written: local.held(),
            synced: local.disk.synced,
            start: local.log.start,
            grant: self.written_bytes + WINDOW,
        }
    }
}

impl Following {
    pub fn begin<W>(local: &mut Local<W>, leader: NodeId) -> Following {
        // Drops an epoch that this replica began as leader and wrote nothing in.
        local.log.truncate(local.log.end);
        let cursor = Cursor { leader_epoch: local.state().leader_epoch, generation: local.generation };
        let route = route_to(local, leader);
        let mut following =
            Following { route, cursor, phase: Phase::Cutting, retry: None, just_reset: false, all_cleaned: Offset(0) };
        following.fetch(local);
        following
    }

    /// Every new epoch starts afresh, even under the same leader.
    pub fn continues<W>(&self, local: &Local<W>, leader: NodeId) -> bool {
        (self.route.leader, self.cursor.leader_epoch) == (leader, local.state().leader_epoch)
    }

    pub fn on_assignment<W>(&mut self, local: &mut Local<W>) {
        let route = route_to(local, self.route.leader);
        if std::mem::replace(&mut self.route, route) != route || matches!(self.phase, Phase::Cutting) {
            self.fetch(local);
        } else {
            self.acknowledge(local, true);
        }
    }

    /// Whether the leader has found this log to be a prefix of its own.
    pub fn is_reconciled(&self) -> bool {
        matches!(&self.phase, Phase::Fetching(fetching) if fetching.has_reply)
    }

    /// Tells the leader how far this log is compacted, and returns what it last said of all the replicas.
    pub fn share_cleaned<W>(&self, local: &mut Local<W>, cleaned: Offset) -> Offset {
        if self.is_reconciled() {
            let message = FollowerMessage::Cleaned(cleaned);
            local.effects.push(Effect::ToLeader { route: self.route, cursor: self.cursor, message });
        }
        self.all_cleaned
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Phase::WaitingUntil(until) = self.phase { Some(until) } else { None }
    }

    pub fn on_timer<W>(&mut self, local: &mut Local<W>, now: Instant) {
        if self.deadline().is_some_and(|until| now >= until) {
            self.fetch(local);
        }
    }

    pub fn on_written<W>(&mut self, local: &mut Local<W>) {
        self.acknowledge(local, false);
    }

    /// Opens a new cursor, unless a cut has to finish first.
    fn fetch<W>(&mut self, local: &mut Local<W>) {
        if local.is_truncating() {
            self.phase = Phase::Cutting;
            return;
        }
        local.generation += 1;
        self.cursor.generation = local.generation;
        let mut fetching = Fetching::default();
        fetching.acked = fetching.ack(local);
        let position =
            Position { offset: local.log.end, last_epoch: local.log.last_epoch(), restarted: self.just_reset };
        let message = FollowerMessage::Fetch { position, ack: fetching.acked };
        local.effects.push(Effect::ToLeader { route: self.route, cursor: self.cursor, message });
        self.phase = Phase::Fetching(fetching);
    }

    fn retry_later(&mut self, now: Instant) {
        let retry = self.retry.get_or_insert_with(|| Backoff::new(FIRST_RETRY, LONGEST_RETRY));
        self.phase = Phase::WaitingUntil(now + retry.next_delay());
    }

    /// A background sync alone is no news to the leader, unless the policy may just have changed.
    fn acknowledge<W>(&mut self, local: &mut Local<W>, even_a_sync: bool) {
        let Phase::Fetching(fetching) = &mut self.phase else { return };
        while let Some((_, bytes)) = fetching.unwritten.pop_front_if(|&mut (end, _)| end <= local.disk.written) {
            fetching.written_bytes = bytes;
        }
        local.high_watermark = local.high_watermark.max(fetching.leader_high_watermark.min(local.disk.written));
        local.advance_start(fetching.leader_start);
        let (written, synced) = (local.disk.written, local.disk.synced);
        if local.is_being_added() && synced < written && written >= fetching.leader_high_watermark {
            local.effects.push(Effect::Sync);
        }
        let (ack, acked) = (fetching.ack(local), fetching.acked);
        let sync_counts = even_a_sync || local.assignment.policy.strict;
        if ack.written > acked.written
            || ack.start > acked.start
            || ack.grant >= acked.grant + WINDOW / 4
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

    fn on_leader<W>(&mut self, local: &mut Local<W>, now: Instant, message: LeaderMessage, batches: Vec<Batch>) {
        match message {
            LeaderMessage::NotLeader => self.retry_later(now),
            LeaderMessage::AllCleaned(offset) => self.all_cleaned = offset,
            LeaderMessage::Restart { log_start } => {
                local.reset(log_start, ProducerStates::from_markers(&batches));
                (self.phase, self.just_reset) = (Phase::Cutting, true);
            }
            LeaderMessage::Diverged { epoch, end } => {
                let own_end = local.log.epochs.end_of(epoch, local.log.end).map_or(local.log.start, |own| own.end);
                local.truncate(end.min(own_end));
                self.phase = Phase::Cutting;
            }
            // A repeat of an earlier reply.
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

    /// Appends a batch if it can follow the log. If not, the cursor is given up.
    fn accept<W>(&mut self, local: &mut Local<W>, now: Instant, batch: Batch) -> bool {
        let (header, log_metadata) = (&batch.header, &local.log);
        let in_range = header.end_offset() > log_metadata.end && header.end_offset() <= Offset(i64::MAX as u64);
        // A deposed leader may have been sending from a log that it has since refilled from its successor.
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
        if let Role::Follower(following) = &mut self.role
            && following.cursor == cursor
            && matches!(following.phase, Phase::Fetching(_))
        {
            following.on_leader(&mut self.local, now, message, batches);
        }
    }

    /// Takes the news from a reply whose batches the disk has no room for, and asks for them again later.
    pub fn on_leader_without_room(&mut self, now: Instant, cursor: Cursor, message: LeaderMessage) {
        self.on_leader(now, cursor, message, Vec::new());
        self.on_leader(now, cursor, LeaderMessage::NotLeader, Vec::new());
    }

    /// The link on this route is new. Whatever was sent on the old one, either way, may be lost.
    pub fn on_link_opened(&mut self, route: Route) {
        if let Role::Follower(following) = &mut self.role
            && following.route == route
        {
            following.fetch(&mut self.local);
        }
    }
}
