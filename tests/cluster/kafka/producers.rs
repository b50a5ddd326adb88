use std::time::Duration;

use abreast_record::ProducerId;

use super::*;

const NOT_LEADER: i16 = 6;

fn numbered(first_sequence: u32, value: &[u8]) -> ProduceRequest {
    produce("t", 0, batch(value, Some(ProducerStamp { id: ProducerId(5), epoch: 0, first_sequence })))
}

#[tokio::test]
async fn a_producers_second_batch_cannot_overtake_a_first_that_was_refused_however_late_it_is_read() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[("max.message.bytes", "1000")]).await;
    let mut wire = Wire::to(&cluster, 1);
    let code = |wire: &mut Wire| wire.receive::<ProduceResponse>(11).responses[0].partition_responses[0].error_code;
    wire.0.write_all(&[frame(11, &numbered(0, &[0; 2000])), frame(11, &numbered(1, b"1"))].concat()).unwrap();
    tokio::time::sleep(Duration::from_millis(1500)).await;
    wire.send(11, &numbered(2, b"2"));
    assert_eq!([(); 3].map(|()| code(&mut wire)), [ErrorCode::MessageTooLarge.number(), NOT_LEADER, NOT_LEADER]);

    // The first batch arrives by another connection, and this one then takes the later batches.
    assert_eq!(Wire::to(&cluster, 1).ask(11, &numbered(0, b"0")).responses[0].partition_responses[0].error_code, 0);
    wire.send(11, &numbered(1, b"1"));
    assert_eq!((code(&mut wire), cluster.read("t").await), (0, numbers(0..2)));
}

#[tokio::test]
async fn a_producer_that_has_stopped_writing_is_forgotten() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let mut wire = Wire::to(&cluster, 1);
    let mut write = |sequence| wire.ask(11, &numbered(sequence, b"x")).responses[0].partition_responses[0].error_code;
    assert_eq!([write(0), write(7)], [0, ErrorCode::OutOfOrderSequenceNumber.number()]);
    cluster.succeeds("configs alter --config producer.id.expiration.ms=100", b"");
    eventually(async || holds(write(7), |&code| code == 0)).await;
}

#[tokio::test]
async fn a_refusal_names_the_records_at_fault() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[("cleanup.policy", "compact")]).await;
    let mut wire = Wire::to(&cluster, 1);
    for codec in [Compression::None, Compression::Zstd] {
        for (late, code) in [(None, ErrorCode::InvalidRecord), (Some(95), ErrorCode::InvalidTimestamp)] {
            let mut builder = BatchBuilder::with_capacity(0);
            for index in 0..100 {
                let time = if Some(index) == late { 1 << 50 } else { 1000 };
                builder.push(time, (index % 10 != 3).then_some(b"key"), Some(b"value"), &[]);
            }
            let response = wire.write("t", 0, builder.finish(codec, None).freeze());
            let named: Vec<_> = response.record_errors.iter().map(|error| error.batch_index).collect();
            assert_eq!((response.error_code, named), (code.number(), (3..100).step_by(10).chain(late).collect()));
        }
    }
}
