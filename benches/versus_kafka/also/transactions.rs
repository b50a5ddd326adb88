//! Transactions through Kafka's Java client, on both systems.

use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::Value;

use crate::cluster::{Cluster, Native, Shape, System, Topic};
use crate::load::Client;
use crate::network::Network;
use crate::rig::Rig;
use crate::{host, warm};

const GROUP: &str = "transactions";
/// Eight producers, each with one transaction of two records at a time.
const SMALL: &str = "--producers 8 --records 2";
/// A backlog of 400 MB, of which a tenth is aborted.
const BACKLOG: &str = "--producers 4 --records 100 --transactions 1000 --abort-every 10";
const BACKLOG_RECORDS: u32 = 360_000;
/// Kafka is warm once two periods in a row are no faster than this share of the best before them.
const LEVEL: f64 = 1.05;
const IDS: u32 = 100_000;

/// One system's cluster, with the topic for small transactions.
struct Scene<'a> {
    rig: &'a Rig<'a>,
    cluster: Box<dyn Cluster + 'a>,
}

fn figure(answer: &Value, name: &str) -> anyhow::Result<f64> {
    answer[name].as_f64().with_context(|| format!("the generator reported no {name}"))
}

pub fn run<'a>(rig: &'a Rig<'a>) -> anyhow::Result<()> {
    rig.use_network(Network::Mtu(1500))?;
    let mut systems = rig.options.systems().into_iter().filter(|&system| system != System::KafkaTls);
    let outcome = systems.try_for_each(|system| {
        rig.attempt(format!("{GROUP} on {}", system.name()), || Scene { rig, cluster: rig.found(system)? }.run())
    });
    outcome.and(rig.use_network(Network::Loopback))
}

impl Scene<'_> {
    fn words(&self, line: &str) -> Vec<String> {
        line.split(' ').map(String::from).chain(self.cluster.connection(Client::Java)).collect()
    }

    fn ask(&self, line: &str) -> anyhow::Result<Value> {
        self.rig.tools.ask(Client::Java, &self.words(line))
    }

    fn record(&self, name: &str, value: f64, unit: &str) -> anyhow::Result<()> {
        self.rig.record([GROUP, name, self.cluster.system().name()], value, unit)
    }

    fn node_cpu(&self) -> anyhow::Result<f64> {
        self.cluster.pids().into_iter().map(host::cpu_seconds).sum()
    }

    /// Transactions a second, the p99 of a commit in ms, and the nodes' CPU for a transaction in ms.
    fn small_transactions(&self, seconds: u32) -> anyhow::Result<[f64; 3]> {
        let before = self.node_cpu()?;
        let answer = self.ask(&format!("transact --topic t {SMALL} --seconds {seconds}"))?;
        let committed = figure(&answer, "committed")?;
        let cpu = 1000.0 * (self.node_cpu()? - before) / committed;
        Ok([committed / figure(&answer, "seconds")?, figure(&answer, "commit_p99_ms")?, cpu])
    }

    /// The client's JVM needs this on either system.
    fn warm_up(&self) -> anyhow::Result<()> {
        let (start, mut best, mut level_periods) = (Instant::now(), 0.0_f64, 0);
        while level_periods < 2 && start.elapsed() < self.rig.options.longest_warm_up() {
            let [rate, _, cpu] = self.small_transactions(15)?;
            self.rig.say(&format!(
                "warming {}: {rate:.0} transactions a second, {cpu:.2} ms of CPU each",
                self.cluster.system().name()
            ));
            level_periods = if rate <= LEVEL * best { level_periods + 1 } else { 0 };
            best = best.max(rate);
        }
        warm::await_quiet(&self.cluster.pids())
    }

    fn run(&self) -> anyhow::Result<()> {
        let runs = self.rig.options.runs();
        self.cluster.launch(&Topic::usual())?;
        self.cluster.tune_for_cpu()?;
        self.warm_up()?;
        for _ in 0..runs {
            let [rate, p99, cpu] = self.small_transactions(self.rig.options.seconds)?;
            self.record("small transactions", rate, "a second")?;
            self.record("commit p99", p99, "ms")?;
            self.record("nodes' CPU for one", cpu, "ms")?;
        }
        self.read_committed(runs)?;
        (0..runs).try_for_each(|_| self.kill_coordinator())
    }

    /// The first two readings only warm the code up.
    fn read_committed(&self, runs: u32) -> anyhow::Result<()> {
        self.cluster.create(&Topic { name: "backlog".into(), ..Topic::usual() })?;
        self.cluster.await_replicas("backlog")?;
        self.ask(&format!("transact --topic backlog {BACKLOG}"))?;
        host::settle(self.cluster.directory())?;
        for run in 0..runs + 2 {
            let answer = self.ask(&format!("read-committed --topic backlog --records {BACKLOG_RECORDS}"))?;
            if run >= 2 {
                self.record("read_committed", figure(&answer, "bytes")? / figure(&answer, "seconds")? / 1e6, "MB/s")?;
            }
        }
        self.cluster.delete("backlog")
    }

    fn kill_coordinator(&self) -> anyhow::Result<()> {
        let node = figure(&self.ask("coordinator")?, "node")? as u32;
        let running = self.rig.tools.begin(Client::Java, &self.words("transact --topic t --records 2 --seconds 4"))?;
        std::thread::sleep(Duration::from_secs(2));
        self.cluster.kill_node(node)?;
        let longest = figure(&running.answer(Duration::ZERO, || Ok(()))?, "longest_ms")?;
        self.record("coordinator killed", longest, "ms")?;
        self.cluster.start_node(node)?;
        ["t", "__transaction_state"].into_iter().try_for_each(|topic| self.cluster.await_replicas(topic))
    }
}

/// How much a node's memory grows with the transactional ids that it coordinates. One node has them all.
pub fn many_ids(rig: &Rig) -> anyhow::Result<()> {
    let cluster = Native::running(rig, &Shape { nodes: 1, ..Shape::default() })?;
    let create = |ids: std::ops::Range<u32>| {
        cluster.with_client(async |client| {
            let producers = ids.map(|id| client.producer().build_transactional(format!("application-{id}")));
            futures_util::stream::iter(producers).buffer_unordered(200).map_ok(drop).try_collect::<()>().await
        })
    };
    create(0..1000)?;
    let before = host::resident_mib(cluster.pids()[0])?;
    create(1000..1000 + IDS)?;
    rig.record(
        ["transactional_ids", "growth of memory", "100,000 ids"],
        host::resident_mib(cluster.pids()[0])? - before,
        "MiB",
    )
}
