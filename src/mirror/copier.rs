//! Fetches the mirrored partitions that one shard leads, with one task for each broker of the source.
//!
//! A partition that meets any error goes back to waiting. It then begins again from the end of its log, and first checks that
//! the source still has the last batch that was copied.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_record::{LeaderEpoch, Offset, PartitionId};
use abreast_storage::Batch;
use bytes::BytesMut;
use futures_util::future::{join, join_all};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::batches::{Converted, Halt, ProducerIds};
use super::source::{Bound, FetchLimits, Fetched, Source, SourceError, Wanted};
use super::{Selection, edit, read_own_batch};
use crate::broker::Broker;
use crate::controller::MirrorEdit;
use crate::metadata::{Image, Mirror};
use crate::replica::{AppendError, Appended, ReplicaManager, ReplyFuture};
use crate::replication::{CopiedBatches, abort_marker};

const RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_WAIT: Duration = Duration::from_millis(500);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);
/// What one shard fetches at once from all brokers together. As much again may wait for its commit.
const SHARD_FETCH_BYTES: usize = 8 << 20;
/// The least that is asked of one broker, and for one partition.
const MIN_FETCH_BYTES: usize = 1 << 20;
/// Beside live writes, no fetch asks for more than this. The source still sends one whole batch.
const LIVE_FETCH_BYTES: usize = 256 << 10;
/// Beside live writes, a copied byte is paced as this many bytes of other background work. Every replica writes it, and the
/// pace sees only the load of this shard. So a shard copies from 3 to 87 MB/s.
const PACE_WEIGHT: f64 = 24.0;
/// The same trouble is logged at most this often.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// A factor for pauses that is 1 on average. Without it, all shards of all nodes would copy at the same moments.
fn jitter() -> f64 {
    0.5 + fastrand::f64()
}

/// For each partition that this shard copies, the offset below which it has copied and committed all that the source has.
#[derive(Default)]
pub(super) struct Progress(RefCell<HashMap<PartitionId, watch::Sender<Offset>>>);

impl Progress {
    /// The channel closes when this shard no longer copies the partition.
    pub fn watch(&self, id: PartitionId) -> Option<watch::Receiver<Offset>> {
        self.0.borrow().get(&id).map(watch::Sender::subscribe)
    }
}

/// A partition that this shard leads, and is to copy.
#[derive(Clone, PartialEq, Eq)]
struct Led {
    id: PartitionId,
    topic: Arc<str>,
    source_id: [u8; 16],
    leader_epoch: LeaderEpoch,
}

/// All that the metadata says about this shard's copying. The copying starts afresh when this changes.
#[derive(PartialEq)]
struct Plan {
    mirror: Arc<Mirror>,
    partitions: Vec<Led>,
    /// For each partition, its share of the throttle in bytes a second.
    rate: Option<f64>,
}

fn plan(image: &Image, broker: &Broker, shard: usize) -> Option<Plan> {
    let mirror = image.mirror.clone().filter(|mirror| !mirror.is_paused)?;
    let selection = Selection::of_topics(&mirror.options).ok()?;
    let mut partitions = Vec::new();
    let mut total = 0;
    for (id, mirrored) in image.mirrored.iter().filter(|(_, mirrored)| mirrored.is_copying()) {
        let Some(topic) = image.topics.get(id).filter(|topic| selection.has(&topic.name)) else { continue };
        total += topic.partitions.len();
        for (id, state) in topic.all_partitions().filter(|(id, _)| !mirrored.halted.contains_key(&id.index)) {
            if state.leader == Some(broker.node_id()) && broker.shard_of(id) == shard {
                let leader_epoch = state.leader_epoch;
                partitions.push(Led { id, topic: topic.name.clone(), source_id: mirrored.source_id, leader_epoch });
            }
        }
    }
    let rate = mirror.options.throttle.map(|rate| rate.max(1) as f64 / total as f64);
    (!partitions.is_empty()).then_some(Plan { mirror, partitions, rate })
}

/// Runs for the life of the shard.
pub(super) async fn run(broker: Rc<Broker>, replicas: Rc<ReplicaManager>, shard: usize, progress: Rc<Progress>) {
    let mut view = broker.controller().view.clone();
    let mut current = None;
    let mut tasks = JoinSet::new();
    while view.changed().await.is_ok() {
        let image = view.borrow_and_update().image.clone();
        let next = plan(&image, &broker, shard);
        if next == current {
            continue;
        }
        current = next;
        tasks.shutdown().await;
        let mut before = progress.0.take();
        let Some(Plan { mirror, partitions, rate }) = &current else { continue };
        progress.0.replace(partitions.iter().map(|led| (led.id, before.remove(&led.id).unwrap_or_default())).collect());
        match Source::of_mirror(mirror) {
            Ok(source) => {
                let copier = Copier {
                    broker: broker.clone(),
                    replicas: replicas.clone(),
                    progress: progress.clone(),
                    source,
                    rate: *rate,
                    waiting: RefCell::new(partitions.clone()),
                    arrivals: RefCell::default(),
                    last_logged: RefCell::default(),
                    alerted: RefCell::default(),
                };
                tasks.spawn_local(Rc::new(copier).route_partitions());
            }
            Err(error) => tracing::warn!("the mirror cannot reach its source: {error:#}"),
        }
    }
}

/// A partition that is being copied.
struct Active {
    led: Led,
    wanted: Wanted,
    /// The end of the log here, with the batches that are not yet committed.
    end: Offset,
    /// The start of the log here, as far as is known.
    start: Offset,
    /// The offset to fetch next.
    from: Offset,
    /// The batch before `end`, until the first fetch has been compared with it.
    last_copied: Option<Batch>,
    /// Markers for the transactions whose own markers may have expired at the source.
    aborts: Vec<(abreast_record::BatchHeader, BytesMut)>,
    commit: Option<ReplyFuture<Appended, AppendError>>,
}

/// One shard's copying under one [`Plan`]. Its tasks share it.
struct Copier {
    broker: Rc<Broker>,
    replicas: Rc<ReplicaManager>,
    progress: Rc<Progress>,
    source: Source,
    rate: Option<f64>,
    /// The partitions whose leader at the source has to be found.
    waiting: RefCell<Vec<Led>>,
    /// For each broker that has a task, the partitions which that task has yet to take.
    arrivals: RefCell<BTreeMap<String, Vec<(Led, Wanted)>>>,
    last_logged: RefCell<Option<Instant>>,
    /// For each partition, the end of the copy at its last alert about expired records.
    alerted: RefCell<HashMap<PartitionId, Offset>>,
}

impl Copier {
    fn log(&self, trouble: impl std::fmt::Display) {
        let mut last = self.last_logged.borrow_mut();
        if last.is_none_or(|last| last.elapsed() > LOG_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!("the mirror will try again: {trouble:#}");
        }
    }

    fn retry(&self, led: Led) {
        self.waiting.borrow_mut().push(led);
    }

    /// If the controller does not take this, the partition meets the same trouble again.
    async fn halt(&self, led: Led, reason: impl ToString) {
        let _ = edit(&self.broker, MirrorEdit::Halt(led.id, reason.to_string())).await;
        self.retry(led);
    }

    /// Gives each waiting partition to the task of its leader at the source.
    async fn route_partitions(self: Rc<Self>) {
        let mut tasks = JoinSet::new();
        loop {
            while tasks.try_join_next().is_some() {}
            let waiting = self.waiting.take();
            let names: Vec<_> = waiting.iter().map(|led| &*led.topic).collect::<BTreeSet<_>>().into_iter().collect();
            let metadata = if names.is_empty() {
                None
            } else {
                self.source.metadata(Some(&names)).await.inspect_err(|error| self.log(error)).ok()
            };
            for led in waiting {
                let topic = metadata.as_ref().and_then(|metadata| metadata.topics.get(&*led.topic));
                if topic.is_some_and(|topic| topic.id != led.source_id && led.source_id != [0; 16]) {
                    self.halt(
                        led,
                        "the source's topic was deleted and created again; to copy the new one, delete the topic here",
                    )
                    .await;
                } else if let Some((leader, wanted)) = topic.and_then(|topic| topic.route(led.id.index)) {
                    let start_task = || {
                        tasks.spawn_local(self.clone().copy_from(leader.to_owned()));
                        Vec::new()
                    };
                    self.arrivals.borrow_mut().entry(leader.into()).or_insert_with(start_task).push((led, wanted));
                } else {
                    self.retry(led);
                }
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// Ends when no partition is left for this broker.
    async fn copy_from(self: Rc<Self>, leader: String) {
        let mut active = Vec::new();
        loop {
            let arrived = self.arrivals.borrow_mut().get_mut(&leader).map(std::mem::take).unwrap_or_default();
            if !arrived.is_empty() {
                active.extend(self.begin(&leader, arrived).await);
            } else if active.is_empty() {
                return drop(self.arrivals.borrow_mut().remove(&leader));
            }
            if !active.is_empty() {
                active = self.copy_once(&leader, active).await;
            }
        }
    }

    async fn begin(&self, leader: &str, arrived: Vec<(Led, Wanted)>) -> Vec<Active> {
        let (led, wanted): (Vec<_>, Vec<_>) = arrived.into_iter().unzip();
        // The log here is read first. So the source's end can be below it only if the source has lost records.
        let own = join_all(led.iter().zip(&wanted).map(|(led, wanted)| self.read_own_end(led, wanted))).await;
        let ask = async |bound| {
            self.source.bounds(leader, &wanted, bound).await.inspect_err(|error| self.log(error)).unwrap_or_default()
        };
        let (starts, ends) = (ask(Bound::Start).await, ask(Bound::HighWatermark).await);
        let mut active = Vec::new();
        for (position, (led, own)) in led.into_iter().zip(own).enumerate() {
            let (Some(mut partition), Some(&Ok(start)), Some(&Ok(end))) =
                (own, starts.get(position), ends.get(position))
            else {
                self.retry(led);
                continue;
            };
            if end < partition.end {
                self.halt(led, Halt::Diverged(partition.end)).await;
                continue;
            }
            if start > partition.end && partition.end > Offset(0) {
                self.skip_expired(&mut partition, start).await;
            }
            partition.from = start.max(Offset(partition.end.0.saturating_sub(1)));
            active.push(partition);
        }
        active
    }

    /// `None` unless this replica leads, and has committed all of its log.
    async fn read_own_end(&self, led: &Led, wanted: &Wanted) -> Option<Active> {
        let replica = self.replicas.replica(led.id)?;
        let status = ReplyFuture::new(|reply| replica.status(reply))
            .await
            .ok()
            .filter(|status| status.high_watermark == status.end)?;
        let mut last_copied = None;
        if status.end > status.start {
            let last = read_own_batch(&self.replicas, led.id, Offset(status.end.0 - 1)).await?;
            last_copied = Some(last).filter(|batch| batch.header.record_count > 0);
        }
        let (start, end) = (status.start, status.end);
        Some(Active {
            led: led.clone(),
            wanted: wanted.clone(),
            end,
            start,
            from: end,
            last_copied,
            aborts: Vec::new(),
            commit: None,
        })
    }

    /// Reports the records that the source has deleted before they were copied. Their markers may be among them, so the open
    /// transactions are aborted at those offsets. The log's start will soon be past all of this.
    async fn skip_expired(&self, partition: &mut Active, source_start: Offset) {
        let Some(replica) = self.replicas.replica(partition.led.id) else { return };
        let open = ReplyFuture::new(|reply| replica.status(reply))
            .await
            .map(|status| status.open_transactions)
            .unwrap_or_default();
        partition.aborts = open.into_iter().map(|producer| abort_marker(producer.id, producer.epoch, -1)).collect();
        if self.alerted.borrow_mut().insert(partition.led.id, partition.end) == Some(partition.end) {
            return;
        }
        let text = format!(
            "the source has deleted the offsets from {} up to {source_start} before they were copied",
            partition.end
        );
        let _ = edit(&self.broker, MirrorEdit::Alert(partition.led.id, text)).await;
    }

    fn limits(&self, partitions: usize) -> FetchLimits {
        let by_memory = match self.replicas.mirror_scheduler.has_live_writes() {
            true => LIVE_FETCH_BYTES,
            false => (SHARD_FETCH_BYTES / self.arrivals.borrow().len().max(1)).max(MIN_FETCH_BYTES),
        };
        let max_bytes = self.rate.map_or(by_memory, |rate| by_memory.min((rate * partitions as f64) as usize)).max(1);
        FetchLimits {
            max_bytes,
            max_partition_bytes: (max_bytes / partitions).max(MIN_FETCH_BYTES),
            max_wait: MAX_WAIT,
        }
    }

    /// Waits for the commit of the partition's last batches. Returns false if they have not been committed.
    async fn await_commit(&self, partition: &mut Active) -> bool {
        if let Some(commit) = partition.commit.take() {
            let Ok(appended) = commit.await.inspect_err(|error| self.log(&error.refusal)) else { return false };
            partition.start = appended.log_start;
            self.progress.0.borrow().get(&partition.led.id).map(|copied| copied.send_replace(partition.end));
        }
        true
    }

    /// Fetches while the last batches are being committed, and appends what has come. Returns the partitions that go on.
    async fn copy_once(&self, leader: &str, mut active: Vec<Active>) -> Vec<Active> {
        let began = Instant::now();
        let wanted: Vec<_> = active.iter().map(|partition| (partition.wanted.clone(), partition.from)).collect();
        let fetching = self.source.fetch(leader, &wanted, self.limits(wanted.len()));
        let (fetched, committed) =
            join(fetching, join_all(active.iter_mut().map(|partition| self.await_commit(partition)))).await;
        let fetched = fetched.inspect_err(|error| self.log(error)).unwrap_or_default();
        let bytes: usize = fetched.iter().flatten().map(|fetched| fetched.batches.len()).sum();
        let is_throttled_by_source = fetched.iter().all(|fetched| matches!(fetched, Err(SourceError::NO_ANSWER)));
        self.broker.shared.metrics.mirror_bytes.inc_by(bytes as u64);
        self.replicas.mirror_scheduler.pace_weighted(bytes, PACE_WEIGHT * jitter()).await;
        self.replicas.wait_for_write_capacity().await;

        // The partitions that got nothing go first in the next fetch.
        let (mut unserved, mut served) = (Vec::new(), Vec::new());
        let mut fetched = fetched.into_iter();
        let mut has_advanced = false;
        for (mut partition, is_committed) in active.into_iter().zip(committed) {
            let from = partition.from;
            match fetched.next().filter(|_| is_committed) {
                Some(Ok(fetched)) => {
                    let next = if fetched.batches.is_empty() { &mut unserved } else { &mut served };
                    match self.append(&mut partition, fetched, bytes) {
                        Ok(()) => {
                            has_advanced |= partition.from > from;
                            next.push(partition);
                        }
                        Err(halt) => self.halt(partition.led, halt).await,
                    }
                }
                Some(Err(SourceError::NO_ANSWER)) => unserved.push(partition),
                Some(Err(error)) => {
                    self.log(format_args!("for {}-{}, {error}", partition.led.topic, partition.led.id.index));
                    self.retry(partition.led);
                }
                None => self.retry(partition.led),
            }
        }
        let by_throttle =
            self.rate.map_or(0.0, |rate| (jitter() * bytes as f64 / (rate * wanted.len() as f64)).min(3600.0));
        let is_in_vain = is_throttled_by_source || bytes > 0 && !has_advanced;
        let pause = Duration::from_secs_f64(by_throttle).max(if is_in_vain { RETRY_DELAY } else { Duration::ZERO });
        if let Some(rest) = pause.checked_sub(began.elapsed()) {
            sleep(rest).await;
        }
        unserved.append(&mut served);
        unserved
    }

    /// `response_bytes` is the length of the batches of all partitions in the response.
    fn append(&self, partition: &mut Active, fetched: Fetched, response_bytes: usize) -> Result<(), Halt> {
        let Fetched { log_start, stable_end, mut batches, .. } = fetched;
        // A batch in the tail cache keeps its whole response in memory.
        if batches.len() < response_bytes / 4 {
            batches = BytesMut::from(&batches[..]);
        }
        let has_batches = !batches.is_empty();
        let mut converted = Converted::starting_at(partition.end);
        if has_batches || log_start == stable_end {
            converted.aborts = std::mem::take(&mut partition.aborts);
            converted.add(
                batches,
                stable_end,
                partition.last_copied.as_ref(),
                ProducerIds(self.broker.cluster_id()),
            )?;
        }
        // An empty log that starts above 0 has no batch to show that.
        if log_start == stable_end {
            converted.fill(log_start)?;
        }
        let from = std::mem::replace(&mut partition.end, converted.end);
        let is_first = has_batches && partition.from < from;
        if has_batches {
            partition.last_copied = None;
        }
        if has_batches || !converted.batches.is_empty() {
            partition.from = partition.from.max(partition.end);
        }
        if is_first || !converted.batches.is_empty() || log_start.min(from) > partition.start {
            let leader_epoch = partition.led.leader_epoch;
            let deadline = Instant::now() + COMMIT_TIMEOUT;
            let copied =
                CopiedBatches { leader_epoch, from, batches: converted.batches, source_start: log_start, deadline };
            let (commit, reply) = ReplyFuture::with_reply();
            partition.commit = Some(commit);
            if let Some(replica) = self.replicas.replica(partition.led.id) {
                replica.copy(copied, reply);
            }
        }
        Ok(())
    }
}
