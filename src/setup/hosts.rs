//! Generates the settings of nodes that run on separate hosts, for `abreast init`.
//!
//! If a node's client port is P, it serves HTTP on P+10 and its controller on P+20. The ports of its other shards start
//! at P+100.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;
use std::str::FromStr;
use std::time::SystemTime;

use abreast_config::{Address, NodeConfig, Overrides};
use abreast_record::{ClusterId, NodeId};
use anyhow::{Context, bail, ensure};

use super::{ClusterFolder, PER_NODE_SETTINGS, SECURITY_SETTINGS, split_common_settings};

const DEFAULT_PORT: u16 = 9092;
const MAX_SHARDS: u32 = 256;
/// A node's file lists this many of the oldest controllers, and this many of the newest.
const LISTED_CONTROLLERS: usize = 5;
const MAX_NODES: usize = 1000;

/// A host from the command line, written as `HOST` or `HOST:PORT`.
#[derive(Clone, Debug)]
pub struct Host {
    name: String,
    port: Option<u16>,
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Host, Self::Err> {
        let text = text.trim();
        let with_port = if text.parse::<Ipv6Addr>().is_ok() { format!("[{text}]:1") } else { format!("{text}:1") };
        let (address, has_port): (Address, _) = match with_port.parse() {
            Ok(address) => (address, false),
            Err(()) => {
                (text.parse().or(Err("expected HOST or HOST:PORT, where HOST is a name or an IP address"))?, true)
            }
        };
        if address.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified()) {
            return Err(
                "nobody can connect to this address; give the address that clients and other nodes use to reach the host",
            );
        }
        Ok(Host { name: address.host.to_ascii_lowercase(), port: has_port.then_some(address.port) })
    }
}

/// The nodes that `abreast init` is asked to write, and their settings.
pub struct HostPlan {
    pub brokers: Vec<Host>,
    /// The hosts of dedicated controllers, which hold no partitions.
    pub controllers: Vec<Host>,
    /// Either empty, or one rack for each of `brokers`.
    pub racks: Vec<String>,
    pub first_id: Option<NodeId>,
    /// Settings to write into every node's file.
    pub settings: Vec<(String, String)>,
    /// When the new certificates expire.
    pub expires: SystemTime,
}

/// Writes a new cluster, and returns its nodes.
pub fn create_cluster(folder: &ClusterFolder, hosts: &HostPlan) -> anyhow::Result<Vec<NodeConfig>> {
    let is_empty = folder.0.read_dir().map_or(!folder.0.exists(), |mut entries| entries.next().is_none());
    ensure!(is_empty, "{:?} is not empty; choose another --dir, or add a node to its cluster with --add", folder.0);
    ensure!(!hosts.brokers.is_empty(), "a cluster needs a host that holds partitions");
    ensure!([0, 1, 3, 5].contains(&hosts.controllers.len()), "--controllers must name 1, 3 or 5 hosts");
    let replication_factor = hosts.brokers.len().min(3);
    let common = SECURITY_SETTINGS.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
    let common = common.chain([("cluster.id".into(), ClusterId(fastrand::u64(..)).to_string())]).collect();
    let cluster = [
        ("default.replication.factor", replication_factor),
        ("offsets.topic.replication.factor", replication_factor),
        ("min.insync.replicas", if replication_factor == 3 { 2 } else { 1 }),
    ];
    let cluster = cluster.map(|(name, value)| (name.to_owned(), value.to_string())).into();
    let nodes = plan_nodes(folder, hosts, &BTreeMap::new(), common, cluster)?;

    let voter_count = if hosts.controllers.is_empty() {
        if replication_factor == 3 { 3 } else { 1 }
    } else {
        hosts.controllers.len()
    };
    let voters: Vec<_> = nodes
        .iter()
        .filter(|config| config.node.roles.controller)
        .take(voter_count)
        .map(|config| config.node.node_id)
        .collect();
    // The folder was empty, so after a failure it holds only what this command wrote, and can be removed.
    folder.create(&nodes, &voters, hosts.expires).inspect_err(|_| drop(std::fs::remove_dir_all(&folder.0)))?;
    Ok(nodes)
}

/// Adds nodes to an existing cluster, and returns them. They copy the settings of the node with the highest id.
pub fn add_nodes(folder: &ClusterFolder, hosts: &HostPlan) -> anyhow::Result<Vec<NodeConfig>> {
    let authority = folder.authority()?;
    let existing = folder.nodes()?;
    let template =
        existing.values().next_back().with_context(|| format!("{:?} has no node to take settings from", folder.0))?;
    let mut common = template.own.clone();
    common.retain(|name, _| {
        name == "cluster.id" || !(PER_NODE_SETTINGS.contains(&name.as_str()) || name == "broker.rack")
    });
    let nodes = plan_nodes(folder, hosts, &existing, common, template.cluster.clone())?;
    folder.write_nodes(&authority, &nodes, hosts.expires)?;
    Ok(nodes)
}

/// The address and shard ports that one node uses on its host.
struct NodePorts {
    address: Address,
    /// The first port for the shards other than shard 0.
    shard_base: u32,
}

/// A new node's settings, before the list of controllers is known.
struct NodeDraft {
    id: NodeId,
    own: Overrides,
    /// The node's entry in `controller.quorum.voters`, if it has the controller role.
    controller_entry: Option<String>,
}

/// All the ports of a node: those for clients, HTTP and the controller, and then those for its other shards.
fn ports(address: &Address, shard_base: u32) -> impl Iterator<Item = u32> {
    [0, 10, 20].map(|offset| u32::from(address.port) + offset).into_iter().chain(shard_base..shard_base + MAX_SHARDS)
}

/// Chooses a node's ports. If the host already has nodes, the default is the next client port, and the shards get the
/// next free range of ports.
fn allocate_ports(host: &Host, taken: &[NodePorts]) -> anyhow::Result<NodePorts> {
    let on_same_host = || taken.iter().filter(|other| other.address.host == host.name);
    let next = on_same_host().map(|other| other.address.port.saturating_add(1)).max().unwrap_or(DEFAULT_PORT);
    let address = Address { host: host.name.clone(), port: host.port.unwrap_or(next) };
    let in_use: BTreeSet<u32> = on_same_host().flat_map(|other| ports(&other.address, other.shard_base)).collect();
    ensure!(
        ports(&address, 0).take(3).all(|port| !in_use.contains(&port)),
        "{address} clashes with another node on that host, because a node on port P also uses P+10, P+20, \
         and {MAX_SHARDS} ports from P+100"
    );
    let mut bases = u32::from(address.port) + 100..=u32::from(u16::MAX) - MAX_SHARDS;
    let shard_base = bases.find(|&base| in_use.range(base..base + MAX_SHARDS).next().is_none());
    let shard_base = shard_base.with_context(|| format!("{address} leaves too few ports above it"))?;
    Ok(NodePorts { address, shard_base })
}

/// Builds and validates the configuration of each new node, and writes nothing. `common` and `cluster` are the node
/// settings and cluster settings that all the new nodes start from.
fn plan_nodes(
    folder: &ClusterFolder,
    hosts: &HostPlan,
    existing: &BTreeMap<NodeId, NodeConfig>,
    mut common: Overrides,
    mut cluster: Overrides,
) -> anyhow::Result<Vec<NodeConfig>> {
    let racks = hosts.racks.len();
    let brokers = hosts.brokers.len();
    ensure!(racks == 0 || racks == brokers, "--racks names {racks}, and the number of hosts is {brokers}");
    ensure!(existing.len() + brokers + hosts.controllers.len() <= MAX_NODES, "a cluster has at most {MAX_NODES} nodes");
    let (for_node, for_cluster) = split_common_settings(&hosts.settings)?;
    common.extend(for_node);
    cluster.extend(for_cluster);
    let existing_nodes = || existing.values().map(|config| &config.node);
    let has_dedicated = !hosts.controllers.is_empty() || existing_nodes().any(|node| !node.roles.broker);
    let highest = existing.keys().next_back().map_or(0, |last| last.0).max(folder.highest_node_id()?);
    let first_id = hosts.first_id.map_or(highest.saturating_add(1), |id| id.0);
    let mut taken: Vec<_> = existing_nodes()
        .map(|node| NodePorts { address: node.public_address(), shard_base: node.shard_port.map_or(0, u32::from) })
        .collect();
    let mut controllers: Vec<String> =
        existing_nodes().filter_map(|node| Some(format!("{}@{}", node.node_id, node.controller_address()?))).collect();

    let mut drafts = Vec::new();
    for (index, host) in hosts.brokers.iter().chain(&hosts.controllers).enumerate() {
        let id = NodeId(first_id.saturating_add(index as u32));
        let NodePorts { address, shard_base } = allocate_ports(host, &taken)?;
        ensure!(!folder.node_directory(id).exists(), "there is already a node {id} in {:?}", folder.0);
        let listener = match () {
            () if address.is_loopback() => address.clone(),
            () if address.host.contains(':') => Address { host: "::".into(), ..address },
            () => Address { host: "0.0.0.0".into(), ..address },
        };
        let roles = if index >= brokers {
            "controller"
        } else if has_dedicated {
            "broker"
        } else {
            "broker,controller"
        };
        let own = [
            ("node.id", id.to_string()),
            ("process.roles", roles.into()),
            ("log.dirs", "data".into()),
            ("listeners", listener.to_string()),
            ("advertised.listeners", address.to_string()),
            ("http.listener", listener.with_port(address.port + 10).to_string()),
            ("shard.port.base", shard_base.to_string()),
        ];
        let own = own.into_iter().chain(hosts.racks.get(index).map(|rack| ("broker.rack", rack.clone())));
        let (own, _) =
            NodeConfig::split_by_scope(&own.map(|(name, value)| (name.to_owned(), value)).collect::<Vec<_>>())?;
        let controller_entry = (roles != "broker").then(|| format!("{id}@{}", address.with_port(address.port + 20)));
        controllers.extend(controller_entry.clone());
        taken.push(NodePorts { address, shard_base });
        drafts.push(NodeDraft { id, own, controller_entry });
    }
    if let [Some(loopback), Some(remote)] = [true, false]
        .map(|is_loopback| taken.iter().map(|node| &node.address).find(|address| address.is_loopback() == is_loopback))
    {
        bail!(
            "{} cannot reach {}, which is a loopback address; give each host the address that the other hosts use for it",
            remote.host,
            loopback.host
        );
    }
    let finish = |NodeDraft { id, own, controller_entry }| {
        let is_listed = |&(index, entry): &(usize, &String)| {
            index < LISTED_CONTROLLERS
                || index + LISTED_CONTROLLERS >= controllers.len()
                || Some(entry) == controller_entry.as_ref()
        };
        let comma_list: Vec<&str> =
            controllers.iter().enumerate().filter(is_listed).map(|(_, entry)| entry.as_str()).collect();
        let node =
            common.clone().into_iter().chain(own).chain([("controller.quorum.voters".into(), comma_list.join(","))]);
        let config = folder.validate(id, &node.collect(), &cluster)?;
        ensure!(
            config.node.authentication || config.node.allow_anonymous || config.node.listener().is_loopback(),
            "without authentication, anyone who reaches a node can do anything; to allow that, --set allow.anonymous=true"
        );
        Ok(config)
    };
    drafts.into_iter().map(finish).collect()
}
