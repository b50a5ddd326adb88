//! Offsets in transactions.

use TransactionOutcome::{Abort, Commit};

use super::*;

#[test]
fn an_offset_takes_effect_with_its_commit_marker_and_is_unstable_until_then() {
    for (outcome, expected) in [(Commit, 9), (Abort, 5)] {
        let mut harness = Harness::new();
        harness.commit(None, "t", 5).unwrap();
        harness.commit_writes();
        harness.commit_in(Some(1), None, "t", 9).unwrap();
        assert_eq!(harness.fetch_offset("t", true), None);
        harness.commit_writes();
        harness.fail_over();
        assert_eq!((harness.offset("t"), harness.fetch_offset("t", true)), (5, None));
        assert_eq!(harness.fetch_offset("u", true), Some(-1));
        harness.end_transaction(1, outcome);
        harness.commit_writes();
        assert_eq!(harness.fetch_offset("t", true), Some(expected));
        harness.fail_over();
        assert_eq!(harness.fetch_offset("t", true), Some(expected));
    }
}

#[test]
fn the_offset_that_is_last_in_the_log_counts_whichever_transaction_ends_last() {
    let mut harness = Harness::new();
    harness.commit_in(Some(1), None, "t", 1).unwrap();
    harness.commit_in(Some(2), None, "t", 2).unwrap();
    harness.commit_in(Some(1), None, "u", 3).unwrap();
    harness.commit(None, "u", 4).unwrap();
    harness.end_transaction(2, Commit);
    harness.end_transaction(1, Commit);
    harness.commit_writes();
    assert_eq!([harness.offset("t"), harness.offset("u")], [2, 4]);
    harness.fail_over();
    assert_eq!([harness.offset("t"), harness.offset("u")], [2, 4]);
}

#[test]
fn a_refused_write_leaves_the_offset_stable_and_a_deletion_removes_a_pending_offset() {
    let mut harness = Harness::new();
    harness.commit_in(Some(1), None, "t", 1).unwrap();
    harness.refuse_writes();
    assert_eq!(harness.fetch_offset("t", true), Some(-1));
    harness.commit_in(Some(1), None, "t", 2).unwrap();
    harness.commit_writes();
    harness.call(|coordinator, context| coordinator.delete(context, "g")).unwrap();
    harness.end_transaction(1, Commit);
    harness.commit_writes();
    assert_eq!((harness.fetch_offset("t", true), harness.state()), (Some(-1), GroupState::Dead));
    assert_eq!(harness.coordinator.memory_bytes(), 0);
}

#[test]
fn a_member_of_an_old_generation_is_refused_but_a_rebalance_refuses_nobody() {
    let mut harness = Harness::new();
    let [member] = harness.form_group([join_request("")]);
    let _joining = harness.join(join_request("")).unwrap();
    harness.join(join_request(&member.member_id)).unwrap();
    assert_eq!(harness.state(), GroupState::CompletingRebalance);
    assert_eq!(code(harness.commit_in(Some(1), Some(&member), "t", 1)), Some(ErrorCode::IllegalGeneration));
    let current = Generation { generation: member.generation + 1, ..member };
    assert_eq!(code(harness.commit_in(Some(1), Some(&current), "t", 1)), None);
    assert_eq!(code(harness.commit_in(Some(1), None, "t", 1)), None);
}

#[test]
fn b12_a_group_with_only_pending_offsets_survives_expiry_and_a_marker_commits_only_its_own() {
    let mut harness = Harness::new();
    harness.commit_in(Some(1), None, "t", 5).unwrap();
    harness.commit_writes();
    harness.advance(2 * WEEK);
    let marker = harness.end_transaction(1, Commit);
    harness.commit_in(Some(1), None, "t", 9).unwrap();
    assert!(is_waiting(&marker));
    harness.commit_writes();
    assert_eq!((answered(marker), harness.offset("t"), harness.fetch_offset("t", true)), (Ok(()), 5, None));
}
