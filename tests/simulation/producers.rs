//! Clients. Every batch has its own number, which its records carry as their timestamp.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use abreast::replication::Acks;
use abreast::replication::Write;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchBuilder, BatchHeader, Compression, NodeId, Offset, ProducerId, ProducerStamp};

use crate::network::Message;
use crate::world::{CLIENT, Event, PARTITION, World};

const RESEND: Duration = Duration::from_millis(300);

/// A batch's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub usize);

impl Ticket {
    pub fn of(header: &BatchHeader) -> Ticket {
        Ticket(header.base_timestamp as usize)
    }
}

pub struct Sent {
    pub acks: Acks,
    pub records: u32,
    pub stamp: Option<ProducerStamp>,
    /// The first success, or else the latest refusal.
    pub outcome: Option<Result<Offset, Refusal>>,
    last_sent: Instant,
}

/// Idempotent, at `acks=all`. It never gives a batch up.
#[derive(Default)]
struct Producer {
    window: VecDeque<Ticket>,
    next_sequence: u32,
    has_succeeded: bool,
}

#[derive(Default)]
pub struct Writes {
    pub sent: Vec<Sent>,
    producers: Vec<Producer>,
    pub busy: bool,
}

impl Writes {
    pub fn all_acked(&self) -> bool {
        self.producers.iter().all(|producer| producer.window.is_empty())
    }

    pub fn encode(&self, ticket: Ticket, now: Instant) -> Write<Ticket> {
        let (sent, mut builder) = (&self.sent[ticket.0], BatchBuilder::with_capacity(100));
        (0..sent.records).for_each(|_| builder.push(ticket.0 as i64, None, None, &[]));
        let bytes = builder.finish(Compression::None, sent.stamp);
        Write {
            keyless: false,
            header: BatchHeader::parse(&bytes).unwrap(),
            bytes,
            acks: sent.acks,
            deadline: now + Duration::from_secs(120),
            waiter: ticket,
        }
    }
}

impl World {
    pub fn prepare(&mut self, acks: Acks, records: u32, stamp: Option<ProducerStamp>) -> Ticket {
        self.writes.sent.push(Sent { acks, records, stamp, outcome: None, last_sent: self.now - RESEND });
        Ticket(self.writes.sent.len() - 1)
    }

    pub fn submit(&mut self, node: NodeId, ticket: Ticket) {
        self.writes.sent[ticket.0].last_sent = self.now;
        self.send(CLIENT, node, Message::Write(ticket));
    }

    pub fn outcome(&self, ticket: Ticket) -> Option<Result<u64, ErrorCode>> {
        self.writes.sent[ticket.0]
            .outcome
            .as_ref()
            .map(|outcome| outcome.as_ref().map(|offset| offset.0).map_err(Refusal::code))
    }

    pub fn add_producer(&mut self) {
        self.writes.producers.push(Producer::default());
        self.writes.busy = true;
        self.after(Duration::ZERO, Event::ProducerTick(self.writes.producers.len() - 1));
    }

    /// The leader by the metadata of some recent version.
    pub fn believed_leader(&mut self) -> Option<NodeId> {
        let age = if self.random.u8(..4) == 0 { self.random.usize(..6) } else { 0 };
        self.quorum.history.iter().rev().nth(age)?.partition(PARTITION)?.leader
    }

    pub fn tick_producer(&mut self, index: usize) {
        let pause = Duration::from_millis(self.random.u64(1..100));
        self.after(pause, Event::ProducerTick(index));
        let producer = &self.writes.producers[index];
        if self.writes.busy && producer.window.len() < if producer.has_succeeded { 5 } else { 1 } {
            let stamp =
                ProducerStamp { id: ProducerId(index as u64), epoch: 0, first_sequence: producer.next_sequence };
            let records = self.random.u32(1..4);
            let ticket = self.prepare(Acks::All, records, Some(stamp));
            self.writes.producers[index].next_sequence += records;
            self.writes.producers[index].window.push_back(ticket);
        }
        let Some(leader) = self.believed_leader() else { return };
        for ticket in self.writes.producers[index].window.clone() {
            let sent = &self.writes.sent[ticket.0];
            if self.now >= sent.last_sent + RESEND && !matches!(sent.outcome, Some(Ok(_))) {
                self.submit(leader, ticket);
            }
        }
    }

    pub fn at_client(&mut self, message: Message) {
        let Message::Answer(ticket, outcome) = message else { panic!("{message:?} is not for a client") };
        if let Ok(offset) = outcome {
            self.check_ack(ticket, offset);
        }
        let Writes { sent, producers, .. } = &mut self.writes;
        if !matches!(sent[ticket.0].outcome, Some(Ok(_))) {
            sent[ticket.0].outcome = Some(outcome);
        }
        for producer in producers {
            while producer.window.pop_front_if(|ticket| matches!(sent[ticket.0].outcome, Some(Ok(_)))).is_some() {
                producer.has_succeeded = true;
            }
        }
    }
}
