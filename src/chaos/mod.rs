//! Produces and consumes on a real cluster while faults are injected, and then checks that the cluster kept its
//! guarantees.

mod faults;
mod history;
mod transfers;
mod workload;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use abreast_client::{Client, NewTopic, NodeId, TRANSACTIONS_TOPIC, TopicChange, Transport};
use abreast_config::ReplicationTransport;
use anyhow::{Context, ensure};
pub use faults::Fault;
pub use history::{History, HistoryReport};
pub use transfers::{TransferReport, Transfers};
pub use workload::{MaxLatencies, Workload};

use crate::local::LocalCluster;

const TOPIC: &str = "chaos";
const ACCOUNTS_TOPIC: &str = "chaos-accounts";
const PARTITIONS: u32 = 3;
/// How long the cluster may take to start, to answer a request, or to recover from a fault.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(120);

/// The settings of one chaos run.
pub struct ChaosOptions {
    pub duration: Duration,
    pub seed: u64,
    /// Sets `flush.messages=1` on every topic. The cluster must then also survive a power cut of all nodes at once.
    pub sync: bool,
}

/// The result of a chaos run that reached its end.
pub struct ChaosReport {
    /// How many times each kind of fault took effect.
    pub faults: BTreeMap<Fault, u32>,
    /// The unsynced bytes that the simulated power cuts discarded.
    pub discarded_bytes: u64,
    /// How many times a replica left an ISR, by the reason that the controller gave.
    pub isr_departures: BTreeMap<String, u32>,
    pub records: HistoryReport,
    pub transfers: TransferReport,
}

impl ChaosReport {
    pub fn has_passed(&self) -> bool {
        self.records.is_clean() && self.transfers.is_clean()
    }
}

/// Starts the cluster's nodes and injects faults. The run continues past its duration until each kind of fault has
/// taken effect. `log` is called with one line for each fault.
pub async fn run(
    cluster: &mut LocalCluster,
    options: &ChaosOptions,
    log: impl Fn(String),
) -> anyhow::Result<ChaosReport> {
    for node in cluster.layout.node_ids() {
        cluster.layout.set(node, &[("broker.rack".into(), format!("rack-{node}"))])?;
    }
    cluster.track_syncs();
    cluster.start_all()?;
    cluster.ready(RECOVERY_TIMEOUT).await?;
    // The client uses the same transport as the nodes.
    let uses_tcp =
        cluster.layout.settings(NodeId(1)).is_some_and(|it| it.replication_transport == ReplicationTransport::Tcp);
    let client = Client::builder(cluster.layout.bootstrap()).request_timeout(RECOVERY_TIMEOUT);
    let client = client.transport(if uses_tcp { Transport::Tcp } else { Transport::Quic }).connect().await?;
    for name in [TOPIC, ACCOUNTS_TOPIC] {
        let topic = NewTopic::new(name).partitions(PARTITIONS).replication_factor(3);
        client.admin().create_topic(topic.set("min.insync.replicas", 2).set("segment.bytes", 1 << 20)).await?;
    }
    client.admin().create_topic(NewTopic::new(TRANSACTIONS_TOPIC).partitions(PARTITIONS).replication_factor(3)).await?;
    for name in [TOPIC, ACCOUNTS_TOPIC, TRANSACTIONS_TOPIC].into_iter().filter(|_| options.sync) {
        client.admin().alter_topic(name, TopicChange::new().set("flush.messages", 1)).await?;
    }
    let workload = Workload::start(&client, TOPIC).await?;
    let mut transfers = Transfers::start(&client, ACCOUNTS_TOPIC, workload::CONSUMER_RACK).await?;

    let started = Instant::now();
    let mut random = fastrand::Rng::with_seed(options.seed);
    let mut fault_counts: BTreeMap<Fault, u32> = Fault::tolerated(options.sync).map(|fault| (fault, 0)).collect();
    let mut round = Vec::new();
    let mut discarded_bytes = 0;
    let mut isr_departures = BTreeMap::new();
    let mut next_event = 0;
    loop {
        if round.is_empty() || started.elapsed() >= options.duration {
            round = fault_counts
                .iter()
                .filter(|&(_, &count)| count == 0 || started.elapsed() < options.duration)
                .map(|(&fault, _)| fault)
                .collect();
            random.shuffle(&mut round);
        }
        let Some(fault) = round.pop() else { break };
        ensure!(started.elapsed() < options.duration + 5 * RECOVERY_TIMEOUT, "a {fault} never took effect");
        tokio::time::sleep(Duration::from_millis(random.u64(100..1200))).await;
        let injected_at = started.elapsed();
        let controller = client.admin().active_controller().await?;
        let injected = fault.inject(cluster, controller, &mut random).await?;
        let fault_ended = Instant::now();
        let recovery = async {
            recover(cluster, &client).await?;
            workload.progress().await?;
            transfers.progress().await
        };
        let recovered = tokio::time::timeout(RECOVERY_TIMEOUT, recovery)
            .await
            .unwrap_or_else(|_| Err(anyhow::anyhow!("recovery took longer than {RECOVERY_TIMEOUT:?}")));
        recovered.with_context(|| format!("the cluster did not recover after {}", injected.description))?;
        let time = injected_at.as_secs_f64();
        let recovery_time = fault_ended.elapsed().as_secs_f64();
        log(format!(
            "{time:6.1} s  {}; recovered {recovery_time:.1} s after the restart, {} records acked",
            injected.description,
            workload.acked()
        ));
        // A power cut counts only if it discarded something. The exception is `flush.messages=1`, under which there is
        // seldom anything to discard.
        *fault_counts.entry(fault).or_default() +=
            u32::from(fault != Fault::PowerCut || injected.discarded_bytes > 0 || options.sync);
        discarded_bytes += injected.discarded_bytes;
        let page = client.admin().events(Some(TOPIC), next_event, Duration::ZERO).await?;
        for event in page.events.into_iter().filter(|event| event.kind == "isr_leave") {
            *isr_departures.entry(event.reason).or_default() += 1;
        }
        next_event = page.next;
    }

    let records = workload.finish(RECOVERY_TIMEOUT).await?;
    let transfers = transfers.finish(RECOVERY_TIMEOUT).await?;
    for name in [TOPIC, ACCOUNTS_TOPIC] {
        let partitions = client.admin().verify_topic(name).await?;
        ensure!(partitions.iter().all(|partition| partition.is_sound()), "the replicas differ: {partitions:?}");
    }
    Ok(ChaosReport { faults: fault_counts, discarded_bytes, isr_departures, records, transfers })
}

/// Restarts the stopped nodes, and waits until every replica and voter has caught up. Otherwise the next fault could
/// destroy more copies than the cluster is guaranteed to survive.
async fn recover(cluster: &mut LocalCluster, client: &Client) -> anyhow::Result<()> {
    let running = cluster.running();
    cluster
        .layout
        .node_ids()
        .into_iter()
        .filter(|node| !running.contains(node))
        .try_for_each(|node| cluster.start(node))?;
    loop {
        cluster.ready(RECOVERY_TIMEOUT).await?;
        let nodes = client.admin().describe_cluster().await?.nodes;
        let topics = client.admin().describe_topics().await?;
        let mut partitions = topics.iter().flat_map(|topic| &topic.partitions);
        let all_caught_up = nodes.iter().all(|node| node.active && node.voting != Some(false));
        if all_caught_up && partitions.all(|partition| partition.isr == partition.replicas) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
