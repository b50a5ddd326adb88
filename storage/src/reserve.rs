//! Disk space held back for the metadata, so that a node can still vote, delete topics and stop cleanly when
//! partitions have taken all the rest.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::StorageError;

const BYTES: u64 = 16 << 20;
const STEP: u64 = 64 << 10;

/// A file that does nothing but take up room. All calls block.
#[derive(Clone, Debug)]
pub struct Reserve(PathBuf);

impl Reserve {
    pub fn in_directory(directory: &Path) -> Reserve {
        let reserve = Reserve(directory.join("reserve"));
        reserve.refill();
        reserve
    }

    /// Runs `write`. If the disk is full, runs it again in the room that was held back, and then holds back what is left.
    pub fn spend<T>(&self, mut write: impl FnMut() -> Result<T, StorageError>) -> Result<T, StorageError> {
        let mut outcome = write();
        if outcome.as_ref().is_err_and(StorageError::is_disk_full) {
            self.release();
            outcome = write();
        }
        self.refill();
        outcome
    }

    /// Gives the room back, until it is next needed or opened.
    pub fn release(&self) {
        let _ = File::create(&self.0);
    }

    fn refill(&self) {
        let mut len = self.0.metadata().map_or(0, |metadata| metadata.len());
        if let Some(Ok(file)) =
            (len < BYTES).then(|| File::options().write(true).create(true).truncate(false).open(&self.0))
        {
            while len < BYTES && nix::fcntl::posix_fallocate(&file, len as i64, STEP as i64).is_ok() {
                len += STEP;
            }
        }
    }
}
