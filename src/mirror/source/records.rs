//! The requests that go to the leaders of the source's partitions. Each answer is in the order of its question.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use abreast_record::{Offset, ProducerId};
use bytes::BytesMut;

use super::wire::{Reader, Writer};
use super::{Api, Source, SourceError, check_code};

const PRODUCE: Api = Api { name: "Produce", key: 0, versions: &[7], flexible_from: 9 };
/// Version 13 names topics by id, so a topic that was created again is never mistaken for the old one.
const FETCH: Api = Api { name: "Fetch", key: 1, versions: &[13, 10], flexible_from: 12 };
const LIST_OFFSETS: Api = Api { name: "ListOffsets", key: 2, versions: &[4], flexible_from: 6 };
/// The replica id of a consumer.
const CONSUMER: i32 = -1;
const PRODUCE_TIMEOUT_MILLIS: i32 = 15_000;

/// One partition at its leader.
#[derive(Clone)]
pub struct Wanted {
    pub topic: Arc<str>,
    pub topic_id: [u8; 16],
    pub index: u32,
    /// The leader refuses the request if it has another epoch, so no change of leader goes unnoticed.
    pub leader_epoch: i32,
}

/// An offset to look up.
#[derive(Clone, Copy)]
pub enum Bound {
    Start,
    LastStable,
    HighWatermark,
}

/// What a fetch may return, and how long it waits for that.
pub struct FetchLimits {
    pub max_bytes: usize,
    pub max_partition_bytes: usize,
    pub max_wait: Duration,
}

/// One partition's part of a fetch. The batches end before the last stable offset, and the last one may be cut short.
pub struct Fetched {
    pub log_start: Offset,
    pub stable_end: Offset,
    /// The producer and the first offset of each aborted transaction that the batches may belong to.
    pub aborted: Vec<(ProducerId, Offset)>,
    pub batches: BytesMut,
}

fn offset(number: i64) -> Offset {
    Offset(number.try_into().unwrap_or(0))
}

/// How a request and its response name a topic.
#[derive(PartialEq, Eq, Hash)]
enum TopicKey {
    Name(Arc<str>),
    Id([u8; 16]),
}

/// Writes the partitions in their order. Neighbours of the same topic share an entry.
fn write_partitions<T>(
    request: &mut Writer,
    by_id: bool,
    items: &[T],
    wanted: fn(&T) -> &Wanted,
    write: impl Fn(&mut Writer, &T),
) {
    let topics: Vec<_> = items.chunk_by(|left, right| wanted(left).topic == wanted(right).topic).collect();
    request.array(topics, |topic, partitions| {
        let Wanted { topic: name, topic_id, .. } = wanted(&partitions[0]);
        if by_id {
            topic.raw(topic_id)
        } else {
            topic.text(name)
        };
        topic.array(partitions, |partition, item| write(partition.i32(wanted(item).index as i32), item));
    });
}

/// Reads the partitions, and puts them in the order of `asked`.
fn read_partitions<'a, T>(
    response: &mut Reader,
    by_id: bool,
    asked: impl Iterator<Item = &'a Wanted>,
    read: impl Fn(&mut Reader) -> anyhow::Result<T>,
) -> anyhow::Result<Vec<Result<T, SourceError>>> {
    let mut found = HashMap::<TopicKey, HashMap<i32, _>>::new();
    response.array(|topic| {
        let key = if by_id { TopicKey::Id(topic.uuid()?) } else { TopicKey::Name(topic.text()?.into()) };
        let partitions = topic.array(|partition| Ok((partition.i32()?, (partition.i16()?, read(partition)?))))?;
        found.entry(key).or_default().extend(partitions);
        Ok(())
    })?;
    let take = |wanted: &Wanted| {
        let key = if by_id { TopicKey::Id(wanted.topic_id) } else { TopicKey::Name(wanted.topic.clone()) };
        let answer = found.get_mut(&key).and_then(|partitions| partitions.remove(&(wanted.index as i32)));
        // A broker that throttles this client leaves the partitions out.
        let (code, value) = answer.ok_or(SourceError::NO_ANSWER)?;
        check_code(code).map(|()| value)
    };
    Ok(asked.map(take).collect())
}

impl SourceError {
    /// The response had nothing about the partition. The code is that of `RequestTimedOut`.
    pub const NO_ANSWER: SourceError = SourceError(7);
}

impl Source {
    pub async fn bounds(
        &self,
        leader: &str,
        wanted: &[Wanted],
        bound: Bound,
    ) -> anyhow::Result<Vec<Result<Offset, SourceError>>> {
        let (timestamp, is_committed_only) = match bound {
            Bound::Start => (-2, false),
            Bound::LastStable => (-1, true),
            Bound::HighWatermark => (-1, false),
        };
        let write = |request: &mut Writer| {
            write_partitions(
                request.i32(CONSUMER).i8(is_committed_only.into()),
                false,
                wanted,
                |it| it,
                |partition, it| _ = partition.i32(it.leader_epoch).i64(timestamp),
            )
        };
        let read = |response: &mut Reader| {
            let _throttle_time = response.i32()?;
            read_partitions(response, false, wanted.iter(), |partition| {
                let (_timestamp, found, _epoch) = (partition.i64()?, partition.i64()?, partition.i32()?);
                Ok(offset(found))
            })
        };
        self.call(leader, &LIST_OFFSETS, write, read).await
    }

    /// Fetches as a `read_committed` consumer with no fetch session.
    pub async fn fetch(
        &self,
        leader: &str,
        wanted: &[(Wanted, Offset)],
        limits: FetchLimits,
    ) -> anyhow::Result<Vec<Result<Fetched, SourceError>>> {
        let write = |request: &mut Writer| {
            let is_new = request.version >= 13;
            request
                .i32(CONSUMER)
                .i32(limits.max_wait.as_millis() as i32)
                .i32(1)
                .i32(limits.max_bytes as i32)
                .i8(1)
                .i32(0)
                .i32(-1);
            write_partitions(
                request,
                is_new,
                wanted,
                |(it, _)| it,
                |partition, (it, from)| {
                    partition.i32(it.leader_epoch).i64(from.0 as i64);
                    if is_new {
                        partition.i32(-1);
                    }
                    partition.i64(-1).i32(limits.max_partition_bytes as i32);
                },
            );
            request.length(Some(0));
            if is_new {
                request.text("");
            }
        };
        let read = |response: &mut Reader| {
            let (_throttle_time, code, _session) = (response.i32()?, response.i16()?, response.i32()?);
            check_code(code)?;
            let is_new = response.version >= 13;
            read_partitions(response, is_new, wanted.iter().map(|(it, _)| it), |partition| {
                let (_high_watermark, stable_end, log_start) = (partition.i64()?, partition.i64()?, partition.i64()?);
                let aborted =
                    partition.array(|aborted| Ok((ProducerId(aborted.i64()? as u64), offset(aborted.i64()?))))?;
                if is_new {
                    let _preferred_replica = partition.i32()?;
                }
                Ok(Fetched {
                    log_start: offset(log_start),
                    stable_end: offset(stable_end),
                    aborted,
                    batches: partition.bytes()?,
                })
            })
        };
        self.call(leader, &FETCH, write, read).await
    }

    /// Writes one batch to each partition, with `acks=all`. Each answer has the batch's first offset, and its append time if
    /// the topic has those.
    pub async fn produce(
        &self,
        leader: &str,
        batches: &[(Wanted, &[u8])],
    ) -> anyhow::Result<Vec<Result<(Offset, Option<i64>), SourceError>>> {
        let write = |request: &mut Writer| {
            request.optional_text(None).i16(-1).i32(PRODUCE_TIMEOUT_MILLIS);
            write_partitions(
                request,
                false,
                batches,
                |(it, _)| it,
                |partition, (_, batch)| _ = partition.length(Some(batch.len())).raw(batch),
            );
        };
        let read = |response: &mut Reader| {
            read_partitions(response, false, batches.iter().map(|(it, _)| it), |partition| {
                let (base, append_time, _log_start) = (partition.i64()?, partition.i64()?, partition.i64()?);
                Ok((offset(base), Some(append_time).filter(|&time| time >= 0)))
            })
        };
        self.call(leader, &PRODUCE, write, read).await
    }
}
