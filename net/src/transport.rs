//! What QUIC and TCP have in common: a connection whose other side may have a certificate, and streams of bytes on it.

use bytes::Bytes;
use rustls::pki_types::CertificateDer;

use crate::{NetError, tcp};

/// What carries the native protocol. The frames, the encryption and the checks of certificates are the same on both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// QUIC, on the UDP port of each of a node's shards.
    #[default]
    Quic,
    /// TLS, on the node's one TCP port. It takes less CPU on a network with small packets, and works where UDP is
    /// blocked. Nodes before version 0.1.1 do not have it.
    Tcp,
}

/// A connection on which streams can be opened.
pub trait Connection {
    /// A QUIC connection has many streams at once. A TCP connection has one, and may open the next only after a login.
    fn open_stream(&self) -> impl Future<Output = Result<(SendHalf, ReceiveHalf), NetError>> + Send;

    /// The certificate that the other side presented in the handshake, and proved that it has the key for.
    fn peer_certificate(&self) -> Option<CertificateDer<'static>>;
}

impl Connection for quinn::Connection {
    async fn open_stream(&self) -> Result<(SendHalf, ReceiveHalf), NetError> {
        let (send, receive) = self.open_bi().await?;
        Ok((send.into(), receive.into()))
    }

    fn peer_certificate(&self) -> Option<CertificateDer<'static>> {
        self.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?.into_iter().next()
    }
}

/// The sending half of a stream.
pub enum SendHalf {
    Quic(quinn::SendStream),
    Tcp(tcp::TcpConnection),
}

impl SendHalf {
    /// Returns once the transport has taken all the parts. It is not cancel safe.
    pub async fn write_all(&mut self, parts: Vec<Bytes>) -> Result<(), NetError> {
        match self {
            SendHalf::Quic(stream) => Ok(stream.write_all_chunks(&mut join_small_parts(parts)).await?),
            SendHalf::Tcp(connection) => connection.write_all(&parts).await,
        }
    }

    /// Lets the other streams of a QUIC connection go first. On TCP, each stream has a connection of its own.
    pub fn lower_priority(&self) {
        if let SendHalf::Quic(stream) = self {
            let _ = stream.set_priority(-1);
        }
    }
}

/// Copies each run of small parts into one. For every packet, quinn searches all the unacknowledged parts of the stream,
/// so its time grows with the square of their number.
fn join_small_parts(parts: Vec<Bytes>) -> Vec<Bytes> {
    const SMALL_PART_BYTES: usize = 8 << 10;
    if parts.len() == 1 {
        return parts;
    }
    let runs = parts.chunk_by(|one, next| one.len().max(next.len()) < SMALL_PART_BYTES);
    runs.map(|run| if let [only] = run { only.clone() } else { run.concat().into() }).collect()
}

impl From<quinn::SendStream> for SendHalf {
    fn from(stream: quinn::SendStream) -> SendHalf {
        SendHalf::Quic(stream)
    }
}

/// The receiving half of a stream.
pub enum ReceiveHalf {
    Quic(QuicChunks),
    Tcp(tcp::TcpConnection),
}

impl ReceiveHalf {
    /// Passes the arriving bytes to `take` until it returns a value. `take` advances the slice past the bytes that it
    /// has used, and must use all of them if it returns `None`. This is cancel safe.
    pub(crate) async fn read_until<T>(
        &mut self,
        take: impl FnMut(&mut &[u8]) -> Result<Option<T>, NetError>,
    ) -> Result<T, NetError> {
        match self {
            ReceiveHalf::Quic(chunks) => chunks.read_until(take).await,
            ReceiveHalf::Tcp(connection) => connection.read_until(take).await,
        }
    }
}

impl From<quinn::RecvStream> for ReceiveHalf {
    fn from(stream: quinn::RecvStream) -> ReceiveHalf {
        let chunks = vec![Bytes::new(); CHUNKS_PER_READ].into();
        ReceiveHalf::Quic(QuicChunks { stream, chunks, unread: 0..0 })
    }
}

const CHUNKS_PER_READ: usize = 64;

/// A QUIC stream, and the chunks that have been taken from it. Each chunk is at most one packet.
pub struct QuicChunks {
    stream: quinn::RecvStream,
    chunks: Box<[Bytes]>,
    /// The indexes of the `chunks` that still hold bytes.
    unread: std::ops::Range<usize>,
}

impl QuicChunks {
    async fn read_until<T>(
        &mut self,
        mut take: impl FnMut(&mut &[u8]) -> Result<Option<T>, NetError>,
    ) -> Result<T, NetError> {
        loop {
            while !self.unread.is_empty() {
                let chunk = &mut self.chunks[self.unread.start];
                let mut rest = &chunk[..];
                let taken = take(&mut rest)?;
                if rest.is_empty() {
                    *chunk = Bytes::new();
                    self.unread.start += 1;
                } else {
                    *chunk = chunk.slice_ref(rest);
                }
                if let Some(value) = taken {
                    return Ok(value);
                }
            }
            let count = self.stream.read_chunks(&mut self.chunks).await?;
            self.unread = 0..count.ok_or_else(NetError::stream_closed)?;
        }
    }
}
