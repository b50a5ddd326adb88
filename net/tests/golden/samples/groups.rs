//! Protocol 1: consumer groups.

use abreast_net::groups::*;
use abreast_record::NodeId;

use super::Variants;
use crate::sample::Sample;

fn static_member() -> MemberIdentity {
    MemberIdentity { id: "member-1".into(), instance: Some("instance-1".into()) }
}

fn dynamic_member() -> MemberIdentity {
    MemberIdentity { id: "member-2".into(), instance: None }
}

pub fn group_states() -> Variants<GroupState> {
    vec![
        ("empty", GroupState::Empty),
        ("preparing_rebalance", GroupState::PreparingRebalance),
        ("completing_rebalance", GroupState::CompletingRebalance),
        ("stable", GroupState::Stable),
        ("dead", GroupState::Dead),
    ]
}

pub fn join_replies() -> Variants<Joined> {
    let generation = Generation {
        generation: 11,
        protocol_type: "consumer".into(),
        protocol: "range".into(),
        leader: "member-3".into(),
        skip_assignment: true,
        member_id: "member-4".into(),
        members: vec![(static_member(), vec![21, 22]), (dynamic_member(), vec![23])],
    };
    vec![("id_required", Joined::IdRequired("member-5".into())), ("generation", Joined::Generation(generation))]
}

pub fn samples() -> Vec<Sample> {
    let group = || "billing".to_owned();
    let join = JoinGroup {
        group: group(),
        member: static_member(),
        client_id: "client-1".into(),
        client_host: "/192.0.2.1".into(),
        session_timeout: 11,
        rebalance_timeout: 12,
        protocol_type: "consumer".into(),
        protocols: vec![Protocol { name: "range".into(), metadata: vec![21, 22] }],
        requires_member_id: true,
        can_skip_assignment: false,
    };
    let dynamic_join =
        JoinGroup { member: dynamic_member(), requires_member_id: false, can_skip_assignment: true, ..join.clone() };
    let sync = SyncGroup {
        group: group(),
        generation: 11,
        member: static_member(),
        protocol_type: Some("consumer".into()),
        protocol: Some("range".into()),
        assignments: vec![("member-2".into(), vec![21, 22])],
    };
    let synced = Synced { protocol_type: "consumer".into(), protocol: "range".into(), assignment: vec![21, 22] };
    let left = Left { members: vec![(static_member(), Outcome(0)), (dynamic_member(), Outcome(25))] };
    let offset = PartitionOffset { partition: 21, offset: 22, leader_epoch: -23, metadata: "note".into() };
    let offsets = vec![("orders".to_owned(), vec![offset])];
    let partitions = || vec![("payments-eu".to_owned(), vec![31, 32])];
    let outcomes = || vec![("orders".to_owned(), vec![(21, Outcome(0)), (22, Outcome(29))])];
    let commit = CommitOffsets {
        group: group(),
        generation: 11,
        member: static_member(),
        retention: Some(12),
        topics: offsets.clone(),
    };
    let listed = ListedGroup { group: group(), protocol_type: "consumer".into(), state: GroupState::Stable };
    let mut samples = vec![
        Sample::frame("find_coordinator", FindCoordinator { group: group() }),
        Sample::frame("find_coordinator.reply", Coordinator { node: NodeId(11) }),
        Sample::frame("join_group.some", join),
        Sample::frame("join_group.none", dynamic_join),
        Sample::frame("sync_group.some", sync.clone()),
        Sample::frame("sync_group.none", SyncGroup { protocol_type: None, protocol: None, ..sync }),
        Sample::frame("sync_group.reply", synced),
        Sample::frame("heartbeat", Heartbeat { group: group(), generation: 11, member: static_member() }),
        Sample::frame("heartbeat.reply", Heard),
        Sample::frame("leave_group", LeaveGroup { group: group(), members: vec![static_member(), dynamic_member()] }),
        Sample::frame("leave_group.reply", left),
        Sample::frame("commit_offsets.some", commit.clone()),
        Sample::frame("commit_offsets.none", CommitOffsets { retention: None, ..commit }),
        Sample::frame("commit_offsets.reply", OffsetsCommitted { topics: outcomes() }),
        Sample::frame("fetch_offsets.some", FetchOffsets { group: group(), topics: Some(partitions()) }),
        Sample::frame("fetch_offsets.none", FetchOffsets { group: group(), topics: None }),
        Sample::frame("fetch_offsets.reply", FetchedOffsets { topics: offsets, denied: partitions() }),
        Sample::frame("describe_group", DescribeGroup { group: group() }),
        Sample::frame("list_groups", ListGroups { states: vec!["Stable".into(), "PreparingRebalance".into()] }),
        Sample::frame("list_groups.reply", ListedGroups { groups: vec![listed], partitions: vec![11, 12] }),
        Sample::frame("delete_group", DeleteGroup { group: group() }),
        Sample::frame("delete_group.reply", GroupDeleted),
        Sample::frame("delete_offsets", DeleteOffsets { group: group(), topics: partitions() }),
        Sample::frame("delete_offsets.reply", OffsetsDeleted { topics: outcomes() }),
    ];
    for (name, reply) in join_replies() {
        samples.push(Sample::frame(format!("join_group.reply.{name}"), reply));
    }
    for (name, state) in group_states() {
        let member = DescribedMember {
            name: static_member(),
            client_id: "client-1".into(),
            client_host: "/192.0.2.1".into(),
            metadata: vec![21, 22],
            assignment: vec![23, 24],
        };
        let reply = DescribedGroup {
            state,
            generation: 11,
            protocol_type: "consumer".into(),
            protocol: "range".into(),
            members: vec![member],
        };
        samples.push(Sample::frame(format!("describe_group.reply.{name}"), reply));
    }
    samples
}
