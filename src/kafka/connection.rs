//! One Kafka client's connection. Responses are sent in the order of their requests.
//!
//! A Produce request is passed to its replicas as soon as it arrives, so that several can be in flight. Any other
//! request waits for the requests before it, and no further request is read until its response has been sent.

use std::cell::{Cell, RefCell};
use std::io::IoSlice;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::time::{Instant, sleep, timeout};

use super::decode::DecodeError;
use super::first_batches::RefusedFirstBatches;
use super::login::Login;
use super::memory::{MemoryPool, MemoryPools, Reservation, UNTRACKED_BYTES};
use super::requests::{self, API_VERSIONS, PRODUCE, Request};
use super::{cluster, fetch, produce};
use crate::access::{ConnectionPermit, LOGIN_TIMEOUT};
use crate::broker::{Broker, ClientListener, ClientSession};
use crate::metadata::QuotaKind;

/// How many Produce requests of one connection may be waiting for their responses.
const MAX_IN_FLIGHT: u32 = 128;
const READ_BUFFER_BYTES: usize = 2048;
/// The most memory that a request is given on the strength of its length prefix alone. After that, the reservation
/// doubles each time the request has filled it.
const INITIAL_RESERVATION_BYTES: usize = 1 << 20;
/// The limit on the length of every request except Produce.
const MAX_NON_PRODUCE_BYTES: usize = 32 << 20;
/// A request of up to this length does not wait for memory, unless earlier requests are still in flight.
const SMALL_REQUEST_BYTES: usize = 1024;
/// Roughly how much memory each array item of a request takes while the request is handled.
const ITEM_BYTES: usize = 512;
/// How long responses are still sent after the node has stopped reading, as when the client has closed its side.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// The kernel's limit on the buffers of one vectored write.
const MAX_IO_SLICES: usize = 1024;

/// Why the node closes a connection.
#[derive(Debug, thiserror::Error)]
pub(super) enum ConnectionError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error(
        "a request has a length of {0} bytes: this is not Kafka's protocol, or socket.request.max.bytes is too low"
    )]
    Oversized(usize),
    #[error("the client was too slow, and held memory that other connections were waiting for")]
    TooSlow,
    #[error("the client was idle for connections.max.idle.ms")]
    Idle,
    #[error("{0}")]
    Refused(String),
}

/// The buffers that make up one response frame. If there are none, nothing is sent, as for `acks=0`.
pub(super) type EncodedResponse = Result<Vec<Bytes>, ConnectionError>;

/// The state of one client's connection, shared by the future that reads requests and the future that sends responses.
///
/// [`serve`] creates it. Each of the other files in this module adds the methods that handle its own requests.
pub(super) struct Connection {
    pub session: Rc<ClientSession>,
    pub listener: Arc<ClientListener>,
    pub permit: ConnectionPermit,
    /// The pool for responses, and for every request except Produce.
    pub memory: Rc<MemoryPool>,
    produce_memory: Rc<MemoryPool>,
    pub login: RefCell<Login>,
    /// The client has named itself as Apache Kafka's Java client in ApiVersions.
    pub is_java: Cell<bool>,
    /// The client has named itself as librdkafka, or as one of the clients that are built on it.
    pub is_librdkafka: Cell<bool>,
    /// The client has sent a Produce request.
    is_producer: Cell<bool>,
    pub refused_first_batches: RefCell<RefusedFirstBatches>,
    pub fetch_cache: RefCell<fetch::FetchCache>,
    /// The memory of the response that is being built or sent.
    pub response_memory: RefCell<Reservation>,
    idle_timeout: Duration,
    /// Each request holds one permit from before it is read until its response has been sent.
    slots: Semaphore,
}

/// A request that has been read, in the queue for its response to be sent.
struct PendingResponse<'a> {
    response: LocalBoxFuture<'a, EncodedResponse>,
    slot: SemaphorePermit<'a>,
}

/// Does the TLS handshake if the listener uses TLS, and serves requests until the connection ends.
pub(super) async fn serve(
    broker: Rc<Broker>,
    memory: MemoryPools,
    mut stream: TcpStream,
    client: SocketAddr,
    listener: Arc<ClientListener>,
    permit: ConnectionPermit,
) -> Result<(), ConnectionError> {
    stream.set_nodelay(true)?;
    broker.wait_for_connection_quota(client.ip()).await.map_err(ConnectionError::Refused)?;
    if !listener.config.uses_tls {
        let session = ClientSession::new(broker, listener.anonymous(client.ip()));
        return serve_session(session, listener, permit, memory, stream.split()).await;
    }
    let handshake = listener.accept_tls(stream, client.ip(), Instant::now() + LOGIN_TIMEOUT).await;
    let (stream, principal) = handshake.inspect_err(|_| broker.shared.metrics.refused_connections.inc())?;
    serve_session(ClientSession::new(broker, principal), listener, permit, memory, tokio::io::split(stream)).await
}

async fn serve_session(
    session: Rc<ClientSession>,
    listener: Arc<ClientListener>,
    permit: ConnectionPermit,
    MemoryPools { produce: produce_memory, general: memory, session_partitions }: MemoryPools,
    (reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
) -> Result<(), ConnectionError> {
    if session.check_authenticated().is_ok() {
        permit.mark_authenticated();
    }
    let image = session.broker().first_image().await.map_err(|refusal| ConnectionError::Refused(refusal.message))?;
    let connection = Connection {
        listener,
        permit,
        login: RefCell::default(),
        is_java: Cell::new(false),
        is_librdkafka: Cell::new(false),
        is_producer: Cell::new(false),
        refused_first_batches: RefCell::default(),
        fetch_cache: RefCell::new(fetch::FetchCache::new(session_partitions)),
        response_memory: RefCell::new(memory.empty_reservation()),
        memory,
        produce_memory,
        idle_timeout: image.cluster_settings().connection_idle_timeout,
        slots: Semaphore::new(MAX_IN_FLIGHT as usize),
        session,
    };
    drop(image);
    let (queue, mut pending) = mpsc::unbounded_channel::<PendingResponse>();
    let login_check = async {
        sleep(LOGIN_TIMEOUT).await;
        // A login that has expired since is noticed at the client's next request.
        if connection.session.principal().is_anonymous() { connection.session.check_authenticated() } else { Ok(()) }
    };
    let sending = async {
        while let Some(PendingResponse { response, slot: _slot }) = pending.recv().await {
            connection.send(&mut writer, response.await?).await?;
        }
        Ok(())
    };
    let mut sending = std::pin::pin!(sending);
    let serving = async {
        tokio::select! {
            result = connection.read_requests(BufReader::with_capacity(READ_BUFFER_BYTES, reader), queue) => {
                let _ = timeout(DRAIN_TIMEOUT, sending).await;
                result
            }
            result = &mut sending => result,
            Err(refusal) = login_check => Err(ConnectionError::Refused(refusal.message)),
        }
    };
    connection.session.charging_time(serving).await
}

impl Connection {
    /// Reads requests and queues their responses, until the client closes its side of the connection.
    async fn read_requests<'a>(
        &'a self,
        mut reader: BufReader<impl AsyncRead + Unpin>,
        queue: mpsc::UnboundedSender<PendingResponse<'a>>,
    ) -> Result<(), ConnectionError> {
        let mut must_drain = false;
        loop {
            let slot = self.slots.acquire().await.map_err(|_| ConnectionError::Idle)?;
            if !self.wait_for_request(&mut reader).await? {
                return Ok(());
            }
            if must_drain {
                self.wait_for_earlier_responses().await;
            }
            let (frame, mut reservation) =
                timeout(self.idle_timeout, self.read_frame(&mut reader)).await.or(Err(ConnectionError::Idle))??;
            if self.login.borrow().expects_raw_message() {
                let _ =
                    queue.send(PendingResponse { response: self.handle_raw_sasl_message(frame).boxed_local(), slot });
                continue;
            }
            let frame_len = frame.len();
            let decoded = requests::decode(frame);
            if let Ok((header, request)) = &decoded {
                self.check_login_state(request)?;
                self.session.set_client_id(&header.client_id);
            }
            let cost = frame_len + decoded.as_ref().map_or(0, |(header, _)| header.items * ITEM_BYTES);
            reservation.set(self.counted_bytes(cost));
            let response = match decoded {
                Ok((header, Request::Produce(request))) => {
                    self.is_producer.set(true);
                    self.session.charge_bytes(QuotaKind::ProducedBytes, frame_len);
                    let produce = self.begin_produce(header, request, frame_len).await;
                    if self.produce_memory.is_used_beyond(4) {
                        self.release_batches(&produce, &mut reservation, cost - frame_len).await;
                    }
                    // While memory is short, each connection has one request in flight, so that every client gets a turn.
                    must_drain = produce.has_first_batch || self.produce_memory.is_used_beyond(2);
                    self.finish_produce(produce).inspect(move |_| drop(reservation)).boxed_local()
                }
                Ok((header, request)) => {
                    must_drain = true;
                    // Only one request other than Produce is in flight at a time, so a small one need not be counted.
                    if cost <= UNTRACKED_BYTES {
                        reservation.set(0);
                    }
                    self.handle_request(header, request, reservation).boxed_local()
                }
                Err(DecodeError::Unsupported { api_key: API_VERSIONS, correlation_id, .. }) => {
                    std::future::ready(cluster::unsupported_api_versions(correlation_id)).boxed_local()
                }
                Err(error) => return Err(error.into()),
            };
            let _ = queue.send(PendingResponse { response, slot });
        }
    }

    /// Shrinks the reservation of a Produce request to `remaining_bytes`, as soon as the disk keeps up. From then on the
    /// limits of the logs cover the request's batches. So writes that wait for a stalled follower cannot fill the pool.
    async fn release_batches(
        &self,
        produce: &produce::PendingProduce,
        reservation: &mut Reservation,
        remaining_bytes: usize,
    ) {
        // The replicas of this shard queue their batches for the disk only when this task yields.
        tokio::task::yield_now().await;
        self.session.broker().wait_for_write_capacity(produce.partitions()).await;
        reservation.set(self.counted_bytes(remaining_bytes));
    }

    /// How much of a request's memory counts against its pool. A small request that is alone in flight is free.
    fn counted_bytes(&self, bytes: usize) -> usize {
        if bytes > UNTRACKED_BYTES || self.has_earlier_requests() { bytes } else { 0 }
    }

    /// Waits for the first byte of the next request. Returns false if the client has closed the connection.
    async fn wait_for_request(&self, reader: &mut BufReader<impl AsyncRead + Unpin>) -> Result<bool, ConnectionError> {
        let idle = async {
            self.wait_for_earlier_responses().await;
            sleep(self.idle_timeout).await;
        };
        tokio::select! {
            biased;
            arrived = reader.fill_buf() => Ok(!arrived?.is_empty()),
            () = idle => Err(ConnectionError::Idle),
        }
    }

    /// Waits until every earlier response has been sent. The caller must hold the slot for the next request.
    async fn wait_for_earlier_responses(&self) {
        drop(self.slots.acquire_many(MAX_IN_FLIGHT - 1).await);
    }

    fn has_earlier_requests(&self) -> bool {
        self.slots.available_permits() + 1 < MAX_IN_FLIGHT as usize
    }

    /// Reads one request frame, and reserves memory for it as it arrives.
    async fn read_frame(
        &self,
        reader: &mut BufReader<impl AsyncRead + Unpin>,
    ) -> Result<(BytesMut, Reservation), ConnectionError> {
        let len = reader.read_u32().await? as usize;
        if len > self.session.broker().shared.config.node.max_request_bytes
            || (len > UNTRACKED_BYTES && self.session.check_authenticated().is_err())
        {
            return Err(ConnectionError::Oversized(len));
        }
        let mut frame = BytesMut::new();
        let transferred = Cell::new(0);
        fill(reader, &mut frame, len.min(UNTRACKED_BYTES), &transferred).await?;
        let is_produce = frame.starts_with(&PRODUCE.to_be_bytes());
        if len > MAX_NON_PRODUCE_BYTES && !is_produce {
            return Err(ConnectionError::Oversized(len));
        }
        // The client waits here, where its request holds no memory yet.
        self.session.wait_for_quota(QuotaKind::RequestTime).await;
        if is_produce {
            self.session.wait_for_quota(QuotaKind::ProducedBytes).await;
        }
        let memory = if is_produce { &self.produce_memory } else { &self.memory };
        let mut reservation = memory.empty_reservation();
        if len > SMALL_REQUEST_BYTES || self.has_earlier_requests() {
            reservation.grow(len.min(INITIAL_RESERVATION_BYTES)).await;
        }
        let rest = async {
            while frame.len() < len {
                let until = len.min(INITIAL_RESERVATION_BYTES.max(2 * frame.len()));
                reservation.grow(until).await;
                fill(reader, &mut frame, until, &transferred).await?;
            }
            // Other requests may have taken the pool past its limit in the meantime, and decoding this request may do
            // the same. So the limit is checked once more before decoding.
            if len > UNTRACKED_BYTES {
                reservation.grow(len).await;
            }
            Ok::<_, ConnectionError>(())
        };
        tokio::select! {
            biased;
            arrived = rest => arrived?,
            () = memory.wait_until_overdue(Instant::now(), &transferred) => return Err(ConnectionError::TooSlow),
        }
        Ok((frame, reservation))
    }

    async fn send(&self, writer: &mut (impl AsyncWrite + Unpin), parts: Vec<Bytes>) -> Result<(), ConnectionError> {
        let len = parts.iter().map(Bytes::len).sum::<usize>();
        let transferred = Cell::new(0);
        self.response_memory.borrow_mut().set(if len > UNTRACKED_BYTES { len } else { 0 });
        let started = Instant::now();
        let mut slices: Vec<IoSlice> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let writing = async {
            let mut unsent = &mut slices[..];
            while transferred.get() < len {
                let count = writer.write_vectored(&unsent[..unsent.len().min(MAX_IO_SLICES)]).await?;
                IoSlice::advance_slices(&mut unsent, count);
                transferred.update(|transferred| transferred + count);
            }
            Ok::<_, ConnectionError>(writer.flush().await?)
        };
        tokio::select! {
            biased;
            written = timeout(self.idle_timeout, writing) => written.or(Err(ConnectionError::Idle))??,
            () = self.memory.wait_until_overdue(started, &transferred) => return Err(ConnectionError::TooSlow),
            // The Produce requests that are queued behind a response may hold memory.
            () = self.produce_memory.wait_until_overdue(started, &transferred), if self.is_producer.get() => {
                return Err(ConnectionError::TooSlow);
            }
        }
        self.response_memory.borrow_mut().set(0);
        Ok(())
    }
}

/// Reads until `frame` is `until` bytes long, and keeps `transferred` equal to the length of `frame`.
async fn fill(
    reader: &mut BufReader<impl AsyncRead + Unpin>,
    frame: &mut BytesMut,
    until: usize,
    transferred: &Cell<usize>,
) -> std::io::Result<()> {
    frame.reserve(until - frame.len());
    while frame.len() < until {
        let missing = until - frame.len();
        if reader.read_buf(&mut (&mut *frame).limit(missing)).await? == 0 {
            return Err(std::io::ErrorKind::UnexpectedEof.into());
        }
        transferred.set(frame.len());
    }
    Ok(())
}
