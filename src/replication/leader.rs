//! The leader's side of fetching, and the high watermark.
//!
//! The high watermark advances only after every replica that the controller could elect has acked.

use std::time::{Duration, Instant};

use abreast_net::peer::{Ack, Cursor, FollowerMessage, LeaderMessage, Position};
use abreast_record::{LeaderEpoch, NodeId, Offset};
use abreast_storage::Batch;

use super::isr::{IsrChanges, JoinProgress};
use super::pacing::LagTrend;
use super::produce::Waiters;
use super::stalls::StallDetector;
use super::timeline::Timeline;
use super::{Effect, LinkId, LocalReplica, Peer, ReadRequest, Replica, Role};

/// The size limit of one reply. A single batch may be larger.
const MAX_REPLY_BYTES: usize = 1 << 20;
/// If a timer fires this late, the leader itself was paused. That time must not count as a follower's stall.
const PAUSE_THRESHOLD: Duration = Duration::from_millis(100);

/// The state of a leader in one leader epoch. It owns the progress of the followers, the pending ISR change and the
/// waiting producers. Call [`advance`](Self::advance) after any event that may have changed them.
pub(super) struct LeaderState<W> {
    epoch: LeaderEpoch,
    /// Where the log ended when this epoch began. An earlier leader's high watermark may be as high as this.
    pub epoch_start: Offset,
    pub followers: Vec<FollowerProgress>,
    /// When each uncommitted record was appended.
    pub appended: Timeline,
    pub isr_changes: IsrChanges,
    pub stalls: StallDetector,
    pub waiters: Waiters<W>,
}

/// What the leader has learned about one follower in the current epoch.
pub(super) struct FollowerProgress {
    pub node: NodeId,
    /// The newest fetch that was received, even if the follower's log had diverged.
    latest_fetch: Option<(Peer, Cursor)>,
    /// Set by a fetch that did not diverge.
    pub session: Option<FetchSession>,
    /// Since when the follower has had no valid fetch, or its link has been silent.
    pub silent_since: Option<Instant>,
    /// The follower's lag is measured from this time at the earliest.
    pub lag_measured_from: Instant,
    pub joining: JoinProgress,
    pub lag_trend: LagTrend,
}

/// The leader's end of one cursor: what it has sent, and what the follower has acked.
pub(super) struct FetchSession {
    pub peer: Peer,
    pub cursor: Cursor,
    pub ack: Ack,
    /// The offset up to which the follower has reported its log as compacted.
    pub cleaned: Offset,
    /// The next offset to send.
    next: Offset,
    sent_bytes: u64,
    is_reading: bool,
    /// The read has its share of the link's send budget, so it waits only for the leader's disk.
    waits_for_disk: bool,
    /// Whether the leader may still send on this cursor.
    is_open: bool,
    /// The high watermark and log start offset that were last sent to the follower.
    last_sent: Option<(Offset, Offset)>,
}

impl FollowerProgress {
    /// Whether the follower has written all that was sent, and the next reply waits for the leader's disk.
    pub fn waits_for_leader_disk(&self) -> bool {
        self.session
            .as_ref()
            .is_some_and(|session| session.is_open && session.waits_for_disk && session.ack.written == session.next)
    }

    /// The offset up to which the follower counts as storing the log. `None` until it has sent a valid fetch.
    pub fn stored_end<W>(&self, local: &LocalReplica<W>) -> Option<Offset> {
        let ack = self.session.as_ref()?.ack;
        Some(if local.assignment.policy.strict { ack.synced } else { ack.written })
    }
}

impl<W> LeaderState<W> {
    pub fn begin(local: &mut LocalReplica<W>, now: Instant) -> LeaderState<W> {
        LeaderState::begin_with(local, now, Waiters::default())
    }

    fn begin_with(local: &mut LocalReplica<W>, now: Instant, waiters: Waiters<W>) -> LeaderState<W> {
        let epoch = local.state().leader_epoch;
        let epoch_start = local.log.end;
        local.log.epochs.begin(epoch, epoch_start);
        let mut appended = Timeline::default();
        appended.extend_to(epoch_start, now);
        let isr_changes = IsrChanges::default();
        let stalls = StallDetector::new(local.high_watermark, now);
        let mut leader_state =
            LeaderState { epoch, epoch_start, followers: Vec::new(), appended, isr_changes, stalls, waiters };
        leader_state.on_assignment(local, now);
        leader_state
    }

    pub fn on_assignment(&mut self, local: &mut LocalReplica<W>, now: Instant) {
        if local.state().leader_epoch != self.epoch {
            // This replica was not a follower between the two epochs, so the waiters' records are still at their
            // offsets.
            *self = LeaderState::begin_with(local, now, std::mem::take(&mut self.waiters));
            return;
        }
        let replicas = &local.state().replicas;
        self.followers.retain(|follower| replicas.contains(&follower.node));
        for &node in replicas.iter().filter(|&&node| node != local.me) {
            if self.follower(node).is_none() {
                self.followers.push(FollowerProgress {
                    node,
                    latest_fetch: None,
                    session: None,
                    silent_since: Some(now),
                    lag_measured_from: now,
                    joining: JoinProgress::default(),
                    lag_trend: LagTrend::default(),
                });
            }
        }
        self.isr_changes.on_assignment(local, now);
        self.advance(local, now);
    }

    pub fn step_down(mut self, local: &mut LocalReplica<W>) {
        self.waiters.lose_leadership(local);
    }

    pub fn deadline(&self, local: &LocalReplica<W>) -> Option<Instant> {
        [self.isr_deadline(local), self.hand_over_deadline(local), self.waiters.deadline(local)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn on_timer(&mut self, local: &mut LocalReplica<W>, now: Instant) {
        if self.deadline(local).is_some_and(|due| now > due + PAUSE_THRESHOLD) {
            self.stalls.since = now;
        }
        self.waiters.expire(local, now);
        self.hand_over_if_unfit(local, now);
        self.propose_removals(local, now);
        self.advance(local, now);
    }

    fn follower(&mut self, node: NodeId) -> Option<&mut FollowerProgress> {
        self.followers.iter_mut().find(|follower| follower.node == node)
    }

    /// Does all that the latest event allows: proposes followers for the ISR, advances the high watermark, responds to
    /// producers, and sends to followers.
    pub fn advance(&mut self, local: &mut LocalReplica<W>, now: Instant) {
        self.record_progress(local, now);
        self.propose_additions(local, now);
        if local.state().has_min_isr() {
            let waited_for = self.followers.iter().filter(|follower| self.is_waited_for(local, follower));
            let lowest = waited_for
                .map(|follower| follower.stored_end(local).unwrap_or_default())
                .fold(local.stored_end(), Offset::min);
            local.high_watermark = local.high_watermark.max(lowest);
            self.appended.forget_before(local.high_watermark);
        }
        let delay = self.pace(local, now);
        self.waiters.release(local, now, delay);
        self.confirm_deletions(local);
        self.followers
            .iter_mut()
            .filter_map(|follower| follower.session.as_mut())
            .for_each(|session| session.serve(local));
    }

    fn on_fetch(&mut self, local: &mut LocalReplica<W>, peer: Peer, cursor: Cursor, position: Position, ack: Ack) {
        let superseded = local.assignment.nodes.get(&peer.node).is_some_and(|node| node.epoch > peer.epoch);
        let usable = cursor.leader_epoch == self.epoch && !superseded;
        let Some(follower) = self.follower(peer.node).filter(|_| usable) else {
            return reply(local, peer, cursor, LeaderMessage::NotLeader);
        };
        if follower
            .latest_fetch
            .is_some_and(|(known, latest_fetch)| (known.epoch, latest_fetch) >= (peer.epoch, cursor))
        {
            return;
        }
        follower.latest_fetch = Some((peer, cursor));
        if let Some(correction) = correction(local, position) {
            if let Some(session) = &mut follower.session {
                session.is_open = false;
            }
            return reply(local, peer, cursor, correction);
        }
        let offset = position.offset;
        let ack = Ack { written: ack.written.min(offset), synced: ack.synced.min(offset), ..ack };
        follower.session = Some(FetchSession {
            peer,
            cursor,
            ack,
            cleaned: Offset(0),
            next: offset,
            sent_bytes: 0,
            is_reading: false,
            waits_for_disk: false,
            is_open: true,
            last_sent: None,
        });
        follower.silent_since = None;
    }

    fn session(&mut self, peer: Peer, cursor: Cursor) -> Option<&mut FetchSession> {
        let session = self.follower(peer.node)?.session.as_mut()?;
        (session.is_open && session.peer == peer && session.cursor == cursor).then_some(session)
    }

    fn follower_on_link(&mut self, link: LinkId) -> Option<&mut FollowerProgress> {
        self.followers
            .iter_mut()
            .find(|follower| follower.session.as_ref().is_some_and(|session| session.peer.link == link))
    }
}

fn reply<W>(local: &mut LocalReplica<W>, peer: Peer, cursor: Cursor, message: LeaderMessage) {
    // A follower that restarts its log never sees the deleted batches. It needs their producer state, because it may
    // later be the leader and receive retries of those batches.
    let batches = match message {
        LeaderMessage::Restart { log_start } => local.log.producers.before(log_start).to_batches(),
        _ => Vec::new(),
    };
    local.effects.push(Effect::ToFollower { peer, cursor, message, batches });
}

/// What a follower must do to make its log a prefix of the leader's log. `None` if it is a prefix already.
fn correction<W>(
    local: &LocalReplica<W>,
    Position { offset, last_epoch, restarted }: Position,
) -> Option<LeaderMessage> {
    let log_metadata = &local.log;
    let restart = Some(LeaderMessage::Restart { log_start: log_metadata.start });
    let Some(last_epoch) = last_epoch else {
        // An empty log can keep its offset, but the follower needs the producer state from before that offset.
        let in_place = (offset > Offset(0) && !restarted).then_some(LeaderMessage::Restart { log_start: offset });
        return if (log_metadata.start..=log_metadata.end).contains(&offset) { in_place } else { restart };
    };
    if offset < log_metadata.start || last_epoch > local.state().leader_epoch {
        return restart;
    }
    match log_metadata.epochs.end_of(last_epoch, log_metadata.end) {
        None => restart,
        Some(found) if found.epoch == last_epoch && found.end >= offset => None,
        Some(found) => Some(LeaderMessage::Diverged { epoch: found.epoch, end: found.end }),
    }
}

impl FetchSession {
    fn serve<W>(&mut self, local: &mut LocalReplica<W>) {
        if !self.is_open || self.is_reading {
            return;
        }
        if self.next < local.log.start {
            self.is_open = false;
            reply(local, self.peer, self.cursor, LeaderMessage::Restart { log_start: local.log.start });
        } else if self.next < local.log.end && self.sent_bytes < self.ack.grant {
            self.is_reading = true;
            let offsets = self.next..local.log.end;
            let read = ReadRequest { peer: self.peer, cursor: self.cursor, offsets, max_bytes: MAX_REPLY_BYTES };
            local.effects.push(Effect::Read(read));
        } else if self.last_sent.is_none_or(|(high_watermark, start)| {
            // While records are in flight, a new high watermark can wait for the next records or for the ack. A new
            // start offset cannot wait, because it may be what frees space on the follower's full disk.
            start != local.log.start || (high_watermark != local.high_watermark && self.ack.written == self.next)
        }) {
            self.send(local, Vec::new());
        }
    }

    fn send<W>(&mut self, local: &mut LocalReplica<W>, batches: Vec<Batch>) {
        let (high_watermark, log_start) = *self.last_sent.insert((local.high_watermark, local.log.start));
        let message = LeaderMessage::Records { from: self.next, high_watermark, log_start };
        self.next = batches.last().map_or(self.next, |last| last.header.end_offset());
        self.sent_bytes += batches.iter().map(|batch| batch.bytes.len() as u64).sum::<u64>();
        local.effects.push(Effect::ToFollower { peer: self.peer, cursor: self.cursor, message, batches });
    }
}

impl<W> Replica<W> {
    pub fn on_follower(&mut self, now: Instant, peer: Peer, cursor: Cursor, message: FollowerMessage) {
        let local = &mut self.local;
        match (&mut self.role, message) {
            (Role::Leader(leader_state), FollowerMessage::Fetch { position, ack }) => {
                leader_state.on_fetch(local, peer, cursor, position, ack);
                leader_state.advance(local, now);
            }
            (Role::Leader(leader_state), FollowerMessage::Ack(ack)) => {
                let Some(session) = leader_state.session(peer, cursor) else { return };
                session.ack = Ack {
                    written: session.ack.written.max(ack.written.min(session.next)),
                    synced: session.ack.synced.max(ack.synced.min(session.next)),
                    start: session.ack.start.max(ack.start),
                    grant: session.ack.grant.max(ack.grant),
                };
                leader_state.advance(local, now);
            }
            (Role::Leader(leader_state), FollowerMessage::Cleaned(cleaned)) => {
                leader_state.session(peer, cursor).into_iter().for_each(|session| session.cleaned = cleaned);
            }
            (_, FollowerMessage::Fetch { .. }) => reply(local, peer, cursor, LeaderMessage::NotLeader),
            (_, FollowerMessage::Ack(_) | FollowerMessage::Cleaned(_)) => {}
        }
    }

    /// On a leader, the followers that have already deleted the record at `offset`. A follower's log can start later
    /// than its leader's, if the leader crashed before it had stored its new start offset.
    pub fn followers_starting_after(&self, offset: Offset) -> Vec<NodeId> {
        let Role::Leader(leader_state) = &self.role else { return Vec::new() };
        let sessions = leader_state.followers.iter().filter_map(|follower| follower.session.as_ref());
        sessions.filter(|session| session.ack.start > offset).map(|session| session.peer.node).collect()
    }

    /// Reports that an [`Effect::Read`] has begun, and now waits only for the disk.
    pub fn on_read_begun(&mut self, request: &ReadRequest) {
        let Role::Leader(leader_state) = &mut self.role else { return };
        leader_state
            .session(request.peer, request.cursor)
            .into_iter()
            .for_each(|session| session.waits_for_disk = true);
    }

    /// Reports the result of an [`Effect::Read`]. An empty `batches` means that the read failed.
    pub fn on_read(&mut self, now: Instant, request: &ReadRequest, batches: Vec<Batch>) {
        let Role::Leader(leader_state) = &mut self.role else { return };
        if let Some(follower) =
            leader_state.follower(request.peer.node).filter(|follower| follower.waits_for_leader_disk())
        {
            follower.lag_measured_from = now;
        }
        let Some(session) = leader_state.session(request.peer, request.cursor) else { return };
        session.is_reading = false;
        session.waits_for_disk = false;
        if batches.is_empty() {
            session.is_open = false;
            return reply(&mut self.local, request.peer, request.cursor, LeaderMessage::NotLeader);
        }
        session.send(&mut self.local, batches);
        session.serve(&mut self.local);
    }

    /// Reports that no frame has arrived on the link since `since`. If the link is `closed`, no more will arrive.
    pub fn on_link_silent(&mut self, link: LinkId, since: Instant, closed: bool) {
        let Role::Leader(leader_state) = &mut self.role else { return };
        let Some(follower) = leader_state.follower_on_link(link) else { return };
        follower.silent_since.get_or_insert(since);
        follower.joining.on_silence();
        if let Some(session) = &mut follower.session {
            session.is_open &= !closed;
        }
    }

    /// Reports that a frame has arrived on a link that was silent.
    pub fn on_link_active(&mut self, now: Instant, link: LinkId) {
        let Role::Leader(leader_state) = &mut self.role else { return };
        if let Some(follower) = leader_state.follower_on_link(link) {
            follower.silent_since = None;
            leader_state.advance(&mut self.local, now);
        }
    }
}
