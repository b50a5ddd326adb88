//! The task that reads one partition ahead of the application, from whichever node leads it.

use std::collections::BTreeMap;
use std::sync::Arc;

use abreast_net::api::{Fetch, Fetched, FindOffset, OffsetQuery};
use abreast_net::frame::{Frame, Outgoing};
use abreast_net::rpc::Request;
use abreast_record::{LeaderEpoch, Offset, TopicId};
use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::try_join_all;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep};

use super::Position;
use crate::cluster::{Cluster, deadline_in, next_delay, retry_backoff};
use crate::error::from_net;
use crate::streams::Streams;
use crate::topic::{Leader, TopicWatch, leader_change, nearest_change};
use crate::{Error, ErrorCode, ErrorKind};

const PARKED_MILLIS: u32 = 30_000;
/// How long to read from the leader after a nearer replica has failed.
const AVOID: std::time::Duration = std::time::Duration::from_secs(5);

/// What a consumer's partitions share.
pub(super) struct Source {
    pub cluster: Arc<Cluster>,
    pub streams: Streams,
    pub view: TopicWatch,
    pub topic: TopicId,
    pub memory: Arc<Semaphore>,
    pub memory_bytes: usize,
    pub fetch_bytes: u32,
    pub rack: Option<String>,
    /// An offset that retention has passed stands for the oldest record, and is no error.
    pub skips_deleted: bool,
    pub arrivals: mpsc::UnboundedSender<Arrival>,
}

pub(super) struct Arrival {
    pub partition: u32,
    /// Tells what was fetched before a seek from what was fetched after.
    pub generation: u64,
    pub news: News,
}

pub(super) enum News {
    Batches(Bytes, OwnedSemaphorePermit),
    /// The fetcher tries on.
    Trouble(Error, OwnedSemaphorePermit),
    /// The fetcher has stopped, at the end that it was given or on an error that will not pass.
    Stopped(Result<(), Error>),
}

impl Source {
    pub fn about(&self, partition: u32, error: Error) -> Error {
        error.about(format_args!("{}-{partition}", self.view.borrow().name))
    }

    /// Asks the leader, and keeps trying through errors that pass until `deadline`. A request that has been sent is
    /// waited for until it is answered, the leader changes or the connection is lost.
    async fn ask<R: Request>(
        &self,
        streams: &Streams,
        partition: u32,
        request: impl Fn(&Leader) -> R,
    ) -> Result<(R::Reply, Frame), Error> {
        let (mut view, mut backoff, mut deadline) = (self.view.clone(), retry_backoff(), None);
        loop {
            let leader = view.borrow().leader(partition);
            let known = leader.as_ref().ok().cloned();
            let attempt = async {
                let leader = leader?;
                if leader.partition.topic != self.topic {
                    return Err(Error::refused(
                        ErrorCode::UnknownTopicOrPartition,
                        "the topic was deleted, and another has its name",
                    ));
                }
                let request = Outgoing::of(&request(&leader));
                let frame = streams.get(&leader.target).await?.send(request).await.map_err(from_net)?;
                Ok((frame.decode().map_err(from_net)?, frame))
            };
            let error = tokio::select! {
                outcome = attempt => match outcome {
                    Err(error) if error.is_passing() => error,
                    outcome => return outcome,
                },
                () = leader_change(&mut view, partition, known.as_ref()) => continue,
            };
            let left = deadline
                .get_or_insert_with(|| deadline_in(self.cluster.request_timeout))
                .saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(error);
            }
            tokio::select! {
                () = sleep(next_delay(&mut backoff).min(left)) => {}
                () = leader_change(&mut view, partition, known.as_ref()) => {}
            }
        }
    }

    /// One try at the replica in this consumer's rack. `None` if it failed, or is no longer the one to ask.
    async fn ask_nearest(
        &self,
        partition: u32,
        rack: &str,
        request: impl Fn(&Leader) -> Fetch,
    ) -> Option<(Fetched, Frame)> {
        let mut view = self.view.clone();
        let nearest = view
            .borrow()
            .nearest(partition, Some(rack))
            .ok()
            .filter(|nearest| nearest.partition.topic == self.topic)?;
        let attempt = async {
            let frame =
                self.streams.get(&nearest.target).await.ok()?.send(Outgoing::of(&request(&nearest))).await.ok()?;
            Some((frame.decode().ok()?, frame))
        };
        tokio::select! {
            fetched = attempt => fetched,
            () = nearest_change(&mut view, partition, Some(rack), Some(&nearest)) => None,
        }
    }

    pub async fn resolve(&self, partition: u32, position: Position) -> Result<Offset, Error> {
        let query = match position {
            Position::Offset(offset) => return Ok(offset),
            Position::Beginning => OffsetQuery::Earliest,
            Position::End => OffsetQuery::Latest,
            Position::Time(time) => OffsetQuery::Time(abreast_record::unix_millis(time)),
        };
        let request = |leader: &Leader| FindOffset { partition: leader.partition, leader_epoch: leader.epoch, query };
        // The margin lets the retries end first, with the error that they met.
        let patience = self.cluster.request_timeout.saturating_add(std::time::Duration::from_millis(200));
        let found =
            tokio::time::timeout_at(deadline_in(patience), self.ask(&self.cluster.streams, partition, request)).await;
        let found = found.unwrap_or_else(|_| Err(Error::new(ErrorKind::TimedOut, "the leader did not answer")));
        found.map(|(found, _)| found.offset).map_err(|error| self.about(partition, error))
    }

    pub async fn resolve_all(&self, partitions: Vec<u32>, position: Position) -> Result<BTreeMap<u32, Offset>, Error> {
        let each =
            partitions.into_iter().map(|index| self.resolve(index, position).map_ok(move |found| (index, found)));
        Ok(try_join_all(each.collect::<Vec<_>>()).await?.into_iter().collect())
    }

    /// Fetches from `offset` until `end`, or for ever.
    pub async fn fetch(self: Arc<Self>, partition: u32, generation: u64, mut offset: Offset, end: Option<Offset>) {
        let announce = |news| drop(self.arrivals.send(Arrival { partition, generation, news }));
        let (mut last_epoch, mut avoid_until) = (None, Instant::now());
        let outcome = loop {
            if end == Some(offset) || (last_epoch.is_some() && end.is_some_and(|end| offset > end)) {
                break Ok(());
            }
            // An offset past the end is still asked for once, so that one outside the log is reported.
            let beyond = end.is_some_and(|end| offset > end);
            let request = |leader: &Leader| Fetch {
                partition: leader.partition,
                leader_epoch: leader.epoch,
                offset,
                last_epoch,
                max_bytes: self.fetch_bytes,
                max_wait: if beyond { 0 } else { PARKED_MILLIS },
            };
            // Only the leader can say that an offset is wrong, so the first fetch goes there.
            let rack = self.rack.as_deref().filter(|_| last_epoch.is_some() && Instant::now() >= avoid_until);
            let fetched = match rack {
                None => self.ask(&self.streams, partition, request).await,
                Some(rack) => match self.ask_nearest(partition, rack, request).await {
                    Some(fetched) => Ok(fetched),
                    None => {
                        avoid_until = Instant::now() + AVOID;
                        continue;
                    }
                },
            };
            let news = match fetched.and_then(|(_, frame): (Fetched, Frame)| reach(frame.payload.freeze())) {
                Ok(_) if beyond => break Ok(()),
                Ok(None) => continue,
                Ok(Some((batches, next, epoch))) => {
                    (offset, last_epoch) = (next, Some(epoch));
                    self.take_memory(batches.len()).await.map(|memory| News::Batches(batches, memory))
                }
                Err(error) if error.is_passing() && error.code() != Some(ErrorCode::StorageError) => {
                    self.take_memory(1024).await.map(|memory| News::Trouble(self.about(partition, error), memory))
                }
                Err(error) if self.skips_deleted && error.code() == Some(ErrorCode::OffsetOutOfRange) => {
                    match self.resolve(partition, Position::Beginning).await {
                        Ok(oldest) if oldest > offset => (offset, last_epoch) = (oldest, None),
                        Err(error) if error.is_passing() => {}
                        _ => break Err(self.about(partition, error)),
                    }
                    continue;
                }
                Err(error) => break Err(self.about(partition, error)),
            };
            news.into_iter().for_each(announce);
        };
        announce(News::Stopped(outcome));
    }

    async fn take_memory(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.memory.clone().acquire_many_owned(bytes.min(self.memory_bytes) as u32).await.ok()
    }
}

/// The batches, where they end, and the epoch of the last. `None` if there are none.
fn reach(batches: Bytes) -> Result<Option<(Bytes, Offset, LeaderEpoch)>, Error> {
    let last =
        abreast_record::batches(&batches).last().transpose().map_err(|error| Error::new(ErrorKind::Protocol, error))?;
    let last = last.map(|(header, _)| header);
    Ok(last.map(|header| (batches, header.end_offset(), header.leader_epoch)))
}
