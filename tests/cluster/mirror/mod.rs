//! `abreast mirror`, with an Abreast cluster as the source. `tests/kafka/test_mirror.py` has Kafka as the source.

mod access;
mod copying;
mod forwarding;
mod traps;

use futures_util::TryStreamExt;
use serde_json::Value;

use crate::harness::*;

fn setup(count: u32) -> Setup {
    let setup = nodes(count).set(("group.initial.rebalance.delay.ms", "0")).set(("offsets.topic.num.partitions", "1"));
    setup.set(("transaction.state.log.num.partitions", "1")).set(("num.shards", "2"))
}

/// A source and a target with this many nodes.
async fn pair(source: u32, target: u32) -> (Cluster, Cluster) {
    tokio::join!(setup(source).start(), setup(target).start())
}

impl Cluster {
    fn start_mirror(&self, source: &Cluster, options: &str) {
        self.succeeds(&format!("mirror start --source {} {options}", source.nodes.layout.bootstrap()), b"");
    }

    /// The command fails if there is a problem, and prints the status all the same.
    fn mirror_status(&self) -> Value {
        let output = self.run("mirror status --json", b"");
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| String::from_utf8_lossy(&output.stderr).into())
    }

    async fn until_mirror_says(&self, words: &str) -> Value {
        eventually(async || holds(self.mirror_status(), |status| status.to_string().contains(words))).await
    }

    async fn until_alert(&self, topic: &str, words: &str) {
        let events = async || self.admin.events(Some(topic), 0, std::time::Duration::ZERO).await.unwrap().events;
        let is_meant = |event: &Event| event.kind == "alert" && event.text.contains(words);
        eventually(async || holds(events().await, |events| events.iter().any(is_meant))).await;
    }

    async fn until_copied(&self) {
        let is_level = |status: &Value| {
            let mut topics = status["topics"].as_array().into_iter().flatten();
            status["problems"] == serde_json::json!([]) && topics.all(|topic| topic["lag"] == 0)
        };
        eventually(async || holds(self.mirror_status(), is_level)).await;
    }

    async fn committed(&self, group: &str) -> Option<u64> {
        Some(self.admin.describe_group(group).await.ok()?.partitions.first()?.committed?.0)
    }

    /// Everything that a consumer can see of each record.
    async fn view(&self, topic: &str, isolation: IsolationLevel) -> Vec<(u32, u64, String)> {
        let consumer = self.client.consumer(topic).start(Position::Beginning).isolation(isolation).until_end();
        let describe = |it: ConsumedRecord| {
            (it.partition, it.offset.0, format!("{:?}", (it.key, it.value, it.headers, it.timestamp)))
        };
        let mut records: Vec<_> = consumer.build().await.unwrap().map_ok(describe).try_collect().await.unwrap();
        records.sort();
        records
    }

    async fn assert_equals(&self, source: &Cluster, topic: &str) {
        for isolation in [IsolationLevel::ReadUncommitted, IsolationLevel::ReadCommitted] {
            assert!(self.view(topic, isolation).await == source.view(topic, isolation).await, "{topic}, {isolation:?}");
        }
    }
}
