//! Internal to Abreast: partition logs on disk.
//!
//! A [`Store`] holds the resources that the logs of one thread share, and a [`Log`] holds the segments of one
//! partition. Neither is `Send`: all their work runs in local tasks on the thread that created the store.

mod background;
pub mod directory;
pub mod disk;
mod error;
mod log;
mod log_metadata;
mod reserve;
pub mod sealed;
mod store;

pub use background::BackgroundScheduler;
pub use error::{Damage, StorageError};
pub use log::{
    Batch, CompactError, CompactionParams, Log, LogConfig, Progress, ReadError, RecoveredLog, Report, Retention,
};
pub use log_metadata::{
    AbortedBatches, AbortedTransaction, EpochEnd, EpochTable, LogMetadata, OpenTransaction, ProducerDescription,
    ProducerStates, RecentMarker, SequenceCheck, Transactions,
};
pub use reserve::Reserve;
pub use store::{Store, StoreLimits};

/// The format of the first release. A file is always written in the oldest format that can hold its contents, so that
/// a node can go back to the previous binary until the cluster's feature level is raised.
pub const FIRST_FORMAT: u32 = 1;
/// The newest format that this build reads. Data in a newer format is refused and left unchanged.
pub const NEWEST_FORMAT: u32 = 2;
