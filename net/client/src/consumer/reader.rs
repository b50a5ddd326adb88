//! Yields the records that the fetchers have fetched, in order within each partition.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use abreast_record::{BatchError, LeaderEpoch, Offset, PartitionId, Records};
use bytes::{Buf, Bytes};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::ConsumedRecord;
use super::fetcher::{FetchContext, FetchEvent, FetchUpdate};
use super::topics::Topics;
use crate::description::from_unix_millis;
use crate::{Error, ErrorCode};

/// The state of one partition that is being read. Dropping it stops the partition's fetcher.
struct Partition {
    topic: Arc<FetchContext>,
    /// The offset of the next record to yield.
    position: Offset,
    /// The leader epoch of the last record that was yielded.
    last_epoch: Option<LeaderEpoch>,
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
    partition: PartitionId,
    batches: Bytes,
    records: Option<Records>,
    /// The end of the last batch that has been opened.
    end: Offset,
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
            self.end = records.header().end_offset();
            self.records = Some(records);
        }
    }
}

/// Owns one fetcher task for each partition, and turns their events into a stream of records.
pub(super) struct Reader {
    pub topics: Arc<Topics>,
    queue: mpsc::UnboundedReceiver<FetchEvent>,
    partitions: BTreeMap<PartitionId, Partition>,
    /// The partitions that the application has paused. They have no fetcher. A member of a group may pause a partition
    /// before the reader has heard of its assignment.
    paused: BTreeSet<PartitionId>,
    /// The offset at which to stop in each partition. `None` if the consumer reads without end.
    pub ends: Option<BTreeMap<PartitionId, Offset>>,
    reply: Option<CurrentReply>,
    last_fetcher_id: u64,
    /// For the partitions whose last reply has ended in offsets without records, such as markers, the offset after those.
    pub skipped: BTreeMap<PartitionId, Offset>,
    /// The task that looks for new partitions and topics.
    follower: Option<tokio::task::AbortHandle>,
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.follower.iter().for_each(tokio::task::AbortHandle::abort);
    }
}

impl Reader {
    pub fn new(
        topics: Arc<Topics>,
        queue: mpsc::UnboundedReceiver<FetchEvent>,
        ends: Option<BTreeMap<PartitionId, Offset>>,
    ) -> Reader {
        Reader {
            topics,
            queue,
            partitions: BTreeMap::new(),
            paused: BTreeSet::new(),
            ends,
            reply: None,
            last_fetcher_id: 0,
            skipped: BTreeMap::new(),
            follower: None,
        }
    }

    /// From now on, also reads the partitions that are added, and the new topics that match the consumer's pattern.
    pub fn follow_new_partitions(&mut self) {
        let counts = self.partitions.keys().map(|id| (id.topic, id.index + 1)).collect();
        self.follower = Some(tokio::spawn(self.topics.clone().follow(counts)).abort_handle());
    }

    pub fn position(&self, partition: PartitionId) -> Option<Offset> {
        self.partitions.get(&partition).map(|partition| partition.position)
    }

    /// Starts reading a partition at `position`, and discards what was already fetched from it.
    pub fn start_partition(&mut self, topic: Arc<FetchContext>, index: u32, position: Offset) {
        self.continue_partition(topic, index, position, None);
    }

    fn continue_partition(
        &mut self,
        topic: Arc<FetchContext>,
        index: u32,
        position: Offset,
        last_epoch: Option<LeaderEpoch>,
    ) {
        let id = topic.id_of(index);
        let end = self.ends.as_ref().map(|ends| ends.get(&id).copied().unwrap_or_default());
        self.reply.take_if(|reply| reply.partition == id);
        self.skipped.remove(&id);
        self.last_fetcher_id += 1;
        let fetcher = (!self.paused.contains(&id)).then(|| {
            tokio::spawn(topic.clone().fetch(index, self.last_fetcher_id, position, last_epoch, end)).abort_handle()
        });
        self.partitions
            .insert(id, Partition { topic, position, last_epoch, end, fetcher_id: self.last_fetcher_id, fetcher });
    }

    /// Discards what was fetched from the partition, so that those records do not use up the other partitions' memory.
    pub fn pause(&mut self, partition: PartitionId) {
        if self.paused.insert(partition) {
            self.restart_partition(partition);
        }
    }

    pub fn resume(&mut self, partition: PartitionId) {
        if self.paused.remove(&partition) {
            self.restart_partition(partition);
        }
    }

    fn restart_partition(&mut self, id: PartitionId) {
        if let Some(partition) = self.partitions.get(&id) {
            self.continue_partition(partition.topic.clone(), id.index, partition.position, partition.last_epoch);
        }
    }

    /// Reads only these partitions from now on. Fetched records are kept for a partition whose position has not
    /// changed.
    pub fn reassign(&mut self, positions: BTreeMap<PartitionId, Offset>) {
        self.partitions.retain(|id, partition| positions.get(id) == Some(&partition.position));
        self.skipped.clear();
        self.paused.retain(|id| positions.contains_key(id));
        self.reply.take_if(|reply| !self.partitions.contains_key(&reply.partition));
        let topics = self.topics.by_id();
        for (id, position) in positions {
            if let Some(topic) = topics.get(&id.topic).filter(|_| !self.partitions.contains_key(&id)) {
                self.start_partition(topic.clone(), id.index, position);
            }
        }
    }

    /// Returns the next record of the current reply, skipping records before the position and from the end offset on.
    fn next_record(&mut self) -> Option<Result<(PartitionId, ConsumedRecord), Error>> {
        let reply = self.reply.as_mut()?;
        let id = reply.partition;
        let partition = self.partitions.get_mut(&reply.partition)?;
        let outcome = loop {
            match reply.next() {
                Ok(Some(record)) if record.offset < partition.position => {}
                Ok(Some(record)) if partition.end.is_none_or(|end| record.offset < end) => {
                    let abreast_record::Record { offset, timestamp, key, value, headers } = record;
                    partition.position = offset.plus(1);
                    partition.last_epoch = reply.records.as_ref().map(|records| records.header().leader_epoch);
                    let topic = partition.topic.name.clone();
                    let timestamp = from_unix_millis(timestamp);
                    return Some(Ok((
                        id,
                        ConsumedRecord { topic, partition: id.index, offset, timestamp, key, value, headers },
                    )));
                }
                Ok(rest) => {
                    let reached =
                        rest.map_or(reply.end, |record| record.offset).min(partition.end.unwrap_or(reply.end));
                    self.skipped.extend((reached > partition.position).then_some((id, reached)));
                    break None;
                }
                Err(error) => {
                    partition.fetcher.take().inspect(|fetcher| fetcher.abort());
                    break Some(Err(partition
                        .topic
                        .with_subject(id.index, Error::refused(ErrorCode::CorruptMessage, error))));
                }
            }
        };
        self.reply = None;
        outcome
    }

    /// Polls for the next record. Returns `None` if no partition is being read.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<(PartitionId, ConsumedRecord), Error>>> {
        loop {
            if let Some(item) = self.next_record() {
                return Poll::Ready(Some(item));
            }
            let waits_for_topics = self.follower.is_some() && self.topics.is_pattern();
            let waits_for_more = waits_for_topics || !self.paused.is_empty();
            if !waits_for_more && self.partitions.values().all(|partition| partition.fetcher.is_none()) {
                return Poll::Ready(None);
            }
            let (partition, fetcher_id, update) = match ready!(self.queue.poll_recv(context)) {
                Some(FetchEvent::Update { partition, fetcher_id, update }) => (partition, fetcher_id, update),
                Some(FetchEvent::PartitionsAdded(topic, added)) => {
                    added.for_each(|index| self.start_partition(topic.clone(), index, Offset(0)));
                    continue;
                }
                Some(FetchEvent::TopicGone(topic)) => {
                    self.partitions.retain(|id, _| id.topic != topic);
                    self.skipped.retain(|id, _| id.topic != topic);
                    self.paused.retain(|id| id.topic != topic);
                    continue;
                }
                Some(FetchEvent::PatternFailed(error)) => return Poll::Ready(Some(Err(error))),
                None => return Poll::Ready(None),
            };
            let current = self
                .partitions
                .get_mut(&partition)
                .filter(|state| state.fetcher_id == fetcher_id && state.fetcher.is_some());
            match (current, update) {
                (None, _) => {}
                (Some(_), FetchUpdate::Batches(batches, memory)) => {
                    self.reply =
                        Some(CurrentReply { partition, batches, records: None, end: Offset(0), _memory: memory })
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
