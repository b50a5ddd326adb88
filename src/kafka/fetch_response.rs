//! Encoding a Fetch response. Its batches are not copied: they go to the socket in the buffers that came from the log.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use abreast_net::ErrorCode;
use abreast_record::{LeaderEpoch, NodeId, Offset, ProducerId};
use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::convert::{self, Endpoint};
use super::dispatch::response_header;
use super::requests::{FetchTopic, Header};
use crate::replication::IsolationLevel;

/// A topic as a Fetch request names it. Depending on the version, either the name or the id is empty.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct TopicKey {
    pub name: StrBytes,
    pub id: Uuid,
}

impl TopicKey {
    pub fn of<P>(topic: &FetchTopic<P>) -> TopicKey {
        TopicKey { name: topic.name.clone(), id: topic.id }
    }
}

/// A topic, and the index of one of its partitions.
pub(super) type PartitionKey = (TopicKey, i32);

/// One partition's part of a Fetch response.
#[derive(Default)]
pub(super) struct PartitionResponse {
    pub error_code: i16,
    pub bounds: Option<LogBounds>,
    pub batches: Vec<Bytes>,
    /// The first offset and the producer of each aborted transaction that has records in `batches`. One without records
    /// there is not listed: compaction may have removed its marker, and the client would then drop later records.
    pub aborted: BTreeSet<(Offset, ProducerId)>,
    /// The follower in the client's rack that the client should fetch from instead.
    pub preferred_read_replica: Option<NodeId>,
    /// Set if the client's position is not in this log: the last epoch that both share, and its end offset.
    pub diverging_epoch: Option<(LeaderEpoch, Offset)>,
    /// The current leader, for a client that fetched from the wrong node or with an old epoch.
    pub leader: Option<(Endpoint, LeaderEpoch)>,
}

/// The range of offsets that a consumer can read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LogBounds {
    pub log_start: Offset,
    pub high_watermark: Offset,
    pub stable_end: Offset,
}

impl LogBounds {
    pub fn end(&self, isolation: IsolationLevel) -> Offset {
        match isolation {
            IsolationLevel::ReadUncommitted => self.high_watermark,
            IsolationLevel::ReadCommitted => self.stable_end,
        }
    }
}

/// Builds a response as a list of buffers, in which encoded fields alternate with batches.
struct Writer {
    version: i16,
    flexible: bool,
    parts: Vec<Bytes>,
    /// The fields that have been written since the last buffer in `parts`.
    out: BytesMut,
}

impl Writer {
    fn new(version: i16) -> Writer {
        Writer { version, flexible: version >= 12, parts: Vec::new(), out: BytesMut::new() }
    }

    fn varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.out.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.out.put_u8(value as u8);
    }

    /// Writes the length of an array or of a byte field. `None` stands for null.
    fn length(&mut self, len: Option<usize>) {
        match self.flexible {
            true => self.varint(len.map_or(0, |len| len + 1)),
            false => self.out.put_i32(len.map_or(-1, |len| len as i32)),
        }
    }

    fn text(&mut self, text: Option<&str>) {
        match self.flexible {
            true => self.length(text.map(str::len)),
            false => self.out.put_i16(text.map_or(-1, |text| text.len() as i16)),
        }
        self.out.put_slice(text.unwrap_or_default().as_bytes());
    }

    /// Ends a structure with its tagged fields. The number of each tag is its index in `tags`.
    fn tags(&mut self, tags: &[Option<BytesMut>]) {
        if self.flexible {
            self.varint(tags.iter().flatten().count());
            for (tag, bytes) in tags.iter().enumerate().filter_map(|(tag, bytes)| Some((tag, bytes.as_ref()?))) {
                self.varint(tag);
                self.varint(bytes.len());
                self.out.put_slice(bytes);
            }
        }
    }

    /// Encodes the value of one tagged field.
    fn tagged(&self, write: impl FnOnce(&mut Writer)) -> BytesMut {
        let mut inner = Writer::new(self.version);
        write(&mut inner);
        inner.out
    }

    /// Writes the throttle time, the error code, and the session id, which is 0 if there is no session.
    fn top_level_fields(&mut self, throttle_time: Duration, error_code: i16, session_id: i32) {
        self.out.put_i32(convert::throttle_time_ms(throttle_time));
        if self.version >= 7 {
            self.out.put_i16(error_code);
            self.out.put_i32(session_id);
        }
    }

    fn partition(&mut self, index: i32, response: PartitionResponse, isolation: IsolationLevel) {
        let bound =
            |pick: fn(&LogBounds) -> Offset| response.bounds.as_ref().map_or(-1, |bounds| pick(bounds).0 as i64);
        self.out.put_i32(index);
        self.out.put_i16(response.error_code);
        self.out.put_i64(bound(|bounds| bounds.high_watermark));
        self.out.put_i64(bound(|bounds| bounds.stable_end));
        if self.version >= 5 {
            self.out.put_i64(bound(|bounds| bounds.log_start));
        }
        let has_list = isolation == IsolationLevel::ReadCommitted && response.error_code == 0;
        self.length(has_list.then_some(response.aborted.len()));
        for (first, producer) in response.aborted {
            self.out.put_u64(producer.0);
            self.out.put_u64(first.0);
            self.tags(&[]);
        }
        if self.version >= 11 {
            self.out.put_i32(convert::broker(response.preferred_read_replica).0);
        }
        self.length(Some(response.batches.iter().map(Bytes::len).sum()));
        if !response.batches.is_empty() {
            self.parts.push(self.out.split().freeze());
            self.parts.extend(response.batches);
        }
        let diverging_epoch = response.diverging_epoch.map(|(epoch, end)| {
            self.tagged(|inner| {
                inner.out.put_u32(epoch.0);
                inner.out.put_u64(end.0);
                inner.tags(&[]);
            })
        });
        let leader = response.leader.filter(|_| self.version >= 16).map(|(node, epoch)| {
            self.tagged(|inner| {
                inner.out.put_i32(node.id.0);
                inner.out.put_u32(epoch.0);
                inner.tags(&[]);
            })
        });
        self.tags(&[diverging_epoch, leader]);
    }

    fn endpoints(&mut self, endpoints: BTreeMap<i32, Endpoint>) {
        self.length(Some(endpoints.len()));
        for Endpoint { id, host, port, rack } in endpoints.into_values() {
            self.out.put_i32(id.0);
            self.text(Some(&host));
            self.out.put_i32(port);
            self.text(rack.as_deref());
            self.tags(&[]);
        }
    }

    fn finish(mut self, header: &Header) -> Vec<Bytes> {
        self.parts.push(self.out.freeze());
        self.parts.insert(
            0,
            response_header(header.correlation_id, self.flexible, self.parts.iter().map(Bytes::len).sum()).freeze(),
        );
        self.parts
    }
}

/// Encodes a response that refuses the whole request.
pub(super) fn encode_error(header: &Header, code: ErrorCode) -> Vec<Bytes> {
    let mut writer = Writer::new(header.version);
    writer.top_level_fields(Duration::ZERO, code.number(), 0);
    writer.length(Some(0));
    writer.tags(&[]);
    writer.finish(header)
}

/// Neighbouring partitions of one topic are listed together.
pub(super) fn encode(
    header: &Header,
    throttle_time: Duration,
    session_id: i32,
    isolation: IsolationLevel,
    mut responses: Vec<(PartitionKey, PartitionResponse)>,
) -> Vec<Bytes> {
    let leaders = responses.iter().filter_map(|(_, response)| response.leader.as_ref());
    let leaders: BTreeMap<_, _> = leaders.map(|(node, _)| (node.id.0, node.clone())).collect();
    let mut writer = Writer::new(header.version);
    writer.top_level_fields(throttle_time, 0, session_id);
    let topics: Vec<_> = responses.chunk_by_mut(|((one, _), _), ((next, _), _)| one == next).collect();
    writer.length(Some(topics.len()));
    for responses in topics {
        let ((topic, _), _) = &responses[0];
        match header.version {
            ..=12 => writer.text(Some(&topic.name)),
            _ => writer.out.put_slice(topic.id.as_bytes()),
        }
        writer.length(Some(responses.len()));
        for ((_, index), response) in responses {
            writer.partition(*index, std::mem::take(response), isolation);
        }
        writer.tags(&[]);
    }
    let has_leaders = header.version >= 16 && !leaders.is_empty();
    let endpoints = has_leaders.then(|| writer.tagged(|inner| inner.endpoints(leaders)));
    writer.tags(&[endpoints]);
    writer.finish(header)
}
