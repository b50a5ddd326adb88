//! Encoding a fetch's response around its batches, which go to the socket as they came from the log.

use std::collections::BTreeMap;

use abreast_net::ErrorCode;
use abreast_record::{LeaderEpoch, NodeId, Offset};
use bytes::{BufMut, Bytes, BytesMut};

use super::convert::{self, Endpoint};
use super::dispatch::head;
use super::requests::{Fetch, Header};
use crate::metadata::NodeInfo;

const READ_COMMITTED: i8 = 1;

/// What one partition is told.
#[derive(Default)]
pub(super) struct Answer {
    pub error: i16,
    /// The log's start and its high watermark.
    pub bounds: Option<(Offset, Offset)>,
    pub batches: Vec<Bytes>,
    pub nearer: Option<NodeId>,
    pub diverged: Option<(LeaderEpoch, Offset)>,
    pub leader: Option<(NodeInfo, LeaderEpoch)>,
}

struct Writer {
    version: i16,
    flexible: bool,
    parts: Vec<Bytes>,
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

    /// Of an array or of bytes. `None` stands for null.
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

    /// Ends a structure. Each tag's number is its place in `tags`.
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

    fn tagged(&self, write: impl FnOnce(&mut Writer)) -> BytesMut {
        let mut inner = Writer::new(self.version);
        write(&mut inner);
        inner.out
    }

    /// The throttle time, the error, and a session id that says that there is no session.
    fn opening(&mut self, error: i16) {
        self.out.put_i32(0);
        if self.version >= 7 {
            self.out.put_i16(error);
            self.out.put_i32(0);
        }
    }

    fn partition(&mut self, index: i32, answer: Answer, isolation: i8) {
        let (start, end) = answer.bounds.map_or((-1, -1), |(start, end)| (start.0 as i64, end.0 as i64));
        self.out.put_i32(index);
        self.out.put_i16(answer.error);
        // With no transactions, the last stable offset is the high watermark, and none is aborted.
        self.out.put_i64(end);
        self.out.put_i64(end);
        if self.version >= 5 {
            self.out.put_i64(start);
        }
        self.length((isolation == READ_COMMITTED && answer.error == 0).then_some(0));
        if self.version >= 11 {
            self.out.put_i32(convert::broker(answer.nearer).0);
        }
        self.length(Some(answer.batches.iter().map(Bytes::len).sum()));
        if !answer.batches.is_empty() {
            self.parts.push(self.out.split().freeze());
            self.parts.extend(answer.batches);
        }
        let diverged = answer.diverged.map(|(epoch, end)| {
            self.tagged(|inner| {
                inner.out.put_u32(epoch.0);
                inner.out.put_u64(end.0);
                inner.tags(&[]);
            })
        });
        let leader = answer.leader.filter(|_| self.version >= 16).map(|(node, epoch)| {
            self.tagged(|inner| {
                inner.out.put_u32(node.id.0);
                inner.out.put_u32(epoch.0);
                inner.tags(&[]);
            })
        });
        self.tags(&[diverged, leader]);
    }

    fn endpoints(&mut self, endpoints: BTreeMap<NodeId, Endpoint>) {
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
        self.parts.insert(0, head(header.correlation, self.flexible, self.parts.iter().map(Bytes::len).sum()).freeze());
        self.parts
    }
}

pub(super) fn refusal(header: &Header, code: ErrorCode) -> Vec<Bytes> {
    let mut writer = Writer::new(header.version);
    writer.opening(code.number());
    writer.length(Some(0));
    writer.tags(&[]);
    writer.finish(header)
}

/// `answers` has the shape of the request's topics and partitions.
pub(super) fn encode(header: &Header, request: &Fetch, answers: Vec<Vec<Answer>>) -> Vec<Bytes> {
    let leaders = answers.iter().flatten().filter_map(|answer| answer.leader.as_ref());
    let leaders: BTreeMap<_, _> = leaders.map(|(node, _)| (node.id, Endpoint::of(node))).collect();
    let mut writer = Writer::new(header.version);
    writer.opening(0);
    writer.length(Some(answers.len()));
    for (topic, answers) in request.topics.iter().zip(answers) {
        match header.version {
            ..=12 => writer.text(Some(&topic.name)),
            _ => writer.out.put_slice(topic.id.as_bytes()),
        }
        writer.length(Some(answers.len()));
        for (asked, answer) in topic.partitions.iter().zip(answers) {
            writer.partition(asked.index, answer, request.isolation);
        }
        writer.tags(&[]);
    }
    let has_leaders = header.version >= 16 && !leaders.is_empty();
    let endpoints = has_leaders.then(|| writer.tagged(|inner| inner.endpoints(leaders)));
    writer.tags(&[endpoints]);
    writer.finish(header)
}
