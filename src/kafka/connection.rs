//! One client's connection. Responses keep the order of their requests.
//!
//! Writes are handed to their replicas as they arrive, so that several are in flight. Any other request waits for
//! those before it, and nothing more is read until it is answered.

use std::cell::{Cell, RefCell};
use std::io::IoSlice;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::time::{Instant, sleep, timeout};

use super::decode::DecodeError;
use super::login::Login;
use super::memory::{Held, Memory, UNCOUNTED};
use super::requests::{self, API_VERSIONS, PRODUCE, Request};
use super::{cluster, fetch, produce};
use crate::access::{ConnectionPermit, LOGIN_TIMEOUT, Principal};
use crate::broker::{Broker, ClientSession};

/// Writes that may be unanswered at once.
const IN_FLIGHT: u32 = 128;
const READ_AHEAD: usize = 2048;
/// A request is given this much memory once it has begun to arrive. A larger one earns the rest by arriving.
const TRUSTED_LEN: usize = 1 << 20;
/// The longest request that is not a write.
const MAX_OTHER_LEN: usize = 32 << 20;
/// A request of up to this length is decoded however short memory is.
const TINY: usize = 1024;
/// Roughly what each of a request's array items takes while it is being answered.
const ITEM_BYTES: usize = 512;
/// How long requests go on being answered after the client has closed its side.
const PARTING: Duration = Duration::from_secs(1);
/// The kernel's limit on the buffers of one vectored write.
const MAX_PARTS: usize = 1024;

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
pub(super) enum Hangup {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error("a request claims {0} bytes, so this is not Kafka's protocol, or socket.request.max.bytes is too low")]
    Oversized(usize),
    #[error("it held memory that others were waiting for")]
    TooSlow,
    #[error("it was idle for connections.max.idle.ms")]
    Idle,
    #[error("{0}")]
    Refused(String),
}

/// A whole frame, in parts. With none, nothing is sent.
pub(super) type Response = Result<Vec<Bytes>, Hangup>;

pub(super) struct Connection {
    pub session: Rc<ClientSession>,
    pub permit: ConnectionPermit,
    pub memory: Rc<Memory>,
    pub login: RefCell<Login>,
    /// The client has said that it is Kafka's own.
    pub is_java: Cell<bool>,
    pub refused_firsts: RefCell<produce::RefusedFirsts>,
    pub watches: RefCell<fetch::Watches>,
    /// For the response that is being gathered or sent.
    pub response_memory: RefCell<Held>,
    idle_limit: Duration,
    slots: Semaphore,
}

type Pending<'a> = (LocalBoxFuture<'a, Response>, SemaphorePermit<'a>);

pub(super) async fn serve(
    broker: Rc<Broker>,
    memory: Rc<Memory>,
    stream: std::net::TcpStream,
    peer: SocketAddr,
) -> Result<(), Hangup> {
    let permit = broker.shared.authorizer.admit(peer.ip()).map_err(Hangup::Refused)?;
    stream.set_nodelay(true)?;
    let mut stream = TcpStream::from_std(stream)?;
    if !broker.shared.config.node.uses_tls() {
        return converse(ClientSession::new(broker, Principal::new(peer.ip(), None)), permit, memory, stream.split())
            .await;
    }
    let (stream, principal) = broker.shared.accept_tls(stream, peer.ip(), Instant::now() + LOGIN_TIMEOUT).await?;
    converse(ClientSession::new(broker, principal), permit, memory, tokio::io::split(stream)).await
}

async fn converse(
    session: Rc<ClientSession>,
    permit: ConnectionPermit,
    memory: Rc<Memory>,
    (incoming, mut outgoing): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
) -> Result<(), Hangup> {
    if session.check_authenticated().is_ok() {
        permit.mark_authenticated();
    }
    let image = session.broker().first_image().await.map_err(|refusal| Hangup::Refused(refusal.message))?;
    let connection = Connection {
        permit,
        login: RefCell::default(),
        is_java: Cell::new(false),
        refused_firsts: RefCell::default(),
        watches: RefCell::default(),
        response_memory: RefCell::new(memory.nothing()),
        memory,
        idle_limit: image.cluster_settings().connection_idle_timeout,
        slots: Semaphore::new(IN_FLIGHT as usize),
        session,
    };
    drop(image);
    let (queue, mut pending) = mpsc::unbounded_channel::<Pending>();
    let overstays = async {
        sleep(LOGIN_TIMEOUT).await;
        connection.session.check_authenticated()
    };
    let answering = async {
        while let Some((response, _slot)) = pending.recv().await {
            connection.send(&mut outgoing, response.await?).await?;
        }
        Ok(())
    };
    let mut answering = std::pin::pin!(answering);
    tokio::select! {
        ended = connection.listen(BufReader::with_capacity(READ_AHEAD, incoming), queue) => {
            let _ = timeout(PARTING, answering).await;
            ended
        }
        ended = &mut answering => ended,
        Err(refusal) = overstays => Err(Hangup::Refused(refusal.message)),
    }
}

impl Connection {
    async fn listen<'a>(
        &'a self,
        mut incoming: BufReader<impl AsyncRead + Unpin>,
        queue: mpsc::UnboundedSender<Pending<'a>>,
    ) -> Result<(), Hangup> {
        let mut must_drain = false;
        loop {
            let slot = self.slots.acquire().await.map_err(|_| Hangup::Idle)?;
            if !self.await_request(&mut incoming).await? {
                return Ok(());
            }
            if must_drain {
                self.drained().await;
            }
            let (frame, mut held) =
                timeout(self.idle_limit, self.receive(&mut incoming)).await.or(Err(Hangup::Idle))??;
            if self.login.borrow().is_unframed() {
                let _ = queue.send((self.log_in_unframed(frame).boxed_local(), slot));
                continue;
            }
            let (frame_len, decoded) = (frame.len(), requests::decode(frame));
            if let Ok((_, request)) = &decoded {
                self.check_turn(request)?;
            }
            let cost = frame_len + decoded.as_ref().map_or(0, |(header, _)| header.items * ITEM_BYTES);
            held.set(if cost > UNCOUNTED || self.has_earlier_requests() { cost } else { 0 });
            let response = match decoded {
                Ok((header, Request::Produce(request))) => {
                    let writes = self.begin_produce(header, request, frame_len).await;
                    must_drain = writes.has_first_batch;
                    self.finish_produce(writes).inspect(move |_| drop(held)).boxed_local()
                }
                Ok((header, request)) => {
                    must_drain = true;
                    // There is only one such request at a time.
                    if cost <= UNCOUNTED {
                        held.set(0);
                    }
                    self.answer(header, request, held).boxed_local()
                }
                Err(DecodeError::Unsupported { key: API_VERSIONS, correlation, .. }) => {
                    std::future::ready(cluster::unknown_api_versions(correlation)).boxed_local()
                }
                Err(error) => return Err(error.into()),
            };
            let _ = queue.send((response, slot));
        }
    }

    /// Returns false if the client has closed the connection.
    async fn await_request(&self, incoming: &mut BufReader<impl AsyncRead + Unpin>) -> Result<bool, Hangup> {
        let idle = async {
            self.drained().await;
            sleep(self.idle_limit).await;
        };
        tokio::select! {
            biased;
            arrived = incoming.fill_buf() => Ok(!arrived?.is_empty()),
            () = idle => Err(Hangup::Idle),
        }
    }

    /// Waits until every earlier request is answered. The caller has the slot for the next.
    async fn drained(&self) {
        drop(self.slots.acquire_many(IN_FLIGHT - 1).await);
    }

    fn has_earlier_requests(&self) -> bool {
        self.slots.available_permits() + 1 < IN_FLIGHT as usize
    }

    async fn receive(&self, incoming: &mut BufReader<impl AsyncRead + Unpin>) -> Result<(BytesMut, Held), Hangup> {
        let (memory, len) = (&self.memory, incoming.read_u32().await? as usize);
        if len > self.session.broker().shared.config.node.max_request_bytes
            || (len > UNCOUNTED && self.session.check_authenticated().is_err())
        {
            return Err(Hangup::Oversized(len));
        }
        let (mut held, mut frame, moved) = (memory.nothing(), BytesMut::new(), Cell::new(0));
        fill(incoming, &mut frame, len.min(UNCOUNTED), &moved).await?;
        if len > MAX_OTHER_LEN && !frame.starts_with(&PRODUCE.to_be_bytes()) {
            return Err(Hangup::Oversized(len));
        }
        if len > TINY || self.has_earlier_requests() {
            held.grow(len.min(TRUSTED_LEN)).await;
        }
        let rest = async {
            while frame.len() < len {
                let until = len.min(TRUSTED_LEN.max(2 * frame.len()));
                held.grow(until).await;
                fill(incoming, &mut frame, until, &moved).await?;
            }
            // Others may have gone past the limit meanwhile, as this one may when it is decoded.
            if len > UNCOUNTED {
                held.grow(len).await;
            }
            Ok::<_, Hangup>(())
        };
        tokio::select! {
            biased;
            arrived = rest => arrived?,
            () = memory.overdue(Instant::now(), &moved) => return Err(Hangup::TooSlow),
        }
        Ok((frame, held))
    }

    async fn send(&self, outgoing: &mut (impl AsyncWrite + Unpin), parts: Vec<Bytes>) -> Result<(), Hangup> {
        let (len, moved) = (parts.iter().map(Bytes::len).sum::<usize>(), Cell::new(0));
        self.response_memory.borrow_mut().set(if len > UNCOUNTED { len } else { 0 });
        let mut slices: Vec<IoSlice> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let writing = async {
            let mut left = &mut slices[..];
            while moved.get() < len {
                let count = outgoing.write_vectored(&left[..left.len().min(MAX_PARTS)]).await?;
                IoSlice::advance_slices(&mut left, count);
                moved.update(|moved| moved + count);
            }
            Ok::<_, Hangup>(outgoing.flush().await?)
        };
        tokio::select! {
            biased;
            written = timeout(self.idle_limit, writing) => written.or(Err(Hangup::Idle))??,
            // Even a short response may have requests behind it that hold memory.
            () = self.memory.overdue(Instant::now(), &moved) => return Err(Hangup::TooSlow),
        }
        self.response_memory.borrow_mut().set(0);
        Ok(())
    }
}

async fn fill(
    incoming: &mut BufReader<impl AsyncRead + Unpin>,
    frame: &mut BytesMut,
    until: usize,
    moved: &Cell<usize>,
) -> std::io::Result<()> {
    frame.reserve(until - frame.len());
    while frame.len() < until {
        let wanted = until - frame.len();
        if incoming.read_buf(&mut (&mut *frame).limit(wanted)).await? == 0 {
            return Err(std::io::ErrorKind::UnexpectedEof.into());
        }
        moved.set(frame.len());
    }
    Ok(())
}
