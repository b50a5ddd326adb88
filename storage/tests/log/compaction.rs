//! Compares a compacted log with the history of everything that was appended to it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use abreast_record::*;
use abreast_storage::disk::FaultyDisk;
use abreast_storage::*;
use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::task::{spawn_local, yield_now};

use crate::harness::*;

const CODECS: [Compression; 5] =
    [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
const EVERYTHING: Offset = Offset(u64::MAX);
const HOUR: Duration = Duration::from_secs(3600);

pub const EAGER: CompactionParams = CompactionParams {
    committed: EVERYTHING,
    all_cleaned: EVERYTHING,
    tombstone_retention: Duration::ZERO,
    min_lag: Duration::ZERO,
    max_lag: Duration::MAX,
    dirty_ratio: 0.0,
    merge_window: None,
    memory_bytes: 1 << 20,
};

pub fn from_now(wait: Duration) -> i64 {
    unix_millis(SystemTime::now() + wait)
}

fn records(batches: &[Batch]) -> Vec<Record> {
    batches.iter().flat_map(|batch| Records::open(&batch.bytes).unwrap().map(Result::unwrap)).collect()
}

/// The offsets of the live records: the last record of each key unless it is a tombstone, and every record with no key.
fn live(records: &[Record]) -> BTreeSet<Offset> {
    let latest: BTreeMap<_, _> =
        records.iter().map(|record| (record.key.clone().ok_or(record.offset), record)).collect();
    latest
        .values()
        .filter(|record| record.value.is_some() || record.key.is_none())
        .map(|record| record.offset)
        .collect()
}

fn replay(batches: &[Batch]) -> LogMetadata {
    let mut log_metadata = LogMetadata::default();
    batches.iter().for_each(|batch| log_metadata.record(&batch.header));
    log_metadata
}

/// Every batch that was appended to a log, and the state that generates the next batches.
#[derive(Clone)]
struct History {
    batches: Vec<Batch>,
    random: fastrand::Rng,
    epoch: u32,
    /// After a truncation, a log remembers fewer batches of a producer than a replay of the history would.
    was_truncated: bool,
}

impl History {
    fn new(seed: u64) -> History {
        History { batches: Vec::new(), random: fastrand::Rng::with_seed(seed), epoch: 0, was_truncated: false }
    }

    fn end(&self) -> Offset {
        self.batches.last().map_or(Offset(0), |last| last.header.end_offset())
    }

    /// Appends batches with all kinds of codec, producer and record, and waits until they are synced.
    async fn write(&mut self, test_log: &TestLog, count: usize, keys: u32) {
        for _ in 0..count {
            let base = self.end();
            let random = &mut self.random;
            let mut builder = BatchBuilder::with_capacity(0);
            let now = from_now(Duration::ZERO);
            for earlier in 0..random.usize(1..5) {
                let key = (random.u8(..60) > 0).then(|| random.u32(..keys).to_be_bytes());
                let value = (random.u8(..4) > 0).then(|| vec![random.u8(..); random.usize(..300)]);
                let headers = vec![Header::new("name", Some(Bytes::from(vec![random.u8(..)]))); random.usize(..2)];
                builder.push(now - earlier as i64, key.as_ref().map(|key| &key[..]), value.as_deref(), &headers);
            }
            let producer = ProducerStamp { id: ProducerId(random.u64(..2)), epoch: 0, first_sequence: base.0 as u32 };
            let mut bytes = builder.finish(CODECS[random.usize(..5)], random.bool().then_some(producer));
            self.epoch += u32::from(random.u8(..15) == 0);
            stamp(&mut bytes, base, LeaderEpoch(self.epoch));
            self.batches.push(Batch { header: BatchHeader::parse(&bytes).unwrap(), bytes: bytes.freeze() });
            test_log.log.append(self.batches.last().unwrap().clone());
        }
        assert!(test_log.wait_for(|progress| progress.synced == self.end()).await);
    }

    /// Checks the invariants that must hold at all times. Returns the records from `start` on.
    async fn check(&self, test_log: &TestLog, start: Offset) -> Vec<Record> {
        let batches = test_log.read_all(start).await.unwrap();
        assert!(batches.windows(2).all(|pair| pair[0].header.end_offset() == pair[1].header.base_offset));
        assert_eq!(batches.last().map_or(start, |last| last.header.end_offset()), self.end());
        let all = records(&self.batches);
        let mut found = records(&batches);
        found.retain(|record| record.offset >= start);
        assert!(found.iter().all(|record| *record == all[record.offset.0 as usize]));
        assert_eq!(live(&found), live(&all[start.0 as usize..]));
        let clean = found.iter().filter(|record| record.offset < test_log.log.cleaned());
        let keys: Vec<_> = clean.filter_map(|record| record.key.as_ref()).collect();
        assert_eq!(keys.len(), keys.iter().collect::<BTreeSet<_>>().len());
        if start == Offset(0) && !self.was_truncated {
            assert_eq!(replay(&batches), replay(&self.batches));
        }
        assert!(test_log.reports.borrow().damage.is_empty() && test_log.reports.borrow().failure.is_none());
        found
    }

    async fn check_restart(&self, disk: &FaultyDisk) -> TestLog {
        let test_log = TestLog::on(disk).await;
        let RecoveredLog { log_metadata, damage, known_damage, .. } = &test_log.recovered;
        assert_eq!((damage, known_damage), (&None, &None));
        assert_eq!(log_metadata.producers, replay(&self.batches).producers);
        assert!(disk.files("compacting").is_empty());
        self.check(&test_log, log_metadata.start).await;
        test_log
    }
}

/// A stopped log that is compacted in part, so that the next compaction both merges segments and drops tombstones.
async fn half_compacted(seed: u64) -> (FaultyDisk, History) {
    let disk = FaultyDisk::default();
    let mut history = History::new(seed);
    let test_log = TestLog::on(&disk).await;
    history.write(&test_log, 30, 12).await;
    assert!(test_log.log.compact(EAGER, from_now(Duration::ZERO)).await.unwrap());
    history.write(&test_log, 45, 8).await;
    test_log.log.close().await.unwrap();
    (disk, history)
}

fn tombstones(records: &[Record], below: Offset) -> Vec<Offset> {
    let deleting = records.iter().filter(|record| record.key.is_some() && record.value.is_none());
    deleting.map(|record| record.offset).filter(|&offset| offset < below).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40, rng_seed: RngSeed::Fixed(3), failure_persistence: None, max_shrink_iters: 30, ..Default::default()
    })]
    #[test]
    fn compaction_keeps_the_latest_value_of_every_key(
        seed: u64, keys in 1..60u32, steps in proptest::collection::vec((0..8u8, 0..40u64), 1..25),
    ) {
        simulate(async {
            let disk = FaultyDisk::default();
            let mut history = History::new(seed);
            let mut start = Offset(0);
            let mut test_log = TestLog::on(&disk).await;
            for (kind, amount) in steps {
                match kind {
                    0..3 => history.write(&test_log, amount as usize, keys).await,
                    3..6 => {
                        let committed = Offset(history.end().0.saturating_sub(amount)).max(test_log.log.cleaned());
                        let params = CompactionParams { committed, memory_bytes: amount as usize * 100, ..EAGER };
                        let outcome = test_log.log.compact(params, from_now(HOUR)).await;
                        assert!(matches!(outcome, Ok(_) | Err(CompactError::Read(ReadError::Moved))));
                        assert!(outcome.is_ok() || start > Offset(0));
                        assert!(test_log.log.cleaned() <= committed);
                    }
                    6 if seed % 2 == 0 => {
                        start = start.plus(amount).min(history.end());
                        test_log.log.advance_start(start);
                    }
                    _ => {
                        let cleaned = test_log.log.cleaned();
                        test_log.log.close().await.unwrap();
                        test_log = history.check_restart(&disk).await;
                        assert_eq!(test_log.log.cleaned(), cleaned);
                    }
                }
                history.check(&test_log, start).await;
            }
        });
    }
}

#[test]
fn a_crash_at_any_write_of_a_compaction_or_of_the_recovery_from_it_loses_nothing() {
    let (stopped, history) = simulate(half_compacted(1));
    for changes in 0.. {
        let finished = simulate(async {
            let disk = stopped.after_kill();
            let test_log = TestLog::on(&disk).await;
            disk.halt_at(disk.changes() + changes);
            let finished = tokio::time::timeout(HOUR, test_log.log.compact(EAGER, from_now(HOUR))).await;
            let power_cuts = (0..3).map(|seed| disk.after_power_cut(changes * 3 + seed));
            for survivor in power_cuts.chain([disk.after_kill()]) {
                let test_log = history.check_restart(&survivor).await;
                test_log.log.compact(EAGER, from_now(HOUR)).await.unwrap();
                history.check_restart(&survivor.after_power_cut(changes)).await;
            }
            for more in 0.. {
                let again = disk.after_kill();
                again.halt_at(more);
                if tokio::time::timeout(HOUR, TestLog::on(&again)).await.is_ok() {
                    break;
                }
                history.check_restart(&again.after_power_cut(changes + more)).await;
            }
            finished.map(Result::unwrap)
        });
        if let Ok(compacted) = finished {
            return assert!(compacted && changes > 20);
        }
    }
}

#[test]
fn other_operations_are_safe_at_every_step_of_a_compaction() {
    let (stopped, history) = simulate(half_compacted(2));
    for event in ["read", "append", "truncate", "retention", "full", "close", "remove"] {
        for changes in 0.. {
            let had_finished = simulate(async {
                let disk = stopped.after_kill();
                let mut history = history.clone();
                let mut start = Offset(0);
                let test_log = TestLog::on(&disk).await;
                let due = disk.changes() + changes;
                let committed = history.batches[65].header.base_offset;
                let compacting =
                    spawn_local(test_log.log.compact(CompactionParams { committed, ..EAGER }, from_now(HOUR)));
                while disk.changes() < due && !compacting.is_finished() {
                    yield_now().await;
                }
                let had_finished = compacting.is_finished();
                match event {
                    "read" => drop(history.check(&test_log, start).await),
                    "append" => history.write(&test_log, 15, 8).await,
                    "truncate" => {
                        history.batches.truncate(65);
                        history.was_truncated = true;
                        test_log.log.truncate(committed);
                        assert!(test_log.wait_for(|progress| progress.truncations == 1).await);
                    }
                    "retention" => {
                        start = history.batches[40].header.base_offset;
                        test_log.log.advance_start(start);
                    }
                    "full" => disk.set_full(true),
                    "close" => drop(test_log.log.close().await.unwrap()),
                    _ => test_log.log.remove().await.unwrap(),
                }
                match compacting.await.unwrap() {
                    Ok(compacted) => assert!(compacted),
                    Err(CompactError::Write(error)) => assert!(event == "full" && error.is_disk_full()),
                    Err(CompactError::Read(ReadError::Moved)) => assert!(!["read", "append", "full"].contains(&event)),
                    Err(error) => panic!("{event} after {changes}: {error}"),
                }
                assert!(disk.files("compacting").is_empty() && test_log.reports.borrow().failure.is_none());
                match event {
                    "remove" => assert!(disk.files("").is_empty()),
                    "close" => drop(history.check_restart(&disk).await),
                    _ => {
                        history.check(&test_log, start).await;
                        let survivor = TestLog::on(&disk.after_power_cut(changes)).await;
                        assert_eq!(survivor.recovered.damage, None);
                        history.check(&survivor, start).await;
                    }
                }
                had_finished
            });
            if had_finished {
                break;
            }
        }
    }
}

#[test]
fn with_memory_for_six_keys_the_result_is_the_same_and_small_segments_are_merged() {
    simulate(async {
        let disk = FaultyDisk::default();
        let mut history = History::new(3);
        let test_log = TestLog::on(&disk).await;
        history.write(&test_log, 200, 20).await;
        test_log.log.close().await.unwrap();
        let mut results = Vec::new();
        for memory_bytes in [0, 1 << 20] {
            let copy = disk.after_kill();
            let test_log = TestLog::on(&copy).await;
            assert!(test_log.log.compact(CompactionParams { memory_bytes, ..EAGER }, from_now(HOUR)).await.unwrap());
            assert!(copy.files(".log").len() * 2 < disk.files(".log").len());
            results.push((test_log.log.cleaned(), history.check(&test_log, Offset(0)).await));
        }
        assert_eq!(results[0], results[1]);
    });
}

#[test]
fn a_tombstone_stays_for_its_time_and_until_every_replica_has_compacted_past_it() {
    simulate(async {
        let disk = FaultyDisk::default();
        let mut history = History::new(4);
        let test_log = TestLog::on(&disk).await;
        history.write(&test_log, 60, 40).await;
        let params = CompactionParams { tombstone_retention: 2 * HOUR, ..EAGER };
        assert!(test_log.log.compact(params, from_now(Duration::ZERO)).await.unwrap());
        test_log.log.close().await.unwrap();

        let test_log = TestLog::on(&disk).await;
        let cleaned = test_log.log.cleaned();
        let after = async |params, wait| {
            let ran = test_log.log.compact(params, from_now(wait)).await.unwrap();
            (ran, tombstones(&history.check(&test_log, Offset(0)).await, cleaned))
        };
        let (ran, kept) = after(params, HOUR).await;
        assert!(!ran && kept.len() > 2);
        assert_eq!(after(CompactionParams { all_cleaned: kept[0], ..params }, 3 * HOUR).await, (false, kept.clone()));
        assert_eq!(
            after(CompactionParams { all_cleaned: kept[2], ..params }, 3 * HOUR).await,
            (true, kept[2..].to_vec())
        );
        assert_eq!(after(params, 3 * HOUR).await, (true, Vec::new()));
        assert_eq!(after(params, 3 * HOUR).await, (false, Vec::new()));
    });
}

#[test]
fn the_ratio_and_the_lags_decide_when_a_log_is_due() {
    simulate(async {
        let (disk, _) = half_compacted(5).await;
        let lazy = CompactionParams { dirty_ratio: 1.0, all_cleaned: Offset(0), ..EAGER };
        for (params, due) in [
            (lazy, false),
            (CompactionParams { dirty_ratio: 0.1, ..lazy }, true),
            (CompactionParams { max_lag: HOUR / 2, ..lazy }, true),
            (CompactionParams { min_lag: HOUR / 2, ..EAGER }, true),
            (CompactionParams { min_lag: 2 * HOUR, ..EAGER }, false),
            (CompactionParams { committed: Offset(1), ..EAGER }, false),
        ] {
            let test_log = TestLog::on(&disk.after_kill()).await;
            assert_eq!(test_log.log.compact(params, from_now(HOUR)).await.unwrap(), due, "{params:?}");
        }
    });
}

#[test]
fn an_idle_log_has_its_last_segment_closed_and_compacted() {
    simulate(async {
        let disk = FaultyDisk::default();
        let mut history = History::new(6);
        let test_log = TestLog::on(&disk).await;
        test_log.log.configure(LogConfig { segment_age: HOUR, ..LogConfig::default() });
        history.write(&test_log, 20, 3).await;
        for (wait, due) in [(HOUR / 2, false), (2 * HOUR, false), (2 * HOUR, true)] {
            assert_eq!(test_log.log.compact(EAGER, from_now(wait)).await.unwrap(), due);
            tokio::time::sleep(HOUR).await;
        }
        assert_eq!((test_log.log.cleaned(), disk.files(".log").len()), (history.end(), 2));
        let test_log = history.check_restart(&disk.after_power_cut(0)).await;
        history.write(&test_log, 1, 3).await;
        history.check(&test_log, Offset(0)).await;
    });
}

#[test]
fn a_follower_that_ends_at_any_batch_can_continue_from_the_compacted_log() {
    simulate(async {
        let (disk, history) = half_compacted(7).await;
        let leader = TestLog::on(&disk).await;
        let params = CompactionParams { all_cleaned: Offset(0), ..EAGER };
        assert!(leader.log.compact(params, from_now(HOUR)).await.unwrap());
        assert!(leader.read_all(Offset(0)).await.unwrap().len() < history.batches.len());
        for held in 0..history.batches.len() {
            let follower = TestLog::on(&FaultyDisk::default()).await;
            let end = history.batches[held].header.base_offset;
            let rest = leader.read_all(end).await.unwrap();
            let next = history.batches[held].header.end_offset();
            assert_eq!(leader.log.read(end..next, 1).await.unwrap()[0].header.end_offset(), next);
            history.batches[..held].iter().cloned().chain(rest).for_each(|batch| follower.log.append(batch));
            assert!(follower.wait_for(|progress| progress.synced == history.end()).await);
            history.check(&follower, Offset(0)).await;
        }
    });
}

#[test]
fn a_truncation_lowers_the_compacted_offset() {
    simulate(async {
        let (disk, _) = half_compacted(8).await;
        let test_log = TestLog::on(&disk).await;
        test_log.log.truncate(Offset(test_log.log.cleaned().0 - 1));
        assert!(test_log.wait_for(|progress| progress.truncations == 1).await);
        let end = test_log.progress().written;
        test_log.log.append(batch(end, 100, 50, 1, 0));
        assert!(test_log.wait_for(|progress| progress.synced > end).await);
        assert_eq!(TestLog::on(&disk.after_power_cut(0)).await.log.cleaned(), end);
    });
}

#[test]
fn damage_that_a_compaction_finds_is_reported_and_left_unchanged() {
    simulate(async {
        let (stopped, _) = half_compacted(9).await;
        // Damage the first batch's base offset, its leader epoch, and the part that its CRC covers.
        for (file, at) in [(0, 7), (0, 15), (0, 40), (2, 40)] {
            let disk = stopped.after_kill();
            disk.tamper(&disk.files(".log")[file], |bytes| bytes[at] ^= 0x20);
            let test_log = TestLog::on(&disk).await;
            let outcome = test_log.log.compact(EAGER, from_now(HOUR)).await;
            assert!(matches!(outcome, Err(CompactError::Read(ReadError::Damaged(_)))), "{outcome:?}");
            assert_eq!(test_log.reports.borrow().damage.len(), 1);
            assert!(!test_log.log.compact(EAGER, from_now(HOUR)).await.unwrap());
            assert!(matches!(test_log.read_all(Offset(0)).await, Err(ReadError::Damaged(_))));
        }
    });
}
