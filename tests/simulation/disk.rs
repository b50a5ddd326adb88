//! A model of the log: what the real one promises, and nothing more.

use std::collections::VecDeque;
use std::ops::Range;

use abreast_record::Offset;
use abreast_storage::{Batch, Damage, LogMetadata, ProducerStates, Progress, RecoveredLog};

#[derive(Debug)]
pub enum Operation {
    Append(Batch),
    Truncate(Offset),
    Reset(Offset, ProducerStates),
}

#[derive(Default)]
pub struct Disk {
    pub queued: VecDeque<Operation>,
    pub written: Vec<Batch>,
    pub start: Offset,
    pub synced: Offset,
    synced_start: Offset,
    /// As last checkpointed.
    high_watermark: Offset,
    truncations: u64,
    /// From before the first batch.
    producers: ProducerStates,
    /// The batch that begins here cannot be read.
    pub rotten: Option<Offset>,
}

impl Disk {
    pub fn end(&self) -> Offset {
        self.written.last().map_or(self.start, |last| last.header.end_offset())
    }

    pub fn progress(&self, strict: bool) -> Progress {
        Progress { truncations: self.truncations, written: self.end(), synced: self.synced, strict }
    }

    pub fn batch_at(&self, offset: Offset) -> Option<&Batch> {
        let at = self.written.partition_point(|batch| batch.header.end_offset() <= offset);
        self.written.get(at).filter(|batch| batch.header.base_offset <= offset)
    }

    /// Carries out the oldest operation.
    pub fn step(&mut self) {
        let start = match self.queued.pop_front() {
            None => return,
            Some(Operation::Append(batch)) => return self.written.push(batch),
            Some(Operation::Truncate(end)) if end >= self.start => {
                self.written.retain(|batch| batch.header.end_offset() <= end);
                (self.end() < self.start).then_some(self.start)
            }
            Some(Operation::Truncate(start)) => Some(start),
            Some(Operation::Reset(start, producers)) => {
                self.producers = producers;
                Some(start)
            }
        };
        if let Some(start) = start {
            (self.written, self.start, self.high_watermark) = (Vec::new(), start, start);
        }
        self.truncations += 1;
        self.forget_lost_rot();
        self.sync(self.high_watermark.min(self.end()));
    }

    pub fn sync(&mut self, high_watermark: Offset) {
        (self.synced, self.synced_start, self.high_watermark) = (self.end(), self.start, high_watermark);
    }

    fn forget_lost_rot(&mut self) {
        self.rotten = self.rotten.filter(|&offset| self.batch_at(offset.max(self.start)).is_some());
    }

    pub fn read(&self, offsets: &Range<Offset>, most: usize) -> Result<Vec<Batch>, Damage> {
        let queued = self
            .queued
            .iter()
            .filter_map(|operation| if let Operation::Append(batch) = operation { Some(batch) } else { None });
        let first = self.written.partition_point(|batch| batch.header.end_offset() <= offsets.start);
        let wanted =
            |batch: &&Batch| batch.header.end_offset() > offsets.start && batch.header.end_offset() <= offsets.end;
        let mut batches = self.written[first..].iter().chain(queued).filter(wanted).take(most).peekable();
        let is_sound = |batch: &&Batch| Some(batch.header.base_offset) != self.rotten;
        match batches.peek() {
            _ if offsets.start < self.start => Ok(Vec::new()),
            Some(first) if !is_sound(first) => Err(self.damage().unwrap()),
            _ => Ok(batches.take_while(is_sound).cloned().collect()),
        }
    }

    pub fn damage(&self) -> Option<Damage> {
        self.rotten.map(|offset| Damage { offset: offset.max(self.start), detail: "a bit flipped".into() })
    }

    /// What was queued is gone, and so is an advance of the start that was never recorded.
    pub fn crash(&mut self) {
        (self.queued, self.start, self.truncations) = (VecDeque::new(), self.synced_start, 0);
    }

    /// Keeps the batches that end at or before `end`.
    pub fn lose_from(&mut self, end: Offset) {
        self.written.retain(|batch| batch.header.end_offset() <= end);
        self.synced = self.synced.min(self.end());
        self.forget_lost_rot();
    }

    /// Recovery syncs what it finds. With `finds_rot` it stops at the damage.
    pub fn recover(&mut self, strict: bool, finds_rot: bool) -> RecoveredLog {
        let damage = self.damage().filter(|_| finds_rot);
        let mut log_metadata = LogMetadata::resuming_at(self.start, self.producers.clone());
        let sound =
            self.written.iter().take_while(|batch| damage.is_none() || Some(batch.header.base_offset) != self.rotten);
        sound.for_each(|batch| log_metadata.record(&batch.header));
        if log_metadata.end < self.start {
            log_metadata = LogMetadata::resuming_at(self.start, log_metadata.producers);
        }
        self.sync(self.high_watermark.clamp(log_metadata.start, log_metadata.end));
        RecoveredLog {
            log_metadata,
            high_watermark: self.high_watermark,
            strict,
            torn: false,
            damage,
            known_damage: None,
        }
    }
}
