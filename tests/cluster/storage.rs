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
async fn under_flush_messages_1_one_crashed_replica_is_enough_to_lead_again() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &[("flush.messages", "1"), ("min.insync.replicas", "2")]).await;
    // The second write is synced only after the first sync has marked the log as strict.
    cluster.write("t", 0..5).await;
    cluster.write("t", 5..10).await;
    cluster.kill([1, 2]);
    cluster.until("t", |partition| partition.leader.is_none()).await;
    cluster.start([2]).await;
    let partition = cluster.until("t", |partition| partition.leader == Some(NodeId(2))).await;
    assert_eq!(
        (partition.log_ends[&NodeId(2)], cluster.reasons("t", "possible_loss").await),
        (Some(Offset(10)), vec![])
    );
}
