//! What the HTTP thread can find out about its node and about the cluster.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use abreast_record::{NodeId, PartitionId};
use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::peers::{NodeReleases, Peers};
use super::stats::StatsRequest;
use super::{NodeShared, ShardSenders, ShardStats};
use crate::access::grant::ClusterGrant;
use crate::controller::client::ControllerHandle;
use crate::metadata::{FeatureLevel, Image, NodeInfo};

/// A shard that takes longer to report is left out.
const STATS_TIMEOUT: Duration = Duration::from_secs(1);

/// What a node is asked to report about the groups that it coordinates.
#[derive(Clone, Copy)]
pub enum GroupQuery<'a> {
    None,
    /// Every group's offsets, and the members of the group with this name.
    All {
        members_of: Option<&'a str>,
    },
}

/// The request service for a thread that is not a shard. It only reads, and it owns its streams to other nodes.
pub struct Monitor {
    pub shared: Arc<NodeShared>,
    controller: ControllerHandle,
    senders: ShardSenders,
    peers: Peers,
}

impl Monitor {
    pub fn new(shared: Arc<NodeShared>, controller: ControllerHandle, senders: ShardSenders) -> Monitor {
        Monitor { peers: Peers::new(&shared), shared, controller, senders }
    }

    pub fn node_id(&self) -> NodeId {
        self.shared.config.node.node_id
    }

    pub fn image(&self) -> Arc<Image> {
        self.controller.image()
    }

    pub fn active_controller(&self) -> Option<NodeId> {
        self.controller.active_node()
    }

    /// A broker is ready while it serves. A node that is only a controller is ready while it knows of an active one.
    pub fn is_ready(&self) -> bool {
        if self.shared.is_stopping.load(Relaxed) || !self.shared.recovery.is_done() {
            false
        } else if self.shared.config.node.roles.broker {
            self.controller.view.borrow().is_serving(self.node_id()) && !self.controller.has_hung_shard()
        } else {
            self.active_controller().is_some()
        }
    }

    /// Whether this node's vote counts, or the node is not meant to vote.
    pub fn is_voting_if_voter(&self) -> bool {
        let is_voter = self.image().voters.get(&self.node_id()).map(|voter| voter.is_live);
        is_voter.is_none_or(|is_live| is_live && *self.controller.voting.borrow() == Some(true))
    }

    pub fn is_disk_full(&self) -> bool {
        self.controller.is_disk_full()
    }

    pub async fn releases(&self, grant: ClusterGrant, image: &Image) -> NodeReleases {
        self.peers.releases(grant, image).await
    }

    /// Asks each shard of a node about its part of `logs`. A shard that does not answer in time is left out.
    pub async fn node_stats(
        &self,
        grant: ClusterGrant,
        image: &Image,
        node: NodeId,
        logs: &[PartitionId],
        groups: GroupQuery<'_>,
    ) -> ShardStats {
        let remote = match image.nodes.get(&node) {
            _ if node == self.node_id() => None,
            Some(info) if info.is_active() => Some(info),
            _ => return ShardStats::default(),
        };
        let shard_count = remote.map_or(self.senders.count(), |info| info.shards.len());
        let is_detailed = remote.is_none() || image.level >= FeatureLevel(2);
        let (groups, members_of) = match groups {
            GroupQuery::None => (false, None),
            GroupQuery::All { members_of } => (true, members_of.filter(|_| is_detailed).map(str::to_owned)),
        };
        let mut requests =
            vec![StatsRequest { logs: Vec::new(), groups, is_detailed, members_of, disk: false }; shard_count];
        for &id in logs {
            requests[NodeInfo::shard_of(id, shard_count)].logs.push(id);
        }
        let reports = requests.into_iter().enumerate().map(async |(shard, request)| {
            let report = async {
                match remote {
                    Some(info) => self.peers.stats(grant, info, shard, &request).await,
                    None => self.local_stats(grant, shard, request).await,
                }
            };
            timeout(STATS_TIMEOUT, report).await.ok()?
        });
        join_all(reports).await.into_iter().flatten().fold(ShardStats::default(), ShardStats::merge)
    }

    async fn local_stats(&self, grant: ClusterGrant, shard: usize, request: StatsRequest) -> Option<ShardStats> {
        let (reply, report) = oneshot::channel();
        self.senders.spawn(shard, async move |broker| drop(reply.send(broker.stats(grant, request).await)));
        report.await.ok()
    }
}
