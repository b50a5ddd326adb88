//! A node's own durable note of the cluster's feature level.

use std::sync::Arc;

use abreast_storage::directory::DataDirectory;

use crate::metadata::FeatureLevel;

/// The highest feature level that this node has ever seen, kept as the format of its data directory.
///
/// A node raises the mark before it acts on a new level. So an older binary refuses the directory before it changes
/// anything there, and a restarted node knows the level before it has read any metadata.
#[derive(Clone)]
pub(crate) struct LevelMark(pub Arc<DataDirectory>);

impl LevelMark {
    pub fn get(&self) -> FeatureLevel {
        FeatureLevel(self.0.format() as u16)
    }

    /// Returns once the mark is on disk. Calls must not overlap.
    pub async fn raise(&self, level: FeatureLevel) -> anyhow::Result<()> {
        if level > self.get() {
            let directory = self.0.clone();
            tokio::task::spawn_blocking(move || directory.raise_format(level.format())).await??;
            tracing::info!(
                feature_level = level.0,
                "the cluster's feature level is {level}, so older binaries no longer open this node's data"
            );
        }
        Ok(())
    }
}
