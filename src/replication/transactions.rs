//! What a leader checks before it appends a transaction's records or its marker.
//!
//! Records must not open a transaction that no marker will end. So before a producer's first batch of a transaction,
//! the leader asks the coordinator whether this partition is in that transaction. The producer's batches wait for the
//! answer in order.
//!
//! The answer may be out of date when it arrives, and a marker may arrive again long after its first copy. Both cases
//! are decided by the order of the coordinator's decisions, which is that of the producer epoch and then
//! [`Marker::decided_at`]. The answer names the last decision before the transaction. If the log has a marker of a later
//! decision, the transaction is over. A marker whose decision is already in the log does not end the next transaction.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, BatchKind, Marker, Offset, ProducerEpoch, ProducerId};
use abreast_storage::ProducerStates;

use super::leader::LeaderState;
use super::{Effect, LocalReplica, Replica, Role, Write};

/// The limit on one partition's open transactions, together with those that are being verified.
const MAX_OPEN_TRANSACTIONS: usize = 10_000;
/// While a partition's log has this many aborted transactions, no transaction can begin in it.
const MAX_ABORTED_TRANSACTIONS: usize = 1_000_000;
/// The limit on the batches that wait for their verification in one partition. Each counts as at least 1 KiB.
const MAX_UNVERIFIED_BYTES: usize = 64 << 20;

/// The version of Kafka's transaction protocol that a request uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionVersion {
    /// The producer adds each partition to its transaction by itself, and keeps its epoch from one to the next.
    V1,
    /// The partition's leader adds the partition, and each transaction has a new producer epoch.
    V2,
}

/// The transactional id under which a batch is written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransactionContext {
    pub id: Arc<str>,
    pub version: TransactionVersion,
    /// False for a group's offsets, whose batches all have the sequence number 0.
    pub has_sequence: bool,
}

/// Asks a transaction's coordinator whether the partition is in the transaction. Under V2 this also adds the partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verification {
    /// Tells this request from the producer's earlier ones.
    pub number: u64,
    pub producer: ProducerEpoch,
    pub transaction: TransactionContext,
}

/// The coordinator's answer that the partition is in an ongoing transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verified {
    /// The [`Marker::decided_at`] of the last decision in the producer's epoch.
    pub last_decided_at: i64,
}

/// The writes that wait on a leader for their verification, by producer and in order of arrival.
pub(super) struct UnverifiedWrites<W> {
    by_producer: BTreeMap<ProducerId, (u64, Vec<Write<W>>)>,
    bytes: usize,
}

impl<W> Default for UnverifiedWrites<W> {
    fn default() -> UnverifiedWrites<W> {
        UnverifiedWrites { by_producer: BTreeMap::new(), bytes: 0 }
    }
}

fn counted_bytes<W>(write: &Write<W>) -> usize {
    write.header.len.max(1 << 10)
}

impl<W> UnverifiedWrites<W> {
    /// Whether earlier batches of this batch's producer are waiting. A marker never waits.
    pub fn must_follow(&self, batch: &BatchHeader) -> bool {
        batch.marker().is_none() && batch.producer.is_some_and(|stamp| self.by_producer.contains_key(&stamp.id))
    }

    /// Makes the write wait, and asks the coordinator unless an earlier write of the producer has already done so.
    pub fn add(&mut self, local: &mut LocalReplica<W>, write: Write<W>) {
        let Some(producer) = write.header.producer.map(|stamp| stamp.producer()) else { return };
        if let Err(refusal) = self.check_limits(&local.log.producers, &write) {
            return local.effects.push(Effect::Respond(write.waiter, Err(refusal)));
        }
        self.bytes += counted_bytes(&write);
        let (_, writes) = self.by_producer.entry(producer.id).or_insert_with(|| {
            local.verifications += 1;
            let number = local.verifications;
            let request = write.transaction.clone().map(|transaction| Verification { number, producer, transaction });
            local.effects.extend(request.map(Effect::Verify));
            (number, Vec::new())
        });
        writes.push(write);
    }

    fn check_limits(&self, producers: &ProducerStates, write: &Write<W>) -> Result<(), Refusal> {
        let transactions = &producers.transactions;
        let (code, message) = if self.bytes + counted_bytes(write) > MAX_UNVERIFIED_BYTES {
            let message = format!("{MAX_UNVERIFIED_BYTES} bytes already wait for their transactions' coordinators");
            (ErrorCode::NotEnoughReplicas, message)
        } else if self.must_follow(&write.header) {
            return Ok(());
        } else if transactions.open_count() + self.by_producer.len() >= MAX_OPEN_TRANSACTIONS {
            (ErrorCode::PolicyViolation, format!("a partition has at most {MAX_OPEN_TRANSACTIONS} open transactions"))
        } else if transactions.aborted_count() >= MAX_ABORTED_TRANSACTIONS {
            let message = format!(
                "the partition holds {MAX_ABORTED_TRANSACTIONS} aborted transactions, which is the limit; delete its \
                 oldest records, or lower the topic's retention"
            );
            (ErrorCode::PolicyViolation, message)
        } else {
            return Ok(());
        };
        Err(Refusal::new(code, message))
    }

    /// The writes that wait for this answer.
    fn take(&mut self, request: &Verification) -> Vec<Write<W>> {
        let id = request.producer.id;
        let is_current = self.by_producer.get(&id).is_some_and(|(number, _)| *number == request.number);
        let writes = is_current.then(|| self.by_producer.remove(&id)).flatten().map(|(_, writes)| writes);
        let writes = writes.unwrap_or_default();
        self.bytes -= writes.iter().map(counted_bytes).sum::<usize>();
        writes
    }

    /// None of the writes is in the log, and none will be.
    pub fn refuse_all(&mut self, local: &mut LocalReplica<W>) {
        let message = format!("node {} stopped leading before the batch's transaction was verified", local.me);
        let refusal = Refusal::new(ErrorCode::NotLeaderOrFollower, message);
        let writes = std::mem::take(self).by_producer.into_values().flat_map(|(_, writes)| writes);
        local.effects.extend(writes.map(|write| Effect::Respond(write.waiter, Err(refusal.clone()))));
    }
}

/// Whether a batch that is not a repeat has to be verified before it is appended.
pub(super) fn needs_verification(producers: &ProducerStates, batch: &BatchHeader) -> bool {
    let stamp = batch.producer.filter(|_| batch.kind == BatchKind::Transactional);
    stamp.is_some_and(|stamp| producers.transactions.open(stamp.id).is_none_or(|open| open.epoch != stamp.epoch))
}

/// The checks of a new batch that concern transactions. Its producer epoch has been checked.
pub(super) fn check_transaction<W>(producers: &ProducerStates, write: &Write<W>) -> Result<(), Refusal> {
    let Some(stamp) = write.header.producer else { return Ok(()) };
    let is_open = producers.transactions.open(stamp.id).is_some();
    let (code, message) = match (write.header.marker(), &write.transaction) {
        (Some(marker), _) => return check_marker(producers, marker, is_open),
        (None, None) if write.header.kind == BatchKind::Transactional => {
            (ErrorCode::InvalidRecord, "the batch belongs to a transaction, but has no transactional id")
        }
        _ if write.header.kind == BatchKind::Plain && is_open => {
            (ErrorCode::InvalidTxnState, "the producer has an open transaction, and the batch does not belong to it")
        }
        (None, Some(TransactionContext { version: TransactionVersion::V2, .. }))
            if stamp.first_sequence != 0 && !producers.contains(stamp.id) =>
        {
            (ErrorCode::OutOfOrderSequenceNumber, "this producer's next sequence number is 0")
        }
        _ => return Ok(()),
    };
    Err(Refusal::new(code, message))
}

fn check_marker(producers: &ProducerStates, marker: Marker, is_open: bool) -> Result<(), Refusal> {
    let Some(last) = producers.transactions.last_marker(marker.producer.id) else { return Ok(()) };
    if marker.decided_at == Marker::UNDECIDED {
        // An operator's abort has no place in the order of decisions. It names the coordinator epoch that the operator saw.
        if marker.coordinator_epoch < last.coordinator_epoch {
            let message = format!("the producer's last marker is from coordinator epoch {}", last.coordinator_epoch);
            return Err(Refusal::new(ErrorCode::TransactionCoordinatorFenced, message));
        }
    } else if is_open && (marker.producer.epoch, marker.decided_at) <= (last.epoch, last.decided_at) {
        let message = "the marker is already in the log, and the producer has since begun another transaction";
        return Err(Refusal::new(ErrorCode::InvalidProducerEpoch, message));
    }
    Ok(())
}

impl<W> LeaderState<W> {
    fn on_verified(
        &mut self,
        local: &mut LocalReplica<W>,
        now: Instant,
        request: &Verification,
        outcome: Result<Verified, Refusal>,
    ) {
        let ProducerEpoch { id, epoch } = request.producer;
        let last_marker = local.log.producers.transactions.last_marker(id);
        let outcome = match (outcome, last_marker) {
            (_, Some(last)) if last.epoch > epoch => {
                let message = format!("the producer's transaction has ended, and its epoch is now {}", last.epoch);
                Err(Refusal::new(ErrorCode::InvalidProducerEpoch, message))
            }
            (Ok(verified), Some(last)) if last.epoch == epoch && last.decided_at > verified.last_decided_at => {
                Err(Refusal::new(ErrorCode::InvalidTxnState, "the transaction ended before the batch could be written"))
            }
            (outcome, _) => outcome.map(drop),
        };
        for write in self.waiters.unverified.take(request) {
            let is_covered = write.header.producer.is_some_and(|stamp| stamp.epoch == epoch);
            match &outcome {
                Err(refusal) if is_covered => local.effects.push(Effect::Respond(write.waiter, Err(refusal.clone()))),
                _ => self.on_write(local, now, write, is_covered),
            }
        }
    }
}

impl<W> Replica<W> {
    /// Reports the outcome of an [`Effect::Verify`]. Each such effect must get an outcome.
    pub fn on_verified(&mut self, now: Instant, request: &Verification, outcome: Result<Verified, Refusal>) {
        if let Role::Leader(leader_state) = &mut self.role {
            leader_state.on_verified(&mut self.local, now, request, outcome);
        }
    }

    /// Refuses the writes that wait for their verification. After that, each earlier write is in the log or never will be.
    pub fn refuse_unverified(&mut self) {
        if let Role::Leader(leader_state) = &mut self.role {
            leader_state.waiters.unverified.refuse_all(&mut self.local);
        }
    }

    /// The last stable offset: below it, every transaction has a committed marker.
    pub fn stable_end(&self) -> Offset {
        let log = &self.local.log;
        log.producers.transactions.stable_end(self.local.high_watermark).max(log.start)
    }

    /// Reports that compaction has removed the records of the aborted transactions whose markers are below `cleaned`.
    pub fn forget_aborted(&mut self, cleaned: Offset) {
        self.local.log.producers.transactions.forget_aborted(cleaned);
    }
}
