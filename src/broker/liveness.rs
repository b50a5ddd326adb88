//! Checks that a leader is alive before a Kafka client is told of it.
//!
//! When a leader's process dies, its clients ask another node for metadata within a millisecond, long before the
//! controller has noticed. If they are told the dead leader again, they wait for up to a second before they ask again.
//! So an answer waits until each leader in it has answered a ping, or has been replaced.
//!
//! The first shard pings for the whole node, and requests that wait at the same time share one ping.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use abreast_record::{NodeEpoch, NodeId};
use futures_util::future::join_all;
use tokio::sync::{Mutex, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until, timeout};

use super::Broker;
use crate::metadata::{FeatureLevel, NodeInfo};

/// The longest that an answer waits. This covers a failover that needs a new controller too.
const MAX_HOLD: Duration = Duration::from_millis(1000);
/// However many clients ask, a node is not pinged more often than this.
const MIN_PING_INTERVAL: Duration = Duration::from_millis(5);

/// What this node knows about whether other nodes are alive. Only the first shard uses its copy.
#[derive(Default)]
pub(super) struct Liveness(RefCell<BTreeMap<NodeId, Rc<PeerLiveness>>>);

/// What is known about one process of another node.
struct PeerLiveness {
    epoch: NodeEpoch,
    /// When the latest ping was sent. The lock is held until that ping has an outcome.
    last_ping: Mutex<Option<Instant>>,
    /// The node has not answered, and the controller has not fenced it. Perhaps only this node cannot reach it, or there
    /// is no controller. Answers do not wait for such a node until it has answered again.
    is_unreachable: Cell<bool>,
}

impl Liveness {
    fn of(&self, node: &NodeInfo) -> Rc<PeerLiveness> {
        let mut peers = self.0.borrow_mut();
        if let Some(known) = peers.get(&node.id).filter(|known| known.epoch == node.epoch) {
            return known.clone();
        }
        let new =
            Rc::new(PeerLiveness { epoch: node.epoch, last_ping: Mutex::default(), is_unreachable: false.into() });
        peers.insert(node.id, new.clone());
        new
    }
}

impl Broker {
    /// Waits until each of these nodes has shown that it is alive, or is no longer active in this node's metadata. The
    /// wait ends after [`MAX_HOLD`] in any case. Read the metadata again afterwards.
    pub async fn check_leaders(&self, mut leaders: BTreeSet<NodeId>) {
        leaders.remove(&self.node_id());
        // A node of the first release has no request that could serve as a ping.
        if leaders.is_empty() || self.image().level < FeatureLevel(2) {
            return;
        }
        let asked = Instant::now();
        let (done, checked) = oneshot::channel::<()>();
        self.spawn_on_shard(0, async move |broker| {
            let image = broker.image();
            let nodes = leaders.iter().filter_map(|id| image.nodes.get(id));
            join_all(nodes.map(|node| broker.check_leader(node, asked))).await;
            drop(done);
        });
        let _ = timeout(MAX_HOLD, checked).await;
    }

    /// Whether the broker stopped being active less than `period` ago.
    pub fn was_active_within(&self, node: NodeId, period: Duration) -> bool {
        self.controller.view.borrow().inactive_since.get(&node).is_some_and(|since| since.elapsed() < period)
    }

    /// Pings the node, unless a ping that was sent after `asked` has an outcome, or the node is unreachable.
    async fn check_leader(self: &Rc<Self>, node: &NodeInfo, asked: Instant) {
        let peer = self.liveness.of(node);
        let mut last_ping = peer.last_ping.lock().await;
        if *last_ping >= Some(asked) || peer.is_unreachable.get() {
            return;
        }
        if let Some(due) = last_ping.map(|last| last + MIN_PING_INTERVAL).filter(|&due| due > Instant::now()) {
            sleep_until(due).await;
        }
        *last_ping = Some(Instant::now());
        if !self.answers_or_is_replaced(node).await {
            peer.is_unreachable.set(true);
            let (broker, node, peer) = (self.clone(), node.clone(), peer.clone());
            spawn_local(async move {
                while !broker.answers_or_is_replaced(&node).await {}
                peer.is_unreachable.set(false);
            });
        }
    }

    /// Gives up after [`MAX_HOLD`].
    async fn answers_or_is_replaced(&self, node: &NodeInfo) -> bool {
        let mut view = self.controller.view.clone();
        let is_replaced = view.wait_for(|view| {
            view.image.nodes.get(&node.id).is_none_or(|current| current.epoch != node.epoch || !current.is_active())
        });
        let is_settled = async {
            tokio::select! {
                biased;
                _ = is_replaced => {}
                true = self.peers.ping(node) => {}
            }
        };
        timeout(MAX_HOLD, is_settled).await.is_ok()
    }
}
