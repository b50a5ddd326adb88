//! The file `founding` in a data directory, which makes the steps of a founding safe against a crash.

use std::fs::File;
use std::path::{Path, PathBuf};

use abreast_config::{ClusterName, NodeSettings};
use abreast_record::ClusterId;
use abreast_storage::directory::DataDirectory;
use abreast_storage::sealed;
use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::Decision;
use crate::controller::quorum::{self, Founders, VoterId};
use crate::metadata::FeatureLevel;

/// The file's contents.
#[derive(Serialize, Deserialize)]
struct Record {
    /// The `cluster.id` under which the directory was filled.
    name: String,
    stage: Stage,
}

/// How far the node has got. Raft runs only in the last stage, so an identity in an earlier stage has never voted.
#[derive(Serialize, Deserialize)]
enum Stage {
    /// Other voters may have been told of this identity, and may have founded a cluster with it.
    Blank(VoterId),
    /// The directory is being filled for a founder.
    Founding { me: VoterId, cluster: ClusterId, founders: Founders },
    /// The founders are empty on a node that has joined.
    Member(Founders),
}

fn record_path(directory: &Path) -> PathBuf {
    directory.join("founding")
}

fn save(settings: &NodeSettings, stage: Stage) -> anyhow::Result<()> {
    let record = Record { name: settings.cluster_id.to_string(), stage };
    Ok(sealed::save(&record_path(&settings.data_directory), FeatureLevel(2).format(), &record)?)
}

/// The first voters, if this directory's node has founded its cluster together with them.
pub(crate) fn founders_of(directory: &DataDirectory) -> anyhow::Result<Founders> {
    match sealed::load(&record_path(directory.path()))? {
        Some(Record { stage: Stage::Member(founders), .. }) => Ok(founders),
        _ => Ok(Founders::new()),
    }
}

/// A data directory that belongs to no cluster yet. It holds a lock, so that no other process fills the directory.
pub(crate) struct BlankDirectory {
    /// The identity under which this node would be a founder.
    pub(super) id: VoterId,
    _lock: File,
}

/// The state in which a node has found its data directory.
pub(crate) enum Opened {
    Member(DataDirectory),
    Blank(BlankDirectory),
}

/// Opens the node's data directory, if the node can tell its cluster's id without asking.
pub(crate) fn open(settings: &NodeSettings) -> anyhow::Result<Opened> {
    let path = &settings.data_directory;
    let name = match &settings.cluster_id {
        ClusterName::Id(cluster) => return Ok(Opened::Member(DataDirectory::open(path, *cluster, settings.node_id)?)),
        ClusterName::Founding(name) => name,
    };
    std::fs::create_dir_all(path).with_context(|| format!("cannot create the data directory {path:?}"))?;
    let lock = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
    ensure!(lock.try_lock().is_ok(), "another process is using {path:?}");
    let id = match (DataDirectory::peek(path)?, sealed::load::<Record>(&record_path(path))?) {
        (Some(identity), None) => {
            bail!("{path:?} belongs to the cluster {}, and this node's cluster.id is {name}", identity.cluster)
        }
        (Some(_), Some(record)) if record.name != *name => {
            bail!("{path:?} belongs to the cluster {:?}, and this node's cluster.id is {name}", record.name)
        }
        (_, Some(Record { stage: Stage::Founding { me, cluster, founders }, .. })) if me.node == settings.node_id => {
            return finish_founding(settings, me, cluster, founders).map(Opened::Member);
        }
        (Some(identity), Some(record)) => {
            let directory = DataDirectory::open(path, identity.cluster, settings.node_id)?;
            if let Stage::Blank(_) = record.stage {
                save(settings, Stage::Member(Founders::new()))?;
            }
            return Ok(Opened::Member(directory));
        }
        (None, Some(Record { stage: Stage::Blank(id), .. })) if id.node == settings.node_id => id,
        (None, _) => VoterId::random(settings.node_id),
    };
    save(settings, Stage::Blank(id))?;
    Ok(Opened::Blank(BlankDirectory { id, _lock: lock }))
}

fn finish_founding(
    settings: &NodeSettings,
    me: VoterId,
    cluster: ClusterId,
    founders: Founders,
) -> anyhow::Result<DataDirectory> {
    let directory = DataDirectory::open(&settings.data_directory, cluster, me.node)?;
    quorum::bootstrap(&directory, me, &founders)?;
    save(settings, Stage::Member(founders))?;
    Ok(directory)
}

impl BlankDirectory {
    pub(super) fn fill(self, settings: &NodeSettings, decision: Decision) -> anyhow::Result<DataDirectory> {
        match decision {
            Decision::Found(cluster, founders) => {
                save(settings, Stage::Founding { me: self.id, cluster, founders: founders.clone() })?;
                finish_founding(settings, self.id, cluster, founders)
            }
            Decision::Join(cluster) => {
                let directory = DataDirectory::open(&settings.data_directory, cluster, settings.node_id)?;
                save(settings, Stage::Member(Founders::new()))?;
                Ok(directory)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use abreast_config::NodeConfig;

    use super::*;

    fn settings(root: &Path, name: &str) -> NodeSettings {
        let given = [("node.id", "1"), ("cluster.id", name), ("controller.quorum.voters", "1@localhost:1")];
        let given = given.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        NodeConfig::from_overrides(&given, Default::default(), root).unwrap().node
    }

    fn blank_id(settings: &NodeSettings) -> VoterId {
        let Opened::Blank(blank) = open(settings).unwrap() else { panic!("the directory is not blank") };
        blank.id
    }

    #[test]
    fn a_founding_that_a_crash_cut_short_is_finished_once_and_never_repeated() {
        let root = tempfile::tempdir().unwrap();
        let node = settings(root.path(), "shop");
        let me = blank_id(&node);
        assert_eq!(blank_id(&node), me);
        let founders = Founders::from([(me, "localhost:1".into())]);
        save(&node, Stage::Founding { me, cluster: ClusterId(7), founders }).unwrap();
        let log = root.path().join("data/quorum/log");
        assert!(
            matches!(open(&node).unwrap(), Opened::Member(directory) if directory.identity().cluster == ClusterId(7))
        );
        std::fs::remove_file(&log).unwrap();
        assert!(matches!(open(&node).unwrap(), Opened::Member(_)) && !log.exists());
        assert!(open(&settings(root.path(), "other")).is_err_and(|error| error.to_string().contains("\"shop\"")));
    }
}
