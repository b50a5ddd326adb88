//! A shard's request service. Every request, by any protocol, is authorized here, routed to a replica, a coordinator or
//! the controller, and answered in the service's own types. The front ends convert to and from those types.
//!
//! A front end opens a [`ClientSession`] on its shard's [`Broker`] for each connection, and calls the session's methods.
//! HTTP has a thread of its own, and uses a [`Monitor`].

mod admin;
mod coordination;
#[cfg(test)]
mod golden_json;
mod groups;
mod lag;
mod listeners;
mod liveness;
mod logins;
mod monitor;
mod peers;
mod quotas;
mod records;
mod router;
mod session;
mod shard_callers;
mod shards;
mod shared;
mod stats;
mod transactions;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{ClusterId, NodeId, PartitionId};
use abreast_storage::disk::Engine;
pub use lag::LeaderLogs;
pub use listeners::ClientListener;
pub use monitor::{GroupQuery, Monitor};
pub use records::ProduceRequest;
pub use session::ClientSession;
pub use shards::{JobQueue, ShardSenders};
pub use shared::{Admission, NodeShared, TcpArrival};
pub use stats::{LogStats, MirrorLag, MirrorReport, ShardStats, TransactionStats};
use tokio::time::timeout;

use self::liveness::Liveness;
use self::peers::Peers;
use self::router::Router;
use self::shard_callers::ShardCallers;
use crate::controller::client::{ControllerHandle, MetadataView, ShardSnapshot};
use crate::groups::GroupCoordinators;
use crate::metadata::Image;
use crate::replica::ReplicaManager;
use crate::transactions::TransactionCoordinators;

/// No request waits for longer than this, whatever it asks for.
const MAX_WAIT: Duration = Duration::from_secs(300);
/// How long a new connection waits for a starting node to get its first metadata.
const FIRST_IMAGE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a request waits if it asks to wait for `requested`.
pub fn limit_wait(requested: Duration) -> Duration {
    requested.min(MAX_WAIT)
}

/// The request service of one shard. It stays on the shard's thread, and all the shard's connections share it.
///
/// Its public methods show only what any front end may know. It owns the shard's [`Router`], which is the only way from
/// here to a replica and which takes proof of the client's rights.
pub struct Broker {
    pub shared: Arc<NodeShared>,
    controller: ControllerHandle,
    snapshot: ShardSnapshot,
    router: Router,
    peers: Peers,
    shard_callers: ShardCallers,
    liveness: Liveness,
    disk_engine: Engine,
    /// How many producer ids this shard has given out since the node registered.
    producer_ids_issued: Cell<u32>,
}

/// The parts of a shard that its [`Broker`] is made from.
pub struct ShardParts {
    pub index: usize,
    pub senders: ShardSenders,
    pub replicas: Rc<ReplicaManager>,
    pub groups: Rc<GroupCoordinators>,
    pub transactions: Rc<TransactionCoordinators>,
    pub disk_engine: Engine,
}

impl Broker {
    pub fn new(shared: Arc<NodeShared>, controller: ControllerHandle, shard: ShardParts) -> Rc<Broker> {
        Rc::new(Broker {
            peers: Peers::new(&shared),
            shard_callers: ShardCallers::new(&shared),
            liveness: Liveness::default(),
            disk_engine: shard.disk_engine,
            router: Router::new(shard, controller.clone()),
            snapshot: ShardSnapshot::new(controller.clone()),
            producer_ids_issued: Cell::new(0),
            shared,
            controller,
        })
    }

    pub fn node_id(&self) -> NodeId {
        self.shared.config.node.node_id
    }

    pub fn cluster_id(&self) -> ClusterId {
        self.shared.cluster
    }

    /// What Kafka's clients are shown as the cluster's id.
    pub fn cluster_name(&self) -> &abreast_config::ClusterName {
        &self.shared.config.node.cluster_id
    }

    pub fn image(&self) -> Arc<Image> {
        self.snapshot.image()
    }

    /// For the node's own work that acts for no client.
    pub fn controller(&self) -> &ControllerHandle {
        &self.controller
    }

    pub fn active_controller(&self) -> Option<NodeId> {
        self.snapshot.active_node()
    }

    pub fn shard_count(&self) -> usize {
        self.router.senders.count()
    }

    /// Which of this node's shards holds the partition, if this node holds it.
    pub fn shard_of(&self, id: PartitionId) -> usize {
        self.router.senders.shard_of(id)
    }

    /// Starts `work` as a task on the thread of one of this node's shards.
    pub fn spawn_on_shard(&self, shard: usize, work: impl AsyncFnOnce(Rc<Broker>) + Send + 'static) {
        self.router.outbox.spawn(shard, work);
    }

    /// Waits until the disks of the partitions' shards have written enough of what is queued to take more.
    pub async fn wait_for_write_capacity(&self, partitions: impl IntoIterator<Item = PartitionId>) {
        self.router.wait_for_write_capacity(partitions).await;
    }

    /// Waits briefly for metadata that lists an active broker, so that a client is not told of an empty cluster.
    pub async fn first_image(&self) -> Result<Arc<Image>, Refusal> {
        self.wait_for_image(FIRST_IMAGE_TIMEOUT, |image| image.nodes.values().any(|node| node.is_active())).await
    }

    /// The metadata once `is_ready` is true of it, or as it is after `max_wait`. Fails if the node still has none.
    pub(crate) async fn wait_for_image(
        &self,
        max_wait: Duration,
        mut is_ready: impl FnMut(&Image) -> bool,
    ) -> Result<Arc<Image>, Refusal> {
        let mut view = self.controller.view.clone();
        let _ = timeout(limit_wait(max_wait), view.wait_for(|view: &MetadataView| is_ready(&view.image))).await;
        let message = || format!("node {} has not yet reached a controller", self.node_id());
        Some(self.image())
            .filter(|image| image.version > 0)
            .ok_or_else(|| Refusal::new(ErrorCode::NotController, message()))
    }
}
