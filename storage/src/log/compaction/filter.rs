//! Decides which records a compaction pass keeps.
//!
//! Every offset stays covered by a batch. Consecutive batches of one leader epoch that lose all their records become
//! one *filler*, which is a batch with no records. So the epoch table can still be rebuilt, a reader always makes
//! progress, and a wrong base offset is still detected as damage.

use abreast_record::{BatchHeader, Offset, RecordRef, Records};

use super::offset_map::OffsetMap;
use super::{CompactError, batch_error};
use crate::Batch;

/// The filter of one compaction pass. Pass it the log's batches in order with [`filter_batches`](Self::filter_batches),
/// and call [`take_filler`](Self::take_filler) at the end of each new segment.
pub(super) struct CompactionFilter {
    offset_map: OffsetMap,
    /// Tombstones below this offset are removed.
    delete_horizon: Offset,
    /// The base offsets of each producer's last batches, sorted. These batches keep their headers even if they lose all
    /// their records, because the producers' sequence numbers are rebuilt from those headers.
    producer_offsets: Vec<Offset>,
    filler: Option<BatchHeader>,
    /// A lower bound on the offset of the first tombstone that was kept.
    pub first_tombstone: Offset,
    /// How many records have been removed.
    pub removed: u64,
}

impl CompactionFilter {
    pub fn new(offset_map: OffsetMap, delete_horizon: Offset, producer_offsets: Vec<Offset>) -> CompactionFilter {
        CompactionFilter {
            first_tombstone: offset_map.end(),
            offset_map,
            delete_horizon,
            producer_offsets,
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
            let filtered = Records::open(&batch.bytes).and_then(|records| records.retain(|record| self.keeps(record)));
            let batch = filtered.map_err(batch_error(&batch))?.map_or(batch, |(header, bytes)| Batch { header, bytes });
            let header = batch.header;
            if header.record_count > 0 || self.producer_offsets.binary_search(&header.base_offset).is_ok() {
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
