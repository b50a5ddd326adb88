//! What the benchmark needs of a cluster of either system. Nodes count from 1.

mod kafka;
mod native;

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::ValueEnum;
pub use kafka::Kafka;
pub use native::{Native, Shape};

use crate::load::Client;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum System {
    Abreast,
    /// With TCP for replication, and for the native client.
    AbreastTcp,
    Kafka,
    KafkaTls,
}

impl System {
    pub fn name(self) -> &'static str {
        match self {
            System::Abreast => "abreast",
            System::AbreastTcp => "abreast-tcp",
            System::Kafka => "kafka",
            System::KafkaTls => "kafka-tls",
        }
    }

    pub fn is_kafka(self) -> bool {
        matches!(self, System::Kafka | System::KafkaTls)
    }

    pub fn clients(self) -> &'static [Client] {
        if self.is_kafka() { &[Client::Java, Client::Librdkafka] } else { &[Client::Native] }
    }

    pub fn own_client(self) -> Client {
        self.clients()[0]
    }
}

#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub partitions: u32,
    pub factor: u32,
    /// The nodes of its only partition, the leader first.
    pub replicas: Option<[u32; 3]>,
    pub settings: Vec<(&'static str, String)>,
    /// Whether a fault is planned. If not, every record must wait for all its copies.
    pub faulty: bool,
    /// Whether it is left to be removed with its cluster.
    pub last: bool,
    /// Whether it is made during the trial of another topic. That trial then waits for the files of both to go.
    pub is_inner: bool,
}

impl Topic {
    pub fn new(partitions: u32, factor: u32) -> Topic {
        let settings = vec![("min.insync.replicas", factor.min(2).to_string())];
        Topic {
            name: "t".into(),
            partitions,
            factor,
            replicas: None,
            settings,
            faulty: false,
            last: false,
            is_inner: false,
        }
    }

    pub fn usual() -> Topic {
        Topic::new(12, 3)
    }

    pub fn set(mut self, name: &'static str, value: u64) -> Topic {
        self.settings.push((name, value.to_string()));
        self
    }
}

/// Dropping it kills its nodes and removes its data.
pub trait Cluster {
    fn system(&self) -> System;
    fn directory(&self) -> &Path;
    /// The options with which a load generator reaches it.
    fn connection(&self, client: Client) -> Vec<String>;
    /// The ports at which followers fetch from this node.
    fn data_ports(&self, node: u32) -> anyhow::Result<Vec<u16>>;
    /// Of the nodes that run, in order.
    fn pids(&self) -> Vec<u32>;
    /// Starts the nodes, makes a topic, and returns with the ack of one record, sent by a client that was running.
    fn launch(&self, topic: &Topic) -> anyhow::Result<()>;
    /// Gives up the tuning that is for throughput in bulk, and costs CPU with small batches.
    fn tune_for_cpu(&self) -> anyhow::Result<()> {
        Ok(())
    }
    fn create(&self, topic: &Topic) -> anyhow::Result<()>;
    fn delete(&self, topic: &str) -> anyhow::Result<()>;
    fn alter(&self, topic: &str, setting: &str, value: &str) -> anyhow::Result<()>;
    /// Begins to give each of the topic's partitions a replica on all three nodes, with no throttle.
    fn raise_factor(&self, topic: &str) -> anyhow::Result<()>;
    /// Stops one node cleanly.
    fn stop_node(&self, node: u32) -> anyhow::Result<()>;
    fn kill_node(&self, node: u32) -> anyhow::Result<()>;
    /// Starts the node that was stopped or killed.
    fn start_node(&self, node: u32) -> anyhow::Result<()>;
    /// The directory in which a node has one directory for each partition.
    fn logs_directory(&self, node: u32) -> PathBuf;
    /// Waits until every partition has a leader, and all its replicas in sync.
    fn await_replicas(&self, topic: &str) -> anyhow::Result<()>;
    fn controller(&self) -> anyhow::Result<u32>;
    /// The changes of leader and ISR that the controller has made since the last call.
    fn changes(&self) -> anyhow::Result<Vec<String>>;
}

/// The first of 1,000 in a row, below those that Linux hands to outgoing connections.
fn free_ports(host: Ipv4Addr) -> anyhow::Result<u16> {
    let free = |port| TcpListener::bind((host, port)).is_ok() && UdpSocket::bind((host, port)).is_ok();
    let mut candidates = (0..50).map(|_| fastrand::u16(12..32) * 1000);
    candidates.find(|&first| (first..first + 1000).all(free)).context("there are no 1,000 free ports in a row")
}
