//! The types of the settings whose values are not plain numbers, booleans or strings.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use abreast_record::NodeId;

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
        text.split(',').try_fold(Cleanup { delete: false, compact: false }, |cleanup, word| match word.trim() {
            "delete" => Ok(Cleanup { delete: true, ..cleanup }),
            "compact" => Ok(Cleanup { compact: true, ..cleanup }),
            _ => Err(()),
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

/// The value of `compression.type`. Only `producer` is supported, so the type holds no data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompressionType;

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
