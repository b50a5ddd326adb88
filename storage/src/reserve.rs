//! Disk space that is reserved for metadata, so that a node can still vote, delete topics and stop cleanly after
//! partitions have filled the disk.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::StorageError;

const RESERVE_BYTES: u64 = 16 << 20;
const ALLOCATION_STEP_BYTES: u64 = 64 << 10;

/// A file whose only purpose is to occupy disk space until that space is needed. All methods block.
#[derive(Clone, Debug)]
pub struct Reserve(PathBuf);

impl Reserve {
    pub fn in_directory(directory: &Path) -> Reserve {
        let reserve = Reserve(directory.join("reserve"));
        reserve.refill();
        reserve
    }

    /// Runs `write`. If it fails because the disk is full, frees the reserved space and runs `write` again. Afterwards,
    /// reserves as much of the space again as the disk allows.
    pub fn retry_if_disk_full<T>(&self, mut write: impl FnMut() -> Result<T, StorageError>) -> Result<T, StorageError> {
        let mut outcome = write();
        if outcome.as_ref().is_err_and(StorageError::is_disk_full) {
            self.release();
            outcome = write();
        }
        self.refill();
        outcome
    }

    /// Frees the reserved space. The next call of [`spend`](Self::spend) or [`in_directory`](Self::in_directory)
    /// reserves it again.
    pub fn release(&self) {
        let _ = File::create(&self.0);
    }

    fn refill(&self) {
        let mut len = self.0.metadata().map_or(0, |metadata| metadata.len());
        if let Some(Ok(file)) =
            (len < RESERVE_BYTES).then(|| File::options().write(true).create(true).truncate(false).open(&self.0))
        {
            while len < RESERVE_BYTES
                && nix::fcntl::posix_fallocate(&file, len as i64, ALLOCATION_STEP_BYTES as i64).is_ok()
            {
                len += ALLOCATION_STEP_BYTES;
            }
        }
    }
}
