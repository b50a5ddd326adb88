use std::time::Duration;

use crate::harness::*;

#[tokio::test]
async fn losing_the_active_controller_is_an_ordinary_event() {
    let mut cluster = nodes(3).start().await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(3).replication_factor(3)).await.unwrap();
    for round in 0..3 {
        let old = cluster.controller().await;
        cluster.kill([old]);
        cluster.admin.create_topic(NewTopic::new(format!("made-in-round-{round}"))).await.unwrap();
        cluster.write("t", 10 * round..10 * round + 10).await;
        assert_ne!(cluster.controller().await, old);
        cluster.start([old]).await;
        cluster.until_level("t").await;
    }
    assert_eq!((cluster.read("t").await.len(), cluster.admin.list_topics().await.unwrap().len()), (30, 4));
}

#[tokio::test]
async fn without_a_majority_of_voters_nothing_changes_but_partitions_serve_and_describe_answers() {
    let mut cluster = nodes(3).dedicated(3).start().await;
    cluster.topic("whole", [1, 2], &[]).await;
    cluster.topic("hurt", [3, 1], &[]).await;
    cluster.kill([4, 5]);
    cluster.kill([3]);
    let impatient = Client::builder(cluster.nodes.layout.bootstrap())
        .request_timeout(Duration::from_secs(5))
        .connect()
        .await
        .unwrap();
    let refused = impatient.admin().create_topic(NewTopic::new("new")).await.unwrap_err();
    assert!(refused.may_have_landed(), "{refused}");
    assert!(String::from_utf8_lossy(&cluster.run("topics describe", b"").stderr).contains("no controller is active"));
    cluster.write("whole", 0..10).await;
    assert_eq!(cluster.read("whole").await, numbers(0..10));
    let hurt = cluster.partition("hurt").await;
    assert_eq!((hurt.leader, hurt.isr, hurt.high_watermark), (Some(NodeId(3)), ids([3, 1]), None));

    cluster.start([4]).await;
    cluster.until("hurt", |partition| partition.leader == Some(NodeId(1))).await;
}

#[tokio::test]
async fn one_node_alone_keeps_its_topics_through_a_stop_and_a_crash() {
    let mut cluster = nodes(1).start().await;
    cluster.admin.create_topic(NewTopic::new("t").set("retention.ms", -1)).await.unwrap();
    cluster.write("t", 0..10).await;
    cluster.stop([1]).await;
    cluster.start([1]).await;
    cluster.write("t", 10..20).await;
    assert_eq!(cluster.reasons("t", "possible_loss").await, []);
    cluster.kill([1]);
    cluster.start([1]).await;
    assert_eq!(cluster.read("t").await, numbers(0..20));
    assert_eq!(cluster.admin.describe_topic("t").await.unwrap().settings.unwrap()["retention.ms"], "-1");
}

#[tokio::test]
async fn a_voter_that_was_long_away_catches_up_from_a_snapshot() {
    let mut cluster = nodes(1).dedicated(3).start().await;
    cluster.topic("t", [1], &[]).await;
    cluster.kill([4]);
    for value in 1..=650 {
        cluster.admin.alter_topic("t", TopicChange::new().set("retention.ms", value)).await.unwrap();
    }
    cluster.start([4]).await;
    let snapshot = cluster.data(4).join("quorum/snapshot");
    eventually(async || snapshot.metadata()).await;

    cluster.kill([1, 2, 3, 4]);
    cluster.start([1, 3, 4]).await;
    assert_eq!(cluster.admin.describe_topic("t").await.unwrap().settings.unwrap()["retention.ms"], "650");
}

#[tokio::test]
async fn nodes_of_one_two_and_three_shards_replicate_and_can_change_their_counts() {
    let mut cluster = nodes(3).set(ONE_SHARD).set_on(2, "num.shards", "2").set_on(3, "num.shards", "3").start().await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(12).replication_factor(3)).await.unwrap();
    for (round, expected) in [[1, 2, 3], [3, 1, 2]].into_iter().enumerate() {
        let described = cluster.admin.describe_cluster().await.unwrap().nodes;
        assert_eq!(described.iter().map(|node| node.shards.len()).collect::<Vec<_>>(), expected);
        let producer = cluster.client.producer().build();
        for number in 0..1200 {
            producer.send("t", Record::new(number.to_string()).partition(number % 12)).await.unwrap();
        }
        producer.close().await.unwrap();
        cluster.until_level("t").await;
        assert_eq!(cluster.read("t").await.len(), 1200 * (round + 1));
        for index in 0..12 {
            cluster.until_identical([1, 2, 3], &format!("1-{index}")).await;
        }
        if round == 0 {
            cluster.stop([1, 2, 3]).await;
            for (node, count) in [(1, "3"), (2, "1"), (3, "2")] {
                cluster.nodes.layout.set(NodeId(node), &pairs(&[("num.shards", count)])).unwrap();
            }
            cluster.start([1, 2, 3]).await;
        }
    }
}
