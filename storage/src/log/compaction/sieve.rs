//! What a pass keeps of each batch.
//!
//! No offset goes unaccounted for: a run of emptied batches in one leader epoch becomes one *filler*, a batch with no
//! records. So the epoch table can be rebuilt, a reader always gets on, and a wrong offset still shows as damage.

use abreast_record::{BatchHeader, Entry, Offset, Records};

use super::keys::Keys;
use super::{CompactError, unusable};
use crate::Batch;

pub(super) struct Sieve {
    keys: Keys,
    /// Tombstones below it go.
    horizon: Offset,
    /// Sorted. The batches at these offsets keep their own headers, from which producers' sequences are rebuilt.
    remembered: Vec<Offset>,
    filler: Option<BatchHeader>,
    /// No tombstone that was kept lies below it.
    pub tombstones_from: Offset,
    /// How many records have gone.
    pub removed: u64,
}

impl Sieve {
    pub fn new(keys: Keys, horizon: Offset, remembered: Vec<Offset>) -> Sieve {
        Sieve { tombstones_from: keys.end(), keys, horizon, remembered, filler: None, removed: 0 }
    }

    pub fn end(&self) -> Offset {
        self.keys.end()
    }

    /// What takes the place of these batches, but for a filler that may yet grow.
    pub fn sift(&mut self, batches: Vec<Batch>) -> Result<Vec<Batch>, CompactError> {
        let mut kept = Vec::new();
        for batch in batches {
            let thinned = Records::open(&batch.bytes).and_then(|records| records.retain(|entry| self.keeps(entry)));
            let batch = thinned.map_err(unusable(&batch))?.map_or(batch, |(header, bytes)| Batch { header, bytes });
            let header = batch.header;
            if header.record_count > 0 || self.remembered.binary_search(&header.base_offset).is_ok() {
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

    /// A record with no key dates from before the topic was compacted. Nothing supersedes it.
    fn keeps(&mut self, entry: &Entry) -> bool {
        let Some(key) = entry.key else { return true };
        let goes = (!entry.has_value && entry.offset < self.horizon) || self.keys.supersedes(key, entry.offset);
        if goes {
            self.removed += 1;
        } else if !entry.has_value {
            self.tombstones_from = self.tombstones_from.min(entry.offset);
        }
        !goes
    }
}

fn can_cover(filler: &BatchHeader, next: &BatchHeader) -> bool {
    (filler.leader_epoch, filler.end_offset()) == (next.leader_epoch, next.base_offset)
        && filler.span.saturating_add(next.span) <= i32::MAX as u32
}
