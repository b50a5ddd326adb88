//! Data that a release wrote opens, whole, in every later one.
//!
//! `tests/fixtures/format-N` is one node's data directory in that format, and never changes. When a release brings a
//! new format, `cargo test --test cluster write_the_fixture -- --ignored` adds one, and `RELEASED_FORMATS` then lists it.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use abreast::local::{Layout, LocalCluster, Plan};
use abreast_storage::NEWEST_FORMAT;
use futures_util::TryStreamExt;

use crate::harness::*;

const RELEASED_FORMATS: [u32; 1] = [1];
const CODECS: [Compression; 5] =
    [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];

fn fixture(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/format-{format}"))
}

fn time(number: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000 + number)
}

fn value(number: u64) -> String {
    format!("{number:400}")
}

fn acls() -> Vec<Acl> {
    vec![
        Acl::deny("*", Operation::Write, Resource::topic("lat").prefixed()).at([127, 0, 0, 1].into()),
        Acl::allow("ann", Operation::Read, Resource::topic("plain")),
    ]
}

#[tokio::test]
#[ignore = "writes into the source tree"]
async fn write_the_fixture() {
    assert!(!fixture(NEWEST_FORMAT).exists(), "a released format's fixture never changes");
    let mut cluster = nodes(1)
        .secure()
        .set(("offsets.topic.num.partitions", "1"))
        .set(("group.initial.rebalance.delay.ms", "0"))
        .start()
        .await;
    let forever =
        [("offsets.retention.minutes", "2147483647"), ("log.retention.ms", "-1"), ("log.cleaner.backoff.ms", "50")];
    cluster.admin.alter_settings(forever.map(|(name, value)| (name.into(), Some(value.into())))).await.unwrap();
    cluster.topic("plain", [1], &[("segment.bytes", "16384")]).await;
    cluster
        .topic(
            "latest",
            [1],
            &[("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")],
        )
        .await;
    cluster.topic("deleted", [1], &[]).await;
    cluster.admin.delete_topic("deleted").await.unwrap();
    cluster.admin.set_password("ann", "right").await.unwrap();
    cluster.admin.add_acls(acls()).await.unwrap();
    for number in 0..100 {
        let producer =
            cluster.client.producer().compression(CODECS[number as usize / 60 * (number as usize % 5)]).build();
        producer
            .send("plain", Record::new(value(number)).key("k").header("h", "v").timestamp(time(number)))
            .await
            .unwrap();
        producer.send("latest", Record::new(number.to_string()).key((number % 2).to_string())).await.unwrap();
        producer.close().await.unwrap();
        if number == 50 {
            cluster.stop([1]).await;
            cluster.start([1]).await;
        }
    }
    cluster.admin.delete_records("plain", 0, Some(Offset(5))).await.unwrap();
    eventually(async || holds(cluster.read("latest").await, |values| *values == ["98", "99"])).await;
    let mut consumer = cluster.client.consumer("plain").group("g").start(Position::Beginning).build().await.unwrap();
    consumer.try_next().await.unwrap();
    consumer.close().await.unwrap();
    // So that some of the metadata is in a snapshot, and some in the log after it.
    for _ in 0..510 {
        cluster.admin.alter_topic("latest", TopicChange::new().unset("segment.ms")).await.unwrap();
    }
    eventually(async || cluster.data(1).join("quorum/snapshot").metadata()).await;
    cluster.topic("last", [1], &[("retention.bytes", "12345")]).await;
    cluster.stop([1]).await;
    copy_data(&cluster.data(1), &fixture(NEWEST_FORMAT));
}

#[tokio::test]
async fn every_released_format_opens_whole() {
    for format in RELEASED_FORMATS {
        let (directory, ports) = (scratch(), Ports::take());
        let settings = pairs(&[("authentication.enable", "true"), ("num.shards", "2")]);
        let layout =
            Layout::open(directory.path(), &Plan { nodes: Some(1), port: Some(ports.0), settings, ..Plan::default() })
                .unwrap();
        let (node, file) = (layout.settings(NodeId(1)).unwrap().clone(), layout.config_file(NodeId(1)));
        std::fs::remove_dir_all(&node.data_directory).unwrap();
        copy_data(&fixture(format), &node.data_directory);
        let identity: abreast_storage::directory::Identity =
            abreast_storage::sealed::load(&fixture(format).join("identity")).unwrap().unwrap();
        let text = std::fs::read_to_string(&file).unwrap();
        std::fs::write(&file, text.replace(&node.cluster_id.to_string(), &identity.cluster.to_string())).unwrap();
        let mut nodes = LocalCluster::new(layout, Path::new(PROGRAM));
        nodes.start_all().unwrap();
        let client = nodes.ready(PATIENCE).await.unwrap();
        let admin = client.admin();

        assert_eq!(admin.list_topics().await.unwrap(), [OFFSETS_TOPIC, "last", "latest", "plain"]);
        assert_eq!(admin.describe_topic("last").await.unwrap().settings.unwrap()["retention.bytes"], "12345");
        assert_eq!((admin.list_acls().await.unwrap(), admin.health().await.unwrap().possible_losses), (acls(), 0));
        assert_eq!(admin.describe_group("g").await.unwrap().partitions[0].committed, Some(Offset(6)));
        let ann = Client::builder(nodes.layout.bootstrap()).password("ann", "right").connect().await.unwrap();
        let read = async |client: &Client, topic| -> Vec<ConsumedRecord> {
            client
                .consumer(topic)
                .start(Position::Beginning)
                .until_end()
                .build()
                .await
                .unwrap()
                .try_collect()
                .await
                .unwrap()
        };
        let plain = read(&ann, "plain").await;
        assert!(plain.iter().all(|it| it.key.as_deref() == Some(b"k") && it.headers.len() == 1));
        let plain = plain.into_iter().map(|it| (it.offset.0, it.timestamp, crate::harness::text(it)));
        assert!(plain.eq((5..100).map(|number| (number, time(number), value(number)))));
        let latest = read(&client, "latest").await.into_iter().map(|it| (it.offset.0, crate::harness::text(it)));
        assert_eq!(latest.collect::<Vec<_>>(), [(98, "98".into()), (99, "99".into())]);
        let found = admin.find_offsets("plain", vec![0], Position::Time(time(70))).await.unwrap();
        assert_eq!(found[&0], Offset(70));
        let delivery = client.producer().build().send("plain", Record::new("more")).await.unwrap();
        assert_eq!(delivery.await.unwrap().offset, Some(Offset(100)));

        // The new binary writes nothing in a newer format until the level is raised, and loses nothing when it is.
        assert_eq!(u32::from(admin.versions().await.unwrap().feature_level), format);
        nodes.stop(&[NodeId(1)]).await.unwrap();
        assert_eq!(formats_in(&node.data_directory).last(), Some(&format));
        nodes.start_all().unwrap();
        let upgrade = nodes.ready(PATIENCE).await.unwrap().admin().upgrade().await.unwrap();
        assert_eq!([upgrade.previous_feature_level, upgrade.feature_level].map(u32::from), [format, NEWEST_FORMAT]);
        nodes.kill(&[NodeId(1)]);
        assert_eq!(formats_in(&node.data_directory).last(), Some(&NEWEST_FORMAT));
        nodes.start_all().unwrap();
        let client = nodes.ready(PATIENCE).await.unwrap();
        assert_eq!(u32::from(client.admin().versions().await.unwrap().feature_level), NEWEST_FORMAT);
        assert_eq!((read(&client, "plain").await.len(), client.admin().list_acls().await.unwrap()), (96, acls()));
    }
}
