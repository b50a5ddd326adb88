//! Which release each node runs, and raising the cluster's feature level.

use abreast_net::level::{FeatureLevel, GetReleases, RaiseLevel, Release, check_raise};
use abreast_record::NodeId;

use crate::cluster::{Fanout, millis};
use crate::error::from_net;
use crate::{Admin, Error, ErrorCode, NodeState};

/// The cluster's feature level, and the release that each node runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Versions {
    /// Nodes store and send only the formats of this level. A node whose binary supports it can be in the cluster.
    pub feature_level: u16,
    /// The highest level that any node or this client supports. [`Admin::upgrade`] raises the cluster to it.
    pub highest_feature_level: u16,
    /// The brokers and the controller voters, in order of id.
    pub nodes: Vec<NodeVersion>,
}

/// The release that one node runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeVersion {
    /// The node's `node.id`.
    pub id: NodeId,
    /// The version of the node's binary. `None` if the node did not answer.
    pub version: Option<String>,
    /// The highest feature level that the binary supports. `None` if the node did not answer.
    pub highest_feature_level: Option<u16>,
}

/// What [`Admin::upgrade`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Upgrade {
    /// The feature level before the call. It equals `feature_level` if there was nothing to raise.
    pub previous_feature_level: u16,
    /// The feature level now.
    pub feature_level: u16,
}

/// Each node, with its release if it answered.
type NodeReleases = Vec<(NodeId, Option<Release>)>;

fn highest_level(nodes: &NodeReleases) -> FeatureLevel {
    let supported = nodes.iter().filter_map(|(_, release)| Some(release.as_ref()?.highest_level));
    supported.fold(FeatureLevel::HIGHEST, FeatureLevel::max)
}

impl Admin {
    /// The cluster's feature level, and the version of each node. A frozen node delays this by about a second.
    pub async fn versions(&self) -> Result<Versions, Error> {
        let (level, nodes) = self.releases().await?;
        let describe = |(id, release): (NodeId, Option<Release>)| NodeVersion {
            id,
            highest_feature_level: release.as_ref().map(|release| release.highest_level.0),
            version: release.map(|release| release.version),
        };
        Ok(Versions {
            feature_level: level.0,
            highest_feature_level: highest_level(&nodes).0,
            nodes: nodes.into_iter().map(describe).collect(),
        })
    }

    /// Raises the cluster's feature level to the highest. After that, no node can go back to an older binary.
    ///
    /// It fails with `FeatureUpdateFailed`, and names the nodes, while any node is too old or is not running.
    pub async fn upgrade(&self) -> Result<Upgrade, Error> {
        let (previous, nodes) = self.releases().await?;
        let level = highest_level(&nodes).max(previous);
        if level > previous {
            // The controller checks this too, but a controller of the first release could not say what is wrong.
            let nodes = nodes.iter().map(|(id, release)| (*id, release.as_ref()));
            check_raise(level, nodes).map_err(|refusal| from_net(refusal.into()))?;
            let request = RaiseLevel { level, timeout: millis(self.cluster.request_timeout.mul_f32(0.9)) };
            let reply = self.cluster.call(&request, Fanout::FORWARDED, |_| Ok(())).await;
            let raised = reply.map_err(|error| error.clone().with_may_have_landed(!error.is_definite_failure()))?;
            self.cluster.require_version(raised.version);
        }
        Ok(Upgrade { previous_feature_level: previous.0, feature_level: level.0 })
    }

    async fn releases(&self) -> Result<(FeatureLevel, NodeReleases), Error> {
        match self.cluster.call_fresh(&GetReleases, |reply| reply.version).await {
            Ok(reply) => Ok((reply.level, reply.nodes)),
            Err(error) if error.code() == Some(ErrorCode::UnsupportedVersion) => self.releases_of_old_brokers().await,
            Err(error) => Err(error),
        }
    }

    /// For when every broker that answers runs the first release, so that the feature level can only be 1. A client
    /// cannot ask a node that only votes, so such a node is left out while it runs.
    async fn releases_of_old_brokers(&self) -> Result<(FeatureLevel, NodeReleases), Error> {
        let (health, cluster) = tokio::try_join!(self.health(), self.describe_cluster())?;
        let first = Release::first();
        let answered =
            |id| cluster.nodes.iter().any(|node| node.id == id && node.version.as_ref() == Some(&first.version));
        let nodes = health.nodes.iter().filter(|node| node.broker || node.state != NodeState::Active);
        Ok((FeatureLevel::FIRST, nodes.map(|node| (node.id, answered(node.id).then(|| first.clone()))).collect()))
    }
}
