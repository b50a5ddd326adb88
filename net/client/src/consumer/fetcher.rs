//! The task that fetches one partition ahead of the application, from its leader or from a replica in the consumer's
//! rack.

use std::collections::BTreeMap;
use std::sync::Arc;

use abreast_net::api::{Fetch, Fetched, FindOffset, FoundOffset, OffsetQuery};
use abreast_net::frame::{Frame, OutgoingFrame};
use abreast_net::transactions::{FetchCommitted, FetchedCommitted, FindStableOffset, FoundStableOffset};
use abreast_net::{NetError, Refusal};
use abreast_record::{BatchHeader, LeaderEpoch, Offset, PartitionId, TopicId};
use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::try_join_all;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep};

use super::{IsolationLevel, Position};
use crate::cluster::{Cluster, deadline_in, next_delay, retry_backoff};
use crate::error::from_net;
use crate::streams::Streams;
use crate::topic::{Route, TopicWatch, leader_change, nearest_change};
use crate::{Error, ErrorCode, ErrorKind};

const FETCH_MAX_WAIT_MILLIS: u32 = 30_000;
/// How long to read from the leader after a fetch from the replica in the consumer's rack has failed.
const RACK_RETRY_DELAY: std::time::Duration = std::time::Duration::from_secs(5);
const DELETION_CHECK_DELAY: std::time::Duration = std::time::Duration::from_millis(100);

/// The state that a consumer shares with all its fetcher tasks.
pub(super) struct FetchSettings {
    pub cluster: Arc<Cluster>,
    pub streams: Streams,
    pub memory: Arc<Semaphore>,
    pub memory_bytes: usize,
    pub fetch_bytes: u32,
    pub rack: Option<String>,
    /// If true, an offset that retention has deleted is not an error: the fetcher continues at the oldest record.
    pub skips_deleted: bool,
    /// If true, the deletion of a topic is not an error: its fetchers just stop.
    pub topics_may_go: bool,
    pub isolation: IsolationLevel,
    pub events: mpsc::UnboundedSender<FetchEvent>,
}

/// One topic of a consumer. The fetcher tasks of the topic's partitions share it.
pub(super) struct FetchContext {
    pub settings: Arc<FetchSettings>,
    pub name: Arc<str>,
    pub topic: TopicId,
    pub view: TopicWatch,
}

/// A message from a background task to the consumer's reader.
pub(super) enum FetchEvent {
    Update {
        partition: PartitionId,
        /// Identifies the fetcher. A seek starts a new fetcher, and the reader then ignores the old fetcher's events.
        fetcher_id: u64,
        update: FetchUpdate,
    },
    /// The reader is to read these partitions too, from their beginning.
    PartitionsAdded(Arc<FetchContext>, std::ops::Range<u32>),
    TopicGone(TopicId),
    /// The consumer has stopped looking for new topics.
    PatternFailed(Error),
}

/// What a fetcher reports. A permit is the event's part of the consumer's memory limit.
pub(super) enum FetchUpdate {
    Batches(Bytes, OwnedSemaphorePermit),
    /// The partition could not be read for the request timeout. The fetcher keeps trying.
    RetriableError(Error, OwnedSemaphorePermit),
    /// The fetcher has stopped, at its end offset or on an error that is not retriable.
    Stopped(Result<(), Error>),
}

impl FetchContext {
    pub fn with_subject(&self, partition: u32, error: Error) -> Error {
        error.with_subject(format_args!("{}-{partition}", self.name))
    }

    pub fn id_of(&self, index: u32) -> PartitionId {
        PartitionId { topic: self.topic, index }
    }

    /// Fails if the topic was deleted, also if a new topic has the same name.
    pub fn check_topic(&self) -> Result<(), Error> {
        if self.view.borrow().topic()?.id != self.topic {
            let message = format!("topic {:?} was deleted, and a new topic has the same name", self.name);
            return Err(Error::refused(ErrorCode::UnknownTopicOrPartition, message));
        }
        Ok(())
    }

    /// Whether the topic was deleted, and the consumer can do without it.
    pub fn is_dropped(&self) -> bool {
        self.settings.topics_may_go && self.check_topic().is_err()
    }

    /// A deleted topic has none.
    pub fn partition_count(&self) -> u32 {
        let view = self.view.borrow();
        view.topic().ok().filter(|topic| topic.id == self.topic).map_or(0, |topic| topic.partitions.len() as u32)
    }

    /// Sends a request to the leader, and retries until retriable errors have continued for the request timeout. After
    /// sending, it waits until the reply arrives, the leader changes or the connection is lost.
    async fn call_leader(
        &self,
        streams: &Streams,
        partition: u32,
        request: impl Fn(&Route) -> OutgoingFrame,
    ) -> Result<Frame, Error> {
        let mut view = self.view.clone();
        let mut backoff = retry_backoff();
        let mut deadline = None;
        loop {
            let leader = view.borrow().leader(partition);
            let known = leader.as_ref().ok().cloned();
            let attempt = async {
                let leader = leader?;
                if leader.partition.topic != self.topic {
                    return Err(Error::refused(
                        ErrorCode::UnknownTopicOrPartition,
                        "the topic was deleted, and a new topic has the same name",
                    ));
                }
                streams
                    .get(&leader.target)
                    .await?
                    .send(request(&leader))
                    .await
                    .and_then(refusal_as_error)
                    .map_err(from_net)
            };
            let error = tokio::select! {
                outcome = attempt => match outcome {
                    Err(error) if error.is_retriable() => error,
                    outcome => return outcome,
                },
                () = leader_change(&mut view, partition, known.as_ref()) => continue,
            };
            let remaining = deadline
                .get_or_insert_with(|| deadline_in(self.settings.cluster.request_timeout))
                .saturating_duration_since(Instant::now());
            if remaining.is_zero() {
                return Err(error);
            }
            tokio::select! {
                () = sleep(next_delay(&mut backoff).min(remaining)) => {}
                () = leader_change(&mut view, partition, known.as_ref()) => {}
            }
        }
    }

    /// Fetches once from the replica in this consumer's rack. `None` if the fetch failed, or if another replica has
    /// become the nearest.
    async fn fetch_from_nearest(
        &self,
        partition: u32,
        rack: &str,
        request: impl Fn(&Route) -> OutgoingFrame,
    ) -> Option<Frame> {
        let mut view = self.view.clone();
        let nearest = view
            .borrow()
            .nearest(partition, Some(rack))
            .ok()
            .filter(|nearest| nearest.partition.topic == self.topic)?;
        let attempt = async {
            self.settings
                .streams
                .get(&nearest.target)
                .await
                .ok()?
                .send(request(&nearest))
                .await
                .and_then(refusal_as_error)
                .ok()
        };
        tokio::select! {
            fetched = attempt => fetched,
            () = nearest_change(&mut view, partition, Some(rack), Some(&nearest)) => None,
        }
    }

    /// Looks up the offset of a position.
    pub async fn resolve(&self, partition: u32, position: Position) -> Result<Offset, Error> {
        let query = match position {
            Position::Offset(offset) => return Ok(offset),
            Position::Beginning => OffsetQuery::Earliest,
            Position::End => OffsetQuery::Latest,
            Position::Time(time) => OffsetQuery::Time(abreast_record::unix_millis(time)),
            Position::BeforeEnd(count) => {
                let end = self.find_offset(partition, OffsetQuery::Latest).await?;
                let start = self.find_offset(partition, OffsetQuery::Earliest).await?;
                return Ok(Offset(end.0.saturating_sub(count)).max(start));
            }
        };
        self.find_offset(partition, query).await
    }

    async fn find_offset(&self, partition: u32, query: OffsetQuery) -> Result<Offset, Error> {
        let request = |leader: &Route| {
            let request = FindOffset { partition: leader.partition, leader_epoch: leader.epoch, query };
            match self.settings.isolation {
                IsolationLevel::ReadUncommitted => OutgoingFrame::of(&request),
                IsolationLevel::ReadCommitted => OutgoingFrame::of(&FindStableOffset(request)),
            }
        };
        // The extra 200 ms let the retries end first, so that their last error is reported instead of a timeout.
        let timeout = self.settings.cluster.request_timeout.saturating_add(std::time::Duration::from_millis(200));
        let found = tokio::time::timeout_at(
            deadline_in(timeout),
            self.call_leader(&self.settings.cluster.streams, partition, request),
        )
        .await;
        let found = found.unwrap_or_else(|_| Err(Error::new(ErrorKind::TimedOut, "the leader did not answer")));
        let offset_in = |frame: Frame| match self.settings.isolation {
            IsolationLevel::ReadUncommitted => frame.decode().map(|found: FoundOffset| found.offset),
            IsolationLevel::ReadCommitted => frame.decode().map(|FoundStableOffset(found)| found.offset),
        };
        found.and_then(|frame| offset_in(frame).map_err(from_net)).map_err(|error| self.with_subject(partition, error))
    }

    fn encode_fetch(&self, request: Fetch) -> OutgoingFrame {
        match self.settings.isolation {
            IsolationLevel::ReadUncommitted => OutgoingFrame::of(&request),
            IsolationLevel::ReadCommitted => OutgoingFrame::of(&FetchCommitted(request)),
        }
    }

    /// The batches in the reply to a fetch.
    fn decode_fetch(&self, frame: Frame) -> Result<Bytes, Error> {
        let checked = match self.settings.isolation {
            IsolationLevel::ReadUncommitted => frame.decode::<Fetched>().map(drop),
            IsolationLevel::ReadCommitted => frame.decode::<FetchedCommitted>().map(drop),
        };
        checked.map(|()| frame.payload.freeze()).map_err(from_net)
    }

    /// Looks up the offset of a position in each of these partitions.
    pub async fn resolve_all(&self, positions: Vec<(u32, Position)>) -> Result<BTreeMap<PartitionId, Offset>, Error> {
        let lookups = positions
            .into_iter()
            .map(|(index, position)| self.resolve(index, position).map_ok(move |found| (self.id_of(index), found)));
        Ok(try_join_all(lookups.collect::<Vec<_>>()).await?.into_iter().collect())
    }

    /// Fetches from `offset` until `end`, or without end if that is `None`. `last_epoch` is that of the record before `offset`,
    /// if it is known. The leader uses it to tell whether that record has been truncated.
    pub async fn fetch(
        self: Arc<Self>,
        partition: u32,
        fetcher_id: u64,
        mut offset: Offset,
        mut last_epoch: Option<LeaderEpoch>,
        end: Option<Offset>,
    ) {
        let send_event = |update| {
            drop(self.settings.events.send(FetchEvent::Update { partition: self.id_of(partition), fetcher_id, update }))
        };
        let mut use_leader_until = Instant::now();
        let outcome = loop {
            if end == Some(offset) || (last_epoch.is_some() && end.is_some_and(|end| offset > end)) {
                break Ok(());
            }
            // An offset past `end` is still fetched once, so that an offset outside the log is reported.
            let is_past_end = end.is_some_and(|end| offset > end);
            let request = |leader: &Route| {
                self.encode_fetch(Fetch {
                    partition: leader.partition,
                    leader_epoch: leader.epoch,
                    offset,
                    last_epoch,
                    max_bytes: self.settings.fetch_bytes,
                    max_wait: if is_past_end { 0 } else { FETCH_MAX_WAIT_MILLIS },
                })
            };
            // Only the leader can say that an offset is wrong, so the first fetch goes there.
            let rack =
                self.settings.rack.as_deref().filter(|_| last_epoch.is_some() && Instant::now() >= use_leader_until);
            let fetched = match rack {
                None => self.call_leader(&self.settings.streams, partition, request).await,
                Some(rack) => match self.fetch_from_nearest(partition, rack, request).await {
                    Some(fetched) => Ok(fetched),
                    None => {
                        use_leader_until = Instant::now() + RACK_RETRY_DELAY;
                        continue;
                    }
                },
            };
            let batches = fetched.and_then(|frame| self.decode_fetch(frame));
            let update = match batches.and_then(|batches| Ok(last_batch(&batches)?.map(|last| (batches, last)))) {
                Ok(_) if is_past_end => break Ok(()),
                Ok(None) => continue,
                Ok(Some((batches, last))) => {
                    offset = last.end_offset();
                    last_epoch = Some(last.leader_epoch);
                    self.reserve_memory(batches.len()).await.map(|memory| FetchUpdate::Batches(batches, memory))
                }
                Err(error)
                    if self.settings.topics_may_go && error.code() == Some(ErrorCode::UnknownTopicOrPartition) =>
                {
                    // The leader may know of the deletion before the topic's watch does.
                    if self.is_dropped() {
                        break Ok(());
                    }
                    sleep(DELETION_CHECK_DELAY).await;
                    continue;
                }
                Err(error) if error.is_retriable() && error.code() != Some(ErrorCode::StorageError) => self
                    .reserve_memory(1024)
                    .await
                    .map(|memory| FetchUpdate::RetriableError(self.with_subject(partition, error), memory)),
                Err(error) if self.skips_deleted(offset) && error.code() == Some(ErrorCode::OffsetOutOfRange) => {
                    match self.resolve(partition, Position::Beginning).await {
                        Ok(oldest) if oldest > offset => {
                            offset = oldest;
                            last_epoch = None;
                        }
                        Err(error) if error.is_retriable() => {}
                        _ => break Err(self.with_subject(partition, error)),
                    }
                    continue;
                }
                Err(error) => break Err(self.with_subject(partition, error)),
            };
            update.into_iter().for_each(send_event);
        };
        send_event(FetchUpdate::Stopped(outcome));
    }

    /// A topic that a pattern has just found is read from offset 0, although the topic may be an old one.
    fn skips_deleted(&self, offset: Offset) -> bool {
        self.settings.skips_deleted || (self.settings.topics_may_go && offset == Offset(0))
    }

    async fn reserve_memory(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.settings.memory.clone().acquire_many_owned(bytes.min(self.settings.memory_bytes) as u32).await.ok()
    }
}

fn refusal_as_error(frame: Frame) -> Result<Frame, NetError> {
    if frame.is::<Refusal>() { Err(frame.decode::<Refusal>()?.into()) } else { Ok(frame) }
}

/// Returns the header of the last batch, or `None` if there are no batches.
fn last_batch(batches: &[u8]) -> Result<Option<BatchHeader>, Error> {
    let last =
        abreast_record::batches(batches).last().transpose().map_err(|error| Error::new(ErrorKind::Protocol, error))?;
    Ok(last.map(|(header, _)| header))
}
