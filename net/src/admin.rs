//! What operators ask of a node: changes, which it passes on to the active controller, and the cluster's state.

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
    pub struct Administer {
        /// Drawn at random, and kept on a retry, so that a change whose answer was lost is not then refused.
        pub token: u64,
        pub timeout: u32,
        /// Only checks the change.
        pub dry_run: bool,
        pub change: AdminChange,
    }

    /// In `settings`, a name with no value goes back to its default.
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
            /// For all partitions, those that exist included.
            assignment: Vec<Vec<NodeId>>,
            settings: Vec<(String, Option<String>)>,
        },
        /// With `id`, a later topic of the same name is left alone.
        DeleteTopic { name: String, id: Option<TopicId> },
        AlterCluster { settings: Vec<(String, Option<String>)> },
        AlterNode { node: NodeId, settings: Vec<(String, Option<String>)> },
        /// Moves leadership to the preferred replicas, or with `unclean`, gives offline partitions the best live one.
        Elect { topic: Option<String>, partition: Option<u32>, unclean: bool },
        /// `throttle` is in bytes a second for each node. It holds for all moves, until none is left.
        Reassign { plan: Plan, throttle: Option<u64> },
        RemoveNode { node: NodeId },
        SetVoters { voters: Vec<NodeId> },
        AlterAcls { add: Vec<Acl>, remove: Vec<Acl> },
        /// A user with no password left is no more.
        AlterUser { name: String, set: Vec<Verifier>, delete: Vec<Mechanism> },
    }

    pub enum Plan {
        /// Topic, partition, and the nodes that are to hold it.
        Partitions(Vec<(String, u32, Vec<NodeId>)>),
        Factor { topic: String, factor: u32 },
        Rebalance,
        /// The node takes no new replicas from then on.
        Drain(NodeId),
        /// Lets it take replicas again, and cancels the moves that would drop it.
        Undrain(NodeId),
        /// Of one partition, or of all.
        Cancel(Option<(String, u32)>),
    }

    pub struct Administered {
        /// Metadata of this version shows the change.
        pub version: u64,
        /// Those that it began, or in a dry run would begin.
        pub moves: Vec<Move>,
    }

    pub struct Move {
        pub topic: String,
        pub partition: PartitionId,
        pub from: Vec<NodeId>,
        pub to: Vec<NodeId>,
        pub leader: Option<NodeId>,
                /// Which shard holds it on each of those nodes.
        pub shards: Vec<(NodeId, u16)>,
    }

    pub struct GetMoves;

    pub struct Moves {
        pub version: u64,
        pub moves: Vec<Move>,
    }

    /// The active controller answers, or if there is none, the node itself.
    pub struct GetHealth {
        /// The node to give `objections` for.
        pub stopping: Option<NodeId>,
    }

    pub struct Health {
        pub controller: Option<NodeId>,
        pub nodes: Vec<NodeHealth>,
        pub partitions: PartitionCounts,
        pub possible_losses: u64,
        /// Bytes a second, for a node that has no rate of its own.
        pub throttle: u64,
        /// What is wrong, the worst first.
        pub problems: Vec<String>,
        /// Why the node should not be stopped now.
        pub objections: Vec<String>,
    }

    /// How a node is, as the controller sees it.
    #[derive(Copy, Hash, serde::Serialize)]
    #[serde(rename_all = "lowercase")]
    #[non_exhaustive]
    pub enum NodeState {
        /// It serves.
        Active,
        /// It has registered, and does not serve yet.
        Starting,
        /// It was asked to stop.
        Stopped,
        /// Its heartbeats have ceased.
        Silent,
    }

    #[derive(serde::Serialize)]
    pub struct NodeHealth {
        pub id: NodeId,
        pub address: String,
        pub state: NodeState,
        pub broker: bool,
        /// Where its controller listens, if it is a voter.
        pub voter: Option<String>,
        pub draining: bool,
        pub replicas: u32,
        pub leaders: u32,
        pub out_of_sync: u32,
    }

    /// Replicas that a move is adding are not missed from the ISR.
    #[derive(Copy, Default, serde::Serialize)]
    pub struct PartitionCounts {
        pub total: u32,
        pub offline: u32,
        pub under_minimum: u32,
        /// Under-replicated, and one more loss would refuse writes.
        pub at_minimum: u32,
        pub under_replicated: u32,
        pub moving: u32,
    }

    pub struct ListAcls;

    pub struct Acls {
        pub version: u64,
        pub acls: Vec<Acl>,
    }

    pub struct ListUsers;

    pub struct Users {
        pub version: u64,
        /// Each with its passwords' mechanisms and iterations.
        pub users: Vec<(String, Vec<(Mechanism, u32)>)>,
    }
}

impl std::fmt::Display for NodeState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
