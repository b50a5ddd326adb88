//! Reading records.

mod assignors;
mod fetcher;
mod member;
mod reader;
mod share;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use abreast_record::{Header, Offset};
use bytes::Bytes;
use futures_util::Stream;
use tokio::sync::{Semaphore, mpsc};

use self::fetcher::{Arrival, Source};
use self::member::{Membership, Terms};
use self::reader::Reader;
use crate::cluster::Cluster;
use crate::streams::Streams;
use crate::{Error, ErrorKind};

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
    group: Option<String>,
    terms: Terms,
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
            group: None,
            terms: Terms::default(),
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

    /// Ends the stream after the records that are committed when the consumer is built. In a group, it ends when
    /// the partitions that it then has are read that far.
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

    /// Shares the topic's partitions with the other members of this group, Kafka's clients among them, and resumes
    /// from the group's committed offsets. [`start`](Self::start) applies where there are none.
    pub fn group(self, name: impl Into<String>) -> Self {
        ConsumerBuilder { group: Some(name.into()), ..self }
    }

    /// Makes it a static member of its group. A process that joins under the same id within the session timeout
    /// takes over its partitions with no rebalance, and this one is then stopped with `FencedInstanceId`.
    pub fn instance_id(mut self, id: impl Into<String>) -> Self {
        self.terms.instance = Some(id.into());
        self
    }

    /// How long its group waits for a silent member. The default is 45 seconds.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.terms.session_timeout = timeout;
        self
    }

    /// How often progress is committed to its group. The default is 5 seconds.
    pub fn commit_interval(mut self, interval: Duration) -> Self {
        self.terms.commit_interval = interval.max(Duration::from_millis(1));
        self
    }

    /// Commits a record only after [`Consumer::mark_done`] or [`Consumer::commit`], and not for having been taken.
    pub fn manual_commit(mut self) -> Self {
        self.terms.manual = true;
        self
    }

    async fn open(&self) -> Result<(Arc<Source>, mpsc::UnboundedReceiver<Arrival>, Vec<u32>), Error> {
        let ConsumerBuilder { fetch_bytes, memory_bytes, .. } = *self;
        let (cluster, rack, skips_deleted) = (self.cluster.clone(), self.rack.clone(), self.group.is_some());
        let view = cluster.watch(&self.topic).await?;
        let current = view.borrow().clone();
        let (topic, count) = (current.topic()?.id, current.topic()?.partitions.len() as u32);
        let partitions = self.partitions.clone().unwrap_or_else(|| (0..count).collect());
        partitions.iter().try_for_each(|&partition| current.check_partition(partition))?;

        let (memory, (arrivals, queue)) = (Arc::new(Semaphore::new(memory_bytes)), mpsc::unbounded_channel());
        let streams = Streams::new(cluster.connections.clone(), Some(memory.clone()));
        let source =
            Source { cluster, streams, view, topic, memory, memory_bytes, fetch_bytes, rack, skips_deleted, arrivals };
        Ok((Arc::new(source), queue, partitions))
    }

    /// Where it would begin.
    pub(crate) async fn starts(self) -> Result<BTreeMap<u32, Offset>, Error> {
        let (source, _, partitions) = self.open().await?;
        source.resolve_all(partitions, self.start).await
    }

    /// Finds the starting offsets and begins to fetch. Any record committed after this returns will be seen. In a
    /// group, it returns once it has been given its share, which takes 3 seconds if the group was empty.
    pub async fn build(self) -> Result<Consumer, Error> {
        let misuse = match &self.group {
            Some(_) if self.partitions.is_some() => Some("a group chooses its members' partitions"),
            None if self.terms != Terms::default() => Some("only a member of a group has an instance id, or commits"),
            _ => None,
        };
        misuse.map_or(Ok(()), |message| Err(Error::new(ErrorKind::InvalidInput, message)))?;
        let (source, queue, all) = self.open().await?;
        let starts =
            source.resolve_all(if self.group.is_none() { all.clone() } else { Vec::new() }, self.start).await?;
        let grows = self.partitions.is_none() && !self.until_end && self.group.is_none();
        let grows_past = grows.then_some(all.len() as u32);
        let ends = if self.until_end { Some(source.resolve_all(all, Position::End).await?) } else { None };
        let membership = match self.group {
            Some(group) => Some(Membership::begin(source.clone(), group, self.terms, self.start).await?),
            None => None,
        };
        let mut reader = Reader::new(source, queue, ends, grows_past);
        starts.into_iter().for_each(|(partition, from)| reader.begin(partition, from));
        Ok(Consumer { reader, membership })
    }
}

/// A [`Stream`] of one topic's committed records, in order within each partition.
///
/// It follows leaders by itself. If a partition cannot be read for the client's request timeout, the stream yields
/// the error and keeps trying. After any other error, such as `OffsetOutOfRange` or `LogTruncated`, that partition
/// waits for a [`seek`](Self::seek). The stream ends when no partition is being read.
///
/// A member of a [group](ConsumerBuilder::group) commits what has been taken from the stream, and nothing that was only
/// fetched: periodically, before each rebalance, and on [`close`](Self::close). It stays in the group whether or not the
/// stream is polled, and its stream ends only [at the end](ConsumerBuilder::until_end) or after an error that puts it out.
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
    reader: Reader,
    membership: Option<Membership>,
}

impl Consumer {
    /// The offset of the next record that the stream will give from this partition, if it reads it.
    pub fn position(&self, partition: u32) -> Option<Offset> {
        match &self.membership {
            Some(membership) => membership.share().position(partition),
            None => self.reader.position(partition),
        }
    }

    /// Moves within one of the partitions that it reads, dropping what was fetched ahead. Returns the new offset.
    pub async fn seek(&mut self, partition: u32, position: Position) -> Result<Offset, Error> {
        let unread =
            || Error::new(ErrorKind::InvalidInput, format!("this consumer does not read partition {partition}"));
        self.position(partition).ok_or_else(unread)?;
        let offset = self.reader.source.resolve(partition, position).await?;
        if self.membership.as_ref().is_some_and(|membership| !membership.share().advance(partition, offset)) {
            return Err(unread());
        }
        self.reader.begin(partition, offset);
        Ok(offset)
    }

    /// Under [manual commit](ConsumerBuilder::manual_commit), lets all that has been taken so far go into the next
    /// commit. A rebalance waits up to five seconds for this, so that another member need not repeat those records.
    pub fn mark_done(&self) {
        self.membership.iter().for_each(Membership::mark_done);
    }

    /// Commits all that has been taken, now. It fails if the group has since rebalanced without this member.
    pub async fn commit(&self) -> Result<(), Error> {
        let no_group = || Error::new(ErrorKind::InvalidInput, "only a member of a group commits");
        self.membership.as_ref().ok_or_else(no_group)?.commit().await
    }

    /// Makes a last commit, and leaves its group unless it is a static member. A consumer that is dropped leaves
    /// too, but commits nothing more.
    pub async fn close(self) -> Result<(), Error> {
        drop(self.reader);
        match self.membership {
            Some(membership) => membership.close().await,
            None => Ok(()),
        }
    }
}

impl Stream for Consumer {
    type Item = Result<ConsumedRecord, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Consumer { reader, membership } = self.get_mut();
        match membership {
            Some(membership) => membership.share().poll(reader, context),
            None => reader.poll(context),
        }
    }
}
