//! A member's partitions, and how far the application has got in each. The stream gives a record and notes it under
//! one lock, so once a share is paused, its offsets are final.

use std::collections::BTreeMap;
use std::task::{Context, Poll, Waker};

use abreast_record::Offset;

use super::ConsumedRecord;
use super::reader::Reader;
use crate::Error;

#[derive(Clone, Copy)]
struct Place {
    /// Of the next record to give out.
    taken: Offset,
    /// How far may be committed.
    done: Offset,
    committed: Offset,
}

#[derive(Default)]
pub(super) struct Share {
    /// Records are done only when the application says so.
    manual: bool,
    pub member_id: String,
    /// In which the places were given.
    pub generation: i32,
    places: BTreeMap<u32, Place>,
    is_open: bool,
    /// The reader has yet to hear of the places.
    is_news: bool,
    is_over: bool,
    trouble: Option<Error>,
    waker: Option<Waker>,
}

impl Share {
    pub fn new(manual: bool) -> Share {
        Share { manual, ..Share::default() }
    }

    pub fn position(&self, partition: u32) -> Option<Offset> {
        self.places.get(&partition).map(|place| place.taken)
    }

    /// Returns whether the partition is still this member's.
    pub fn advance(&mut self, partition: u32, taken: Offset) -> bool {
        let Some(place) = self.places.get_mut(&partition) else { return false };
        *place = Place { taken, done: if self.manual { place.done } else { taken }, ..*place };
        true
    }

    pub fn mark_done(&mut self) {
        self.places.values_mut().for_each(|place| place.done = place.taken);
    }

    pub fn is_all_done(&self) -> bool {
        self.places.values().all(|place| place.done == place.taken)
    }

    pub fn uncommitted(&self) -> Vec<(u32, Offset)> {
        let behind = self.places.iter().filter(|(_, place)| place.committed != place.done);
        behind.map(|(&partition, place)| (partition, place.done)).collect()
    }

    pub fn note_committed(&mut self, offsets: &[(u32, Offset)]) {
        for &(partition, offset) in offsets {
            self.places.entry(partition).and_modify(|place| place.committed = offset);
        }
    }

    pub fn pause(&mut self) {
        self.is_open = false;
    }

    /// Takes each partition with its committed offset. In one that nobody else has committed to meanwhile, the member
    /// carries on where it was.
    pub fn open(&mut self, generation: i32, starts: impl Iterator<Item = (u32, Offset)>) {
        let places = starts.map(|(partition, committed)| {
            let kept = self.places.get(&partition).filter(|old| old.committed == committed).copied();
            (partition, kept.unwrap_or(Place { taken: committed, done: committed, committed }))
        });
        self.places = places.collect();
        (self.generation, self.is_open, self.is_news, self.trouble) = (generation, true, true, None);
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    /// The stream gives the error next, and with `is_final`, then ends.
    pub fn report(&mut self, error: Error, is_final: bool) {
        (self.trouble, self.is_over) = (Some(error), is_final);
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    /// Whether it has been given its partitions, or the error that it met first.
    pub fn poll_open(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        match self.trouble.take() {
            Some(error) => Poll::Ready(Err(error)),
            None if self.is_open => Poll::Ready(Ok(())),
            None => {
                self.waker = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }

    pub fn poll(
        &mut self,
        reader: &mut Reader,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<ConsumedRecord, Error>>> {
        if self.is_over {
            return Poll::Ready(self.trouble.take().map(Err));
        }
        std::task::ready!(self.poll_open(context))?;
        if std::mem::take(&mut self.is_news) {
            reader.reassign(self.places.iter().map(|(&partition, place)| (partition, place.taken)).collect());
        }
        match reader.poll(context) {
            Poll::Ready(Some(Ok(record))) => {
                self.advance(record.partition, record.offset.plus(1));
                Poll::Ready(Some(Ok(record)))
            }
            Poll::Ready(item) if item.is_some() || reader.ends.is_some() => Poll::Ready(item),
            // With nothing to read, it waits for the next rebalance.
            _ => {
                self.waker = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }
}
