//! Protocol 1: metadata, producing, fetching and node status.

use abreast_net::api::*;
use abreast_record::{ClusterId, LeaderEpoch, NodeEpoch, NodeId, Offset, ProducerId, TopicId};

use super::{Variants, nodes, partition};
use crate::sample::Sample;

pub fn acks() -> Variants<Acks> {
    vec![("acks_0", Acks::None), ("acks_1", Acks::Leader), ("acks_all", Acks::All)]
}

pub fn offset_queries() -> Variants<OffsetQuery> {
    vec![
        ("earliest", OffsetQuery::Earliest),
        ("latest", OffsetQuery::Latest),
        ("time", OffsetQuery::Time(-21)),
        ("max_time", OffsetQuery::MaxTime),
        ("end_of_epoch", OffsetQuery::EndOfEpoch(LeaderEpoch(22))),
    ]
}

fn metadata() -> Metadata {
    let node = NodeMetadata {
        id: NodeId(21),
        epoch: NodeEpoch(22),
        rack: Some("rack-a".into()),
        shards: vec!["host1:9092".into(), "host1:9093".into()],
        fenced: false,
    };
    let fenced_node = NodeMetadata { id: NodeId(23), rack: None, fenced: true, ..node.clone() };
    let partition = PartitionMetadata {
        leader: Some(NodeId(41)),
        leader_epoch: LeaderEpoch(42),
        replicas: vec![(NodeId(43), 44), (NodeId(45), 46)],
        isr: nodes([47, 48]),
        eligible: nodes([49]),
        min_isr: 50,
        adding: nodes([51]),
        removing: nodes([52]),
    };
    let offline_partition = PartitionMetadata { leader: None, ..partition.clone() };
    let topic = TopicMetadata {
        id: TopicId(31),
        name: "orders".into(),
        settings: Some(vec![("cleanup.policy".into(), "compact".into())]),
        max_batch_bytes: 32,
        needs_keys: true,
        partitions: vec![partition, offline_partition],
    };
    let bare_topic = TopicMetadata {
        id: TopicId(33),
        name: "payments-eu".into(),
        settings: None,
        max_batch_bytes: 34,
        needs_keys: false,
        partitions: Vec::new(),
    };
    Metadata {
        cluster: ClusterId(11),
        version: 12,
        nodes: vec![node, fenced_node],
        controller: Some(NodeId(13)),
        possible_losses: 14,
        settings: Some(vec![("num.partitions".into(), "6".into())]),
        topics: vec![topic, bare_topic],
        denied: vec!["secret".into()],
    }
}

pub fn samples() -> Vec<Sample> {
    let partition = partition(11, 12);
    let leader_epoch = LeaderEpoch(13);
    let get_metadata =
        GetMetadata { topics: Some(vec!["orders".into(), "payments-eu".into()]), min_version: 11, max_wait: 12 };
    let bare_metadata =
        Metadata { nodes: Vec::new(), controller: None, settings: None, topics: Vec::new(), ..metadata() };
    let produced = Produced { base_offset: Offset(11), log_start: Offset(12), append_time: Some(13) };
    let fetch = Fetch {
        partition,
        leader_epoch,
        offset: Offset(14),
        last_epoch: Some(LeaderEpoch(15)),
        max_bytes: 16,
        max_wait: 17,
    };
    let found_offset = FoundOffset { offset: Offset(11), timestamp: Some(12), epoch: Some(leader_epoch) };
    let log = LogState { partition, start: Offset(13), high_watermark: Offset(14), end: Offset(15), size_bytes: 16 };
    let event = Event {
        number: 11,
        time: 12,
        partition: Some(("orders".into(), 13)),
        node: Some(NodeId(14)),
        kind: "isr_leave".into(),
        reason: "lagged".into(),
        text: "node 14 left the ISR".into(),
    };
    let cluster_event = Event { number: 15, partition: None, node: None, ..event.clone() };
    let status = NodeStatus {
        node: NodeId(11),
        version: "0.1.0".into(),
        serving: true,
        voting: Some(false),
        disk_engine: "io_uring".into(),
    };
    let mut samples = vec![
        Sample::frame("metadata.some", get_metadata.clone()),
        Sample::frame("metadata.none", GetMetadata { topics: None, ..get_metadata }),
        Sample::frame("metadata.reply.some", metadata()),
        Sample::frame("metadata.reply.none", bare_metadata),
        Sample::frame("produce.reply.some", produced.clone()),
        Sample::frame("produce.reply.none", Produced { append_time: None, ..produced }),
        Sample::frame("fetch.some", fetch.clone()),
        Sample::frame("fetch.none", Fetch { last_epoch: None, ..fetch }),
        Sample::with_payload("fetch.reply", Fetched { high_watermark: Offset(11), log_start: Offset(12) }, b"batches"),
        Sample::frame("find_offset.reply.some", found_offset.clone()),
        Sample::frame("find_offset.reply.none", FoundOffset { timestamp: None, epoch: None, ..found_offset }),
        Sample::frame("log_states", GetLogStates { partitions: vec![partition, super::partition(13, 14)] }),
        Sample::frame("log_states.reply", LogStates { logs: vec![log] }),
        Sample::frame("events.some", GetEvents { topic: Some("orders".into()), from: 11, max_wait: 12 }),
        Sample::frame("events.none", GetEvents { topic: None, from: 11, max_wait: 12 }),
        Sample::frame("events.reply", Events { events: vec![event, cluster_event], next: 16 }),
        Sample::frame("new_producer", NewProducer),
        Sample::frame("new_producer.reply", ProducerGranted { id: ProducerId(11) }),
        Sample::frame("node_status", GetNodeStatus),
        Sample::frame("node_status.reply.some", status.clone()),
        Sample::frame("node_status.reply.none", NodeStatus { serving: false, voting: None, ..status }),
        Sample::frame("checksum", GetChecksum { partition, from: Offset(13), until: Offset(14), sum: 15 }),
        Sample::frame("checksum.reply", Checksum { next: Offset(11), bytes: 12, sum: 13 }),
        Sample::frame("delete_records.some", DeleteRecords { partition, before: Some(Offset(13)), timeout: 14 }),
        Sample::frame("delete_records.none", DeleteRecords { partition, before: None, timeout: 14 }),
        Sample::frame("delete_records.reply", RecordsDeleted { log_start: Offset(11) }),
    ];
    samples.extend(acks().into_iter().map(|(name, acks)| {
        Sample::with_payload(format!("produce.{name}"), Produce { partition, acks, timeout: 13 }, b"batch")
    }));
    samples.extend(offset_queries().into_iter().map(|(name, query)| {
        Sample::frame(format!("find_offset.{name}"), FindOffset { partition, leader_epoch, query })
    }));
    samples
}
