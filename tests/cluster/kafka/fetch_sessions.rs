//! What fetch sessions do while a fetch waits. The differential test has their requests and errors.

use super::*;

/// Each partition in the response, as its index, its error code and its number of records.
fn news(response: &FetchResponse) -> Vec<(i32, i16, usize)> {
    let partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
    partitions
        .map(|partition| (partition.partition_index, partition.error_code, values(&partition.records).len()))
        .collect()
}

#[tokio::test]
async fn a_session_answers_with_only_the_partitions_that_have_news() {
    let cluster = nodes(1).start().await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(300).replication_factor(1)).await.unwrap();
    let (mut reader, mut writer) = (Wire::to(&cluster, 1), Wire::to(&cluster, 1));
    let open = fetch("t", [0; 300]).with_session_epoch(0).with_max_wait_ms(0);
    let is_served = |response: &FetchResponse| news(response).iter().filter(|&&(_, code, _)| code == 0).count() == 300;
    let id = eventually(async || holds(reader.ask(12, &open), is_served)).await.session_id;
    assert_eq!(writer.ask(12, &fetch("absent", [0; 1001]).with_session_epoch(0)).session_id, 0);
    let next = |epoch| fetch("t", []).with_topics(Vec::new()).with_session_id(id).with_session_epoch(epoch);
    assert_eq!(news(&reader.ask(12, &next(1).with_max_wait_ms(0))), []);

    reader.send(12, &next(2));
    assert_eq!(writer.write("t", 207, batch(b"wakes the fetch", None)).error_code, 0);
    assert_eq!(news(&reader.receive(12)), [(207, 0, 1)]);

    // The client has not moved on in that partition. All the others change between two requests.
    (0..300).for_each(|partition| assert_eq!(writer.write("t", partition, batch(b"more", None)).error_code, 0));
    let mut epochs = 3..;
    let all = news(&reader.ask(12, &next(epochs.next().unwrap())));
    assert_eq!(all.iter().map(|(_, _, records)| records).sum::<usize>(), 301);

    let at_end = fetch("t", (0..300).map(|partition| 1 + i64::from(partition == 207))).with_max_wait_ms(0);
    assert_eq!(news(&reader.ask(12, &at_end.with_session_id(id).with_session_epoch(epochs.next().unwrap()))), []);
    reader.send(12, &next(epochs.next().unwrap()));
    cluster.admin.delete_topic("t").await.unwrap();
    let errors = news(&reader.receive(12));
    assert!(!errors.is_empty() && errors.iter().all(|&(_, code, _)| code != 0), "{errors:?}");
}
