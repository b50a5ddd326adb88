//! Precautions for a voter whose disk may have been restored from an older copy.
//!
//! Raft assumes that a voter never forgets an entry that it has acknowledged. A restored voter has forgotten some, and
//! cannot know that. Together with a voter that was behind, it could elect a leader that lacks committed entries. So
//! from its start until it has caught up with a leader, a voter supports no candidate whose log is behind that of a
//! voter that it can reach.
//!
//! If the voters that have the entries cannot be reached, the entries are lost. This module then keeps the voters' logs
//! from differing without anybody noticing.

use std::cell::{Cell, OnceCell};
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use futures_util::future::join_all;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::{AppendEntriesRequest, VoteRequest, VoteResponse};
use openraft::type_config::alias::{LogIdOf, VoteOf};
use tokio::time::timeout;

use super::{Network, Raft, Types, VoterId};

/// A voter that takes longer to say where its log ends counts as absent.
const SURVEY_TIMEOUT: Duration = Duration::from_millis(100);
/// The voter with the longest log may be unable to win, for example because it has been removed. So this voter holds
/// back its support for only this long.
const MAX_WITHHOLDING: Duration = Duration::from_secs(10);
/// No candidate has this term. A pre-vote with it only asks where the other voter's log ends.
pub(super) const SURVEY_TERM: u64 = 0;

/// What a voter needs to know to take the precautions. The [`Network`] owns it.
///
/// Call [`attach`](Self::attach) once Raft has started, [`check_candidate`](Self::check_candidate) before asking for a
/// vote or giving one, and [`mark_caught_up`](Self::mark_caught_up) once this voter has all that is committed.
#[derive(Default)]
pub(super) struct RestartGuard {
    raft: OnceCell<Raft>,
    has_caught_up: Cell<bool>,
    withholding_since: Cell<Option<Instant>>,
    /// Some voter did not answer the last survey.
    is_voter_absent: Cell<bool>,
    has_skipped_terms: Cell<bool>,
}

impl RestartGuard {
    pub fn attach(&self, raft: Raft) {
        let _ = self.raft.set(raft);
    }

    pub fn mark_caught_up(&self) {
        self.has_caught_up.set(true);
    }

    /// Fails if this voter has not caught up yet, and another voter has a later entry than the candidate.
    pub async fn check_candidate(&self, network: &Network, request: &VoteRequest<Types>) -> Result<(), Refusal> {
        let candidate = request.vote.leader_id;
        let has_waited_enough = self.withholding_since.get().is_some_and(|since| since.elapsed() > MAX_WITHHOLDING);
        let is_needed = !self.has_caught_up.get() && candidate.term != SURVEY_TERM && !has_waited_enough;
        let Some(raft) = self.raft.get().filter(|_| is_needed) else { return Ok(()) };
        let (me, membership) = {
            let metrics = raft.metrics();
            let metrics = metrics.borrow_watched();
            (metrics.id, metrics.membership_config.clone())
        };
        let ask = async |voter: VoterId| {
            let mut client = network.client(voter, membership.get_node(&voter)?);
            let question = VoteRequest::new(VoteOf::<Types>::new(SURVEY_TERM, me), None);
            let response = timeout(SURVEY_TIMEOUT, client.send_pre_vote(question, SURVEY_TIMEOUT)).await.ok()?.ok()?;
            Some((response.last_log_id, voter))
        };
        let others = membership.voter_ids().filter(|&voter| voter != me && voter != candidate.node_id);
        let answers = join_all(others.map(ask)).await;
        self.is_voter_absent.set(answers.contains(&None));
        let ahead = answers.into_iter().flatten().max().filter(|(last, _)| *last > request.last_log_id);
        let Some((_, voter)) = ahead else { return Ok(()) };
        self.withholding_since.update(|since| since.or(Some(Instant::now())));
        Err(Refusal::new(ErrorCode::NotController, format!("voter {voter} has a longer log than the candidate")))
    }

    /// Turns the first granted pre-vote into a refusal from a much later term, if a voter is absent. Raft then repeats
    /// the election in that term.
    ///
    /// A restored voter may already have led in its next term. If it led in that term again, its new entries would have
    /// the same ids as the old entries that the absent voter holds, and Raft would take them to be the same.
    pub fn skip_terms(&self, request: &VoteRequest<Types>, response: VoteResponse<Types>) -> VoteResponse<Types> {
        let is_founding = request.last_log_id.is_none_or(|last| last.index == 0);
        let is_at_risk = !self.has_caught_up.get() && self.is_voter_absent.get() && !is_founding;
        if !response.vote_granted || !is_at_risk || self.has_skipped_terms.replace(true) {
            return response;
        }
        let candidate = request.vote.leader_id;
        let vote = VoteOf::<Types>::new(candidate.term + fastrand::u64(1000..1_000_000), candidate.node_id);
        VoteResponse { vote, vote_granted: false, ..response }
    }
}

/// Stops the process if the leader's log differs from the entries that this voter has applied. An applied entry cannot
/// be taken back, so this voter's metadata would differ from the leader's for ever.
pub(super) fn check_applied_entries(raft: &Raft, request: &AppendEntriesRequest<Types>) {
    let metrics = raft.metrics();
    let metrics = metrics.borrow_watched();
    let is_current = request.vote.leader_id.term >= metrics.current_term;
    let Some(applied) = metrics.last_applied.filter(|_| is_current) else { return };
    let conflicts = |id: LogIdOf<Types>| id.index <= applied.index && id.leader_id.term > applied.leader_id.term;
    if request.prev_log_id.into_iter().chain(request.entries.iter().map(|entry| entry.log_id)).any(conflicts) {
        crate::fatal(format_args!(
            "{METADATA_LOST}; remove `quorum` from this node's data directory, and from its metadata.log.dir if it has \
             one. The node then copies their metadata"
        ));
    }
}

pub(super) const METADATA_LOST: &str = "the other voters lack committed changes to the metadata that this voter has, \
                                        probably because a voter's disk was restored from an older copy";
