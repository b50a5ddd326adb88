//! Accepts writes and deletions on the leader, and responds to each once it has the acks that it needs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, Offset};
use abreast_storage::{Batch, SequenceCheck};
use bytes::BytesMut;

use super::leader::LeaderState;
use super::transactions::{UnverifiedWrites, check_transaction, needs_verification};
use super::{Effect, LocalReplica, Replica, Role, TransactionContext};

/// The maximum number of writes that may wait on one partition.
const MAX_WAITERS: usize = 65_536;

/// What must have happened to a batch before its producer is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    /// Nothing. The producer gets no response (`acks=0`).
    None,
    /// The leader has written the batch (`acks=1`).
    Leader,
    /// Every in-sync replica has written the batch (`acks=all`).
    All,
}

/// A batch from a producer or a coordinator. Its format and CRC have been checked.
pub struct Write<W> {
    pub header: BatchHeader,
    /// Some record has no key.
    pub keyless: bool,
    /// The producer's first batch was refused while this one was in flight behind it. Any sequence number is accepted
    /// from an unknown producer, so this batch would otherwise be written before the first.
    pub follows_refused_batch: bool,
    /// Set if the batch holds records of a transaction.
    pub transaction: Option<TransactionContext>,
    pub bytes: BytesMut,
    pub acks: Acks,
    pub deadline: Instant,
    pub waiter: W,
}

/// A write or deletion that waits for its response. A write covers the offsets `base..end`.
struct Waiter<W> {
    base: Offset,
    end: Offset,
    arrived: Instant,
    deadline: Instant,
    waiter: W,
}

/// The writes and deletions that wait on a leader. Each queue is in offset order. The queues are emptied when the
/// replica stops leading, so a later high watermark over different records cannot acknowledge them.
pub(super) struct Waiters<W> {
    for_disk: VecDeque<Waiter<W>>,
    for_commit: VecDeque<Waiter<W>>,
    /// These wait until the log's start offset has reached their `end`.
    for_deletion: VecDeque<Waiter<W>>,
    pub unverified: UnverifiedWrites<W>,
    /// A lower bound on the deadlines of all waiters.
    earliest_deadline: Option<Instant>,
    /// The pacing delay: no write is acknowledged sooner than this after it arrived.
    delay: Duration,
}

impl<W> Default for Waiters<W> {
    fn default() -> Waiters<W> {
        Waiters {
            for_disk: VecDeque::new(),
            for_commit: VecDeque::new(),
            for_deletion: VecDeque::new(),
            unverified: UnverifiedWrites::default(),
            earliest_deadline: None,
            delay: Duration::ZERO,
        }
    }
}

fn too_many_waiters() -> Refusal {
    Refusal::new(ErrorCode::RequestTimedOut, format!("{MAX_WAITERS} writes are already waiting on this partition"))
}

fn describe_small_isr<W>(local: &LocalReplica<W>) -> String {
    let state = local.state();
    format!("the in-sync replicas are {:?}, and min.insync.replicas is {}", state.isr, state.min_isr)
}

impl<W> Waiters<W> {
    fn len(&self) -> usize {
        self.for_disk.len() + self.for_commit.len() + self.for_deletion.len()
    }

    fn queues(&mut self) -> [&mut VecDeque<Waiter<W>>; 3] {
        [&mut self.for_disk, &mut self.for_commit, &mut self.for_deletion]
    }

    fn add(&mut self, queue: fn(&mut Self) -> &mut VecDeque<Waiter<W>>, waiter: Waiter<W>) {
        self.earliest_deadline =
            Some(self.expiry().map_or(waiter.deadline, |earliest_deadline| earliest_deadline.min(waiter.deadline)));
        let queue = queue(self);
        queue.insert(queue.partition_point(|earlier| earlier.end <= waiter.end), waiter);
    }

    fn expiry(&self) -> Option<Instant> {
        self.earliest_deadline.filter(|_| self.len() > 0)
    }

    pub fn deadline(&self, local: &LocalReplica<W>) -> Option<Instant> {
        let fronts = [(self.for_disk.front(), local.stored_end()), (self.for_commit.front(), local.high_watermark)];
        let paced = fronts
            .into_iter()
            .filter_map(|(front, reached)| Some(front.filter(|waiter| waiter.end <= reached)?.arrived + self.delay));
        paced.chain(self.expiry()).min()
    }

    pub fn release(&mut self, local: &mut LocalReplica<W>, now: Instant, delay: Duration) {
        self.delay = delay;
        for (queue, reached) in [(&mut self.for_disk, local.stored_end()), (&mut self.for_commit, local.high_watermark)]
        {
            while let Some(done) = queue.pop_front_if(|waiter| waiter.end <= reached && now >= waiter.arrived + delay) {
                local.effects.push(Effect::Respond(done.waiter, Ok(done.base)));
            }
        }
        if !local.state().has_min_isr() && !self.for_commit.is_empty() {
            let refusal = Refusal::new(ErrorCode::NotEnoughReplicasAfterAppend, describe_small_isr(local));
            refuse(local, self.for_commit.drain(..), &refusal);
        }
    }

    pub fn expire(&mut self, local: &mut LocalReplica<W>, now: Instant) {
        if self.earliest_deadline.is_none_or(|earliest_deadline| now < earliest_deadline) {
            return;
        }
        let causes = [
            "the leader's disk did not write the batch in time",
            "the in-sync replicas did not all ack the batch in time",
            "the in-sync replicas did not all delete the records in time",
        ];
        for (queue, cause) in self.queues().into_iter().zip(causes) {
            let (late, waiting): (VecDeque<_>, _) = queue.drain(..).partition(|waiter| waiter.deadline <= now);
            *queue = waiting;
            refuse(local, late.into_iter(), &Refusal::new(ErrorCode::RequestTimedOut, cause));
        }
        self.earliest_deadline = self.queues().into_iter().flatten().map(|waiter| waiter.deadline).min();
    }

    pub fn lose_leadership(&mut self, local: &mut LocalReplica<W>) {
        self.unverified.refuse_all(local);
        let message = format!("node {} stopped leading before the batch was committed", local.me);
        refuse(
            local,
            self.queues().into_iter().flat_map(|queue| queue.drain(..)),
            &Refusal::new(ErrorCode::LeadershipLost, message),
        );
    }
}

fn refuse<W>(local: &mut LocalReplica<W>, waiters: impl Iterator<Item = Waiter<W>>, refusal: &Refusal) {
    local.effects.extend(waiters.map(|refused| Effect::Respond(refused.waiter, Err(refusal.clone()))));
}

impl<W> LeaderState<W> {
    /// Checks whether the write is allowed. If it is a retry, returns the offset of the original batch.
    fn check_write(&self, local: &LocalReplica<W>, write: &Write<W>) -> Result<Option<Offset>, Refusal> {
        let len = write.header.len;
        let max_batch_bytes = local.assignment.policy.max_batch_bytes;
        let is_unknown_producer = || write.header.producer.is_some_and(|stamp| !local.log.producers.contains(stamp.id));
        let is_marker = write.header.marker().is_some();
        let has_sequence = !is_marker && write.transaction.as_ref().is_none_or(|transaction| transaction.has_sequence);
        let sequence = match local.log.producers.check(&write.header) {
            SequenceCheck::Duplicate(_) | SequenceCheck::OutOfOrder { .. } if !has_sequence => SequenceCheck::Next,
            sequence => sequence,
        };
        let (code, message) = match sequence {
            _ if write.follows_refused_batch && is_unknown_producer() => {
                (ErrorCode::NotLeaderOrFollower, "the batch before this one was refused".into())
            }
            SequenceCheck::Next if len > max_batch_bytes && !is_marker => (
                ErrorCode::MessageTooLarge,
                format!("the batch has {len} bytes, and the topic's max.message.bytes is {max_batch_bytes}"),
            ),
            _ if self.is_isolated(local) => (
                ErrorCode::NotLeaderOrFollower,
                format!("node {} can reach neither the controller nor a follower", local.me),
            ),
            SequenceCheck::Next if write.keyless && local.assignment.policy.needs_keys => {
                (ErrorCode::InvalidRecord, "the topic is compacted, so every record needs a key".into())
            }
            _ if write.acks == Acks::All && !local.state().has_min_isr() => {
                (ErrorCode::NotEnoughReplicas, describe_small_isr(local))
            }
            _ if self.waiters.len() >= MAX_WAITERS => return Err(too_many_waiters()),
            SequenceCheck::Next => return check_transaction(&local.log.producers, write).map(|()| None),
            SequenceCheck::Duplicate(offset) => return Ok(Some(offset)),
            SequenceCheck::OutOfOrder { expected } => {
                (ErrorCode::OutOfOrderSequenceNumber, format!("this producer's next sequence number is {expected}"))
            }
            SequenceCheck::StaleEpoch { current } => {
                (ErrorCode::InvalidProducerEpoch, format!("this producer has since written in epoch {current}"))
            }
        };
        Err(Refusal::new(code, message))
    }

    /// `is_verified` says that the coordinator has just confirmed the batch's transaction.
    pub fn on_write(&mut self, local: &mut LocalReplica<W>, now: Instant, write: Write<W>, is_verified: bool) {
        if self.waiters.unverified.must_follow(&write.header) {
            return self.waiters.unverified.add(local, write);
        }
        let original = match self.check_write(local, &write) {
            Ok(None) if !is_verified && needs_verification(&local.log.producers, &write.header) => {
                return self.waiters.unverified.add(local, write);
            }
            Ok(original) => original,
            Err(refusal) => return local.effects.push(Effect::Respond(write.waiter, Err(refusal))),
        };
        let Write { header, bytes, acks, deadline, waiter, .. } = write;
        let base = original.unwrap_or(local.log.end);
        let end = base.plus(header.span.into());
        if original.is_none() {
            self.append(local, now, header, bytes);
        }
        let waiter = Waiter { base, end, arrived: now, deadline, waiter };
        match acks {
            Acks::None => local.effects.push(Effect::Respond(waiter.waiter, Ok(base))),
            Acks::Leader => self.waiters.add(|waiters| &mut waiters.for_disk, waiter),
            Acks::All => self.waiters.add(|waiters| &mut waiters.for_commit, waiter),
        }
        self.advance(local, now);
    }

    /// Puts the batch at the end of the log, in this leader's epoch.
    pub fn append(&mut self, local: &mut LocalReplica<W>, now: Instant, mut header: BatchHeader, mut bytes: BytesMut) {
        header.base_offset = local.log.end;
        header.leader_epoch = local.state().leader_epoch;
        abreast_record::stamp(&mut bytes, header.base_offset, header.leader_epoch);
        local.log.record(&header);
        local.effects.push(Effect::Append(Batch { header, bytes: bytes.freeze() }));
        self.appended.extend_to(local.log.end, now);
    }

    /// Responds with `base` once all that is in the log now is committed.
    pub fn respond_when_committed(
        &mut self,
        local: &mut LocalReplica<W>,
        now: Instant,
        base: Offset,
        deadline: Instant,
        waiter: W,
    ) {
        self.waiters.add(
            |waiters| &mut waiters.for_commit,
            Waiter { base, end: local.log.end, arrived: now, deadline, waiter },
        );
        self.advance(local, now);
    }

    /// Responds to the deletions that every electable replica has carried out.
    pub fn confirm_deletions(&mut self, local: &mut LocalReplica<W>) {
        // While the ISR is below `min.insync.replicas`, replicas outside the ISR can be elected too.
        if self.waiters.for_deletion.is_empty() || !local.state().has_min_isr() {
            return;
        }
        let waited_for = self.followers.iter().filter(|follower| self.is_waited_for(local, follower));
        let starts =
            waited_for.map(|follower| follower.session.as_ref().map_or(Offset(0), |session| session.ack.start));
        let start = starts.fold(local.log.start, Offset::min);
        while let Some(done) = self.waiters.for_deletion.pop_front_if(|waiter| waiter.end <= start) {
            local.effects.push(Effect::Respond(done.waiter, Ok(start)));
        }
    }
}

impl<W> Replica<W> {
    pub fn on_write(&mut self, now: Instant, write: Write<W>) {
        match &mut self.role {
            // No transaction of this cluster has written here, so a marker has nothing to end. It would shift the offsets.
            Role::Leader(_) if self.local.assignment.policy.is_mirrored => {
                let outcome = write.header.marker().map(|_| self.local.log.end);
                let refusal = || Refusal::new(ErrorCode::PolicyViolation, "only the mirror writes to this partition");
                self.local.effects.push(Effect::Respond(write.waiter, outcome.ok_or_else(refusal)));
            }
            Role::Leader(leader_state) => leader_state.on_write(&mut self.local, now, write, false),
            _ => self.local.effects.push(Effect::Respond(write.waiter, Err(self.not_leader()))),
        }
    }

    /// Deletes the records below `before`, or all committed records if it is `None`. The response is the new start
    /// offset of the log.
    pub fn on_delete(&mut self, now: Instant, before: Option<Offset>, deadline: Instant, waiter: W) {
        let committed = self.local.high_watermark;
        let refusal = match (before.map_or_else(|| self.latest(None), Ok), &mut self.role) {
            (Err(refusal), _) => refusal,
            (Ok(end), Role::Leader(_)) if end > committed => {
                Refusal::new(ErrorCode::OffsetOutOfRange, format!("only the records below {committed} are committed"))
            }
            (_, Role::Leader(leader_state)) if leader_state.waiters.len() >= MAX_WAITERS => too_many_waiters(),
            (Ok(end), Role::Leader(leader_state)) => {
                let waiter = Waiter { base: end, end, arrived: now, deadline, waiter };
                leader_state.waiters.add(|waiters| &mut waiters.for_deletion, waiter);
                return self.on_retention(now, end);
            }
            _ => self.not_leader(),
        };
        self.local.effects.push(Effect::Respond(waiter, Err(refusal)));
    }
}
