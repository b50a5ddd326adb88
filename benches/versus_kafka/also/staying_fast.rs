//! Latency from producer to consumer at a steady rate, while the nodes also work on the backlog of another topic.

use abreast_client::TopicChange;
use anyhow::ensure;

use crate::cluster::{Cluster, Native, Shape, Topic};
use crate::host;
use crate::load::{Client, Load};
use crate::rig::Rig;
use crate::trial::{Measured, Trial};

const GROUP: &str = "staying_fast";
const RATE: u64 = 20_000;
/// For each second that is measured.
const BACKLOG_RECORDS: u64 = 200_000;
const SEGMENT_BYTES: u64 = 4 << 20;

struct Scene<'a> {
    rig: &'a Rig<'a>,
    cluster: Native,
    load: Load,
}

type Case = fn(&Scene) -> anyhow::Result<Measured>;

pub fn run(rig: &Rig) -> anyhow::Result<()> {
    let shape = Shape { settings: vec![("log.retention.check.interval.ms", "200".into())], ..Shape::default() };
    let load = Load { warmup: 1, ..Load::end_to_end(RATE, rig.options.seconds) };
    let cases: [(&str, Case); 4] = [
        ("quiet", |scene| {
            scene.with_backlog(false, |backlog| scene.fill(backlog).and_then(|()| scene.live(|| Ok(()))))
        }),
        ("retention deleting", |scene| scene.retention()),
        ("a cold reader", |scene| scene.cold_reader()),
        ("a follower catching up", |scene| scene.catching_up()),
    ];
    let mut quiet = None;
    for (case, measure) in cases {
        rig.attempt(format!("{GROUP}, {case}"), || {
            let measured = measure(&Scene { rig, cluster: Native::running(rig, &shape)?, load })?;
            let p99 = measured.outcome.latency()?.p99;
            rig.record([GROUP, "p99 at 20 MB/s", case], p99, "ms")?;
            rig.record([GROUP, "largest node", case], measured.most_resident_mib, "MiB")?;
            quiet.iter().try_for_each(|quiet| rig.record([GROUP, "p99 against quiet", case], p99 / quiet, "times"))?;
            quiet = quiet.or((case == "quiet").then_some(p99));
            Ok(())
        })?;
    }
    Ok(())
}

impl Scene<'_> {
    fn with_backlog(
        &self,
        faulty: bool,
        work: impl FnMut(&Trial) -> anyhow::Result<Measured>,
    ) -> anyhow::Result<Measured> {
        let topic = Topic { faulty, last: true, ..Topic::usual().set("segment.bytes", SEGMENT_BYTES) };
        Trial::on(self.rig, &self.cluster, &topic, work)
    }

    fn fill(&self, backlog: &Trial) -> anyhow::Result<()> {
        backlog.load(Client::Native, &Load::records(BACKLOG_RECORDS * u64::from(self.load.seconds)))?;
        host::settle(self.cluster.directory())
    }

    /// The action cannot be done twice, so neither can this.
    fn live(&self, action: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<Measured> {
        let mut action = Some(action);
        Trial::on(self.rig, &self.cluster, &Topic { last: true, ..Topic::usual() }, |live| match action.take() {
            Some(action) => live.load_and(Client::Native, &self.load, action),
            None => anyhow::bail!("the ISR did not stay whole"),
        })
    }

    fn retention(&self) -> anyhow::Result<Measured> {
        self.with_backlog(false, |backlog| {
            self.fill(backlog)?;
            let (name, keep_nothing) = (&backlog.topic.name, TopicChange::new().set("retention.bytes", 0));
            let measured = self.live(|| {
                self.cluster.with_client(async |client| client.admin().alter_topic(name, keep_nothing).await)
            })?;
            let left: u64 = self.cluster.partitions(name)?.iter().filter_map(|partition| partition.size_bytes).sum();
            ensure!((left as f64) < backlog.bytes_sent() / 2.0, "retention left {left} bytes");
            Ok(measured)
        })
    }

    fn cold_reader(&self) -> anyhow::Result<Measured> {
        self.with_backlog(false, |backlog| {
            self.fill(backlog)?;
            host::evict(self.cluster.directory())?;
            let mut reader = None;
            let measured =
                self.live(|| backlog.begin(Client::Native, &Load::consume()).map(|begun| reader = Some(begun)))?;
            let read = backlog.check(&*reader.ok_or(anyhow::anyhow!("the reader never began"))?)?;
            self.rig.record([GROUP, "the reader", "a cold reader"], read.mb_per_second(), "MB/s")?;
            Ok(measured)
        })
    }

    fn catching_up(&self) -> anyhow::Result<Measured> {
        let live = Topic { faulty: true, last: true, ..Topic::usual() };
        self.with_backlog(true, |backlog| {
            Trial::on(self.rig, &self.cluster, &live, |live| {
                self.cluster.stop(&[self.cluster.controller()? % 3 + 1])?;
                self.fill(backlog)?;
                let measured = live.load_and(Client::Native, &self.load, || self.cluster.revive())?;
                self.cluster.await_replicas(&backlog.topic.name)?;
                backlog.count().map(|_| measured)
            })
        })
    }
}
