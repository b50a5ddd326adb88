//! Serves consumers. A fetch that has nothing to read waits here until the high watermark advances or its deadline
//! passes.

use std::ops::Range;
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, Offset};
use abreast_storage::{AbortedBatches, Batch, Log, LogMetadata, ReadError};
use actix::Addr;
use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::spawn_local;

use super::actor::{Command, ReplicaActor};
use super::{
    ActiveProducer, Checksum, ChecksumRequest, FetchPosition, FetchRequest, Fetched, FoundOffset, OffsetQuery, Probe,
    Reply,
};
use crate::replication::{IsolationLevel, Replica};

/// If this many fetches are waiting on one partition, a further fetch gets an empty response at once.
const MAX_WAITING_FETCHES: usize = 65_536;
/// Beside live writes, one fetch of a backlog gets at most this much of a partition. That is half of what Kafka's
/// clients ask for, so a consumer that is limited by its round trips keeps half of its speed.
const BACKLOG_SLICE_BYTES: usize = 512 << 10;

/// One fetch covers about this many aborted transactions at most, so that its cost does not grow with the backlog.
const MAX_ABORTED_PER_FETCH: usize = 500;

/// How much of the log one checksum request reads.
const CHECKSUM_STEP_BYTES: usize = 1 << 20;
/// A partition counts as having consumers for this long after the last fetch.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// A fetch that has not been answered yet.
pub(super) struct PendingFetch {
    pub request: FetchRequest,
    /// Set once the fetch has waited for its share of the send budget, and has come back to the actor to read.
    pub permit: Option<OwnedSemaphorePermit>,
    pub reply: Reply<Fetched>,
}

/// The consumers that are waiting on one replica. Call [`recheck`](Self::recheck) when the high watermark or the
/// assignment has changed, and at the [`deadline`](Self::deadline).
#[derive(Default)]
pub(super) struct Consumers {
    waiting: Vec<PendingFetch>,
    /// One for each probe that found no records. Dropping the sender wakes that consumer.
    watchers: Vec<oneshot::Sender<()>>,
    earliest_deadline: Option<Instant>,
    last_fetch: Option<Instant>,
}

fn to_refusal(error: ReadError) -> Refusal {
    match error {
        // The log was truncated or its start advanced during the read. The consumer's retry gets the exact result.
        ReadError::Moved => Refusal::new(ErrorCode::OffsetNotAvailable, error),
        ReadError::Damaged(_) => Refusal::new(ErrorCode::StorageError, error),
        ReadError::Disk(error) => crate::fatal(error),
    }
}

impl Consumers {
    pub fn deadline(&self) -> Option<Instant> {
        self.earliest_deadline
    }

    /// Whether a consumer has been served recently. If so, committed records are worth keeping in memory.
    pub fn are_active(&self, now: Instant) -> bool {
        self.last_fetch.is_some_and(|last_fetch| now < last_fetch + IDLE_TIMEOUT)
    }

    /// Wakes the probes, and tries each waiting fetch again.
    pub fn recheck<W>(&mut self, protocol: &Replica<W>, log: &Log, actor: Addr<ReplicaActor>, now: Instant) {
        self.earliest_deadline = None;
        self.signal_watchers(now);
        for fetch in std::mem::take(&mut self.waiting) {
            self.fetch(fetch, protocol, log, actor.clone(), now);
        }
    }

    /// Tells each holder of a [`Probe`] that the probe is out of date.
    pub fn signal_watchers(&mut self, now: Instant) {
        if self.watchers.drain(..).any(|watcher| !watcher.is_closed()) {
            self.last_fetch = Some(now);
        }
    }

    pub fn probe<W>(&mut self, protocol: &Replica<W>, position: FetchPosition, now: Instant) -> Result<Probe, Refusal> {
        let FetchPosition { current_leader_epoch, offset, last_epoch, isolation } = position;
        let has_records = !protocol.readable(current_leader_epoch, offset, last_epoch, isolation)?.is_empty();
        self.last_fetch = Some(now);
        let (watcher, changed) = oneshot::channel();
        if !has_records {
            if self.watchers.len() == self.watchers.capacity() {
                self.watchers.retain(|watcher| !watcher.is_closed());
            }
            self.watchers.push(watcher);
        }
        let high_watermark = protocol.high_watermark();
        let log_start = protocol.log_metadata().start;
        let is_leader = protocol.is_leader();
        let max_batch_bytes = protocol.assignment().policy.max_batch_bytes;
        let followers_starting_later = protocol.followers_starting_after(position.offset);
        Ok(Probe {
            high_watermark,
            stable_end: protocol.stable_end(),
            log_start,
            has_records,
            is_leader,
            max_batch_bytes,
            followers_starting_later,
            changed,
        })
    }

    /// Responds to the fetch, begins its read, or makes it wait for records.
    pub fn fetch<W>(
        &mut self,
        mut fetch: PendingFetch,
        protocol: &Replica<W>,
        log: &Log,
        actor: Addr<ReplicaActor>,
        now: Instant,
    ) {
        let permit = fetch.permit.take();
        let FetchPosition { current_leader_epoch, offset, last_epoch, isolation } = fetch.request.position;
        let mut offsets = match protocol.readable(current_leader_epoch, offset, last_epoch, isolation) {
            Ok(offsets) => offsets,
            Err(refusal) => return (fetch.reply)(Err(refusal)),
        };
        self.last_fetch = Some(now);
        let high_watermark = protocol.high_watermark();
        let log_start = protocol.log_metadata().start;
        let stable_end = protocol.stable_end();
        let aborted = match isolation {
            IsolationLevel::ReadCommitted if !offsets.is_empty() => find_aborted(protocol, &mut offsets),
            _ => AbortedBatches::default(),
        };
        let fetched =
            move |batches, permit| Fetched { high_watermark, stable_end, log_start, batches, aborted, permit };
        if offsets.is_empty() {
            if now >= fetch.request.deadline || self.waiting.len() >= MAX_WAITING_FETCHES {
                return (fetch.reply)(Ok(fetched(Vec::new(), None)));
            }
            self.earliest_deadline = Some(
                self.earliest_deadline.map_or(fetch.request.deadline, |earliest| earliest.min(fetch.request.deadline)),
            );
            return self.waiting.push(fetch);
        }
        if permit.is_some() {
            let reading = match fetch.request.is_urgent {
                true => log.read(offsets, fetch.request.max_bytes).left_future(),
                false => log.read_in_background(offsets, fetch.request.max_bytes, BACKLOG_SLICE_BYTES).right_future(),
            };
            spawn_local(async move {
                (fetch.reply)(reading.await.map(|batches| fetched(batches, permit)).map_err(to_refusal))
            });
        } else if let Some(batches) = log.read_cached(offsets, fetch.request.max_bytes)
            && let Some(permit) = fetch.request.budget.try_acquire(&batches)
        {
            (fetch.reply)(Ok(fetched(batches, Some(permit))));
        } else {
            spawn_local(async move {
                fetch.permit = fetch.request.budget.clone().acquire(fetch.request.max_bytes).await;
                if fetch.permit.is_some() {
                    actor.do_send(Command::Fetch(fetch));
                }
            });
        }
    }
}

/// The aborted transactions that have records in `offsets`. If there are many, the range is shortened.
fn find_aborted<W>(protocol: &Replica<W>, offsets: &mut Range<Offset>) -> AbortedBatches {
    let transactions = &protocol.log_metadata().producers.transactions;
    if let Some(too_far) = transactions.aborted_between(offsets.start, offsets.end).nth(MAX_ABORTED_PER_FETCH) {
        offsets.end = offsets.end.min(too_far.marker);
    }
    transactions.aborted_between(offsets.start, offsets.end).collect()
}

pub(super) fn find_offset<W>(
    protocol: &Replica<W>,
    log: &Log,
    current_leader_epoch: Option<LeaderEpoch>,
    query: OffsetQuery,
    isolation: IsolationLevel,
    reply: Reply<FoundOffset>,
) {
    let found_at = |offset| FoundOffset { offset, timestamp: None, epoch: protocol.log_metadata().epochs.at(offset) };
    let limit = protocol.readable_end(isolation);
    let latest = protocol.latest(current_leader_epoch).map(|_| found_at(limit));
    match (query, protocol.earliest(current_leader_epoch).map(found_at)) {
        (OffsetQuery::Earliest, earliest) | (_, earliest @ Err(_)) => reply(earliest),
        (OffsetQuery::Latest, _) => reply(latest),
        (OffsetQuery::EndOfEpoch(epoch), _) => {
            reply(protocol.end_of_epoch(current_leader_epoch, epoch).map(|found| FoundOffset {
                offset: found.map_or(protocol.log_metadata().end, |found| found.end),
                timestamp: None,
                epoch: found.map(|found| found.epoch),
            }))
        }
        // The greatest timestamp may be in a record that a new leader does not yet know to be committed.
        (OffsetQuery::MaxTime, _) if latest.is_err() => reply(latest),
        (OffsetQuery::Time(_) | OffsetQuery::MaxTime, _) => {
            let log = log.clone();
            spawn_local(async move {
                let found = match query {
                    OffsetQuery::Time(time) => log.find_timestamp(time, limit).await,
                    _ => log.find_max_timestamp(limit).await,
                };
                let record =
                    |(offset, time, epoch)| Ok(FoundOffset { offset, timestamp: Some(time), epoch: Some(epoch) });
                reply(found.map_err(to_refusal).and_then(|found| found.map_or(latest, record)));
            });
        }
    }
}

/// The producers' state has no timestamps, so each producer's last batch is read.
pub(super) fn describe_producers(
    log: Log,
    metadata: &LogMetadata,
) -> impl Future<Output = Vec<ActiveProducer>> + use<> {
    let states = metadata.producers.describe();
    let end = metadata.end;
    async move {
        let mut producers = Vec::new();
        for state in states {
            let last = log.read_in_background(state.last_offset..end, 1, 1).await.unwrap_or_default();
            let last_timestamp = last.first().map(|batch| batch.header.max_timestamp).filter(|&time| time >= 0);
            producers.push(ActiveProducer { state, last_timestamp });
        }
        producers
    }
}

/// Reads from the files and never from the cache, because the purpose is to verify the files.
pub(super) async fn checksum(log: Log, ChecksumRequest { from, until, sum }: ChecksumRequest, reply: Reply<Checksum>) {
    let summed = |batches: Vec<Batch>| Checksum {
        next: batches.last().map_or(from, |last| last.header.end_offset()),
        bytes: batches.iter().map(|batch| batch.bytes.len() as u32).sum(),
        sum: batches.iter().fold(sum, |sum, batch| abreast_record::crc32c_append(sum, &batch.bytes)),
    };
    reply(log.read_stored(from..until, CHECKSUM_STEP_BYTES).await.map(summed).map_err(to_refusal));
}
