//! The task that keeps a consumer in its group.
//!
//! The member offers `range` and `cooperative-sticky`, and cannot know which assignor a rebalance will choose. So it
//! does what is safe with both: it stops yielding records, commits, and joins again without owning any partition.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use abreast_net::assignment::{Subscription, decode_assignment, encode_assignment};
use abreast_net::groups::{self as api, ByTopic, CONSUMER, Generation, Joined, MemberIdentity};
use abreast_record::{Offset, PartitionId, TopicId};
use futures_util::future::try_join_all;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::assignment::Assignment;
use super::assignors::{COOPERATIVE_STICKY, PartitionCounts, RANGE, assign};
use super::fetcher::FetchContext;
use super::position::Starts;
use super::rebalance::RebalanceListener;
use super::topics::Topics;
use super::{Committer, Position, Rebalance, TopicPartition};
use crate::cluster::millis;
use crate::coordinator::Coordinator;
use crate::streams::lock;
use crate::{Error, ErrorCode, ErrorKind, IsolationLevel};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const REJOIN_DELAY: Duration = Duration::from_millis(20);
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a rebalance waits for the application to finish the records that the stream has yielded.
const MARK_DONE_TIMEOUT: Duration = Duration::from_secs(5);
const METADATA_TIMEOUT: Duration = Duration::from_secs(5);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);

/// The consumer's settings that apply only in a group.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct GroupConfig {
    pub instance: Option<String>,
    pub session_timeout: Duration,
    pub commit_interval: Duration,
    pub manual_commit: bool,
}

impl Default for GroupConfig {
    fn default() -> GroupConfig {
        GroupConfig {
            instance: None,
            session_timeout: Duration::from_secs(45),
            commit_interval: Duration::from_secs(5),
            manual_commit: false,
        }
    }
}

/// A member's offsets, on their way into a transaction.
pub(crate) struct ConsumedOffsets<'a> {
    pub coordinator: &'a Coordinator,
    pub request: api::CommitOffsets,
    pub offsets: Vec<(PartitionId, Offset)>,
}

/// The consumer's handle to the membership task. Dropping it stops the task, and leaves the group in the background.
pub(crate) struct Membership {
    member: Arc<Member>,
    task: JoinHandle<()>,
    runtime: Handle,
}

impl Membership {
    /// Starts the task, and returns once the member has its first assignment.
    pub(super) async fn join(
        topics: Arc<Topics>,
        group: String,
        config: GroupConfig,
        starts: Starts,
        listener: RebalanceListener,
    ) -> Result<Membership, Error> {
        let coordinator = Coordinator::find(&topics.settings.cluster, group).await?;
        let all: Vec<_> = topics.all().into_iter().map(|topic| (topic.partition_count(), topic)).collect();
        let requested = all.iter().map(|(count, topic)| (topic.name.to_string(), (0..*count as i32).collect()));
        let mut committed = BTreeMap::<String, Vec<u32>>::new();
        for (name, index, _) in
            coordinator.committed(Some(requested.collect()), IsolationLevel::ReadUncommitted).await?
        {
            committed.entry(name).or_default().push(index);
        }
        // Members commit a starting offset in each of their partitions at once. So if the group has offsets only in the
        // first partitions of a topic, the other partitions were added after the group began to read.
        let first_added = all.iter().map(|(count, topic)| {
            let indexes = committed.get(&*topic.name);
            let first_ones = indexes.filter(|indexes| indexes.iter().all(|&index| (index as usize) < indexes.len()));
            (topic.topic, first_ones.map_or(*count, |indexes| indexes.len() as u32))
        });
        let first_added = first_added.collect();
        let assignment = Mutex::new(Assignment::new(config.manual_commit));
        let member = Arc::new(Member {
            topics,
            coordinator,
            config,
            starts,
            listener,
            first_added,
            assignment,
            marked_done: Notify::new(),
            commit_lock: tokio::sync::Mutex::new(()),
        });
        let membership = Membership { task: tokio::spawn(member.clone().run()), member, runtime: Handle::current() };
        std::future::poll_fn(|context| membership.assignment().poll_active(context)).await?;
        Ok(membership)
    }

    pub(super) fn assignment(&self) -> MutexGuard<'_, Assignment> {
        self.member.assignment()
    }

    pub fn committer(&self) -> Result<Committer, Error> {
        if !self.member.config.manual_commit {
            let message =
                "a committer needs a consumer with manual_commit, which commits only what the application says";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Committer(Arc::downgrade(&self.member)))
    }

    pub fn mark_done(&self) {
        self.assignment().mark_done();
        self.member.marked_done.notify_one();
    }

    pub async fn commit(&self) -> Result<(), Error> {
        self.mark_done();
        self.member.commit().await
    }

    pub async fn rewind(&self) -> Result<(), Error> {
        let _guard = self.member.commit_lock.lock().await;
        let partitions = self.assignment().partitions();
        let committed = self.member.committed(&partitions).await?;
        self.assignment().rewind(&committed);
        self.member.marked_done.notify_one();
        Ok(())
    }

    /// The offsets after the records that the stream has yielded, for a transaction to commit.
    pub fn offsets_for_transaction(&self) -> Result<ConsumedOffsets<'_>, Error> {
        let member = &*self.member;
        if !member.config.manual_commit || member.topics.settings.isolation != IsolationLevel::ReadCommitted {
            let message = "a transaction takes offsets only from a consumer with manual_commit and ReadCommitted";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let name = member.name();
        let assignment = self.assignment();
        if assignment.has_lost_progress {
            let message = "the group has given some of the transaction's records to another member";
            return Err(member.coordinator.with_subject(Error::refused(ErrorCode::IllegalGeneration, message)));
        }
        let offsets = assignment.yielded();
        let topics = member.with_names(&offsets)?;
        let request = member.coordinator.commit_request(assignment.generation, name, topics);
        Ok(ConsumedOffsets { coordinator: &member.coordinator, request, offsets })
    }

    pub fn record_transaction(&self, consumed: &ConsumedOffsets) {
        self.assignment().record_transaction(&consumed.offsets);
        self.member.marked_done.notify_one();
    }

    pub async fn close(mut self) -> Result<(), Error> {
        self.task.abort();
        let _ = (&mut self.task).await;
        let notified = self.member.listener.unassign(Rebalance::Revoked);
        let committed = self.member.commit().await;
        self.member.leave().await;
        committed.and(notified)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.task.abort();
        self.assignment().has_ended = true;
        let member = self.member.clone();
        self.runtime.spawn(async move { member.leave().await });
    }
}

/// The state that the membership task shares with the consumer.
pub(super) struct Member {
    topics: Arc<Topics>,
    coordinator: Coordinator,
    config: GroupConfig,
    starts: Starts,
    listener: RebalanceListener,
    /// In each topic, this partition and the later ones were added after the group began to read. A topic that a pattern
    /// has found later is not listed.
    first_added: BTreeMap<TopicId, u32>,
    assignment: Mutex<Assignment>,
    /// Notified when the application calls `mark_done`.
    marked_done: Notify,
    /// Held during a commit, so that an older commit cannot be stored after a newer one, or be recorded against a later
    /// assignment.
    commit_lock: tokio::sync::Mutex<()>,
}

/// A topic, and an item for each of some of its partitions.
type TopicItems<T> = (Arc<FetchContext>, Vec<(u32, T)>);

/// The metadata that the group's leader computed its assignments from. When it changes, the leader rejoins the group.
struct AssignmentMetadata {
    /// The topics that the members subscribe to.
    topics: Vec<String>,
    counts: PartitionCounts,
}

impl Member {
    fn assignment(&self) -> MutexGuard<'_, Assignment> {
        lock(&self.assignment)
    }

    fn name(&self) -> MemberIdentity {
        MemberIdentity { id: self.assignment().member_id.clone(), instance: self.config.instance.clone() }
    }

    pub fn has_ended(&self) -> bool {
        self.assignment().has_ended
    }

    pub fn store_offset(&self, topic: &str, partition: u32, next: Offset) -> bool {
        let is_stored =
            self.topics.named(topic).is_some_and(|topic| self.assignment().store(topic.id_of(partition), next));
        self.marked_done.notify_one();
        is_stored
    }

    async fn run(self: Arc<Self>) {
        loop {
            let Err(error) = self.run_generation().await;
            self.assignment().pause();
            let can_commit = error.code() == Some(ErrorCode::RebalanceInProgress);
            let notified = self.listener.unassign(if can_commit { Rebalance::Revoked } else { Rebalance::Lost });
            let error = notified.err().unwrap_or(error);
            match error.code() {
                Some(ErrorCode::RebalanceInProgress) => self.commit_before_rebalance().await,
                Some(ErrorCode::IllegalGeneration) => {}
                Some(ErrorCode::UnknownMemberId) => self.assignment().member_id.clear(),
                _ if error.is_retriable() => self.assignment().report(error, false),
                _ => {
                    self.assignment().report(error, true);
                    return self.leave().await;
                }
            }
            sleep(REJOIN_DELAY).await;
        }
    }

    /// Commits before a rebalance. If the commit fails, the member that gets the partitions repeats some records.
    async fn commit_before_rebalance(&self) {
        let finishing = async {
            while !self.assignment().is_all_done() {
                self.marked_done.notified().await;
            }
        };
        let _ = timeout(MARK_DONE_TIMEOUT.min(self.config.session_timeout / 3), finishing).await;
        let _ = self.commit().await;
    }

    /// Takes part in one generation, and returns the error that ended it.
    async fn run_generation(&self) -> Result<Infallible, Error> {
        let topics = self.topics.by_id();
        let joined = self.join(&topics).await?;
        let generation = joined.generation;
        let (partitions, metadata) = self.sync(joined).await?;
        tokio::select! {
            ended = self.heartbeat_loop(generation) => ended,
            ended = self.commit_loop(generation, partitions) => ended,
            ended = self.watch_topics(metadata) => ended,
            () = self.topics.wait_for_other_topics(&topics) => {
                Err(Error::refused(ErrorCode::RebalanceInProgress, "the pattern matches other topics"))
            }
        }
    }

    async fn join(&self, topics: &BTreeMap<TopicId, Arc<FetchContext>>) -> Result<Generation, Error> {
        let names: Vec<_> = topics.values().map(|topic| &*topic.name).collect();
        let offer = |name: &str| api::Protocol { name: name.into(), metadata: Subscription::encode(&names) };
        loop {
            let request = api::JoinGroup {
                group: self.coordinator.key.clone(),
                member: self.name(),
                client_id: self.topics.settings.cluster.connections.client_id.clone(),
                client_host: String::new(),
                session_timeout: millis(self.config.session_timeout).try_into().unwrap_or(i32::MAX),
                rebalance_timeout: millis(REBALANCE_TIMEOUT) as i32,
                protocol_type: CONSUMER.into(),
                protocols: vec![offer(RANGE), offer(COOPERATIVE_STICKY)],
                requires_member_id: true,
                can_skip_assignment: true,
            };
            // The coordinator answers within the longest rebalance timeout of any member, which is not known here.
            match self.coordinator.call_within(Duration::MAX, &request).await? {
                Joined::IdRequired(id) => self.assignment().member_id = id,
                Joined::Generation(joined) => {
                    self.assignment().member_id.clone_from(&joined.member_id);
                    return Ok(joined);
                }
            }
        }
    }

    /// Returns this member's partitions. If this member is the group's leader, it first computes every member's
    /// assignment, and also returns the metadata that it used.
    async fn sync(&self, joined: Generation) -> Result<(Vec<PartitionId>, Option<AssignmentMetadata>), Error> {
        let mut assignments = Vec::new();
        let mut metadata = None;
        if joined.leader == joined.member_id {
            let decode = |(name, bytes): (_, Vec<u8>)| (name, Subscription::decode(&bytes).unwrap_or_default());
            let members: Vec<_> = joined.members.into_iter().map(decode).collect();
            let topics: BTreeSet<_> = members.iter().flat_map(|(_, member)| member.topics.clone()).collect();
            let topics: Vec<_> = topics.into_iter().collect();
            let counts = self.partition_counts(&topics).await?;
            if !joined.skip_assignment {
                let assigned = assign(&joined.protocol, members, &counts);
                assignments =
                    assigned.into_iter().map(|(id, assignment)| (id, encode_assignment(&assignment))).collect();
            }
            metadata = Some(AssignmentMetadata { topics, counts });
        }
        let request = api::SyncGroup {
            group: self.coordinator.key.clone(),
            generation: joined.generation,
            member: self.name(),
            protocol_type: Some(joined.protocol_type),
            protocol: Some(joined.protocol),
            assignments,
        };
        let synced = self.coordinator.call_within(Duration::MAX, &request).await?;
        let malformed = || Error::new(ErrorKind::Protocol, "the group's leader sent an assignment that cannot be read");
        let assignment = decode_assignment(&synced.assignment).ok_or_else(malformed)?.into_iter();
        let own = assignment.filter_map(|(name, indexes)| Some((self.topics.named(&name)?, indexes)));
        let own = own.flat_map(|(topic, indexes)| {
            indexes.into_iter().filter_map(move |index| Some(topic.id_of(index.try_into().ok()?)))
        });
        Ok((own.collect::<BTreeSet<_>>().into_iter().collect(), metadata))
    }

    async fn partition_counts(&self, topics: &[String]) -> Result<PartitionCounts, Error> {
        let metadata = self.topics.settings.cluster.metadata(Some(topics.to_vec())).await?;
        Ok(metadata.topics.into_iter().map(|topic| (topic.name, topic.partitions.len())).collect())
    }

    /// Sends heartbeats. If none succeeds for a whole session timeout, the coordinator has removed the member, so this
    /// fails and the member stops reading.
    async fn heartbeat_loop(&self, generation: i32) -> Result<Infallible, Error> {
        let request = api::Heartbeat { group: self.coordinator.key.clone(), generation, member: self.name() };
        let interval = HEARTBEAT_INTERVAL.min(self.config.session_timeout / 3);
        loop {
            sleep(interval).await;
            self.coordinator.call_within(self.config.session_timeout - interval, &request).await?;
        }
    }

    async fn watch_topics(&self, metadata: Option<AssignmentMetadata>) -> Result<Infallible, Error> {
        let Some(AssignmentMetadata { topics, counts }) = metadata else { return std::future::pending().await };
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            if self.partition_counts(&topics).await.is_ok_and(|now| now != counts) {
                return Err(Error::refused(ErrorCode::RebalanceInProgress, "the group's topics have changed"));
            }
        }
    }

    /// Lets the stream read the partitions, and commits periodically.
    async fn commit_loop(&self, generation: i32, partitions: Vec<PartitionId>) -> Result<Infallible, Error> {
        while let Err(error) = self.start_reading(generation, &partitions).await {
            if !error.is_retriable() {
                return Err(error);
            }
            self.assignment().report(error, false);
        }
        loop {
            sleep(self.config.commit_interval).await;
            // A retriable error is ignored: the heartbeats report an unavailable coordinator, and the next commit
            // includes these offsets.
            if let Some(error) = self.commit().await.err().filter(|error| !error.is_retriable()) {
                return Err(error);
            }
        }
    }

    /// Groups sorted items by topic. The topics that a pattern has lost are left out. Any other deleted topic is an
    /// error, because offsets are committed by name, and must not apply to a new topic with the same name.
    fn by_topic<T: Copy>(&self, items: &[(PartitionId, T)]) -> Result<Vec<TopicItems<T>>, Error> {
        let topics = self.topics.by_id();
        let grouped = items.chunk_by(|(one, _), (next, _)| one.topic == next.topic).filter_map(|items| {
            let topic = topics.get(&items[0].0.topic).filter(|topic| !topic.is_dropped())?;
            Some(
                topic
                    .check_topic()
                    .map(|()| (topic.clone(), items.iter().map(|(id, item)| (id.index, *item)).collect())),
            )
        });
        grouped.collect()
    }

    fn with_names(&self, offsets: &[(PartitionId, Offset)]) -> Result<ByTopic<(u32, Offset)>, Error> {
        Ok(self.by_topic(offsets)?.into_iter().map(|(topic, offsets)| (topic.name.to_string(), offsets)).collect())
    }

    /// Where to start in partitions of one topic that have no committed offset.
    async fn find_starts(
        &self,
        topic: &FetchContext,
        indexes: Vec<u32>,
    ) -> Result<BTreeMap<PartitionId, Offset>, Error> {
        let first_added = self.first_added.get(&topic.topic).copied().unwrap_or(0);
        let position_in = |index: u32| match (self.starts.own_position(&topic.name, index), self.starts.default) {
            (Some(position), _) | (None, position @ Position::Time(_)) => position,
            // Producers can write to a new partition before any member has heard of it.
            (None, _) if index >= first_added => Position::Beginning,
            (None, position) => position,
        };
        topic.resolve_all(indexes.into_iter().map(|index| (index, position_in(index))).collect()).await
    }

    /// Finds the starting offset of each partition, and resumes the stream.
    async fn start_reading(&self, generation: i32, partitions: &[PartitionId]) -> Result<(), Error> {
        self.topics.all().iter().filter(|topic| !topic.is_dropped()).try_for_each(|topic| topic.check_topic())?;
        let topics = self.by_topic(&partitions.iter().map(|&id| (id, ())).collect::<Vec<_>>())?;
        for (topic, indexes) in &topics {
            // The group's leader may have learned of new partitions before this member did.
            let mut view = topic.view.clone();
            let last = indexes.last().map_or(0, |(index, ())| *index);
            let _ = timeout(METADATA_TIMEOUT, view.wait_for(|view| view.check_partition(last).is_ok())).await;
        }
        let _guard = self.commit_lock.lock().await;
        let committed = self.committed(partitions).await?;
        let finding = topics.iter().map(|(topic, indexes)| {
            let indexes = indexes.iter().map(|(index, ())| *index);
            self.find_starts(topic, indexes.filter(|&index| !committed.contains_key(&topic.id_of(index))).collect())
        });
        let starts = match try_join_all(finding.collect::<Vec<_>>()).await {
            Err(_) if topics.iter().any(|(topic, _)| topic.is_dropped()) => {
                return Err(Error::refused(ErrorCode::RebalanceInProgress, "a topic of the pattern was deleted"));
            }
            starts => starts?.into_iter().flatten().collect::<Vec<_>>(),
        };
        // Commit the starting offsets now. Otherwise, if this member died before its first commit, the next member would
        // start at a later offset and skip the records in between.
        self.commit_offsets(generation, &starts).await?;
        let named = topics.iter().flat_map(|(topic, indexes)| {
            indexes.iter().map(|&(partition, ())| TopicPartition { topic: topic.name.clone(), partition })
        });
        self.listener.assign(named.collect())?;
        self.assignment().resume(generation, committed.into_iter().chain(starts));
        Ok(())
    }

    async fn committed(&self, partitions: &[PartitionId]) -> Result<BTreeMap<PartitionId, Offset>, Error> {
        let topics = self.by_topic(&partitions.iter().map(|id| (*id, id.index as i32)).collect::<Vec<_>>())?;
        let requested =
            topics.iter().map(|(topic, items)| (topic.name.to_string(), items.iter().map(|item| item.1).collect()));
        let committed = self.coordinator.committed(Some(requested.collect()), self.topics.settings.isolation).await?;
        let ids: BTreeMap<_, _> = topics.iter().map(|(topic, _)| (&*topic.name, topic)).collect();
        Ok(committed
            .into_iter()
            .filter_map(|(name, index, offset)| Some((ids.get(&*name)?.id_of(index), offset)))
            .collect())
    }

    async fn commit_offsets(&self, generation: i32, offsets: &[(PartitionId, Offset)]) -> Result<(), Error> {
        let topics = self.with_names(offsets)?;
        if topics.is_empty() {
            return Ok(());
        }
        match self.topics.is_pattern() {
            true => self.coordinator.commit_existing(generation, self.name(), topics).await,
            false => self.coordinator.commit(generation, self.name(), topics).await,
        }
    }

    pub async fn commit(&self) -> Result<(), Error> {
        let _guard = self.commit_lock.lock().await;
        let (generation, offsets) = {
            let assignment = self.assignment();
            (assignment.generation, assignment.uncommitted())
        };
        self.commit_offsets(generation, &offsets).await?;
        self.assignment().record_committed(&offsets);
        Ok(())
    }

    /// Leaves the group, unless the member is static. If the coordinator cannot be reached, the session expires
    /// instead.
    async fn leave(&self) {
        let id = std::mem::take(&mut self.assignment().member_id);
        if !id.is_empty() && self.config.instance.is_none() {
            let group = self.coordinator.key.clone();
            let members = vec![MemberIdentity { id, instance: None }];
            let _ = self.coordinator.call_within(LEAVE_TIMEOUT, &api::LeaveGroup { group, members }).await;
        }
    }
}
