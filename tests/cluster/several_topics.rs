//! Consumers of several topics, and of a pattern.

use futures_util::{StreamExt, TryStreamExt};

use crate::harness::*;

/// With one record in each of the topics.
async fn cluster(topics: &[&str]) -> Cluster {
    let cluster = nodes(1)
        .set(("group.initial.rebalance.delay.ms", "0"))
        .set(("offsets.topic.num.partitions", "1"))
        .start()
        .await;
    for topic in topics {
        create(&cluster, topic).await;
    }
    cluster
}

async fn create(cluster: &Cluster, topic: &str) {
    cluster.topic(topic, [1], &[]).await;
    cluster.write(topic, 0..1).await;
}

/// Sorted, each as its topic and its value.
async fn take(consumer: &mut Consumer, count: usize) -> Vec<String> {
    let taking =
        consumer.take(count).map_ok(|record| format!("{}:{}", record.topic.clone(), text(record))).try_collect();
    let mut taken: Vec<String> = tokio::time::timeout(PATIENCE, taking).await.unwrap().unwrap();
    taken.sort();
    taken
}

#[tokio::test]
async fn a_consumer_reads_and_seeks_in_each_of_its_topics() {
    let cluster = cluster(&["a", "b", "c"]).await;
    let builder = || cluster.client.consumer_of_topics(["a", "b"]).start(Position::Beginning);
    let mut consumer = builder().build().await.unwrap();
    assert_eq!(take(&mut consumer, 2).await, ["a:0", "b:0"]);
    assert_eq!(
        [consumer.position_in("b", 0), consumer.position_in("c", 0), consumer.position(0)],
        [Some(Offset(1)), None, None]
    );
    assert_eq!(consumer.seek(0, Position::Beginning).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    consumer.seek_in("b", 0, Position::Beginning).await.unwrap();
    assert_eq!(take(&mut consumer, 1).await, ["b:0"]);

    let refusal = async |builder: ConsumerBuilder| builder.build().await.err().unwrap().to_string();
    assert!(refusal(builder().partitions([0])).await.contains("one topic"));
    assert!(refusal(cluster.client.consumer_of_topics(["a", "absent"])).await.contains("absent"));
    assert!(refusal(cluster.client.consumer_of_pattern("a)|(b")).await.contains("not a regular expression"));
    let printed = cluster.json("consume --include [c-z] --from-beginning --until-end");
    assert_eq!((&printed["topic"], &printed["value"]), (&"c".into(), &"0".into()));
    assert_eq!(cluster.succeeds("consume --topic a --topic c --from-beginning --until-end", b""), b"0\n0\n");
}

#[tokio::test]
async fn a_pattern_gains_and_loses_topics_with_and_without_a_group() {
    let cluster = cluster(&["logs-a", "logs-b", "old-logs-c"]).await;
    let builder = || cluster.client.consumer_of_pattern("logs-.*").start(Position::Beginning);
    let mut consumers = [builder().build().await.unwrap(), builder().group("g").build().await.unwrap()];
    for consumer in &mut consumers {
        assert_eq!(take(consumer, 2).await, ["logs-a:0", "logs-b:0"]);
    }
    cluster.admin.delete_topic("logs-a").await.unwrap();
    cluster.admin.delete_topic("logs-b").await.unwrap();
    create(&cluster, "logs-b").await;
    create(&cluster, "logs-d").await;
    for mut consumer in consumers {
        assert_eq!(take(&mut consumer, 2).await, ["logs-b:0", "logs-d:0"]);
        consumer.close().await.unwrap();
    }
    cluster.write("logs-d", 1..2).await;
    assert_eq!(take(&mut builder().group("g").until_end().build().await.unwrap(), 9).await, ["logs-d:1"]);
}
