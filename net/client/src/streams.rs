//! Connections to shards, and request streams on them, each opened when first needed.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use abreast_net::NetError;
use abreast_net::hello::{self, Purpose};
use abreast_net::quic::Dialer;
use abreast_net::rpc::{Caller, Request};
use abreast_net::scram::Password;
use abreast_record::NodeEpoch;
use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;

use crate::cluster::deadline_in;
use crate::error::from_net;
use crate::{Error, ErrorKind};

const OPEN_TIMEOUT: Duration = Duration::from_secs(3);

/// No code here panics while it holds a lock, and none leaves the data half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One shard of one process. A restarted node has a new epoch, so no connection to its predecessor is used for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    pub address: Arc<str>,
    /// `None` for a bootstrap address.
    pub epoch: Option<NodeEpoch>,
}

type Slot<T> = Arc<tokio::sync::Mutex<Option<T>>>;

struct Slots<T>(Mutex<FxHashMap<Target, Slot<T>>>);

impl<T> Slots<T> {
    fn get(&self, target: &Target) -> Slot<T> {
        let mut slots = lock(&self.0);
        if !slots.contains_key(target) {
            slots.retain(|old, _| old.address != target.address || old.epoch > target.epoch);
        }
        slots.entry(target.clone()).or_default().clone()
    }
}

pub(crate) struct Connections {
    pub dialer: Dialer,
    password: Option<Arc<Password>>,
    slots: Slots<quinn::Connection>,
}

impl Connections {
    pub fn new(dialer: Dialer, password: Option<Arc<Password>>) -> Arc<Connections> {
        Arc::new(Connections { dialer, password, slots: Slots(Mutex::default()) })
    }

    async fn open_stream(&self, target: &Target) -> Result<hello::Stream, NetError> {
        let slot = self.slots.get(target);
        let mut slot = slot.lock().await;
        // It is put back only if it answers.
        let connection = match slot.take().filter(|connection| connection.close_reason().is_none()) {
            Some(connection) => connection,
            None => {
                let connection = self.dialer.connect(&target.address, None).await?;
                if let Some(password) = &self.password {
                    hello::log_in(&connection, password).await?;
                }
                connection
            }
        };
        let (stream, _) = hello::open(&connection, Purpose::Requests, None).await?;
        *slot = Some(connection);
        Ok(stream)
    }
}

/// One user's streams. Each producer and consumer has its own, so that none holds another back.
pub(crate) struct Streams {
    connections: Arc<Connections>,
    room: Option<Arc<Semaphore>>,
    slots: Slots<Caller>,
}

impl Streams {
    /// With `room`, replies are read only while it has permits.
    pub fn new(connections: Arc<Connections>, room: Option<Arc<Semaphore>>) -> Streams {
        Streams { connections, room, slots: Slots(Mutex::default()) }
    }

    pub async fn get(&self, target: &Target) -> Result<Caller, Error> {
        let slot = self.slots.get(target);
        let open = async {
            let mut slot = slot.lock().await;
            if let Some(caller) = slot.as_ref().filter(|caller| !caller.is_closed()) {
                return Ok(caller.clone());
            }
            let stream = self.connections.open_stream(target).await?;
            Ok(slot.insert(Caller::spawn_paced(stream, self.room.clone())).clone())
        };
        let silent = |_| Err(NetError::lost(format!("no answer from UDP {}", target.address)));
        tokio::time::timeout(OPEN_TIMEOUT, open).await.unwrap_or_else(silent).map_err(from_net)
    }

    /// One try, at one shard.
    pub async fn call<R: Request>(&self, target: &Target, request: &R, patience: Duration) -> Result<R::Reply, Error> {
        let asking = async { self.get(target).await?.call(request).await.map_err(from_net) };
        let silent = |_| Err(Error::new(ErrorKind::TimedOut, format!("{} did not answer", target.address)));
        tokio::time::timeout_at(deadline_in(patience), asking).await.unwrap_or_else(silent)
    }

    pub fn open_ones(&self) -> Vec<Caller> {
        lock(&self.slots.0).values().filter_map(|slot| slot.try_lock().ok()?.clone()).collect()
    }
}
