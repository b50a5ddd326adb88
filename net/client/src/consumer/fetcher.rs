//! The task that fetches one partition ahead of the application, from its leader or from a replica in the consumer's
//! rack.

use std::collections::BTreeMap;
use std::sync::Arc;

use abreast_net::api::{Fetch, Fetched, FindOffset, OffsetQuery};
use abreast_net::frame::{Frame, OutgoingFrame};
use abreast_net::rpc::Request;
use abreast_record::{BatchHeader, Offset, TopicId};
use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::try_join_all;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep};

use super::Position;
use crate::cluster::{Cluster, deadline_in, next_delay, retry_backoff};
use crate::error::from_net;
use crate::streams::Streams;
use crate::topic::{Route, TopicWatch, leader_change, nearest_change};
use crate::{Error, ErrorCode, ErrorKind};

const FETCH_MAX_WAIT_MILLIS: u32 = 30_000;
/// How long to read from the leader after a fetch from the replica in the consumer's rack has failed.
const RACK_RETRY_DELAY: std::time::Duration = std::time::Duration::from_secs(5);

/// The state that a consumer shares with the fetcher task of each partition.
pub(super) struct FetchContext {
    pub cluster: Arc<Cluster>,
    pub streams: Streams,
    pub view: TopicWatch,
    pub topic: TopicId,
    pub memory: Arc<Semaphore>,
    pub memory_bytes: usize,
    pub fetch_bytes: u32,
    pub rack: Option<String>,
    /// If true, an offset that retention has deleted is not an error: the fetcher continues at the oldest record.
    pub skips_deleted: bool,
    pub events: mpsc::UnboundedSender<FetchEvent>,
}

/// A message from a fetcher to the consumer's reader.
pub(super) struct FetchEvent {
    pub partition: u32,
    /// Identifies the fetcher. A seek starts a new fetcher, and the reader then ignores the old fetcher's events.
    pub fetcher_id: u64,
    pub update: FetchUpdate,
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
        error.with_subject(format_args!("{}-{partition}", self.view.borrow().name))
    }

    /// Sends a request to the leader, and retries until retriable errors have continued for the request timeout. After
    /// sending, it waits until the reply arrives, the leader changes or the connection is lost.
    async fn call_leader<R: Request>(
        &self,
        streams: &Streams,
        partition: u32,
        request: impl Fn(&Route) -> R,
    ) -> Result<(R::Reply, Frame), Error> {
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
                let request = OutgoingFrame::of(&request(&leader));
                let frame = streams.get(&leader.target).await?.send(request).await.map_err(from_net)?;
                Ok((frame.decode().map_err(from_net)?, frame))
            };
            let error = tokio::select! {
                outcome = attempt => match outcome {
                    Err(error) if error.is_retriable() => error,
                    outcome => return outcome,
                },
                () = leader_change(&mut view, partition, known.as_ref()) => continue,
            };
            let remaining = deadline
                .get_or_insert_with(|| deadline_in(self.cluster.request_timeout))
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
        request: impl Fn(&Route) -> Fetch,
    ) -> Option<(Fetched, Frame)> {
        let mut view = self.view.clone();
        let nearest = view
            .borrow()
            .nearest(partition, Some(rack))
            .ok()
            .filter(|nearest| nearest.partition.topic == self.topic)?;
        let attempt = async {
            let frame =
                self.streams.get(&nearest.target).await.ok()?.send(OutgoingFrame::of(&request(&nearest))).await.ok()?;
            Some((frame.decode().ok()?, frame))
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
        };
        let request = |leader: &Route| FindOffset { partition: leader.partition, leader_epoch: leader.epoch, query };
        // The extra 200 ms let the retries end first, so that their last error is reported instead of a timeout.
        let timeout = self.cluster.request_timeout.saturating_add(std::time::Duration::from_millis(200));
        let found =
            tokio::time::timeout_at(deadline_in(timeout), self.call_leader(&self.cluster.streams, partition, request))
                .await;
        let found = found.unwrap_or_else(|_| Err(Error::new(ErrorKind::TimedOut, "the leader did not answer")));
        found.map(|(found, _)| found.offset).map_err(|error| self.with_subject(partition, error))
    }

    pub async fn resolve_all(&self, partitions: Vec<u32>, position: Position) -> Result<BTreeMap<u32, Offset>, Error> {
        let lookups =
            partitions.into_iter().map(|index| self.resolve(index, position).map_ok(move |found| (index, found)));
        Ok(try_join_all(lookups.collect::<Vec<_>>()).await?.into_iter().collect())
    }

    /// Fetches from `offset` until `end`, or without end if that is `None`.
    pub async fn fetch(self: Arc<Self>, partition: u32, fetcher_id: u64, mut offset: Offset, end: Option<Offset>) {
        let send_event = |update| drop(self.events.send(FetchEvent { partition, fetcher_id, update }));
        let mut last_epoch = None;
        let mut use_leader_until = Instant::now();
        let outcome = loop {
            if end == Some(offset) || (last_epoch.is_some() && end.is_some_and(|end| offset > end)) {
                break Ok(());
            }
            // An offset past `end` is still fetched once, so that an offset outside the log is reported.
            let is_past_end = end.is_some_and(|end| offset > end);
            let request = |leader: &Route| Fetch {
                partition: leader.partition,
                leader_epoch: leader.epoch,
                offset,
                last_epoch,
                max_bytes: self.fetch_bytes,
                max_wait: if is_past_end { 0 } else { FETCH_MAX_WAIT_MILLIS },
            };
            // Only the leader can say that an offset is wrong, so the first fetch goes there.
            let rack = self.rack.as_deref().filter(|_| last_epoch.is_some() && Instant::now() >= use_leader_until);
            let fetched = match rack {
                None => self.call_leader(&self.streams, partition, request).await,
                Some(rack) => match self.fetch_from_nearest(partition, rack, request).await {
                    Some(fetched) => Ok(fetched),
                    None => {
                        use_leader_until = Instant::now() + RACK_RETRY_DELAY;
                        continue;
                    }
                },
            };
            let batches = fetched.map(|(_, frame): (Fetched, Frame)| frame.payload.freeze());
            let update = match batches.and_then(|batches| Ok(last_batch(&batches)?.map(|last| (batches, last)))) {
                Ok(_) if is_past_end => break Ok(()),
                Ok(None) => continue,
                Ok(Some((batches, last))) => {
                    offset = last.end_offset();
                    last_epoch = Some(last.leader_epoch);
                    self.reserve_memory(batches.len()).await.map(|memory| FetchUpdate::Batches(batches, memory))
                }
                Err(error) if error.is_retriable() && error.code() != Some(ErrorCode::StorageError) => self
                    .reserve_memory(1024)
                    .await
                    .map(|memory| FetchUpdate::RetriableError(self.with_subject(partition, error), memory)),
                Err(error) if self.skips_deleted && error.code() == Some(ErrorCode::OffsetOutOfRange) => {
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

    async fn reserve_memory(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.memory.clone().acquire_many_owned(bytes.min(self.memory_bytes) as u32).await.ok()
    }
}

/// Returns the header of the last batch, or `None` if there are no batches.
fn last_batch(batches: &[u8]) -> Result<Option<BatchHeader>, Error> {
    let last =
        abreast_record::batches(batches).last().transpose().map_err(|error| Error::new(ErrorKind::Protocol, error))?;
    Ok(last.map(|(header, _)| header))
}
