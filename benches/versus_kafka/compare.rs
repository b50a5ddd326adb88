//! The comparison. In each round the systems take turns. Loads go to clusters that stay, and so stay warm; starts and
//! faults each get a fresh one.

use std::time::Instant;

use anyhow::{Context, ensure};
use nix::sys::signal::Signal;

use crate::cluster::{Cluster, System, Topic};
use crate::load::{Client, Load, Outcome, Way};
use crate::rig::Rig;
use crate::rows::{COMPARISON, Name, ROWS, Row};
use crate::trial::{Measured, Trial};
use crate::{host, process, warm};

const FROM_PRODUCE: [Name; 4] = [Name::Produce, Name::NodeCpu, Name::NodeMemory, Name::Consume];
const OTHER_LOADS: [Name; 4] = [Name::ProduceKafkaClient, Name::ProduceSync, Name::ProduceSmall, Name::E2eP99];
const ON_FRESH: [Name; 3] = [Name::ColdStart, Name::FollowerStall, Name::LeaderStall];
const STALL_RATE: u64 = 1000;

pub fn run(rig: &Rig) -> anyhow::Result<()> {
    if !ROWS.iter().any(|row| rig.options.wants(row.name)) {
        return Ok(());
    }
    let systems = rig.options.systems();
    if systems != [System::Abreast] || rig.options.wants(Name::ProduceKafkaClient) {
        rig.tools.build()?;
    }
    rig.describe("Measured period", &format!("{} s", rig.options.seconds).into())?;
    if let Some(rate) = rig.options.rate {
        set_rate(rig, rate, "as asked")?;
    }
    if rig.options.wants_any(&FROM_PRODUCE) || rig.options.wants_any(&OTHER_LOADS) {
        rig.attempt("the loads".into(), || {
            on_warm_clusters(rig, &systems, |cluster| Round::new(rig, cluster).loads())
        })?;
    }
    if rig.options.wants_any(&ON_FRESH) {
        in_turns(rig, &systems, |&system| Round::new(rig, &*rig.found(system)?).start_and_faults())?;
    }
    Ok(())
}

/// The order rotates from round to round.
fn in_turns<T>(rig: &Rig, all: &[T], turn: impl Fn(&T) -> anyhow::Result<()>) -> anyhow::Result<()> {
    for round in 0..rig.options.runs() as usize {
        for one in all.iter().cycle().skip(round).take(all.len()) {
            rig.attempt(format!("round {}", round + 1), || turn(one))?;
        }
    }
    Ok(())
}

/// Starts and warms a cluster of each system. Each round then gives each a turn, while the others idle.
pub fn on_warm_clusters(
    rig: &Rig,
    systems: &[System],
    turn: impl Fn(&dyn Cluster) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let warmed = |&system: &System| {
        let cluster = rig.found(system)?;
        cluster.launch(&Topic::usual())?;
        cluster.delete(&Topic::usual().name)?;
        warm::warm_up(rig, &*cluster).map(|()| cluster)
    };
    let clusters = systems.iter().map(warmed).collect::<anyhow::Result<Vec<_>>>()?;
    let pids: Vec<u32> = clusters.iter().flat_map(|cluster| cluster.pids()).collect();
    in_turns(rig, &clusters, |cluster| warm::await_quiet(&pids).and_then(|()| turn(&**cluster)))
}

fn set_rate(rig: &Rig, rate: u64, basis: &str) -> anyhow::Result<()> {
    rig.change(|results| results.rate = Some(rate))?;
    rig.describe("Rate of e2e_p99", &format!("{rate} records/s, {basis}").into())
}

struct Round<'a> {
    rig: &'a Rig<'a>,
    cluster: &'a dyn Cluster,
    system: System,
}

impl<'a> Round<'a> {
    fn new(rig: &'a Rig<'a>, cluster: &'a dyn Cluster) -> Round<'a> {
        Round { rig, cluster, system: cluster.system() }
    }

    fn loads(&self) -> anyhow::Result<()> {
        let options = self.rig.options;
        let needs_peak = options.wants(Name::E2eP99) && self.rig.results.borrow().rate.is_none();
        if options.wants_any(&FROM_PRODUCE) || needs_peak {
            self.rig.attempt(format!("produce on {}", self.system.name()), || self.produce())?;
        }
        let speed = |topic: &Topic, way: Way| {
            self.counted(topic, way.client, &way.flat_out(options.seconds)).map(|it| it.outcome.mb_per_second())
        };
        let (librdkafka, clients) = (Way::alone_and_several(&[Client::Librdkafka]), self.system.clients());
        self.best_row(Name::ProduceKafkaClient, &librdkafka, |way| speed(&Topic::usual(), way))?;
        self.best_row(Name::E2eP99, &Way::alone(clients), |Way { client, .. }| {
            let rate = self.rig.results.borrow().rate.context("there is no peak to take half of; give --rate")?;
            let load = Load::end_to_end(rate, options.seconds);
            Trial::on(self.rig, self.cluster, &Topic::usual(), |trial| {
                Ok(trial.load(client, &load)?.outcome.latency()?.p99)
            })
        })?;
        let strict = Topic::usual().set("flush.messages", 1);
        self.best_row(Name::ProduceSync, &Way::alone_and_several(clients), |way| speed(&strict, way))?;
        self.best_row(Name::ProduceSmall, &Way::alone(clients), |Way { client, .. }| {
            Ok(self.counted(&Topic::new(100, 3), client, &Load::small(options.seconds))?.outcome.records_per_second())
        })
    }

    fn start_and_faults(&self) -> anyhow::Result<()> {
        let start = Instant::now();
        self.cluster.launch(&Topic::usual())?;
        self.record(Name::ColdStart, start.elapsed().as_secs_f64() * 1000.0)?;
        self.cluster.delete(&Topic::usual().name)?;
        // Timeouts decide these, and TLS does not change them.
        if self.system != System::KafkaTls {
            self.row(Name::FollowerStall, || self.stall(Signal::SIGSTOP))?;
            self.row(Name::LeaderStall, || self.stall(Signal::SIGKILL))?;
        }
        Ok(())
    }

    fn record(&self, name: Name, value: f64) -> anyhow::Result<()> {
        if self.rig.options.wants(name) {
            self.rig.record([COMPARISON, &name.to_string(), self.system.name()], value, Row::named(name).unit)?;
        }
        Ok(())
    }

    fn row(&self, name: Name, measure: impl FnOnce() -> anyhow::Result<f64>) -> anyhow::Result<()> {
        if self.rig.options.wants(name) {
            self.rig.attempt(format!("{name} on {}", self.system.name()), || self.record(name, measure()?))?;
        }
        Ok(())
    }

    fn best<T>(
        &self,
        name: Name,
        ways: &[Way],
        figure: impl Fn(&T) -> f64,
        measure: impl FnMut(Way) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let row = Row::named(name);
        self.rig.in_best_way((&name.to_string(), self.system, ways), (row.unit, row.more_is_better), figure, measure)
    }

    fn best_row(
        &self,
        name: Name,
        ways: &[Way],
        measure: impl FnMut(Way) -> anyhow::Result<f64>,
    ) -> anyhow::Result<()> {
        self.row(name, || self.best(name, ways, |&value| value, measure))
    }

    fn counted(&self, topic: &Topic, client: Client, load: &Load) -> anyhow::Result<Measured> {
        Trial::on(self.rig, self.cluster, topic, |trial| trial.counted(client, load))
    }

    /// One load gives the speed, CPU and memory, and leaves the backlog to consume.
    fn produce(&self) -> anyhow::Result<()> {
        let (clients, mut consumed) = (self.system.clients(), None);
        let speed = |measured: &Measured| measured.outcome.mb_per_second();
        let best = self.best(Name::Produce, &Way::alone_and_several(clients), speed, |way| {
            Trial::on(self.rig, self.cluster, &Topic::usual(), |trial| {
                let measured = trial.counted(way.client, &way.flat_out(self.rig.options.seconds))?;
                if self.rig.options.wants(Name::Consume) && consumed.is_none() {
                    host::settle(self.cluster.directory())?;
                    let consume = |way: Way| trial.consume(way.client);
                    consumed = Some(self.best(Name::Consume, &Way::alone(clients), Outcome::mb_per_second, consume)?);
                }
                Ok(measured)
            })
        })?;
        self.record(Name::Produce, speed(&best))?;
        self.record(Name::NodeCpu, best.cpu_per_gib)?;
        self.record(Name::NodeMemory, best.resident_mib)?;
        consumed.iter().try_for_each(|consumed| self.record(Name::Consume, consumed.mb_per_second()))?;
        if self.rig.options.wants(Name::E2eP99) && self.rig.results.borrow().rate.is_none() {
            let half = best.outcome.records_per_second() as u64 / 2;
            set_rate(self.rig, half.max(1), &format!("half the first peak of {}", self.system.name()))?;
        }
        Ok(())
    }

    /// The longest wait for an ack when a follower is frozen, or when the leader is killed, which ends the cluster.
    fn stall(&self, signal: Signal) -> anyhow::Result<f64> {
        let (controller, kills) = (self.cluster.controller()?, signal == Signal::SIGKILL);
        let (victim, other) = (controller % 3 + 1, (controller + 1) % 3 + 1);
        let replicas = if kills { [victim, other, controller] } else { [other, controller, victim] };
        let topic = Topic { replicas: Some(replicas), faulty: true, last: kills, ..Topic::new(1, 3) };
        let pid = self.cluster.pids()[victim as usize - 1];
        Trial::on(self.rig, self.cluster, &topic, |trial| {
            let fault = || {
                ensure!(self.cluster.changes()?.is_empty(), "the ISR changed before the fault");
                process::send(pid, signal)
            };
            let measured = trial.load_and(self.system.own_client(), &Load::steady(STALL_RATE, 2), fault);
            let changes = self.cluster.changes();
            if !kills {
                process::send(pid, Signal::SIGCONT)?;
                self.cluster.await_replicas(&trial.topic.name)?;
            }
            let longest = measured?.outcome.latency()?.max;
            ensure!(!changes?.is_empty(), "the fault changed neither the leader nor the ISR");
            ensure!(self.cluster.controller()? != victim, "the victim became the controller");
            trial.count().map(|_| longest)
        })
    }
}
