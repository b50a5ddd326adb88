//! One node's process: start-up, its threads, and shutdown.
//!
//! The main thread runs the controller client, and the controller if the node has that role. Each shard has a thread of
//! its own. One more thread serves HTTP, and one watches the certificate files. The threads share immutable metadata,
//! channels, and the [`NodeShared`].

mod certificates;
mod own_certificate;
mod resources;
mod shard;
mod sockets;
mod warnings;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use abreast_config::NodeConfig;
use abreast_net::Dialer;
use abreast_net::quic::Listener;
use abreast_record::{Offset, PartitionId};
use abreast_storage::StorageError;
use abreast_storage::directory::{CleanStop, DataDirectory};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

pub(crate) use self::certificates::{CertificateFiles, EXPIRY_WARNING_PERIOD, REVOCATIONS_FILE, read_pem};
pub(crate) use self::own_certificate::{OwnCertificate, host_names};
use self::shard::ShardConfig;
use self::sockets::Sockets;
use crate::broker::{Monitor, NodeShared, ShardSenders};
use crate::controller::client::{AddressBook, ControllerClient};
use crate::controller::founding::{self, Opened};
use crate::controller::quorum::Network;
use crate::controller::{LevelMark, Registration, Voter};
use crate::kafka;
use crate::metadata::node_removed;
use crate::replica::FoundLog;

/// If this environment variable is set, the node records how far each segment is synced, so that `abreast chaos` can
/// simulate a power loss.
pub const TRACK_SYNCS_VARIABLE: &str = "ABREAST_WITNESS_SYNCS";
const MAX_CONTROL_CONNECTIONS: usize = 4096;

/// Runs a node until SIGTERM or SIGINT.
pub fn serve(mut config: NodeConfig) -> anyhow::Result<()> {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        crate::fatal("an internal check failed, which is a bug in Abreast");
    }));
    // The usual soft limit of 1,024 open files exists only for old programs, so it is raised to the hard limit.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    config.node.fit_to(resources::of_this_process());
    warnings::warn_at_start(&config);
    crate::block_on(start(config))
}

async fn start(config: NodeConfig) -> anyhow::Result<()> {
    // The first process of a container gets only the signals that it handles, so they are handled from the very start.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut stop_signal = pin!(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    let settings = &config.node;
    own_certificate::draw_secret_if_alone(&config)?;
    let files = CertificateFiles::read(&config)?;
    let tls = files.load(&config)?;
    let opened = founding::open(settings)?;
    let mut sockets = Sockets::bind(&config)?;
    let listen = |socket| Listener::new(socket, &tls.credentials, MAX_CONTROL_CONNECTIONS);
    let controller_listener = sockets.controller.take().map(listen).transpose()?;
    let directory = match opened {
        Opened::Member(directory) => directory,
        Opened::Blank(blank) => {
            let dialer = Dialer::new(tls.credentials.trust.clone());
            tokio::select! {
                directory = founding::join_or_found(settings, blank, &dialer, controller_listener.as_ref()) => directory?,
                () = &mut stop_signal => return Ok(()),
            }
        }
    };
    if let Some(path) = &settings.pid_file {
        let write = || std::fs::write(path, format!("{}\n", std::process::id()));
        directory.reserve().retry_if_disk_full(|| {
            write().map_err(|cause| StorageError::Io { action: "write", path: path.clone(), cause })
        })?;
    }
    let shared = NodeShared::new(config, directory.identity().cluster, tls.credentials.clone(), sockets.shards.len());
    let expires = tls.install(&shared);
    let watched = shared.clone();
    std::thread::Builder::new()
        .name("certificates".into())
        .spawn(move || certificates::watch(watched, files, expires))?;
    run(shared, Arc::new(directory), sockets, controller_listener, stop_signal).await
}

/// Fails if a node with these settings could not listen now.
pub fn check_ports(config: &NodeConfig) -> anyhow::Result<()> {
    let mut config = config.clone();
    config.node.fit_to(resources::of_this_process());
    Sockets::bind(&config).map(drop)
}

async fn run(
    shared: Arc<NodeShared>,
    directory: Arc<DataDirectory>,
    sockets: Sockets,
    controller_listener: Option<Listener>,
    stop_signal: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let config = &shared.config;
    let settings = &config.node;
    let identity = shared.identity();
    let network = Network::new(shared.dialer(), identity, LevelMark(directory.clone()));
    let voter = match controller_listener {
        Some(listener) => Some(Voter::start(config, &directory, listener, network.clone()).await?),
        None => None,
    };
    if directory.open_count() == 1 && settings.cluster_id.id().is_some() {
        tracing::warn!(
            path = ?settings.data_directory,
            "{:?} was blank, so this node joins a running cluster and copies what it should hold. If it had data, \
             check log.dirs and the mount. A new cluster is founded only by the `data` folders that `abreast init` \
             writes",
            settings.data_directory
        );
    }
    let address_book = AddressBook::open(settings, directory.voters());
    let (client, controller) = ControllerClient::start(config.clone(), network.clone(), voter.clone(), address_book);

    let clean_stop = directory.take_clean_stop()?;
    let count = sockets.shards.len();
    let (senders, job_queues) = ShardSenders::new(count);
    crate::http::spawn(sockets.http, Monitor::new(shared.clone(), controller.clone(), senders.clone()))?;
    let (kafka_acceptor, kafka_queues) = kafka::Acceptor::new(sockets.listeners, count);
    let mut kafka_acceptor = Some(kafka_acceptor);
    let mut shards = Vec::new();
    for (((index, socket), jobs), kafka_connections) in
        sockets.shards.into_iter().enumerate().zip(job_queues).zip(kafka_queues)
    {
        let shard = ShardConfig {
            index,
            count,
            shared: shared.clone(),
            controller: controller.clone(),
            socket,
            kafka_acceptor: kafka_acceptor.take(),
            kafka_connections,
            senders: senders.clone(),
            jobs,
            logs_directory: directory.partitions(),
            reserve: directory.reserve(),
        };
        shards.push(shard.spawn()?);
    }
    let mut found = BTreeMap::new();
    for shard in &mut shards {
        found.extend(shard.recovered().await?);
    }
    let node = identity.node;
    let logs = found.len();
    let dashboard = settings.dashboard_url();
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        replication_transport = ?settings.replication_transport,
        "node {node} listens on {} and {dashboard} (logs: {logs}, shards: {count})",
        config.listeners.iter().map(|listener| listener.address.to_string()).collect::<Vec<_>>().join(", ")
    );

    let registration = registration(&directory, config, sockets.advertised, clean_stop.as_ref(), &found);
    let intact_stop = clean_stop.filter(|_| registration.suspect.is_empty());
    let registering = async {
        if settings.roles.broker {
            client.register(registration).await?;
            warnings::warn_of_feature_level(config, &controller).await;
        }
        std::future::pending::<anyhow::Result<()>>().await
    };
    tokio::select! {
        failed = registering => failed?,
        () = client.removal() => {
            // A node that was serving when it was removed has done what the operator wanted, and exits normally.
            // Starting a removed node again is a mistake, and fails.
            let removal = node_removed(node).message;
            anyhow::ensure!(controller.image().version > 0, removal);
            tracing::info!("{removal}");
        }
        () = stop_signal => {}
    }

    tracing::info!("stopping");
    shared.is_stopping.store(true, Relaxed);
    client.leave().await;
    let mut log_ends = Vec::new();
    for closed in futures_util::future::join_all(shards.into_iter().map(|shard| shard.close())).await {
        log_ends.extend(closed?);
    }
    // A process that never registered has changed nothing, so it writes the previous clean stop's epoch again.
    if let Some(node_epoch) = client.epoch().or(intact_stop.map(|stop| stop.node_epoch))
        && let Err(error) = directory.mark_clean_stop(&CleanStop { node_epoch, log_ends })
    {
        tracing::warn!("{error}; the next start will be treated as a start after a crash");
    }
    if let Some(voter) = voter {
        voter.stop().await;
    }
    network.dialer.close().await;
    tracing::info!("stopped");
    Ok(())
}

/// What the node reports to the controller when it registers. A log is suspect if it is damaged, or if it does not end
/// where it did at the last clean stop.
fn registration(
    directory: &DataDirectory,
    config: &NodeConfig,
    shards: Vec<String>,
    clean_stop: Option<&CleanStop>,
    found: &BTreeMap<PartitionId, FoundLog>,
) -> Registration {
    let end_of = |id| found.get(id).map_or(Offset(0), |log| log.end);
    let changed =
        clean_stop.iter().flat_map(|stop| &stop.log_ends).filter(|(id, end)| end_of(id) != *end).map(|(id, _)| id);
    let damaged = found.iter().filter(|(_, log)| log.damaged).map(|(id, _)| id);
    Registration {
        directory: directory.identity().directory,
        open_count: directory.open_count(),
        incarnation: fastrand::u64(..),
        rack: config.node.rack.clone(),
        requires_authentication: config.node.authentication,
        shards,
        listeners: config
            .listeners
            .iter()
            .filter_map(|it| Some((it.extra_name()?.into(), it.advertised.to_string())))
            .collect(),
        clean_stop: clean_stop.map(|stop| stop.node_epoch),
        intact: found.iter().filter(|(_, log)| log.intact).map(|(&id, _)| id).collect(),
        suspect: changed.chain(damaged).copied().collect(),
    }
}
