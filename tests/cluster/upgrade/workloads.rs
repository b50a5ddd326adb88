//! What is done to the cluster all through the upgrade, and the checks that none of it is lost.

use std::collections::BTreeMap;
use std::process::{Child, Stdio};

use abreast::chaos::Workload;
use serde_json::Value;

use super::mixed::{Binary, MixedCluster, of_first_release};
use crate::harness::*;
use crate::under_load::{acks_resume, assert_nothing_amiss, loaded};

const REPLICATED: &str = "--replication-factor 3 --config min.insync.replicas=2";
/// Commands that need feature level 2.
const OF_LEVEL_2: [&str; 4] = [
    "configs alter --config compression.type=uncompressed",
    "quotas alter --client upgraded --config producer_byte_rate=1000",
    "configs alter --config producer.id.expiration.ms=600000 --transport tcp",
    "acls add --user ann --operation write --transactional-id upgraded",
];

pub struct Workloads {
    /// Today's client, writing and reading without a pause.
    current_client: Workload,
    /// The program in `tests/upgrade/client.rs`, built with the first release's client.
    released_client: Child,
    /// How many times `exercise` has run.
    rounds: u64,
}

impl Workloads {
    pub async fn start(mixed: &MixedCluster) -> Workloads {
        let compacted = "--config cleanup.policy=compact --config segment.ms=100 --config min.cleanable.dirty.ratio=0 \
                         --config delete.retention.ms=0";
        mixed.run(Binary::Old, &format!("topics create --topic latest {REPLICATED} {compacted}"), "");
        for topic in ["released", "rounds"] {
            mixed.run(Binary::Old, &format!("topics create --topic {topic} {REPLICATED}"), "");
        }
        mixed.run(Binary::Old, "users set ann", "right\n");
        mixed.run(Binary::Old, "acls add --user ann --producer --topic released", "");
        mixed.run(Binary::Old, "acls add --user ann --consumer --topic released --group released", "");
        let released_client = program_at(&of_first_release("released_client"), &mixed.cluster.nodes.layout.bootstrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut workloads = Workloads { current_client: loaded(&mixed.cluster).await, released_client, rounds: 0 };
        workloads.exercise(mixed).await;
        workloads
    }

    /// Changes one of everything, with the two command lines in turn. Then checks all that earlier rounds left.
    pub async fn exercise(&mut self, mixed: &MixedCluster) {
        let round = self.rounds;
        self.rounds += 1;
        let (one, other) =
            if round.is_multiple_of(2) { (Binary::Old, Binary::New) } else { (Binary::New, Binary::Old) };
        mixed.run(one, &format!("topics create --topic topic-{round} {REPLICATED}"), "");
        mixed.run(
            other,
            &format!("topics alter --topic topic-{round} --partitions 2 --config retention.bytes=9999{round}"),
            "",
        );
        mixed.run(one, &format!("users set user-{round}"), "secret\n");
        mixed.run(other, &format!("acls add --user user-{round} --operation read --topic topic-{round}"), "");
        mixed.run(one, &format!("produce --topic topic-{round} --partition 1"), &format!("{round}\n"));
        // The group goes on from the offset that the last round committed.
        mixed.run(one, "produce --topic rounds", &format!("{round}\n"));
        let next = mixed.run(other, "consume --topic rounds --group rounds --from-beginning --max-messages 1", "");
        assert_eq!(next, format!("{round}\n"));

        let producer = mixed.cluster.client.producer().build();
        for key in ["every round", &format!("only {round}"), &format!("until after {round}")] {
            producer.send("latest", Record::new(round.to_string()).key(key.to_owned())).await.unwrap();
        }
        if let Some(previous) = round.checked_sub(1) {
            producer.send("latest", Record::null().key(format!("until after {previous}"))).await.unwrap();
        }
        producer.close().await.unwrap();

        self.check(mixed).await;
    }

    async fn check(&mut self, mixed: &MixedCluster) {
        let (cluster, last) = (&mixed.cluster, self.rounds - 1);
        let mut expected: BTreeMap<_, _> = (0..=last).map(|round| (format!("only {round}"), round)).collect();
        expected.extend([("every round".to_owned(), last), (format!("until after {last}"), last)]);
        let expected: Vec<_> =
            expected.into_iter().map(|(key, round)| (key.into(), Some(round.to_string().into()))).collect();
        // Every replica has to compact before a tombstone goes, so this shows that old and new ones work together.
        eventually(async || {
            let mut records: Vec<_> =
                cluster.records("latest").await.into_iter().map(|it| (it.key.unwrap(), it.value)).collect();
            records.sort();
            holds(records, |records| *records == expected)
        })
        .await;

        for round in 0..=last {
            let (topic, user) = (format!("topic-{round}"), format!("user-{round}"));
            let described = cluster.admin.describe_topic(&topic).await.unwrap();
            assert_eq!(described.settings.unwrap()["retention.bytes"], format!("9999{round}"));
            assert_eq!(cluster.read(&topic).await, [round.to_string()]);
            let client =
                Client::builder(cluster.nodes.layout.bootstrap()).password(user, "secret").connect_timeout(PATIENCE);
            let client = client.connect().await.unwrap();
            assert_eq!(client.admin().list_topics().await.unwrap(), [topic]);
            client.close().await;
        }

        acks_resume(&self.current_client).await;
        let committed = async || cluster.admin.describe_group("released").await.ok()?.partitions.first()?.committed;
        let before = committed().await;
        eventually(async || {
            assert!(self.released_client.try_wait().unwrap().is_none(), "the program on the old client has failed");
            holds(committed().await, |now| *now > before)
        })
        .await;
    }

    pub async fn assert_level_2_is_refused(&self, mixed: &MixedCluster) {
        for line in OF_LEVEL_2 {
            assert_fails(mixed.cluster.run(line, b""), &["abreast cluster upgrade"]);
        }
        assert_fails(mixed.cluster.run("mirror start --source 127.0.0.1:1", b""), &["abreast cluster upgrade"]);
        let refusal = mixed.cluster.client.producer().build_transactional("upgraded").await.err().unwrap();
        assert!(refusal.to_string().contains("abreast cluster upgrade"), "{refusal}");
    }

    pub async fn use_level_2(&self, mixed: &MixedCluster) {
        for line in OF_LEVEL_2 {
            mixed.run(Binary::New, line, "");
        }
        // The first release's client is not shown the ACL, which it could not read, nor the markers.
        assert!(!mixed.run(Binary::Old, "acls list", "").contains("upgraded"));
        mixed.run(Binary::New, "acls remove --user ann --operation write --transactional-id upgraded", "");
        mixed.run(Binary::Old, &format!("topics create --topic transacted {REPLICATED}"), "");
        let mut producer = mixed.cluster.client.producer().build_transactional("upgraded").await.unwrap();
        for (value, commits) in [("first", true), ("aborted", false), ("last", true)] {
            let transaction = producer.begin().await.unwrap();
            transaction.send("transacted", Record::new(value)).await.unwrap().await.unwrap();
            if commits { transaction.commit().await } else { transaction.abort().await }.unwrap();
        }
        eventually(async || {
            holds(mixed.cluster.partition("transacted").await.high_watermark, |end| *end == Some(Offset(6)))
        })
        .await;
        let consume = "consume --topic transacted --from-beginning --until-end";
        assert_eq!(mixed.run(Binary::Old, consume, ""), "first\naborted\nlast\n");
        assert_eq!(mixed.run(Binary::New, &format!("{consume} --isolation-level read_committed"), ""), "first\nlast\n");
        mixed.run(Binary::Old, "verify --topic transacted", "");

        // The first release's client reads a mirrored topic whose log starts with a gap, and the mirror's events.
        let source = nodes(1).start().await;
        source.topic("mirrored", [1], &[]).await;
        source.write("mirrored", 0..2).await;
        source.admin.delete_records("mirrored", 0, None).await.unwrap();
        source.write("mirrored", 2..4).await;
        for line in [&format!("mirror start --source {}", source.address(1)), "mirror promote", "mirror stop"] {
            mixed.run(Binary::New, line, "");
        }
        assert_eq!(mixed.run(Binary::Old, "consume --topic mirrored --from-beginning --until-end", ""), "2\n3\n");
        assert!(mixed.run(Binary::Old, "events", "").contains("was promoted"));
    }

    /// Makes enough changes that the voters write a snapshot, and drop the Raft entries that a stopped voter lacks.
    pub async fn force_snapshot(&self, mixed: &MixedCluster) {
        for _ in 0..620 {
            mixed.cluster.admin.alter_topic("rounds", TopicChange::new().unset("segment.ms")).await.unwrap();
        }
    }

    pub async fn finish(mut self, mixed: &MixedCluster) {
        drop(self.released_client.stdin.take());
        let status =
            eventually(async || self.released_client.try_wait().unwrap().ok_or("the old client still runs")).await;
        let written = std::io::read_to_string(self.released_client.stdout.take().unwrap()).unwrap();
        assert!(status.success() && written.trim().parse::<u64>().unwrap() > 0);
        assert_nothing_amiss(self.current_client).await;

        let old = |line: &str| -> Value {
            serde_json::from_str(&mixed.run(Binary::Old, &format!("{line} --json"), "")).unwrap()
        };
        assert_eq!(old("cluster status --wait=60")["possible_losses"], 0);
        for line in ["users list", "acls list", "groups list", "topics list", "cluster describe", "cluster moves"] {
            assert_eq!(old(line), mixed.cluster.json(line), "{line}");
        }
        for topic in ["t", "released", "latest"] {
            mixed.run(Binary::Old, &format!("verify --topic {topic}"), "");
        }
    }
}
