//! Internal to Abreast: the broker and its command line. Applications use `abreast-client`.
//!
//! Nothing here is a stable interface. Items are public only for this package's own tests and benchmarks.
//! `docs/architecture.md` follows a record through these modules.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/client.md")]
#[doc = include_str!("../docs/transactions.md")]
struct Examples;

mod access;
mod broker;
#[doc(hidden)]
pub mod chaos;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod controller;
#[doc(hidden)]
pub mod coordinator;
mod groups;
mod http;
#[doc(hidden)]
pub mod kafka;
#[doc(hidden)]
pub mod local;
mod log_levels;
#[doc(hidden)]
pub mod metadata;
mod metrics;
mod mirror;
mod native;
mod node;
mod replica;
#[doc(hidden)]
pub mod replication;
mod setup;
#[doc(hidden)]
pub mod transactions;

/// Logs `cause` and ends the process at once. This is for faults after which a node must not keep running.
pub(crate) fn fatal(cause: impl std::fmt::Display) -> ! {
    tracing::error!("stopping: {cause}");
    std::process::exit(1)
}

/// Runs `work` to completion on this thread, in a runtime that supports `spawn_local`.
#[doc(hidden)]
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A name lookup that is still blocked must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
