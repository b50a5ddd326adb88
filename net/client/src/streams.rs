//! Request streams to shards, each opened when first needed.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use abreast_net::api::NodeMetadata;
use abreast_net::frame::{Message, OutgoingFrame};
use abreast_net::quotas::{DEFAULT_CLIENT_ID, SetClientId};
use abreast_net::rpc::{Caller, Request};
use abreast_record::{NodeEpoch, NodeId};
use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;

use crate::cluster::deadline_in;
use crate::connections::Connections;
use crate::error::from_net;
use crate::{Error, ErrorKind};

const OPEN_TIMEOUT: Duration = Duration::from_secs(3);

/// Locks a mutex, and ignores poisoning. That is safe, because no code in this crate panics while it holds a lock or
/// leaves the data half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The address of one shard of one node process. A restarted node has a new epoch, so connections to its previous
/// process are not reused.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    /// The shard's UDP address.
    pub address: Arc<str>,
    /// The address of the node's first shard, which is also the node's TCP address.
    pub node_address: Arc<str>,
    pub shard: u16,
    /// `None` for a bootstrap address.
    pub node: Option<NodeId>,
    /// `None` for a bootstrap address.
    epoch: Option<NodeEpoch>,
}

impl Target {
    pub fn bootstrap(address: String) -> Target {
        let address: Arc<str> = address.into();
        Target { node_address: address.clone(), address, shard: 0, node: None, epoch: None }
    }

    pub fn shard_of(node: &NodeMetadata, shard: u16) -> Option<Target> {
        let address_of = |shard: u16| Some(node.shards.get(usize::from(shard))?.as_str().into());
        Some(Target {
            address: address_of(shard)?,
            node_address: address_of(0)?,
            shard,
            node: Some(node.id),
            epoch: Some(node.epoch),
        })
    }
}

/// A connection or stream that may not be open yet. The lock is held while it is opened, so that it is opened only
/// once.
type Slot<T> = Arc<tokio::sync::Mutex<Option<T>>>;

/// One [`Slot`] for each target. A new target replaces the targets that have the same address and shard, and an older epoch.
pub(crate) struct Slots<T>(Mutex<FxHashMap<Target, Slot<T>>>);

impl<T> Slots<T> {
    pub fn new() -> Slots<T> {
        Slots(Mutex::default())
    }

    pub fn get(&self, target: &Target) -> Slot<T> {
        let mut slots = lock(&self.0);
        if !slots.contains_key(target) {
            slots.retain(|old, _| {
                old.address != target.address || old.shard != target.shard || old.epoch > target.epoch
            });
        }
        slots.entry(target.clone()).or_default().clone()
    }
}

/// A set of request streams, one for each shard. Each producer and consumer has its own set, so that they cannot block
/// each other.
pub(crate) struct Streams {
    connections: Arc<Connections>,
    read_budget: Option<Arc<Semaphore>>,
    slots: Slots<Caller>,
}

impl Streams {
    /// If `read_budget` is given, replies are read only while it has permits.
    pub fn new(connections: Arc<Connections>, read_budget: Option<Arc<Semaphore>>) -> Streams {
        Streams { connections, read_budget, slots: Slots::new() }
    }

    pub async fn get(&self, target: &Target) -> Result<Caller, Error> {
        let slot = self.slots.get(target);
        if let Some(caller) = slot.try_lock().ok().and_then(|slot| slot.clone()).filter(|caller| !caller.is_closed()) {
            return Ok(caller);
        }
        // A slow name server must not use up the time that the node has to answer. If the lookup fails, so does the attempt
        // to connect.
        let _ = abreast_net::dns::resolve(&target.address).await;
        let open = async {
            let mut slot = slot.lock().await;
            if let Some(caller) = slot.as_ref().filter(|caller| !caller.is_closed()) {
                return Ok(caller.clone());
            }
            let stream = self.connections.open_stream(target).await?;
            let caller = Caller::spawn_with_backpressure(stream, self.read_budget.clone());
            // A node of the first release has no quotas, and does not know this request.
            if self.connections.client_id != DEFAULT_CLIENT_ID && caller.version() >= SetClientId::SINCE {
                // The reply is not awaited, because it would wait for the read budget, or for the default id's quota.
                drop(caller.send_one_way(OutgoingFrame::of(&SetClientId(self.connections.client_id.clone()))));
            }
            Ok(slot.insert(caller).clone())
        };
        let timed_out = |_| Err(self.connections.no_answer_from(target));
        tokio::time::timeout(OPEN_TIMEOUT, open).await.unwrap_or_else(timed_out).map_err(from_net)
    }

    /// Sends a request to one shard, with no retry.
    pub async fn call<R: Request>(&self, target: &Target, request: &R, timeout: Duration) -> Result<R::Reply, Error> {
        let attempt = async { self.get(target).await?.call(request).await.map_err(from_net) };
        let timed_out = |_| Err(Error::new(ErrorKind::TimedOut, format!("{} did not answer", target.address)));
        tokio::time::timeout_at(deadline_in(timeout), attempt).await.unwrap_or_else(timed_out)
    }

    pub fn open_callers(&self) -> Vec<Caller> {
        lock(&self.slots.0).values().filter_map(|slot| slot.try_lock().ok()?.clone()).collect()
    }
}
