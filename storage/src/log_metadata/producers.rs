//! The last few batches of each idempotent producer. The leader uses them to tell a retry from a new batch.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use abreast_record::{BatchHeader, LeaderEpoch, Offset, ProducerId, ProducerStamp};
use lru::LruCache;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Batch;

/// A producer has at most five batches in flight. So its sixth batch from the end was acked, and under `acks=all` no
/// truncation removes that batch. The producer's next sequence number is therefore still known after a truncation,
/// without a replay of the log.
const MAX_BATCHES_PER_PRODUCER: usize = 6;
/// Above this limit, the producer whose last batch has the lowest offset is evicted.
const MAX_PRODUCERS: usize = 10_000;

/// The header fields of a batch that are needed to recognise a retry of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct RecentBatch {
    /// The producer's epoch.
    epoch: u16,
    /// The sequence number of the first record.
    sequence: u32,
    span: u32,
    /// The base offset.
    offset: Offset,
}

/// One producer's last batches, oldest first.
type RecentBatches = VecDeque<RecentBatch>;

/// The state of the idempotent producers of one partition.
///
/// The LRU order is always the order of the offsets of the producers' last batches. Eviction therefore depends only on
/// the log, and is the same on every replica. To keep this true, lookups use `peek`, and every change other than an
/// append goes through `from_entries`.
///
/// It is serialized as a map in order of producer id.
#[derive(Clone)]
pub struct ProducerStates(
    // The cache is unbounded, and `evict_excess` applies the limit. Cloning a bounded cache would allocate its whole
    // capacity, for every partition.
    LruCache<ProducerId, RecentBatches>,
);

/// The result of checking a batch's sequence number against the producer's earlier batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequenceCheck {
    /// The batch may be appended: it has the next sequence number, or its producer is unknown or not idempotent.
    Next,
    /// The batch is already in the log, with this base offset.
    Duplicate(Offset),
    /// The batch does not start at the `expected` sequence number.
    OutOfOrder { expected: u32 },
    /// The batch's producer epoch is older than the `current` one.
    StaleEpoch { current: u16 },
}

impl ProducerStates {
    pub fn check(&self, batch: &BatchHeader) -> SequenceCheck {
        let Some(stamp) = batch.producer else { return SequenceCheck::Next };
        let Some(recent) = self.0.peek(&stamp.id) else { return SequenceCheck::Next };
        let Some(last) = recent.back() else { return SequenceCheck::Next };
        if stamp.epoch < last.epoch {
            return SequenceCheck::StaleEpoch { current: last.epoch };
        }
        let sent = (stamp.epoch, stamp.first_sequence, batch.span);
        if let Some(original) = recent.iter().find(|known| (known.epoch, known.sequence, known.span) == sent) {
            return SequenceCheck::Duplicate(original.offset);
        }
        let expected = if stamp.epoch > last.epoch { 0 } else { ProducerStamp::advance(last.sequence, last.span) };
        if stamp.first_sequence == expected { SequenceCheck::Next } else { SequenceCheck::OutOfOrder { expected } }
    }

    /// Returns a copy with only the batches that end at or before `offset`.
    pub fn before(&self, offset: Offset) -> ProducerStates {
        self.filtered(|batch| batch.offset.plus(batch.span.into()) <= offset)
    }

    pub fn contains(&self, id: ProducerId) -> bool {
        self.0.contains(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Forgets the producers whose last batch ends at or before `offset`. Returns whether there were any.
    pub fn expire(&mut self, offset: Offset) -> bool {
        let is_expired =
            |recent: &RecentBatches| recent.back().is_none_or(|last| last.offset.plus(last.span.into()) <= offset);
        if !self.0.peek_lru().is_some_and(|(_, recent)| is_expired(recent)) {
            return false;
        }
        // A new cache is built, because the old one would keep the memory of its largest size.
        let old = std::mem::take(self).0;
        *self = ProducerStates::from_entries(old.into_iter().filter(|(_, recent)| !is_expired(recent)));
        true
    }

    /// Encodes the state as batches with no records, in order of producer id. [`from_markers`](Self::from_markers)
    /// decodes them.
    pub fn to_markers(&self) -> Vec<Batch> {
        let marker = |id, batch: &RecentBatch| {
            let stamp = ProducerStamp { id, epoch: batch.epoch, first_sequence: batch.sequence };
            Batch::empty(batch.offset, batch.span, LeaderEpoch(0), Some(stamp))
        };
        self.by_id().into_iter().flat_map(|(id, recent)| recent.iter().map(move |batch| marker(id, batch))).collect()
    }

    pub fn from_markers(markers: &[Batch]) -> ProducerStates {
        let mut by_id = BTreeMap::<ProducerId, RecentBatches>::new();
        for Batch { header, .. } in markers {
            if let Some(stamp) = header.producer {
                push_batch(by_id.entry(stamp.id).or_default(), stamp, header);
            }
        }
        ProducerStates::from_entries(by_id)
    }

    /// The base offsets of all the remembered batches, sorted.
    pub(crate) fn offsets(&self) -> Vec<Offset> {
        let mut offsets: Vec<_> = self.0.iter().flat_map(|(_, recent)| recent).map(|batch| batch.offset).collect();
        offsets.sort_unstable();
        offsets
    }

    /// Records a batch that was appended to the log. Batches must be recorded in offset order.
    pub(super) fn record(&mut self, batch: &BatchHeader) {
        let Some(stamp) = batch.producer else { return };
        push_batch(self.0.get_or_insert_mut(stamp.id, VecDeque::new), stamp, batch);
        self.evict_excess();
    }

    /// Forgets the batches that start at or after `end`.
    pub(super) fn truncate(&mut self, end: Offset) {
        let newest = self.0.peek_mru().and_then(|(_, recent)| last_offset(recent));
        if newest >= Some(end) {
            *self = self.filtered(|batch| batch.offset < end);
        }
    }

    /// Builds the cache in LRU order, whatever the order of `entries`.
    fn from_entries(entries: impl IntoIterator<Item = (ProducerId, RecentBatches)>) -> ProducerStates {
        let mut entries: Vec<_> = entries.into_iter().filter(|(_, recent)| !recent.is_empty()).collect();
        entries.sort_unstable_by_key(|(id, recent)| (last_offset(recent), *id));
        let mut producers = ProducerStates::default();
        for (id, recent) in entries {
            producers.0.put(id, recent);
        }
        producers.evict_excess();
        producers
    }

    /// Returns a copy with only the batches for which `keep` is true.
    fn filtered(&self, keep: impl Fn(&RecentBatch) -> bool) -> ProducerStates {
        ProducerStates::from_entries(
            self.0.iter().map(|(&id, recent)| (id, recent.iter().copied().filter(&keep).collect())),
        )
    }

    fn evict_excess(&mut self) {
        while self.0.len() > MAX_PRODUCERS {
            self.0.pop_lru();
        }
    }

    fn by_id(&self) -> BTreeMap<ProducerId, &RecentBatches> {
        self.0.iter().map(|(&id, recent)| (id, recent)).collect()
    }
}

fn push_batch(recent: &mut RecentBatches, stamp: ProducerStamp, batch: &BatchHeader) {
    if recent.len() >= MAX_BATCHES_PER_PRODUCER {
        recent.pop_front();
    }
    recent.push_back(RecentBatch {
        epoch: stamp.epoch,
        sequence: stamp.first_sequence,
        span: batch.span,
        offset: batch.base_offset,
    });
}

fn last_offset(recent: &RecentBatches) -> Option<Offset> {
    recent.back().map(|batch| batch.offset)
}

impl Default for ProducerStates {
    fn default() -> ProducerStates {
        ProducerStates(LruCache::unbounded())
    }
}

impl PartialEq for ProducerStates {
    fn eq(&self, other: &ProducerStates) -> bool {
        self.0.len() == other.0.len() && self.0.iter().all(|(id, recent)| other.0.peek(id) == Some(recent))
    }
}

impl Eq for ProducerStates {}

impl fmt::Debug for ProducerStates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Producers").field(&self.by_id()).finish()
    }
}

impl Serialize for ProducerStates {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.by_id().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ProducerStates {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<ProducerStates, D::Error> {
        BTreeMap::deserialize(deserializer).map(ProducerStates::from_entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = MAX_PRODUCERS as u64;

    /// The header of a batch of one record.
    fn header(id: u64, sequence: u32, offset: u64) -> BatchHeader {
        let stamp = ProducerStamp { id: ProducerId(id), epoch: 3, first_sequence: sequence };
        Batch::empty(Offset(offset), 1, LeaderEpoch(0), Some(stamp)).header
    }

    /// Appends a batch from a new producer, and returns the ids of the producers that this evicts.
    fn evicted_by_new_producer(producers: &mut ProducerStates, offset: u64) -> Vec<u64> {
        let before: Vec<ProducerId> = producers.by_id().into_keys().collect();
        producers.record(&header(1_000_000 + offset, 0, offset));
        before.into_iter().filter(|id| !producers.0.contains(id)).map(|id| id.0).collect()
    }

    #[test]
    fn the_producer_whose_last_batch_has_the_lowest_offset_is_evicted() {
        // Ids fall as offsets rise, so the order of the JSON and of the markers is the reverse of the LRU order.
        let mut original = ProducerStates::default();
        (0..LIMIT).for_each(|offset| original.record(&header(LIMIT - offset, 0, offset)));
        // The oldest producer writes again, so it becomes the newest.
        original.record(&header(LIMIT, 1, LIMIT));
        // A retry from the next oldest producer is not in the log, so it must not change the order.
        assert_eq!(original.check(&header(LIMIT - 1, 0, 0)), SequenceCheck::Duplicate(Offset(1)));

        let mut truncated = original.clone();
        truncated.record(&header(LIMIT - 1, 1, LIMIT + 1));
        let before = truncated.before(Offset(LIMIT + 1));
        truncated.truncate(Offset(LIMIT + 1));
        let copies = [
            ("clone", original.clone()),
            ("JSON", serde_json::from_slice(&serde_json::to_vec(&original).unwrap()).unwrap()),
            ("markers", ProducerStates::from_markers(&original.to_markers())),
            ("truncate", truncated),
            ("before", before),
        ];
        for (name, mut copy) in copies {
            assert!(copy == original, "{name}");
            assert_eq!(evicted_by_new_producer(&mut copy, LIMIT + 1), [LIMIT - 1], "{name}");
            assert_eq!(evicted_by_new_producer(&mut copy, LIMIT + 2), [LIMIT - 2], "{name}");
            assert!(copy != original, "{name}");
        }
        assert_eq!(evicted_by_new_producer(&mut original, LIMIT + 1), [LIMIT - 1]);
    }

    #[test]
    fn the_json_and_the_markers_are_in_order_of_producer_id() {
        let mut producers = ProducerStates::default();
        assert_eq!(serde_json::to_string(&producers).unwrap(), "{}");
        for (id, sequence, offset) in [(10, 0, 5), (200, 0, 6), (9, 4, 7), (10, 1, 8)] {
            producers.record(&header(id, sequence, offset));
        }
        let json = concat!(
            r#"{"9":[{"epoch":3,"sequence":4,"span":1,"offset":7}],"#,
            r#""10":[{"epoch":3,"sequence":0,"span":1,"offset":5},{"epoch":3,"sequence":1,"span":1,"offset":8}],"#,
            r#""200":[{"epoch":3,"sequence":0,"span":1,"offset":6}]}"#,
        );
        assert_eq!(serde_json::to_string(&producers).unwrap(), json);
        assert_eq!(serde_json::from_str::<ProducerStates>(json).unwrap(), producers);
        let markers: Vec<BatchHeader> = producers.to_markers().iter().map(|marker| marker.header).collect();
        assert_eq!(markers, [header(9, 4, 7), header(10, 0, 5), header(10, 1, 8), header(200, 0, 6)]);
    }
}
