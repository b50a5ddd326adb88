//! How the outcome of a request gets back to the caller, which may be on another thread.

use std::pin::Pin;
use std::task::{Context, Poll};

use abreast_net::{ErrorCode, Refusal};
use tokio::sync::oneshot;

/// A callback that takes the outcome of a request back to the front end that the request came from.
pub type Reply<T, E = Refusal> = Box<dyn FnOnce(Result<T, E>) + Send>;

/// The outcome of a request that has already been sent. If the [`Reply`] is dropped, the outcome is `LeadershipLost`.
pub struct ReplyFuture<T, E = Refusal>(oneshot::Receiver<Result<T, E>>);

impl<T: Send + 'static, E: Send + 'static> ReplyFuture<T, E> {
    /// A future, and the callback that completes it.
    pub fn with_reply() -> (ReplyFuture<T, E>, Reply<T, E>) {
        let (sender, receiver) = oneshot::channel();
        (ReplyFuture(receiver), Box::new(|outcome| drop(sender.send(outcome))))
    }

    /// Calls `send` at once, with the callback that completes the returned future.
    pub fn new(send: impl FnOnce(Reply<T, E>)) -> ReplyFuture<T, E> {
        let (future, reply) = ReplyFuture::with_reply();
        send(reply);
        future
    }
}

impl<T, E: From<Refusal>> Future for ReplyFuture<T, E> {
    type Output = Result<T, E>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| Err(Refusal::new(ErrorCode::LeadershipLost, "the replica stopped before it answered").into());
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or_else(stopped))
    }
}
