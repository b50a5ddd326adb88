//! The types of the settings whose values are not plain numbers, booleans or strings.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use abreast_record::{ClusterId, Compression, NodeId};

/// A host name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn with_port(&self, port: u16) -> Address {
        Address { host: self.host.clone(), port }
    }

    /// Whether the host is `localhost` or a loopback IP address. This does not resolve the name.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// Whether the host stands for all of the machine's addresses.
    pub fn is_unspecified(&self) -> bool {
        self.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
    }

    /// Resolves the host with a blocking call. Prefers IPv4, so that `localhost` gives the same address on every
    /// machine.
    pub fn resolve(&self) -> std::io::Result<SocketAddr> {
        let found = (self.host.as_str(), self.port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
        found.ok_or_else(|| std::io::ErrorKind::NotFound.into())
    }
}

impl FromStr for Address {
    type Err = ();

    fn from_str(text: &str) -> Result<Address, ()> {
        let (host, port) = text.trim().rsplit_once(':').ok_or(())?;
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(inner) => inner.parse::<Ipv6Addr>().is_ok().then_some(inner),
            None => host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)).then_some(host),
        };
        let host = host.filter(|host| (1..=253).contains(&host.len())).ok_or(())?;
        Ok(Address { host: host.to_owned(), port: port.parse().ok().filter(|&port| port > 0).ok_or(())? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// The value of `cluster.id`. Kafka's clients are shown it as the cluster's id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClusterName {
    /// The id of a cluster that exists. A node with a blank data directory only ever joins that cluster.
    Id(ClusterId),
    /// Blank voters may found a cluster under this name. Each founding draws a new id, which the data directories keep.
    Founding(String),
}

impl ClusterName {
    pub fn id(&self) -> Option<ClusterId> {
        if let ClusterName::Id(id) = self { Some(*id) } else { None }
    }
}

impl FromStr for ClusterName {
    type Err = ();

    /// Hexadecimal digits of nearly the length of an id are more likely a mistyped id than a name.
    fn from_str(text: &str) -> Result<ClusterName, ()> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        match (text.len(), text.bytes().all(|byte| byte.is_ascii_hexdigit())) {
            (16, true) => u64::from_str_radix(text, 16).map(|id| ClusterName::Id(ClusterId(id))).map_err(drop),
            (13..=19, true) => Err(()),
            (1..=64, _) if is_plain => Ok(ClusterName::Founding(text.into())),
            _ => Err(()),
        }
    }
}

impl fmt::Display for ClusterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ClusterName::Id(id) => id.fmt(f),
            ClusterName::Founding(name) => name.fmt(f),
        }
    }
}

/// A controller voter and the address of its controller listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Voter {
    pub node: NodeId,
    pub address: Address,
}

impl FromStr for Voter {
    type Err = ();

    fn from_str(text: &str) -> Result<Voter, ()> {
        let (node, address) = text.trim().split_once('@').ok_or(())?;
        Ok(Voter { node: NodeId(node.parse().map_err(drop)?), address: address.parse()? })
    }
}

/// The value of `process.roles`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Roles {
    /// Holds partitions.
    pub broker: bool,
    /// Votes in the controller quorum.
    pub controller: bool,
}

impl FromStr for Roles {
    type Err = ();

    fn from_str(text: &str) -> Result<Roles, ()> {
        text.split(',').try_fold(Roles { broker: false, controller: false }, |roles, role| match role.trim() {
            "broker" => Ok(Roles { broker: true, ..roles }),
            "controller" => Ok(Roles { controller: true, ..roles }),
            _ => Err(()),
        })
    }
}

/// The value of `cleanup.policy`: how a topic's old records are removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cleanup {
    pub delete: bool,
    pub compact: bool,
}

impl FromStr for Cleanup {
    type Err = ();

    fn from_str(text: &str) -> Result<Cleanup, ()> {
        text.split_terminator(',').try_fold(Cleanup { delete: false, compact: false }, |cleanup, word| {
            match word.trim() {
                "delete" => Ok(Cleanup { delete: true, ..cleanup }),
                "compact" => Ok(Cleanup { compact: true, ..cleanup }),
                _ => Err(()),
            }
        })
    }
}

/// The value of `group.consumer.migration.policy`. An upgrade is a change from the classic protocol to the consumer
/// protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MigrationPolicy {
    Bidirectional,
    Upgrade,
    Downgrade,
    Disabled,
}

impl MigrationPolicy {
    pub fn allows_upgrade(self) -> bool {
        matches!(self, MigrationPolicy::Bidirectional | MigrationPolicy::Upgrade)
    }

    pub fn allows_downgrade(self) -> bool {
        matches!(self, MigrationPolicy::Bidirectional | MigrationPolicy::Downgrade)
    }

    /// Whether a classic member may join a group of the consumer protocol.
    pub fn allows_mixing(self) -> bool {
        self != MigrationPolicy::Disabled
    }
}

/// A number from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratio(f64);

impl Eq for Ratio {}

impl Ratio {
    pub fn get(self) -> f64 {
        self.0
    }
}

impl FromStr for Ratio {
    type Err = ();

    fn from_str(text: &str) -> Result<Ratio, ()> {
        text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio)).map(Ratio).ok_or(())
    }
}

/// The value of `message.timestamp.type`: whether the producer or the leader sets a record's timestamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimestampType {
    CreateTime,
    LogAppendTime,
}

/// The value of `compression.type`: the codec with which batches are stored. `None` keeps the producer's codec.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompressionType(pub Option<Compression>);

impl FromStr for CompressionType {
    type Err = ();

    fn from_str(text: &str) -> Result<CompressionType, ()> {
        Ok(CompressionType(match text {
            "producer" => None,
            "uncompressed" => Some(Compression::None),
            "gzip" => Some(Compression::Gzip),
            "snappy" => Some(Compression::Snappy),
            "lz4" => Some(Compression::Lz4),
            "zstd" => Some(Compression::Zstd),
            _ => return Err(()),
        }))
    }
}

/// The value of a switch for something that Abreast lacks. It can only be `false`, so the type holds no data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disabled;

/// A finite number above 0, which may be above 100.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Percentage(f64);

impl Eq for Percentage {}

impl Percentage {
    pub fn as_fraction(self) -> f64 {
        self.0 / 100.0
    }
}

impl FromStr for Percentage {
    type Err = ();

    fn from_str(text: &str) -> Result<Percentage, ()> {
        text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0).map(Percentage).ok_or(())
    }
}

/// The value of `logging.format`: the format of the node's own log messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

/// The value of `replication.transport`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicationTransport {
    Quic,
    Tcp,
}

/// A list of user names. Parsing removes Kafka's optional `User:` prefix from each name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Users(pub Vec<String>);

impl FromStr for Users {
    type Err = ();

    fn from_str(text: &str) -> Result<Users, ()> {
        // A name may contain a comma. But a comma before `User:` means that the list uses the wrong separator.
        if text.replace(' ', "").contains(",User:") {
            return Err(());
        }
        let names = text.split(';').map(str::trim).filter(|name| !name.is_empty());
        Ok(Users(names.map(|name| name.strip_prefix("User:").unwrap_or(name).to_owned()).collect()))
    }
}

/// A valid list of throttled replicas. Abreast does not use the list, so the type holds no data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaList;

impl FromStr for ReplicaList {
    type Err = ();

    fn from_str(text: &str) -> Result<ReplicaList, ()> {
        let is_number = |text: &str| text.trim().parse::<u32>().is_ok();
        let is_replica =
            |item: &str| item.split_once(':').is_some_and(|(partition, node)| is_number(partition) && is_number(node));
        (["", "*"].contains(&text) || text.split(',').all(is_replica)).then_some(ReplicaList).ok_or(())
    }
}
