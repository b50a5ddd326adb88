//! The clients. Every batch has its own number, which its records carry as their timestamp.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use abreast::replication::{Acks, TransactionContext, Write};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{
    BatchBuilder, BatchHeader, BatchKind, Compression, Marker, NodeId, Offset, ProducerId, ProducerStamp,
};

use crate::network::Message;
use crate::world::{CLIENT, Event, Partition, World, partition_id};

const RESEND_INTERVAL: Duration = Duration::from_millis(300);
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_IN_FLIGHT: usize = 5;

/// A batch's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub usize);

impl Ticket {
    /// The result is meaningless for a batch that compaction has emptied.
    pub fn of(header: &BatchHeader) -> Ticket {
        Ticket(header.base_timestamp as usize)
    }
}

/// What one record holds.
#[derive(Clone, Copy)]
pub enum Content {
    /// No key and no value, for a topic that is not compacted.
    Empty,
    /// This key, with the batch's number as its value.
    Put(usize),
    Tombstone(usize),
}

/// What a batch has to do with transactions.
#[derive(Clone)]
pub enum Part {
    None,
    Records(TransactionContext),
    Marker(Marker),
}

/// A batch that a client or a coordinator has made, and what has become of it.
pub struct Sent {
    pub partition: Partition,
    pub acks: Acks,
    pub part: Part,
    records: Vec<Content>,
    stamp: Option<ProducerStamp>,
    /// The first success, or else the latest refusal.
    outcome: Option<Result<Offset, Refusal>>,
    last_sent: Instant,
}

impl Sent {
    fn is_acked(&self) -> bool {
        matches!(self.outcome, Some(Ok(_)))
    }
}

/// An idempotent producer that writes to one partition with `acks=all`. It retries each batch until it succeeds.
#[derive(Default)]
struct Producer {
    partition: Partition,
    in_flight: VecDeque<Ticket>,
    next_sequence: u32,
    has_succeeded: bool,
}

/// All the batches and producers of a simulation.
#[derive(Default)]
pub struct Writes {
    /// Indexed by ticket.
    pub sent: Vec<Sent>,
    producers: Vec<Producer>,
    /// While this is false, the producers only retry, and make no new batches.
    pub is_producing: bool,
}

impl Writes {
    pub fn all_acked(&self) -> bool {
        self.producers.iter().all(|producer| producer.in_flight.is_empty())
    }

    pub fn encode(&self, ticket: Ticket, now: Instant) -> Write<Ticket> {
        let sent = &self.sent[ticket.0];
        let timestamp = ticket.0 as i64;
        let mut builder = BatchBuilder::with_capacity(100);
        let text = |number: usize| number.to_string().into_bytes();
        for &record in &sent.records {
            match record {
                Content::Empty => builder.push(timestamp, None, None, &[]),
                Content::Put(key) => builder.push(timestamp, Some(&text(key)), Some(&text(ticket.0)), &[]),
                Content::Tombstone(key) => builder.push(timestamp, Some(&text(key)), None, &[]),
            }
        }
        let ((header, bytes), transaction) = match &sent.part {
            Part::None => (builder.finish_as(BatchKind::Plain, Compression::None, sent.stamp), None),
            Part::Records(transaction) => {
                (builder.finish_as(BatchKind::Transactional, Compression::None, sent.stamp), Some(transaction.clone()))
            }
            Part::Marker(marker) => (marker.encode(), None),
        };
        Write {
            transaction,
            follows_refused_batch: false,
            keyless: sent.records.iter().any(|record| matches!(record, Content::Empty)),
            header,
            bytes,
            acks: sent.acks,
            deadline: now + WRITE_TIMEOUT,
            waiter: ticket,
        }
    }
}

impl World {
    /// Makes a batch of `count` random records, and does not send it yet.
    pub fn prepare_for(
        &mut self,
        partition: Partition,
        acks: Acks,
        count: u32,
        stamp: Option<ProducerStamp>,
    ) -> Ticket {
        let records = (0..count).map(|_| self.random_record(partition)).collect();
        self.prepare_records(partition, acks, records, stamp)
    }

    /// The keys in use change as the log grows. So a key's last record stays its last, and a mistake that compaction
    /// makes with that key is not hidden by a later write.
    fn random_record(&mut self, partition: Partition) -> Content {
        if !self.quorum.is_compacted() {
            return Content::Empty;
        }
        let key = self.checkers[partition].committed.len() / 8 + self.random.usize(..4);
        if self.random.bool() { Content::Put(key) } else { Content::Tombstone(key) }
    }

    pub fn prepare_records(
        &mut self,
        partition: Partition,
        acks: Acks,
        records: Vec<Content>,
        stamp: Option<ProducerStamp>,
    ) -> Ticket {
        let last_sent = self.now - RESEND_INTERVAL;
        self.writes.sent.push(Sent { partition, acks, part: Part::None, records, stamp, outcome: None, last_sent });
        Ticket(self.writes.sent.len() - 1)
    }

    pub fn submit(&mut self, node: NodeId, ticket: Ticket) {
        self.writes.sent[ticket.0].last_sent = self.now;
        self.send(CLIENT, node, Message::Write(ticket));
    }

    /// Sends the batch to its partition's leader, unless it was sent a moment ago.
    pub fn resend(&mut self, ticket: Ticket) {
        let Sent { partition, last_sent, .. } = self.writes.sent[ticket.0];
        if let Some(leader) = self.leader_known_to_client(partition).filter(|_| self.now >= last_sent + RESEND_INTERVAL)
        {
            self.submit(leader, ticket);
        }
    }

    pub fn outcome(&self, ticket: Ticket) -> Option<Result<u64, ErrorCode>> {
        let outcome = self.writes.sent[ticket.0].outcome.as_ref()?;
        Some(outcome.as_ref().map(|offset| offset.0).map_err(Refusal::code))
    }

    pub fn add_producer_for(&mut self, partition: Partition) {
        self.writes.producers.push(Producer { partition, ..Producer::default() });
        self.writes.is_producing = true;
        self.after(Duration::ZERO, Event::ProducerTick(self.writes.producers.len() - 1));
    }

    /// The leader in a client's metadata, which may be a few versions old.
    pub fn leader_known_to_client(&mut self, partition: Partition) -> Option<NodeId> {
        let age = if self.random.u8(..4) == 0 { self.random.usize(..6) } else { 0 };
        self.quorum.history.iter().rev().nth(age)?.partition(partition_id(partition))?.leader
    }

    pub fn tick_producer(&mut self, index: usize) {
        let pause = Duration::from_millis(self.random.u64(1..100));
        self.after(pause, Event::ProducerTick(index));
        let producer = &self.writes.producers[index];
        let partition = producer.partition;
        let max_in_flight = if producer.has_succeeded { MAX_IN_FLIGHT } else { 1 };
        if self.writes.is_producing && producer.in_flight.len() < max_in_flight {
            let stamp =
                ProducerStamp { id: ProducerId(index as u64), epoch: 0, first_sequence: producer.next_sequence };
            let count = self.random.u32(1..4);
            let ticket = self.prepare_for(partition, Acks::All, count, Some(stamp));
            self.writes.producers[index].next_sequence += count;
            self.writes.producers[index].in_flight.push_back(ticket);
        }
        let Some(leader) = self.leader_known_to_client(partition) else { return };
        for ticket in self.writes.producers[index].in_flight.clone() {
            let sent = &self.writes.sent[ticket.0];
            if self.now >= sent.last_sent + RESEND_INTERVAL && !sent.is_acked() {
                self.submit(leader, ticket);
            }
        }
    }

    pub fn at_client(&mut self, message: Message) {
        let Message::Response(ticket, outcome) = message else { panic!("{message:?} is not for a client") };
        if let Ok(offset) = outcome {
            self.check_ack(ticket, offset);
        }
        let Writes { sent, producers, .. } = &mut self.writes;
        if !sent[ticket.0].is_acked() {
            sent[ticket.0].outcome = Some(outcome);
        }
        for producer in producers {
            while producer.in_flight.pop_front_if(|ticket| sent[ticket.0].is_acked()).is_some() {
                producer.has_succeeded = true;
            }
        }
    }
}
