//! Scripts of the ways in which real replicated logs have lost data. The checker runs after every step.
//!
//! Unless a script says otherwise, the replicas are A, B and C, A leads, `min.insync.replicas=2`, `acks=all`, and early
//! eviction is off.

use abreast::controller::AdminChange;
use abreast::metadata::Reason;
use abreast::replication::ReplicaRequest;
use abreast::replication::{Acks, IsolationLevel};
use abreast_net::ErrorCode;
use abreast_net::peer::LeaderMessage;
use abreast_record::{LeaderEpoch, NodeId, Offset, ProducerId, ProducerStamp};

use crate::network::{Message, Packet};
use crate::producers::Ticket;
use crate::steps::{A, B, C, DEFAULT_PARTITION, merge_settings};
use crate::world::{CLIENT, CONTROLLER, World};

const ORDERS: [[NodeId; 3]; 6] = [[A, B, C], [A, C, B], [B, A, C], [B, C, A], [C, A, B], [C, B, A]];

fn with(settings: &[(&str, &str)]) -> World {
    let defaults = [("min.insync.replicas", "2"), ("replica.stall.time.max.ms", "-1")];
    World::new(0, 3, &merge_settings(&defaults, settings))
}

impl World {
    #[track_caller]
    fn assert_all_end_with(&mut self, log: &[Ticket]) {
        self.recover();
        assert_eq!([A, B, C].map(|node| self.log(node)), [log; 3]);
    }
}

fn is_proposal(packet: &Packet) -> bool {
    matches!(packet.message, Message::Request(.., ReplicaRequest::Propose(_)))
}

fn is_bare_high_watermark(packet: &Packet) -> bool {
    let Message::FromLeader { message, batches, .. } = &packet.message else { return false };
    matches!(message, LeaderMessage::Records { .. }) && batches.is_empty()
}

#[test]
fn b1_a_restart_does_not_truncate_to_a_stale_high_watermark() {
    let mut world = with(&[]);
    world.hold(is_bare_high_watermark);
    let x = world.write(A);
    assert_eq!((world.outcome(x), world.replica(B).high_watermark()), (Some(Ok(0)), Offset(0)));
    world.stop_and_wait(C);
    world.stop_and_wait(B);
    world.kill(A);
    world.start(B);
    world.until_leader(B);
    world.assert_all_end_with(&[x]);
}

#[test]
fn b2_after_two_quick_elections_the_follower_truncates_to_its_own_end_of_the_common_epoch() {
    let mut world = with(&[]);
    let first = world.write(A);
    world.hold(|packet| matches!(packet.message, Message::FromLeader { .. }));
    let x = world.write(A);
    world.stop_and_wait(C);
    world.stop_and_wait(A);
    world.until_leader(B);
    let y = world.write_with(B, Acks::Leader, 1);
    world.stop_and_wait(B);
    world.heal_with_loss();
    world.start(A);
    world.until_leader(A);
    assert_eq!([world.log(A), world.log(B)], [[first, x], [first, y]]);
    world.assert_all_end_with(&[first, x]);
}

#[test]
fn b3_a_follower_that_missed_an_epoch_earns_no_credit() {
    let mut world = with(&[]);
    world.block(A, B);
    world.block(CONTROLLER, C);
    let x = world.write(A);
    world.block(A, CONTROLLER);
    world.until_leader(B);
    world.heal_with_loss();
    world.block(CONTROLLER, C);
    world.until_isr(&[A, B, C]);
    world.prefer_leader();
    world.until_leader(A);
    let y = world.write(A);
    world.run(2000);
    assert_eq!((world.log(C), world.outcome(y)), (vec![x], None));
    world.assert_all_end_with(&[y]);
}

#[test]
fn b4_a_new_leader_admits_nobody_and_reports_no_end_on_a_stale_high_watermark() {
    let mut world = with(&[]);
    let old = world.write_with(A, Acks::All, 80);
    world.stop_and_wait(C);
    world.hold(is_bare_high_watermark);
    let new = world.write_with(A, Acks::All, 20);
    world.kill(A);
    world.until_leader(B);
    world.block(B, C);
    world.start(C);
    world.run(2000);
    assert_eq!((world.replica(B).high_watermark(), &world.state().isr[..]), (Offset(80), &[B][..]));
    assert_eq!(world.replica(B).latest(None).unwrap_err().code(), ErrorCode::OffsetNotAvailable);
    world.kill(B);
    world.assert_all_end_with(&[old, new]);
}

#[test]
fn b5_a_proposed_addition_binds_the_leader_though_the_answer_is_lost() {
    let mut world = with(&[]);
    world.stop_and_wait(C);
    world.hold(is_proposal);
    world.start(C);
    world.run(100);
    let proposals = world.take_held();
    world.block(CONTROLLER, A);
    world.release(proposals);
    world.until_isr(&[A, B, C]);
    world.block(A, C);
    let x = world.write(A);
    world.run(2000);
    assert_eq!((world.log(B), world.outcome(x)), (vec![x], None));
}

#[test]
fn b5_a_removal_frees_the_leader_only_once_confirmed_and_then_at_once() {
    let mut world = with(&[("replica.lag.time.max.ms", "500")]);
    world.block(A, C);
    world.block(CONTROLLER, A);
    let x = world.write(A);
    world.until_isr(&[A, B]);
    world.run(1000);
    assert_eq!(world.outcome(x), None);
    world.take_held();
    world.hold(|packet| packet.to == A && packet.from != CONTROLLER);
    world.run(150);
    assert_eq!(world.outcome(x), Some(Ok(0)));
}

#[test]
fn b6_a_late_proposal_does_not_admit_a_blank_disk() {
    let mut world = with(&[]);
    let x = world.write(A);
    world.stop_and_wait(C);
    world.hold(is_proposal);
    world.start(C);
    world.run(100);
    world.wipe(C);
    world.block(A, C);
    world.start(C);
    world.run(2000);
    let proposals: Vec<_> = world.take_held().into_iter().filter(is_proposal).collect();
    assert!(!proposals.is_empty() && world.quorum.image().is_active(C));
    world.block(A, C);
    world.release(proposals);
    world.run(100);
    let y = world.write(A);
    assert_eq!((&world.state().isr[..], world.outcome(y)), (&[A, B][..], Some(Ok(1))));
    world.heal_with_loss();
    world.kill(C);
    world.assert_all_end_with(&[x, y]);
}

#[test]
fn b7_a_departing_node_is_not_let_back_in_and_holds_nothing_up() {
    let mut world = with(&[]);
    world.block(CONTROLLER, C);
    world.stop(C);
    world.until_isr(&[A, B]);
    let x = world.write(A);
    assert_eq!((world.log(C), &world.state().isr[..]), (vec![x], &[A, B][..]));
    world.kill(C);
    let y = world.write(A);
    assert_eq!(world.outcome(y), Some(Ok(1)));
}

#[test]
fn b8_a_leader_left_alone_commits_nothing_and_is_succeeded_from_the_eligible() {
    let mut world = with(&[("replica.lag.time.max.ms", "500")]);
    let before = world.write(A);
    [B, C].into_iter().for_each(|follower| world.block(follower, A));
    world.until_isr(&[A]);
    let all = world.write(A);
    let one = world.write_with(A, Acks::Leader, 1);
    assert_eq!((world.outcome(all), world.outcome(one)), (Some(Err(ErrorCode::NotEnoughReplicas)), Some(Ok(1))));
    assert_eq!(
        world.replica(A).readable(None, Offset(0), None, IsolationLevel::ReadUncommitted),
        Ok(Offset(0)..Offset(1))
    );
    world.wipe(A);
    world.until_leader(B);
    assert_eq!(world.log(B)[0], before);
}

#[test]
fn b9_the_last_replica_standing_does_not_lead_after_losing_its_tail() {
    let mut world = with(&[]);
    world.stop_and_wait(C);
    world.stall_sync(A);
    let x = world.write(A);
    world.stop_and_wait(B);
    world.cut_power(A, Offset(0));
    world.start(A);
    world.run(5000);
    assert_eq!((world.log(A), world.state().leader), (vec![], None));
    world.start(B);
    world.until_leader(B);
    world.assert_all_end_with(&[x]);
}

#[test]
fn b10_after_everyone_loses_power_the_best_log_wins_in_any_order_of_return() {
    for (order, minimum, flush) in ORDERS
        .into_iter()
        .flat_map(|order| [(order, "1", "9999"), (order, "2", "9999"), (order, "1", "1"), (order, "2", "1")])
    {
        let mut world =
            with(&[("min.insync.replicas", minimum), ("flush.messages", flush), ("broker.session.timeout.ms", "5000")]);
        [A, B, C].into_iter().for_each(|node| world.stall_sync(node));
        let written: Vec<_> = (0..10).map(|_| world.write_with(A, Acks::All, 10)).collect();
        [(A, 70), (B, 100), (C, 90)].into_iter().for_each(|(node, end)| world.cut_power(node, Offset(end)));
        for node in order {
            world.start(node);
            world.run(500);
        }
        world.assert_all_end_with(&written);
        assert_eq!(world.quorum.image().possible_losses() > 0, flush != "1", "{order:?}, minimum {minimum}");
    }
}

#[test]
fn b10_a_replica_outside_the_isr_with_a_later_epoch_does_not_outrank_the_complete_replicas() {
    let mut world = with(&[]);
    world.hold(|packet| matches!(packet.message, Message::FromLeader { .. }));
    let x = world.write(A);
    world.stop_and_wait(C);
    world.stop_and_wait(A);
    world.write_with(B, Acks::Leader, 5);
    world.stop_and_wait(B);
    world.heal_with_loss();
    [A, C].into_iter().for_each(|node| world.start(node));
    world.run_until(|world| world.committed_end() == Offset(1));
    [A, C].into_iter().for_each(|node| world.kill(node));
    world.assert_all_end_with(&[x]);
}

#[test]
fn b10_a_replica_outside_the_isr_does_not_win_on_records_that_it_has_yet_to_write() {
    let mut world = with(&[("min.insync.replicas", "1"), ("replica.lag.time.max.ms", "500")]);
    world.stop_and_wait(C);
    world.stall_disk(B);
    world.write(A);
    world.until_isr(&[A]);
    world.stall_disk(A);
    world.write(A);
    world.kill(A);
    world.start(A);
    world.run(500);
    assert_eq!(world.state().leader, Some(A));
}

#[test]
fn b10_a_blank_replica_waits_for_the_others() {
    let mut world = with(&[("min.insync.replicas", "1")]);
    let x = world.write(A);
    world.stop_and_wait(B);
    world.stop_and_wait(C);
    world.wipe(A);
    world.start(A);
    world.run(5000);
    assert_eq!(world.state().leader, None);
    world.assert_all_end_with(&[x]);
}

#[test]
fn b12_a_divergence_reply_from_an_earlier_epoch_is_ignored() {
    let mut world = with(&[]);
    world.block(A, B);
    let x = world.write(A);
    world.hold(|packet| {
        matches!(
            packet.message,
            Message::FromLeader { message: LeaderMessage::Diverged { .. } | LeaderMessage::Restart { .. }, .. }
        )
    });
    world.stop_and_wait(A);
    world.until_leader(B);
    world.run(20);
    world.stop_and_wait(B);
    let stale: Vec<_> = world.take_held().into_iter().filter(|packet| (packet.from, packet.to) == (B, C)).collect();
    assert!(!stale.is_empty());
    world.start(A);
    world.run_until(|world| world.committed_end() == Offset(1) && world.state().isr == [A, C]);
    world.prefer_leader();
    world.until_leader(A);
    world.run(20);
    world.release(stale);
    world.assert_all_end_with(&[x]);
}

#[test]
fn b12_batches_of_a_later_epoch_than_the_fetch_are_refused() {
    let mut world = with(&[]);
    world.block(A, C);
    world.write(A);
    let mut replies = world.take_held();
    for packet in &mut replies {
        if let Message::FromLeader { batches, .. } = &mut packet.message {
            batches.iter_mut().for_each(|batch| batch.header.leader_epoch = LeaderEpoch(7));
        }
    }
    world.release(replies);
    world.run(3);
    assert_eq!(world.replica(C).log_metadata().end, Offset(0));
    world.run_until(World::has_converged);
}

#[test]
fn b13_an_old_leader_gets_no_credit_and_no_high_watermark_until_it_has_truncated() {
    let mut world = with(&[]);
    let common = world.write_with(A, Acks::All, 10);
    world.isolate(A);
    world.write_with(A, Acks::All, 5);
    world.until_leader(B);
    let new = world.write_with(B, Acks::All, 10);
    world.stall_disk(A);
    world.heal_with_loss();
    world.run(2000);
    assert_eq!((world.replica(A).high_watermark(), &world.state().isr[..]), (Offset(10), &[B, C][..]));
    world.assert_all_end_with(&[common, new]);
}

#[test]
fn b14_a_leader_whose_disk_hangs_evicts_nobody() {
    let mut world = with(&[("replica.lag.time.max.ms", "1000")]);
    world.stall_disk(A);
    let x = world.write(A);
    world.run(60_000);
    assert!(world.state().isr.ends_with(&[B, C]) && !world.has_event(Reason::Lagged));
    world.assert_all_end_with(&[x]);
}

#[test]
fn b15_a_follower_that_retention_passed_starts_inside_a_batch_and_can_lead() {
    let mut world = with(&[]);
    world.write_with(A, Acks::All, 50);
    world.stop_and_wait(C);
    world.write_with(A, Acks::All, 50);
    let straddling = world.write_with(A, Acks::All, 10);
    world.apply_retention(A, Offset(105));
    world.start(C);
    world.until_isr(&[A, B, C]);
    world.stop_and_wait(A);
    world.stop_and_wait(B);
    world.until_leader(C);
    assert_eq!((world.log(C), world.replica(C).earliest(None)), (vec![straddling], Ok(Offset(105))));
}

#[test]
fn b17_retries_after_a_failover_get_their_original_offsets_once_committed() {
    let mut world = with(&[]);
    let stamp = |first_sequence| Some(ProducerStamp { id: ProducerId(1), epoch: 0, first_sequence });
    let tickets: Vec<_> = (0..5).map(|sequence| world.prepare(Acks::All, 1, stamp(sequence))).collect();
    world.block(A, CLIENT);
    world.block(A, C);
    tickets[..3].iter().for_each(|&ticket| world.submit(A, ticket));
    world.run(20);
    world.kill(A);
    world.block(B, C);
    world.until_leader(B);
    tickets.iter().for_each(|&ticket| world.submit(B, ticket));
    world.run(100);
    assert!(tickets.iter().all(|&ticket| world.outcome(ticket).is_none()));
    world.heal_with_loss();
    world.assert_all_end_with(&tickets);
    world.run(10);
    assert_eq!(
        tickets.iter().map(|&ticket| world.outcome(ticket).unwrap().unwrap()).collect::<Vec<_>>(),
        [0, 1, 2, 3, 4]
    );
}

#[test]
fn b17_a_replica_that_began_after_retention_still_knows_the_producers() {
    let mut world = with(&[]);
    let stamp = |first_sequence| Some(ProducerStamp { id: ProducerId(1), epoch: 0, first_sequence });
    let [first, _, third] = [0, 1, 2].map(|sequence| world.prepare(Acks::Leader, 1, stamp(sequence)));
    world.stop_and_wait(C);
    world.submit(A, first);
    world.run(20);
    world.apply_retention(A, Offset(1));
    world.start(C);
    world.until_isr(&[A, B, C]);
    [A, B].into_iter().for_each(|node| world.stop_and_wait(node));
    [third, first].into_iter().for_each(|ticket| world.submit(C, ticket));
    world.run(20);
    assert_eq!((world.outcome(third), world.log(C)), (Some(Err(ErrorCode::OutOfOrderSequenceNumber)), vec![]));
}

#[test]
fn b17_a_replica_that_a_repair_emptied_after_retention_still_knows_the_producers() {
    let mut world = with(&[]);
    let stamp = |first_sequence| Some(ProducerStamp { id: ProducerId(1), epoch: 0, first_sequence });
    let [first, retry] = [0, 0].map(|sequence| world.prepare(Acks::Leader, 1, stamp(sequence)));
    world.submit_and_wait(A, first);
    let x = world.write(A);
    world.apply_retention(A, Offset(1));
    world.run(20);
    // The repair leaves C with an empty log at the leader's start offset, so C is not behind that offset.
    world.corrupt(C, DEFAULT_PARTITION, Offset(1));
    world.scrub(C);
    world.run_until(|world| world.log(C).is_empty());
    world.recover();
    [A, B].into_iter().for_each(|node| world.stop_and_wait(node));
    world.submit_and_wait(C, retry);
    assert_eq!((world.outcome(retry), world.log(C)), (Some(Ok(0)), vec![x]));
}

#[test]
fn b18_replicas_that_lost_or_never_had_a_record_wait_for_the_replica_that_has_it() {
    let mut world = with(&[]);
    world.pause(C);
    world.until_isr(&[A, B]);
    world.block(A, C);
    world.stall_sync(B);
    let x = world.write(A);
    world.cut_power(B, Offset(0));
    world.pause(A);
    world.start(B);
    world.resume(C);
    world.run(5000);
    assert_eq!((world.outcome(x), world.state().leader), (Some(Ok(0)), None));
    world.assert_all_end_with(&[x]);
}

#[test]
fn b19_a_replica_with_bit_rot_gives_way_and_refills() {
    for found_at_start in [true, false] {
        let mut world = with(&[]);
        let written: Vec<_> = (0..3).map(|_| world.write(A)).collect();
        world.stop_and_wait(A);
        world.corrupt(A, DEFAULT_PARTITION, Offset(1));
        world.start_with(A, found_at_start);
        world.until_isr(&[A, B, C]);
        world.prefer_leader();
        world.until_leader(A);
        world.scrub(A);
        world.run(20);
        world.assert_all_end_with(&written);
        assert!(world.has_event(Reason::Damaged) && world.model_log(A).corrupt_batch.is_none());
    }
}

#[test]
fn b19_a_damaged_leader_gives_way_when_a_replica_returns_after_a_crash() {
    let mut world = with(&[("auto.leader.rebalance.enable", "false")]);
    let committed = world.write(A);
    world.stop_and_wait(C);
    world.kill(B);
    world.write_with(A, Acks::Leader, 1);
    world.until_isr(&[A]);
    world.run(2000);
    world.corrupt(A, DEFAULT_PARTITION, Offset(1));
    world.scrub(A);
    world.run_until(|world| world.state().damaged == [A]);
    world.assert_all_end_with(&[committed]);
}

#[test]
fn b20_a_consumer_learns_that_an_unclean_election_truncated_records_that_it_read() {
    let mut world = with(&[]);
    world.write_with(A, Acks::All, 80);
    world.stop_and_wait(C);
    world.write_with(A, Acks::All, 20);
    [A, B].into_iter().for_each(|node| world.kill(node));
    world.start(C);
    world.run_until(|world| world.state().leader.is_none());
    world.run(500);
    world.checkers[DEFAULT_PARTITION].is_disabled = true;
    world.administer(AdminChange::Elect { topic: None, partition: None, unclean: true });
    world.until_leader(C);
    world.write_with(C, Acks::Leader, 40);
    let refusal = world
        .replica(C)
        .readable(None, Offset(100), Some(LeaderEpoch(0)), IsolationLevel::ReadUncommitted)
        .unwrap_err();
    assert!(refusal.code() == ErrorCode::LogTruncated && refusal.message.contains("offset 80"), "{refusal}");
}

#[test]
fn the_leader_knows_which_followers_have_deleted_more_than_it_has() {
    let mut world = with(&[]);
    (0..3).for_each(|_| _ = world.write(A));
    world.stop_and_wait(C);
    world.stall_sync(A);
    world.apply_retention(A, Offset(2));
    world.run(20);
    // The leader's new start offset is lost in a crash, and the follower keeps its own.
    [A, B].into_iter().for_each(|node| world.kill(node));
    [A, B].into_iter().for_each(|node| world.start(node));
    world.run(1000);
    world.run(1000);
    assert_eq!([A, B].map(|node| world.replica(node).log_metadata().start), [Offset(0), Offset(2)]);
    assert_eq!([1, 2].map(|offset| world.replica(A).followers_starting_after(Offset(offset))), [vec![B], vec![]]);
}
