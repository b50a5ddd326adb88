//! Compares a topic's replicas byte for byte. If compaction has left them with different batches, it compares the
//! latest record of each key instead.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use abreast_net::api::{Fetch, GetChecksum, GetLogStates, LogState};
use abreast_net::frame::{Frame, OutgoingFrame};
use abreast_net::rpc::Request;
use abreast_record::{BatchError, LeaderEpoch, NodeId, Offset, PartitionId, Record, Records};
use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use futures_util::future::join_all;

use crate::cluster::{Cluster, deadline_in};
use crate::error::from_net;
use crate::streams::Target;
use crate::topic::{shard_target, take_topic};
use crate::{Error, ErrorCode, ErrorKind};

const MAX_CONCURRENT_PARTITIONS: usize = 8;
const CATCH_UP_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);
const FETCH_BYTES: u32 = 1 << 20;
/// The maximum number of rounds in a comparison by key. Each further round reads the records that were committed in the
/// meantime, because a replica may already have compacted away the records that they supersede.
const MAX_ROUNDS: usize = 5;

/// Each replica's node, and the address of its shard if that is known.
type Replicas = [(NodeId, Option<Target>)];

/// The checksums of one partition's replicas. Each replica is read from its files, over the same offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verification {
    /// The partition's number.
    pub partition: u32,
    /// The offsets that were compared: all that are committed and not yet deleted. A replica that lacks some of them
    /// has an error in `replicas`.
    pub offsets: Range<Offset>,
    /// True if compaction had left the replicas with different batches. The checksums then cover only the latest record
    /// of each key.
    pub by_key: bool,
    /// Each replica's checksum, or the error that prevented it, in assignment order.
    pub replicas: Vec<(NodeId, Result<u32, Error>)>,
}

impl Verification {
    /// Whether every replica was read, and all checksums are equal.
    pub fn is_sound(&self) -> bool {
        self.replicas.iter().all(|(_, sum)| sum.is_ok() && *sum == self.replicas[0].1)
    }
}

/// A checksum of one replica's records that compaction does not change.
#[derive(Default)]
struct KeyChecksum {
    /// For each key that has a value: the hash of the key, and the hash of its latest record.
    latest: HashMap<u64, u32>,
    /// The XOR of the hashes in `latest`, and of the hashes of all records that have no key.
    sum: u32,
    /// Whether compaction had removed records from any batch that was read.
    compacted: bool,
}

impl KeyChecksum {
    /// Adds the records that are within `offsets`, and returns the end offset of the last batch.
    fn add_batches(&mut self, mut batches: Bytes, offsets: &Range<Offset>) -> Result<Offset, BatchError> {
        let mut end = offsets.start;
        while !batches.is_empty() {
            let records = Records::open(&batches)?;
            let header = *records.header();
            for record in records {
                Some(record?).filter(|record| offsets.contains(&record.offset)).inspect(|record| self.apply(record));
            }
            self.compacted |= header.record_count < header.span;
            batches.advance(header.len);
            end = header.end_offset();
        }
        Ok(end)
    }

    fn apply(&mut self, Record { offset, timestamp, key, value, headers }: &Record) {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let headers: Vec<_> = headers.iter().map(|header| (&header.name, &header.value)).collect();
        let hash = hasher.hash_one((offset, timestamp, key, value, headers)) as u32;
        let (added, superseded) = match (key, value) {
            (None, _) => (hash, None),
            (Some(key), Some(_)) => (hash, self.latest.insert(hasher.hash_one(key), hash)),
            (Some(key), None) => (0, self.latest.remove(&hasher.hash_one(key))),
        };
        self.sum ^= added ^ superseded.unwrap_or(0);
    }
}

impl Cluster {
    pub(crate) async fn verify(&self, name: &str) -> Result<Vec<Verification>, Error> {
        let mut metadata = self.metadata(Some(vec![name.into()])).await?;
        let topic = take_topic(&mut metadata, name)?;
        let verifications = topic.partitions.iter().zip(0..).map(|(state, index)| {
            let replicas = state.replicas.iter().map(|&replica| (replica.0, shard_target(&metadata.nodes, replica)));
            self.verify_partition(PartitionId { topic: topic.id, index }, state.leader_epoch, replicas.collect())
        });
        Ok(futures_util::stream::iter(verifications.collect::<Vec<_>>())
            .buffered(MAX_CONCURRENT_PARTITIONS)
            .collect()
            .await)
    }

    async fn verify_partition(
        &self,
        id: PartitionId,
        epoch: LeaderEpoch,
        replicas: Vec<(NodeId, Option<Target>)>,
    ) -> Verification {
        let (end, states) = self.committed_states(id, &replicas).await;
        let offsets = states.iter().flatten().map(|state| state.start).max().unwrap_or_default().min(end)..end;
        let sums = replicas
            .iter()
            .zip(states)
            .map(|((_, target), state)| self.checksum(target.as_ref(), state, offsets.clone()));
        let sums = join_all(sums.collect::<Vec<_>>()).await;
        let differ = sums.iter().all(Result::is_ok) && sums.iter().any(|sum| *sum != sums[0]);
        let keyed = if differ { self.sum_by_key(id, epoch, &replicas, offsets.clone()).await } else { None };
        let by_key = keyed.is_some();
        let (offsets, sums) = keyed.unwrap_or((offsets, sums));
        Verification {
            partition: id.index,
            offsets,
            by_key,
            replicas: replicas.iter().map(|&(node, _)| node).zip(sums).collect(),
        }
    }

    /// Returns the highest high watermark of any replica, and each replica's state once it has reached that offset.
    async fn committed_states(&self, id: PartitionId, replicas: &Replicas) -> (Offset, Vec<Result<LogState, Error>>) {
        let states_at = |end| {
            join_all(
                replicas.iter().map(move |(_, target)| self.log_state(target.as_ref(), id, end)).collect::<Vec<_>>(),
            )
        };
        let end =
            states_at(Offset(0)).await.iter().flatten().map(|state| state.high_watermark).max().unwrap_or_default();
        (end, states_at(end).await)
    }

    /// Returns the offsets that were read, and each replica's checksum by key. `None` if no replica has been compacted.
    async fn sum_by_key(
        &self,
        id: PartitionId,
        epoch: LeaderEpoch,
        replicas: &Replicas,
        offsets: Range<Offset>,
    ) -> Option<(Range<Offset>, Vec<Result<u32, Error>>)> {
        let mut checksums: Vec<_> = replicas.iter().map(|_| KeyChecksum::default()).collect();
        let mut range = offsets.clone();
        let mut sums = Vec::new();
        for round in 0..MAX_ROUNDS {
            if round > 0 {
                range = range.end..self.committed_states(id, replicas).await.0.max(range.end);
            }
            let reading = replicas
                .iter()
                .zip(&mut checksums)
                .map(|((_, target), checksum)| self.read_into(checksum, target.as_ref(), id, epoch, range.clone()));
            sums = join_all(reading.collect::<Vec<_>>()).await;
            if sums.iter().any(Result::is_err) {
                return Some((offsets.start..range.end, sums));
            }
            if sums.iter().all(|sum| *sum == sums[0]) {
                break;
            }
        }
        checksums.iter().any(|checksum| checksum.compacted).then_some((offsets.start..range.end, sums))
    }

    async fn read_into(
        &self,
        checksum: &mut KeyChecksum,
        target: Option<&Target>,
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        mut offsets: Range<Offset>,
    ) -> Result<u32, Error> {
        while !offsets.is_empty() {
            let offset = offsets.start;
            let request =
                Fetch { partition, leader_epoch, offset, last_epoch: None, max_bytes: FETCH_BYTES, max_wait: 0 };
            let (_, frame) = self.call_replica_for_frame(target, &request).await?;
            let end = checksum.add_batches(frame.payload.freeze(), &offsets);
            offsets.start = end.map_err(|error| Error::refused(ErrorCode::CorruptMessage, error))?;
            if offsets.start <= offset {
                let message = format!("the replica is behind, at offset {offset} of {}", offsets.end);
                return Err(Error::refused(ErrorCode::OffsetNotAvailable, message));
            }
        }
        Ok(checksum.sum)
    }

    /// Gets a replica's log state, and waits up to [`CATCH_UP_TIMEOUT`] for its high watermark to reach `end`.
    async fn log_state(&self, target: Option<&Target>, id: PartitionId, end: Offset) -> Result<LogState, Error> {
        let deadline = deadline_in(CATCH_UP_TIMEOUT);
        loop {
            let state = self.call_replica(target, &GetLogStates { partitions: vec![id] }).await?.logs.pop();
            let state = state.ok_or_else(|| {
                Error::refused(ErrorCode::NotLeaderOrFollower, "the node has not opened the partition")
            })?;
            if state.high_watermark >= end {
                return Ok(state);
            }
            if tokio::time::timeout_at(deadline, tokio::time::sleep(CATCH_UP_TIMEOUT / 100)).await.is_err() {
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
            let step = self.call_replica(target, &request).await?;
            if step.next <= request.from {
                break;
            }
            request.from = step.next;
            request.sum = step.sum;
        }
        Ok(request.sum)
    }

    async fn call_replica<R: Request>(&self, target: Option<&Target>, request: &R) -> Result<R::Reply, Error> {
        self.call_replica_for_frame(target, request).await.map(|(reply, _)| reply)
    }

    /// Sends one request to a replica. The reply's frame is returned too, for its payload.
    async fn call_replica_for_frame<R: Request>(
        &self,
        target: Option<&Target>,
        request: &R,
    ) -> Result<(R::Reply, Frame), Error> {
        let target = target.ok_or_else(|| Error::new(ErrorKind::Unreachable, "the node has no address"))?;
        let attempt = async {
            let frame = self.streams.get(target).await?.send(OutgoingFrame::of(request)).await.map_err(from_net)?;
            Ok((frame.decode().map_err(from_net)?, frame))
        };
        let outcome = tokio::time::timeout_at(deadline_in(self.request_timeout), attempt).await;
        outcome.unwrap_or_else(|_| Err(Error::new(ErrorKind::TimedOut, "the node did not answer")))
    }
}
