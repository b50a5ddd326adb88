use crate::harness::*;

async fn placement(cluster: &Cluster, name: &str, partitions: u32, factor: u32) -> Vec<Vec<u32>> {
    cluster.admin.create_topic(NewTopic::new(name).partitions(partitions).replication_factor(factor)).await.unwrap();
    let partitions = cluster.admin.describe_topic(name).await.unwrap().partitions;
    assert!(
        partitions
            .iter()
            .all(|partition| partition.leader == Some(partition.replicas[0]) && partition.isr == partition.replicas)
    );
    partitions.iter().map(|partition| partition.replicas.iter().map(|node| node.0).collect()).collect()
}

#[tokio::test]
async fn every_replica_holds_the_same_records_at_the_same_offsets() {
    let cluster = nodes(3).start().await;
    cluster.admin.create_topic(NewTopic::new("copied").replication_factor(3)).await.unwrap();
    cluster.write("copied", 0..5000).await;
    assert_eq!(cluster.partition("copied").await.log_ends.into_values().collect::<Vec<_>>(), [Some(Offset(5000)); 3]);
    cluster.until_identical([1, 2, 3], "1-0").await;

    cluster.admin.create_topic(NewTopic::new("plain")).await.unwrap();
    let plain = cluster.admin.describe_topic("plain").await.unwrap().partitions;
    assert_eq!((plain.len(), plain[0].replicas.len()), (1, 1));
}

#[tokio::test]
async fn a_factor_above_the_number_of_nodes_makes_no_topic_but_more_partitions_are_fine() {
    let cluster = nodes(3).dedicated(1).start().await;
    let refused = cluster.admin.create_topic(NewTopic::new("wide").replication_factor(4)).await.unwrap_err();
    assert_eq!((refused.code(), refused.may_have_landed()), (Some(ErrorCode::InvalidReplicationFactor), false));
    assert!(cluster.admin.list_topics().await.unwrap().is_empty());
    assert_eq!(placement(&cluster, "many", 10, 3).await.len(), 10);
}

#[tokio::test]
async fn placement_rotates_and_each_pass_shifts_the_followers() {
    let cluster = nodes(4).start().await;
    let expected = [[1, 2, 3], [2, 3, 4], [3, 4, 1], [4, 1, 2], [1, 3, 4], [2, 4, 1]];
    assert_eq!(placement(&cluster, "first", 6, 3).await, expected);
    assert_eq!(placement(&cluster, "starts-at-the-least-led", 1, 3).await, [[3, 4, 1]]);

    cluster.admin.alter_topic("first", TopicChange::new().partitions(7)).await.unwrap();
    assert_eq!(cluster.admin.describe_topic("first").await.unwrap().partitions[6].replicas, ids([3, 1, 2]));
}

#[tokio::test]
async fn replicas_spread_across_racks() {
    let racks = ["a", "a", "a", "b"];
    let cluster =
        (1..=4).zip(racks).fold(nodes(4), |setup, (node, rack)| setup.set_on(node, "broker.rack", rack)).start().await;
    for replicas in placement(&cluster, "spread", 12, 2).await {
        assert_ne!(racks[replicas[0] as usize - 1], racks[replicas[1] as usize - 1], "{replicas:?}");
    }
}

#[tokio::test]
async fn a_topics_minimum_above_its_factor_is_refused_and_the_clusters_is_capped() {
    let cluster = nodes(2).start().await;
    let too_high = NewTopic::new("strict").replication_factor(2).set("min.insync.replicas", 3);
    assert_eq!(cluster.admin.create_topic(too_high).await.unwrap_err().code(), Some(ErrorCode::InvalidConfig));
    cluster.topic("pair", [1, 2], &[]).await;
    let too_high = TopicChange::new().set("min.insync.replicas", 3);
    assert_eq!(cluster.admin.alter_topic("pair", too_high).await.unwrap_err().code(), Some(ErrorCode::InvalidConfig));
    assert_eq!(cluster.partition("pair").await.min_in_sync, 1);

    cluster.admin.alter_settings([("min.insync.replicas".into(), Some("3".into()))]).await.unwrap();
    assert_eq!(cluster.partition("pair").await.min_in_sync, 2);
    cluster.write("pair", 0..10).await;
    cluster.admin.alter_topic("pair", TopicChange::new().set("min.insync.replicas", 1)).await.unwrap();
    assert_eq!(cluster.partition("pair").await.min_in_sync, 1);
    cluster.admin.alter_topic("pair", TopicChange::new().unset("min.insync.replicas")).await.unwrap();
    assert_eq!(cluster.partition("pair").await.min_in_sync, 2);
}

#[tokio::test]
async fn a_deleted_topic_never_comes_back_even_from_a_node_that_was_away() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("brief", [1, 2], &[]).await;
    cluster.write("brief", 0..100).await;
    cluster.kill([2]);
    cluster.admin.delete_topic("brief").await.unwrap();
    cluster.topic("brief", [2, 1], &[]).await;
    cluster.start([2]).await;
    cluster.write("brief", 100..110).await;
    assert_eq!(cluster.read("brief").await, numbers(100..110));
    for node in [1, 2] {
        let names = || {
            cluster
                .data(node)
                .join("partitions")
                .read_dir()
                .unwrap()
                .map(|entry| entry.unwrap().file_name())
                .collect::<Vec<_>>()
        };
        eventually(async || holds(names(), |names| *names == ["2-0"])).await;
    }
}
