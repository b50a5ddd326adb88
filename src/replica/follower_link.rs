//! The follower's end of a replication link. A link exists while at least one replica uses it, and reconnects by
//! itself.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::{Rc, Weak};
use std::time::Duration;

use abreast_net::frame::{FrameReader, OutgoingFrame};
use abreast_net::hello::{self, NodeIdentity, Purpose, Stream};
use abreast_net::peer::{FollowerEntry, FromFollower, FromLeader, LeaderEntry};
use abreast_net::transport::{Connection, SendHalf};
use abreast_net::{Dialer, NetError};
use abreast_record::{BatchHeader, NodeEpoch, NodeId, PartitionId};
use abreast_storage::Batch;
use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{Mutex, Notify};

use super::ReplicaManager;
use super::actor::LinkEvent;
use super::link_frames::{next_known_frame, write_frame};
use crate::metadata::{FeatureLevel, NodeInfo, Nodes};
use crate::replication::{Backoff, KEEP_ALIVE_INTERVAL, Route, TrafficClass};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a follower that has fallen back to QUIC tries TCP again.
const TCP_RETRY_INTERVAL: Duration = Duration::from_secs(5);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

/// The QUIC connection to one shard of one leader process. The links of all traffic classes share it.
type SharedConnection = Mutex<Option<quinn::Connection>>;

/// One stream to a shard of a leader, with the messages that wait to be sent on it. Its task is [`Link::run`].
struct Link {
    route: Route,
    shard: usize,
    /// The UDP address of the leader's shard.
    address: String,
    /// The leader's TCP address.
    node_address: String,
    connection: Rc<SharedConnection>,
    /// The partitions whose replicas use this link.
    partitions: RefCell<FxHashSet<PartitionId>>,
    is_connected: Cell<bool>,
    queue: RefCell<Vec<FollowerEntry>>,
    wake: Notify,
}

/// Owns a shard's links to leaders. A replica calls [`join`](Self::join) to use one.
pub(super) struct FollowerLinks {
    dialer: Dialer,
    /// `replication.transport` is `tcp`.
    wants_tcp: bool,
    /// The leader processes that answer on QUIC and not on TCP.
    without_tcp: RefCell<FxHashMap<NodeId, NodeEpoch>>,
    is_closed: Cell<bool>,
    /// The node epoch in this identity is set when the node has registered, before any replica starts.
    pub identity: Cell<NodeIdentity>,
    /// By route and by the leader's shard.
    links: RefCell<FxHashMap<(Route, usize), Rc<Link>>>,
    connections: RefCell<FxHashMap<(NodeId, NodeEpoch, usize), Weak<SharedConnection>>>,
}

/// One replica's handle to a link. The link closes soon after its last handle is dropped.
pub(super) struct FollowerLink {
    link: Rc<Link>,
    partition: PartitionId,
}

impl FollowerLink {
    pub fn route(&self) -> Route {
        self.link.route
    }

    /// Drops the entry if the link is down. The link's replicas fetch again when it connects.
    pub fn send(&self, entry: FollowerEntry) {
        if self.link.is_connected.get() {
            self.link.queue.borrow_mut().push(entry);
            self.link.wake.notify_one();
        }
    }
}

impl Drop for FollowerLink {
    fn drop(&mut self) {
        self.link.partitions.borrow_mut().remove(&self.partition);
    }
}

impl FollowerLinks {
    pub fn new(dialer: Dialer, wants_tcp: bool, identity: NodeIdentity) -> FollowerLinks {
        FollowerLinks {
            dialer,
            wants_tcp,
            without_tcp: RefCell::default(),
            is_closed: Cell::new(false),
            identity: Cell::new(identity),
            links: RefCell::default(),
            connections: RefCell::default(),
        }
    }

    pub async fn close(&self) {
        self.is_closed.set(true);
        self.dialer.close().await;
    }

    /// Opens the link if it does not exist yet. Returns `None` if `nodes` has no address for the leader.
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
            let mut connections = self.connections.borrow_mut();
            let key = (route.leader, route.epoch, shard);
            connections.retain(|_, connection| connection.strong_count() > 0);
            let connection = connections.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            connections.insert(key, Rc::downgrade(&connection));
            let link = Rc::new(Link {
                route,
                shard,
                address: address.clone(),
                node_address: shards[0].clone(),
                connection,
                partitions: RefCell::default(),
                is_connected: Cell::new(false),
                queue: RefCell::default(),
                wake: Notify::new(),
            });
            tokio::task::spawn_local(link.clone().run(manager.clone()));
            link
        });
        link.partitions.borrow_mut().insert(partition);
        Some(FollowerLink { link: link.clone(), partition })
    }
}

impl Link {
    /// Connects, and reconnects after each failure, until no replica uses the link.
    async fn run(self: Rc<Self>, manager: Rc<ReplicaManager>) {
        let mut backoff = Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        while !self.partitions.borrow().is_empty() {
            let error = match self.open(&manager).await {
                Ok(stream) => {
                    backoff = Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
                    let Err(error) = self.exchange_frames(&manager, stream).await;
                    error
                }
                Err(error) => {
                    // Discard the shared connection, unless another link is connecting right now.
                    drop(self.connection.try_lock().map(|mut connection| connection.take()));
                    error
                }
            };
            let delay = backoff.next_delay();
            let leader = self.route.leader;
            match error {
                NetError::Lost(_) => tracing::debug!(peer = leader.0, "the link to node {leader} is down: {error}"),
                _ if delay < MAX_RETRY_DELAY => {
                    tracing::warn!(peer = leader.0, "cannot replicate from node {leader}: {error}")
                }
                _ => {}
            }
            tokio::time::sleep(delay).await;
        }
        manager.follower_links.links.borrow_mut().remove(&(self.route, self.shard));
    }

    /// A node of the first release would not understand a link over TCP.
    fn uses_tcp(&self, manager: &ReplicaManager) -> bool {
        let FollowerLinks { wants_tcp, without_tcp, .. } = &manager.follower_links;
        *wants_tcp
            && without_tcp.borrow().get(&self.route.leader) != Some(&self.route.epoch)
            && manager.controller.image().level >= FeatureLevel(2)
    }

    /// If the leader's TCP port cannot be reached, as behind a firewall, replication goes on over QUIC.
    async fn open(&self, manager: &Rc<ReplicaManager>) -> Result<Stream, NetError> {
        let links = &manager.follower_links;
        if !self.uses_tcp(manager) {
            return in_time(self.open_quic(links)).await;
        }
        if let Ok(stream) = in_time(self.open_tcp(links)).await {
            return Ok(stream);
        }
        let on_quic = in_time(self.open_quic(links)).await?;
        // The leader may have come back only just now.
        in_time(self.open_tcp(links)).await.or_else(|error| {
            let Route { leader, epoch, .. } = self.route;
            if !links.is_closed.get() && links.without_tcp.borrow_mut().insert(leader, epoch) != Some(epoch) {
                tokio::task::spawn_local(retry_tcp(manager.clone(), self.route, self.node_address.clone()));
                tracing::warn!(
                    peer = leader.0,
                    "node {leader} cannot be reached at TCP {} ({error}), so this node replicates from it over QUIC \
                     until TCP works; check the firewall",
                    self.node_address
                );
            }
            Ok(on_quic)
        })
    }

    async fn open_tcp(&self, links: &FollowerLinks) -> Result<Stream, NetError> {
        let shard = self.shard as u16;
        self.greet(&links.dialer.connect_tcp(&self.node_address, shard, Some(self.route.leader)).await?, links).await
    }

    async fn open_quic(&self, links: &FollowerLinks) -> Result<Stream, NetError> {
        let connection = {
            let mut shared = self.connection.lock().await;
            match shared.as_ref().filter(|connection| connection.close_reason().is_none()) {
                Some(connection) => connection.clone(),
                None => shared.insert(links.dialer.connect(&self.address, Some(self.route.leader)).await?).clone(),
            }
        };
        self.greet(&connection, links).await
    }

    async fn greet(&self, connection: &impl Connection, links: &FollowerLinks) -> Result<Stream, NetError> {
        let purpose = match self.route.class {
            TrafficClass::InSync => Purpose::Replication,
            TrafficClass::CatchUp => Purpose::CatchUp,
            TrafficClass::Move => Purpose::Move,
        };
        Ok(hello::open(connection, purpose, Some(links.identity.get())).await?.0)
    }

    /// Sends and receives frames until the stream fails.
    async fn exchange_frames(&self, manager: &ReplicaManager, mut stream: Stream) -> Result<Infallible, NetError> {
        let open_links = &manager.metrics.replication_links[usize::from(matches!(stream.send, SendHalf::Tcp(_)))];
        open_links.inc();
        self.is_connected.set(true);
        self.partitions
            .borrow()
            .iter()
            .for_each(|&partition| manager.on_link(partition, LinkEvent::Opened(self.route)));
        let failed = tokio::select! {
            failed = read(manager, self.route, &mut stream.frames) => failed,
            failed = self.write(manager, &mut stream.send, stream.version) => failed,
        };
        open_links.dec();
        self.is_connected.set(false);
        self.queue.borrow_mut().clear();
        failed
    }

    async fn write(&self, manager: &ReplicaManager, send: &mut SendHalf, version: u16) -> Result<Infallible, NetError> {
        let mut keep_alive = tokio::time::interval(KEEP_ALIVE_INTERVAL);
        keep_alive.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        while !self.partitions.borrow().is_empty() {
            tokio::select! {
                _ = keep_alive.tick() => if matches!(send, SendHalf::Quic(_)) && self.uses_tcp(manager) {
                    self.connection.lock().await.take();
                    return Err(NetError::lost("TCP can be used now"));
                },
                () = self.wake.notified() => {}
            }
            write_frame(send, version, OutgoingFrame::of(&FromFollower(self.queue.take()))).await?;
        }
        Err(NetError::lost("no replica uses the link"))
    }
}

/// Ends the fallback to QUIC once the leader's TCP port can be reached, or once that process of the leader is replaced.
async fn retry_tcp(manager: Rc<ReplicaManager>, Route { leader, epoch, .. }: Route, address: String) {
    let links = &manager.follower_links;
    let is_current = || manager.controller.image().nodes.get(&leader).is_some_and(|node| node.epoch == epoch);
    while is_current() {
        tokio::time::sleep(TCP_RETRY_INTERVAL).await;
        if in_time(links.dialer.connect_tcp(&address, 0, Some(leader))).await.is_ok() {
            tracing::info!(peer = leader.0, "node {leader} can be reached at TCP {address} again");
            break;
        }
    }
    links.without_tcp.borrow_mut().retain(|&node, &mut known| (node, known) != (leader, epoch));
}

async fn in_time<T>(opening: impl Future<Output = Result<T, NetError>>) -> Result<T, NetError> {
    tokio::time::timeout(CONNECT_TIMEOUT, opening).await.unwrap_or_else(|_| Err(NetError::lost("no answer")))
}

async fn read(manager: &ReplicaManager, route: Route, frames: &mut FrameReader) -> Result<Infallible, NetError> {
    loop {
        manager.store.wait_for_write_capacity().await;
        let mut frame = next_known_frame::<FromLeader>(frames, route.leader).await?;
        let mut payload = std::mem::take(&mut frame.payload).freeze();
        let payload_len = payload.len();
        let mut is_background = route.class != TrafficClass::InSync && payload_len > 0;
        if route.class == TrafficClass::InSync && payload_len > 0 {
            manager.store.background.on_live_write(payload_len);
        }
        if route.class == TrafficClass::Move {
            manager.throttles.receiving.acquire(payload.len()).await;
        }
        manager.metrics.replication_received.inc_by(payload.len() as u64);
        for entry in frame.access::<FromLeader>()?.0.iter() {
            let Ok(LeaderEntry { partition, cursor, message, len }) =
                rkyv::api::low::deserialize::<_, rkyv::rancor::Infallible>(entry);
            if len as usize > payload.len() {
                return Err(NetError::Malformed("an entry runs past the payload".into()));
            }
            // While a partition has too few replicas in sync, its writes wait for this follower.
            is_background = is_background
                && manager.controller.image().partition(partition).is_none_or(|state| state.has_min_isr());
            let are_small_part = (len as usize) < payload_len / 4;
            let batches = checked_batches(payload.split_to(len as usize))?;
            manager.on_link(partition, LinkEvent::FromLeader { cursor, message, batches, are_small_part });
        }
        if is_background {
            // The leaders pace what they send. This matters only when many of them send at once.
            manager.store.background.pace(payload_len / 2).await;
            manager.store.wait_for_background_write_capacity(payload_len).await;
        }
    }
}

/// Splits a payload into batches, and checks the CRC of each.
fn checked_batches(mut bytes: Bytes) -> Result<Vec<Batch>, NetError> {
    let mut batches = Vec::new();
    while !bytes.is_empty() {
        let header = BatchHeader::parse_checked(&bytes).map_err(|error| NetError::Malformed(error.to_string()))?;
        batches.push(Batch { header, bytes: bytes.split_to(header.len) });
    }
    Ok(batches)
}
