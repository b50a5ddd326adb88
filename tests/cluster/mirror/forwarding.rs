//! The cut-over with no stop: the target passes writes on to the source until the promotion.

use abreast::chaos::Workload;

use super::*;
use crate::under_load::{acks_resume, assert_nothing_amiss, until_all_in_sync};

#[tokio::test]
async fn a_producer_that_has_moved_loses_and_repeats_nothing_through_kills_and_the_promotion() {
    let (mut source, mut target) = pair(3, 3).await;
    let topic = NewTopic::new("t").partitions(3).replication_factor(3).set("min.insync.replicas", 2);
    source.admin.create_topic(topic).await.unwrap();
    target.start_mirror(&source, "--forward-writes");
    let workload = Workload::start(&target.client, "t").await.unwrap();
    for node in [1, 2] {
        acks_resume(&workload).await;
        source.kill([node]);
        target.kill([node]);
        acks_resume(&workload).await;
        tokio::join!(source.start([node]), target.start([node]));
        tokio::join!(until_all_in_sync(&source), until_all_in_sync(&target));
    }
    let acked = workload.acked();
    assert!(source.records("t").await.len() >= acked);

    let promoting = target.command("mirror promote");
    let output = tokio::task::spawn_blocking(|| run(promoting, b"")).await.unwrap();
    assert!(output.status.success(), "{output:?}");
    source.kill([1, 2, 3]);
    acks_resume(&workload).await;
    assert_nothing_amiss(workload).await;
}

#[tokio::test]
async fn forwarding_goes_on_after_a_promotion_that_a_forgotten_producer_has_prevented() {
    let (source, target) = pair(1, 1).await;
    source.topic("t", [1], &[]).await;
    target.start_mirror(&source, "--forward-writes");
    let mut producer = target.client.producer().build_transactional("id").await.unwrap();
    let transaction = producer.begin().await.unwrap();
    let refusal = transaction.send("t", Record::new("x")).await.unwrap().await.unwrap_err();
    assert!(refusal.to_string().contains("a transaction cannot be forwarded"), "{refusal}");
    transaction.abort().await.unwrap();

    let forgotten = Workload::start(&source.client, "t").await.unwrap();
    let promoting = target.command("mirror promote");
    assert_fails(tokio::task::spawn_blocking(|| run(promoting, b"")).await.unwrap(), &["something still writes"]);
    assert_nothing_amiss(forgotten).await;
    target.write_with(target.client.producer(), "t", &["forwarded".into()]).await.unwrap();
    assert_eq!(source.records("t").await.pop().map(text).unwrap(), "forwarded");
    target.assert_equals(&source, "t").await;
}
