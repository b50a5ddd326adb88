//! How the outcome of a request gets back to whoever asked, on any thread.

use std::pin::Pin;
use std::task::{Context, Poll};

use abreast_net::{ErrorCode, Refusal};
use tokio::sync::oneshot;

/// Takes the outcome of a request back to whichever protocol it came by.
pub type Reply<T> = Box<dyn FnOnce(Result<T, Refusal>) + Send>;

/// The outcome of a request that is already on its way.
pub struct Asked<T>(oneshot::Receiver<Result<T, Refusal>>);

impl<T: Send + 'static> Asked<T> {
    pub fn with_reply() -> (Asked<T>, Reply<T>) {
        let (reply, outcome) = oneshot::channel();
        (Asked(outcome), Box::new(|outcome| drop(reply.send(outcome))))
    }

    pub fn by(ask: impl FnOnce(Reply<T>)) -> Asked<T> {
        let (asked, reply) = Asked::with_reply();
        ask(reply);
        asked
    }
}

impl<T> Future for Asked<T> {
    type Output = Result<T, Refusal>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| Err(Refusal::new(ErrorCode::LeadershipLost, "the replica stopped before it answered"));
        Pin::new(&mut self.0).poll(context).map(|outcome| outcome.unwrap_or_else(stopped))
    }
}
