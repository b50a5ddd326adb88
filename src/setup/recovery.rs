//! Changes the directories of a stopped node when its cluster's quorum is recovered.
//!
//! The recovered cluster gets a new id. Nodes refuse every node with another id, so the old voters can never disturb the new
//! quorum, and a surviving node takes part only after [`join`].

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use abreast_config::NodeConfig;
use abreast_net::{Dialer, NetError};
use abreast_record::{ClusterId, NodeId, PartitionId};
use abreast_storage::directory::DataDirectory;
use anyhow::{Context, bail, ensure};

use crate::controller::client::AddressBook;
use crate::controller::founding::{self, Standing};
use crate::controller::quorum::{self, Contact, Contacts, StoredQuorum};
use crate::controller::recovery::{self, Loss, Outlook};
use crate::metadata::{Image, TRANSACTIONS_TOPIC};
use crate::node::CertificateFiles;

/// The locked directories of a node that is not running.
struct StoppedNode {
    data: DataDirectory,
    /// The directory that has the Raft log, if that is not the data directory.
    metadata: Option<DataDirectory>,
    has_log: bool,
}

/// Opens the directory under the id that it has, because `cluster.id` may already have been changed.
fn open_as_it_is(path: &Path, node: NodeId) -> anyhow::Result<DataDirectory> {
    let identity = DataDirectory::peek(path)?.with_context(|| format!("{path:?} holds no data"))?;
    ensure!(
        path.join("identity").metadata()?.uid() == nix::unistd::geteuid().as_raw(),
        "run this as the user who owns {path:?}, or the node could not write its files afterwards"
    );
    Ok(DataDirectory::open(path, identity.cluster, node)?)
}

impl StoppedNode {
    fn open(NodeConfig { node, .. }: &NodeConfig) -> anyhow::Result<StoppedNode> {
        let data =
            open_as_it_is(&node.data_directory, node.node_id).context("the node must have its data, and be stopped")?;
        let holder = quorum::log_directory(data.path(), node.metadata_directory.as_deref())?;
        let other = holder.as_deref().filter(|&path| path != data.path());
        Ok(StoppedNode {
            metadata: other.map(|path| open_as_it_is(path, node.node_id)).transpose()?,
            has_log: holder.is_some(),
            data,
        })
    }

    fn log_holder(&self) -> &DataDirectory {
        self.metadata.as_ref().unwrap_or(&self.data)
    }

    /// The data directory goes last, so that a command which is cut short can be repeated.
    fn move_to_cluster(&mut self, cluster: ClusterId) -> anyhow::Result<()> {
        for directory in self.metadata.iter_mut().chain([&mut self.data]) {
            directory.raise_format(crate::metadata::FeatureLevel(2).format())?;
            directory.move_to_cluster(cluster)?;
        }
        Ok(())
    }
}

async fn ask_voters(
    config: &NodeConfig,
    mut voters: Contacts,
) -> anyhow::Result<Vec<(NodeId, Result<Standing, NetError>)>> {
    voters.retain(|voter| voter.node != config.node.node_id);
    let dialer = Dialer::new(CertificateFiles::read(config)?.load(config)?.credentials.trust);
    Ok(founding::ask_each(&dialer, &voters).await)
}

/// A recovery that has been checked, and has changed nothing yet. It holds the locks of the survivor's directories.
pub struct Plan {
    /// The survivor's metadata.
    pub before: Image,
    pub after: Image,
    pub outlooks: Vec<(PartitionId, Outlook)>,
    node: StoppedNode,
    quorum: StoredQuorum,
    address: String,
}

impl Plan {
    /// Fails unless the lost nodes leave the quorum with no majority, and no other voter still has the cluster's data.
    pub async fn new(config: &NodeConfig, lost: BTreeSet<NodeId>, keeps_replicas: bool) -> anyhow::Result<Plan> {
        let survivor = config.node.node_id;
        let node = StoppedNode::open(config)?;
        let address = config.node.controller_address().filter(|_| node.has_log).map(ToString::to_string);
        let address = address.with_context(|| format!("node {survivor} keeps no metadata; run this on a voter"))?;
        let quorum = StoredQuorum::open(node.log_holder())?;
        let before = quorum.image.clone();
        ensure!(
            before.version > 0,
            "node {survivor} has never received the cluster's metadata; run this on another voter"
        );
        ensure!(!lost.contains(&survivor), "--lost names node {survivor}, which is this node");
        if let Some(unknown) = lost.iter().find(|id| !before.nodes.contains_key(id) && !before.controllers.contains(id))
        {
            bail!("--lost names node {unknown}, which the cluster does not have");
        }
        let left = before.voters.keys().filter(|voter| !lost.contains(voter)).count();
        ensure!(
            2 * left <= before.voters.len()
                || before.recoveries.last().is_some_and(|last| last.former_cluster == node.data.identity().cluster),
            "a majority of the voters is not lost, so the quorum works once they run; then use `abreast cluster replace-voter`"
        );
        ensure!(
            !before.level.is_first() || before.topic_named(TRANSACTIONS_TOPIC).is_none(),
            "a recovery needs feature level 2, which needs the name of the topic {TRANSACTIONS_TOPIC} for itself"
        );
        let voters = before.voters.iter().map(|(&node, voter)| Contact { node, address: voter.address.clone() });
        let former_cluster = node.data.identity().cluster;
        for (voter, answer) in ask_voters(config, voters.collect()).await? {
            match answer {
                Ok(Standing::Member { former, .. }) if former.contains(&former_cluster) => {
                    bail!(
                        "the cluster has already been recovered on node {voter}; run `abreast cluster recover --join` here"
                    )
                }
                Ok(Standing::Blank { .. }) | Err(NetError::Lost(_)) => {}
                _ => bail!("voter {voter} is running; stop every node first"),
            }
        }
        let time = abreast_record::unix_millis(SystemTime::now());
        let loss = Loss { former_cluster, survivor, address: address.clone(), lost, keeps_replicas, time };
        let (after, outlooks) = recovery::recover(&before, &loss);
        Ok(Plan { before, after, outlooks, node, quorum, address })
    }

    /// See [`StoredQuorum::last_entry`].
    pub fn last_entry(&self) -> (u64, u64) {
        self.quorum.last_entry
    }

    /// Returns the cluster's new id.
    pub fn execute(mut self) -> anyhow::Result<ClusterId> {
        quorum::set_aside(self.node.log_holder(), self.node.data.identity().cluster, false)?;
        self.quorum.replace(&self.after, self.address)?;
        let cluster = ClusterId(fastrand::u64(1..));
        self.node.move_to_cluster(cluster)?;
        Ok(cluster)
    }
}

/// Brings a stopped node, with its data, into the cluster that was recovered on another node. Returns that cluster's id.
pub async fn join(config: &NodeConfig) -> anyhow::Result<ClusterId> {
    let mut node = StoppedNode::open(config)?;
    let own = node.data.identity().cluster;
    // This node too may have been recovered, by mistake. Then the two have an earlier id in common.
    let stored = node.has_log.then(|| StoredQuorum::open(node.log_holder()).ok()).flatten();
    let recoveries = stored.map(|stored| stored.image.recoveries).unwrap_or_default();
    let is_ours = |id: &ClusterId| *id == own || recoveries.iter().any(|recovery| recovery.former_cluster == *id);
    let answers = ask_voters(config, AddressBook::open(&config.node, node.data.voters()).all()).await?;
    let recovered = answers.into_iter().find_map(|(_, answer)| match answer {
        Ok(Standing::Member { cluster, former, .. }) if cluster == own && !former.is_empty() => Some(cluster),
        Ok(Standing::Member { cluster, former, .. }) if former.iter().any(is_ours) && !is_ours(&cluster) => {
            Some(cluster)
        }
        _ => None,
    });
    let cluster = recovered
        .context("no voter answers for a recovered cluster; first start the node on which it was recovered")?;
    if cluster != own {
        quorum::set_aside(node.log_holder(), own, true)?;
        node.move_to_cluster(cluster)?;
        quorum::forget_location(&node.data)?;
    }
    Ok(cluster)
}
