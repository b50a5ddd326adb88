//! The files and ports of a local cluster.
//!
//! Counting from the cluster's port, node N has N-1 for clients, 10+N-1 for HTTP, 20+N-1 for the controller, and
//! seven from 30+7(N-1) for further shards.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use abreast_client::{Client, ClientBuilder};
use abreast_config::{ClusterSettings, NodeConfig, NodeSettings, Overrides};
use abreast_net::issue::Authority;
use abreast_record::{ClusterId, NodeId};
use anyhow::{Context, bail, ensure};

const MAX_NODES: u32 = 10;
const MAX_SHARDS: usize = 8;
/// The layout decides these.
const RESERVED: [&str; 8] = [
    "node.id",
    "cluster.id",
    "process.roles",
    "log.dirs",
    "pid.file",
    "listeners",
    "controller.quorum.voters",
    "shard.port.base",
];

/// What is `None` takes its default in a new cluster, and is left as it is in an existing one.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub nodes: Option<u32>,
    pub dedicated_controllers: Option<u32>,
    pub port: Option<u16>,
    /// For every node's file.
    pub settings: Vec<(String, String)>,
}

pub struct Layout {
    pub directory: PathBuf,
    nodes: BTreeMap<NodeId, NodeSettings>,
}

impl Layout {
    /// Opens the cluster in `directory`, or founds one there.
    pub fn open(directory: &Path, plan: &Plan) -> anyhow::Result<Layout> {
        Layout::open_at(directory, plan, Ipv4Addr::LOCALHOST)
    }

    /// Like [`open`](Self::open), but a new cluster listens on `host`. Beyond loopback that takes `allow.anonymous`.
    pub fn open_at(directory: &Path, plan: &Plan, host: Ipv4Addr) -> anyhow::Result<Layout> {
        let (node, _) = NodeConfig::sort(&plan.settings)?;
        if let Some(name) = RESERVED.iter().find(|&&name| node.contains_key(name)) {
            bail!("{name} cannot be set here, because it differs from node to node");
        }
        let mut layout = Layout { directory: directory.to_owned(), nodes: BTreeMap::new() };
        if !layout.config_file(NodeId(1)).exists() {
            layout.create(plan, host)?;
        }
        for id in (1..=MAX_NODES).map(NodeId).take_while(|&id| layout.config_file(id).exists()).collect::<Vec<_>>() {
            layout.nodes.insert(id, NodeConfig::load(&layout.config_file(id))?.node);
        }
        let brokers = layout.brokers().len() as u32;
        let port = layout.nodes.get(&NodeId(1)).map_or(0, |first| first.listener.port.into());
        for (flag, asked, found) in [
            ("--nodes", plan.nodes, brokers),
            ("--dedicated-controllers", plan.dedicated_controllers, layout.nodes.len() as u32 - brokers),
            ("--port", plan.port.map(u32::from), port),
        ] {
            ensure!(
                asked.is_none_or(|asked| asked == found),
                "{directory:?} holds a cluster with {flag} {found}; use that, or another --dir"
            );
        }
        layout.node_ids().into_iter().try_for_each(|id| layout.set(id, &plan.settings))?;
        Ok(layout)
    }

    /// Changes settings in one node's file, for its next start.
    pub fn set(&mut self, id: NodeId, settings: &[(String, String)]) -> anyhow::Result<()> {
        let (path, (new_node, new_cluster)) = (self.config_file(id), NodeConfig::sort(settings)?);
        let old = NodeConfig::load_overrides(&path)?;
        let (mut node, mut cluster) = old.clone();
        node.extend(new_node);
        cluster.extend(new_cluster);
        self.nodes.insert(id, self.check(id, &node, &cluster)?);
        if (&node, &cluster) != (&old.0, &old.1) {
            abreast_storage::sealed::replace(&path, NodeConfig::render(&node, &cluster).as_bytes())?;
        }
        Ok(())
    }

    fn check(&self, id: NodeId, node: &Overrides, cluster: &Overrides) -> anyhow::Result<NodeSettings> {
        let settings = NodeConfig::from_overrides(node, cluster.clone(), &self.node_directory(id))?.node;
        ensure!(
            settings.shards.is_some_and(|count| count <= MAX_SHARDS),
            "a local node has ports for at most {MAX_SHARDS} shards"
        );
        Ok(settings)
    }

    fn create(&self, plan: &Plan, host: Ipv4Addr) -> anyhow::Result<()> {
        let (brokers, dedicated, port) =
            (plan.nodes.unwrap_or(3), plan.dedicated_controllers.unwrap_or(0), plan.port.unwrap_or(9092));
        ensure!([0, 1, 3, 5].contains(&dedicated), "--dedicated-controllers is 1, 3 or 5, not {dedicated}");
        let total = brokers.saturating_add(dedicated);
        ensure!(
            brokers > 0 && total <= MAX_NODES,
            "a local cluster has from 1 to {MAX_NODES} nodes, controllers included"
        );
        ensure!(
            (1..=u16::MAX - 100).contains(&port),
            "--port is from 1 to {}, since a cluster takes 100 ports",
            u16::MAX - 100
        );
        ensure!(
            !self.node_directory(NodeId(1)).exists(),
            "{:?} holds a cluster that was never completed; remove it",
            self.directory
        );

        let voters = if dedicated > 0 { brokers + 1..=total } else { 1..=if brokers >= 3 { 3 } else { 1 } };
        let port_of = |id: u32, first: u32, stride: u32| u32::from(port) + first + (id - 1) * stride;
        let voter_list: Vec<String> = voters.clone().map(|id| format!("{id}@{host}:{}", port_of(id, 20, 1))).collect();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (cluster_id, (common, mut cluster)) = (ClusterId(fastrand::u64(..)), NodeConfig::sort(&plan.settings)?);
        if brokers < ClusterSettings::resolve(&[]).offsets_replication_factor {
            cluster.entry("offsets.topic.replication.factor".into()).or_insert(brokers.to_string());
        }
        let mut files = Vec::new();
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
                ("shard.port.base", port_of(id, 30, MAX_SHARDS as u32 - 1).to_string()),
            ];
            let node: Overrides =
                own.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(common.clone()).collect();
            let settings = self.check(NodeId(id), &node, &cluster)?;
            // The ports are part of the cluster for good, so one that is taken must be found now.
            ensure!(
                crate::node::check_ports(&settings).is_ok(),
                "a port from {port} to {} is in use; choose another --port",
                port + 99
            );
            files.push((settings, NodeConfig::render(&node, &cluster)));
        }

        let authority = Authority::generate(cluster_id)?;
        for (settings, _) in &files {
            let (directory, issued) = (self.node_directory(settings.node_id), authority.issue_node(settings.node_id)?);
            std::fs::create_dir_all(&directory).with_context(|| format!("cannot create {directory:?}"))?;
            write_new(&directory.join("ca.pem"), &authority.certificate, 0o644)?;
            write_new(&directory.join("node.pem"), &issued.certificate, 0o644)?;
            write_new(&directory.join("node.key"), &issued.key, 0o600)?;
        }
        crate::node::found(
            &files
                .iter()
                .map(|(settings, _)| settings.clone())
                .filter(|node| node.roles.controller)
                .collect::<Vec<_>>(),
        )?;
        // Node 1's file is what says that the cluster is complete.
        files.iter().rev().try_for_each(|(settings, text)| write_new(&self.config_file(settings.node_id), text, 0o644))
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
            .map(|node| node.listener.to_string())
            .collect::<Vec<_>>()
            .join(",")
    }

    /// The certificate that clients need. On loopback they need none.
    pub fn ca_file(&self) -> Option<PathBuf> {
        let remote = self.settings(NodeId(1))?.listener.resolve().is_ok_and(|address| !address.ip().is_loopback());
        remote.then(|| self.node_directory(NodeId(1)).join("ca.pem"))
    }

    pub fn client(&self) -> anyhow::Result<ClientBuilder> {
        let builder = Client::builder(self.bootstrap());
        let Some(path) = self.ca_file() else { return Ok(builder) };
        Ok(builder.ca_certificate(std::fs::read(&path).with_context(|| format!("cannot read {path:?}"))?))
    }

    pub fn node_directory(&self, id: NodeId) -> PathBuf {
        self.directory.join(format!("node-{id}"))
    }

    pub fn config_file(&self, id: NodeId) -> PathBuf {
        self.node_directory(id).join("node.toml")
    }

    pub fn log_file(&self, id: NodeId) -> PathBuf {
        self.node_directory(id).join("log")
    }

    pub fn pid_file(&self, id: NodeId) -> PathBuf {
        self.node_directory(id).join("pid")
    }
}

fn write_new(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let file = std::fs::File::options().write(true).create_new(true).mode(mode).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
        .with_context(|| format!("cannot write {path:?}"))
}
