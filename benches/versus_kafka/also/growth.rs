//! Whether cost grows faster than the work, with partitions, connections, the log and shards.

use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::cluster::{Cluster, Native, Shape, Topic};
use crate::host;
use crate::load::{Batching, Client, Load};
use crate::rig::Rig;
use crate::tables::number;
use crate::trial::{Measured, Trial};

/// Each case has a cluster of its own, so that its memory is its own.
fn case<T>(
    rig: &Rig,
    [group, case]: [&str; 2],
    (shape, partitions): (Shape, u32),
    mut measure: impl FnMut(&Native, &Trial) -> anyhow::Result<T>,
    record: impl FnOnce(T) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    rig.attempt(format!("{group}, {case}"), || {
        let (cluster, topic) = (Native::running(rig, &shape)?, Topic { last: true, ..Topic::new(partitions, 3) });
        record(Trial::on(rig, &cluster, &topic, |trial| measure(&cluster, trial))?)
    })
}

fn record_cost(rig: &Rig, [group, case]: [&str; 2], measured: Measured) -> anyhow::Result<()> {
    rig.record([group, "produce", case], measured.outcome.mb_per_second(), "MB/s")?;
    rig.record([group, "node_cpu", case], measured.cpu_per_gib, "s/GiB")?;
    rig.record([group, "node_memory", case], measured.resident_mib, "MiB")
}

fn flat_out(rig: &Rig, name: [&str; 2], cluster: (Shape, u32), load: &Load) -> anyhow::Result<()> {
    let measure =
        |cluster: &Native, trial: &Trial| touch_all(cluster, trial).and_then(|()| trial.counted(Client::Native, load));
    case(rig, name, cluster, measure, |measured| record_cost(rig, name, measured))
}

/// Gives every partition some records, and so its files.
fn touch_all(cluster: &Native, trial: &Trial) -> anyhow::Result<()> {
    let batching = Batching { batch_bytes: 16 << 10, linger_ms: 1000, memory_bytes: 64 << 20 };
    let records = Load::records(25 * u64::from(trial.topic.partitions));
    trial.load(Client::Native, &Load { keyed: true, record_size: 100, batching, batching_for_all: true, ..records })?;
    cluster.await_replicas(&trial.topic.name)?;
    let partitions = cluster.partitions(&trial.topic.name)?;
    ensure!(partitions.iter().all(|partition| partition.size_bytes > Some(0)), "a partition got no record");
    host::settle(cluster.directory())
}

pub fn partitions(rig: &Rig) -> anyhow::Result<()> {
    let load = Load::flat_out(rig.options.short_seconds());
    [10, 100, 1000, 10_000].into_iter().try_for_each(|count: u32| {
        flat_out(rig, ["partitions", &format!("{} partitions", number(count.into()))], (Shape::default(), count), &load)
    })
}

/// Each producer has a connection to each node.
pub fn connections(rig: &Rig) -> anyhow::Result<()> {
    [10, 1000].into_iter().try_for_each(|producers: u32| {
        let memory_bytes = ((32 << 20) / producers).max(256 << 10);
        let batching = Batching { batch_bytes: 128 << 10, linger_ms: 10, memory_bytes };
        let load = Load::flat_out(rig.options.short_seconds());
        let load = Load { producers, batching, batching_for_all: true, warmup: 3, ..load };
        flat_out(
            rig,
            ["connections", &format!("{} to each node", number(producers.into()))],
            (Shape::default(), 12),
            &load,
        )
    })
}

/// With more shards than cores, this shows what a shard costs, and not how a node scales.
pub fn shards(rig: &Rig) -> anyhow::Result<()> {
    let seconds = rig.options.seconds;
    [1, 8, 64].into_iter().try_for_each(|count: u32| {
        let name = ["shards", &format!("num.shards={count}")];
        let shape = Shape { settings: vec![("num.shards", count.to_string())], ..Shape::default() };
        let measure = |cluster: &Native, trial: &Trial| {
            touch_all(cluster, trial)?;
            let first = cluster.pids()[0];
            std::thread::sleep(Duration::from_secs(2));
            let before = host::cpu_seconds(first)?;
            std::thread::sleep(Duration::from_secs(seconds.into()));
            let idle = [100.0 * (host::cpu_seconds(first)? - before) / f64::from(seconds), host::resident_mib(first)?];
            let java = trial.counted(Client::Java, &Load::with_defaults(seconds))?;
            Ok((idle, java, trial.counted(Client::Native, &Load::flat_out(seconds))?))
        };
        case(rig, name, (shape, 128), measure, |([idle_cpu, idle_memory], java, native)| {
            record_cost(rig, name, native)?;
            rig.record([name[0], "java_default_cpu", name[1]], java.cpu_per_gib, "s/GiB")?;
            rig.record([name[0], "idle CPU", name[1]], idle_cpu, "% of a core")?;
            rig.record([name[0], "idle memory", name[1]], idle_memory, "MiB")
        })
    })
}

pub fn log_size(rig: &Rig) -> anyhow::Result<()> {
    [40, 400].map(|megabytes| megabytes * rig.options.seconds).into_iter().try_for_each(|megabytes| {
        let name = ["log_size", &format!("{} MB", number(megabytes.into()))];
        let measure = |cluster: &Native, trial: &Trial| {
            trial.load(Client::Native, &Load::records(u64::from(megabytes) * 1_000_000 / 1024))?;
            host::settle(cluster.directory())?;
            let consumed = trial.count()?.mb_per_second();
            ensure!(cluster.changes()?.is_empty(), "the ISR did not stay whole");
            cluster.stop(&[1, 2, 3])?;
            let start = Instant::now();
            cluster.revive()?;
            cluster.await_replicas(&trial.topic.name)?;
            let restart = start.elapsed();
            let election = abreast_client::Election::Preferred;
            cluster.with_client(async |client| client.admin().elect(election, None, None).await)?;
            cluster.await_replicas(&trial.topic.name)?;
            host::settle(cluster.directory())?;
            cluster.changes()?;
            Ok((consumed, restart, trial.counted(Client::Native, &Load::flat_out(rig.options.short_seconds()))?))
        };
        case(rig, name, (Shape::default(), 12), measure, |(consumed, restart, measured)| {
            record_cost(rig, name, measured)?;
            rig.record([name[0], "consume", name[1]], consumed, "MB/s")?;
            rig.record([name[0], "restart", name[1]], restart.as_secs_f64() * 1000.0, "ms")
        })
    })
}

/// Of three nodes that each hold all the partitions, the one that takes the most.
pub fn idle(rig: &Rig) -> anyhow::Result<()> {
    let (name, period) = (["idle", "10,000 partitions"], Duration::from_secs(6 * u64::from(rig.options.seconds)));
    let measure = |cluster: &Native, trial: &Trial| {
        let each = |probe: fn(u32) -> anyhow::Result<f64>| {
            cluster.pids().into_iter().map(probe).collect::<anyhow::Result<Vec<_>>>()
        };
        let most = |values: Vec<f64>| values.into_iter().fold(0.0, f64::max);
        touch_all(cluster, trial)?;
        // The partitions are not idle until the nodes have synced them all and, 30 seconds on, summarised them.
        std::thread::sleep(Duration::from_secs(30));
        let mut written = each(host::bytes_written)?;
        crate::process::wait_for("the nodes to stop writing", || {
            std::thread::sleep(Duration::from_secs(2));
            let before = std::mem::replace(&mut written, each(host::bytes_written)?);
            Ok(before.iter().zip(&written).all(|(before, after)| after - before < 1e6))
        })?;
        let (before, start) = (each(host::cpu_seconds)?, Instant::now());
        std::thread::sleep(period);
        let used = most(each(host::cpu_seconds)?.iter().zip(before).map(|(after, before)| after - before).collect());
        let figures = [
            100.0 * used / start.elapsed().as_secs_f64(),
            most(each(host::resident_mib)?),
            most(each(host::open_files)?),
        ];
        trial.count().map(|_| figures)
    };
    case(rig, name, (Shape { open_files: Some(1024), ..Shape::default() }, 10_000), measure, |[cpu, memory, files]| {
        rig.record([name[0], "CPU", name[1]], cpu, "% of a core")?;
        rig.record([name[0], "memory", name[1]], memory, "MiB")?;
        rig.record([name[0], "open files", name[1]], files, "of 1,024")
    })
}
