//! The replicas of one shard, and what they share.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_config::ReplicationTransport;
use abreast_net::Dialer;
use abreast_net::hello::{NodeIdentity, Purpose, Stream};
use abreast_record::{NodeId, PartitionId};
use abreast_storage::Store;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::actor::LinkEvent;
use super::follower_link::FollowerLinks;
use super::leader_link::LeaderLinks;
use super::{MirroredWrites, PendingVerification, ReplicaHandle, Throttles, VerificationQueue};
use crate::controller::client::ControllerHandle;
use crate::metrics::ShardMetrics;
use crate::replication::ShardHealth;

const REPORT_INTERVAL: Duration = Duration::from_millis(250);
const PAUSE_CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// Finds a shard's replicas by partition. It owns their handles, the shard's replication links and its store of logs.
///
/// Each shard has one, which stays on the shard's thread. A [`ReplicaLifecycle`](super::ReplicaLifecycle) adds and
/// removes the replicas.
pub struct ReplicaManager {
    pub node: NodeId,
    pub metrics: ShardMetrics,
    pub mirrored_writes: MirroredWrites,
    /// Paces the mirror beside producers. The store's scheduler would take the mirror's own replication for live writes.
    pub mirror_scheduler: abreast_storage::BackgroundScheduler,
    pub(super) store: Rc<Store>,
    pub(super) replicas: RefCell<FxHashMap<PartitionId, ReplicaHandle>>,
    pub(super) follower_links: FollowerLinks,
    pub(super) leader_links: LeaderLinks,
    pub(super) shard_health: Rc<ShardHealth>,
    /// Whether the task of [`watch_for_pauses`](Self::watch_for_pauses) runs.
    is_watching_for_pauses: Cell<bool>,
    pub(super) throttles: Arc<Throttles>,
    pub(super) controller: ControllerHandle,
    pub(super) verifications: mpsc::UnboundedSender<PendingVerification>,
}

impl ReplicaManager {
    /// The shard's followers connect to their leaders through `dialer`, and present `identity`.
    pub fn new(
        identity: NodeIdentity,
        dialer: Dialer,
        transport: ReplicationTransport,
        store: Rc<Store>,
        metrics: ShardMetrics,
        throttles: Arc<Throttles>,
        controller: ControllerHandle,
    ) -> (Rc<ReplicaManager>, VerificationQueue) {
        let (verifications, queue) = mpsc::unbounded_channel();
        let manager = Rc::new(ReplicaManager {
            node: identity.node,
            metrics,
            mirrored_writes: MirroredWrites::default(),
            mirror_scheduler: Default::default(),
            store,
            replicas: RefCell::default(),
            follower_links: FollowerLinks::new(dialer, transport == ReplicationTransport::Tcp, identity),
            leader_links: LeaderLinks::default(),
            shard_health: Rc::default(),
            is_watching_for_pauses: Cell::new(false),
            throttles,
            controller,
            verifications,
        });
        (manager, queue)
    }

    /// `None` if this shard holds no replica of the partition.
    pub fn replica(&self, id: PartitionId) -> Option<ReplicaHandle> {
        self.replicas.borrow().get(&id).cloned()
    }

    /// Does nothing if this shard holds no replica of the partition.
    pub(super) fn on_link(&self, id: PartitionId, event: LinkEvent) {
        if let Some(replica) = self.replicas.borrow().get(&id) {
            replica.on_link(event);
        }
    }

    /// Waits until the shard's disk has written enough of what is queued to take more.
    pub async fn wait_for_write_capacity(&self) {
        self.store.wait_for_write_capacity().await;
    }

    /// Call this for each write from a producer. It measures how late a short timer fires, so that the shard knows when it
    /// is short of CPU time. An idle shard has no such timer.
    pub(super) fn watch_for_pauses(self: &Rc<Self>) {
        if self.is_watching_for_pauses.replace(true) {
            return;
        }
        let manager = self.clone();
        tokio::task::spawn_local(async move {
            while manager.store.background.has_live_writes() || manager.shard_health.is_starved() {
                let due = Instant::now() + PAUSE_CHECK_INTERVAL;
                tokio::time::sleep_until(due.into()).await;
                manager.shard_health.on_timer_delay(Instant::now(), due.elapsed());
            }
            manager.is_watching_for_pauses.set(false);
        });
    }

    /// Serves one stream from a follower on another node, until that stream ends.
    pub async fn serve_follower(&self, stream: Stream, purpose: Purpose, follower: NodeIdentity) {
        self.leader_links.serve(self, stream, purpose, follower).await;
    }

    pub async fn close_links(&self) {
        self.follower_links.close().await;
    }

    /// Runs for the life of the shard. It shows the node that the shard is not hung, passes on the shard's metrics, and
    /// lets the replicas know whether a controller can be reached.
    pub async fn run_reporting(self: Rc<Self>, shard: usize) {
        let mut controller = self.controller.clone();
        loop {
            controller.report_shard_running(shard, self.store.is_full());
            self.metrics.flush();
            self.shard_health.set_controller_lost(controller.active_node().is_none());
            if let Ok(Err(_)) = timeout(REPORT_INTERVAL, controller.active_node_changed()).await {
                return;
            }
        }
    }
}
