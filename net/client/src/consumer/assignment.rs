//! A group member's partitions, and the application's progress in each. The stream yields a record and updates the
//! progress under one lock, so the offsets of a paused assignment no longer advance.

use std::collections::BTreeMap;
use std::task::{Context, Poll, Waker};

use abreast_record::{Offset, PartitionId};

use super::ConsumedRecord;
use super::reader::Reader;
use crate::Error;

/// The application's progress in one partition.
#[derive(Clone, Copy)]
struct PartitionProgress {
    /// The offset of the next record to yield.
    position: Offset,
    /// There is no record from `position` up to this offset. Committing it leaves the group with no lag for markers and
    /// aborted records.
    reached: Offset,
    /// The offset that may be committed.
    processed: Offset,
    committed: Offset,
    /// The lowest position since the member got the partition, or was rewound.
    first: Offset,
}

impl PartitionProgress {
    fn at(committed: Offset) -> PartitionProgress {
        PartitionProgress { position: committed, reached: committed, processed: committed, committed, first: committed }
    }

    /// Whether a reader that starts at `offset` gets the record that this member would yield next.
    fn is_at(&self, offset: Offset) -> bool {
        (self.position..=self.reached).contains(&offset)
    }
}

/// The state that a consumer's stream shares with its membership task. The task calls `resume` after each rebalance,
/// and `pause` before the next. The stream yields records only in between.
#[derive(Default)]
pub(super) struct Assignment {
    /// If true, a record counts as processed only after `mark_done`.
    manual_commit: bool,
    pub member_id: String,
    /// The generation in which the partitions were assigned.
    pub generation: i32,
    partitions: BTreeMap<PartitionId, PartitionProgress>,
    is_active: bool,
    /// The partitions have changed, and the reader has not been updated yet.
    has_changed: bool,
    /// The stream has yielded records that were not committed, and another member may since have read them too.
    pub has_lost_progress: bool,
    /// The member has left the group after an error, so the stream ends.
    pub has_ended: bool,
    error: Option<Error>,
    waker: Option<Waker>,
}

impl Assignment {
    pub fn new(manual_commit: bool) -> Assignment {
        Assignment { manual_commit, ..Assignment::default() }
    }

    pub fn position(&self, partition: PartitionId) -> Option<Offset> {
        self.partitions.get(&partition).map(|progress| progress.position)
    }

    /// Sets a partition's position. Returns false if the partition is no longer assigned to this member.
    pub fn advance(&mut self, partition: PartitionId, position: Offset) -> bool {
        let Some(progress) = self.partitions.get_mut(&partition) else { return false };
        *progress = PartitionProgress {
            position,
            reached: position,
            first: progress.first.min(position),
            processed: if self.manual_commit { progress.processed } else { position },
            ..*progress
        };
        true
    }

    fn skip(&mut self, partition: PartitionId, offset: Offset) {
        if let Some(progress) = self.partitions.get_mut(&partition) {
            progress.reached = progress.reached.max(offset);
            if !self.manual_commit {
                progress.processed = progress.reached;
            }
        }
    }

    pub fn mark_done(&mut self) {
        self.partitions.values_mut().for_each(|progress| progress.processed = progress.reached);
    }

    /// Makes `offset` the one to commit. Returns false if the partition is no longer assigned to this member, or if the
    /// offset is from a record of an earlier assignment or position.
    pub fn store(&mut self, partition: PartitionId, offset: Offset) -> bool {
        let progress = self
            .partitions
            .get_mut(&partition)
            .filter(|progress| (progress.first..=progress.reached).contains(&offset));
        progress.map(|progress| progress.processed = offset).is_some()
    }

    pub fn is_all_done(&self) -> bool {
        self.partitions.values().all(|progress| progress.is_at(progress.processed))
    }

    pub fn uncommitted(&self) -> Vec<(PartitionId, Offset)> {
        let uncommitted = self.partitions.iter().filter(|(_, progress)| progress.committed != progress.processed);
        uncommitted.map(|(&partition, progress)| (partition, progress.processed)).collect()
    }

    pub fn record_committed(&mut self, offsets: &[(PartitionId, Offset)]) {
        for &(partition, offset) in offsets {
            self.partitions.entry(partition).and_modify(|progress| progress.committed = offset);
        }
    }

    /// The positions that differ from the committed offsets.
    pub fn yielded(&self) -> Vec<(PartitionId, Offset)> {
        let moved = self.partitions.iter().filter(|(_, progress)| progress.committed != progress.reached);
        moved.map(|(&partition, progress)| (partition, progress.reached)).collect()
    }

    /// Records that a transaction has committed these offsets.
    pub fn record_transaction(&mut self, offsets: &[(PartitionId, Offset)]) {
        for &(partition, offset) in offsets {
            if let Some(progress) = self.partitions.get_mut(&partition).filter(|progress| progress.is_at(offset)) {
                progress.processed = offset;
                progress.committed = offset;
            }
        }
    }

    pub fn partitions(&self) -> Vec<PartitionId> {
        self.partitions.keys().copied().collect()
    }

    /// Moves each partition to its offset in `committed`, or else to the last committed offset that this member knows.
    pub fn rewind(&mut self, committed: &BTreeMap<PartitionId, Offset>) {
        for (partition, progress) in &mut self.partitions {
            let committed = committed.get(partition).copied().unwrap_or(progress.committed);
            *progress = PartitionProgress::at(committed);
        }
        self.has_changed = true;
        self.has_lost_progress = false;
    }

    pub fn pause(&mut self) {
        self.is_active = false;
    }

    /// Starts a generation with these partitions and their committed offsets. If no other member has committed in a
    /// partition in the meantime, this member continues from its own position.
    pub fn resume(&mut self, generation: i32, starts: impl Iterator<Item = (PartitionId, Offset)>) {
        let partitions = starts.map(|(partition, committed)| {
            let kept = self.partitions.get(&partition).filter(|old| old.committed == committed).copied();
            (partition, kept.unwrap_or(PartitionProgress::at(committed)))
        });
        let new: BTreeMap<_, _> = partitions.collect();
        self.has_lost_progress |= self.partitions.iter().any(|(partition, old)| {
            !old.is_at(old.committed) && new.get(partition).is_none_or(|new| new.position != old.position)
        });
        self.partitions = new;
        self.generation = generation;
        self.is_active = true;
        self.has_changed = true;
        self.error = None;
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    /// Makes the stream yield this error next. If `is_final` is true, the stream then ends.
    pub fn report(&mut self, error: Error, is_final: bool) {
        self.error = Some(error);
        self.has_ended = is_final;
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    /// Ready once the member has its partitions, or has an error to report.
    pub fn poll_active(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        match self.error.take() {
            Some(error) => Poll::Ready(Err(error)),
            None if self.is_active => Poll::Ready(Ok(())),
            None => {
                self.waker = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }

    pub fn poll(
        &mut self,
        reader: &mut Reader,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<ConsumedRecord, Error>>> {
        if self.has_ended {
            return Poll::Ready(self.error.take().map(Err));
        }
        std::task::ready!(self.poll_active(context))?;
        if std::mem::take(&mut self.has_changed) {
            reader.reassign(
                self.partitions.iter().map(|(&partition, progress)| (partition, progress.position)).collect(),
            );
        }
        let polled = reader.poll(context);
        while let Some((partition, offset)) = reader.skipped.pop_first() {
            self.skip(partition, offset);
        }
        match polled {
            Poll::Ready(Some(Ok((partition, record)))) => {
                self.advance(partition, record.offset.plus(1));
                Poll::Ready(Some(Ok(record)))
            }
            Poll::Ready(Some(Err(error))) => Poll::Ready(Some(Err(error))),
            Poll::Ready(None) if reader.ends.is_some() => Poll::Ready(None),
            // A member with nothing to read waits for the next rebalance.
            _ => {
                self.waker = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }
}
