//! Yields the records that the fetchers have fetched, in order within each partition.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use abreast_record::{BatchError, Offset, Records};
use bytes::{Buf, Bytes};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::ConsumedRecord;
use super::fetcher::{FetchContext, FetchEvent, FetchUpdate};
use crate::description::from_unix_millis;
use crate::{Error, ErrorCode};

/// A future that resolves to the topic's new number of partitions.
type PartitionsAdded = Pin<Box<dyn Future<Output = u32> + Send + Sync>>;

/// Resolves to the new number of partitions, once the topic has more than `count`.
fn wait_for_more_partitions(fetch_context: &FetchContext, count: u32) -> PartitionsAdded {
    let mut view = fetch_context.view.clone();
    let id = fetch_context.topic;
    Box::pin(async move {
        loop {
            let new_count = view
                .borrow_and_update()
                .topic()
                .ok()
                .filter(|topic| topic.id == id)
                .map_or(0, |topic| topic.partitions.len() as u32);
            if new_count > count {
                return new_count;
            }
            if view.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    })
}

/// The state of one partition that is being read. Dropping it stops the partition's fetcher.
struct Partition {
    /// The offset of the next record to yield.
    position: Offset,
    end: Option<Offset>,
    /// Identifies the partition's current fetcher. Events from earlier fetchers are ignored.
    fetcher_id: u64,
    fetcher: Option<tokio::task::AbortHandle>,
}

impl Drop for Partition {
    fn drop(&mut self) {
        self.fetcher.iter().for_each(tokio::task::AbortHandle::abort);
    }
}

/// The fetch reply whose records are being yielded.
struct CurrentReply {
    partition: u32,
    batches: Bytes,
    records: Option<Records>,
    _memory: OwnedSemaphorePermit,
}

impl CurrentReply {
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

/// Owns one fetcher task for each partition, and turns their events into a stream of records.
pub(super) struct Reader {
    pub fetch_context: Arc<FetchContext>,
    queue: mpsc::UnboundedReceiver<FetchEvent>,
    partitions: BTreeMap<u32, Partition>,
    /// The offset at which to stop in each partition. `None` if the consumer reads without end.
    pub ends: Option<BTreeMap<u32, Offset>>,
    reply: Option<CurrentReply>,
    last_fetcher_id: u64,
    partitions_added: Option<PartitionsAdded>,
}

impl Reader {
    /// If `known_partitions` is given, the reader also starts reading every partition that is added beyond that number.
    pub fn new(
        fetch_context: Arc<FetchContext>,
        queue: mpsc::UnboundedReceiver<FetchEvent>,
        ends: Option<BTreeMap<u32, Offset>>,
        known_partitions: Option<u32>,
    ) -> Reader {
        let partitions_added = known_partitions.map(|count| wait_for_more_partitions(&fetch_context, count));
        Reader {
            fetch_context,
            queue,
            partitions: BTreeMap::new(),
            ends,
            reply: None,
            last_fetcher_id: 0,
            partitions_added,
        }
    }

    pub fn position(&self, partition: u32) -> Option<Offset> {
        self.partitions.get(&partition).map(|partition| partition.position)
    }

    /// Starts reading a partition at `position`, and discards what was already fetched from it.
    pub fn start_partition(&mut self, partition: u32, position: Offset) {
        let end = self.ends.as_ref().map(|ends| ends.get(&partition).copied().unwrap_or_default());
        self.reply.take_if(|reply| reply.partition == partition);
        self.last_fetcher_id += 1;
        let fetcher = tokio::spawn(self.fetch_context.clone().fetch(partition, self.last_fetcher_id, position, end));
        self.partitions.insert(
            partition,
            Partition { position, end, fetcher_id: self.last_fetcher_id, fetcher: Some(fetcher.abort_handle()) },
        );
    }

    /// Reads only these partitions from now on. Fetched records are kept for a partition whose position has not
    /// changed.
    pub fn reassign(&mut self, positions: BTreeMap<u32, Offset>) {
        self.partitions.retain(|index, partition| positions.get(index) == Some(&partition.position));
        self.reply.take_if(|reply| !self.partitions.contains_key(&reply.partition));
        for (partition, position) in positions {
            if !self.partitions.contains_key(&partition) {
                self.start_partition(partition, position);
            }
        }
    }

    /// Returns the next record of the current reply, skipping records before the position and from the end offset on.
    fn next_record(&mut self) -> Option<Result<ConsumedRecord, Error>> {
        let reply = self.reply.as_mut()?;
        let index = reply.partition;
        let partition = self.partitions.get_mut(&reply.partition)?;
        let outcome = loop {
            match reply.next() {
                Ok(Some(record)) if record.offset < partition.position => {}
                Ok(Some(record)) if partition.end.is_none_or(|end| record.offset < end) => {
                    let abreast_record::Record { offset, timestamp, key, value, headers } = record;
                    partition.position = offset.plus(1);
                    return Some(Ok(ConsumedRecord {
                        partition: index,
                        offset,
                        timestamp: from_unix_millis(timestamp),
                        key,
                        value,
                        headers,
                    }));
                }
                Ok(_) => break None,
                Err(error) => {
                    partition.fetcher.take().inspect(|fetcher| fetcher.abort());
                    break Some(Err(self
                        .fetch_context
                        .with_subject(index, Error::refused(ErrorCode::CorruptMessage, error))));
                }
            }
        };
        self.reply = None;
        outcome
    }

    /// Polls for the next record. Returns `None` if no partition is being read.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<ConsumedRecord, Error>>> {
        loop {
            if let Some(item) = self.next_record() {
                return Poll::Ready(Some(item));
            }
            while let Some(Poll::Ready(count)) =
                self.partitions_added.as_mut().map(|partitions_added| partitions_added.as_mut().poll(context))
            {
                (self.partitions.len() as u32..count).for_each(|partition| self.start_partition(partition, Offset(0)));
                self.partitions_added = Some(wait_for_more_partitions(&self.fetch_context, count));
            }
            if self.partitions.values().all(|partition| partition.fetcher.is_none()) {
                return Poll::Ready(None);
            }
            let Some(FetchEvent { partition, fetcher_id, update }) = ready!(self.queue.poll_recv(context)) else {
                return Poll::Ready(None);
            };
            let current = self
                .partitions
                .get_mut(&partition)
                .filter(|state| state.fetcher_id == fetcher_id && state.fetcher.is_some());
            match (current, update) {
                (None, _) => {}
                (Some(_), FetchUpdate::Batches(batches, memory)) => {
                    self.reply = Some(CurrentReply { partition, batches, records: None, _memory: memory })
                }
                (Some(_), FetchUpdate::RetriableError(error, _memory)) => return Poll::Ready(Some(Err(error))),
                (Some(state), FetchUpdate::Stopped(outcome)) => {
                    state.fetcher = None;
                    if let Err(error) = outcome {
                        return Poll::Ready(Some(Err(error)));
                    }
                }
            }
        }
    }
}
