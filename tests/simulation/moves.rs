//! Scripts for moving a partition to other nodes. The checker runs after every step.

use abreast::replication::ReplicaRequest;
use abreast_net::ErrorCode;
use abreast_record::{NodeId, Offset};

use crate::network::{Message, Packet};
use crate::steps::{A, B, C, DEFAULT_PARTITION, merge_settings};
use crate::world::{CONTROLLER, World};

const D: NodeId = NodeId(4);
const E: NodeId = NodeId(5);

/// Five nodes, with the partition on `replicas`, and `min.insync.replicas=2`.
fn on(replicas: &[NodeId], settings: &[(&str, &str)]) -> World {
    let defaults = [("min.insync.replicas", "2"), ("replica.stall.time.max.ms", "-1")];
    let mut world = World::new(0, 5, &merge_settings(&defaults, settings));
    world.move_to(replicas);
    world.until_moved_to(replicas);
    world
}

#[test]
fn b16_a_shrinking_waits_until_all_that_stay_are_in_sync() {
    let mut world = on(&[A, B, C, D, E], &[]);
    world.stop_and_wait(B);
    world.stop_and_wait(C);
    let x = world.write(A);
    world.move_to(&[A, B, C]);
    world.run(2000);
    world.start(B);
    world.until_isr(&[A, B, D, E]);
    world.run(2000);
    assert_eq!(world.state().replicas, [A, B, C, D, E]);
    world.start(C);
    world.until_moved_to(&[A, B, C]);
    assert_eq!([A, B, C, D].map(|node| world.log(node)), [vec![x], vec![x], vec![x], vec![]]);
}

#[test]
fn b16_a_leader_is_replaced_while_another_replica_is_dead() {
    let mut world = on(&[A, B, C], &[]);
    let x = world.write(A);
    world.kill(C);
    world.until_isr(&[A, B]);
    let epoch = world.state().leader_epoch;
    world.move_to(&[D, B, C]);
    world.until_moved_to(&[D, B, C]);
    assert_eq!((&world.state().isr[..], world.state().leader), (&[D, B][..], Some(D)));
    assert!(world.state().leader_epoch > epoch);
    let y = world.write(D);
    assert_eq!((world.log(D), world.outcome(y)), (vec![x, y], Some(Ok(1))));
}

#[test]
fn b16_a_replica_that_is_dropped_and_added_again_is_not_admitted_on_its_old_position() {
    let mut world = on(&[A, B, C], &[]);
    let x = world.write(A);
    world.block(CONTROLLER, A);
    world.move_to(&[A, B]);
    world.until_moved_to(&[A, B]);
    assert_eq!(world.log(C), []);
    world.move_to(&[A, B, C]);
    world.run(20);
    // A sees both changes at once, and receives nothing more from C.
    world.heal_with_loss();
    world.block(C, A);
    world.run(2000);
    assert_eq!(
        (&world.state().isr[..], &world.replica(A).assignment().state.replicas[..]),
        (&[A, B][..], &[A, B, C][..])
    );
    world.recover();
    assert_eq!(world.log(C), [x]);
}

#[test]
fn a_move_does_not_end_below_the_minimum() {
    let mut world = on(&[A, B, C], &[]);
    world.stop_and_wait(B);
    world.stop_and_wait(C);
    world.move_to(&[D, B, C]);
    world.until_isr(&[A, D]);
    world.run(2000);
    assert!(world.state().moving.is_some());
    // Cancelling would leave the records that A and D have committed on A alone.
    assert_eq!(world.cancel_move(DEFAULT_PARTITION).unwrap_err().code(), ErrorCode::InvalidReplicaAssignment);
    world.start(C);
    world.until_moved_to(&[D, B, C]);
}

#[test]
fn raising_the_factor_from_one_refuses_no_write_and_then_raises_the_minimum() {
    let mut world = on(&[A], &[]);
    world.block(B, A);
    world.move_to(&[A, B]);
    world.run(100);
    let x = world.write(A);
    assert_eq!((world.outcome(x), world.state().min_isr), (Some(Ok(0)), 1));
    world.recover();
    assert_eq!((world.state().min_isr, world.log(B)), (2, vec![x]));
}

#[test]
fn a_cancelled_move_leaves_the_old_replicas_and_voids_the_leaders_proposal() {
    let mut world = on(&[A, B, C], &[]);
    world.hold(|packet: &Packet| matches!(packet.message, Message::Request(.., ReplicaRequest::Propose(_))));
    world.move_to(&[D, E]);
    world.run(100);
    world.cancel_move(DEFAULT_PARTITION).unwrap();
    world.until_moved_to(&[A, B, C]);
    assert!(!world.take_held().is_empty());
    let x = world.write(A);
    assert_eq!((world.outcome(x), &world.state().isr[..]), (Some(Ok(0)), &[A, B, C][..]));
    assert_eq!(world.cancel_move(DEFAULT_PARTITION).unwrap_err().code(), ErrorCode::NoReassignmentInProgress);
}

#[test]
fn the_old_copies_go_only_once_the_new_ones_are_on_disk() {
    let mut world = on(&[A, B], &[]);
    world.write(A);
    world.stall_sync(D);
    world.move_to(&[C, D]);
    world.until_isr(&[A, B, C]);
    world.run(3000);
    assert_eq!((world.log(D).len(), &world.state().isr[..]), (1, &[A, B, C][..]));
    world.kill(D);
    world.start(D);
    world.run_until(|world| world.state().moving.is_none());
    assert_eq!([C, D].map(|node| world.model_log(node).synced), [Offset(1); 2]);
}

#[test]
fn a_compacted_log_from_before_a_replica_was_dropped_is_not_built_on() {
    let mut world = on(&[A, B, C], &[("cleanup.policy", "compact")]);
    let x = world.write(A);
    world.stop_and_wait(C);
    world.move_to(&[A, B]);
    world.until_moved_to(&[A, B]);
    world.move_to(&[A, B, C]);
    world.block(C, A);
    assert_eq!(world.log(C), [x]);
    world.start(C);
    world.run(500);
    assert_eq!(world.log(C), []);
    world.recover();
    assert_eq!(world.log(C), [x]);
}

#[test]
fn the_setting_for_unclean_elections_does_not_give_up_the_only_copy_for_an_unfinished_one() {
    let mut world = on(&[A], &[("min.insync.replicas", "1"), ("unclean.leader.election.enable", "true")]);
    let x = world.write(A);
    world.block(D, A);
    world.move_to(&[D]);
    world.pause(A);
    world.run(10_000);
    assert_eq!(world.state().leader, None);
    world.resume(A);
    world.heal_with_loss();
    world.until_moved_to(&[D]);
    assert_eq!(world.log(D), [x]);
}
