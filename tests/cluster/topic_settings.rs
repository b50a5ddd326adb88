//! The settings that change or refuse what a producer sends, and those that forbid something in the whole cluster.

use std::time::{Duration, SystemTime};

use abreast_record::BatchHeader;

use crate::harness::*;

fn stored_headers(cluster: &Cluster, partition: &str) -> Vec<BatchHeader> {
    let segment = std::fs::read(&cluster.segments(1, partition)[0]).unwrap();
    abreast_record::batches(&segment).map(|batch| batch.unwrap().0).collect()
}

/// Text that a higher level compresses better.
fn prose() -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let words = ["order", "table", "coffee", "invoice", "paid", "two", "late", "waiter"];
    (0..20_000).map(|_| words[random.usize(..words.len())]).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn a_topics_codec_and_level_replace_the_producers() {
    use Compression::*;
    let cluster = nodes(1).start().await;
    let values = [prose()];
    let cases = [
        ("uncompressed", None, Option::None),
        ("snappy", Snappy, Option::None),
        ("gzip", Gzip, Some(("1", "9"))),
        ("lz4", Lz4, Some(("9", "12"))),
        ("zstd", Zstd, Some(("-5", "15"))),
    ];
    for (topic_id, (name, codec, levels)) in (1..).zip(cases) {
        cluster.topic(name, [1], &[("compression.type", name)]).await;
        let write = async |codec| {
            cluster.write_with(cluster.client.producer().compression(codec), name, &values).await.unwrap()
        };
        for given in [None, Gzip, Snappy, Lz4, Zstd] {
            write(given).await;
        }
        for level in levels.into_iter().flat_map(<[_; 2]>::from) {
            let change = TopicChange::new().set(format!("compression.{name}.level"), level);
            cluster.admin.alter_topic(name, change).await.unwrap();
            write(None).await;
        }
        let headers = stored_headers(&cluster, &format!("{topic_id}-0"));
        assert!(headers.iter().all(|header| header.compression == codec && header.producer.is_some()), "{headers:?}");
        assert!(levels.is_none() || headers[6].len < headers[5].len * 9 / 10, "{headers:?}");
        assert!(cluster.read(name).await == vec![prose(); headers.len()], "{name}");
    }
}

#[tokio::test]
async fn a_record_is_refused_for_its_age_or_its_size_before_compression() {
    let cluster = nodes(1).start().await;
    let limits = [("message.timestamp.before.max.ms", "3600000"), ("max.decompressed.message.bytes", "1000")];
    cluster.topic("t", [1], &limits).await;
    cluster.topic("plain", [1], &[("compression.type", "uncompressed"), ("max.message.bytes", "1000")]).await;
    let send = async |topic, record| {
        let producer = cluster.client.producer().compression(Compression::Zstd).build();
        producer.send(topic, record).await.unwrap().await.map(drop).map_err(|error| error.to_string())
    };
    let aged = |minutes: u64| Record::new("x").timestamp(SystemTime::now() - Duration::from_secs(60 * minutes));
    assert_eq!([send("t", aged(30)).await, send("t", Record::new(vec![0; 900])).await], [Ok(()), Ok(())]);
    assert!(send("t", aged(61)).await.unwrap_err().contains("message.timestamp.before.max.ms is 3600000"));
    assert!(
        send("t", Record::new(vec![0; 1001])).await.unwrap_err().contains("max.decompressed.message.bytes is 1000")
    );
    assert!(send("plain", Record::new(vec![0; 1001])).await.unwrap_err().contains("with the topic's compression.type"));
}

#[tokio::test]
async fn the_cluster_can_forbid_deleting_topics_and_large_groups() {
    let setup = nodes(1).set(("delete.topic.enable", "false")).set(("group.max.size", "1"));
    let cluster = setup.set(("group.initial.rebalance.delay.ms", "0")).start().await;
    cluster.topic("t", [1], &[]).await;
    assert_eq!(cluster.admin.delete_topic("t").await.unwrap_err().code(), Some(ErrorCode::TopicDeletionDisabled));
    let _first = cluster.client.consumer("t").group("g").build().await.unwrap();
    let second = cluster.client.consumer("t").group("g").build().await;
    assert_eq!(second.err().unwrap().code(), Some(ErrorCode::GroupMaxSizeReached));
}
