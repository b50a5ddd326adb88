//! The files and ports of a local cluster.
//!
//! If the cluster's port is P, node N serves clients on P+N-1, HTTP on P+10+N-1, and its controller on P+20+N-1. Its
//! other shards have seven ports, starting at P+30+7(N-1). In a cluster that is made with more than eight shards, they
//! start at P+100+255(N-1) instead.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use abreast_client::{Client, ClientBuilder};
use abreast_config::{ClusterSettings, NodeConfig, NodeSettings, Overrides};
use abreast_net::issue::DAY;
use abreast_record::{ClusterId, NodeId};
use anyhow::ensure;

use crate::node::read_pem;
use crate::setup::{ClusterFolder, split_common_settings};

const MAX_NODES: u32 = 10;
const MAX_SHARDS: usize = 8;
const CERTIFICATE_DAYS: u32 = 3650;

/// The requested size, port and settings of a local cluster. A field that is `None` takes its default in a new cluster,
/// and accepts any value in an existing cluster.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub nodes: Option<u32>,
    pub dedicated_controllers: Option<u32>,
    pub port: Option<u16>,
    /// Settings to write into every node's file.
    pub settings: Vec<(String, String)>,
}

/// A local cluster's folder, and the settings of each node in it. It starts no processes.
pub struct Layout {
    folder: ClusterFolder,
    nodes: BTreeMap<NodeId, NodeSettings>,
}

impl Layout {
    /// Opens the cluster in `directory`, or creates a cluster there.
    pub fn open(directory: &Path, plan: &Plan) -> anyhow::Result<Layout> {
        Layout::open_at(directory, plan, Ipv4Addr::LOCALHOST)
    }

    /// Like [`open`](Self::open), but a new cluster listens on `host`. An address other than loopback needs the setting
    /// `allow.anonymous`.
    pub fn open_at(directory: &Path, plan: &Plan, host: Ipv4Addr) -> anyhow::Result<Layout> {
        split_common_settings(&plan.settings)?;
        let mut layout = Layout { folder: ClusterFolder(directory.to_owned()), nodes: BTreeMap::new() };
        if !layout.config_file(NodeId(1)).exists() {
            layout.create(plan, host)?;
        }
        for id in (1..=MAX_NODES).map(NodeId).take_while(|&id| layout.config_file(id).exists()).collect::<Vec<_>>() {
            layout.nodes.insert(id, NodeConfig::load(&layout.config_file(id))?.node);
        }
        let brokers = layout.brokers().len() as u32;
        let port = layout.nodes.get(&NodeId(1)).map_or(0, |first| first.listener().port.into());
        for (flag, requested, actual) in [
            ("--nodes", plan.nodes, brokers),
            ("--dedicated-controllers", plan.dedicated_controllers, layout.nodes.len() as u32 - brokers),
            ("--port", plan.port.map(u32::from), port),
        ] {
            ensure!(
                requested.is_none_or(|requested| requested == actual),
                "{directory:?} holds a cluster with {flag} {actual}; use that value, or another --dir"
            );
        }
        layout.node_ids().into_iter().try_for_each(|id| layout.set(id, &plan.settings))?;
        layout.folder.write_client_files()?;
        Ok(layout)
    }

    /// Changes settings in one node's file. They take effect when the node next starts.
    pub fn set(&mut self, id: NodeId, settings: &[(String, String)]) -> anyhow::Result<()> {
        let path = self.config_file(id);
        let (new_node, new_cluster) = NodeConfig::split_by_scope(settings)?;
        let old = NodeConfig::load_overrides(&path)?;
        let (mut node, mut cluster) = old.clone();
        node.extend(new_node);
        cluster.extend(new_cluster);
        self.nodes.insert(id, self.validate(id, &node, &cluster)?.node);
        if (&node, &cluster) != (&old.0, &old.1) {
            abreast_storage::sealed::replace(&path, NodeConfig::render(&node, &cluster).as_bytes())?;
        }
        Ok(())
    }

    fn validate(&self, id: NodeId, node: &Overrides, cluster: &Overrides) -> anyhow::Result<NodeConfig> {
        let config = self.folder.validate(id, node, cluster)?;
        let NodeSettings { shards, shard_port, .. } = &config.node;
        let listener = config.node.listener();
        let has_many_ports = shard_port.is_some_and(|base| base.saturating_sub(listener.port) > 100 - MAX_NODES as u16);
        ensure!(
            shards.is_some_and(|count| count <= MAX_SHARDS || has_many_ports),
            "this cluster's nodes have ports for at most {MAX_SHARDS} shards; set num.shards when you make a new cluster"
        );
        Ok(config)
    }

    fn create(&self, plan: &Plan, host: Ipv4Addr) -> anyhow::Result<()> {
        let brokers = plan.nodes.unwrap_or(3);
        let dedicated = plan.dedicated_controllers.unwrap_or(0);
        let port = plan.port.unwrap_or(9092);
        ensure!([0, 1, 3, 5].contains(&dedicated), "--dedicated-controllers must be 1, 3 or 5, not {dedicated}");
        let total = brokers.saturating_add(dedicated);
        ensure!(
            brokers > 0 && total <= MAX_NODES,
            "a local cluster has from 1 to {MAX_NODES} nodes, controllers included"
        );
        ensure!(
            (1..=u16::MAX - 100).contains(&port),
            "--port must be from 1 to {}, because a cluster uses 100 ports",
            u16::MAX - 100
        );
        ensure!(
            !self.node_directory(NodeId(1)).exists(),
            "{:?} holds a cluster that was never completed; remove it",
            self.directory()
        );

        let voters = if dedicated > 0 { brokers + 1..=total } else { 1..=if brokers >= 3 { 3 } else { 1 } };
        let port_of = |id: u32, first: u32, stride: u32| u32::from(port) + first + (id - 1) * stride;
        let voter_list: Vec<String> = voters.clone().map(|id| format!("{id}@{host}:{}", port_of(id, 20, 1))).collect();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let cluster_id = ClusterId(fastrand::u64(..));
        let (common, mut cluster) = NodeConfig::split_by_scope(&plan.settings)?;
        if brokers < ClusterSettings::resolve(&[]).offsets_replication_factor {
            cluster.entry("offsets.topic.replication.factor".into()).or_insert(brokers.to_string());
        }
        let shards = common.get("num.shards").and_then(|count| count.parse::<usize>().ok());
        let (first_shard_port, shard_ports) =
            if shards > Some(MAX_SHARDS) { (100, 255) } else { (30, MAX_SHARDS as u32 - 1) };
        let mut configs = Vec::new();
        for id in 1..=total {
            let roles = [(id <= brokers, "broker"), (voters.contains(&id), "controller")];
            let own = [
                ("node.id", id.to_string()),
                ("cluster.id", cluster_id.to_string()),
                (
                    "process.roles",
                    roles.iter().filter_map(|&(has, role)| has.then_some(role)).collect::<Vec<_>>().join(","),
                ),
                ("log.dirs", "data".into()),
                ("pid.file", "pid".into()),
                ("listeners", format!("{host}:{}", port_of(id, 0, 1))),
                ("controller.quorum.voters", voter_list.join(",")),
                ("num.shards", (cores / brokers as usize).clamp(1, MAX_SHARDS).to_string()),
                ("shard.port.base", port_of(id, first_shard_port, shard_ports).to_string()),
            ];
            let node: Overrides =
                own.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(common.clone()).collect();
            let config = self.validate(NodeId(id), &node, &cluster)?;
            // A cluster's ports cannot be changed later, so a port that is in use must be detected now.
            ensure!(
                crate::node::check_ports(&config).is_ok(),
                "a port from {port} to {} is in use; choose another --port",
                port + 99
            );
            configs.push(config);
        }

        self.folder.create(
            &configs,
            &voters.map(NodeId).collect::<Vec<_>>(),
            SystemTime::now() + DAY * CERTIFICATE_DAYS,
        )
    }

    pub fn directory(&self) -> &Path {
        &self.folder.0
    }

    pub fn node_ids(&self) -> Vec<NodeId> {
        self.nodes.keys().copied().collect()
    }

    pub fn brokers(&self) -> Vec<NodeId> {
        self.node_ids().into_iter().filter(|&id| self.is_broker(id)).collect()
    }

    pub fn is_broker(&self, id: NodeId) -> bool {
        self.nodes.get(&id).is_some_and(|node| node.roles.broker)
    }

    pub fn settings(&self, id: NodeId) -> Option<&NodeSettings> {
        self.nodes.get(&id)
    }

    /// The client addresses of the nodes that hold partitions.
    pub fn bootstrap(&self) -> String {
        self.nodes
            .values()
            .filter(|node| node.roles.broker)
            .map(|node| node.listener().to_string())
            .collect::<Vec<_>>()
            .join(",")
    }

    /// The CA certificate that clients need, or `None` on loopback, where they need no certificate.
    pub fn ca_file(&self) -> Option<PathBuf> {
        (!self.settings(NodeId(1))?.listener().is_loopback()).then(|| self.folder.ca_file())
    }

    /// A builder for a client of this cluster. If authentication is on or the listeners have names, the client logs in with a node's certificate,
    /// which has every permission.
    pub fn client(&self) -> anyhow::Result<ClientBuilder> {
        let mut builder = Client::builder(self.bootstrap());
        if let Some(path) = self.ca_file() {
            builder = builder.ca_certificate(read_pem(&path)?);
        }
        if let Some(node) = self.nodes.values().find(|node| node.authentication || node.protocols.is_some()) {
            builder = builder.client_certificate(read_pem(&node.certificate)?, read_pem(&node.key)?);
        }
        Ok(builder)
    }

    pub fn node_directory(&self, id: NodeId) -> PathBuf {
        self.folder.node_directory(id)
    }

    pub fn config_file(&self, id: NodeId) -> PathBuf {
        self.folder.config_file(id)
    }

    pub fn log_file(&self, id: NodeId) -> PathBuf {
        self.node_directory(id).join("log")
    }

    pub fn pid_file(&self, id: NodeId) -> PathBuf {
        self.node_directory(id).join("pid")
    }
}
