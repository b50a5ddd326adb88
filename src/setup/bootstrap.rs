//! Bootstraps the controller quorum of a new cluster. This happens only once: with the cluster's id in its file, a node
//! on an empty data directory always joins the existing cluster.

use abreast_config::NodeSettings;
use abreast_record::ClusterId;
use abreast_storage::directory::DataDirectory;
use anyhow::Context;

use crate::controller::quorum::{self, Founders, VoterId};

/// Writes the initial quorum state into each voter's data directory. Fails if any of these directories was used before.
pub(super) fn bootstrap_quorum(cluster: ClusterId, voters: &[&NodeSettings]) -> anyhow::Result<()> {
    let mut founders = Founders::new();
    let mut directories = Vec::new();
    for settings in voters {
        let id = VoterId::random(settings.node_id);
        founders.insert(
            id,
            settings.controller_address().context("a voter does not have the controller role")?.to_string(),
        );
        let directory = DataDirectory::open(&settings.data_directory, cluster, id.node)?;
        anyhow::ensure!(directory.open_count() == 1, "{:?} has been used before", settings.data_directory);
        directories.push((id, directory));
    }
    for (id, directory) in directories {
        quorum::bootstrap(&directory, id, &founders)?;
        // Free the reserved disk space, because the directory may still have to be copied to its host.
        directory.reserve().release();
    }
    Ok(())
}
