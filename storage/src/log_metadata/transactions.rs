//! The transactions of one partition: which are open, which were aborted, and each producer's last markers.
//!
//! A coordinator lets a producer's next transaction begin only after the markers of the last one are committed. So a
//! truncation of uncommitted records cuts at most one marker that ended a transaction of each producer. That marker is
//! remembered, and its transaction is opened again without a replay of the log. An aborted transaction is opened again
//! however deep the cut is.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use abreast_record::{
    BatchHeader, BatchKind, LeaderEpoch, Marker, Offset, ProducerEpoch, ProducerId, TransactionOutcome,
};
use serde::{Deserialize, Serialize};

use crate::Batch;

/// Enough for the marker that ended a transaction, a repeat of it, and the marker before them.
///
/// Only a mirror can have more markers of one producer that are not committed. A replica that truncates those forgets
/// that the first of their transactions is open again. This shows only if a forced promotion then aborts that transaction.
const MAX_MARKERS_PER_PRODUCER: usize = 3;
/// Above this limit, the markers of the producer whose last marker is oldest are forgotten, unless that producer has
/// an open transaction.
const MAX_PRODUCERS: usize = 10_000;

/// A transaction that has records in the log, and no marker yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenTransaction {
    /// The base offset of the first batch.
    pub first: Offset,
    /// The producer's epoch.
    pub epoch: u16,
    /// The greatest timestamp in the first batch, or -1 if that is not known.
    pub timestamp: i64,
}

/// One of a producer's last markers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecentMarker {
    pub offset: Offset,
    /// The producer's epoch.
    pub epoch: u16,
    pub coordinator_epoch: LeaderEpoch,
    /// The latest [`Marker::decided_at`] in this producer epoch, up to this marker.
    pub decided_at: i64,
    /// The transaction that the marker ended.
    ended: Option<OpenTransaction>,
}

/// An entry of the index of aborted transactions. It is stored as a list, because there can be very many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredAbort", into = "StoredAbort")]
pub struct AbortedTransaction {
    pub producer: ProducerId,
    /// The base offset of the first batch.
    pub first: Offset,
    pub marker: Offset,
    /// Every transaction that begins below this offset has ended at or before `marker`.
    stable: Offset,
}

type StoredAbort = (ProducerId, Offset, Offset, Offset);

impl From<StoredAbort> for AbortedTransaction {
    fn from((producer, first, marker, stable): StoredAbort) -> AbortedTransaction {
        AbortedTransaction { producer, first, marker, stable }
    }
}

impl From<AbortedTransaction> for StoredAbort {
    fn from(AbortedTransaction { producer, first, marker, stable }: AbortedTransaction) -> StoredAbort {
        (producer, first, marker, stable)
    }
}

/// Some aborted transactions, arranged to answer whether a batch belongs to one of them.
#[derive(Default)]
pub struct AbortedBatches(BTreeMap<(ProducerId, Offset), AbortedTransaction>);

impl FromIterator<AbortedTransaction> for AbortedBatches {
    fn from_iter<I: IntoIterator<Item = AbortedTransaction>>(aborted: I) -> AbortedBatches {
        AbortedBatches(aborted.into_iter().map(|entry| ((entry.producer, entry.marker), entry)).collect())
    }
}

impl AbortedBatches {
    /// The aborted transaction whose records are in this batch, if there is one.
    pub fn transaction_of(&self, batch: &BatchHeader) -> Option<&AbortedTransaction> {
        let id = batch.producer.filter(|_| batch.kind == BatchKind::Transactional)?.id;
        let (_, next) = self.0.range((id, batch.base_offset)..).next()?;
        (next.producer == id && next.first < batch.end_offset()).then_some(next)
    }
}

/// The transaction state of one partition. It owns no records, and follows from the batches' headers alone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transactions {
    open: BTreeMap<ProducerId, OpenTransaction>,
    /// Each producer's last markers, the oldest first. No list is empty.
    markers: BTreeMap<ProducerId, Vec<RecentMarker>>,
    /// In order of the markers' offsets.
    aborted: VecDeque<AbortedTransaction>,
    /// The first offset of each entry of `open`.
    #[serde(skip)]
    open_offsets: BTreeSet<(Offset, ProducerId)>,
    /// The offset of the last marker of each entry of `markers`.
    #[serde(skip)]
    marker_offsets: BTreeSet<(Offset, ProducerId)>,
}

impl Transactions {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.markers.is_empty() && self.aborted.is_empty()
    }

    pub fn open(&self, id: ProducerId) -> Option<&OpenTransaction> {
        self.open.get(&id)
    }

    pub fn all_open(&self) -> impl Iterator<Item = (ProducerId, OpenTransaction)> {
        self.open.iter().map(|(&id, &open)| (id, open))
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    /// The open transaction with the lowest first offset, which is the one that holds readers back.
    pub fn oldest_open(&self) -> Option<(ProducerId, OpenTransaction)> {
        self.open_offsets.first().map(|&(_, id)| (id, self.open[&id]))
    }

    pub fn aborted_count(&self) -> usize {
        self.aborted.len()
    }

    pub fn last_marker(&self, id: ProducerId) -> Option<&RecentMarker> {
        self.markers.get(&id)?.last()
    }

    /// The last stable offset: below it, the marker of every transaction is committed.
    pub fn stable_end(&self, high_watermark: Offset) -> Offset {
        let uncommitted = self.marker_offsets.range((high_watermark, ProducerId(0))..);
        let ending = uncommitted
            .flat_map(|(_, id)| &self.markers[id])
            .filter_map(|marker| Some(marker.ended.filter(|_| marker.offset >= high_watermark)?.first));
        ending.chain(self.open_offsets.first().map(|&(first, _)| first)).fold(high_watermark, Offset::min)
    }

    /// The aborted transactions that may have records in `from..until`.
    pub fn aborted_between(&self, from: Offset, until: Offset) -> impl Iterator<Item = AbortedTransaction> {
        let mut is_complete = false;
        self.aborted
            .range(self.aborted.partition_point(|entry| entry.marker < from)..)
            .take_while(move |entry| !std::mem::replace(&mut is_complete, entry.stable >= until))
            .filter(move |entry| entry.first < until)
            .copied()
    }

    /// Forgets the aborted transactions whose markers are below `offset`. Their records must be gone from the log.
    /// Returns whether there were any.
    pub fn forget_aborted(&mut self, offset: Offset) -> bool {
        let count = self.aborted.partition_point(|entry| entry.marker < offset);
        self.aborted.drain(..count);
        count > 0
    }

    /// The producers that have an open transaction or a marker. One may be listed twice.
    pub(super) fn producers(&self) -> impl Iterator<Item = ProducerId> {
        self.open.keys().chain(self.markers.keys()).copied()
    }

    /// The offset of each producer's last marker.
    pub(super) fn last_marker_offsets(&self) -> impl Iterator<Item = Offset> {
        self.marker_offsets.iter().map(|&(offset, _)| offset)
    }

    pub(super) fn record(&mut self, batch: &BatchHeader) {
        match (batch.marker(), batch.producer) {
            (Some(marker), _) => self.record_marker(marker, batch.base_offset),
            (None, Some(stamp)) if batch.kind == BatchKind::Transactional => {
                let new =
                    OpenTransaction { first: batch.base_offset, epoch: stamp.epoch, timestamp: batch.max_timestamp };
                let open = self.open.entry(stamp.id).or_insert(new);
                open.epoch = stamp.epoch;
                self.open_offsets.insert((open.first, stamp.id));
            }
            _ => {}
        }
    }

    fn record_marker(&mut self, marker: Marker, offset: Offset) {
        let ProducerEpoch { id, epoch } = marker.producer;
        let ended = self.open.remove(&id);
        if let Some(OpenTransaction { first, .. }) = ended {
            self.open_offsets.remove(&(first, id));
            if marker.outcome == TransactionOutcome::Abort {
                let stable = self.open_offsets.first().map_or(offset.plus(1), |&(oldest, _)| oldest);
                self.aborted.push_back(AbortedTransaction { producer: id, first, marker: offset, stable });
            }
        }
        let recent = self.markers.entry(id).or_default();
        let mut decided_at = marker.decided_at;
        if let Some(&last) = recent.last() {
            self.marker_offsets.remove(&(last.offset, id));
            if last.epoch == epoch {
                decided_at = decided_at.max(last.decided_at);
                // However often a marker is repeated, it must not push out the one that ended the transaction.
                recent.pop_if(|last| last.ended.is_none() && ended.is_none());
            }
        }
        if recent.len() >= MAX_MARKERS_PER_PRODUCER {
            recent.remove(0);
        }
        recent.push(RecentMarker { offset, epoch, coordinator_epoch: marker.coordinator_epoch, decided_at, ended });
        self.marker_offsets.insert((offset, id));
        while self.markers.len() > MAX_PRODUCERS + self.open.len()
            && let Some(oldest) = self.oldest_marker_without_open_transaction()
        {
            self.forget_markers(oldest);
        }
    }

    fn oldest_marker_without_open_transaction(&self) -> Option<(Offset, ProducerId)> {
        self.marker_offsets.iter().find(|(_, id)| !self.open.contains_key(id)).copied()
    }

    fn forget_markers(&mut self, (last_offset, id): (Offset, ProducerId)) {
        self.marker_offsets.remove(&(last_offset, id));
        self.markers.remove(&id);
    }

    /// Forgets the markers of the producers whose last marker is below `offset`, except for those that `is_in_use`.
    /// Returns whether there were any.
    pub(super) fn expire(&mut self, offset: Offset, is_in_use: impl Fn(ProducerId) -> bool) -> bool {
        let old = self.marker_offsets.range(..(offset, ProducerId(0)));
        let expired: Vec<_> = old.filter(|&&(_, id)| !self.open.contains_key(&id) && !is_in_use(id)).copied().collect();
        expired.iter().for_each(|&entry| self.forget_markers(entry));
        !expired.is_empty()
    }

    /// Undoes the batches from `end` on. A transaction whose marker is cut is open again.
    pub(super) fn truncate(&mut self, end: Offset) {
        let newest = self.open_offsets.last().into_iter().chain(self.marker_offsets.last());
        let newest = newest.map(|&(offset, _)| offset).chain(self.aborted.back().map(|entry| entry.marker)).max();
        if newest < Some(end) {
            return;
        }
        self.open.retain(|_, open| open.first < end);
        while let Some(entry) = self.aborted.pop_back_if(|entry| entry.marker >= end) {
            if entry.first < end {
                self.open.insert(entry.producer, OpenTransaction { first: entry.first, epoch: 0, timestamp: -1 });
            }
        }
        for (&id, recent) in &mut self.markers {
            while let Some(marker) = recent.pop_if(|marker| marker.offset >= end) {
                self.open.extend(marker.ended.filter(|ended| ended.first < end).map(|ended| (id, ended)));
            }
        }
        self.markers.retain(|_, recent| !recent.is_empty());
        self.rebuild_offsets();
    }

    /// Call this after the state has been read from a file.
    pub(super) fn rebuild_offsets(&mut self) {
        self.open_offsets = self.open.iter().map(|(&id, open)| (open.first, id)).collect();
        self.marker_offsets =
            self.markers.iter().filter_map(|(&id, recent)| Some((recent.last()?.offset, id))).collect();
    }

    /// Each producer's last marker, and then an empty batch for each open transaction. A replica that records these
    /// has the same open transactions and epochs.
    pub(super) fn to_batches(&self) -> impl Iterator<Item = Batch> {
        let markers = self.marker_offsets.iter().filter_map(|&(offset, id)| {
            let RecentMarker { epoch, coordinator_epoch, decided_at, .. } = *self.last_marker(id)?;
            let producer = ProducerEpoch { id, epoch };
            let marker = Marker { producer, outcome: TransactionOutcome::Commit, coordinator_epoch, decided_at };
            let (header, bytes) = marker.encode();
            Some(Batch::with_header(BatchHeader { base_offset: offset, ..header }, &bytes))
        });
        let open = self.open.iter().map(|(&id, open)| {
            let stamp = ProducerEpoch { id, epoch: open.epoch }.at_sequence(0);
            let empty = Batch::empty(open.first, 1, LeaderEpoch(0), Some(stamp));
            let header = BatchHeader { kind: BatchKind::Transactional, max_timestamp: open.timestamp, ..empty.header };
            Batch::with_header(header, &empty.bytes)
        });
        markers.chain(open)
    }
}
