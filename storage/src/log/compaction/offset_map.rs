//! The last offset of each key in a range of a log, in bounded memory.
//!
//! A key is identified by a 128-bit SipHash digest. Each pass uses a new random secret, so a producer cannot choose
//! keys that collide.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;

use abreast_record::{Offset, Records};
use rustc_hash::FxHashMap;

use super::{CompactError, batch_error};
use crate::{AbortedBatches, Batch};

/// The hash that identifies a key.
type Digest = [u64; 2];

/// The memory for one slot of the hash table: the entry and its control byte, plus 50% for the old table, which still
/// exists while the map grows.
const SLOT_BYTES: usize = (size_of::<(Digest, Offset)>() + 1) * 3 / 2 + 1;

/// A map from the digest of each key to the offset of the key's last record, like Kafka's offset map.
pub(super) struct OffsetMap {
    secret: RandomState,
    latest: FxHashMap<Digest, Offset>,
    max_keys: usize,
    /// The offsets that the map covers. When the map is full, the range is shortened to end at the first key that does
    /// not fit.
    offsets: Range<Offset>,
    /// The records of these transactions supersede nothing.
    pub aborted: Arc<AbortedBatches>,
}

impl OffsetMap {
    pub fn new(offsets: Range<Offset>, memory_bytes: usize, aborted: Arc<AbortedBatches>) -> OffsetMap {
        // The map doubles when seven eighths of its slots are taken.
        let slots = 1 << (memory_bytes / SLOT_BYTES).max(8).ilog2();
        OffsetMap {
            secret: RandomState::new(),
            latest: FxHashMap::default(),
            max_keys: slots / 8 * 7 - 1,
            offsets,
            aborted,
        }
    }

    pub fn end(&self) -> Offset {
        self.offsets.end
    }

    fn digest(&self, key: &[u8]) -> Digest {
        [0u8, 1].map(|half| self.secret.hash_one((half, key)))
    }

    pub fn insert_batch(&mut self, batch: &Batch) -> Result<(), CompactError> {
        let header = &batch.header;
        let is_outside = header.end_offset() <= self.offsets.start || header.base_offset >= self.offsets.end;
        if is_outside || header.marker().is_some() || self.aborted.transaction_of(header).is_some() {
            return Ok(());
        }
        for entry in Records::open(&batch.bytes).map_err(batch_error(batch))?.entries() {
            let entry = entry.map_err(batch_error(batch))?;
            let Some(key) = entry.key.filter(|_| self.offsets.contains(&entry.offset)) else { continue };
            let digest = self.digest(key);
            if self.latest.len() < self.max_keys || self.latest.contains_key(&digest) {
                self.latest.insert(digest, entry.offset);
            } else {
                self.offsets.end = entry.offset;
            }
        }
        Ok(())
    }

    pub fn supersedes(&self, key: &[u8], offset: Offset) -> bool {
        self.latest.get(&self.digest(key)).is_some_and(|&latest| latest > offset)
    }
}
