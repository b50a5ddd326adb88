//! What a partition knows of its producers: the last few batches of each, which tell a retry from a new batch, and
//! their transactions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;

use abreast_record::{BatchHeader, BatchKind, LeaderEpoch, Offset, ProducerId, ProducerStamp};
use lru::LruCache;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Transactions;
use crate::Batch;

/// A producer has at most five batches in flight. So its sixth batch from the end was acked, and under `acks=all` no
/// truncation removes that batch. The producer's next sequence number is therefore still known after a truncation,
/// without a replay of the log.
const MAX_BATCHES_PER_PRODUCER: usize = 6;
/// Above this limit, the producer whose last batch has the lowest offset is evicted. A producer with an open
/// transaction is never evicted.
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
/// It is serialized as a map in order of producer id, without `transactions`, which are stored beside that map.
#[derive(Clone)]
pub struct ProducerStates {
    // The cache is unbounded, and `evict_excess` applies the limit. Cloning a bounded cache would allocate its whole
    // capacity, for every partition.
    recent: LruCache<ProducerId, RecentBatches>,
    pub transactions: Transactions,
}

/// What a partition knows of one producer, as an operator is shown it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerDescription {
    pub id: ProducerId,
    pub epoch: u16,
    /// The sequence number of the last record, if the producer has written in its current epoch.
    pub last_sequence: Option<u32>,
    /// The offset of the producer's last batch or marker.
    pub last_offset: Offset,
    pub coordinator_epoch: Option<LeaderEpoch>,
    /// The first offset of the producer's open transaction.
    pub transaction_start: Option<Offset>,
}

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
        let Some(current) = self.epoch_of(stamp.id) else { return SequenceCheck::Next };
        if stamp.epoch < current {
            return SequenceCheck::StaleEpoch { current };
        }
        // If the producer is known only from a marker, a batch in that marker's epoch may have any sequence number.
        let Some(recent) = self.recent.peek(&stamp.id) else { return SequenceCheck::Next };
        let sent = (stamp.epoch, stamp.first_sequence, batch.span);
        if let Some(original) = recent.iter().find(|known| (known.epoch, known.sequence, known.span) == sent) {
            return SequenceCheck::Duplicate(original.offset);
        }
        let last = recent.back().filter(|last| last.epoch == stamp.epoch);
        let expected = last.map_or(0, |last| ProducerStamp::advance(last.sequence, last.span));
        if stamp.first_sequence == expected { SequenceCheck::Next } else { SequenceCheck::OutOfOrder { expected } }
    }

    /// The greatest epoch in the producer's batches and markers. `None` if the producer is not known.
    pub fn epoch_of(&self, id: ProducerId) -> Option<u16> {
        let in_batch = self.last_batch(id).map(|last| last.epoch);
        in_batch.max(self.transactions.last_marker(id).map(|marker| marker.epoch))
    }

    fn last_batch(&self, id: ProducerId) -> Option<&RecentBatch> {
        self.recent.peek(&id)?.back()
    }

    /// Every known producer, in order of id.
    pub fn describe(&self) -> Vec<ProducerDescription> {
        let ids: BTreeSet<_> = self.recent.iter().map(|(&id, _)| id).chain(self.transactions.producers()).collect();
        let describe = |id| {
            let open = self.transactions.open(id);
            let marker = self.transactions.last_marker(id);
            let batch = self.last_batch(id);
            let epoch = self.epoch_of(id).or(open.map(|open| open.epoch))?;
            let offsets = [batch.map(|last| last.offset), marker.map(|last| last.offset), open.map(|open| open.first)];
            Some(ProducerDescription {
                id,
                epoch,
                last_sequence: batch
                    .filter(|last| last.epoch == epoch)
                    .map(|last| ProducerStamp::advance(last.sequence, last.span - 1)),
                last_offset: offsets.into_iter().flatten().max()?,
                coordinator_epoch: marker.map(|last| last.coordinator_epoch),
                transaction_start: open.map(|open| open.first),
            })
        };
        ids.into_iter().filter_map(describe).collect()
    }

    /// Returns the state for a log that starts at `offset`: that of the batches which end at or before `offset`.
    pub fn before(&self, offset: Offset) -> ProducerStates {
        let mut transactions = self.transactions.clone();
        transactions.truncate(offset);
        transactions.forget_aborted(offset);
        self.filtered(transactions, |batch| batch.offset.plus(batch.span.into()) <= offset)
    }

    /// Whether some batch of the producer is remembered.
    pub fn contains(&self, id: ProducerId) -> bool {
        self.recent.contains(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.transactions.is_empty()
    }

    /// Forgets the producers whose last batch or marker ends at or before `offset`, unless they have an open
    /// transaction. Returns whether there were any.
    pub fn expire(&mut self, offset: Offset) -> bool {
        let is_old =
            |recent: &RecentBatches| recent.back().is_none_or(|last| last.offset.plus(last.span.into()) <= offset);
        let is_in_use = |id| {
            self.transactions.open(id).is_some()
                || self.transactions.last_marker(id).is_some_and(|marker| marker.offset >= offset)
        };
        let old = self.recent.iter().rev().take_while(|(_, recent)| is_old(recent));
        let expired: BTreeSet<ProducerId> = old.map(|(&id, _)| id).filter(|&id| !is_in_use(id)).collect();
        if !expired.is_empty() {
            // A new cache is built, because the old one would keep the memory of its largest size.
            let ProducerStates { recent, transactions } = std::mem::take(self);
            *self =
                ProducerStates::from_entries(recent.into_iter().filter(|(id, _)| !expired.contains(id)), transactions);
        }
        self.transactions.expire(offset, |id| self.recent.contains(&id)) || !expired.is_empty()
    }

    /// Encodes the state as batches, for a follower that restarts its log. First come the remembered batches without
    /// their records, in order of producer id, and then the transactions. [`from_batches`](Self::from_batches) decodes
    /// them. The aborted transactions are left out.
    pub fn to_batches(&self) -> Vec<Batch> {
        let empty = |id, batch: &RecentBatch| {
            let stamp = ProducerStamp { id, epoch: batch.epoch, first_sequence: batch.sequence };
            Batch::empty(batch.offset, batch.span, LeaderEpoch(0), Some(stamp))
        };
        let recent = self.by_id().into_iter().flat_map(|(id, recent)| recent.iter().map(move |batch| empty(id, batch)));
        recent.chain(self.transactions.to_batches()).collect()
    }

    pub fn from_batches(batches: &[Batch]) -> ProducerStates {
        let mut by_id = BTreeMap::<ProducerId, RecentBatches>::new();
        let mut transactions = Transactions::default();
        for Batch { header, .. } in batches {
            match header.producer {
                Some(stamp) if header.kind == BatchKind::Plain => {
                    push_batch(by_id.entry(stamp.id).or_default(), stamp, header)
                }
                _ => transactions.record(header),
            }
        }
        ProducerStates::from_entries(by_id, transactions)
    }

    /// The base offsets of all the remembered batches and of each producer's last marker, sorted.
    pub fn offsets(&self) -> Vec<Offset> {
        let batches = self.recent.iter().flat_map(|(_, recent)| recent).map(|batch| batch.offset);
        let mut offsets: Vec<_> = batches.chain(self.transactions.last_marker_offsets()).collect();
        offsets.sort_unstable();
        offsets
    }

    /// Records a batch that was appended to the log. Batches must be recorded in offset order.
    pub(super) fn record(&mut self, batch: &BatchHeader) {
        let Some(stamp) = batch.producer else { return };
        self.transactions.record(batch);
        if batch.marker().is_none() {
            push_batch(self.recent.get_or_insert_mut(stamp.id, VecDeque::new), stamp, batch);
        }
        self.evict_excess();
    }

    /// Forgets the batches that start at or after `end`.
    pub(super) fn truncate(&mut self, end: Offset) {
        self.transactions.truncate(end);
        let newest = self.recent.peek_mru().and_then(|(_, recent)| last_offset(recent));
        if newest >= Some(end) {
            let transactions = std::mem::take(&mut self.transactions);
            *self = self.filtered(transactions, |batch| batch.offset < end);
        }
    }

    /// Builds the cache in LRU order, whatever the order of `entries`.
    fn from_entries(
        entries: impl IntoIterator<Item = (ProducerId, RecentBatches)>,
        transactions: Transactions,
    ) -> ProducerStates {
        let mut entries: Vec<_> = entries.into_iter().filter(|(_, recent)| !recent.is_empty()).collect();
        entries.sort_unstable_by_key(|(id, recent)| (last_offset(recent), *id));
        let mut producers = ProducerStates { transactions, ..ProducerStates::default() };
        for (id, recent) in entries {
            producers.recent.put(id, recent);
        }
        producers
    }

    /// Returns a state with these transactions, and only the batches for which `keep` is true.
    fn filtered(&self, transactions: Transactions, keep: impl Fn(&RecentBatch) -> bool) -> ProducerStates {
        let entries = self.recent.iter().map(|(&id, recent)| (id, recent.iter().copied().filter(&keep).collect()));
        ProducerStates::from_entries(entries, transactions)
    }

    fn evict_excess(&mut self) {
        while self.recent.len() > MAX_PRODUCERS + self.transactions.open_count()
            && let Some((&oldest, _)) = self.recent.iter().rev().find(|&(&id, _)| self.transactions.open(id).is_none())
        {
            self.recent.pop(&oldest);
        }
    }

    fn by_id(&self) -> BTreeMap<ProducerId, &RecentBatches> {
        self.recent.iter().map(|(&id, recent)| (id, recent)).collect()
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
        ProducerStates { recent: LruCache::unbounded(), transactions: Transactions::default() }
    }
}

impl PartialEq for ProducerStates {
    fn eq(&self, other: &ProducerStates) -> bool {
        self.by_id() == other.by_id() && self.transactions == other.transactions
    }
}

impl Eq for ProducerStates {}

impl fmt::Debug for ProducerStates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Producers").field(&self.by_id()).field(&self.transactions).finish()
    }
}

impl Serialize for ProducerStates {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.by_id().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ProducerStates {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<ProducerStates, D::Error> {
        BTreeMap::deserialize(deserializer).map(|by_id| ProducerStates::from_entries(by_id, Transactions::default()))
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
        before.into_iter().filter(|id| !producers.recent.contains(id)).map(|id| id.0).collect()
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
            ("markers", ProducerStates::from_batches(&original.to_batches())),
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
        let markers: Vec<BatchHeader> = producers.to_batches().iter().map(|marker| marker.header).collect();
        assert_eq!(markers, [header(9, 4, 7), header(10, 0, 5), header(10, 1, 8), header(200, 0, 6)]);
    }
}
