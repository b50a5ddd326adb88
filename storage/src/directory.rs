//! A node's data directory: its lock, its identity, and the marker file that a clean stop writes.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use abreast_record::{ClusterId, DirectoryId, NodeEpoch, NodeId, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use crate::error::IoContext;
use crate::{FIRST_FORMAT, Reserve, StorageError, sealed};

const IDENTITY_FILE: &str = "identity";
const LOCK_FILE: &str = "lock";
const CLEAN_STOP_FILE: &str = "clean-stop";
/// A directory that has only these files, or their temporary copies, is still blank. A node writes the last two before it
/// knows its cluster's id.
const BLANK_FILES: [&str; 5] = [IDENTITY_FILE, LOCK_FILE, "lost+found", "founding", "secret"];

/// The cluster and node that a data directory belongs to, and the directory's own id. Only the recovery of a lost
/// quorum changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub cluster: ClusterId,
    pub node: NodeId,
    pub directory: DirectoryId,
}

/// The marker of a clean stop. The node writes it after every log is synced and closed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CleanStop {
    pub node_epoch: NodeEpoch,
    /// The end offset of each log. The next start uses these to detect a log that has become shorter or is missing.
    pub log_ends: Vec<(PartitionId, Offset)>,
}

/// An open data directory. It owns the directory's lock and its [`Reserve`] of disk space.
///
/// A node calls [`open`](Self::open) and [`take_clean_stop`](Self::take_clean_stop) when it starts, keeps the value for
/// the life of the process, and calls [`mark_clean_stop`](Self::mark_clean_stop) after closing its logs. The kernel
/// releases the lock when the process ends, even after a crash.
#[derive(Debug)]
pub struct DataDirectory {
    path: PathBuf,
    identity: Identity,
    /// The format of the identity file, which stands for the whole directory.
    format: AtomicU32,
    open_count: u64,
    reserve: Reserve,
    _lock: File,
}

impl DataDirectory {
    /// Locks the directory. If the directory is blank, also writes its identity.
    pub fn open(path: &Path, cluster: ClusterId, node: NodeId) -> Result<DataDirectory, StorageError> {
        std::fs::create_dir_all(path).context("create the data directory", path)?;
        // Check the identity before creating the lock file, so that a refused directory is left unchanged.
        read_identity(path, cluster, node)?;
        let lock_path = path.join(LOCK_FILE);
        let lock = File::options().read(true).write(true).create(true).truncate(false).open(&lock_path);
        let lock = lock.context("open", &lock_path)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(StorageError::InUse { path: path.to_owned() }),
            Err(TryLockError::Error(cause)) => return Err(cause).context("lock", &lock_path),
        }
        let (format, identity) = match read_identity(path, cluster, node)? {
            Some(found) => found,
            None => {
                let identity = Identity { cluster, node, directory: DirectoryId(fastrand::u64(1..)) };
                sealed::save(&path.join(IDENTITY_FILE), FIRST_FORMAT, &identity)?;
                sealed::sync_parent(path)?;
                (FIRST_FORMAT, identity)
            }
        };
        let reserve = Reserve::in_directory(path);
        let open_count = reserve.retry_if_disk_full(|| increment_open_count(&lock).context("write", &lock_path))?;
        let directory = DataDirectory {
            path: path.to_owned(),
            identity,
            format: AtomicU32::new(format),
            open_count,
            reserve,
            _lock: lock,
        };
        for subdirectory in [directory.partitions(), directory.quorum()] {
            // These hold records and password verifiers, which only the node's own user may read.
            DirBuilder::new().recursive(true).mode(0o700).create(&subdirectory).context("create", &subdirectory)?;
        }
        sealed::sync_parent(&lock_path)?;
        Ok(directory)
    }

    /// The identity of the directory at `path`, or `None` if it is blank or missing. This changes nothing.
    pub fn peek(path: &Path) -> Result<Option<Identity>, StorageError> {
        Ok(if path.exists() { read_any_identity(path)?.map(|(_, identity)| identity) } else { None })
    }

    /// Durably gives the directory, with all that it holds, to another cluster.
    pub fn move_to_cluster(&mut self, cluster: ClusterId) -> Result<(), StorageError> {
        let identity = Identity { cluster, ..self.identity };
        self.reserve.retry_if_disk_full(|| sealed::save(&self.path.join(IDENTITY_FILE), self.format(), &identity))?;
        self.identity = identity;
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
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
            self.reserve.retry_if_disk_full(|| sealed::save(&self.path.join(IDENTITY_FILE), format, &self.identity))?;
            self.format.store(format, Relaxed);
        }
        Ok(())
    }

    /// How many times the directory has been opened, including this time. Of two processes that have used the
    /// directory, the later one has the higher count.
    pub fn open_count(&self) -> u64 {
        self.open_count
    }

    /// The directory that holds one subdirectory for each partition that has been written to.
    pub fn partitions(&self) -> PathBuf {
        self.path.join("partitions")
    }

    /// The directory that holds a controller voter's Raft log, vote and snapshot.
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

    /// Reads the clean-stop marker and durably removes it, so that a later crash is not mistaken for a clean stop.
    pub fn take_clean_stop(&self) -> Result<Option<CleanStop>, StorageError> {
        let path = self.path.join(CLEAN_STOP_FILE);
        let marker = match sealed::load(&path) {
            Ok(None) => return Ok(None),
            Err(StorageError::Corrupt { .. }) => None,
            other => other?,
        };
        self.reserve.retry_if_disk_full(|| std::fs::remove_file(&path).context("remove", &path))?;
        sealed::sync_parent(&path)?;
        Ok(marker)
    }

    pub fn mark_clean_stop(&self, marker: &CleanStop) -> Result<(), StorageError> {
        self.reserve.retry_if_disk_full(|| sealed::save(&self.path.join(CLEAN_STOP_FILE), FIRST_FORMAT, marker))
    }
}

/// Returns the identity with its format, or `None` for a blank directory.
fn read_identity(path: &Path, cluster: ClusterId, node: NodeId) -> Result<Option<(u32, Identity)>, StorageError> {
    let problem = match read_any_identity(path)? {
        Some((_, found)) if found.cluster != cluster => {
            format!("belongs to another cluster, {}, and this node's cluster.id is {cluster}", found.cluster)
        }
        Some((_, found)) if found.node != node => format!("belongs to node {}, and this is node {node}", found.node),
        found => return Ok(found),
    };
    Err(StorageError::Foreign { path: path.to_owned(), problem })
}

/// Fails for a directory that has no identity and is not blank.
fn read_any_identity(path: &Path) -> Result<Option<(u32, Identity)>, StorageError> {
    if let Some(found) = sealed::load_with_format::<Identity>(&path.join(IDENTITY_FILE))? {
        return Ok(Some(found));
    }
    let mut names = std::fs::read_dir(path).context("list", path)?.flatten().map(|entry| entry.file_name());
    let other = names.find(|name| !BLANK_FILES.contains(&name.to_string_lossy().trim_end_matches(".new")));
    let Some(other) = other else { return Ok(None) };
    let problem = format!("holds {other:?} but no `{IDENTITY_FILE}` file; give the node an empty directory");
    Err(StorageError::Foreign { path: path.to_owned(), problem })
}

/// Increments the count that is stored in the lock file. The count is overwritten in place, which needs no free
/// space on most file systems.
fn increment_open_count(lock: &File) -> std::io::Result<u64> {
    let mut stored = [0; 8];
    let count = lock.read_exact_at(&mut stored, 0).map_or(0, |()| u64::from_be_bytes(stored)).wrapping_add(1);
    lock.write_all_at(&count.to_be_bytes(), 0)?;
    lock.sync_data()?;
    Ok(count)
}
