//! Scripts in which a node's disk is restored from an older copy.
//!
//! The replicas are A, B and C, A leads, and `flush.messages=1`.

use abreast::metadata::Reason;
use abreast::replication::Acks;
use abreast_record::{NodeId, Offset};

use crate::network::Message;
use crate::steps::{A, B, C, merge_settings};
use crate::world::World;

const ORDERS: [[NodeId; 3]; 6] = [[A, B, C], [A, C, B], [B, A, C], [B, C, A], [C, A, B], [C, B, A]];

fn with_minimum(minimum: &str) -> World {
    let defaults = [("flush.messages", "1"), ("replica.stall.time.max.ms", "-1")];
    World::new(0, 3, &merge_settings(&defaults, &[("min.insync.replicas", minimum)]))
}

fn start_in_turn(world: &mut World, order: [NodeId; 3]) {
    for node in order {
        world.start(node);
        world.run(5000);
    }
    world.recover();
}

#[test]
fn a_restored_replica_does_not_lead_whoever_returns_first() {
    for (order, restored) in ORDERS.into_iter().flat_map(|order| [(order, A), (order, B)]) {
        let mut world = with_minimum("2");
        let before = world.write(A);
        world.back_up(restored);
        world.stop_and_wait(C);
        let after = world.write(A);
        [A, B].into_iter().for_each(|node| world.kill(node));
        world.restore(restored);
        start_in_turn(&mut world, order);
        assert_eq!([A, B, C].map(|node| world.log(node)), [[before, after]; 3], "{order:?}");
        assert_eq!(world.quorum.image().possible_losses(), 0);
    }
}

#[test]
fn a_restored_voter_that_takes_the_metadata_back_does_not_hide_the_complete_replica() {
    let mut world = with_minimum("2");
    let before = world.write(A);
    world.back_up(B);
    let version = world.quorum.image().version;
    world.kill(A);
    world.until_leader(B);
    world.stop_and_wait(B);
    world.until_leader(C);
    world.start(B);
    world.until_isr(&[B, C]);
    let after = world.write(C);
    assert_eq!(world.committed_end(), Offset(2));
    world.kill(C);
    world.restore(B);
    // The old metadata counts A as in sync, which the checker would take for a bug.
    world.checkers[0].is_disabled = true;
    world.roll_back_metadata(version);
    // The nodes take longer to recover than the controller takes to fence them.
    world.run(5000);
    [A, B].into_iter().for_each(|node| world.start(node));
    world.run(5000);
    assert_eq!(world.state().leader, None);
    world.start(C);
    world.until_isr(&[A, B, C]);
    let last = world.write(C);
    assert_eq!([A, B, C].map(|node| world.log(node)), [[before, after, last]; 3]);
}

#[test]
fn restored_records_of_a_later_epoch_do_not_outrank_committed_ones() {
    let mut world = with_minimum("2");
    world.hold(|packet| matches!(packet.message, Message::FromLeader { .. }));
    let committed = world.write(A);
    world.stop_and_wait(C);
    world.stop_and_wait(A);
    world.write_with(B, Acks::Leader, 5);
    world.back_up(B);
    world.stop_and_wait(B);
    world.heal_with_loss();
    world.start(A);
    world.until_leader(A);
    world.start(B);
    world.run_until(|world| world.committed_end() == Offset(1));
    world.run(2000);
    world.kill(A);
    world.restore(B);
    start_in_turn(&mut world, [B, A, C]);
    assert_eq!([A, B, C].map(|node| world.log(node)), [[committed]; 3]);
}

#[test]
fn a_follower_truncates_committed_records_only_after_the_loss_is_an_event() {
    let mut world = with_minimum("1");
    let before = world.write(A);
    world.back_up(A);
    let lost = world.write(A);
    world.run(2000);
    [B, C].into_iter().for_each(|node| world.stop_and_wait(node));
    // With a minimum of 1, the guarantee covers no loss of data.
    world.checkers[0].is_disabled = true;
    world.restore(A);
    world.start(A);
    world.run(500);
    world.until_leader(A);
    assert_eq!(world.quorum.image().possible_losses(), 0);

    world.hold(|packet| matches!(packet.message, Message::Request(..)));
    world.start(B);
    world.run(5000);
    assert_eq!(world.log(B), [before, lost]);
    world.heal_with_loss();
    world.start(C);
    world.until_isr(&[A, B, C]);
    assert_eq!([A, B, C].map(|node| world.log(node)), [[before]; 3]);
    assert_eq!((world.count(Reason::Truncated), world.quorum.image().possible_losses()), (1, 1));
}
