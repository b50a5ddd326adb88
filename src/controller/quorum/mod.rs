//! The Raft quorum that keeps the metadata log.
//!
//! A voter's identity is its node id together with a random id that is stored in its Raft log. A voter that loses its
//! disk forgets its votes, and must not vote again as the same member. Because the identity is lost with the disk, that
//! voter can only come back as a new member. A disk that is restored from an older copy keeps its identity, and
//! `restart.rs` deals with that.

mod directory;
pub mod format;
mod heartbeat;
mod journal;
mod lease;
mod log;
mod machine;
mod network;
mod restart;
mod stored;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use abreast_record::{DirectoryId, NodeId};
use abreast_storage::StorageError;
use abreast_storage::directory::DataDirectory;
use anyhow::Context;
use openraft::{BasicNode, SnapshotPolicy};
use serde::{Deserialize, Serialize};

pub use self::directory::{check_directory, forget_location, log_directory, open_directory};
use self::lease::LeaderLease;
use self::log::LogStore;
pub use self::machine::{AppliedMetadata, MetadataStateMachine};
pub(crate) use self::network::{Contact, Contacts, Network, RaftCall};
pub use self::stored::{StoredQuorum, set_aside};
use super::LevelMark;
use crate::metadata::{ChangeSet, FeatureLevel};

/// A snapshot is taken after this many Raft log entries.
const ENTRIES_PER_SNAPSHOT: u64 = 500;

/// A voter's identity in Raft. It is written as `NODE/DISK`, with the disk id in hexadecimal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct VoterId {
    pub node: NodeId,
    /// The random id that was drawn when the voter's Raft log was created.
    pub disk: DirectoryId,
}

impl std::fmt::Display for VoterId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.node, self.disk)
    }
}

impl From<VoterId> for String {
    fn from(id: VoterId) -> String {
        id.to_string()
    }
}

impl TryFrom<String> for VoterId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<VoterId, Self::Error> {
        let parts = text
            .split_once('/')
            .and_then(|(node, disk)| Some((node.parse().ok()?, u64::from_str_radix(disk, 16).ok()?)));
        parts
            .map(|(node, disk)| VoterId { node: NodeId(node), disk: DirectoryId(disk) })
            .ok_or("not a voter's identity")
    }
}

impl VoterId {
    /// A new identity with a random disk id.
    pub fn random(node: NodeId) -> VoterId {
        VoterId { node, disk: DirectoryId(fastrand::u64(1..)) }
    }
}

openraft::declare_raft_types!(
    /// A write's result says whether its changes took effect.
    pub Types: D = ChangeSet, R = bool, NodeId = VoterId, Node = BasicNode
);

/// A handle to this voter's Raft instance.
pub type Raft = openraft::Raft<Types, MetadataStateMachine>;

/// The voters that a cluster begins with, and the addresses of their controller listeners.
pub type Founders = BTreeMap<VoterId, String>;

/// Writes the first Raft log into the data directory of one founder. This is the only way to create a cluster.
pub fn bootstrap(directory: &DataDirectory, me: VoterId, founders: &Founders) -> Result<(), StorageError> {
    // The first controller starts the cluster at the feature level that its directory is marked with.
    directory.raise_format(FeatureLevel::HIGHEST.format())?;
    LogStore::create(&directory.quorum(), me, founders.clone())
}

/// This node's member of the Raft quorum. It owns the running Raft instance, and gives read access to the metadata that
/// Raft has applied.
pub struct Quorum {
    pub me: VoterId,
    pub raft: Raft,
    pub applied: AppliedMetadata,
    pub level_mark: LevelMark,
    pub network: Network,
    pub lease: LeaderLease,
}

impl Quorum {
    /// Opens the Raft log and the snapshot, and starts Raft. On a founder's first start, it also sets the first voters.
    pub async fn start(data: &DataDirectory, election_timeout: Duration, network: Network) -> anyhow::Result<Quorum> {
        let directory = &data.quorum();
        let node = data.identity().node;
        let remedy =
            || format!("if the other voters are healthy, remove {directory:?}; this voter will refill from them");
        let with_remedy = |error: StorageError| match error {
            // Such a file is whole, and may be the only copy of the metadata.
            StorageError::NewerFormat { .. } => anyhow::anyhow!("{error}"),
            _ => anyhow::anyhow!("{error}; {}", remedy()),
        };
        let log = LogStore::open(directory, node, data.reserve()).map_err(with_remedy)?;
        let machine = MetadataStateMachine::open(directory, data.reserve()).map_err(with_remedy)?;
        let (me, founders) = log.origin();
        let applied = machine.applied();
        let timeout = election_timeout.as_millis() as u64;
        let config = openraft::Config {
            // Raft's clock ticks five times in this interval, also when it is idle. A failed leader is found through the
            // nodes' own heartbeats, so these can be rare.
            heartbeat_interval: timeout * 2 / 3,
            election_timeout_min: timeout,
            election_timeout_max: 2 * timeout,
            enable_pre_vote: Some(true),
            // The leader refills a restored voter, and does not stop when it finds that voter's log to be shorter.
            allow_log_reversion: Some(true),
            // A leader that restarts must be elected again, because its disk may lack entries that it has sent.
            enable_leader_restore: Some(false),
            snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_PER_SNAPSHOT),
            max_in_snapshot_log_to_keep: 100,
            max_payload_entries: 32,
            install_snapshot_timeout: 30_000,
            ..Default::default()
        };
        let level_mark = network.level_mark.clone();
        let raft =
            Raft::new(me, Arc::new(config.validate()?), network.clone(), log, machine).await.with_context(remedy)?;
        network.restart_guard.attach(raft.clone());
        if !founders.is_empty() && !raft.is_initialized().await? {
            let members: BTreeMap<_, _> =
                founders.into_iter().map(|(id, address)| (id, BasicNode::new(address))).collect();
            raft.initialize(members).await?;
        }
        Ok(Quorum { me, raft, applied, level_mark, network, lease: LeaderLease::new(2 * election_timeout) })
    }
}

#[cfg(test)]
mod tests {
    use openraft::testing::log::{StoreBuilder, Suite};

    use super::*;

    impl From<u64> for VoterId {
        fn from(node: u64) -> VoterId {
            VoterId { node: NodeId(node as u32), disk: DirectoryId(1) }
        }
    }

    struct OnDisk;

    impl StoreBuilder<Types, LogStore, MetadataStateMachine, tempfile::TempDir> for OnDisk {
        async fn build(
            &self,
        ) -> Result<(tempfile::TempDir, LogStore, MetadataStateMachine), openraft::StorageError<Types>> {
            let directory = tempfile::tempdir().unwrap();
            let reserve = abreast_storage::Reserve::in_directory(directory.path());
            let (log, machine) = (
                LogStore::open(directory.path(), NodeId(0), reserve.clone()),
                MetadataStateMachine::open(directory.path(), reserve),
            );
            Ok((directory, log.unwrap(), machine.unwrap()))
        }
    }

    #[tokio::test]
    async fn a_raise_of_the_level_that_is_truncated_leaves_the_log_in_the_old_format() {
        tokio::task::LocalSet::new().run_until(truncate_a_raise_of_the_level()).await;
    }

    async fn truncate_a_raise_of_the_level() {
        use openraft::storage::{RaftLogStorage, RaftLogStorageExt};
        let (directory, mut log, _) = OnDisk.build().await.unwrap();
        let entry = |index: u64, format: u32| {
            let log_id = serde_json::json!({"leader_id": {"term": 1, "node_id": "1/1"}, "index": index});
            let payload = serde_json::json!({"Normal": {"format": format, "based_on": index, "changes": []}});
            let entry: format::Entry =
                serde_json::from_value(serde_json::json!({"log_id": log_id, "payload": payload})).unwrap();
            openraft::type_config::alias::EntryOf::<Types>::from(entry)
        };
        let has_format_2 = || std::fs::read_to_string(directory.path().join("log")).unwrap().contains("abreast 2 ");
        log.blocking_append([entry(0, 1)]).await.unwrap();
        assert!(!has_format_2());
        log.blocking_append([entry(1, 2)]).await.unwrap();
        assert!(has_format_2());
        log.truncate_after(Some(entry(0, 1).log_id)).await.unwrap();
        assert!(!has_format_2());
        let reserve = abreast_storage::Reserve::in_directory(directory.path());
        let state = LogStore::open(directory.path(), NodeId(0), reserve).unwrap().get_log_state().await.unwrap();
        assert_eq!(state.last_log_id, Some(entry(0, 1).log_id));
    }

    #[tokio::test]
    async fn the_store_passes_openrafts_own_suite() {
        tokio::task::LocalSet::new().run_until(Suite::test_all(OnDisk)).await.unwrap();
    }
}
