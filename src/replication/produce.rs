//! Taking writes and deletions, and answering each when its acks are in.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, Offset};
use abreast_storage::{Batch, SequenceCheck};
use bytes::BytesMut;

use super::leader::Leading;
use super::{Effect, Local, Replica, Role};

/// The most writes that may wait on one partition.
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

/// A batch from a producer, already checked.
pub struct Write<W> {
    pub header: BatchHeader,
    /// Some record has no key.
    pub keyless: bool,
    pub bytes: BytesMut,
    pub acks: Acks,
    pub deadline: Instant,
    pub waiter: W,
}

struct Waiter<W> {
    base: Offset,
    end: Offset,
    arrived: Instant,
    deadline: Instant,
    waiter: W,
}

/// Each queue is in offset order. They never outlive the leadership in which they were filled, so a later high
/// watermark over different records cannot answer them.
pub(super) struct Waiters<W> {
    for_disk: VecDeque<Waiter<W>>,
    for_commit: VecDeque<Waiter<W>>,
    /// For the log to start at their `end`.
    for_deletion: VecDeque<Waiter<W>>,
    /// No waiter's deadline is earlier.
    earliest: Option<Instant>,
    /// No success is answered sooner than this after the write arrived.
    delay: Duration,
}

impl<W> Default for Waiters<W> {
    fn default() -> Waiters<W> {
        let (for_disk, for_commit, for_deletion) = Default::default();
        Waiters { for_disk, for_commit, for_deletion, earliest: None, delay: Duration::ZERO }
    }
}

fn crowded() -> Refusal {
    Refusal::new(ErrorCode::RequestTimedOut, format!("{MAX_WAITERS} writes are already waiting on this partition"))
}

fn shortfall<W>(local: &Local<W>) -> String {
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
        self.earliest = Some(self.expiry().map_or(waiter.deadline, |earliest| earliest.min(waiter.deadline)));
        let queue = queue(self);
        queue.insert(queue.partition_point(|earlier| earlier.end <= waiter.end), waiter);
    }

    fn expiry(&self) -> Option<Instant> {
        self.earliest.filter(|_| self.len() > 0)
    }

    pub fn deadline(&self, local: &Local<W>) -> Option<Instant> {
        let fronts = [(self.for_disk.front(), local.held()), (self.for_commit.front(), local.high_watermark)];
        let paced = fronts
            .into_iter()
            .filter_map(|(front, reached)| Some(front.filter(|waiter| waiter.end <= reached)?.arrived + self.delay));
        paced.chain(self.expiry()).min()
    }

    pub fn release(&mut self, local: &mut Local<W>, now: Instant, delay: Duration) {
        self.delay = delay;
        for (queue, reached) in [(&mut self.for_disk, local.held()), (&mut self.for_commit, local.high_watermark)] {
            while let Some(done) = queue.pop_front_if(|waiter| waiter.end <= reached && now >= waiter.arrived + delay) {
                local.effects.push(Effect::Answer(done.waiter, Ok(done.base)));
            }
        }
        if !local.state().has_min_isr() && !self.for_commit.is_empty() {
            let refusal = Refusal::new(ErrorCode::NotEnoughReplicasAfterAppend, shortfall(local));
            refuse(local, self.for_commit.drain(..), &refusal);
        }
    }

    pub fn expire(&mut self, local: &mut Local<W>, now: Instant) {
        if self.earliest.is_none_or(|earliest| now < earliest) {
            return;
        }
        let causes = [
            "the leader's disk did not take the batch in time",
            "the in-sync replicas did not all ack the batch in time",
            "the in-sync replicas did not all delete the records in time",
        ];
        for (queue, cause) in self.queues().into_iter().zip(causes) {
            let (late, waiting): (VecDeque<_>, _) = queue.drain(..).partition(|waiter| waiter.deadline <= now);
            *queue = waiting;
            refuse(local, late.into_iter(), &Refusal::new(ErrorCode::RequestTimedOut, cause));
        }
        self.earliest = self.queues().into_iter().flatten().map(|waiter| waiter.deadline).min();
    }

    pub fn lose_leadership(&mut self, local: &mut Local<W>) {
        let message = format!("node {} stopped leading before the batch was committed", local.me);
        refuse(
            local,
            self.queues().into_iter().flat_map(|queue| queue.drain(..)),
            &Refusal::new(ErrorCode::LeadershipLost, message),
        );
    }
}

fn refuse<W>(local: &mut Local<W>, waiters: impl Iterator<Item = Waiter<W>>, refusal: &Refusal) {
    local.effects.extend(waiters.map(|refused| Effect::Answer(refused.waiter, Err(refusal.clone()))));
}

impl<W> Leading<W> {
    /// Where the batch already is, if it is a retry.
    fn admit(&self, local: &Local<W>, write: &Write<W>) -> Result<Option<Offset>, Refusal> {
        let (len, limit) = (write.header.len, local.assignment.policy.max_batch_bytes);
        let (code, message) = match local.log.producers.check(&write.header) {
            SequenceCheck::Next if len > limit => (
                ErrorCode::MessageTooLarge,
                format!("the batch has {len} bytes, and the topic's max.message.bytes is {limit}"),
            ),
            _ if self.is_cut_off(local) => (
                ErrorCode::NotLeaderOrFollower,
                format!("node {} can reach neither the controller nor a follower", local.me),
            ),
            SequenceCheck::Next if write.keyless && local.assignment.policy.needs_keys => {
                (ErrorCode::InvalidRecord, "the topic is compacted, so every record needs a key".into())
            }
            _ if write.acks == Acks::All && !local.state().has_min_isr() => {
                (ErrorCode::NotEnoughReplicas, shortfall(local))
            }
            _ if self.waiters.len() >= MAX_WAITERS => return Err(crowded()),
            SequenceCheck::Next => return Ok(None),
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

    fn on_write(&mut self, local: &mut Local<W>, now: Instant, write: Write<W>) {
        let original = match self.admit(local, &write) {
            Ok(original) => original,
            Err(refusal) => return local.effects.push(Effect::Answer(write.waiter, Err(refusal))),
        };
        let Write { mut header, mut bytes, acks, deadline, waiter, .. } = write;
        header.base_offset = original.unwrap_or(local.log.end);
        if original.is_none() {
            header.leader_epoch = local.state().leader_epoch;
            abreast_record::stamp(&mut bytes, header.base_offset, header.leader_epoch);
            local.log.record(&header);
            local.effects.push(Effect::Append(Batch { header, bytes: bytes.freeze() }));
            self.appended.extend_to(local.log.end, now);
        }
        let (base, end) = (header.base_offset, header.end_offset());
        let waiter = Waiter { base, end, arrived: now, deadline, waiter };
        match acks {
            Acks::None => local.effects.push(Effect::Answer(waiter.waiter, Ok(base))),
            Acks::Leader => self.waiters.add(|waiters| &mut waiters.for_disk, waiter),
            Acks::All => self.waiters.add(|waiters| &mut waiters.for_commit, waiter),
        }
        self.advance(local, now);
    }

    /// Answers the deletions that every replica that could be elected has carried out.
    pub fn confirm_deletions(&mut self, local: &mut Local<W>) {
        // Below the minimum, replicas outside the ISR can be elected too.
        if self.waiters.for_deletion.is_empty() || !local.state().has_min_isr() {
            return;
        }
        let waited_for = self.followers.iter().filter(|follower| self.is_waited_for(local, follower));
        let starts =
            waited_for.map(|follower| follower.session.as_ref().map_or(Offset(0), |session| session.ack.start));
        let start = starts.fold(local.log.start, Offset::min);
        while let Some(done) = self.waiters.for_deletion.pop_front_if(|waiter| waiter.end <= start) {
            local.effects.push(Effect::Answer(done.waiter, Ok(start)));
        }
    }
}

impl<W> Replica<W> {
    pub fn on_write(&mut self, now: Instant, write: Write<W>) {
        match &mut self.role {
            Role::Leader(leading) => leading.on_write(&mut self.local, now, write),
            _ => self.local.effects.push(Effect::Answer(write.waiter, Err(self.not_leader()))),
        }
    }

    /// Deletes the records below `before`, or all that are committed. The answer is where the log then starts.
    pub fn on_delete(&mut self, now: Instant, before: Option<Offset>, deadline: Instant, waiter: W) {
        let committed = self.local.high_watermark;
        let refusal = match (before.map_or_else(|| self.latest(None), Ok), &mut self.role) {
            (Err(refusal), _) => refusal,
            (Ok(end), Role::Leader(_)) if end > committed => {
                Refusal::new(ErrorCode::OffsetOutOfRange, format!("only the records below {committed} are committed"))
            }
            (_, Role::Leader(leading)) if leading.waiters.len() >= MAX_WAITERS => crowded(),
            (Ok(end), Role::Leader(leading)) => {
                let waiter = Waiter { base: end, end, arrived: now, deadline, waiter };
                leading.waiters.add(|waiters| &mut waiters.for_deletion, waiter);
                return self.on_retention(now, end);
            }
            _ => self.not_leader(),
        };
        self.local.effects.push(Effect::Answer(waiter, Err(refusal)));
    }
}
