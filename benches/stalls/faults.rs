//! The longest wait for an ack, and for a consumer's next record, when a node fails under a steady load. Each trial
//! has a fresh cluster. With the native client it fails if any record is lost, repeated or out of order, and with
//! Kafka's clients if any is not acked.

use std::time::{Duration, Instant};

use abreast::block_on;
use abreast::chaos::{MaxLatencies, Workload};
use abreast::local::Signal;
use abreast_client::NewTopic;
use anyhow::{Context, ensure};
use tokio::time::sleep;

use crate::cluster::{Cluster, PATIENCE, others};
use crate::kafka_clients::{self, Client, KafkaLoad, WARM_UP};
use crate::neighbours::Neighbours;

#[derive(clap::Parser)]
pub struct Options {
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    trials: u16,
    #[arg(long, value_delimiter = ',', default_value = "1,1000")]
    partitions: Vec<usize>,
    /// Only the faults whose names contain this
    #[arg(long, default_value = "")]
    only: String,
    /// Kafka's clients need Java, a C compiler and a download, as in versus_kafka
    #[arg(long, value_delimiter = ',', default_value = "native")]
    clients: Vec<Client>,
    /// Kafka's clients otherwise get two more partitions, led by the other nodes, so that they are connected to all three
    #[arg(long)]
    one_leader: bool,
    /// Keep the disk's write queue full from another thread
    #[arg(long)]
    busy_disk: bool,
}

struct Fault {
    name: &'static str,
    signal: Signal,
    leads: bool,
    is_controller: bool,
}

const FAULTS: [Fault; 9] = [
    Fault { name: "follower frozen", signal: Signal::SIGSTOP, leads: false, is_controller: false },
    Fault { name: "follower killed", signal: Signal::SIGKILL, leads: false, is_controller: false },
    Fault { name: "leader frozen", signal: Signal::SIGSTOP, leads: true, is_controller: false },
    Fault { name: "leader killed", signal: Signal::SIGKILL, leads: true, is_controller: false },
    Fault { name: "follower and controller frozen", signal: Signal::SIGSTOP, leads: false, is_controller: true },
    Fault { name: "follower and controller killed", signal: Signal::SIGKILL, leads: false, is_controller: true },
    Fault { name: "leader and controller frozen", signal: Signal::SIGSTOP, leads: true, is_controller: true },
    Fault { name: "leader and controller killed", signal: Signal::SIGKILL, leads: true, is_controller: true },
    Fault { name: "leader stopped", signal: Signal::SIGTERM, leads: true, is_controller: false },
];

/// With Kafka's clients, only the wait for an ack is measured.
async fn trial(fault: &Fault, partitions: usize, client: Client, options: &Options) -> anyhow::Result<MaxLatencies> {
    let cluster = Cluster::start(&[]).await?;
    let admin = cluster.client.admin();
    let victim = if fault.is_controller { cluster.controller } else { others(cluster.controller)[0] };
    let replicas = |index: usize| {
        let mut replicas = others(victim).to_vec();
        replicas.rotate_left(index % 2);
        replicas.insert(if fault.leads { 0 } else { 2 }, victim);
        replicas
    };
    let mut assignment: Vec<_> = (0..partitions).map(replicas).collect();
    if client != Client::Native && !options.one_leader {
        assignment.extend(others(victim).map(|leader| [&[leader][..], &others(leader)].concat()));
    }
    let topic = NewTopic::new("t").assignment(assignment).set("min.insync.replicas", 2);
    admin.create_topic(topic).await?;

    let workload = Workload::start(&cluster.client, "t").await?;
    workload.progress().await?;
    let mut neighbours = Neighbours::default();
    let mut inject = async |lead_time: Duration| {
        if options.busy_disk {
            neighbours.fill_write_queue()?;
        }
        sleep(lead_time + Duration::from_millis(fastrand::u64(..100))).await;
        while admin.describe_topic("t").await?.partitions.iter().any(|partition| partition.isr.len() < 3) {
            sleep(Duration::from_millis(100)).await;
        }
        ensure!(admin.active_controller().await? == Some(cluster.controller), "the controller moved before the fault");
        cluster.nodes.signal(victim, fault.signal);
        Ok(())
    };
    if client == Client::Native {
        // The first writes make the logs' files, and the first syncs sync their directories.
        sleep(Duration::from_millis(partitions as u64)).await;
        inject(Duration::from_millis(1500)).await?;
        workload.take_latencies();
        // Long enough for every partition to have been written to since.
        sleep(Duration::from_millis(1000.max(partitions as u64 / 2))).await;
        let (findings, waits) = workload.finish_with_latencies(PATIENCE).await?;
        ensure!(findings.is_clean(), "{findings:?}");
        return Ok(waits);
    }
    workload.finish(PATIENCE).await?;
    let written = async || {
        let partitions = admin.describe_topic("t").await?.partitions;
        anyhow::Ok(partitions.iter().filter_map(|partition| Some(partition.high_watermark?.0)).sum::<u64>())
    };
    let before = written().await?;
    let duration = Duration::from_secs(2 + partitions as u64 / 1000);
    let load = KafkaLoad::start(client, &cluster.nodes.layout.bootstrap(), duration)?;
    let began = tokio::time::timeout(PATIENCE, async {
        while written().await? == before {
            sleep(Duration::from_millis(20)).await;
        }
        anyhow::Ok(Instant::now())
    });
    let began = began.await.context("the load did not begin")??;
    inject(WARM_UP).await?;
    ensure!(began.elapsed() + Duration::from_secs(1) < WARM_UP + duration, "the fault came too late for the load");
    Ok(MaxLatencies { ack: load.finish().await?, record: Duration::ZERO })
}

fn median_and_worst(waits: impl Iterator<Item = Duration>) -> String {
    let mut waits: Vec<_> = waits.collect();
    waits.sort();
    let median = (waits[(waits.len() - 1) / 2] + waits[waits.len() / 2]) / 2;
    format!("{:>6} {:>6}", median.as_millis(), waits[waits.len() - 1].as_millis())
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    if options.clients != [Client::Native] {
        kafka_clients::build()?;
    }
    println!("{} trials; the longest wait in ms, as median and worst", options.trials);
    println!("{:59} {:>13}  {:>13}", "", "for an ack", "for a record");
    for (&partitions, &client) in options.partitions.iter().flat_map(|n| options.clients.iter().map(move |c| (n, c))) {
        for fault in FAULTS.iter().filter(|fault| fault.name.contains(&options.only)) {
            let trials = (0..options.trials).map(|_| block_on(trial(fault, partitions, client, options)));
            let trials = trials.collect::<anyhow::Result<Vec<_>>>()?;
            let acks = median_and_worst(trials.iter().map(|waits| waits.ack));
            let records = (client == Client::Native).then(|| median_and_worst(trials.iter().map(|waits| waits.record)));
            let name = format!("{client:?}");
            println!("{partitions:5} partitions  {name:10} {:30} {acks}  {}", fault.name, records.unwrap_or_default());
        }
    }
    Ok(())
}
