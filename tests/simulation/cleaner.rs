//! The cleaner: a model of `storage/src/log/compaction`, driven as the replica actor drives the real one.
//!
//! The production rule, `Replica::share_cleaned`, decides which tombstones may be removed. `delete.retention.ms` is
//! taken to be zero, so that nothing but this rule protects a replica that is behind.

use std::collections::BTreeMap;
use std::time::Duration;

use abreast_record::{NodeId, Offset, RecordRef, Records};
use abreast_storage::Batch;
use bytes::Bytes;

use crate::key_values::records;
use crate::model_log::{ModelLog, is_filler};
use crate::node::NodeEvent;
use crate::replicas::ReplicaEvent;
use crate::world::{Partition, World};

/// A compaction in progress. It rewrites the log from its start in steps, and each step is durable. So a crash or a
/// truncation leaves a log of which only the first part is rewritten.
pub struct CompactionPass {
    /// The last offset of each key in the part of the log that was not compacted before.
    offset_map: BTreeMap<Bytes, Offset>,
    /// Tombstones below this offset are removed.
    delete_horizon: Offset,
    /// The base offsets of each producer's last batches. These batches keep their headers.
    producer_offsets: Vec<Offset>,
    /// The offsets that are still to be rewritten.
    next: Offset,
    end: Offset,
}

impl CompactionPass {
    fn keeps(&self, record: &RecordRef) -> bool {
        let Some(key) = record.key else { return true };
        let is_superseded = self.offset_map.get(key).is_some_and(|&last| last > record.offset);
        !is_superseded && (record.has_value || record.offset >= self.delete_horizon)
    }

    /// Returns the batches that replace `batches`, and that cover the same offsets.
    fn filter(&self, batches: &[Batch]) -> Vec<Batch> {
        let mut kept: Vec<Batch> = Vec::new();
        for batch in batches {
            let retained = Records::open(&batch.bytes).unwrap().retain(|record| self.keeps(record)).unwrap();
            let batch = retained.map_or_else(|| batch.clone(), |(header, bytes)| Batch { header, bytes });
            let header = batch.header;
            if header.record_count > 0 || self.producer_offsets.contains(&header.base_offset) {
                kept.push(batch);
                continue;
            }
            let previous = kept.pop_if(|last| is_filler(last) && last.header.leader_epoch == header.leader_epoch);
            let base = previous.map_or(header.base_offset, |filler| filler.header.base_offset);
            kept.push(Batch::empty(base, header.end_offset().past(base) as u32, header.leader_epoch, None));
        }
        kept
    }
}

impl ModelLog {
    /// Begins to compact the batches that end at or before `limit`. Returns false if there is nothing to compact.
    pub fn begin_compaction(&mut self, limit: Offset, all_cleaned: Offset) -> bool {
        let batches = &self.written[..self.index_of(limit)];
        let Some(end) = batches.last().map(|last| last.header.end_offset()) else { return false };
        if end < self.cleaned || end <= self.start {
            return false;
        }
        let dirty = batches[self.index_of(self.cleaned)..].iter().flat_map(records);
        let producer_markers = self.metadata_of_first(self.written.len()).producers.to_batches();
        self.compaction = Some(CompactionPass {
            offset_map: dirty.filter_map(|record| Some((record.key?, record.offset))).collect(),
            delete_horizon: self.cleaned.min(all_cleaned),
            producer_offsets: producer_markers.iter().map(|marker| marker.header.base_offset).collect(),
            next: Offset(0),
            end,
        });
        true
    }

    /// Rewrites up to `max_batches` more batches, and syncs the log. After the last step, the new value of `cleaned` is
    /// only in memory until the next sync.
    pub fn compaction_step(&mut self, max_batches: usize, high_watermark: Offset) {
        let Some(mut pass) = self.compaction.take() else { return };
        let first = self.index_of(pass.next);
        let old = first..self.index_of(pass.end).min(first.saturating_add(max_batches));
        pass.next = self.written[old.end - 1].header.end_offset();
        let new = pass.filter(&self.written[old.clone()]);
        self.written.splice(old, new);
        self.rewrites += 1;
        self.sync(high_watermark);
        if pass.next < pass.end {
            self.compaction = Some(pass);
        } else {
            self.cleaned = pass.end;
            self.most_cleaned = self.most_cleaned.max(pass.end);
        }
    }
}

impl World {
    /// From now on, each node's cleaner runs at its own random times.
    pub fn start_cleaners(&mut self, max_interval: Duration) {
        self.cleaner_interval = Some(max_interval);
        self.ids().into_iter().for_each(|id| self.schedule_sweep(id));
    }

    pub fn schedule_sweep(&mut self, id: NodeId) {
        if let Some(max_interval) = self.cleaner_interval {
            let delay = max_interval.mul_f64(self.random.f64());
            self.later(id, delay, NodeEvent::CleanerSweep);
        }
    }

    pub fn sweep(&mut self, id: NodeId) {
        self.schedule_sweep(id);
        for partition in self.partitions() {
            // The real cleaner leaves the last segment alone, and each replica rolls its segments at other offsets.
            let end = self.nodes[&id].logs[partition].end();
            let last_segment_len = if self.random.bool() { 0 } else { self.random.u64(..30) };
            self.begin_compaction(id, partition, Offset(end.0.saturating_sub(last_segment_len)));
        }
    }

    /// Begins to compact the records below `limit` that are committed and synced.
    pub fn begin_compaction(&mut self, id: NodeId, partition: Partition, limit: Offset) {
        let mut next_event = None;
        self.with_replica(id, partition, |replica, log| {
            if log.compaction.is_some() {
                return;
            }
            let all_cleaned = replica.share_cleaned(log.cleaned);
            let limit = limit.min(replica.high_watermark()).min(log.synced);
            if !log.is_truncating() && log.begin_compaction(limit, all_cleaned) {
                next_event = Some(ReplicaEvent::CompactionStep);
            }
        });
        next_event.into_iter().for_each(|event| self.after_disk_latency(id, partition, event));
    }

    pub fn continue_compaction(&mut self, id: NodeId, partition: Partition) {
        let now = self.now;
        let strict = self.quorum.is_strict();
        let max_batches = if self.random.bool() { usize::MAX } else { self.random.usize(1..20) };
        self.with_replica(id, partition, |replica, log| {
            let Some(pass) = &log.compaction else { return };
            if log.corrupt_batch.is_some_and(|base| base < pass.end) {
                log.compaction = None;
                return replica.on_damage(now, log.damage().unwrap());
            }
            log.compaction_step(max_batches, replica.high_watermark());
            replica.on_disk(now, log.progress(strict));
        });
        if self.nodes[&id].logs[partition].compaction.is_some() {
            self.after_disk_latency(id, partition, ReplicaEvent::CompactionStep);
        }
    }
}
