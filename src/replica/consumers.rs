//! Serving consumers. A fetch with nothing to read is parked here, and woken when the high watermark moves.

use std::time::{Duration, Instant};

use abreast_net::api::{Checksum, FoundOffset, GetChecksum, OffsetQuery};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, Offset};
use abreast_storage::{Batch, Log, ReadError};
use actix::Addr;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::spawn_local;

use super::{Input, ReplicaActor, Reply, Room};
use crate::replication::Replica;

/// Past this many on one partition, a fetch is answered at once, with nothing.
const MAX_PARKED: usize = 65_536;

const CHECKSUM_STEP: usize = 1 << 20;
/// How long a consumer is expected back after its last fetch.
const EXPECTED_FOR: Duration = Duration::from_secs(10);

/// Where a consumer stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// The leader epoch that it takes to be current.
    pub believed: Option<LeaderEpoch>,
    pub offset: Offset,
    /// Of the last batch that it read.
    pub last_epoch: Option<LeaderEpoch>,
}

/// What a fetch would find, for a consumer that waits on many partitions at once.
pub struct Looked {
    pub high_watermark: Offset,
    pub log_start: Offset,
    pub has_records: bool,
    pub is_leader: bool,
    pub max_batch_bytes: usize,
    /// Closes when there may be more to find.
    pub changed: oneshot::Receiver<()>,
}

pub struct Fetch {
    pub place: Place,
    pub max_bytes: usize,
    pub deadline: Instant,
    pub room: Room,
    /// Set once the fetch has waited for room, and comes round again to read.
    pub taken: Option<OwnedSemaphorePermit>,
    pub reply: Reply<Fetched>,
}

pub struct Fetched {
    pub high_watermark: Offset,
    pub log_start: Offset,
    pub batches: Vec<Batch>,
    /// To be held until the batches have been sent.
    pub room: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
pub(super) struct Consumers {
    parked: Vec<Fetch>,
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

    pub fn review<W>(&mut self, rules: &Replica<W>, log: &Log, actor: Addr<ReplicaActor>, now: Instant) {
        self.earliest = None;
        if self.watching.drain(..).any(|watcher| !watcher.is_closed()) {
            self.last_seen = Some(now);
        }
        for fetch in std::mem::take(&mut self.parked) {
            self.admit(fetch, rules, log, actor.clone(), now);
        }
    }

    pub fn look<W>(&mut self, rules: &Replica<W>, place: Place, now: Instant) -> Result<Looked, Refusal> {
        self.last_seen = Some(now);
        let has_records = !rules.readable(place.believed, place.offset, place.last_epoch)?.is_empty();
        let (watcher, changed) = oneshot::channel();
        if !has_records {
            if self.watching.len() == self.watching.capacity() {
                self.watching.retain(|watcher| !watcher.is_closed());
            }
            self.watching.push(watcher);
        }
        let (high_watermark, log_start) = (rules.high_watermark(), rules.log_metadata().start);
        let (is_leader, max_batch_bytes) = (rules.is_leader(), rules.assignment().policy.max_batch_bytes);
        Ok(Looked { high_watermark, log_start, has_records, is_leader, max_batch_bytes, changed })
    }

    pub fn admit<W>(
        &mut self,
        mut fetch: Fetch,
        rules: &Replica<W>,
        log: &Log,
        actor: Addr<ReplicaActor>,
        now: Instant,
    ) {
        self.last_seen = Some(now);
        let taken = fetch.taken.take();
        let offsets = match rules.readable(fetch.place.believed, fetch.place.offset, fetch.place.last_epoch) {
            Ok(offsets) => offsets,
            Err(refusal) => return (fetch.reply)(Err(refusal)),
        };
        let (high_watermark, log_start) = (rules.high_watermark(), rules.log_metadata().start);
        let fetched = move |batches, room| Fetched { high_watermark, log_start, batches, room };
        if offsets.is_empty() {
            if now >= fetch.deadline || self.parked.len() >= MAX_PARKED {
                return (fetch.reply)(Ok(fetched(Vec::new(), None)));
            }
            self.earliest = Some(self.earliest.map_or(fetch.deadline, |earliest| earliest.min(fetch.deadline)));
            return self.parked.push(fetch);
        }
        if taken.is_some() {
            let reading = log.read(offsets, fetch.max_bytes);
            spawn_local(
                async move { (fetch.reply)(reading.await.map(|batches| fetched(batches, taken)).map_err(refusal)) },
            );
        } else if let Some(batches) = log.read_cached(offsets, fetch.max_bytes)
            && let Some(room) = fetch.room.try_take(&batches)
        {
            (fetch.reply)(Ok(fetched(batches, Some(room))));
        } else {
            spawn_local(async move {
                fetch.taken = fetch.room.clone().take(fetch.max_bytes).await;
                if fetch.taken.is_some() {
                    actor.do_send(Input::Fetch(fetch));
                }
            });
        }
    }
}

pub(super) fn find_offset<W>(
    rules: &Replica<W>,
    log: &Log,
    believed: Option<LeaderEpoch>,
    query: OffsetQuery,
    reply: Reply<FoundOffset>,
) {
    let at = |offset| FoundOffset { offset, timestamp: None, epoch: rules.log_metadata().epochs.at(offset) };
    let latest = rules.latest(believed).map(at);
    match (query, rules.earliest(believed).map(at)) {
        (OffsetQuery::Earliest, earliest) | (_, earliest @ Err(_)) => reply(earliest),
        (OffsetQuery::Latest, _) => reply(latest),
        (OffsetQuery::EndOfEpoch(epoch), _) => reply(rules.end_of_epoch(believed, epoch).map(|found| FoundOffset {
            offset: found.map_or(rules.log_metadata().end, |found| found.end),
            timestamp: None,
            epoch: found.map(|found| found.epoch),
        })),
        // The greatest may be among the records that a new leader does not yet know to be committed.
        (OffsetQuery::MaxTime, _) if latest.is_err() => reply(latest),
        (OffsetQuery::Time(_) | OffsetQuery::MaxTime, _) => {
            let (log, limit) = (log.clone(), rules.high_watermark());
            spawn_local(async move {
                let found = match query {
                    OffsetQuery::Time(time) => log.find_time(time, limit).await,
                    _ => log.find_max_time(limit).await,
                };
                let record =
                    |(offset, time, epoch)| Ok(FoundOffset { offset, timestamp: Some(time), epoch: Some(epoch) });
                reply(found.map_err(refusal).and_then(|found| found.map_or(latest, record)));
            });
        }
    }
}

/// Reads from the files and never the cache, because it is the files that are in question.
pub(super) async fn checksum(log: Log, GetChecksum { from, until, sum, .. }: GetChecksum, reply: Reply<Checksum>) {
    let summed = |batches: Vec<Batch>| Checksum {
        next: batches.last().map_or(from, |last| last.header.end_offset()),
        bytes: batches.iter().map(|batch| batch.bytes.len() as u32).sum(),
        sum: batches.iter().fold(sum, |sum, batch| abreast_record::crc32c_append(sum, &batch.bytes)),
    };
    reply(log.read_stored(from..until, CHECKSUM_STEP).await.map(summed).map_err(refusal));
}
