//! Serving consumers. A fetch with nothing to read is parked here, and woken when the high watermark moves.

use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::LeaderEpoch;
use abreast_storage::{Batch, Log, ReadError};
use actix::Addr;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::spawn_local;

use super::actor::{Command, ReplicaActor};
use super::{Checksum, ChecksumRequest, FetchPosition, FetchRequest, Fetched, FoundOffset, OffsetQuery, Probe, Reply};
use crate::replication::Replica;

/// Past this many on one partition, a fetch is answered at once, with nothing.
const MAX_PARKED: usize = 65_536;

const CHECKSUM_STEP: usize = 1 << 20;
/// How long a consumer is expected back after its last fetch.
const EXPECTED_FOR: Duration = Duration::from_secs(10);

/// A fetch that has not been answered yet.
pub(super) struct PendingFetch {
    pub request: FetchRequest,
    /// Set once the fetch has waited for its share of the send budget, and has come back to the actor to read.
    pub permit: Option<OwnedSemaphorePermit>,
    pub reply: Reply<Fetched>,
}

/// The consumers that are waiting on one replica.
#[derive(Default)]
pub(super) struct Consumers {
    parked: Vec<PendingFetch>,
    watching: Vec<oneshot::Sender<()>>,
    earliest: Option<Instant>,
    last_seen: Option<Instant>,
}

fn refusal(error: ReadError) -> Refusal {
    match error {
        // Asking again finds out what became of the records.
        ReadError::Moved => Refusal::new(ErrorCode::OffsetNotAvailable, error),
        ReadError::Damaged(_) => Refusal::new(ErrorCode::StorageError, error),
        ReadError::Disk(error) => crate::fatal(error),
    }
}

impl Consumers {
    pub fn deadline(&self) -> Option<Instant> {
        self.earliest
    }

    /// Whether committed records are worth keeping in memory.
    pub fn are_expected(&self, now: Instant) -> bool {
        self.last_seen.is_some_and(|seen| now < seen + EXPECTED_FOR)
    }

    pub fn review<W>(&mut self, protocol: &Replica<W>, log: &Log, actor: Addr<ReplicaActor>, now: Instant) {
        self.earliest = None;
        if self.watching.drain(..).any(|watcher| !watcher.is_closed()) {
            self.last_seen = Some(now);
        }
        for fetch in std::mem::take(&mut self.parked) {
            self.admit(fetch, protocol, log, actor.clone(), now);
        }
    }

    pub fn probe<W>(&mut self, protocol: &Replica<W>, position: FetchPosition, now: Instant) -> Result<Probe, Refusal> {
        self.last_seen = Some(now);
        let has_records =
            !protocol.readable(position.current_leader_epoch, position.offset, position.last_epoch)?.is_empty();
        let (watcher, changed) = oneshot::channel();
        if !has_records {
            if self.watching.len() == self.watching.capacity() {
                self.watching.retain(|watcher| !watcher.is_closed());
            }
            self.watching.push(watcher);
        }
        let (high_watermark, log_start) = (protocol.high_watermark(), protocol.log_metadata().start);
        let (is_leader, max_batch_bytes) = (protocol.is_leader(), protocol.assignment().policy.max_batch_bytes);
        Ok(Probe { high_watermark, log_start, has_records, is_leader, max_batch_bytes, changed })
    }

    pub fn admit<W>(
        &mut self,
        mut fetch: PendingFetch,
        protocol: &Replica<W>,
        log: &Log,
        actor: Addr<ReplicaActor>,
        now: Instant,
    ) {
        self.last_seen = Some(now);
        let permit = fetch.permit.take();
        let offsets = match protocol.readable(
            fetch.request.position.current_leader_epoch,
            fetch.request.position.offset,
            fetch.request.position.last_epoch,
        ) {
            Ok(offsets) => offsets,
            Err(refusal) => return (fetch.reply)(Err(refusal)),
        };
        let (high_watermark, log_start) = (protocol.high_watermark(), protocol.log_metadata().start);
        let fetched = move |batches, permit| Fetched { high_watermark, log_start, batches, permit };
        if offsets.is_empty() {
            if now >= fetch.request.deadline || self.parked.len() >= MAX_PARKED {
                return (fetch.reply)(Ok(fetched(Vec::new(), None)));
            }
            self.earliest =
                Some(self.earliest.map_or(fetch.request.deadline, |earliest| earliest.min(fetch.request.deadline)));
            return self.parked.push(fetch);
        }
        if permit.is_some() {
            let reading = log.read(offsets, fetch.request.max_bytes);
            spawn_local(async move {
                (fetch.reply)(reading.await.map(|batches| fetched(batches, permit)).map_err(refusal))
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

pub(super) fn find_offset<W>(
    protocol: &Replica<W>,
    log: &Log,
    current_leader_epoch: Option<LeaderEpoch>,
    query: OffsetQuery,
    reply: Reply<FoundOffset>,
) {
    let at = |offset| FoundOffset { offset, timestamp: None, epoch: protocol.log_metadata().epochs.at(offset) };
    let latest = protocol.latest(current_leader_epoch).map(at);
    match (query, protocol.earliest(current_leader_epoch).map(at)) {
        (OffsetQuery::Earliest, earliest) | (_, earliest @ Err(_)) => reply(earliest),
        (OffsetQuery::Latest, _) => reply(latest),
        (OffsetQuery::EndOfEpoch(epoch), _) => {
            reply(protocol.end_of_epoch(current_leader_epoch, epoch).map(|found| FoundOffset {
                offset: found.map_or(protocol.log_metadata().end, |found| found.end),
                timestamp: None,
                epoch: found.map(|found| found.epoch),
            }))
        }
        // The greatest may be among the records that a new leader does not yet know to be committed.
        (OffsetQuery::MaxTime, _) if latest.is_err() => reply(latest),
        (OffsetQuery::Time(_) | OffsetQuery::MaxTime, _) => {
            let (log, limit) = (log.clone(), protocol.high_watermark());
            spawn_local(async move {
                let found = match query {
                    OffsetQuery::Time(time) => log.find_timestamp(time, limit).await,
                    _ => log.find_max_timestamp(limit).await,
                };
                let record =
                    |(offset, time, epoch)| Ok(FoundOffset { offset, timestamp: Some(time), epoch: Some(epoch) });
                reply(found.map_err(refusal).and_then(|found| found.map_or(latest, record)));
            });
        }
    }
}

/// Reads from the files and never the cache, because it is the files that are in question.
pub(super) async fn checksum(log: Log, ChecksumRequest { from, until, sum }: ChecksumRequest, reply: Reply<Checksum>) {
    let summed = |batches: Vec<Batch>| Checksum {
        next: batches.last().map_or(from, |last| last.header.end_offset()),
        bytes: batches.iter().map(|batch| batch.bytes.len() as u32).sum(),
        sum: batches.iter().fold(sum, |sum, batch| abreast_record::crc32c_append(sum, &batch.bytes)),
    };
    reply(log.read_stored(from..until, CHECKSUM_STEP).await.map(summed).map_err(refusal));
}
