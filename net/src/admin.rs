//! The administrative requests and their replies. A node forwards changes to the active controller. Times are in
//! milliseconds.

use abreast_record::{NodeId, PartitionId, TopicId};
use rkyv::{Archive, Deserialize, Serialize};

use crate::access::Acl;
use crate::frame::Message;
use crate::rpc::Request;
use crate::scram::{Mechanism, Verifier};

requests! {
    since 1;
    110: Administer => Administered,
    122: GetHealth => Health,
    124: GetMoves => Moves,
    126: ListAcls => Acls,
    128: ListUsers => Users,
}

wire! {
    /// Requests one change to the cluster's metadata.
    pub struct Administer {
        /// A random number that stays the same on a retry. If the change was made and only its reply was lost, the
        /// retry is then not refused.
        pub token: u64,
        pub timeout: u32,
        /// Validates the change without making it.
        pub dry_run: bool,
        pub change: AdminChange,
    }

    /// A change to the cluster's metadata. In `settings`, a name with no value resets that setting to its default.
    pub enum AdminChange {
        CreateTopic {
            name: String,
            partitions: Option<u32>,
            replication_factor: Option<u32>,
            assignment: Vec<Vec<NodeId>>,
            settings: Vec<(String, Option<String>)>,
        },
        AlterTopic {
            name: String,
            partitions: Option<u32>,
            /// The replicas of every partition, including the partitions that already exist.
            assignment: Vec<Vec<NodeId>>,
            settings: Vec<(String, Option<String>)>,
        },
        /// If `id` is given, a newer topic with the same name is not deleted.
        DeleteTopic { name: String, id: Option<TopicId> },
        AlterCluster { settings: Vec<(String, Option<String>)> },
        AlterNode { node: NodeId, settings: Vec<(String, Option<String>)> },
        /// Moves leadership to the preferred replicas. With `unclean`, it instead elects the best live replica of each
        /// offline partition.
        Elect { topic: Option<String>, partition: Option<u32>, unclean: bool },
        /// `throttle` is in bytes a second for each node. It applies to all moves, until the last move has ended.
        Reassign { plan: Plan, throttle: Option<u64> },
        RemoveNode { node: NodeId },
        SetVoters { voters: Vec<NodeId> },
        AlterAcls { add: Vec<Acl>, remove: Vec<Acl> },
        /// A user whose last password is deleted no longer exists.
        AlterUser { name: String, set: Vec<Verifier>, delete: Vec<Mechanism> },
    }

    /// Which replicas a reassignment moves.
    pub enum Plan {
        /// Each entry is a topic, a partition, and the nodes that should hold that partition.
        Partitions(Vec<(String, u32, Vec<NodeId>)>),
        Factor { topic: String, factor: u32 },
        Rebalance,
        /// Moves every replica off the node. The node gets no new replicas afterwards.
        Drain(NodeId),
        /// Lets the node get replicas again, and cancels the moves that would remove replicas from it.
        Undrain(NodeId),
        /// Cancels the move of one partition, or with `None`, all moves.
        Cancel(Option<(String, u32)>),
    }

    /// The reply to [`Administer`].
    pub struct Administered {
        /// Metadata of this version shows the change.
        pub version: u64,
        /// The moves that the change started, or in a dry run would start.
        pub moves: Vec<Move>,
    }

    /// The reassignment of one partition from one set of replicas to another.
    pub struct Move {
        pub topic: String,
        pub partition: PartitionId,
        pub from: Vec<NodeId>,
        pub to: Vec<NodeId>,
        pub leader: Option<NodeId>,
        /// The shard that holds the partition on each of these nodes.
        pub shards: Vec<(NodeId, u16)>,
    }

    /// Requests the moves that are in progress.
    pub struct GetMoves;

    /// The reply to [`GetMoves`].
    pub struct Moves {
        pub version: u64,
        pub moves: Vec<Move>,
    }

    /// Requests the cluster's health. The active controller answers. If there is none, the receiving node answers.
    pub struct GetHealth {
        /// A node that the operator wants to stop. The reply's `objections` are about this node.
        pub stopping: Option<NodeId>,
    }

    /// The reply to [`GetHealth`].
    pub struct Health {
        pub controller: Option<NodeId>,
        pub nodes: Vec<NodeHealth>,
        pub partitions: PartitionCounts,
        pub possible_losses: u64,
        /// The rate limit of moves in bytes a second, for a node that has no limit of its own.
        pub throttle: u64,
        /// What is wrong, the worst first.
        pub problems: Vec<String>,
        /// The reasons why the node in [`GetHealth::stopping`] should not be stopped now.
        pub reasons_not_to_stop: Vec<String>,
    }

    /// A node's state, as the controller sees it.
    #[derive(Copy, Hash, serde::Serialize)]
    #[serde(rename_all = "lowercase")]
    #[non_exhaustive]
    pub enum NodeState {
        /// The node serves requests.
        Active,
        /// The node has registered, but does not serve requests yet.
        Starting,
        /// The node was shut down on request.
        Stopped,
        /// The controller no longer receives the node's heartbeats.
        Silent,
    }

    /// One node in [`Health`].
    #[derive(serde::Serialize)]
    pub struct NodeHealth {
        pub id: NodeId,
        pub address: String,
        pub state: NodeState,
        pub broker: bool,
        /// The address of the node's controller listener, if the node is a voter.
        pub voter: Option<String>,
        pub draining: bool,
        pub replicas: u32,
        pub leaders: u32,
        pub out_of_sync: u32,
    }

    /// The number of partitions in each condition. A replica that a move is adding does not make its partition
    /// under-replicated.
    #[derive(Copy, Default, serde::Serialize)]
    pub struct PartitionCounts {
        pub total: u32,
        pub offline: u32,
        pub under_minimum: u32,
        /// Under-replicated partitions that would refuse writes if one more replica left the ISR.
        pub at_minimum: u32,
        pub under_replicated: u32,
        pub moving: u32,
    }

    /// Requests all ACLs.
    pub struct ListAcls;

    /// The reply to [`ListAcls`].
    pub struct Acls {
        pub version: u64,
        pub acls: Vec<Acl>,
    }

    /// Requests the users that have a password.
    pub struct ListUsers;

    /// The reply to [`ListUsers`].
    pub struct Users {
        pub version: u64,
        /// Each user's name, with the mechanism and iteration count of each of the user's passwords.
        pub users: Vec<(String, Vec<(Mechanism, u32)>)>,
    }
}

impl std::fmt::Display for NodeState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
