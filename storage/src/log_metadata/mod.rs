//! What can be known about a log from its batch headers alone. Pure: the replication rules keep one for what they
//! have accepted, and the log keeps one for what it has written.

mod epochs;
mod producers;

use abreast_record::{BatchHeader, LeaderEpoch, Offset};
pub use epochs::{EpochEnd, EpochTable};
pub use producers::{Producers, Sequenced};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogMetadata {
    /// The first offset that may be read. It can fall inside a batch.
    pub start: Offset,
    /// The log end offset (LEO): the next offset to write.
    pub end: Offset,
    pub epochs: EpochTable,
    pub producers: Producers,
}

impl LogMetadata {
    pub fn empty_at(start: Offset) -> LogMetadata {
        LogMetadata { start, end: start, ..LogMetadata::default() }
    }

    /// An empty log that still knows what the producers wrote before its start.
    pub fn resuming_at(start: Offset, producers: Producers) -> LogMetadata {
        LogMetadata { producers, ..LogMetadata::empty_at(start) }
    }

    /// The epoch of the last batch, unless the log is empty.
    pub fn last_epoch(&self) -> Option<LeaderEpoch> {
        (self.end > self.start).then(|| self.epochs.at(Offset(self.end.0 - 1))).flatten()
    }

    pub fn record(&mut self, batch: &BatchHeader) {
        self.epochs.begin(batch.leader_epoch, batch.base_offset);
        self.producers.record(batch);
        self.end = batch.end_offset();
    }

    /// Forgets everything from `end` on. At or below the start, that leaves an empty log at `end`.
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
        self.epochs.forget_before(self.start);
    }
}
