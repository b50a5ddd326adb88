//! The requests of Kafka's tools whose effects only Abreast has.

use super::*;

#[tokio::test]
async fn a_logger_changes_its_level_while_the_node_runs() {
    let cluster = nodes(1).start().await;
    let set = |operation, value: Option<&'static str>| {
        let level = incremental_alter_configs_request::AlterableConfig::default().with_name("abreast.kafka".into());
        let loggers = incremental_alter_configs_request::AlterConfigsResource::default().with_resource_type(8);
        let loggers = loggers
            .with_resource_name("1".into())
            .with_configs(vec![level.with_config_operation(operation).with_value(value.map(Into::into))]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![loggers]);
        assert_eq!(Wire::to(&cluster, 1).ask(1, &request).responses[0].error_code, 0);
    };
    // The node logs why it has closed a connection, at the level DEBUG.
    let send_length = |len: u32| {
        let mut wire = Wire::to(&cluster, 1);
        wire.0.write_all(&len.to_be_bytes()).unwrap();
        wire.until_closed();
    };
    send_length(1_000_000_001);
    set(0, Some("DEBUG"));
    send_length(1_000_000_002);
    eventually(async || holds(cluster.log(1), |log| log.contains("1000000002"))).await;
    set(1, None);
    send_length(1_000_000_003);
    set(0, Some("info"));
    let log = cluster.log(1);
    assert!(!log.contains("1000000001") && !log.contains("1000000003"), "{log}");
}

#[tokio::test]
async fn the_quorum_shows_voters_and_observers_and_an_empty_broker_can_be_unregistered() {
    let mut cluster = nodes(4).start().await;
    let topic = describe_quorum_request::TopicData::default().with_topic_name(name("__cluster_metadata"));
    let request = DescribeQuorumRequest::default().with_topics(vec![topic.with_partitions(vec![Default::default()])]);
    let describe = |cluster: &Cluster| Wire::to(cluster, 1).ask(2, &request).topics.remove(0).partitions.remove(0);
    let caught_up = |states: &[describe_quorum_response::ReplicaState], end: i64| -> Vec<i32> {
        states.iter().filter(|state| state.log_end_offset == end).map(|state| state.replica_id.0).collect()
    };
    let quorum = eventually(async || {
        holds(describe(&cluster), |it| {
            caught_up(&it.current_voters, it.high_watermark) == [1, 2, 3]
                && caught_up(&it.observers, it.high_watermark) == [4]
        })
    })
    .await;
    assert_eq!(quorum.leader_id.0 as u32, cluster.controller().await);

    cluster.stop([4]).await;
    cluster.topic("t", [1], &[]).await;
    let quorum = describe(&cluster);
    assert!(quorum.observers[0].log_end_offset < quorum.high_watermark);
    let unregister =
        |node| Wire::to(&cluster, 1).ask(0, &UnregisterBrokerRequest::default().with_broker_id(BrokerId(node)));
    assert_eq!([unregister(1).error_code, unregister(4).error_code], [44, 0]);
    assert!(describe(&cluster).observers.is_empty());
}

#[tokio::test]
async fn a_topic_can_be_created_again_from_all_the_values_that_describe_it() {
    let cluster = nodes(1).set(("min.insync.replicas", "2")).start().await;
    cluster.topic("t", [1], &[]).await;
    let resource = describe_configs_request::DescribeConfigsResource::default()
        .with_resource_type(2)
        .with_resource_name("t".into());
    let request = DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(None)]);
    let described = Wire::to(&cluster, 1).ask(4, &request).results.remove(0).configs;
    assert!(described.len() > 30);
    let copy = described
        .into_iter()
        .fold(NewTopic::new("copy"), |topic, config| topic.set(config.name.as_str(), config.value.unwrap().as_str()));
    cluster.admin.create_topic(copy).await.unwrap();
}
