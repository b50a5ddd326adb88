//! A node: one disk with a log for each partition, and the process that runs on it. The process registers with the
//! controller, sends heartbeats and applies metadata, as a real node with one shard does.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast::controller::Registration;
use abreast::metadata::NodeStatus;
use abreast::replication::{LinkId, Replica, ShardHealth};
use abreast_record::{DirectoryId, NodeEpoch, NodeId, Offset};
use abreast_storage::RecoveredLog;

use crate::links::Links;
use crate::model_log::ModelLog;
use crate::network::{Message, Packet};
use crate::producers::Ticket;
use crate::replicas::{ReplicaEvent, ReplicaSlot};
use crate::world::{CONTROLLER, Event, Partition, World, partition_id};

/// How often a process sends its heartbeat and the keep-alives of its links.
pub const TICK_INTERVAL: Duration = Duration::from_millis(100);
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Something that happens to a node's process.
#[derive(Debug)]
pub enum NodeEvent {
    Packet(Packet),
    Tick,
    Replica(Partition, ReplicaEvent),
    /// The follower notices that this link has failed.
    LinkBroke(LinkId),
    /// The leader's `LinkMonitor` for this link is due.
    LinkTimer(LinkId),
    /// The cleaner visits each of the node's replicas.
    CleanerSweep,
}

/// One machine. Its logs outlive its processes.
#[derive(Default)]
pub struct Node {
    /// One for each partition. The log is empty if the node has no replica of the partition.
    pub logs: Vec<ModelLog>,
    pub rack: Option<String>,
    pub directory: DirectoryId,
    pub open_count: u64,
    pub clean_stop: Option<NodeEpoch>,
    pub process: Option<Process>,
    /// While this is set, the disk work of all partitions waits here.
    pub stalled_disk: Option<Vec<NodeEvent>>,
    /// While this is set, the disk syncs only what `flush.messages=1` requires.
    pub skips_background_sync: bool,
    pub slow_disk: Option<SlowDisk>,
    pub backup: Option<Backup>,
}

/// A copy of a node's data directory.
pub struct Backup {
    pub logs: Vec<ModelLog>,
    pub open_count: u64,
    pub clean_stop: Option<NodeEpoch>,
}

/// A disk that does one write at a time, for all partitions together.
pub struct SlowDisk {
    pub per_write: Duration,
    /// When the last queued write will be done.
    pub busy_until: Instant,
}

/// One run of the broker on a node. Its replicas share its registration, its links and its [`ShardHealth`].
pub struct Process {
    pub incarnation: u64,
    registration: Registration,
    /// Set once the controller has accepted the registration.
    pub epoch: Option<NodeEpoch>,
    /// The version of the newest metadata that the process has received.
    pub version: u64,
    /// One for each partition.
    pub slots: Vec<ReplicaSlot>,
    pub shard_health: Rc<ShardHealth>,
    pub links: Links,
    next_sync: Instant,
    /// While this is set, all events wait here.
    pub paused: Option<Vec<NodeEvent>>,
    /// During a controlled shutdown, when the process exits at the latest.
    pub exit_deadline: Option<Instant>,
}

impl Node {
    pub fn new(partitions: usize) -> Node {
        Node { logs: (0..partitions).map(|_| ModelLog::default()).collect(), ..Node::default() }
    }

    pub fn replica(&self, partition: Partition) -> Option<&Replica<Ticket>> {
        self.process.as_ref()?.slots[partition].replica.as_ref()
    }

    pub fn is_leaving(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.exit_deadline.is_some())
    }
}

impl World {
    /// Panics if the node is not running.
    pub fn process(&mut self, id: NodeId) -> &mut Process {
        self.node(id).process.as_mut().unwrap()
    }

    /// Does nothing if the node is already running.
    pub fn start(&mut self, id: NodeId) {
        let finds_damage = self.random.bool();
        self.start_with(id, finds_damage);
    }

    /// `finds_damage` says whether recovery reads the corrupt batches, if there are any.
    pub fn start_with(&mut self, id: NodeId, finds_damage: bool) {
        let incarnation = self.unique();
        let next_sync = self.now + SYNC_INTERVAL;
        let strict = self.quorum.is_strict();
        let node = self.node(id);
        if node.process.is_some() {
            return;
        }
        node.open_count += 1;
        let recovered: Vec<_> = node.logs.iter_mut().map(|log| log.recover(strict, finds_damage)).collect();
        let logs_where = |condition: fn(&RecoveredLog) -> bool| -> BTreeSet<_> {
            (0..recovered.len()).filter(|&partition| condition(&recovered[partition])).map(partition_id).collect()
        };
        let registration = Registration {
            directory: node.directory,
            open_count: node.open_count,
            incarnation,
            rack: node.rack.clone(),
            requires_authentication: false,
            shards: vec![String::new()],
            listeners: Default::default(),
            clean_stop: node.clean_stop.take(),
            intact: logs_where(|log| log.strict && !log.torn),
            suspect: logs_where(|log| log.damage.is_some()),
        };
        node.process = Some(Process {
            incarnation,
            registration,
            epoch: None,
            version: 0,
            slots: recovered.into_iter().map(ReplicaSlot::new).collect(),
            shard_health: Rc::default(),
            links: Links::default(),
            next_sync,
            paused: None,
            exit_deadline: None,
        });
        self.trace(format_args!("node {id} starts"));
        self.later(id, Duration::ZERO, NodeEvent::Tick);
        self.schedule_sweep(id);
    }

    /// Schedules an event for the node's current process. Does nothing if the node is not running.
    pub fn later(&mut self, id: NodeId, delay: Duration, event: NodeEvent) {
        if let Some(incarnation) = self.nodes[&id].process.as_ref().map(|process| process.incarnation) {
            self.after(delay, Event::Node(id, incarnation, event));
        }
    }

    pub fn on_node_event(&mut self, id: NodeId, incarnation: u64, event: NodeEvent) {
        if self.nodes[&id].process.as_ref().is_some_and(|process| process.incarnation == incarnation) {
            self.deliver(id, event);
        }
    }

    /// Handles the event now, unless a pause or a stalled disk makes it wait.
    pub fn deliver(&mut self, id: NodeId, event: NodeEvent) {
        if !matches!(
            event,
            NodeEvent::Tick
                | NodeEvent::LinkTimer(_)
                | NodeEvent::Packet(Packet { message: Message::FromFollower { entry: None, .. }, .. })
        ) {
            self.trace(format_args!("node {id}: {event:?}"));
        }
        let Node { process: Some(process), stalled_disk, .. } = self.node(id) else { return };
        let needs_disk = matches!(&event, NodeEvent::Replica(_, event) if event.writes_to_disk());
        if let Some(waiting) = process.paused.as_mut().or(stalled_disk.as_mut().filter(|_| needs_disk)) {
            return waiting.push(event);
        }
        match event {
            NodeEvent::Packet(packet) => self.on_packet(id, packet.message),
            NodeEvent::Tick => self.tick(id),
            NodeEvent::Replica(partition, event) => self.on_replica_event(id, partition, event),
            NodeEvent::LinkBroke(link) => self.reconnect(id, link),
            NodeEvent::LinkTimer(link) => self.on_link_timer(id, link),
            NodeEvent::CleanerSweep => self.sweep(id),
        }
    }

    pub fn send_heartbeat(&mut self, id: NodeId) {
        let process = self.nodes[&id].process.as_ref().unwrap();
        let epoch_in_metadata = self.quorum.history[process.version as usize].nodes.get(&id).map(|node| node.epoch);
        let message = match process.epoch {
            None => Message::Register(process.registration.clone()),
            Some(epoch) if epoch_in_metadata == Some(epoch) => {
                Message::Heartbeat { epoch, version: process.version, leaving: process.exit_deadline.is_some() }
            }
            Some(_) => return,
        };
        self.send(id, CONTROLLER, message);
    }

    fn tick(&mut self, id: NodeId) {
        let now = self.now;
        self.send_heartbeat(id);
        self.later(id, TICK_INTERVAL, NodeEvent::Tick);
        let is_controller_lost = !self.reaches_controller(id);
        self.process(id).shard_health.set_controller_lost(is_controller_lost);
        if now >= self.process(id).next_sync {
            self.process(id).next_sync = now + SYNC_INTERVAL;
            self.partitions().for_each(|partition| self.after_disk_latency(id, partition, ReplicaEvent::Sync));
        }
        let latest = self.quorum.image().version;
        if self.process(id).version < latest {
            self.send(CONTROLLER, id, Message::Metadata { version: latest });
        }
        self.send_keep_alives(id);
        if self.process(id).exit_deadline.is_some_and(|deadline| now >= deadline) {
            self.exit_cleanly(id);
        }
    }

    fn exit_cleanly(&mut self, id: NodeId) {
        for partition in self.partitions() {
            self.with_replica(id, partition, |replica, _| replica.stop());
            let high_watermark = self.nodes[&id].replica(partition).map_or(Offset(0), Replica::high_watermark);
            let log = self.log_mut(id, partition);
            while !log.queued.is_empty() {
                log.step();
            }
            log.sync(high_watermark);
        }
        self.node(id).clean_stop = self.process(id).epoch;
        self.kill(id);
    }

    fn on_packet(&mut self, id: NodeId, message: Message) {
        let now = self.now;
        let process = self.process(id);
        match message {
            Message::Registered { incarnation, epoch } if incarnation == process.incarnation => {
                process.epoch = Some(epoch);
                self.apply_metadata(id);
            }
            Message::Metadata { version } if version > process.version => {
                process.version = version;
                self.apply_metadata(id);
            }
            Message::FromFollower { peer, leader_epoch, entry } if process.epoch == Some(leader_epoch) => {
                self.on_follower_frame(id, peer, entry);
            }
            // The link was meant for another process of this node.
            Message::FromFollower { peer, .. } => self.later(peer.node, TICK_INTERVAL, NodeEvent::LinkBroke(peer.link)),
            Message::LinkClosed(link) => self.on_link_closed(id, link),
            // Link ids and incarnations come from one counter, so this ignores the links of earlier processes.
            Message::FromLeader { link, partition, cursor, message, batches } if link.0 > process.incarnation => {
                self.with_replica(id, partition, |replica, _| replica.on_leader(now, cursor, message, batches));
            }
            Message::Write(ticket) => {
                let partition = self.writes.sent[ticket.0].partition;
                let write = self.writes.encode(ticket, now);
                self.with_replica(id, partition, |replica, _| replica.on_write(now, write));
            }
            _ => {}
        }
    }

    fn apply_metadata(&mut self, id: NodeId) {
        let process = self.nodes[&id].process.as_ref().unwrap();
        let Some(epoch) = process.epoch else { return };
        let Some(registered) = self.quorum.history[process.version as usize].nodes.get(&id) else { return };
        if registered.epoch > epoch {
            // While this process was silent, the controller accepted a delayed registration of a dead process. A real
            // node then stops, and its supervisor restarts it.
            self.kill(id);
            return self.start(id);
        }
        if registered.epoch < epoch {
            return;
        }
        let status = registered.status;
        self.partitions().for_each(|partition| self.apply_assignment(id, partition));
        match status {
            NodeStatus::Leaving => self.process(id).exit_deadline = Some(self.now),
            NodeStatus::Starting => self.send_heartbeat(id),
            NodeStatus::Active | NodeStatus::Fenced => {}
        }
    }
}
