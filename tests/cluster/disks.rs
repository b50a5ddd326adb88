use futures_util::TryStreamExt;

use crate::harness::*;

const TWO_COPIES: [(&str, &str); 1] = [("min.insync.replicas", "2")];

/// Fills the topic with many small batches.
async fn fill(cluster: &Cluster) {
    cluster.write_with(cluster.client.producer().batch_bytes(300), "t", &numbers(0..1000)).await.unwrap();
}

fn flip_a_bit(cluster: &Cluster, node: u32) {
    use std::os::unix::fs::FileExt;
    let path = &cluster.segments(node, "1-0")[0];
    let bytes = std::fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    std::fs::File::options().write(true).open(path).unwrap().write_all_at(&[bytes[middle] ^ 4], middle as u64).unwrap();
}

#[tokio::test]
async fn a_leader_that_meets_damage_on_a_read_gives_way_and_repairs_itself() {
    let mut cluster = nodes(3).dedicated(1).start().await;
    cluster.topic("t", [1, 2, 3], &TWO_COPIES).await;
    fill(&cluster).await;
    cluster.stop([1]).await;
    flip_a_bit(&cluster, 1);
    cluster.start([1]).await;
    cluster.until_level("t").await;
    cluster.admin.elect(Election::Preferred, None, None).await.unwrap();

    assert_eq!(cluster.read("t").await, numbers(0..1000));
    assert_eq!(cluster.reasons("t", "damage").await, [because(1, "damaged")]);
    cluster.until_level("t").await;
    cluster.until_identical([1, 2, 3], "1-0").await;
}

#[tokio::test]
async fn damage_found_at_start_is_repaired_from_a_peer() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &TWO_COPIES).await;
    fill(&cluster).await;
    cluster.stop([1, 2]).await;
    flip_a_bit(&cluster, 1);
    std::fs::remove_file(cluster.data(1).join("partitions/1-0/summary")).unwrap();
    cluster.start([1]).await;
    eventually(async || holds(cluster.reasons("t", "damage").await, |found| !found.is_empty())).await;
    assert_eq!(cluster.partition("t").await.leader, None);
    cluster.start([2]).await;
    cluster.until_level("t").await;
    cluster.until_identical([1, 2], "1-0").await;
    assert_eq!(cluster.read("t").await, numbers(0..1000));
}

#[tokio::test]
async fn the_scrub_finds_damage_that_nobody_reads() {
    let cluster = nodes(2).set(("log.scrub.interval.ms", "200")).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    fill(&cluster).await;
    flip_a_bit(&cluster, 2);
    cluster.until_identical([1, 2], "1-0").await;
    assert_eq!(cluster.reasons("t", "damage").await, [because(2, "damaged")]);
}

#[tokio::test]
async fn the_only_copy_is_kept_and_reported_and_cut_only_on_an_operators_word() {
    let mut cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    fill(&cluster).await;
    cluster.stop([1]).await;
    flip_a_bit(&cluster, 1);
    let stored = |cluster: &Cluster| std::fs::read(&cluster.segments(1, "1-0")[0]).unwrap();
    let damaged = stored(&cluster);
    cluster.start([1]).await;

    let output = cluster.run("consume --topic t --from-beginning --until-end --timeout-ms 3000", b"");
    let served: Vec<String> = String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect();
    assert_fails(output, &["StorageError", &format!("damaged from offset {}", served.len())]);
    assert_eq!(served, numbers(0..served.len() as u64));
    let later = cluster.client.consumer("t").start(Position::Offset(Offset(990))).until_end().build().await.unwrap();
    assert_eq!(later.map_ok(text).try_collect::<Vec<_>>().await.unwrap(), numbers(990..1000));
    assert_eq!(cluster.reasons("t", "damage").await, [because(1, "damaged")]);

    cluster.stop([1]).await;
    std::fs::remove_file(cluster.data(1).join("partitions/1-0/summary")).unwrap();
    cluster.start([1]).await;
    assert_fails(cluster.run("produce --topic t --timeout-ms 2000", b"x"), &["LeaderNotAvailable"]);
    assert_eq!(stored(&cluster), damaged);
    eventually(async || cluster.admin.elect(Election::Unclean, Some("t"), None).await).await;
    assert_eq!(cluster.read("t").await, served);
    assert_eq!(cluster.admin.describe_cluster().await.unwrap().possible_losses, 1);
}

#[tokio::test]
async fn a_log_that_vanished_during_a_clean_stop_does_not_lead() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &TWO_COPIES).await;
    fill(&cluster).await;
    cluster.stop([1, 2]).await;
    std::fs::remove_dir_all(cluster.data(1).join("partitions/1-0")).unwrap();
    cluster.start([1]).await;
    assert_eq!(cluster.partition("t").await.eligible_leaders, ids([2]));
    cluster.start([2]).await;
    assert_eq!(cluster.read("t").await, numbers(0..1000));
}

#[tokio::test]
async fn every_node_in_turn_comes_back_blank_and_refills_its_replicas_and_its_vote() {
    let mut cluster = nodes(3).start().await;
    cluster.topic("t", [1, 2, 3], &TWO_COPIES).await;
    fill(&cluster).await;
    for node in 1..=3 {
        cluster.kill([node]);
        std::fs::remove_dir_all(cluster.data(node)).unwrap();
        cluster.start([node]).await;
        cluster.until_level("t").await;
        let all_vote = |described: &ClusterDescription| described.nodes.iter().all(|node| node.voting == Some(true));
        eventually(async || holds(cluster.admin.describe_cluster().await.unwrap(), all_vote)).await;
    }
    assert_eq!(cluster.read("t").await, numbers(0..1000));
    assert_eq!(cluster.reasons("t", "possible_loss").await, []);
}

#[tokio::test]
async fn b19_a_voter_with_damaged_metadata_stops_and_deletes_nothing() {
    let mut cluster = nodes(3).start().await;
    cluster.topic("t", [2], &[]).await;
    fill(&cluster).await;
    cluster.stop([2]).await;
    let path = cluster.data(2).join("quorum/log");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[40] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    cluster.nodes.start(NodeId(2)).unwrap();
    let error = cluster.nodes.ready(PATIENCE).await.unwrap_err().to_string();
    assert!(error.contains("is damaged") && error.contains("will refill"), "{error}");

    std::fs::remove_dir_all(cluster.data(2).join("quorum")).unwrap();
    cluster.start([2]).await;
    assert_eq!(cluster.read("t").await, numbers(0..1000));
}

#[tokio::test]
async fn b11_a_polite_stop_before_registering_does_not_make_a_crash_clean() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &TWO_COPIES).await;
    fill(&cluster).await;
    cluster.stop([1]).await;
    cluster.kill([2, 3]);
    let segment = &cluster.segments(2, "1-0")[0];
    std::fs::write(segment, [std::fs::read(segment).unwrap(), vec![7; 30]].concat()).unwrap();
    // A node acts on SIGTERM only once its recovery is over, so this is the earliest that it can stop politely.
    cluster.nodes.start(NodeId(2)).unwrap();
    eventually(async || holds(cluster.log(2), |log| log.contains("logs: 1"))).await;
    cluster.stop([2]).await;
    cluster.start([2, 3]).await;
    let partition = cluster.partition("t").await;
    assert_eq!((partition.leader, partition.isr, partition.eligible_leaders), (None, ids([]), ids([1])));
}

#[tokio::test]
async fn verify_fails_a_replica_that_is_behind() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.stop([2]).await;
    cluster.write("t", 0..10).await;
    cluster.stop([1]).await;
    cluster.start([1]).await;
    flip_a_bit(&cluster, 1);
    // The leader's only batch is damaged, so the follower can never have it.
    cluster.start([2]).await;
    assert_fails(
        cluster.run("verify --topic t", b""),
        &["node 2: OffsetNotAvailable: the replica is behind, at offset 0 of 10"],
    );
}

#[tokio::test]
async fn verify_passes_equal_replicas_and_names_one_that_differs_or_is_down() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.write("t", 0..1).await;
    cluster.until_level("t").await;
    let report =
        eventually(async || holds(cluster.json("verify --topic t"), |report| report["partitions"][0]["until"] == 1))
            .await;
    assert_eq!(report["partitions"][0]["result"], "same");

    // Another value with a CRC of its own, which no check within one replica can fault.
    let path = &cluster.segments(2, "1-0")[0];
    let mut batch = std::fs::read(path).unwrap();
    let value_at = batch.len() - 2;
    batch[value_at] = b'9';
    abreast_record::BatchHeader::parse(&batch).unwrap().write(&mut batch);
    std::os::unix::fs::FileExt::write_all_at(&std::fs::File::options().write(true).open(path).unwrap(), &batch, 0)
        .unwrap();
    let output = cluster.run("verify --topic t", b"");
    assert!(String::from_utf8_lossy(&output.stdout).contains("different"));
    assert_fails(output, &["the replicas of 1 partition differ"]);
    cluster.kill([2]);
    assert_fails(cluster.run("verify --topic t", b""), &["t-0 on node 2: Unreachable"]);
}
