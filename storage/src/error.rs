use std::io;
use std::path::{Path, PathBuf};

use abreast_record::Offset;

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
    #[error("the data directory {path:?} is in use by another process; stop that one, or choose another directory")]
    InUse { path: PathBuf },
    #[error("the data directory {path:?} {problem}")]
    Foreign { path: PathBuf, problem: String },
}

impl StorageError {
    /// Whether freeing disk space would cure it. A failed sync never counts: what it covered may be gone.
    pub fn is_disk_full(&self) -> bool {
        matches!(self, StorageError::Io { action, cause, .. }
            if *action != "sync" && matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, StorageError::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

/// Bytes that were once safely on disk no longer read back right.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the log is damaged from offset {offset}: {detail}")]
pub struct Damage {
    /// The end of the last good batch before the damage.
    pub offset: Offset,
    pub detail: String,
}

pub(crate) trait Context<T> {
    fn doing(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, StorageError>;
}

impl<T> Context<T> for io::Result<T> {
    fn doing(self, action: &'static str, path: impl AsRef<Path>) -> Result<T, StorageError> {
        self.map_err(|cause| StorageError::Io { action, path: path.as_ref().to_owned(), cause })
    }
}

/// Turns "no such file" into `None`.
pub(crate) fn optional<T>(result: Result<T, StorageError>) -> Result<Option<T>, StorageError> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}
