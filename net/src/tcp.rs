//! The native protocol on TLS and TCP. Each stream has a connection of its own.
//!
//! The connections go to the port that Kafka's clients use. Each begins with a preamble of eight bytes in the clear,
//! which names the shard that is to serve it. The first byte can begin neither a Kafka request nor a TLS handshake.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Poll, ready};
use std::time::Duration;

use abreast_record::NodeId;
use bytes::Bytes;
use rustls::pki_types::{CertificateDer, ServerName};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::NetError;
use crate::quic::{IDLE_TIMEOUT, KEEP_ALIVE_INTERVAL};
use crate::tls::{self, ClientTls, Credentials};
use crate::transport::{Connection, ReceiveHalf, SendHalf};

/// The preamble is these bytes, and then the number of the shard in two bytes, big-endian.
pub const MAGIC: [u8; 6] = *b"\xABreast";
/// rustls reads 4 KiB at a time, which would be a system call each without this buffer.
const READ_BUFFER_BYTES: usize = 128 << 10;
/// How much is encrypted before it is given to the kernel.
const WRITE_BUFFER_BYTES: usize = 256 << 10;
const MAX_PARTS_PER_WRITE: usize = 256;
/// How long the side that accepted a connection waits for the other side to read. A consumer may pause for this long,
/// and then has to connect again.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(300);

type Tls = TlsStream<BufReader<TcpStream>>;

/// One TLS connection. The two halves of its stream are clones of it, and it closes when the last clone is dropped.
#[derive(Clone)]
pub struct TcpConnection(Arc<Mutex<Tls>>);

/// A reference to a connection that does not keep it open.
pub(crate) struct WeakConnection(Weak<Mutex<Tls>>);

impl WeakConnection {
    pub fn is_open(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// Makes all reads and writes on the connection fail.
    pub fn close(&self) {
        if let Some(connection) = self.0.upgrade().map(TcpConnection) {
            let _ = SockRef::from(connection.lock().get_ref().0.get_ref()).shutdown(Shutdown::Both);
        }
    }
}

/// Sets a socket up so that a host that has gone is noticed: after `timeout` while data is unacknowledged or unread,
/// and by keep-alive probes otherwise.
fn prepare(stream: TcpStream, timeout: Duration) -> io::Result<BufReader<TcpStream>> {
    let socket = SockRef::from(&stream);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(timeout / 2).with_interval(KEEP_ALIVE_INTERVAL))?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(timeout))?;
    Ok(BufReader::with_capacity(READ_BUFFER_BYTES, stream))
}

/// Returns the shard that the preamble names.
pub async fn read_preamble(stream: &mut TcpStream) -> Result<usize, NetError> {
    let mut preamble = [0; MAGIC.len() + 2];
    stream.read_exact(&mut preamble).await?;
    match preamble {
        [magic @ .., high, low] if magic == MAGIC => Ok(u16::from_be_bytes([high, low]).into()),
        _ => Err(NetError::Malformed("the connection does not begin with Abreast's preamble".into())),
    }
}

impl TcpConnection {
    /// If `node` is given, the server's certificate must be that node's.
    pub(crate) async fn connect(
        trust: &ClientTls,
        remote: SocketAddr,
        shard: u16,
        node: Option<NodeId>,
    ) -> Result<TcpConnection, NetError> {
        let lost = |error| NetError::lost(format!("TCP {remote}: {error}"));
        let mut stream = prepare(TcpStream::connect(remote).await.map_err(lost)?, IDLE_TIMEOUT)?;
        stream.write_all(&[&MAGIC[..], &shard.to_be_bytes()].concat()).await.map_err(lost)?;
        let name = ServerName::try_from(tls::server_name(node)).map_err(NetError::lost)?;
        match TlsConnector::from(trust.for_tcp()).connect(name, stream).await.map_err(NetError::from) {
            Ok(tls) => Ok(TcpConnection::new(tls.into())),
            Err(NetError::Lost(cause)) => Err(NetError::lost(format!(
                "TCP {remote} closed the connection, so it is too busy or is not Abreast 0.1.1 or later ({cause})"
            ))),
            Err(error) => Err(error),
        }
    }

    /// Does the TLS handshake on a connection whose preamble has been read.
    pub async fn accept(stream: TcpStream, credentials: &Credentials) -> Result<TcpConnection, NetError> {
        let stream = prepare(stream, UNREAD_TIMEOUT)?;
        Ok(TcpConnection::new(TlsAcceptor::from(credentials.for_native_tcp()).accept(stream).await?.into()))
    }

    fn new(mut tls: Tls) -> TcpConnection {
        match &mut tls {
            TlsStream::Client(tls) => tls.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER_BYTES)),
            TlsStream::Server(tls) => tls.get_mut().1.set_buffer_limit(Some(WRITE_BUFFER_BYTES)),
        }
        TcpConnection(Arc::new(Mutex::new(tls)))
    }

    pub(crate) fn downgrade(&self) -> WeakConnection {
        WeakConnection(Arc::downgrade(&self.0))
    }

    pub fn halves(&self) -> (SendHalf, ReceiveHalf) {
        (SendHalf::Tcp(self.clone()), ReceiveHalf::Tcp(self.clone()))
    }

    /// The lock is held for one poll at a time. On a node, both halves are on one thread, so nobody ever waits for it.
    fn lock(&self) -> MutexGuard<'_, Tls> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) async fn write_all(&self, parts: &[Bytes]) -> Result<(), NetError> {
        let mut slices: Vec<_> = parts.iter().filter(|part| !part.is_empty()).map(|part| IoSlice::new(part)).collect();
        let mut unsent = &mut slices[..];
        while !unsent.is_empty() {
            let some = &unsent[..unsent.len().min(MAX_PARTS_PER_WRITE)];
            match poll_fn(|context| Pin::new(&mut *self.lock()).poll_write_vectored(context, some)).await? {
                0 => return Err(NetError::stream_closed()),
                count => IoSlice::advance_slices(&mut unsent, count),
            }
        }
        Ok(poll_fn(|context| Pin::new(&mut *self.lock()).poll_flush(context)).await?)
    }

    /// See [`ReceiveHalf::read_until`]. The bytes that `take` leaves stay in the connection.
    pub(crate) async fn read_until<T>(
        &self,
        mut take: impl FnMut(&mut &[u8]) -> Result<Option<T>, NetError>,
    ) -> Result<T, NetError> {
        poll_fn(|context| {
            let mut tls = self.lock();
            loop {
                let arrived = ready!(Pin::new(&mut *tls).poll_fill_buf(context))?;
                if arrived.is_empty() {
                    return Poll::Ready(Err(NetError::stream_closed()));
                }
                let mut rest = arrived;
                let taken = take(&mut rest)?;
                let used = arrived.len() - rest.len();
                Pin::new(&mut *tls).consume(used);
                if let Some(value) = taken {
                    return Poll::Ready(Ok(value));
                }
            }
        })
        .await
    }
}

impl Connection for TcpConnection {
    async fn open_stream(&self) -> Result<(SendHalf, ReceiveHalf), NetError> {
        Ok(self.halves())
    }

    fn peer_certificate(&self) -> Option<CertificateDer<'static>> {
        Some(self.lock().get_ref().1.peer_certificates()?.first()?.clone().into_owned())
    }
}
