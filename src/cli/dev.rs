//! `abreast dev`: runs a local cluster until it is interrupted.

use std::path::PathBuf;
use std::time::Duration;

use abreast_client::{Client, NodeId};
use anyhow::Context;
use clap::Args;

use super::options::{parse_key_value, shutdown_signal};
use super::output::{self, note, pluralize};
use crate::local::{Layout, LocalCluster, Plan};
use crate::setup::{SECURITY_SETTINGS, shell_quote};

/// The options of `abreast dev`.
#[derive(Args)]
pub(super) struct Dev {
    /// Nodes that hold partitions [default: 3]
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// Controller voters that hold no partitions: 1, 3 or 5. Without them, the first three nodes vote
    #[arg(long, value_name = "N")]
    dedicated_controllers: Option<u32>,
    /// Where the cluster keeps its files. If the directory already holds a cluster, that cluster is reopened
    #[arg(long, default_value = "abreast-data")]
    dir: PathBuf,
    /// Node 1's port. The cluster uses 100 ports, starting at this one [default: 9092]
    #[arg(long)]
    port: Option<u16>,
    /// Turn on TLS and authentication, as `abreast init` does
    #[arg(long)]
    secure: bool,
    /// A setting to write into every node's file. The files are rewritten
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    settings: Vec<(String, String)>,
}

impl Dev {
    pub async fn run(self) -> anyhow::Result<()> {
        let interrupted = shutdown_signal()?;
        let secure = SECURITY_SETTINGS
            .iter()
            .filter(|(name, _)| self.secure && self.settings.iter().all(|(set_name, _)| set_name != name));
        let secure: Vec<_> = secure.map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        let plan = Plan {
            nodes: self.nodes,
            dedicated_controllers: self.dedicated_controllers,
            port: self.port,
            settings: [secure, self.settings].concat(),
        };
        let mut cluster = LocalCluster::new(Layout::open(&self.dir, &plan)?, &std::env::current_exe()?);
        let outcome = tokio::select! {
            failed = supervise(&mut cluster) => failed,
            () = interrupted => Ok(()),
        };
        if outcome.is_ok() {
            note("stopping the nodes");
        }
        for node in cluster.layout.node_ids().into_iter().filter(|&node| cluster.pid(node).is_none()) {
            let pid = std::fs::read_to_string(cluster.layout.pid_file(node))
                .ok()
                .and_then(|text| text.trim().parse::<u32>().ok());
            if let Some(pid) = pid.filter(|pid| {
                std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with("abreast"))
            }) {
                note(format_args!("node {node} was started separately, and still runs. To stop it:\n  kill {pid}"));
            }
        }
        outcome.and(cluster.stop(&cluster.running()).await)
    }
}

/// Starts the nodes, and then reports each node that exits. It returns only on failure.
async fn supervise(cluster: &mut LocalCluster) -> anyhow::Result<()> {
    cluster.start_all()?;
    let client = cluster.ready(Duration::from_secs(600)).await?;
    // The wait is short, because a partition may stay offline for a valid reason.
    let _ = tokio::time::timeout(Duration::from_secs(3), wait_until_replicated(&client)).await;
    client.close().await;
    let layout = &cluster.layout;
    output::line(format_args!(
        "ready: {} at {}",
        pluralize(layout.brokers().len() as u64, "node"),
        layout.bootstrap()
    ))?;
    note(format_args!(
        "Each node's settings, log, pid and data are in {}/node-N. Ctrl-C stops them.",
        shell_quote(layout.directory())
    ));
    let first = layout.settings(NodeId(1)).context("the cluster has no node 1")?;
    note(format_args!("The dashboard is at {}", first.dashboard_url()));
    if first.authentication {
        note(format_args!(
            "To use it as its administrator:\n  . {}",
            shell_quote(layout.directory().join("admin.env"))
        ));
        note(
            "The dashboard asks for a user and a password. To make them, as the administrator:\n  \
             abreast users set watcher --generate\n  abreast acls add --user watcher --operation describe --cluster",
        );
    } else {
        let nodes = layout.bootstrap();
        note(format_args!(
            "To let commands work while any one node is down:\n  export ABREAST_BOOTSTRAP_SERVER={nodes}"
        ));
    }
    loop {
        for (node, status) in cluster.reap() {
            let cause = if status.code() == Some(1) { cluster.last_log_line(node) } else { status.to_string() };
            let config = shell_quote(cluster.layout.config_file(node));
            note(format_args!("node {node} has ended ({cause}). To restart it:\n  abreast serve --config {config}"));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn wait_until_replicated(client: &Client) {
    while let Ok(topics) = client.admin().describe_topics().await
        && topics.iter().flat_map(|topic| &topic.partitions).any(|partition| partition.is_under_replicated())
    {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
