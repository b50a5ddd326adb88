//! The leader's side of fetching, and the high watermark.
//!
//! The high watermark moves only once everyone whom the controller could elect has acked.

use std::time::{Duration, Instant};

use abreast_net::peer::{Ack, Cursor, FollowerMessage, LeaderMessage, Position};
use abreast_record::{LeaderEpoch, NodeId, Offset};
use abreast_storage::Batch;

use super::isr::{Joining, Membership};
use super::pacing::LagTrend;
use super::produce::Waiters;
use super::stalls::Stalls;
use super::timeline::Timeline;
use super::{Effect, LinkId, Local, Peer, ReadOrder, Replica, Role};

/// The most that one reply carries, unless a single batch is larger.
const REPLY_BYTES: usize = 1 << 20;
/// A timer that fires this late means that the leader itself stood still, which is no follower's stall.
const PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Leading<W> {
    epoch: LeaderEpoch,
    /// Where the log ended when this epoch began. An earlier leader's high watermark may be as high as this.
    pub epoch_start: Offset,
    pub followers: Vec<Follower>,
    pub appended: Timeline,
    pub membership: Membership,
    pub stalls: Stalls,
    pub waiters: Waiters<W>,
}

/// What the leader knows of one follower, all of it learnt in the current epoch.
pub(super) struct Follower {
    pub node: NodeId,
    /// The latest fetch that was heard, whatever became of it.
    latest: Option<(Peer, Cursor)>,
    /// Set by a fetch that did not diverge.
    pub session: Option<Session>,
    /// Since when nothing has been heard from it that counts.
    pub silent_since: Option<Instant>,
    /// Its lag is measured from no earlier than this.
    pub excused_until: Instant,
    pub joining: Joining,
    pub lag_trend: LagTrend,
}

pub(super) struct Session {
    pub peer: Peer,
    pub cursor: Cursor,
    pub ack: Ack,
    /// How far the follower has said that its log is compacted.
    pub cleaned: Offset,
    next: Offset,
    sent_bytes: u64,
    reading: bool,
    /// The read has its room on the link, so only this node's disk holds it up.
    on_disk: bool,
    /// Whether more may be sent on it.
    open: bool,
    /// The high watermark and log start that the follower was last told.
    told: Option<(Offset, Offset)>,
}

impl Follower {
    pub fn waits_for_our_disk(&self) -> bool {
        self.session
            .as_ref()
            .is_some_and(|session| session.open && session.on_disk && session.ack.written == session.next)
    }

    /// How far it counts as holding the log.
    pub fn held<W>(&self, local: &Local<W>) -> Option<Offset> {
        let ack = self.session.as_ref()?.ack;
        Some(if local.assignment.policy.strict { ack.synced } else { ack.written })
    }
}

impl<W> Leading<W> {
    pub fn begin(local: &mut Local<W>, now: Instant) -> Leading<W> {
        Leading::begin_with(local, now, Waiters::default())
    }

    fn begin_with(local: &mut Local<W>, now: Instant, waiters: Waiters<W>) -> Leading<W> {
        let (epoch, epoch_start) = (local.state().leader_epoch, local.log.end);
        local.log.epochs.begin(epoch, epoch_start);
        let mut appended = Timeline::default();
        appended.extend_to(epoch_start, now);
        let (membership, stalls) = (Membership::default(), Stalls::new(local.high_watermark, now));
        let mut leading = Leading { epoch, epoch_start, followers: Vec::new(), appended, membership, stalls, waiters };
        leading.on_assignment(local, now);
        leading
    }

    pub fn on_assignment(&mut self, local: &mut Local<W>, now: Instant) {
        if local.state().leader_epoch != self.epoch {
            // This replica has not followed anyone since, so the waiters' offsets still hold their records.
            *self = Leading::begin_with(local, now, std::mem::take(&mut self.waiters));
            return;
        }
        let replicas = &local.state().replicas;
        self.followers.retain(|follower| replicas.contains(&follower.node));
        for &node in replicas.iter().filter(|&&node| node != local.me) {
            if self.follower(node).is_none() {
                let (silent_since, joining) = (Some(now), Joining::default());
                self.followers.push(Follower {
                    node,
                    latest: None,
                    session: None,
                    silent_since,
                    excused_until: now,
                    joining,
                    lag_trend: LagTrend::default(),
                });
            }
        }
        self.membership.on_assignment(local, now);
        self.advance(local, now);
    }

    pub fn step_down(mut self, local: &mut Local<W>) {
        self.waiters.lose_leadership(local);
    }

    pub fn deadline(&self, local: &Local<W>) -> Option<Instant> {
        [self.membership_deadline(local), self.hand_over_deadline(local), self.waiters.deadline(local)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn on_timer(&mut self, local: &mut Local<W>, now: Instant) {
        if self.deadline(local).is_some_and(|due| now > due + PAUSE) {
            self.stalls.since = now;
        }
        self.waiters.expire(local, now);
        self.hand_over_if_unfit(local, now);
        self.evict_laggards(local, now);
        self.advance(local, now);
    }

    fn follower(&mut self, node: NodeId) -> Option<&mut Follower> {
        self.followers.iter_mut().find(|follower| follower.node == node)
    }

    /// Draws every conclusion that the latest event allows.
    pub fn advance(&mut self, local: &mut Local<W>, now: Instant) {
        self.watch_progress(local, now);
        self.admit_joiners(local, now);
        if local.state().has_min_isr() {
            let waited_for = self.followers.iter().filter(|follower| self.is_waited_for(local, follower));
            let lowest =
                waited_for.map(|follower| follower.held(local).unwrap_or_default()).fold(local.held(), Offset::min);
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

    fn on_fetch(&mut self, local: &mut Local<W>, peer: Peer, cursor: Cursor, position: Position, ack: Ack) {
        let superseded = local.assignment.nodes.get(&peer.node).is_some_and(|node| node.epoch > peer.epoch);
        let usable = cursor.leader_epoch == self.epoch && !superseded;
        let Some(follower) = self.follower(peer.node).filter(|_| usable) else {
            return reply(local, peer, cursor, LeaderMessage::NotLeader);
        };
        if follower.latest.is_some_and(|(known, latest)| (known.epoch, latest) >= (peer.epoch, cursor)) {
            return;
        }
        follower.latest = Some((peer, cursor));
        if let Some(correction) = correction(local, position) {
            if let Some(session) = &mut follower.session {
                session.open = false;
            }
            return reply(local, peer, cursor, correction);
        }
        let offset = position.offset;
        let ack = Ack { written: ack.written.min(offset), synced: ack.synced.min(offset), ..ack };
        follower.session = Some(Session {
            peer,
            cursor,
            ack,
            cleaned: Offset(0),
            next: offset,
            sent_bytes: 0,
            reading: false,
            on_disk: false,
            open: true,
            told: None,
        });
        follower.silent_since = None;
    }

    fn session(&mut self, peer: Peer, cursor: Cursor) -> Option<&mut Session> {
        let session = self.follower(peer.node)?.session.as_mut()?;
        (session.open && session.peer == peer && session.cursor == cursor).then_some(session)
    }

    fn on_link(&mut self, link: LinkId) -> Option<&mut Follower> {
        self.followers
            .iter_mut()
            .find(|follower| follower.session.as_ref().is_some_and(|session| session.peer.link == link))
    }
}

fn reply<W>(local: &mut Local<W>, peer: Peer, cursor: Cursor, message: LeaderMessage) {
    // A follower that starts afresh will never see the deleted batches, and may one day be sent their retries.
    let batches = match message {
        LeaderMessage::Restart { log_start } => local.log.producers.before(log_start).to_markers(),
        _ => Vec::new(),
    };
    local.effects.push(Effect::ToFollower { peer, cursor, message, batches });
}

/// What a follower must do before its log is a prefix of this one. `None` if it already is.
fn correction<W>(local: &Local<W>, Position { offset, last_epoch, restarted }: Position) -> Option<LeaderMessage> {
    let log_metadata = &local.log;
    let restart = Some(LeaderMessage::Restart { log_start: log_metadata.start });
    let Some(last_epoch) = last_epoch else {
        // An empty log can stay where it is, but has to be told what the producers wrote before there.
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

impl Session {
    fn serve<W>(&mut self, local: &mut Local<W>) {
        if !self.open || self.reading {
            return;
        }
        if self.next < local.log.start {
            self.open = false;
            reply(local, self.peer, self.cursor, LeaderMessage::Restart { log_start: local.log.start });
        } else if self.next < local.log.end && self.sent_bytes < self.ack.grant {
            self.reading = true;
            let (offsets, max_bytes) = (self.next..local.log.end, REPLY_BYTES);
            local.effects.push(Effect::Read(ReadOrder { peer: self.peer, cursor: self.cursor, offsets, max_bytes }));
        } else if self.told.is_none_or(|(high_watermark, start)| {
            // While records are in flight, a new high watermark can wait for the next of them, or for their ack. A
            // new start cannot: it may be what frees the follower's disk.
            start != local.log.start || (high_watermark != local.high_watermark && self.ack.written == self.next)
        }) {
            self.send(local, Vec::new());
        }
    }

    fn send<W>(&mut self, local: &mut Local<W>, batches: Vec<Batch>) {
        let (high_watermark, log_start) = *self.told.insert((local.high_watermark, local.log.start));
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
            (Role::Leader(leading), FollowerMessage::Fetch { position, ack }) => {
                leading.on_fetch(local, peer, cursor, position, ack);
                leading.advance(local, now);
            }
            (Role::Leader(leading), FollowerMessage::Ack(ack)) => {
                let Some(session) = leading.session(peer, cursor) else { return };
                session.ack = Ack {
                    written: session.ack.written.max(ack.written.min(session.next)),
                    synced: session.ack.synced.max(ack.synced.min(session.next)),
                    start: session.ack.start.max(ack.start),
                    grant: session.ack.grant.max(ack.grant),
                };
                leading.advance(local, now);
            }
            (Role::Leader(leading), FollowerMessage::Cleaned(cleaned)) => {
                leading.session(peer, cursor).into_iter().for_each(|session| session.cleaned = cleaned);
            }
            (_, FollowerMessage::Fetch { .. }) => reply(local, peer, cursor, LeaderMessage::NotLeader),
            (_, FollowerMessage::Ack(_) | FollowerMessage::Cleaned(_)) => {}
        }
    }

    /// An [`Effect::Read`] has to go to the disk, and begins now.
    pub fn on_read_begun(&mut self, order: &ReadOrder) {
        let Role::Leader(leading) = &mut self.role else { return };
        leading.session(order.peer, order.cursor).into_iter().for_each(|session| session.on_disk = true);
    }

    /// Takes the outcome of an [`Effect::Read`]. No batches means that it failed.
    pub fn on_read(&mut self, now: Instant, order: &ReadOrder, batches: Vec<Batch>) {
        let Role::Leader(leading) = &mut self.role else { return };
        if let Some(follower) = leading.follower(order.peer.node).filter(|follower| follower.waits_for_our_disk()) {
            follower.excused_until = now;
        }
        let Some(session) = leading.session(order.peer, order.cursor) else { return };
        (session.reading, session.on_disk) = (false, false);
        if batches.is_empty() {
            session.open = false;
            return reply(&mut self.local, order.peer, order.cursor, LeaderMessage::NotLeader);
        }
        session.send(&mut self.local, batches);
        session.serve(&mut self.local);
    }

    /// Nothing has come over the link since `since`. If it is `closed`, nothing will.
    pub fn on_link_silent(&mut self, link: LinkId, since: Instant, closed: bool) {
        let Role::Leader(leading) = &mut self.role else { return };
        let Some(follower) = leading.on_link(link) else { return };
        follower.silent_since.get_or_insert(since);
        follower.joining.fall_silent();
        if let Some(session) = &mut follower.session {
            session.open &= !closed;
        }
    }

    pub fn on_link_heard(&mut self, now: Instant, link: LinkId) {
        let Role::Leader(leading) = &mut self.role else { return };
        if let Some(follower) = leading.on_link(link) {
            follower.silent_since = None;
            leading.advance(&mut self.local, now);
        }
    }
}
