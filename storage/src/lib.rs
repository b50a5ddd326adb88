//! Internal to Abreast: partition logs on disk.
//!
//! A [`Store`] holds what the logs of one thread share, and a [`Log`] is one partition's segments. Nothing here is
//! `Send`; it all runs in local tasks on the thread that made the store.

pub mod directory;
pub mod disk;
mod error;
mod ledger;
mod log;
mod reserve;
pub mod sealed;
mod store;

pub use error::{Damage, StorageError};
pub use ledger::{EpochEnd, EpochTable, Ledger, Producers, Sequenced};
pub use log::{Batch, CompactError, Compaction, Log, LogConfig, Progress, ReadError, Recovered, Report, Retention};
pub use reserve::Reserve;
pub use store::{Store, StoreLimits};

/// The version of everything in a data directory. Data of a newer version is refused untouched.
pub const FORMAT_VERSION: u32 = 1;
