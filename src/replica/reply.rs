//! How the outcome of a request gets back to the caller, which may be on another thread.

use std::pin::Pin;
use std::task::{Context, Poll};

use abreast_net::{ErrorCode, Refusal};
use tokio::sync::oneshot;

/// A callback that takes the outcome of a request back to the front end that the request came from.
pub type Reply<T> = Box<dyn FnOnce(Result<T, Refusal>) + Send>;

/// The outcome of a request that has already been sent. If the [`Reply`] is dropped, the outcome is `LeadershipLost`.
pub struct ReplyFuture<T>(oneshot::Receiver<Result<T, Refusal>>);

impl<T: Send + 'static> ReplyFuture<T> {
    /// A future, and the callback that completes it.
    pub fn with_reply() -> (ReplyFuture<T>, Reply<T>) {
        let (sender, receiver) = oneshot::channel();
        (ReplyFuture(receiver), Box::new(|outcome| drop(sender.send(outcome))))
    }

    /// Calls `send` at once, with the callback that completes the returned future.
    pub fn new(send: impl FnOnce(Reply<T>)) -> ReplyFuture<T> {
        let (future, reply) = ReplyFuture::with_reply();
        send(reply);
        future
    }
}

impl<T> Future for ReplyFuture<T> {
    type Output = Result<T, Refusal>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| Err(Refusal::new(ErrorCode::LeadershipLost, "the replica stopped before it answered"));
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or_else(stopped))
    }
}
