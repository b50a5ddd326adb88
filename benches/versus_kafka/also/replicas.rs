//! What each replication factor and each `acks` costs, on five nodes.

use crate::cluster::{Cluster, Native, Shape, Topic};
use crate::load::{Client, Load};
use crate::rig::Rig;
use crate::trial::Trial;
use crate::{host, warm};

/// Records a second, for the latency.
const RATE: u64 = 10_000;

struct Cost {
    speed: f64,
    p99: f64,
    /// For each byte of record values.
    on_disk: f64,
    on_the_wire: f64,
}

fn cost(rig: &Rig, cluster: &Native, factor: u32, acks: &'static str) -> anyhow::Result<Cost> {
    let seconds = rig.options.seconds.div_ceil(3);
    Trial::on(rig, cluster, &Topic::new(12, factor), |trial| {
        let (disk_before, wire_before) = (host::bytes_on_disk(cluster.directory()), host::loopback_bytes()?);
        let steady = trial.load(Client::Native, &Load { acks, ..Load::steady(RATE, seconds) })?.outcome;
        let flat_out = trial.load(Client::Native, &Load { acks, ..Load::flat_out(seconds) })?.outcome;
        cluster.await_replicas(&trial.topic.name)?;
        let on_the_wire = (host::loopback_bytes()? - wire_before) / trial.bytes_sent();
        let on_disk = host::bytes_on_disk(cluster.directory()).saturating_sub(disk_before) as f64 / trial.bytes_sent();
        trial.count()?;
        Ok(Cost { speed: flat_out.mb_per_second(), p99: steady.latency()?.p99, on_disk, on_the_wire })
    })
}

pub fn run(rig: &Rig) -> anyhow::Result<()> {
    let cluster = Native::running(rig, &Shape { nodes: 5, ..Shape::default() })?;
    warm::warm_up(rig, &cluster)?;
    for acks in ["0", "1", "all"] {
        // With one copy, what is on the wire is the producer's. What more copies add is between nodes.
        let mut producers_share = None;
        for factor in [1, 2, 3, 5] {
            let case = format!("factor {factor}, acks={acks}");
            rig.attempt(format!("replicas, {case}"), || {
                let cost = cost(rig, &cluster, factor, acks)?;
                producers_share = producers_share.or((factor == 1).then_some(cost.on_the_wire));
                let record =
                    |figure: &str, value: f64, unit: &str| rig.record(["replicas", figure, &case], value, unit);
                record("flat out", cost.speed, "MB/s")?;
                record("p99 of acks at 10 MB/s", cost.p99, "ms")?;
                record("on disk", cost.on_disk, "bytes per byte")?;
                producers_share
                    .iter()
                    .try_for_each(|share| record("between nodes", cost.on_the_wire - share, "bytes per byte"))
            })?;
        }
    }
    Ok(())
}
