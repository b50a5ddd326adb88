use std::time::SystemTime;

use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};

use super::*;

const NOT_LEADER: i16 = 6;

#[tokio::test]
async fn one_connection_reaches_every_shard_and_is_woken_by_any() {
    let cluster = nodes(1).set(("num.shards", "3")).start().await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(9)).await.unwrap();
    let (mut reader, mut writer, mut offsets) = (Wire::to(&cluster, 1), Wire::to(&cluster, 1), [0; 9]);
    for index in (0..9).chain(0..9) {
        reader.send(12, &fetch("t", offsets).with_max_wait_ms(300_000));
        assert_eq!(writer.write("t", index as i32, batch(&[index as u8], None)).base_offset, offsets[index]);
        let response: FetchResponse = reader.receive(12);
        for (at, partition) in response.responses[0].partitions.iter().enumerate() {
            assert_eq!(values(&partition.records), Vec::from_iter((at == index).then_some(vec![index as u8])));
        }
        offsets[index] += 1;
    }
}

#[tokio::test]
async fn a_follower_names_the_leader_and_the_leader_names_the_follower_in_the_clients_rack() {
    let cluster = nodes(2).set_on(1, "broker.rack", "far").set_on(2, "broker.rack", "near").start().await;
    cluster.topic("t", [1, 2], &[]).await;
    let (mut leader, mut follower) = (Wire::to(&cluster, 1), Wire::to(&cluster, 2));
    let leaders_port = i32::from(cluster.nodes.layout.settings(NodeId(1)).unwrap().listener().port);
    let refused = follower.ask(11, &produce("t", 0, batch(b"lost", None)));
    let answer = &refused.responses[0].partition_responses[0];
    assert_eq!((answer.error_code, answer.current_leader.leader_id.0), (NOT_LEADER, 1));
    assert_eq!(refused.node_endpoints[0].port, leaders_port);

    assert_eq!(leader.write("t", 0, batch(b"kept", None)).error_code, 0);
    let from_near = fetch("t", [0]).with_rack_id("near".into());
    let answer = leader.ask(11, &from_near).responses.remove(0).partitions.remove(0);
    assert_eq!((answer.preferred_read_replica.0, values(&answer.records)), (2, Vec::new()));
    assert_eq!(values(&follower.ask(11, &from_near).responses[0].partitions[0].records), [&b"kept"[..]]);
    assert_eq!(follower.ask(10, &fetch("t", [0])).responses[0].partitions[0].error_code, NOT_LEADER);

    let id = leader.ask(12, &MetadataRequest::default().with_topics(None)).topics[0].topic_id;
    let mut diverged = fetch("t", [0]);
    diverged.topics[0].topic_id = id;
    diverged.topics[0].partitions[0].last_fetched_epoch = 7;
    let refused = follower.ask(16, &diverged);
    let answer = &refused.responses[0].partitions[0];
    assert_eq!((answer.error_code, answer.current_leader.leader_id.0), (NOT_LEADER, 1));
    assert_eq!(refused.node_endpoints[0].port, leaders_port);
}

#[tokio::test]
async fn deleting_records_waits_for_the_followers_so_that_no_election_brings_them_back() {
    let mut cluster = nodes(2).dedicated(1).set(NO_FENCING).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.write("t", 0..10).await;
    let mut wire = Wire::to(&cluster, 1);
    let mut delete = |timeout| {
        let partitions = vec![DeleteRecordsPartition::default().with_offset(7)];
        let topics = vec![DeleteRecordsTopic::default().with_name(name("t")).with_partitions(partitions)];
        let request = DeleteRecordsRequest::default().with_topics(topics).with_timeout_ms(timeout);
        let answer = wire.ask(2, &request).topics.remove(0).partitions.remove(0);
        (answer.error_code, answer.low_watermark)
    };
    cluster.pause(2).await;
    assert_eq!(delete(100), (ErrorCode::RequestTimedOut.number(), -1));
    cluster.resume(2);
    assert_eq!(delete(60_000), (0, 7));
    cluster.kill([1]);
    assert_eq!(cluster.read("t").await, numbers(7..10));
    let beyond = cluster.admin.delete_records("t", 0, Some(Offset(11))).await.unwrap_err();
    assert_eq!(beyond.code(), Some(ErrorCode::OffsetOutOfRange));
    assert_eq!(cluster.admin.delete_records("t", 0, None).await, Ok(Offset(10)));
}

#[tokio::test]
async fn a_topic_can_give_records_the_time_of_their_append() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[("message.timestamp.type", "LogAppendTime")]).await;
    let before = abreast_record::unix_millis(SystemTime::now());
    let stamped = Wire::to(&cluster, 1).write("t", 0, batch(b"from 1970", None)).log_append_time_ms;
    assert!(stamped >= before);
    assert_eq!(abreast_record::unix_millis(cluster.records("t").await[0].timestamp), stamped);
}
