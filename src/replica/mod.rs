//! The replica actor, which drives the replication rules over a log, and the links between replicas.

mod actor;
mod asked;
mod cleaning;
mod consumers;
mod downstream;
mod intake;
mod meters;
mod room;
mod throttle;
mod upstream;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use abreast_record::{NodeId, PartitionId};
use abreast_storage::Store;
use actix::Addr;
pub use actor::{Dormant, Input, ReplicaActor, Setup, Standing};
pub use asked::{Asked, Reply};
pub use cleaning::clean;
pub use consumers::{Fetch, Fetched, Looked, Place};
pub use downstream::Downstreams;
pub use intake::check_batch;
pub use meters::{BOUNDS_MICROS, Counter, Meters, Readings, Spread};
pub use room::Room;
use rustc_hash::FxHashMap;
pub use throttle::Throttles;
use tokio::sync::mpsc;
pub use upstream::Upstreams;

use crate::replication::{ReplicaRequest, Surroundings};

/// What the replicas of one shard share.
pub struct Neighbours {
    pub me: NodeId,
    pub store: Rc<Store>,
    pub replicas: RefCell<FxHashMap<PartitionId, Addr<ReplicaActor>>>,
    pub upstreams: Upstreams,
    pub downstreams: Downstreams,
    pub surroundings: Rc<Surroundings>,
    pub meters: Arc<Meters>,
    pub throttles: Arc<Throttles>,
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
