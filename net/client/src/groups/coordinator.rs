//! Sends requests to a group's coordinator, which is the leader of the group's partition of the offsets topic. The
//! client watches that topic like any other, so a request is sent to a new leader as soon as one is elected, even if
//! the old leader is dead or frozen.

use std::sync::Arc;
use std::time::Duration;

use abreast_net::groups::{self as api, ByTopic, OFFSETS_TOPIC, Outcome, partition_for_group};
use abreast_net::rpc::Request;
use abreast_record::{NodeId, Offset};
use tokio::time::{Instant, sleep, timeout_at};

use crate::cluster::{Cluster, Fanout, deadline_in, next_delay, retry_backoff};
use crate::error::from_net;
use crate::streams::Streams;
use crate::topic::{TopicWatch, leader_change};
use crate::{Error, ErrorCode, ErrorKind};

/// A handle to one group's coordinator, which follows the coordinator when it moves to another node.
pub(crate) struct Coordinator {
    pub group: String,
    /// These streams are not shared, so that heartbeats never wait behind other traffic.
    streams: Streams,
    view: TopicWatch,
    request_timeout: Duration,
}

impl Coordinator {
    /// Finds the coordinator. If the offsets topic does not exist, a node is asked to create it.
    pub async fn find(cluster: &Arc<Cluster>, group: String) -> Result<Coordinator, Error> {
        let deadline = deadline_in(cluster.request_timeout);
        let mut backoff = retry_backoff();
        loop {
            match Coordinator::existing(cluster, &group).await {
                Err(error) if error.code() == Some(ErrorCode::GroupIdNotFound) && Instant::now() < deadline => {}
                found => return found,
            }
            cluster.call(&api::FindCoordinator { group: group.clone() }, Fanout::FORWARDED, |_| Ok(())).await?;
            sleep(next_delay(&mut backoff)).await;
        }
    }

    /// Finds the coordinator without creating the offsets topic. If that topic does not exist, neither does the group.
    pub async fn existing(cluster: &Arc<Cluster>, group: &str) -> Result<Coordinator, Error> {
        let view = cluster.watch(OFFSETS_TOPIC).await.map_err(|error| match error.code() {
            Some(ErrorCode::UnknownTopicOrPartition) => no_such_group(group),
            _ => error,
        })?;
        let streams = Streams::new(cluster.connections.clone(), None);
        Ok(Coordinator { group: group.to_owned(), streams, view, request_timeout: cluster.request_timeout })
    }

    fn offsets_partition(&self) -> u32 {
        partition_for_group(&self.group, self.view.borrow().topic().map_or(1, |topic| topic.partitions.len()))
    }

    pub fn node(&self) -> Option<NodeId> {
        let index = self.offsets_partition() as usize;
        self.view.borrow().topic().ok()?.partitions.get(index)?.leader
    }

    pub fn with_subject(&self, error: Error) -> Error {
        error.with_subject(format_args!("group {:?}", self.group))
    }

    /// Sends a request, and retries after retriable errors until the request timeout. The request must be safe to
    /// repeat.
    pub async fn call<R: Request>(&self, request: &R) -> Result<R::Reply, Error> {
        self.call_within(self.request_timeout, request).await
    }

    /// Like [`call`](Self::call), but gives up after `limit`, or once errors have continued for the request timeout.
    pub async fn call_within<R: Request>(&self, limit: Duration, request: &R) -> Result<R::Reply, Error> {
        let mut view = self.view.clone();
        let mut backoff = retry_backoff();
        let mut retry_deadline = None;
        let mut last_error = Error::new(ErrorKind::TimedOut, "the coordinator did not answer");
        let attempts = async {
            loop {
                let index = self.offsets_partition();
                let leader = view.borrow().leader(index);
                let known = leader.as_ref().ok().cloned();
                let attempt = async { self.streams.get(&leader?.target).await?.call(request).await.map_err(from_net) };
                last_error = tokio::select! {
                    outcome = attempt => match outcome {
                        Err(error) if error.code() == Some(ErrorCode::LeaderNotAvailable) => {
                            Error::refused(ErrorCode::CoordinatorNotAvailable, error.message())
                        }
                        Err(error) if error.is_retriable() => error,
                        outcome => return outcome,
                    },
                    () = leader_change(&mut view, index, known.as_ref()) => continue,
                };
                if Instant::now() >= *retry_deadline.get_or_insert_with(|| deadline_in(self.request_timeout)) {
                    return Err(last_error.clone());
                }
                tokio::select! {
                    () = sleep(next_delay(&mut backoff)) => {}
                    () = leader_change(&mut view, index, known.as_ref()) => {}
                }
            }
        };
        let outcome = timeout_at(deadline_in(limit), attempts).await;
        outcome.unwrap_or(Err(last_error)).map_err(|error| self.with_subject(error))
    }

    pub async fn commit(
        &self,
        generation: i32,
        member: api::MemberIdentity,
        offsets: ByTopic<(u32, Offset)>,
    ) -> Result<(), Error> {
        let to_wire = |(partition, offset): (u32, Offset)| api::PartitionOffset {
            partition: partition as i32,
            offset: offset.0.try_into().unwrap_or(i64::MAX),
            leader_epoch: -1,
            metadata: String::new(),
        };
        let topics = offsets.into_iter().map(|(topic, offsets)| (topic, offsets.into_iter().map(to_wire).collect()));
        let group = self.group.clone();
        let topics = topics.collect();
        let reply = self.call(&api::CommitOffsets { group, generation, member, retention: None, topics }).await;
        self.check(reply.map_err(|error| error.clone().with_may_have_landed(!error.is_definite_failure()))?.topics)
    }

    /// Fails with the error of the first partition that was refused. Other partitions may have been accepted.
    pub fn check(&self, topics: ByTopic<(i32, Outcome)>) -> Result<(), Error> {
        for (topic, outcomes) in topics {
            if let Some((index, code)) = outcomes.iter().find_map(|&(index, outcome)| Some((index, outcome.error()?))) {
                let cause = match code {
                    ErrorCode::UnknownTopicOrPartition => "there is no such partition",
                    ErrorCode::TopicAuthorizationFailed => "this user is not allowed to read the topic",
                    ErrorCode::GroupSubscribedToTopic => "a member of the group reads the topic",
                    _ => "the coordinator refused the request for this partition",
                };
                return Err(self.with_subject(Error::refused(code, format!("{topic}-{index}: {cause}"))));
            }
        }
        Ok(())
    }

    /// Fetches the group's committed offsets, each with its topic and partition.
    pub async fn committed(&self, topics: Option<ByTopic<i32>>) -> Result<Vec<(String, u32, Offset)>, Error> {
        let denied = |index| (index, ErrorCode::TopicAuthorizationFailed.into());
        let fetched = self.call(&api::FetchOffsets { group: self.group.clone(), topics }).await?;
        self.check(
            fetched
                .denied
                .into_iter()
                .map(|(topic, indexes)| (topic, indexes.into_iter().map(denied).collect()))
                .collect(),
        )?;
        let offsets = fetched.topics.into_iter().flat_map(|(topic, offsets)| {
            offsets.into_iter().filter_map(move |entry| {
                Some((topic.clone(), entry.partition.try_into().ok()?, Offset(entry.offset.try_into().ok()?)))
            })
        });
        Ok(offsets.collect())
    }
}

pub(super) fn no_such_group(name: &str) -> Error {
    Error::refused(ErrorCode::GroupIdNotFound, format!("there is no group {name:?}"))
}
