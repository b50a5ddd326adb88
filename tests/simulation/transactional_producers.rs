//! Producers that run one transaction after another, under either version of the protocol.
//!
//! They also do what makes transactions hard. They abandon transactions, take over their own ids as a restarted process
//! does, and abort while batches are on their way. Copies of their batches arrive late, and so do copies of their
//! requests under V2. Under V1 the protocol has no defence against a late EndTxn, so none is sent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast::replication::{Acks, TransactionContext, TransactionVersion};
use abreast::transactions::TransactionRequest;
use abreast_net::ErrorCode;
use abreast_record::{ProducerEpoch, TransactionOutcome};

use crate::coordinators::Call;
use crate::producers::{Part, Ticket};
use crate::world::{Event, Partition, World, partition_id};

const TIMEOUT_MILLIS: i32 = 2500;

/// One transaction, as its producer knows it.
#[derive(Default)]
pub struct Attempt {
    pub batches: Vec<Ticket>,
    pub has_asked_to_commit: bool,
    /// What the coordinator has told the producer.
    pub outcome: Option<TransactionOutcome>,
}

enum Phase {
    /// The next step is InitProducerId.
    Starting,
    Idle,
    /// Waits for the acks of the last attempt's batches.
    Writing,
    /// Does nothing until this time.
    Hanging(Instant),
    Calling(TransactionRequest, Call),
}

struct Producer {
    id: Arc<str>,
    version: TransactionVersion,
    epoch: Option<ProducerEpoch>,
    /// By partition.
    sequences: Vec<u32>,
    /// The index of the last attempt.
    attempt: usize,
    last_end: Option<TransactionRequest>,
    phase: Phase,
}

/// The transactional producers of a simulation, and all their transactions.
#[derive(Default)]
pub struct TransactionalProducers {
    producers: Vec<Producer>,
    pub attempts: Vec<Attempt>,
}

impl TransactionalProducers {
    pub fn are_idle(&self) -> bool {
        self.producers.iter().all(|producer| matches!(producer.phase, Phase::Starting | Phase::Idle))
    }
}

impl World {
    pub fn start_transactions(&mut self, versions: &[TransactionVersion]) {
        self.writes.is_producing = true;
        self.change_coordinator();
        self.transactional.producers.extend(versions.iter().enumerate().map(|(index, &version)| Producer {
            id: format!("id-{index}").into(),
            version,
            epoch: None,
            sequences: Vec::new(),
            attempt: 0,
            last_end: None,
            phase: Phase::Starting,
        }));
        self.after(Duration::ZERO, Event::TransactionTick);
    }

    pub fn tick_transactions(&mut self) {
        let pause = Duration::from_millis(self.random.u64(1..12));
        self.after(pause, Event::TransactionTick);
        self.tick_coordinators();
        let mut producers = std::mem::take(&mut self.transactional.producers);
        for producer in &mut producers {
            let phase = std::mem::replace(&mut producer.phase, Phase::Idle);
            producer.phase = self.next_phase(producer, phase);
        }
        self.transactional.producers = producers;
    }

    fn calling(&mut self, producer: &Producer, request: TransactionRequest) -> Phase {
        Phase::Calling(request.clone(), self.call_coordinator(&producer.id, request))
    }

    fn next_phase(&mut self, producer: &mut Producer, phase: Phase) -> Phase {
        match phase {
            Phase::Starting | Phase::Idle if !self.writes.is_producing => phase,
            Phase::Starting => {
                self.calling(producer, TransactionRequest::Init { timeout_ms: TIMEOUT_MILLIS, current: None })
            }
            Phase::Idle => self.begin(producer),
            Phase::Writing => self.keep_writing(producer),
            Phase::Hanging(until) if self.now < until => phase,
            Phase::Hanging(_) => Phase::Writing,
            Phase::Calling(request, mut call) => match call.outcome(self.now) {
                None => Phase::Calling(request, call),
                Some(Ok(status)) => self.on_answer(producer, request, status.producer),
                Some(Err(refusal)) => match refusal.code() {
                    ErrorCode::NotCoordinator
                    | ErrorCode::CoordinatorNotAvailable
                    | ErrorCode::ConcurrentTransactions => self.calling(producer, request),
                    _ => Phase::Starting,
                },
            },
        }
    }

    fn begin(&mut self, producer: &mut Producer) -> Phase {
        let epoch = producer.epoch.unwrap();
        let partitions: Vec<Partition> =
            (0..self.random.usize(1..5)).map(|_| self.random.usize(self.partitions())).collect();
        let context = TransactionContext { id: producer.id.clone(), version: producer.version, has_sequence: true };
        let mut batches = Vec::new();
        for &partition in &partitions {
            let count = self.random.u32(1..3);
            let stamp = epoch.at_sequence(producer.sequences[partition]);
            // A leader that does not know a V1 producer takes any batch as its first, so that batch goes alone.
            if producer.version == TransactionVersion::V1 && batches.iter().any(|&(other, _)| other == partition) {
                continue;
            }
            producer.sequences[partition] += count;
            let ticket = self.prepare_for(partition, Acks::All, count, Some(stamp));
            self.writes.sent[ticket.0].part = Part::Records(context.clone());
            batches.push((partition, ticket));
        }
        producer.attempt = self.transactional.attempts.len();
        let batches = batches.into_iter().map(|(_, ticket)| ticket).collect();
        self.transactional.attempts.push(Attempt { batches, ..Attempt::default() });
        if producer.version == TransactionVersion::V2 {
            return self.send_batches(producer);
        }
        let partitions = partitions.into_iter().map(partition_id).collect();
        self.calling(producer, TransactionRequest::Add { producer: epoch, partitions })
    }

    fn send_batches(&mut self, producer: &Producer) -> Phase {
        for ticket in self.transactional.attempts[producer.attempt].batches.clone() {
            self.resend(ticket);
            self.maybe_send_late_copy(ticket);
        }
        Phase::Writing
    }

    fn keep_writing(&mut self, producer: &mut Producer) -> Phase {
        use ErrorCode::*;
        let is_v2 = producer.version == TransactionVersion::V2;
        let mut unacked = self.transactional.attempts[producer.attempt].batches.clone();
        unacked.retain(|&ticket| !matches!(self.outcome(ticket), Some(Ok(_))));
        let is_refused = unacked.iter().any(|&ticket| {
            matches!(
                self.outcome(ticket),
                Some(Err(InvalidProducerEpoch | ProducerFenced | InvalidTxnState | TransactionAbortable))
            )
        });
        let outcome = match self.random.u16(..400) {
            _ if is_refused && !is_v2 => return Phase::Starting,
            _ if is_refused => TransactionOutcome::Abort,
            0..4 => return Phase::Starting,
            4 => return Phase::Hanging(self.now + Duration::from_millis(self.random.u64(2000..3000))),
            5..15 if is_v2 => TransactionOutcome::Abort,
            15..60 if is_v2 => {
                producer.last_end.iter().for_each(|late| drop(self.call_coordinator(&producer.id, late.clone())));
                return Phase::Writing;
            }
            _ if !unacked.is_empty() => {
                unacked.into_iter().for_each(|ticket| self.resend(ticket));
                return Phase::Writing;
            }
            number if number % 4 == 0 => TransactionOutcome::Abort,
            _ => TransactionOutcome::Commit,
        };
        self.transactional.attempts[producer.attempt].has_asked_to_commit = outcome == TransactionOutcome::Commit;
        let request = TransactionRequest::End { producer: producer.epoch.unwrap(), outcome, version: producer.version };
        producer.last_end = Some(request.clone()).filter(|_| self.random.bool()).or(producer.last_end.take());
        self.calling(producer, request)
    }

    fn on_answer(&mut self, producer: &mut Producer, request: TransactionRequest, epoch: ProducerEpoch) -> Phase {
        if producer.epoch.replace(epoch) != Some(epoch) {
            producer.sequences = vec![0; self.partitions().len()];
        }
        match request {
            TransactionRequest::Add { .. } => return self.send_batches(producer),
            TransactionRequest::End { outcome, .. } => {
                self.transactional.attempts[producer.attempt].outcome = Some(outcome)
            }
            _ => {}
        }
        Phase::Idle
    }
}
