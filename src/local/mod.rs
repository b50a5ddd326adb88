//! Runs a real cluster on loopback, with one process for each node. `abreast dev` and the tests use it.

mod layout;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use abreast_client::Client;
use abreast_record::NodeId;
use anyhow::{Context, bail};
pub use layout::{Layout, Plan};
pub use nix::sys::signal::Signal;
use nix::unistd::Pid;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

/// The node processes of a local cluster. Dropping it kills the nodes that it started.
///
/// Open a [`Layout`], pass it to [`new`](Self::new), call [`start_all`](Self::start_all), and wait for
/// [`ready`](Self::ready).
pub struct LocalCluster {
    pub layout: Layout,
    program: PathBuf,
    track_syncs: bool,
    running: BTreeMap<NodeId, Child>,
}

impl LocalCluster {
    /// `program` is the `abreast` binary. No node runs yet.
    pub fn new(layout: Layout, program: &Path) -> LocalCluster {
        LocalCluster { layout, program: program.to_owned(), track_syncs: false, running: BTreeMap::new() }
    }

    /// Makes nodes that start after this call record which bytes they have synced, so that a power cut can be
    /// simulated.
    pub fn track_syncs(&mut self) {
        self.track_syncs = true;
    }

    /// Starts the node's process. The node stops when the calling thread ends.
    pub fn start(&mut self, node: NodeId) -> anyhow::Result<()> {
        anyhow::ensure!(!self.running.contains_key(&node), "node {node} is already running");
        let path = self.layout.log_file(node);
        let log =
            File::options().create(true).append(true).open(&path).with_context(|| format!("cannot open {path:?}"))?;
        let mut command = Command::new(&self.program);
        command.args(["serve", "--stop-with-parent", "--config"]).arg(self.layout.config_file(node));
        command.envs(self.track_syncs.then_some((crate::node::TRACK_SYNCS_VARIABLE, "1")));
        // An inherited environment variable would give every node the same id or port.
        for name in crate::setup::PER_NODE_SETTINGS {
            command.env_remove(abreast_config::variable_for(name));
        }
        // Each node has its own process group, so that Ctrl-C in the terminal reaches only this process.
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).process_group(0);
        self.running.insert(node, command.spawn().with_context(|| format!("cannot run {:?}", self.program))?);
        Ok(())
    }

    pub fn start_all(&mut self) -> anyhow::Result<()> {
        self.layout.node_ids().into_iter().try_for_each(|node| self.start(node))
    }

    pub fn running(&self) -> Vec<NodeId> {
        self.running.keys().copied().collect()
    }

    pub fn pid(&self, node: NodeId) -> Option<u32> {
        self.running.get(&node).map(Child::id)
    }

    pub fn signal(&self, node: NodeId, signal: Signal) {
        if let Some(pid) = self.pid(node) {
            let _ = nix::sys::signal::kill(Pid::from_raw(pid as i32), signal);
        }
    }

    /// Sends SIGKILL to all of these nodes at once, and waits until they have exited.
    pub fn kill(&mut self, nodes: &[NodeId]) {
        nodes.iter().for_each(|&node| self.signal(node, Signal::SIGKILL));
        nodes.iter().filter_map(|node| self.running.remove(node)).for_each(|mut child| drop(child.wait()));
    }

    /// Asks these nodes to stop, and waits until they have. Fails if any did not stop cleanly.
    pub async fn stop(&mut self, nodes: &[NodeId]) -> anyhow::Result<()> {
        for &node in nodes {
            self.signal(node, Signal::SIGTERM);
            self.signal(node, Signal::SIGCONT);
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        let mut outcome = Ok(());
        for &node in nodes {
            while let Some(child) = self.running.get_mut(&node) {
                match child.try_wait()? {
                    Some(status) if status.success() => drop(self.running.remove(&node)),
                    None if Instant::now() < deadline => tokio::time::sleep(POLL_INTERVAL).await,
                    _ => {
                        self.kill(&[node]);
                        outcome =
                            Err(anyhow::anyhow!("node {node} did not stop cleanly: {}", self.last_log_line(node)));
                    }
                }
            }
        }
        outcome
    }

    /// Returns the nodes that have exited since the last call, and removes them from the running nodes.
    pub fn reap(&mut self) -> Vec<(NodeId, ExitStatus)> {
        let exited: Vec<_> =
            self.running.iter_mut().filter_map(|(&node, child)| Some((node, child.try_wait().ok()??))).collect();
        self.running.retain(|node, _| exited.iter().all(|(exited_node, _)| exited_node != node));
        exited
    }

    /// The last line of the node's log.
    pub fn last_log_line(&self, node: NodeId) -> String {
        let log = std::fs::read(self.layout.log_file(node)).unwrap_or_default();
        String::from_utf8_lossy(&log).lines().last().unwrap_or("the node's log is empty").to_owned()
    }

    /// Waits until every running broker is active, and returns a client. Fails if a node exits first.
    pub async fn ready(&mut self, max_wait: Duration) -> anyhow::Result<Client> {
        let deadline = Instant::now() + max_wait;
        let mut client = None;
        loop {
            if let Some((node, _)) = self.reap().first() {
                bail!("node {node} stopped: {}", self.last_log_line(*node));
            }
            // A node writes its pid file after it has bound its ports. From then on, a reply on those ports comes from
            // this node and not from some other process.
            let owns_ports = |node| {
                std::fs::read_to_string(self.layout.pid_file(node))
                    .is_ok_and(|text| text.trim().parse().ok() == self.pid(node))
            };
            if client.is_none() && self.running().into_iter().all(owns_ports) {
                client = self.layout.client()?.connect_timeout(Duration::from_secs(2)).connect().await.ok();
            }
            if let Some(client) = &client
                && let Ok(Ok(cluster)) =
                    tokio::time::timeout(Duration::from_secs(3), client.admin().describe_cluster()).await
            {
                let is_serving = |id: &NodeId| cluster.nodes.iter().any(|node| node.id == *id && node.active);
                if self.running.keys().filter(|&&node| self.layout.is_broker(node)).all(is_serving) {
                    return Ok(client.clone());
                }
            }
            if Instant::now() > deadline {
                bail!(
                    "the nodes were not all serving after {} s; their logs are in {:?}",
                    max_wait.as_secs(),
                    self.layout.directory()
                );
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        self.kill(&self.running());
    }
}
