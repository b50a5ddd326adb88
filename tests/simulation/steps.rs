//! The steps that scripts are made of. A step that names no partition acts on [`DEFAULT_PARTITION`].

use abreast::metadata::{PartitionState, Reason};
use abreast::replication::{Acks, Replica};
use abreast_record::{NodeId, Offset, ProducerStamp};

use crate::model_log::ModelLog;
use crate::node::NodeEvent;
use crate::producers::Ticket;
use crate::replicas::ReplicaEvent;
use crate::world::{Partition, World};

pub const A: NodeId = NodeId(1);
pub const B: NodeId = NodeId(2);
pub const C: NodeId = NodeId(3);
pub const DEFAULT_PARTITION: Partition = 0;

/// A script's own settings, after the defaults of its file.
pub fn merge_settings<'a>(defaults: &[(&'a str, &str)], own: &[(&'a str, &str)]) -> Vec<(&'a str, String)> {
    defaults.iter().chain(own).map(|&(name, value)| (name, value.to_owned())).collect()
}

impl World {
    pub fn state(&self) -> &PartitionState {
        self.state_of(DEFAULT_PARTITION)
    }

    pub fn replica(&self, node: NodeId) -> &Replica<Ticket> {
        self.nodes[&node].replica(DEFAULT_PARTITION).unwrap()
    }

    pub fn model_log(&self, node: NodeId) -> &ModelLog {
        &self.nodes[&node].logs[DEFAULT_PARTITION]
    }

    /// The batches that the node has written.
    pub fn log(&self, node: NodeId) -> Vec<Ticket> {
        self.log_of(node, DEFAULT_PARTITION)
    }

    pub fn log_of(&self, node: NodeId, partition: Partition) -> Vec<Ticket> {
        self.nodes[&node].logs[partition].written.iter().map(|batch| Ticket::of(&batch.header)).collect()
    }

    pub fn committed_end(&self) -> Offset {
        self.checkers[DEFAULT_PARTITION].end()
    }

    /// How many of the controller's events have this reason.
    pub fn count(&self, reason: Reason) -> usize {
        self.quorum.image().events.iter().filter(|event| event.reason == reason).count()
    }

    pub fn has_event(&self, reason: Reason) -> bool {
        self.count(reason) > 0
    }

    /// Makes a batch, and does not send it yet.
    pub fn prepare(&mut self, acks: Acks, records: u32, stamp: Option<ProducerStamp>) -> Ticket {
        self.prepare_for(DEFAULT_PARTITION, acks, records, stamp)
    }

    /// Sends a prepared batch, and lets 20 ms pass.
    pub fn submit_and_wait(&mut self, node: NodeId, ticket: Ticket) -> Ticket {
        self.submit(node, ticket);
        self.run(20);
        ticket
    }

    pub fn write_with(&mut self, node: NodeId, acks: Acks, records: u32) -> Ticket {
        let ticket = self.prepare(acks, records, None);
        self.submit_and_wait(node, ticket)
    }

    pub fn write(&mut self, node: NodeId) -> Ticket {
        self.write_with(node, Acks::All, 1)
    }

    pub fn add_producer(&mut self) {
        self.add_producer_for(DEFAULT_PARTITION);
    }

    pub fn move_to(&mut self, nodes: &[NodeId]) {
        self.move_partition(DEFAULT_PARTITION, nodes);
    }

    pub fn apply_retention(&mut self, node: NodeId, start: Offset) {
        self.deliver(node, NodeEvent::Replica(DEFAULT_PARTITION, ReplicaEvent::Retention(start)));
    }

    /// Scrubs all the node's logs.
    pub fn scrub(&mut self, node: NodeId) {
        self.partitions().for_each(|partition| self.deliver(node, NodeEvent::Replica(partition, ReplicaEvent::Scrub)));
    }

    #[track_caller]
    pub fn until_leader(&mut self, node: NodeId) {
        self.run_until(|world| {
            world.state().leader == Some(node)
                && world.nodes[&node].replica(DEFAULT_PARTITION).is_some_and(Replica::is_leader)
        });
    }

    #[track_caller]
    pub fn until_isr(&mut self, isr: &[NodeId]) {
        self.run_until(|world| world.state().isr == isr);
        self.run(10);
    }

    /// Runs until a move to these replicas has finished.
    #[track_caller]
    pub fn until_moved_to(&mut self, replicas: &[NodeId]) {
        self.run_until(|world| world.state().replicas == replicas && world.state().moving.is_none());
        self.run(20);
    }

    pub fn stop_and_wait(&mut self, node: NodeId) {
        self.stop(node);
        self.run_until(|world| world.nodes[&node].process.is_none());
    }

    /// Runs until the condition is true, and returns how many milliseconds that took.
    pub fn time_until(&mut self, condition: impl Fn(&World) -> bool) -> u128 {
        let began = self.now;
        self.run_until(condition);
        (self.now - began).as_millis()
    }
}
