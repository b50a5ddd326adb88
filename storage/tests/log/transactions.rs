//! Transactions in a real log: through restarts, truncations and compactions, a `read_committed` reader must see what the
//! history of the log says.

use std::collections::BTreeMap;
use std::time::Duration;

use TransactionOutcome::{Abort, Commit};
use abreast_record::*;
use abreast_storage::disk::FaultyDisk;
use abreast_storage::*;
use bytes::{Bytes, BytesMut};

use crate::compaction::{EAGER, from_now};
use crate::harness::*;

/// A log, and every batch that was appended to it.
struct Writer {
    disk: FaultyDisk,
    test_log: TestLog,
    batches: Vec<Batch>,
}

impl Writer {
    async fn new() -> Writer {
        let disk = FaultyDisk::default();
        Writer { test_log: TestLog::on(&disk).await, disk, batches: Vec::new() }
    }

    fn end(&self) -> Offset {
        self.batches.last().map_or(Offset(0), |last| last.header.end_offset())
    }

    fn append(&mut self, mut bytes: BytesMut) {
        stamp(&mut bytes, self.end(), LeaderEpoch(0));
        self.batches.push(Batch { header: BatchHeader::parse_checked(&bytes).unwrap(), bytes: bytes.freeze() });
        self.test_log.log.append(self.batches.last().unwrap().clone());
    }

    /// The key has four bytes, so 0 and 1 are also the keys of markers.
    fn put(&mut self, producer: Option<u64>, key: u32) {
        let mut builder = BatchBuilder::with_capacity(0);
        builder.push(from_now(Duration::ZERO), Some(&key.to_be_bytes()), Some(&[1; 300]), &[]);
        let stamp = producer.map(|id| ProducerEpoch { id: ProducerId(id), epoch: 0 }.at_sequence(self.end().0 as u32));
        let kind = if stamp.is_some() { BatchKind::Transactional } else { BatchKind::Plain };
        self.append(builder.finish_as(kind, Compression::None, stamp).1);
    }

    fn mark(&mut self, id: u64, outcome: TransactionOutcome) {
        let producer = ProducerEpoch { id: ProducerId(id), epoch: 0 };
        let decided_at = from_now(Duration::ZERO);
        self.append(Marker { producer, outcome, coordinator_epoch: LeaderEpoch(3), decided_at }.encode().1);
    }

    async fn synced(&self) {
        assert!(self.test_log.wait_for(|progress| progress.synced == self.end()).await);
    }

    /// Returns the state that recovery has found.
    async fn restart(&mut self) -> Transactions {
        self.synced().await;
        self.disk = self.disk.after_kill();
        self.test_log = TestLog::on(&self.disk).await;
        self.test_log.recovered.log_metadata.producers.transactions.clone()
    }

    async fn compact(&mut self, params: CompactionParams) {
        let committed = self.restart().await.stable_end(self.end());
        self.test_log
            .log
            .compact(CompactionParams { committed, ..params }, from_now(Duration::from_secs(1)))
            .await
            .unwrap();
        self.test_log.log.close().await.unwrap();
        self.restart().await;
    }

    async fn stored(&self) -> Vec<Batch> {
        self.test_log.read_all(Offset(0)).await.unwrap()
    }

    async fn markers(&self) -> usize {
        self.stored().await.iter().filter(|batch| batch.header.marker().is_some()).count()
    }

    /// Reads the log with its own index, and as a replica would that has copied it. Both must give the history's values.
    async fn check(&mut self) {
        let recovered = self.restart().await;
        let stored = self.stored().await;
        let mut copy = LogMetadata::default();
        stored.iter().for_each(|batch| copy.record(&batch.header));
        let (stable_end, expected) = outcome_of(&self.batches);
        for transactions in [recovered, copy.producers.transactions] {
            assert_eq!(transactions.stable_end(self.end()), stable_end);
            let aborted: AbortedBatches = transactions.aborted_between(Offset(0), stable_end).collect();
            let visible = stored.iter().filter(|batch| {
                batch.header.base_offset < stable_end && aborted.transaction_of(&batch.header).is_none()
            });
            assert_eq!(latest(visible), expected);
        }
    }
}

fn latest<'a>(batches: impl Iterator<Item = &'a Batch>) -> BTreeMap<Option<Bytes>, Offset> {
    let records =
        batches.filter(|batch| batch.header.marker().is_none()).flat_map(|it| Records::open(&it.bytes).unwrap());
    records.map(Result::unwrap).map(|record| (record.key, record.offset)).collect()
}

/// The last stable offset, and the last offset of each key below it, found by looking ahead for each batch's marker.
fn outcome_of(batches: &[Batch]) -> (Offset, BTreeMap<Option<Bytes>, Offset>) {
    let outcome = |index: usize| match batches[index].header {
        BatchHeader { kind: BatchKind::Transactional, producer: Some(stamp), .. } => {
            let mut markers = batches[index..].iter().filter_map(|later| later.header.marker());
            markers.find(|marker| marker.producer.id == stamp.id).map(|marker| marker.outcome)
        }
        _ => Some(Commit),
    };
    let stable = (0..batches.len()).take_while(|&index| outcome(index).is_some()).count();
    let committed = (0..stable).filter(|&index| outcome(index) == Some(Commit)).map(|index| &batches[index]);
    (Offset(stable as u64), latest(committed))
}

#[test]
fn b13_compaction_keeps_the_committed_values_whatever_the_size_of_its_map() {
    for seed in 0..30 {
        simulate(async {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut writer = Writer::new().await;
            for _ in 0..5 {
                for _ in 0..50 {
                    match random.u8(..10) {
                        0 => writer.put(None, random.u32(..20)),
                        1 => writer.mark(random.u64(..3), Abort),
                        2 | 3 => writer.mark(random.u64(..3), Commit),
                        _ => writer.put(Some(random.u64(..3)), random.u32(..20)),
                    }
                }
                writer.check().await;
                // The small map fills up in the middle of a segment.
                writer.compact(CompactionParams { memory_bytes: [1, 1 << 20][random.usize(..2)], ..EAGER }).await;
                writer.check().await;
            }
            assert!(writer.markers().await < writer.batches.iter().filter(|it| it.header.marker().is_some()).count());
        });
    }
}

#[test]
fn b14_a_marker_outlives_its_records_by_one_compaction_and_waits_for_every_replica() {
    simulate(async {
        let mut writer = Writer::new().await;
        for outcome in [Abort, Commit, Commit] {
            writer.put(Some(1), 0);
            writer.mark(1, outcome);
        }
        (0..30).for_each(|_| writer.put(None, 0));
        writer.compact(EAGER).await;
        let records_left = writer.stored().await.iter().any(|batch| batch.header.kind == BatchKind::Transactional);
        assert_eq!((records_left, writer.markers().await, writer.restart().await.aborted_count()), (false, 3, 0));
        writer.compact(CompactionParams { all_cleaned: Offset(0), ..EAGER }).await;
        assert_eq!(writer.markers().await, 3);
        writer.compact(EAGER).await;
        assert_eq!(writer.markers().await, 1, "the producer's last marker stays");
        writer.check().await;
    });
}

#[test]
fn a_truncation_reopens_the_transactions_whose_markers_it_cuts() {
    simulate(async {
        let mut writer = Writer::new().await;
        writer.put(Some(1), 1);
        writer.put(Some(2), 2);
        writer.mark(1, Abort);
        (0..10).for_each(|_| writer.mark(2, Commit));
        for _ in 0..10 {
            writer.put(Some(1), 3);
            writer.mark(1, Commit);
        }
        writer.check().await;
        writer.batches.truncate(2);
        writer.test_log.log.truncate(writer.end());
        assert!(writer.test_log.wait_for(|progress| progress.truncations == 1).await);
        assert_eq!(writer.restart().await.open_count(), 2);
        writer.mark(1, Commit);
        writer.mark(2, Abort);
        writer.check().await;
    });
}

#[test]
fn a_producer_with_an_open_transaction_is_neither_expired_nor_evicted() {
    let mut metadata = LogMetadata::default();
    let mut write = |id, kind| {
        let stamp = ProducerEpoch { id: ProducerId(id), epoch: 0 }.at_sequence(0);
        metadata.record(&BatchHeader { kind, ..Batch::empty(Offset(id), 1, LeaderEpoch(0), Some(stamp)).header });
    };
    write(0, BatchKind::Transactional);
    (1..10_100).for_each(|id| write(id, BatchKind::Plain));
    assert_eq!([0, 1].map(|id| metadata.producers.contains(ProducerId(id))), [true, false]);
    metadata.producers.expire(metadata.end);
    assert_eq!(metadata.producers.describe().iter().map(|it| it.id.0).collect::<Vec<_>>(), [0]);
    assert_eq!(ProducerStates::from_batches(&metadata.producers.to_batches()), metadata.producers);
}
