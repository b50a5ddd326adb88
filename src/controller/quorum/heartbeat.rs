//! Lets a follower's late answer to a Raft heartbeat count.
//!
//! Raft waits for such an answer only until the next heartbeat is due. On a full link, a round trip can take longer than
//! that for seconds. Every answer would be dropped, and the leader would resign although all followers hear it. So when a
//! heartbeat has no answer in time, the late answer to an earlier heartbeat with the same content is given to Raft.
//!
//! Raft then takes the follower's answer for up to one round trip newer than it is. So a leader that is cut off resigns that
//! much later. It can do no harm meanwhile, because every change needs a commit.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use openraft::raft::AppendEntriesResponse;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Types;

type Outcome<E> = Result<AppendEntriesResponse<Types>, E>;

/// Sends heartbeats to one follower. It owns the content of the latest heartbeat that the follower has accepted after Raft
/// had stopped waiting. `C` is all that the follower's answer depends on.
pub(super) struct HeartbeatSender<C> {
    accepted_late: Rc<Cell<Option<C>>>,
}

impl<C: Copy + PartialEq + 'static> HeartbeatSender<C> {
    pub fn new() -> HeartbeatSender<C> {
        HeartbeatSender { accepted_late: Rc::default() }
    }

    /// Runs `call` to its end, also if the returned future is dropped. If `call` has no answer within `wait`, a late answer
    /// is used in its place. Each late answer is used at most once.
    pub async fn send<E: 'static>(
        &self,
        content: C,
        wait: Duration,
        call: impl Future<Output = Outcome<E>> + 'static,
    ) -> Outcome<E> {
        let (sender, receiver) = oneshot::channel();
        let accepted_late = self.accepted_late.clone();
        spawn_local(async move {
            if let Err(unwanted) = sender.send(call.await) {
                accepted_late.set(matches!(unwanted, Ok(AppendEntriesResponse::Success)).then_some(content));
            }
        });
        let mut answer = std::pin::pin!(async {
            match receiver.await {
                Ok(outcome) => outcome,
                // The task is dropped only when the node stops.
                Err(_) => std::future::pending().await,
            }
        });
        let in_time = timeout(wait, &mut answer).await;
        let late = self.accepted_late.take();
        match in_time {
            Ok(outcome) => outcome,
            Err(_) if late == Some(content) => Ok(AppendEntriesResponse::Success),
            Err(_) => answer.await,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep, sleep_until};

    use super::*;

    type Follower = fn() -> Outcome<()>;

    const ACCEPTS: Follower = || Ok(AppendEntriesResponse::Success);
    const CONFLICTS: Follower = || Ok(AppendEntriesResponse::Conflict);
    const FAILS: Follower = || Err(());
    const NEVER: u64 = 60_000;

    /// Sends a heartbeat every 200 ms as Raft does, each with a content, a round trip in ms, and the follower's answer.
    /// Returns what Raft learns from each: `+` accepted, `-` not accepted, `.` nothing.
    async fn learned(heartbeats: &[(u8, u64, Follower)]) -> String {
        let run = async {
            let sender = HeartbeatSender::new();
            let mut learned = String::new();
            for &(content, round_trip, answer) in heartbeats {
                let next = Instant::now() + Duration::from_millis(200);
                let call = async move {
                    sleep(Duration::from_millis(round_trip)).await;
                    answer()
                };
                let sending = sender.send(content, Duration::from_millis(150), call);
                learned.push(match tokio::time::timeout_at(next, sending).await {
                    Ok(Ok(AppendEntriesResponse::Success)) => '+',
                    Ok(_) => '-',
                    Err(_) => '.',
                });
                sleep_until(next).await;
            }
            learned
        };
        tokio::task::LocalSet::new().run_until(run).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_follower_whose_answers_are_all_late_is_heard_at_every_heartbeat() {
        assert_eq!(learned(&[(1, 180, ACCEPTS); 3]).await, "+++");
        assert_eq!(learned(&[(1, 300, ACCEPTS); 5]).await, ".++++");
        assert_eq!(learned(&[(1, 700, ACCEPTS); 6]).await, "...+++");
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_answer_counts_once_and_only_for_the_same_content() {
        assert_eq!(learned(&[(1, 300, ACCEPTS), (1, NEVER, ACCEPTS), (1, NEVER, ACCEPTS)]).await, ".+.");
        assert_eq!(learned(&[(1, 300, ACCEPTS), (2, NEVER, ACCEPTS), (1, NEVER, ACCEPTS)]).await, "...");
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_answer_never_hides_a_newer_refusal() {
        assert_eq!(learned(&[(1, 210, ACCEPTS), (1, 50, CONFLICTS), (1, NEVER, ACCEPTS)]).await, ".-.");
        assert_eq!(learned(&[(1, 420, ACCEPTS), (1, 240, CONFLICTS), (1, NEVER, ACCEPTS)]).await, "...");
        assert_eq!(learned(&[(1, 300, FAILS), (1, NEVER, ACCEPTS)]).await, "..");
    }
}
