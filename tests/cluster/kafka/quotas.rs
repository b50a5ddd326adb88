//! Quotas on Kafka's protocol.

use super::*;

const FIVE_MINUTES: std::ops::RangeInclusive<i32> = 200_000..=300_000;

#[tokio::test]
async fn a_write_over_the_quota_is_answered_and_the_next_waits_even_on_a_new_connection() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    cluster.set_quota(QuotaEntity::user("ANONYMOUS"), "producer_byte_rate", Some("100")).await;
    let write = |len| produce("t", 0, batch(&vec![0; len], None));
    assert_eq!(Wire::to(&cluster, 1).ask(11, &write(10)).throttle_time_ms, 0);
    let response = Wire::to(&cluster, 1).ask(11, &write(100_000));
    assert!(FIVE_MINUTES.contains(&response.throttle_time_ms), "{response:?}");

    let mut wire = Wire::to(&cluster, 1);
    wire.send(11, &write(10));
    cluster.until_throttled("produce").await;
    cluster.write("t", 0..1).await;
    assert_eq!(Wire::to(&cluster, 1).ask(12, &fetch("t", [0])).throttle_time_ms, 0);
    cluster.set_quota(QuotaEntity::user("ANONYMOUS"), "producer_byte_rate", None).await;
    assert_eq!(wire.receive::<ProduceResponse>(11).responses[0].partition_responses[0].base_offset, 3);
}

#[tokio::test]
async fn a_fetch_gets_a_second_of_its_quota_or_one_batch() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let mut wire = Wire::to(&cluster, 1);
    for _ in 0..2 {
        assert_eq!(wire.write("t", 0, batch(&[0; 100_000], None)).error_code, 0);
    }
    cluster.set_quota(QuotaEntity::user("ANONYMOUS"), "consumer_byte_rate", Some("100")).await;
    let response = wire.ask(12, &fetch("t", [0]));
    assert_eq!(values(&response.responses[0].partitions[0].records).len(), 1);
    assert!(FIVE_MINUTES.contains(&response.throttle_time_ms));
    let response = wire.ask(12, &fetch("t", [1]));
    assert!(values(&response.responses[0].partitions[0].records).is_empty() && response.throttle_time_ms > 0);
    cluster.until_throttled("fetch").await;
    cluster.set_quota(QuotaEntity::user("ANONYMOUS"), "consumer_byte_rate", None).await;
    assert_eq!(values(&wire.ask(12, &fetch("t", [1])).responses[0].partitions[0].records).len(), 1);
}

#[tokio::test]
async fn request_time_is_charged_and_connections_over_their_rate_are_closed() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    cluster.set_quota(QuotaEntity::user("ANONYMOUS"), "request_percentage", Some("0.000001")).await;
    let mut wire = Wire::to(&cluster, 1);
    let throttles = [(); 2].map(|()| wire.ask(11, &produce("t", 0, batch(b"x", None))).throttle_time_ms);
    assert!(throttles.iter().all(|&throttle| throttle <= 1000), "{throttles:?}");
    cluster.until_throttled("request").await;
    cluster.set_quota(QuotaEntity::user("ANONYMOUS"), "request_percentage", None).await;

    cluster.set_quota(QuotaEntity::ip("127.0.0.1"), "connection_creation_rate", Some("1")).await;
    let mut wires: Vec<_> = (0..100).map(|_| Wire::to(&cluster, 1)).collect();
    wires.iter_mut().for_each(|wire| wire.send(0, &ApiVersionsRequest::default()));
    let served = wires.iter_mut().filter_map(|wire| wire.0.read_exact(&mut [0]).ok()).count();
    assert!((11..100).contains(&served), "{served}");
}
