//! Reading records.

mod fetcher;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use abreast_record::{BatchError, Header, Offset, Records};
use bytes::{Buf, Bytes};
use futures_util::Stream;
use futures_util::future::try_join_all;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use self::fetcher::{Arrival, News, Source};
use crate::cluster::Cluster;
use crate::description::time_of;
use crate::streams::Streams;
use crate::{Error, ErrorCode, ErrorKind};

/// A place in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// The oldest record that is kept.
    Beginning,
    /// After the last committed record.
    End,
    /// This offset. If it is outside the log, reading gives `OffsetOutOfRange`.
    Offset(Offset),
    /// The first record whose timestamp is not earlier, or the end if there is none.
    Time(SystemTime),
}

/// A committed record. Its bytes share the memory of the reply that brought it, so copy what you keep for long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumedRecord {
    /// The partition that it is in.
    pub partition: u32,
    /// Its place there.
    pub offset: Offset,
    /// As the producer gave it.
    pub timestamp: SystemTime,
    /// `None` if it has no key.
    pub key: Option<Bytes>,
    /// `None` if it has no value.
    pub value: Option<Bytes>,
    /// In the order that they were added.
    pub headers: Vec<Header>,
}

/// Settings for a [`Consumer`].
#[must_use]
pub struct ConsumerBuilder {
    cluster: Arc<Cluster>,
    topic: String,
    partitions: Option<Vec<u32>>,
    start: Position,
    until_end: bool,
    rack: Option<String>,
    fetch_bytes: u32,
    memory_bytes: usize,
}

impl ConsumerBuilder {
    pub(crate) fn new(cluster: Arc<Cluster>, topic: String) -> ConsumerBuilder {
        ConsumerBuilder {
            cluster,
            topic,
            partitions: None,
            start: Position::End,
            until_end: false,
            rack: None,
            fetch_bytes: 1 << 20,
            memory_bytes: 32 << 20,
        }
    }

    /// Reads only these. The default is all, and then partitions that are added later are read from their beginning.
    pub fn partitions(self, partitions: impl IntoIterator<Item = u32>) -> Self {
        ConsumerBuilder { partitions: Some(partitions.into_iter().collect()), ..self }
    }

    /// Where to begin in each partition. The default is [`Position::End`].
    pub fn start(self, start: Position) -> Self {
        ConsumerBuilder { start, ..self }
    }

    /// Ends the stream after the records that are committed when the consumer is built.
    pub fn until_end(self) -> Self {
        ConsumerBuilder { until_end: true, ..self }
    }

    /// Reads from an in-sync replica whose `broker.rack` is this, where there is one, and otherwise from the leader.
    pub fn rack(self, rack: impl Into<String>) -> Self {
        ConsumerBuilder { rack: Some(rack.into()), ..self }
    }

    /// How much one request asks of a partition. The default is 1 MiB, and a node sends at most 4 MiB.
    pub fn fetch_bytes(self, bytes: usize) -> Self {
        ConsumerBuilder { fetch_bytes: bytes.try_into().unwrap_or(u32::MAX), ..self }
    }

    /// How far to read ahead of the application. The default is 32 MiB.
    pub fn memory_bytes(self, bytes: usize) -> Self {
        ConsumerBuilder { memory_bytes: bytes.clamp(1, 1 << 31), ..self }
    }

    /// Finds the starting offsets and begins to fetch. Any record committed after this returns will be seen.
    pub async fn build(self) -> Result<Consumer, Error> {
        let ConsumerBuilder { cluster, topic, partitions, start, until_end, rack, fetch_bytes, memory_bytes } = self;
        let view = cluster.watch(&topic).await?;
        let current = view.borrow().clone();
        let (topic, count) = (current.topic()?.id, current.topic()?.partitions.len() as u32);
        let grows = partitions.is_none() && !until_end;
        let partitions = partitions.unwrap_or_else(|| (0..count).collect());
        partitions.iter().try_for_each(|&partition| current.check_partition(partition))?;

        let (memory, (arrivals, queue)) = (Arc::new(Semaphore::new(memory_bytes)), mpsc::unbounded_channel());
        let streams = Streams::new(cluster.connections.clone(), Some(memory.clone()));
        let source =
            Arc::new(Source { cluster, streams, view, topic, memory, memory_bytes, fetch_bytes, rack, arrivals });
        let bounds = partitions.into_iter().map(|partition| {
            let source = source.clone();
            async move {
                let from = source.resolve(partition, start).await?;
                let end = if until_end { Some(source.resolve(partition, Position::End).await?) } else { None };
                Ok::<_, Error>((partition, from, end))
            }
        });
        let bounds = try_join_all(bounds.collect::<Vec<_>>()).await?;
        let growth = grows.then(|| growth_past(&source, count));
        let mut consumer =
            Consumer { source, queue, partitions: BTreeMap::new(), reading: None, generation: 0, growth };
        bounds.into_iter().for_each(|(partition, from, end)| consumer.begin(partition, from, end));
        Ok(consumer)
    }
}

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

/// A [`Stream`] of one topic's committed records, in order within each partition.
///
/// It follows leaders by itself. If a partition cannot be read for the client's request timeout, the stream yields
/// the error and keeps trying. After any other error, such as `OffsetOutOfRange` or `LogTruncated`, that partition
/// waits for a [`seek`](Self::seek). The stream ends when no partition is being read.
///
/// ```no_run
/// # use std::time::{Duration, SystemTime};
/// # use abreast_client::{Client, Position};
/// use futures_util::TryStreamExt;
///
/// # async fn example(client: Client) -> Result<(), abreast_client::Error> {
/// let an_hour_ago = Position::Time(SystemTime::now() - Duration::from_secs(3600));
/// let mut consumer = client.consumer("readings").start(an_hour_ago).until_end().build().await?;
/// while let Some(record) = consumer.try_next().await? {
///     println!("{}/{}: {:?}", record.partition, record.offset, record.value);
/// }
/// # Ok(()) }
/// ```
pub struct Consumer {
    source: Arc<Source>,
    queue: mpsc::UnboundedReceiver<Arrival>,
    partitions: BTreeMap<u32, Partition>,
    reading: Option<Reading>,
    generation: u64,
    growth: Option<Growth>,
}

impl Consumer {
    /// The offset of the next record that the stream will give from this partition, if it reads it.
    pub fn position(&self, partition: u32) -> Option<Offset> {
        self.partitions.get(&partition).map(|partition| partition.position)
    }

    /// Moves within one of the partitions that it reads, dropping what was fetched ahead. Returns the new offset.
    pub async fn seek(&mut self, partition: u32, position: Position) -> Result<Offset, Error> {
        let unread =
            || Error::new(ErrorKind::InvalidInput, format!("this consumer does not read partition {partition}"));
        let end = self.partitions.get(&partition).ok_or_else(unread)?.end;
        let offset = self.source.resolve(partition, position).await?;
        self.reading.take_if(|reading| reading.partition == partition);
        self.begin(partition, offset, end);
        Ok(offset)
    }

    fn begin(&mut self, partition: u32, position: Offset, end: Option<Offset>) {
        self.generation += 1;
        let fetcher = tokio::spawn(self.source.clone().fetch(partition, self.generation, position, end));
        self.partitions.insert(
            partition,
            Partition { position, end, generation: self.generation, fetcher: Some(fetcher.abort_handle()) },
        );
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
}

impl Stream for Consumer {
    type Item = Result<ConsumedRecord, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            if let Some(item) = this.take() {
                return Poll::Ready(Some(item));
            }
            while let Some(Poll::Ready(count)) = this.growth.as_mut().map(|growth| growth.as_mut().poll(context)) {
                (this.partitions.len() as u32..count).for_each(|partition| this.begin(partition, Offset(0), None));
                this.growth = Some(growth_past(&this.source, count));
            }
            if this.partitions.values().all(|partition| partition.fetcher.is_none()) {
                return Poll::Ready(None);
            }
            let Some(Arrival { partition, generation, news }) = ready!(this.queue.poll_recv(context)) else {
                return Poll::Ready(None);
            };
            let current = this
                .partitions
                .get_mut(&partition)
                .filter(|state| state.generation == generation && state.fetcher.is_some());
            match (current, news) {
                (None, _) => {}
                (Some(_), News::Batches(batches, memory)) => {
                    this.reading = Some(Reading { partition, batches, records: None, _memory: memory })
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
