//! One shard's side of all its clients: the metadata, and the way to each replica. It checks nobody's rights, so
//! whatever a client asks goes through a [`Visit`](super::Visit).

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::hello::Claim;
use abreast_net::{ErrorCode, NetError, Refusal};
use abreast_record::{NodeId, PartitionId};
use abreast_storage::disk::Engine;
use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Commons;
use super::control::{ControlHandle, View};
use super::siblings::Siblings;
use crate::controller::Image;
use crate::groups::Coordinators;
use crate::kafka::Memory;
use crate::replica::{Input, Neighbours, Standing};

/// No request waits longer, whatever it asks for.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const START_MILLIS: u32 = 5000;
/// Other work gets its turn after this many replicas have been asked how they stand.
const ASKED_AT_ONCE: usize = 256;

pub(crate) struct Clients {
    pub commons: Arc<Commons>,
    pub claim: Claim,
    pub kafka_memory: Rc<Memory>,
    pub(super) control: ControlHandle,
    pub(super) groups: Rc<Coordinators>,
    pub(super) siblings: Siblings,
    pub(super) neighbours: Rc<Neighbours>,
    pub(super) engine: Engine,
    pub(super) shard: usize,
    pub(super) producers_granted: Cell<u32>,
}

pub(crate) fn wait(millis: u32) -> Duration {
    Duration::from_millis(millis.into()).min(LONGEST_WAIT)
}

pub(super) fn refusal(error: NetError) -> Refusal {
    match error {
        NetError::Refused(refusal) => refusal,
        NetError::Lost(_) => Refusal::new(ErrorCode::NotController, error),
        _ => Refusal::new(ErrorCode::InvalidRequest, error),
    }
}

impl Clients {
    pub(super) fn new(
        commons: Arc<Commons>,
        neighbours: Rc<Neighbours>,
        control: ControlHandle,
        engine: Engine,
        (shard, siblings): (usize, Siblings),
    ) -> Rc<Clients> {
        Rc::new(Clients {
            claim: neighbours.upstreams.claim.get(),
            kafka_memory: Memory::new(commons.config.node.kafka_memory_bytes / siblings.len()),
            groups: Coordinators::new(neighbours.clone()),
            producers_granted: Cell::new(0),
            commons,
            control,
            siblings,
            neighbours,
            engine,
            shard,
        })
    }

    pub fn image(&self) -> Arc<Image> {
        self.control.view.borrow().image.clone()
    }

    pub fn active_controller(&self) -> Option<NodeId> {
        self.control.active_node()
    }

    /// The node's view once `ready` holds of it, or as it is when the wait is over.
    pub(super) async fn view_when(&self, max_wait: u32, ready: impl FnMut(&View) -> bool) -> Result<View, Refusal> {
        let mut view = self.control.view.clone();
        let _ = timeout(wait(max_wait), view.wait_for(ready)).await;
        let starting = || {
            Refusal::new(ErrorCode::NotController, format!("node {} has not yet reached a controller", self.claim.node))
        };
        Some(view.borrow().clone()).filter(|view| view.image.version > 0).ok_or_else(starting)
    }

    /// Metadata that lists a node, once there is some.
    pub async fn first_image(&self) -> Result<Arc<Image>, Refusal> {
        let lists_a_node = |view: &View| view.image.nodes.values().any(|node| node.is_active());
        Ok(self.view_when(START_MILLIS, lists_a_node).await?.image)
    }

    pub(super) fn not_held(&self, id: PartitionId) -> Refusal {
        let image = self.image();
        if id.topic <= image.last_topic && !image.topics.contains_key(&id.topic) {
            return Refusal::new(ErrorCode::UnknownTopicOrPartition, "the topic has been deleted");
        }
        Refusal::new(ErrorCode::NotLeaderOrFollower, format!("node {} does not hold the partition", self.claim.node))
    }

    /// Passes an input to a replica, on whichever shard that is.
    pub(super) fn tell(&self, id: PartitionId, input: Input) {
        if self.shard_of(id) != self.shard {
            self.run_on(self.shard_of(id), move |clients| clients.tell(id, input));
        } else if let Some(input) = self.neighbours.tell(id, input) {
            input.refuse(self.not_held(id));
        }
    }

    /// Waits until the disk of the partition's shard has caught up enough to take more.
    pub async fn disk_room(&self, id: PartitionId) {
        if self.shard_of(id) == self.shard {
            return self.neighbours.store.wait_for_write_capacity().await;
        }
        let (done, has_room) = oneshot::channel();
        self.spawn_on(self.shard_of(id), async |clients| {
            clients.neighbours.store.wait_for_write_capacity().await;
            let _ = done.send(());
        });
        let _ = has_room.await;
    }

    /// Of those that this shard holds.
    pub(super) async fn standings(&self, partitions: &[PartitionId]) -> Vec<Standing> {
        let mut found = Vec::new();
        for some in partitions.chunks(ASKED_AT_ONCE) {
            let asked = some.iter().map(|&id| {
                let (reply, standing) = oneshot::channel();
                self.neighbours.tell(id, Input::Describe(reply));
                standing
            });
            found.extend(join_all(asked).await.into_iter().flatten());
        }
        found
    }
}
