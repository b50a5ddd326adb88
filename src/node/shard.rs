//! Starting and stopping a shard: one thread with its own disk queue, QUIC endpoint and replicas.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::quic::Listener;
use abreast_record::PartitionId;
use abreast_storage::disk::{self, Disk, Engine, SyncTrackingDisk};
use abreast_storage::{Reserve, Store, StoreLimits};
use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::Instant;

use crate::broker::{Broker, JobQueue, NodeShared, ShardParts, ShardSenders};
use crate::controller::client::{ControllerHandle, MetadataView};
use crate::groups::GroupCoordinators;
use crate::replica::{self, FoundLog, LogEnds, ReplicaLifecycle, ReplicaManager};
use crate::transactions::TransactionCoordinators;
use crate::{kafka, native};

const MAX_QUIC_CONNECTIONS: usize = 16_384;
/// File descriptors that are kept free for UDP, HTTP, the Raft log and the runtime.
const SPARE_FILES: usize = 256 + crate::http::MAX_CONNECTIONS;
/// File descriptors that are kept free for each shard's replication links on TCP, up to a quarter of all.
const LINK_FILES_PER_SHARD: usize = 64;

/// All that a shard's thread is given when it starts.
pub(super) struct ShardConfig {
    pub index: usize,
    /// How many shards the node has.
    pub count: usize,
    pub shared: Arc<NodeShared>,
    pub controller: ControllerHandle,
    pub socket: std::net::UdpSocket,
    /// Only the first shard has this. It accepts Kafka's connections for all the shards.
    pub kafka_acceptor: Option<kafka::Acceptor>,
    pub kafka_connections: kafka::ConnectionQueue,
    pub senders: ShardSenders,
    pub jobs: JobQueue,
    pub logs_directory: PathBuf,
    pub reserve: Reserve,
}

/// The main thread's hold on a running shard.
pub(super) struct ShardHandle {
    recovered: oneshot::Receiver<Vec<(PartitionId, FoundLog)>>,
    stop: oneshot::Sender<oneshot::Sender<LogEnds>>,
}

impl ShardHandle {
    /// Waits until the shard has recovered its logs.
    pub async fn recovered(&mut self) -> anyhow::Result<Vec<(PartitionId, FoundLog)>> {
        (&mut self.recovered).await.context("a shard failed to start")
    }

    /// Returns once every log is synced and closed.
    pub async fn close(self) -> anyhow::Result<LogEnds> {
        let (done, closed) = oneshot::channel();
        let _ = self.stop.send(done);
        closed.await.context("a shard failed to stop")
    }
}

/// The logs get one half of the node's file descriptors, and Kafka's connections get the other half.
fn half_the_files(shards: usize) -> usize {
    let allowed = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft as usize);
    allowed.saturating_sub(SPARE_FILES + (shards * LINK_FILES_PER_SHARD).min(allowed / 4)) / 2
}

impl ShardConfig {
    pub fn spawn(self) -> anyhow::Result<ShardHandle> {
        let (report_recovery, recovered) = oneshot::channel();
        let (stop, stop_requested) = oneshot::channel();
        let wanted = if self.shared.config.node.io_uring { Engine::IoUring } else { Engine::BlockingPool };
        let max_workers = self.shared.config.node.io_workers_for_one_of(self.count) as u32;
        std::thread::Builder::new().name(format!("shard-{}", self.index)).spawn(move || {
            let Err(error) = disk::run_with_workers(wanted, max_workers, async |disk, engine| {
                let tracks_syncs = std::env::var_os(super::TRACK_SYNCS_VARIABLE).is_some();
                let disk = if tracks_syncs { Rc::new(SyncTrackingDisk(disk)) } else { disk };
                if let Err(error) = self.run(disk, engine, report_recovery, stop_requested).await {
                    crate::fatal(format_args!("{error:#}"));
                }
                // The runtime is never dropped, so that I/O in flight can finish until the process ends.
                std::future::pending::<std::convert::Infallible>().await
            });
            crate::fatal(format_args!("cannot start a shard's runtime: {error}"));
        })?;
        Ok(ShardHandle { recovered, stop })
    }

    fn store_limits(&self) -> StoreLimits {
        let settings = &self.shared.config.node;
        StoreLimits {
            open_files: (half_the_files(self.count) / self.count)
                .saturating_sub(Store::MAX_IN_FLIGHT_FILES)
                .clamp(16, 16_384),
            tail_cache_bytes: settings.tail_cache_for_one_of(self.count),
            direct_writes: settings.direct_writes,
            ..StoreLimits::default()
        }
    }

    async fn run(
        self,
        disk: Rc<dyn Disk>,
        disk_engine: Engine,
        report_recovery: oneshot::Sender<Vec<(PartitionId, FoundLog)>>,
        stop_requested: oneshot::Receiver<oneshot::Sender<LogEnds>>,
    ) -> anyhow::Result<()> {
        let store = Store::new(disk, &self.logs_directory, self.store_limits());
        store.use_reserve(self.reserve.clone());
        let ShardConfig { index, count, shared, controller, senders, .. } = self;
        let settings = &shared.config.node;
        let metrics = shared.metrics.for_shard();
        let (replicas, verifications) = ReplicaManager::new(
            shared.identity(),
            shared.dialer(),
            settings.replication_transport,
            store,
            metrics,
            shared.throttles.clone(),
            controller.clone(),
        );
        let (groups, _) = GroupCoordinators::new(replicas.clone());
        let (transactions, marker_tasks) = TransactionCoordinators::new(replicas.clone());
        let parts = ShardParts {
            index,
            senders,
            replicas: replicas.clone(),
            groups: groups.clone(),
            transactions: transactions.clone(),
            disk_engine,
        };
        let broker = Broker::new(shared.clone(), controller.clone(), parts);

        let listener = Listener::new(self.socket, &shared.credentials, MAX_QUIC_CONNECTIONS)?;
        let endpoint = listener.endpoint.clone();
        if let Some(acceptor) = self.kafka_acceptor {
            acceptor.start(shared.clone(), settings.max_connections.min(half_the_files(count)))?;
        }
        spawn_local(self.jobs.run(broker.clone()));
        spawn_local(broker.clone().run_verifications(verifications));
        spawn_local(broker.clone().run_marker_tasks(marker_tasks));
        spawn_local(self.kafka_connections.run(broker.clone(), native::serve_tcp));
        crate::mirror::spawn(broker.clone(), replicas.clone(), index);
        spawn_local(native::accept(listener, broker));
        spawn_local(replicas.clone().run_reporting(index));
        spawn_local(replica::run_producer_expiry(replicas.clone()));
        spawn_local(replica::run_scrubber(replicas.clone(), count));
        spawn_local(replica::run_cleaner(replicas.clone(), settings.cleaner_memory_for_one_of(count)));

        let mut lifecycle = ReplicaLifecycle::new(replicas.clone(), index, count);
        let _ = report_recovery.send(lifecycle.recover(&shared.recovery).await?);
        let done = tokio::select! {
            done = stop_requested => done.ok(),
            () = follow_metadata(controller, &mut lifecycle, &groups, &transactions) => None,
        };
        // Without a request to stop, the main thread has failed and is ending the process. This shard returns quietly, so
        // that the last line of the log is the main thread's error.
        let Some(done) = done else { return Ok(()) };
        groups.close();
        transactions.close();
        let log_ends = lifecycle.close().await?;
        // The last responses to producers and consumers get time to leave before their connections are closed.
        tokio::time::sleep(Duration::from_millis(20)).await;
        endpoint.close(0u32.into(), b"the node is stopping");
        replicas.close_links().await;
        let _ = tokio::time::timeout(Duration::from_millis(10), endpoint.wait_idle()).await;
        let _ = done.send(log_ends);
        Ok(())
    }
}

/// Gives each new image to the shard's replicas and then to its coordinators, and applies retention when that is due.
async fn follow_metadata(
    mut controller: ControllerHandle,
    lifecycle: &mut ReplicaLifecycle,
    groups: &Rc<GroupCoordinators>,
    transactions: &Rc<TransactionCoordinators>,
) {
    let mut last_retention = Instant::now();
    loop {
        let MetadataView { image, epoch, .. } = controller.view.borrow_and_update().clone();
        let retention_due = last_retention + image.cluster_settings().retention_interval;
        if let Some(epoch) = epoch {
            lifecycle.apply(&image, epoch);
            groups.apply(image.clone());
            transactions.apply(image);
        }
        tokio::select! {
            changed = controller.view.changed() => if changed.is_err() { return },
            () = tokio::time::sleep_until(retention_due) => {
                last_retention = Instant::now();
                lifecycle.apply_retention();
            }
        }
    }
}
