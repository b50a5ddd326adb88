//! Sends requests to the coordinator of a group or a transactional id, which is the leader of its partition of an internal
//! topic. The client watches that topic like any other, so a request is sent to a new leader as soon as one is elected,
//! even if the old leader is dead or frozen.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::groups::{OFFSETS_TOPIC, partition_for_group};
use abreast_net::rpc::Request;
use abreast_record::NodeId;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout_at};

use crate::cluster::{Cluster, Fanout, deadline_in, next_delay, retry_backoff};
use crate::error::from_net;
use crate::streams::Streams;
use crate::topic::{TopicWatch, leader_change, shard_target};
use crate::{Admin, Error, ErrorCode, ErrorKind};

/// A handle to one coordinator, which follows the coordinator when it moves to another node.
pub(crate) struct Coordinator {
    /// The group's name, or the transactional id.
    pub key: String,
    /// These streams are not shared, so that heartbeats never wait behind other traffic.
    streams: Streams,
    view: TopicWatch,
    request_timeout: Duration,
}

impl Coordinator {
    /// Finds the coordinator of `key`. If `topic` does not exist, `request` asks a node to create it.
    pub async fn find_in(
        cluster: &Arc<Cluster>,
        topic: &str,
        key: &str,
        request: &impl Request,
    ) -> Result<Coordinator, Error> {
        let deadline = deadline_in(cluster.request_timeout);
        let mut backoff = retry_backoff();
        loop {
            match Coordinator::existing_in(cluster, topic, key).await {
                Err(error) if error.code() == Some(ErrorCode::UnknownTopicOrPartition) && Instant::now() < deadline => {
                }
                found => return found,
            }
            cluster.call(request, Fanout::FORWARDED, |_| Ok(())).await?;
            sleep(next_delay(&mut backoff)).await;
        }
    }

    /// Fails with `UnknownTopicOrPartition` if `topic` does not exist.
    pub async fn existing_in(cluster: &Arc<Cluster>, topic: &str, key: &str) -> Result<Coordinator, Error> {
        let view = cluster.watch(topic).await?;
        let streams = Streams::new(cluster.connections.clone(), None);
        Ok(Coordinator { key: key.to_owned(), streams, view, request_timeout: cluster.request_timeout })
    }

    fn partition(&self) -> u32 {
        partition_for_group(&self.key, self.view.borrow().topic().map_or(1, |topic| topic.partitions.len()))
    }

    pub fn node(&self) -> Option<NodeId> {
        let index = self.partition() as usize;
        self.view.borrow().topic().ok()?.partitions.get(index)?.leader
    }

    pub fn with_subject(&self, error: Error) -> Error {
        let kind = if &*self.view.borrow().name == OFFSETS_TOPIC { "group" } else { "transactional id" };
        error.with_subject(format_args!("{kind} {:?}", self.key))
    }

    /// Sends a request, and retries after retriable errors until the request timeout. The request must be safe to
    /// repeat.
    pub async fn call<R: Request>(&self, request: &R) -> Result<R::Reply, Error> {
        self.call_within(self.request_timeout, request).await
    }

    /// Like [`call`](Self::call), but gives up after `limit`, or once errors have continued for the request timeout.
    pub async fn call_within<R: Request>(&self, limit: Duration, request: &R) -> Result<R::Reply, Error> {
        self.attempt(limit, request, &mut 0).await
    }

    /// Like [`call`](Self::call), for a change. An error says whether the change may have taken effect. That includes a
    /// refusal of a later attempt, because an earlier attempt may have got through.
    pub async fn change<R: Request>(&self, request: &R) -> Result<R::Reply, Error> {
        let mut attempts = 0;
        let outcome = self.attempt(self.request_timeout, request, &mut attempts).await;
        outcome.map_err(|error| {
            let is_refused_at_once = attempts == 1 && error.is_definite_failure() && !error.is_retriable();
            error.with_may_have_landed(!is_refused_at_once)
        })
    }

    async fn attempt<R: Request>(&self, limit: Duration, request: &R, count: &mut u32) -> Result<R::Reply, Error> {
        let mut view = self.view.clone();
        let mut backoff = retry_backoff();
        let mut retry_deadline = None;
        let mut last_error = Error::new(ErrorKind::TimedOut, "the coordinator did not answer");
        let attempts = async {
            loop {
                *count += 1;
                let index = self.partition();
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
}

impl Admin {
    /// Sends `request` to each shard that leads a partition of an internal topic, until the replies cover every partition.
    pub(crate) async fn ask_all_coordinators<R: Request + Clone>(
        &self,
        topic: &str,
        request: R,
        covered_by: fn(&R::Reply) -> &[u32],
    ) -> Result<Vec<R::Reply>, Error> {
        let deadline = deadline_in(self.cluster.request_timeout);
        let mut backoff = retry_backoff();
        loop {
            let metadata = self.cluster.metadata(Some(vec![topic.into()])).await?;
            let partitions = metadata.topics.first().map_or(&[][..], |topic| &topic.partitions);
            let leaders = partitions
                .iter()
                .flat_map(|partition| partition.replicas.iter().find(|(node, _)| partition.leader == Some(*node)));
            let shards = leaders.copied().collect::<BTreeSet<_>>().into_iter();
            let calls = shards.map(|shard| self.call_shard(shard_target(&metadata.nodes, shard), request.clone()));
            let replies: Vec<_> = join_all(calls.collect::<Vec<_>>()).await.into_iter().flatten().collect();
            let covered = replies.iter().flat_map(covered_by).collect::<BTreeSet<_>>().len();
            if covered >= partitions.len() {
                return Ok(replies);
            }
            if Instant::now() >= deadline {
                let missing = partitions.len() - covered;
                let message = format!("no coordinator answered for {missing} of the partitions of {topic}");
                return Err(Error::refused(ErrorCode::CoordinatorNotAvailable, message));
            }
            sleep(next_delay(&mut backoff)).await;
        }
    }
}
