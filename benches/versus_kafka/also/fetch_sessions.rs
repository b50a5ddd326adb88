//! What idle partitions in a Java consumer's assignment cost the nodes.

use crate::cluster::{Cluster, Native, Shape, Topic};
use crate::host;
use crate::load::Client;
use crate::rig::Rig;

const PARTITIONS: u32 = 10_000;
/// The cost of a record is the difference between two runs, which leaves out the cost of starting the consumer.
const RECORDS: [u32; 2] = [200, 2200];

pub fn run(rig: &Rig) -> anyhow::Result<()> {
    let (cluster, topic) = (Native::running(rig, &Shape::default())?, Topic::new(PARTITIONS, 1));
    cluster.create(&topic)?;
    cluster.await_replicas(&topic.name)?;
    let cpu = || cluster.pids().into_iter().map(host::cpu_seconds).sum::<anyhow::Result<f64>>();
    let follow = |partitions: u32, records: u32| {
        let line = format!("follow --topic {} --partitions {partitions} --records {records}", topic.name);
        let words: Vec<_> = line.split(' ').map(String::from).chain(cluster.connection(Client::Java)).collect();
        let before = cpu()?;
        rig.tools.ask(Client::Java, &words).and_then(|_| Ok(cpu()? - before))
    };
    follow(PARTITIONS, RECORDS[0])?;
    for _ in 0..rig.options.runs() {
        for partitions in [1, PARTITIONS] {
            let seconds = follow(partitions, RECORDS[1])? - follow(partitions, RECORDS[0])?;
            let name = ["fetch_sessions", "nodes' CPU for a record", &format!("{partitions} assigned")];
            rig.record(name, 1000.0 * seconds / f64::from(RECORDS[1] - RECORDS[0]), "ms")?;
        }
    }
    Ok(())
}
