//! Copying a backlog from Kafka into Abreast: with `abreast mirror`, and with MirrorMaker 2.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::cluster::{Cluster, Kafka, Native, Shape, System, Topic};
use crate::load::{Client, Load};
use crate::process::{Process, check_interrupt};
use crate::rig::Rig;
use crate::trial::Trial;
use crate::{host, warm};

const GROUP: &str = "mirror";
/// Of 1 KiB, for each of `--seconds`.
const BACKLOG_RECORDS: u64 = 400_000;
const LIVE_RATE: u64 = 20_000;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_COPY_TIME: Duration = Duration::from_secs(600);

/// Large batches and buffers, as for copying a backlog.
const MIRROR_MAKER_SETTINGS: &str = "\
clusters=kafka,abreast
kafka->abreast.enabled=true
replication.policy.class=org.apache.kafka.connect.mirror.IdentityReplicationPolicy
replication.factor=3
tasks.max=4
offset.storage.partitions=1
status.storage.partitions=1
offset.lag.max=100000
emit.heartbeats.enabled=false
sync.topic.acls.enabled=false
abreast.producer.batch.size=1000000
abreast.producer.linger.ms=50
abreast.producer.buffer.memory=67108864
abreast.producer.send.buffer.bytes=-1
kafka.consumer.max.partition.fetch.bytes=4194304
kafka.consumer.max.poll.records=10000
kafka.consumer.receive.buffer.bytes=-1
";

/// The source with its backlog.
struct Scene<'a> {
    rig: &'a Rig<'a>,
    source: String,
    topic: &'a str,
    records: u64,
    /// The size of the backlog's batches, in words.
    batches: &'a str,
}

fn bootstrap(cluster: &dyn Cluster) -> String {
    cluster.connection(Client::Java).swap_remove(1)
}

pub fn run<'a>(rig: &'a Rig<'a>) -> anyhow::Result<()> {
    let kafka = Kafka::found(rig, System::Kafka, &[])?;
    kafka.launch(&Topic::usual())?;
    let records = BACKLOG_RECORDS * u64::from(rig.options.seconds);
    let small = Load { records: Some(records), ..Load::with_defaults(0) };
    [("1 MB", Load::records(records)), ("16 KiB", small)].iter().try_for_each(|(batches, load)| {
        Trial::on(rig, &kafka, &Topic { faulty: true, ..Topic::usual() }, |backlog| {
            backlog.load(Client::Java, load)?;
            // Reading it warms Kafka, and leaves the backlog in the page cache.
            (0..3).try_for_each(|_| backlog.count().map(drop))?;
            warm::await_quiet(&kafka.pids())?;
            let scene = Scene { rig, source: bootstrap(&kafka), topic: &backlog.topic.name, records, batches };
            (0..rig.options.runs()).try_for_each(|_| {
                scene.copy_backlog(false)?;
                scene.copy_backlog(true)?;
                scene.copy_beside_live_load()
            })
        })
    })
}

impl Scene<'_> {
    fn start_mirror(&self, target: &Native) -> anyhow::Result<()> {
        let mut command = Command::new(&self.rig.options.program);
        command.args(["mirror", "start", "--source", &self.source, "--topics", self.topic]);
        Process::succeed(command.args(target.connection(Client::Native)).stdout(Stdio::null()))
    }

    fn start_mirror_maker(&self, target: &Native) -> anyhow::Result<Process> {
        let file = target.directory().join("mirror-maker.properties");
        let own = format!(
            "topics={}\nkafka.bootstrap.servers={}\nabreast.bootstrap.servers={}\n",
            self.topic,
            self.source,
            bootstrap(target)
        );
        std::fs::write(&file, own + MIRROR_MAKER_SETTINGS)?;
        let mut java = self.rig.tools.mirror_maker();
        Process::start(java.arg(file).args(["--clusters", "abreast"]).stdin(Stdio::null()).stdout(Stdio::null()))
    }

    fn copied(&self, target: &Native) -> u64 {
        let partitions = target.partitions(self.topic).unwrap_or_default();
        partitions.iter().filter_map(|partition| partition.high_watermark).map(|end| end.0).sum()
    }

    /// Only the last three quarters of the backlog are timed, so that a JVM's start does not count.
    fn copy_backlog(&self, by_mirror_maker: bool) -> anyhow::Result<()> {
        let target = Native::running(self.rig, &Shape::default())?;
        let maker = by_mirror_maker.then(|| self.start_mirror_maker(&target)).transpose()?;
        if !by_mirror_maker {
            self.start_mirror(&target)?;
        }
        let pids: Vec<_> = target.pids().into_iter().chain(maker.iter().map(|maker| maker.0.id())).collect();
        let cpu = || pids.iter().copied().map(host::cpu_seconds).sum::<anyhow::Result<f64>>();
        let (start, mut most_memory) = (Instant::now(), 0f64);
        let mut reach = |records: u64| loop {
            let copied = self.copied(&target);
            most_memory = target.pids().into_iter().flat_map(host::resident_mib).fold(most_memory, f64::max);
            if copied >= records {
                return anyhow::Ok((Instant::now(), copied, cpu()?));
            }
            check_interrupt()?;
            anyhow::ensure!(start.elapsed() < MAX_COPY_TIME, "the copy has got no further than {copied} records");
            std::thread::sleep(POLL_INTERVAL);
        };
        let ((began, first, cpu_before), (ended, last, cpu_after)) = (reach(self.records / 4)?, reach(self.records)?);
        let bytes = (last - first) as f64 * 1024.0;
        let case = &format!("{}, {}", self.batches, if by_mirror_maker { "MirrorMaker 2" } else { "abreast mirror" });
        self.rig.record([GROUP, "speed", case], bytes / 1e6 / (ended - began).as_secs_f64(), "MB/s")?;
        self.rig.record([GROUP, "CPU", case], (cpu_after - cpu_before) / bytes * f64::from(1 << 30), "s/GiB")?;
        self.rig.record([GROUP, "largest node", case], most_memory, "MiB")
    }

    fn copy_beside_live_load(&self) -> anyhow::Result<()> {
        let target = Native::running(self.rig, &Shape::default())?;
        let load = Load { warmup: 1, ..Load::end_to_end(LIVE_RATE, 2 * self.rig.options.seconds) };
        Trial::on(self.rig, &target, &Topic { faulty: true, last: true, ..Topic::usual() }, |live| {
            let quiet = live.load(Client::Native, &load)?.outcome.latency()?.p99;
            let mut began = Instant::now();
            let start = || self.start_mirror(&target).map(|()| began = Instant::now());
            let beside = live.load_and(Client::Native, &load, start)?.outcome.latency()?.p99;
            let (copied, took) = (self.copied(&target), began.elapsed());
            anyhow::ensure!(copied < self.records, "the copy ended before the live load");
            let case = &format!("{}, abreast mirror beside live writes", self.batches);
            self.rig.record([GROUP, "speed", case], copied as f64 * 1024.0 / 1e6 / took.as_secs_f64(), "MB/s")?;
            self.rig.record([GROUP, "live p99", case], beside, "ms")?;
            self.rig.record([GROUP, "against quiet", case], beside / quiet, "times")
        })
    }
}
