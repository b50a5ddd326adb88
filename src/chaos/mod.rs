//! Writing and reading on a real cluster while it is hurt, and then checking that it kept its promise.

mod faults;
mod history;
mod workload;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use abreast_client::{Client, NewTopic};
use anyhow::{Context, ensure};
pub use faults::Fault;
pub use history::{Findings, History};
pub use workload::{Waits, Workload};

use crate::local::LocalCluster;

const TOPIC: &str = "chaos";
const PARTITIONS: u32 = 3;
/// How long anything may take to come right again.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Options {
    pub duration: Duration,
    pub seed: u64,
    /// Use `flush.messages=1`, which lets every node lose power at once.
    pub sync: bool,
}

pub struct Outcome {
    pub faults: BTreeMap<Fault, u32>,
    pub discarded_bytes: u64,
    /// How many times a replica left an ISR, by the reason that the controller gave.
    pub departures: BTreeMap<String, u32>,
    pub findings: Findings,
}

/// Starts the cluster's nodes, and goes on past the duration until each kind of fault has fired. `tell` hears of each.
pub async fn run(cluster: &mut LocalCluster, options: &Options, tell: impl Fn(String)) -> anyhow::Result<Outcome> {
    for node in cluster.layout.node_ids() {
        cluster.layout.set(node, &[("broker.rack".into(), format!("rack-{node}"))])?;
    }
    cluster.track_syncs();
    cluster.start_all()?;
    cluster.ready(PATIENCE).await?;
    let client = Client::builder(cluster.layout.bootstrap()).request_timeout(PATIENCE).connect().await?;
    let topic = NewTopic::new(TOPIC)
        .partitions(PARTITIONS)
        .replication_factor(3)
        .set("min.insync.replicas", 2)
        .set("segment.bytes", 1 << 20);
    client.admin().create_topic(if options.sync { topic.set("flush.messages", 1) } else { topic }).await?;
    let workload = Workload::start(&client, TOPIC).await?;

    let (began, mut random) = (Instant::now(), fastrand::Rng::with_seed(options.seed));
    let mut fired: BTreeMap<Fault, u32> = Fault::within_promise(options.sync).map(|fault| (fault, 0)).collect();
    let (mut round, mut discarded_bytes, mut departures, mut next_event) = (Vec::new(), 0, BTreeMap::new(), 0);
    loop {
        if round.is_empty() || began.elapsed() >= options.duration {
            round = fired
                .iter()
                .filter(|&(_, &count)| count == 0 || began.elapsed() < options.duration)
                .map(|(&fault, _)| fault)
                .collect();
            random.shuffle(&mut round);
        }
        let Some(fault) = round.pop() else { break };
        ensure!(began.elapsed() < options.duration + 5 * PATIENCE, "a {fault} never took effect");
        tokio::time::sleep(Duration::from_millis(random.u64(100..1200))).await;
        let (at, done) = (began.elapsed(), fault.inflict(cluster, &mut random).await?);
        let hurt_until = Instant::now();
        let healing = async {
            heal(cluster, &client).await?;
            workload.progress().await
        };
        let healed = tokio::time::timeout(PATIENCE, healing)
            .await
            .unwrap_or_else(|_| Err(anyhow::anyhow!("it took over {PATIENCE:?}")));
        healed.with_context(|| format!("the cluster did not recover after {}", done.words))?;
        let (time, recovery) = (at.as_secs_f64(), hurt_until.elapsed().as_secs_f64());
        tell(format!(
            "{time:6.1} s  {}; whole again {recovery:.1} s after the restart, {} records acked",
            done.words,
            workload.acked()
        ));
        // Under flush.messages=1 there is seldom anything to discard.
        *fired.entry(fault).or_default() +=
            u32::from(fault != Fault::PowerCut || done.discarded_bytes > 0 || options.sync);
        discarded_bytes += done.discarded_bytes;
        let page = client.admin().events(Some(TOPIC), next_event, Duration::ZERO).await?;
        for event in page.events.into_iter().filter(|event| event.kind == "isr_leave") {
            *departures.entry(event.reason).or_default() += 1;
        }
        next_event = page.next;
    }

    let findings = workload.finish(PATIENCE).await?;
    let partitions = client.admin().verify_topic(TOPIC).await?;
    ensure!(partitions.iter().all(|partition| partition.is_sound()), "the replicas differ: {partitions:?}");
    Ok(Outcome { faults: fired, discarded_bytes, departures, findings })
}

/// Brings every node back, and waits until whatever was lost has been refilled, so that the next fault is again
/// within the promise.
async fn heal(cluster: &mut LocalCluster, client: &Client) -> anyhow::Result<()> {
    let running = cluster.running();
    cluster
        .layout
        .node_ids()
        .into_iter()
        .filter(|node| !running.contains(node))
        .try_for_each(|node| cluster.start(node))?;
    loop {
        cluster.ready(PATIENCE).await?;
        let (nodes, topic) =
            (client.admin().describe_cluster().await?.nodes, client.admin().describe_topic(TOPIC).await?);
        let refilled = nodes.iter().all(|node| node.active && node.voting != Some(false));
        if refilled && topic.partitions.iter().all(|partition| partition.isr == partition.replicas) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
