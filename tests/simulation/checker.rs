//! The invariants. After every step they are checked for each partition that the step has touched, from the logs and
//! from what the replicas show to clients.
//!
//! 1. Every replica that the controller may elect cleanly holds every committed record.
//! 2. So the high watermark advances only once all those replicas have the records.
//! 3. If two replicas have the same epoch at the same offset, their logs are the same up to that offset.
//! 4. A replica that lost data is not electable, from the moment that the controller learns of its restart.
//! 5. No response to a client is based on a stale high watermark.
//! 6. In a compacted topic, every electable replica has the latest value of each key, and no deleted key.
//!
//! `transaction_checker.rs` has the invariants of transactions.

use std::collections::BTreeMap;

use abreast::metadata::Image;
use abreast::replication::{Acks, IsolationLevel, Replica};
use abreast_record::{BatchHeader, LeaderEpoch, NodeId, Offset, ProducerId};
use abreast_storage::Batch;

use crate::key_values::{KeyValues, Replay};
use crate::model_log::{ModelLog, Operation, is_filler};
use crate::node::Node;
use crate::producers::{Part, Ticket};
use crate::transaction_checker::TransactionHistory;
use crate::world::{Partition, World, partition_id};

/// After each step, the last so many transactional batches that a replica shows are checked. In the end all are.
const RECENT_BATCHES: usize = 6;

/// The history of one partition, against which its replicas are checked.
#[derive(Default)]
pub struct Checker {
    /// Every batch that any high watermark has ever passed, as it was before any compaction.
    pub committed: Vec<BatchHeader>,
    /// The epoch of the leader that last extended `committed`.
    committed_in: LeaderEpoch,
    /// The result of replaying `committed`, if the topic is compacted.
    committed_values: KeyValues,
    replays: BTreeMap<NodeId, Replay>,
    /// Every batch that was ever appended, by epoch and base offset.
    appended: BTreeMap<(LeaderEpoch, Offset), AppendedBatch>,
    /// By producer and epoch.
    next_sequence: BTreeMap<(ProducerId, u16), u32>,
    pub transactions: TransactionHistory,
    /// The replicas that have lost data and are not refilled yet. A process knows of the loss if its incarnation is
    /// greater than the number here.
    pub lost: BTreeMap<NodeId, u64>,
    /// Set by a script that goes beyond what Abreast guarantees.
    pub is_disabled: bool,
    /// A log, a replica or the metadata has changed since the last check.
    pub is_due: bool,
}

/// What the first replica to append a batch had at that position.
struct AppendedBatch {
    ticket: Ticket,
    /// The epoch of the batch before it. `None` if the log was empty.
    previous_epoch: Option<LeaderEpoch>,
}

impl Checker {
    pub fn end(&self) -> Offset {
        self.committed.last().map_or(Offset(0), BatchHeader::end_offset)
    }

    fn batch_at(&self, offset: Offset) -> Option<&BatchHeader> {
        self.committed.get(self.committed.partition_point(|batch| batch.end_offset() <= offset))
    }

    fn commit(&mut self, batch: BatchHeader) {
        assert_eq!(batch.base_offset, self.end(), "the committed log has a gap");
        assert_eq!(batch.record_count, batch.span, "a batch was compacted before it was committed");
        self.transactions.record(&batch);
        if let Some(stamp) = batch.producer.filter(|_| batch.marker().is_none()) {
            let expected =
                self.next_sequence.insert((stamp.id, stamp.epoch), stamp.first_sequence + batch.span).unwrap_or(0);
            assert_eq!(
                stamp.first_sequence, expected,
                "producer {} is repeated or out of order at {}",
                stamp.id, batch.base_offset
            );
        }
        self.committed.push(batch);
    }

    /// Whether `batch` is a committed batch, or is what compaction may leave of committed batches.
    fn is_committed(&self, batch: &Batch) -> bool {
        let header = &batch.header;
        let Some(last) = self.batch_at(Offset(header.end_offset().0 - 1)) else { return false };
        if header.record_count == header.span {
            header == last
        } else if is_filler(batch) {
            let first = self.batch_at(header.base_offset).unwrap();
            last.end_offset() == header.end_offset()
                && [first.leader_epoch, last.leader_epoch] == [header.leader_epoch; 2]
        } else {
            let identity = |of: &BatchHeader| (of.base_offset, of.span, of.leader_epoch, of.producer);
            identity(header) == identity(last)
        }
    }

    /// Whether the log holds the committed records up to `end`, or retention has deleted them.
    fn is_held_by(&self, log: &ModelLog, end: Offset) -> bool {
        log.start >= end || log.batch_at(Offset(end.0 - 1)).is_some_and(|batch| self.is_committed(batch))
    }

    fn check_key_values(&mut self, id: NodeId, log: &ModelLog) {
        self.replays.entry(id).or_default().check(id, log, &self.committed_values);
    }

    fn check(&mut self, partition: Partition, nodes: &BTreeMap<NodeId, Node>, image: &Image, is_compacted: bool) {
        let Some(state) = image.partition(partition_id(partition)) else { return };
        for (id, node) in nodes {
            let Some(leader) = node.replica(partition).filter(|replica| replica.is_leader()) else { continue };
            while self.end() < leader.high_watermark() {
                let batch = node.logs[partition].batch_at(self.end());
                let batch = batch.unwrap_or_else(|| panic!("node {id} commits records that it has not written"));
                self.commit(batch.header);
                self.committed_in = leader.assignment().state.leader_epoch;
                if is_compacted {
                    self.committed_values.apply(batch);
                }
            }
        }
        for (&id, node) in nodes {
            let log = &node.logs[partition];
            let loss_is_unknown = self.lost.get(&id).is_some_and(|&lost| image.nodes[&id].incarnation < lost);
            if state.is_electable(id) && !loss_is_unknown {
                assert!(
                    self.is_held_by(log, self.end()),
                    "node {id} is electable without all {} records of partition {partition}: {state:?}",
                    self.end()
                );
                if is_compacted {
                    self.check_key_values(id, log);
                }
            }
            if state.isr.contains(&id) && !loss_is_unknown && log.corrupt_batch.is_none() {
                self.lost.remove(&id);
            }
            if let Some(replica) = node.replica(partition) {
                self.check_reads(id, replica, log);
                self.transactions.check_reader(id, replica, RECENT_BATCHES);
            }
        }
    }

    fn check_reads(&self, id: NodeId, replica: &Replica<Ticket>, log: &ModelLog) {
        let log_metadata = replica.log_metadata();
        let high_watermark = replica.high_watermark();
        assert!(
            log_metadata.start <= high_watermark && high_watermark <= log_metadata.end,
            "node {id}'s high watermark is outside its log"
        );
        assert!(high_watermark <= self.end(), "node {id} treats uncommitted records as committed");
        if !log.is_truncating() {
            assert!(self.is_held_by(log, high_watermark), "node {id} would show other records than the committed ones");
        }
        if let Ok(shown) = replica.readable(None, log_metadata.start, None, IsolationLevel::ReadUncommitted) {
            assert!(
                shown.end <= high_watermark && self.is_held_by(log, shown.end),
                "node {id} shows a consumer too much"
            );
        }
        if replica.is_leader()
            && replica.assignment().state.leader_epoch >= self.committed_in
            && let Ok(latest) = replica.latest(None)
        {
            assert_eq!(latest, self.end(), "node {id} reports an end that has gone backwards");
        }
    }
}

impl World {
    pub fn note_loss(&mut self, id: NodeId, partition: Partition) {
        self.trace(format_args!("node {id} loses data of partition {partition}"));
        let serial = self.unique();
        self.checkers[partition].lost.insert(id, serial);
    }

    pub fn check_append(&mut self, id: NodeId, partition: Partition, batch: &Batch) {
        let checker = &mut self.checkers[partition];
        let log = &self.nodes[&id].logs[partition];
        let header = &batch.header;
        let previous = match log.queued.back() {
            Some(Operation::Append(previous)) => Some(previous),
            Some(truncation) => panic!("node {id} appends before {truncation:?} is done"),
            None => log.written.last(),
        };
        let previous = previous.map(|previous| &previous.header);
        assert!(previous.is_none_or(|previous| previous.end_offset() == header.base_offset), "node {id} leaves a gap");
        if header.record_count < header.span {
            return assert!(checker.is_committed(batch), "node {id} appends {header:?}, which was never committed");
        }
        let ticket = Ticket::of(header);
        let previous_epoch = previous.map(|previous| previous.leader_epoch);
        let position = (header.leader_epoch, header.base_offset);
        let known = checker.appended.entry(position).or_insert(AppendedBatch { ticket, previous_epoch });
        assert!(
            known.ticket == ticket && known.previous_epoch.zip(previous_epoch).is_none_or(|(one, other)| one == other),
            "node {id}'s log differs from the other logs at offset {} of epoch {}",
            header.base_offset,
            header.leader_epoch
        );
    }

    pub fn check_ack(&self, ticket: Ticket, offset: Offset) {
        let sent = &self.writes.sent[ticket.0];
        let checker = &self.checkers[sent.partition];
        if let Part::Marker(marker) = sent.part {
            assert_eq!(
                checker.batch_at(offset).and_then(BatchHeader::marker),
                Some(marker),
                "a marker is not committed"
            );
        } else if sent.acks == Acks::All && !checker.is_disabled {
            let found = checker.batch_at(offset).map(|batch| (Ticket::of(batch), batch.base_offset));
            assert_eq!(found, Some((ticket, offset)), "an ack names an offset at which the batch is not committed");
        }
    }

    pub fn check(&mut self) {
        for (partition, checker) in self.checkers.iter_mut().enumerate() {
            if std::mem::take(&mut checker.is_due) && !checker.is_disabled {
                checker.check(partition, &self.nodes, self.quorum.image(), self.quorum.is_compacted());
            }
        }
    }

    /// Call this once the replicas agree. Each must hold the committed log from its start offset, apart from the
    /// records that compaction may remove.
    pub fn check_logs(&mut self) {
        for partition in self.partitions() {
            for id in self.state_of(partition).replicas.clone() {
                let checker = &mut self.checkers[partition];
                let log = &self.nodes[&id].logs[partition];
                let batches = &log.written[log.index_of(log.start)..];
                let is_complete = if self.quorum.is_compacted() {
                    checker.check_key_values(id, log);
                    let next_base = |next, batch: &Batch| {
                        (batch.header.base_offset <= next && checker.is_committed(batch))
                            .then(|| batch.header.end_offset())
                    };
                    batches.iter().try_fold(log.start, next_base) == Some(checker.end())
                } else {
                    let committed = checker.committed.iter().filter(|batch| batch.end_offset() > log.start);
                    batches.iter().map(|batch| &batch.header).eq(committed)
                };
                assert!(is_complete, "node {id} ends with another log of partition {partition} than the committed one");
            }
        }
    }
}
