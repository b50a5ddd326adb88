//! The state of a log that follows from its batch headers alone. This module does no I/O.

mod epochs;
mod producers;

use abreast_record::{BatchHeader, LeaderEpoch, Offset};
pub use epochs::{EpochEnd, EpochTable};
pub use producers::{ProducerStates, SequenceCheck};
use serde::{Deserialize, Serialize};

/// A log's start and end offsets, leader epochs and idempotent producers.
///
/// The replication core keeps one for the batches that it has accepted, and the log keeps one for the batches that it
/// has written. Each calls [`record`](Self::record) for every batch, in offset order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogMetadata {
    /// The log start offset: the first offset that may be read. It can be inside a batch.
    pub start: Offset,
    /// The log end offset (LEO): the next offset to write.
    pub end: Offset,
    pub epochs: EpochTable,
    pub producers: ProducerStates,
}

impl LogMetadata {
    pub fn empty_at(start: Offset) -> LogMetadata {
        LogMetadata { start, end: start, ..LogMetadata::default() }
    }

    /// The metadata of an empty log, with the producer state from the batches before `start`.
    pub fn resuming_at(start: Offset, producers: ProducerStates) -> LogMetadata {
        LogMetadata { producers, ..LogMetadata::empty_at(start) }
    }

    /// The leader epoch of the last batch, or `None` if the log is empty.
    pub fn last_epoch(&self) -> Option<LeaderEpoch> {
        (self.end > self.start).then(|| self.epochs.at(Offset(self.end.0 - 1))).flatten()
    }

    pub fn record(&mut self, batch: &BatchHeader) {
        self.epochs.begin(batch.leader_epoch, batch.base_offset);
        self.producers.record(batch);
        self.end = batch.end_offset();
    }

    /// Forgets everything from `end` on. If `end` is at or below the start offset, the result is an empty log at `end`.
    pub fn truncate(&mut self, end: Offset) {
        if end < self.start {
            *self = LogMetadata::empty_at(end);
        }
        self.end = self.end.min(end);
        self.epochs.truncate(self.end);
        self.producers.truncate(self.end);
    }

    pub fn advance_start(&mut self, start: Offset) {
        self.start = self.start.max(start.min(self.end));
        self.epochs.truncate_start(self.start);
    }
}
