//! Requests of a transactional producer that the network has delayed.

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;

use super::*;

#[tokio::test]
async fn a_late_end_txn_of_the_first_protocol_does_not_end_the_next_transaction() {
    let cluster = nodes(1).set(("transaction.state.log.num.partitions", "1")).start().await;
    cluster.topic("t", [1], &[]).await;
    cluster.client.producer().build_transactional("id").await.unwrap();
    let id = || TransactionalId("id".into());
    let mut old = Wire::to(&cluster, 1);
    let given = old.ask(
        4,
        &InitProducerIdRequest::default().with_transactional_id(Some(id())).with_transaction_timeout_ms(600_000),
    );
    let add = AddPartitionsToTxnRequest::default()
        .with_v3_and_below_transactional_id(id())
        .with_v3_and_below_producer_id(given.producer_id)
        .with_v3_and_below_producer_epoch(given.producer_epoch)
        .with_v3_and_below_topics(vec![
            AddPartitionsToTxnTopic::default().with_name(name("t")).with_partitions(vec![0]),
        ]);
    let added = |wire: &mut Wire| {
        wire.ask(3, &add).results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
    };
    let end = EndTxnRequest::default()
        .with_transactional_id(id())
        .with_producer_id(given.producer_id)
        .with_producer_epoch(given.producer_epoch);
    assert_eq!(added(&mut old), 0);

    let mut new = Wire::to(&cluster, 1);
    assert_eq!(new.ask(4, &end).error_code, 0);
    eventually(async || holds(added(&mut new), |&code| code == 0)).await;
    old.send(4, &end);
    old.until_closed();
    assert_eq!(cluster.admin.describe_transaction("id").await.unwrap().state, "Ongoing");
}
