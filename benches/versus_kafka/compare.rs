//! The comparison, and its loads on loopback. In each round the systems take turns. Loads go to clusters that stay, and
//! so stay warm; starts and faults each get a fresh one.

use std::time::Instant;

use anyhow::{Context, ensure};
use nix::sys::signal::Signal;

use crate::cluster::{Cluster, System, Topic};
use crate::load::{Client, Load, Outcome, Way};
use crate::network::{Blockade, Network};
use crate::options::Options;
use crate::rig::Rig;
use crate::rows::{JUMBO_FRAMES, LOOPBACK, Name, ORDINARY_NETWORK, Table};
use crate::their_clients::Turn;
use crate::trial::{Measured, Trial};
use crate::{host, process, warm};

const FROM_PRODUCE: [Name; 4] = [Name::Produce, Name::NodeCpu, Name::NodeMemory, Name::Consume];
const OTHER_LOADS: [Name; 4] = [Name::ProduceKafkaClient, Name::ProduceSync, Name::ProduceSmall, Name::E2eP99];
const ON_FRESH: [Name; 4] = [Name::ColdStart, Name::FollowerStall, Name::SlowFollowerStall, Name::LeaderStall];
const STALL_RATE: u64 = 1000;

/// What is done to a node in a stall row.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fault {
    FreezeFollower,
    /// The follower cannot reach its leader, and goes on sending heartbeats to the controller.
    CutOffFollower,
    KillLeader,
}

pub fn needs_kafka_tools(options: &Options) -> bool {
    let has_kafka = options.systems().iter().any(|system| system.is_kafka());
    [&ORDINARY_NETWORK, &JUMBO_FRAMES].iter().any(|table| options.wants_table(table))
        || options.wants_any(&[
            Name::ProduceKafkaClient,
            Name::Shards,
            Name::StayingFast,
            Name::Transactions,
            Name::FetchSessions,
        ])
        || (has_kafka && options.wants_table(&LOOPBACK))
}

pub fn run(rig: &Rig) -> anyhow::Result<()> {
    let options = rig.options;
    rig.describe("Measured period", &format!("{} s", options.seconds).into())?;
    if let Some(rate) = options.rate {
        set_rate(rig, rate, "as asked")?;
    }
    // From large packets to small, because a connection that stays open can only lower its size of packets.
    let mut tables = vec![&LOOPBACK, &JUMBO_FRAMES, &ORDINARY_NETWORK];
    tables.retain(|table| match table.network {
        Network::Loopback => options.wants_any(&FROM_PRODUCE) || options.wants_any(&OTHER_LOADS),
        Network::Mtu(_) => options.wants_table(table),
    });
    if !tables.is_empty() {
        rig.attempt("the loads".into(), || {
            let kafkas = warm_clusters(rig, options.systems().into_iter().filter(|system| system.is_kafka()))?;
            tables.iter().try_for_each(|table| rig.attempt(table.group.into(), || fill_table(rig, table, &kafkas)))
        })?;
        rig.use_network(Network::Loopback)?;
    }
    if options.wants_any(&ON_FRESH) {
        let systems: Vec<_> = options.systems().into_iter().filter(|&system| system != System::AbreastTcp).collect();
        in_turns(rig, options.runs(), &systems, |&system| Round::new(rig, &*rig.found(system)?).start_and_faults())?;
    }
    Ok(())
}

/// Each round gives each system a turn, while the others idle. Kafka's clusters serve all the tables, because they take
/// minutes to warm.
fn fill_table(rig: &Rig, table: &'static Table, kafkas: &[Box<dyn Cluster + '_>]) -> anyhow::Result<()> {
    rig.use_network(table.network)?;
    let is_loopback = table.network == Network::Loopback;
    kafkas.iter().filter(|_| !is_loopback).try_for_each(|kafka| kafka.tune_for_cpu())?;
    let is_ours = |system: &System| *system == System::Abreast || (*system == System::AbreastTcp && !is_loopback);
    let ours = warm_clusters(rig, rig.options.systems().into_iter().filter(is_ours))?;
    let clusters: Vec<&dyn Cluster> = kafkas.iter().chain(&ours).map(|cluster| &**cluster).collect();
    let pids: Vec<u32> = clusters.iter().flat_map(|cluster| cluster.pids()).collect();
    let rounds = if table.name == JUMBO_FRAMES.name { 1 } else { rig.options.runs() };
    in_turns(rig, rounds, &clusters, |&cluster| {
        warm::await_quiet(&pids)?;
        if is_loopback { Round::new(rig, cluster).loads() } else { Turn { rig, table, cluster }.run() }
    })
}

/// The order rotates from round to round.
fn in_turns<T>(rig: &Rig, rounds: u32, all: &[T], turn: impl Fn(&T) -> anyhow::Result<()>) -> anyhow::Result<()> {
    for round in 0..rounds as usize {
        for one in all.iter().cycle().skip(round).take(all.len()) {
            rig.attempt(format!("round {}", round + 1), || turn(one))?;
        }
    }
    Ok(())
}

fn warm_clusters<'a>(
    rig: &'a Rig<'a>,
    systems: impl Iterator<Item = System>,
) -> anyhow::Result<Vec<Box<dyn Cluster + 'a>>> {
    let warmed = |system: System| {
        let cluster = rig.found(system)?;
        cluster.launch(&Topic::usual())?;
        cluster.delete(&Topic::usual().name)?;
        warm::warm_up(rig, &*cluster).map(|()| cluster)
    };
    systems.map(warmed).collect()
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
            self.row(Name::FollowerStall, || self.stall(Fault::FreezeFollower))?;
            self.row(Name::SlowFollowerStall, || self.stall(Fault::CutOffFollower))?;
            self.row(Name::LeaderStall, || self.stall(Fault::KillLeader))?;
        }
        Ok(())
    }

    fn record(&self, name: Name, value: f64) -> anyhow::Result<()> {
        if self.rig.options.wants(name) {
            self.rig.record([LOOPBACK.group, &name.to_string(), self.system.name()], value, LOOPBACK.row(name).unit)?;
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
        let row = LOOPBACK.row(name);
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

    /// The longest wait for an ack after the fault. Killing the leader ends the cluster.
    fn stall(&self, fault: Fault) -> anyhow::Result<f64> {
        let (controller, kills) = (self.cluster.controller()?, fault == Fault::KillLeader);
        let (victim, other) = (controller % 3 + 1, (controller + 1) % 3 + 1);
        let replicas = if kills { [victim, other, controller] } else { [other, controller, victim] };
        let topic = Topic { replicas: Some(replicas), faulty: true, last: kills, ..Topic::new(1, 3) };
        let pid = self.cluster.pids()[victim as usize - 1];
        Trial::on(self.rig, self.cluster, &topic, |trial| {
            let mut blockade = None;
            let inject = || {
                ensure!(self.cluster.changes()?.is_empty(), "the ISR changed before the fault");
                match fault {
                    Fault::FreezeFollower => process::send(pid, Signal::SIGSTOP),
                    Fault::KillLeader => process::send(pid, Signal::SIGKILL),
                    Fault::CutOffFollower => {
                        Blockade::new(pid, &self.cluster.data_ports(replicas[0])?).map(|begun| blockade = Some(begun))
                    }
                }
            };
            let measured = trial.load_and(self.system.own_client(), &Load::steady(STALL_RATE, 2), inject);
            let changes = self.cluster.changes();
            drop(blockade);
            if !kills {
                process::send(pid, Signal::SIGCONT)?;
                self.cluster.await_replicas(&trial.topic.name)?;
            }
            let longest = measured?.outcome.latency()?.max;
            // Kafka's follower may get past the blockade with a new connection, just before it would leave the ISR.
            ensure!(!changes?.is_empty() || longest > 5000.0, "the fault changed neither the leader nor the ISR");
            ensure!(self.cluster.controller()? != victim, "the victim became the controller");
            trial.count().map(|_| longest)
        })
    }
}
