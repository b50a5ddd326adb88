//! Reads and replaces the Raft log and the snapshot of a voter that is not running, to recover a lost quorum.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use abreast_record::ClusterId;
use abreast_storage::directory::DataDirectory;
use abreast_storage::sealed;
use anyhow::Context;
use openraft::type_config::alias::{LeaderIdOf, LogIdOf, SnapshotMetaOf};
use openraft::{BasicNode, EntryPayload, Membership, StoredMembership};

use super::format::SnapshotMeta;
use super::log::{self, LogStore};
use super::{Types, machine};
use crate::metadata::Image;

/// A stopped voter's share of the quorum. It owns the open Raft log.
pub struct StoredQuorum {
    /// The metadata after every entry of the log. An entry that this voter does not know to be committed may have been.
    pub image: Image,
    log: LogStore,
    snapshot_file: PathBuf,
    /// The term and the index of the last entry. Of two voters, the one with the higher pair has all that the other has
    /// committed.
    pub last_entry: (u64, u64),
}

/// Copies a voter's Raft files into a subdirectory that is named after the cluster's id until now. With `is_removing`, the
/// voter then has no Raft log, and joins as a new one.
pub fn set_aside(directory: &DataDirectory, former: ClusterId, is_removing: bool) -> anyhow::Result<()> {
    let copies = directory.quorum().join(format!("before-{former}"));
    std::fs::create_dir_all(&copies).with_context(|| format!("cannot create {copies:?}"))?;
    // The log goes last, so that a snapshot never stays behind without it.
    for name in [machine::FILE, log::FILE] {
        let path = directory.quorum().join(name);
        if path.exists() {
            // A recovery that is repeated after a crash must keep the first copy, of which the log is written last.
            if !copies.join(log::FILE).exists() {
                sealed::replace(
                    &copies.join(name),
                    &std::fs::read(&path).with_context(|| format!("cannot read {path:?}"))?,
                )?;
            }
            if is_removing {
                std::fs::remove_file(&path).with_context(|| format!("cannot remove {path:?}"))?;
            }
        }
    }
    Ok(sealed::sync_parent(&copies)?)
}

impl StoredQuorum {
    pub fn open(directory: &DataDirectory) -> anyhow::Result<StoredQuorum> {
        let log = LogStore::open(&directory.quorum(), directory.identity().node, directory.reserve())?;
        let snapshot_file = directory.quorum().join(machine::FILE);
        let snapshot = sealed::load::<(SnapshotMeta, Image)>(&snapshot_file)?;
        let (meta, mut image) =
            snapshot.map(|(meta, image)| (SnapshotMetaOf::<Types>::from(meta), image)).unwrap_or_default();
        let mut last = meta.last_log_id;
        for entry in log.entries() {
            if let EntryPayload::Normal(set) = &entry.payload
                && meta.last_log_id.is_none_or(|covered| covered.index < entry.log_id.index)
            {
                image.apply(set);
            }
            last = last.max(Some(entry.log_id));
        }
        let last_entry = last.map_or((0, 0), |last| (last.leader_id.term, last.index));
        Ok(StoredQuorum { image, last_entry, log, snapshot_file })
    }

    /// Makes this voter, at `address`, the only one of a quorum whose metadata is `image`.
    pub fn replace(self, image: &Image, address: String) -> anyhow::Result<()> {
        let me = self.log.origin().0;
        let leader_id = LeaderIdOf::<Types> { term: self.last_entry.0.max(self.log.term()) + 1, node_id: me };
        let last = LogIdOf::<Types> { leader_id, index: self.last_entry.1 + 1 };
        let membership = Membership::new(vec![BTreeSet::from([me])], BTreeMap::from([(me, BasicNode::new(address))]))?;
        let meta = SnapshotMetaOf::<Types> {
            last_log_id: Some(last),
            last_membership: StoredMembership::new(Some(last), membership),
        };
        sealed::save(&self.snapshot_file, image.level.format(), &(SnapshotMeta::from(meta), image))?;
        Ok(self.log.restart_after(last)?)
    }
}
