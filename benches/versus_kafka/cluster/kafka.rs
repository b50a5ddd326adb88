//! Three nodes of Apache Kafka, each a broker and a KRaft controller.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use abreast_net::issue::{Authority, DAY};
use abreast_record::{ClusterId, NodeId};
use anyhow::{Context, bail};
use bytes::Bytes;
use kafka_protocol::records::RecordBatchDecoder;
use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{Cluster, System, Topic, free_ports};
use crate::load::{Client, Load};
use crate::process::{Process, wait_for};
use crate::rig::Rig;

const NODES: [u32; 3] = [1, 2, 3];
const CONTROLLER_PORTS: u16 = 20;
/// How a `PartitionChangeRecord` begins in the metadata log: its frame's version, and its key.
const PARTITION_CHANGE: [u8; 2] = [1, 5];

/// Those of `kafka-server-start.sh`, regions large enough that a full batch is not a humongous object, and compiler
/// threads that stay to be timed.
const JVM_OPTIONS: [&str; 8] = [
    "-server",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
    "-XX:G1HeapRegionSize=8m",
    "-XX:-UseDynamicNumberOfCompilerThreads",
];

/// The last two only make deleted topics leave the disk promptly.
const SETTINGS: &str = "\
process.roles=broker,controller
controller.listener.names=CONTROLLER
inter.broker.listener.name=DATA
auto.create.topics.enable=false
replica.fetch.max.bytes=8388608
replica.socket.receive.buffer.bytes=-1
socket.send.buffer.bytes=-1
socket.receive.buffer.bytes=-1
log.segment.delete.delay.ms=200
log.initial.task.delay.ms=1000
";

const TLS_SETTINGS: &str = "\
ssl.keystore.type=PEM
ssl.truststore.type=PEM
ssl.cipher.suites=TLS_AES_128_GCM_SHA256
ssl.endpoint.identification.algorithm=
";

pub struct Kafka<'a> {
    rig: &'a Rig<'a>,
    system: System,
    first_port: u16,
    nodes: RefCell<Vec<Process>>,
    changes_seen: Cell<usize>,
    directory: TempDir,
    _disks: Vec<TempDir>,
}

impl<'a> Kafka<'a> {
    /// No node runs yet.
    pub fn found(rig: &'a Rig<'a>, system: System, settings: &[(&str, String)]) -> anyhow::Result<Kafka<'a>> {
        let (first_port, directory) = (free_ports(Ipv4Addr::LOCALHOST)?, rig.scratch()?);
        let _disks = rig.link_to_disks(NODES.map(|node| directory.path().join(format!("node-{node}.data"))))?;
        let (nodes, changes_seen) = (RefCell::default(), 0.into());
        let kafka = Kafka { rig, system, first_port, nodes, changes_seen, directory, _disks };
        let authority = Authority::generate(ClusterId(fastrand::u64(..)))?;
        fs::write(kafka.ca_file(), &authority.certificate)?;
        for node in NODES {
            let issued = authority.issue_node(NodeId(node), &[], std::time::SystemTime::now() + DAY)?;
            fs::write(kafka.file(node, "pem"), issued.key + &issued.certificate)?;
            fs::write(kafka.file(node, "properties"), kafka.settings(node, settings))?;
            kafka.admin(&["format", "--config", &kafka.file(node, "properties").display().to_string()])?;
        }
        rig.describe("Kafka", &kafka.admin(&["version"])?["version"])?;
        Ok(kafka)
    }

    fn file(&self, node: u32, extension: &str) -> PathBuf {
        self.directory().join(format!("node-{node}.{extension}"))
    }

    fn ca_file(&self) -> PathBuf {
        self.directory().join("ca.pem")
    }

    fn address(&self, node: u32, above: u16) -> String {
        format!("{}:{}", Ipv4Addr::LOCALHOST, self.first_port + above + node as u16 - 1)
    }

    fn settings(&self, node: u32, further: &[(&str, String)]) -> String {
        let protocol = if self.system == System::KafkaTls { "SSL" } else { "PLAINTEXT" };
        let voters = NODES.map(|voter| format!("{voter}@{}", self.address(voter, CONTROLLER_PORTS))).join(",");
        let mut lines = vec![
            SETTINGS.to_owned(),
            format!("node.id={node}"),
            format!("log.dirs={}", self.file(node, "data").display()),
            format!("listeners=DATA://{},CONTROLLER://{}", self.address(node, 0), self.address(node, CONTROLLER_PORTS)),
            format!("listener.security.protocol.map=DATA:{protocol},CONTROLLER:{protocol}"),
            format!("controller.quorum.voters={voters}"),
        ];
        // As Abreast's shards do, these grow with the node's share of the cores.
        let threads = [("num.network.threads", 3), ("num.io.threads", 8), ("num.replica.fetchers", 4)];
        lines
            .extend(threads.map(|(name, least)| format!("{name}={}", (crate::host::cores() / NODES.len()).max(least))));
        if self.system == System::KafkaTls {
            lines.push(TLS_SETTINGS.to_owned());
            lines.push(format!("ssl.keystore.location={}", self.file(node, "pem").display()));
            lines.push(format!("ssl.truststore.location={}", self.ca_file().display()));
        }
        lines.extend(further.iter().map(|(name, value)| format!("{name}={value}")));
        lines.extend(self.rig.options.kafka_set.iter().map(|(name, value)| format!("{name}={value}")));
        lines.join("\n")
    }

    fn admin(&self, words: &[impl ToString]) -> anyhow::Result<Value> {
        let words: Vec<_> = words.iter().map(ToString::to_string).chain(self.connection(Client::Java)).collect();
        self.rig.tools.ask(Client::Java, &words)
    }

    fn start(&self, node: u32) -> anyhow::Result<Process> {
        let (mut java, heap) = (self.rig.tools.java("warn")?, &self.rig.options.kafka_heap);
        java.args(JVM_OPTIONS).args([format!("-Xms{heap}"), format!("-Xmx{heap}")]);
        java.arg("kafka.Kafka").arg(self.file(node, "properties"));
        Process::start(java.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(self.file(node, "log"))?))
    }

    fn all_listen(&self) -> anyhow::Result<bool> {
        for (node, process) in NODES.into_iter().zip(self.nodes.borrow_mut().iter_mut()) {
            if process.0.try_wait()?.is_some() {
                bail!("Kafka's node {node} stopped:\n{}", fs::read_to_string(self.file(node, "log"))?);
            }
        }
        Ok(NODES.iter().all(|&node| TcpStream::connect(self.address(node, 0)).is_ok()))
    }

    /// How many changes of leader or ISR are in this node's copy of the metadata log.
    fn changes_known_to(&self, node: u32) -> anyhow::Result<usize> {
        let mut log =
            Bytes::from(fs::read(self.file(node, "data").join(format!("__cluster_metadata-0/{:020}.log", 0)))?);
        // The last batch may be half written.
        let records = std::iter::from_fn(|| RecordBatchDecoder::decode(&mut log).ok()).flat_map(|batch| batch.records);
        let values = records.filter(|record| !record.control).filter_map(|record| record.value);
        Ok(values.filter(|value| value.starts_with(&PARTITION_CHANGE)).count())
    }
}

impl Cluster for Kafka<'_> {
    fn system(&self) -> System {
        self.system
    }

    fn directory(&self) -> &Path {
        self.directory.path()
    }

    fn data_ports(&self, node: u32) -> anyhow::Result<Vec<u16>> {
        Ok(vec![self.first_port + node as u16 - 1])
    }

    fn connection(&self, _: Client) -> Vec<String> {
        let mut words = vec!["--bootstrap-server".into(), NODES.map(|node| self.address(node, 0)).join(",")];
        if self.system == System::KafkaTls {
            words.extend(["--ca-file".into(), self.ca_file().display().to_string()]);
        }
        words
    }

    fn pids(&self) -> Vec<u32> {
        let mut nodes = self.nodes.borrow_mut();
        nodes
            .iter_mut()
            .filter_map(|node| node.0.try_wait().is_ok_and(|end| end.is_none()).then(|| node.0.id()))
            .collect()
    }

    fn launch(&self, topic: &Topic) -> anyhow::Result<()> {
        self.nodes.replace(NODES.into_iter().map(|node| self.start(node)).collect::<anyhow::Result<_>>()?);
        wait_for("Kafka to listen", || self.all_listen())?;
        self.create(topic)?;
        let one_record = Load::records(1).words(Client::Java);
        self.admin(&[one_record, vec!["--topic".into(), topic.name.clone()]].concat()).map(drop)
    }

    fn tune_for_cpu(&self) -> anyhow::Result<()> {
        // On a small host this is Kafka's default of one.
        self.admin(&["fetchers", "--count", &(crate::host::cores() / 8).max(1).to_string()]).map(drop)
    }

    fn create(&self, topic: &Topic) -> anyhow::Result<()> {
        let settings: Vec<_> = topic.settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let placement = match topic.replicas {
            Some([leader, second, third]) => format!("--replicas {leader},{second},{third}"),
            None => format!("--partitions {} --replication-factor {}", topic.partitions, topic.factor),
        };
        let line = format!("create --topic {} {placement} --config {}", topic.name, settings.join(","));
        self.admin(&line.split(' ').collect::<Vec<_>>()).map(drop)
    }

    fn delete(&self, topic: &str) -> anyhow::Result<()> {
        self.admin(&["delete", "--topic", topic]).map(drop)
    }

    fn alter(&self, topic: &str, setting: &str, value: &str) -> anyhow::Result<()> {
        self.admin(&["alter", "--topic", topic, "--name", setting, "--value", value]).map(drop)
    }

    fn raise_factor(&self, topic: &str) -> anyhow::Result<()> {
        self.admin(&["raise-factor", "--topic", topic]).map(drop)
    }

    fn stop_node(&self, node: u32) -> anyhow::Result<()> {
        let process = &mut self.nodes.borrow_mut()[node as usize - 1].0;
        crate::process::send(process.id(), Signal::SIGTERM)?;
        wait_for("Kafka's node to stop", || Ok(process.try_wait()?.is_some()))
    }

    fn kill_node(&self, node: u32) -> anyhow::Result<()> {
        let process = &mut self.nodes.borrow_mut()[node as usize - 1].0;
        Ok(process.kill().and_then(|()| process.wait().map(drop))?)
    }

    fn start_node(&self, node: u32) -> anyhow::Result<()> {
        self.nodes.borrow_mut()[node as usize - 1] = self.start(node)?;
        wait_for("Kafka to listen", || self.all_listen())
    }

    fn logs_directory(&self, node: u32) -> PathBuf {
        self.file(node, "data")
    }

    fn await_replicas(&self, topic: &str) -> anyhow::Result<()> {
        self.admin(&["await", "--topic", topic]).map(drop)
    }

    fn controller(&self) -> anyhow::Result<u32> {
        Ok(self.admin(&["controller"])?["controller"].as_u64().context("there is no controller")? as u32)
    }

    fn changes(&self) -> anyhow::Result<Vec<String>> {
        let known = NODES.into_iter().try_fold(0, |most, node| self.changes_known_to(node).map(|n| n.max(most)))?;
        let new = known.saturating_sub(self.changes_seen.replace(known));
        Ok(vec!["a partition's leader or ISR changed".into(); new])
    }
}
