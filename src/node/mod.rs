//! One node's process: start-up, its threads, and shutdown.
//!
//! The main thread talks to the controller, and is a voter if the node has that role. Each shard has a thread of its
//! own. Two more serve HTTP and watch the certificate files. They share immutable metadata, channels and [`Commons`].

mod admin;
mod certificates;
mod cleaner;
mod clients;
mod commons;
mod contacts;
mod control;
mod door;
mod groups;
mod metadata;
mod native;
mod replicas;
mod requests;
mod scrub;
mod session;
mod shard;
mod siblings;
mod sockets;
mod survey;
mod visit;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use abreast_config::NodeConfig;
use abreast_net::quic::{Dialer, Listener};
use abreast_record::{Offset, PartitionId};
use abreast_storage::StorageError;
use abreast_storage::directory::{CleanStop, DataDirectory};
pub(crate) use certificates::{CertificateFiles, NOTICE, read_pem};
pub(crate) use clients::{Clients, wait};
pub(crate) use commons::Commons;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub(crate) use survey::{Findings, LogFinding, Observer};
use tokio::signal::unix::{SignalKind, signal};
pub(crate) use visit::Visit;

use self::contacts::AddressBook;
use self::replicas::Found;
use self::session::Session;
use self::shard::ShardSeed;
use self::sockets::Sockets;
use crate::controller::quorum::Network;
use crate::controller::{Registration, Voter};

/// With this in its environment, a node notes how far each segment is synced, for `abreast chaos` to cut its power.
pub const TRACK_SYNCS_VARIABLE: &str = "ABREAST_WITNESS_SYNCS";
const MAX_CONTROL_CONNECTIONS: usize = 4096;

/// Runs a node until SIGTERM or SIGINT.
pub fn serve(config: NodeConfig) -> anyhow::Result<()> {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        crate::fatal("an internal check failed, which is a bug in Abreast");
    }));
    // The usual soft limit of 1,024 open files is only there for old programs.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    let settings = &config.node;
    let files = CertificateFiles::read(settings)?;
    let (credentials, expires) = files.credentials(settings)?;
    let directory = DataDirectory::open(&settings.data_directory, settings.cluster_id, settings.node_id)?;
    let sockets = Sockets::bind(settings)?;
    if let Some(path) = &settings.pid_file {
        let write = || std::fs::write(path, format!("{}\n", std::process::id()));
        directory
            .reserve()
            .spend(|| write().map_err(|cause| StorageError::Io { action: "write", path: path.clone(), cause }))?;
    }
    let commons = Commons::new(config, credentials, sockets.shards.len());
    let watched = commons.clone();
    std::thread::Builder::new()
        .name("certificates".into())
        .spawn(move || certificates::watch(watched, files, expires))?;
    crate::block_on(run(commons, directory, sockets))
}

/// Fails if a node with these settings could not listen now.
pub fn check_ports(settings: &abreast_config::NodeSettings) -> anyhow::Result<()> {
    Sockets::bind(settings).map(drop)
}

async fn run(commons: Arc<Commons>, directory: DataDirectory, sockets: Sockets) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let Commons { config, credentials, .. } = &*commons;
    let (settings, claim) = (&config.node, commons.claim());
    let network = Network::new(Dialer::new(credentials.trust.clone()), claim);
    let voter = match sockets.controller {
        Some(socket) => {
            let listener = Listener::new(socket, credentials, MAX_CONTROL_CONNECTIONS)?;
            Some(Voter::start(config, &directory, listener, network.clone()).await?)
        }
        None => None,
    };
    if directory.opening() == 1 {
        tracing::warn!(
            "{:?} was blank, so this node joins a running cluster and copies what it should hold. If it had data, check \
             log.dirs and the mount. A new cluster is founded only by the `data` folders that `abreast init` writes",
            settings.data_directory
        );
    }
    let book = AddressBook::open(settings, directory.voters());
    let (session, control) = Session::start(config.clone(), network.clone(), voter.clone(), book);

    let clean_stop = directory.take_clean_stop()?;
    let count = sockets.shards.len();
    let (siblings, inboxes): (Vec<_>, Vec<_>) = (0..count).map(|_| tokio::sync::mpsc::unbounded_channel()).unzip();
    crate::http::spawn(sockets.http, Observer::new(commons.clone(), control.clone(), siblings.clone()))?;
    let (mut shards, mut kafka) = (Vec::new(), Some(sockets.kafka));
    for (index, (socket, jobs)) in sockets.shards.into_iter().zip(inboxes).enumerate() {
        let (commons, control) = (commons.clone(), control.clone());
        let (siblings, kafka, root) = (siblings.clone(), kafka.take(), directory.partitions());
        shards.push(ShardSeed { index, count, commons, control, socket, kafka, siblings, jobs, root }.spawn()?);
    }
    let mut found = BTreeMap::new();
    for shard in &mut shards {
        found.extend(shard.recovered().await?);
    }
    let (node, logs, dashboard) = (claim.node, found.len(), settings.dashboard_url());
    tracing::info!("node {node} listens on {} and {dashboard} (logs: {logs}, shards: {count})", settings.listener);

    let registration = registration(&directory, config, sockets.advertised, clean_stop.as_ref(), &found);
    let unspoilt = clean_stop.filter(|_| registration.suspect.is_empty());
    let joining = async {
        if settings.roles.broker {
            session.register(registration).await?;
        }
        std::future::pending::<anyhow::Result<()>>().await
    };
    tokio::select! {
        failed = joining => failed?,
        () = session.removal() => {
            // One that was serving has done what was asked of it. One that is started again is a mistake.
            let removal = crate::controller::removed(node).message;
            anyhow::ensure!(control.view.borrow().image.version > 0, removal);
            tracing::info!("{removal}");
        }
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    tracing::info!("stopping");
    commons.life.is_stopping.store(true, Relaxed);
    session.leave().await;
    let mut log_ends = Vec::new();
    for closed in futures_util::future::join_all(shards.into_iter().map(|shard| shard.close())).await {
        log_ends.extend(closed?);
    }
    // A process that never registered has changed nothing, so the last stop stands as it was.
    if let Some(node_epoch) = session.epoch().or(unspoilt.map(|mark| mark.node_epoch))
        && let Err(error) = directory.mark_clean_stop(&CleanStop { node_epoch, log_ends })
    {
        tracing::warn!("{error}; the next start will count as one after a crash");
    }
    if let Some(voter) = voter {
        voter.stop().await;
    }
    network.dialer.close().await;
    tracing::info!("stopped");
    Ok(())
}

fn registration(
    directory: &DataDirectory,
    config: &NodeConfig,
    shards: Vec<String>,
    clean_stop: Option<&CleanStop>,
    found: &BTreeMap<PartitionId, Found>,
) -> Registration {
    let end_of = |id| found.get(id).map_or(Offset(0), |log| log.end);
    let shrunk =
        clean_stop.iter().flat_map(|mark| &mark.log_ends).filter(|(id, end)| end_of(id) < *end).map(|(id, _)| id);
    let damaged = found.iter().filter(|(_, log)| log.damaged).map(|(id, _)| id);
    Registration {
        directory: directory.identity().directory,
        opening: directory.opening(),
        incarnation: fastrand::u64(..),
        rack: config.node.rack.clone(),
        is_guarded: config.node.authentication,
        shards,
        clean_stop: clean_stop.map(|mark| mark.node_epoch),
        intact: found.iter().filter(|(_, log)| log.intact).map(|(&id, _)| id).collect(),
        suspect: shrunk.chain(damaged).copied().collect(),
    }
}
