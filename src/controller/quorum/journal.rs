//! An append-only file of checksummed records. Each record is synced before the next is written.
//!
//! A sync marker is appended after each sync. If a bad record has a marker anywhere after it, the record had been
//! synced, so the file is damaged. If not, the record is a torn write, and is truncated.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use abreast_storage::{StorageError, sealed};
use serde::de::DeserializeOwned;

const SYNC_MARKER: &[u8] = b"synced\n";

/// A journal file that is open for appending. Get one from [`create`](Self::create) or [`open`](Self::open). Every
/// method blocks on the disk.
pub(super) struct Journal {
    path: PathBuf,
    file: File,
    len: u64,
}

fn io_error(action: &'static str, path: &Path) -> impl FnOnce(std::io::Error) -> StorageError {
    move |cause| StorageError::Io { action, path: path.to_owned(), cause }
}

impl Journal {
    /// Atomically replaces the file with these records. Each record must come from `sealed::encode`.
    pub fn create(path: &Path, records: &[Vec<u8>]) -> Result<Journal, StorageError> {
        let bytes = [records.concat(), SYNC_MARKER.to_vec()].concat();
        sealed::replace(path, &bytes)?;
        Journal::open_at(path, bytes.len())
    }

    /// Reads every record, and truncates a torn write at the end. Fails if a record that had been synced is damaged.
    pub fn open<T: DeserializeOwned>(path: &Path) -> Result<(Journal, Vec<T>), StorageError> {
        let mut file = File::open(path).map_err(io_error("open", path))?;
        // After a failed sync, the page cache can hold bytes that are not on the disk and will never be written to it.
        file.sync_data().map_err(io_error("sync", path))?;
        abreast_storage::disk::drop_page_cache(&file, None).map_err(io_error("drop the cached pages of", path))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(io_error("read", path))?;
        let mut records = Vec::new();
        let mut rest = bytes.as_slice();
        loop {
            while let Some(after) = rest.strip_prefix(SYNC_MARKER) {
                rest = after;
            }
            let len = rest.split_inclusive(|&byte| byte == b'\n').take(2).map(<[u8]>::len).sum();
            match sealed::decode(&rest[..len], path) {
                Ok(record) => records.push(record),
                Err(StorageError::Corrupt { .. })
                    if !rest.windows(SYNC_MARKER.len()).any(|window| window == SYNC_MARKER) =>
                {
                    break;
                }
                Err(error) => return Err(error),
            }
            rest = &rest[len..];
        }
        Ok((Journal::open_at(path, bytes.len() - rest.len())?, records))
    }

    /// Opens the file for appending after its first `len` bytes, and truncates the rest.
    fn open_at(path: &Path, len: usize) -> Result<Journal, StorageError> {
        let file = File::options().write(true).open(path).map_err(io_error("open", path))?;
        file.set_len(len as u64).map_err(io_error("truncate", path))?;
        file.sync_data().map_err(io_error("sync", path))?;
        Ok(Journal { path: path.to_owned(), file, len: len as u64 })
    }

    /// Appends one record from `sealed::encode`, and returns once the record is synced.
    pub fn append(&mut self, record: &[u8]) -> Result<(), StorageError> {
        self.write(record)?;
        self.file.sync_data().map_err(io_error("sync", &self.path))?;
        self.write(SYNC_MARKER)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), StorageError> {
        self.file.write_all_at(bytes, self.len).map_err(io_error("write", &self.path))?;
        self.len += bytes.len() as u64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_records() -> (tempfile::TempDir, PathBuf, Vec<u8>) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let mut journal = Journal::create(&path, &[1, 2].map(|number| sealed::encode(1, &number))).unwrap();
        journal.append(&sealed::encode(1, &3)).unwrap();
        let bytes = std::fs::read(&path).unwrap();
        (directory, path, bytes)
    }

    #[test]
    fn a_torn_last_record_is_truncated() {
        let (_directory, path, bytes) = three_records();
        let next = sealed::encode(1, &4);
        for len in 0..next.len() {
            std::fs::write(&path, [&bytes, &next[..len]].concat()).unwrap();
            Journal::open::<u32>(&path).unwrap().0.append(&sealed::encode(1, &5)).unwrap();
            assert_eq!(Journal::open::<u32>(&path).unwrap().1, [1, 2, 3, 5]);
        }
    }

    #[test]
    fn damage_never_drops_a_synced_record() {
        let (_directory, path, bytes) = three_records();
        for position in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[position] ^= 0x40;
            std::fs::write(&path, &damaged).unwrap();
            match Journal::open::<u32>(&path) {
                Ok((_, records)) => assert_eq!(records, [1, 2, 3]),
                Err(_) => assert_eq!(std::fs::read(&path).unwrap(), damaged),
            }
        }
    }
}
