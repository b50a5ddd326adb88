//! Scripts for early eviction and for handing over leadership. Time is virtual, so they can assert how long each wait
//! is.

use std::time::Duration;

use abreast::controller::AdminChange;
use abreast::metadata::Reason;
use abreast::replication::{Acks, IsolationLevel};
use abreast_record::NodeId;

use crate::steps::{A, B, C, merge_settings};
use crate::world::{CONTROLLER, World};

/// Sessions are long, so that the fencing of a node cannot be mistaken for an eviction.
fn with(nodes: u32, settings: &[(&str, &str)]) -> World {
    let defaults = [("min.insync.replicas", "2"), ("broker.session.timeout.ms", "600000")];
    World::new(0, nodes, &merge_settings(&defaults, settings))
}

impl World {
    /// Writes one batch, and returns how many milliseconds its ack took.
    fn time_to_ack(&mut self) -> u128 {
        let ticket = self.prepare(Acks::All, 1, None);
        self.submit(self.state().leader.unwrap(), ticket);
        let waited = self.time_until(|world| world.outcome(ticket).is_some());
        assert!(matches!(self.outcome(ticket), Some(Ok(_))));
        waited
    }
}

#[test]
fn a_frozen_follower_costs_one_short_stall_and_returns_after_a_penalty_that_doubles() {
    let mut world = with(3, &[]);
    for penalty in [2000, 4000, 8000] {
        world.pause(C);
        assert!((250..350).contains(&world.time_to_ack()));
        assert!(world.time_to_ack() < 10);
        world.run(1000);
        world.resume(C);
        assert!((penalty..penalty + 100).contains(&world.time_until(World::has_converged)));
    }
    assert_eq!(world.count(Reason::Stalled), 3);
}

#[test]
fn with_early_eviction_off_only_the_lag_timeout_evicts() {
    let mut world = with(3, &[("replica.stall.time.max.ms", "-1")]);
    world.network.slow.insert(C, Duration::from_secs(1));
    assert!((0..40).all(|_| world.time_to_ack() >= 1000));
    world.pause(C);
    assert!((29_000..31_200).contains(&world.time_to_ack()));
    assert_eq!((world.count(Reason::Stalled), world.count(Reason::Lagged)), (0, 1));
}

#[test]
fn a_follower_that_is_a_steady_second_late_is_evicted_and_stays_out() {
    let mut world = with(3, &[]);
    world.network.slow.insert(C, Duration::from_secs(1));
    world.time_to_ack();
    assert!((0..3000).all(|_| world.time_to_ack() < 10));
    assert_eq!((&world.state().isr[..], world.count(Reason::Stalled)), (&[A, B][..], 1));
}

#[test]
fn early_eviction_never_goes_below_two_replicas_or_the_minimum() {
    for (nodes, minimum, left) in [(2, "1", 2), (3, "1", 2), (3, "3", 3), (5, "3", 3)] {
        let mut world = with(nodes, &[("min.insync.replicas", minimum)]);
        world.add_producer();
        for follower in (2..=nodes).rev() {
            world.pause(NodeId(follower));
            world.run(1000);
        }
        assert_eq!(world.state().isr.len(), left, "{nodes} nodes, minimum {minimum}");
    }
}

#[test]
fn the_controller_keeps_the_floor_when_the_leader_is_out_of_date() {
    let mut world = with(3, &[]);
    world.block(A, CONTROLLER);
    world.pause(C);
    world.add_producer();
    world.run(1000);
    world.administer(AdminChange::AlterCluster {
        settings: vec![("replica.stall.time.max.ms".into(), Some("-1".into()))],
    });
    world.run(10);
    world.heal();
    world.run(1000);
    assert_eq!(world.state().isr, [A, B, C]);
}

#[test]
fn when_all_followers_are_slow_nobody_is_evicted() {
    let mut world = with(3, &[]);
    world.network.slow.extend([(B, Duration::from_millis(500)), (C, Duration::from_millis(900))]);
    world.add_producer();
    world.run(20_000);
    assert_eq!(world.count(Reason::Stalled), 0);
}

#[test]
fn a_penalized_follower_returns_at_once_when_it_is_needed() {
    for is_killed in [false, true] {
        let mut world = with(3, &[]);
        world.pause(C);
        world.time_to_ack();
        world.resume(C);
        world.run(50);
        if is_killed {
            world.stop(B);
            world.run_until(|world| !world.state().isr.contains(&B));
            assert!(world.time_until(|world| world.state().isr == [A, C]) < 20);
        } else {
            world.pause(B);
            assert!(world.time_to_ack() < 700);
            assert_eq!(world.state().isr, [A, C]);
        }
    }
}

#[test]
fn a_leader_that_was_itself_paused_evicts_nobody() {
    let mut world = with(3, &[]);
    world.network.slow.insert(C, Duration::from_millis(100));
    world.add_producer();
    for _ in 0..10 {
        world.run(333);
        world.pause(A);
        world.run(5000);
        world.resume(A);
    }
    assert_eq!((world.count(Reason::Stalled), world.state().leader), (0, Some(A)));
}

#[test]
fn a_leader_that_is_short_of_cpu_time_itself_is_patient_with_its_followers() {
    let mut world = with(3, &[]);
    world.add_producer();
    let pause_follower = |world: &mut World, leader_pauses| {
        for _ in 0..leader_pauses {
            world.run(100);
            world.delay_timer(A, Duration::from_millis(65));
        }
        world.run(600);
        world.delay_timer(A, Duration::ZERO);
        world.pause(C);
        world.run(700);
        world.resume(C);
        world.run(10_000);
        world.count(Reason::Stalled)
    };
    assert_eq!([2, 0, 1].map(|leader_pauses| pause_follower(&mut world, leader_pauses)), [0, 1, 2]);
}

#[test]
fn b14_a_leader_whose_disk_hangs_evicts_nobody_and_hands_over() {
    let mut world = with(3, &[]);
    world.stall_disk(A);
    world.add_producer();
    assert!(world.time_until(|world| world.state().leader != Some(A)) < 3100);
    assert_eq!(world.state().isr, [A, B, C]);
    assert!(world.time_until(|world| world.committed_end().0 > 0) < 500);
}

#[test]
fn when_every_disk_has_a_long_queue_only_a_much_slower_leader_hands_over() {
    let hand_overs = |follower_millis| {
        let mut world = World::with_partitions(1, 3, vec![vec![A, B, C]; 120], &[]);
        world.slow_disk(A, Duration::from_millis(50));
        [B, C].into_iter().for_each(|follower| world.slow_disk(follower, Duration::from_millis(follower_millis)));
        for partition in world.partitions() {
            let ticket = world.prepare_for(partition, Acks::All, 1, None);
            world.submit(A, ticket);
        }
        world.run(8000);
        world.count(Reason::HandedOver)
    };
    assert_eq!(hand_overs(30), 0);
    assert!(hand_overs(2) > 0);
}

#[test]
fn a_leader_that_no_follower_can_reach_hands_over() {
    let mut world = with(3, &[]);
    [B, C].into_iter().for_each(|follower| world.block(follower, A));
    assert!(world.time_until(|world| world.state().leader != Some(A)) < 3500);
    assert_eq!(world.count(Reason::HandedOver), 1);
    assert!(world.time_to_ack() < 400);
}

#[test]
fn producers_are_paced_for_a_follower_that_keeps_falling_behind() {
    let mut world = with(3, &[]);
    world.pause(C);
    world.time_to_ack();
    world.resume(C);
    // C's disk writes one batch every 50 ms.
    world.slow_disk(C, Duration::from_millis(50));
    let mut acks_in = |seconds: u64| {
        let until = world.now + Duration::from_secs(seconds);
        std::iter::from_fn(|| (world.now < until).then(|| world.time_to_ack())).count() as u64 / seconds
    };
    let at_first = acks_in(8);
    let _ = acks_in(15);
    let in_the_end = acks_in(20);
    assert!(at_first > 100 && in_the_end <= 25, "{at_first} acks a second, and then {in_the_end}");
    assert_eq!(world.count(Reason::LosingGround), 1);
}

#[test]
fn when_most_nodes_fall_silent_together_the_controller_first_suspects_itself() {
    let mut world = with(3, &[("broker.session.timeout.ms", "700")]);
    [A, B, C].into_iter().for_each(|node| world.block(node, CONTROLLER));
    world.run(2000);
    assert_eq!(world.count(Reason::Fenced), 0);
    world.run(1000);
    assert_eq!(world.state().leader, None);
}

#[test]
fn the_only_replica_in_another_rack_is_not_evicted_early() {
    for (frozen, left) in [(C, 3), (B, 2)] {
        let mut world = with(3, &[]);
        world.node(C).rack = Some("other".into());
        world.kill(C);
        world.start(C);
        world.run(100);
        world.run_until(World::has_converged);
        world.pause(frozen);
        world.add_producer();
        world.run(2000);
        assert_eq!(world.state().isr.len(), left);
    }
}

#[test]
fn a_stopping_node_waits_for_a_penalized_follower_so_that_writes_never_fail() {
    for stopping in [A, B] {
        let mut world = with(3, &[]);
        world.pause(C);
        world.time_to_ack();
        world.resume(C);
        world.run(50);
        world.stop(stopping);
        world.run_until(|world| !world.state().isr.contains(&stopping));
        assert!(
            world.quorum.history.iter().flat_map(|image| image.all_partitions()).all(|(_, state)| state.has_min_isr())
        );
    }
}

#[test]
fn leadership_does_not_go_back_to_a_node_that_has_only_just_returned() {
    let mut world = with(3, &[("leader.imbalance.check.interval.seconds", "10")]);
    world.run(9000);
    world.kill(A);
    world.start(A);
    world.run_until(|world| world.state().leader != Some(A));
    assert!((10_000..20_000).contains(&world.time_until(|world| world.state().leader == Some(A))));
}

/// The node's disk writes nothing for 400 ms, as during writeback.
fn stall_disk_briefly(world: &mut World, node: NodeId) {
    world.stall_disk(node);
    world.run(400);
    world.unstall_disk(node);
    world.run(9000);
}

#[test]
fn a_follower_is_evicted_for_silence_but_not_for_a_disk_stall_that_the_leader_has_had_too() {
    let mut world = with(3, &[]);
    world.add_producer();
    [A, B, C].into_iter().for_each(|node| stall_disk_briefly(&mut world, node));
    assert_eq!(world.count(Reason::Stalled), 0);
    world.pause(C);
    assert!(world.time_to_ack() < 350);
}

#[test]
fn a_follower_is_evicted_for_a_disk_stall_if_the_others_have_had_none_recently() {
    let mut world = with(3, &[]);
    world.add_producer();
    stall_disk_briefly(&mut world, A);
    world.run(120_000);
    stall_disk_briefly(&mut world, C);
    assert_eq!(world.count(Reason::Stalled), 1);
}

#[test]
fn a_follower_that_is_slower_than_the_others_but_within_the_timeout_returns_under_load() {
    let mut world = with(3, &[]);
    world.network.slow.insert(C, Duration::from_millis(90));
    world.add_producer();
    world.pause(C);
    world.run_until(|world| world.state().isr == [A, B]);
    world.resume(C);
    assert!(world.time_until(|world| world.state().isr == [A, B, C]) < 3000);
}

#[test]
fn a_leader_refuses_writes_only_once_it_has_lost_both_the_controller_and_its_followers() {
    let mut world = with(3, &[]);
    let mut takes_a_write_without = |other| {
        world.block(other, A);
        world.run(1000);
        let ticket = world.prepare(Acks::Leader, 1, None);
        world.submit(A, ticket);
        world.run_until(|world| world.outcome(ticket).is_some());
        matches!(world.outcome(ticket), Some(Ok(_)))
    };
    assert_eq!([CONTROLLER, B, C].map(&mut takes_a_write_without), [true, true, false]);
}

#[test]
fn where_every_link_is_slow_the_slowest_follower_is_allowed_more_than_two_seconds() {
    let mut world = with(3, &[]);
    world.add_producer();
    for slowest in [600, 1800, 3000, 4200] {
        world.network.slow.extend([(B, Duration::from_millis(600)), (C, Duration::from_millis(slowest))]);
        world.run(30_000);
    }
    assert_eq!(world.count(Reason::Stalled), 0);
}

#[test]
fn a_follower_that_is_isolated_sends_its_consumers_back_to_the_leader() {
    let mut world = with(3, &[]);
    let serves = |world: &World| {
        world.replica(C).readable(None, abreast_record::Offset(0), None, IsolationLevel::ReadUncommitted).is_ok()
    };
    assert!(serves(&world));
    world.isolate(C);
    world.run(1000);
    assert!(!serves(&world));
}
