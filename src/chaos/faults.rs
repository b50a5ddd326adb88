//! The faults that are injected into nodes. With `min.insync.replicas=2`, only one node at a time may lose data.

use std::time::Duration;

use abreast_record::NodeId;
use anyhow::Context;

use crate::local::{LocalCluster, Signal};

const BACKUP_DIRECTORY: &str = "data-copy";
/// It is inside the data directory, so that a wipe or a restore includes it.
const METADATA_DIRECTORY: &str = "data/metadata";

/// A kind of fault. It affects one random node, unless its name ends in `All` or `Controller`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    /// One SIGSTOP, and later a SIGCONT.
    Pause,
    /// Several short pauses.
    Stutter,
    /// A clean shutdown.
    Stop,
    /// A kill, after which unsynced partition data is discarded.
    PowerCut,
    /// A kill, after which the data directory is deleted.
    Wipe,
    /// A kill, after which the data directory is replaced with a copy from some seconds before. That includes the
    /// node's part of the controller quorum.
    Restore,
    /// A kill of all nodes, after which one node's data directory is restored.
    RestoreAfterKillAll,
    KillAll,
    PowerCutAll,
    KillController,
    PauseController,
    PauseAll,
    /// A kill, after which the node starts with another `metadata.log.dir`.
    MoveRaftLog,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Fault::Kill => "kill",
            Fault::Pause => "pause",
            Fault::Stutter => "stutter",
            Fault::Stop => "stop",
            Fault::PowerCut => "power cut",
            Fault::Wipe => "disk wipe",
            Fault::Restore => "disk restore",
            Fault::RestoreAfterKillAll => "kill of all nodes and disk restore",
            Fault::KillAll => "kill of all nodes",
            Fault::PowerCutAll => "power cut of all nodes",
            Fault::KillController => "controller kill",
            Fault::PauseController => "controller pause",
            Fault::PauseAll => "pause of all nodes",
            Fault::MoveRaftLog => "move of the Raft log",
        })
    }
}

/// What one injection of a fault did.
pub(super) struct InjectedFault {
    pub description: String,
    pub discarded_bytes: u64,
}

impl Fault {
    /// The faults that the cluster must survive without losing a record. `sync` means `flush.messages=1`.
    pub(super) fn tolerated(sync: bool) -> impl Iterator<Item = Fault> {
        [Fault::Kill, Fault::Pause, Fault::Stutter, Fault::Stop, Fault::PowerCut, Fault::Wipe, Fault::KillAll]
            .into_iter()
            .chain([Fault::Restore, Fault::RestoreAfterKillAll])
            .chain([Fault::KillController, Fault::PauseController, Fault::PauseAll, Fault::MoveRaftLog])
            .chain(sync.then_some(Fault::PowerCutAll))
    }

    /// Injects the fault. One time in three, a fault of one node is followed by a kill of a second node. Paused nodes
    /// are resumed, but the caller must restart the nodes that were killed or stopped.
    pub(super) async fn inject(
        self,
        cluster: &mut LocalCluster,
        controller: Option<NodeId>,
        random: &mut fastrand::Rng,
    ) -> anyhow::Result<InjectedFault> {
        let mut nodes = cluster.running();
        random.shuffle(&mut nodes);
        if matches!(self, Fault::KillController | Fault::PauseController) {
            nodes.sort_by_key(|&node| Some(node) != controller);
        }
        let affects_all = matches!(self, Fault::KillAll | Fault::PowerCutAll | Fault::PauseAll);
        let (targets, others) = nodes.split_at(if affects_all { nodes.len() } else { 1 });
        let mut description = if affects_all { self.to_string() } else { format!("{self} of node {}", targets[0]) };
        if matches!(self, Fault::Restore | Fault::RestoreAfterKillAll) {
            back_up(cluster, targets[0]).await.with_context(|| format!("cannot prepare the {description}"))?;
            tokio::time::sleep(Duration::from_millis(random.u64(200..2000))).await;
        }
        match self {
            Fault::RestoreAfterKillAll => cluster.kill(&nodes),
            Fault::Pause | Fault::PauseController | Fault::PauseAll => {
                targets.iter().for_each(|&node| cluster.signal(node, Signal::SIGSTOP))
            }
            Fault::Stutter => stutter(cluster, targets[0], random).await,
            Fault::Stop => cluster.stop(targets).await?,
            _ => cluster.kill(targets),
        }
        if self == Fault::MoveRaftLog {
            toggle_metadata_directory(cluster, targets[0])?;
        }
        let mut discarded_bytes = 0;
        for &target in targets {
            discarded_bytes += self
                .damage_disk(cluster, target, random)
                .with_context(|| format!("cannot carry out the {description}"))?;
        }
        if matches!(self, Fault::PowerCut | Fault::PowerCutAll) {
            description += &format!(", losing {discarded_bytes} unsynced bytes");
        }
        // The length is random, so that the fault sometimes ends before the controller notices it.
        tokio::time::sleep(Duration::from_millis(random.u64(..2000))).await;
        if let Some(&second) = others.first().filter(|_| self != Fault::RestoreAfterKillAll && random.u8(..3) == 0) {
            cluster.kill(&[second]);
            description += &format!(", then kill of node {second}");
        }
        targets.iter().for_each(|&node| cluster.signal(node, Signal::SIGCONT));
        Ok(InjectedFault { description, discarded_bytes })
    }

    /// Returns how many unsynced bytes were discarded.
    fn damage_disk(self, cluster: &LocalCluster, node: NodeId, random: &mut fastrand::Rng) -> std::io::Result<u64> {
        let data = cluster.layout.node_directory(node).join("data");
        match self {
            Fault::PowerCut | Fault::PowerCutAll => {
                abreast_storage::disk::discard_unsynced(&data.join("partitions"), random)
            }
            Fault::Wipe => std::fs::remove_dir_all(data).map(|()| 0),
            Fault::Restore | Fault::RestoreAfterKillAll => {
                std::fs::remove_dir_all(&data)?;
                std::fs::rename(data.with_file_name(BACKUP_DIRECTORY), data).map(|()| 0)
            }
            _ => Ok(0),
        }
    }
}

fn toggle_metadata_directory(cluster: &mut LocalCluster, node: NodeId) -> anyhow::Result<()> {
    let current = cluster.layout.settings(node).and_then(|settings| settings.metadata_directory.as_deref());
    let next = if current.is_some_and(|path| path.ends_with(METADATA_DIRECTORY)) { "data" } else { METADATA_DIRECTORY };
    cluster.layout.set(node, &[("metadata.log.dir".into(), next.into())])
}

/// Copies the node's data directory while the node is frozen, which is what a snapshot of its disk would hold.
async fn back_up(cluster: &LocalCluster, node: NodeId) -> anyhow::Result<()> {
    let directory = cluster.layout.node_directory(node);
    cluster.signal(node, Signal::SIGSTOP);
    // The kernel may still be finishing the node's last writes.
    tokio::time::sleep(Duration::from_millis(50)).await;
    let mut copy = std::process::Command::new("cp");
    copy.args(["-a", "data", BACKUP_DIRECTORY]).current_dir(directory);
    let output = tokio::task::spawn_blocking(move || copy.output()).await?;
    cluster.signal(node, Signal::SIGCONT);
    let output = output.context("cannot run cp")?;
    anyhow::ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Pauses the node several times. The pauses are about as long as the limits for an early eviction, for fencing and for
/// an election, so that the node often returns while one of those is under way.
async fn stutter(cluster: &LocalCluster, node: NodeId, random: &mut fastrand::Rng) {
    for _ in 0..random.u8(2..6) {
        for (signal, millis) in [(Signal::SIGSTOP, 200..550), (Signal::SIGCONT, 20..200)] {
            cluster.signal(node, signal);
            tokio::time::sleep(Duration::from_millis(random.u64(millis))).await;
        }
    }
}
