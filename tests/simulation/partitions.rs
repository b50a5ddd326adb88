//! Scripts for what the partitions of one node share: links, the registration, the disk and the `ShardHealth`.
//!
//! Node A leads partitions 0 and 1, and node B leads partition 2. Node C follows all three.

use abreast::metadata::Reason;
use abreast::replication::Acks;
use abreast_record::{NodeId, Offset};

use crate::network::{Message, Packet};
use crate::producers::Ticket;
use crate::steps::{A, B, C, merge_settings};
use crate::world::{Partition, World, partition_id};

/// Sessions are long, so that the controller does not remove a node from the ISRs by fencing it.
fn with(settings: &[(&str, &str)]) -> World {
    let defaults = [("min.insync.replicas", "2"), ("broker.session.timeout.ms", "600000")];
    let assignment = vec![vec![A, B, C], vec![A, C, B], vec![B, C, A]];
    World::with_partitions(0, 3, assignment, &merge_settings(&defaults, settings))
}

impl World {
    /// Sends one batch to the partition's leader, and lets 20 ms pass.
    fn write_to(&mut self, partition: Partition) -> Ticket {
        let ticket = self.prepare_for(partition, Acks::All, 1, None);
        self.submit_and_wait(self.state_of(partition).leader.unwrap(), ticket)
    }

    fn partitions_in_sync_on(&self, node: NodeId) -> Vec<Partition> {
        self.partitions().filter(|&partition| self.state_of(partition).isr.contains(&node)).collect()
    }

    /// Whether the partition's ISR has been complete in every version of the metadata.
    fn was_always_in_sync(&self, partition: Partition) -> bool {
        let mut states = self.quorum.history.iter().filter_map(|image| image.partition(partition_id(partition)));
        states.all(|state| state.isr == state.replicas)
    }
}

#[test]
fn an_early_eviction_removes_the_follower_from_every_partition_of_the_same_leader() {
    let mut world = with(&[]);
    world.pause(C);
    world.write_to(0);
    world.run_until(|world| !world.state().isr.contains(&C));
    assert_eq!(world.partitions_in_sync_on(C), [2]);
    let x = world.write_to(1);
    assert_eq!(world.outcome(x), Some(Ok(0)));
    world.recover();
    assert!(world.was_always_in_sync(2));
}

#[test]
fn a_silent_link_evicts_the_follower_from_every_idle_partition_on_that_link() {
    let mut world = with(&[("replica.lag.time.max.ms", "1000")]);
    world.run(5000);
    assert_eq!(world.partitions_in_sync_on(C), [0, 1, 2]);
    world.block(C, A);
    world.run(1200);
    assert_eq!((world.partitions_in_sync_on(C), world.count(Reason::Silent)), (vec![2], 2));
    world.recover();
}

#[test]
fn a_short_silence_ends_for_every_partition_on_the_link() {
    let mut world = with(&[("replica.lag.time.max.ms", "1000")]);
    world.block(C, A);
    world.run(800);
    world.heal();
    world.run(5000);
    assert!(world.partitions().all(|partition| world.was_always_in_sync(partition)));
}

#[test]
fn a_broken_link_makes_every_partition_on_it_fetch_again() {
    let mut world = with(&[("replica.stall.time.max.ms", "-1")]);
    world.block(A, C);
    let written = [0, 1].map(|partition| world.write_to(partition));
    // The replies for both partitions are lost, but only the loss of partition 0's reply breaks the link.
    let is_for_partition_0 = |packet: &Packet| matches!(packet.message, Message::FromLeader { partition: 0, .. });
    let lost = world.take_held().into_iter().find(is_for_partition_0).unwrap();
    world.break_link(&lost);
    world.run(400);
    assert_eq!(written.map(|ticket| world.outcome(ticket)), [Some(Ok(0)); 2]);
    assert!(world.partitions().all(|partition| world.was_always_in_sync(partition)));
}

#[test]
fn a_link_stays_open_for_the_other_partitions_when_one_partition_moves_away() {
    let mut world = with(&[("replica.lag.time.max.ms", "1000")]);
    let x = world.write_to(1);
    world.move_to(&[A, B]);
    world.until_moved_to(&[A, B]);
    world.run(5000);
    assert!(world.was_always_in_sync(1));
    assert_eq!(world.log_of(C, 1), [x]);
}

#[test]
fn damage_in_one_partition_leaves_the_other_partitions_of_the_node_in_sync() {
    let mut world = with(&[]);
    let written = [0, 1, 2].map(|partition| world.write_to(partition));
    world.corrupt(A, 1, Offset(0));
    world.scrub(A);
    world.run_until(|world| world.state_of(1).leader != Some(A));
    assert_eq!((world.partitions_in_sync_on(A), world.state_of(0).leader), (vec![0, 2], Some(A)));
    world.recover();
    assert!(world.was_always_in_sync(0) && world.was_always_in_sync(2));
    assert_eq!([0, 1, 2].map(|partition| world.log_of(A, partition)), written.map(|ticket| [ticket]));
    assert_eq!(world.nodes[&A].logs[1].corrupt_batch, None);
}

#[test]
fn a_node_that_starts_with_one_damaged_log_may_still_lead_its_other_partitions() {
    let mut world = with(&[]);
    let written = [0, 1, 2].map(|partition| world.write_to(partition));
    [A, B, C].into_iter().for_each(|node| world.stop_and_wait(node));
    world.corrupt(C, 1, Offset(0));
    world.start_with(C, true);
    world.run(2000);
    assert_eq!([0, 1, 2].map(|partition| world.state_of(partition).leader), [Some(C), None, Some(C)]);
    world.recover();
    assert_eq!(world.log_of(C, 1), [written[1]]);
}

#[test]
fn a_leader_whose_disk_hangs_hands_over_each_partition_that_is_written_to() {
    let mut world = with(&[]);
    world.stall_disk(A);
    world.partitions().for_each(|partition| world.add_producer_for(partition));
    world.run(4000);
    assert_eq!([0, 1, 2].map(|partition| world.state_of(partition).leader), [Some(B), Some(C), Some(B)]);
    world.run_until(|world| world.checkers.iter().all(|checker| checker.end() > Offset(0)));
}

#[test]
fn a_disk_stall_that_the_leader_had_on_one_partition_raises_the_timeout_of_its_other_partitions() {
    for (leader_stalls, evictions) in [(true, 0), (false, 2)] {
        let mut world = with(&[]);
        let mut write_during_stall = |node, partition| {
            world.stall_disk(node);
            world.write_to(partition);
            world.run(400);
            world.unstall_disk(node);
            world.run(1000);
        };
        if leader_stalls {
            write_during_stall(A, 0);
        }
        write_during_stall(C, 1);
        assert_eq!(world.count(Reason::Stalled), evictions);
    }
}
