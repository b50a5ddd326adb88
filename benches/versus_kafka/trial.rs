//! Loads on one topic, and the checks that make their figures count.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::ensure;

use crate::cluster::{Cluster, Topic};
use crate::generator::Generator;
use crate::host;
use crate::load::{Client, Load, Outcome};
use crate::process::wait_for;
use crate::rig::Rig;

const GIB: f64 = (1u64 << 30) as f64;
const LEAST_FREE_BYTES: u64 = 2 << 30;
/// What a cluster's own files may grow by during a trial.
const OWN_GROWTH: u64 = 32 << 20;

/// Some records may have been acknowledged with fewer copies than the others.
#[derive(Debug, thiserror::Error)]
#[error("the ISR did not stay whole: {0}")]
struct Disturbed(String);

#[derive(Clone, Copy)]
pub struct Measured {
    pub outcome: Outcome,
    /// Of all the nodes together, over the whole load.
    pub cpu_per_gib: f64,
    /// Each node's peak, averaged over the nodes.
    pub resident_mib: f64,
    /// Of the node with the highest.
    pub most_resident_mib: f64,
}

pub struct Trial<'a> {
    rig: &'a Rig<'a>,
    cluster: &'a dyn Cluster,
    pub topic: Topic,
    sent: Cell<(u64, u64)>,
}

impl Trial<'_> {
    /// Makes the topic, does the work, and removes the topic. If the ISR changes with no fault planned, the work is
    /// void. It is then noted and done once more, and a second change is a failure.
    pub fn on<T>(
        rig: &Rig,
        cluster: &dyn Cluster,
        topic: &Topic,
        mut work: impl FnMut(&Trial) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        match Trial::once(rig, cluster, topic, &mut work) {
            Err(error) if error.is::<Disturbed>() => {
                rig.note_repeat(&error)?;
                Trial::once(rig, cluster, topic, &mut work)
            }
            outcome => outcome,
        }
    }

    fn once<T>(
        rig: &Rig,
        cluster: &dyn Cluster,
        topic: &Topic,
        work: &mut impl FnMut(&Trial) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let topic = Topic { name: format!("t-{:08x}", fastrand::u32(..)), ..topic.clone() };
        let size_before = host::bytes_on_disk(cluster.directory());
        cluster.create(&topic)?;
        cluster.await_replicas(&topic.name)?;
        host::settle(cluster.directory())?;
        cluster.changes()?;

        let trial = Trial { rig, cluster, topic, sent: Cell::default() };
        let outcome = work(&trial).and_then(|result| match cluster.changes()?.first() {
            Some(change) if !trial.topic.faulty => Err(Disturbed(change.clone()).into()),
            _ => Ok(result),
        });
        if trial.topic.last && outcome.is_ok() {
            return outcome;
        }
        let gone = || Ok(trial.topic.is_inner || host::bytes_on_disk(cluster.directory()) <= size_before + OWN_GROWTH);
        let removed = cluster.delete(&trial.topic.name).and_then(|()| wait_for("a topic's files to go", gone));
        outcome.and_then(|result| removed.map(|()| result))
    }

    /// Of record values, in all loads so far.
    pub fn bytes_sent(&self) -> f64 {
        self.sent.get().1 as f64
    }

    pub fn begin(&self, client: Client, load: &Load) -> anyhow::Result<Rc<Generator>> {
        let topic = vec!["--topic".into(), self.topic.name.clone()];
        self.rig.tools.begin(client, &[load.words(client), topic, self.cluster.connection(client)].concat())
    }

    pub fn load(&self, client: Client, load: &Load) -> anyhow::Result<Measured> {
        self.load_and(client, load, || Ok(()))
    }

    /// Does `action` just after the warm-up.
    pub fn load_and(
        &self,
        client: Client,
        load: &Load,
        action: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<Measured> {
        let (cpu_before, generator, start) =
            (self.cpu_seconds()?, self.begin(client, load)?, std::time::Instant::now());
        let (mut peaks, mut action) = (BTreeMap::<u32, f64>::new(), Some(action));
        let action_after = Duration::from_millis(u64::from(load.warmup) * 1000 + fastrand::u64(100..400));
        let mut watch = || {
            // A node that was killed has no memory.
            for (pid, resident) in
                self.cluster.pids().into_iter().flat_map(|pid| host::resident_mib(pid).map(|mib| (pid, mib)))
            {
                peaks.entry(pid).and_modify(|peak| *peak = peak.max(resident)).or_insert(resident);
            }
            let free = host::free_bytes(self.cluster.directory())?;
            ensure!(free > LEAST_FREE_BYTES, "the disk is nearly full; lower --seconds, or choose another --dir");
            action.take_if(|_| start.elapsed() > action_after).map_or(Ok(()), |action| action())
        };
        let answer = generator.answer(Duration::from_secs(load.seconds.into()), &mut watch)?;
        let (cpu_seconds, outcome) = (self.cpu_seconds()? - cpu_before, serde_json::from_value::<Outcome>(answer)?);
        ensure!(outcome.records > 0, "the load measured no records");
        let bytes = outcome.sent * u64::from(load.record_size);
        self.sent.update(|(all_records, all_bytes)| (all_records + outcome.sent, all_bytes + bytes));
        let resident_mib = peaks.values().sum::<f64>() / peaks.len().max(1) as f64;
        let most_resident_mib = peaks.into_values().fold(0.0, f64::max);
        Ok(Measured { outcome, cpu_per_gib: cpu_seconds / (bytes as f64 / GIB), resident_mib, most_resident_mib })
    }

    /// Reads the topic from its start, and fails unless it holds what was sent.
    pub fn consume(&self, client: Client) -> anyhow::Result<Outcome> {
        self.check(&*self.begin(client, &Load::consume())?)
    }

    /// Like `consume`. Returns the MB/s, and the nodes' CPU seconds for a GiB.
    pub fn measured_consume(&self, client: Client, load: &Load) -> anyhow::Result<(f64, f64)> {
        let cpu_before = self.cpu_seconds()?;
        let read = self.check(&*self.begin(client, load)?)?;
        Ok((read.mb_per_second(), (self.cpu_seconds()? - cpu_before) / (read.bytes as f64 / GIB)))
    }

    fn cpu_seconds(&self) -> anyhow::Result<f64> {
        self.cluster.pids().into_iter().map(host::cpu_seconds).sum()
    }

    /// Waits for a consumer that was begun.
    pub fn check(&self, consumer: &Generator) -> anyhow::Result<Outcome> {
        let read: Outcome = serde_json::from_value(consumer.answer(Duration::ZERO, || Ok(()))?)?;
        let (sent, consumed) = (self.sent.get(), (read.records, read.bytes));
        ensure!(sent == consumed, "records and bytes sent were {sent:?}, but those consumed were {consumed:?}");
        Ok(read)
    }

    pub fn count(&self) -> anyhow::Result<Outcome> {
        self.consume(self.cluster.system().own_client())
    }

    /// A load, and then a count of its records at a consumer.
    pub fn counted(&self, client: Client, load: &Load) -> anyhow::Result<Measured> {
        let measured = self.load(client, load)?;
        self.cluster.await_replicas(&self.topic.name)?;
        self.count().map(|_| measured)
    }
}
