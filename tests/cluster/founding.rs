//! Nodes that start from environment variables alone, and found their cluster themselves.

use std::collections::BTreeMap;
use std::process::{Child, Command};

use crate::harness::*;

const NAME: &str = "q1Sh-9_ISia_zwGINzRvyQ";

/// Nodes 1 to `voters` vote, and the others are only brokers. Each runs in a directory of its own.
pub struct Nodes {
    voters: u32,
    running: BTreeMap<u32, Child>,
    directory: tempfile::TempDir,
    ports: Ports,
}

impl Nodes {
    pub fn new(voters: u32) -> Nodes {
        Nodes { voters, running: BTreeMap::new(), directory: scratch(), ports: Ports::take() }
    }

    pub fn data(&self, node: u32) -> std::path::PathBuf {
        self.directory.path().join(format!("{node}/data"))
    }

    pub fn command(&self, node: u32, line: &str) -> Command {
        let port = |node| u32::from(self.ports.0) + node;
        let voters: Vec<_> = (1..=self.voters).map(|node| format!("{node}@127.0.0.1:{}", port(node) + 20)).collect();
        let directory = self.directory.path().join(node.to_string());
        std::fs::create_dir_all(&directory).unwrap();
        let mut command = program(line);
        command.current_dir(directory).envs([
            ("CLUSTER_ID", NAME),
            ("ABREAST_CLUSTER_SECRET", "a secret for the tests"),
            ("ABREAST_AS_NODE", "true"),
            ("ABREAST_NUM_SHARDS", "1"),
            ("KAFKA_BROKER_SESSION_TIMEOUT_MS", "2500"),
            ("KAFKA_NODE_ID", &node.to_string()),
            ("KAFKA_PROCESS_ROLES", if node <= self.voters { "broker,controller" } else { "broker" }),
            ("KAFKA_LISTENERS", &format!("PLAINTEXT://127.0.0.1:{}", port(node))),
            ("KAFKA_CONTROLLER_QUORUM_VOTERS", &voters.join(",")),
        ]);
        command
    }

    fn start_as(&mut self, node: u32, mut command: Command) {
        let log = std::fs::File::create(self.data(node).with_file_name("log")).unwrap();
        self.running.insert(node, command.stderr(log).spawn().unwrap());
    }

    pub fn start<const N: usize>(&mut self, nodes: [u32; N]) {
        nodes.into_iter().for_each(|node| self.start_as(node, self.command(node, "serve --stop-with-parent")));
    }

    pub fn kill<const N: usize>(&mut self, nodes: [u32; N]) {
        for mut process in nodes.map(|node| self.running.remove(&node).unwrap()) {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn lose_disks<const N: usize>(&mut self, nodes: [u32; N]) {
        self.kill(nodes);
        nodes.into_iter().for_each(|node| std::fs::remove_dir_all(self.data(node)).unwrap());
    }

    fn log(&self, node: u32) -> String {
        std::fs::read_to_string(self.data(node).with_file_name("log")).unwrap_or_default()
    }

    pub async fn until_logged(&self, node: u32, words: &str) {
        eventually(async || holds(self.log(node), |log| log.contains(words))).await;
    }

    /// Repeats the command until it succeeds.
    pub async fn output(&self, node: u32, line: &str, input: &str) -> String {
        let output = eventually(async || {
            holds(run(self.command(node, line), input.as_bytes()), |output| output.status.success())
        });
        String::from_utf8(output.await.stdout).unwrap()
    }

    pub async fn until_healthy(&self, nodes: u32) {
        self.output(1, &format!("cluster status --wait --nodes {nodes}"), "").await;
    }

    pub async fn read(&self, node: u32) -> String {
        self.output(node, "consume --topic t --from-beginning --until-end", "").await
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        for (node, mut process) in std::mem::take(&mut self.running) {
            let _ = (process.kill(), process.wait());
            if std::thread::panicking() {
                eprintln!("--- node {node}\n{}", self.log(node));
            }
        }
    }
}

#[tokio::test]
async fn blank_voters_found_one_cluster_and_those_that_lose_their_disks_never_found_another() {
    let mut nodes = Nodes::new(3);
    nodes.start([1, 2, 4]);
    nodes.until_logged(1, "waits to join or to found a cluster: voter 3").await;
    nodes.start([3]);
    nodes.until_healthy(4).await;
    nodes.output(1, "topics create --topic t --replica-assignment 1:2:3", "").await;
    nodes.output(4, "produce --topic t", "a\nb\n").await;

    nodes.lose_disks([2]);
    nodes.start([2]);
    nodes.until_logged(2, "joins the cluster").await;
    nodes.until_healthy(4).await;
    assert_eq!(nodes.read(2).await, "a\nb\n");

    nodes.kill([1]);
    nodes.lose_disks([2, 3]);
    nodes.start([2, 3]);
    nodes.until_logged(2, "waits to join or to found a cluster: voter 1").await;
    nodes.start([1]);
    nodes.until_logged(3, "joins the cluster").await;
    nodes.until_logged(3, "no controller is active").await;
}

#[tokio::test]
async fn a_node_with_data_from_an_earlier_founding_stays_out_and_keeps_it() {
    let mut nodes = Nodes::new(1);
    nodes.start([1, 2]);
    nodes.until_healthy(2).await;
    nodes.output(1, "topics create --topic t --replica-assignment 2", "").await;
    nodes.output(1, "produce --topic t", "old\n").await;
    nodes.kill([1]);
    let first_voter = nodes.data(1).with_file_name("first");
    std::fs::rename(nodes.data(1), &first_voter).unwrap();

    nodes.start([1]);
    nodes.until_logged(1, "founds the cluster").await;
    nodes.output(1, "topics create --topic new", "").await;
    nodes.output(1, "topics delete --topic new", "").await;
    nodes.until_logged(2, "different foundings").await;
    nodes.kill([2]);
    nodes.start([2]);
    nodes.until_logged(2, "different foundings").await;
    let described: serde_json::Value =
        serde_json::from_str(&nodes.output(1, "cluster describe --json", "").await).unwrap();
    assert_eq!(described["nodes"].as_array().unwrap().len(), 1);

    nodes.lose_disks([1]);
    std::fs::rename(first_voter, nodes.data(1)).unwrap();
    nodes.start([1]);
    nodes.until_healthy(2).await;
    assert_eq!(nodes.read(1).await, "old\n");
}

#[tokio::test]
async fn a_node_with_another_secret_or_name_is_told_why_it_cannot_join() {
    let mut nodes = Nodes::new(1);
    nodes.start([1]);
    for (node, variable, cause) in
        [(2, "ABREAST_CLUSTER_SECRET", "cluster.secret"), (3, "CLUSTER_ID", "has the cluster.id")]
    {
        let mut command = nodes.command(node, "serve --stop-with-parent");
        command.env(variable, "another-value-entirely");
        nodes.start_as(node, command);
        nodes.until_logged(node, cause).await;
    }
    nodes.kill([1]);
    let mut renamed = nodes.command(1, "serve");
    renamed.env("CLUSTER_ID", "other");
    assert_fails(run(renamed, b""), &["belongs to the cluster", NAME]);
}

#[tokio::test]
async fn only_a_node_is_told_which_cluster_a_voter_belongs_to() {
    use abreast_net::hello::{self, Purpose};
    let mut nodes = Nodes::new(2);
    nodes.start([1]);
    let dialer = abreast_net::Dialer::new(abreast_net::tls::ClientTls::new(None, None).unwrap());
    let address = format!("127.0.0.1:{}", nodes.ports.0 + 21);
    let ask = async || {
        let connection = dialer.connect(&address, None).await?;
        hello::open(&connection, Purpose::Founding, None).await?.0.frames.next().await?.decode::<hello::HelloReply>()
    };
    let is_refused = |answer: &Result<_, abreast_net::NetError>| format!("{answer:?}").contains("only a node may ask");
    eventually(async || holds(ask().await, is_refused)).await.unwrap_err();
    nodes.start([2]);
    nodes.until_healthy(2).await;
    eventually(async || holds(ask().await, is_refused)).await.unwrap_err();
}
