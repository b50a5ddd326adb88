//! The replica actor, which drives the replication rules over a log, and the links between replicas.

mod actor;
mod cleaning;
mod consumers;
mod downstream;
mod intake;
mod room;
mod upstream;

use std::cell::RefCell;
use std::rc::Rc;

use abreast_net::Refusal;
use abreast_record::{NodeId, PartitionId};
use abreast_storage::Store;
use actix::Addr;
pub use actor::{Dormant, Input, ReplicaActor, Setup};
pub use cleaning::clean;
pub use consumers::{Fetch, Fetched};
pub use downstream::Downstreams;
pub use intake::check_batch;
pub use room::Room;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;
pub use upstream::Upstreams;

use crate::replication::{ReplicaRequest, Surroundings};

/// Takes the outcome of a request back to whichever protocol it came by.
pub type Reply<T> = Box<dyn FnOnce(Result<T, Refusal>) + Send>;

/// What the replicas of one shard share.
pub struct Neighbours {
    pub me: NodeId,
    pub store: Rc<Store>,
    pub replicas: RefCell<FxHashMap<PartitionId, Addr<ReplicaActor>>>,
    pub upstreams: Upstreams,
    pub downstreams: Downstreams,
    pub surroundings: Rc<Surroundings>,
    /// What does not fit is dropped, and the replica repeats it.
    pub controller: mpsc::Sender<(PartitionId, ReplicaRequest)>,
}

impl Neighbours {
    /// Gives the input back if this shard holds no such replica.
    pub fn tell(&self, id: PartitionId, input: Input) -> Option<Input> {
        let replicas = self.replicas.borrow();
        let Some(replica) = replicas.get(&id) else { return Some(input) };
        replica.do_send(input);
        None
    }
}
