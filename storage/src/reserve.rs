//! Disk space that is reserved for metadata, so that a node can still vote, delete topics and stop cleanly after
//! partitions have filled the disk.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use nix::fcntl::{FallocateFlags, fallocate};

use crate::StorageError;

const RESERVE_BYTES: u64 = 16 << 20;
const ALLOCATION_STEP_BYTES: u64 = 64 << 10;
/// A copy-on-write file system can take some seconds until it reuses the blocks of a truncated file.
const MAX_RETRIES: u32 = 100;
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// A file whose only purpose is to occupy disk space until that space is needed. Clones share a lock, so that one user
/// does not take back the space that another has just freed. All methods block.
#[derive(Clone, Debug)]
pub struct Reserve(Arc<Mutex<PathBuf>>);

impl Reserve {
    pub fn in_directory(directory: &Path) -> Reserve {
        let path = directory.join("reserve");
        if path.metadata().is_ok_and(|metadata| allocated_bytes(&metadata) < metadata.len() / 2) {
            release(&path);
        }
        refill(&path);
        Reserve(Arc::new(Mutex::new(path)))
    }

    /// Runs `write`. If it fails because the disk is full, frees the reserved space and runs `write` again. Afterwards,
    /// reserves as much of the space again as the disk allows.
    pub fn retry_if_disk_full<T>(&self, mut write: impl FnMut() -> Result<T, StorageError>) -> Result<T, StorageError> {
        let is_disk_full = |outcome: &Result<T, StorageError>| outcome.as_ref().is_err_and(StorageError::is_disk_full);
        let mut outcome = write();
        // A write that has succeeded does not wait for another user, who refills the reserve anyway.
        let path = match self.0.try_lock() {
            Ok(path) => path,
            Err(_) if !is_disk_full(&outcome) => return outcome,
            Err(_) => self.0.lock().unwrap_or_else(PoisonError::into_inner),
        };
        if is_disk_full(&outcome) {
            let retries = if release(&path) { MAX_RETRIES } else { 0 };
            outcome = write();
            for _ in 0..retries {
                if !is_disk_full(&outcome) {
                    break;
                }
                std::thread::sleep(RETRY_DELAY);
                outcome = write();
            }
        }
        refill(&path);
        outcome
    }

    /// Frees the reserved space, until the next call of another method reserves it again.
    pub fn release(&self) {
        release(&self.0.lock().unwrap_or_else(PoisonError::into_inner));
    }
}

fn allocated_bytes(metadata: &Metadata) -> u64 {
    metadata.blocks() * 512
}

/// Frees the reserved space, and returns whether there was any.
fn release(path: &Path) -> bool {
    let had_space = path.metadata().is_ok_and(|metadata| metadata.len() > 0);
    File::create(path).is_ok() && had_space
}

fn refill(path: &Path) {
    let len = path.metadata().map_or(0, |metadata| metadata.len());
    if len < RESERVE_BYTES
        && let Ok(file) = File::options().write(true).create(true).truncate(false).open(path)
    {
        let _ = (len..RESERVE_BYTES).step_by(ALLOCATION_STEP_BYTES as usize).try_for_each(|at| occupy(&file, at));
    }
}

/// Occupies one more step of disk space. On some file systems, such as ZFS, preallocation takes no blocks and zeros are
/// compressed away. Only random bytes take space there.
fn occupy(file: &File, position: u64) -> io::Result<()> {
    let before = allocated_bytes(&file.metadata()?);
    let _ = fallocate(file, FallocateFlags::empty(), position as i64, ALLOCATION_STEP_BYTES as i64);
    if allocated_bytes(&file.metadata()?) >= before + ALLOCATION_STEP_BYTES {
        return Ok(());
    }
    let mut bytes = vec![0; ALLOCATION_STEP_BYTES as usize];
    fastrand::fill(&mut bytes);
    file.write_all_at(&bytes, position)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserve_that_occupies_no_blocks_is_made_again() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("reserve");
        File::create(&path).unwrap().set_len(RESERVE_BYTES).unwrap();
        Reserve::in_directory(directory.path());
        File::open(&path).unwrap().sync_all().unwrap();
        assert!(allocated_bytes(&path.metadata().unwrap()) >= RESERVE_BYTES);
    }

    #[test]
    fn a_write_is_repeated_until_the_freed_space_can_be_used() {
        let directory = tempfile::tempdir().unwrap();
        let len = || directory.path().join("reserve").metadata().unwrap().len();
        let mut lens = Vec::new();
        let outcome = Reserve::in_directory(directory.path()).retry_if_disk_full(|| {
            lens.push(len());
            let full = StorageError::Io { action: "write", path: "f".into(), cause: io::ErrorKind::StorageFull.into() };
            if lens.len() < 4 { Err(full) } else { Ok(()) }
        });
        assert!(outcome.is_ok());
        assert_eq!((lens, len()), (vec![RESERVE_BYTES, 0, 0, 0], RESERVE_BYTES));
    }
}
