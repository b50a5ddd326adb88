//! Latency from producer to consumer at a steady rate, while the nodes also do background work on another topic. Each
//! kind of work is timed twice: alone, and beside the live load.

use std::time::{Duration, Instant};

use crate::cluster::{Cluster, Kafka, Native, Shape, System, Topic};
use crate::load::{Client, Load};
use crate::process::{PATIENCE, check_interrupt};
use crate::rig::Rig;
use crate::trial::{Measured, Trial};
use crate::{host, warm};

const GROUP: &str = "staying_fast";
const RATE: u64 = 20_000;
/// For each second that is measured.
const BACKLOG_RECORDS: u64 = 200_000;
const SEGMENT_BYTES: u64 = 4 << 20;
const DELETED_PARTITIONS: u32 = 1000;
/// Looking at the nodes' files takes CPU from the nodes, so it is done seldom.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// About how long a node of Kafka takes to start, before it catches up.
const KAFKA_START_SECONDS: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    Nothing,
    Retention,
    ColdReader,
    CatchUp,
    Move,
    Compaction,
    Deletion,
    Scrub,
}

/// The scrub comes last, because it never ends.
const CASES: [(&str, Work); 8] = [
    ("quiet", Work::Nothing),
    ("retention deleting", Work::Retention),
    ("a cold reader", Work::ColdReader),
    ("a follower catching up", Work::CatchUp),
    ("replicas moving", Work::Move),
    ("compaction", Work::Compaction),
    ("1,000 partitions deleted", Work::Deletion),
    ("the scrub", Work::Scrub),
];

/// One running cluster, and the client that puts the live load on it.
struct Scene<'a> {
    rig: &'a Rig<'a>,
    cluster: &'a dyn Cluster,
    /// Only Abreast has a scrub.
    native: Option<&'a Native>,
    client: Client,
}

pub fn run(rig: &Rig) -> anyhow::Result<()> {
    let settings = ["log.retention.check.interval.ms", "log.cleaner.backoff.ms"].map(|name| (name, "200".to_owned()));
    for system in rig.options.systems() {
        rig.attempt(format!("{GROUP} on {}", system.name()), || match system {
            System::Abreast => {
                let cluster = Native::running(rig, &Shape { settings: settings.to_vec(), ..Shape::default() })?;
                Scene { rig, cluster: &cluster, native: Some(&cluster), client: Client::Native }.run()
            }
            System::Kafka => {
                let cluster = Kafka::found(rig, system, &settings)?;
                cluster.launch(&Topic::usual())?;
                warm::warm_up(rig, &cluster)?;
                Scene { rig, cluster: &cluster, native: None, client: Client::Librdkafka }.run()
            }
            System::AbreastTcp | System::KafkaTls => Ok(()),
        })?;
    }
    Ok(())
}

fn until(mut is_done: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    let start = Instant::now();
    while !is_done()? {
        check_interrupt()?;
        anyhow::ensure!(start.elapsed() < PATIENCE, "the background work did not end");
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

impl Scene<'_> {
    fn run(&self) -> anyhow::Result<()> {
        let system = self.cluster.system().name();
        let mut quiet = None;
        for (case, work) in CASES {
            let is_wanted = work == Work::Nothing || case.contains(&self.rig.options.case);
            if !is_wanted || (work == Work::Scrub && self.native.is_none()) {
                continue;
            }
            let record =
                |figure, value, unit| self.rig.record([GROUP, &format!("{system}: {figure}"), case], value, unit);
            self.rig.attempt(format!("{GROUP} on {system}, {case}"), || {
                let mut p99s = Vec::new();
                let is_timed = !matches!(work, Work::Nothing | Work::Scrub);
                let alone = is_timed.then(|| self.measure(work, false)).transpose()?;
                for _ in 0..self.rig.options.runs() {
                    let (took, measured) = self.measure(work, true)?;
                    let p99 =
                        measured.map(|measured| measured.outcome.latency()).transpose()?.map_or(f64::NAN, |it| it.p99);
                    record("p99", p99, "ms")?;
                    quiet.iter().try_for_each(|quiet| record("against quiet", p99 / quiet, "times"))?;
                    alone
                        .iter()
                        .try_for_each(|(alone, _)| record("work's speed", 100.0 * alone.div_duration_f64(took), "%"))?;
                    measured
                        .iter()
                        .try_for_each(|measured| record("largest node", measured.most_resident_mib, "MiB"))?;
                    p99s.push(p99);
                }
                p99s.sort_by(f64::total_cmp);
                quiet = quiet.or((work == Work::Nothing).then(|| p99s[p99s.len() / 2]));
                alone.iter().try_for_each(|(alone, _)| record("work alone", alone.as_secs_f64(), "s"))
            })?;
        }
        Ok(())
    }

    /// Returns how long the work took, and the result of the live load if there was one.
    fn measure(&self, work: Work, has_live_load: bool) -> anyhow::Result<(Duration, Option<Measured>)> {
        // A node that is stopped changes the ISR of both topics. Otherwise, only the backlog's may change.
        let live = Topic { faulty: matches!(work, Work::CatchUp | Work::Move | Work::Deletion), ..Topic::usual() };
        let backlog = match work {
            Work::Deletion => Topic { last: true, ..Topic::new(DELETED_PARTITIONS, 3) },
            Work::Move => Topic::new(12, 2),
            _ => Topic::usual(),
        };
        let backlog = Topic { faulty: true, is_inner: true, ..backlog.set("segment.bytes", SEGMENT_BYTES) };
        let has_slow_start = work == Work::CatchUp && self.cluster.system().is_kafka();
        let seconds = self.rig.options.seconds + if has_slow_start { KAFKA_START_SECONDS } else { 0 };
        let load = Load { warmup: 1, ..Load::end_to_end(RATE, seconds) };
        Trial::on(self.rig, self.cluster, &live, |live| {
            Trial::on(self.rig, self.cluster, &backlog, |backlog| {
                let stopped = self.cluster.controller()? % 3 + 1;
                self.prepare(work, backlog, stopped)?;
                let mut took = Duration::ZERO;
                let mut timed = || {
                    let start = Instant::now();
                    self.perform(work, backlog, stopped).map(|()| took = start.elapsed())
                };
                let measured = match has_live_load {
                    true => Some(live.load_and(self.client, &load, timed)?),
                    false => timed().map(|()| None)?,
                };
                Ok((took, measured))
            })
        })
    }

    fn prepare(&self, work: Work, backlog: &Trial, stopped: u32) -> anyhow::Result<()> {
        let records = Load::records(BACKLOG_RECORDS * u64::from(self.rig.options.seconds));
        if work == Work::CatchUp {
            self.cluster.stop_node(stopped)?;
        }
        match work {
            // The Java generator has 65,536 keys.
            Work::Compaction => backlog.load(Client::Java, &Load { keyed: true, ..records })?,
            Work::Deletion => {
                backlog.load(self.client, &Load { keyed: true, ..Load::records(20 * u64::from(DELETED_PARTITIONS)) })?
            }
            _ => backlog.load(self.client, &records)?,
        };
        host::settle(self.cluster.directory())?;
        if work == Work::ColdReader {
            host::evict(self.cluster.directory())?;
        }
        Ok(())
    }

    /// Returns when the work is done.
    fn perform(&self, work: Work, backlog: &Trial, stopped: u32) -> anyhow::Result<()> {
        let cluster = self.cluster;
        let name = &backlog.topic.name;
        let logs = cluster.logs_directory(1);
        // The live topic grows meanwhile, so the backlog never seems to be wholly gone.
        let until_shrunk = || until(|| Ok((host::bytes_on_disk(&logs) as f64) < backlog.bytes_sent() / 2.0));
        match (work, self.native) {
            (Work::Nothing, _) | (Work::Scrub, None) => Ok(()),
            (Work::Retention, _) => cluster.alter(name, "retention.bytes", "0").and_then(|()| until_shrunk()),
            (Work::ColdReader, _) => backlog.consume(self.client).map(drop),
            (Work::CatchUp, _) => cluster.start_node(stopped).and_then(|()| cluster.await_replicas(name)),
            (Work::Move, _) => cluster.raise_factor(name).and_then(|()| cluster.await_replicas(name)),
            (Work::Compaction, _) => cluster.alter(name, "cleanup.policy", "compact").and_then(|()| until_shrunk()),
            (Work::Deletion, _) => {
                cluster.delete(name)?;
                let is_cleared = |node| Ok(std::fs::read_dir(cluster.logs_directory(node))?.nth(100).is_none());
                (1..=3).try_for_each(|node| until(|| is_cleared(node)))
            }
            (Work::Scrub, Some(native)) => native.with_client(async |client| {
                client.admin().alter_settings([("log.scrub.interval.ms".to_owned(), Some("100".to_owned()))]).await
            }),
        }
    }
}
