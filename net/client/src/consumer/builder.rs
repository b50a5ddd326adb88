//! The consumer's settings, and the steps that start a consumer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use abreast_record::{Offset, PartitionId};
use tokio::sync::{Semaphore, mpsc};

use super::fetcher::{FetchEvent, FetchSettings};
use super::member::{GroupConfig, Membership};
use super::position::Starts;
use super::reader::Reader;
use super::rebalance::{Callback, RebalanceListener};
use super::topics::Topics;
use super::{Consumer, IsolationLevel, Position, Rebalance, Selection};
use crate::cluster::Cluster;
use crate::streams::Streams;
use crate::{Error, ErrorKind};

/// Settings for a [`Consumer`].
#[must_use]
pub struct ConsumerBuilder {
    cluster: Arc<Cluster>,
    selection: Selection,
    partitions: Option<Vec<u32>>,
    starts: Starts,
    end: Option<Position>,
    isolation: IsolationLevel,
    rack: Option<String>,
    fetch_bytes: u32,
    memory_bytes: usize,
    group: Option<String>,
    group_config: GroupConfig,
    on_rebalance: Option<Callback>,
}

impl ConsumerBuilder {
    pub(crate) fn new(cluster: Arc<Cluster>, selection: Selection) -> ConsumerBuilder {
        ConsumerBuilder {
            cluster,
            selection,
            partitions: None,
            starts: Starts { default: Position::End, own: BTreeMap::new() },
            end: None,
            isolation: IsolationLevel::default(),
            rack: None,
            fetch_bytes: 1 << 20,
            memory_bytes: 32 << 20,
            group: None,
            group_config: GroupConfig::default(),
            on_rebalance: None,
        }
    }

    /// Reads only these partitions of the consumer's one topic. By default the consumer reads all partitions, and reads
    /// any that are added later from their beginning.
    pub fn partitions(self, partitions: impl IntoIterator<Item = u32>) -> Self {
        ConsumerBuilder { partitions: Some(partitions.into_iter().collect()), ..self }
    }

    /// Where to begin in each partition. The default is [`Position::End`].
    pub fn start(mut self, start: Position) -> Self {
        self.starts.default = start;
        self
    }

    /// Where to begin in one partition, in place of [`start`](Self::start). The consumer must read that partition. In a
    /// group, this applies only if the partition has no committed offset.
    pub fn start_in(mut self, topic: impl Into<String>, partition: u32, start: Position) -> Self {
        self.starts.own.entry(topic.into()).or_default().insert(partition, start);
        self
    }

    /// Ends the stream after the records that are committed when the consumer is built. In a group, the stream ends
    /// once the partitions that are assigned to this member have been read that far.
    pub fn until_end(self) -> Self {
        self.until(Position::End)
    }

    /// Ends the stream before `end` in each partition. The position is looked up when the consumer is built, so a time in
    /// the future means the present end. If an offset has not been written yet, the stream waits for it.
    pub fn until(self, end: Position) -> Self {
        ConsumerBuilder { end: Some(end), ..self }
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

    /// Commits a record's offset only after [`Consumer::mark_done`] or [`Consumer::commit`], or commits the offsets that
    /// a [`Committer`](crate::Committer) has stored. By default, an offset can be committed as soon as the stream has
    /// yielded the record.
    pub fn manual_commit(mut self) -> Self {
        self.group_config.manual_commit = true;
        self
    }

    /// Calls `listener` whenever this member gains or loses partitions. The member's background task makes the calls, so
    /// the listener must not block. If it panics, the consumer leaves the group, and its stream ends with an error.
    pub fn on_rebalance(self, listener: impl Fn(Rebalance) + Send + Sync + 'static) -> Self {
        ConsumerBuilder { on_rebalance: Some(Box::new(listener)), ..self }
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

    /// For each partition that the consumer reads, the offset of the position that `position_in` gives for it.
    async fn resolve(
        &self,
        topics: &Topics,
        position_in: impl Fn(&str, u32) -> Position,
    ) -> Result<BTreeMap<PartitionId, Offset>, Error> {
        let Some(partitions) = &self.partitions else { return topics.resolve_all(position_in).await };
        let several = || Error::new(ErrorKind::InvalidInput, "only a consumer of one topic can choose its partitions");
        let topic = topics.only().ok_or_else(several)?;
        partitions.iter().try_for_each(|&partition| topic.view.borrow().check_partition(partition))?;
        topic.resolve_all(partitions.iter().map(|&index| (index, position_in(&topic.name, index))).collect()).await
    }

    /// Fails if `start_in` was given a partition that the consumer does not read.
    fn check_starts(&self, topics: &Topics) -> Result<(), Error> {
        for (name, partitions) in &self.starts.own {
            let count = topics.named(name).map_or(0, |topic| topic.partition_count());
            let is_read =
                |index: &u32| *index < count && self.partitions.as_ref().is_none_or(|all| all.contains(index));
            if let Some(index) = partitions.keys().find(|index| !is_read(index)) {
                let message =
                    format!("start_in names partition {index} of {name:?}, which this consumer does not read");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        }
        Ok(())
    }

    /// The offset at which a consumer of one topic would start in each partition.
    pub(crate) async fn start_offsets(self) -> Result<BTreeMap<u32, Offset>, Error> {
        let (topics, _) = self.open().await?;
        let offsets = self.resolve(&topics, |topic, index| self.starts.position(topic, index)).await?;
        Ok(offsets.into_iter().map(|(id, offset)| (id.index, offset)).collect())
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
            None if self.on_rebalance.is_some() => Some("only a member of a group has rebalances"),
            _ => None,
        };
        conflict.map_or(Ok(()), |message| Err(Error::new(ErrorKind::InvalidInput, message)))?;
        let (topics, queue) = self.open().await?;
        self.check_starts(&topics)?;
        let starts = match self.group {
            Some(_) => BTreeMap::new(),
            None => self.resolve(&topics, |topic, index| self.starts.position(topic, index)).await?,
        };
        let ends = match self.end {
            Some(end) => Some(self.resolve(&topics, |_, _| end).await?),
            None => None,
        };
        let listener = RebalanceListener::new(self.on_rebalance);
        let membership = match self.group {
            Some(group) => {
                Some(Membership::join(topics.clone(), group, self.group_config, self.starts, listener).await?)
            }
            None => None,
        };
        let mut reader = Reader::new(topics, queue, ends);
        reader.reassign(starts);
        if self.partitions.is_none() && self.end.is_none() && membership.is_none() {
            reader.follow_new_partitions();
        }
        Ok(Consumer { reader, membership })
    }
}
