//! How long clients wait when a node fails: `cargo bench --bench stalls [-- TRIALS [PARTITIONS]...]`.
//!
//! Three nodes that are also the controller voters, default settings, replication factor 3, `min.insync.replicas=2`,
//! and a steady load. Each trial has a fresh cluster, and fails if any record is lost, repeated or out of order.

use std::path::Path;
use std::time::Duration;

use abreast::chaos::{Waits, Workload};
use abreast::local::{Layout, LocalCluster, Plan, Signal};
use abreast_client::{Client, NewTopic, NodeId};
use anyhow::{Context, ensure};

const PATIENCE: Duration = Duration::from_secs(120);
const PORT: u16 = 9592;

struct Fault {
    signal: Signal,
    leads: bool,
    is_controller: bool,
}

async fn trial(fault: &Fault, partitions: usize, allowed: &str) -> anyhow::Result<Waits> {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let layout = Layout::open(directory.path(), &Plan { port: Some(PORT), ..Plan::default() })?;
    let mut cluster = LocalCluster::new(layout, Path::new(env!("CARGO_BIN_EXE_abreast")));
    cluster.start_all()?;
    cluster.ready(PATIENCE).await?;
    let client = Client::connect(cluster.layout.bootstrap()).await?;
    let described = client.admin().describe_cluster().await?;
    ensure!(
        described.nodes.iter().all(|node| node.disk_engine.as_deref() == Some(allowed)),
        "the nodes are not using {allowed}"
    );

    let controller = described.controller.context("there is no controller")?;
    let victim = if fault.is_controller { controller } else { NodeId(controller.0 % 3 + 1) };
    let (second, third) = (NodeId(victim.0 % 3 + 1), NodeId((victim.0 + 1) % 3 + 1));
    let replicas = |index: usize| {
        let others = if index.is_multiple_of(2) { [second, third] } else { [third, second] };
        if fault.leads { vec![victim, others[0], others[1]] } else { vec![others[0], others[1], victim] }
    };
    let topic = NewTopic::new("t").assignment((0..partitions).map(replicas).collect()).set("min.insync.replicas", 2);
    client.admin().create_topic(topic).await?;
    let workload = Workload::start(&client, "t").await?;
    workload.progress().await?;
    tokio::time::sleep(Duration::from_millis(fastrand::u64(1500..1600))).await;
    while client.admin().describe_topic("t").await?.partitions.iter().any(|partition| partition.isr.len() < 3) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }

    workload.take_waits();
    cluster.signal(victim, fault.signal);
    // Long enough for every partition to have been written to since.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let (findings, waits) = workload.finish_with_waits(PATIENCE).await?;
    ensure!(findings.is_clean(), "{findings:?}");
    Ok(waits)
}

fn median_and_worst(mut waits: Vec<Duration>) -> String {
    waits.sort();
    format!("{:>6} {:>6}", waits[waits.len() / 2].as_millis(), waits[waits.len() - 1].as_millis())
}

fn main() -> anyhow::Result<()> {
    let numbers: Vec<usize> =
        std::env::args().filter_map(|word| word.parse().ok()).filter(|&number| number > 0).collect();
    let (trials, sizes) = (
        numbers.first().copied().unwrap_or(10),
        numbers.get(1..).filter(|sizes| !sizes.is_empty()).unwrap_or(&[1, 1000]),
    );
    println!(
        "{trials} trials; the longest wait in ms, as median and worst\n{:46} {:>13}  {:>13}",
        "", "for an ack", "for a record"
    );
    let allowed = abreast_storage::disk::run(abreast_storage::disk::Engine::IoUring, async |_, engine| engine.name())?;
    let kinds = [("frozen", Signal::SIGSTOP), ("killed", Signal::SIGKILL)];
    let sudden = [false, true].into_iter().flat_map(|is_controller| [false, true].map(|leads| (leads, is_controller)));
    let faults = sudden
        .flat_map(|(leads, is_controller)| kinds.map(|(word, signal)| (word, Fault { signal, leads, is_controller })));
    let faults: Vec<_> =
        faults.chain([("stopped", Fault { signal: Signal::SIGTERM, leads: true, is_controller: false })]).collect();
    for &partitions in sizes {
        for (word, fault) in &faults {
            let run = |_| {
                tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build()?
                    .block_on(trial(fault, partitions, allowed))
            };
            let (acks, records) = (0..trials)
                .map(run)
                .map(|waits| waits.map(|waits| (waits.ack, waits.record)))
                .collect::<anyhow::Result<_>>()?;
            let (role, also) = (
                if fault.leads { "leader" } else { "follower" },
                if fault.is_controller { " and controller" } else { "" },
            );
            println!(
                "{partitions:5} partitions  {:28} {}  {}",
                format!("{role}{also} {word}"),
                median_and_worst(acks),
                median_and_worst(records)
            );
        }
    }
    Ok(())
}
