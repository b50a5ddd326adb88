//! What an application can decide about a consumer: where it starts and ends, what it pauses, and what it commits.

use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt};

use crate::groups::{cluster, committed, member, sorted, spread, take, until_stable};
use crate::harness::*;

#[tokio::test]
async fn each_partition_has_its_own_start_and_all_have_an_end() {
    let cluster = cluster(1, 3).await;
    spread(&cluster, 3, 0..30).await;
    let starts = |builder: ConsumerBuilder| {
        let builder = builder.start(Position::BeforeEnd(3)).start_in("t", 0, Position::Offset(Offset(6)));
        builder.start_in("t", 1, Position::BeforeEnd(99)).until(Position::Offset(Offset(8)))
    };
    for builder in [cluster.client.consumer("t"), member(&cluster)] {
        let mut consumer = starts(builder).build().await.unwrap();
        assert_eq!(sorted(take(&mut consumer, 99).await), [1, 4, 7, 10, 13, 16, 18, 19, 21, 22, 23]);
    }
    for (topic, partition) in [("t", 3), ("t", 1), ("other", 0)] {
        let builder = cluster.client.consumer("t").partitions([0]).start_in(topic, partition, Position::End);
        assert!(builder.build().await.err().unwrap().to_string().contains("does not read"));
    }
}

#[tokio::test]
async fn a_paused_partition_yields_nothing_and_goes_on_where_it_stopped() {
    let cluster = cluster(1, 2).await;
    spread(&cluster, 2, 0..200).await;
    for builder in [cluster.client.consumer("t").start(Position::Beginning), member(&cluster)] {
        let mut consumer = builder.until_end().memory_bytes(1).build().await.unwrap();
        consumer.pause("t", 1).unwrap();
        assert_eq!(take(&mut consumer, 2).await, [0, 2]);
        consumer.pause("t", 0).unwrap();
        // The stream neither yields a record nor ends.
        assert!(futures_util::poll!(consumer.next()).is_pending());
        consumer.resume("t", 1).unwrap();
        assert_eq!(take(&mut consumer, 100).await, Vec::from_iter((1..200).step_by(2)));
        consumer.resume("t", 0).unwrap();
        assert_eq!(take(&mut consumer, 999).await, Vec::from_iter((4..200).step_by(2)));
        assert_eq!(consumer.pause("t", 2).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[tokio::test]
async fn the_next_member_starts_at_the_offset_that_was_stored() {
    let cluster = cluster(1, 1).await;
    spread(&cluster, 1, 0..100).await;
    let mut consumer = member(&cluster).manual_commit().build().await.unwrap();
    let committer = consumer.committer().unwrap();
    take(&mut consumer, 50).await;
    assert!(committer.store_offset("t", 0, Offset(10)) && !committer.store_offset("t", 1, Offset(10)));
    committer.commit().await.unwrap();
    assert_eq!(committed(&cluster).await, 10);
    assert!(committer.store_offset("t", 0, Offset(20)));
    consumer.close().await.unwrap();
    assert!(!committer.store_offset("t", 0, Offset(30)));
    assert_eq!(committer.commit().await.unwrap_err().kind(), ErrorKind::Closed);

    let mut next = member(&cluster).build().await.unwrap();
    assert_eq!(take(&mut next, 1).await, [20]);
    assert!(next.committer().unwrap_err().to_string().contains("manual_commit"));
}

#[tokio::test]
async fn a_listener_hears_of_each_assignment_and_its_end() {
    let cluster = cluster(1, 2).await;
    let heard = Arc::new(Mutex::new(Vec::new()));
    let listener = {
        let heard = heard.clone();
        move |event| {
            let (name, partitions) = match event {
                Rebalance::Assigned(partitions) => ("assigned", partitions),
                Rebalance::Revoked(partitions) => ("revoked", partitions),
                other => panic!("{other:?}"),
            };
            heard.lock().unwrap().push((name, partitions.len()));
        }
    };
    let first = member(&cluster).on_rebalance(listener).build().await.unwrap();
    assert_eq!(*heard.lock().unwrap(), [("assigned", 2)]);
    let client = Client::builder(cluster.address(1)).client_id("billing").connect().await.unwrap();
    let _second = client.consumer("t").group("g").build().await.unwrap();
    let members = until_stable(&cluster, 2).await.members;
    assert_eq!(members.iter().filter(|member| member.client_id == "billing").count(), 1);
    eventually(async || holds(heard.lock().unwrap().len(), |&count| count == 3)).await;
    first.close().await.unwrap();
    assert_eq!(*heard.lock().unwrap(), [("assigned", 2), ("revoked", 2), ("assigned", 1), ("revoked", 1)]);

    let panicking = member(&cluster).on_rebalance(|_| panic!("on purpose")).build().await;
    assert!(panicking.err().unwrap().to_string().contains("listener panicked"));
}

#[tokio::test]
async fn a_member_that_is_replaced_hears_that_its_partitions_are_lost() {
    let cluster = cluster(1, 1).await;
    let (sender, heard) = std::sync::mpsc::channel();
    let builder = member(&cluster).instance_id("a").on_rebalance(move |event| sender.send(event).unwrap());
    let mut old = builder.build().await.unwrap();
    let _new = member(&cluster).instance_id("a").build().await.unwrap();
    assert_eq!(old.try_next().await.unwrap_err().code(), Some(ErrorCode::FencedInstanceId));
    let heard: Vec<_> = heard.try_iter().collect();
    assert!(matches!(&heard[..], [Rebalance::Assigned(had), Rebalance::Lost(lost)] if had == lost), "{heard:?}");
}

#[tokio::test]
async fn a_custom_partitioner_decides_and_is_checked() {
    let cluster = cluster(1, 3).await;
    let by_length = Partitioner::custom(|topic, key, count| {
        assert_eq!((topic, count), ("t", 3));
        key.map(|key| key.len() as u32)
    });
    let producer = cluster.client.producer().partitioner(by_length).build();
    let send = async |record: Record| producer.send("t", record).await.map(|delivery| delivery.partition());
    assert_eq!(send(Record::null().key("ab")).await.unwrap(), 2);
    assert_eq!(send(Record::null().key("ab").partition(0)).await.unwrap(), 0);
    assert!(send(Record::null()).await.unwrap() < 3);
    assert!(send(Record::null().key("abc")).await.unwrap_err().to_string().contains("partition 3"));
}
