//! The last few batches of each idempotent producer, by which a retry is told from a new batch.

use std::collections::{BTreeMap, VecDeque};

use abreast_record::{BatchHeader, LeaderEpoch, Offset, ProducerId, ProducerStamp};
use serde::{Deserialize, Serialize};

use crate::Batch;

/// A producer has at most five batches unanswered. The sixth from last was therefore acked, and under `acks=all` no
/// truncation removes it: so a truncation needs no replay of the log to know the producer's next sequence.
const REMEMBERED: usize = 6;
/// Past this many, the quarter that wrote longest ago is forgotten.
const MAX_PRODUCERS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Remembered {
    epoch: u16,
    sequence: u32,
    span: u32,
    offset: Offset,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producers(BTreeMap<ProducerId, VecDeque<Remembered>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequenced {
    /// The batch follows on, or nothing is known against it.
    Next,
    /// The batch is already in the log, from this offset.
    Duplicate(Offset),
    OutOfOrder {
        expected: u32,
    },
    StaleEpoch {
        current: u16,
    },
}

impl Producers {
    pub fn check(&self, batch: &BatchHeader) -> Sequenced {
        let Some(stamp) = batch.producer else { return Sequenced::Next };
        let Some((recent, last)) = self.0.get(&stamp.id).and_then(|recent| Some((recent, recent.back()?))) else {
            return Sequenced::Next;
        };
        if stamp.epoch < last.epoch {
            return Sequenced::StaleEpoch { current: last.epoch };
        }
        let sent = (stamp.epoch, stamp.first_sequence, batch.span);
        if let Some(original) = recent.iter().find(|known| (known.epoch, known.sequence, known.span) == sent) {
            return Sequenced::Duplicate(original.offset);
        }
        let expected = if stamp.epoch > last.epoch { 0 } else { ProducerStamp::advance(last.sequence, last.span) };
        if stamp.first_sequence == expected { Sequenced::Next } else { Sequenced::OutOfOrder { expected } }
    }

    /// Only what is known of the batches that end at or before `offset`.
    pub fn before(&self, offset: Offset) -> Producers {
        let mut earlier = self.clone();
        earlier.keep(|known| known.offset.plus(known.span.into()) <= offset);
        earlier
    }

    /// Batches with no records, from which [`from_markers`](Self::from_markers) makes the same again.
    pub fn to_markers(&self) -> Vec<Batch> {
        let marker = |id, known: &Remembered| {
            let stamp = ProducerStamp { id, epoch: known.epoch, first_sequence: known.sequence };
            Batch::empty(known.offset, known.span, LeaderEpoch(0), Some(stamp))
        };
        self.0.iter().flat_map(|(&id, recent)| recent.iter().map(move |known| marker(id, known))).collect()
    }

    pub fn from_markers(markers: &[Batch]) -> Producers {
        let mut producers = Producers::default();
        markers.iter().for_each(|marker| producers.record(&marker.header));
        producers
    }

    /// Where the remembered batches begin, in order.
    pub(crate) fn offsets(&self) -> Vec<Offset> {
        let mut offsets: Vec<_> = self.0.values().flatten().map(|known| known.offset).collect();
        offsets.sort_unstable();
        offsets
    }

    pub(super) fn record(&mut self, batch: &BatchHeader) {
        let Some(stamp) = batch.producer else { return };
        let recent = self.0.entry(stamp.id).or_default();
        if recent.len() >= REMEMBERED {
            recent.pop_front();
        }
        let (epoch, sequence) = (stamp.epoch, stamp.first_sequence);
        recent.push_back(Remembered { epoch, sequence, span: batch.span, offset: batch.base_offset });
        if self.0.len() > MAX_PRODUCERS {
            let last_write = |recent: &VecDeque<Remembered>| recent.back().map(|last| last.offset);
            let mut writes: Vec<_> = self.0.values().map(last_write).collect();
            let (_, &mut oldest_kept, _) = writes.select_nth_unstable(MAX_PRODUCERS / 4);
            self.0.retain(|_, recent| last_write(recent) >= oldest_kept);
        }
    }

    pub(super) fn truncate(&mut self, end: Offset) {
        self.keep(|known| known.offset < end);
    }

    fn keep(&mut self, wanted: impl Fn(&Remembered) -> bool) {
        self.0.retain(|_, recent| {
            recent.retain(&wanted);
            !recent.is_empty()
        });
    }
}
