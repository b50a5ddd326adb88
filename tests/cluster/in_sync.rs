use std::time::Duration;

use abreast_net::api::{Produce, Produced};
use abreast_net::frame::OutgoingFrame;
use abreast_net::rpc::Caller;
use abreast_record::{BatchBuilder, PartitionId, TopicId};
use futures_util::{FutureExt, TryStreamExt};

use crate::harness::*;

const LAG_LIMIT: &str = "replica.lag.time.max.ms";

async fn limit_lag(cluster: &Cluster, millis: u32) {
    cluster.admin.alter_settings([(LAG_LIMIT.into(), Some(millis.to_string()))]).await.unwrap();
}

async fn unfenced_cluster() -> Cluster {
    nodes(3).dedicated(1).set(NO_FENCING).set((LAG_LIMIT, "600000")).start().await
}

#[tokio::test]
async fn only_the_leader_takes_writes_and_acks_0_has_no_reply() {
    let cluster = nodes(2).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.write("t", 0..1).await;
    let request = |acks| {
        let mut batch = BatchBuilder::with_capacity(0);
        batch.push(0, None, Some(b"1"), &[]);
        let produce = Produce { partition: PartitionId { topic: TopicId(1), index: 0 }, acks, timeout: 60_000 };
        OutgoingFrame::new(&produce, vec![batch.finish(Compression::None, None).freeze()])
    };
    let from_follower =
        Caller::spawn(cluster.raw(2).await).send(request(Acks::All)).await.unwrap().decode::<Produced>();
    assert!(from_follower.unwrap_err().to_string().starts_with("NotLeaderOrFollower"));

    let leader = Caller::spawn(cluster.raw(1).await);
    let (unacked, acked) = (leader.send(request(Acks::None)), leader.send(request(Acks::All)));
    assert_eq!(acked.await.unwrap().decode::<Produced>().unwrap().base_offset, Offset(2));
    assert!(unacked.now_or_never().is_none());
}

#[tokio::test]
async fn a_paused_follower_hides_new_records_until_it_is_evicted_and_then_rejoins() {
    let cluster = unfenced_cluster().await;
    cluster.topic("t", [1, 2, 3], &[]).await;
    cluster.write("t", 0..5).await;
    let mut consumer = cluster.client.consumer("t").build().await.unwrap();
    cluster.pause(3).await;

    cluster.write_with(cluster.client.producer().acks(Acks::Leader), "t", &numbers(5..8)).await.unwrap();
    let producer = cluster.client.producer().build();
    let mut waiting = producer.send("t", Record::new("8")).await.unwrap();
    let held = cluster.until("t", |partition| partition.log_ends[&NodeId(2)] == Some(Offset(9))).await;
    assert_eq!((held.high_watermark, held.isr), (Some(Offset(5)), ids([1, 2, 3])));
    assert_eq!(cluster.read("t").await, numbers(0..5));
    assert!((&mut waiting).now_or_never().is_none() && consumer.try_next().now_or_never().is_none());

    limit_lag(&cluster, 3000).await;
    assert_eq!(waiting.await.unwrap().offset, Some(Offset(8)));
    assert_eq!(text(consumer.try_next().await.unwrap().unwrap()), "5");
    cluster.until_isr("t", [1, 2]).await;
    assert_eq!(cluster.reasons("t", "isr_leave").await, [because(3, "lagged")]);

    cluster.resume(3);
    cluster.until_level("t").await;
    assert_eq!(cluster.reasons("t", "isr_join").await, [because(3, "caught_up")]);
}

#[tokio::test]
async fn on_an_idle_partition_only_the_silent_follower_is_evicted() {
    let cluster = unfenced_cluster().await;
    cluster.topic("t", [1, 2, 3], &[]).await;
    cluster.write("t", 0..5).await;
    limit_lag(&cluster, 3000).await;
    cluster.pause(2).await;
    cluster.until_isr("t", [1, 3]).await;
    cluster.resume(2);
    cluster.until_isr("t", [1, 2, 3]).await;
    assert_eq!(cluster.reasons("t", "isr_leave").await, [because(2, "silent")]);
}

#[tokio::test]
async fn a_burst_of_records_alone_evicts_nobody() {
    let cluster = unfenced_cluster().await;
    cluster.topic("t", [1, 2, 3], &[]).await;
    cluster.write("t", 0..1).await;
    cluster.pause(3).await;
    cluster
        .write_with(cluster.client.producer().acks(Acks::Leader), "t", &vec!["x".repeat(300); 100_000])
        .await
        .unwrap();
    cluster.resume(3);
    cluster.until_level("t").await;
    assert_eq!(cluster.reasons("t", "isr_leave").await, []);
}

#[tokio::test]
async fn below_the_minimum_acks_all_fails_and_the_high_watermark_stands_still() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &[("min.insync.replicas", "2")]).await;
    cluster.write("t", 0..3).await;
    cluster.stop([2]).await;

    let impatient = cluster.client.producer().delivery_timeout(Duration::from_secs(3));
    let refused = cluster.write_with(impatient, "t", &["refused".into()]).await.unwrap_err();
    assert_eq!((refused.code(), refused.may_have_landed()), (Some(ErrorCode::NotEnoughReplicas), false));
    cluster.write_with(cluster.client.producer().acks(Acks::Leader), "t", &numbers(3..6)).await.unwrap();
    let partition = cluster.partition("t").await;
    assert_eq!((partition.high_watermark, partition.log_ends[&NodeId(1)]), (Some(Offset(3)), Some(Offset(6))));
    assert_eq!((partition.eligible_leaders, cluster.read("t").await), (ids([2]), numbers(0..3)));

    cluster.start([2]).await;
    cluster.write("t", 6..7).await;
    assert_eq!(cluster.read("t").await, numbers(0..7));
}

#[tokio::test]
async fn a_write_that_times_out_in_the_log_says_that_it_may_have_landed() {
    let cluster = unfenced_cluster().await;
    cluster.topic("t", [1, 2], &[]).await;
    let producer = cluster.client.producer().delivery_timeout(Duration::from_secs(5)).build();
    producer.send("t", Record::new("0")).await.unwrap().await.unwrap();
    cluster.pause(2).await;
    assert!(producer.send("t", Record::new("1")).await.unwrap().await.unwrap_err().may_have_landed());
    cluster.resume(2);
    producer.send("t", Record::new("2")).await.unwrap().await.unwrap();
    assert_eq!(cluster.read("t").await, numbers(0..3));
}

#[tokio::test]
async fn a_follower_rejoins_while_writes_never_pause() {
    let mut cluster = nodes(3).dedicated(1).start().await;
    cluster.topic("t", [1, 2, 3], &[]).await;
    cluster.stop([3]).await;
    let producer = cluster.client.producer().memory_bytes(1 << 20).build();
    let load = tokio::spawn(async move {
        loop {
            producer.send("t", Record::new(vec![7; 2000])).await.unwrap();
        }
    });
    cluster.until("t", |partition| partition.high_watermark > Some(Offset(1000))).await;
    cluster.start([3]).await;
    cluster.until_isr("t", [1, 2, 3]).await;
    assert!(!load.is_finished());
}
