//! The longest wait for an ack, and for a consumer's next record, when a node fails under a steady load. Each trial
//! has a fresh cluster, and fails if any record is lost, repeated or out of order.

use std::time::Duration;

use abreast::block_on;
use abreast::chaos::{MaxLatencies, Workload};
use abreast::local::Signal;
use abreast_client::NewTopic;
use anyhow::ensure;

use crate::cluster::{Cluster, PATIENCE, others};

#[derive(clap::Parser)]
pub struct Options {
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    trials: u16,
    #[arg(long, value_delimiter = ',', default_value = "1,1000")]
    partitions: Vec<usize>,
    /// Only the faults whose names contain this
    #[arg(long, default_value = "")]
    only: String,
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

async fn trial(fault: &Fault, partitions: usize) -> anyhow::Result<MaxLatencies> {
    let cluster = Cluster::start(&[]).await?;
    let admin = cluster.client.admin();
    let victim = if fault.is_controller { cluster.controller } else { others(cluster.controller)[0] };
    let replicas = |index: usize| {
        let mut replicas = others(victim).to_vec();
        replicas.rotate_left(index % 2);
        replicas.insert(if fault.leads { 0 } else { 2 }, victim);
        replicas
    };
    let topic = NewTopic::new("t").assignment((0..partitions).map(replicas).collect()).set("min.insync.replicas", 2);
    admin.create_topic(topic).await?;

    let workload = Workload::start(&cluster.client, "t").await?;
    workload.progress().await?;
    tokio::time::sleep(Duration::from_millis(fastrand::u64(1500..1600))).await;
    while admin.describe_topic("t").await?.partitions.iter().any(|partition| partition.isr.len() < 3) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    ensure!(admin.active_controller().await? == Some(cluster.controller), "the controller moved before the fault");
    workload.take_latencies();
    cluster.nodes.signal(victim, fault.signal);
    // Long enough for every partition to have been written to since.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let (findings, waits) = workload.finish_with_latencies(PATIENCE).await?;
    ensure!(findings.is_clean(), "{findings:?}");
    Ok(waits)
}

fn median_and_worst(waits: impl Iterator<Item = Duration>) -> String {
    let mut waits: Vec<_> = waits.collect();
    waits.sort();
    let median = (waits[(waits.len() - 1) / 2] + waits[waits.len() / 2]) / 2;
    format!("{:>6} {:>6}", median.as_millis(), waits[waits.len() - 1].as_millis())
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    println!("{} trials; the longest wait in ms, as median and worst", options.trials);
    println!("{:48} {:>13}  {:>13}", "", "for an ack", "for a record");
    for &partitions in &options.partitions {
        for fault in FAULTS.iter().filter(|fault| fault.name.contains(&options.only)) {
            let trials = (0..options.trials).map(|_| block_on(trial(fault, partitions)));
            let trials = trials.collect::<anyhow::Result<Vec<_>>>()?;
            let acks = median_and_worst(trials.iter().map(|waits| waits.ack));
            let records = median_and_worst(trials.iter().map(|waits| waits.record));
            println!("{partitions:5} partitions  {:30} {acks}  {records}", fault.name);
        }
    }
    Ok(())
}
