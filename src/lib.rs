//! Internal to Abreast: the broker and its command line. Applications use `abreast-client`.
//!
//! `docs/architecture.md` follows a record through these modules.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct ReadmeExample;

pub mod chaos;
pub mod cli;
pub mod controller;
pub mod groups;
pub mod kafka;
pub mod local;
pub mod node;
pub mod replica;
pub mod replication;

/// Ends the process at once, with `cause` as its last line. For faults that a node must not outlive.
pub(crate) fn fatal(cause: impl std::fmt::Display) -> ! {
    tracing::error!("stopping: {cause}");
    std::process::exit(1)
}
