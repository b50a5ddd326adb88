use std::time::Duration;

use futures_util::TryStreamExt;

use crate::harness::*;

/// Node 2 has records 0 to 9, and node 1, which is dead, had 0 to 19.
async fn offline_with_a_lagging_survivor() -> (Cluster, Consumer) {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.write("t", 0..10).await;
    cluster.stop([2]).await;
    cluster.write("t", 10..20).await;
    let mut consumer = cluster.client.consumer("t").start(Position::Offset(Offset(19))).build().await.unwrap();
    assert_eq!(text(consumer.try_next().await.unwrap().unwrap()), "19");
    cluster.kill([1]);
    cluster.start([2]).await;
    cluster.until("t", |partition| partition.leader.is_none()).await;
    (cluster, consumer)
}

#[tokio::test]
async fn when_the_leader_dies_an_in_sync_replica_leads_with_every_acked_record() {
    let mut cluster = nodes(3).dedicated(1).start().await;
    cluster.topic("t", [1, 2, 3], &[]).await;
    cluster.stop([2]).await;
    cluster.write("t", 0..100).await;
    cluster.kill([1]);
    cluster.write("t", 100..200).await;
    let partition = cluster.partition("t").await;
    assert_eq!((partition.leader, partition.leader_epoch), (Some(NodeId(3)), 1));
    assert_eq!(cluster.reasons("t", "leader").await, [because(3, "fenced")]);
    assert_eq!(cluster.read("t").await, numbers(0..200));
}

#[tokio::test]
async fn a_partition_stays_offline_with_unclean_election_off_and_comes_back_with_it_on() {
    let (mut cluster, mut consumer) = offline_with_a_lagging_survivor().await;
    let impatient = cluster.client.producer().delivery_timeout(Duration::from_secs(3));
    let refused = cluster.write_with(impatient, "t", &numbers(0..1)).await.unwrap_err();
    assert_eq!((refused.code(), refused.may_have_landed()), (Some(ErrorCode::LeaderNotAvailable), false));
    assert_eq!(cluster.partition("t").await.leader, None);

    cluster.admin.alter_topic("t", TopicChange::new().set("unclean.leader.election.enable", true)).await.unwrap();
    cluster.write("t", 100..130).await;
    assert_eq!(cluster.read("t").await, [numbers(0..10), numbers(100..130)].concat());
    assert_eq!(cluster.reasons("t", "possible_loss").await, [because(2, "unclean_election")]);
    assert!(cluster.log(3).contains("may have lost committed records from offset 10"));
    assert_eq!(consumer.try_next().await.unwrap_err().code(), Some(ErrorCode::LogTruncated));

    cluster.start([1]).await;
    cluster.until_level("t").await;
    cluster.until_identical([1, 2], "1-0").await;
}

#[tokio::test]
async fn an_offline_partition_returns_whole_with_its_last_leader() {
    let (mut cluster, _) = offline_with_a_lagging_survivor().await;
    cluster.start([1]).await;
    cluster.until_level("t").await;
    assert_eq!(cluster.read("t").await, numbers(0..20));
}

#[tokio::test]
async fn an_operator_can_force_an_election_when_the_complete_replica_is_gone() {
    let (cluster, _) = offline_with_a_lagging_survivor().await;
    eventually(async || cluster.admin.elect(Election::Unclean, Some("t"), Some(0)).await).await;
    assert_eq!(cluster.read("t").await, numbers(0..10));
}

#[tokio::test]
async fn a_deposed_leader_cuts_what_was_never_committed() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &[("min.insync.replicas", "2")]).await;
    cluster.write("t", 0..10).await;
    cluster.stop([2]).await;
    cluster.write_with(cluster.client.producer().acks(Acks::Leader), "t", &numbers(900..950)).await.unwrap();
    cluster.stop([1]).await;
    cluster.start([2]).await;
    cluster.write_with(cluster.client.producer().acks(Acks::Leader), "t", &numbers(10..15)).await.unwrap();
    cluster.start([1]).await;
    cluster.until_level("t").await;
    assert_eq!(cluster.read("t").await, numbers(0..15));
    cluster.until_identical([1, 2], "1-0").await;
    assert_eq!(cluster.reasons("t", "possible_loss").await, []);
}

#[tokio::test]
async fn after_every_replica_crashed_their_logs_are_compared_and_the_longest_wins() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &[("min.insync.replicas", "2")]).await;
    cluster.write("t", 0..10).await;
    cluster.kill([1, 2]);
    std::fs::remove_dir_all(cluster.data(1).join("partitions/1-0")).unwrap();
    cluster.start([1]).await;
    cluster.until("t", |partition| partition.leader.is_none()).await;
    cluster.start([2]).await;
    cluster.until_level("t").await;
    assert_eq!(cluster.read("t").await, numbers(0..10));
    assert_eq!(cluster.reasons("t", "possible_loss").await, [because(2, "logs_compared")]);
}

#[tokio::test]
async fn a_partition_outlives_two_of_its_three_nodes() {
    let mut cluster = nodes(3).dedicated(3).start().await;
    cluster.topic("t", [1, 2, 3], &[]).await;
    cluster.write("t", 0..100).await;
    cluster.kill([1, 2]);
    cluster.write("t", 100..200).await;
    assert_eq!((cluster.partition("t").await.isr, cluster.read("t").await), (ids([3]), numbers(0..200)));
}

#[tokio::test]
async fn leadership_goes_back_to_the_preferred_replica() {
    let mut cluster = nodes(2).dedicated(1).set(("leader.imbalance.check.interval.seconds", "1")).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.stop([1]).await;
    cluster.write("t", 0..10).await;
    cluster.start([1]).await;
    cluster.until("t", |partition| partition.leader == Some(NodeId(1))).await;
    assert_eq!(cluster.reasons("t", "leader").await, [because(2, "shutdown"), because(1, "preferred")]);
    assert_eq!(cluster.read("t").await, numbers(0..10));
}

#[tokio::test]
async fn a_frozen_leader_is_replaced_and_follows_when_it_wakes() {
    let cluster = nodes(3).dedicated(1).start().await;
    cluster.topic("t", [1, 2, 3], &[]).await;
    let producer = cluster.client.producer().build();
    producer.send("t", Record::new("0")).await.unwrap().await.unwrap();
    cluster.pause(1).await;
    assert_eq!(producer.send("t", Record::new("1")).await.unwrap().await.unwrap().offset, Some(Offset(1)));
    cluster.resume(1);
    cluster.write("t", 2..4).await;
    cluster.until_level("t").await;
    assert_eq!(cluster.read("t").await, numbers(0..4));
    cluster.until_identical([1, 2, 3], "1-0").await;
}
