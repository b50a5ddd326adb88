//! A group member's partitions, and the application's progress in each. The stream yields a record and updates the
//! progress under one lock, so the offsets of a paused assignment no longer advance.

use std::collections::BTreeMap;
use std::task::{Context, Poll, Waker};

use abreast_record::Offset;

use super::ConsumedRecord;
use super::reader::Reader;
use crate::Error;

/// The application's progress in one partition.
#[derive(Clone, Copy)]
struct PartitionProgress {
    /// The offset of the next record to yield.
    position: Offset,
    /// The offset that may be committed.
    processed: Offset,
    committed: Offset,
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
    partitions: BTreeMap<u32, PartitionProgress>,
    is_active: bool,
    /// The partitions have changed, and the reader has not been updated yet.
    has_changed: bool,
    /// The member has left the group after an error, so the stream ends.
    has_ended: bool,
    error: Option<Error>,
    waker: Option<Waker>,
}

impl Assignment {
    pub fn new(manual_commit: bool) -> Assignment {
        Assignment { manual_commit, ..Assignment::default() }
    }

    pub fn position(&self, partition: u32) -> Option<Offset> {
        self.partitions.get(&partition).map(|progress| progress.position)
    }

    /// Sets a partition's position. Returns false if the partition is no longer assigned to this member.
    pub fn advance(&mut self, partition: u32, position: Offset) -> bool {
        let Some(progress) = self.partitions.get_mut(&partition) else { return false };
        *progress = PartitionProgress {
            position,
            processed: if self.manual_commit { progress.processed } else { position },
            ..*progress
        };
        true
    }

    pub fn mark_done(&mut self) {
        self.partitions.values_mut().for_each(|progress| progress.processed = progress.position);
    }

    pub fn is_all_done(&self) -> bool {
        self.partitions.values().all(|progress| progress.processed == progress.position)
    }

    pub fn uncommitted(&self) -> Vec<(u32, Offset)> {
        let uncommitted = self.partitions.iter().filter(|(_, progress)| progress.committed != progress.processed);
        uncommitted.map(|(&partition, progress)| (partition, progress.processed)).collect()
    }

    pub fn record_committed(&mut self, offsets: &[(u32, Offset)]) {
        for &(partition, offset) in offsets {
            self.partitions.entry(partition).and_modify(|progress| progress.committed = offset);
        }
    }

    pub fn pause(&mut self) {
        self.is_active = false;
    }

    /// Starts a generation with these partitions and their committed offsets. If no other member has committed in a
    /// partition in the meantime, this member continues from its own position.
    pub fn resume(&mut self, generation: i32, starts: impl Iterator<Item = (u32, Offset)>) {
        let partitions = starts.map(|(partition, committed)| {
            let kept = self.partitions.get(&partition).filter(|old| old.committed == committed).copied();
            (partition, kept.unwrap_or(PartitionProgress { position: committed, processed: committed, committed }))
        });
        self.partitions = partitions.collect();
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
        match reader.poll(context) {
            Poll::Ready(Some(Ok(record))) => {
                self.advance(record.partition, record.offset.plus(1));
                Poll::Ready(Some(Ok(record)))
            }
            Poll::Ready(item) if item.is_some() || reader.ends.is_some() => Poll::Ready(item),
            // A member with nothing to read waits for the next rebalance.
            _ => {
                self.waker = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }
}
