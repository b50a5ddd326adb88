//! A model of one partition's log on disk. It does what the real log promises, and nothing more.

use std::collections::VecDeque;
use std::ops::Range;

use abreast_record::Offset;
use abreast_storage::{Batch, Damage, LogMetadata, ProducerStates, Progress, RecoveredLog};

use crate::cleaner::CompactionPass;

/// A change to a log that waits for the disk.
#[derive(Debug)]
pub enum Operation {
    Append(Batch),
    Truncate(Offset),
    Reset(Offset, ProducerStates),
}

/// One replica's log. [`enqueue`](Self::enqueue) accepts an operation, [`step`](Self::step) writes it to the page
/// cache, and [`sync`](Self::sync) makes it durable. After [`crash`](Self::crash), call [`recover`](Self::recover).
#[derive(Default)]
pub struct ModelLog {
    pub queued: VecDeque<Operation>,
    pub written: Vec<Batch>,
    pub start: Offset,
    pub synced: Offset,
    /// The offset up to which the log is compacted.
    pub cleaned: Offset,
    /// The highest value that `cleaned` has had. The other replicas may have heard of it, though a crash has lost it here.
    pub most_cleaned: Offset,
    pub compaction: Option<CompactionPass>,
    checkpoint: Checkpoint,
    truncations: u64,
    /// The producer state from before the first batch.
    producers: ProducerStates,
    /// The base offset of a batch that cannot be read.
    pub corrupt_batch: Option<Offset>,
    /// A power cut has left a part of a batch at the end of the file.
    pub is_torn: bool,
    /// Rises whenever `written` changes in any other way than by an append.
    pub rewrites: u64,
}

/// The values that the last sync stored. A crash loses any later change to them.
#[derive(Clone, Default)]
struct Checkpoint {
    start: Offset,
    high_watermark: Offset,
    cleaned: Offset,
}

impl ModelLog {
    pub fn end(&self) -> Offset {
        self.written.last().map_or(self.start, |last| last.header.end_offset())
    }

    pub fn progress(&self, strict: bool) -> Progress {
        Progress { truncations: self.truncations, written: self.end(), synced: self.synced, strict }
    }

    /// The index in `written` of the first batch that ends after `offset`.
    pub fn index_of(&self, offset: Offset) -> usize {
        self.written.partition_point(|batch| batch.header.end_offset() <= offset)
    }

    pub fn batch_at(&self, offset: Offset) -> Option<&Batch> {
        self.written.get(self.index_of(offset)).filter(|batch| batch.header.base_offset <= offset)
    }

    pub fn is_truncating(&self) -> bool {
        self.queued.iter().any(|operation| !matches!(operation, Operation::Append(_)))
    }

    /// A truncation or reset stops a compaction that is in progress.
    pub fn enqueue(&mut self, operation: Operation) {
        if !matches!(operation, Operation::Append(_)) {
            self.compaction = None;
        }
        self.queued.push_back(operation);
    }

    /// Carries out the oldest queued operation.
    pub fn step(&mut self) {
        let new_start = match self.queued.pop_front() {
            None => return,
            Some(Operation::Append(batch)) => return self.written.push(batch),
            Some(Operation::Truncate(end)) if end >= self.start => {
                self.written.truncate(self.index_of(end));
                (self.end() < self.start).then_some(self.start)
            }
            Some(Operation::Truncate(start)) => Some(start),
            Some(Operation::Reset(start, producers)) => {
                self.producers = producers;
                Some(start)
            }
        };
        if let Some(start) = new_start {
            self.written.clear();
            self.start = start;
            self.cleaned = Offset(0);
            self.checkpoint.high_watermark = start;
        }
        self.truncations += 1;
        self.on_batches_removed();
        self.sync(self.checkpoint.high_watermark.min(self.end()));
    }

    pub fn sync(&mut self, high_watermark: Offset) {
        self.synced = self.end();
        self.checkpoint = Checkpoint { start: self.start, high_watermark, cleaned: self.cleaned };
    }

    fn on_batches_removed(&mut self) {
        self.rewrites += 1;
        self.cleaned = self.cleaned.min(self.end());
        self.corrupt_batch = self.corrupt_batch.filter(|&offset| self.batch_at(offset.max(self.start)).is_some());
    }

    /// Also reads batches that are still queued, as the real log does from its tail cache.
    pub fn read(&self, offsets: &Range<Offset>, max_batches: usize) -> Result<Vec<Batch>, Damage> {
        if offsets.start < self.start {
            return Ok(Vec::new());
        }
        let queued = self
            .queued
            .iter()
            .filter_map(|operation| if let Operation::Append(batch) = operation { Some(batch) } else { None });
        let stored = self.written[self.index_of(offsets.start)..].iter().chain(queued);
        let mut batches = Vec::new();
        for stored in stored.filter(|batch| batch.header.end_offset() > offsets.start).take(max_batches) {
            let batch = clip_filler(stored, offsets);
            if batch.header.end_offset() > offsets.end {
                break;
            }
            if Some(stored.header.base_offset) == self.corrupt_batch {
                return if batches.is_empty() { Err(self.damage().unwrap()) } else { Ok(batches) };
            }
            batches.push(batch);
        }
        Ok(batches)
    }

    pub fn damage(&self) -> Option<Damage> {
        self.corrupt_batch.map(|offset| Damage { offset: offset.max(self.start), detail: "a bit flipped".into() })
    }

    /// Loses everything that was only in the memory of the process.
    pub fn crash(&mut self) {
        self.queued.clear();
        self.compaction = None;
        self.truncations = 0;
        self.start = self.checkpoint.start;
        self.cleaned = self.checkpoint.cleaned;
    }

    /// Keeps only the batches that end at or before `end`.
    pub fn lose_from(&mut self, end: Offset) {
        self.written.truncate(self.index_of(end));
        self.synced = self.synced.min(self.end());
        self.on_batches_removed();
    }

    /// A copy of the log's files, as a snapshot of the disk would take it.
    pub fn snapshot(&self) -> ModelLog {
        let mut copy = ModelLog {
            written: self.written.clone(),
            checkpoint: self.checkpoint.clone(),
            producers: self.producers.clone(),
            queued: VecDeque::new(),
            compaction: None,
            ..*self
        };
        copy.crash();
        copy
    }

    pub fn erase(&mut self) {
        *self = ModelLog { rewrites: self.rewrites + 1, ..ModelLog::default() };
    }

    /// The metadata that follows from the headers of the first `count` batches.
    pub fn metadata_of_first(&self, count: usize) -> LogMetadata {
        let mut metadata = LogMetadata::resuming_at(self.start, self.producers.clone());
        self.written[..count].iter().for_each(|batch| metadata.record(&batch.header));
        metadata
    }

    /// Recovery syncs the batches that it finds. With `finds_damage`, it stops at the corrupt batch.
    pub fn recover(&mut self, strict: bool, finds_damage: bool) -> RecoveredLog {
        let stop_at = self.corrupt_batch.filter(|_| finds_damage);
        let mut log_metadata = self.metadata_of_first(stop_at.map_or(self.written.len(), |base| self.index_of(base)));
        if log_metadata.end < self.start {
            log_metadata = LogMetadata::resuming_at(self.start, log_metadata.producers);
        }
        self.cleaned = self.cleaned.min(log_metadata.end);
        let high_watermark = self.checkpoint.high_watermark.clamp(log_metadata.start, log_metadata.end);
        self.sync(high_watermark);
        RecoveredLog {
            log_metadata,
            high_watermark,
            strict,
            torn: std::mem::take(&mut self.is_torn),
            damage: stop_at.and(self.damage()),
            known_damage: None,
        }
    }
}

/// Whether compaction made this batch to cover the offsets of batches that lost all their records.
pub fn is_filler(batch: &Batch) -> bool {
    batch.header.record_count == 0 && batch.header.producer.is_none()
}

/// A read that starts or ends inside a filler gets only the part of the filler that is within `offsets`.
fn clip_filler(batch: &Batch, offsets: &Range<Offset>) -> Batch {
    let base = batch.header.base_offset.max(offsets.start);
    let end = batch.header.end_offset().min(offsets.end);
    if is_filler(batch) && base < end {
        Batch::empty(base, end.past(base) as u32, batch.header.leader_epoch, None)
    } else {
        batch.clone()
    }
}
