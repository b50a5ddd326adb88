//! The changes that an operator can ask of the controller, by any protocol.

use std::time::Duration;

use abreast_net::access::Acl;
use abreast_net::quotas::QuotaEntity;
use abreast_net::scram::{Mechanism, Verifier};
use abreast_record::{NodeId, PartitionId, TopicId};

/// One change, and how to carry it out.
#[derive(Clone, Debug)]
pub struct AdminRequest {
    /// A random number that stays the same on a retry. The controller remembers it, so that a change whose response was
    /// lost is not refused the second time.
    pub token: u64,
    /// How long a node tries to reach an active controller.
    pub timeout: Duration,
    /// Checks the change without making it.
    pub dry_run: bool,
    pub change: AdminChange,
}

impl AdminRequest {
    /// A request with a new token.
    pub fn new(change: AdminChange, timeout: Duration) -> AdminRequest {
        AdminRequest { token: fastrand::u64(..), timeout, dry_run: false, change }
    }
}

/// New values by name of the setting. A setting without a value goes back to its default.
pub type SettingEdits = Vec<(String, Option<String>)>;

/// A change to one group's own settings. It is safe to repeat.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct GroupEdits {
    pub group: String,
    pub settings: SettingEdits,
    /// Checks the change without making it.
    pub dry_run: bool,
}

/// A change to one entity's quotas. It is safe to repeat.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct QuotaEdits {
    pub entity: QuotaEntity,
    pub quotas: SettingEdits,
    /// Checks the change without making it.
    pub dry_run: bool,
}

/// What an operator wants changed.
#[derive(Clone, Debug)]
pub enum AdminChange {
    CreateTopic {
        name: String,
        partitions: Option<u32>,
        replication_factor: Option<u32>,
        /// The replicas of each partition. If it is empty, the controller places them.
        assignment: Vec<Vec<NodeId>>,
        settings: SettingEdits,
    },
    AlterTopic {
        name: String,
        partitions: Option<u32>,
        /// The replicas of all partitions, including the existing ones. If it is empty, the controller places them.
        assignment: Vec<Vec<NodeId>>,
        settings: SettingEdits,
    },
    /// With `id`, a later topic of the same name is not deleted.
    DeleteTopic {
        name: String,
        id: Option<TopicId>,
    },
    AlterCluster {
        settings: SettingEdits,
    },
    AlterNode {
        node: NodeId,
        settings: SettingEdits,
    },
    /// Moves leadership to the preferred replicas. With `unclean`, gives offline partitions to their best live replica.
    Elect {
        topic: Option<String>,
        partition: Option<u32>,
        unclean: bool,
    },
    /// `throttle` is in bytes a second for each node. It applies to all moves, until none is left.
    Reassign {
        plan: MovePlan,
        throttle: Option<u64>,
    },
    RemoveNode {
        node: NodeId,
    },
    SetVoters {
        voters: Vec<NodeId>,
    },
    AlterAcls {
        add: Vec<Acl>,
        remove: Vec<Acl>,
    },
    /// A user who is left without a password is deleted.
    AlterUser {
        name: String,
        set: Vec<Verifier>,
        delete: Vec<Mechanism>,
    },
}

/// Which replicas are to move.
#[derive(Clone, Debug)]
pub enum MovePlan {
    /// For each partition: its topic, its index, and the nodes that are to hold it.
    Partitions(Vec<(String, u32, Vec<NodeId>)>),
    /// Changes a topic's replication factor.
    Factor {
        topic: String,
        factor: u32,
    },
    Rebalance,
    /// Moves every replica off the node, which takes no new replicas from then on.
    Drain(NodeId),
    /// Lets the node take replicas again, and cancels the moves that would take replicas off it.
    Undrain(NodeId),
    /// Cancels the move of one partition, given by topic and index, or all moves.
    Cancel(Option<(String, u32)>),
}

/// The result of an [`AdminRequest`] that succeeded.
#[derive(Clone, Debug)]
pub struct AdminOutcome {
    /// Metadata of this version shows the change.
    pub version: u64,
    /// The moves that the change began, or would begin if it were not a dry run.
    pub moves: Vec<Move>,
}

/// One partition whose replicas are moving to other nodes.
#[derive(Clone, Debug)]
pub struct Move {
    pub topic: String,
    pub partition: PartitionId,
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
    pub leader: Option<NodeId>,
    /// Each node that holds or will hold the partition, with the shard that holds it there.
    pub shards: Vec<(NodeId, u16)>,
}
