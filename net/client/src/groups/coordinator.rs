//! Reaching a group's coordinator, which is the leader of its partition of the offsets topic. That topic is watched
//! like any other, so a request leaves a dead or frozen node as soon as another is elected.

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

pub(crate) struct Coordinator {
    pub group: String,
    /// Its own, so that heartbeats wait behind nothing.
    streams: Streams,
    view: TopicWatch,
    patience: Duration,
}

impl Coordinator {
    /// Has the offsets topic made, if there is none.
    pub async fn find(cluster: &Arc<Cluster>, group: String) -> Result<Coordinator, Error> {
        let (deadline, mut backoff) = (deadline_in(cluster.request_timeout), retry_backoff());
        loop {
            match Coordinator::existing(cluster, &group).await {
                Err(error) if error.code() == Some(ErrorCode::GroupIdNotFound) && Instant::now() < deadline => {}
                found => return found,
            }
            cluster.ask(&api::FindCoordinator { group: group.clone() }, Fanout::PATIENT, |_| Ok(())).await?;
            sleep(next_delay(&mut backoff)).await;
        }
    }

    /// Without the offsets topic there is no such group.
    pub async fn existing(cluster: &Arc<Cluster>, group: &str) -> Result<Coordinator, Error> {
        let view = cluster.watch(OFFSETS_TOPIC).await.map_err(|error| match error.code() {
            Some(ErrorCode::UnknownTopicOrPartition) => no_such_group(group),
            _ => error,
        })?;
        let streams = Streams::new(cluster.connections.clone(), None);
        Ok(Coordinator { group: group.to_owned(), streams, view, patience: cluster.request_timeout })
    }

    fn index(&self) -> u32 {
        partition_for_group(&self.group, self.view.borrow().topic().map_or(1, |topic| topic.partitions.len()))
    }

    pub fn node(&self) -> Option<NodeId> {
        let index = self.index() as usize;
        self.view.borrow().topic().ok()?.partitions.get(index)?.leader
    }

    pub fn about(&self, error: Error) -> Error {
        error.about(format_args!("group {:?}", self.group))
    }

    /// Keeps trying through errors that pass, for the request timeout. The request must bear repeating.
    pub async fn ask<R: Request>(&self, request: &R) -> Result<R::Reply, Error> {
        self.ask_within(self.patience, request).await
    }

    /// Gives up after `limit`, or once errors have gone on for the request timeout.
    pub async fn ask_within<R: Request>(&self, limit: Duration, request: &R) -> Result<R::Reply, Error> {
        let (mut view, mut backoff, mut give_up) = (self.view.clone(), retry_backoff(), None);
        let mut last_error = Error::new(ErrorKind::TimedOut, "the coordinator did not answer");
        let asking = async {
            loop {
                let index = self.index();
                let leader = view.borrow().leader(index);
                let known = leader.as_ref().ok().cloned();
                let attempt = async { self.streams.get(&leader?.target).await?.call(request).await.map_err(from_net) };
                last_error = tokio::select! {
                    outcome = attempt => match outcome {
                        Err(error) if error.code() == Some(ErrorCode::LeaderNotAvailable) => {
                            Error::refused(ErrorCode::CoordinatorNotAvailable, error.message())
                        }
                        Err(error) if error.is_passing() => error,
                        outcome => return outcome,
                    },
                    () = leader_change(&mut view, index, known.as_ref()) => continue,
                };
                if Instant::now() >= *give_up.get_or_insert_with(|| deadline_in(self.patience)) {
                    return Err(last_error.clone());
                }
                tokio::select! {
                    () = sleep(next_delay(&mut backoff)) => {}
                    () = leader_change(&mut view, index, known.as_ref()) => {}
                }
            }
        };
        let outcome = timeout_at(deadline_in(limit), asking).await;
        outcome.unwrap_or(Err(last_error)).map_err(|error| self.about(error))
    }

    pub async fn commit(
        &self,
        generation: i32,
        member: api::MemberName,
        offsets: ByTopic<(u32, Offset)>,
    ) -> Result<(), Error> {
        let to_wire = |(partition, offset): (u32, Offset)| api::PartitionOffset {
            partition: partition as i32,
            offset: offset.0.try_into().unwrap_or(i64::MAX),
            leader_epoch: -1,
            metadata: String::new(),
        };
        let topics = offsets.into_iter().map(|(topic, offsets)| (topic, offsets.into_iter().map(to_wire).collect()));
        let (group, topics) = (self.group.clone(), topics.collect());
        let reply = self.ask(&api::CommitOffsets { group, generation, member, retention: None, topics }).await;
        self.check(reply.map_err(|error| error.clone().landed_if(!error.is_definite()))?.topics)
    }

    /// Fails with the first partition that was refused, though others may have been accepted.
    pub fn check(&self, topics: ByTopic<(i32, Outcome)>) -> Result<(), Error> {
        for (topic, outcomes) in topics {
            if let Some((index, code)) = outcomes.iter().find_map(|&(index, outcome)| Some((index, outcome.error()?))) {
                let cause = match code {
                    ErrorCode::UnknownTopicOrPartition => "there is no such partition",
                    ErrorCode::TopicAuthorizationFailed => "this user is not allowed to read the topic",
                    ErrorCode::GroupSubscribedToTopic => "a member of the group reads the topic",
                    _ => "the coordinator refused it",
                };
                return Err(self.about(Error::refused(code, format!("{topic}-{index}: {cause}"))));
            }
        }
        Ok(())
    }

    /// Each committed offset, with its topic and partition.
    pub async fn committed(&self, topics: Option<ByTopic<i32>>) -> Result<Vec<(String, u32, Offset)>, Error> {
        let denied = |index| (index, ErrorCode::TopicAuthorizationFailed.into());
        let fetched = self.ask(&api::FetchOffsets { group: self.group.clone(), topics }).await?;
        self.check(
            fetched
                .denied
                .into_iter()
                .map(|(topic, indexes)| (topic, indexes.into_iter().map(denied).collect()))
                .collect(),
        )?;
        let each = fetched.topics.into_iter().flat_map(|(topic, offsets)| {
            offsets.into_iter().filter_map(move |it| {
                Some((topic.clone(), it.partition.try_into().ok()?, Offset(it.offset.try_into().ok()?)))
            })
        });
        Ok(each.collect())
    }
}

pub(super) fn no_such_group(name: &str) -> Error {
    Error::refused(ErrorCode::GroupIdNotFound, format!("there is no group {name:?}"))
}
