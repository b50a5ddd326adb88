//! Protocol 1: administration, with the ACLs and password verifiers that its messages hold.

use abreast_net::access::{Acl, Operation, Resource, ResourceKind};
use abreast_net::admin::*;
use abreast_net::scram::{Mechanism, Verifier};
use abreast_record::{NodeId, TopicId};

use super::{Variants, nodes, partition};
use crate::sample::Sample;

pub fn operations() -> Variants<Operation> {
    vec![
        ("all", Operation::All),
        ("read", Operation::Read),
        ("write", Operation::Write),
        ("create", Operation::Create),
        ("delete", Operation::Delete),
        ("alter", Operation::Alter),
        ("describe", Operation::Describe),
        ("cluster_action", Operation::ClusterAction),
        ("describe_configs", Operation::DescribeConfigs),
        ("alter_configs", Operation::AlterConfigs),
        ("idempotent_write", Operation::IdempotentWrite),
    ]
}

pub fn resource_kinds() -> Variants<ResourceKind> {
    vec![("topic", ResourceKind::Topic), ("group", ResourceKind::Group), ("cluster", ResourceKind::Cluster)]
}

pub fn node_states() -> Variants<NodeState> {
    vec![
        ("active", NodeState::Active),
        ("starting", NodeState::Starting),
        ("stopped", NodeState::Stopped),
        ("silent", NodeState::Silent),
    ]
}

pub fn plans() -> Variants<Plan> {
    vec![
        ("partitions", Plan::Partitions(vec![("orders".into(), 31, nodes([32, 33]))])),
        ("factor", Plan::Factor { topic: "orders".into(), factor: 34 }),
        ("rebalance", Plan::Rebalance),
        ("drain", Plan::Drain(NodeId(35))),
        ("undrain", Plan::Undrain(NodeId(36))),
        ("cancel.some", Plan::Cancel(Some(("orders".into(), 37)))),
        ("cancel.none", Plan::Cancel(None)),
    ]
}

pub fn changes() -> Variants<AdminChange> {
    let name = || "orders".to_owned();
    let assignment = || vec![nodes([21, 22]), nodes([23, 24])];
    let settings = || vec![("retention.ms".into(), Some("1000".into())), ("segment.bytes".into(), None)];
    let create_topic = |partitions, replication_factor| AdminChange::CreateTopic {
        name: name(),
        partitions,
        replication_factor,
        assignment: assignment(),
        settings: settings(),
    };
    let alter_topic = |partitions| AdminChange::AlterTopic {
        name: name(),
        partitions,
        assignment: assignment(),
        settings: settings(),
    };
    let add = vec![Acl::allow("shop", Operation::Write, Resource::topic("orders-").prefixed())];
    let remove =
        vec![Acl::deny("billing-team", Operation::Delete, Resource::group("billing")).at([192, 0, 2, 1].into())];
    let verifier = Verifier::from_salted(Mechanism::Sha256, 4097, b"salt", b"salted password");
    vec![
        ("create_topic.some", create_topic(Some(25), Some(26))),
        ("create_topic.none", create_topic(None, None)),
        ("alter_topic.some", alter_topic(Some(25))),
        ("alter_topic.none", alter_topic(None)),
        ("delete_topic.some", AdminChange::DeleteTopic { name: name(), id: Some(TopicId(21)) }),
        ("delete_topic.none", AdminChange::DeleteTopic { name: name(), id: None }),
        ("alter_cluster", AdminChange::AlterCluster { settings: settings() }),
        ("alter_node", AdminChange::AlterNode { node: NodeId(21), settings: settings() }),
        ("elect.some", AdminChange::Elect { topic: Some(name()), partition: Some(21), unclean: false }),
        ("elect.none", AdminChange::Elect { topic: None, partition: None, unclean: true }),
        ("reassign.unthrottled", AdminChange::Reassign { plan: Plan::Rebalance, throttle: None }),
        ("remove_node", AdminChange::RemoveNode { node: NodeId(21) }),
        ("set_voters", AdminChange::SetVoters { voters: nodes([21, 22, 23]) }),
        ("alter_acls", AdminChange::AlterAcls { add, remove }),
        (
            "alter_user",
            AdminChange::AlterUser { name: "shop".into(), set: vec![verifier], delete: vec![Mechanism::Sha512] },
        ),
    ]
}

fn health(state: NodeState) -> Health {
    let node = NodeHealth {
        id: NodeId(21),
        address: "host1:9092".into(),
        state,
        broker: true,
        voter: Some("host1:9192".into()),
        draining: false,
        replicas: 22,
        leaders: 23,
        out_of_sync: 24,
    };
    let other_node = NodeHealth { id: NodeId(25), broker: false, voter: None, draining: true, ..node.clone() };
    Health {
        controller: Some(NodeId(11)),
        nodes: vec![node, other_node],
        partitions: PartitionCounts {
            total: 31,
            offline: 32,
            under_minimum: 33,
            at_minimum: 34,
            under_replicated: 35,
            moving: 36,
        },
        possible_losses: 12,
        throttle: 13,
        problems: vec!["a problem".into()],
        reasons_not_to_stop: vec!["a reason not to stop".into()],
    }
}

pub fn samples() -> Vec<Sample> {
    let administer = |change, dry_run| Administer { token: 11, timeout: 12, dry_run, change };
    let led = Move {
        topic: "orders".into(),
        partition: partition(21, 22),
        from: nodes([23, 24]),
        to: nodes([25, 26]),
        leader: Some(NodeId(27)),
        shards: vec![(NodeId(28), 29)],
    };
    let moves = vec![led.clone(), Move { leader: None, ..led }];
    let users = vec![("shop".into(), vec![(Mechanism::Sha256, 4097), (Mechanism::Sha512, 4098)])];
    let acls = |operation, resource| Acls { version: 11, acls: vec![Acl::allow("shop", operation, resource)] };
    let mut samples = vec![
        Sample::frame("administer.reply", Administered { version: 11, moves: moves.clone() }),
        Sample::frame("health.some", GetHealth { stopping: Some(NodeId(11)) }),
        Sample::frame("health.none", GetHealth { stopping: None }),
        Sample::frame("health.reply.no_controller", Health { controller: None, ..health(NodeState::Active) }),
        Sample::frame("moves", GetMoves),
        Sample::frame("moves.reply", Moves { version: 11, moves }),
        Sample::frame("list_acls", ListAcls),
        Sample::frame("list_users", ListUsers),
        Sample::frame("list_users.reply", Users { version: 11, users }),
    ];
    for (name, change) in changes() {
        samples.push(Sample::frame(format!("administer.{name}"), administer(change, false)));
    }
    for (name, plan) in plans() {
        let change = AdminChange::Reassign { plan, throttle: Some(21) };
        samples.push(Sample::frame(format!("administer.reassign.{name}"), administer(change, true)));
    }
    for (name, state) in node_states() {
        samples.push(Sample::frame(format!("health.reply.{name}"), health(state)));
    }
    for (name, operation) in operations() {
        let reply = acls(operation, Resource::topic("orders"));
        samples.push(Sample::frame(format!("list_acls.reply.operation.{name}"), reply));
    }
    for (name, kind) in resource_kinds() {
        let mut resource = Resource::cluster();
        resource.kind = kind;
        samples.push(Sample::frame(format!("list_acls.reply.resource.{name}"), acls(Operation::Describe, resource)));
    }
    samples
}
