//! Fetch: reading many partitions within one limit, and waiting for any of them.
//!
//! There are no fetch sessions, so a client names all its partitions every time. The connection remembers which had
//! nothing, and leaves their replicas alone until they say that something has changed.

use std::task::Poll;

use abreast_net::consuming::nearest_replica;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, NodeId, Offset, PartitionId};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::{Instant, sleep_until};

use super::connection::Connection;
use super::convert;
use super::fetch_response::{self, Answer};
use super::memory::UNCOUNTED;
use super::requests::{Fetch, FetchPartition, FetchTopic, Header};
use crate::broker::limit_wait;
use crate::metadata::Image;
use crate::replica::{FetchPosition, FetchRequest, OffsetQuery, Probe, ReplyFuture, SendBudget};

/// The most in one response, whatever the client allows, unless a single batch is larger.
const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// A response takes at most one part in this many of the memory that is free, so they shrink as it runs short.
const SHARE: usize = 8;
const FIRST_WITH_FOLLOWERS: i16 = 11;
const FIRST_WITH_TOPIC_IDS: i16 = 13;

#[derive(Default)]
pub(super) struct Watches {
    /// The partitions of the last fetch that had nothing.
    idle: FxHashMap<PartitionId, (FetchPosition, Probe)>,
    /// Where reading begins when not all that was allowed can be sent, so that no partition starves.
    turn: usize,
}

struct Reading {
    id: PartitionId,
    position: FetchPosition,
    bytes_left: usize,
    /// While it is fresh.
    probe: Option<Probe>,
    /// Nothing more will be added to its answer.
    is_done: bool,
    /// Which topic and partition of the request it is.
    at: (usize, usize),
}

struct Gathering<'a> {
    connection: &'a Connection,
    request: &'a Fetch,
    version: i16,
    readings: Vec<Reading>,
    answers: Vec<Vec<Answer>>,
    bytes: usize,
    /// Something has been found that the client should hear without waiting.
    is_urgent: bool,
}

impl Connection {
    pub(super) async fn fetch(&self, header: &Header, request: Fetch, holds_memory: bool) -> Vec<Bytes> {
        // An epoch above 0 continues a session, and no client was ever given one.
        if request.session_epoch > 0 {
            return fetch_response::refusal(header, ErrorCode::FetchSessionIdNotFound);
        }
        let deadline = Instant::now() + limit_wait(convert::duration(request.max_wait));
        let mut gathering = Gathering::begin(self, &request, header.version);
        loop {
            gathering.look().await;
            gathering.read(holds_memory).await;
            let is_enough = gathering.bytes >= convert::non_negative(request.min_bytes) as usize;
            if is_enough || gathering.is_urgent || gathering.readings.iter().all(|reading| reading.is_done) {
                break;
            }
            let holds_memory = holds_memory || gathering.bytes > UNCOUNTED;
            tokio::select! {
                biased;
                () = sleep_until(deadline) => break,
                () = self.memory.shortage(), if holds_memory => break,
                () = gathering.change() => {}
            }
        }
        let idle = gathering.readings.into_iter().filter_map(|it| Some((it.id, (it.position, it.probe?))));
        self.watches.borrow_mut().idle.extend(idle.filter(|(_, (_, probe))| !probe.has_records));
        fetch_response::encode(header, &request, gathering.answers)
    }
}

/// The follower that a client in `rack` should read from instead of the leader, if there is one.
fn nearer_replica(image: &Image, id: PartitionId, rack: &str) -> Option<NodeId> {
    let state = image.partition(id).filter(|_| !rack.is_empty())?;
    let is_in_rack = |node| image.nodes.get(&node).is_some_and(|node| node.rack.as_deref() == Some(rack));
    nearest_replica(state.leader, &state.isr, is_in_rack).filter(|&node| Some(node) != state.leader)
}

impl<'a> Gathering<'a> {
    fn begin(connection: &'a Connection, request: &'a Fetch, version: i16) -> Gathering<'a> {
        let (image, mut watches) = (connection.session.image(), connection.watches.borrow_mut());
        // A follower that has lost the controller stops serving, and its replicas do not announce that.
        let has_controller = connection.session.broker().active_controller().is_some();
        let (mut readings, mut answers, mut named) = (Vec::new(), Vec::new(), FxHashSet::default());
        for FetchTopic { name, id, partitions } in &request.topics {
            let topic = match version {
                FIRST_WITH_TOPIC_IDS.. => connection.topic_with_id(&image, *id),
                _ => connection.topic(&image, name),
            };
            let mut admit = |at, asked: &FetchPartition| {
                let id = convert::partition_in(topic.clone()?, asked.index)?;
                let offset = u64::try_from(asked.offset).or(Err(Refusal::new(ErrorCode::OffsetOutOfRange, "")))?;
                if !named.insert(id) {
                    return Err(convert::invalid(""));
                }
                let (current_leader_epoch, last_epoch) =
                    (convert::epoch(asked.leader_epoch), convert::epoch(asked.last_epoch));
                let position = FetchPosition { current_leader_epoch, offset: Offset(offset), last_epoch };
                let probe = watches
                    .idle
                    .remove(&id)
                    .filter(|(old, _)| *old == position && has_controller)
                    .map(|(_, probe)| probe);
                let bytes_left = convert::non_negative(asked.max_bytes) as usize;
                readings.push(Reading { id, position, bytes_left, probe, is_done: false, at });
                Ok(())
            };
            let admitted = partitions.iter().enumerate().map(|(at, asked)| admit((answers.len(), at), asked));
            let admitted =
                admitted.map(|outcome| Answer { error: convert::code(&outcome), ..Answer::default() }).collect();
            answers.push(admitted);
        }
        watches.idle.clear();
        let is_urgent = answers.iter().flatten().any(|answer: &Answer| answer.error != 0);
        Gathering { connection, request, version, readings, answers, bytes: 0, is_urgent }
    }

    /// Asks the replicas that may have news whether they have records.
    async fn look(&mut self) {
        let session = &self.connection.session;
        let mut asked = Vec::new();
        for (at, reading) in self.readings.iter_mut().enumerate().filter(|(_, reading)| !reading.is_done) {
            reading.probe.take_if(|probe| probe.changed.try_recv() != Err(TryRecvError::Empty));
            asked.push((at, reading.probe.is_none().then(|| session.probe(reading.id, reading.position))));
        }
        let image = session.image();
        for (at, asking) in asked {
            if let Some(asking) = asking {
                match asking.await {
                    Ok(probe) => self.readings[at].probe = Some(probe),
                    Err(refusal) => self.fail(at, refusal).await,
                }
            }
            let reading = &mut self.readings[at];
            let Some(probe) = &reading.probe else { continue };
            let answer = &mut self.answers[reading.at.0][reading.at.1];
            answer.bounds = Some((probe.log_start, probe.high_watermark));
            if probe.is_leader && answer.batches.is_empty() {
                answer.nearer = session
                    .broker()
                    .active_controller()
                    .and_then(|_| nearer_replica(&image, reading.id, &self.request.rack));
                reading.is_done = answer.nearer.is_some();
                self.is_urgent |= reading.is_done;
            } else if !probe.is_leader && self.version < FIRST_WITH_FOLLOWERS {
                self.fail(at, Refusal::new(ErrorCode::NotLeaderOrFollower, "")).await;
            }
        }
    }

    async fn fail(&mut self, at: usize, refusal: Refusal) {
        let (session, reading) = (&self.connection.session, &mut self.readings[at]);
        (reading.probe, reading.is_done, self.is_urgent) = (None, true, true);
        let answer = &mut self.answers[reading.at.0][reading.at.1];
        if !answer.batches.is_empty() || refusal.code() == ErrorCode::OffsetNotAvailable {
            // The next fetch finds out.
            return;
        }
        if let (ErrorCode::LogTruncated, Some(last_epoch)) = (refusal.code(), reading.position.last_epoch) {
            let find = |query| session.find_offset(reading.id, reading.position.current_leader_epoch, query);
            let queries = [OffsetQuery::EndOfEpoch(last_epoch), OffsetQuery::Earliest, OffsetQuery::Latest];
            if let [Ok(cut), Ok(start), Ok(end)] = &join_all(queries.map(find)).await[..] {
                answer.diverged = Some((cut.epoch.unwrap_or(LeaderEpoch(0)), cut.offset));
                answer.bounds = Some((start.offset, end.offset));
                return;
            }
        }
        let image = session.image();
        let leader = convert::leader_hint(&image, reading.id, &refusal).map(|(node, epoch)| (node.clone(), epoch));
        *answer = Answer { error: convert::number(&refusal), leader, ..Answer::default() };
    }

    /// Reads what there is, as many partitions at a time as are sure to fit.
    async fn read(&mut self, holds_memory: bool) {
        let Connection { session, memory, response_memory, watches, .. } = self.connection;
        let has_records =
            |reading: &Reading| !reading.is_done && reading.probe.as_ref().is_some_and(|it| it.has_records);
        let mut ready: Vec<usize> = (0..self.readings.len()).filter(|&at| has_records(&self.readings[at])).collect();
        if ready.is_empty() {
            return;
        }
        let allowed = convert::non_negative(self.request.max_bytes) as usize;
        let limit = allowed.min(MAX_RESPONSE_BYTES).min((self.bytes + memory.free() / SHARE).max(UNCOUNTED));
        if limit < allowed {
            let mut watches = watches.borrow_mut();
            watches.turn = (watches.turn + 1) % ready.len();
            ready.rotate_left(watches.turn);
        }
        // The first batch is sent whatever its size, so there has to be room. Whoever holds some must not wait for more.
        let needed = limit.max(self.largest_batch(ready[0]));
        if self.bytes == 0 && !holds_memory {
            memory.nothing().grow(needed).await;
        }
        response_memory.borrow_mut().set(needed);
        let mut ready = ready.into_iter().peekable();
        while ready.peek().is_some() && (self.bytes == 0 || self.bytes < limit) {
            let (mut promised, mut reads) = (self.bytes, Vec::new());
            while let Some(at) = ready.next_if(|_| reads.is_empty() || promised < limit) {
                let Reading { id, position, bytes_left, .. } = self.readings[at];
                let max_bytes = bytes_left.min(limit.saturating_sub(promised));
                promised += max_bytes.max(1);
                // This response limits its own memory, and has already found that there are records to read.
                let request = FetchRequest {
                    position,
                    max_bytes,
                    deadline: Instant::now().into(),
                    budget: SendBudget::default(),
                };
                reads.push((at, ReplyFuture::new(|reply| session.fetch(id, request, reply))));
            }
            for (at, read) in reads {
                match read.await {
                    Ok(fetched) => self.keep(at, fetched, limit),
                    Err(refusal) => self.fail(at, refusal).await,
                }
            }
        }
        self.is_urgent |= ready.peek().is_some();
        response_memory.borrow_mut().set(self.bytes);
    }

    fn largest_batch(&self, at: usize) -> usize {
        self.readings[at].probe.as_ref().map_or(0, |probe| probe.max_batch_bytes)
    }

    fn keep(&mut self, at: usize, fetched: crate::replica::Fetched, limit: usize) {
        let reading = &mut self.readings[at];
        let answer = &mut self.answers[reading.at.0][reading.at.1];
        (answer.bounds, reading.probe) = (Some((fetched.log_start, fetched.high_watermark)), None);
        for batch in fetched.batches {
            let len = batch.bytes.len();
            if self.bytes > 0 && (len > reading.bytes_left || self.bytes + len > limit) {
                (reading.is_done, self.is_urgent) = (true, true);
                return;
            }
            (self.bytes, reading.bytes_left) = (self.bytes + len, reading.bytes_left.saturating_sub(len));
            (reading.position.offset, reading.position.last_epoch) =
                (batch.header.end_offset(), Some(batch.header.leader_epoch));
            answer.batches.push(batch.bytes);
        }
    }

    /// Ends when some partition is worth another look.
    async fn change(&mut self) {
        std::future::poll_fn(|context| {
            for reading in self.readings.iter_mut().filter(|reading| !reading.is_done) {
                if reading.probe.as_mut().is_none_or(|probe| probe.changed.poll_unpin(context).is_ready()) {
                    reading.probe = None;
                    return Poll::Ready(());
                }
            }
            Poll::Pending
        })
        .await;
    }
}
