//! The task that sends one partition's batches, in order, and retries them wherever the leader goes.
//!
//! After a failure nothing new is sent until every batch in flight has been answered, and then all that are left go
//! again, oldest first. So at most five are ever unresolved, which is as many as a leader recognises as repeats.

use std::collections::VecDeque;
use std::sync::Arc;

use abreast_net::api::{Acks, Produce, Produced};
use abreast_net::frame::Outgoing;
use abreast_net::rpc::Caller;
use abreast_record::{BatchHeader, ProducerStamp};
use backon::ExponentialBackoff;
use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::{Instant, sleep_until};

use super::Shared;
use super::queue::{Gathered, Next, Queue};
use super::record::Outcome;
use crate::cluster::{millis, next_delay, retry_backoff};
use crate::error::from_net;
use crate::streams::lock;
use crate::topic::{Leader, TopicWatch, leader_change};
use crate::{Error, ErrorCode, ErrorKind};

const MAX_IN_FLIGHT: usize = 5;
/// With this many batches unanswered the leader is busy, and one that is not full waits for an answer. A batch costs a
/// node much the same whatever it holds.
const MAX_UNFILLED: usize = 2;

struct Flight {
    bytes: Bytes,
    deadline: Instant,
    done: oneshot::Sender<Outcome>,
    _memory: OwnedSemaphorePermit,
    /// Whether it bears this sender's current epoch and a sequence number.
    numbered: bool,
    reply: Option<BoxFuture<'static, Outcome>>,
    may_have_landed: bool,
    /// A later batch has been acked, so this one is in the log before it or must never be.
    overtaken: bool,
}

pub(super) struct Sender {
    shared: Arc<Shared>,
    queue: Arc<Queue>,
    view: TopicWatch,
    partition: u32,
    flights: VecDeque<Flight>,
    /// The stamp of the next batch.
    stamp: Option<ProducerStamp>,
    route: Option<(Leader, Caller)>,
    /// A leader that knows nothing of a producer takes any batch as its first. So only one is sent until one succeeds.
    is_known: bool,
    /// Set by a failure, and cleared by sending again.
    retry_at: Option<Instant>,
    backoff: ExponentialBackoff,
    last_error: Option<Error>,
    /// A batch was given up that may yet land, and could let those behind it land too.
    has_loose_end: bool,
}

impl Sender {
    pub fn spawn(shared: Arc<Shared>, queue: Arc<Queue>, view: TopicWatch, partition: u32) {
        let sender = Sender {
            shared,
            queue,
            view,
            partition,
            flights: VecDeque::new(),
            stamp: None,
            route: None,
            is_known: false,
            retry_at: None,
            backoff: retry_backoff(),
            last_error: None,
            has_loose_end: false,
        };
        tokio::spawn(sender.run());
    }

    async fn run(mut self) {
        loop {
            self.expire();
            let mut wake_at = match self.gather() {
                Next::Closed if self.flights.is_empty() => return,
                Next::NotBefore(due) => Some(due),
                _ => None,
            };
            let answered = self.flights.iter().all(|flight| flight.reply.is_none());
            if answered && self.retry_at.take_if(|at| Instant::now() >= *at).is_some() {
                self.is_known = false;
            }
            if self.retry_at.is_none() && !self.flights.is_empty() {
                self.send().await;
            }
            let retry_at = self.retry_at.filter(|_| answered);
            wake_at =
                [wake_at, retry_at, self.flights.front().map(|flight| flight.deadline)].into_iter().flatten().min();

            let known = self.view.borrow().leader(self.partition).ok();
            if self.route.as_ref().is_some_and(|(leader, _)| Some(leader) != known.as_ref()) {
                self.reroute(known);
                continue;
            }
            let awaited =
                self.flights.iter_mut().enumerate().find_map(|(at, flight)| Some((at, flight.reply.as_mut()?)));
            let reply = async { if let Some((at, reply)) = awaited { Some((at, reply.await)) } else { None } };
            tokio::select! {
                biased;
                Some((at, outcome)) = reply => self.on_reply(at, outcome),
                () = self.queue.wake.notified() => {}
                () = leader_change(&mut self.view, self.partition, known.as_ref()) => self.retry_at = self.retry_at.map(|_| Instant::now()),
                Some(()) = async { sleep_until(wake_at?).await; Some(()) } => {}
            }
        }
    }

    /// Takes batches from the queue as far as there is a place for them, and says why it stopped.
    fn gather(&mut self) -> Next {
        while self.flights.len() < MAX_IN_FLIGHT {
            let settings = &self.shared.settings;
            let Gathered { records, opened, memory, done, .. } =
                match self.queue.next((self.flights.len() < MAX_UNFILLED).then_some(settings.linger)) {
                    Next::Batch(batch) => batch,
                    other => return other,
                };
            let stamp = self.stamp.filter(|_| self.flights.iter().all(|flight| flight.numbered));
            if let (Some(next), Some(_)) = (&mut self.stamp, stamp) {
                next.first_sequence = ProducerStamp::advance(next.first_sequence, records.count());
            }
            let (bytes, deadline) =
                (records.finish(settings.compression, stamp).freeze(), opened + settings.delivery_timeout);
            let numbered = stamp.is_some() || !settings.idempotent;
            self.flights.push_back(Flight {
                bytes,
                deadline,
                done,
                _memory: memory,
                numbered,
                reply: None,
                may_have_landed: false,
                overtaken: false,
            });
        }
        Next::Nothing
    }

    async fn send(&mut self) {
        let Some(deadline) = self.flights.front().map(|flight| flight.deadline) else { return };
        let (leader, caller) = match tokio::time::timeout_at(deadline, self.prepare()).await {
            Ok(Ok(route)) => route,
            Ok(Err(error)) if error.is_passing() => return self.retry_later(error),
            Ok(Err(error)) => {
                (0..self.flights.len()).for_each(|_| self.resolve(0, Err(error.clone())));
                return self.queue.wake.notify_one();
            }
            Err(_) => return,
        };
        let acks = self.shared.settings.acks;
        let limit = if self.is_known || acks == Acks::None { MAX_IN_FLIGHT } else { 1 };
        for flight in self.flights.iter_mut().take(limit).filter(|flight| flight.reply.is_none()) {
            // Short of the deadline, so that the leader's account of the wait arrives.
            let timeout = millis(flight.deadline.saturating_duration_since(Instant::now()).mul_f32(0.9));
            let request =
                Outgoing::new(&Produce { partition: leader.partition, acks, timeout }, vec![flight.bytes.clone()]);
            flight.reply = Some(match acks {
                Acks::None => caller.send_one_way(request).map(|taken| taken.map(|()| None).map_err(from_net)).boxed(),
                Acks::Leader | Acks::All => caller
                    .send(request)
                    .map(|reply| {
                        Ok(Some(reply.and_then(|frame| frame.decode::<Produced>()).map_err(from_net)?.base_offset))
                    })
                    .boxed(),
            });
        }
    }

    /// Finds the leader, and numbers the batches that are not.
    async fn prepare(&mut self) -> Result<(Leader, Caller), Error> {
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
        if self.flights.iter().any(|flight| !flight.numbered) {
            let mut stamp = match self.stamp {
                Some(stamp) => stamp,
                None => ProducerStamp { id: self.shared.producer_id().await?, epoch: 0, first_sequence: 0 },
            };
            for flight in self.flights.iter_mut().filter(|flight| !flight.numbered) {
                let mut bytes = BytesMut::from(std::mem::take(&mut flight.bytes));
                let header = BatchHeader::parse(&bytes).map_err(|error| Error::new(ErrorKind::InvalidInput, error))?;
                BatchHeader { producer: Some(stamp), ..header }.write(&mut bytes);
                stamp.first_sequence = ProducerStamp::advance(stamp.first_sequence, header.span);
                (flight.bytes, flight.numbered) = (bytes.freeze(), true);
            }
            self.stamp = Some(stamp);
        }
        self.route.clone().ok_or_else(|| Error::new(ErrorKind::Closed, "there is no route"))
    }

    /// Leaves the old leader without waiting for its answers, unless it is the new one too.
    fn reroute(&mut self, new: Option<Leader>) {
        if let (Some((old, _)), Some(new)) = (&mut self.route, new)
            && (&old.target, old.partition) == (&new.target, new.partition)
        {
            *old = new;
            return;
        }
        (self.route, self.is_known, self.retry_at) = (None, false, None);
        for flight in &mut self.flights {
            flight.may_have_landed |= flight.reply.take().is_some();
        }
    }

    fn on_reply(&mut self, at: usize, outcome: Outcome) {
        self.flights[at].reply = None;
        let error = match outcome {
            Ok(offset) => {
                self.flights.iter_mut().take(at).for_each(|earlier| earlier.overtaken = true);
                (self.is_known, self.has_loose_end) = (true, false);
                (self.backoff, self.last_error) = (retry_backoff(), None);
                return self.resolve(at, Ok(offset));
            }
            Err(error) => error,
        };
        self.flights[at].may_have_landed |= !error.is_definite();
        match error.code() {
            // Because the batch before it failed.
            Some(ErrorCode::OutOfOrderSequenceNumber) if at > 0 => drop(self.retry_at.get_or_insert_with(Instant::now)),
            Some(ErrorCode::OutOfOrderSequenceNumber) => self.renumber(error),
            _ if error.is_passing() => self.retry_later(error),
            _ => self.resolve(at, Err(error)),
        }
    }

    /// An earlier batch was given up or lost, so the leader has none of these. They start a new epoch.
    fn renumber(&mut self, error: Error) {
        let cannot_move = |flight: &Flight, loose_end| flight.overtaken || (loose_end && flight.may_have_landed);
        while self.flights.front().is_some_and(|flight| cannot_move(flight, self.has_loose_end)) {
            self.resolve(0, Err(error.clone()));
        }
        match self.stamp.as_mut().filter(|stamp| stamp.epoch < i16::MAX as u16) {
            Some(stamp) => (stamp.epoch, stamp.first_sequence) = (stamp.epoch + 1, 0),
            None => return (0..self.flights.len()).for_each(|_| self.resolve(0, Err(error.clone()))),
        }
        self.flights.iter_mut().for_each(|flight| (flight.numbered, flight.reply) = (false, None));
        self.retry_at = Some(Instant::now());
    }

    fn retry_later(&mut self, error: Error) {
        if self.retry_at.is_none() {
            self.retry_at = Some(Instant::now() + next_delay(&mut self.backoff));
            self.last_error = Some(error);
            self.queue.wake.notify_one();
        }
    }

    fn expire(&mut self) {
        while let Some(flight) = self.flights.front_mut().filter(|flight| Instant::now() >= flight.deadline) {
            flight.may_have_landed |= flight.reply.is_some();
            self.has_loose_end |= flight.may_have_landed;
            let waited = self.shared.settings.delivery_timeout.as_millis();
            let error =
                self.last_error.clone().unwrap_or_else(|| Error::new(ErrorKind::TimedOut, "the leader did not answer"));
            self.resolve(0, Err(error.about(format_args!("not delivered in {waited} ms"))));
            self.queue.wake.notify_one();
        }
    }

    fn resolve(&mut self, at: usize, outcome: Outcome) {
        let Some(flight) = self.flights.remove(at) else { return };
        let outcome = outcome.map_err(|error| {
            let error = error
                .about(format_args!("{}-{}", self.view.borrow().name, self.partition))
                .landed_if(flight.may_have_landed);
            lock(&self.shared.first_error).get_or_insert_with(|| error.clone());
            error
        });
        let _ = flight.done.send(outcome);
    }
}
