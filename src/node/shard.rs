//! A shard: one thread with its disk queue, its QUIC endpoint and its replicas.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::quic::{Dialer, Listener};
use abreast_record::PartitionId;
use abreast_storage::disk::{self, Disk, Engine, SyncTrackingDisk};
use abreast_storage::{Store, StoreLimits};
use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use super::control::ControlHandle;
use super::replicas::{Found, LogEnds, Replicas};
use super::siblings::{Job, Siblings};
use super::{Clients, Commons};
use crate::replica::{Neighbours, Upstreams};

const MAX_CONNECTIONS: usize = 16_384;
/// Descriptors left over for UDP, HTTP, the Raft log and the runtime.
const SPARE_FILES: usize = 256 + crate::http::MAX_CONNECTIONS;

pub(super) struct ShardSeed {
    pub index: usize,
    pub count: usize,
    pub commons: Arc<Commons>,
    pub control: ControlHandle,
    pub socket: std::net::UdpSocket,
    /// The first shard takes Kafka's connections, and deals them out.
    pub kafka: Option<std::net::TcpListener>,
    pub siblings: Siblings,
    pub jobs: mpsc::UnboundedReceiver<Job>,
    pub root: PathBuf,
}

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
        let wanted = if self.commons.config.node.io_uring { Engine::IoUring } else { Engine::BlockingPool };
        std::thread::Builder::new().name(format!("shard-{}", self.index)).spawn(move || {
            let Err(error) = disk::run(wanted, async |disk, engine| {
                let disk = if std::env::var_os(super::TRACK_SYNCS_VARIABLE).is_some() {
                    Rc::new(SyncTrackingDisk(disk))
                } else {
                    disk
                };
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
            (self.commons.config.node.tail_cache_bytes / self.count, self.commons.config.node.direct_writes);
        StoreLimits { open_files, tail_cache_bytes, direct_writes, ..StoreLimits::default() }
    }

    async fn run(
        self,
        disk: Rc<dyn Disk>,
        engine: Engine,
        announce: oneshot::Sender<Vec<(PartitionId, Found)>>,
        stopped: oneshot::Receiver<oneshot::Sender<LogEnds>>,
    ) -> anyhow::Result<()> {
        let claim = self.commons.claim();
        let neighbours = Rc::new(Neighbours {
            me: claim.node,
            store: Store::new(disk, &self.root, self.limits()),
            replicas: Default::default(),
            upstreams: Upstreams::new(Dialer::new(self.commons.credentials.trust.clone()), claim),
            downstreams: Default::default(),
            surroundings: Default::default(),
            meters: self.commons.meters[self.index].clone(),
            throttles: self.commons.throttles.clone(),
            controller: self.control.requests.clone(),
        });
        let listener = Listener::new(self.socket, &self.commons.credentials, MAX_CONNECTIONS)?;
        let endpoint = listener.endpoint.clone();
        let place = (self.index, self.siblings);
        let clients = Clients::new(self.commons.clone(), neighbours.clone(), self.control.clone(), engine, place);
        let mut shard = Replicas::new(&clients);
        spawn_local(clients.clone().work(self.jobs));
        if let Some(listener) = self.kafka {
            let most = self.commons.config.node.max_connections.min(half_the_files());
            spawn_local(crate::kafka::accept(tokio::net::TcpListener::from_std(listener)?, clients.clone(), most));
        }
        spawn_local(super::door::accept(listener, clients));

        spawn_local(self.control.clone().attend_shard(self.index, neighbours.surroundings.clone()));
        spawn_local(super::scrub::scrub(neighbours.clone(), self.control.clone(), self.count));
        let cleaner_memory = self.commons.config.node.cleaner_memory_bytes / self.count;
        spawn_local(super::cleaner::clean(neighbours.clone(), self.control.clone(), cleaner_memory));
        let _ = announce.send(shard.recover(&self.commons.life).await?);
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
        neighbours.upstreams.close().await;
        let _ = tokio::time::timeout(Duration::from_millis(10), endpoint.wait_idle()).await;
        let _ = done.send(log_ends);
        Ok(())
    }
}
