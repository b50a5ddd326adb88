//! What a node's other threads hold of its session with the controller.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::rpc::Caller;
use abreast_net::{ErrorCode, NetError};
use abreast_record::{NodeEpoch, NodeId, PartitionId};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::controller::Image;
use crate::replication::{ReplicaRequest, Surroundings};

pub(super) const RETRY: Duration = Duration::from_millis(50);
const SHARD_PULSE: Duration = Duration::from_millis(250);
/// A node with a shard that has not run for this long lets its session lapse, so that its partitions move.
const SHARD_HUNG: Duration = Duration::from_secs(3);

/// The node's copy of the metadata.
#[derive(Clone, Default)]
pub(super) struct View {
    pub image: Arc<Image>,
    /// Set once the image shows this process's registration. Until then it may speak of the process before.
    pub epoch: Option<NodeEpoch>,
}

impl View {
    /// This very process has registered, and is active.
    pub fn is_serving(&self, me: NodeId) -> bool {
        self.epoch.is_some() && self.image.is_active(me)
    }
}

#[derive(Clone)]
pub(super) struct ActiveController {
    pub contact: super::contacts::Contact,
    pub term: u64,
    pub caller: Caller,
}

/// The shards' way to the controller.
#[derive(Clone)]
pub(super) struct ControlHandle {
    pub view: watch::Receiver<View>,
    pub active: watch::Receiver<Option<ActiveController>>,
    /// `None` on a node without the controller role.
    pub voting: watch::Receiver<Option<bool>>,
    pub requests: mpsc::Sender<(PartitionId, ReplicaRequest)>,
    /// When each shard last ran.
    pub shard_pulses: watch::Sender<BTreeMap<usize, Instant>>,
}

impl ControlHandle {
    pub fn active_node(&self) -> Option<NodeId> {
        self.active.borrow().as_ref().map(|active| active.contact.0)
    }

    /// Runs on a shard, to show that the shard does, and to tell its replicas whether the controller is in reach.
    pub async fn attend_shard(mut self, index: usize, surroundings: Rc<Surroundings>) {
        loop {
            self.shard_pulses.send_modify(|pulses| _ = pulses.insert(index, Instant::now()));
            surroundings.set_controller_lost(self.active.borrow_and_update().is_none());
            if let Ok(Err(_)) = timeout(SHARD_PULSE, self.active.changed()).await {
                return;
            }
        }
    }

    pub fn has_hung_shard(&self) -> bool {
        self.shard_pulses.borrow().values().any(|pulse| pulse.elapsed() > SHARD_HUNG)
    }

    /// Repeats a call, which must bear repeating, until an active controller answers it.
    pub async fn call<T>(&self, call: impl AsyncFn(&Caller) -> Result<T, NetError>) -> Result<T, NetError> {
        let mut active = self.active.clone();
        loop {
            let current = active.borrow_and_update().clone();
            let attempt = async {
                let Some(controller) = current else { return std::future::pending().await };
                match call(&controller.caller).await {
                    Err(NetError::Lost(_)) => {}
                    Err(NetError::Refused(refusal)) if refusal.code() == ErrorCode::NotController => {}
                    // The heartbeats meet this too, and stop the node.
                    Err(NetError::Refused(refusal)) if refusal.code() == ErrorCode::BrokerIdNotRegistered => {}
                    outcome => return Some(outcome),
                }
                sleep(RETRY).await;
                None
            };
            tokio::select! {
                outcome = attempt => if let Some(outcome) = outcome { return outcome },
                changed = active.changed() => changed.map_err(|_| NetError::lost("the node is stopping"))?,
            }
        }
    }
}
