//! Collects one partition's records into batches, until the partition's sender takes them.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use abreast_record::BatchBuilder;
use futures_util::FutureExt;
use futures_util::future::Shared;
use tokio::sync::{Notify, OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use super::record::{BatchResult, Delivery, Record};
use crate::streams::lock;

/// A batch in the queue. Records are added only to the last batch.
pub(super) struct QueuedBatch {
    pub records: BatchBuilder,
    pub opened: Instant,
    pub memory: OwnedSemaphorePermit,
    pub done: oneshot::Sender<BatchResult>,
    outcome: Shared<oneshot::Receiver<BatchResult>>,
    /// The batch is full or is being flushed, so it does not linger.
    is_ready: bool,
    /// An upper bound on the encoded size of the batch's records.
    max_size: usize,
}

/// The part of a [`Queue`] that its lock protects.
#[derive(Default)]
struct State {
    batches: VecDeque<QueuedBatch>,
    /// The results of all batches that may be unresolved, including batches that the sender has taken.
    outcomes: VecDeque<Shared<oneshot::Receiver<BatchResult>>>,
    /// The size of the last batch that the sender took.
    last_size: usize,
    closed: bool,
}

/// One partition's batches. The producer pushes records, and the partition's sender takes batches when `wake` is
/// notified.
#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    pub wake: Notify,
}

/// What the queue has for the sender.
pub(super) enum NextBatch {
    Batch(QueuedBatch),
    /// The only batch is not full, and lingers until this time.
    NotBefore(Instant),
    Nothing,
    Closed,
}

impl Queue {
    /// Adds a record. `memory` has one permit for each byte that the encoded record may need.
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
            Some(open) if open.max_size + len <= batch_bytes => {
                open.memory.merge(memory);
                open
            }
            _ => {
                let (done, outcome) = oneshot::channel();
                let outcome = outcome.shared();
                while state.outcomes.pop_front_if(|old| old.clone().now_or_never().is_some()).is_some() {}
                state.outcomes.push_back(outcome.clone());
                // A batch that follows a full batch will probably fill up too. If a batch outgrows its buffer, the
                // buffer is copied.
                let guess = (state.last_size + state.last_size / 2).min(batch_bytes);
                let expected = state.batches.back().map_or(guess, |_| batch_bytes).max(len);
                let records = BatchBuilder::with_capacity(expected + abreast_record::HEADER_LEN);
                self.wake.notify_one();
                state.batches.push_back_mut(QueuedBatch {
                    records,
                    opened: Instant::now(),
                    memory,
                    done,
                    outcome,
                    is_ready: false,
                    max_size: 0,
                })
            }
        };
        let position = batch.records.count();
        batch.records.push(timestamp, record.key.as_deref(), record.value.as_deref(), &record.headers);
        batch.max_size += len;
        if batch.max_size + len > batch_bytes && !std::mem::replace(&mut batch.is_ready, true) {
            self.wake.notify_one();
        }
        Delivery { batch: batch.outcome.clone(), partition, position }
    }

    /// Takes the oldest batch if it is ready. If `linger` is `None`, a batch that is not full stays in the queue
    /// however old it is.
    pub fn next(&self, linger: Option<Duration>) -> NextBatch {
        let mut state = lock(&self.state);
        let Some(first) = state.batches.front() else {
            return if state.closed { NextBatch::Closed } else { NextBatch::Nothing };
        };
        if !first.is_ready && state.batches.len() == 1 && !state.closed {
            match linger.map(|linger| first.opened + linger) {
                None => return NextBatch::Nothing,
                Some(due) if Instant::now() < due => return NextBatch::NotBefore(due),
                Some(_) => {}
            }
        }
        state.last_size = first.records.size();
        state.batches.pop_front().map_or(NextBatch::Nothing, NextBatch::Batch)
    }

    /// Makes the queued batches ready at once, and returns the results that may still be pending.
    pub fn flush(&self) -> Vec<Shared<oneshot::Receiver<BatchResult>>> {
        let mut state = lock(&self.state);
        if state.batches.back_mut().is_some_and(|open| !std::mem::replace(&mut open.is_ready, true)) {
            self.wake.notify_one();
        }
        state.outcomes.iter().cloned().collect()
    }

    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.wake.notify_one();
    }
}
