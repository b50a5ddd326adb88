//! Conversions between the controller's own types and the released messages that carry them.
//!
//! The same messages travel from a native client to a node, and from that node to the active controller. So each
//! conversion is needed in both directions.

use std::time::Duration;

use abreast_net::admin as wire;

use super::{AdminChange, AdminOutcome, AdminRequest, Health, Move, MovePlan, NodeHealth, NodeState, PartitionCounts};

/// Implements `From` both ways between two types that have the same shape today. A field in the second list holds a
/// type that is converted in turn. When one of the controller's types changes, replace its entry with plain impls.
macro_rules! same_shape {
    ($own:ident = $wire:ident $body:tt) => {
        same_shape!(@from $own => wire::$wire $body);
        same_shape!(@from wire::$wire => $own $body);
    };
    (@from $from:ty => $to:ty { fields: $($field:ident),* $(; lists: $($list:ident),*)? $(; nested: $($nested:ident),*)? }) => {
        impl From<$from> for $to {
            fn from(value: $from) -> Self {
                Self {
                    $($field: value.$field,)*
                    $($($list: value.$list.into_iter().map(Into::into).collect(),)*)?
                    $($($nested: value.$nested.into(),)*)?
                }
            }
        }
    };
    (@from $from:ty => $to:ty { variants: $($variant:ident $({ $($field:ident),* })? $(($inner:ident))?),* }) => {
        impl From<$from> for $to {
            fn from(value: $from) -> Self {
                type Source = $from;
                match value {
                    $(Source::$variant $({ $($field),* })? $(($inner))? => {
                        Self::$variant $({ $($field: $field.into()),* })? $(($inner))?
                    })*
                }
            }
        }
    };
}

same_shape!(AdminChange = AdminChange {
    variants:
        CreateTopic { name, partitions, replication_factor, assignment, settings },
        AlterTopic { name, partitions, assignment, settings },
        DeleteTopic { name, id },
        AlterCluster { settings },
        AlterNode { node, settings },
        Elect { topic, partition, unclean },
        RemoveNode { node },
        SetVoters { voters },
        AlterAcls { add, remove },
        AlterUser { name, set, delete },
        Reassign { plan, throttle }
});
same_shape!(MovePlan = Plan {
    variants: Partitions(targets), Factor { topic, factor }, Rebalance, Drain(node), Undrain(node), Cancel(partition)
});
same_shape!(Move = Move { fields: topic, partition, from, to, leader, shards });
same_shape!(AdminOutcome = Administered { fields: version; lists: moves });
same_shape!(Health = Health {
    fields: controller, possible_losses, throttle, problems, reasons_not_to_stop; lists: nodes; nested: partitions
});
same_shape!(NodeHealth = NodeHealth {
    fields: id, address, broker, voter, draining, replicas, leaders, out_of_sync; nested: state
});
same_shape!(
    PartitionCounts = PartitionCounts { fields: total, offline, under_minimum, at_minimum, under_replicated, moving }
);

impl From<NodeState> for wire::NodeState {
    fn from(state: NodeState) -> wire::NodeState {
        match state {
            NodeState::Active => wire::NodeState::Active,
            NodeState::Starting => wire::NodeState::Starting,
            NodeState::Stopped => wire::NodeState::Stopped,
            NodeState::Silent => wire::NodeState::Silent,
        }
    }
}

impl From<wire::NodeState> for NodeState {
    fn from(state: wire::NodeState) -> NodeState {
        match state {
            wire::NodeState::Active => NodeState::Active,
            wire::NodeState::Starting => NodeState::Starting,
            wire::NodeState::Stopped => NodeState::Stopped,
            _ => NodeState::Silent,
        }
    }
}

impl From<wire::Administer> for AdminRequest {
    fn from(wire::Administer { token, timeout, dry_run, change }: wire::Administer) -> AdminRequest {
        AdminRequest { token, timeout: Duration::from_millis(timeout.into()), dry_run, change: change.into() }
    }
}

impl From<AdminRequest> for wire::Administer {
    fn from(AdminRequest { token, timeout, dry_run, change }: AdminRequest) -> wire::Administer {
        wire::Administer { token, timeout: millis(timeout), dry_run, change: change.into() }
    }
}

pub(super) fn millis(duration: Duration) -> u32 {
    duration.as_millis().try_into().unwrap_or(u32::MAX)
}
