//! An append-only file of sealed records, each synced before the next is written.
//!
//! A mark is appended after each sync. So a bad record with a mark somewhere after it had been synced, and is damage;
//! one without is a torn tail.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use abreast_storage::{StorageError, sealed};
use serde::de::DeserializeOwned;

const MARK: &[u8] = b"synced\n";

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    len: u64,
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(std::io::Error) -> StorageError {
    move |cause| StorageError::Io { action, path: path.to_owned(), cause }
}

impl Journal {
    /// Atomically replaces the file with these records, each from `sealed::encode`.
    pub fn create(path: &Path, records: &[Vec<u8>]) -> Result<Journal, StorageError> {
        let bytes = [records.concat(), MARK.to_vec()].concat();
        sealed::replace(path, &bytes)?;
        Journal::resume(path, bytes.len())
    }

    pub fn open<T: DeserializeOwned>(path: &Path) -> Result<(Journal, Vec<T>), StorageError> {
        let bytes = std::fs::read(path).map_err(failed("read", path))?;
        let (mut records, mut rest) = (Vec::new(), bytes.as_slice());
        loop {
            while let Some(after) = rest.strip_prefix(MARK) {
                rest = after;
            }
            let len = rest.split_inclusive(|&byte| byte == b'\n').take(2).map(<[u8]>::len).sum();
            match sealed::decode(&rest[..len], path) {
                Ok(record) => records.push(record),
                Err(StorageError::Corrupt { .. }) if !rest.windows(MARK.len()).any(|window| window == MARK) => break,
                Err(error) => return Err(error),
            }
            rest = &rest[len..];
        }
        Ok((Journal::resume(path, bytes.len() - rest.len())?, records))
    }

    fn resume(path: &Path, len: usize) -> Result<Journal, StorageError> {
        let file = File::options().write(true).open(path).map_err(failed("open", path))?;
        file.set_len(len as u64).map_err(failed("truncate", path))?;
        file.sync_data().map_err(failed("sync", path))?;
        Ok(Journal { path: path.to_owned(), file, len: len as u64 })
    }

    /// Takes one record from `sealed::encode`.
    pub fn append(&mut self, record: &[u8]) -> Result<(), StorageError> {
        self.write(record)?;
        self.file.sync_data().map_err(failed("sync", &self.path))?;
        self.write(MARK)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), StorageError> {
        self.file.write_all_at(bytes, self.len).map_err(failed("write", &self.path))?;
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
    fn a_torn_last_record_is_cut() {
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
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 0x40;
            std::fs::write(&path, &damaged).unwrap();
            match Journal::open::<u32>(&path) {
                Ok((_, records)) => assert_eq!(records, [1, 2, 3]),
                Err(_) => assert_eq!(std::fs::read(&path).unwrap(), damaged),
            }
        }
    }
}
