//! The invariants of transactions. They are checked against the committed batches alone, with none of the state that the
//! production code keeps.
//!
//! 1. No aborted read: a `read_committed` consumer is shown a transaction's records only if its marker says commit, and
//!    is shown all such records.
//! 2. No torn transaction: all the batches of a transaction have one outcome, and a marker ends only one transaction.
//! 3. No lost transaction: the outcome is the one that the producer was told, and only a producer can ask for a commit.
//! 4. No hanging transaction: once the faults have ended, the last stable offset reaches the end of every log.

use std::collections::{BTreeMap, BTreeSet};

use abreast::replication::{IsolationLevel, Replica};
use abreast_record::{BatchHeader, BatchKind, NodeId, ProducerId, TransactionOutcome};
use abreast_storage::AbortedBatches;

use crate::producers::Ticket;
use crate::world::World;

/// What became of the committed transactional batches of one partition.
#[derive(Default)]
pub struct TransactionHistory {
    /// In the log's order, each with the outcome in its producer's next marker.
    batches: Vec<(BatchHeader, Option<TransactionOutcome>)>,
    /// For each producer, the indexes of its batches that no marker follows yet.
    open: BTreeMap<ProducerId, Vec<usize>>,
    /// For each marker, the batches that it has ended.
    ended_together: Vec<Vec<BatchHeader>>,
    pub reader_ignores_aborts: bool,
}

impl TransactionHistory {
    pub fn record(&mut self, batch: &BatchHeader) {
        match batch.kind {
            BatchKind::Plain => {}
            BatchKind::Transactional => {
                self.open.entry(batch.producer.unwrap().id).or_default().push(self.batches.len());
                self.batches.push((*batch, None));
            }
            BatchKind::Marker { outcome, .. } => {
                let ended = self.open.remove(&batch.producer.unwrap().id).unwrap_or_default();
                ended.iter().for_each(|&index| self.batches[index].1 = Some(outcome));
                self.ended_together.push(ended.iter().map(|&index| self.batches[index].0).collect());
            }
        }
    }

    /// Reads the last `count` transactional batches that the replica shows, each with a fetch of its own.
    pub fn check_reader(&self, id: NodeId, replica: &Replica<Ticket>, count: usize) {
        let log = replica.log_metadata();
        let Ok(shown) = replica.readable(None, log.start, None, IsolationLevel::ReadCommitted) else { return };
        let below = &self.batches[..self.batches.partition_point(|(batch, _)| batch.end_offset() <= shown.end)];
        for (batch, outcome) in below.iter().rev().take(count).filter(|(batch, _)| batch.end_offset() > log.start) {
            let offset = batch.base_offset;
            let aborted: AbortedBatches =
                log.producers.transactions.aborted_between(offset, batch.end_offset()).collect();
            let is_read = self.reader_ignores_aborts || aborted.transaction_of(batch).is_none();
            match outcome {
                None => panic!("node {id} shows offset {offset} before its transaction has ended"),
                Some(TransactionOutcome::Abort) => assert!(!is_read, "aborted read: node {id} shows offset {offset}"),
                Some(TransactionOutcome::Commit) => assert!(is_read, "node {id} hides the committed offset {offset}"),
            }
        }
    }
}

impl World {
    /// Call this once the replicas agree, and the producers and the coordinator have nothing left to do.
    pub fn check_transactions(&self) {
        for (partition, checker) in self.checkers.iter().enumerate() {
            for &id in &self.state_of(partition).replicas {
                let replica = self.nodes[&id].replica(partition).unwrap();
                let stable_end = replica.stable_end();
                assert_eq!(stable_end, checker.end(), "hanging transaction: partition {partition} on node {id}");
                checker.transactions.check_reader(id, replica, usize::MAX);
            }
        }
        let attempts = &self.transactional.attempts;
        let numbered = attempts.iter().enumerate();
        let attempt_of: BTreeMap<Ticket, usize> = numbered
            .flat_map(|(number, attempt)| attempt.batches.iter().map(move |&ticket| (ticket, number)))
            .collect();
        let histories = || self.checkers.iter().map(|checker| &checker.transactions);
        for ended in histories().flat_map(|history| &history.ended_together) {
            let numbers: BTreeSet<_> = ended.iter().map(|batch| attempt_of[&Ticket::of(batch)]).collect();
            assert!(numbers.len() <= 1, "torn transaction: one marker ends the transactions {numbers:?}: {ended:?}");
        }
        let committed: BTreeSet<Ticket> = histories()
            .flat_map(|history| &history.batches)
            .filter(|(_, outcome)| *outcome == Some(TransactionOutcome::Commit))
            .map(|(batch, _)| Ticket::of(batch))
            .collect();
        for (number, attempt) in attempts.iter().enumerate() {
            let count = attempt.batches.iter().filter(|ticket| committed.contains(ticket)).count();
            assert!(count == 0 || count == attempt.batches.len(), "torn transaction: number {number}");
            assert!(count == 0 || attempt.has_asked_to_commit, "aborted read: nobody asked to commit number {number}");
            let was_told_commit = attempt.outcome == Some(TransactionOutcome::Commit);
            assert!(count > 0 || !was_told_commit, "lost transaction: number {number}");
        }
    }
}
