//! Fetch: reading many partitions within one size limit, and waiting until any of them has records.
//!
//! A client without a fetch session names all its partitions in every request. The connection then remembers which
//! partitions had no records, and does not probe their replicas again until a replica signals a change.
//!
//! Compaction leaves batches with no records, which several common clients cannot read past. A response leaves them out,
//! so that the client sees a gap in the offsets, as it does with Kafka.

use std::task::Poll;

use abreast_net::consuming::nearest_replica;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, NodeId, Offset, PartitionId};
use abreast_storage::Batch;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{OptionFuture, join_all};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::{Instant, sleep_until};

use super::connection::Connection;
use super::convert;
use super::fetch_order::FetchOrder;
use super::fetch_response::{self, LogBounds, PartitionKey, PartitionResponse, TopicKey};
use super::fetch_session::{FetchSession, SessionPartitionCount};
use super::memory::UNTRACKED_BYTES;
use super::requests::{Fetch, FetchPartition, Header};
use crate::broker::limit_wait;
use crate::metadata::{Image, QuotaKind};
use crate::replica::{
    FetchPosition, FetchRequest, Fetched, OffsetQuery, Probe, ReplyFuture, SendBudget, inspect_records,
};
use crate::replication::IsolationLevel;

/// The limit on the records in one response, whatever the client allows. Only a single larger batch may exceed it.
const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// A fetch that would wait longer for its quota is answered with no records, so that the client does not time out.
const MAX_QUOTA_WAIT: std::time::Duration = std::time::Duration::from_secs(1);
/// A response takes at most the free memory divided by this number, so responses shrink as memory runs short.
const FREE_MEMORY_DIVISOR: usize = 8;
/// The least that is read at a time while batches with no records are skipped.
const MIN_SKIPPING_BYTES: usize = 64 << 10;
/// A session is closed when more of its partitions have errors, because each response would have to repeat them all.
const MAX_SESSION_ERRORS: usize = 1000;
/// Some clients of older versions cannot take a response whose only batch is empty. kafka-python 2.0.2 (version 4) fails,
/// and kafka-go 0.4 (version 10) can go back to offset 1.
const FIRST_VERSION_WITH_EMPTY_BATCH: i16 = 11;
const FIRST_VERSION_WITH_FOLLOWER_READS: i16 = 11;
const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 13;

/// What a connection remembers from one Fetch request to the next.
#[derive(Default)]
pub(super) struct FetchCache {
    /// The partitions that had no records in the last fetch.
    idle: FxHashMap<PartitionId, (FetchPosition, Probe)>,
    /// The partitions of which the last fetch skipped empty batches, and could send no record. The client asks for the
    /// same offset again, and the read goes on after those batches.
    skipped: FxHashMap<PartitionId, (Offset, FetchPosition)>,
    order: FetchOrder,
    /// `None` also while a request uses the session.
    session: Option<FetchSession>,
    session_partitions: SessionPartitionCount,
}

impl FetchCache {
    pub fn new(session_partitions: SessionPartitionCount) -> FetchCache {
        FetchCache { session_partitions, ..FetchCache::default() }
    }
}

/// The progress of one partition within a Fetch request.
struct PartitionFetch {
    id: PartitionId,
    /// The offset that the client asked for.
    first_offset: Offset,
    /// After the batches that have been added to the response or skipped.
    position: FetchPosition,
    bytes_left: usize,
    /// The partition had records at some time during this request.
    had_records: bool,
    /// The replica's last probe, or `None` if the replica has to be probed again.
    probe: Option<Probe>,
    /// Nothing more will be added to the partition's response.
    is_done: bool,
    /// The position of the partition's response in [`PendingFetch::responses`].
    slot: usize,
}

/// One Fetch request while its response is collected.
///
/// After `add`, the caller repeats `probe`, `read` and `wait_for_change` until the response is large enough or is due.
struct PendingFetch<'a> {
    connection: &'a Connection,
    request: &'a Fetch,
    version: i16,
    /// The partitions of the request that passed the checks in `add`.
    partitions: Vec<PartitionFetch>,
    /// One response for each partition, in the order in which the partitions were added.
    responses: Vec<(PartitionKey, PartitionResponse)>,
    seen: FxHashSet<PartitionId>,
    /// The size of all batches in `responses`.
    bytes: usize,
    /// The response should be sent without waiting for `min_bytes`: it has an error or a redirect, or it is full.
    is_urgent: bool,
    /// Records did not fit because of a limit of this node, although the client allowed them.
    is_cut_by_node: bool,
    /// The client's quota has not yet paid for its earlier fetches, so the response gets no records.
    is_over_quota: bool,
}

/// What one round of reads has found.
#[derive(PartialEq, Eq)]
enum ReadOutcome {
    Done,
    /// Some partition has so far given only batches with no records, and the response has space for its next batches.
    SkippedBatches,
}

impl Connection {
    pub(super) async fn fetch(&self, header: &Header, request: Fetch, holds_memory: bool) -> Vec<Bytes> {
        let paid = tokio::time::timeout(MAX_QUOTA_WAIT, self.session.wait_for_quota(QuotaKind::FetchedBytes)).await;
        let session = {
            let FetchCache { session, session_partitions, .. } = &mut *self.fetch_cache.borrow_mut();
            FetchSession::for_request(
                session,
                &request,
                header.version >= FIRST_VERSION_WITH_TOPIC_IDS,
                session_partitions,
            )
        };
        let mut session = match session {
            Ok(session) => session,
            Err(code) => return fetch_response::encode_error(header, code),
        };
        let deadline = Instant::now() + limit_wait(convert::duration(request.max_wait_ms));
        let mut pending = PendingFetch::new(self, &request, header.version, session.as_mut());
        pending.is_over_quota = paid.is_err();
        loop {
            pending.probe().await;
            if pending.read(holds_memory).await == ReadOutcome::SkippedBatches {
                continue;
            }
            let is_enough = pending.bytes >= convert::non_negative(request.min_bytes) as usize;
            let is_done = pending.partitions.iter().all(|partition| partition.is_done);
            if is_enough || pending.is_urgent || (is_done && !session.as_ref().is_some_and(FetchSession::has_parked)) {
                break;
            }
            let holds_memory = holds_memory || pending.bytes > UNTRACKED_BYTES;
            tokio::select! {
                biased;
                () = sleep_until(deadline) => break,
                () = self.memory.wait_for_shortage(), if holds_memory => break,
                Some((topic, requested)) = OptionFuture::from(session.as_mut().map(FetchSession::woken)) => {
                    pending.add(&self.session.image(), &topic, [requested]);
                    // Partitions often change together, and each round looks at all that have been added.
                    while let Some((topic, requested)) = session.as_mut().and_then(|session| session.woken().now_or_never()) {
                        pending.add(&self.session.image(), &topic, [requested]);
                    }
                }
                () = pending.wait_for_change() => {}
            }
        }
        pending.finish();
        self.session.charge_bytes(QuotaKind::FetchedBytes, pending.bytes);
        let throttle_time = self.session.throttle_time(QuotaKind::FetchedBytes);
        let responses = pending.into_responses(session.as_mut());
        let errors = responses.iter().filter(|(_, response)| response.error_code != 0).count();
        let session =
            session.filter(|session| errors <= MAX_SESSION_ERRORS && (request.is_full() || !session.is_empty()));
        let session_id = session.as_ref().map_or(0, |session| session.id);
        if session.is_some() {
            self.fetch_cache.borrow_mut().session = session;
        }
        fetch_response::encode(
            header,
            throttle_time,
            session_id,
            convert::isolation(request.isolation_level),
            responses,
        )
    }
}

/// The follower that a client in `rack` should read from instead of the leader, if there is one.
fn preferred_read_replica(image: &Image, id: PartitionId, probe: &Probe, rack: &str) -> Option<NodeId> {
    let state = image.partition(id).filter(|_| !rack.is_empty())?;
    let is_in_rack = |node| image.nodes.get(&node).is_some_and(|node| node.rack.as_deref() == Some(rack));
    let is_suitable = |node| is_in_rack(node) && !probe.followers_starting_later.contains(&node);
    nearest_replica(state.leader, &state.isr, is_suitable).filter(|&node| Some(node) != state.leader)
}

/// Whether the batch has a record at or after `offset`. Compaction may have removed its last records, or all of them.
async fn has_record_from(batch: &Batch, offset: Offset) -> bool {
    let header = &batch.header;
    if header.record_count == 0 || header.record_count == header.span || offset <= header.base_offset {
        return header.record_count > 0;
    }
    let has_record =
        move |records: abreast_record::Records| records.entries().flatten().any(|record| record.offset >= offset);
    inspect_records(batch.bytes.clone(), has_record).await.unwrap_or(true)
}

impl<'a> PendingFetch<'a> {
    /// Starts with the partitions of the request, or with the active partitions of its session.
    fn new(
        connection: &'a Connection,
        request: &'a Fetch,
        version: i16,
        session: Option<&mut FetchSession>,
    ) -> PendingFetch<'a> {
        let mut pending = PendingFetch {
            connection,
            request,
            version,
            partitions: Vec::new(),
            responses: Vec::new(),
            seen: FxHashSet::default(),
            bytes: 0,
            is_urgent: false,
            is_cut_by_node: false,
            is_over_quota: false,
        };
        // A follower that has lost the controller stops serving, and its replicas do not signal that change. So the
        // remembered probes are used only while there is a controller.
        let has_controller = connection.session.broker().active_controller().is_some();
        if !has_controller {
            connection.fetch_cache.borrow_mut().idle.clear();
        }
        let image = connection.session.image();
        if let Some(session) = session {
            if !has_controller {
                session.wake_all();
            }
            session.active().for_each(|(topic, requested)| pending.add(&image, topic, [requested]));
        } else {
            for topic in &request.topics {
                pending.add(&image, &TopicKey::of(topic), topic.partitions.iter().copied());
            }
        }
        let mut cache = connection.fetch_cache.borrow_mut();
        cache.idle.clear();
        cache.skipped.clear();
        pending
    }

    /// Adds partitions of one topic. A partition that fails the checks only gets its error.
    fn add(&mut self, image: &Image, key: &TopicKey, partitions: impl IntoIterator<Item = FetchPartition>) {
        let topic = match self.version {
            FIRST_VERSION_WITH_TOPIC_IDS.. => self.connection.topic_with_id(image, key.id),
            _ => self.connection.topic(image, &key.name),
        };
        for requested in partitions {
            let id = topic.clone().and_then(|topic| convert::partition_in(topic, requested.index));
            let error_code = convert::error_code(&id.and_then(|id| self.admit(id, requested)));
            self.is_urgent |= error_code != 0;
            self.responses.push((
                (key.clone(), requested.index),
                PartitionResponse { error_code, ..PartitionResponse::default() },
            ));
        }
    }

    fn admit(&mut self, id: PartitionId, requested: FetchPartition) -> Result<(), Refusal> {
        let offset = u64::try_from(requested.fetch_offset).or(Err(Refusal::new(ErrorCode::OffsetOutOfRange, "")))?;
        if !self.seen.insert(id) {
            return Err(convert::invalid_request(""));
        }
        let mut cache = self.connection.fetch_cache.borrow_mut();
        let isolation = convert::isolation(self.request.isolation_level);
        let current_leader_epoch = convert::epoch(requested.current_leader_epoch);
        let last_epoch = convert::epoch(requested.last_fetched_epoch);
        let first_offset = Offset(offset);
        let position = match cache.skipped.remove(&id) {
            Some((asked, reached)) if asked == first_offset => {
                FetchPosition { current_leader_epoch, isolation, ..reached }
            }
            _ => FetchPosition { current_leader_epoch, offset: first_offset, last_epoch, isolation },
        };
        self.partitions.push(PartitionFetch {
            id,
            first_offset,
            position,
            bytes_left: convert::non_negative(requested.partition_max_bytes) as usize,
            had_records: false,
            probe: cache.idle.remove(&id).filter(|(old, _)| *old == position).map(|(_, probe)| probe),
            is_done: false,
            slot: self.responses.len(),
        });
        Ok(())
    }

    /// Keeps the probes of the partitions that have nothing to read. In a session, the response leaves out what the
    /// client already knows.
    fn into_responses(mut self, session: Option<&mut FetchSession>) -> Vec<(PartitionKey, PartitionResponse)> {
        let idle = self.partitions.into_iter().filter_map(|mut partition| {
            partition.probe.take().filter(|probe| !probe.has_records).map(|probe| (partition, probe))
        });
        let Some(session) = session else {
            let idle = idle.map(|(partition, probe)| (partition.id, (partition.position, probe)));
            self.connection.fetch_cache.borrow_mut().idle.extend(idle);
            return self.responses;
        };
        let mut idle = idle.peekable();
        let mut slots = 0..;
        self.responses.retain(|(key, response)| {
            let slot = slots.next();
            let probe = idle.next_if(|(partition, _)| Some(partition.slot) == slot).map(|(_, probe)| probe);
            session.record(key, response, probe) || self.request.is_full()
        });
        self.responses
    }

    /// Probes each replica that has no valid probe, to learn whether it has records.
    async fn probe(&mut self) {
        let session = &self.connection.session;
        let mut probes = Vec::new();
        for (index, partition) in self.partitions.iter_mut().enumerate().filter(|(_, partition)| !partition.is_done) {
            partition.probe.take_if(|probe| probe.changed.try_recv() != Err(TryRecvError::Empty));
            probes.push((index, partition.probe.is_none().then(|| session.probe(partition.id, partition.position))));
        }
        let image = session.image();
        for (index, reply) in probes {
            if let Some(reply) = reply {
                match reply.await {
                    Ok(probe) => self.partitions[index].probe = Some(probe),
                    Err(refusal) => self.fail(index, refusal).await,
                }
            }
            let partition = &mut self.partitions[index];
            let Some(probe) = &partition.probe else { continue };
            let response = &mut self.responses[partition.slot].1;
            response.bounds = Some(LogBounds {
                log_start: probe.log_start,
                high_watermark: probe.high_watermark,
                stable_end: probe.stable_end,
            });
            if probe.is_leader && response.batches.is_empty() {
                response.preferred_read_replica = session
                    .broker()
                    .active_controller()
                    .and_then(|_| preferred_read_replica(&image, partition.id, probe, &self.request.rack_id));
                partition.is_done = response.preferred_read_replica.is_some();
                self.is_urgent |= partition.is_done;
            } else if !probe.is_leader && self.version < FIRST_VERSION_WITH_FOLLOWER_READS {
                self.fail(index, Refusal::new(ErrorCode::NotLeaderOrFollower, "")).await;
            }
        }
    }

    /// Ends the fetch of one partition after a refusal, and fills in its response.
    async fn fail(&mut self, index: usize, refusal: Refusal) {
        let session = &self.connection.session;
        let partition = &mut self.partitions[index];
        partition.probe = None;
        partition.is_done = true;
        self.is_urgent = true;
        let response = &mut self.responses[partition.slot].1;
        if !response.batches.is_empty() || refusal.code() == ErrorCode::OffsetNotAvailable {
            // No error is sent now. If the problem lasts, the client's next fetch meets it again.
            return;
        }
        if let (ErrorCode::LogTruncated, Some(last_epoch)) = (refusal.code(), partition.position.last_epoch) {
            let epoch = partition.position.current_leader_epoch;
            let find = |(query, isolation)| session.find_offset(partition.id, epoch, query, isolation);
            let queries = [
                (OffsetQuery::EndOfEpoch(last_epoch), IsolationLevel::ReadUncommitted),
                (OffsetQuery::Earliest, IsolationLevel::ReadUncommitted),
                (OffsetQuery::Latest, IsolationLevel::ReadUncommitted),
                (OffsetQuery::Latest, IsolationLevel::ReadCommitted),
            ];
            if let [Ok(epoch_end), Ok(start), Ok(end), Ok(stable)] = &join_all(queries.map(find)).await[..] {
                response.diverging_epoch = Some((epoch_end.epoch.unwrap_or(LeaderEpoch(0)), epoch_end.offset));
                let stable_end = stable.offset.min(end.offset);
                response.bounds = Some(LogBounds { log_start: start.offset, high_watermark: end.offset, stable_end });
                return;
            }
        }
        let image = session.image();
        let leader = convert::leader_hint(&image, &self.connection.listener.config, partition.id, &refusal);
        *response =
            PartitionResponse { error_code: convert::refusal_code(&refusal), leader, ..PartitionResponse::default() };
    }

    /// Reads the partitions that have records. As many reads run at a time as are sure to fit in the response.
    async fn read(&mut self, holds_memory: bool) -> ReadOutcome {
        let Connection { session, memory, response_memory, fetch_cache, .. } = self.connection;
        let has_records = |partition: &PartitionFetch| {
            !partition.is_done && partition.probe.as_ref().is_some_and(|probe| probe.has_records)
        };
        let mut ready: Vec<usize> =
            (0..self.partitions.len()).filter(|&index| has_records(&self.partitions[index])).collect();
        if ready.is_empty() {
            return ReadOutcome::Done;
        }
        ready.iter().for_each(|&index| self.partitions[index].had_records = true);
        if self.is_over_quota {
            self.is_urgent = true;
            return ReadOutcome::Done;
        }
        fetch_cache.borrow().order.sort(&mut ready, |&index| self.partitions[index].id);
        let allowed = convert::non_negative(self.request.max_bytes) as usize;
        let limit = allowed
            .min(MAX_RESPONSE_BYTES)
            .min(session.max_fetch_bytes())
            .min((self.bytes + memory.free() / FREE_MEMORY_DIVISOR).max(UNTRACKED_BYTES));
        // The first batch is sent whatever its size, so there must be memory for it. A connection that already holds
        // memory must not wait for more.
        let needed = limit.max(self.max_batch_bytes(ready[0]));
        if self.bytes == 0 && !holds_memory {
            memory.empty_reservation().grow(needed).await;
        }
        response_memory.borrow_mut().set(needed);
        let mut ready = ready.into_iter().peekable();
        let mut has_only_skipped = false;
        while ready.peek().is_some() && (self.bytes == 0 || self.bytes < limit) {
            let mut planned_bytes = self.bytes;
            let mut reads = Vec::new();
            while let Some(index) = ready.next_if(|_| reads.is_empty() || planned_bytes < limit) {
                let PartitionFetch { id, position, bytes_left, .. } = self.partitions[index];
                let min_bytes = if self.has_only_skipped(index) { MIN_SKIPPING_BYTES } else { 0 };
                let max_bytes = bytes_left.min(limit.saturating_sub(planned_bytes)).max(min_bytes);
                planned_bytes += max_bytes.max(1);
                // This response limits its own memory, and has already found that there are records to read.
                let request = FetchRequest {
                    is_urgent: false,
                    position,
                    max_bytes,
                    deadline: Instant::now().into(),
                    budget: SendBudget::default(),
                };
                reads.push((index, ReplyFuture::new(|reply| session.fetch(id, request, reply))));
            }
            for (index, read) in reads {
                match read.await {
                    Ok(fetched) => {
                        let before = self.partitions[index].position.offset;
                        self.add_batches(index, fetched, limit).await;
                        let partition = &self.partitions[index];
                        has_only_skipped |= partition.position.offset > before && self.has_only_skipped(index);
                    }
                    Err(refusal) => self.fail(index, refusal).await,
                }
            }
        }
        self.is_urgent |= ready.peek().is_some();
        self.is_cut_by_node |= ready.peek().is_some() && limit < allowed;
        response_memory.borrow_mut().set(self.bytes);
        let has_space = self.bytes == 0 || self.bytes < limit;
        if has_only_skipped && has_space { ReadOutcome::SkippedBatches } else { ReadOutcome::Done }
    }

    /// Whether batches of the partition have been skipped, and none has been added to the response.
    fn has_only_skipped(&self, index: usize) -> bool {
        let partition = &self.partitions[index];
        partition.position.offset > partition.first_offset && self.responses[partition.slot].1.batches.is_empty()
    }

    /// Completes the responses, and remembers which partitions have to be read first next time.
    ///
    /// If no record is left up to the high watermark, one empty batch moves the client's position there. Otherwise a
    /// client that reads to the end of the log would wait for ever. That batch does not count towards `min_bytes`, so a
    /// client that ignores it still waits between its requests.
    fn finish(&mut self) {
        let mut left_out = Vec::new();
        for index in 0..self.partitions.len() {
            let has_only_skipped = self.has_only_skipped(index);
            let PartitionFetch { id, first_offset, position, had_records, slot, .. } = self.partitions[index];
            let response = &mut self.responses[slot].1;
            let is_at_end =
                response.bounds.as_ref().is_some_and(|bounds| position.offset >= bounds.end(position.isolation));
            if had_records && !is_at_end && response.batches.is_empty() && self.is_cut_by_node {
                left_out.push(id);
            }
            if has_only_skipped && !is_at_end && response.error_code == 0 {
                self.connection.fetch_cache.borrow_mut().skipped.insert(id, (first_offset, position));
            }
            if let Some(epoch) = position.last_epoch
                && has_only_skipped
                && is_at_end
                && self.version >= FIRST_VERSION_WITH_EMPTY_BATCH
            {
                let span = position.offset.past(first_offset).min(i32::MAX as u64);
                response.batches.push(Batch::empty(Offset(position.offset.0 - span), span as u32, epoch, None).bytes);
            }
        }
        self.connection.fetch_cache.borrow_mut().order.record_left_out(left_out.into_iter());
    }

    fn max_batch_bytes(&self, index: usize) -> usize {
        self.partitions[index].probe.as_ref().map_or(0, |probe| probe.max_batch_bytes)
    }

    /// Adds fetched batches to a partition's response, as far as the limits allow.
    async fn add_batches(&mut self, index: usize, fetched: Fetched, limit: usize) {
        let partition = &mut self.partitions[index];
        let response = &mut self.responses[partition.slot].1;
        response.bounds = Some(LogBounds {
            log_start: fetched.log_start,
            high_watermark: fetched.high_watermark,
            stable_end: fetched.stable_end,
        });
        partition.probe = None;
        for batch in fetched.batches {
            if has_record_from(&batch, partition.position.offset).await {
                let len = batch.bytes.len();
                if self.bytes > 0 && (len > partition.bytes_left || self.bytes + len > limit) {
                    let allowed = convert::non_negative(self.request.max_bytes) as usize;
                    self.is_cut_by_node |= len <= partition.bytes_left && self.bytes + len <= allowed;
                    partition.is_done = true;
                    self.is_urgent = true;
                    return;
                }
                self.bytes += len;
                partition.bytes_left = partition.bytes_left.saturating_sub(len);
                let aborted = fetched.aborted.transaction_of(&batch.header);
                response.aborted.extend(aborted.map(|aborted| (aborted.first, aborted.producer)));
                response.batches.push(batch.bytes);
            }
            partition.position.offset = batch.header.end_offset();
            partition.position.last_epoch = Some(batch.header.leader_epoch);
        }
    }

    /// Returns when some partition needs to be probed again.
    async fn wait_for_change(&mut self) {
        std::future::poll_fn(|context| {
            for partition in self.partitions.iter_mut().filter(|partition| !partition.is_done) {
                if partition.probe.as_mut().is_none_or(|probe| probe.changed.poll_unpin(context).is_ready()) {
                    partition.probe = None;
                    return Poll::Ready(());
                }
            }
            Poll::Pending
        })
        .await;
    }
}
