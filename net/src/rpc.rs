//! Requests and replies on one stream. Requests are handled in the order sent, and replies come in any order.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::frame::{self, Frame, FrameReader, Message, Outgoing};
use crate::hello::Stream;
use crate::{NetError, Refusal};

/// A node reads no more from a stream while this many of its requests are unanswered.
pub const MAX_IN_FLIGHT: usize = 16_384;
/// A long request counts as several.
const HEADER_BYTES_PER_SLOT: usize = 256;
const FRAMES_PER_WRITE: usize = 256;

pub trait Request: Message {
    type Reply: Message;
}

type Answer = oneshot::Sender<Result<Frame, NetError>>;

enum Call {
    Answered(Outgoing, Answer),
    OneWay(Outgoing, oneshot::Sender<()>),
}

/// Sends requests. The stream closes when the last clone is dropped.
#[derive(Clone)]
pub struct Caller {
    calls: mpsc::UnboundedSender<Call>,
    version: u16,
}

impl Caller {
    pub fn spawn(stream: Stream) -> Caller {
        Caller::spawn_paced(stream, None)
    }

    /// With `room`, no reply is read while it has no permit, which holds the node back in turn.
    pub fn spawn_paced(stream: Stream, room: Option<Arc<Semaphore>>) -> Caller {
        let (calls, queue) = mpsc::unbounded_channel();
        let version = stream.version;
        tokio::spawn(drive_calls(stream, queue, room));
        Caller { calls, version }
    }

    /// The protocol version that the stream agreed on.
    pub fn version(&self) -> u16 {
        self.version
    }

    pub fn is_closed(&self) -> bool {
        self.calls.is_closed()
    }

    /// Queues the request at once, whether or not the reply is awaited. The caller bounds how many it has out.
    ///
    /// A request that is newer than the stream's protocol version is not sent, and fails with `UnsupportedVersion`.
    pub fn send(&self, request: Outgoing) -> PendingReply {
        let (answer, reply) = oneshot::channel();
        match request.check_readable(self.version) {
            Ok(()) => drop(self.calls.send(Call::Answered(request, answer))),
            Err(refusal) => drop(answer.send(Err(refusal.into()))),
        }
        PendingReply(reply)
    }

    /// Queues a request that has no reply. The future ends when QUIC has taken it.
    pub fn send_one_way(&self, request: Outgoing) -> impl Future<Output = Result<(), NetError>> + use<> {
        let (taken, handed_over) = oneshot::channel();
        let queued = request.check_readable(self.version).map(|()| drop(self.calls.send(Call::OneWay(request, taken))));
        async {
            queued?;
            handed_over.await.map_err(|_| NetError::lost("the stream is closed"))
        }
    }

    pub async fn call<R: Request>(&self, request: &R) -> Result<R::Reply, NetError> {
        self.send(Outgoing::of(request)).await?.decode()
    }
}

pub struct PendingReply(oneshot::Receiver<Result<Frame, NetError>>);

impl Future for PendingReply {
    type Output = Result<Frame, NetError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(
            ready!(Pin::new(&mut self.0).poll(context)).unwrap_or_else(|_| Err(NetError::lost("the stream is closed"))),
        )
    }
}

async fn drive_calls(stream: Stream, mut queue: mpsc::UnboundedReceiver<Call>, room: Option<Arc<Semaphore>>) {
    let Stream { mut send, mut frames, .. } = stream;
    let (sent, mut newly_sent) = mpsc::unbounded_channel::<(u32, Answer)>();
    let mut waiting = FxHashMap::<u32, Answer>::default();
    let writing = async {
        let (mut calls, mut last_id) = (Vec::new(), 0u32);
        while queue.recv_many(&mut calls, FRAMES_PER_WRITE).await > 0 {
            let (mut requests, mut one_way) = (Vec::new(), Vec::new());
            for call in calls.drain(..) {
                last_id = last_id.checked_add(1).unwrap_or(1);
                match call {
                    // It was given up while it queued.
                    Call::Answered(_, answer) if answer.is_closed() => {}
                    Call::Answered(request, answer) => {
                        let _ = sent.send((last_id, answer));
                        requests.push(request.with_id(last_id));
                    }
                    Call::OneWay(request, taken) => {
                        one_way.push(taken);
                        requests.push(request.with_id(last_id));
                    }
                }
            }
            if frame::write(&mut send, requests).await.is_err() {
                // The reading side learns the cause, which may be a refusal that is still on its way.
                return std::future::pending().await;
            }
            one_way.into_iter().for_each(|taken| taken.send(()).unwrap_or(()));
        }
        Ok(())
    };
    let reading = async {
        loop {
            if let Some(room) = &room {
                drop(room.acquire().await);
            }
            let frame = frames.next().await?;
            if frame.id == 0 {
                return Err(frame.decode::<Refusal>()?.into());
            }
            waiting.extend(std::iter::from_fn(|| newly_sent.try_recv().ok()));
            if let Some(answer) = waiting.remove(&frame.id) {
                let _ = answer.send(Ok(frame));
                if room.is_some() {
                    tokio::task::yield_now().await;
                }
            }
        }
    };
    let outcome: Result<(), NetError> = tokio::select! { done = writing => done, failed = reading => failed };
    queue.close();
    if let Err(error) = outcome {
        // Even a refusal of the stream says nothing of what became of each request on it.
        let error = if let NetError::Lost(_) = error { error } else { NetError::lost(error) };
        waiting.extend(std::iter::from_fn(|| newly_sent.try_recv().ok()));
        waiting.into_values().for_each(|answer| drop(answer.send(Err(error.clone()))));
    }
}

struct Reply {
    frame: Outgoing,
    /// Released once the frame has been handed to QUIC.
    _held: [Option<OwnedSemaphorePermit>; 2],
}

/// The right to answer one request.
pub struct Responder {
    id: u32,
    version: u16,
    replies: mpsc::UnboundedSender<Reply>,
    slot: OwnedSemaphorePermit,
}

impl Responder {
    /// The protocol version that the request's stream agreed on.
    pub fn version(&self) -> u16 {
        self.version
    }

    pub fn reply<M: Message>(self, outcome: Result<M, Refusal>) {
        match outcome {
            Ok(message) => self.reply_with(&message, Vec::new(), None),
            Err(refusal) => self.refuse(refusal),
        }
    }

    pub fn refuse(self, refusal: Refusal) {
        self.reply_with(&refusal, Vec::new(), None);
    }

    /// `budget` is held until the payload has left this queue.
    pub fn reply_with<M: Message>(self, message: &M, payload: Vec<Bytes>, budget: Option<OwnedSemaphorePermit>) {
        let frame = Outgoing::new(message, payload);
        let frame = frame.check_readable(self.version).map_or_else(|refusal| Outgoing::of(&refusal), |()| frame);
        let frame = frame.with_id(self.id);
        let _ = self.replies.send(Reply { frame, _held: [Some(self.slot), budget] });
    }

    /// Answers nothing, for a request whose sender expects nothing.
    pub fn skip(self) {}

    /// Resolves when the stream has ended, so that no reply can be delivered.
    pub async fn abandoned(&self) {
        self.replies.closed().await;
    }
}

/// The serving end of a stream.
pub struct Requests {
    frames: FrameReader,
    version: u16,
    replies: mpsc::UnboundedSender<Reply>,
    slots: Arc<Semaphore>,
    writer: tokio::task::AbortHandle,
}

impl Requests {
    pub fn new(stream: Stream) -> Requests {
        let (replies, queue) = mpsc::unbounded_channel();
        let writer = tokio::spawn(write_replies(stream.send, queue)).abort_handle();
        Requests {
            frames: stream.frames,
            version: stream.version,
            replies,
            slots: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            writer,
        }
    }

    /// `None` when the stream has ended. A frame that cannot be delimited ends it too, and the sender is told why.
    pub async fn next(&mut self) -> Option<(Frame, Responder)> {
        let mut slot = self.slots.clone().acquire_owned().await.ok()?;
        match self.frames.next().await {
            Ok(frame) => {
                let further = (frame.header_len() / HEADER_BYTES_PER_SLOT).min(MAX_IN_FLIGHT - 1);
                slot.merge(self.slots.clone().acquire_many_owned(further as u32).await.ok()?);
                let responder = Responder { id: frame.id, version: self.version, replies: self.replies.clone(), slot };
                Some((frame, responder))
            }
            Err(error @ NetError::Oversized { .. }) => {
                let responder = Responder { id: 0, version: self.version, replies: self.replies.clone(), slot };
                responder.refuse(Refusal::new(crate::ErrorCode::InvalidRequest, error));
                None
            }
            Err(_) => {
                self.writer.abort();
                None
            }
        }
    }
}

async fn write_replies(mut send: quinn::SendStream, mut queue: mpsc::UnboundedReceiver<Reply>) {
    let mut replies = Vec::new();
    while queue.recv_many(&mut replies, FRAMES_PER_WRITE).await > 0 {
        let (frames, _held): (Vec<_>, Vec<_>) =
            replies.drain(..).map(|reply: Reply| (reply.frame, reply._held)).unzip();
        if frame::write(&mut send, frames).await.is_err() {
            return;
        }
    }
}
