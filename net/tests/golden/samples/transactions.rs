//! Protocol 2: transactions.

use abreast_net::access::{Acl, Operation, Resource};
use abreast_net::coordination::*;
use abreast_net::transactions::*;
use abreast_net::{admin, api, groups};
use abreast_record::{LeaderEpoch, NodeId, Offset, ProducerEpoch, ProducerId};

use super::partition;
use crate::sample::Sample;

pub fn samples() -> Vec<Sample> {
    let id = || "transactional-id".to_owned();
    let producer = ProducerEpoch { id: ProducerId(21), epoch: 22 };
    let (partition, leader_epoch, coordinator_epoch) = (partition(31, 32), LeaderEpoch(33), LeaderEpoch(34));
    let produced = api::Produced { base_offset: Offset(11), log_start: Offset(12), append_time: None };
    let offset = || groups::PartitionOffset { partition: 11, offset: 12, leader_epoch: 13, metadata: "note".into() };
    let offsets = groups::CommitOffsets {
        group: "group".into(),
        generation: 14,
        member: groups::MemberIdentity::NON_MEMBER,
        retention: None,
        topics: vec![("t".into(), vec![offset()])],
    };
    let committed = groups::OffsetsCommitted { topics: vec![("t".into(), vec![(11, groups::Outcome(12))])] };
    let fetch =
        api::Fetch { partition, leader_epoch, offset: Offset(11), last_epoch: None, max_bytes: 12, max_wait: 13 };
    let find = api::FindOffset { partition, leader_epoch, query: api::OffsetQuery::Latest };
    let found = api::FoundOffset { offset: Offset(11), timestamp: None, epoch: Some(leader_epoch) };
    let fetched = groups::FetchedOffsets { topics: vec![("t".into(), vec![offset()])], denied: Vec::new() };
    let described = |started_at, partitions| DescribedTransaction {
        id: id(),
        state: "Ongoing".into(),
        producer,
        timeout: 11,
        started_at,
        partitions,
    };
    let producers = vec![
        DescribedProducer { producer, coordinator_epoch: Some(coordinator_epoch), transaction_start: None },
        DescribedProducer { producer, coordinator_epoch: None, transaction_start: Some(Offset(11)) },
    ];
    let acls = vec![Acl::allow("ann", Operation::Write, Resource::transactional_id(id()))];
    vec![
        Sample::frame("find_transaction_coordinator", FindTransactionCoordinator { id: id() }),
        Sample::frame("find_transaction_coordinator.reply", TransactionCoordinator { node: NodeId(11) }),
        Sample::frame("init_transactions", InitTransactions { id: id(), timeout: 11, current: None }),
        Sample::frame("init_transactions.current", InitTransactions { id: id(), timeout: 11, current: Some(producer) }),
        Sample::frame("init_transactions.reply", TransactionsInitialized { producer }),
        Sample::frame("end_transaction", EndTransaction { id: id(), producer, commits: true }),
        Sample::frame("end_transaction.reply", TransactionEnded { producer }),
        Sample::with_payload(
            "produce_in_transaction",
            ProduceInTransaction { id: id(), partition, timeout: 11 },
            b"batch",
        ),
        Sample::frame("produce_in_transaction.reply", ProducedInTransaction(produced)),
        Sample::frame("offsets_in_transaction", CommitOffsetsInTransaction { id: id(), producer, offsets }),
        Sample::frame("offsets_in_transaction.reply", OffsetsInTransaction(committed)),
        Sample::frame("fetch_committed", FetchCommitted(fetch)),
        Sample::with_payload("fetch_committed.reply", FetchedCommitted { stable_end: Offset(11) }, b"batches"),
        Sample::frame("find_stable_offset", FindStableOffset(find)),
        Sample::frame("find_stable_offset.reply", FoundStableOffset(found)),
        Sample::frame(
            "stable_offsets",
            FetchStableOffsets(groups::FetchOffsets { group: "group".into(), topics: None }),
        ),
        Sample::frame("stable_offsets.reply", FetchedStableOffsets(fetched)),
        Sample::frame("list_transactions", ListTransactions { only_open: true }),
        Sample::frame(
            "list_transactions.reply",
            ListedTransactions { transactions: vec![described(None, Vec::new())], partitions: vec![12] },
        ),
        Sample::frame("describe_transaction", DescribeTransaction { id: id() }),
        Sample::frame("describe_transaction.reply", described(Some(12), vec![("t".into(), 13)])),
        Sample::frame("describe_producers", DescribeProducers { partition }),
        Sample::frame("describe_producers.reply", DescribedProducers { producers }),
        Sample::frame("abort_in_partition", AbortInPartition { partition, producer, coordinator_epoch }),
        Sample::frame("abort_in_partition.reply", AbortedInPartition),
        Sample::frame(
            "write_marker",
            WriteMarker { partition, producer, commits: true, coordinator_epoch, decided_at: 11 },
        ),
        Sample::frame("write_marker.reply", MarkerWritten),
        Sample::frame("verify_transaction", VerifyTransaction { id: id(), producer, partition, adds: true }),
        Sample::frame("verify_transaction.reply", TransactionVerified { last_decided_at: 11 }),
        // Only the kind of resource is new here. The message itself is also sent in protocol 1.
        Sample {
            message: None,
            ..Sample::frame("list_acls.reply.resource.transactional_id", admin::Acls { version: 11, acls })
        },
    ]
}
