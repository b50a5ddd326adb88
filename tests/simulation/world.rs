//! One partition, its nodes, the controller, and a queue of things that are due to happen.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use abreast::metadata::PartitionState;
use abreast::replication::Replica;
use abreast_record::{NodeId, PartitionId, TopicId};

use crate::checker::Checker;
use crate::network::{Network, Packet};
use crate::node::{Node, NodeEvent};
use crate::producers::{Ticket, Writes};
use crate::quorum::{Quorum, QuorumEvent};

pub const PARTITION: PartitionId = PartitionId { topic: TopicId(1), index: 0 };
/// As the end of a packet's path.
pub const CONTROLLER: NodeId = NodeId(0);
pub const CLIENT: NodeId = NodeId(99);

#[derive(Debug)]
pub enum Event {
    Arrive(Packet),
    /// For one process of a node, named by its incarnation.
    Node(NodeId, u64, NodeEvent),
    Quorum(QuorumEvent),
    ProducerTick(usize),
}

pub struct World {
    origin: Instant,
    pub now: Instant,
    pub random: fastrand::Rng,
    pub verbose: bool,
    queue: BTreeMap<(Instant, u64), Event>,
    serial: u64,
    pub network: Network,
    pub nodes: BTreeMap<NodeId, Node>,
    pub quorum: Quorum,
    pub writes: Writes,
    pub checker: Checker,
}

impl World {
    /// Starts the nodes, and makes the partition on all of them, in order, with these cluster settings.
    pub fn new(seed: u64, nodes: u32, settings: &[(&str, String)]) -> World {
        let origin = Instant::now();
        let mut world = World {
            origin,
            now: origin,
            random: fastrand::Rng::with_seed(seed),
            verbose: std::env::var("SEEDS").is_ok_and(|seeds| !seeds.contains("..")),
            queue: BTreeMap::new(),
            serial: 0,
            network: Network::default(),
            nodes: (1..=nodes).map(|id| (NodeId(id), Node::default())).collect(),
            quorum: Quorum::new(settings),
            writes: Writes::default(),
            checker: Checker::default(),
        };
        world.change_controller();
        world.ids().into_iter().for_each(|node| world.start(node));
        world.run_until(|world| world.ids().iter().all(|&node| world.quorum.image().is_active(node)));
        world.create_partition();
        world.run_until(|world| world.nodes.values().all(|node| node.replica().is_some()));
        world.run(20);
        world
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.nodes.keys().copied().collect()
    }

    pub fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes.get_mut(&id).unwrap()
    }

    pub fn replica(&self, id: NodeId) -> &Replica<Ticket> {
        self.nodes[&id].replica().unwrap()
    }

    /// As committed by the controller.
    pub fn state(&self) -> &PartitionState {
        self.quorum.image().partition(PARTITION).unwrap()
    }

    pub fn unique(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        let key = (self.now + delay, self.unique());
        self.queue.insert(key, event);
    }

    pub fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.verbose {
            let text: String = what.to_string().chars().take(400).collect();
            println!("{:>10.3} {text}", (self.now - self.origin).as_secs_f64() * 1000.0);
        }
    }

    pub fn run(&mut self, millis: u64) {
        self.run_for(Duration::from_millis(millis), |_| false);
    }

    /// Fails if the condition does not come true within five minutes.
    #[track_caller]
    pub fn run_until(&mut self, condition: impl Fn(&World) -> bool) {
        let reached = self.run_for(Duration::from_secs(300), condition);
        assert!(reached, "no progress from {:?}", self.quorum.image().partition(PARTITION));
    }

    pub fn run_for(&mut self, duration: Duration, condition: impl Fn(&World) -> bool) -> bool {
        let end = self.now + duration;
        while !condition(self) {
            let Some(next) = self.queue.first_entry().filter(|next| next.key().0 <= end) else {
                self.now = end;
                return false;
            };
            let event;
            ((self.now, _), event) = next.remove_entry();
            match event {
                Event::Arrive(packet) => self.arrive(packet),
                Event::Node(id, incarnation, event) => self.on_node_event(id, incarnation, event),
                Event::Quorum(event) => self.on_quorum_event(event),
                Event::ProducerTick(producer) => self.tick_producer(producer),
            }
            self.check();
        }
        true
    }

    /// Every replica is in sync and sound, and knows that all it holds is committed.
    pub fn is_level(&self) -> bool {
        let state = self.state();
        let is_level = |replica: &Replica<Ticket>| {
            *replica.assignment().state == *state
                && replica.log_metadata().end == self.checker.end()
                && replica.high_watermark() == self.checker.end()
        };
        state.isr == state.replicas
            && state.damaged.is_empty()
            && state.moving.is_none()
            && state.replicas.iter().all(|id| self.nodes[id].replica().is_some_and(is_level))
    }

    /// Ends every fault, and runs until the replicas agree.
    #[track_caller]
    pub fn recover(&mut self) {
        self.heal();
        for id in self.ids() {
            self.resume(id);
            self.unstall_disk(id);
        }
        self.run_until(|world| world.nodes.values().all(|node| !node.is_leaving()));
        self.ids().into_iter().for_each(|id| self.start(id));
        self.run_until(|world| world.is_level() && world.writes.all_acked());
    }
}
