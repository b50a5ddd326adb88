//! Cluster metadata and the decisions that change it.
//!
//! The decisions are pure: each reads a [`Draft`] of the metadata and adds changes to it. The actor on the Raft
//! leader commits the changes, and every node applies them to its own [`Image`].

mod accounts;
mod actor;
mod admin;
mod balance;
mod decisions;
mod draft;
mod election;
mod events;
mod health;
mod isr;
mod metadata;
mod moves;
mod partition;
mod placement;
pub mod protocol;
pub mod quorum;
mod roster;
mod service;
mod stopping;

pub use admin::{MAX_CLUSTER_PARTITIONS, MAX_NAME_LEN, MAX_TOPIC_PARTITIONS, administer, check_name, shown};
pub use decisions::{Controller, Registration, removed};
pub use draft::Draft;
pub use events::{Event, Kind, Reason, json_name};
pub use health::{health, is_under_replicated};
pub use metadata::{ChangeSet, Image, NodeInfo, NodeStatus, Nodes, Topic, VoterInfo, Voters};
pub use partition::PartitionState;
pub use service::Voter;
