//! What a client that is far over its quota does to another client's latency.

use abreast_client::{NewTopic, QuotaEntity};
use anyhow::Context;

use crate::cluster::Cluster;

/// Of each node, in bytes per second.
const QUOTA: u32 = 2_000_000;
/// In records of 1 KiB. This is ten times the quotas of the three nodes together.
const GREEDY_RATE: u32 = 10 * 3 * QUOTA / 1024;
const MEASURED: &str = "e2e --rate 5000 --warmup 5 --duration 10";
const ROUNDS: usize = 3;

fn number(value: &serde_json::Value) -> anyhow::Result<f64> {
    value.as_f64().context("the load gave no result")
}

pub async fn neighbour_over_quota() -> anyhow::Result<()> {
    let cluster = Cluster::start(&[("log.retention.check.interval.ms", "1000")]).await?;
    let admin = cluster.client.admin();
    for name in ["measured", "greedy"] {
        let topic = NewTopic::new(name).partitions(12).replication_factor(3).set("min.insync.replicas", 2);
        admin.create_topic(topic.set("segment.bytes", 16 << 20).set("retention.bytes", 16 << 20)).await?;
    }
    admin
        .alter_quotas(QuotaEntity::client_id("limited"), [("producer_byte_rate".into(), Some(QUOTA.to_string()))])
        .await?;
    for _ in 0..ROUNDS {
        let quiet = number(&cluster.load_on("measured", MEASURED).await?["latency_ms"]["p99"])?;
        println!("quiet: p99 {quiet:.2} ms");
        for client_id in ["limited", "unlimited"] {
            let greedy = format!("produce --rate {GREEDY_RATE} --warmup 5 --duration 11 --client-id {client_id}");
            let (measured, greedy) =
                tokio::try_join!(cluster.load_on("measured", MEASURED), cluster.load_on("greedy", &greedy))?;
            let (p99, speed) = (number(&measured["latency_ms"]["p99"])?, number(&greedy["mb_per_second"])?);
            println!("beside the {client_id} client at {speed:.1} MB/s: p99 {p99:.2} ms, {:.2} times", p99 / quiet);
        }
    }
    Ok(())
}
