//! One group's offsets in memory. Among the offsets that have taken effect in a partition, the last in the log counts.

use std::collections::BTreeMap;

use abreast_record::{PartitionId, ProducerId, TransactionOutcome};

use super::records::{CommittedOffset, Entry};

/// The estimated size of an offset in memory or in a batch, not counting the group's name and the offset's metadata.
pub(super) const OFFSET_OVERHEAD: usize = 96;

/// A group's offset in one partition.
#[derive(Default)]
pub(super) struct OffsetState {
    /// `None` until the first commit has taken effect.
    pub committed: Option<CommittedOffset>,
    /// How many writes of this offset have no outcome yet.
    pending_writes: u32,
    /// How many of those writes belong to transactions.
    transactional_writes: u32,
    /// The offsets of open transactions, in the log's order. One that a later offset has superseded is `None`.
    in_transactions: Vec<(ProducerId, Option<CommittedOffset>)>,
}

impl OffsetState {
    /// Whether no open transaction has an offset here.
    pub fn is_stable(&self) -> bool {
        self.transactional_writes == 0 && self.in_transactions.is_empty()
    }

    /// Whether the offset may be about to change.
    pub fn is_changing(&self) -> bool {
        self.pending_writes > 0 || !self.is_stable()
    }

    fn memory_bytes(&self) -> usize {
        let offsets = self.in_transactions.iter().map(|(_, offset)| offset).chain([&self.committed]);
        let bytes = offsets.map(|offset| OFFSET_OVERHEAD + offset.as_ref().map_or(0, |offset| offset.metadata.len()));
        if self.committed.is_some() || self.is_changing() { bytes.sum() } else { 0 }
    }

    /// `earlier` is how many entries of `in_transactions` are before `offset` in the log.
    fn commit(&mut self, offset: CommittedOffset, earlier: usize) {
        self.committed = Some(offset);
        self.in_transactions[..earlier].iter_mut().for_each(|(_, superseded)| *superseded = None);
    }
}

/// One group's offsets, by partition. Call [`begin_write`](Self::begin_write) when a record is queued,
/// [`apply`](Self::apply) when it is committed or replayed, and [`end_write`](Self::end_write) after any outcome.
#[derive(Default)]
pub(super) struct Offsets {
    by_partition: BTreeMap<PartitionId, OffsetState>,
    /// The partitions in which each producer's open transaction has had an offset.
    by_producer: BTreeMap<ProducerId, Vec<PartitionId>>,
    bytes: usize,
}

impl Offsets {
    pub fn is_empty(&self) -> bool {
        self.by_partition.is_empty()
    }

    pub fn len(&self) -> usize {
        self.by_partition.len()
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = (PartitionId, &OffsetState)> {
        self.by_partition.iter().map(|(&partition, state)| (partition, state))
    }

    pub fn get(&self, partition: PartitionId) -> Option<&OffsetState> {
        self.by_partition.get(&partition)
    }

    /// Changes one partition's state, and forgets the partition if nothing is left of it.
    fn change(&mut self, partition: PartitionId, change: impl FnOnce(&mut OffsetState)) {
        let state = self.by_partition.entry(partition).or_default();
        self.bytes -= state.memory_bytes();
        change(state);
        match state.memory_bytes() {
            0 => drop(self.by_partition.remove(&partition)),
            bytes => self.bytes += bytes,
        }
    }

    pub fn begin_write(&mut self, partition: PartitionId, is_transactional: bool) {
        self.change(partition, |state| {
            state.pending_writes += 1;
            state.transactional_writes += u32::from(is_transactional);
        });
    }

    pub fn end_write(&mut self, partition: PartitionId, is_transactional: bool) {
        self.change(partition, |state| {
            state.pending_writes -= 1;
            state.transactional_writes -= u32::from(is_transactional);
        });
    }

    /// Applies the next record of the log. `offset` is `None` for a tombstone, which also deletes the offsets of open
    /// transactions. With a `producer`, the offset waits for the end of that producer's transaction.
    pub fn apply(&mut self, partition: PartitionId, offset: Option<CommittedOffset>, producer: Option<ProducerId>) {
        let mut is_new = false;
        self.change(partition, |state| match (offset, producer) {
            (None, _) => {
                state.committed = None;
                state.in_transactions.clear();
            }
            (Some(offset), None) => state.commit(offset, state.in_transactions.len()),
            (Some(offset), Some(producer)) => {
                is_new = state.in_transactions.extract_if(.., |(id, _)| *id == producer).count() == 0;
                state.in_transactions.push((producer, Some(offset)));
            }
        });
        if let Some(producer) = producer.filter(|_| is_new) {
            self.by_producer.entry(producer).or_default().push(partition);
        }
    }

    pub fn end_transaction(&mut self, producer: ProducerId, outcome: TransactionOutcome) {
        for partition in self.by_producer.remove(&producer).unwrap_or_default() {
            self.change(partition, |state| {
                let Some(position) = state.in_transactions.iter().position(|(id, _)| *id == producer) else { return };
                let (_, offset) = state.in_transactions.remove(position);
                if let Some(offset) = offset.filter(|_| outcome == TransactionOutcome::Commit) {
                    state.commit(offset, position);
                }
            });
        }
    }

    /// A tombstone for every offset, including the offsets that have not taken effect yet.
    pub fn tombstones(&self) -> impl Iterator<Item = Entry> {
        self.by_partition.keys().map(|&partition| Entry::Offset(partition, None))
    }
}
