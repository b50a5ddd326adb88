//! What is done to the nodes. With `min.insync.replicas=2`, at most one may lose data at a time.

use std::time::Duration;

use abreast_record::NodeId;
use anyhow::Context;

use crate::local::{LocalCluster, Signal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Pause,
    Stutter,
    Stop,
    PowerCut,
    Wipe,
    KillAll,
    Blackout,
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
            Fault::KillAll => "kill of all nodes",
            Fault::Blackout => "power cut of all nodes",
        })
    }
}

pub(super) struct Done {
    pub words: String,
    pub discarded_bytes: u64,
}

impl Fault {
    pub(super) fn within_promise(sync: bool) -> impl Iterator<Item = Fault> {
        [Fault::Kill, Fault::Pause, Fault::Stutter, Fault::Stop, Fault::PowerCut, Fault::Wipe, Fault::KillAll]
            .into_iter()
            .chain(sync.then_some(Fault::Blackout))
    }

    /// Leaves its victims dead, for the caller to restart. Some of the time a second node is killed meanwhile.
    pub(super) async fn inflict(self, cluster: &mut LocalCluster, random: &mut fastrand::Rng) -> anyhow::Result<Done> {
        let mut nodes = cluster.running();
        random.shuffle(&mut nodes);
        let hits_all = matches!(self, Fault::KillAll | Fault::Blackout);
        let (victims, others) = nodes.split_at(if hits_all { nodes.len() } else { 1 });
        let mut words = if hits_all { self.to_string() } else { format!("{self} of node {}", victims[0]) };
        match self {
            Fault::Pause => cluster.signal(victims[0], Signal::SIGSTOP),
            Fault::Stutter => stutter(cluster, victims[0], random).await,
            Fault::Stop => cluster.stop(victims).await?,
            _ => cluster.kill(victims),
        }
        let mut discarded_bytes = 0;
        for &victim in victims {
            discarded_bytes +=
                self.harm_disk(cluster, victim, random).with_context(|| format!("cannot carry out the {words}"))?;
        }
        if matches!(self, Fault::PowerCut | Fault::Blackout) {
            words += &format!(", losing {discarded_bytes} unsynced bytes");
        }
        // Sometimes over before the controller notices, and sometimes not.
        tokio::time::sleep(Duration::from_millis(random.u64(..2000))).await;
        if let Some(&second) = others.first().filter(|_| random.u8(..3) == 0) {
            cluster.kill(&[second]);
            words += &format!(", then kill of node {second}");
        }
        cluster.signal(victims[0], Signal::SIGCONT);
        Ok(Done { words, discarded_bytes })
    }

    fn harm_disk(self, cluster: &LocalCluster, node: NodeId, random: &mut fastrand::Rng) -> std::io::Result<u64> {
        let data = cluster.layout.node_directory(node).join("data");
        match self {
            Fault::PowerCut | Fault::Blackout => {
                abreast_storage::disk::discard_unsynced(&data.join("partitions"), random)
            }
            Fault::Wipe => std::fs::remove_dir_all(data).map(|()| 0),
            _ => Ok(0),
        }
    }
}

/// Pauses that are too short to get a node fenced, and long enough to get it evicted early.
async fn stutter(cluster: &LocalCluster, node: NodeId, random: &mut fastrand::Rng) {
    for _ in 0..random.u8(2..6) {
        for (signal, millis) in [(Signal::SIGSTOP, 200..550), (Signal::SIGCONT, 20..200)] {
            cluster.signal(node, signal);
            tokio::time::sleep(Duration::from_millis(random.u64(millis))).await;
        }
    }
}
