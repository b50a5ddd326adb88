//! The settings of nodes on hosts of their own.
//!
//! Counting from a node's port, HTTP has 10 above it, the controller 20, and further shards from 100.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;
use std::str::FromStr;
use std::time::SystemTime;

use abreast_config::{Address, NodeConfig, Overrides};
use abreast_record::{ClusterId, NodeId};
use anyhow::{Context, bail, ensure};

use super::{Folder, RESERVED, SECURE, common_settings};

const USUAL_PORT: u16 = 9092;
const MAX_SHARDS: u32 = 256;
/// A node's file names this many of the oldest controllers, and of the newest.
const CONTACTS: usize = 5;
const MAX_NODES: usize = 1000;

/// `HOST` or `HOST:PORT`.
#[derive(Clone, Debug)]
pub struct Host {
    name: String,
    port: Option<u16>,
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Host, Self::Err> {
        let text = text.trim();
        let whole = if text.parse::<Ipv6Addr>().is_ok() { format!("[{text}]:1") } else { format!("{text}:1") };
        let (address, has_port): (Address, _) = match whole.parse() {
            Ok(address) => (address, false),
            Err(()) => {
                (text.parse().or(Err("expected HOST or HOST:PORT, where HOST is a name or an IP address"))?, true)
            }
        };
        if address.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified()) {
            return Err("nobody can connect to this address; give the one by which others reach the host");
        }
        Ok(Host { name: address.host.to_ascii_lowercase(), port: has_port.then_some(address.port) })
    }
}

pub struct Hosts {
    pub brokers: Vec<Host>,
    /// For nodes that only vote.
    pub controllers: Vec<Host>,
    /// None, or one for each of `brokers`.
    pub racks: Vec<String>,
    pub first_id: Option<NodeId>,
    /// For every node's file.
    pub settings: Vec<(String, String)>,
    pub expires: SystemTime,
}

/// Writes a new cluster, and returns its nodes.
pub fn new_cluster(folder: &Folder, hosts: &Hosts) -> anyhow::Result<Vec<NodeConfig>> {
    let is_empty = folder.0.read_dir().map_or(!folder.0.exists(), |mut entries| entries.next().is_none());
    ensure!(is_empty, "{:?} is not empty; choose another --dir, or add a node to its cluster with --add", folder.0);
    ensure!(!hosts.brokers.is_empty(), "a cluster needs a host that holds partitions");
    ensure!([0, 1, 3, 5].contains(&hosts.controllers.len()), "--controllers names 1, 3 or 5 hosts");
    let factor = hosts.brokers.len().min(3);
    let common = SECURE.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
    let common = common.chain([("cluster.id".into(), ClusterId(fastrand::u64(..)).to_string())]).collect();
    let cluster = [
        ("default.replication.factor", factor),
        ("offsets.topic.replication.factor", factor),
        ("min.insync.replicas", if factor == 3 { 2 } else { 1 }),
    ];
    let cluster = cluster.map(|(name, value)| (name.to_owned(), value.to_string())).into();
    let nodes = plan(folder, hosts, &BTreeMap::new(), common, cluster)?;

    let count = if hosts.controllers.is_empty() { if factor == 3 { 3 } else { 1 } } else { hosts.controllers.len() };
    let voters: Vec<_> =
        nodes.iter().filter(|it| it.node.roles.controller).take(count).map(|it| it.node.node_id).collect();
    // It was empty, so all that is there after a failure is this command's.
    folder.found(&nodes, &voters, hosts.expires).inspect_err(|_| drop(std::fs::remove_dir_all(&folder.0)))?;
    Ok(nodes)
}

/// Writes further nodes, with the settings of the newest that there is, and returns them.
pub fn add_nodes(folder: &Folder, hosts: &Hosts) -> anyhow::Result<Vec<NodeConfig>> {
    let (authority, existing) = (folder.authority()?, folder.nodes()?);
    let model =
        existing.values().next_back().with_context(|| format!("{:?} has no node to take settings from", folder.0))?;
    let mut common = model.own.clone();
    common.retain(|name, _| name == "cluster.id" || !(RESERVED.contains(&name.as_str()) || name == "broker.rack"));
    let nodes = plan(folder, hosts, &existing, common, model.cluster.clone())?;
    folder.add(&authority, &nodes, hosts.expires)?;
    Ok(nodes)
}

/// The ports of a node at this address, whose further shards begin at `shard_base`.
fn ports(address: &Address, shard_base: u32) -> impl Iterator<Item = u32> {
    [0, 10, 20].map(|above| u32::from(address.port) + above).into_iter().chain(shard_base..shard_base + MAX_SHARDS)
}

/// A second node on a host takes the next port, and the next free run of shards' ports.
fn addresses(host: &Host, taken: &[(Address, u32)]) -> anyhow::Result<(Address, u32)> {
    let manager = || taken.iter().filter(|(other, _)| other.host == host.name);
    let next = manager().map(|(other, _)| other.port.saturating_add(1)).max().unwrap_or(USUAL_PORT);
    let address = Address { host: host.name.clone(), port: host.port.unwrap_or(next) };
    let in_use: BTreeSet<u32> = manager().flat_map(|(other, shard_base)| ports(other, *shard_base)).collect();
    ensure!(
        ports(&address, 0).take(3).all(|port| !in_use.contains(&port)),
        "{address} clashes with another node on that host, since each also takes the ports 10 and 20 above its own, \
         and {MAX_SHARDS} from 100 above"
    );
    let mut bases = u32::from(address.port) + 100..=u32::from(u16::MAX) - MAX_SHARDS;
    let shard_base = bases.find(|&base| in_use.range(base..base + MAX_SHARDS).next().is_none());
    Ok((address.clone(), shard_base.with_context(|| format!("{address} leaves too few ports above it"))?))
}

fn plan(
    folder: &Folder,
    hosts: &Hosts,
    existing: &BTreeMap<NodeId, NodeConfig>,
    mut common: Overrides,
    mut cluster: Overrides,
) -> anyhow::Result<Vec<NodeConfig>> {
    let (racks, brokers) = (hosts.racks.len(), hosts.brokers.len());
    ensure!(racks == 0 || racks == brokers, "--racks names {racks}, and the number of hosts is {brokers}");
    ensure!(existing.len() + brokers + hosts.controllers.len() <= MAX_NODES, "a cluster has at most {MAX_NODES} nodes");
    let (for_node, for_cluster) = common_settings(&hosts.settings)?;
    common.extend(for_node);
    cluster.extend(for_cluster);
    let old = || existing.values().map(|config| &config.node);
    let has_dedicated = !hosts.controllers.is_empty() || old().any(|node| !node.roles.broker);
    let highest = existing.keys().next_back().map_or(0, |last| last.0).max(folder.highest_id()?);
    let first_id = hosts.first_id.map_or(highest.saturating_add(1), |id| id.0);
    let mut taken: Vec<_> =
        old().map(|node| (node.public_address().clone(), node.shard_port.map_or(0, u32::from))).collect();
    let mut contacts: Vec<String> =
        old().filter_map(|node| Some(format!("{}@{}", node.node_id, node.controller_address()?))).collect();

    let mut drafts = Vec::new();
    for (at, host) in hosts.brokers.iter().chain(&hosts.controllers).enumerate() {
        let (id, (address, shard_base)) = (NodeId(first_id.saturating_add(at as u32)), addresses(host, &taken)?);
        ensure!(!folder.node_directory(id).exists(), "there is already a node {id} in {:?}", folder.0);
        let bound = match () {
            () if address.is_loopback() => address.clone(),
            () if address.host.contains(':') => Address { host: "::".into(), ..address },
            () => Address { host: "0.0.0.0".into(), ..address },
        };
        let roles = if at >= brokers {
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
            ("listeners", bound.to_string()),
            ("advertised.listeners", address.to_string()),
            ("http.listener", bound.with_port(address.port + 10).to_string()),
            ("shard.port.base", shard_base.to_string()),
        ];
        let own = own.into_iter().chain(hosts.racks.get(at).map(|rack| ("broker.rack", rack.clone())));
        let (own, _) =
            NodeConfig::split_by_scope(&own.map(|(name, value)| (name.to_owned(), value)).collect::<Vec<_>>())?;
        let contact = (roles != "broker").then(|| format!("{id}@{}", address.with_port(address.port + 20)));
        contacts.extend(contact.clone());
        taken.push((address, shard_base));
        drafts.push((id, own, contact));
    }
    if let [Some((near, _)), Some((far, _))] =
        [true, false].map(|is_near| taken.iter().find(|it| it.0.is_loopback() == is_near))
    {
        bail!(
            "{} cannot reach {}, which is a loopback address; name each host as the others know it",
            far.host,
            near.host
        );
    }
    let finish = |(id, own, contact): (NodeId, Overrides, Option<String>)| {
        let is_named = |&(at, it): &(usize, &String)| {
            at < CONTACTS || at + CONTACTS >= contacts.len() || Some(it) == contact.as_ref()
        };
        let named: Vec<&str> = contacts.iter().enumerate().filter(is_named).map(|(_, it)| it.as_str()).collect();
        let node = common.clone().into_iter().chain(own).chain([("controller.quorum.voters".into(), named.join(","))]);
        let config = folder.check(id, &node.collect(), &cluster)?;
        ensure!(
            config.node.authentication || config.node.allow_anonymous || config.node.listener.is_loopback(),
            "without authentication, anyone who reaches a node can do anything; to allow that, --set allow.anonymous=true"
        );
        Ok(config)
    };
    drafts.into_iter().map(finish).collect()
}
