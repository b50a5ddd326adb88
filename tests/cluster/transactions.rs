//! Transactions through the native client and the command line. `tests/kafka/` has them through Kafka's clients.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use serde_json::json;

use crate::harness::*;

fn setup(count: u32) -> Setup {
    let setup = nodes(count).set(("group.initial.rebalance.delay.ms", "0")).set(("offsets.topic.num.partitions", "1"));
    setup.set(("transaction.state.log.num.partitions", "1")).set(("num.shards", "2"))
}

async fn producer(cluster: &Cluster, id: &str) -> TransactionalProducer {
    cluster.client.producer().build_transactional(id).await.unwrap()
}

/// Begins a transaction, and waits until the record is stored in each of the topics.
async fn begin_with<'a>(producer: &'a mut TransactionalProducer, topics: &[&str], value: &str) -> Transaction<'a> {
    let transaction = producer.begin().await.unwrap();
    for topic in topics {
        transaction.send(topic, Record::new(value.to_owned())).await.unwrap().await.unwrap();
    }
    transaction
}

async fn read_committed(cluster: &Cluster, topic: &str) -> Vec<String> {
    let consumer = cluster.client.consumer(topic).start(Position::Beginning).isolation(IsolationLevel::ReadCommitted);
    consumer.until_end().build().await.unwrap().map_ok(text).try_collect().await.unwrap()
}

/// A commit is answered before its markers are written.
async fn until_committed(cluster: &Cluster, topic: &str, expected: &[&str]) {
    eventually(async || holds(read_committed(cluster, topic).await, |values| values == expected)).await;
}

#[tokio::test]
async fn readers_get_whole_committed_transactions_also_after_a_crash_of_every_node() {
    let mut cluster = setup(3).start().await;
    cluster.topic("a", [1, 2, 3], &[]).await;
    cluster.topic("b", [2, 3, 1], &[]).await;
    let (mut one, mut other) = (producer(&cluster, "one").await, producer(&cluster, "other").await);
    begin_with(&mut one, &["a", "b"], "committed").await.commit().await.unwrap();
    begin_with(&mut one, &["a", "b"], "aborted").await.abort().await.unwrap();
    drop(begin_with(&mut one, &["a", "b"], "dropped").await);
    eventually(async || holds(cluster.admin.list_transactions(true).await.unwrap(), Vec::is_empty)).await;

    let open = begin_with(&mut one, &["a", "b"], "open").await;
    begin_with(&mut other, &["a"], "behind").await.commit().await.unwrap();
    assert_eq!(cluster.read("a").await, ["committed", "aborted", "dropped", "open", "behind"]);
    assert_eq!(read_committed(&cluster, "a").await, ["committed"]);

    cluster.kill([1, 2, 3]);
    cluster.start([1, 2, 3]).await;
    until_committed(&cluster, "a", &["committed"]).await;
    open.commit().await.unwrap();
    until_committed(&cluster, "a", &["committed", "open", "behind"]).await;
    until_committed(&cluster, "b", &["committed", "open"]).await;
    let printed =
        cluster.succeeds("consume --topic b --from-beginning --until-end --isolation-level READ-COMMITTED", b"");
    assert_eq!(printed, b"committed\nopen\n");

    // A group's offset passes the markers and the aborted records at the end of the log.
    begin_with(&mut one, &["b"], "aborted at the end").await.abort().await.unwrap();
    let end = async || cluster.partition("b").await.high_watermark;
    eventually(async || holds(cluster.admin.open_transactions("b", 0).await.unwrap(), Vec::is_empty)).await;
    eventually(async || {
        cluster
            .succeeds("consume --topic b --group g --from-beginning --until-end --isolation-level read_committed", b"");
        let committed = cluster.admin.describe_group("g").await.unwrap().partitions[0].committed;
        holds((committed, end().await), |(committed, end)| committed == end)
    })
    .await;
}

#[tokio::test]
async fn a_moved_replica_and_a_follower_hide_the_same_records_as_the_leader() {
    let cluster = setup(3).set_on(3, "broker.rack", "near").start().await;
    cluster.topic("t", [1], &[]).await;
    let mut producer = producer(&cluster, "id").await;
    begin_with(&mut producer, &["t"], "first").await.commit().await.unwrap();
    begin_with(&mut producer, &["t"], "aborted before the move").await.abort().await.unwrap();
    let open = begin_with(&mut producer, &["t"], "aborted after the move").await;
    cluster.admin.reassign(Reassignment::partitions([("t".into(), 0, ids([2, 3]))])).await.unwrap();
    cluster.until_isr("t", [2, 3]).await;
    open.abort().await.unwrap();
    begin_with(&mut producer, &["t"], "last").await.commit().await.unwrap();
    until_committed(&cluster, "t", &["first", "last"]).await;

    let near = cluster.client.consumer("t").start(Position::Beginning).isolation(IsolationLevel::ReadCommitted);
    let values = near.rack("near").fetch_bytes(1).build().await.unwrap().take(2).map_ok(text);
    assert_eq!(values.try_collect::<Vec<_>>().await.unwrap(), ["first", "last"]);
    assert!(cluster.metrics(3)["client_sent_bytes_total"] > 0.0);
}

#[tokio::test]
async fn a_new_producer_fences_the_old_one_and_a_timeout_aborts() {
    let cluster = setup(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let mut old = producer(&cluster, "id").await;
    let fenced = begin_with(&mut old, &["t"], "fenced").await;
    let new = cluster.client.producer().transaction_timeout(Duration::from_secs(2));
    let mut new = new.build_transactional("id").await.unwrap();
    let error = fenced.commit().await.unwrap_err();
    assert_eq!((error.code(), error.may_have_landed()), (Some(ErrorCode::ProducerFenced), false));

    let without_offsets = begin_with(&mut new, &["t"], "without its offsets").await;
    without_offsets.send_offsets("g", "absent", [(0, Offset(1))]).await.unwrap_err();
    assert!(!without_offsets.commit().await.unwrap_err().may_have_landed());

    let late = begin_with(&mut new, &["t"], "late").await;
    eventually(async || {
        holds(cluster.admin.describe_transaction("id").await.unwrap().state, |state| state == "CompleteAbort")
    })
    .await;
    assert!(!late.commit().await.unwrap_err().may_have_landed());
    assert!(!new.settle().await.unwrap());
    cluster.write("t", 0..1).await;
    until_committed(&cluster, "t", &["0"]).await;
}

#[tokio::test]
async fn a_commit_with_no_answer_is_ambiguous_until_it_is_settled() {
    let cluster = setup(1).set(NO_FENCING).start().await;
    cluster.topic("t", [1], &[]).await;
    let client = Client::builder(cluster.nodes.layout.bootstrap()).request_timeout(Duration::from_secs(2));
    let client = client.connect().await.unwrap();
    let mut producer = eventually(async || client.producer().build_transactional("id").await).await;
    let transaction = begin_with(&mut producer, &["t"], "0").await;
    cluster.pause(1).await;
    let error = transaction.commit().await.unwrap_err();
    assert!(error.may_have_landed(), "{error}");
    cluster.resume(1);
    assert!(eventually(async || producer.settle().await).await);
    until_committed(&cluster, "t", &["0"]).await;
}

#[tokio::test]
async fn consumed_offsets_take_effect_with_their_transaction_through_kills() {
    let mut cluster = setup(3).set(("min.insync.replicas", "2")).start().await;
    cluster.topic("in", [1, 2, 3], &[]).await;
    cluster.topic("out", [2, 3, 1], &[]).await;
    cluster.write("in", 0..60).await;
    let consumer = cluster.client.consumer("in").group("g").start(Position::Beginning).manual_commit();
    let mut consumer = consumer.isolation(IsolationLevel::ReadCommitted).build().await.unwrap();
    let mut producer = producer(&cluster, "id").await;
    for round in 0.. {
        if consumer.position(0) == Some(Offset(60)) {
            break;
        }
        let transaction = producer.begin().await.unwrap();
        for _ in 0..10 {
            let value = consumer.try_next().await.unwrap().unwrap().value.unwrap();
            transaction.send("out", Record::new(value)).await.unwrap().await.unwrap();
        }
        let is_committed = match round {
            1 => transaction.abort().await.map(|()| false),
            2..5 => {
                cluster.kill([round - 1]);
                let outcome = transaction.commit_with(&consumer).await;
                cluster.start([round - 1]).await;
                cluster.succeeds("cluster status --wait=60", b"");
                outcome.map(|()| true)
            }
            _ => transaction.commit_with(&consumer).await.map(|()| true),
        };
        if !is_committed.unwrap_or(false) {
            producer.settle().await.unwrap();
            consumer.rewind().await.unwrap();
        }
    }
    eventually(async || holds(read_committed(&cluster, "out").await, |values| *values == numbers(0..60))).await;
    let committed = async || cluster.admin.describe_group("g").await.unwrap().partitions[0].committed;
    eventually(async || holds(committed().await, |offset| *offset == Some(Offset(60)))).await;
}

#[tokio::test]
async fn an_operator_sees_which_transaction_holds_readers_back_and_aborts_it() {
    let cluster = setup(1).start().await;
    cluster.topic("t", [1], &[]).await;
    assert_eq!(cluster.json("transactions list"), json!({"transactions": []}));
    let mut producer = producer(&cluster, "<slow>").await;
    let open = begin_with(&mut producer, &["t"], "open").await;
    cluster.write("t", 0..2).await;

    assert_eq!(cluster.json("transactions list --open")["transactions"][0]["state"], "Ongoing");
    let described = cluster.json("transactions describe --transactional-id <slow>");
    assert_eq!(described["partitions"], json!([{"topic": "t", "partition": 0}]));
    let in_partition = &cluster.json("transactions describe --topic t --partition 0")["open_transactions"][0];
    assert_eq!(
        (&in_partition["start_offset"], &in_partition["transaction"]["transactional_id"]),
        (&json!(0), &json!("<slow>"))
    );
    let age = || cluster.metrics(1)["oldest_open_transaction_seconds"];
    eventually(async || holds(age(), |&seconds| seconds >= 1.0)).await;
    let rows = || {
        serde_json::from_str::<serde_json::Value>(&cluster.get(1, "/dashboard/overview").1).unwrap()["transactions"]
            .clone()
    };
    let row = eventually(async || rows().get(0).cloned().ok_or("no row")).await;
    assert_eq!((&row["id"], &row["heldBack"]), (&json!("<slow>"), &json!([{"topic": "t", "index": 0, "records": 3}])));

    // The transaction does not hang, so ending it in one partition alone would tear it.
    assert_fails(
        cluster.run("transactions abort --topic t --partition 0 --start-offset 0", b""),
        &["--transactional-id '<slow>'"],
    );
    assert_fails(cluster.run("transactions abort --transactional-id absent", b""), &["TransactionalIdNotFound"]);
    assert!(!cluster.run("transactions abort --transactional-id <slow> --start-offset 9", b"").status.success());
    assert_eq!(cluster.json("transactions abort --transactional-id <slow>")["previous_state"], "Ongoing");
    until_committed(&cluster, "t", &["0", "1"]).await;
    assert_eq!(open.commit().await.unwrap_err().code(), Some(ErrorCode::ProducerFenced));
    eventually(async || holds(age(), |&seconds| seconds == 0.0)).await;
}
