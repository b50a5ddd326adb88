//! A shard: one thread with its disk queue, its QUIC endpoint and its replicas, which it keeps in line with the
//! metadata.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_config::NodeConfig;
use abreast_net::hello::{self, Claim, Purpose};
use abreast_net::quic::{Dialer, Listener};
use abreast_net::tls::Credentials;
use abreast_record::{NodeEpoch, Offset, PartitionId};
use abreast_storage::disk::{self, Disk, Engine, WitnessedDisk};
use abreast_storage::{Store, StoreLimits};
use actix::Addr;
use anyhow::Context;
use futures_util::future::{join_all, try_join_all};
use nix::sys::resource::{Resource, getrlimit};
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use super::requests::Clients;
use super::session::{ControlHandle, View};
use super::siblings::{Job, Siblings};
use crate::controller::{Image, NodeInfo};
use crate::groups::Coordinators;
use crate::replica::{Dormant, Input, Neighbours, ReplicaActor, Setup, Upstreams};
use crate::replication::{Assignment, Policy};

const MAX_CONNECTIONS: usize = 16_384;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// Descriptors left over for UDP, the Raft log and the runtime.
const SPARE_FILES: usize = 256;

/// A log, as it was found at start-up.
pub(super) struct Found {
    pub end: Offset,
    pub damaged: bool,
    /// It acknowledged only what was synced, and nothing had to be cut.
    pub intact: bool,
}

pub(super) struct ShardSeed {
    pub index: usize,
    pub count: usize,
    pub config: Arc<NodeConfig>,
    pub credentials: Credentials,
    pub control: ControlHandle,
    pub socket: std::net::UdpSocket,
    /// The first shard takes Kafka's connections, and deals them out.
    pub kafka: Option<std::net::TcpListener>,
    pub siblings: Siblings,
    pub jobs: mpsc::UnboundedReceiver<Job>,
    pub root: PathBuf,
}

type LogEnds = Vec<(PartitionId, Offset)>;

pub(super) struct ShardHandle {
    recovered: oneshot::Receiver<Vec<(PartitionId, Found)>>,
    stop: oneshot::Sender<oneshot::Sender<LogEnds>>,
}

impl ShardHandle {
    pub async fn recovered(&mut self) -> anyhow::Result<Vec<(PartitionId, Found)>> {
        (&mut self.recovered).await.context("a shard failed to start")
    }

    /// Returns once every log is synced and closed.
    pub async fn close(self) -> anyhow::Result<LogEnds> {
        let (done, closed) = oneshot::channel();
        let _ = self.stop.send(done);
        closed.await.context("a shard failed to stop")
    }
}

/// How many descriptors the logs may have, and again Kafka's connections.
fn half_the_files() -> usize {
    let allowed = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft as usize);
    allowed.saturating_sub(SPARE_FILES) / 2
}

impl ShardSeed {
    pub fn spawn(self) -> anyhow::Result<ShardHandle> {
        let ((announce, recovered), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let wanted = if self.config.node.io_uring { Engine::IoUring } else { Engine::BlockingPool };
        std::thread::Builder::new().name(format!("shard-{}", self.index)).spawn(move || {
            let Err(error) = disk::run(wanted, async |disk, engine| {
                let disk =
                    if std::env::var_os(super::WITNESS_SYNCS).is_some() { Rc::new(WitnessedDisk(disk)) } else { disk };
                if let Err(error) = self.run(disk, engine, announce, stopped).await {
                    crate::fatal(format_args!("{error:#}"));
                }
                // The runtime is never dropped: the process ends with it still able to finish what is in flight.
                std::future::pending::<std::convert::Infallible>().await
            });
            crate::fatal(format_args!("cannot start a shard's runtime: {error}"));
        })?;
        Ok(ShardHandle { recovered, stop })
    }

    fn limits(&self) -> StoreLimits {
        let open_files = (half_the_files() / self.count).saturating_sub(Store::BUSY_FILES).clamp(16, 16_384);
        let (tail_cache_bytes, direct_writes) =
            (self.config.node.tail_cache_bytes / self.count, self.config.node.direct_writes);
        StoreLimits { open_files, tail_cache_bytes, direct_writes, ..StoreLimits::default() }
    }

    async fn run(
        self,
        disk: Rc<dyn Disk>,
        engine: Engine,
        announce: oneshot::Sender<Vec<(PartitionId, Found)>>,
        stopped: oneshot::Receiver<oneshot::Sender<LogEnds>>,
    ) -> anyhow::Result<()> {
        let claim = Claim { cluster: self.config.node.cluster_id, node: self.config.node.node_id, epoch: NodeEpoch(0) };
        let neighbours = Rc::new(Neighbours {
            me: claim.node,
            store: Store::new(disk, &self.root, self.limits()),
            replicas: Default::default(),
            upstreams: Upstreams::new(Dialer::new(self.credentials.trust.clone()), claim),
            downstreams: Default::default(),
            surroundings: Default::default(),
            controller: self.control.requests.clone(),
        });
        let listener = Listener::new(self.socket, &self.credentials, MAX_CONNECTIONS)?;
        let endpoint = listener.endpoint.clone();
        let place = (self.index, self.siblings);
        let clients = Clients::new(self.config.clone(), neighbours.clone(), self.control.clone(), engine, place);
        let groups = clients.groups.clone();
        spawn_local(clients.clone().work(self.jobs));
        if let Some(listener) = self.kafka {
            let most = self.config.node.max_connections.min(half_the_files());
            spawn_local(crate::kafka::accept(tokio::net::TcpListener::from_std(listener)?, clients.clone(), most));
        }
        spawn_local(accept(listener, clients, neighbours.clone()));

        spawn_local(self.control.clone().attend_shard(self.index, neighbours.surroundings.clone()));
        spawn_local(super::scrub::scrub(neighbours.clone(), self.control.clone(), self.count));
        let cleaner_memory = self.config.node.cleaner_memory_bytes / self.count;
        spawn_local(super::cleaner::clean(neighbours.clone(), self.control.clone(), cleaner_memory));
        let mut shard = Shard {
            index: self.index,
            count: self.count,
            neighbours,
            groups,
            dormant: FxHashMap::default(),
            applied: None,
        };
        let _ = announce.send(shard.recover().await?);
        let asked = tokio::select! {
            done = stopped => done.ok(),
            () = shard.follow(self.control) => None,
        };
        // The main thread has failed and is ending the process. The last line is to be its cause.
        let Some(done) = asked else { return Ok(()) };
        let log_ends = shard.close().await?;
        // Lets the last answers to producers and consumers leave before their connections are closed.
        tokio::time::sleep(Duration::from_millis(20)).await;
        endpoint.close(0u32.into(), b"the node is stopping");
        shard.neighbours.upstreams.close().await;
        let _ = tokio::time::timeout(Duration::from_millis(10), endpoint.wait_idle()).await;
        let _ = done.send(log_ends);
        Ok(())
    }
}

async fn accept(listener: Listener, clients: Rc<Clients>, neighbours: Rc<Neighbours>) {
    while let Some(connecting) = listener.accept().await {
        let (clients, neighbours) = (clients.clone(), neighbours.clone());
        spawn_local(async move {
            let Ok(connection) = connecting.await else { return };
            while let Ok(stream) = connection.accept_bi().await {
                let (clients, neighbours, connection) = (clients.clone(), neighbours.clone(), connection.clone());
                spawn_local(async move {
                    let greeting = hello::accept(&connection, stream, clients.claim.cluster, clients.claim.node);
                    match tokio::time::timeout(HELLO_TIMEOUT, greeting).await {
                        Ok(Ok((stream, Purpose::Requests, _))) => {
                            clients.serve(stream, connection.remote_address().ip()).await
                        }
                        Ok(Ok((stream, lane, Some(follower)))) => {
                            neighbours.downstreams.serve(&neighbours, stream, lane, follower).await
                        }
                        _ => {}
                    }
                });
            }
        });
    }
}

struct Shard {
    index: usize,
    count: usize,
    neighbours: Rc<Neighbours>,
    groups: Rc<Coordinators>,
    /// Logs found on disk that the metadata has not yet spoken of.
    dormant: FxHashMap<PartitionId, (Addr<ReplicaActor>, Dormant)>,
    applied: Option<Arc<Image>>,
}

impl Shard {
    fn is_mine(&self, id: PartitionId) -> bool {
        NodeInfo::shard_of(id, self.count) == self.index
    }

    async fn recover(&mut self) -> anyhow::Result<Vec<(PartitionId, Found)>> {
        let store = &self.neighbours.store;
        let opening = store.logs(|id| self.is_mine(id)).await?.into_iter().map(async |id| {
            let (address, opening) = Dormant::open(store, id);
            opening.await.map(|dormant| (id, (address, dormant)))
        });
        self.dormant = try_join_all(opening).await?.into_iter().collect();
        let found = self.dormant.iter().map(|(&id, (_, Dormant { recovered, .. }))| {
            if let Some(damage) = &recovered.damage {
                tracing::error!("{damage}");
            }
            (
                id,
                Found {
                    end: recovered.ledger.end,
                    damaged: recovered.damage.is_some(),
                    intact: recovered.strict && !recovered.torn,
                },
            )
        });
        Ok(found.collect())
    }

    async fn follow(&mut self, mut control: ControlHandle) {
        let mut last_retention = tokio::time::Instant::now();
        loop {
            let View { image, epoch } = control.view.borrow_and_update().clone();
            let retention_due = last_retention + image.cluster_settings().retention_interval;
            if let Some(epoch) = epoch {
                self.neighbours.upstreams.claim.update(|claim| Claim { epoch, ..claim });
                self.apply(image);
            }
            tokio::select! {
                changed = control.view.changed() => if changed.is_err() { return },
                () = tokio::time::sleep_until(retention_due) => {
                    last_retention = tokio::time::Instant::now();
                    self.neighbours.replicas.borrow().values().for_each(|replica| replica.do_send(Input::ApplyRetention));
                }
            }
        }
    }

    /// Starts, updates and removes replicas, going by what differs from the image applied before.
    fn apply(&mut self, image: Arc<Image>) {
        let old = self.applied.replace(image.clone()).unwrap_or_default();
        let all_changed = !Arc::ptr_eq(&old.nodes, &image.nodes)
            || old.settings != image.settings
            || old.file_settings != image.file_settings;
        let (me, cluster) = (self.neighbours.me, image.cluster_settings());
        for topic in image.topics.values() {
            let before = old.topics.get(&topic.id).filter(|before| !all_changed && before.overrides == topic.overrides);
            let mut settings = None;
            for (id, state) in topic.each_partition() {
                let unchanged = before
                    .and_then(|before| before.partitions.get(id.index as usize))
                    .is_some_and(|old| Arc::ptr_eq(old, state));
                if unchanged || !state.replicas.contains(&me) || !self.is_mine(id) {
                    continue;
                }
                let settings = settings.get_or_insert_with(|| Arc::new(image.topic_settings(&topic.overrides))).clone();
                let policy = Policy::new(&cluster, &settings);
                let setup = Setup {
                    assignment: Assignment { state: state.clone(), nodes: image.nodes.clone(), policy },
                    settings,
                };
                if let Some(Input::Setup(setup)) = self.neighbours.tell(id, Input::Setup(setup)) {
                    self.start(id, setup);
                }
            }
        }
        // A topic id that the metadata has yet to give out is no proof of a deletion.
        let is_gone = |id: &PartitionId| id.topic <= image.last_topic && !image.topics.contains_key(&id.topic);
        for (_, replica) in self.neighbours.replicas.borrow_mut().extract_if(|id, _| is_gone(id)) {
            replica.do_send(Input::Remove(oneshot::channel().0));
        }
        for (_, (_, dormant)) in self.dormant.extract_if(|id, _| is_gone(id)) {
            spawn_local(async move { dormant.log.remove().await.unwrap_or_else(|error| crate::fatal(error)) });
        }
        self.groups.apply(image, cluster);
    }

    fn start(&mut self, id: PartitionId, setup: Setup) {
        let neighbours = self.neighbours.clone();
        let address = match self.dormant.remove(&id) {
            Some((address, dormant)) => {
                dormant.start(neighbours, id, setup);
                address
            }
            None => {
                let (address, opening) = Dormant::open(&neighbours.store, id);
                spawn_local(async move {
                    opening.await.unwrap_or_else(|error| crate::fatal(error)).start(neighbours, id, setup)
                });
                address
            }
        };
        self.neighbours.replicas.borrow_mut().insert(id, address);
    }

    async fn close(&mut self) -> anyhow::Result<LogEnds> {
        self.groups.close();
        let closing = self.neighbours.replicas.take().into_iter().map(|(id, replica)| {
            let (done, closed) = oneshot::channel();
            replica.do_send(Input::Close(done));
            async move { closed.await.map(|end| (id, end)) }
        });
        let mut ends: LogEnds = join_all(closing).await.into_iter().collect::<Result<_, _>>()?;
        ends.extend(self.dormant.iter().map(|(&id, (_, dormant))| (id, dormant.recovered.ledger.end)));
        Ok(ends)
    }
}
