//! What each request does to the state of a transactional id. The errors and their order are Kafka's, because clients act
//! on which error they get.

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{Marker, PartitionId, ProducerEpoch, ProducerId, TransactionOutcome};

use super::records::TransactionMetadata;
use super::{ProducerStatus, TransactionRequest, TransactionState};
use crate::replication::TransactionVersion;

/// The last epoch that a producer is given. The epoch above it is kept for the markers that fence that producer.
pub(super) const MAX_EPOCH: u16 = i16::MAX as u16 - 1;
pub(super) const MAX_PARTITIONS: usize = 100_000;

/// What the coordinator has to do for a request.
pub(super) enum Step {
    Respond,
    /// Write this state, and respond once it is committed.
    Write(TransactionMetadata),
    /// Write this state, and then look at the request again.
    WriteAndRepeat(TransactionMetadata),
}

/// What a transition needs besides the state and the request.
pub(super) struct Inputs<'a> {
    pub clock: i64,
    /// An unused producer id. A transition that needs one takes it.
    pub spare_id: &'a mut Option<ProducerId>,
}

impl Inputs<'_> {
    fn new_producer(&mut self) -> Result<ProducerEpoch, Refusal> {
        let none = || Refusal::new(ErrorCode::CoordinatorNotAvailable, "the coordinator has no producer id to give");
        Ok(ProducerEpoch { id: self.spare_id.take().ok_or_else(none)?, epoch: 0 })
    }
}

pub(super) fn unknown_producer() -> Refusal {
    let message = "the transactional id does not belong to this producer id; it may have expired";
    Refusal::new(ErrorCode::InvalidProducerIdMapping, message)
}

fn fenced() -> Refusal {
    let message = "another producer has taken over the transactional id, or the transaction has timed out";
    Refusal::new(ErrorCode::ProducerFenced, message)
}

/// The step for an id that the coordinator does not know.
pub(super) fn first_step(request: &TransactionRequest, inputs: &mut Inputs) -> Result<Step, Refusal> {
    let &TransactionRequest::Init { timeout_ms, .. } = request else { return Err(unknown_producer()) };
    Ok(Step::Write(TransactionMetadata::empty(inputs.new_producer()?, None, timeout_ms, inputs.clock)))
}

impl TransactionMetadata {
    fn empty(producer: ProducerEpoch, previous: Option<ProducerEpoch>, timeout_ms: i32, clock: i64) -> Self {
        TransactionMetadata {
            producer,
            previous,
            timeout_ms: timeout_ms.unsigned_abs(),
            state: TransactionState::Empty,
            partitions: Vec::new(),
            started_at: None,
            updated_at: clock,
            decided_at: Marker::UNDECIDED,
        }
    }

    pub fn status(&self) -> ProducerStatus {
        ProducerStatus { producer: self.producer, last_decided_at: self.decided_at }
    }

    /// Whether the partition is in an ongoing transaction of this very producer.
    pub fn covers(&self, producer: ProducerEpoch, partition: &PartitionId) -> bool {
        (self.state, self.producer) == (TransactionState::Ongoing, producer)
            && self.partitions.binary_search(partition).is_ok()
    }

    /// The state must not be one in which markers are being written.
    pub fn step(&self, request: &TransactionRequest, inputs: &mut Inputs) -> Result<Step, Refusal> {
        match *request {
            TransactionRequest::Init { timeout_ms, current } => self.init(timeout_ms, current, inputs),
            TransactionRequest::Add { producer, ref partitions } => {
                self.check_producer(producer)?;
                if partitions.is_empty() {
                    return Ok(Step::Respond);
                }
                // Even an add that brings nothing new is written. A deposed coordinator may still show the producer's
                // previous transaction as ongoing. If it said yes, the producer could write before that one's markers.
                self.with_partitions(partitions, inputs.clock).map(Step::Write)
            }
            TransactionRequest::AddForLeader { producer, partition } => {
                self.check_producer(producer)?;
                if self.covers(producer, &partition) {
                    return Ok(Step::Respond);
                }
                self.with_partitions(&[partition], inputs.clock).map(Step::Write)
            }
            TransactionRequest::Verify { producer, partition } => {
                self.check_producer(producer)?;
                let missing =
                    || Refusal::new(ErrorCode::TransactionAbortable, "the partition is in no open transaction");
                self.covers(producer, &partition).then_some(Step::Respond).ok_or_else(missing)
            }
            TransactionRequest::End { producer, outcome, version } => self.end(producer, outcome, version, inputs),
        }
    }

    fn check_producer(&self, producer: ProducerEpoch) -> Result<(), Refusal> {
        if producer == self.producer && producer.epoch <= MAX_EPOCH {
            Ok(())
        } else if producer.id == self.producer.id || self.previous.is_some_and(|previous| previous.id == producer.id) {
            Err(fenced())
        } else {
            Err(unknown_producer())
        }
    }

    fn init(&self, timeout_ms: i32, current: Option<ProducerEpoch>, inputs: &mut Inputs) -> Result<Step, Refusal> {
        if current.is_some() && current == self.previous {
            return self.respond_with_usable_epoch(inputs);
        }
        if current.is_some_and(|current| current != self.producer) {
            return Err(fenced());
        }
        if self.state == TransactionState::Ongoing {
            return Ok(Step::WriteAndRepeat(self.fencing(TransactionOutcome::Abort, current, inputs.clock)));
        }
        let producer = match self.producer {
            ProducerEpoch { id, epoch: epoch @ ..MAX_EPOCH } => ProducerEpoch { id, epoch: epoch + 1 },
            _ => inputs.new_producer()?,
        };
        Ok(Step::Write(TransactionMetadata::empty(producer, current, timeout_ms, inputs.clock)))
    }

    /// For a retry. If the markers have used the last epoch, the producer first gets a new id.
    fn respond_with_usable_epoch(&self, inputs: &mut Inputs) -> Result<Step, Refusal> {
        if self.producer.epoch <= MAX_EPOCH {
            return Ok(Step::Respond);
        }
        let producer = inputs.new_producer()?;
        Ok(Step::Write(TransactionMetadata { producer, decided_at: Marker::UNDECIDED, ..self.clone() }))
    }

    pub fn with_partitions(&self, added: &[PartitionId], clock: i64) -> Result<TransactionMetadata, Refusal> {
        let mut partitions = [&self.partitions, added].concat();
        partitions.sort();
        partitions.dedup();
        if partitions.len() > MAX_PARTITIONS {
            let message = format!("a transaction has at most {MAX_PARTITIONS} partitions");
            return Err(Refusal::new(ErrorCode::PolicyViolation, message));
        }
        let started_at = if self.state == TransactionState::Ongoing { self.started_at } else { Some(clock) };
        Ok(TransactionMetadata { state: TransactionState::Ongoing, partitions, started_at, updated_at: clock, ..*self })
    }

    fn end(
        &self,
        producer: ProducerEpoch,
        outcome: TransactionOutcome,
        version: TransactionVersion,
        inputs: &mut Inputs,
    ) -> Result<Step, Refusal> {
        use TransactionState::*;
        let wrong_state = || {
            let message = format!("the transaction cannot end with {outcome:?}, because its state is {:?}", self.state);
            Err(Refusal::new(ErrorCode::InvalidTxnState, message))
        };
        let has_ended_so = self.state == TransactionState::complete(outcome);
        if version == TransactionVersion::V2 && self.previous == Some(producer) {
            return match self.state {
                _ if has_ended_so => self.respond_with_usable_epoch(inputs),
                CompleteCommit | CompleteAbort => wrong_state(),
                _ => Err(fenced()),
            };
        }
        self.check_producer(producer)?;
        match version {
            TransactionVersion::V1 if self.state == Ongoing => {
                let decided_at = inputs.clock.max(self.decided_at + 1);
                Ok(Step::Write(TransactionMetadata { decided_at, ..self.prepared(outcome, inputs.clock) }))
            }
            // A deposed coordinator cannot tell a retry from the end of a later transaction, of which it knows nothing. So
            // the answer waits for a write, which only the true coordinator can commit.
            TransactionVersion::V1 if has_ended_so => Ok(Step::Write(self.clone())),
            // An abort with no open transaction still fences the batches that are on their way.
            TransactionVersion::V2 if self.state == Ongoing || outcome == TransactionOutcome::Abort => {
                let prepared = self.fencing(outcome, Some(producer), inputs.clock);
                Ok(if producer.epoch < MAX_EPOCH { Step::Write(prepared) } else { Step::WriteAndRepeat(prepared) })
            }
            _ => wrong_state(),
        }
    }

    fn prepared(&self, outcome: TransactionOutcome, clock: i64) -> TransactionMetadata {
        let state = match outcome {
            TransactionOutcome::Commit => TransactionState::PrepareCommit,
            TransactionOutcome::Abort => TransactionState::PrepareAbort,
        };
        TransactionMetadata { state, updated_at: clock, ..self.clone() }
    }

    /// Ends the transaction in the next epoch. Only a producer that names `previous` may learn that epoch.
    pub fn fencing(&self, outcome: TransactionOutcome, previous: Option<ProducerEpoch>, clock: i64) -> Self {
        let producer = ProducerEpoch { epoch: self.producer.epoch + 1, ..self.producer };
        TransactionMetadata { producer, previous, decided_at: clock.max(0), ..self.prepared(outcome, clock) }
    }
}
