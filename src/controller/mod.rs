//! Cluster metadata and the decisions that change it.
//!
//! The decisions are pure: each reads a [`Draft`] of the metadata and adds changes to it. The actor on the Raft
//! leader commits the changes, and every node applies them to its own [`Image`].

mod actor;
mod admin;
mod decisions;
mod draft;
mod election;
mod events;
mod isr;
mod metadata;
mod partition;
mod placement;
pub mod protocol;
pub mod quorum;
mod service;
mod stopping;

pub use admin::{MAX_CLUSTER_PARTITIONS, MAX_NAME_LEN, MAX_TOPIC_PARTITIONS, administer, check_name};
pub use decisions::{Controller, Registration};
pub use draft::Draft;
pub use events::{Event, Reason};
pub use metadata::{ChangeSet, Image, NodeInfo, NodeStatus, Nodes, Topic};
pub use partition::PartitionState;
pub use service::Voter;
