//! What every measurement works with: the options, the tools, a place for data, and the results so far.

use std::cell::{Cell, RefCell};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Context;
use serde_json::Value;
use tempfile::TempDir;

use crate::cluster::{Cluster, Kafka, Native, Shape, System};
use crate::host;
use crate::load::{Client, Way};
use crate::network::Network;
use crate::options::Options;
use crate::process::check_interrupt;
use crate::results::{Key, Results};
use crate::tables::number;
use crate::tools::Tools;

pub struct Rig<'a> {
    pub options: &'a Options,
    pub tools: Tools,
    pub results: RefCell<Results>,
    /// Where Abreast's nodes listen.
    pub host: Cell<Ipv4Addr>,
    doing: RefCell<String>,
    start: Instant,
}

impl<'a> Rig<'a> {
    pub fn new(options: &'a Options, results: Results) -> anyhow::Result<Rig<'a>> {
        std::fs::create_dir_all(&options.dir).with_context(|| format!("cannot create {:?}", options.dir))?;
        let (tools, host, start) = (Tools::new(&options.program)?, Ipv4Addr::LOCALHOST.into(), Instant::now());
        let rig = Rig { options, tools, results: results.into(), host, doing: RefCell::default(), start };
        rig.describe("Machine", &host::describe()?.into())?;
        Ok(rig)
    }

    /// An empty directory, on a disk that is done with what came before.
    pub fn scratch(&self) -> anyhow::Result<TempDir> {
        host::settle(&self.options.dir)?;
        Ok(tempfile::Builder::new().prefix("versus-kafka-").tempdir_in(self.options.dir.canonicalize()?)?)
    }

    /// Makes each of these directories a link to a new directory on one of `--disks`, in turn.
    pub fn link_to_disks(&self, links: impl IntoIterator<Item = PathBuf>) -> anyhow::Result<Vec<TempDir>> {
        let link = |(link, disk): (PathBuf, &PathBuf)| {
            let target = tempfile::Builder::new().prefix("versus-kafka-").tempdir_in(disk.canonicalize()?)?;
            std::fs::create_dir_all(&link).and_then(|()| std::fs::remove_dir(&link))?;
            Ok(std::os::unix::fs::symlink(target.path(), link).map(|()| target)?)
        };
        links.into_iter().zip(self.options.disks.iter().cycle()).map(link).collect()
    }

    pub fn use_network(&self, network: Network) -> anyhow::Result<()> {
        self.host.set(network.host());
        network.apply()
    }

    pub fn found(&'a self, system: System) -> anyhow::Result<Box<dyn Cluster + 'a>> {
        Ok(match system {
            System::Abreast => Box::new(Native::found(self, &Shape::default())?),
            System::AbreastTcp => Box::new(Native::found(self, &Shape { uses_tcp: true, ..Shape::default() })?),
            System::Kafka | System::KafkaTls => Box::new(Kafka::found(self, system, &[])?),
        })
    }

    pub fn change(&self, change: impl FnOnce(&mut Results)) -> anyhow::Result<()> {
        change(&mut self.results.borrow_mut());
        self.results.borrow().write(&self.options.json)
    }

    pub fn say(&self, line: &str) {
        println!("{:5.0} s  {line}", self.start.elapsed().as_secs_f64());
    }

    pub fn describe(&self, what: &str, text: &Value) -> anyhow::Result<()> {
        let text = text.as_str().with_context(|| format!("{what} has no description"))?;
        self.change(|results| drop(results.setup.insert(what.into(), text.into())))
    }

    pub fn record(&self, [group, figure, case]: [&str; 3], value: f64, unit: &str) -> anyhow::Result<()> {
        anyhow::ensure!(value.is_finite(), "{figure} of {case} came to {value}");
        self.say(&format!("{group:16} {figure:22} {case:24} {:>10} {unit}", number(value)));
        let key = Key { group: group.into(), figure: figure.into(), case: case.into() };
        self.change(|results| results.add(key, unit, value, self.options.append))
    }

    /// A failure is saved and fails the run in the end, but the other measurements go on.
    pub fn attempt(&self, what: String, work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        check_interrupt()?;
        self.doing.replace(what.clone());
        let Err(error) = work() else { return Ok(()) };
        check_interrupt()?;
        self.say(&format!("FAILED: {what}: {error:#}"));
        self.change(|results| results.failures.push(format!("{what}: {error:#}")))
    }

    pub fn note_repeat(&self, why: &anyhow::Error) -> anyhow::Result<()> {
        let note = format!("{}: {why}", self.doing.borrow());
        self.say(&format!("REPEATING: {note}"));
        self.change(|results| results.repeats.push(note))
    }

    /// Measures in the best of these ways. All are tried the first time, and the best is kept.
    pub fn in_best_way<T>(
        &self,
        (row, system, ways): (&str, System, &[Way]),
        (unit, more_is_better): (&str, bool),
        figure: impl Fn(&T) -> f64,
        mut measure: impl FnMut(Way) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let choice = format!("{row} on {}", system.name());
        let chosen = self.results.borrow().clients.get(&choice).copied();
        if let Some(way) = if let [only] = ways { Some(*only) } else { chosen } {
            return measure(way);
        }
        let mut tried = Vec::new();
        for &way in ways {
            let measured = measure(way)?;
            self.record(["clients", row, &format!("{}, {way}", system.name())], figure(&measured), unit)?;
            if way.client == Client::Librdkafka {
                self.describe("librdkafka", &self.tools.ask(way.client, &["version".into()])?["version"])?;
            }
            tried.push((way, measured));
        }
        let merit = |measured: &T| if more_is_better { figure(measured) } else { -figure(measured) };
        let best = tried.into_iter().max_by(|(_, one), (_, other)| merit(one).total_cmp(&merit(other)));
        let (way, measured) = best.context("there is no client")?;
        self.change(|results| _ = results.clients.insert(choice, way))?;
        Ok(measured)
    }
}
