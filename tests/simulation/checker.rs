//! The invariants, checked after every step from the disks and from what replicas show to clients.
//!
//! 1. Whoever the controller may cleanly elect holds every committed record.
//! 2. So the high watermark moves only once all of those have the records.
//! 3. The same offset and epoch on two replicas mean the same log up to there.
//! 4. A replica that lost data is not electable, from the moment that the controller hears of its restart.
//! 5. Nothing that clients are told rests on a stale high watermark.

use std::collections::{BTreeMap, BTreeSet};

use abreast::replication::Acks;
use abreast_record::{BatchHeader, LeaderEpoch, NodeId, Offset, ProducerId};
use abreast_storage::Batch;

use crate::disk::Operation;
use crate::producers::Ticket;
use crate::world::{PARTITION, World};

#[derive(Default)]
pub struct Checker {
    /// Every batch that any high watermark has ever passed.
    pub committed: Vec<BatchHeader>,
    /// Of the leader that last extended `committed`.
    committed_in: LeaderEpoch,
    /// Each batch ever appended, by epoch and offset, with the epoch of the batch before it.
    appended: BTreeMap<(LeaderEpoch, Offset), (Ticket, Option<LeaderEpoch>)>,
    next_sequence: BTreeMap<ProducerId, u32>,
    /// Replicas that have lost data and have not been refilled, with the last incarnation that had the data.
    pub lost: BTreeMap<NodeId, u64>,
    /// Set by a script that goes beyond the promise.
    pub excused: bool,
}

impl Checker {
    pub fn end(&self) -> Offset {
        self.committed.last().map_or(Offset(0), BatchHeader::end_offset)
    }

    fn at(&self, offset: Offset) -> Option<&BatchHeader> {
        self.committed.get(self.committed.partition_point(|batch| batch.end_offset() <= offset))
    }

    fn commit(&mut self, batch: BatchHeader) {
        assert_eq!(batch.base_offset, self.end(), "the committed log has a gap");
        if let Some(stamp) = batch.producer {
            let expected = self.next_sequence.insert(stamp.id, stamp.first_sequence + batch.span).unwrap_or(0);
            assert_eq!(
                stamp.first_sequence, expected,
                "producer {} is repeated or out of order at {}",
                stamp.id, batch.base_offset
            );
        }
        self.committed.push(batch);
    }
}

impl World {
    pub fn note_loss(&mut self, id: NodeId) {
        self.trace(format_args!("node {id} loses data"));
        let now = self.unique();
        self.checker.lost.insert(id, now);
    }

    pub fn check_append(&mut self, id: NodeId, batch: &Batch) {
        let (disk, header) = (&self.nodes[&id].disk, &batch.header);
        let before = match disk.queued.back() {
            Some(Operation::Append(before)) => Some(before),
            Some(cut) => panic!("node {id} appends before {cut:?} is done"),
            None => disk.written.last(),
        };
        assert!(before.is_none_or(|before| before.header.end_offset() == header.base_offset), "node {id} leaves a gap");
        let before = before.map(|before| before.header.leader_epoch);
        let known = self
            .checker
            .appended
            .entry((header.leader_epoch, header.base_offset))
            .or_insert((Ticket::of(header), before));
        let agrees = known.0 == Ticket::of(header) && (known.1 == before || before.is_none() || known.1.is_none());
        assert!(
            agrees,
            "node {id} has another log than others at offset {} of epoch {}",
            header.base_offset, header.leader_epoch
        );
    }

    pub fn check_ack(&self, ticket: Ticket, offset: Offset) {
        if self.writes.sent[ticket.0].acks == Acks::All && !self.checker.excused {
            let found = self.checker.at(offset).map(|batch| (Ticket::of(batch), batch.base_offset));
            assert_eq!(found, Some((ticket, offset)), "an ack names an offset at which the batch is not committed");
        }
    }

    /// Whether the node's disk holds the committed records up to `end`, or has deleted them.
    fn holds(&self, id: NodeId, end: Offset) -> bool {
        let (disk, last) = (&self.nodes[&id].disk, Offset(end.0.saturating_sub(1)));
        let is_same = |batch: &Batch| self.checker.at(last).is_some_and(|committed| *committed == batch.header);
        disk.start >= end || disk.batch_at(last).is_some_and(is_same)
    }

    pub fn check(&mut self) {
        let Some(state) = self.quorum.image().partition(PARTITION).filter(|_| !self.checker.excused) else { return };
        for (id, node) in &self.nodes {
            let Some(replica) = node.replica().filter(|replica| replica.is_leader()) else { continue };
            while self.checker.end() < replica.high_watermark() {
                let batch = node
                    .disk
                    .batch_at(self.checker.end())
                    .unwrap_or_else(|| panic!("node {id} commits what it has not written"));
                self.checker.commit(batch.header);
                self.checker.committed_in = replica.assignment().state.leader_epoch;
            }
        }
        let mut refilled = BTreeSet::new();
        for (&id, node) in &self.nodes {
            let registered = &self.quorum.image().nodes[&id];
            let loss_is_unknown = self.checker.lost.get(&id).is_some_and(|&lost| registered.incarnation < lost);
            if state.is_electable(id) && !loss_is_unknown {
                assert!(
                    self.holds(id, self.checker.end()),
                    "node {id} is electable without all of {} records: {state:?}",
                    self.checker.end()
                );
            }
            if self.checker.lost.contains_key(&id)
                && state.isr.contains(&id)
                && !loss_is_unknown
                && node.disk.rotten.is_none()
            {
                refilled.insert(id);
            }
            let Some(replica) = node.replica() else { continue };
            let (log_metadata, high_watermark) = (replica.log_metadata(), replica.high_watermark());
            assert!(
                log_metadata.start <= high_watermark && high_watermark <= log_metadata.end,
                "node {id}'s high watermark is outside its log"
            );
            assert!(high_watermark <= self.checker.end(), "node {id} takes uncommitted records for committed");
            if node.disk.queued.iter().all(|operation| matches!(operation, Operation::Append(_))) {
                assert!(self.holds(id, high_watermark), "node {id} would show other records than the committed ones");
            }
            if let Ok(shown) = replica.readable(None, log_metadata.start, None) {
                assert!(
                    shown.end <= high_watermark && self.holds(id, shown.end),
                    "node {id} shows a consumer too much"
                );
            }
            if let (Ok(latest), true) =
                (replica.latest(None), replica.assignment().state.leader_epoch >= self.checker.committed_in)
            {
                assert_eq!(latest, self.checker.end(), "node {id} reports an end that has gone backwards");
            }
        }
        self.checker.lost.retain(|id, _| !refilled.contains(id));
    }

    /// Once the replicas are level: each holds exactly the committed log, from its start.
    pub fn check_logs(&self) {
        for (id, node) in self.nodes.iter().filter(|(id, _)| self.state().replicas.contains(id)) {
            let is_kept = |batch: &BatchHeader| batch.end_offset() > node.disk.start;
            let held = node.disk.written.iter().map(|batch| batch.header).filter(is_kept);
            assert!(held.eq(self.checker.committed.iter().copied().filter(is_kept)), "node {id} ends with another log");
        }
    }
}
