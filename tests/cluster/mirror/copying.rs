//! A mirror from its start to its promotion.

use abreast::chaos::Workload;
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use super::*;
use crate::under_load::{acks_resume, assert_nothing_amiss};

#[tokio::test]
async fn the_copy_is_equal_after_every_node_of_both_sides_was_killed() {
    let (mut source, mut target) = pair(3, 3).await;
    let topic = NewTopic::new("t").partitions(3).replication_factor(3).set("min.insync.replicas", 2);
    source.admin.create_topic(topic).await.unwrap();
    let workload = Workload::start(&source.client, "t").await.unwrap();
    target.start_mirror(&source, "");
    let copied = async |target: &Cluster| {
        let partitions = target.admin.describe_topic("t").await.unwrap().partitions;
        partitions.iter().map(|partition| partition.high_watermark).collect::<Vec<_>>()
    };
    for node in [1, 2, 3] {
        source.kill([node]);
        target.kill([node]);
        acks_resume(&workload).await;
        let before = eventually(async || holds(copied(&target).await, |ends| !ends.contains(&None))).await;
        eventually(async || holds(copied(&target).await, |now| now.iter().zip(&before).all(|(now, then)| now > then)))
            .await;
        tokio::join!(source.start([node]), target.start([node]));
        for cluster in [&source, &target] {
            crate::under_load::until_all_in_sync(cluster).await;
        }
    }
    assert_nothing_amiss(workload).await;
    target.succeeds("mirror promote", b"");
    target.assert_equals(&source, "t").await;
    target.succeeds("verify --topic t", b"");
}

#[tokio::test]
async fn later_topics_partitions_and_settings_follow_and_a_promoted_topic_takes_writes() {
    let (source, mut target) = pair(1, 1).await;
    for name in ["t", "left-out", "taken"] {
        source.topic(name, [1], &[("retention.ms", "12345678")]).await;
    }
    target.topic("taken", [1], &[]).await;
    source.write("t", 0..5).await;
    let from = format!("--source {}", source.address(1));
    let checked = target.run(&format!("mirror check {from}"), b"");
    let said = String::from_utf8(checked.stdout).unwrap();
    assert!(checked.status.code() == Some(3) && said.contains("FAIL  the topic \"taken\""), "{said}");
    assert!(said.contains("has the least room") && target.admin.list_topics().await.unwrap() == ["taken"], "{said}");

    assert!(target.json(&format!("mirror start {from} --topics t,later")).to_string().contains("selects none"));
    target.start_mirror(&source, "--topics t.*|later --exclude-topics taken");
    assert_fails(target.run(&format!("mirror start {from} --topics t"), b""), &["has --exclude-topics"]);
    assert_fails(target.run("produce --topic t", b"x\n"), &["is a mirror", "abreast mirror promote"]);
    assert_fails(target.run("topics alter --topic t --partitions 9", b""), &["is a mirror"]);
    source.topic("later", [1], &[]).await;
    source.admin.alter_topic("t", TopicChange::new().partitions(2).set("retention.bytes", 99_999_999)).await.unwrap();
    source.succeeds("produce --topic t --partition 1", b"new\n");
    source.write("later", 0..3).await;
    let promoted = target.json("mirror promote --topics later");
    assert_eq!(promoted, json!({"promoted": ["later"], "warnings": []}));
    assert_eq!(target.json("mirror promote")["promoted"], json!(["t"]));
    let settings = async |cluster: &Cluster| cluster.admin.describe_topic("t").await.unwrap().settings;
    assert_eq!(settings(&target).await, settings(&source).await);
    assert_eq!(target.json(&format!("mirror verify {from} --topics t"))["topics"][0]["equal"], 6);
    assert_fails(target.run(&format!("mirror verify {from}"), b""), &["differs"]);

    // Both clusters hand out the same producer ids, and a copied id must not make a new write look like a repeat.
    for round in 0..3 {
        target.write("later", 3 * round + 3..3 * round + 6).await;
        target.kill([1]);
        target.start([1]).await;
    }
    assert_eq!(target.read("later").await, numbers(0..12));

    source.write("later", 100..101).await;
    source.write("t", 100..101).await;
    assert_fails(target.run(&format!("mirror verify {from} --topics t"), b""), &["differs"]);
    target.until_alert("later", "after the promotion").await;
    assert_fails(target.run(&format!("mirror verify {from} --topics later"), b""), &["differs"]);
    target.succeeds("mirror stop", b"");
    assert_eq!(target.mirror_status()["source"], json!([]));
}

#[tokio::test]
async fn verify_fails_for_missing_records_that_will_not_be_copied() {
    let (source, target) = pair(1, 1).await;
    for name in ["kept", "dropped"] {
        source.topic(name, [1], &[]).await;
    }
    target.start_mirror(&source, "");
    target.start_mirror(&source, "--exclude-topics dropped");
    target.succeeds("mirror pause", b"");
    let verify = |topic| format!("mirror verify --source {} --topics {topic}", source.address(1));
    // A fetch that was already waiting at the source may still bring the first records.
    let until_behind = async |topic| {
        let is_behind = async || {
            source.write(topic, 0..1).await;
            let compared: Value =
                serde_json::from_slice(&target.run(&(verify(topic) + " --json"), b"").stdout).unwrap();
            holds(compared, |compared| compared["topics"][0]["not_copied"].as_u64() > Some(0))
        };
        eventually(is_behind).await
    };
    until_behind("kept").await;
    until_behind("dropped").await;
    target.succeeds(&verify("kept"), b"");
    assert_fails(target.run(&verify("dropped"), b""), &["differs"]);
    target.succeeds("mirror stop", b"");
    assert_fails(target.run(&verify("kept"), b""), &["differs"]);
}

#[tokio::test]
async fn an_offset_waits_for_the_copy_and_a_group_that_has_moved_keeps_its_own() {
    let (source, target) = pair(1, 1).await;
    source.topic("t", [1], &[]).await;
    source.write("t", 0..10).await;
    let commit = async |group, offset| {
        source.admin.reset_group_offsets(group, vec![("t".into(), 0, Offset(offset))]).await.unwrap()
    };
    // The mirror does not copy past an open transaction.
    let mut producer = source.client.producer().build_transactional("id").await.unwrap();
    let open = producer.begin().await.unwrap();
    open.send("t", Record::new("10")).await.unwrap().await.unwrap();
    for (group, offset) in [("ahead", 11), ("moved", 2), ("left-out", 2)] {
        commit(group, offset).await;
    }
    target.start_mirror(&source, "--groups ahead|moved");
    eventually(async || {
        holds((target.committed("ahead").await, target.committed("moved").await), |it| *it == (Some(10), Some(2)))
    })
    .await;
    assert!(str::from_utf8(&target.succeeds("mirror status", b"")).unwrap().contains("waits for an open transaction"));

    let mut member = target.client.consumer("t").group("moved").build().await.unwrap();
    assert_eq!(text(member.try_next().await.unwrap().unwrap()), "2");
    commit("moved", 9).await;
    open.commit().await.unwrap();
    let mut forgotten = source.client.consumer("t").group("moved").build().await.unwrap();
    assert_eq!(text(forgotten.try_next().await.unwrap().unwrap()), "9");
    let warnings = &target.json("mirror promote")["warnings"];
    assert!(warnings[0].as_str().unwrap().contains("\"moved\" has members here"), "{warnings}");
    assert!(warnings[1].as_str().unwrap().contains("\"moved\" still has members at the source"), "{warnings}");
    assert_eq!((target.committed("ahead").await, target.committed("left-out").await), (Some(11), None));
    assert!(target.committed("moved").await < Some(9));
}

#[tokio::test]
async fn the_lag_is_unknown_without_the_source_and_a_forced_promotion_leaves_no_transaction_open() {
    let (mut source, target) = pair(1, 1).await;
    source.topic("t", [1], &[]).await;
    // The first transaction ends after the second has begun. So its record is copied, and its marker is not.
    let mut producers = Vec::new();
    for id in ["first", "second"] {
        producers.push(source.client.producer().build_transactional(id).await.unwrap());
    }
    let mut open = Vec::new();
    for producer in &mut producers {
        open.push(producer.begin().await.unwrap());
        open.last().unwrap().send("t", Record::new("undecided")).await.unwrap().await.unwrap();
    }
    open.remove(0).abort().await.unwrap();
    target.start_mirror(&source, "");
    target.until("t", |partition| partition.high_watermark == Some(Offset(1))).await;

    let reported = async || {
        let overview: Value = serde_json::from_str(&target.get(1, "/dashboard/overview").1).unwrap();
        let metric = target.metrics(1).get("mirror_topic_lag_records{topic=\"t\"}").map(f64::to_string);
        (target.mirror_status()["topics"][0]["lag"].clone(), overview["mirror"]["report"]["lag"].clone(), metric)
    };
    eventually(async || holds(reported().await, |it| *it == (json!(2), json!(2), Some("2".into())))).await;
    for name in target.metrics(1).keys().filter(|name| name.starts_with("mirror_")) {
        let name = format!("`abreast_{}", name.split('{').next().unwrap());
        assert!(
            [include_str!("../../../docs/migrating.md"), include_str!("../../../docs/monitoring.md")]
                .concat()
                .contains(&name)
        );
    }
    source.kill([1]);
    eventually(async || holds(reported().await, |it| *it == (Value::Null, Value::Null, Some("NaN".into())))).await;

    assert_fails(target.run("mirror promote", b""), &["--force"]);
    let warnings = target.json("mirror promote --force")["warnings"].to_string();
    assert!(
        warnings.contains("may lack the source's latest records") && warnings.contains("offsets may be old"),
        "{warnings}"
    );
    target.write("t", 0..1).await;
    let seen = target.view("t", IsolationLevel::ReadCommitted).await;
    assert_eq!(seen.iter().map(|record| record.1).collect::<Vec<_>>(), [2]);
}
