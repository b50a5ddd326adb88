use super::*;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;

fn client_named(cluster: &Cluster, node: u32, software: &'static str) -> Wire {
    let mut wire = Wire::to(cluster, node);
    let request = ApiVersionsRequest::default()
        .with_client_software_name(software.into())
        .with_client_software_version("1".into());
    assert_eq!(wire.ask(3, &request).error_code, 0);
    wire
}

/// The leader of the topic, and the listed brokers.
fn metadata(wire: &mut Wire) -> (i32, Vec<i32>) {
    let topic = MetadataRequestTopic::default().with_name(Some(name("t")));
    let response = wire.ask(12, &MetadataRequest::default().with_topics(Some(vec![topic])));
    (response.topics[0].partitions[0].leader_id.0, response.brokers.iter().map(|broker| broker.node_id.0).collect())
}

/// How long a failover takes depends on the machine. So the answer is either right, or was held for the whole limit.
#[tokio::test]
async fn the_first_answer_after_a_kill_waits_for_the_new_leader() {
    let mut cluster = nodes(2).dedicated(1).set(NO_FENCING).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    let mut java = client_named(&cluster, 2, "apache-kafka-java");
    let mut librdkafka = client_named(&cluster, 2, "librdkafka");
    assert_eq!(metadata(&mut java), (1, vec![1, 2]));
    let killed = std::time::Instant::now();
    cluster.kill([1]);
    let first = metadata(&mut java);
    assert!(first == (2, vec![2]) || killed.elapsed().as_millis() >= 1000, "{first:?}");
    cluster.until_isr("t", [2]).await;
    let listed = eventually(async || holds(metadata(&mut librdkafka), |(leader, _)| *leader == 2)).await.1;
    assert!(listed == [1, 2] || killed.elapsed().as_secs() >= 3, "{listed:?}");
    eventually(async || holds(metadata(&mut librdkafka), |answer| *answer == (2, vec![2]))).await;
}

#[tokio::test]
async fn a_silent_leader_that_is_not_fenced_is_still_named() {
    let cluster = nodes(2).dedicated(1).set(NO_FENCING).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.pause(1).await;
    let mut wire = client_named(&cluster, 2, "apache-kafka-java");
    for _ in 0..3 {
        assert_eq!(metadata(&mut wire), (1, vec![1, 2]));
    }
}
