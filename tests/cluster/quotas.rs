//! Quotas on the native protocol. `kafka/quotas.rs` has those on Kafka's.

use std::time::Duration;

use futures_util::StreamExt;
use serde_json::json;

use crate::harness::*;

impl Cluster {
    /// `None` removes the quota.
    pub async fn set_quota(&self, entity: QuotaEntity, name: &str, value: Option<&str>) {
        self.admin.alter_quotas(entity, [(name.into(), value.map(String::from))]).await.unwrap();
    }

    /// Waits until some connection to node 1 has waited for this kind of quota.
    pub async fn until_throttled(&self, kind: &str) {
        let name = format!("throttled_seconds_total{{quota=\"{kind}\"}}");
        eventually(async || holds(self.metrics(1)[&name], |&seconds| seconds > 0.0)).await;
    }

    async fn client_with_id(&self, id: &str, transport: Transport) -> Client {
        Client::builder(self.address(1)).client_id(id).transport(transport).connect().await.unwrap()
    }
}

#[tokio::test]
async fn a_producer_over_its_quota_waits_alone_until_the_quota_is_lifted() {
    for transport in [Transport::Quic, Transport::Tcp] {
        let cluster = nodes(1).start().await;
        cluster.topic("t", [1], &[]).await;
        cluster.set_quota(QuotaEntity::client_id("greedy"), "producer_byte_rate", Some("10")).await;
        let producer = cluster.client_with_id("greedy", transport).await.producer().build();
        producer.send("t", Record::new("x".repeat(100_000))).await.unwrap().await.unwrap();
        let held = producer.send("t", Record::new("held")).await.unwrap();
        cluster.until_throttled("produce").await;
        cluster.write("t", 0..1).await;
        cluster.set_quota(QuotaEntity::client_id("greedy"), "producer_byte_rate", None).await;
        assert_eq!(held.await.unwrap().offset, Some(Offset(2)));
    }
}

#[tokio::test]
async fn a_users_consumers_share_its_quota() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    cluster.write_with(cluster.client.producer(), "t", &["x".repeat(100_000)]).await.unwrap();
    cluster.set_quota(QuotaEntity::user("ANONYMOUS"), "consumer_byte_rate", Some("10")).await;
    let read = async |id| {
        let client = cluster.client_with_id(id, Transport::Quic).await;
        client.consumer("t").start(Position::Beginning).until_end().build().await.unwrap()
    };
    read("first").await.next().await.unwrap().unwrap();
    let mut second = read("second").await;
    cluster.until_throttled("fetch").await;
    assert!(futures_util::poll!(second.next()).is_pending());
    // The administrator is another user.
    assert_eq!(cluster.read("t").await.len(), 1);
    cluster.set_quota(QuotaEntity::user("ANONYMOUS"), "consumer_byte_rate", Some("1000000")).await;
    second.next().await.unwrap().unwrap();
}

#[tokio::test]
async fn request_time_and_new_connections_are_limited_and_replication_is_not() {
    let mut cluster = nodes(2).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.set_quota(QuotaEntity::client_id("busy"), "request_percentage", Some("0.000001")).await;
    let busy = cluster.client_with_id("busy", Transport::Tcp).await.admin();
    // A request waits for the time that the earlier ones have taken.
    for _ in 0..3 {
        busy.list_topics().await.unwrap();
    }
    cluster.until_throttled("request").await;

    cluster.set_quota(QuotaEntity::ip(QuotaName::Default), "connection_creation_rate", Some("1")).await;
    let connect = |transport| {
        Client::builder(cluster.address(1)).transport(transport).connect_timeout(Duration::from_secs(20)).connect()
    };
    for transport in [Transport::Quic, Transport::Tcp] {
        let outcomes = futures_util::future::join_all((0..30).map(|_| connect(transport))).await;
        assert!(outcomes.iter().any(Result::is_err), "{transport:?}");
    }
    cluster.until_throttled("connection").await;
    cluster.stop([2]).await;
    cluster.nodes.start(NodeId(2)).unwrap();
    cluster.until_isr("t", [1, 2]).await;
}

#[tokio::test]
async fn the_command_line_sets_lists_and_checks_quotas_which_outlast_a_restart() {
    let mut cluster = nodes(1).start().await;
    let alter = |options: &str| cluster.run(&format!("quotas alter {options}"), b"");
    for options in [
        "--user ann --client-defaults --config producer_byte_rate=1000 --config request_percentage=12.5",
        "--user User:ann --client-defaults --delete-config producer_byte_rate",
        "--ip ::ffff:10.0.0.1 --config connection_creation_rate=5",
    ] {
        assert!(alter(options).status.success(), "{options}");
    }
    for (options, cause) in [
        ("--user ann --config producer_byte_rate=0", "a whole number from 1"),
        ("--user ann --config producer.byte.rate=5", "the nearest is producer_byte_rate"),
        ("--user ann --config request_percentage=NaN", "a number above 0"),
        ("--user ann --config connection_creation_rate=5", "only for an IP address"),
        ("--ip-defaults --config producer_byte_rate=5", "only for a user or a client id"),
        ("--user ann --client-id app --config producer_byte_rate=5", "with --client"),
        ("--ip host --config connection_creation_rate=5", "not an IP address"),
        ("--ip ::1 --user ann --config connection_creation_rate=5", "an IP address alone"),
    ] {
        assert_fails(alter(options), &[cause]);
    }
    cluster.stop([1]).await;
    cluster.start([1]).await;
    let expected = json!([
        {"entity": {"ip": "10.0.0.1"}, "configs": {"connection_creation_rate": "5"}},
        {"entity": {"user": "ann", "client-id": null}, "configs": {"request_percentage": "12.5"}},
    ]);
    assert_eq!(cluster.json("quotas list")["quotas"], expected);
}
