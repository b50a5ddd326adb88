//! Frames: a 16-byte prefix, an rkyv header, then raw bytes.
//!
//! The prefix is big-endian: header length (4), payload length (4), kind (2), version (2), request id (4). rkyv has no
//! schema evolution, so a released message never changes: a new version of its kind is added instead. The tests in
//! `tests/golden/` pin the bytes of every message.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor;
use rkyv::ser::allocator::ArenaHandle;

use crate::transport::{ReceiveHalf, SendHalf};
use crate::{ErrorCode, NetError, Refusal};

pub const PREFIX_LEN: usize = 16;

/// The largest header and the largest payload, in bytes, that a stream accepts.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub header: usize,
    pub payload: usize,
}

impl Limits {
    /// For a stream whose hello has not been accepted yet, and for a login stream.
    pub const HELLO: Limits = Limits { header: 4 << 10, payload: 0 };
    /// For frames from a client. The payload limit is the largest batch that any topic allows.
    pub const REQUEST: Limits = Limits { header: 4 << 20, payload: abreast_record::MAX_BATCH_LEN };
    /// For frames from a node. The header limit fits the metadata of the largest cluster.
    pub const FROM_NODE: Limits = Limits { header: 64 << 20, payload: 256 << 20 };
}

/// A type that can be the header of a frame.
pub trait Message:
    Sized
    + rkyv::Archive<
        Archived: for<'a> CheckBytes<HighValidator<'a, rancor::BoxedError>>
                      + rkyv::Deserialize<Self, HighDeserializer<rancor::BoxedError>>,
    > + for<'a> rkyv::Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, rancor::BoxedError>>
{
    const KIND: u16;
    /// The version of this kind of message. A kind and a version together identify one layout, which never changes.
    const VERSION: u16 = 1;
    /// The first protocol version that has this message. The message is never sent on a stream that agreed on an older
    /// version.
    const SINCE: u16 = 1;
}

impl Message for Refusal {
    const KIND: u16 = 0;
}

/// A received frame. Its header is validated only when it is read, by [`access`](Self::access) or
/// [`decode`](Self::decode).
#[derive(Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: u16,
    pub version: u16,
    pub id: u32,
    header: BytesMut,
    pub payload: BytesMut,
}

impl Frame {
    pub fn header_len(&self) -> usize {
        self.header.len()
    }

    pub fn is<M: Message>(&self) -> bool {
        (self.kind, self.version) == (M::KIND, M::VERSION)
    }

    /// Validates the header and reads it in place. If the frame holds a [`Refusal`] instead of `M`, that refusal is
    /// returned as the error.
    pub fn access<M: Message>(&self) -> Result<&M::Archived, NetError> {
        if self.is::<M>() {
            rkyv::access::<M::Archived, rancor::BoxedError>(&self.header).map_err(malformed)
        } else if self.is::<Refusal>() {
            Err(self.decode::<Refusal>()?.into())
        } else {
            Err(self.unsupported().into())
        }
    }

    pub fn decode<M: Message>(&self) -> Result<M, NetError> {
        rkyv::deserialize::<M, rancor::BoxedError>(self.access::<M>()?).map_err(malformed)
    }

    /// A copy of the frame to send on, without reading its header.
    pub fn to_outgoing(&self) -> OutgoingFrame {
        let mut head = Vec::with_capacity(PREFIX_LEN + self.header.len());
        head.put_u32(self.header.len() as u32);
        head.put_u32(self.payload.len() as u32);
        head.put_u16(self.kind);
        head.put_u16(self.version);
        head.put_u32(0);
        head.put_slice(&self.header);
        OutgoingFrame { head, payload: vec![self.payload.clone().freeze()], since: 1 }
    }

    /// The reply to a frame whose kind or version the receiver does not handle.
    pub fn unsupported(&self) -> Refusal {
        let message = format!("version {} of message kind {} is not known here", self.version, self.kind);
        Refusal::new(ErrorCode::UnsupportedVersion, message)
    }
}

fn malformed(error: rancor::BoxedError) -> NetError {
    NetError::Malformed(error.to_string().lines().next().unwrap_or_default().to_owned())
}

/// An encoded frame that is ready to send. The payload's buffers are shared with the caller, and never copied.
#[derive(Clone, Debug)]
pub struct OutgoingFrame {
    /// The prefix and the header.
    head: Vec<u8>,
    payload: Vec<Bytes>,
    /// The oldest protocol version whose readers understand the frame.
    since: u16,
}

impl OutgoingFrame {
    pub fn new<M: Message>(message: &M, payload: Vec<Bytes>) -> OutgoingFrame {
        let mut head = Vec::with_capacity(96);
        head.resize(PREFIX_LEN, 0);
        // rkyv's pointers are relative, so the archive stays valid with the prefix in front of it.
        let mut head = rkyv::api::high::to_bytes_in::<_, rancor::BoxedError>(message, head)
            .expect("serializing into a Vec cannot fail");
        let header_len = head.len() - PREFIX_LEN;
        let mut prefix = &mut head[..PREFIX_LEN];
        prefix.put_u32(header_len as u32);
        prefix.put_u32(payload.iter().map(Bytes::len).sum::<usize>() as u32);
        prefix.put_u16(M::KIND);
        prefix.put_u16(M::VERSION);
        OutgoingFrame { head, payload, since: M::SINCE }
    }

    pub fn of<M: Message>(message: &M) -> OutgoingFrame {
        OutgoingFrame::new(message, Vec::new())
    }

    /// Raises the protocol version that the frame needs. Use this when the payload holds something that is newer than
    /// the frame's kind of message.
    pub fn needing_version(self, version: u16) -> OutgoingFrame {
        OutgoingFrame { since: self.since.max(version), ..self }
    }

    /// Fails if the other side of a stream that agreed on this protocol version could not read the frame.
    pub fn check_readable(&self, agreed: u16) -> Result<(), Refusal> {
        if self.since <= agreed {
            return Ok(());
        }
        let message = format!(
            "the message needs version {} of the protocol, and the other side runs an older Abreast that speaks \
             version {agreed}; upgrade that side",
            self.since
        );
        Err(Refusal::new(ErrorCode::UnsupportedVersion, message))
    }

    pub fn with_id(mut self, id: u32) -> OutgoingFrame {
        self.head[12..PREFIX_LEN].copy_from_slice(&id.to_be_bytes());
        self
    }

    pub fn into_parts(self) -> impl Iterator<Item = Bytes> {
        std::iter::once(self.head.into()).chain(self.payload)
    }
}

pub async fn write(stream: &mut SendHalf, frames: impl IntoIterator<Item = OutgoingFrame>) -> Result<(), NetError> {
    stream.write_all(frames.into_iter().flat_map(OutgoingFrame::into_parts).collect()).await
}

/// Assembles frames from chunks of any size, and copies each byte once. It does no I/O.
pub struct Decoder {
    limits: Limits,
    prefix: Vec<u8>,
    body: BytesMut,
}

impl Decoder {
    /// The most memory that is allocated only because a prefix asks for it. The buffer of a larger frame grows as its
    /// bytes arrive.
    const MAX_PREALLOCATION: usize = 2 << 20;

    pub fn new(limits: Limits) -> Decoder {
        Decoder { limits, prefix: Vec::with_capacity(PREFIX_LEN), body: BytesMut::new() }
    }

    /// Takes bytes from the front of `input` until a frame is whole or `input` is empty.
    pub fn feed(&mut self, input: &mut (impl Buf + std::ops::Deref<Target = [u8]>)) -> Result<Option<Frame>, NetError> {
        let count = input.len().min(PREFIX_LEN - self.prefix.len());
        self.prefix.extend_from_slice(&input[..count]);
        input.advance(count);
        if self.prefix.len() < PREFIX_LEN {
            return Ok(None);
        }
        let mut prefix = &self.prefix[..];
        let header_len = prefix.get_u32() as usize;
        let payload_len = prefix.get_u32() as usize;
        for (part, len, limit) in
            [("header", header_len, self.limits.header), ("payload", payload_len, self.limits.payload)]
        {
            if len > limit {
                return Err(NetError::Oversized { part, len, limit });
            }
        }
        let len = header_len + payload_len;
        if self.body.is_empty() {
            self.body.reserve(len.min(Decoder::MAX_PREALLOCATION));
        }
        let count = input.len().min(len - self.body.len());
        self.body.extend_from_slice(&input[..count]);
        input.advance(count);
        if self.body.len() < len {
            return Ok(None);
        }
        let mut payload = std::mem::take(&mut self.body);
        let header = payload.split_to(header_len);
        let frame = Frame { kind: prefix.get_u16(), version: prefix.get_u16(), id: prefix.get_u32(), header, payload };
        self.prefix.clear();
        Ok(Some(frame))
    }
}

/// Reads frames from the receiving half of a stream.
pub struct FrameReader {
    stream: ReceiveHalf,
    decoder: Decoder,
}

impl FrameReader {
    pub fn new(stream: impl Into<ReceiveHalf>, limits: Limits) -> FrameReader {
        FrameReader { stream: stream.into(), decoder: Decoder::new(limits) }
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.decoder.limits = limits;
    }

    /// Reads the next frame. This is cancel safe. A clean end of the stream is also reported as [`NetError::Lost`].
    pub async fn next(&mut self) -> Result<Frame, NetError> {
        self.stream.read_until(|bytes| self.decoder.feed(bytes)).await
    }
}
