use std::time::{Duration, SystemTime};

use futures_util::{FutureExt, StreamExt, TryStreamExt};

use crate::harness::*;

const ANY_TIME: (&str, &str) = ("message.timestamp.after.max.ms", "9223372036854775807");

#[tokio::test]
async fn keys_headers_nulls_and_timestamps_come_back_under_every_codec() {
    let cluster = nodes(1).start().await;
    let (time, value) = (SystemTime::UNIX_EPOCH + Duration::from_millis(4_000_000_000_123), "again ".repeat(10_000));
    for codec in [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd] {
        let topic = format!("{codec:?}");
        cluster.topic(&topic, [1], &[ANY_TIME]).await;
        let producer = cluster.client.producer().compression(codec).build();
        let full =
            Record::new(value.clone()).key("k").header("h", "1").header("h", "").headers([Header::new("none", None)]);
        for record in [full.timestamp(time), Record::null().key(""), Record::new("")] {
            producer.send(&topic, record).await.unwrap();
        }
        producer.close().await.unwrap();

        let records = cluster.records(&topic).await;
        let contents: Vec<_> = records.iter().map(|record| (record.key.as_deref(), record.value.as_deref())).collect();
        assert_eq!(contents, [(Some(&b"k"[..]), Some(value.as_bytes())), (Some(b""), None), (None, Some(b""))]);
        let headers =
            [Header::new("h", Some("1".into())), Header::new("h", Some("".into())), Header::new("none", None)];
        assert_eq!((&records[0].headers[..], records[0].timestamp), (&headers[..], time));
        assert_eq!(cluster.partition(&topic).await.size_bytes < Some(10_000), codec != Compression::None);
    }
}

#[tokio::test]
async fn a_key_keeps_to_its_partition_and_each_delivery_names_its_offset() {
    let cluster = nodes(2).start().await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(5)).await.unwrap();
    let producer = cluster.client.producer().build();
    let mut deliveries = Vec::new();
    for number in 0..500 {
        deliveries.push(
            producer.send("t", Record::new(number.to_string()).key(format!("key {}", number % 50))).await.unwrap(),
        );
    }
    let delivered = futures_util::future::try_join_all(deliveries).await.unwrap();
    let records = cluster.records("t").await;
    assert_eq!(records.len(), 500);
    for record in records {
        assert_eq!(record.partition, partition_for_key(record.key.as_ref().unwrap(), 5));
        let place = (record.partition, Some(record.offset));
        let delivered = delivered[text(record).parse::<usize>().unwrap()];
        assert_eq!((delivered.partition, delivered.offset), place);
    }
}

#[tokio::test]
async fn a_consumer_seeks_by_offset_and_by_time() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[ANY_TIME]).await;
    let (now, producer) = (SystemTime::now(), cluster.client.producer().batch_bytes(500).build());
    let at = |seconds| now + Duration::from_secs(seconds);
    for number in 0..3000 {
        producer.send("t", Record::new(number.to_string()).timestamp(at(2 * number))).await.unwrap();
    }
    producer.close().await.unwrap();
    let mut consumer = cluster.client.consumer("t").start(Position::Beginning).build().await.unwrap();
    for (position, expected) in
        [(Position::Offset(Offset(1234)), 1234), (Position::Time(at(4001)), 2001), (Position::Beginning, 0)]
    {
        assert_eq!(consumer.seek(0, position).await, Ok(Offset(expected)));
        assert_eq!(text(consumer.try_next().await.unwrap().unwrap()), expected.to_string());
        assert_eq!(consumer.position(0), Some(Offset(expected + 1)));
    }
    assert_eq!(consumer.seek(0, Position::Time(at(9999))).await, Ok(Offset(3000)));
    cluster.write("t", 3000..3001).await;
    assert_eq!(text(consumer.try_next().await.unwrap().unwrap()), "3000");
}

#[tokio::test]
async fn a_consumer_with_little_memory_reads_everything_and_notices_new_partitions() {
    let cluster = nodes(2).start().await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(20)).await.unwrap();
    let mut consumer = cluster.client.consumer("t").memory_bytes(10_000).build().await.unwrap();
    cluster.write_with(cluster.client.producer(), "t", &vec!["x".repeat(1000); 30_000]).await.unwrap();
    assert_eq!(consumer.by_ref().take(30_000).try_fold(0, async |count, _| Ok(count + 1)).await, Ok(30_000));

    cluster.admin.alter_topic("t", TopicChange::new().partitions(21)).await.unwrap();
    cluster.client.producer().build().send("t", Record::new("new").partition(20)).await.unwrap();
    assert_eq!(
        consumer.try_next().await.unwrap().map(|record| (record.partition, text(record))),
        Some((20, "new".into()))
    );
}

#[tokio::test]
async fn a_producer_waits_when_its_memory_is_full_and_flush_ends_the_linger() {
    let cluster = nodes(1).set(NO_FENCING).start().await;
    cluster.topic("t", [1], &[]).await;
    let producer = cluster
        .client
        .producer()
        .memory_bytes(5000)
        .linger(Duration::from_secs(86_400))
        .delivery_timeout(Duration::MAX)
        .build();
    let lingering = producer.send("t", Record::new("first")).await.unwrap();
    assert_eq!(cluster.read("t").await, numbers(0..0));
    producer.flush().await.unwrap();
    assert!(lingering.now_or_never().unwrap().is_ok());

    cluster.pause(1).await;
    for _ in 0..4 {
        producer.send("t", Record::new(vec![b'x'; 1000])).await.unwrap();
    }
    let mut fifth = Box::pin(producer.send("t", Record::new(vec![b'x'; 1000])));
    assert!((&mut fifth).now_or_never().is_none());
    cluster.resume(1);
    fifth.await.unwrap();
    producer.flush().await.unwrap();
    assert_eq!(cluster.read("t").await.len(), 6);
}

#[tokio::test]
async fn records_sent_without_acks_have_arrived_once_the_producer_is_closed() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let client = Client::connect(cluster.nodes.layout.bootstrap()).await.unwrap();
    cluster.write_with(client.producer().acks(Acks::None), "t", &numbers(0..50_000)).await.unwrap();
    client.close().await;
    cluster.until("t", |partition| partition.high_watermark == Some(Offset(50_000))).await;
    assert_eq!(cluster.read("t").await, numbers(0..50_000));
}

#[tokio::test]
async fn a_client_checks_the_node_against_the_authority_that_it_is_given() {
    let cluster = nodes(1).start().await;
    let connect =
        async |pem: Vec<u8>| Client::builder(cluster.nodes.layout.bootstrap()).ca_certificate(pem).connect().await;
    connect(std::fs::read(cluster.data(1).with_file_name("ca.pem")).unwrap()).await.unwrap();
    let stranger = abreast_net::issue::Authority::generate(abreast_record::ClusterId(1)).unwrap().certificate;
    assert_eq!(connect(stranger.into()).await.unwrap_err().kind(), ErrorKind::Untrusted);
}

#[tokio::test]
async fn a_restarted_node_resets_its_predecessors_connections() {
    let mut cluster = nodes(1).start().await;
    let mut stream = cluster.raw(1).await;
    cluster.kill([1]);
    cluster.start([1]).await;
    assert_eq!(stream.frames.next().await.unwrap_err().to_string(), "the connection was lost: reset by peer");
}

#[tokio::test]
async fn paused_consumers_do_not_block_their_connection() {
    use futures_util::TryStreamExt;
    let cluster = nodes(1).set(("num.shards", "1")).start().await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(8)).await.unwrap();
    let producer = cluster.client.producer().build();
    for index in 0..24 {
        producer.send("t", Record::new(vec![0; 900_000]).partition(index % 8)).await.unwrap().await.unwrap();
    }
    // Each consumer stops reading after one reply, and leaves more replies than its stream's window of 4 MiB can hold.
    let mut paused = Vec::new();
    for _ in 0..12 {
        let mut consumer =
            cluster.client.consumer("t").start(Position::Beginning).memory_bytes(1).build().await.unwrap();
        tokio::time::timeout(PATIENCE, consumer.try_next()).await.unwrap().unwrap();
        paused.push(consumer);
    }
    assert_eq!(tokio::time::timeout(PATIENCE, cluster.records("t")).await.unwrap().len(), 24);
}
