//! The [`Admin`] handle, with its calls that manage topics and settings and that describe the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::admin::{AdminChange, Administer, Administered};
use abreast_net::api::{self, LogState, Metadata, NodeMetadata};
use abreast_net::rpc::Request;
use abreast_record::{NodeId, Offset, PartitionId};
use futures_util::future::join_all;
use rustc_hash::FxHashMap;

use crate::cluster::{Cluster, Fanout, millis};
use crate::description::event_page;
use crate::streams::Target;
use crate::topic::{shard_target, take_topic};
use crate::{
    ClusterDescription, Error, ErrorCode, ErrorKind, EventPage, NodeDescription, PartitionDescription, TopicDescription,
};

/// How long a description waits for each node's reply.
const NODE_TIMEOUT: Duration = Duration::from_secs(1);

/// A topic to create. Values that are not set come from the cluster's settings.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewTopic {
    name: String,
    replication_factor: Option<u32>,
    change: TopicChange,
}

impl NewTopic {
    /// Starts with the topic's name, which has up to 249 ASCII letters, digits, dots, underscores and hyphens.
    pub fn new(name: impl Into<String>) -> NewTopic {
        NewTopic { name: name.into(), replication_factor: None, change: TopicChange::new() }
    }

    /// The number of partitions, from 1 to 10,000.
    pub fn partitions(self, count: u32) -> Self {
        NewTopic { change: self.change.partitions(count), ..self }
    }

    /// How many nodes hold each partition.
    pub fn replication_factor(self, factor: u32) -> Self {
        NewTopic { replication_factor: Some(factor), ..self }
    }

    /// Chooses the nodes of each partition. The first node of a partition is its preferred leader.
    pub fn assignment(self, replicas: Vec<Vec<NodeId>>) -> Self {
        NewTopic { change: self.change.assignment(replicas), ..self }
    }

    /// Overrides a setting for this topic.
    pub fn set(self, name: impl Into<String>, value: impl ToString) -> Self {
        NewTopic { change: self.change.set(name, value), ..self }
    }
}

/// Changes to a topic, made together or not at all.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TopicChange {
    partitions: Option<u32>,
    assignment: Vec<Vec<NodeId>>,
    settings: Vec<(String, Option<String>)>,
}

impl TopicChange {
    /// Starts with no changes.
    pub fn new() -> TopicChange {
        TopicChange::default()
    }

    /// Raises the number of partitions to `count`. Keys will then map to different partitions than before.
    pub fn partitions(self, count: u32) -> Self {
        TopicChange { partitions: Some(count), ..self }
    }

    /// The nodes of every partition. List the existing partitions first, unchanged, and then the new partitions.
    pub fn assignment(self, replicas: Vec<Vec<NodeId>>) -> Self {
        TopicChange { assignment: replicas, ..self }
    }

    /// Overrides a setting for this topic.
    pub fn set(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.settings.push((name.into(), Some(value.to_string())));
        self
    }

    /// Removes the topic's override of a setting, so that the cluster's value applies again.
    pub fn unset(mut self, name: impl Into<String>) -> Self {
        self.settings.push((name.into(), None));
        self
    }
}

/// Which election to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Election {
    /// Elects each partition's first replica, if that replica is in sync.
    Preferred,
    /// Elects the best live replica of each offline partition. Committed records that this replica lacks are lost.
    Unclean,
}

/// A handle for managing and inspecting a cluster. Changes go through the active controller, and so need a majority of
/// the voters. Calls that only read need just one live node.
///
/// ```no_run
/// # use abreast_client::{Client, NewTopic};
/// # async fn example(client: Client) -> Result<(), abreast_client::Error> {
/// let admin = client.admin();
/// admin.create_topic(NewTopic::new("orders").partitions(6).replication_factor(3).set("min.insync.replicas", 2)).await?;
/// for partition in admin.describe_topic("orders").await?.partitions {
///     println!("{} is led by {:?}", partition.partition, partition.leader);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Admin {
    pub(crate) cluster: Arc<Cluster>,
}

impl Admin {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Admin {
        Admin { cluster }
    }

    pub(crate) async fn administer(&self, change: AdminChange, dry_run: bool) -> Result<Administered, Error> {
        // The node's timeout is a little shorter than the client's, so that the node's own timeout error arrives in
        // time.
        let timeout = millis(self.cluster.request_timeout.mul_f32(0.9));
        let request = Administer { token: fastrand::u64(..), timeout, dry_run, change };
        let reply = self.cluster.call(&request, Fanout::FORWARDED, |_| Ok(())).await;
        let reply =
            reply.map_err(|error| error.clone().with_may_have_landed(!dry_run && !error.is_definite_failure()))?;
        self.cluster.require_version(reply.version);
        Ok(reply)
    }

    pub(crate) async fn change(&self, change: AdminChange) -> Result<(), Error> {
        self.administer(change, false).await.map(drop)
    }

    /// Creates a topic.
    pub async fn create_topic(&self, topic: NewTopic) -> Result<(), Error> {
        let NewTopic { name, replication_factor, change: TopicChange { partitions, assignment, settings } } = topic;
        self.change(AdminChange::CreateTopic { name, partitions, replication_factor, assignment, settings }).await
    }

    /// Adds partitions to a topic, or changes its settings.
    pub async fn alter_topic(&self, name: &str, change: TopicChange) -> Result<(), Error> {
        let TopicChange { partitions, assignment, settings } = change;
        self.change(AdminChange::AlterTopic { name: name.into(), partitions, assignment, settings }).await
    }

    /// Deletes a topic and its records.
    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        self.change(AdminChange::DeleteTopic { name: name.into(), id: None }).await
    }

    /// Deletes a partition's records below the offset `before` from every in-sync replica. With `None`, it deletes all
    /// committed records. Returns the new log start offset.
    pub async fn delete_records(&self, topic: &str, partition: u32, before: Option<Offset>) -> Result<Offset, Error> {
        let view = self.cluster.watch(topic).await?;
        let timeout = self.cluster.request_timeout;
        let leader = view.borrow().leader(partition)?;
        let request = api::DeleteRecords { partition: leader.partition, before, timeout: millis(timeout.mul_f32(0.9)) };
        let outcome = self.cluster.streams.call(&leader.target, &request, timeout).await;
        outcome
            .map(|deleted| deleted.log_start)
            .map_err(|error| error.clone().with_may_have_landed(!error.is_definite_failure()))
    }

    /// Changes cluster settings, and the defaults of topic settings. `None` removes a value.
    pub async fn alter_settings(
        &self,
        settings: impl IntoIterator<Item = (String, Option<String>)>,
    ) -> Result<(), Error> {
        self.change(AdminChange::AlterCluster { settings: settings.into_iter().collect() }).await
    }

    /// Holds an election in every partition of the cluster, in every partition of one topic, or in one partition.
    pub async fn elect(&self, election: Election, topic: Option<&str>, partition: Option<u32>) -> Result<(), Error> {
        self.change(AdminChange::Elect {
            topic: topic.map(str::to_owned),
            partition,
            unclean: election == Election::Unclean,
        })
        .await
    }

    /// The names of all topics, in order.
    pub async fn list_topics(&self) -> Result<Vec<String>, Error> {
        Ok(self.cluster.metadata(None).await?.topics.into_iter().map(|topic| topic.name).collect())
    }

    /// Describes one topic. A dead or frozen node delays this by a second at most.
    pub async fn describe_topic(&self, name: &str) -> Result<TopicDescription, Error> {
        let mut metadata = self.cluster.metadata(Some(vec![name.into()])).await?;
        metadata.topics = vec![take_topic(&mut metadata, name)?];
        Ok(self.describe(metadata).await.remove(0))
    }

    /// Describes all topics, in order of name.
    pub async fn describe_topics(&self) -> Result<Vec<TopicDescription>, Error> {
        Ok(self.describe(self.cluster.metadata(None).await?).await)
    }

    /// Makes each replica of a topic read its committed records from disk, and compares the replicas' checksums.
    pub async fn verify_topic(&self, name: &str) -> Result<Vec<crate::Verification>, Error> {
        self.cluster.verify(name).await
    }

    /// The active controller, or `None` if the answering node cannot reach one. Leaders and ISRs cannot change without
    /// an active controller.
    pub async fn active_controller(&self) -> Result<Option<NodeId>, Error> {
        Ok(self.cluster.metadata(Some(Vec::new())).await?.controller)
    }

    /// Describes the nodes and the cluster's settings.
    pub async fn describe_cluster(&self) -> Result<ClusterDescription, Error> {
        let metadata = self.cluster.metadata(Some(Vec::new())).await?;
        let nodes = metadata.nodes.iter().map(async |node| {
            let status = match self.call_shard(shard_target(&metadata.nodes, (node.id, 0)), api::GetNodeStatus).await {
                Err(error) if error.code() == Some(ErrorCode::ClusterAuthorizationFailed) => return Err(error),
                other => other.ok(),
            };
            let active = !node.fenced && status.as_ref().is_some_and(|status| status.serving);
            let voting = status.as_ref().and_then(|status| status.voting);
            let (version, disk_engine) = status.map(|status| (status.version, status.disk_engine)).unzip();
            let address = node.shards.first().cloned().unwrap_or_default();
            let rack = node.rack.clone();
            Ok(NodeDescription {
                id: node.id,
                address,
                rack,
                shards: node.shards.clone(),
                active,
                voting,
                version,
                disk_engine,
            })
        });
        let nodes = join_all(nodes.collect::<Vec<_>>()).await.into_iter().collect::<Result<_, _>>()?;
        let id = metadata.cluster.to_string();
        let settings = metadata.settings.map(BTreeMap::from_iter);
        Ok(ClusterDescription {
            id,
            controller: metadata.controller,
            possible_losses: metadata.possible_losses,
            nodes,
            settings,
        })
    }

    /// Returns the events numbered `from` or later. The cluster keeps the latest 10,000 events. If there are none yet,
    /// the call waits up to `wait` for one.
    pub async fn events(&self, topic: Option<&str>, from: u64, wait: Duration) -> Result<EventPage, Error> {
        let wait = wait.min(self.cluster.request_timeout / 2);
        let request = api::GetEvents { topic: topic.map(str::to_owned), from, max_wait: millis(wait) };
        let fanout =
            if wait.is_zero() { Fanout::DIRECT } else { Fanout { initial: 3, hedge_delay: wait + NODE_TIMEOUT } };
        self.cluster.call(&request, fanout, |_| Ok(())).await.map(event_page)
    }

    pub(crate) async fn call_shard<R: Request>(&self, target: Option<Target>, request: R) -> Result<R::Reply, Error> {
        let target = target.ok_or_else(|| Error::new(ErrorKind::Unreachable, "the node is not known"))?;
        self.cluster.streams.call(&target, &request, NODE_TIMEOUT).await
    }

    /// Gets the log state of each replica, which is given as its node and shard, and its partition. A replica whose
    /// node does not answer in time is left out.
    pub(crate) async fn log_states(
        &self,
        nodes: &[NodeMetadata],
        replicas: Vec<((NodeId, u16), PartitionId)>,
    ) -> FxHashMap<(NodeId, PartitionId), LogState> {
        let mut by_shard = FxHashMap::<(NodeId, u16), Vec<PartitionId>>::default();
        replicas.into_iter().for_each(|(shard, id)| by_shard.entry(shard).or_default().push(id));
        let (node_ids, calls): (Vec<_>, Vec<_>) = (by_shard.into_iter())
            .map(|(shard, partitions)| {
                (shard.0, self.call_shard(shard_target(nodes, shard), api::GetLogStates { partitions }))
            })
            .unzip();
        let mut logs = FxHashMap::default();
        for (node, reply) in node_ids.into_iter().zip(join_all(calls).await) {
            logs.extend(reply.into_iter().flat_map(|reply| reply.logs).map(|log| ((node, log.partition), log)));
        }
        logs
    }

    pub(crate) async fn describe(&self, metadata: Metadata) -> Vec<TopicDescription> {
        let mut replicas = Vec::new();
        for topic in &metadata.topics {
            for (partition, index) in topic.partitions.iter().zip(0..) {
                replicas
                    .extend(partition.replicas.iter().map(|&shard| (shard, PartitionId { topic: topic.id, index })));
            }
        }
        let logs = self.log_states(&metadata.nodes, replicas).await;
        let describe_topic = |topic: api::TopicMetadata| {
            let partitions = topic.partitions.into_iter().zip(0..).map(|(state, index)| {
                let log_on = |node| logs.get(&(node, PartitionId { topic: topic.id, index }));
                let leader_log = state.leader.and_then(log_on);
                PartitionDescription {
                    partition: index,
                    leader: state.leader,
                    leader_epoch: state.leader_epoch.0,
                    replicas: state.replicas.iter().map(|&(node, _)| node).collect(),
                    adding: state.adding,
                    removing: state.removing,
                    isr: state.isr,
                    eligible_leaders: state.eligible,
                    min_in_sync: state.min_isr,
                    log_start: leader_log.map(|log| log.start),
                    high_watermark: leader_log.map(|log| log.high_watermark),
                    log_ends: state.replicas.iter().map(|&(node, _)| (node, log_on(node).map(|log| log.end))).collect(),
                    size_bytes: leader_log.map(|log| log.size_bytes),
                }
            });
            TopicDescription {
                partitions: partitions.collect(),
                name: topic.name,
                settings: topic.settings.map(BTreeMap::from_iter),
            }
        };
        metadata.topics.into_iter().map(describe_topic).collect()
    }
}
