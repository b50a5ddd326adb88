//! What a node's other threads hold of the controller client.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::admin::{Administer, GetHealth};
use abreast_net::frame::{Frame, OutgoingFrame};
use abreast_net::level::RaiseLevel;
use abreast_net::rpc::{Caller, Request};
use abreast_net::{ErrorCode, NetError, Refusal};
use abreast_record::{NodeEpoch, NodeId, PartitionId};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::RETRY_DELAY;
use crate::controller::protocol::QuorumDescription;
use crate::controller::quorum::Contact;
use crate::controller::{AdminOutcome, AdminRequest, GroupEdits, Health, MirrorEdit, QuotaEdits, protocol, wire};
use crate::metadata::{FeatureLevel, Image};
use crate::replication::ReplicaRequest;

/// A node with a shard that has not run for this long lets its session time out, so that its partitions move.
const SHARD_HUNG_AFTER: Duration = Duration::from_secs(3);

/// The node's copy of the metadata.
#[derive(Clone, Default)]
pub struct MetadataView {
    pub image: Arc<Image>,
    /// Set once the image shows this process's registration. Until then the image describes the node's previous
    /// process.
    pub epoch: Option<NodeEpoch>,
    /// When this node's metadata last showed that a broker had stopped being active.
    pub inactive_since: Arc<BTreeMap<NodeId, Instant>>,
}

impl MetadataView {
    /// Whether this very process has registered as node `me`, and is active.
    pub fn is_serving(&self, me: NodeId) -> bool {
        self.epoch.is_some() && self.image.is_active(me)
    }
}

/// The active controller as this node knows it, and a stream that leads to it.
#[derive(Clone)]
pub(super) struct ActiveController {
    pub node: NodeId,
    /// The voter at the other end of the stream: the active controller itself, or a voter that relays to it.
    pub contact: Contact,
    pub term: u64,
    pub caller: Caller,
}

impl ActiveController {
    pub fn is_relayed(&self) -> bool {
        self.node != self.contact.node
    }
}

/// How a shard shows that it runs.
pub(super) struct ShardReport {
    time: Instant,
    is_disk_full: bool,
}

/// Gives any thread the node's current metadata, and a way to send requests to the active controller.
#[derive(Clone)]
pub struct ControllerHandle {
    pub view: watch::Receiver<MetadataView>,
    pub(super) active: watch::Receiver<Option<ActiveController>>,
    /// Whether this node's vote counts. `None` on a node without the controller role.
    pub voting: watch::Receiver<Option<bool>>,
    /// A request that does not fit into this queue is dropped, and its replica sends it again.
    pub replica_requests: mpsc::Sender<(PartitionId, ReplicaRequest)>,
    /// The latest report of each shard.
    pub(super) shard_reports: watch::Sender<BTreeMap<usize, ShardReport>>,
}

impl ControllerHandle {
    pub fn image(&self) -> Arc<Image> {
        self.view.borrow().image.clone()
    }

    /// The active controller, if this node can reach one.
    pub fn active_node(&self) -> Option<NodeId> {
        self.active.borrow().as_ref().map(|active| active.node)
    }

    /// Waits until [`active_node`](Self::active_node) may have changed. Fails when the node is stopping.
    pub async fn active_node_changed(&mut self) -> Result<(), watch::error::RecvError> {
        self.active.changed().await
    }

    /// Each shard calls this a few times a second.
    pub fn report_shard_running(&self, index: usize, is_disk_full: bool) {
        let report = ShardReport { time: Instant::now(), is_disk_full };
        self.shard_reports.send_modify(|reports| _ = reports.insert(index, report));
    }

    pub fn has_hung_shard(&self) -> bool {
        self.shard_reports.borrow().values().any(|report| report.time.elapsed() > SHARD_HUNG_AFTER)
    }

    pub fn is_disk_full(&self) -> bool {
        self.shard_reports.borrow().values().any(|report| report.is_disk_full)
    }

    pub async fn administer(&self, request: AdminRequest) -> Result<AdminOutcome, Refusal> {
        self.forward(request.timeout, Administer::from(request)).await.map(Into::into)
    }

    /// Returns the version of the metadata that shows the change.
    pub async fn alter_group(&self, edits: GroupEdits, limit: Duration) -> Result<u64, Refusal> {
        let frame = protocol::encode(&protocol::Control::AlterGroup(edits));
        Ok(self.forward_frame::<Administer>(limit, frame).await?.version)
    }

    /// Returns the version of the metadata that shows the change.
    pub async fn alter_quotas(&self, edits: QuotaEdits, limit: Duration) -> Result<u64, Refusal> {
        let frame = protocol::encode(&protocol::Control::AlterQuotas(edits));
        Ok(self.forward_frame::<Administer>(limit, frame).await?.version)
    }

    /// Returns the version of the metadata that shows the change.
    pub async fn alter_mirror(&self, edit: MirrorEdit, limit: Duration) -> Result<u64, Refusal> {
        let frame = protocol::encode(&protocol::Control::AlterMirror(edit));
        Ok(self.forward_frame::<Administer>(limit, frame).await?.version)
    }

    pub async fn describe_quorum(&self, limit: Duration) -> Result<QuorumDescription, Refusal> {
        let response = self.call_within(limit, protocol::encode(&protocol::Control::DescribeQuorum)).await?;
        protocol::decode(&response).map_err(protocol::refusal)
    }

    /// With `stopping`, the result also says why that node should not be stopped now.
    pub async fn health(&self, stopping: Option<NodeId>, limit: Duration) -> Result<Health, Refusal> {
        self.forward(limit, GetHealth { stopping }).await.map(Into::into)
    }

    /// Returns the version of the metadata that shows the level.
    pub async fn raise_level(&self, level: FeatureLevel, limit: Duration) -> Result<u64, Refusal> {
        Ok(self.forward(limit, RaiseLevel { level, timeout: wire::millis(limit) }).await?.version)
    }

    async fn forward<R: Request>(&self, limit: Duration, request: R) -> Result<R::Reply, Refusal> {
        self.forward_frame::<R>(limit, OutgoingFrame::of(&request)).await
    }

    /// Expects the same reply as `R` has.
    async fn forward_frame<R: Request>(&self, limit: Duration, request: OutgoingFrame) -> Result<R::Reply, Refusal> {
        self.call_within(limit, request).await?.decode().map_err(protocol::refusal)
    }

    /// Fails with `RequestTimedOut` if no active controller has answered within `limit`.
    async fn call_within(&self, limit: Duration, request: OutgoingFrame) -> Result<Frame, Refusal> {
        let Ok(response) = timeout(limit, self.call(request)).await else {
            let message = "no active controller answered in time; a majority of the controller voters must be running";
            return Err(Refusal::new(ErrorCode::RequestTimedOut, message));
        };
        response.map_err(protocol::refusal)
    }

    /// Sends a request again and again until an active controller answers it. The request must be safe to repeat.
    pub(super) async fn call(&self, request: OutgoingFrame) -> Result<Frame, NetError> {
        let mut active = self.active.clone();
        loop {
            let current = active.borrow_and_update().clone();
            let attempt = async {
                let Some(controller) = current else { return std::future::pending().await };
                let response = controller.caller.send(request.clone()).await;
                match response.and_then(refusal_as_error) {
                    Err(NetError::Lost(_)) => {}
                    Err(NetError::Refused(refusal)) if refusal.code() == ErrorCode::NotController => {}
                    // This node has been removed. Its heartbeats get the same refusal, and they stop the node.
                    Err(NetError::Refused(refusal)) if refusal.code() == ErrorCode::BrokerIdNotRegistered => {}
                    outcome => return Some(outcome),
                }
                sleep(RETRY_DELAY).await;
                None
            };
            tokio::select! {
                outcome = attempt => if let Some(outcome) = outcome { return outcome },
                changed = active.changed() => changed.map_err(|_| NetError::lost("the node is stopping"))?,
            }
        }
    }
}

fn refusal_as_error(frame: Frame) -> Result<Frame, NetError> {
    if frame.is::<Refusal>() { Err(frame.decode::<Refusal>()?.into()) } else { Ok(frame) }
}
