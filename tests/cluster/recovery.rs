//! `abreast cluster recover`, after most voters are lost.

use crate::founding::Nodes;
use crate::harness::*;

fn recover(cluster: &Cluster, node: u32, options: &str) -> std::process::Output {
    let mut command = program(&format!("cluster recover {options} --config"));
    command.arg(cluster.nodes.layout.config_file(NodeId(node)));
    run(command, b"")
}

fn json_of(output: std::process::Output) -> serde_json::Value {
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn set_cluster_id(cluster: &mut Cluster, node: u32, report: &serde_json::Value) {
    cluster.nodes.layout.set(NodeId(node), &pairs(&[("cluster.id", report["cluster_id"].as_str().unwrap())])).unwrap();
}

#[tokio::test]
async fn a_survivor_serves_its_records_and_offsets_and_the_old_voters_stay_out() {
    let setup = nodes(4).set(("offsets.topic.num.partitions", "4")).set(("group.initial.rebalance.delay.ms", "0"));
    let mut cluster =
        setup.set(("offsets.topic.replication.factor", "4")).set_on(1, "metadata.log.dir", "fast").start().await;
    cluster.topic("t", [2, 1, 3], &[("min.insync.replicas", "2")]).await;
    cluster.topic("other", [3, 4], &[]).await;
    cluster.topic("gone", [2, 3], &[]).await;
    cluster.write("t", 0..10).await;
    cluster.write("other", 0..5).await;
    cluster.succeeds("consume --topic t --group g --from-beginning --max-messages 4", b"");
    assert_fails(recover(&cluster, 1, "--lost 2,3"), &["be stopped"]);
    cluster.kill([1]);
    assert_fails(recover(&cluster, 1, "--lost 2"), &["replace-voter"]);
    assert_fails(recover(&cluster, 1, "--lost 2,3 --execute"), &["is running"]);
    // Node 1 never hears of this topic.
    cluster.topic("later", [4], &[]).await;
    cluster.write("later", 0..3).await;
    cluster.kill([2, 3, 4]);
    let later = cluster.segments(4, "5-0");
    assert_eq!(later.len(), 1);

    let before = files_in(&cluster.file("node-1/fast/quorum"));
    let report = json_of(recover(&cluster, 1, "--lost 2,3 --json"));
    assert_eq!(
        (&report["partitions"]["gone"], &report["partitions"]["in_sync"]["t"]),
        (&serde_json::json!({"gone": [0]}), &serde_json::json!([0]))
    );
    assert!(files_in(&cluster.file("node-1/fast/quorum")) == before);
    assert_fails(recover(&cluster, 4, "--join --execute"), &["first start the node"]);
    let report = json_of(recover(&cluster, 1, "--lost 2,3 --execute --json"));
    set_cluster_id(&mut cluster, 1, &report);
    cluster.start([1]).await;

    // The old voters have a majority of their own, and have newer metadata.
    [2, 3].into_iter().for_each(|node| cluster.nodes.start(NodeId(node)).unwrap());
    for node in [2, 3] {
        eventually(async || holds(cluster.log(node), |log| log.contains("stopping: the cluster was recovered"))).await;
    }
    cluster.kill([2, 3]);
    let joined = json_of(recover(&cluster, 4, "--join --execute --json"));
    assert_eq!(joined["cluster_id"], report["cluster_id"]);
    set_cluster_id(&mut cluster, 4, &joined);
    cluster.start([4]).await;

    let lines = |range| numbers(range).join("\n") + "\n";
    let output = |line: &str, input: &str| String::from_utf8(cluster.succeeds(line, input.as_bytes())).unwrap();
    output("produce --topic t", "10\n");
    assert_eq!(output("consume --topic t --group g --until-end", ""), lines(4..11));
    assert_eq!(output("consume --topic other --from-beginning --until-end", ""), lines(0..5));
    output("topics create --topic later --replica-assignment 4", "");
    assert_eq!(output("consume --topic later --from-beginning --until-end", ""), "");
    assert!(later[0].exists() && output("events --topic t", "").contains("may have lost"));
    output("topics delete --topic gone", "");
    output("cluster remove 2", "");
    output("cluster remove 3", "");
    output("topics alter --topic t --replication-factor 2", "");
    output("topics alter --topic __consumer_offsets --replication-factor 1", "");
    output("cluster status --wait", "");
}

#[tokio::test]
async fn blank_nodes_take_the_place_of_the_lost_ones() {
    let mut nodes = Nodes::new(3);
    nodes.start([1, 2, 3]);
    nodes.until_healthy(3).await;
    nodes
        .output(1, "topics create --topic t --partitions 3 --replication-factor 3 --config min.insync.replicas=2", "")
        .await;
    nodes.output(1, "produce --topic t --partition 1", "a\n").await;
    nodes.kill([1]);
    nodes.lose_disks([2, 3]);
    nodes.start([2, 3]);
    nodes.output(1, "cluster recover --lost 2,3 --keep-replicas --execute", "").await;
    nodes.start([1]);
    nodes.until_healthy(3).await;
    nodes.output(1, "cluster set-voters 1,2,3", "").await;
    nodes.until_healthy(3).await;
    nodes.kill([1]);
    nodes.output(2, "produce --topic t --partition 1", "b\n").await;
    assert_eq!(nodes.read(3).await, "a\nb\n");
}

#[tokio::test]
async fn at_level_1_a_recovery_raises_the_level_only_when_told_to() {
    use abreast::local::{Layout, Plan};
    use abreast_storage::{directory::Identity, sealed};
    let (directory, ports) = (scratch(), Ports::take());
    let layout =
        Layout::open(directory.path(), &Plan { nodes: Some(3), port: Some(ports.0), ..Plan::default() }).unwrap();
    for node in layout.node_ids() {
        let path = layout.node_directory(node).join("data/identity");
        sealed::save(&path, 1, &sealed::load::<Identity>(&path).unwrap()).unwrap();
    }
    let mut cluster = Cluster::run_in(directory, ports, layout, PROGRAM.as_ref()).await;
    cluster.topic("t", [1], &[("segment.index.bytes", "10485760")]).await;
    cluster.write("t", 0..3).await;
    assert_eq!(cluster.json("cluster export")["topics"]["t"]["settings"], serde_json::json!({}));
    cluster.kill([1, 2, 3]);
    assert_fails(recover(&cluster, 1, "--lost 2,3 --execute"), &["--upgrade"]);
    assert_eq!(formats_in(&cluster.data(1)), [1].into());
    let report = json_of(recover(&cluster, 1, "--lost 2,3 --execute --upgrade --json"));
    set_cluster_id(&mut cluster, 1, &report);
    cluster.start([1]).await;
    assert_eq!(cluster.succeeds("consume --topic t --from-beginning --until-end", b""), b"0\n1\n2\n");
}
