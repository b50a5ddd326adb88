//! Requests about the cluster. A request that only reads is answered from this node's metadata. A change is authorized
//! here, and then passed on to the active controller.

use std::sync::Arc;
use std::time::Duration;

use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{MAX_BATCH_LEN, NodeId};

use super::peers::NodeReleases;
use super::{ClientSession, limit_wait};
use crate::access::ResourceRef;
use crate::controller::protocol::QuorumDescription;
use crate::controller::{self, AdminChange, AdminOutcome, AdminRequest, GroupEdits, Health};
use crate::coordinator::partition_for;
use crate::metadata::{FeatureLevel, Image, OFFSETS_TOPIC, Release, acl_level};

/// How long to wait for this node's own metadata to show a change that the controller has just made.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
/// For creating a topic that a client needs, but has not explicitly asked to create.
const AUTO_CREATE_TIMEOUT: Duration = Duration::from_secs(5);
/// After this long without an answer from the controller, the health is read from this node's own metadata.
const HEALTH_TIMEOUT: Duration = Duration::from_millis(1800);

/// What a node says about itself.
pub struct NodeReport {
    /// This very process has registered, and is active.
    pub is_serving: bool,
    /// For a controller voter, whether its vote counts.
    pub is_voting: Option<bool>,
    /// `io_uring` or `blocking`.
    pub disk_engine: &'static str,
}

/// Gives an internal topic the settings that it needs, and refuses to add partitions to it, whoever asks.
fn protect_internal_topics(image: &Image, change: &mut AdminChange) -> Result<(), Refusal> {
    match change {
        AdminChange::CreateTopic { name, settings, replication_factor, assignment, .. }
            if image.is_internal_topic(name) =>
        {
            let cluster = image.cluster_settings();
            let mut needed =
                vec![("cleanup.policy", "compact".to_owned()), ("max.message.bytes", MAX_BATCH_LEN.to_string())];
            if name == OFFSETS_TOPIC {
                needed.push(("segment.bytes", cluster.offsets_segment_bytes.to_string()));
            } else {
                let assigned = assignment.first().map(|replicas| replicas.len() as u32);
                let factor = assigned.or(*replication_factor).unwrap_or(cluster.replication_factor);
                needed.extend([
                    ("segment.bytes", cluster.transactions_segment_bytes.to_string()),
                    ("min.insync.replicas", cluster.transactions_min_in_sync.min(factor).to_string()),
                    ("unclean.leader.election.enable", false.to_string()),
                ]);
            }
            settings.splice(..0, needed.into_iter().map(|(name, value)| (name.to_owned(), Some(value))));
        }
        AdminChange::AlterTopic { name, partitions, assignment, .. }
            if image.is_internal_topic(name) && (partitions.is_some() || !assignment.is_empty()) =>
        {
            let message = format!("{name} cannot grow, because its coordinators would no longer find their records");
            return Err(Refusal::new(ErrorCode::InvalidPartitions, message));
        }
        _ => {}
    }
    Ok(())
}

/// With `None`, the cluster's default is used.
fn topic_creation(name: &str, partitions: Option<u32>, replication_factor: Option<u32>) -> AdminChange {
    AdminChange::CreateTopic {
        name: name.into(),
        partitions,
        replication_factor,
        assignment: Vec::new(),
        settings: Vec::new(),
    }
}

impl ClientSession {
    fn check_change(&self, change: &AdminChange) -> Result<(), Refusal> {
        use AdminChange::*;
        match change {
            CreateTopic { .. } if self.may(Operation::Create, ResourceRef::Cluster) => Ok(()),
            CreateTopic { name, .. } => self.check(Operation::Create, ResourceRef::Topic(name)),
            AlterTopic { name, partitions, assignment, settings } => {
                let adds_partitions = partitions.is_some() || !assignment.is_empty();
                if adds_partitions {
                    self.check(Operation::Alter, ResourceRef::Topic(name))?;
                }
                if !adds_partitions || !settings.is_empty() {
                    self.check(Operation::AlterConfigs, ResourceRef::Topic(name))?;
                }
                Ok(())
            }
            DeleteTopic { name, .. } => self.check(Operation::Delete, ResourceRef::Topic(name)),
            AlterCluster { .. } | AlterNode { .. } => self.check(Operation::AlterConfigs, ResourceRef::Cluster),
            Elect { .. }
            | Reassign { .. }
            | RemoveNode { .. }
            | SetVoters { .. }
            | AlterAcls { .. }
            | AlterUser { .. } => self.check(Operation::Alter, ResourceRef::Cluster),
        }
    }

    /// Returns once this node's metadata shows the change.
    pub async fn administer(&self, request: AdminRequest) -> Result<AdminOutcome, Refusal> {
        self.check_change(&request.change)?;
        self.forward(request).await
    }

    async fn forward(&self, mut request: AdminRequest) -> Result<AdminOutcome, Refusal> {
        protect_internal_topics(&self.image(), &mut request.change)?;
        // A controller of the first release could not even read such a request.
        if let AdminChange::AlterAcls { add, remove } = &request.change {
            let needed = add.iter().chain(remove).map(acl_level).max().unwrap_or_default();
            self.image().require_level(needed, "an ACL on a transactional id")?;
        }
        request.timeout = limit_wait(request.timeout);
        let outcome = self.broker.controller.administer(request).await?;
        self.catch_up_to(outcome.version).await;
        Ok(outcome)
    }

    /// Fails unless the client may see the mirror's status or, with `is_changing`, do anything with the mirror.
    pub fn authorize_mirror(&self, is_changing: bool) -> Result<crate::access::grant::ClusterGrant, Refusal> {
        self.check(if is_changing { Operation::Alter } else { Operation::Describe }, ResourceRef::Cluster)?;
        self.image().require_level(FeatureLevel(2), "a mirror")?;
        self.authorize_cluster()
    }

    /// All the metadata, with what checks each password. Whoever may alter the cluster can set any password and ACL anyway.
    pub fn export_metadata(&self) -> Result<Arc<Image>, Refusal> {
        self.check(Operation::Alter, ResourceRef::Cluster).map(|()| self.image())
    }

    /// Returns once this node's metadata shows the change.
    pub async fn alter_group_settings(&self, edits: GroupEdits, timeout: Duration) -> Result<(), Refusal> {
        self.check(Operation::AlterConfigs, ResourceRef::Group(&edits.group))?;
        // A controller of the first release could not even read the request.
        self.image().require_level(FeatureLevel(2), "a group's own setting")?;
        self.catch_up_to(self.broker.controller.alter_group(edits, timeout).await?).await;
        Ok(())
    }

    pub(super) async fn catch_up_to(&self, version: u64) {
        let _ = self.broker.wait_for_image(CATCH_UP_TIMEOUT, |image| image.version >= version).await;
    }

    /// Creates a topic with the cluster's defaults if `auto.create.topics.enable` is set, and waits until this node's
    /// metadata shows it.
    pub async fn create_automatically(&self, name: &str) -> Result<(), Refusal> {
        self.check(Operation::Describe, ResourceRef::Topic(name))?;
        if self.image().is_internal_topic(name) {
            return self.create_internal_topic(name).await;
        }
        if !self.image().cluster_settings().auto_create_topics {
            return Ok(());
        }
        let change = topic_creation(name, None, None);
        self.check_change(&change)?;
        self.create_if_missing(name, change).await
    }

    /// An internal topic belongs to the cluster, so the client needs no right to cause its creation.
    async fn create_internal_topic(&self, name: &str) -> Result<(), Refusal> {
        let settings = self.image().cluster_settings();
        let (partitions, factor) = match name {
            OFFSETS_TOPIC => (settings.offsets_partitions, settings.offsets_replication_factor),
            _ => (
                settings.transactions_partitions,
                settings.transactions_replication_factor.unwrap_or(settings.offsets_replication_factor),
            ),
        };
        self.create_if_missing(name, topic_creation(name, Some(partitions), Some(factor))).await
    }

    pub(super) async fn ensure_internal_topic(&self, name: &str) -> Result<(), Refusal> {
        if self.image().topic_named(name).is_some() {
            return Ok(());
        }
        self.create_internal_topic(name).await.map_err(|refusal| {
            Refusal::new(ErrorCode::CoordinatorNotAvailable, format!("{name} could not be made: {refusal}"))
        })
    }

    /// The node that coordinates `key` in this internal topic. The topic is created if it does not exist.
    pub(super) async fn find_coordinator_in(&self, topic: &str, key: &str) -> Result<NodeId, Refusal> {
        self.ensure_internal_topic(topic).await?;
        let image = self.image();
        let leader = partition_for(&image, topic, key).and_then(|id| image.partition(id)?.leader);
        leader.ok_or_else(|| {
            let message = format!("the coordinator's partition of {topic} has no leader");
            Refusal::new(ErrorCode::CoordinatorNotAvailable, message)
        })
    }

    async fn create_if_missing(&self, name: &str, change: AdminChange) -> Result<(), Refusal> {
        match self.forward(AdminRequest::new(change, AUTO_CREATE_TIMEOUT)).await {
            Err(refusal) if refusal.code() == ErrorCode::RequestTimedOut => {
                Err(Refusal::new(ErrorCode::LeaderNotAvailable, refusal.message))
            }
            Err(refusal) if refusal.code() != ErrorCode::TopicAlreadyExists => Err(refusal),
            _ => {
                self.broker.wait_for_image(CATCH_UP_TIMEOUT, |image| image.topic_named(name).is_some()).await.map(drop)
            }
        }
    }

    /// Returns the version of the metadata that shows the level.
    pub async fn raise_level(&self, level: FeatureLevel, timeout: Duration) -> Result<u64, Refusal> {
        self.check(Operation::Alter, ResourceRef::Cluster)?;
        let version = self.broker.controller.raise_level(level, limit_wait(timeout)).await?;
        self.catch_up_to(version).await;
        Ok(version)
    }

    pub async fn describe_quorum(&self, timeout: Duration) -> Result<QuorumDescription, Refusal> {
        self.authorize_cluster()?;
        // A controller of the first release could not even read the request.
        self.image().require_level(FeatureLevel(2), "a description of the quorum")?;
        self.broker.controller.describe_quorum(timeout).await
    }

    /// The release that this node runs.
    pub fn release(&self) -> Result<Release, Refusal> {
        self.authorize_cluster().map(|_| Release::this_build())
    }

    /// This node's metadata, and the release that each broker and voter in it runs.
    pub async fn releases(&self) -> Result<(Arc<Image>, NodeReleases), Refusal> {
        let grant = self.authorize_cluster()?;
        let image = self.broker.wait_for_image(Duration::ZERO, |_| true).await?;
        let releases = self.broker.peers.releases(grant, &image).await;
        Ok((image, releases))
    }

    /// The health as the active controller sees it, or without a controller, as this node's metadata shows it. With
    /// `stopping`, the result also says why that node should not be stopped now.
    pub async fn health(&self, stopping: Option<NodeId>) -> Result<Health, Refusal> {
        self.authorize_cluster()?;
        match self.broker.controller.health(stopping, HEALTH_TIMEOUT).await {
            Err(refusal) if refusal.code() == ErrorCode::RequestTimedOut => {}
            outcome => return outcome,
        }
        let image = self.broker.wait_for_image(Duration::ZERO, |_| true).await?;
        let objection = stopping.map(|_| "no controller is active, so no other node could take over".into());
        Ok(Health { reasons_not_to_stop: objection.into_iter().collect(), ..controller::health(&image, None, &[]) })
    }

    /// The current metadata, for a request that lists the cluster's moves, ACLs or users.
    pub fn describe_cluster(&self) -> Result<Arc<Image>, Refusal> {
        self.authorize_cluster().map(|_| self.image())
    }

    /// The metadata once it has reached `min_version`, or as it is after `max_wait`. The caller must leave out the topics
    /// that the client may not describe.
    pub async fn wait_for_metadata(&self, min_version: u64, max_wait: Duration) -> Result<Arc<Image>, Refusal> {
        let image = self.broker.wait_for_image(max_wait, |image| image.version >= min_version.max(1)).await?;
        self.check_authenticated().map(|()| image)
    }

    /// The metadata once it has an event numbered `from` or later, or as it is after `max_wait`. With `topic`, the caller
    /// must show only that topic's events.
    pub async fn wait_for_events(
        &self,
        topic: Option<&str>,
        from: u64,
        max_wait: Duration,
    ) -> Result<Arc<Image>, Refusal> {
        let check = || match topic {
            Some(topic) if !self.may(Operation::Describe, ResourceRef::Cluster) => {
                self.check(Operation::Describe, ResourceRef::Topic(topic))
            }
            _ => self.check(Operation::Describe, ResourceRef::Cluster),
        };
        check()?;
        let image = self.broker.wait_for_image(max_wait, |image| image.event_count > from).await?;
        // The client may have lost the right while it waited.
        check().map(|()| image)
    }

    pub fn node_report(&self) -> Result<NodeReport, Refusal> {
        self.authorize_cluster()?;
        let node = self.broker.node_id();
        let view = self.broker.controller.view.borrow();
        let voters = &view.image.voters;
        let is_voter = |&is_voting: &bool| voters.contains_key(&node) || is_voting && voters.is_empty();
        Ok(NodeReport {
            is_serving: view.is_serving(node),
            is_voting: self.broker.controller.voting.borrow().filter(is_voter),
            disk_engine: self.broker.disk_engine.name(),
        })
    }
}
