//! Health, readiness and metrics. `tests/dashboard/` looks at the dashboard in a browser.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};

use base64::Engine;
use futures_util::TryStreamExt;

use crate::credentials::connect;
use crate::harness::*;

/// The status and the body. A refused connection has status 0.
fn request(mut stream: impl Read + Write, line: &str, headers: &str) -> (u16, String) {
    let mut response = Vec::new();
    let _ = write!(stream, "{line} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n{headers}\r\n")
        .and_then(|()| stream.read_to_end(&mut response));
    let response = String::from_utf8(response).unwrap();
    let Some((head, body)) = response.split_once("\r\n\r\n") else { return (0, response) };
    (head[9..12].parse().unwrap(), body.to_owned())
}

impl Cluster {
    pub fn http(&self, node: u32) -> String {
        self.settings(node).http_address().to_string()
    }

    pub fn get(&self, node: u32, path: &str) -> (u16, String) {
        request(connect(&self.http(node)), &format!("GET {path}"), "")
    }

    /// By name and labels, as they are written.
    pub fn metrics(&self, node: u32) -> BTreeMap<String, f64> {
        let page = self.get(node, "/metrics").1;
        let samples = page
            .split_terminator('\n')
            .filter(|line| !line.starts_with('#'))
            .map(|line| line.rsplit_once(' ').unwrap());
        samples
            .map(|(name, value)| (name.strip_prefix("abreast_").unwrap().to_owned(), value.parse().unwrap()))
            .collect()
    }

    async fn until_metrics(&self, node: u32, expected: &[(&str, f64)]) {
        let look = || {
            let metrics = self.metrics(node);
            expected.iter().map(|&(name, _)| (name, metrics.get(name).copied().unwrap_or(-1.0))).collect::<Vec<_>>()
        };
        eventually(async || holds(look(), |seen| seen == expected)).await;
    }
}

#[tokio::test]
async fn the_metrics_follow_traffic_lag_and_failures() {
    let mut cluster =
        nodes(3).dedicated(1).set(("offsets.topic.num.partitions", "1")).set_on(1, "num.shards", "2").start().await;
    assert_eq!(cluster.http(2), format!("127.0.0.1:{}", cluster.settings(1).listener().port + 11));
    cluster.topic("t", [1, 2, 3], &[("min.insync.replicas", "2")]).await;
    cluster.topic("strict", [1, 3], &[("min.insync.replicas", "2")]).await;
    cluster.topic("lone", [3], &[]).await;
    cluster.write("t", 0..100).await;
    cluster.read("t").await;
    let size = cluster.partition("t").await.size_bytes.unwrap() as f64;
    let traffic = [
        ("client_received_bytes_total", size),
        ("client_sent_bytes_total", size),
        ("replication_sent_bytes_total", 2.0 * size),
    ];
    cluster
        .until_metrics(
            1,
            &[&traffic[..], &[("produced_records_total", 100.0), ("under_replicated_partitions", 0.0)]].concat(),
        )
        .await;
    cluster.until_metrics(2, &[("replication_received_bytes_total", size), ("produced_records_total", 0.0)]).await;
    let metrics = cluster.metrics(1);
    let stages = |part| {
        ["queue", "disk", "followers"]
            .map(|stage| metrics[&format!("produce_stage_seconds_{part}{{stage=\"{stage}\"}}")])
    };
    assert!(metrics["produce_seconds_count"] > 0.0 && stages("count") == [metrics["produce_seconds_count"]; 3]);
    assert!((stages("sum").iter().sum::<f64>() - metrics["produce_seconds_sum"]).abs() < 1e-3);

    cluster.kill([3]);
    cluster.write("t", 100..130).await;
    let unwell = [
        ("under_replicated_partitions", 3.0),
        ("at_min_isr_partitions", 1.0),
        ("under_min_isr_partitions", 2.0),
        ("offline_partitions", 1.0),
        ("isr_shrinks_total{reason=\"fenced\"}", 3.0),
        ("nodes{state=\"silent\"}", 1.0),
    ];
    cluster.until_metrics(4, &unwell).await;
    cluster.until_metrics(1, &[("replica_lag_records{topic=\"t\",replica=\"3\"}", 30.0)]).await;
    cluster.start([3]).await;
    cluster
        .until_metrics(3, &[("isr_expands_total", 2.0), ("leader_elections_total{reason=\"logs_compared\"}", 1.0)])
        .await;

    // The group's coordinator does not lead the topic, and its name tries to end the label and the line.
    let name = "<b>\"} 1\nabreast_ready{a=\"\\";
    cluster.admin.reset_group_offsets(name, vec![("t".into(), 0, Offset(40))]).await.unwrap();
    let coordinator = cluster.admin.describe_group(name).await.unwrap().coordinator.unwrap().0;
    assert_ne!(coordinator, 1);
    let series = r#"group_lag_records{group="<b>\"} 1\nabreast_ready{a=\"\\",topic="t"}"#;
    cluster.until_metrics(coordinator, &[(series, 90.0)]).await;
    assert_eq!(cluster.metrics(coordinator).keys().filter(|it| it.starts_with("ready")).count(), 1);

    cluster.admin.delete_records("t", 0, Some(Offset(100))).await.unwrap();
    cluster.until_metrics(coordinator, &[(series, 30.0), (&series.replace("_lag_", "_expired_"), 60.0)]).await;
    let partition = cluster.admin.describe_group(name).await.unwrap().partitions.remove(0);
    assert_eq!((partition.lag(), partition.expired()), (Some(30), Some(60)));
}

#[tokio::test]
async fn what_cannot_be_known_is_shown_as_unknown() {
    let mut cluster = nodes(2).dedicated(1).set(NO_FENCING).set(("offsets.topic.num.partitions", "1")).start().await;
    cluster.admin.create_topic(NewTopic::new("__consumer_offsets").assignment(vec![ids([1])])).await.unwrap();
    cluster.topic("t", [2], &[]).await;
    cluster.write("t", 0..10).await;
    cluster.admin.reset_group_offsets("g", vec![("t".into(), 0, Offset(4))]).await.unwrap();
    let overview = |cluster: &Cluster, node| -> serde_json::Value {
        serde_json::from_str(&cluster.get(node, "/dashboard/overview?group=g").1).unwrap()
    };
    let lag = r#"group_lag_records{group="g",topic="t"}"#;
    eventually(async || holds(overview(&cluster, 2), |seen| seen["group"]["partitions"][0]["lag"] == 6)).await;

    cluster.pause(2).await;
    assert!(cluster.metrics(1)[lag].is_nan());
    let seen = overview(&cluster, 1);
    assert!(seen["groups"][0]["name"] == "g" && seen["groups"][0]["lag"].is_null(), "{seen}");
    assert_eq!(seen["partitions"][0]["condition"], "unknown");
    assert!(cluster.admin.health().await.unwrap().problems.contains(&"node 2 is silent".into()));
    cluster.resume(2);

    cluster.pause(1).await;
    let seen = overview(&cluster, 2);
    assert!(seen["groups"][0]["name"] == "g" && seen["groups"][0]["state"].is_null(), "{seen}");
    let metrics = cluster.metrics(2);
    assert!(metrics[lag].is_nan() && metrics["silent_coordinators"] == 1.0);
    cluster.resume(1);

    cluster.kill([3]);
    eventually(async || holds(cluster.metrics(1)["offline_partitions"], |count| count.is_nan())).await;
    let status = String::from_utf8(cluster.run("cluster status", b"").stdout).unwrap();
    assert!(status.contains("whose state is unknown") && !status.contains("0 offline"), "{status}");
    let status: serde_json::Value = serde_json::from_slice(&cluster.run("cluster status --json", b"").stdout).unwrap();
    assert!(status["partitions"]["offline"].is_null() && status["nodes"][1]["state"] == "unknown", "{status}");
}

#[tokio::test]
async fn a_node_is_ready_before_its_replicas_are() {
    let mut cluster = nodes(2).dedicated(1).set(NO_FENCING).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.write("t", 0..10).await;
    cluster.stop([2]).await;
    cluster.pause(1).await;
    cluster.nodes.start(NodeId(2)).unwrap();
    eventually(async || std::net::TcpStream::connect(cluster.http(2))).await;
    eventually(async || holds(cluster.get(2, "/ready").0, |&status| status == 200)).await;
    let (status, body) = cluster.get(2, "/ready/replicas");
    assert!(status == 503 && body.contains(r#""replicas":{"in_sync":0,"total":1}"#), "{body}");
    cluster.resume(1);
    eventually(async || holds([2, 3].map(|node| cluster.get(node, "/ready/replicas").0), |all| *all == [200; 2])).await;
}

#[tokio::test]
async fn the_manual_and_the_alerts_name_the_metrics_that_there_are() {
    let cluster = nodes(2)
        .set(("offsets.topic.num.partitions", "1"))
        .set(("group.initial.rebalance.delay.ms", "0"))
        .start()
        .await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(2).replication_factor(2)).await.unwrap();
    cluster.write("t", 0..1).await;
    let mut consumer = cluster.client.consumer("t").group("g").start(Position::Beginning).build().await.unwrap();
    consumer.try_next().await.unwrap();
    let named_in = |text: &str| -> BTreeSet<String> {
        let words =
            text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("abreast_"));
        words
            .map(|word| {
                ["_bucket", "_sum", "_count"].iter().fold(word, |word, end| word.trim_end_matches(end)).to_owned()
            })
            .collect()
    };
    let served = named_in(&(cluster.get(1, "/metrics").1 + &cluster.get(2, "/metrics").1));
    assert_eq!(named_in(include_str!("../../docs/monitoring.md")), served);
    let in_alerts = named_in(include_str!("../../packaging/alerts.yml"));
    // The mirror's tests check its metrics.
    let known = &served | &named_in(include_str!("../../docs/migrating.md"));
    assert!(in_alerts.len() > 5 && in_alerts.is_subset(&known), "{:?}", in_alerts.difference(&known));
}

#[tokio::test]
async fn a_node_with_no_controller_is_up_but_not_ready_and_bad_requests_harm_nothing() {
    let mut cluster = nodes(3).start().await;
    assert_eq!(
        [cluster.get(1, "/ready").0, cluster.get(1, "/").0, cluster.get(1, "/../etc/passwd").0],
        [200, 200, 404]
    );
    assert_eq!(request(connect(&cluster.http(1)), "POST /", "").0, 405);
    assert_eq!(cluster.get(1, "/dashboard/overview?page=99999999999999999999&events=-1&filter=%ff").0, 200);
    assert_ne!(request(connect(&cluster.http(1)), "GET /", &format!("X: {}\r\n", "x".repeat(100_000))).0, 200);
    let idle: Vec<_> = (0..32).map(|_| connect(&cluster.http(1))).collect();
    assert_eq!(cluster.get(1, "/health").0, 0);
    drop(idle);
    eventually(async || holds(cluster.get(1, "/health").0, |&status| status == 200)).await;
    let from = |host: u8| {
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket.bind(&std::net::SocketAddr::from(([127, 0, 0, host], 0)).into()).unwrap();
        socket.connect(&cluster.http(1).parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
        socket
    };
    let _crowd: Vec<_> = (0..160).map(|at| from(2 + at % 5)).collect();
    assert_eq!(cluster.get(1, "/health").0, 200);

    cluster.stop([1, 2, 3]).await;
    cluster.nodes.start(NodeId(1)).unwrap();
    eventually(async || std::net::TcpStream::connect(cluster.http(1))).await;
    eventually(async || holds(cluster.get(1, "/health"), |(status, body)| *status == 200 && body.contains("joining")))
        .await;
    let metrics = cluster.metrics(1);
    assert_eq!((cluster.get(1, "/ready").0, metrics["ready"], metrics.get("offline_partitions")), (503, 0.0, None));
}

#[tokio::test]
async fn with_authentication_only_health_and_readiness_are_open() {
    let cluster = Cluster::with_secrets().await;
    cluster.admin.set_password("watcher", "a:b").await.unwrap();
    cluster.admin.add_acls([Acl::allow("watcher", Operation::Describe, Resource::cluster())]).await.unwrap();
    let statuses = |identity, login: &str| {
        let header = format!("Authorization: Basic {}\r\n", base64::engine::general_purpose::STANDARD.encode(login));
        let get = |path| {
            request(
                cluster.tls(&cluster.http(1), identity),
                &format!("GET {path}"),
                if login.is_empty() { "" } else { &header },
            )
            .0
        };
        ["/health", "/ready", "/metrics", "/", "/dashboard/overview"].map(get)
    };
    let ([watcher, ann], bad) = (["watcher", "ann"].map(|user| cluster.certificate(user)), cluster.bad_certificates());
    assert_eq!([statuses(None, ""), statuses(None, "watcher:wrong")], [[200, 200, 401, 401, 401]; 2]);
    assert_eq!([statuses(Some(&ann), ""), statuses(None, "ann:right")], [[200, 200, 403, 403, 403]; 2]);
    assert_eq!([statuses(Some(&watcher), ""), statuses(None, "watcher:a:b")], [[200; 5]; 2]);
    assert_eq!([statuses(Some(&bad[0].1), ""), statuses(Some(&bad[1].1), "")], [[0; 5]; 2]);
    let in_the_clear = ["/health", "/metrics"].map(|path| cluster.get(1, path));
    assert!(in_the_clear.iter().all(|(status, body)| *status == 400 && body.contains("https://")), "{in_the_clear:?}");
}

#[tokio::test]
async fn a_node_that_cannot_know_who_was_removed_trusts_no_other() {
    let mut cluster = nodes(3).secure().start().await;
    let files = [&cluster.settings(2).certificate, &cluster.settings(2).key];
    let [certificate, key] = files.map(|path| std::fs::read_to_string(path).unwrap());
    let pem = crate::credentials::Pem::from(certificate + &key);
    let status = |cluster: &Cluster| request(cluster.tls(&cluster.http(1), Some(&pem)), "GET /metrics", "").0;
    assert_eq!(status(&cluster), 200);
    cluster.stop([1, 2, 3]).await;
    cluster.nodes.start(NodeId(1)).unwrap();
    eventually(async || std::net::TcpStream::connect(cluster.http(1))).await;
    assert_eq!(status(&cluster), 503);
}
