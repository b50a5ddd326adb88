//! The task that keeps a consumer in its group.
//!
//! It offers `range` and `cooperative-sticky`, and cannot know which a rebalance will choose. So it does what is safe
//! under both: it stops giving records, commits, and joins as the owner of nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use abreast_net::assignment::{Subscription, decode_share, encode_share};
use abreast_net::groups::{self as api, CONSUMER, Generation, Joined, MemberName};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::Position;
use super::assignors::{COOPERATIVE_STICKY, Counts, RANGE, assign};
use super::fetcher::Source;
use super::share::Share;
use crate::cluster::millis;
use crate::groups::Coordinator;
use crate::streams::lock;
use crate::{Error, ErrorCode, ErrorKind};

const CLIENT_ID: &str = "abreast";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const REJOIN_PAUSE: Duration = Duration::from_millis(20);
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a rebalance waits for the application to finish with what it has taken.
const DONE_WAIT: Duration = Duration::from_secs(5);
const METADATA_WAIT: Duration = Duration::from_secs(5);
const LEAVE_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Terms {
    pub instance: Option<String>,
    pub session_timeout: Duration,
    pub commit_interval: Duration,
    pub manual: bool,
}

impl Default for Terms {
    fn default() -> Terms {
        let (session_timeout, commit_interval) = (Duration::from_secs(45), Duration::from_secs(5));
        Terms { instance: None, session_timeout, commit_interval, manual: false }
    }
}

/// The consumer's hold on the task.
pub(super) struct Membership {
    member: Arc<Member>,
    task: JoinHandle<()>,
    runtime: Handle,
}

impl Membership {
    /// Returns once it has its first share.
    pub async fn begin(source: Arc<Source>, group: String, terms: Terms, start: Position) -> Result<Membership, Error> {
        let coordinator = Coordinator::find(&source.cluster, group).await?;
        let (topic, share) = (source.view.borrow().name.to_string(), Mutex::new(Share::new(terms.manual)));
        let (marked, committing) = Default::default();
        let member = Arc::new(Member { source, coordinator, topic, terms, start, share, marked, committing });
        let membership = Membership { task: tokio::spawn(member.clone().run()), member, runtime: Handle::current() };
        std::future::poll_fn(|context| membership.share().poll_open(context)).await?;
        Ok(membership)
    }

    pub fn share(&self) -> MutexGuard<'_, Share> {
        self.member.share()
    }

    pub fn mark_done(&self) {
        self.share().mark_done();
        self.member.marked.notify_one();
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

struct Member {
    source: Arc<Source>,
    coordinator: Coordinator,
    topic: String,
    terms: Terms,
    start: Position,
    share: Mutex<Share>,
    marked: Notify,
    /// Held through a commit, so that an older one cannot land after a newer, or be noted against a later share.
    committing: tokio::sync::Mutex<()>,
}

/// What a leader's assignment was made from: the topics that members read, and the partitions that those had.
type Basis = (Vec<String>, Counts);

impl Member {
    fn share(&self) -> MutexGuard<'_, Share> {
        lock(&self.share)
    }

    fn name(&self) -> MemberName {
        MemberName { id: self.share().member_id.clone(), instance: self.terms.instance.clone() }
    }

    async fn run(self: Arc<Self>) {
        loop {
            let Err(error) = self.attend().await;
            self.share().pause();
            match error.code() {
                Some(ErrorCode::RebalanceInProgress) => self.hand_back().await,
                Some(ErrorCode::IllegalGeneration) => {}
                Some(ErrorCode::UnknownMemberId) => self.share().member_id.clear(),
                _ if error.is_passing() => self.share().report(error, false),
                _ => {
                    self.share().report(error, true);
                    return self.leave().await;
                }
            }
            sleep(REJOIN_PAUSE).await;
        }
    }

    /// Commits before a rebalance. If that fails, whoever gets the partitions repeats some records.
    async fn hand_back(&self) {
        let finishing = async {
            while !self.share().is_all_done() {
                self.marked.notified().await;
            }
        };
        let _ = timeout(DONE_WAIT.min(self.terms.session_timeout / 3), finishing).await;
        let _ = self.commit().await;
    }

    /// Takes part in one generation, and returns what ended it.
    async fn attend(&self) -> Result<Infallible, Error> {
        let joined = self.join().await?;
        let generation = joined.generation;
        let (partitions, basis) = self.sync(joined).await?;
        tokio::select! {
            ended = self.heartbeats(generation) => ended,
            ended = self.read(generation, partitions) => ended,
            ended = self.watch_topics(basis) => ended,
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
                session_timeout: millis(self.terms.session_timeout).try_into().unwrap_or(i32::MAX),
                rebalance_timeout: millis(REBALANCE_TIMEOUT) as i32,
                protocol_type: CONSUMER.into(),
                protocols: vec![offer(RANGE), offer(COOPERATIVE_STICKY)],
                id_first: true,
                can_skip_assignment: true,
            };
            // The coordinator answers within the longest rebalance timeout of any member, which is not known here.
            match self.coordinator.ask_within(Duration::MAX, &request).await? {
                Joined::IdRequired(id) => self.share().member_id = id,
                Joined::Generation(joined) => {
                    self.share().member_id.clone_from(&joined.member_id);
                    return Ok(joined);
                }
            }
        }
    }

    async fn sync(&self, joined: Generation) -> Result<(Vec<u32>, Option<Basis>), Error> {
        let (mut assignments, mut basis) = (Vec::new(), None);
        if joined.leader == joined.member_id {
            let decode = |(name, bytes): (_, Vec<u8>)| (name, Subscription::decode(&bytes).unwrap_or_default());
            let members: Vec<_> = joined.members.into_iter().map(decode).collect();
            let topics: BTreeSet<_> = members.iter().flat_map(|(_, member)| member.topics.clone()).collect();
            let topics: Vec<_> = topics.into_iter().collect();
            let counts = self.counts(&topics).await?;
            if !joined.skip_assignment {
                let shares = assign(&joined.protocol, members, &counts);
                assignments = shares.into_iter().map(|(id, share)| (id, encode_share(&share))).collect();
            }
            basis = Some((topics, counts));
        }
        let request = api::SyncGroup {
            group: self.coordinator.group.clone(),
            generation: joined.generation,
            member: self.name(),
            protocol_type: Some(joined.protocol_type),
            protocol: Some(joined.protocol),
            assignments,
        };
        let synced = self.coordinator.ask_within(Duration::MAX, &request).await?;
        let garbled = || Error::new(ErrorKind::Protocol, "the group's leader sent an assignment that cannot be read");
        let share = decode_share(&synced.assignment).ok_or_else(garbled)?.into_iter();
        let own = share.filter(|(topic, _)| *topic == self.topic).flat_map(|(_, indexes)| indexes);
        Ok((own.filter_map(|index| index.try_into().ok()).collect(), basis))
    }

    async fn counts(&self, topics: &[String]) -> Result<Counts, Error> {
        let metadata = self.source.cluster.metadata(Some(topics.to_vec())).await?;
        Ok(metadata.topics.into_iter().map(|topic| (topic.name, topic.partitions.len())).collect())
    }

    /// A member that has not been heard for a whole session is out, and must stop reading as if told so.
    async fn heartbeats(&self, generation: i32) -> Result<Infallible, Error> {
        let request = api::Heartbeat { group: self.coordinator.group.clone(), generation, member: self.name() };
        let interval = HEARTBEAT_INTERVAL.min(self.terms.session_timeout / 3);
        loop {
            sleep(interval).await;
            self.coordinator.ask_within(self.terms.session_timeout - interval, &request).await?;
        }
    }

    async fn watch_topics(&self, basis: Option<Basis>) -> Result<Infallible, Error> {
        let Some((topics, counts)) = basis else { return std::future::pending().await };
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            if self.counts(&topics).await.is_ok_and(|now| now != counts) {
                return Err(Error::refused(ErrorCode::RebalanceInProgress, "the group's topics have changed"));
            }
        }
    }

    async fn read(&self, generation: i32, partitions: Vec<u32>) -> Result<Infallible, Error> {
        while let Err(error) = self.open(generation, &partitions).await {
            if !error.is_passing() {
                return Err(error);
            }
            self.share().report(error, false);
        }
        loop {
            sleep(self.terms.commit_interval).await;
            // Heartbeats report a coordinator that is away, and the next commit makes up for this one.
            if let Some(error) = self.commit().await.err().filter(|error| !error.is_passing()) {
                return Err(error);
            }
        }
    }

    /// Offsets are committed by name, and must not pass to a later topic that has this one's.
    fn check_topic(&self) -> Result<(), Error> {
        if self.source.view.borrow().topic()?.id != self.source.topic {
            let message = format!("topic {:?} was deleted, and another has its name", self.topic);
            return Err(Error::refused(ErrorCode::UnknownTopicOrPartition, message));
        }
        Ok(())
    }

    async fn open(&self, generation: i32, partitions: &[u32]) -> Result<(), Error> {
        self.check_topic()?;
        // The leader may have heard of new partitions first.
        let (mut view, last) = (self.source.view.clone(), partitions.iter().copied().max().unwrap_or(0));
        let _ = timeout(METADATA_WAIT, view.wait_for(|view| view.check_partition(last).is_ok())).await;
        let _turn = self.committing.lock().await;
        let asked = vec![(self.topic.clone(), partitions.iter().map(|&index| index as i32).collect())];
        let committed = self.coordinator.committed(Some(asked)).await?.into_iter();
        let committed: BTreeMap<_, _> = committed.map(|(_, partition, offset)| (partition, offset)).collect();
        let fresh = partitions.iter().copied().filter(|partition| !committed.contains_key(partition));
        let fresh = self.source.resolve_all(fresh.collect(), self.start).await?;
        if !fresh.is_empty() {
            // If this member died first, the next would start later, and skip what arrived in between.
            let starts = vec![(self.topic.clone(), fresh.clone().into_iter().collect())];
            self.coordinator.commit(generation, self.name(), starts).await?;
        }
        self.share().open(generation, committed.into_iter().chain(fresh));
        Ok(())
    }

    async fn commit(&self) -> Result<(), Error> {
        let _turn = self.committing.lock().await;
        let (generation, offsets) = {
            let share = self.share();
            (share.generation, share.uncommitted())
        };
        if offsets.is_empty() {
            return Ok(());
        }
        self.check_topic()?;
        self.coordinator.commit(generation, self.name(), vec![(self.topic.clone(), offsets.clone())]).await?;
        self.share().note_committed(&offsets);
        Ok(())
    }

    /// If the coordinator cannot be told, the session runs out instead.
    async fn leave(&self) {
        let id = std::mem::take(&mut self.share().member_id);
        if !id.is_empty() && self.terms.instance.is_none() {
            let (group, members) = (self.coordinator.group.clone(), vec![MemberName { id, instance: None }]);
            let _ = self.coordinator.ask_within(LEAVE_WAIT, &api::LeaveGroup { group, members }).await;
        }
    }
}
