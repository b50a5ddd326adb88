//! A node's data directory: its lock, its identity, and the mark that a clean stop leaves.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use abreast_record::{ClusterId, DirectoryId, NodeEpoch, NodeId, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::{FIRST_FORMAT, Reserve, StorageError, sealed};

const IDENTITY: &str = "identity";
const LOCK: &str = "lock";
const CLEAN_STOP: &str = "clean-stop";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub cluster: ClusterId,
    pub node: NodeId,
    pub directory: DirectoryId,
}

/// Written once every log is synced and closed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CleanStop {
    pub node_epoch: NodeEpoch,
    /// Where each log ended, so that one that has since shrunk or vanished is noticed.
    pub log_ends: Vec<(PartitionId, Offset)>,
}

/// Held for the life of the process. The lock ends with it, however it ends.
#[derive(Debug)]
pub struct DataDirectory {
    path: PathBuf,
    identity: Identity,
    /// The format of the identity file, which stands for the whole directory.
    format: AtomicU32,
    opening: u64,
    reserve: Reserve,
    _lock: File,
}

impl DataDirectory {
    /// Locks the directory, and gives a blank one its identity.
    pub fn open(path: &Path, cluster: ClusterId, node: NodeId) -> Result<DataDirectory, StorageError> {
        std::fs::create_dir_all(path).doing("create the data directory", path)?;
        // Before the lock file is made, so that a directory that is refused stays untouched.
        read_identity(path, cluster, node)?;
        let lock_path = path.join(LOCK);
        let lock = File::options().read(true).write(true).create(true).truncate(false).open(&lock_path);
        let lock = lock.doing("open", &lock_path)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(StorageError::InUse { path: path.to_owned() }),
            Err(TryLockError::Error(cause)) => return Err(cause).doing("lock", &lock_path),
        }
        let (format, identity) = match read_identity(path, cluster, node)? {
            Some(found) => found,
            None => {
                let identity = Identity { cluster, node, directory: DirectoryId(fastrand::u64(1..)) };
                sealed::save(&path.join(IDENTITY), FIRST_FORMAT, &identity)?;
                sealed::sync_parent(path)?;
                (FIRST_FORMAT, identity)
            }
        };
        let opening = count_opening(&lock).doing("write", &lock_path)?;
        let directory = DataDirectory {
            path: path.to_owned(),
            identity,
            format: AtomicU32::new(format),
            opening,
            reserve: Reserve::in_directory(path),
            _lock: lock,
        };
        for inner in [directory.partitions(), directory.quorum()] {
            // Records and the verifiers of passwords are for the node's user alone.
            DirBuilder::new().recursive(true).mode(0o700).create(&inner).doing("create", &inner)?;
        }
        sealed::sync_parent(&lock_path)?;
        Ok(directory)
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// The oldest format that a binary must read to open this directory.
    pub fn format(&self) -> u32 {
        self.format.load(Relaxed)
    }

    /// Durably marks the directory as being of `format`, unless it is of that or a newer format already. From then on
    /// an older binary refuses the directory before it changes anything in it. Calls must not overlap.
    pub fn raise_format(&self, format: u32) -> Result<(), StorageError> {
        if format > self.format() {
            self.reserve.spend(|| sealed::save(&self.path.join(IDENTITY), format, &self.identity))?;
            self.format.store(format, Relaxed);
        }
        Ok(())
    }

    /// Rises each time the directory is opened, which orders the processes that have used it.
    pub fn opening(&self) -> u64 {
        self.opening
    }

    /// Holds one directory for each partition that has been written to.
    pub fn partitions(&self) -> PathBuf {
        self.path.join("partitions")
    }

    /// Holds a controller voter's Raft log, vote and snapshot.
    pub fn quorum(&self) -> PathBuf {
        self.path.join("quorum")
    }

    /// A file with the controller voters that the node last knew of.
    pub fn voters(&self) -> PathBuf {
        self.path.join("voters")
    }

    pub fn reserve(&self) -> Reserve {
        self.reserve.clone()
    }

    /// Reads the mark of a clean stop and durably removes it, so that a crash from here on is seen as one.
    pub fn take_clean_stop(&self) -> Result<Option<CleanStop>, StorageError> {
        let path = self.path.join(CLEAN_STOP);
        let mark = match sealed::load(&path) {
            Ok(None) => return Ok(None),
            Err(StorageError::Corrupt { .. }) => None,
            other => other?,
        };
        std::fs::remove_file(&path).doing("remove", &path)?;
        sealed::sync_parent(&path)?;
        Ok(mark)
    }

    pub fn mark_clean_stop(&self, mark: &CleanStop) -> Result<(), StorageError> {
        self.reserve.spend(|| sealed::save(&self.path.join(CLEAN_STOP), FIRST_FORMAT, mark))
    }
}

/// Returns the identity with its format, or `None` for a blank directory.
fn read_identity(path: &Path, cluster: ClusterId, node: NodeId) -> Result<Option<(u32, Identity)>, StorageError> {
    let problem = match sealed::load_with_format::<Identity>(&path.join(IDENTITY))? {
        Some((_, found)) if found.cluster != cluster => {
            format!("belongs to another cluster, {}, and this node's cluster.id is {cluster}", found.cluster)
        }
        Some((_, found)) if found.node != node => format!("belongs to node {}, and this is node {node}", found.node),
        Some(found) => return Ok(Some(found)),
        None => {
            let names = std::fs::read_dir(path).doing("list", path)?.flatten().map(|entry| entry.file_name());
            let mut others = names.filter(|name| ![LOCK, "identity.new", "lost+found"].iter().any(|own| name == own));
            let Some(other) = others.next() else { return Ok(None) };
            format!("holds {other:?} but no `{IDENTITY}` file; give the node an empty directory")
        }
    };
    Err(StorageError::Foreign { path: path.to_owned(), problem })
}

/// The count is rewritten in place, which works on a full disk.
fn count_opening(lock: &File) -> std::io::Result<u64> {
    let mut stored = [0; 8];
    let count = lock.read_exact_at(&mut stored, 0).map_or(0, |()| u64::from_be_bytes(stored)).wrapping_add(1);
    lock.write_all_at(&count.to_be_bytes(), 0)?;
    lock.sync_data()?;
    Ok(count)
}
