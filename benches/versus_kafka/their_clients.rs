//! The loads of someone who switches from Kafka: the same Java clients on both systems, on a network with a real MTU.

use crate::cluster::{Cluster, Topic};
use crate::host;
use crate::load::{Client, Load, Way};
use crate::rig::Rig;
use crate::rows::{Name, Table};
use crate::trial::{Measured, Trial};

const STEADY_RATE: u64 = 3000;
/// A backlog is read in a fraction of a second, so it is read this many times.
const READS: usize = 4;

/// One turn of one system.
pub struct Turn<'a> {
    pub rig: &'a Rig<'a>,
    pub table: &'static Table,
    pub cluster: &'a dyn Cluster,
}

impl Turn<'_> {
    pub fn run(&self) -> anyhow::Result<()> {
        let seconds = self.rig.options.seconds;
        let wide = Topic::new(100, 3);
        self.attempt(&[Name::JavaDefault, Name::JavaDefaultCpu], || {
            let measured = self.counted(&wide, Client::Java, &Load::with_defaults(seconds))?;
            self.record_both([Name::JavaDefault, Name::JavaDefaultCpu], &measured)
        })?;
        self.attempt(&[Name::JavaSteadyP99, Name::JavaSteadyCpu], || {
            let load = Load { rate: Some(STEADY_RATE), ..Load::with_defaults(seconds) };
            let measured = Trial::on(self.rig, self.cluster, &wide, |trial| {
                // The first write to a partition makes its files.
                trial.load(Client::Java, &Load { keyed: true, ..Load::records(2000) })?;
                host::settle(self.cluster.directory())?;
                trial.counted(Client::Java, &load)
            })?;
            self.record(Name::JavaSteadyP99, measured.outcome.latency()?.p99)?;
            self.record(Name::JavaSteadyCpu, measured.cpu_per_gib)
        })?;
        self.attempt(&[Name::JavaLarge, Name::JavaLargeCpu], || {
            let measured = self.counted(&Topic::usual(), Client::Java, &Load::flat_out(seconds))?;
            self.record_both([Name::JavaLarge, Name::JavaLargeCpu], &measured)
        })?;
        self.attempt(&[Name::JavaConsume, Name::JavaConsumeCpu], || self.backlog())?;
        self.attempt(&[Name::JavaMany, Name::JavaManyCpu], || {
            let measured = self.counted(&wide, Client::Java, &Load::many_with_defaults(seconds))?;
            self.record(Name::JavaMany, measured.outcome.records_per_second())?;
            self.record(Name::JavaManyCpu, measured.cpu_per_gib)
        })?;
        self.attempt(&[Name::OwnClient, Name::OwnClientCpu], || {
            let system = self.cluster.system();
            let ways = Way::alone_and_several(system.clients());
            let speed = |measured: &Measured| measured.outcome.mb_per_second();
            let produce = |way: Way| self.counted(&Topic::usual(), way.client, &way.flat_out(seconds));
            let row = Name::OwnClient.to_string();
            let measured = self.rig.in_best_way((&row, system, &ways), ("MB/s", true), speed, produce)?;
            self.record_both([Name::OwnClient, Name::OwnClientCpu], &measured)
        })
    }

    fn backlog(&self) -> anyhow::Result<()> {
        let reads = Trial::on(self.rig, self.cluster, &Topic::usual(), |trial| {
            trial.load(Client::Java, &Load::records(100_000 * u64::from(self.rig.options.seconds)))?;
            self.cluster.await_replicas(&trial.topic.name)?;
            host::settle(self.cluster.directory())?;
            let consume = Load { defaults: true, ..Load::consume() };
            let reads = (0..READS).map(|_| trial.measured_consume(Client::Java, &consume));
            reads.collect::<anyhow::Result<Vec<_>>>()
        })?;
        let mean = |figure: fn(&(f64, f64)) -> f64| reads.iter().map(figure).sum::<f64>() / READS as f64;
        self.record(Name::JavaConsume, 1.0 / mean(|(mb_per_second, _)| 1.0 / mb_per_second))?;
        self.record(Name::JavaConsumeCpu, mean(|&(_, cpu_per_gib)| cpu_per_gib))
    }

    /// Does the work if any of the rows that it gives is wanted.
    fn attempt(&self, rows: &[Name], work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        if !rows.iter().any(|&row| self.rig.options.wants_row(self.table, row)) {
            return Ok(());
        }
        self.rig.attempt(format!("{} on {}, {}", rows[0], self.cluster.system().name(), self.table.group), work)
    }

    fn counted(&self, topic: &Topic, client: Client, load: &Load) -> anyhow::Result<Measured> {
        Trial::on(self.rig, self.cluster, topic, |trial| trial.counted(client, load))
    }

    fn record(&self, name: Name, value: f64) -> anyhow::Result<()> {
        let key = [self.table.group, &name.to_string(), self.cluster.system().name()];
        self.rig.record(key, value, self.table.row(name).unit)
    }

    fn record_both(&self, [speed, cpu]: [Name; 2], measured: &Measured) -> anyhow::Result<()> {
        self.record(speed, measured.outcome.mb_per_second())?;
        self.record(cpu, measured.cpu_per_gib)
    }
}
