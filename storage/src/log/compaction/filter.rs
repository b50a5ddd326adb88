//! Decides which records a compaction pass keeps.
//!
//! Every offset stays covered by a batch. Consecutive batches of one leader epoch that lose all their records become
//! one *filler*, which is a batch with no records. So the epoch table can still be rebuilt, a reader always makes
//! progress, and a wrong base offset is still detected as damage.
//!
//! The records of aborted transactions are all removed. A marker is removed like a tombstone, but only by a compaction
//! that begins after all the records of its transaction are gone. Otherwise a replica that is copying the log could get
//! the records before they are removed, and then miss the marker.

use std::sync::Arc;

use abreast_record::{BatchHeader, BatchKind, Offset, ProducerId, RecordRef, Records};
use rustc_hash::FxHashMap;

use super::offset_map::OffsetMap;
use super::{CompactError, batch_error};
use crate::{AbortedBatches, Batch};

/// The filter of one compaction pass. Pass it the log's batches in order with [`filter_batches`](Self::filter_batches),
/// and call [`take_filler`](Self::take_filler) at the end of each new segment.
pub(super) struct CompactionFilter {
    offset_map: OffsetMap,
    /// Tombstones below this offset are removed.
    delete_horizon: Offset,
    /// The base offsets of each producer's last batches, sorted. These batches keep their headers even if they lose all
    /// their records, because the producers' sequence numbers are rebuilt from those headers.
    producer_offsets: Vec<Offset>,
    aborted: Arc<AbortedBatches>,
    /// Markers below this offset are removed, if their transactions have no records.
    marker_horizon: Offset,
    /// The transactions whose records the pass has met, and whose markers it has not. Each is `true` if the pass kept
    /// some of its records.
    transactions: FxHashMap<ProducerId, bool>,
    filler: Option<BatchHeader>,
    /// A lower bound on the offset of the first tombstone or marker that a later pass can remove.
    pub first_tombstone: Offset,
    /// How many records have been removed.
    pub removed: u64,
}

impl CompactionFilter {
    pub fn new(
        offset_map: OffsetMap,
        delete_horizon: Offset,
        marker_horizon: Offset,
        producer_offsets: Vec<Offset>,
    ) -> CompactionFilter {
        CompactionFilter {
            first_tombstone: offset_map.end(),
            aborted: offset_map.aborted.clone(),
            offset_map,
            delete_horizon,
            producer_offsets,
            marker_horizon,
            transactions: FxHashMap::default(),
            filler: None,
            removed: 0,
        }
    }

    pub fn end(&self) -> Offset {
        self.offset_map.end()
    }

    /// Returns the batches that replace `batches`. A filler at the end is held back, because the next batches may
    /// extend it.
    pub fn filter_batches(&mut self, batches: Vec<Batch>) -> Result<Vec<Batch>, CompactError> {
        let mut kept = Vec::new();
        for batch in batches {
            let is_remembered = self.producer_offsets.binary_search(&batch.header.base_offset).is_ok();
            let batch = match batch.header.marker() {
                Some(marker) => self.filter_marker(batch, marker.producer.id, is_remembered),
                None => self.filter_records(batch)?,
            };
            let header = batch.header;
            if header.record_count > 0 || is_remembered {
                kept.extend(self.take_filler().into_iter().chain([batch]));
            } else if let Some(filler) = self.filler.as_mut().filter(|filler| can_cover(filler, &header)) {
                filler.span += header.span;
            } else {
                kept.extend(self.take_filler());
                self.filler = Some(header);
            }
        }
        Ok(kept)
    }

    fn filter_records(&mut self, batch: Batch) -> Result<Batch, CompactError> {
        let original = batch.header;
        let is_aborted = self.aborted.transaction_of(&original).is_some();
        if is_aborted {
            self.removed += u64::from(original.record_count);
        }
        let filtered =
            Records::open(&batch.bytes).and_then(|records| records.retain(|record| !is_aborted && self.keeps(record)));
        let batch = filtered.map_err(batch_error(&batch))?.map_or(batch, |(header, bytes)| Batch { header, bytes });
        if let Some(stamp) = original.producer.filter(|_| original.kind == BatchKind::Transactional) {
            *self.transactions.entry(stamp.id).or_default() |= batch.header.record_count > 0;
        }
        Ok(batch)
    }

    /// A producer's last marker `is_remembered`. It stays, because the producer's epoch is rebuilt from it.
    fn filter_marker(&mut self, marker: Batch, producer: ProducerId, is_remembered: bool) -> Batch {
        let offset = marker.header.base_offset;
        match self.transactions.remove(&producer) {
            _ if is_remembered => {}
            Some(true) => {}
            None if offset < self.marker_horizon => {
                self.removed += 1;
                return marker.emptied();
            }
            None | Some(false) => self.first_tombstone = self.first_tombstone.min(offset),
        }
        marker
    }

    pub fn take_filler(&mut self) -> Option<Batch> {
        self.filler.take().map(|filler| Batch::empty(filler.base_offset, filler.span, filler.leader_epoch, None))
    }

    /// Whether to keep `record`. A record with no key is always kept: it was written before compaction was enabled, and
    /// nothing can supersede it.
    fn keeps(&mut self, record: &RecordRef) -> bool {
        let Some(key) = record.key else { return true };
        let is_removed = (!record.has_value && record.offset < self.delete_horizon)
            || self.offset_map.supersedes(key, record.offset);
        if is_removed {
            self.removed += 1;
        } else if !record.has_value {
            self.first_tombstone = self.first_tombstone.min(record.offset);
        }
        !is_removed
    }
}

fn can_cover(filler: &BatchHeader, next: &BatchHeader) -> bool {
    (filler.leader_epoch, filler.end_offset()) == (next.leader_epoch, next.base_offset)
        && filler.span.saturating_add(next.span) <= i32::MAX as u32
}
