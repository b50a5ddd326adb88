//! The state of a log that follows from its batch headers alone. This module does no I/O.

mod epochs;
mod producers;
mod transactions;

use abreast_record::{BatchHeader, LeaderEpoch, Offset};
pub use epochs::{EpochEnd, EpochTable};
pub use producers::{ProducerDescription, ProducerStates, SequenceCheck};
use serde::{Deserialize, Serialize};
pub use transactions::{AbortedBatches, AbortedTransaction, OpenTransaction, RecentMarker, Transactions};

/// A log's start and end offsets, leader epochs, producers and transactions.
///
/// The replication core keeps one for the batches that it has accepted, and the log keeps one for the batches that it
/// has written. Each calls [`record`](Self::record) for every batch, in offset order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredMetadata", into = "StoredMetadata")]
pub struct LogMetadata {
    /// The log start offset: the first offset that may be read. It can be inside a batch.
    pub start: Offset,
    /// The log end offset (LEO): the next offset to write.
    pub end: Offset,
    pub epochs: EpochTable,
    pub producers: ProducerStates,
}

/// The JSON of a [`LogMetadata`].
#[derive(Serialize, Deserialize)]
struct StoredMetadata {
    start: Offset,
    end: Offset,
    epochs: EpochTable,
    producers: ProducerStates,
    /// Since format 2.
    #[serde(default, skip_serializing_if = "Transactions::is_empty")]
    transactions: Transactions,
}

impl From<LogMetadata> for StoredMetadata {
    fn from(LogMetadata { start, end, epochs, mut producers }: LogMetadata) -> StoredMetadata {
        let transactions = std::mem::take(&mut producers.transactions);
        StoredMetadata { start, end, epochs, producers, transactions }
    }
}

impl From<StoredMetadata> for LogMetadata {
    fn from(StoredMetadata { start, end, epochs, mut producers, transactions }: StoredMetadata) -> LogMetadata {
        producers.transactions = transactions;
        producers.transactions.rebuild_offsets();
        LogMetadata { start, end, epochs, producers }
    }
}

impl LogMetadata {
    /// The oldest format that can hold this metadata. A log has transactions only at feature level 2 or above.
    pub fn format(&self) -> u32 {
        if self.producers.transactions.is_empty() { crate::FIRST_FORMAT } else { 2 }
    }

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
        self.producers.transactions.forget_aborted(self.start);
    }
}
