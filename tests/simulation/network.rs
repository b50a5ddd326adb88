//! The network. Packets can be late, lost, duplicated, reordered, or held in one direction of a path.
//!
//! Real replication runs on streams, where such a fault ends with the stream being replaced. Here the link is replaced
//! only some time later, so the protocol meets the gap first.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use abreast::controller::Registration;
use abreast::replication::{LinkId, Peer, ReplicaRequest};
use abreast_net::Refusal;
use abreast_net::peer::{Cursor, FollowerEntry, LeaderMessage};
use abreast_record::{NodeEpoch, NodeId, Offset};
use abreast_storage::Batch;

use crate::node::NodeEvent;
use crate::producers::Ticket;
use crate::world::{CLIENT, CONTROLLER, Event, Partition, World};

/// The content of a packet.
#[derive(Clone, Debug)]
pub enum Message {
    Register(Registration),
    Registered {
        incarnation: u64,
        epoch: NodeEpoch,
    },
    Heartbeat {
        epoch: NodeEpoch,
        version: u64,
        leaving: bool,
    },
    Request(NodeEpoch, Partition, ReplicaRequest),
    Metadata {
        version: u64,
    },
    /// A frame with no entry is a keep-alive. `leader_epoch` is the node epoch of the process that the link leads to.
    FromFollower {
        peer: Peer,
        leader_epoch: NodeEpoch,
        entry: Option<FollowerEntry>,
    },
    FromLeader {
        link: LinkId,
        partition: Partition,
        cursor: Cursor,
        message: LeaderMessage,
        batches: Vec<Batch>,
    },
    /// The leader learns that this link from a follower has ended.
    LinkClosed(LinkId),
    Write(Ticket),
    Response(Ticket, Result<Offset, Refusal>),
}

/// A message on its way between nodes, the controller and the clients.
#[derive(Clone, Debug)]
pub struct Packet {
    pub from: NodeId,
    pub to: NodeId,
    pub message: Message,
}

/// What can happen to a single packet.
#[derive(Clone, Copy)]
enum PacketFault {
    Lost,
    Late,
    /// One copy arrives on time, and another arrives late.
    Duplicated,
}

/// Selects the packets to hold.
type Filter = Box<dyn Fn(&Packet) -> bool>;

/// The current faults of the network, and the packets that it is holding.
#[derive(Default)]
pub struct Network {
    /// The probability of each of three faults: that a packet is lost, that it is duplicated, and that it is very late.
    pub fault_rate: f64,
    /// A packet or a disk operation takes one millisecond, plus a random time up to this value.
    pub jitter_micros: u64,
    /// Packets from these nodes take this much longer.
    pub slow: BTreeMap<NodeId, Duration>,
    filters: Vec<Filter>,
    held: Vec<Packet>,
    last_arrival: BTreeMap<(NodeId, NodeId), Instant>,
}

impl World {
    pub fn latency(&mut self) -> Duration {
        Duration::from_micros(1000 + self.random.u64(..=self.network.jitter_micros))
    }

    pub fn send(&mut self, from: NodeId, to: NodeId, message: Message) {
        let packet = Packet { from, to, message };
        let faults = [PacketFault::Lost, PacketFault::Late, PacketFault::Duplicated];
        let fault =
            (self.random.f64() < 3.0 * self.network.fault_rate).then(|| faults[usize::from(self.random.u8(..3))]);
        if fault.is_some() {
            self.break_link(&packet);
        }
        if let Some(PacketFault::Late | PacketFault::Duplicated) = fault {
            let max_delay_millis = if self.random.bool() { 20 } else { 3000 };
            let delay = Duration::from_millis(self.random.u64(..max_delay_millis));
            self.after(delay, Event::Arrive(packet.clone()));
        }
        if let None | Some(PacketFault::Duplicated) = fault {
            let arrival = self.now + self.latency() + self.network.slow.get(&from).copied().unwrap_or_default();
            let last = self.network.last_arrival.entry((from, to)).or_insert(arrival);
            *last = arrival.max(*last);
            let delay = *last - self.now;
            self.after(delay, Event::Arrive(packet));
        }
    }

    /// If the packet belongs to a replication link, its follower soon finds that link broken.
    pub fn break_link(&mut self, packet: &Packet) {
        let (follower, link) = match packet.message {
            Message::FromFollower { peer, .. } => (packet.from, peer.link),
            Message::FromLeader { link, .. } => (packet.to, link),
            _ => return,
        };
        let delay = Duration::from_millis(self.random.u64(..300));
        self.later(follower, delay, NodeEvent::LinkBroke(link));
    }

    pub fn arrive(&mut self, packet: Packet) {
        if self.network.filters.iter().any(|holds| holds(&packet)) {
            return self.network.held.push(packet);
        }
        match packet.to {
            CONTROLLER => self.at_controller(packet.from, packet.message),
            CLIENT => self.at_client(packet.message),
            node => self.deliver(node, NodeEvent::Packet(packet)),
        }
    }

    /// Holds back the packets that match, until the network is healed.
    pub fn hold(&mut self, matching: impl Fn(&Packet) -> bool + 'static) {
        self.network.filters.push(Box::new(matching));
    }

    pub fn reaches_controller(&self, node: NodeId) -> bool {
        let packet = |(from, to)| Packet { from, to, message: Message::Metadata { version: 0 } };
        let both_ways = [(node, CONTROLLER), (CONTROLLER, node)].map(packet);
        !self.network.filters.iter().any(|holds| both_ways.iter().any(holds))
    }

    /// Holds the packets from one node to another. The other direction is not affected.
    pub fn block(&mut self, from: NodeId, to: NodeId) {
        self.hold(move |packet| (packet.from, packet.to) == (from, to));
    }

    /// Holds all packets to and from the node, except those of the clients.
    pub fn isolate(&mut self, node: NodeId) {
        self.hold(move |packet| {
            [packet.from, packet.to].contains(&node) && ![packet.from, packet.to].contains(&CLIENT)
        });
    }

    /// Ends every hold, and returns what was held.
    pub fn take_held(&mut self) -> Vec<Packet> {
        self.network.filters.clear();
        std::mem::take(&mut self.network.held)
    }

    pub fn release(&mut self, packets: Vec<Packet>) {
        packets.into_iter().for_each(|packet| self.after(Duration::ZERO, Event::Arrive(packet)));
    }

    /// Ends every hold, and delivers what was held.
    pub fn heal(&mut self) {
        self.network.slow.clear();
        let held = self.take_held();
        self.release(held);
    }

    /// Ends every hold, and loses what was held.
    pub fn heal_with_loss(&mut self) {
        self.take_held().iter().for_each(|packet| self.break_link(packet));
    }
}
