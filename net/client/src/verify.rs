//! Comparing a topic's replicas.

use std::ops::Range;

use abreast_net::api::{GetChecksum, GetLogStates, LogState};
use abreast_net::rpc::Request;
use abreast_record::{NodeId, Offset, PartitionId};
use futures_util::StreamExt;
use futures_util::future::join_all;

use crate::cluster::{Cluster, deadline_in};
use crate::error::from_net;
use crate::streams::Target;
use crate::topic::{no_such_topic, shard_target};
use crate::{Error, ErrorCode, ErrorKind};

const PARTITIONS_AT_ONCE: usize = 8;
const CATCH_UP_WAIT: std::time::Duration = std::time::Duration::from_secs(5);

/// One partition's replicas, each read from its files and summed over the same offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verification {
    /// Its number within the topic.
    pub partition: u32,
    /// What is committed and not yet deleted. A replica that lacks some of it gives an error.
    pub offsets: Range<Offset>,
    /// In assignment order: each replica's checksum, or why there is none.
    pub replicas: Vec<(NodeId, Result<u32, Error>)>,
}

impl Verification {
    /// Whether every replica was read, and all are the same.
    pub fn is_sound(&self) -> bool {
        self.replicas.iter().all(|(_, sum)| sum.is_ok() && *sum == self.replicas[0].1)
    }
}

impl Cluster {
    pub(crate) async fn verify(&self, name: &str) -> Result<Vec<Verification>, Error> {
        let mut metadata = self.metadata(Some(vec![name.into()])).await?;
        let topic = metadata.topics.pop().ok_or_else(|| no_such_topic(name))?;
        let each = topic.partitions.iter().zip(0..).map(|(state, index)| {
            let replicas = state.replicas.iter().map(|&replica| (replica.0, shard_target(&metadata.nodes, replica)));
            self.verify_partition(PartitionId { topic: topic.id, index }, replicas.collect())
        });
        Ok(futures_util::stream::iter(each.collect::<Vec<_>>()).buffered(PARTITIONS_AT_ONCE).collect().await)
    }

    async fn verify_partition(&self, id: PartitionId, replicas: Vec<(NodeId, Option<Target>)>) -> Verification {
        let states_at = |end| {
            join_all(
                replicas.iter().map(move |(_, target)| self.log_state(target.as_ref(), id, end)).collect::<Vec<_>>(),
            )
        };
        let end =
            states_at(Offset(0)).await.iter().flatten().map(|state| state.high_watermark).max().unwrap_or_default();
        let states = states_at(end).await;
        let offsets = states.iter().flatten().map(|state| state.start).max().unwrap_or_default().min(end)..end;
        let sums = replicas
            .iter()
            .zip(states)
            .map(|((_, target), state)| self.checksum(target.as_ref(), state, offsets.clone()));
        let sums = join_all(sums.collect::<Vec<_>>()).await;
        Verification {
            partition: id.index,
            offsets,
            replicas: replicas.iter().map(|&(node, _)| node).zip(sums).collect(),
        }
    }

    /// Waits a little for the replica to know that the log is committed up to `end`.
    async fn log_state(&self, target: Option<&Target>, id: PartitionId, end: Offset) -> Result<LogState, Error> {
        let deadline = deadline_in(CATCH_UP_WAIT);
        loop {
            let state = self.ask_replica(target, &GetLogStates { partitions: vec![id] }).await?.logs.pop();
            let state = state.ok_or_else(|| {
                Error::refused(ErrorCode::NotLeaderOrFollower, "the node has not opened the partition")
            })?;
            if state.high_watermark >= end {
                return Ok(state);
            }
            if tokio::time::timeout_at(deadline, tokio::time::sleep(CATCH_UP_WAIT / 100)).await.is_err() {
                let message = format!("the replica is behind, at offset {} of {end}", state.high_watermark);
                return Err(Error::refused(ErrorCode::OffsetNotAvailable, message));
            }
        }
    }

    async fn checksum(
        &self,
        target: Option<&Target>,
        state: Result<LogState, Error>,
        offsets: Range<Offset>,
    ) -> Result<u32, Error> {
        let mut request = GetChecksum { partition: state?.partition, from: offsets.start, until: offsets.end, sum: 0 };
        while request.from < request.until {
            let step = self.ask_replica(target, &request).await?;
            if step.next <= request.from {
                break;
            }
            (request.from, request.sum) = (step.next, step.sum);
        }
        Ok(request.sum)
    }

    async fn ask_replica<R: Request>(&self, target: Option<&Target>, request: &R) -> Result<R::Reply, Error> {
        let target = target.ok_or_else(|| Error::new(ErrorKind::Unreachable, "the node has no address"))?;
        let asking = async { self.streams.get(target).await?.call(request).await.map_err(from_net) };
        let outcome = tokio::time::timeout_at(deadline_in(self.request_timeout), asking).await;
        outcome.unwrap_or_else(|_| Err(Error::new(ErrorKind::TimedOut, "the node did not answer")))
    }
}
