use std::collections::BTreeMap;
use std::ops::Range;

use futures_util::TryStreamExt;

use crate::harness::*;

#[tokio::test]
async fn io_uring_is_used_wherever_the_kernel_allows_it_and_the_fallback_replicates_with_it() {
    let cluster = nodes(2).set_on(2, "io.uring.enable", "false").start().await;
    let allowed = tokio_uring::uring_builder().build(2).is_ok();
    let engines =
        cluster.admin.describe_cluster().await.unwrap().nodes.into_iter().map(|node| node.disk_engine.unwrap());
    assert_eq!(engines.collect::<Vec<_>>(), [if allowed { "io_uring" } else { "blocking" }, "blocking"]);
    let has_ring = |node| {
        let open = std::fs::read_dir(format!("/proc/{}/fd", cluster.nodes.pid(NodeId(node)).unwrap())).unwrap();
        open.flatten()
            .filter_map(|entry| entry.path().read_link().ok())
            .any(|target| target.to_string_lossy().contains("io_uring"))
    };
    assert_eq!(
        [has_ring(1), has_ring(2), cluster.log(1).contains("io_uring is not available")],
        [allowed, false, !allowed]
    );

    cluster.topic("t", [2, 1], &[]).await;
    cluster.write("t", 0..1000).await;
    cluster.until_identical([1, 2], "1-0").await;
}

#[tokio::test]
async fn retention_by_size_passes_an_absent_follower_which_then_starts_afresh() {
    let mut cluster = nodes(2).dedicated(1).set(("log.retention.check.interval.ms", "100")).start().await;
    cluster.topic("t", [1, 2], &[("segment.bytes", "16384"), ("retention.bytes", "50000")]).await;
    cluster.write("t", 0..10).await;
    cluster.stop([2]).await;
    cluster.write_with(cluster.client.producer().batch_bytes(4000), "t", &numbers(10..30_000)).await.unwrap();
    let kept = cluster.until("t", |partition| partition.size_bytes < Some(50_000 + 16_384)).await;
    let start = kept.log_start.unwrap();
    assert!(kept.size_bytes >= Some(50_000) && start > Offset(10));

    cluster.start([2]).await;
    cluster.until_level("t").await;
    cluster.stop([1]).await;
    assert_eq!(cluster.read("t").await, numbers(start.0..30_000));
    let mut too_early = cluster.client.consumer("t").start(Position::Offset(Offset(5))).build().await.unwrap();
    assert_eq!(too_early.try_next().await.unwrap_err().code(), Some(ErrorCode::OffsetOutOfRange));
}

#[tokio::test]
async fn retention_by_age_can_empty_a_log_which_keeps_its_offsets() {
    let mut cluster = nodes(2).set(("log.retention.check.interval.ms", "100")).start().await;
    cluster.topic("t", [1, 2], &[("retention.ms", "1")]).await;
    cluster.write("t", 0..10).await;
    eventually(async || holds([cluster.segments(1, "1-0"), cluster.segments(2, "1-0")].concat(), Vec::is_empty)).await;
    cluster.admin.alter_topic("t", TopicChange::new().unset("retention.ms")).await.unwrap();
    cluster.kill([1, 2]);
    cluster.start([1, 2]).await;
    cluster.write("t", 10..12).await;
    assert_eq!(cluster.records("t").await.iter().map(|record| record.offset.0).collect::<Vec<_>>(), [10, 11]);
}

#[tokio::test]
async fn a_torn_tail_is_cut_at_start() {
    let mut cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    cluster.write("t", 0..10).await;
    cluster.kill([1]);
    let segment = &cluster.segments(1, "1-0")[0];
    let whole = std::fs::read(segment).unwrap();
    std::fs::write(segment, [&whole, &whole[..65]].concat()).unwrap();
    cluster.start([1]).await;
    cluster.write("t", 10..20).await;
    assert_eq!(cluster.read("t").await, numbers(0..20));
}

#[tokio::test]
async fn under_flush_messages_1_a_crash_of_every_replica_is_no_possible_loss() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &[("flush.messages", "1"), ("min.insync.replicas", "2")]).await;
    // The second write is synced only after the first sync has marked the log as strict.
    cluster.write("t", 0..5).await;
    cluster.write("t", 5..10).await;
    cluster.kill([1, 2]);
    cluster.until("t", |partition| partition.leader.is_none()).await;
    cluster.start([2]).await;
    assert_eq!(cluster.partition("t").await.leader, None);
    cluster.start([1]).await;
    assert_eq!((cluster.read("t").await, cluster.reasons("t", "possible_loss").await), (numbers(0..10), vec![]));
}

const BRISK_CLEANER: (&str, &str) = ("log.cleaner.backoff.ms", "20");
const COMPACTED: &[(&str, &str)] = &[
    ("cleanup.policy", "compact"),
    ("segment.bytes", "16384"),
    ("max.compaction.lag.ms", "200"),
    ("delete.retention.ms", "0"),
];
const KEYS: u64 = 10;

async fn send_all(cluster: &Cluster, records: impl IntoIterator<Item = Record>) -> Result<(), Error> {
    let producer = cluster.client.producer().idempotent(false).batch_bytes(500).compression(Compression::Lz4).build();
    for record in records {
        producer.send("t", record).await?;
    }
    producer.close().await
}

fn updates(range: Range<u64>) -> impl Iterator<Item = Record> {
    range.map(|number| Record::new(number.to_string()).key((number % KEYS).to_string()))
}

/// Waits until the leader has just these records, each of which has its own offset for a value.
async fn until_left(cluster: &Cluster, offsets: Range<u64>) {
    let wanted: BTreeMap<_, _> = offsets.map(|offset| (offset, Some(offset.to_string().into()))).collect();
    let left = async || cluster.records("t").await.into_iter().map(|record| (record.offset.0, record.value)).collect();
    eventually(async || holds(left().await, |left: &BTreeMap<_, _>| *left == wanted)).await;
}

#[tokio::test]
async fn a_compacted_topic_refills_a_blank_replica_and_outlives_failover_and_restart() {
    let retention = ("log.retention.check.interval.ms", "100");
    let mut cluster = nodes(2).dedicated(1).set(BRISK_CLEANER).set(retention).start().await;
    cluster.topic("t", [1, 2], &[COMPACTED, &[("retention.ms", "1")]].concat()).await;
    let refused = send_all(&cluster, [Record::new("no key")]).await.unwrap_err();
    assert_eq!(refused.code(), Some(ErrorCode::InvalidRecord));
    send_all(&cluster, updates(0..5000)).await.unwrap();
    until_left(&cluster, 4990..5000).await;
    eventually(async || holds(cluster.segments(1, "1-0"), |files| files.len() == 2)).await;

    cluster.stop([2]).await;
    std::fs::remove_dir_all(cluster.data(2)).unwrap();
    cluster.start([2]).await;
    cluster.until_level("t").await;
    cluster.kill([1]);
    cluster.until("t", |partition| partition.leader == Some(NodeId(2))).await;
    until_left(&cluster, 4990..5000).await;
    send_all(&cluster, updates(5000..6005)).await.unwrap();

    cluster.kill([2]);
    cluster.start([1, 2]).await;
    cluster.until_level("t").await;
    until_left(&cluster, 5995..6005).await;
    cluster.succeeds("verify --topic t", b"");
}

#[tokio::test]
async fn a_tombstone_waits_for_an_absent_replica_which_goes_on_from_inside_a_filler() {
    let mut cluster = nodes(2).dedicated(1).set(BRISK_CLEANER).start().await;
    cluster.topic("t", [1, 2], COMPACTED).await;
    send_all(&cluster, updates(0..1000)).await.unwrap();
    cluster.stop([2]).await;
    let tombstone = Record::null().key("0");
    send_all(&cluster, (0..1000).flat_map(|_| updates(1..2)).chain([tombstone])).await.unwrap();
    send_all(&cluster, updates(2001..2010)).await.unwrap();
    // The second round takes a further pass, which would drop the tombstone if it could.
    for last in [2010, 2011] {
        send_all(&cluster, [Record::new(last.to_string()).key("other")]).await.unwrap();
        let offsets = async || cluster.records("t").await.iter().map(|record| record.offset.0).collect::<Vec<_>>();
        let wanted: Vec<_> = (2000..2010).chain([last]).collect();
        eventually(async || holds(offsets().await, |offsets| *offsets == wanted)).await;
    }

    cluster.start([2]).await;
    cluster.until_level("t").await;
    send_all(&cluster, [Record::null().key("other")]).await.unwrap();
    until_left(&cluster, 2001..2010).await;
    eventually(async || {
        let stored = cluster.segments(2, "1-0").iter().flat_map(std::fs::read).flatten().collect::<Vec<_>>();
        let counts = abreast_record::batches(&stored).flatten().map(|(header, _)| header.record_count);
        holds(counts.sum::<u32>(), |&count| count == 9)
    })
    .await;
    cluster.stop([1]).await;
    until_left(&cluster, 2001..2010).await;
}

#[tokio::test]
async fn verify_compares_by_key_the_replicas_that_compaction_has_parted() {
    let mut cluster = nodes(2).dedicated(1).set(BRISK_CLEANER).start().await;
    cluster.topic("t", [1, 2], COMPACTED).await;
    send_all(&cluster, updates(0..100)).await.unwrap();
    cluster.stop([2]).await;
    send_all(&cluster, updates(100..200)).await.unwrap();
    until_left(&cluster, 190..200).await;
    cluster.admin.alter_topic("t", TopicChange::new().set("cleanup.policy", "delete")).await.unwrap();
    cluster.start([2]).await;
    cluster.write("t", 200..201).await;
    cluster.until_level("t").await;
    let report = &cluster.json("verify --topic t")["partitions"][0];
    assert_eq!((&report["result"], &report["by_key"]), (&"same".into(), &true.into()));

    // Another value in the last batch, with a CRC of its own.
    cluster.stop([2]).await;
    let path = cluster.segments(2, "1-0").pop().unwrap();
    let mut stored = std::fs::read(&path).unwrap();
    let (header, _) = abreast_record::batches(&stored).last().unwrap().unwrap();
    let (batch_at, value_at) = (stored.len() - header.len, stored.len() - 2);
    stored[value_at] = b'9';
    header.write(&mut stored[batch_at..]);
    std::fs::write(path, stored).unwrap();
    cluster.start([2]).await;
    cluster.until_level("t").await;
    assert_fails(cluster.run("verify --topic t", b""), &["the replicas of 1 partition differ"]);
}

#[tokio::test]
async fn batches_that_are_checked_on_another_thread_keep_their_place() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[("max.message.bytes", "8000000")]).await;
    let values: Vec<_> = (0..12).map(|number| number.to_string().repeat(1 + number % 2 * 2_000_000)).collect();
    let producer = cluster.client.producer().idempotent(false).compression(Compression::Zstd);
    cluster.write_with(producer, "t", &values).await.unwrap();
    assert!(cluster.read("t").await == values);
}

#[tokio::test]
async fn a_follower_that_has_refused_a_consumer_still_writes_directly() {
    use abreast_net::api::Fetch;
    let cluster = nodes(2).set(ONE_SHARD).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.write("t", 0..1).await;
    let partition = abreast_record::PartitionId { topic: abreast_record::TopicId(1), index: 0 };
    let leader_epoch = abreast_record::LeaderEpoch(7);
    let stray = Fetch { partition, leader_epoch, offset: Offset(0), last_epoch: None, max_bytes: 1, max_wait: 0 };
    assert!(abreast_net::rpc::Caller::spawn(cluster.raw(2).await).call(&stray).await.is_err());

    // A segment is opened a second time for its first direct write.
    cluster.write_with(cluster.client.producer(), "t", &["x".repeat(500_000)]).await.unwrap();
    let segment = cluster.segments(2, "1-0")[0].canonicalize().unwrap();
    let open = std::fs::read_dir(format!("/proc/{}/fd", cluster.nodes.pid(NodeId(2)).unwrap())).unwrap();
    let count = open.flatten().filter(|file| file.path().read_link().is_ok_and(|path| path == segment)).count();
    assert!(count >= 2 || cluster.log(2).contains("does not support direct I/O"), "{count}");
}
