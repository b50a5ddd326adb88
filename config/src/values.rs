//! The values of settings that are more than a number or a word.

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

    /// Going by its spelling alone.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// Blocks on the system's resolver. Prefers IPv4, so that `localhost` means the same on every machine.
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

/// What becomes of a topic's old records.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimestampType {
    CreateTime,
    LogAppendTime,
}

/// The one value of `compression.type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducersCodec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

/// Names of users, each of which may have Kafka's `User:` in front.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Users(pub Vec<String>);

impl FromStr for Users {
    type Err = ();

    fn from_str(text: &str) -> Result<Users, ()> {
        // A comma may be part of a name, but not like this.
        if text.replace(' ', "").contains(",User:") {
            return Err(());
        }
        let names = text.split(';').map(str::trim).filter(|name| !name.is_empty());
        Ok(Users(names.map(|name| name.strip_prefix("User:").unwrap_or(name).to_owned()).collect()))
    }
}

/// A list of replicas that has been found well formed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaList;

impl FromStr for ReplicaList {
    type Err = ();

    fn from_str(text: &str) -> Result<ReplicaList, ()> {
        let is_number = |text: &str| text.trim().parse::<u32>().is_ok();
        let is_replica =
            |item: &str| item.split_once(':').is_some_and(|(one, other)| is_number(one) && is_number(other));
        (["", "*"].contains(&text) || text.split(',').all(is_replica)).then_some(ReplicaList).ok_or(())
    }
}
