//! The follower's end of a replication link. A link lasts while some replica uses it, and reconnects by itself.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::{Rc, Weak};
use std::time::Duration;

use abreast_net::NetError;
use abreast_net::frame::{self, FrameReader, OutgoingFrame};
use abreast_net::hello::{self, NodeIdentity, Purpose, Stream};
use abreast_net::peer::{FollowerEntry, FromFollower, FromLeader, LeaderEntry};
use abreast_net::quic::Dialer;
use abreast_record::{BatchHeader, NodeEpoch, NodeId, PartitionId};
use abreast_storage::Batch;
use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{Mutex, Notify};

use super::ReplicaManager;
use super::actor::LinkEvent;
use super::link_frames::next_known_frame;
use crate::metadata::{NodeInfo, Nodes};
use crate::replication::{Backoff, KEEP_ALIVE_INTERVAL, Lane, Route};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_millis(500);

/// The connection to one shard of one process, which all lanes share.
type SharedConnection = Mutex<Option<quinn::Connection>>;

struct Link {
    route: Route,
    address: String,
    connection: Rc<SharedConnection>,
    users: RefCell<FxHashSet<PartitionId>>,
    connected: Cell<bool>,
    queue: RefCell<Vec<FollowerEntry>>,
    wake: Notify,
}

pub(super) struct FollowerLinks {
    dialer: Dialer,
    /// Its epoch is set when the node has registered, before any replica starts.
    pub identity: Cell<NodeIdentity>,
    links: RefCell<FxHashMap<(Route, usize), Rc<Link>>>,
    connections: RefCell<FxHashMap<(NodeId, NodeEpoch, usize), Weak<SharedConnection>>>,
}

/// One replica's use of a link.
pub(super) struct FollowerLink {
    link: Rc<Link>,
    partition: PartitionId,
}

impl FollowerLink {
    pub fn route(&self) -> Route {
        self.link.route
    }

    /// While the link is down this does nothing. Its users fetch afresh when it opens.
    pub fn send(&self, entry: FollowerEntry) {
        if self.link.connected.get() {
            self.link.queue.borrow_mut().push(entry);
            self.link.wake.notify_one();
        }
    }
}

impl Drop for FollowerLink {
    fn drop(&mut self) {
        self.link.users.borrow_mut().remove(&self.partition);
    }
}

impl FollowerLinks {
    pub fn new(dialer: Dialer, identity: NodeIdentity) -> FollowerLinks {
        FollowerLinks {
            dialer,
            identity: Cell::new(identity),
            links: RefCell::default(),
            connections: RefCell::default(),
        }
    }

    pub async fn close(&self) {
        self.dialer.close().await;
    }

    pub(super) fn join(
        &self,
        manager: &Rc<ReplicaManager>,
        route: Route,
        partition: PartitionId,
        nodes: &Nodes,
    ) -> Option<FollowerLink> {
        let shards = &nodes.get(&route.leader)?.shards;
        let shard = NodeInfo::shard_of(partition, shards.len());
        let address = shards.get(shard)?;
        let mut links = self.links.borrow_mut();
        let link = links.entry((route, shard)).or_insert_with(|| {
            let (mut connections, key) = (self.connections.borrow_mut(), (route.leader, route.epoch, shard));
            connections.retain(|_, connection| connection.strong_count() > 0);
            let connection = connections.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            connections.insert(key, Rc::downgrade(&connection));
            let (users, connected, queue, wake) = Default::default();
            let link = Rc::new(Link { route, address: address.clone(), connection, users, connected, queue, wake });
            tokio::task::spawn_local(link.clone().keep_up(manager.clone(), shard));
            link
        });
        link.users.borrow_mut().insert(partition);
        Some(FollowerLink { link: link.clone(), partition })
    }
}

impl Link {
    async fn keep_up(self: Rc<Self>, manager: Rc<ReplicaManager>, shard: usize) {
        let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
        while !self.users.borrow().is_empty() {
            let opened = tokio::time::timeout(CONNECT_TIMEOUT, self.open(&manager.follower_links)).await;
            let error = match opened.unwrap_or_else(|_| Err(NetError::lost("no answer"))) {
                Ok(stream) => {
                    backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
                    let Err(error) = self.carry(&manager, stream).await;
                    error
                }
                Err(error) => {
                    // Only if nobody is connecting right now.
                    drop(self.connection.try_lock().map(|mut connection| connection.take()));
                    error
                }
            };
            let delay = backoff.next_delay();
            let leader = self.route.leader;
            match error {
                NetError::Lost(_) => tracing::debug!(peer = leader.0, "the link to node {leader} is down: {error}"),
                _ if delay < LONGEST_RETRY => {
                    tracing::warn!(peer = leader.0, "cannot replicate from node {leader}: {error}")
                }
                _ => {}
            }
            tokio::time::sleep(delay).await;
        }
        manager.follower_links.links.borrow_mut().remove(&(self.route, shard));
    }

    async fn open(&self, follower_links: &FollowerLinks) -> Result<Stream, NetError> {
        let connection = {
            let mut shared = self.connection.lock().await;
            match shared.as_ref().filter(|connection| connection.close_reason().is_none()) {
                Some(connection) => connection.clone(),
                None => {
                    shared.insert(follower_links.dialer.connect(&self.address, Some(self.route.leader)).await?).clone()
                }
            }
        };
        let purpose = match self.route.lane {
            Lane::InSync => Purpose::Replication,
            Lane::CatchUp => Purpose::CatchUp,
            Lane::Move => Purpose::Move,
        };
        Ok(hello::open(&connection, purpose, Some(follower_links.identity.get())).await?.0)
    }

    async fn carry(&self, manager: &ReplicaManager, mut stream: Stream) -> Result<Infallible, NetError> {
        self.connected.set(true);
        self.users.borrow().iter().for_each(|&partition| manager.on_link(partition, LinkEvent::Opened(self.route)));
        let failed = tokio::select! {
            failed = read(manager, self.route, &mut stream.frames) => failed,
            failed = self.write(&mut stream.send) => failed,
        };
        self.connected.set(false);
        self.queue.borrow_mut().clear();
        failed
    }

    async fn write(&self, send: &mut quinn::SendStream) -> Result<Infallible, NetError> {
        let mut keep_alive = tokio::time::interval(KEEP_ALIVE_INTERVAL);
        keep_alive.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        while !self.users.borrow().is_empty() {
            tokio::select! {
                _ = keep_alive.tick() => {}
                () = self.wake.notified() => {}
            }
            frame::write(send, [OutgoingFrame::of(&FromFollower(self.queue.take()))]).await?;
        }
        Err(NetError::lost("no replica uses it"))
    }
}

async fn read(manager: &ReplicaManager, route: Route, frames: &mut FrameReader) -> Result<Infallible, NetError> {
    loop {
        manager.store.wait_for_write_capacity().await;
        let mut frame = next_known_frame::<FromLeader>(frames, route.leader).await?;
        let mut payload = std::mem::take(&mut frame.payload).freeze();
        if route.lane == Lane::Move {
            manager.throttles.receiving.pass(payload.len()).await;
        }
        manager.metrics.replication_received.inc_by(payload.len() as u64);
        for entry in frame.access::<FromLeader>()?.0.iter() {
            let Ok(LeaderEntry { partition, cursor, message, len }) =
                rkyv::api::low::deserialize::<_, rkyv::rancor::Infallible>(entry);
            if len as usize > payload.len() {
                return Err(NetError::Malformed("an entry runs past the payload".into()));
            }
            let batches = checked_batches(payload.split_to(len as usize))?;
            manager.on_link(partition, LinkEvent::FromLeader { cursor, message, batches });
        }
    }
}

fn checked_batches(mut bytes: Bytes) -> Result<Vec<Batch>, NetError> {
    let mut batches = Vec::new();
    while !bytes.is_empty() {
        let header = BatchHeader::parse_checked(&bytes).map_err(|error| NetError::Malformed(error.to_string()))?;
        batches.push(Batch { header, bytes: bytes.split_to(header.len) });
    }
    Ok(batches)
}
