//! What a Fetch response holds of a compacted log. `tests/kafka/test_reading.py` has real clients read such logs.

use abreast_record::ProducerId;

use super::*;

#[tokio::test]
async fn empty_batches_are_left_out_unless_nothing_else_leads_to_the_end() {
    let cluster = nodes(1).set(("log.cleaner.backoff.ms", "20")).start().await;
    let settings = [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1"), ("delete.retention.ms", "0")];
    cluster.topic("t", [1], &settings).await;
    let mut wire = Wire::to(&cluster, 1);
    let mut first_sequence = 0;
    // A capital letter is a tombstone.
    for keys in ["a", "k", "k", "bc", "k", "dE", "C"] {
        let mut builder = BatchBuilder::with_capacity(0);
        for key in keys.bytes() {
            builder.push(1000, Some(&[key.to_ascii_lowercase()]), key.is_ascii_lowercase().then_some(b"value"), &[]);
        }
        let stamp = ProducerStamp { id: ProducerId(5), epoch: 0, first_sequence };
        first_sequence += builder.count();
        assert_eq!(wire.write("t", 0, builder.finish(Compression::Gzip, Some(stamp)).freeze()).error_code, 0);
    }
    let offsets = async || cluster.records("t").await.iter().map(|record| record.offset.0).collect::<Vec<_>>();
    eventually(async || holds(offsets().await, |offsets| *offsets == [0, 3, 5, 6])).await;

    // The first offset, the end offset and the number of records of the one batch that fits.
    let mut first_batch = |version, offset| {
        let response = wire.ask(version, &fetch("t", [offset]).with_max_wait_ms(0).with_max_bytes(1));
        let records = response.responses[0].partitions[0].records.clone().unwrap();
        let headers = abreast_record::batches(&records).map(|batch| batch.unwrap().0);
        headers.map(|it| (it.base_offset.0, it.end_offset().0, it.record_count)).collect::<Vec<_>>()
    };
    let expected = [(0, 1, 1), (3, 5, 1), (3, 5, 1), (3, 5, 1), (5, 6, 1), (5, 6, 1), (6, 8, 1), (7, 9, 0), (8, 9, 0)];
    assert_eq!((0..9).map(|offset| first_batch(11, offset)).collect::<Vec<_>>(), expected.map(|one| [one]));
    assert_eq!([first_batch(10, 7), first_batch(11, 9)], [[]; 2]);

    let asked = std::time::Instant::now();
    wire.ask(11, &fetch("t", [7]).with_max_wait_ms(200));
    assert!(asked.elapsed().as_millis() >= 200, "a client that ignores the empty batch would ask without a pause");
}
