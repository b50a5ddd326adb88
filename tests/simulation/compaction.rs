//! Scripts for a compacted topic. The checker compares each electable replica's keys and values after every step.
//!
//! The replicas are A, B and C, A leads, and `min.insync.replicas=2`. A cleaner runs only when a script says so.

use abreast::replication::Acks;
use abreast_net::ErrorCode;
use abreast_record::{NodeId, Offset, ProducerId, ProducerStamp};

use crate::key_values::records;
use crate::network::Message;
use crate::node::NodeEvent;
use crate::producers::Content::{self, Put, Tombstone};
use crate::producers::Ticket;
use crate::replicas::ReplicaEvent;
use crate::steps::{A, B, C, DEFAULT_PARTITION, merge_settings};
use crate::world::World;

const NO_LIMIT: Offset = Offset(u64::MAX);

fn compacted() -> World {
    let settings = [("min.insync.replicas", "2"), ("replica.stall.time.max.ms", "-1"), ("cleanup.policy", "compact")];
    World::new(0, 3, &merge_settings(&settings, &[]))
}

impl World {
    /// Sends each record in a batch of its own.
    fn write_records(&mut self, node: NodeId, records: &[Content]) {
        for &record in records {
            let ticket = self.prepare_records(DEFAULT_PARTITION, Acks::All, vec![record], None);
            self.submit_and_wait(node, ticket);
        }
    }

    fn sync(&mut self, node: NodeId) {
        self.deliver(node, NodeEvent::Replica(DEFAULT_PARTITION, ReplicaEvent::Sync));
    }

    /// Runs one whole compaction on the node.
    fn compact(&mut self, node: NodeId) {
        self.sync(node);
        self.begin_compaction(node, DEFAULT_PARTITION, NO_LIMIT);
        self.run_until(|world| world.model_log(node).compaction.is_none());
        self.run(5);
    }

    /// Runs enough compactions for every node to report its progress, and to learn the progress of the others.
    fn compact_fully(&mut self, nodes: &[NodeId]) {
        for _ in 0..4 {
            nodes.iter().for_each(|&node| self.compact(node));
        }
    }

    /// Compacts the node's log with the given limits in place of the safe ones.
    fn compact_unsafely(&mut self, node: NodeId, limit: Offset, all_cleaned: Offset) {
        let high_watermark = self.replica(node).high_watermark();
        let log = self.log_mut(node, DEFAULT_PARTITION);
        assert!(log.begin_compaction(limit, all_cleaned));
        log.compaction_step(usize::MAX, high_watermark);
        self.check();
    }

    /// The offsets of the records that are left in the node's log.
    fn offsets(&self, node: NodeId) -> Vec<u64> {
        self.model_log(node).written.iter().flat_map(records).map(|record| record.offset.0).collect()
    }
}

#[test]
fn a_follower_whose_log_ends_inside_a_filler_catches_up_and_can_lead() {
    let mut world = compacted();
    world.write_records(A, &[Put(1), Put(1)]);
    world.stop_and_wait(C);
    world.write_records(A, &[Put(1), Put(1), Put(1), Put(2)]);
    world.compact(A);
    assert_eq!((world.offsets(A), world.log(A).len()), (vec![4, 5], 3));
    world.recover();
    assert_eq!(world.offsets(C), [0, 1, 4, 5]);
    [A, B].into_iter().for_each(|node| world.stop_and_wait(node));
    world.until_leader(C);
    world.recover();
    world.check_logs();
}

#[test]
fn a_tombstone_stays_until_an_absent_replica_has_compacted_past_it() {
    let mut world = compacted();
    world.write_records(A, &[Put(1), Put(2)]);
    world.compact_fully(&[A, B, C]);
    world.stop_and_wait(C);
    world.write_records(A, &[Tombstone(1)]);
    world.compact_fully(&[A, B]);
    assert_eq!([A, B, C].map(|node| world.offsets(node)), [[1, 2], [1, 2], [0, 1]]);
    world.recover();
    world.compact_fully(&[A, B]);
    assert_eq!([A, C].map(|node| world.offsets(node)), [vec![1, 2], vec![0, 1, 2]]);
    world.compact_fully(&[A, B, C]);
    assert_eq!([A, B, C].map(|node| world.offsets(node)), [[1]; 3]);
}

#[test]
fn a_new_leader_keeps_the_tombstones_that_an_absent_replica_needs() {
    let mut world = compacted();
    world.write_records(A, &[Put(1)]);
    world.stop_and_wait(C);
    world.write_records(A, &[Tombstone(1)]);
    world.compact_fully(&[A, B]);
    world.stop_and_wait(A);
    world.until_leader(B);
    world.start(A);
    world.until_isr(&[A, B]);
    world.compact_fully(&[A, B]);
    assert_eq!([A, B].map(|node| world.offsets(node)), [[1]; 2]);
    world.recover();
    world.check_logs();
}

#[test]
fn a_replica_that_is_dropped_and_added_again_does_not_resurrect_a_key() {
    let mut world = compacted();
    world.write_records(A, &[Put(1), Put(2)]);
    world.stop_and_wait(C);
    world.move_to(&[A, B]);
    world.until_moved_to(&[A, B]);
    world.write_records(A, &[Tombstone(1)]);
    world.compact_fully(&[A, B]);
    assert_eq!([A, C].map(|node| world.offsets(node)), [vec![1], vec![0, 1]]);
    world.move_to(&[A, B, C]);
    world.run(20);
    world.recover();
    assert_eq!(world.offsets(C), [1]);
}

#[test]
fn an_uncommitted_record_does_not_supersede_a_committed_one() {
    let mut world = compacted();
    world.write_records(A, &[Put(1)]);
    world.isolate(A);
    world.write_records(A, &[Put(1)]);
    world.compact(A);
    assert_eq!(world.offsets(A), [0, 1]);
    world.until_leader(B);
    world.heal_with_loss();
    world.recover();
    assert_eq!(world.offsets(A), [0]);
}

#[test]
fn a_replica_that_forgets_in_a_crash_how_far_it_has_compacted_compacts_again() {
    let mut world = compacted();
    world.write_records(A, &[Put(1), Put(2), Tombstone(1)]);
    world.compact(C);
    world.kill(C);
    assert_eq!((world.offsets(C), world.model_log(C).cleaned), (vec![1, 2], Offset(0)));
    world.run(20);
    world.recover();
    world.compact_fully(&[A, B, C]);
    assert_eq!([A, B, C].map(|node| world.offsets(node)), [[1]; 3]);
}

#[test]
fn a_damaged_compacted_log_is_refilled_from_a_leader_that_has_not_compacted() {
    let mut world = compacted();
    world.write_records(A, &[Put(1), Put(2), Put(1), Put(3), Tombstone(3)]);
    world.compact(C);
    world.corrupt(C, DEFAULT_PARTITION, Offset(1));
    world.compact(C);
    world.run(20);
    world.recover();
    assert_eq!((world.offsets(C), world.model_log(C).cleaned), (vec![1, 2, 3, 4], Offset(1)));
    world.compact_fully(&[A, B, C]);
    assert_eq!([A, B, C].map(|node| world.offsets(node)), [[1, 2]; 3]);
}

#[test]
fn a_replica_that_is_filled_from_a_compacted_leader_knows_the_producers() {
    let mut world = compacted();
    let mut prepare = |first_sequence| {
        let stamp = ProducerStamp { id: ProducerId(1), epoch: 0, first_sequence };
        world.prepare_records(DEFAULT_PARTITION, Acks::Leader, vec![Put(1)], Some(stamp))
    };
    let written: Vec<Ticket> = (0..8).map(&mut prepare).collect();
    let retry = prepare(5);
    let out_of_order = prepare(9);
    world.stop_and_wait(C);
    written.into_iter().for_each(|ticket| _ = world.submit_and_wait(A, ticket));
    world.write_records(A, &[Put(1)]);
    world.compact(A);
    world.recover();
    [A, B].into_iter().for_each(|node| world.stop_and_wait(node));
    let outcomes = [retry, out_of_order].map(|ticket| {
        world.submit_and_wait(C, ticket);
        world.outcome(ticket)
    });
    assert_eq!(outcomes, [Some(Ok(5)), Some(Err(ErrorCode::OutOfOrderSequenceNumber))]);
    assert_eq!(world.offsets(C), [8]);
}

#[test]
#[should_panic(expected = "node 3 has resurrected a deleted key")]
fn the_checker_notices_a_tombstone_that_is_removed_too_early() {
    let mut world = compacted();
    world.write_records(A, &[Put(1)]);
    world.stop_and_wait(C);
    world.write_records(A, &[Tombstone(1)]);
    world.compact(A);
    world.compact_unsafely(A, NO_LIMIT, NO_LIMIT);
    world.recover();
}

#[test]
#[should_panic(expected = "node 1 has lost the latest value")]
fn the_checker_notices_a_compaction_beyond_the_high_watermark() {
    let mut world = compacted();
    world.write_records(A, &[Put(1)]);
    world.hold(|packet| matches!(packet.message, Message::FromLeader { .. }));
    world.write_records(A, &[Put(1)]);
    world.compact_unsafely(A, NO_LIMIT, Offset(0));
}
