//! Where each key last occurs in a stretch of a log, in bounded memory.
//!
//! A key is known by 128 bits of SipHash under a secret that is drawn for each pass, so nobody can make two collide.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use abreast_record::{Offset, Records};
use rustc_hash::FxHashMap;

use super::{CompactError, unusable};
use crate::Batch;

type Digest = [u64; 2];

/// A slot and its tag byte, and half as much again for the table that the map has just outgrown.
const SLOT_BYTES: usize = (size_of::<(Digest, Offset)>() + 1) * 3 / 2 + 1;

pub(super) struct Keys {
    secret: RandomState,
    latest: FxHashMap<Digest, Offset>,
    most: usize,
    /// Ends early, at the first key that does not fit.
    offsets: Range<Offset>,
}

impl Keys {
    pub fn new(offsets: Range<Offset>, memory_bytes: usize) -> Keys {
        // The map doubles when seven eighths of its slots are taken.
        let slots = 1 << (memory_bytes / SLOT_BYTES).max(8).ilog2();
        Keys { secret: RandomState::new(), latest: FxHashMap::default(), most: slots / 8 * 7 - 1, offsets }
    }

    pub fn end(&self) -> Offset {
        self.offsets.end
    }

    fn digest(&self, key: &[u8]) -> Digest {
        [0u8, 1].map(|half| self.secret.hash_one((half, key)))
    }

    pub fn note(&mut self, batch: &Batch) -> Result<(), CompactError> {
        if batch.header.end_offset() <= self.offsets.start || batch.header.base_offset >= self.offsets.end {
            return Ok(());
        }
        for entry in Records::open(&batch.bytes).map_err(unusable(batch))?.entries() {
            let entry = entry.map_err(unusable(batch))?;
            let Some(key) = entry.key.filter(|_| self.offsets.contains(&entry.offset)) else { continue };
            let digest = self.digest(key);
            if self.latest.len() < self.most || self.latest.contains_key(&digest) {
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
