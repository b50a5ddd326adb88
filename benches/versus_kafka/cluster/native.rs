//! A cluster of Abreast.

use std::cell::{Cell, RefCell};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use abreast::block_on;
use abreast::local::{Layout, LocalCluster, Plan};
use abreast_client::{Client, ErrorCode, NewTopic, NodeId, PartitionDescription, Reassignment, Record, TopicChange};
use anyhow::Context;
use tempfile::TempDir;

use super::{Cluster, System, Topic, free_ports};
use crate::load;
use crate::process::{PATIENCE, wait_for};
use crate::rig::Rig;

pub struct Shape {
    pub nodes: u32,
    pub uses_tcp: bool,
    pub settings: Vec<(&'static str, String)>,
    /// A hard limit.
    pub open_files: Option<u32>,
}

impl Default for Shape {
    fn default() -> Shape {
        Shape { nodes: 3, uses_tcp: false, settings: Vec::new(), open_files: None }
    }
}

pub struct Native {
    nodes: RefCell<LocalCluster>,
    next_event: Cell<u64>,
    uses_tcp: bool,
    directory: TempDir,
    _disks: Vec<TempDir>,
}

/// A script that runs `program` with at most `limit` open files.
fn limited(program: &Path, limit: u32, directory: &Path) -> anyhow::Result<PathBuf> {
    let script = directory.join("limited");
    std::os::unix::fs::symlink(program.canonicalize()?, directory.join("abreast"))?;
    std::fs::write(&script, format!("#!/bin/sh\nulimit -n {limit} && exec \"${{0%/*}}/abreast\" \"$@\"\n"))?;
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755))?;
    Ok(script)
}

fn new_topic(topic: &Topic) -> NewTopic {
    let new = match topic.replicas {
        Some(replicas) => NewTopic::new(&topic.name).assignment(vec![replicas.map(NodeId).into()]),
        None => NewTopic::new(&topic.name).partitions(topic.partitions).replication_factor(topic.factor),
    };
    let new = if topic.faulty { new } else { new.set("replica.stall.time.max.ms", -1) };
    topic.settings.iter().fold(new, |new, (name, value)| new.set(*name, value))
}

impl Native {
    /// No node runs yet.
    pub fn found(rig: &Rig, shape: &Shape) -> anyhow::Result<Native> {
        let (directory, mut settings) = (rig.scratch()?, rig.options.set.clone());
        settings.extend(shape.settings.iter().map(|(name, value)| (name.to_string(), value.clone())));
        let host = rig.host.get();
        settings.extend(shape.uses_tcp.then(|| ("replication.transport".into(), "tcp".into())));
        settings.extend((host != Ipv4Addr::LOCALHOST).then(|| ("allow.anonymous".into(), "true".into())));
        let plan = Plan { nodes: Some(shape.nodes), port: Some(free_ports(host)?), settings, ..Plan::default() };
        let layout = Layout::open_at(directory.path(), &plan, host)?;
        let logs = layout.node_ids().into_iter().map(|node| layout.node_directory(node).join("data/partitions"));
        let _disks = rig.link_to_disks(logs)?;
        let program = match shape.open_files {
            Some(limit) => limited(&rig.options.program, limit, directory.path())?,
            None => rig.options.program.clone(),
        };
        let nodes = LocalCluster::new(layout, &program).into();
        Ok(Native { nodes, next_event: 0.into(), uses_tcp: shape.uses_tcp, directory, _disks })
    }

    pub fn running(rig: &Rig, shape: &Shape) -> anyhow::Result<Native> {
        let cluster = Native::found(rig, shape)?;
        cluster.revive()?;
        Ok(cluster)
    }

    /// Starts the nodes that do not run, and waits until all serve.
    pub fn revive(&self) -> anyhow::Result<()> {
        let mut nodes = self.nodes.borrow_mut();
        for node in nodes.layout.node_ids() {
            if nodes.pid(node).is_none() {
                nodes.start(node)?;
            }
        }
        block_on(async {
            nodes.ready(PATIENCE).await?.close().await;
            Ok(())
        })
    }

    pub fn stop(&self, nodes: &[u32]) -> anyhow::Result<()> {
        block_on(self.nodes.borrow_mut().stop(&nodes.iter().copied().map(NodeId).collect::<Vec<_>>()))
    }

    /// Connects for this alone, so that no client of the benchmark's own is there during a load.
    pub fn with_client<T>(
        &self,
        work: impl AsyncFnOnce(&Client) -> Result<T, abreast_client::Error>,
    ) -> anyhow::Result<T> {
        let builder = self.nodes.borrow().layout.client()?.connect_timeout(PATIENCE).request_timeout(PATIENCE);
        block_on(async {
            let client = builder.connect().await?;
            let outcome = work(&client).await;
            client.close().await;
            Ok(outcome?)
        })
    }

    pub fn partitions(&self, topic: &str) -> anyhow::Result<Vec<PartitionDescription>> {
        Ok(self.with_client(async |client| client.admin().describe_topic(topic).await)?.partitions)
    }
}

impl Cluster for Native {
    fn system(&self) -> System {
        if self.uses_tcp { System::AbreastTcp } else { System::Abreast }
    }

    fn directory(&self) -> &Path {
        self.directory.path()
    }

    fn connection(&self, client: load::Client) -> Vec<String> {
        let layout = &self.nodes.borrow().layout;
        let mut words = vec!["--bootstrap-server".into(), layout.bootstrap()];
        // Kafka's clients use plaintext, as they do with Kafka.
        if client == load::Client::Native {
            words.extend(layout.ca_file().iter().flat_map(|path| ["--ca-file".into(), path.display().to_string()]));
            words.extend(self.uses_tcp.then(|| ["--transport".into(), "tcp".into()]).into_iter().flatten());
        }
        words
    }

    fn data_ports(&self, node: u32) -> anyhow::Result<Vec<u16>> {
        let nodes = self.with_client(async |client| client.admin().describe_cluster().await)?.nodes;
        let shards = nodes.iter().filter(|it| it.id == NodeId(node)).flat_map(|it| &it.shards);
        shards.map(|address| Ok(address.rsplit(':').next().unwrap_or_default().parse()?)).collect()
    }

    fn pids(&self) -> Vec<u32> {
        let nodes = self.nodes.borrow();
        nodes.running().into_iter().filter_map(|node| nodes.pid(node)).collect()
    }

    fn launch(&self, topic: &Topic) -> anyhow::Result<()> {
        self.revive()?;
        self.with_client(async |client| {
            client.admin().create_topic(new_topic(topic)).await?;
            client.producer().build().send(&topic.name, Record::new(vec![0; 1024])).await?.await.map(drop)
        })
    }

    fn create(&self, topic: &Topic) -> anyhow::Result<()> {
        self.with_client(async |client| client.admin().create_topic(new_topic(topic)).await)
    }

    fn delete(&self, topic: &str) -> anyhow::Result<()> {
        self.with_client(async |client| client.admin().delete_topic(topic).await)
    }

    fn alter(&self, topic: &str, setting: &str, value: &str) -> anyhow::Result<()> {
        self.with_client(async |client| client.admin().alter_topic(topic, TopicChange::new().set(setting, value)).await)
    }

    fn raise_factor(&self, topic: &str) -> anyhow::Result<()> {
        self.with_client(async |client| client.admin().reassign(Reassignment::replication_factor(topic, 3)).await)
            .map(drop)
    }

    fn stop_node(&self, node: u32) -> anyhow::Result<()> {
        self.stop(&[node])
    }

    fn kill_node(&self, node: u32) -> anyhow::Result<()> {
        self.nodes.borrow_mut().kill(&[NodeId(node)]);
        Ok(())
    }

    fn start_node(&self, _: u32) -> anyhow::Result<()> {
        self.revive()
    }

    fn logs_directory(&self, node: u32) -> PathBuf {
        self.nodes.borrow().layout.node_directory(NodeId(node)).join("data/partitions")
    }

    fn await_replicas(&self, topic: &str) -> anyhow::Result<()> {
        // Under acks=1 a follower can be in sync and yet behind.
        let level = |partition: &PartitionDescription| {
            partition.isr.len() == partition.replicas.len()
                && partition.log_ends.values().all(|&end| end.is_some() && end == partition.high_watermark)
        };
        // The node that answers may not have heard of a new topic yet.
        let unknown = |error: &abreast_client::Error| error.code() == Some(ErrorCode::UnknownTopicOrPartition);
        wait_for("the replicas to be in sync", || match self.partitions(topic) {
            Err(error) if error.downcast_ref().is_some_and(unknown) => Ok(false),
            partitions => Ok(partitions?.iter().all(level)),
        })
    }

    fn controller(&self) -> anyhow::Result<u32> {
        let controller = self.with_client(async |client| client.admin().active_controller().await)?;
        Ok(controller.context("there is no controller")?.0)
    }

    fn changes(&self) -> anyhow::Result<Vec<String>> {
        self.with_client(async |client| {
            let mut changes = Vec::new();
            loop {
                let page = client.admin().events(None, self.next_event.get(), Duration::ZERO).await?;
                if page.events.is_empty() {
                    return Ok(changes);
                }
                self.next_event.set(page.next);
                let kinds = ["isr_leave", "isr_join", "leader", "offline"];
                changes.extend(
                    page.events.into_iter().filter(|event| kinds.contains(&&*event.kind)).map(|event| event.text),
                );
            }
        })
    }
}
