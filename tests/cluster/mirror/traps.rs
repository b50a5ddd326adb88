//! What may happen at the source while it is copied.

use std::time::{Duration, SystemTime};

use abreast::local::{Layout, LocalCluster, Plan};

use super::*;

#[tokio::test]
async fn the_start_follows_the_source_and_records_that_expired_before_the_copy_are_reported() {
    let (source, mut target) =
        tokio::join!(setup(1).start(), setup(3).set(("default.replication.factor", "3")).start());
    source.topic("t", [1], &[]).await;
    let in_one_batch = source.client.producer().linger(PATIENCE);
    source.write_with(in_one_batch, "t", &numbers(0..10)).await.unwrap();
    source.admin.delete_records("t", 0, Some(Offset(2))).await.unwrap();
    target.start_mirror(&source, "");
    let until_range = async |target: &Cluster, range: std::ops::Range<u64>| {
        target
            .until("t", |it| (it.log_start, it.high_watermark) == (Some(Offset(range.start)), Some(Offset(range.end))))
            .await;
        assert_eq!(target.read("t").await, numbers(range));
    };
    until_range(&target, 2..10).await;
    source.admin.delete_records("t", 0, Some(Offset(4))).await.unwrap();
    until_range(&target, 4..10).await;

    let leader = target.partition("t").await.leader.unwrap().0;
    target.kill([leader]);
    source.admin.delete_records("t", 0, Some(Offset(7))).await.unwrap();
    until_range(&target, 7..10).await;
    target.start([leader]).await;

    target.succeeds("mirror stop", b"");
    target.restart_all().await;
    source.write("t", 10..20).await;
    source.admin.delete_records("t", 0, Some(Offset(15))).await.unwrap();
    assert_fails(target.run("produce --topic t", b"x\n"), &["is a mirror"]);
    target.start_mirror(&source, "");
    until_range(&target, 15..20).await;
    target.until_alert("t", "deleted the offsets from 10 up to 15").await;
}

impl Cluster {
    /// After this, no fetch of an earlier mirror is still waiting at the source.
    async fn restart_all(&mut self) {
        self.nodes.stop(&self.nodes.running()).await.unwrap();
        self.nodes.start_all().unwrap();
        self.nodes.ready(PATIENCE).await.unwrap();
    }
}

#[tokio::test]
async fn a_copy_that_could_miss_tombstones_warns() {
    let (source, mut target) = pair(1, 1).await;
    source.topic("t", [1], &[("cleanup.policy", "compact"), ("delete.retention.ms", "3600000")]).await;
    let write = async |age: u64| {
        let record = Record::new("value").key("key").timestamp(SystemTime::now() - Duration::from_secs(age));
        source.client.producer().build().send("t", record).await.unwrap().await.unwrap();
    };
    write(3000).await;
    target.start_mirror(&source, "");
    target.until_copied().await;
    target.succeeds("mirror pause", b"");
    target.restart_all().await;
    write(2000).await;
    target.until_mirror_says("may miss deletions of keys").await;
    assert_fails(target.run("mirror promote", b""), &["paused"]);
    target.succeeds("mirror resume", b"");
    target.until_copied().await;
    target.succeeds("mirror status", b"");
}

#[tokio::test]
async fn a_tail_that_an_unclean_election_has_cut_stops_only_that_partition() {
    let (mut source, mut target) = tokio::join!(setup(2).dedicated(1).start(), setup(1).start());
    let compacted = [("cleanup.policy", "compact")];
    for (name, settings) in [("shorter", &[][..]), ("rewritten", &[]), ("compacted.v1", &compacted), ("whole", &[])] {
        source.topic(name, [1, 2], settings).await;
    }
    let write = async |source: &Cluster, topic: &str, range: std::ops::Range<u64>| {
        let producer = source.client.producer().build();
        for number in numbers(range) {
            producer.send(topic, Record::new(number.clone()).key(number)).await.unwrap().await.unwrap();
        }
    };
    let cut = ["shorter", "rewritten", "compacted.v1"];
    source.stop([2]).await;
    for name in cut {
        write(&source, name, 0..3).await;
    }
    target.start_mirror(&source, "");
    target.until_copied().await;
    target.stop([1]).await;
    source.stop([1]).await;
    source.nodes.start(NodeId(2)).unwrap();
    eventually(async || source.admin.elect(Election::Unclean, None, None).await).await;
    for name in ["rewritten", "compacted.v1", "whole"] {
        write(&source, name, 100..105).await;
    }
    target.start([1]).await;
    for name in cut {
        target.until_alert(name, "unclean election").await;
        assert_eq!(target.read(name).await, numbers(0..3));
    }
    target.until("whole", |partition| partition.high_watermark == Some(Offset(5))).await;
    assert_fails(target.run("mirror promote", b""), &["unclean election", r"--force --topics 'compacted\.v1'"]);

    target.admin.delete_topic("rewritten").await.unwrap();
    target.succeeds("mirror promote --topics rewritten|whole", b"");
    target.assert_equals(&source, "rewritten").await;
    let forced = target.json("mirror promote --force --topics shorter").to_string();
    assert!(forced.contains("offsets may be old or missing"), "{forced}");
}

#[tokio::test]
async fn the_dot_in_a_topics_name_promotes_no_other_topic() {
    let (source, target) = pair(1, 1).await;
    for name in ["orders.eu", "orders-eu"] {
        source.topic(name, [1], &[]).await;
    }
    target.start_mirror(&source, "");
    for force in ["", "--force"] {
        let promoting = target.run(&format!("mirror promote --topics orders.eu {force}"), b"");
        assert_fails(promoting, &["also matches the topic orders-eu", r"--topics 'orders\.eu'"]);
    }
    let promotion = target.json(r"mirror promote --topics orders\.eu");
    assert_eq!(promotion["promoted"], serde_json::json!(["orders.eu"]));
}

#[tokio::test]
async fn a_deletion_a_new_topic_of_the_same_name_and_another_cluster_are_never_copied() {
    let (mut source, target) = pair(1, 1).await;
    assert_fails(target.run(&format!("mirror start --source {}", target.address(1)), b""), &["this cluster itself"]);
    source.topic("t", [1], &[]).await;
    source.write("t", 0..3).await;
    target.start_mirror(&source, "");
    target.until_copied().await;
    source.admin.delete_topic("t").await.unwrap();
    target.until_mirror_says("no longer has this topic").await;
    source.topic("t", [1], &[]).await;
    source.write("t", 100..110).await;
    target.until_alert("t", "deleted and created again").await;

    source.kill([1]);
    let directory = scratch();
    let plan = Plan { nodes: Some(1), port: Some(source.settings(1).listener().port), ..Plan::default() };
    let mut other = LocalCluster::new(Layout::open(directory.path(), &plan).unwrap(), PROGRAM.as_ref());
    other.start_all().unwrap();
    other.ready(PATIENCE).await.unwrap().admin().create_topic(NewTopic::new("foreign")).await.unwrap();
    target.until_mirror_says("and the mirror's source is").await;
    assert_fails(target.run(&format!("mirror start --source {}", source.address(1)), b""), &["this cluster mirrors"]);
    assert!(!target.admin.list_topics().await.unwrap().contains(&"foreign".into()));
    assert_eq!(target.read("t").await, numbers(0..3));
}
