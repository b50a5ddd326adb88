//! Shows that the random runs really have transactions, and that their checker finds bugs.

use std::panic::catch_unwind;

use abreast_record::TransactionOutcome;

use crate::coordinators::Bug;
use crate::random::{Extra, run};

#[test]
fn the_runs_commit_abort_and_abandon_transactions() {
    let outcomes: Vec<_> = (0..4)
        .flat_map(|seed| run(seed, Extra::Transactions(None)).transactional.attempts)
        .map(|attempt| attempt.outcome)
        .collect();
    for expected in [Some(TransactionOutcome::Commit), Some(TransactionOutcome::Abort), None] {
        let count = outcomes.iter().filter(|&&outcome| outcome == expected).count();
        assert!(count >= 10, "{count} of {} transactions have the outcome {expected:?}", outcomes.len());
    }
}

#[track_caller]
fn assert_is_found(bug: Bug, finding: &str) {
    let is_found = (0..200).any(|seed| {
        let failure = catch_unwind(|| drop(run(seed, Extra::Transactions(Some(bug))))).err();
        failure.is_some_and(|failure| failure.downcast_ref::<String>().is_some_and(|text| text.contains(finding)))
    });
    assert!(is_found, "no run reports a {finding} for {bug:?}");
}

#[test]
fn the_checker_finds_an_aborted_read() {
    assert_is_found(Bug::ReadsAborted, "aborted read");
}

#[test]
fn the_checker_finds_a_torn_transaction() {
    assert_is_found(Bug::AbortsInOnePartition, "torn transaction");
    assert_is_found(Bug::RestampsMarkers, "torn transaction");
    assert_is_found(Bug::ForgetsMarkers, "torn transaction");
}

#[test]
fn the_checker_finds_a_lost_transaction() {
    assert_is_found(Bug::AbortsInOnePartition, "lost transaction");
}

#[test]
fn the_checker_finds_a_stable_offset_that_never_moves() {
    assert_is_found(Bug::VerifiesNothing, "hanging transaction");
    assert_is_found(Bug::AnswersBeforeCommit, "hanging transaction");
}
