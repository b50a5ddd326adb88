//! Scripts of the ways in which transactions have gone wrong at a partition. The script plays the producer and the
//! coordinator, so that it decides when each answer and each marker arrives.
//!
//! The replicas are A, B and C, A leads, and `min.insync.replicas=2`.

use TransactionOutcome::{Abort, Commit};
use TransactionVersion::{V1, V2};
use abreast::replication::{Acks, IsolationLevel, TransactionContext, TransactionVersion, Verified};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, Marker, NodeId, Offset, ProducerEpoch, ProducerId, TransactionOutcome};

use crate::node::NodeEvent;
use crate::producers::{Part, Ticket};
use crate::replicas::ReplicaEvent;
use crate::steps::{A, B, C};
use crate::world::World;

fn world() -> World {
    World::new(1, 3, &[("min.insync.replicas", "2".into()), ("replica.stall.time.max.ms", "-1".into())])
}

fn producer(epoch: u16) -> ProducerEpoch {
    ProducerEpoch { id: ProducerId(7), epoch }
}

impl World {
    fn send_to_current_leader(&mut self, ticket: Ticket) -> Ticket {
        self.submit(self.state_of(0).leader.unwrap(), ticket);
        self.run(20);
        ticket
    }

    fn send_records(&mut self, version: TransactionVersion, epoch: u16, sequence: u32) -> Ticket {
        let ticket = self.prepare_for(0, Acks::All, 1, Some(producer(epoch).at_sequence(sequence)));
        self.writes.sent[ticket.0].part =
            Part::Records(TransactionContext { id: "id".into(), version, has_sequence: true });
        self.send_to_current_leader(ticket)
    }

    fn send_marker(&mut self, outcome: TransactionOutcome, epoch: u16, decided_at: i64) -> Ticket {
        let marker = Marker { producer: producer(epoch), outcome, coordinator_epoch: LeaderEpoch(0), decided_at };
        let ticket = self.ticket_for_marker(0, marker);
        self.send_to_current_leader(ticket)
    }

    /// Answers the one verification that is waiting. A success names the coordinator's last decision.
    #[track_caller]
    fn answer(&mut self, outcome: Result<i64, ErrorCode>) {
        let [(node, request)] = &std::mem::take(&mut self.coordinators.unanswered)[..] else {
            panic!("not one request")
        };
        let outcome =
            outcome.map(|last_decided_at| Verified { last_decided_at }).map_err(|code| Refusal::new(code, ""));
        self.deliver(*node, NodeEvent::Replica(0, ReplicaEvent::Verified(request.clone(), outcome)));
        self.run(20);
    }

    /// Writes the first batch of a transaction.
    fn open_transaction(&mut self, version: TransactionVersion, epoch: u16, sequence: u32, last_decided_at: i64) {
        let ticket = self.send_records(version, epoch, sequence);
        self.answer(Ok(last_decided_at));
        assert!(self.outcome(ticket).unwrap().is_ok());
    }

    /// The last stable offset and the high watermark.
    fn ends_on(&self, node: NodeId) -> (u64, u64) {
        let replica = self.nodes[&node].replica(0).unwrap();
        (replica.stable_end().0, replica.high_watermark().0)
    }
}

#[test]
fn b1_a_batch_that_comes_after_its_abort_is_refused_and_the_stable_offset_moves_on() {
    let mut world = world();
    world.open_transaction(V1, 0, 0, -1);
    world.send_marker(Abort, 0, 100);
    let late = world.send_records(V1, 0, 1);
    world.answer(Err(ErrorCode::TransactionAbortable));
    assert_eq!((world.outcome(late), world.ends_on(A)), (Some(Err(ErrorCode::TransactionAbortable)), (2, 2)));

    world.send_marker(Abort, 1, 200);
    let late = world.send_records(V1, 0, 1);
    assert!(world.coordinators.unanswered.is_empty());
    assert_eq!((world.outcome(late), world.ends_on(A)), (Some(Err(ErrorCode::InvalidProducerEpoch)), (3, 3)));
}

#[test]
fn b2_a_marker_that_overtakes_a_verification_stops_the_batch_unless_it_ends_the_transaction_before() {
    let mut world = world();
    let batch = world.send_records(V1, 0, 0);
    world.send_marker(Abort, 0, 100);
    world.answer(Ok(-1));
    assert_eq!((world.outcome(batch), world.ends_on(A)), (Some(Err(ErrorCode::InvalidTxnState)), (1, 1)));

    let batch = world.send_records(V2, 1, 0);
    world.send_marker(Commit, 1, 200);
    world.answer(Ok(200));
    assert_eq!((world.outcome(batch), world.ends_on(A)), (Some(Ok(2)), (2, 3)));
}

#[test]
fn the_answer_of_a_deposed_coordinator_opens_no_transaction() {
    let mut world = world();
    world.send_marker(Abort, 0, 100);
    let batch = world.send_records(V1, 0, 0);
    world.answer(Ok(-1));
    assert_eq!((world.outcome(batch), world.ends_on(A)), (Some(Err(ErrorCode::InvalidTxnState)), (1, 1)));
}

#[test]
fn b4_a_repeated_marker_does_not_end_the_next_transaction_under_either_version() {
    for (version, next_epoch, next_sequence) in [(V1, 0, 1), (V2, 1, 0)] {
        let mut world = world();
        world.open_transaction(version, 0, 0, -1);
        world.send_marker(Commit, next_epoch, 100);
        let harmless = world.send_marker(Commit, next_epoch, 100);
        assert_eq!(world.outcome(harmless), Some(Ok(2)));
        world.open_transaction(version, next_epoch, next_sequence, 100);
        let late = world.send_marker(Commit, next_epoch, 100);
        assert_eq!((world.outcome(late), world.ends_on(A)), (Some(Err(ErrorCode::InvalidProducerEpoch)), (3, 4)));
    }
}

#[test]
fn b6_the_second_batch_never_goes_before_the_first() {
    let mut world = world();
    let together = [0, 1].map(|sequence| world.send_records(V2, 0, sequence));
    world.answer(Err(ErrorCode::NotEnoughReplicas));
    assert_eq!(together.map(|ticket| world.outcome(ticket)), [Some(Err(ErrorCode::NotEnoughReplicas)); 2]);
    let alone = world.send_records(V2, 0, 1);
    assert_eq!(world.outcome(alone), Some(Err(ErrorCode::OutOfOrderSequenceNumber)));

    let together = [0, 1].map(|sequence| world.send_records(V2, 0, sequence));
    world.answer(Ok(-1));
    assert_eq!(together.map(|ticket| world.outcome(ticket)), [Some(Ok(0)), Some(Ok(1))]);
}

#[test]
fn b10_a_reader_at_the_stable_offset_gets_nothing_until_the_marker_and_then_the_aborted_list() {
    let mut world = world();
    world.open_transaction(V2, 0, 0, -1);
    let plain = world.prepare_for(0, Acks::All, 1, None);
    world.send_to_current_leader(plain);
    let read = |world: &World, node| {
        let replica = world.nodes[&node].replica(0).unwrap();
        let offsets = replica.readable(None, Offset(0), None, IsolationLevel::ReadCommitted).unwrap();
        let aborted = replica.log_metadata().producers.transactions.aborted_between(offsets.start, offsets.end);
        (offsets.end.0, aborted.count())
    };
    assert_eq!([A, B].map(|node| read(&world, node)), [(0, 0); 2]);
    world.send_marker(Abort, 1, 100);
    assert_eq!([A, B].map(|node| read(&world, node)), [(3, 1); 2]);
}

#[test]
fn b11_a_marker_above_the_high_watermark_ends_nothing_and_a_cut_reopens_its_transaction() {
    let mut world = world();
    world.open_transaction(V2, 0, 0, -1);
    world.block(A, C);
    world.send_marker(Commit, 1, 100);
    world.block(B, C);
    world.kill(A);
    world.run_until(|world| world.state_of(0).leader == Some(B));
    world.run(20);
    assert_eq!(world.nodes[&B].replica(0).unwrap().log_metadata().end, Offset(2));
    assert_eq!(world.ends_on(B).0, 0);

    world.pause(B);
    world.heal_with_loss();
    world.run_until(|world| world.state_of(0).leader == Some(C));
    world.recover();
    assert_eq!([A, B, C].map(|node| world.ends_on(node)), [(0, 1); 3]);
    world.send_marker(Commit, 1, 100);
    assert_eq!([A, B, C].map(|node| world.ends_on(node)), [(2, 2); 3]);
}

#[test]
fn a_transaction_whose_head_is_deleted_stays_open_on_a_follower_that_restarts_its_log() {
    let mut world = world();
    world.open_transaction(V2, 0, 0, -1);
    world.wipe(C);
    world.deliver(A, NodeEvent::Replica(0, ReplicaEvent::Retention(Offset(1))));
    let plain = world.prepare_for(0, Acks::All, 1, None);
    world.send_to_current_leader(plain);
    world.recover();
    assert_eq!([A, C].map(|node| world.ends_on(node)), [(1, 2); 2]);
    world.send_marker(Abort, 1, 100);
    assert_eq!([A, C].map(|node| world.ends_on(node)), [(3, 3); 2]);
}
