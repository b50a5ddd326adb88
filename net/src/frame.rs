//! Frames: a 16-byte prefix, an rkyv header, then raw bytes.
//!
//! The prefix is big-endian: header length (4), payload length (4), kind (2), version (2), request id (4). rkyv has
//! no schema evolution, so a released message never changes; a new version of its kind is added beside it.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor;
use rkyv::ser::allocator::ArenaHandle;

use crate::{ErrorCode, NetError, Refusal};

pub const PREFIX_LEN: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub header: usize,
    pub payload: usize,
}

impl Limits {
    pub const HELLO: Limits = Limits { header: 4 << 10, payload: 0 };
    /// What a node takes from a client: the largest batch that any topic allows.
    pub const REQUEST: Limits = Limits { header: 4 << 20, payload: abreast_record::MAX_BATCH_LEN };
    /// What is taken from a node: the metadata of the largest cluster.
    pub const FROM_NODE: Limits = Limits { header: 64 << 20, payload: 256 << 20 };
}

/// A frame's header.
pub trait Message:
    Sized
    + rkyv::Archive<
        Archived: for<'a> CheckBytes<HighValidator<'a, rancor::BoxedError>>
                      + rkyv::Deserialize<Self, HighDeserializer<rancor::BoxedError>>,
    > + for<'a> rkyv::Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, rancor::BoxedError>>
{
    const KIND: u16;
    /// The version of this kind of message. A kind and a version together name one layout, for good.
    const VERSION: u16 = 1;
    /// The first protocol version that has this message. It is never sent on a stream that agreed on an older one.
    const SINCE: u16 = 1;
}

impl Message for Refusal {
    const KIND: u16 = 0;
}

/// A frame that has arrived.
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

    /// Validates the header and reads it in place. A refusal in its stead becomes the error.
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

    pub fn unsupported(&self) -> Refusal {
        let message = format!("version {} of message kind {} is not known here", self.version, self.kind);
        Refusal::new(ErrorCode::UnsupportedVersion, message)
    }
}

fn malformed(error: rancor::BoxedError) -> NetError {
    NetError::Malformed(error.to_string().lines().next().unwrap_or_default().to_owned())
}

/// A frame ready to send. The payload is shared with whoever gave it, and never copied.
#[derive(Clone, Debug)]
pub struct Outgoing {
    head: Vec<u8>,
    payload: Vec<Bytes>,
    /// The oldest protocol version whose readers understand the frame.
    since: u16,
}

impl Outgoing {
    pub fn new<M: Message>(message: &M, payload: Vec<Bytes>) -> Outgoing {
        let mut head = Vec::with_capacity(96);
        head.resize(PREFIX_LEN, 0);
        // rkyv's pointers are relative, so the prefix before them does no harm.
        let mut head =
            rkyv::api::high::to_bytes_in::<_, rancor::BoxedError>(message, head).expect("a Vec takes any message");
        let header_len = head.len() - PREFIX_LEN;
        let mut prefix = &mut head[..PREFIX_LEN];
        prefix.put_u32(header_len as u32);
        prefix.put_u32(payload.iter().map(Bytes::len).sum::<usize>() as u32);
        prefix.put_u16(M::KIND);
        prefix.put_u16(M::VERSION);
        Outgoing { head, payload, since: M::SINCE }
    }

    pub fn of<M: Message>(message: &M) -> Outgoing {
        Outgoing::new(message, Vec::new())
    }

    /// For a frame whose payload holds something that is newer than its kind of message.
    pub fn needing_version(self, version: u16) -> Outgoing {
        Outgoing { since: self.since.max(version), ..self }
    }

    /// Fails if the other side of a stream that agreed on this protocol version could not read the frame.
    pub fn check_readable(&self, agreed: u16) -> Result<(), Refusal> {
        if self.since <= agreed {
            return Ok(());
        }
        let message = format!(
            "this needs version {} of the protocol, and the other side runs an older Abreast that speaks version \
             {agreed}; upgrade that side",
            self.since
        );
        Err(Refusal::new(ErrorCode::UnsupportedVersion, message))
    }

    pub fn with_id(mut self, id: u32) -> Outgoing {
        self.head[12..PREFIX_LEN].copy_from_slice(&id.to_be_bytes());
        self
    }

    pub fn into_parts(self) -> impl Iterator<Item = Bytes> {
        std::iter::once(self.head.into()).chain(self.payload)
    }
}

pub async fn write(stream: &mut quinn::SendStream, frames: impl IntoIterator<Item = Outgoing>) -> Result<(), NetError> {
    let mut parts: Vec<Bytes> = frames.into_iter().flat_map(Outgoing::into_parts).collect();
    Ok(stream.write_all_chunks(&mut parts).await?)
}

/// Gathers frames from chunks of any size, with one copy.
pub struct Decoder {
    limits: Limits,
    prefix: Vec<u8>,
    body: BytesMut,
}

impl Decoder {
    /// A frame is given this much memory on the word of its prefix. A larger one earns the rest by arriving.
    const TRUSTED_LEN: usize = 2 << 20;

    pub fn new(limits: Limits) -> Decoder {
        Decoder { limits, prefix: Vec::with_capacity(PREFIX_LEN), body: BytesMut::new() }
    }

    /// Takes bytes from the front of `input` until a frame is whole or `input` is empty.
    pub fn feed(&mut self, input: &mut Bytes) -> Result<Option<Frame>, NetError> {
        let count = input.len().min(PREFIX_LEN - self.prefix.len());
        self.prefix.extend_from_slice(&input[..count]);
        input.advance(count);
        if self.prefix.len() < PREFIX_LEN {
            return Ok(None);
        }
        let mut prefix = &self.prefix[..];
        let (header_len, payload_len) = (prefix.get_u32() as usize, prefix.get_u32() as usize);
        for (part, len, limit) in
            [("header", header_len, self.limits.header), ("payload", payload_len, self.limits.payload)]
        {
            if len > limit {
                return Err(NetError::Oversized { part, len, limit });
            }
        }
        let len = header_len + payload_len;
        if self.body.is_empty() {
            self.body.reserve(len.min(Decoder::TRUSTED_LEN));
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

pub struct FrameReader {
    stream: quinn::RecvStream,
    decoder: Decoder,
    chunks: Box<[Bytes; 32]>,
    unread: std::ops::Range<usize>,
}

impl FrameReader {
    pub fn new(stream: quinn::RecvStream, limits: Limits) -> FrameReader {
        FrameReader { stream, decoder: Decoder::new(limits), chunks: Box::default(), unread: 0..0 }
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.decoder.limits = limits;
    }

    /// Cancel safe. The end of the stream is an error like any other loss of it.
    pub async fn next(&mut self) -> Result<Frame, NetError> {
        loop {
            while !self.unread.is_empty() {
                let chunk = &mut self.chunks[self.unread.start];
                let frame = self.decoder.feed(chunk)?;
                if chunk.is_empty() {
                    *chunk = Bytes::new();
                    self.unread.start += 1;
                }
                if let Some(frame) = frame {
                    return Ok(frame);
                }
            }
            let count = self.stream.read_chunks(&mut self.chunks[..]).await?;
            self.unread = 0..count.ok_or_else(|| NetError::lost("the other side closed the stream"))?;
        }
    }
}
