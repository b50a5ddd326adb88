//! Moving replicas.

use std::time::Duration;

use crate::harness::*;
use crate::under_load::*;

async fn until_still(cluster: &Cluster) {
    eventually(async || holds(cluster.admin.moves().await.unwrap(), Vec::is_empty)).await;
}

async fn until_gone(cluster: &Cluster, node: u32, partition: &str) {
    let path = cluster.data(node).join("partitions").join(partition);
    eventually(async || holds(path.exists(), |exists| !exists)).await;
}

/// Of one topic, for each node: its replicas, and those of them that lead.
async fn spread(cluster: &Cluster, topic: &str) -> Vec<(usize, usize)> {
    let partitions = cluster.admin.describe_topic(topic).await.unwrap().partitions;
    let of = |node| {
        let held = partitions.iter().filter(|it| it.replicas.contains(&node));
        (held.clone().count(), held.filter(|it| it.leader == Some(node)).count())
    };
    cluster.nodes.layout.brokers().into_iter().map(of).collect()
}

async fn fill(cluster: &Cluster, topic: &str) -> Vec<String> {
    let values: Vec<_> = (0..300).map(|number| format!("{number:10000}")).collect();
    cluster.write_with(cluster.client.producer(), topic, &values).await.unwrap();
    values
}

#[tokio::test]
async fn the_factor_goes_up_and_down_and_replicas_move_under_load_with_nothing_lost() {
    let cluster = nodes(4).set_on(4, "num.shards", "2").start().await;
    let workload = loaded(&cluster).await;
    for (command, factor) in
        [("topics alter --topic t --replication-factor 4", 4), ("topics alter --topic t --replication-factor 2", 2)]
    {
        cluster.succeeds(command, b"");
        assert!(
            cluster.admin.describe_topic("t").await.unwrap().partitions.iter().all(|it| it.replicas.len() == factor)
        );
        acks_resume(&workload).await;
    }
    for to in ["1,2", "4,3", "2,1", "3,4,1"] {
        cluster.succeeds(&format!("cluster move --topic t --partition 0 --to {to}"), b"");
        acks_resume(&workload).await;
    }
    let moved = cluster.partition("t").await;
    assert_eq!((moved.replicas, moved.leader), (ids([3, 4, 1]), Some(NodeId(3))));
    until_gone(&cluster, 2, "1-0").await;
    assert_nothing_amiss(workload).await;
    cluster.succeeds("verify --topic t", b"");
    assert_fails(cluster.run("topics alter --topic t --replication-factor 1", b""), &["min.insync.replicas is 2"]);
    assert_fails(cluster.run("topics alter --topic t --replication-factor 5", b""), &["InvalidReplicationFactor"]);
    for (to, problem) in [("1,1", "names a node twice"), ("1,9", "names node 9")] {
        assert_fails(cluster.run(&format!("cluster move --topic t --partition 0 --to {to}"), b""), &[problem]);
    }
}

#[tokio::test]
async fn a_throttle_holds_a_move_back_until_it_is_cancelled_or_raised() {
    let mut cluster = nodes(3).start().await;
    cluster.topic("t", [1], &[]).await;
    let values = fill(&cluster, "t").await;
    let planned = cluster.json("cluster move --topic t --partition 0 --to 2 --dry-run")["moves"][0].clone();
    assert!(
        planned["total_bytes"].as_u64() > Some(3_000_000) && cluster.admin.moves().await.unwrap().is_empty(),
        "{planned}"
    );

    cluster.succeeds("cluster move --topic t --partition 0 --to 2 --throttle 1 --no-wait", b"");
    cluster.write("t", 0..1).await;
    // By the time that an unthrottled topic has been copied to the same node, this one could have been too.
    cluster.topic("free", [1, 2], &[]).await;
    fill(&cluster, "free").await;
    let moving = cluster.partition("t").await;
    assert_eq!((moving.adding, moving.removing, moving.log_ends[&NodeId(2)]), (ids([2]), ids([1]), Some(Offset(0))));
    assert_eq!(cluster.admin.health().await.unwrap().problems, [""; 0]);
    cluster.succeeds("cluster moves --cancel", b"");
    assert_eq!(cluster.partition("t").await.replicas, ids([1]));
    eventually(async || holds(cluster.admin.health().await.unwrap().throttle, |&rate| rate == 50_000_000)).await;

    // It outlasts the controller, and both of its ends.
    cluster.succeeds("cluster move --topic t --partition 0 --to 3 --throttle 1 --no-wait", b"");
    cluster.stop([1, 2, 3]).await;
    cluster.start([1, 2, 3]).await;
    assert_eq!(cluster.json("cluster moves")["moves"][0]["to"], serde_json::json!([3]));
    cluster.succeeds("cluster moves --throttle 1GB --wait", b"");
    assert_eq!(cluster.partition("t").await.replicas, ids([3]));
    assert_eq!(cluster.read("t").await, [values, numbers(0..1)].concat());
    until_gone(&cluster, 1, "1-0").await;
}

#[tokio::test]
async fn a_move_drops_no_copy_unasked_and_waits_for_no_other_move() {
    let mut cluster = nodes(3).dedicated(1).start().await;
    cluster.topic("stuck", [1], &[]).await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.stop([3]).await;
    cluster.succeeds("cluster move --topic stuck --partition 0 --to 3 --no-wait", b"");
    assert_fails(cluster.run("cluster move --topic t --partition 0 --to 2", b""), &["--allow-fewer"]);
    assert_eq!(cluster.partition("t").await.replicas, ids([1, 2]));
    cluster.succeeds("cluster move --topic t --partition 0 --to 2 --allow-fewer", b"");
    assert_eq!(cluster.partition("t").await.replicas, ids([2]));
    cluster.succeeds("cluster drain 2", b"");
    assert_eq!(cluster.admin.moves().await.unwrap()[0].topic, "stuck");
}

#[tokio::test]
async fn a_node_deletes_what_was_moved_away_while_it_was_down_and_takes_it_back_whole() {
    let mut cluster = nodes(3).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.write("t", 0..100).await;
    cluster.kill([2]);
    let move_to = async |cluster: &Cluster, to| {
        cluster.admin.reassign(Reassignment::partitions([("t".into(), 0, to)])).await.unwrap()
    };
    move_to(&cluster, ids([1, 3])).await;
    until_still(&cluster).await;
    cluster.start([2]).await;
    until_gone(&cluster, 2, "1-0").await;
    // Each removal is still under way when the replica is wanted again.
    for to in [ids([1, 2]), ids([1])].into_iter().cycle().take(21) {
        move_to(&cluster, to).await;
    }
    until_still(&cluster).await;
    cluster.until_identical([1, 2], "1-0").await;
    cluster.kill([1]);
    assert_eq!(cluster.read("t").await, numbers(0..100));
}

#[tokio::test]
async fn rebalancing_evens_out_each_topic_and_then_finds_nothing_to_do() {
    let cluster = nodes(4).start().await;
    let on_three = |count| (0..count).map(|at| ids([[1, 2, 3], [2, 3, 1], [3, 1, 2]][at % 3])).collect();
    cluster.admin.create_topic(NewTopic::new("wide").assignment(on_three(12))).await.unwrap();
    cluster.admin.create_topic(NewTopic::new("lopsided").assignment(vec![ids([1]); 8])).await.unwrap();
    cluster.write("wide", 0..100).await;
    assert_eq!(cluster.json("cluster rebalance")["moves"].as_array().unwrap().len(), 9 + 6);
    assert_eq!([spread(&cluster, "wide").await, spread(&cluster, "lopsided").await], [[(9, 3); 4], [(2, 2); 4]]);
    assert_eq!(cluster.admin.reassign(Reassignment::rebalance()).await.unwrap(), []);
    assert_eq!(cluster.read("wide").await.len(), 100);
}

#[tokio::test]
async fn moves_keep_replicas_in_different_racks() {
    let racked =
        (1..=4).fold(nodes(4), |setup, node| setup.set_on(node, "broker.rack", ["west", "east"][node as usize % 2]));
    let cluster = racked.start().await;
    cluster.admin.create_topic(NewTopic::new("t").assignment(vec![ids([1, 3]); 4])).await.unwrap();
    for command in ["cluster rebalance", "cluster drain 4"] {
        cluster.succeeds(command, b"");
        let partitions = cluster.admin.describe_topic("t").await.unwrap().partitions;
        assert!(partitions.iter().all(|it| it.replicas[0].0 % 2 != it.replicas[1].0 % 2), "{partitions:?}");
    }
}

#[tokio::test]
async fn a_file_of_moves_is_read_as_editors_save_it_and_applied_whole_or_not_at_all() {
    let cluster = nodes(2).start().await;
    cluster.admin.create_topic(NewTopic::new("t").assignment(vec![ids([1]); 2])).await.unwrap();
    let apply = |text: &[u8]| {
        std::fs::write(cluster.file("plan.json"), text).unwrap();
        cluster.run(&format!("cluster move --file {}", cluster.file("plan.json").display()), b"")
    };
    let plan = |last: u32| {
        let entry = |index| format!(r#"{{"topic": "t", "partition": {index}, "replicas": [2], "log_dirs": ["any"]}}"#);
        format!("\u{feff}{{\"version\": 1,\r\n\"partitions\": [{}, {}]}}\r\n", entry(0), entry(last))
    };
    assert_fails(apply(plan(7).as_bytes()), &["no partition 7"]);
    assert_fails(apply(b"{\"partitions\": [{}]}"), &["plan.json", "missing field"]);
    assert_fails(apply(b"\xff\xfe{\0"), &["UTF-8"]);
    assert!(cluster.admin.events(Some("t"), 0, Duration::ZERO).await.unwrap().events.is_empty());
    assert!(apply(plan(1).as_bytes()).status.success());
    assert_eq!(spread(&cluster, "t").await, [(0, 0), (2, 2)]);
}
