//! A local cluster in which each node can run either binary.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use abreast::local::{Layout, Plan};
use serde_json::Value;

use crate::harness::*;

#[derive(Clone, Copy)]
pub enum Binary {
    Old,
    New,
}

/// A file that `tests/upgrade/run` has built from the first release.
pub fn of_first_release(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("FIRST_RELEASE").expect("tests/upgrade/run sets FIRST_RELEASE")).join(name)
}

impl Binary {
    fn path(self) -> PathBuf {
        match self {
            Binary::Old => of_first_release("abreast"),
            Binary::New => PROGRAM.into(),
        }
    }

    fn version(self) -> &'static str {
        match self {
            Binary::Old => "0.1.0",
            Binary::New => env!("CARGO_PKG_VERSION"),
        }
    }

    /// Nodes are started through a link, which is replaced as a package would replace the binary.
    fn install_as(self, link: &Path) {
        let _ = std::fs::remove_file(link);
        std::os::unix::fs::symlink(self.path(), link).unwrap();
    }
}

pub struct MixedCluster {
    pub cluster: Cluster,
}

impl MixedCluster {
    /// Has the old `abreast dev` found a cluster with these options, and starts every node with the old binary.
    pub async fn found_by_first_release(options: &str) -> MixedCluster {
        let (directory, ports) = (scratch(), Ports::take());
        let settings = [
            "broker.session.timeout.ms=2500",
            "num.shards=2",
            "offsets.topic.num.partitions=3",
            "group.initial.rebalance.delay.ms=0",
            "log.cleaner.backoff.ms=200",
            "leader.imbalance.check.interval.seconds=1",
        ];
        let line = format!("dev {options} --port {} --set {} --dir", ports.0, settings.join(" --set "));
        let mut dev =
            program_at(&Binary::Old.path(), &line).arg(directory.path()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(dev.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with("ready")));
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(dev.id() as i32), Signal::SIGTERM).unwrap();
        assert!(dev.wait().unwrap().success());

        let link = directory.path().join("abreast");
        Binary::Old.install_as(&link);
        let layout = Layout::open(directory.path(), &Plan::default()).unwrap();
        let mixed = MixedCluster { cluster: Cluster::run_in(directory, ports, layout, &link).await };
        mixed.run(Binary::Old, "cluster status --wait=60", "");
        mixed
    }

    /// Runs a command that must succeed, and returns its output. Tasks of the test go on meanwhile.
    pub fn run(&self, binary: Binary, line: &str, input: &str) -> String {
        let output = run(self.cluster.command_of(&binary.path(), line), input.as_bytes());
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{line}: {stdout}{stderr}");
        stdout
    }

    pub async fn stop(&mut self, node: u32) {
        self.cluster.stop([node]).await;
    }

    /// Returns once the node is in sync and votes again.
    pub async fn start(&mut self, node: u32, binary: Binary) {
        binary.install_as(&self.cluster.file("abreast"));
        self.cluster.start([node]).await;
        self.run(binary, "cluster status --wait=60", "");
    }

    pub async fn restart(&mut self, node: u32, binary: Binary) {
        self.stop(node).await;
        self.start(node, binary).await;
    }

    pub fn assert_status(&self, level: u16, binaries: &[Binary]) {
        let status: Value =
            serde_json::from_str(&self.run(Binary::New, "cluster status --wait=60 --json", "")).unwrap();
        let versions: Vec<_> =
            status["nodes"].as_array().unwrap().iter().map(|node| node["version"].as_str()).collect();
        let expected: Vec<_> = binaries.iter().map(|binary| Some(binary.version())).collect();
        assert_eq!((status["feature_level"].as_u64(), versions), (Some(level.into()), expected));
    }

    /// `abreast cluster upgrade` fails, and names exactly these nodes.
    pub fn assert_in_the_way(&self, old: &[u32], dead: &[u32]) {
        let output = self.cluster.run("cluster upgrade", b"");
        let error = String::from_utf8(output.stderr).unwrap();
        let named =
            |words: &str| (1..=9).filter(|node| error.contains(&format!("node {node} {words}"))).collect::<Vec<u32>>();
        assert_eq!(
            (output.status.code(), &*named("runs version 0.1.0"), &*named("does not answer")),
            (Some(1), old, dead),
            "{error}"
        );
    }

    pub async fn assert_old_binary_stops(&mut self, node: u32, message: &str) {
        Binary::Old.install_as(&self.cluster.file("abreast"));
        self.cluster.nodes.start(NodeId(node)).unwrap();
        let (ended, status) =
            eventually(async || self.cluster.nodes.reap().pop().ok_or("the old binary still runs")).await;
        let last_line = self.cluster.nodes.last_log_line(ended);
        assert!(
            ended == NodeId(node) && status.code() == Some(1) && last_line.contains(message),
            "{status}: {last_line}"
        );
    }
}
