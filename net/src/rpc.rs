//! Requests and replies on one stream. Requests are handled in the order sent, and replies come in any order.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::frame::{self, Frame, FrameReader, Message, OutgoingFrame};
use crate::hello::Stream;
use crate::transport::SendHalf;
use crate::{NetError, Refusal};

/// A node stops reading from a stream while this many of the stream's requests are unanswered.
pub const MAX_IN_FLIGHT: usize = 16_384;
/// A request counts against [`MAX_IN_FLIGHT`] once, and once more for each this many bytes of its header.
const HEADER_BYTES_PER_SLOT: usize = 256;
const FRAMES_PER_WRITE: usize = 256;

/// A message that is answered with a `Reply`, or with a [`Refusal`].
pub trait Request: Message {
    type Reply: Message;
}

/// Delivers a reply to the [`PendingReply`] that waits for it.
type ReplySender = oneshot::Sender<Result<Frame, NetError>>;

/// A request in a caller's queue.
enum Call {
    WithReply(OutgoingFrame, ReplySender),
    /// A request with no reply. The channel signals that the transport has accepted the frame.
    OneWay(OutgoingFrame, oneshot::Sender<()>),
}

/// The client end of a request stream. A background task owns the stream, writes the requests in order, and matches
/// each reply to its request by id. The stream closes when the last clone is dropped.
#[derive(Clone)]
pub struct Caller {
    calls: mpsc::UnboundedSender<Call>,
    version: u16,
}

impl Caller {
    pub fn spawn(stream: Stream) -> Caller {
        Caller::spawn_with_backpressure(stream, None)
    }

    /// While `read_budget` has no permits, no reply is read. Flow control then stops the node from sending.
    pub fn spawn_with_backpressure(stream: Stream, read_budget: Option<Arc<Semaphore>>) -> Caller {
        let (calls, queue) = mpsc::unbounded_channel();
        let version = stream.version;
        tokio::spawn(drive_calls(stream, queue, read_budget));
        Caller { calls, version }
    }

    /// The protocol version that the stream agreed on.
    pub fn version(&self) -> u16 {
        self.version
    }

    pub fn is_closed(&self) -> bool {
        self.calls.is_closed()
    }

    /// Queues the request at once, before the reply is awaited. The queue is unbounded, so the caller must limit how
    /// many requests it has in flight.
    ///
    /// A request that is newer than the stream's protocol version is not sent, and fails with `UnsupportedVersion`.
    pub fn send(&self, request: OutgoingFrame) -> PendingReply {
        let (reply_sender, reply) = oneshot::channel();
        match request.check_readable(self.version) {
            Ok(()) => drop(self.calls.send(Call::WithReply(request, reply_sender))),
            Err(refusal) => drop(reply_sender.send(Err(refusal.into()))),
        }
        PendingReply(reply)
    }

    /// Queues a request that has no reply. The future resolves when the transport has accepted the frame.
    pub fn send_one_way(&self, request: OutgoingFrame) -> impl Future<Output = Result<(), NetError>> + use<> {
        let (written, was_written) = oneshot::channel();
        let queued =
            request.check_readable(self.version).map(|()| drop(self.calls.send(Call::OneWay(request, written))));
        async {
            queued?;
            was_written.await.map_err(|_| NetError::lost("the stream is closed"))
        }
    }

    pub async fn call<R: Request>(&self, request: &R) -> Result<R::Reply, NetError> {
        self.send(OutgoingFrame::of(request)).await?.decode()
    }
}

/// Resolves to the reply's frame. If this is dropped while the request is still queued, the request is not sent.
pub struct PendingReply(oneshot::Receiver<Result<Frame, NetError>>);

impl Future for PendingReply {
    type Output = Result<Frame, NetError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(
            ready!(Pin::new(&mut self.0).poll(context)).unwrap_or_else(|_| Err(NetError::lost("the stream is closed"))),
        )
    }
}

async fn drive_calls(stream: Stream, mut queue: mpsc::UnboundedReceiver<Call>, read_budget: Option<Arc<Semaphore>>) {
    let Stream { mut send, mut frames, .. } = stream;
    let (sent, mut newly_sent) = mpsc::unbounded_channel::<(u32, ReplySender)>();
    let mut pending = FxHashMap::<u32, ReplySender>::default();
    let writing = async {
        let mut calls = Vec::new();
        let mut last_id = 0u32;
        while queue.recv_many(&mut calls, FRAMES_PER_WRITE).await > 0 {
            let mut requests = Vec::new();
            let mut one_way = Vec::new();
            for call in calls.drain(..) {
                last_id = last_id.checked_add(1).unwrap_or(1);
                match call {
                    // The caller dropped the request while it was queued.
                    Call::WithReply(_, reply_sender) if reply_sender.is_closed() => {}
                    Call::WithReply(request, reply_sender) => {
                        let _ = sent.send((last_id, reply_sender));
                        requests.push(request.with_id(last_id));
                    }
                    Call::OneWay(request, written) => {
                        one_way.push(written);
                        requests.push(request.with_id(last_id));
                    }
                }
            }
            if frame::write(&mut send, requests).await.is_err() {
                // Let the reading half report the cause, which may be a refusal that has not arrived yet.
                return std::future::pending().await;
            }
            one_way.into_iter().for_each(|written| written.send(()).unwrap_or(()));
        }
        Ok(())
    };
    let reading = async {
        loop {
            if let Some(read_budget) = &read_budget {
                drop(read_budget.acquire().await);
            }
            let frame = frames.next().await?;
            // No request has id 0. A refusal with that id is about the whole stream.
            if frame.id == 0 {
                return Err(frame.decode::<Refusal>()?.into());
            }
            pending.extend(std::iter::from_fn(|| newly_sent.try_recv().ok()));
            if let Some(reply_sender) = pending.remove(&frame.id) {
                let _ = reply_sender.send(Ok(frame));
                if read_budget.is_some() {
                    tokio::task::yield_now().await;
                }
            }
        }
    };
    let outcome: Result<(), NetError> = tokio::select! { done = writing => done, failed = reading => failed };
    queue.close();
    if let Err(error) = outcome {
        // A refusal of the whole stream does not say which requests were carried out, so each request is reported as
        // lost.
        let error = if let NetError::Lost(_) = error { error } else { NetError::lost(error) };
        pending.extend(std::iter::from_fn(|| newly_sent.try_recv().ok()));
        pending.into_values().for_each(|reply_sender| drop(reply_sender.send(Err(error.clone()))));
    }
}

/// A reply in the queue of the task that writes replies.
struct QueuedReply {
    frame: OutgoingFrame,
    /// Released once the frame has been handed to the transport.
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

/// Sends the reply to one request. The request counts against [`MAX_IN_FLIGHT`] until its reply is written, or this is
/// dropped.
pub struct Responder {
    id: u32,
    version: u16,
    replies: mpsc::UnboundedSender<QueuedReply>,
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

    /// Replies with a message and a payload. `budget` is released once the frame has been handed to the transport.
    pub fn reply_with<M: Message>(self, message: &M, payload: Vec<Bytes>, budget: Option<OwnedSemaphorePermit>) {
        let frame = OutgoingFrame::new(message, payload);
        let frame = frame.check_readable(self.version).map_or_else(|refusal| OutgoingFrame::of(&refusal), |()| frame);
        let frame = frame.with_id(self.id);
        let _ = self.replies.send(QueuedReply { frame, _permits: [Some(self.slot), budget] });
    }

    /// Passes on the reply that another node gave to the same request.
    pub fn reply_with_frame(self, frame: OutgoingFrame) {
        let _ = self.replies.send(QueuedReply { frame: frame.with_id(self.id), _permits: [Some(self.slot), None] });
    }

    /// Sends no reply. This is for a one-way request.
    pub fn skip(self) {}

    /// Resolves when the stream has ended, so that no reply can be delivered.
    pub async fn abandoned(&self) {
        self.replies.closed().await;
    }
}

/// The server end of a request stream. Call [`next`](Self::next) in a loop, and answer each request through its
/// [`Responder`]. A background task writes the replies.
pub struct Requests {
    frames: FrameReader,
    version: u16,
    replies: mpsc::UnboundedSender<QueuedReply>,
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

    /// Returns the next request, or `None` when the stream has ended. An oversized frame also ends the stream, and the
    /// sender is sent the reason.
    pub async fn next(&mut self) -> Option<(Frame, Responder)> {
        let mut slot = self.slots.clone().acquire_owned().await.ok()?;
        match self.frames.next().await {
            Ok(frame) => {
                let extra_slots = (frame.header_len() / HEADER_BYTES_PER_SLOT).min(MAX_IN_FLIGHT - 1);
                slot.merge(self.slots.clone().acquire_many_owned(extra_slots as u32).await.ok()?);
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

async fn write_replies(mut send: SendHalf, mut queue: mpsc::UnboundedReceiver<QueuedReply>) {
    let mut replies = Vec::new();
    while queue.recv_many(&mut replies, FRAMES_PER_WRITE).await > 0 {
        let (frames, _permits): (Vec<_>, Vec<_>) = replies.drain(..).map(|reply| (reply.frame, reply._permits)).unzip();
        if frame::write(&mut send, frames).await.is_err() {
            return;
        }
    }
}
