//! The consumer and its builder.

mod assignment;
mod assignors;
mod fetcher;
mod member;
mod reader;
mod topics;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use abreast_record::{Header, Offset, PartitionId};
use bytes::Bytes;
use futures_util::Stream;
use tokio::sync::{Semaphore, mpsc};

use self::fetcher::{FetchContext, FetchEvent, FetchSettings};
use self::member::{GroupConfig, Membership};
use self::reader::Reader;
pub(crate) use self::topics::Selection;
use self::topics::Topics;
use crate::cluster::Cluster;
use crate::streams::Streams;
use crate::{Error, ErrorKind};

/// A position in a partition, to start at or to seek to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// The oldest record that is kept.
    Beginning,
    /// After the last committed record.
    End,
    /// This offset. If it is outside the log, reading fails with `OffsetOutOfRange`.
    Offset(Offset),
    /// The first record whose timestamp is at or after this time, or the end if there is no such record.
    Time(SystemTime),
}

/// Which records of transactions a consumer reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IsolationLevel {
    /// All of them, also those of transactions that are open or aborted.
    #[default]
    ReadUncommitted,
    /// Only those of committed transactions. The consumer waits at the first record of an open transaction, and that
    /// record counts as the end of the partition. Nodes of the first release cannot serve this.
    ReadCommitted,
}

/// A committed record. Its key, value and headers share the memory of a whole fetch reply, so copy any that you keep
/// for long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumedRecord {
    /// The record's topic.
    pub topic: Arc<str>,
    /// The record's partition.
    pub partition: u32,
    /// The record's offset in that partition.
    pub offset: Offset,
    /// The record's timestamp.
    pub timestamp: SystemTime,
    /// The key, or `None` if the record has none.
    pub key: Option<Bytes>,
    /// The value, or `None` if the record has none.
    pub value: Option<Bytes>,
    /// The headers, in the order in which the producer added them.
    pub headers: Vec<Header>,
}

/// Settings for a [`Consumer`].
#[must_use]
pub struct ConsumerBuilder {
    cluster: Arc<Cluster>,
    selection: Selection,
    partitions: Option<Vec<u32>>,
    start: Position,
    until_end: bool,
    isolation: IsolationLevel,
    rack: Option<String>,
    fetch_bytes: u32,
    memory_bytes: usize,
    group: Option<String>,
    group_config: GroupConfig,
}

impl ConsumerBuilder {
    pub(crate) fn new(cluster: Arc<Cluster>, selection: Selection) -> ConsumerBuilder {
        ConsumerBuilder {
            cluster,
            selection,
            partitions: None,
            start: Position::End,
            until_end: false,
            isolation: IsolationLevel::default(),
            rack: None,
            fetch_bytes: 1 << 20,
            memory_bytes: 32 << 20,
            group: None,
            group_config: GroupConfig::default(),
        }
    }

    /// Reads only these partitions of the consumer's one topic. By default the consumer reads all partitions, and reads any that are added later
    /// from their beginning.
    pub fn partitions(self, partitions: impl IntoIterator<Item = u32>) -> Self {
        ConsumerBuilder { partitions: Some(partitions.into_iter().collect()), ..self }
    }

    /// Where to begin in each partition. The default is [`Position::End`].
    pub fn start(self, start: Position) -> Self {
        ConsumerBuilder { start, ..self }
    }

    /// Ends the stream after the records that are committed when the consumer is built. In a group, the stream ends
    /// once the partitions that are assigned to this member have been read that far.
    pub fn until_end(self) -> Self {
        ConsumerBuilder { until_end: true, ..self }
    }

    /// Which records of transactions to read. The default is [`IsolationLevel::ReadUncommitted`], as in Kafka.
    pub fn isolation(self, isolation: IsolationLevel) -> Self {
        ConsumerBuilder { isolation, ..self }
    }

    /// Reads from an in-sync replica whose `broker.rack` is `rack`. If there is no such replica, it reads from the
    /// leader.
    pub fn rack(self, rack: impl Into<String>) -> Self {
        ConsumerBuilder { rack: Some(rack.into()), ..self }
    }

    /// How many bytes one fetch requests from a partition. The default is 1 MiB, and a node sends at most 4 MiB.
    pub fn fetch_bytes(self, bytes: usize) -> Self {
        ConsumerBuilder { fetch_bytes: bytes.try_into().unwrap_or(u32::MAX), ..self }
    }

    /// How many bytes to fetch ahead of the application. The default is 32 MiB.
    pub fn memory_bytes(self, bytes: usize) -> Self {
        ConsumerBuilder { memory_bytes: bytes.clamp(1, 1 << 31), ..self }
    }

    /// Joins a consumer group. The consumer shares its topics' partitions with the other members, which may be Kafka
    /// clients, and resumes from the group's committed offsets. [`start`](Self::start) applies to partitions with no
    /// committed offset. A partition that was added after the group began to read the topic is read from its beginning.
    pub fn group(self, name: impl Into<String>) -> Self {
        ConsumerBuilder { group: Some(name.into()), ..self }
    }

    /// Makes the consumer a static member of its group. If another process joins with the same id within the session
    /// timeout, that process takes over the partitions with no rebalance. This consumer then stops with
    /// `FencedInstanceId`.
    pub fn instance_id(mut self, id: impl Into<String>) -> Self {
        self.group_config.instance = Some(id.into());
        self
    }

    /// How long the group waits for this member's heartbeat before it removes the member. The default is 45 seconds.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.group_config.session_timeout = timeout;
        self
    }

    /// How often the consumer commits its offsets to the group. The default is 5 seconds.
    pub fn commit_interval(mut self, interval: Duration) -> Self {
        self.group_config.commit_interval = interval.max(Duration::from_millis(1));
        self
    }

    /// Commits a record's offset only after [`Consumer::mark_done`] or [`Consumer::commit`]. By default, an offset can
    /// be committed as soon as the stream has yielded the record.
    pub fn manual_commit(mut self) -> Self {
        self.group_config.manual_commit = true;
        self
    }

    /// Looks up the topics. Returns them with the queue of their fetchers' events.
    async fn open(&self) -> Result<(Arc<Topics>, mpsc::UnboundedReceiver<FetchEvent>), Error> {
        let ConsumerBuilder { fetch_bytes, memory_bytes, isolation, .. } = *self;
        let memory = Arc::new(Semaphore::new(memory_bytes));
        let (events, queue) = mpsc::unbounded_channel();
        let settings = FetchSettings {
            cluster: self.cluster.clone(),
            streams: Streams::new(self.cluster.connections.clone(), Some(memory.clone())),
            memory,
            memory_bytes,
            fetch_bytes,
            rack: self.rack.clone(),
            skips_deleted: self.group.is_some(),
            topics_may_go: matches!(self.selection, Selection::Pattern(_)),
            isolation,
            events,
        };
        Ok((Arc::new(Topics::open(Arc::new(settings), &self.selection).await?), queue))
    }

    /// The offset of `position` in each partition that the consumer reads.
    async fn resolve(&self, topics: &Topics, position: Position) -> Result<BTreeMap<PartitionId, Offset>, Error> {
        let Some(partitions) = self.partitions.clone() else { return topics.resolve_all(position).await };
        let several = || Error::new(ErrorKind::InvalidInput, "only a consumer of one topic can choose its partitions");
        let topic = topics.only().ok_or_else(several)?;
        partitions.iter().try_for_each(|&partition| topic.view.borrow().check_partition(partition))?;
        topic.resolve_all(partitions, position).await
    }

    /// The offset at which a consumer of one topic would start in each partition.
    pub(crate) async fn start_offsets(self) -> Result<BTreeMap<u32, Offset>, Error> {
        let (topics, _) = self.open().await?;
        Ok(self.resolve(&topics, self.start).await?.into_iter().map(|(id, offset)| (id.index, offset)).collect())
    }

    /// Finds the starting offsets, and starts fetching. The consumer will see every record that is committed after this
    /// returns. In a group, this returns once the member has its assignment, which takes 3 seconds if the group was
    /// empty.
    pub async fn build(self) -> Result<Consumer, Error> {
        let conflict = match &self.group {
            Some(_) if self.partitions.is_some() => {
                Some("a member of a group cannot choose its partitions, because the group assigns them")
            }
            None if self.group_config != GroupConfig::default() => {
                Some("an instance id, a session timeout and commit settings are only for a member of a group")
            }
            _ => None,
        };
        conflict.map_or(Ok(()), |message| Err(Error::new(ErrorKind::InvalidInput, message)))?;
        let (topics, queue) = self.open().await?;
        let starts = if self.group.is_none() { self.resolve(&topics, self.start).await? } else { BTreeMap::new() };
        let ends = if self.until_end { Some(self.resolve(&topics, Position::End).await?) } else { None };
        let membership = match self.group {
            Some(group) => Some(Membership::join(topics.clone(), group, self.group_config, self.start).await?),
            None => None,
        };
        let mut reader = Reader::new(topics, queue, ends);
        reader.reassign(starts);
        if self.partitions.is_none() && !self.until_end && membership.is_none() {
            reader.follow_new_partitions();
        }
        Ok(Consumer { reader, membership })
    }
}

/// A [`Stream`] of the committed records of one or more topics, in order within each partition.
///
/// The consumer follows leader changes by itself. If a partition cannot be read for the client's request timeout, the
/// stream yields the error and keeps trying. After any other error, such as `OffsetOutOfRange` or `LogTruncated`, the
/// consumer stops reading that partition until you call [`seek`](Self::seek). The stream ends when no partition is
/// being read, unless the consumer has a pattern and so waits for new topics.
///
/// A member of a [group](ConsumerBuilder::group) commits the offsets of the records that the stream has yielded, and
/// never of records that were only fetched. It commits periodically, before each rebalance, and on
/// [`close`](Self::close). It stays in the group whether or not the stream is polled. Its stream ends only with
/// [`until_end`](ConsumerBuilder::until_end), or after an error that removes it from the group.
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
    /// Like [`position_in`](Self::position_in), for a consumer of one topic.
    pub fn position(&self, partition: u32) -> Option<Offset> {
        self.position_of(self.reader.topics.only()?.id_of(partition))
    }

    /// The offset of the next record that the stream will yield from this partition. `None` if the consumer does not
    /// read the partition.
    pub fn position_in(&self, topic: &str, partition: u32) -> Option<Offset> {
        self.position_of(self.reader.topics.named(topic)?.id_of(partition))
    }

    fn position_of(&self, partition: PartitionId) -> Option<Offset> {
        match &self.membership {
            Some(membership) => membership.assignment().position(partition),
            None => self.reader.position(partition),
        }
    }

    /// Like [`seek_in`](Self::seek_in), for a consumer of one topic.
    pub async fn seek(&mut self, partition: u32, position: Position) -> Result<Offset, Error> {
        let several = || Error::new(ErrorKind::InvalidInput, "a consumer of several topics must use seek_in");
        self.seek_to(self.reader.topics.only().ok_or_else(several)?, partition, position).await
    }

    /// Moves to another position in a partition that the consumer reads, and discards the records that were fetched
    /// ahead. Returns the new offset.
    pub async fn seek_in(&mut self, topic: &str, partition: u32, position: Position) -> Result<Offset, Error> {
        let not_reading =
            || Error::new(ErrorKind::InvalidInput, format!("this consumer does not read topic {topic:?}"));
        self.seek_to(self.reader.topics.named(topic).ok_or_else(not_reading)?, partition, position).await
    }

    async fn seek_to(&mut self, topic: Arc<FetchContext>, partition: u32, position: Position) -> Result<Offset, Error> {
        let not_reading =
            || Error::new(ErrorKind::InvalidInput, format!("this consumer does not read partition {partition}"));
        let id = topic.id_of(partition);
        self.position_of(id).ok_or_else(not_reading)?;
        let offset = topic.resolve(partition, position).await?;
        if self.membership.as_ref().is_some_and(|membership| !membership.assignment().advance(id, offset)) {
            return Err(not_reading());
        }
        self.reader.start_partition(topic, partition, offset);
        Ok(offset)
    }

    /// With [manual commit](ConsumerBuilder::manual_commit), marks every record that the stream has yielded as
    /// processed, so that the next commit includes it. A rebalance waits up to five seconds for this call, so that
    /// another member need not repeat those records.
    pub fn mark_done(&self) {
        self.membership.iter().for_each(Membership::mark_done);
    }

    /// Commits now the offsets of every record that the stream has yielded. Fails if the group has since rebalanced
    /// without this member.
    pub async fn commit(&self) -> Result<(), Error> {
        self.membership()?.commit().await
    }

    /// Goes back to the group's committed offsets. Call this after a transaction with this consumer's records has failed.
    pub async fn rewind(&mut self) -> Result<(), Error> {
        self.membership()?.rewind().await
    }

    pub(crate) fn membership(&self) -> Result<&Membership, Error> {
        let no_group = || Error::new(ErrorKind::InvalidInput, "only a member of a group has committed offsets");
        self.membership.as_ref().ok_or_else(no_group)
    }

    /// Commits one last time, and leaves the group unless the consumer is a static member. A consumer that is dropped
    /// also leaves, but does not commit.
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
            Some(membership) => membership.assignment().poll(reader, context),
            None => reader.poll(context).map_ok(|(_, record)| record),
        }
    }
}
