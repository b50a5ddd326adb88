//! Asking other nodes about themselves: whether they are alive, their shards' statistics, and their release.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use abreast_net::ErrorCode;
use abreast_net::frame::{Frame, OutgoingFrame};
use abreast_net::hello::{self, NodeIdentity, Purpose};
use abreast_net::level::GetRelease;
use abreast_net::rpc::Caller;
use abreast_net::{Dialer, NetError};
use abreast_record::NodeId;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::stats::StatsRequest;
use super::{NodeShared, ShardStats};
use crate::access::grant::ClusterGrant;
use crate::controller::protocol;
use crate::metadata::{Image, NodeInfo, NodeStatus, Release};

/// A node that takes longer to say which release it runs counts as not answering.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(1500);

/// Each broker and voter in order of id, with its release if it answered.
pub type NodeReleases = Vec<(NodeId, Option<Release>)>;

/// One thread's request streams to other nodes. A stream is kept for as long as it answers.
pub(super) struct Peers {
    identity: NodeIdentity,
    dialer: Dialer,
    /// By node and address.
    callers: RefCell<BTreeMap<(NodeId, String), Caller>>,
}

impl Peers {
    pub fn new(shared: &NodeShared) -> Peers {
        Peers { identity: shared.identity(), dialer: shared.dialer(), callers: RefCell::default() }
    }

    /// `None` if the shard gives no valid answer. The caller limits the time.
    pub async fn stats(
        &self,
        _: ClusterGrant,
        node: &NodeInfo,
        shard: usize,
        request: &StatsRequest,
    ) -> Option<ShardStats> {
        protocol::decode(&self.call(node.id, &node.shards[shard], protocol::encode(request)).await.ok()?).ok()
    }

    /// Whether the node's first shard answers. The caller limits the time.
    pub async fn ping(&self, node: &NodeInfo) -> bool {
        self.call(node.id, &node.shards[0], OutgoingFrame::of(&GetRelease)).await.is_ok()
    }

    /// Each node is asked directly, so this also works without a controller, or with a controller of the first release.
    pub async fn releases(&self, _: ClusterGrant, image: &Image) -> NodeReleases {
        // A node that is known to be silent or stopped is not dialled, so that it does not delay the answer.
        let voters = image.voters.iter().map(|(&id, voter)| (id, voter.is_live.then_some(&voter.address)));
        let is_gone = |node: &NodeInfo| matches!(node.status, NodeStatus::Fenced | NodeStatus::Leaving);
        let brokers = image.nodes.values().map(|node| (node.id, (!is_gone(node)).then_some(&node.shards[0])));
        let addresses: BTreeMap<NodeId, Option<&String>> = voters.chain(brokers).collect();
        join_all(addresses.into_iter().map(async |(node, address)| (node, self.release(node, address).await))).await
    }

    async fn release(&self, node: NodeId, address: Option<&String>) -> Option<Release> {
        if node == self.identity.node {
            return Some(Release::this_build());
        }
        match timeout(RELEASE_TIMEOUT, self.call(node, address?, OutgoingFrame::of(&GetRelease))).await.ok()? {
            Ok(frame) => frame.decode().ok(),
            // The node has just answered a hello, with a protocol version that does not have this request.
            Err(NetError::Refused(refusal)) if refusal.code() == ErrorCode::UnsupportedVersion => {
                Some(Release::first())
            }
            Err(_) => None,
        }
    }

    /// An error always comes from a new stream. A kept stream that fails may lead to a process that has since ended.
    async fn call(&self, node: NodeId, address: &str, request: OutgoingFrame) -> Result<Frame, NetError> {
        let key = (node, address.to_owned());
        let kept = self.callers.borrow_mut().remove(&key);
        let (caller, frame) = if let Some(caller) = kept
            && let Ok(frame) = caller.send(request.clone()).await
        {
            (caller, frame)
        } else {
            let connection = self.dialer.connect(address, Some(node)).await?;
            let caller = Caller::spawn(hello::open(&connection, Purpose::Requests, Some(self.identity)).await?.0);
            let frame = caller.send(request).await?;
            self.callers.borrow_mut().retain(|_, other| !other.is_closed());
            (caller, frame)
        };
        self.callers.borrow_mut().insert(key, caller);
        Ok(frame)
    }
}
