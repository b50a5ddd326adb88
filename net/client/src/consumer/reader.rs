//! Handing out the records that the fetchers bring, in order within each partition.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use abreast_record::{BatchError, Offset, Records};
use bytes::{Buf, Bytes};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::ConsumedRecord;
use super::fetcher::{Arrival, News, Source};
use crate::description::time_of;
use crate::{Error, ErrorCode};

type Growth = Pin<Box<dyn Future<Output = u32> + Send + Sync>>;

/// Ends, with the new number, when the topic has more than `count` partitions.
fn growth_past(source: &Source, count: u32) -> Growth {
    let (mut view, id) = (source.view.clone(), source.topic);
    Box::pin(async move {
        loop {
            let now = view
                .borrow_and_update()
                .topic()
                .ok()
                .filter(|topic| topic.id == id)
                .map_or(0, |topic| topic.partitions.len() as u32);
            if now > count {
                return now;
            }
            if view.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    })
}

struct Partition {
    /// Of the next record to give out.
    position: Offset,
    end: Option<Offset>,
    generation: u64,
    fetcher: Option<tokio::task::AbortHandle>,
}

impl Drop for Partition {
    fn drop(&mut self) {
        self.fetcher.iter().for_each(tokio::task::AbortHandle::abort);
    }
}

struct Reading {
    partition: u32,
    batches: Bytes,
    records: Option<Records>,
    _memory: OwnedSemaphorePermit,
}

impl Reading {
    fn next(&mut self) -> Result<Option<abreast_record::Record>, BatchError> {
        loop {
            if let Some(record) = self.records.as_mut().and_then(Iterator::next) {
                return record.map(Some);
            }
            if self.batches.is_empty() {
                return Ok(None);
            }
            let records = Records::open(&self.batches)?;
            self.batches.advance(records.header().len);
            self.records = Some(records);
        }
    }
}

pub(super) struct Reader {
    pub source: Arc<Source>,
    queue: mpsc::UnboundedReceiver<Arrival>,
    partitions: BTreeMap<u32, Partition>,
    /// Where to stop, if it is to.
    pub ends: Option<BTreeMap<u32, Offset>>,
    reading: Option<Reading>,
    generation: u64,
    growth: Option<Growth>,
}

impl Reader {
    /// It begins by itself any partitions that are added past `grows_past`.
    pub fn new(
        source: Arc<Source>,
        queue: mpsc::UnboundedReceiver<Arrival>,
        ends: Option<BTreeMap<u32, Offset>>,
        grows_past: Option<u32>,
    ) -> Reader {
        let growth = grows_past.map(|count| growth_past(&source, count));
        Reader { source, queue, partitions: BTreeMap::new(), ends, reading: None, generation: 0, growth }
    }

    pub fn position(&self, partition: u32) -> Option<Offset> {
        self.partitions.get(&partition).map(|partition| partition.position)
    }

    /// Reads a partition from here, dropping whatever was fetched of it.
    pub fn begin(&mut self, partition: u32, position: Offset) {
        let end = self.ends.as_ref().map(|ends| ends.get(&partition).copied().unwrap_or_default());
        self.reading.take_if(|reading| reading.partition == partition);
        self.generation += 1;
        let fetcher = tokio::spawn(self.source.clone().fetch(partition, self.generation, position, end));
        self.partitions.insert(
            partition,
            Partition { position, end, generation: self.generation, fetcher: Some(fetcher.abort_handle()) },
        );
    }

    /// Reads just these partitions from here on, keeping what was fetched of those that have not moved.
    pub fn reassign(&mut self, positions: BTreeMap<u32, Offset>) {
        self.partitions.retain(|index, partition| positions.get(index) == Some(&partition.position));
        self.reading.take_if(|reading| !self.partitions.contains_key(&reading.partition));
        for (partition, position) in positions {
            if !self.partitions.contains_key(&partition) {
                self.begin(partition, position);
            }
        }
    }

    /// The next wanted record of the reply in hand.
    fn take(&mut self) -> Option<Result<ConsumedRecord, Error>> {
        let reading = self.reading.as_mut()?;
        let (index, partition) = (reading.partition, self.partitions.get_mut(&reading.partition)?);
        let outcome = loop {
            match reading.next() {
                Ok(Some(record)) if record.offset < partition.position => {}
                Ok(Some(record)) if partition.end.is_none_or(|end| record.offset < end) => {
                    let abreast_record::Record { offset, timestamp, key, value, headers } = record;
                    partition.position = offset.plus(1);
                    return Some(Ok(ConsumedRecord {
                        partition: index,
                        offset,
                        timestamp: time_of(timestamp),
                        key,
                        value,
                        headers,
                    }));
                }
                Ok(_) => break None,
                Err(error) => {
                    partition.fetcher.take().inspect(|fetcher| fetcher.abort());
                    break Some(Err(self.source.about(index, Error::refused(ErrorCode::CorruptMessage, error))));
                }
            }
        };
        self.reading = None;
        outcome
    }

    /// `None` if no partition is being read.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<ConsumedRecord, Error>>> {
        loop {
            if let Some(item) = self.take() {
                return Poll::Ready(Some(item));
            }
            while let Some(Poll::Ready(count)) = self.growth.as_mut().map(|growth| growth.as_mut().poll(context)) {
                (self.partitions.len() as u32..count).for_each(|partition| self.begin(partition, Offset(0)));
                self.growth = Some(growth_past(&self.source, count));
            }
            if self.partitions.values().all(|partition| partition.fetcher.is_none()) {
                return Poll::Ready(None);
            }
            let Some(Arrival { partition, generation, news }) = ready!(self.queue.poll_recv(context)) else {
                return Poll::Ready(None);
            };
            let current = self
                .partitions
                .get_mut(&partition)
                .filter(|state| state.generation == generation && state.fetcher.is_some());
            match (current, news) {
                (None, _) => {}
                (Some(_), News::Batches(batches, memory)) => {
                    self.reading = Some(Reading { partition, batches, records: None, _memory: memory })
                }
                (Some(_), News::Trouble(error, _memory)) => return Poll::Ready(Some(Err(error))),
                (Some(state), News::Stopped(outcome)) => {
                    state.fetcher = None;
                    if let Err(error) = outcome {
                        return Poll::Ready(Some(Err(error)));
                    }
                }
            }
        }
    }
}
