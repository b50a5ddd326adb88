//! The errors of this crate, and helpers that add the failed action and the path to an I/O error.

use std::io;
use std::path::{Path, PathBuf};

use abreast_record::Offset;

/// Why a file or directory could not be used.
#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error("cannot {action} {path:?}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(
        "{path:?} has format version {found}, and this build reads up to {}; run a newer Abreast",
        crate::NEWEST_FORMAT
    )]
    NewerFormat { path: PathBuf, found: u32 },
    #[error("{path:?} is damaged: {detail}")]
    Corrupt { path: PathBuf, detail: String },
    #[error("the data directory {path:?} is in use by another process; stop that process, or choose another directory")]
    InUse { path: PathBuf },
    #[error("the data directory {path:?} {problem}")]
    Foreign { path: PathBuf, problem: String },
}

impl StorageError {
    /// Whether freeing disk space would fix the error. This is never true for a failed sync, because the kernel may
    /// have dropped the data that the sync covered.
    pub fn is_disk_full(&self) -> bool {
        matches!(self, StorageError::Io { action, cause, .. }
            if *action != "sync" && matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, StorageError::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

/// Corruption in a log: bytes that were synced to disk are now missing or wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the log is damaged from offset {offset}: {detail}")]
pub struct Damage {
    /// The end of the last good batch before the damage.
    pub offset: Offset,
    pub detail: String,
}

/// Turns an I/O error into a [`StorageError`] that says "cannot `action` `path`".
pub(crate) trait IoContext<T> {
    fn context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, StorageError>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, StorageError> {
        self.map_err(|cause| StorageError::Io { action, path: path.as_ref().to_owned(), cause })
    }
}

/// Turns "no such file" into `None`.
pub(crate) fn ignore_not_found<T>(result: Result<T, StorageError>) -> Result<Option<T>, StorageError> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// Turns "the disk is full" into `None`.
pub(crate) fn ignore_disk_full<T>(result: Result<T, StorageError>) -> Result<Option<T>, StorageError> {
    match result {
        Err(error) if error.is_disk_full() => Ok(None),
        other => other.map(Some),
    }
}
