//! One partition's records, gathered into batches until its sender takes them.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use abreast_record::BatchBuilder;
use futures_util::FutureExt;
use futures_util::future::Shared;
use tokio::sync::{Notify, OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use super::record::{Delivery, Outcome, Record};
use crate::streams::lock;

pub(super) struct Gathered {
    pub records: BatchBuilder,
    pub opened: Instant,
    pub memory: OwnedSemaphorePermit,
    pub done: oneshot::Sender<Outcome>,
    outcome: Shared<oneshot::Receiver<Outcome>>,
    /// Nothing more fits, or nobody wants to wait for more.
    urgent: bool,
    /// The most that its records can come to.
    bound: usize,
}

#[derive(Default)]
struct State {
    batches: VecDeque<Gathered>,
    /// Of every batch that may be unresolved, taken or not.
    outcomes: VecDeque<Shared<oneshot::Receiver<Outcome>>>,
    last_size: usize,
    closed: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    pub wake: Notify,
}

pub(super) enum Next {
    Batch(Gathered),
    NotBefore(Instant),
    Nothing,
    Closed,
}

impl Queue {
    /// `memory` has a permit for each byte that the record can take.
    pub fn push(
        &self,
        record: &Record,
        timestamp: i64,
        partition: u32,
        memory: OwnedSemaphorePermit,
        batch_bytes: usize,
    ) -> Delivery {
        let state = &mut *lock(&self.state);
        let len = memory.num_permits();
        let batch = match state.batches.back_mut() {
            Some(open) if open.bound + len <= batch_bytes => {
                open.memory.merge(memory);
                open
            }
            _ => {
                let (done, outcome) = oneshot::channel();
                let outcome = outcome.shared();
                while state.outcomes.pop_front_if(|old| old.clone().now_or_never().is_some()).is_some() {}
                state.outcomes.push_back(outcome.clone());
                // A batch that follows a full one will likely fill up too. Outgrowing the guess costs a copy.
                let guess = (state.last_size + state.last_size / 2).min(batch_bytes);
                let expected = state.batches.back().map_or(guess, |_| batch_bytes).max(len);
                let records = BatchBuilder::with_capacity(expected + abreast_record::HEADER_LEN);
                self.wake.notify_one();
                state.batches.push_back_mut(Gathered {
                    records,
                    opened: Instant::now(),
                    memory,
                    done,
                    outcome,
                    urgent: false,
                    bound: 0,
                })
            }
        };
        let position = batch.records.count();
        batch.records.push(timestamp, record.key.as_deref(), record.value.as_deref(), &record.headers);
        batch.bound += len;
        if batch.bound + len > batch_bytes && !std::mem::replace(&mut batch.urgent, true) {
            self.wake.notify_one();
        }
        Delivery { batch: batch.outcome.clone(), partition, position }
    }

    /// With no `linger`, a batch that has room is left to fill.
    pub fn next(&self, linger: Option<Duration>) -> Next {
        let mut state = lock(&self.state);
        let Some(first) = state.batches.front() else { return if state.closed { Next::Closed } else { Next::Nothing } };
        if !first.urgent && state.batches.len() == 1 && !state.closed {
            match linger.map(|linger| first.opened + linger) {
                None => return Next::Nothing,
                Some(due) if Instant::now() < due => return Next::NotBefore(due),
                Some(_) => {}
            }
        }
        state.last_size = first.records.size();
        state.batches.pop_front().map_or(Next::Nothing, Next::Batch)
    }

    /// Ends the lingering of what is gathered now, and returns the outcomes still to come.
    pub fn hurry(&self) -> Vec<Shared<oneshot::Receiver<Outcome>>> {
        let mut state = lock(&self.state);
        if state.batches.back_mut().is_some_and(|open| !std::mem::replace(&mut open.urgent, true)) {
            self.wake.notify_one();
        }
        state.outcomes.iter().cloned().collect()
    }

    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.wake.notify_one();
    }
}
