//! The task that keeps a consumer in its group.
//!
//! The member offers `range` and `cooperative-sticky`, and cannot know which assignor a rebalance will choose. So it
//! does what is safe with both: it stops yielding records, commits, and joins again without owning any partition.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use abreast_net::assignment::{Subscription, decode_assignment, encode_assignment};
use abreast_net::groups::{self as api, CONSUMER, Generation, Joined, MemberIdentity};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::Position;
use super::assignment::Assignment;
use super::assignors::{COOPERATIVE_STICKY, PartitionCounts, RANGE, assign};
use super::fetcher::FetchContext;
use crate::cluster::millis;
use crate::groups::Coordinator;
use crate::streams::lock;
use crate::{Error, ErrorCode, ErrorKind};

const CLIENT_ID: &str = "abreast";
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

/// The consumer's handle to the membership task. Dropping it stops the task, and leaves the group in the background.
pub(super) struct Membership {
    member: Arc<Member>,
    task: JoinHandle<()>,
    runtime: Handle,
}

impl Membership {
    /// Starts the task, and returns once the member has its first assignment.
    pub async fn join(
        fetch_context: Arc<FetchContext>,
        group: String,
        config: GroupConfig,
        start: Position,
        partition_count: u32,
    ) -> Result<Membership, Error> {
        let coordinator = Coordinator::find(&fetch_context.cluster, group).await?;
        let topic = fetch_context.view.borrow().name.to_string();
        // Members commit a starting offset in each of their partitions at once. So if the group has offsets only in the
        // first partitions of the topic, the other partitions were added after the group began to read.
        let committed =
            coordinator.committed(Some(vec![(topic.clone(), (0..partition_count as i32).collect())])).await?;
        let has_first_partitions = committed.iter().all(|&(_, partition, _)| (partition as usize) < committed.len());
        let first_added =
            if has_first_partitions && !committed.is_empty() { committed.len() as u32 } else { partition_count };
        let assignment = Mutex::new(Assignment::new(config.manual_commit));
        let member = Arc::new(Member {
            fetch_context,
            coordinator,
            topic,
            config,
            start,
            first_added,
            assignment,
            marked_done: Notify::new(),
            commit_lock: tokio::sync::Mutex::new(()),
        });
        let membership = Membership { task: tokio::spawn(member.clone().run()), member, runtime: Handle::current() };
        std::future::poll_fn(|context| membership.assignment().poll_active(context)).await?;
        Ok(membership)
    }

    pub fn assignment(&self) -> MutexGuard<'_, Assignment> {
        self.member.assignment()
    }

    pub fn mark_done(&self) {
        self.assignment().mark_done();
        self.member.marked_done.notify_one();
    }

    pub async fn commit(&self) -> Result<(), Error> {
        self.mark_done();
        self.member.commit().await
    }

    pub async fn close(mut self) -> Result<(), Error> {
        self.task.abort();
        let _ = (&mut self.task).await;
        let committed = self.member.commit().await;
        self.member.leave().await;
        committed
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.task.abort();
        let member = self.member.clone();
        self.runtime.spawn(async move { member.leave().await });
    }
}

/// The state that the membership task shares with the consumer.
struct Member {
    fetch_context: Arc<FetchContext>,
    coordinator: Coordinator,
    topic: String,
    config: GroupConfig,
    start: Position,
    /// This partition and the later ones were added after the group began to read the topic.
    first_added: u32,
    assignment: Mutex<Assignment>,
    /// Notified when the application calls `mark_done`.
    marked_done: Notify,
    /// Held during a commit, so that an older commit cannot be stored after a newer one, or be recorded against a later
    /// assignment.
    commit_lock: tokio::sync::Mutex<()>,
}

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

    async fn run(self: Arc<Self>) {
        loop {
            let Err(error) = self.run_generation().await;
            self.assignment().pause();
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
        let joined = self.join().await?;
        let generation = joined.generation;
        let (partitions, metadata) = self.sync(joined).await?;
        tokio::select! {
            ended = self.heartbeat_loop(generation) => ended,
            ended = self.commit_loop(generation, partitions) => ended,
            ended = self.watch_topics(metadata) => ended,
        }
    }

    async fn join(&self) -> Result<Generation, Error> {
        let offer = |name: &str| api::Protocol { name: name.into(), metadata: Subscription::encode(&[&self.topic]) };
        loop {
            let request = api::JoinGroup {
                group: self.coordinator.group.clone(),
                member: self.name(),
                client_id: CLIENT_ID.into(),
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
    async fn sync(&self, joined: Generation) -> Result<(Vec<u32>, Option<AssignmentMetadata>), Error> {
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
            group: self.coordinator.group.clone(),
            generation: joined.generation,
            member: self.name(),
            protocol_type: Some(joined.protocol_type),
            protocol: Some(joined.protocol),
            assignments,
        };
        let synced = self.coordinator.call_within(Duration::MAX, &request).await?;
        let malformed = || Error::new(ErrorKind::Protocol, "the group's leader sent an assignment that cannot be read");
        let assignment = decode_assignment(&synced.assignment).ok_or_else(malformed)?.into_iter();
        let own = assignment.filter(|(topic, _)| *topic == self.topic).flat_map(|(_, indexes)| indexes);
        Ok((own.filter_map(|index| index.try_into().ok()).collect(), metadata))
    }

    async fn partition_counts(&self, topics: &[String]) -> Result<PartitionCounts, Error> {
        let metadata = self.fetch_context.cluster.metadata(Some(topics.to_vec())).await?;
        Ok(metadata.topics.into_iter().map(|topic| (topic.name, topic.partitions.len())).collect())
    }

    /// Sends heartbeats. If none succeeds for a whole session timeout, the coordinator has removed the member, so this
    /// fails and the member stops reading.
    async fn heartbeat_loop(&self, generation: i32) -> Result<Infallible, Error> {
        let request = api::Heartbeat { group: self.coordinator.group.clone(), generation, member: self.name() };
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
    async fn commit_loop(&self, generation: i32, partitions: Vec<u32>) -> Result<Infallible, Error> {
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

    /// Fails if the topic was deleted. Offsets are committed by topic name, and must not apply to a new topic with the
    /// same name.
    fn check_topic(&self) -> Result<(), Error> {
        if self.fetch_context.view.borrow().topic()?.id != self.fetch_context.topic {
            let message = format!("topic {:?} was deleted, and a new topic has the same name", self.topic);
            return Err(Error::refused(ErrorCode::UnknownTopicOrPartition, message));
        }
        Ok(())
    }

    /// Finds the starting offset of each partition, and resumes the stream.
    async fn start_reading(&self, generation: i32, partitions: &[u32]) -> Result<(), Error> {
        self.check_topic()?;
        // The group's leader may have learned of new partitions before this member did.
        let mut view = self.fetch_context.view.clone();
        let last = partitions.iter().copied().max().unwrap_or(0);
        let _ = timeout(METADATA_TIMEOUT, view.wait_for(|view| view.check_partition(last).is_ok())).await;
        let _guard = self.commit_lock.lock().await;
        let requested = vec![(self.topic.clone(), partitions.iter().map(|&index| index as i32).collect())];
        let committed = self.coordinator.committed(Some(requested)).await?.into_iter();
        let committed: BTreeMap<_, _> = committed.map(|(_, partition, offset)| (partition, offset)).collect();
        let uncommitted = partitions.iter().copied().filter(|partition| !committed.contains_key(partition));
        let (added, original) = uncommitted.partition(|&partition| partition >= self.first_added);
        // Producers can write to a new partition before any member has heard of it.
        let start_of_added = if let Position::Time(_) = self.start { self.start } else { Position::Beginning };
        let mut uncommitted = self.fetch_context.resolve_all(original, self.start).await?;
        uncommitted.extend(self.fetch_context.resolve_all(added, start_of_added).await?);
        if !uncommitted.is_empty() {
            // Commit the starting offsets now. Otherwise, if this member died before its first commit, the next member
            // would start at a later offset and skip the records in between.
            let starts = vec![(self.topic.clone(), uncommitted.clone().into_iter().collect())];
            self.coordinator.commit(generation, self.name(), starts).await?;
        }
        self.assignment().resume(generation, committed.into_iter().chain(uncommitted));
        Ok(())
    }

    async fn commit(&self) -> Result<(), Error> {
        let _guard = self.commit_lock.lock().await;
        let (generation, offsets) = {
            let assignment = self.assignment();
            (assignment.generation, assignment.uncommitted())
        };
        if offsets.is_empty() {
            return Ok(());
        }
        self.check_topic()?;
        self.coordinator.commit(generation, self.name(), vec![(self.topic.clone(), offsets.clone())]).await?;
        self.assignment().record_committed(&offsets);
        Ok(())
    }

    /// Leaves the group, unless the member is static. If the coordinator cannot be reached, the session expires
    /// instead.
    async fn leave(&self) {
        let id = std::mem::take(&mut self.assignment().member_id);
        if !id.is_empty() && self.config.instance.is_none() {
            let group = self.coordinator.group.clone();
            let members = vec![MemberIdentity { id, instance: None }];
            let _ = self.coordinator.call_within(LEAVE_TIMEOUT, &api::LeaveGroup { group, members }).await;
        }
    }
}
