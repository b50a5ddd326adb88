use std::io::Write;
use std::net::UdpSocket;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

pub use abreast::local::Signal;
use abreast::local::{Layout, LocalCluster, Plan};
pub use abreast_client::*;
use abreast_net::Dialer;
use abreast_net::hello::{self, Purpose, Stream};
use abreast_net::tls::ClientTls;
use futures_util::TryStreamExt;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_abreast");
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Keeps fencing out of a test, so that it cannot pass for an eviction.
pub const NO_FENCING: (&str, &str) = ("broker.session.timeout.ms", "600000");

/// A run of 100 ports. Its last one is held, to keep other tests off it.
pub struct Ports(pub u16, #[expect(dead_code)] UdpSocket);

impl Ports {
    pub fn take() -> Ports {
        let mut firsts = std::iter::repeat_with(|| 100 * fastrand::u16(150..320));
        firsts.find_map(|first| Some(Ports(first, UdpSocket::bind(("127.0.0.1", first + 99)).ok()?))).unwrap()
    }
}

pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn ids<const N: usize>(nodes: [u32; N]) -> Vec<NodeId> {
    nodes.map(NodeId).to_vec()
}

pub fn numbers(range: std::ops::Range<u64>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

pub fn pairs(settings: &[(&str, &str)]) -> Vec<(String, String)> {
    settings.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

/// Waits until `look` gives `Ok`. Its last `Err` is shown if it never does.
pub async fn eventually<T, E: std::fmt::Debug>(mut look: impl AsyncFnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match look().await {
            Ok(value) => return value,
            Err(seen) => assert!(Instant::now() < deadline, "still waiting, and last saw {seen:?}"),
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

pub fn holds<T>(seen: T, condition: impl FnOnce(&T) -> bool) -> Result<T, T> {
    if condition(&seen) { Ok(seen) } else { Err(seen) }
}

fn transport() -> Transport {
    if std::env::var("TEST_TRANSPORT").is_ok_and(|name| name == "tcp") { Transport::Tcp } else { Transport::Quic }
}

pub struct Setup {
    plan: Plan,
    own_settings: Vec<(u32, String, String)>,
}

/// For a test that sends raw requests, which must arrive at the shard that owns their partition or group.
pub const ONE_SHARD: (&str, &str) = ("num.shards", "1");

/// The session timeout is longer than the default and early eviction is off, so that a busy test machine evicts nobody.
pub fn nodes(count: u32) -> Setup {
    let settings =
        pairs(&[("broker.session.timeout.ms", "2500"), ("replica.stall.time.max.ms", "-1"), ("num.shards", "3")]);
    Setup { plan: Plan { nodes: Some(count), settings, ..Plan::default() }, own_settings: Vec::new() }
}

impl Setup {
    pub fn dedicated(mut self, controllers: u32) -> Setup {
        self.plan.dedicated_controllers = Some(controllers);
        self
    }

    pub fn set(mut self, (name, value): (&str, &str)) -> Setup {
        self.plan.settings.retain(|(old, _)| old != name);
        self.plan.settings.push((name.into(), value.into()));
        self
    }

    pub fn secure(self) -> Setup {
        self.set(("authentication.enable", "true")).set(("super.users", "User:admin"))
    }

    pub fn set_on(mut self, node: u32, name: &str, value: &str) -> Setup {
        self.own_settings.push((node, name.into(), value.into()));
        self
    }

    pub async fn start(mut self) -> Cluster {
        let (directory, ports) = (scratch(), Ports::take());
        self.plan.port = Some(ports.0);
        let mut layout = Layout::open(directory.path(), &self.plan).unwrap();
        // Most clusters use both transports. TEST_TRANSPORT=tcp makes all nodes and the test's client use TCP.
        if self.plan.settings.iter().all(|(name, _)| name != "replication.transport") {
            for node in layout.node_ids().into_iter().filter(|node| node.0 == 2 || transport() == Transport::Tcp) {
                layout.set(node, &pairs(&[("replication.transport", "tcp")])).unwrap();
            }
        }
        for (node, name, value) in self.own_settings {
            layout.set(NodeId(node), &[(name, value)]).unwrap();
        }
        Cluster::run_in(directory, ports, layout, Path::new(PROGRAM)).await
    }
}

impl Cluster {
    /// Starts every node of a cluster that has been founded in `directory`.
    pub async fn run_in(directory: tempfile::TempDir, ports: Ports, layout: Layout, program: &Path) -> Cluster {
        let mut nodes = LocalCluster::new(layout, program);
        nodes.start_all().unwrap();
        nodes.ready(PATIENCE).await.unwrap();
        let everyone: Vec<_> = nodes
            .layout
            .node_ids()
            .iter()
            .map(|&id| nodes.layout.settings(id).unwrap().listener().to_string())
            .collect();
        let admin = std::fs::read(directory.path().join("admin.pem")).unwrap();
        let has_one_tcp_connection = nodes.layout.settings(NodeId(1)).unwrap().max_connections == 1;
        let client = Client::builder(everyone.join(","))
            .client_certificate(admin.clone(), admin)
            .transport(if has_one_tcp_connection { Transport::Quic } else { transport() })
            .connect_timeout(PATIENCE)
            .request_timeout(PATIENCE)
            .connect()
            .await
            .unwrap();
        Cluster { nodes, admin: client.admin(), client, _directory: directory, _ports: ports }
    }
}

pub struct Cluster {
    pub nodes: LocalCluster,
    pub client: Client,
    pub admin: Admin,
    _directory: tempfile::TempDir,
    _ports: Ports,
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for node in self.nodes.layout.node_ids() {
                eprintln!("--- node {node}\n{}", self.log(node.0));
            }
        }
    }
}

impl Cluster {
    /// One partition, on these nodes.
    pub async fn topic<const N: usize>(&self, name: &str, replicas: [u32; N], settings: &[(&str, &str)]) {
        let topic = NewTopic::new(name).assignment(vec![ids(replicas)]);
        self.admin
            .create_topic(settings.iter().fold(topic, |topic, (name, value)| topic.set(*name, value)))
            .await
            .unwrap();
    }

    pub async fn partition(&self, topic: &str) -> PartitionDescription {
        self.admin.describe_topic(topic).await.unwrap().partitions.remove(0)
    }

    pub async fn until(&self, topic: &str, condition: impl Fn(&PartitionDescription) -> bool) -> PartitionDescription {
        eventually(async || holds(self.partition(topic).await, &condition)).await
    }

    pub async fn until_isr<const N: usize>(&self, topic: &str, isr: [u32; N]) -> PartitionDescription {
        self.until(topic, |partition| partition.isr == ids(isr)).await
    }

    /// Every replica is in sync and holds all that the leader does.
    pub async fn until_level(&self, topic: &str) {
        let is_level = |partition: &PartitionDescription| {
            partition.isr == partition.replicas
                && partition.log_ends.values().all(|end| end.is_some() && *end == partition.high_watermark)
        };
        eventually(async || {
            holds(self.admin.describe_topic(topic).await.unwrap().partitions, |all| all.iter().all(is_level))
        })
        .await;
    }

    pub async fn write_with(&self, producer: ProducerBuilder, topic: &str, values: &[String]) -> Result<(), Error> {
        let producer = producer.build();
        for value in values {
            producer.send(topic, Record::new(value.clone())).await?;
        }
        producer.close().await
    }

    pub async fn write(&self, topic: &str, range: std::ops::Range<u64>) {
        self.write_with(self.client.producer(), topic, &numbers(range)).await.unwrap();
    }

    pub async fn records(&self, topic: &str) -> Vec<ConsumedRecord> {
        let consumer = self.client.consumer(topic).start(Position::Beginning).until_end().build().await.unwrap();
        consumer.try_collect().await.unwrap()
    }

    pub async fn read(&self, topic: &str) -> Vec<String> {
        self.records(topic).await.into_iter().map(text).collect()
    }

    /// The node and reason of each of the topic's events of one kind.
    pub async fn reasons(&self, topic: &str, kind: &str) -> Vec<(u32, String)> {
        let events = self.admin.events(Some(topic), 0, Duration::ZERO).await.unwrap().events;
        events
            .into_iter()
            .filter(|event| event.kind == kind)
            .map(|event| (event.node.unwrap().0, event.reason))
            .collect()
    }

    pub async fn controller(&self) -> u32 {
        eventually(async || self.admin.active_controller().await.unwrap().ok_or("no controller")).await.0
    }

    pub fn kill<const N: usize>(&mut self, nodes: [u32; N]) {
        self.nodes.kill(&ids(nodes));
    }

    pub async fn stop<const N: usize>(&mut self, nodes: [u32; N]) {
        self.nodes.stop(&ids(nodes)).await.unwrap();
    }

    /// Restarts a node with further settings.
    pub async fn restart_with(&mut self, node: u32, settings: &[(&str, &str)]) {
        self.stop([node]).await;
        self.nodes.layout.set(NodeId(node), &pairs(settings)).unwrap();
        self.start([node]).await;
    }

    pub async fn start<const N: usize>(&mut self, nodes: [u32; N]) {
        ids(nodes).into_iter().for_each(|node| self.nodes.start(node).unwrap());
        self.nodes.ready(PATIENCE).await.unwrap();
    }

    /// Returns once every thread of the node has stopped.
    pub async fn pause(&self, node: u32) {
        self.nodes.signal(NodeId(node), Signal::SIGSTOP);
        let tasks = PathBuf::from(format!("/proc/{}/task", self.nodes.pid(NodeId(node)).unwrap()));
        let states = || {
            tasks
                .read_dir()
                .unwrap()
                .flatten()
                .filter_map(|task| std::fs::read_to_string(task.path().join("stat")).ok())
        };
        eventually(async || holds(states().collect::<Vec<_>>(), |all| all.iter().all(|state| state.contains(") T "))))
            .await;
    }

    pub fn resume(&self, node: u32) {
        self.nodes.signal(NodeId(node), Signal::SIGCONT);
    }

    pub fn log(&self, node: u32) -> String {
        std::fs::read_to_string(self.nodes.layout.log_file(NodeId(node))).unwrap_or_default()
    }

    pub fn data(&self, node: u32) -> PathBuf {
        self.nodes.layout.node_directory(NodeId(node)).join("data")
    }

    /// The segment files of a partition directory such as `1-0`, in order.
    pub fn segments(&self, node: u32, partition: &str) -> Vec<PathBuf> {
        let entries = self.data(node).join("partitions").join(partition).read_dir().into_iter().flatten();
        let mut files: Vec<_> = entries
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|end| end == "log"))
            .collect();
        files.sort();
        files
    }

    pub async fn until_identical<const N: usize>(&self, nodes: [u32; N], partition: &str) {
        let stored = |node| {
            self.segments(node, partition)
                .iter()
                .map(|path| std::fs::read(path).unwrap_or_default())
                .collect::<Vec<_>>()
                .concat()
        };
        let identical = || {
            let first = stored(nodes[0]);
            !first.is_empty() && nodes[1..].iter().all(|&node| stored(node) == first)
        };
        eventually(async || identical().then_some(()).ok_or("the replicas' batches differ")).await;
    }

    pub fn settings(&self, node: u32) -> &abreast_config::NodeSettings {
        self.nodes.layout.settings(NodeId(node)).unwrap()
    }

    pub fn address(&self, node: u32) -> String {
        self.settings(node).listener().to_string()
    }

    /// In the cluster's folder.
    pub fn file(&self, name: &str) -> PathBuf {
        self.nodes.layout.directory().join(name)
    }

    /// A stream to a node's first shard, for requests that the client would never make.
    pub async fn raw(&self, node: u32) -> Stream {
        let connection =
            Dialer::new(ClientTls::new(None, None).unwrap()).connect(&self.address(node), None).await.unwrap();
        hello::open(&connection, Purpose::Requests, None).await.unwrap().0
    }

    pub fn command(&self, line: &str) -> Command {
        self.command_of(Path::new(PROGRAM), line)
    }

    pub fn command_of(&self, binary: &Path, line: &str) -> Command {
        let mut command = program_at(binary, line);
        command
            .args(["--bootstrap-server", &self.nodes.layout.bootstrap()])
            .env("ABREAST_CERT_FILE", self.file("admin.pem"));
        command
    }

    pub fn run(&self, line: &str, input: &[u8]) -> Output {
        run(self.command(line), input)
    }

    pub fn succeeds(&self, line: &str, input: &[u8]) -> Vec<u8> {
        let output = self.run(line, input);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    pub fn json(&self, line: &str) -> serde_json::Value {
        serde_json::from_slice(&self.succeeds(&format!("{line} --json"), b"")).unwrap()
    }
}

pub fn text(record: ConsumedRecord) -> String {
    String::from_utf8(record.value.unwrap().to_vec()).unwrap()
}

pub fn program(line: &str) -> Command {
    program_at(Path::new(PROGRAM), line)
}

pub fn program_at(binary: &Path, line: &str) -> Command {
    let mut command = Command::new(binary);
    command.args(line.split_whitespace());
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("ABREAST_")) {
        command.env_remove(name);
    }
    command
}

pub fn run(mut command: Command, input: &[u8]) -> Output {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

#[track_caller]
pub fn assert_fails(output: Output, expected: &[&str]) {
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && expected.iter().all(|words| error.contains(words)),
        "expected {expected:?} in: {error}"
    );
}

pub fn because(node: u32, reason: &str) -> (u32, String) {
    (node, reason.to_owned())
}

/// The bytes of every file below a directory, by relative path.
pub fn files_in(directory: &Path) -> std::collections::BTreeMap<PathBuf, Vec<u8>> {
    let mut files = std::collections::BTreeMap::new();
    for entry in directory.read_dir().unwrap().flatten() {
        let name = PathBuf::from(entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            files.extend(files_in(&entry.path()).into_iter().map(|(inner, bytes)| (name.join(inner), bytes)));
        } else {
            files.insert(name, std::fs::read(entry.path()).unwrap());
        }
    }
    files
}

/// Copies a data directory, without the file that only takes up space.
pub fn copy_data(from: &Path, to: &Path) {
    for (name, bytes) in files_in(from).into_iter().filter(|(name, _)| name != Path::new("reserve")) {
        std::fs::create_dir_all(to.join(&name).parent().unwrap()).unwrap();
        std::fs::write(to.join(name), bytes).unwrap();
    }
}

/// The format versions that the files in a stopped node's data directory name.
pub fn formats_in(data: &Path) -> std::collections::BTreeSet<u32> {
    let mut formats = std::collections::BTreeSet::new();
    for (name, bytes) in files_in(data) {
        if name.ends_with("checkpoint") {
            formats.extend(bytes.first_chunk().map(|&first| u32::from_be_bytes(first)));
        } else if bytes.starts_with(b"abreast ") {
            let heads = str::from_utf8(&bytes).unwrap().lines().filter_map(|line| line.strip_prefix("abreast "));
            formats.extend(heads.map(|head| head.split(' ').next().unwrap().parse::<u32>().unwrap()));
        }
    }
    formats
}
