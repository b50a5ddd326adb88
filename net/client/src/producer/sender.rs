//! The task that sends one partition's batches in order, and retries them when the leader changes.
//!
//! After a failure, nothing new is sent until every batch in flight has been answered. Then all remaining batches are
//! sent again, oldest first. So at most five batches are unresolved, which is as many as a leader can recognise as
//! duplicates.

use std::collections::VecDeque;
use std::sync::Arc;

use abreast_net::api::{Acks, Produce, Produced};
use abreast_net::frame::OutgoingFrame;
use abreast_net::rpc::Caller;
use abreast_net::transactions::{ProduceInTransaction, ProducedInTransaction};
use abreast_record::{BatchHeader, BatchKind, ProducerStamp};
use backon::ExponentialBackoff;
use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::{Instant, sleep_until};

use super::SenderContext;
use super::queue::{NextBatch, Queue, QueuedBatch};
use super::record::BatchResult;
use crate::cluster::{millis, next_delay, retry_backoff};
use crate::error::from_net;
use crate::streams::lock;
use crate::topic::{Route, TopicWatch, leader_change};
use crate::{Error, ErrorCode, ErrorKind};

const MAX_IN_FLIGHT: usize = 5;
/// With this many batches unanswered the leader is busy, so a batch that is not full waits for a reply. A small batch
/// costs a node about as much as a large batch.
const MAX_IN_FLIGHT_FOR_PARTIAL: usize = 2;
/// After this long without an ack, the leader may have forgotten the producer because of `producer.id.expiration.ms`.
const MAY_EXPIRE_AFTER: std::time::Duration = std::time::Duration::from_secs(10);

/// A batch that has left the queue, and has been neither acknowledged nor failed.
struct InFlightBatch {
    bytes: Bytes,
    deadline: Instant,
    done: oneshot::Sender<BatchResult>,
    _memory: OwnedSemaphorePermit,
    /// Whether the batch has the sender's current producer epoch and a sequence number. Always true if the producer is
    /// not idempotent.
    is_sequenced: bool,
    /// `None` while the batch waits to be sent, or to be sent again.
    reply: Option<BoxFuture<'static, BatchResult>>,
    may_have_landed: bool,
    /// A later batch has been acknowledged. So this batch is either already in the log before that one, or must never
    /// be written.
    overtaken: bool,
}

/// The state of one partition's task. The task ends when the queue is closed and every batch is resolved.
pub(super) struct Sender {
    shared: Arc<SenderContext>,
    queue: Arc<Queue>,
    view: TopicWatch,
    partition: u32,
    in_flight: VecDeque<InFlightBatch>,
    /// The producer id, epoch and first sequence number for the next batch.
    stamp: Option<ProducerStamp>,
    route: Option<(Route, Caller)>,
    /// A leader that has no state for a producer accepts any sequence number as the first. So only one batch is sent at
    /// a time, until the leader has acknowledged one.
    leader_knows_producer: bool,
    last_ack: Instant,
    /// When to send again. A failure sets this, and the retry clears it.
    retry_at: Option<Instant>,
    backoff: ExponentialBackoff,
    last_error: Option<Error>,
    /// A batch has expired but may still be written, and the batches after it could then be written too.
    has_abandoned_batch: bool,
}

impl Sender {
    pub fn spawn(shared: Arc<SenderContext>, queue: Arc<Queue>, view: TopicWatch, partition: u32) {
        let stamp = shared.transaction.as_ref().map(|(_, producer)| producer.at_sequence(0));
        let sender = Sender {
            shared,
            queue,
            view,
            partition,
            in_flight: VecDeque::new(),
            stamp,
            route: None,
            leader_knows_producer: false,
            last_ack: Instant::now(),
            retry_at: None,
            backoff: retry_backoff(),
            last_error: None,
            has_abandoned_batch: false,
        };
        tokio::spawn(sender.run());
    }

    async fn run(mut self) {
        loop {
            self.expire();
            let mut wake_at = match self.drain_queue() {
                NextBatch::Closed if self.in_flight.is_empty() => return,
                NextBatch::NotBefore(due) => Some(due),
                _ => None,
            };
            let answered = self.in_flight.iter().all(|batch| batch.reply.is_none());
            if answered && self.retry_at.take_if(|due| Instant::now() >= *due).is_some() {
                self.leader_knows_producer = false;
            }
            if self.retry_at.is_none() && !self.in_flight.is_empty() {
                self.send().await;
            }
            let retry_at = self.retry_at.filter(|_| answered);
            wake_at =
                [wake_at, retry_at, self.in_flight.front().map(|batch| batch.deadline)].into_iter().flatten().min();

            let current_route = self.view.borrow().leader(self.partition).ok();
            if self.route.as_ref().is_some_and(|(leader, _)| Some(leader) != current_route.as_ref()) {
                self.reroute(current_route);
                continue;
            }
            let awaited =
                self.in_flight.iter_mut().enumerate().find_map(|(index, batch)| Some((index, batch.reply.as_mut()?)));
            let reply = async { if let Some((index, reply)) = awaited { Some((index, reply.await)) } else { None } };
            tokio::select! {
                biased;
                Some((index, outcome)) = reply => self.on_reply(index, outcome),
                () = self.queue.wake.notified() => {}
                () = leader_change(&mut self.view, self.partition, current_route.as_ref()) => self.retry_at = self.retry_at.map(|_| Instant::now()),
                Some(()) = async { sleep_until(wake_at?).await; Some(()) } => {}
            }
        }
    }

    /// Takes batches from the queue while fewer than [`MAX_IN_FLIGHT`] are in flight. Returns the reason why it
    /// stopped.
    fn drain_queue(&mut self) -> NextBatch {
        while self.in_flight.len() < MAX_IN_FLIGHT {
            let settings = &self.shared.settings;
            let QueuedBatch { records, opened, memory, done, .. } =
                match self.queue.next((self.in_flight.len() < MAX_IN_FLIGHT_FOR_PARTIAL).then_some(settings.linger)) {
                    NextBatch::Batch(batch) => batch,
                    other => return other,
                };
            let stamp = self.stamp.filter(|_| self.in_flight.iter().all(|batch| batch.is_sequenced));
            if let (Some(next), Some(_)) = (&mut self.stamp, stamp) {
                next.first_sequence = ProducerStamp::advance(next.first_sequence, records.count());
            }
            let kind = if self.shared.transaction.is_some() { BatchKind::Transactional } else { BatchKind::Plain };
            let bytes = records.finish_as(kind, settings.compression, stamp).1.freeze();
            let deadline = opened + settings.delivery_timeout;
            let is_sequenced = stamp.is_some() || !settings.idempotent;
            self.in_flight.push_back(InFlightBatch {
                bytes,
                deadline,
                done,
                _memory: memory,
                is_sequenced,
                reply: None,
                may_have_landed: false,
                overtaken: false,
            });
        }
        NextBatch::Nothing
    }

    async fn send(&mut self) {
        let Some(deadline) = self.in_flight.front().map(|batch| batch.deadline) else { return };
        let (leader, caller) = match tokio::time::timeout_at(deadline, self.prepare()).await {
            Ok(Ok(route)) => route,
            Ok(Err(error)) if error.is_retriable() => return self.retry_later(error),
            Ok(Err(error)) => {
                (0..self.in_flight.len()).for_each(|_| self.resolve(0, Err(error.clone())));
                return self.queue.wake.notify_one();
            }
            Err(_) => return,
        };
        let acks = self.shared.settings.acks;
        self.leader_knows_producer &= self.last_ack.elapsed() < MAY_EXPIRE_AFTER;
        // The first batch of a transaction must have the sequence number 0, so no other can take its place.
        let may_pipeline = self.leader_knows_producer || acks == Acks::None || self.shared.transaction.is_some();
        let limit = if may_pipeline { MAX_IN_FLIGHT } else { 1 };
        for batch in self.in_flight.iter_mut().take(limit).filter(|batch| batch.reply.is_none()) {
            // The leader's timeout ends before the batch's deadline, so that the leader's own timeout error arrives in
            // time.
            let timeout = millis(batch.deadline.saturating_duration_since(Instant::now()).mul_f32(0.9));
            let partition = leader.partition;
            let payload = vec![batch.bytes.clone()];
            batch.reply = Some(match (&self.shared.transaction, acks) {
                (Some((id, _)), _) => caller
                    .send(OutgoingFrame::new(&ProduceInTransaction { id: id.clone(), partition, timeout }, payload))
                    .map(|reply| reply?.decode().map(|ProducedInTransaction(produced)| Some(produced.base_offset)))
                    .map_err(from_net)
                    .boxed(),
                (None, Acks::None) => caller
                    .send_one_way(OutgoingFrame::new(&Produce { partition, acks, timeout }, payload))
                    .map(|written| written.map(|()| None).map_err(from_net))
                    .boxed(),
                (None, Acks::Leader | Acks::All) => caller
                    .send(OutgoingFrame::new(&Produce { partition, acks, timeout }, payload))
                    .map(|reply| reply?.decode().map(|produced: Produced| Some(produced.base_offset)))
                    .map_err(from_net)
                    .boxed(),
            });
        }
    }

    /// Opens a stream to the leader, and gives sequence numbers to the batches that have none.
    async fn prepare(&mut self) -> Result<(Route, Caller), Error> {
        if self.route.as_ref().is_none_or(|(_, caller)| caller.is_closed()) {
            let leader = self.view.borrow().leader(self.partition)?;
            let caller = tokio::select! {
                caller = self.shared.streams.get(&leader.target) => caller?,
                () = leader_change(&mut self.view, self.partition, Some(&leader)) => {
                    return Err(Error::refused(ErrorCode::NotLeaderOrFollower, "the leader changed"));
                }
            };
            self.reroute(None);
            self.route = Some((leader, caller));
        }
        if self.in_flight.iter().any(|batch| !batch.is_sequenced) {
            let mut stamp = match self.stamp {
                Some(stamp) => stamp,
                None => ProducerStamp { id: self.shared.producer_id().await?, epoch: 0, first_sequence: 0 },
            };
            for batch in self.in_flight.iter_mut().filter(|batch| !batch.is_sequenced) {
                let mut bytes = BytesMut::from(std::mem::take(&mut batch.bytes));
                let header = BatchHeader::parse(&bytes).map_err(|error| Error::new(ErrorKind::InvalidInput, error))?;
                BatchHeader { producer: Some(stamp), ..header }.write(&mut bytes);
                stamp.first_sequence = ProducerStamp::advance(stamp.first_sequence, header.span);
                batch.bytes = bytes.freeze();
                batch.is_sequenced = true;
            }
            self.stamp = Some(stamp);
        }
        self.route.clone().ok_or_else(|| Error::new(ErrorKind::Closed, "there is no stream to the leader"))
    }

    /// Stops using the old leader, without waiting for its replies. If only the leader epoch has changed, the stream
    /// and its pending replies are kept.
    fn reroute(&mut self, new: Option<Route>) {
        if let (Some((old, _)), Some(new)) = (&mut self.route, new)
            && (&old.target, old.partition) == (&new.target, new.partition)
        {
            *old = new;
            return;
        }
        self.route = None;
        self.leader_knows_producer = false;
        self.retry_at = None;
        for batch in &mut self.in_flight {
            batch.may_have_landed |= batch.reply.take().is_some();
        }
    }

    fn on_reply(&mut self, index: usize, outcome: BatchResult) {
        self.in_flight[index].reply = None;
        let error = match outcome {
            Ok(offset) => {
                self.in_flight.iter_mut().take(index).for_each(|earlier| earlier.overtaken = true);
                self.leader_knows_producer = true;
                self.last_ack = Instant::now();
                self.has_abandoned_batch = false;
                self.backoff = retry_backoff();
                self.last_error = None;
                return self.resolve(index, Ok(offset));
            }
            Err(error) => error,
        };
        self.in_flight[index].may_have_landed |= !error.is_definite_failure();
        match error.code() {
            // The cause is that an earlier batch failed, so this batch is retried after that one.
            Some(ErrorCode::OutOfOrderSequenceNumber) if index > 0 => {
                self.retry_at.get_or_insert_with(Instant::now);
            }
            // In a transaction only the coordinator changes the epoch, so the batch fails, and the transaction with it.
            Some(ErrorCode::OutOfOrderSequenceNumber) if self.shared.transaction.is_none() => self.bump_epoch(error),
            _ if error.is_retriable() => self.retry_later(error),
            _ => self.resolve(index, Err(error)),
        }
    }

    /// Starts a new producer epoch, and marks the batches in flight to get new sequence numbers. This is needed when an
    /// earlier batch has expired or was lost, so that the leader accepts none of the later batches. A batch that could
    /// then be duplicated or reordered fails instead.
    fn bump_epoch(&mut self, error: Error) {
        let cannot_resequence = |batch: &InFlightBatch, has_abandoned_batch| {
            batch.overtaken || (has_abandoned_batch && batch.may_have_landed)
        };
        while self.in_flight.front().is_some_and(|batch| cannot_resequence(batch, self.has_abandoned_batch)) {
            self.resolve(0, Err(error.clone()));
        }
        match self.stamp.as_mut().filter(|stamp| stamp.epoch < i16::MAX as u16) {
            Some(stamp) => {
                stamp.epoch += 1;
                stamp.first_sequence = 0;
            }
            None => return (0..self.in_flight.len()).for_each(|_| self.resolve(0, Err(error.clone()))),
        }
        for batch in &mut self.in_flight {
            batch.is_sequenced = false;
            batch.reply = None;
        }
        self.retry_at = Some(Instant::now());
    }

    fn retry_later(&mut self, error: Error) {
        if self.retry_at.is_none() {
            self.retry_at = Some(Instant::now() + next_delay(&mut self.backoff));
            self.last_error = Some(error);
            self.queue.wake.notify_one();
        }
    }

    /// Fails the batches whose delivery timeout has passed.
    fn expire(&mut self) {
        while let Some(batch) = self.in_flight.front_mut().filter(|batch| Instant::now() >= batch.deadline) {
            batch.may_have_landed |= batch.reply.is_some();
            self.has_abandoned_batch |= batch.may_have_landed;
            let waited = self.shared.settings.delivery_timeout.as_millis();
            let error =
                self.last_error.clone().unwrap_or_else(|| Error::new(ErrorKind::TimedOut, "the leader did not answer"));
            self.resolve(0, Err(error.with_subject(format_args!("not delivered in {waited} ms"))));
            self.queue.wake.notify_one();
        }
    }

    /// Removes a batch, and gives its result to the records that wait for it.
    fn resolve(&mut self, index: usize, outcome: BatchResult) {
        let Some(batch) = self.in_flight.remove(index) else { return };
        let outcome = outcome.map_err(|error| {
            let error = error
                .with_subject(format_args!("{}-{}", self.view.borrow().name, self.partition))
                .with_may_have_landed(batch.may_have_landed);
            lock(&self.shared.first_error).get_or_insert_with(|| error.clone());
            error
        });
        let _ = batch.done.send(outcome);
    }
}
