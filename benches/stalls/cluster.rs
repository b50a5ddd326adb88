//! A fresh cluster for each measurement.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use abreast::local::{Layout, LocalCluster, Plan};
use abreast_client::{Client, NodeId};
use anyhow::{Context, ensure};

/// `ABREAST` names another binary to measure.
pub static PROGRAM: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::var_os("ABREAST").unwrap_or(env!("CARGO_BIN_EXE_abreast").into()).into());
pub const PATIENCE: Duration = Duration::from_secs(120);
const PORT: u16 = 9592;

pub struct Cluster {
    pub nodes: LocalCluster,
    pub client: Client,
    pub controller: NodeId,
    _directory: tempfile::TempDir,
}

impl Cluster {
    pub async fn start(settings: &[(&str, &str)]) -> anyhow::Result<Cluster> {
        Cluster::start_at(Ipv4Addr::LOCALHOST, settings).await
    }

    pub async fn start_at(host: Ipv4Addr, settings: &[(&str, &str)]) -> anyhow::Result<Cluster> {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let is_open = (!host.is_loopback()).then_some(&("allow.anonymous", "true"));
        let settings = settings.iter().chain(is_open).map(|&(name, value)| (name.into(), value.into())).collect();
        let layout = Layout::open_at(directory.path(), &Plan { port: Some(PORT), settings, ..Plan::default() }, host)?;
        let mut nodes = LocalCluster::new(layout, &PROGRAM);
        nodes.start_all()?;
        nodes.ready(PATIENCE).await?;
        let client = nodes.layout.client()?.connect().await?;
        let described = client.admin().describe_cluster().await?;
        let on_uring = described.nodes.iter().all(|node| node.disk_engine.as_deref() == Some("io_uring"));
        ensure!(on_uring, "the nodes are not using io_uring");
        let controller = described.controller.context("there is no controller")?;
        Ok(Cluster { nodes, client, controller, _directory: directory })
    }
}

/// The other two nodes.
pub fn others(node: NodeId) -> [NodeId; 2] {
    [NodeId(node.0 % 3 + 1), NodeId((node.0 + 1) % 3 + 1)]
}
