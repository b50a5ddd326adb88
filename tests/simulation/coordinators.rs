//! The production transaction coordinator, over a model of its log. It is driven as the runtime and the broker drive it.
//!
//! The log is one list that all coordinators share. After a failover the old coordinator can commit nothing, but it goes
//! on answering and sending markers, as a leader does that has not heard of its successor.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast::coordinator::{Context, CoordinatorWrite, PendingResponse, StateMachine};
use abreast::replication::{Acks, TransactionVersion, Verification, Verified};
use abreast::transactions::{MarkerTask, ProducerStatus, TransactionCoordinator, TransactionRequest};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, Marker, NodeId, ProducerId, Records, TransactionOutcome};
use bytes::Bytes;
use tokio::sync::oneshot::error::TryRecvError;

use crate::node::NodeEvent;
use crate::producers::{Content, Part, Ticket};
use crate::replicas::ReplicaEvent;
use crate::world::{Event, Partition, World, partition_id};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// Far above the ids of the idempotent producers.
const FIRST_PRODUCER_ID: u64 = 1000;

/// A mistake that a test makes on purpose, to show that the checker finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// A leader is told that every batch belongs to an open transaction.
    VerifiesNothing,
    /// A new coordinator reports its predecessor's markers as written, and does not send them.
    ForgetsMarkers,
    /// The markers for the first partition always say abort.
    AbortsInOnePartition,
    /// A coordinator reports its writes as committed at once, although a failover can still lose them.
    AnswersBeforeCommit,
    /// A marker that is sent again gets a new time, so that a partition cannot recognise it.
    RestampsMarkers,
    /// The reader ignores the list of aborted transactions.
    ReadsAborted,
}

/// One coordinator. Its position in the list is its epoch.
struct Instance {
    machine: TransactionCoordinator,
    uncommitted: VecDeque<CoordinatorWrite>,
}

/// A marker that a coordinator is sending to one partition.
struct MarkerDelivery {
    epoch: usize,
    id: Arc<str>,
    marker: Marker,
    ticket: Ticket,
}

/// A request to a coordinator, until it has an outcome.
pub struct Call {
    response: Result<PendingResponse<ProducerStatus>, Refusal>,
    deadline: Instant,
}

impl Call {
    pub fn outcome(&mut self, now: Instant) -> Option<Result<ProducerStatus, Refusal>> {
        match self.response.as_mut().map(|response| response.try_recv()) {
            Err(refusal) => Some(Err(refusal.clone())),
            Ok(Ok(outcome)) => Some(outcome),
            Ok(Err(TryRecvError::Empty)) if now < self.deadline => None,
            Ok(Err(_)) => Some(Err(Refusal::new(ErrorCode::NotCoordinator, "no answer"))),
        }
    }
}

/// The coordinators so far, their log, and the requests and markers that are on their way.
#[derive(Default)]
pub struct Coordinators {
    log: Vec<Bytes>,
    instances: Vec<Instance>,
    producer_ids: u64,
    deliveries: Vec<MarkerDelivery>,
    verifications: Vec<(NodeId, Partition, Verification, Call)>,
    /// A script runs without a coordinator, and answers these verifications itself.
    pub unanswered: Vec<(NodeId, Verification)>,
    pub bug: Option<Bug>,
}

impl World {
    fn with_coordinator<T>(
        &mut self,
        epoch: usize,
        input: impl FnOnce(&mut TransactionCoordinator, &Context) -> T,
    ) -> T {
        let clock = self.clock(epoch);
        let image = self.quorum.image();
        let settings = &image.cluster_settings();
        let context = Context {
            now: self.now,
            clock,
            epoch: LeaderEpoch(epoch as u32),
            image,
            settings,
            free_bytes: usize::MAX / 2,
        };
        let instance = &mut self.coordinators.instances[epoch];
        let outcome = input(&mut instance.machine, &context);
        let mut writes = instance.machine.take_writes();
        while !writes.is_empty() {
            if self.coordinators.bug == Some(Bug::AnswersBeforeCommit) {
                writes.iter().for_each(|write| instance.machine.on_written(&context, write.number, Ok(())));
            }
            instance.uncommitted.extend(writes);
            writes = instance.machine.take_writes();
        }
        for MarkerTask { id, marker, partitions } in instance.machine.take_tasks() {
            for partition in partitions {
                let ticket = self.prepare_marker(partition.index as usize, marker);
                self.coordinators.deliveries.push(MarkerDelivery { epoch, id: id.clone(), marker, ticket });
                self.resend(ticket);
            }
        }
        outcome
    }

    fn prepare_marker(&mut self, partition: Partition, mut marker: Marker) -> Ticket {
        if self.coordinators.bug == Some(Bug::AbortsInOnePartition) && partition == 0 {
            marker.outcome = TransactionOutcome::Abort;
        }
        let ticket = self.ticket_for_marker(partition, marker);
        if self.coordinators.bug == Some(Bug::RestampsMarkers) {
            marker.decided_at += 1000;
        }
        let copy = self.ticket_for_marker(partition, marker);
        self.maybe_send_late_copy(copy);
        ticket
    }

    pub fn ticket_for_marker(&mut self, partition: Partition, marker: Marker) -> Ticket {
        let ticket = self.prepare_records(partition, Acks::All, vec![Content::Tombstone(0)], None);
        self.writes.sent[ticket.0].part = Part::Marker(marker);
        ticket
    }

    pub fn maybe_send_late_copy(&mut self, ticket: Ticket) {
        if self.writes.is_producing && self.random.u8(..4) == 0 {
            let delay = Duration::from_millis(self.random.u64(..600));
            self.after(delay, Event::LateCopy(ticket));
        }
    }

    /// Starts a new coordinator. Some of its predecessor's uncommitted writes turn out to be in the log.
    pub fn change_coordinator(&mut self) {
        let Coordinators { log, instances, .. } = &mut self.coordinators;
        if let Some(old) = instances.last_mut() {
            let surviving = self.random.usize(..=old.uncommitted.len());
            log.extend(old.uncommitted.drain(..).take(surviving).map(|write| write.batch.freeze()));
        }
        let mut machine = TransactionCoordinator::new(self.now, 0);
        for records in log.iter().map(|batch| Records::open(batch).unwrap()) {
            let header = *records.header();
            records.for_each(|record| machine.replay(self.now, &header, &record.unwrap()).unwrap());
        }
        instances.push(Instance { machine, uncommitted: VecDeque::new() });
        let forgets = self.coordinators.bug == Some(Bug::ForgetsMarkers);
        self.with_coordinator(self.coordinators.instances.len() - 1, |machine, context| {
            machine.open(context);
            for MarkerTask { id, marker, partitions } in if forgets { machine.take_tasks() } else { Vec::new() } {
                partitions.into_iter().for_each(|partition| machine.on_marker_written(context, &id, marker, partition));
            }
        });
    }

    /// Now and then the request goes to the coordinator before the active one.
    pub fn call_coordinator(&mut self, id: &str, request: TransactionRequest) -> Call {
        let active = self.coordinators.instances.len() - 1;
        let epoch = active.saturating_sub((self.writes.is_producing && self.random.u8(..12) == 0).into());
        self.coordinators.producer_ids += 1;
        let spare = ProducerId(FIRST_PRODUCER_ID + self.coordinators.producer_ids);
        let response = self.with_coordinator(epoch, |machine, context| {
            machine.spare_id.get_or_insert(spare);
            machine.request(context, id, request)
        });
        Call { response, deadline: self.now + if epoch == active { REQUEST_TIMEOUT } else { REQUEST_TIMEOUT / 20 } }
    }

    pub fn verify(&mut self, node: NodeId, partition: Partition, request: Verification) {
        if self.coordinators.instances.is_empty() {
            return self.coordinators.unanswered.push((node, request));
        }
        let producer = request.producer;
        let call = self.call_coordinator(
            &request.transaction.id,
            match request.transaction.version {
                TransactionVersion::V1 => TransactionRequest::Verify { producer, partition: partition_id(partition) },
                TransactionVersion::V2 => {
                    TransactionRequest::AddForLeader { producer, partition: partition_id(partition) }
                }
            },
        );
        self.coordinators.verifications.push((node, partition, request, call));
    }

    pub fn tick_coordinators(&mut self) {
        let active = self.coordinators.instances.len() - 1;
        self.with_coordinator(active, TransactionCoordinator::on_timer);
        for _ in 0..self.random.usize(..4) {
            let Some(write) = self.coordinators.instances[active].uncommitted.pop_front() else { break };
            let outcome = match self.writes.is_producing && self.random.u8(..30) == 0 {
                true => Err(Refusal::new(ErrorCode::CoordinatorNotAvailable, "too few replicas")),
                false => Ok(()),
            };
            self.coordinators.log.extend(outcome.is_ok().then(|| write.batch.freeze()));
            self.with_coordinator(active, |machine, context| machine.on_written(context, write.number, outcome));
        }
        self.deliver_markers(active);
        for (node, partition, request, mut call) in std::mem::take(&mut self.coordinators.verifications) {
            let Some(outcome) = call.outcome(self.now) else {
                self.coordinators.verifications.push((node, partition, request, call));
                continue;
            };
            let outcome = match outcome {
                _ if self.coordinators.bug == Some(Bug::VerifiesNothing) => Ok(Verified { last_decided_at: i64::MAX }),
                outcome => outcome.map(|status| Verified { last_decided_at: status.last_decided_at }),
            };
            let max_millis = if self.random.u8(..8) == 0 { 400 } else { 2 };
            let delay = Duration::from_millis(self.random.u64(..max_millis));
            self.later(node, delay, NodeEvent::Replica(partition, ReplicaEvent::Verified(request, outcome)));
        }
    }

    fn deliver_markers(&mut self, active: usize) {
        for delivery in std::mem::take(&mut self.coordinators.deliveries) {
            let MarkerDelivery { epoch, ref id, marker, ticket } = delivery;
            let partition = partition_id(self.writes.sent[ticket.0].partition);
            if let Some(Ok(_) | Err(ErrorCode::InvalidProducerEpoch)) = self.outcome(ticket) {
                self.with_coordinator(epoch, |machine, context| {
                    machine.on_marker_written(context, id, marker, partition)
                });
            } else if epoch + 1 >= active {
                self.resend(ticket);
                self.coordinators.deliveries.push(delivery);
            }
        }
    }

    /// Whether no producer and no coordinator has anything left to do.
    pub fn transactions_have_ended(&self) -> bool {
        let Coordinators { instances, deliveries, verifications, .. } = &self.coordinators;
        let is_idle = |active: &Instance| {
            active.uncommitted.is_empty() && !active.machine.list().any(|transaction| transaction.state.is_open())
        };
        self.transactional.are_idle()
            && deliveries.is_empty()
            && verifications.is_empty()
            && instances.last().is_none_or(is_idle)
    }
}
