//! No partition or client keeps the others from being served.

use super::*;

/// Which partitions have records in each of some responses. With `rotates`, the order of the request changes as in
/// librdkafka.
fn served(wire: &mut Wire, count: usize, max_partition_bytes: i32, rotates: bool, fetches: usize) -> Vec<Vec<i32>> {
    let mut offsets = vec![0; count];
    let serve = |round| {
        let mut request = fetch("t", offsets.clone());
        let partitions = &mut request.topics[0].partitions;
        partitions.iter_mut().for_each(|partition| partition.partition_max_bytes = max_partition_bytes);
        partitions.rotate_left(if rotates { round % count } else { 0 });
        let mut response = wire.ask(12, &request).responses.remove(0).partitions;
        response.retain(|partition| !values(&partition.records).is_empty());
        response.iter().for_each(|it| offsets[it.partition_index as usize] += values(&it.records).len() as i64);
        response.iter().map(|partition| partition.partition_index).collect()
    };
    (0..fetches).map(serve).collect()
}

async fn filled(setup: Setup, partitions: u32) -> (Cluster, Wire) {
    let cluster = setup.start().await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(partitions)).await.unwrap();
    let mut wire = Wire::to(&cluster, 1);
    for index in (0..partitions as i32).cycle().take(10 * partitions as usize) {
        assert_eq!(wire.write("t", index, batch(&[0; 100_000], None)).error_code, 0);
    }
    (cluster, wire)
}

#[tokio::test]
async fn a_client_that_rotates_its_partitions_gets_each_in_turn() {
    let (_cluster, mut wire) = filled(nodes(1), 2).await;
    assert_eq!(served(&mut wire, 2, 65_536, true, 4), [[0], [1], [0], [1]]);
}

#[tokio::test]
async fn the_nodes_own_limit_starves_no_partition() {
    let (_cluster, mut wire) = filled(nodes(1).set(("kafka.memory.bytes", "6000000")), 3).await;
    assert_eq!(served(&mut wire, 3, i32::MAX, false, 6), [[0], [1], [2], [0], [1], [2]]);
}

#[tokio::test]
async fn writes_that_wait_for_a_stalled_follower_block_no_other_topic() {
    let cluster = nodes(2)
        .dedicated(1)
        .set(NO_FENCING)
        .set(("replica.lag.time.max.ms", "600000"))
        .set(("kafka.memory.bytes", "24000000"))
        .start()
        .await;
    cluster.topic("stalled", [1, 2], &[]).await;
    cluster.topic("t", [1], &[]).await;
    cluster.write("stalled", 0..1).await;
    cluster.pause(2).await;
    // Connections go to the three shards in turn, so each shard gets 40 MB for its 8 MB of memory.
    let request = produce("stalled", 0, batch(&[0; 1_000_000], None)).with_timeout_ms(300_000);
    let _waiting: Vec<_> = (0..6)
        .map(|_| {
            let mut wire = Wire::to(&cluster, 1);
            (0..20).for_each(|_| wire.send(11, &request));
            wire
        })
        .collect();
    for _ in 0..3 {
        let (mut wire, value) = (Wire::to(&cluster, 1), vec![7; 500_000]);
        let offset = wire.write("t", 0, batch(&value, None)).base_offset;
        assert!(values(&wire.ask(12, &fetch("t", [offset])).responses[0].partitions[0].records) == [value]);
    }
}

#[tokio::test]
async fn a_partition_that_begins_with_empty_batches_gets_its_turn() {
    let cluster = nodes(1).set(("log.cleaner.backoff.ms", "20")).start().await;
    let topic = NewTopic::new("t").partitions(2).set("cleanup.policy", "compact").set("max.compaction.lag.ms", "1");
    cluster.admin.create_topic(topic).await.unwrap();
    let mut wire = Wire::to(&cluster, 1);
    for (partition, key) in [(0, 0), (0, 0)].into_iter().chain((0..10).map(|key| (1, key))) {
        let mut builder = BatchBuilder::with_capacity(0);
        builder.push(1000, Some(&[key]), Some(&[0; 100_000]), &[]);
        assert_eq!(wire.write("t", partition, builder.finish(Compression::None, None).freeze()).error_code, 0);
    }
    eventually(async || holds(cluster.records("t").await.len(), |&count| count == 11)).await;
    assert_eq!(served(&mut wire, 2, 65_536, false, 2), [[1], [0]]);
}
