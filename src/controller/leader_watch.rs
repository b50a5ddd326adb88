//! Starts an election as soon as the Raft leader's process is dead or frozen.
//!
//! Raft's own timer waits for three to four election timeouts, because each follower first honours a lease that it has
//! given to the leader. A follower that has evidence against the leader ends its own lease early, and asks for pre-votes.
//! The other followers refuse those until they have evidence too, so one follower alone cannot depose a leader.
//!
//! Safety does not depend on the lease, because every change of the metadata needs a commit. Raft's own
//! timer still covers a leader whose process runs and whose Raft does not.

use std::rc::Rc;
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use openraft::raft::TransferLeaderRequest;
use openraft::type_config::alias::VoteOf;
use tokio::time::{sleep, sleep_until};

use super::decisions::overdue_after;
use super::doubts::{PORT_PROBE_TIMEOUT, is_port_closed};
use super::membership::VoterMembership;
use super::quorum::{Quorum, Types, VoterId};

/// How often a follower that doubts the leader checks again, and asks for pre-votes again.
const RETRY_INTERVAL: Duration = Duration::from_millis(25);

/// One voter's watch on the Raft leader. [`run`](Self::run) is its task.
pub(super) struct LeaderWatch {
    pub quorum: Rc<Quorum>,
    pub membership: Rc<VoterMembership>,
    pub election_timeout: Duration,
}

/// The leader that this voter follows.
struct Leader {
    id: VoterId,
    vote: VoteOf<Types>,
    address: String,
}

impl LeaderWatch {
    /// Runs until Raft stops.
    pub async fn run(self) {
        let max_silence = self.election_timeout * 3 / 2;
        // Silence before this time does not count, because this voter was paused or followed another leader.
        let mut watching_since = Instant::now();
        let mut watched = None;
        loop {
            let Some(leader) = self.leader() else {
                if self.quorum.raft.server_metrics().changed().await.is_err() {
                    return;
                }
                sleep(RETRY_INTERVAL).await;
                continue;
            };
            if watched.replace(leader.vote) != Some(leader.vote) {
                watching_since = Instant::now();
            }
            let overdue = overdue_after(&self.quorum.applied.image().cluster_settings()).min(max_silence);
            let silence = || self.last_heard(leader.id).map_or(watching_since, |at| at.max(watching_since)).elapsed();
            let began = Instant::now();
            let is_gone = silence() >= max_silence
                || (silence() >= overdue
                    && is_port_closed(&leader.address, max_silence - silence().min(max_silence)).await
                    && silence() >= overdue);
            let was_paused = began.elapsed() > PORT_PROBE_TIMEOUT + max_silence / 4;
            let mut delay = overdue.saturating_sub(silence()).max(RETRY_INTERVAL);
            if is_gone {
                self.call_election(&leader).await;
                // The longer the others disagree, the less often they are asked. The delay also has to exceed a round
                // trip, because new pre-votes replace those that are under way.
                delay = (silence() / 4).clamp(RETRY_INTERVAL, max_silence.max(RETRY_INTERVAL));
            }
            let due = Instant::now() + delay;
            sleep_until(due.into()).await;
            if was_paused || due.elapsed() > max_silence / 4 {
                watching_since = Instant::now();
            }
        }
    }

    /// `None` during an election, and on the leader itself.
    fn leader(&self) -> Option<Leader> {
        let metrics = self.quorum.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let id = metrics.current_leader.filter(|&id| id != self.quorum.me)?;
        Some(Leader { id, vote: metrics.vote, address: metrics.membership_config.get_node(&id)?.addr.clone() })
    }

    fn last_heard(&self, leader: VoterId) -> Option<Instant> {
        self.quorum.lease.renewed_by(leader).max(self.membership.last_heartbeat(leader))
    }

    async fn call_election(&self, leader: &Leader) {
        let raft = &self.quorum.raft;
        self.quorum.lease.end();
        // Raft ends its own lease when the leader names a successor. Naming the leader itself makes nobody the successor.
        let _ = raft.handle_transfer_leader(TransferLeaderRequest::new(leader.vote, leader.id, None)).await;
        if self.leader().is_some_and(|current| current.vote == leader.vote) {
            let _ = raft.trigger().elect(true).await;
        }
    }
}
