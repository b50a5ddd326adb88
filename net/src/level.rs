//! Feature levels, and the requests that show and raise a cluster's level. Times on the wire are in milliseconds.
//!
//! A cluster's feature level says which formats its nodes may store and send to each other. Each release that brings
//! new formats has one new level, and the protocol version and the data format of that release have the same number.

use std::fmt;

use abreast_record::NodeId;
use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::Message;
use crate::rpc::Request;
use crate::{ErrorCode, Refusal};

/// One step in the history of Abreast's formats. The default is the level of the first release.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
#[serde(transparent)]
pub struct FeatureLevel(pub u16);

impl FeatureLevel {
    /// The level of the first release, which knows nothing of levels.
    pub const FIRST: FeatureLevel = FeatureLevel(1);
    /// The highest level that this build supports.
    pub const HIGHEST: FeatureLevel = FeatureLevel(2);

    pub fn is_first(&self) -> bool {
        *self == FeatureLevel::FIRST
    }

    /// The version of the data format that this level brought.
    pub fn format(self) -> u32 {
        self.0.into()
    }
}

impl Default for FeatureLevel {
    fn default() -> FeatureLevel {
        FeatureLevel::FIRST
    }
}

impl fmt::Display for FeatureLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

requests! {
    since 2;
    130: GetRelease => Release,
    132: GetReleases => Releases,
    134: RaiseLevel => LevelRaised,
}

wire! {
    /// Asks one node which release it runs. Both its client listener and its controller listener answer.
    pub struct GetRelease;

    /// The binary that a node runs, and the feature levels at which that binary can be part of a cluster.
    #[derive(serde::Serialize, serde::Deserialize)]
    pub struct Release {
        pub version: String,
        pub lowest_level: FeatureLevel,
        pub highest_level: FeatureLevel,
    }

    /// Asks any node for the cluster's feature level. That node asks every broker and voter which release it runs.
    pub struct GetReleases;

    /// The reply to [`GetReleases`].
    pub struct Releases {
        /// The version of the metadata that `level` comes from.
        pub version: u64,
        pub level: FeatureLevel,
        /// In order of id. A node that did not answer has no release.
        pub nodes: Vec<(NodeId, Option<Release>)>,
    }

    /// Raises the cluster's feature level. It changes nothing if the level is already at least this high.
    pub struct RaiseLevel {
        pub level: FeatureLevel,
        pub timeout: u32,
    }

    /// The reply to [`RaiseLevel`].
    pub struct LevelRaised {
        /// Metadata of this version shows the level.
        pub version: u64,
    }
}

impl Release {
    /// The release that this code is part of.
    pub fn this_build() -> Release {
        Release {
            version: env!("CARGO_PKG_VERSION").into(),
            lowest_level: FeatureLevel::FIRST,
            highest_level: FeatureLevel::HIGHEST,
        }
    }

    /// The release of a node that announces nothing, or that speaks only version 1 of the protocol.
    pub fn first() -> Release {
        Release { version: "0.1.0".into(), lowest_level: FeatureLevel::FIRST, highest_level: FeatureLevel::FIRST }
    }

    pub fn supports(&self, level: FeatureLevel) -> bool {
        (self.lowest_level..=self.highest_level).contains(&level)
    }
}

/// Checks that a cluster of these nodes can go to `level`. The refusal names each node that is in the way. A node that
/// is not running is given without a release, because nobody can know which binary it will start with.
pub fn check_raise<'a>(
    level: FeatureLevel,
    nodes: impl IntoIterator<Item = (NodeId, Option<&'a Release>)>,
) -> Result<(), Refusal> {
    let obstacle = |(node, release): (NodeId, Option<&Release>)| match release {
        Some(release) if release.supports(level) => None,
        Some(Release { version, highest_level, .. }) => Some(format!(
            "node {node} runs version {}, which supports feature levels up to {highest_level}: restart it with a newer \
             binary",
            version.escape_debug()
        )),
        None => Some(format!(
            "node {node} does not answer: start it, or take it out of the cluster with `abreast cluster remove {node}`"
        )),
    };
    let obstacles: Vec<String> = nodes.into_iter().filter_map(obstacle).collect();
    if obstacles.is_empty() {
        return Ok(());
    }
    let message = format!("the feature level cannot be raised to {level} yet; {}", obstacles.join("; "));
    Err(Refusal::new(ErrorCode::FeatureUpdateFailed, message))
}
