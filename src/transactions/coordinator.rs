//! The transactional ids of one partition of the transaction log, their timers and their waiting requests.
//!
//! An id's state changes only when the record of the change is committed, and an id has one such write at a time. The
//! committed record of a `Prepare` state is the decision. Requests that come while a change or its markers are being
//! written wait in order, where Kafka would make the client try again.
//!
//! The one change that does not wait for its record is that to a `Complete` state. If the record is lost, the next
//! coordinator sends the markers again, and partitions take such repeats without harm.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, Marker, PartitionId, ProducerId, Record, TransactionOutcome};
use tokio::sync::oneshot;

use super::records::{self, TransactionMetadata, UnreadableRecord};
use super::transitions::{Inputs, Step, first_step, unknown_producer};
use super::{DescribedTransaction, MarkerTask, ProducerStatus, TransactionRequest, TransactionState};
use crate::coordinator::{Context, CoordinatorWrite, PendingResponse, ResponseSender, StateMachine};
use crate::metadata::{MAX_TRANSACTIONAL_ID_LEN, TRANSACTIONS_TOPIC};

/// The memory limit for all the transactional ids of a shard.
const MAX_SHARD_BYTES: usize = 256 << 20;
/// The estimated memory of an id, not counting its name and its partitions.
const ID_OVERHEAD: usize = 768;
/// The estimated memory of a waiting request, not counting its partitions.
const REQUEST_OVERHEAD: usize = 256;
/// The limit on the waiting requests of one id. Each partition of a transaction may send one.
const MAX_WAITING: usize = 20_000;
/// While this many writes are uncommitted, requests are refused and timers wait.
const MAX_PENDING_WRITES: usize = 16_384;
/// A request that has waited this long for earlier changes is refused with `ConcurrentTransactions`.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// How long the coordinator waits before it tries one of its own changes again.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// No timer is set further ahead, so that a change of the settings or of the clock is noticed.
const MAX_TIMER: Duration = Duration::from_secs(3600);

/// A request that waits for its turn.
struct WaitingRequest {
    request: TransactionRequest,
    sender: ResponseSender<ProducerStatus>,
    deadline: Instant,
}

impl WaitingRequest {
    fn memory_bytes(&self) -> usize {
        match &self.request {
            TransactionRequest::Add { partitions, .. } => REQUEST_OVERHEAD + size_of_val(&partitions[..]),
            _ => REQUEST_OVERHEAD,
        }
    }
}

/// A change whose record is not committed yet.
struct PendingChange {
    id: Arc<str>,
    /// `None` deletes the id.
    metadata: Option<TransactionMetadata>,
    /// The request that caused the change. If it `is_repeated`, it is looked at again, and not answered.
    cause: Option<WaitingRequest>,
    is_repeated: bool,
}

/// One transactional id.
#[derive(Default)]
struct Transaction {
    /// `None` until the id's first record is committed.
    metadata: Option<TransactionMetadata>,
    is_changing: bool,
    waiting: VecDeque<WaitingRequest>,
    /// When the newest connection that has been used for this id was opened.
    newest_connection: Option<Instant>,
    /// The coordinator makes no change of its own before this time.
    retry_at: Option<Instant>,
    timer: Option<Instant>,
    /// The id's share of the coordinator's memory estimate, without the waiting requests.
    bytes: usize,
}

impl Transaction {
    fn is_busy(&self) -> bool {
        self.is_changing || self.metadata.as_ref().is_some_and(|metadata| metadata.state.prepared().is_some())
    }

    /// The memory of a request, together with that of the partitions to which it adds.
    fn bytes_after(&self, waiting: &WaitingRequest) -> usize {
        let adds = matches!(waiting.request, TransactionRequest::Add { .. } | TransactionRequest::AddForLeader { .. });
        let ongoing = self.metadata.as_ref().filter(|metadata| adds && metadata.state == TransactionState::Ongoing);
        waiting.memory_bytes() + ongoing.map_or(0, |metadata| size_of_val(&metadata.partitions[..]))
    }

    /// How long it is until the transaction times out, or until the id expires.
    fn time_left(&self, context: &Context) -> Option<Duration> {
        let metadata = self.metadata.as_ref().filter(|_| !self.is_busy())?;
        let (since, allowed) = match metadata.started_at.filter(|_| metadata.state == TransactionState::Ongoing) {
            Some(started_at) => (started_at, Duration::from_millis(metadata.timeout_ms.into())),
            None => (metadata.updated_at, context.settings.transactional_id_expiry),
        };
        let elapsed = Duration::from_millis(context.clock.saturating_sub(since).try_into().unwrap_or(0));
        let until_retry = self.retry_at.map(|at| at.saturating_duration_since(context.now));
        Some(allowed.saturating_sub(elapsed).max(until_retry.unwrap_or_default()))
    }
}

/// The transactional ids of one partition of the transaction log. It owns their states and timers, and the callers that
/// are waiting for them.
///
/// The runtime drives it as a [`StateMachine`]. Its owner also keeps it supplied with a producer id, carries out each
/// [`MarkerTask`], and reports the markers to [`on_marker_written`](Self::on_marker_written).
pub struct TransactionCoordinator {
    transactions: BTreeMap<Arc<str>, Transaction>,
    timers: BTreeSet<(Instant, Arc<str>)>,
    /// The deadline while there is no timer.
    idle_until: Instant,
    /// An unused producer id. Give the coordinator one before each request, if it has none.
    pub spare_id: Option<ProducerId>,
    bytes: usize,
    last_write: u64,
    pending: BTreeMap<u64, PendingChange>,
    unsent: Vec<CoordinatorWrite>,
    tasks: Vec<MarkerTask>,
}

impl StateMachine for TransactionCoordinator {
    const TOPIC: &'static str = TRANSACTIONS_TOPIC;
    const SUBJECT: &'static str = "transactional id";
    const MAX_SHARD_BYTES: usize = MAX_SHARD_BYTES;
    const WRITE_TOO_LARGE: ErrorCode = ErrorCode::PolicyViolation;

    type ReplayError = UnreadableRecord;
    type Task = MarkerTask;

    fn new(now: Instant, _seed: u64) -> TransactionCoordinator {
        TransactionCoordinator {
            transactions: BTreeMap::new(),
            timers: BTreeSet::new(),
            idle_until: now,
            spare_id: None,
            bytes: 0,
            last_write: 0,
            pending: BTreeMap::new(),
            unsent: Vec::new(),
            tasks: Vec::new(),
        }
    }

    fn replay(&mut self, _: Instant, _: &BatchHeader, record: &Record) -> Result<(), UnreadableRecord> {
        match records::decode(record)? {
            (id, None) => drop(self.transactions.remove(&id)),
            (id, metadata) => self.transactions.entry(id).or_default().metadata = metadata,
        }
        Ok(())
    }

    fn open(&mut self, context: &Context) {
        for id in self.transactions.keys().cloned().collect::<Vec<_>>() {
            self.send_markers(context, &id);
            self.advance(context, &id);
        }
    }

    fn memory_bytes(&self) -> usize {
        self.bytes
    }

    fn take_writes(&mut self) -> Vec<CoordinatorWrite> {
        std::mem::take(&mut self.unsent)
    }

    fn take_tasks(&mut self) -> Vec<MarkerTask> {
        std::mem::take(&mut self.tasks)
    }

    fn on_written(&mut self, context: &Context, number: u64, outcome: Result<(), Refusal>) {
        let Some(PendingChange { id, metadata, cause, is_repeated }) = self.pending.remove(&number) else { return };
        let Some(transaction) = self.transactions.get_mut(&id) else { return };
        transaction.is_changing = false;
        transaction.retry_at = outcome.is_err().then(|| context.now + RETRY_DELAY);
        let status = metadata.as_ref().map(TransactionMetadata::status);
        match (cause, status) {
            (Some(cause), _) if is_repeated && outcome.is_ok() => {
                self.bytes += cause.memory_bytes();
                transaction.waiting.push_front(cause);
            }
            (Some(cause), Some(status)) => drop(cause.sender.send(outcome.clone().map(|()| status))),
            _ => {}
        }
        if outcome.is_ok() {
            transaction.metadata = metadata;
            self.send_markers(context, &id);
        }
        self.advance(context, &id);
    }

    fn deadline(&self) -> Instant {
        self.timers.first().map_or(self.idle_until, |&(due, _)| due)
    }

    fn on_timer(&mut self, context: &Context) {
        self.idle_until = context.now + MAX_TIMER;
        let due = self.timers.iter().take_while(|(due, _)| *due <= context.now).map(|(_, id)| id.clone());
        due.collect::<Vec<_>>().iter().for_each(|id| self.advance(context, id));
    }
}

impl TransactionCoordinator {
    pub fn request(
        &mut self,
        context: &Context,
        id: &str,
        request: TransactionRequest,
    ) -> Result<PendingResponse<ProducerStatus>, Refusal> {
        check_request(context, id, &request)?;
        let (sender, receiver) = oneshot::channel();
        let known = self.transactions.get_key_value(id);
        // This answer is true now. If the transaction is about to end, its marker follows the partition's batch or stops it.
        if let Some(metadata) = known.and_then(|(_, transaction)| transaction.metadata.as_ref())
            && let TransactionRequest::Verify { producer, partition } = &request
            && metadata.covers(*producer, partition)
        {
            let _ = sender.send(Ok(metadata.status()));
            return Ok(receiver);
        }
        let waiting = WaitingRequest { request, sender, deadline: context.now + MAX_WAIT };
        let id = match known {
            _ if self.pending.len() >= MAX_PENDING_WRITES => {
                let message = "too many of the coordinator's writes are uncommitted";
                return Err(Refusal::new(ErrorCode::CoordinatorNotAvailable, message));
            }
            Some((_, transaction)) if transaction.waiting.len() >= MAX_WAITING => return Err(concurrent()),
            // An id at the limit can still end its transaction, and begin one with few partitions.
            Some((id, transaction)) if transaction.bytes_after(&waiting) <= ID_OVERHEAD + context.free_bytes => {
                id.clone()
            }
            None if !matches!(waiting.request, TransactionRequest::Init { .. }) => return Err(unknown_producer()),
            None if ID_OVERHEAD + id.len() <= context.free_bytes => id.into(),
            _ => {
                let message = format!(
                    "the coordinator's transactional ids have reached the limit of {MAX_SHARD_BYTES} bytes; use fewer \
                     ids, or lower transactional.id.expiration.ms"
                );
                return Err(Refusal::new(ErrorCode::PolicyViolation, message));
            }
        };
        self.bytes += waiting.memory_bytes();
        self.transactions.entry(id.clone()).or_default().waiting.push_back(waiting);
        self.advance(context, &id);
        Ok(receiver)
    }

    /// Notes that the id's producer uses a connection that was opened at this time. Returns false if the producer has
    /// already used a newer one. A request on the older connection has then been delayed, and may belong to an earlier
    /// transaction, which under V1 nothing else shows.
    pub fn note_connection(&mut self, id: &str, opened_at: Instant) -> bool {
        self.transactions.get_mut(id).is_none_or(|transaction| {
            transaction.newest_connection = transaction.newest_connection.max(Some(opened_at));
            transaction.newest_connection == Some(opened_at)
        })
    }

    /// Whether the partition still lacks this marker.
    pub fn awaits_marker(&self, context: &Context, id: &str, marker: Marker, partition: PartitionId) -> bool {
        let metadata = self.transactions.get(id).and_then(|transaction| transaction.metadata.as_ref());
        metadata.is_some_and(|metadata| {
            marker_of(context, metadata) == Some(marker) && metadata.partitions.binary_search(&partition).is_ok()
        })
    }

    /// Reports that the partition has the marker, or needs none. A report about an earlier decision changes nothing.
    pub fn on_marker_written(&mut self, context: &Context, id: &Arc<str>, marker: Marker, partition: PartitionId) {
        let metadata = self.transactions.get_mut(id).and_then(|transaction| transaction.metadata.as_mut());
        if let Some(metadata) = metadata.filter(|metadata| marker_of(context, metadata) == Some(marker))
            && let Ok(position) = metadata.partitions.binary_search(&partition)
        {
            metadata.partitions.remove(position);
            self.advance(context, id);
        }
    }

    pub fn describe(&self, id: &str) -> Result<DescribedTransaction, Refusal> {
        let found = self.transactions.get_key_value(id).and_then(|(id, found)| Some((id, found.metadata.as_ref()?)));
        let unknown = || Refusal::new(ErrorCode::TransactionalIdNotFound, "there is no such transactional id");
        let (id, metadata) = found.ok_or_else(unknown)?;
        Ok(DescribedTransaction { partitions: metadata.partitions.clone(), ..summarize(id, metadata) })
    }

    pub fn list(&self) -> impl Iterator<Item = DescribedTransaction> {
        self.transactions.iter().filter_map(|(id, transaction)| Some(summarize(id, transaction.metadata.as_ref()?)))
    }

    fn send_markers(&mut self, context: &Context, id: &Arc<str>) {
        let Some(metadata) = self.transactions.get(id).and_then(|transaction| transaction.metadata.as_ref()) else {
            return;
        };
        let task = |marker| MarkerTask { id: id.clone(), marker, partitions: metadata.partitions.clone() };
        self.tasks.extend(marker_of(context, metadata).map(task));
    }

    /// Must follow each change to an id. It does all that the id's state now allows, and sets the id's timer.
    fn advance(&mut self, context: &Context, id: &Arc<str>) {
        let Some(mut transaction) = self.transactions.remove(id) else { return };
        let completed = transaction.metadata.as_mut().filter(|metadata| metadata.partitions.is_empty());
        let is_completed = completed.is_some_and(|metadata| {
            metadata.state.prepared().map(|outcome| metadata.state = TransactionState::complete(outcome)).is_some()
        });
        self.serve_waiting(context, id, &mut transaction);
        if is_completed && !transaction.is_changing {
            self.append(context, id, transaction.metadata.as_ref());
        }
        if transaction.time_left(context) == Some(Duration::ZERO) {
            self.time_out(context, id, &mut transaction);
        }

        if let Some(old) = transaction.timer.take() {
            self.timers.remove(&(old, id.clone()));
        }
        self.bytes -= transaction.bytes;
        if transaction.metadata.is_none() && !transaction.is_changing {
            return;
        }
        let partitions = transaction.metadata.as_ref().map_or(0, |metadata| size_of_val(&metadata.partitions[..]));
        transaction.bytes = ID_OVERHEAD + id.len() + partitions;
        self.bytes += transaction.bytes;
        let own_deadline = transaction.time_left(context).map(|left| context.now + left.min(MAX_TIMER));
        transaction.timer = transaction.waiting.front().map(|waiting| waiting.deadline).or(own_deadline);
        self.timers.extend(transaction.timer.map(|due| (due, id.clone())));
        self.transactions.insert(id.clone(), transaction);
    }

    /// Serves the waiting requests in order, until one needs a write.
    fn serve_waiting(&mut self, context: &Context, id: &Arc<str>, transaction: &mut Transaction) {
        loop {
            let is_busy = transaction.is_busy();
            let Some(next) = transaction.waiting.pop_front_if(|next| !is_busy || next.deadline <= context.now) else {
                return transaction.waiting.shrink_to(transaction.waiting.len() * 2);
            };
            self.bytes -= next.memory_bytes();
            let inputs = &mut Inputs { clock: context.clock, spare_id: &mut self.spare_id };
            let step = match &transaction.metadata {
                _ if is_busy => Err(concurrent()),
                Some(metadata) => metadata.step(&next.request, inputs),
                None => first_step(&next.request, inputs),
            };
            let (metadata, is_repeated) = match step {
                Ok(Step::Write(metadata)) => (with_waiting_partitions(context, metadata, &transaction.waiting), false),
                Ok(Step::WriteAndRepeat(metadata)) => (metadata, true),
                Ok(Step::Respond) => {
                    let status = transaction.metadata.as_ref().map(TransactionMetadata::status);
                    let _ = next.sender.send(status.ok_or_else(unknown_producer));
                    continue;
                }
                Err(refusal) => {
                    let _ = next.sender.send(Err(refusal));
                    continue;
                }
            };
            let change = PendingChange { id: id.clone(), metadata: Some(metadata), cause: Some(next), is_repeated };
            self.begin_change(context, transaction, change);
        }
    }

    /// Aborts a transaction that is past its timeout, or deletes an id that has expired.
    fn time_out(&mut self, context: &Context, id: &Arc<str>, transaction: &mut Transaction) {
        if self.pending.len() >= MAX_PENDING_WRITES / 2 {
            transaction.retry_at = Some(context.now + RETRY_DELAY);
            return;
        }
        let ongoing = transaction.metadata.as_ref().filter(|metadata| metadata.state == TransactionState::Ongoing);
        let metadata = ongoing.map(|ongoing| {
            let timeout_ms = ongoing.timeout_ms;
            tracing::info!(transactional_id = &**id, "the transaction is aborted after its timeout of {timeout_ms} ms");
            ongoing.fencing(TransactionOutcome::Abort, Some(ongoing.producer), context.clock)
        });
        self.begin_change(
            context,
            transaction,
            PendingChange { id: id.clone(), metadata, cause: None, is_repeated: false },
        );
    }

    fn begin_change(&mut self, context: &Context, transaction: &mut Transaction, change: PendingChange) {
        transaction.is_changing = true;
        self.append(context, &change.id, change.metadata.as_ref());
        self.pending.insert(self.last_write, change);
    }

    fn append(&mut self, context: &Context, id: &str, metadata: Option<&TransactionMetadata>) {
        self.last_write += 1;
        let batch = records::encode(id, metadata, context.clock);
        self.unsent.push(CoordinatorWrite { number: self.last_write, batch, transaction: None });
    }
}

fn concurrent() -> Refusal {
    Refusal::new(ErrorCode::ConcurrentTransactions, "the previous change to the transaction has not finished")
}

/// The checks that do not depend on the id's state.
fn check_request(context: &Context, id: &str, request: &TransactionRequest) -> Result<(), Refusal> {
    if !(1..=MAX_TRANSACTIONAL_ID_LEN).contains(&id.len()) {
        let message = format!("a transactional id has from 1 to {MAX_TRANSACTIONAL_ID_LEN} bytes");
        return Err(Refusal::new(ErrorCode::InvalidRequest, message));
    }
    let max = context.settings.max_transaction_timeout.as_millis();
    match *request {
        TransactionRequest::Init { timeout_ms, .. } if !(1..=max as i64).contains(&timeout_ms.into()) => {
            let message = format!("the timeout is {timeout_ms} ms, and transaction.max.timeout.ms allows 1 to {max}");
            Err(Refusal::new(ErrorCode::InvalidTransactionTimeout, message))
        }
        _ => Ok(()),
    }
}

/// If `metadata` is of an ongoing transaction, adds the partitions of the requests that are next in line. So one write
/// serves all the leaders that have asked in the meantime.
fn with_waiting_partitions(
    context: &Context,
    metadata: TransactionMetadata,
    waiting: &VecDeque<WaitingRequest>,
) -> TransactionMetadata {
    let adds = waiting.iter().map_while(|waiting| match &waiting.request {
        TransactionRequest::AddForLeader { producer, partition } if *producer == metadata.producer => Some(*partition),
        _ => None,
    });
    let added: Vec<PartitionId> = adds.collect();
    if added.is_empty() || metadata.state != TransactionState::Ongoing {
        return metadata;
    }
    metadata.with_partitions(&added, context.clock).unwrap_or(metadata)
}

/// The marker that is being written for this id, if there is one.
fn marker_of(context: &Context, metadata: &TransactionMetadata) -> Option<Marker> {
    let TransactionMetadata { producer, decided_at, .. } = *metadata;
    Some(Marker { producer, outcome: metadata.state.prepared()?, coordinator_epoch: context.epoch, decided_at })
}

fn summarize(id: &Arc<str>, metadata: &TransactionMetadata) -> DescribedTransaction {
    let TransactionMetadata { state, producer, timeout_ms, started_at, .. } = *metadata;
    DescribedTransaction { id: id.clone(), state, producer, timeout_ms, started_at, partitions: Vec::new() }
}
