//! The controller, which makes every decision that changes the cluster's metadata.
//!
//! - The decisions are pure. Each reads a [`Draft`] of the metadata and adds changes to it.
//! - The [`Pipeline`] is pure too. It commits the draft's changes one set at a time, and holds back each response until
//!   the changes behind that response are committed.
//! - The actor runs a pipeline on the [`Voter`] that leads the Raft [`quorum`].
//! - Every node runs the [`client`], which sends heartbeats and keeps the node's copy of the metadata current.

mod accounts;
mod actor;
mod admin;
mod balance;
pub(crate) mod client;
mod decisions;
mod doubts;
mod draft;
mod election;
pub(crate) mod founding;
mod health;
mod heartbeats;
mod isr;
mod leader_watch;
mod level_mark;
mod membership;
mod mirror;
mod moves;
mod pipeline;
mod placement;
pub mod protocol;
pub(crate) mod quorum;
mod quotas;
pub(crate) mod recovery;
mod requests;
mod shutdown;
mod voter;
mod wire;

pub use self::accounts::check_acl;
pub use self::admin::{MAX_CLUSTER_PARTITIONS, MAX_TOPIC_PARTITIONS};
use self::decisions::Controller;
pub use self::decisions::Registration;
use self::draft::Draft;
pub use self::health::{Health, NodeHealth, NodeState, PartitionCounts, health, is_under_replicated};
pub use self::heartbeats::LastHeartbeats;
pub(crate) use self::level_mark::LevelMark;
pub use self::mirror::{MirrorEdit, TopicCopy};
pub use self::moves::moves_under_way;
pub use self::pipeline::{Completion, Pipeline, Request, Response, TakeOver};
pub use self::requests::{
    AdminChange, AdminOutcome, AdminRequest, GroupEdits, Move, MovePlan, QuotaEdits, SettingEdits,
};
pub(crate) use self::voter::Voter;
