//! The simulated cluster: the nodes, the controller, one topic, and the queue of future events.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use abreast::metadata::PartitionState;
use abreast::replication::Replica;
use abreast_record::{NodeId, PartitionId, TopicId};

use crate::checker::Checker;
use crate::coordinators::Coordinators;
use crate::network::{Network, Packet};
use crate::node::{Node, NodeEvent};
use crate::producers::{Ticket, Writes};
use crate::quorum::{Quorum, QuorumEvent};
use crate::transactional_producers::TransactionalProducers;

/// The controller's address in a packet.
pub const CONTROLLER: NodeId = NodeId(0);
/// The address of all clients in a packet.
pub const CLIENT: NodeId = NodeId(99);

/// The index of a partition of the topic.
pub type Partition = usize;

pub fn partition_id(partition: Partition) -> PartitionId {
    PartitionId { topic: TopicId(1), index: partition as u32 }
}

/// Something that happens at a point in virtual time.
#[derive(Debug)]
pub enum Event {
    Arrive(Packet),
    /// An event for one process of a node. The number is the incarnation of that process.
    Node(NodeId, u64, NodeEvent),
    Quorum(QuorumEvent),
    ProducerTick(usize),
    /// The transactional producers and their coordinator take their next steps.
    TransactionTick,
    /// A copy of this batch has been held up somewhere, and now reaches its partition's leader.
    LateCopy(Ticket),
}

/// One simulation. It owns the clock, the source of randomness and every part of the cluster.
///
/// Create it, and then alternate between injecting faults and calling a `run` method, which checks the invariants after
/// each event. [`recover`](Self::recover) ends all faults.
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
    pub coordinators: Coordinators,
    pub transactional: TransactionalProducers,
    /// One for each partition.
    pub checkers: Vec<Checker>,
    /// The longest pause between two sweeps of a node's cleaner. If it is `None`, only a script starts a compaction.
    pub cleaner_interval: Option<Duration>,
}

impl World {
    /// Starts the nodes with these cluster settings, and creates one partition with a replica on each node, in order.
    pub fn new(seed: u64, nodes: u32, settings: &[(&str, String)]) -> World {
        World::with_partitions(seed, nodes, vec![(1..=nodes).map(NodeId).collect()], settings)
    }

    /// Like [`new`](Self::new), but `assignment` lists the replicas of each partition.
    pub fn with_partitions(seed: u64, nodes: u32, assignment: Vec<Vec<NodeId>>, settings: &[(&str, String)]) -> World {
        let origin = Instant::now();
        let mut world = World {
            origin,
            now: origin,
            random: fastrand::Rng::with_seed(seed),
            verbose: std::env::var("SEEDS").is_ok_and(|seeds| !seeds.contains("..")),
            queue: BTreeMap::new(),
            serial: 0,
            network: Network::default(),
            nodes: (1..=nodes).map(|id| (NodeId(id), Node::new(assignment.len()))).collect(),
            quorum: Quorum::new(settings),
            writes: Writes::default(),
            coordinators: Coordinators::default(),
            transactional: TransactionalProducers::default(),
            checkers: assignment.iter().map(|_| Checker::default()).collect(),
            cleaner_interval: None,
        };
        world.change_controller();
        world.ids().into_iter().for_each(|node| world.start(node));
        world.run_until(|world| world.ids().iter().all(|&node| world.quorum.image().is_active(node)));
        world.create_topic(assignment.clone());
        for (partition, replicas) in assignment.iter().enumerate() {
            world.run_until(|world| replicas.iter().all(|id| world.nodes[id].replica(partition).is_some()));
        }
        world.run(20);
        world
    }

    /// The wall clock, in milliseconds. It jumps back a little with each new coordinator, as if that had its own clock.
    pub fn clock(&self, coordinator_epoch: usize) -> i64 {
        1_000_000 + (self.now - self.origin).as_millis() as i64 - coordinator_epoch as i64 % 3 * 400
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.nodes.keys().copied().collect()
    }

    pub fn partitions(&self) -> Range<Partition> {
        0..self.checkers.len()
    }

    pub fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes.get_mut(&id).unwrap()
    }

    /// The partition's state, as the controller has committed it.
    pub fn state_of(&self, partition: Partition) -> &PartitionState {
        self.quorum.image().partition(partition_id(partition)).unwrap()
    }

    /// Returns a number that is greater than all the numbers returned before.
    pub fn unique(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        let key = (self.now + delay, self.unique());
        self.queue.insert(key, event);
    }

    pub fn trace(&self, message: std::fmt::Arguments<'_>) {
        if self.verbose {
            let text: String = message.to_string().chars().take(400).collect();
            println!("{:>10.3} {text}", (self.now - self.origin).as_secs_f64() * 1000.0);
        }
    }

    pub fn run(&mut self, millis: u64) {
        self.run_for(Duration::from_millis(millis), |_| false);
    }

    /// Fails if the condition does not become true within five minutes.
    #[track_caller]
    pub fn run_until(&mut self, condition: impl Fn(&World) -> bool) {
        let reached = self.run_for(Duration::from_secs(300), condition);
        assert!(reached, "no progress from {:?}", self.quorum.image().all_partitions().collect::<Vec<_>>());
    }

    /// Stops early if the condition becomes true, and returns whether it did.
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
                Event::TransactionTick => self.tick_transactions(),
                Event::LateCopy(ticket) => {
                    let leader = self.leader_known_to_client(self.writes.sent[ticket.0].partition);
                    leader.into_iter().for_each(|leader| self.submit(leader, ticket));
                }
            }
            self.check();
        }
        true
    }

    /// Whether every replica of every partition is in sync and undamaged, and knows that its whole log is committed.
    pub fn has_converged(&self) -> bool {
        self.partitions().all(|partition| {
            let state = self.state_of(partition);
            let committed_end = self.checkers[partition].end();
            let is_current = |replica: &Replica<Ticket>| {
                replica.log_metadata().end == committed_end
                    && replica.high_watermark() == committed_end
                    && *replica.assignment().state == *state
            };
            state.isr == state.replicas
                && state.damaged.is_empty()
                && state.moving.is_none()
                && state.replicas.iter().all(|id| self.nodes[id].replica(partition).is_some_and(is_current))
        })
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
        self.run_until(|world| world.writes.all_acked() && world.transactions_have_ended() && world.has_converged());
    }
}
