//! Long runs under `abreast bench`, judged by what the controller did meanwhile.

use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use abreast_client::{Event, NewTopic};
use anyhow::{Context, ensure};

use crate::cluster::{Cluster, PROGRAM, others};
use crate::line::{HOST, INSIDE, Line, ip};
use crate::neighbours::Neighbours;

#[derive(clap::Parser)]
pub struct FlatOutOptions {
    #[arg(long, default_value_t = 600)]
    seconds: u32,
    /// Delay every packet by 20 ms. Needs unshare and ip
    #[arg(long)]
    delayed: bool,
    /// Delay every packet by 20 ms and drop 1% of them. Needs unshare and ip
    #[arg(long)]
    lossy: bool,
    /// Run this many busy threads for each core
    #[arg(long, default_value_t = 0)]
    busy_threads: usize,
    /// Hold each node to this share of one core, such as 0.1
    #[arg(long)]
    cpu_quota: Option<f64>,
    /// For `abreast bench`
    #[arg(last = true)]
    options: Vec<String>,
}

/// Starts this program again in new user and network namespaces, unless it is there already.
fn enter_namespace() -> anyhow::Result<()> {
    if std::env::var_os(INSIDE).is_none() {
        let mut again = Command::new("unshare");
        again.args(["--map-root-user", "--net"]).arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
        return Err(again.env(INSIDE, "1").exec()).context("cannot run unshare");
    }
    ip("link set lo up")
}

impl Cluster {
    async fn load(&self, options: &str) -> anyhow::Result<serde_json::Value> {
        self.load_on("t", options).await
    }

    /// The JSON result of a load.
    pub async fn load_on(&self, topic: &str, options: &str) -> anyhow::Result<serde_json::Value> {
        let mut command = Command::new(&*PROGRAM);
        command.args(["bench", "--topic", topic, "--json", "--timeout-ms", "600000"]).args(options.split_whitespace());
        command.args(["--bootstrap-server", &self.nodes.layout.bootstrap()]).stderr(Stdio::inherit());
        command.envs(self.nodes.layout.ca_file().map(|path| ("ABREAST_CA_FILE", path)));
        let output = tokio::task::spawn_blocking(move || command.output()).await??;
        ensure!(output.status.success(), "the load failed");
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    async fn next_event(&self) -> anyhow::Result<u64> {
        Ok(self.client.admin().events(None, 0, Duration::ZERO).await?.next)
    }

    async fn events_from(&self, first: u64) -> anyhow::Result<Vec<Event>> {
        Ok(self.client.admin().events(None, first, Duration::ZERO).await?.events)
    }
}

/// One line for each change: all the partitions that it moved share its time and its cause.
fn changes<'a>(events: &'a [Event], kinds: &[&str]) -> Vec<&'a str> {
    let mut changes: Vec<_> = events.iter().filter(|event| kinds.contains(&event.kind.as_str())).collect();
    changes.dedup_by_key(|event| (event.time, event.node));
    changes.into_iter().map(|event| event.text.as_str()).collect()
}

pub async fn late_follower() -> anyhow::Result<()> {
    const LOAD: &str = "e2e --rate 5000 --warmup 0 --duration";
    enter_namespace()?;
    let (line, cluster) = (Line::open(Duration::from_secs(1), 0.0)?, Cluster::start(&[]).await?);
    let late = others(cluster.controller)[0];
    let [first, second] = others(late);
    let topic = NewTopic::new("t").assignment(vec![vec![first, second, late], vec![second, first, late]]);
    cluster.client.admin().create_topic(topic.set("min.insync.replicas", 2)).await?;
    cluster.load(&format!("{LOAD} 2")).await?;

    let (first_event, healthy) = (cluster.next_event().await?, cluster.load(&format!("{LOAD} 20")).await?);
    [first, second].into_iter().try_for_each(|leader| line.divert_replication(&cluster.nodes, leader, late))?;
    let (onset, after) = (cluster.load(&format!("{LOAD} 2")).await?, cluster.load(&format!("{LOAD} 20")).await?);
    for (name, result) in [("healthy", &healthy), ("the first 2 s late", &onset), ("the next 20 s", &after)] {
        let latency = &result["latency_ms"];
        println!("{name:20} p50 {} ms, p99 {} ms, longest {} ms", latency["p50"], latency["p99"], latency["max"]);
    }
    let events = cluster.events_from(first_event).await?;
    changes(&events, &["isr_leave", "isr_join", "leader"]).iter().for_each(|change| println!("{change}"));
    Ok(())
}

pub async fn flat_out(options: FlatOutOptions) -> anyhow::Result<()> {
    let FlatOutOptions { seconds, delayed, lossy, busy_threads, cpu_quota, options } = options;
    let open_line = || Line::open(Duration::from_millis(20), if lossy { 0.01 } else { 0.0 });
    let line = (delayed || lossy).then(|| enter_namespace().and_then(|()| open_line())).transpose()?;
    line.iter().try_for_each(|line| line.divert("dport 1-65534"))?;
    let host = if line.is_some() { HOST } else { Ipv4Addr::LOCALHOST };
    // Retention is all that is not at its default, so that the disk does not fill.
    let cluster = Cluster::start_at(host, &[("log.retention.check.interval.ms", "1000")]).await?;
    let topic = NewTopic::new("t").partitions(12).replication_factor(3).set("min.insync.replicas", 2);
    cluster.client.admin().create_topic(topic.set("segment.bytes", 64 << 20).set("retention.bytes", 64 << 20)).await?;

    let first_event = cluster.next_event().await?;
    let mut neighbours = Neighbours::default();
    neighbours.keep_cores_busy(busy_threads);
    cpu_quota.iter().try_for_each(|&share| neighbours.limit_nodes(&cluster.nodes, share))?;
    let result = cluster.load(&format!("produce --duration {seconds} {}", options.join(" "))).await?;
    drop(neighbours);
    let events = cluster.events_from(first_event).await?;
    let (evictions, elections) = (changes(&events, &["isr_leave"]), changes(&events, &["leader", "controller"]));
    evictions.iter().chain(&elections).for_each(|change| println!("{change}"));
    let speed = result["mb_per_second"].as_f64().context("the load gave no speed")?;
    println!("{seconds} s at {speed:.1} MB/s: {} evictions, {} elections", evictions.len(), elections.len());
    println!("latency in ms: {}", result["latency_ms"]);
    Ok(())
}
