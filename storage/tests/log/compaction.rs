//! A compacted log against the history of all that was appended to it.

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

const EAGER: Compaction = Compaction {
    committed: EVERYTHING,
    all_cleaned: EVERYTHING,
    tombstone_retention: Duration::ZERO,
    min_lag: Duration::ZERO,
    max_lag: Duration::MAX,
    dirty_ratio: 0.0,
    merge_window: None,
    memory_bytes: 1 << 20,
};

fn from_now(wait: Duration) -> i64 {
    unix_millis(SystemTime::now() + wait)
}

fn records(batches: &[Batch]) -> Vec<Record> {
    batches.iter().flat_map(|batch| Records::open(&batch.bytes).unwrap().map(Result::unwrap)).collect()
}

/// The offsets of the records that a reader is left with.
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

#[derive(Clone)]
struct History {
    batches: Vec<Batch>,
    random: fastrand::Rng,
    epoch: u32,
    /// After a cut, a log remembers fewer batches of a producer than a replay of the history would.
    was_cut: bool,
}

impl History {
    fn new(seed: u64) -> History {
        History { batches: Vec::new(), random: fastrand::Rng::with_seed(seed), epoch: 0, was_cut: false }
    }

    fn end(&self) -> Offset {
        self.batches.last().map_or(Offset(0), |last| last.header.end_offset())
    }

    /// Appends batches with all kinds of codec, producer and record, and waits until they are synced.
    async fn write(&mut self, opened: &Opened, count: usize, keys: u32) {
        for _ in 0..count {
            let (base, random, mut builder) = (self.end(), &mut self.random, BatchBuilder::with_capacity(0));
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
            opened.log.append(self.batches.last().unwrap().clone());
        }
        assert!(opened.reaches(|progress| progress.synced == self.end()).await);
    }

    /// What holds at every moment. Returns the records from `start` on.
    async fn check(&self, opened: &Opened, start: Offset) -> Vec<Record> {
        let batches = opened.read_all(start).await.unwrap();
        assert!(batches.windows(2).all(|pair| pair[0].header.end_offset() == pair[1].header.base_offset));
        assert_eq!(batches.last().map_or(start, |last| last.header.end_offset()), self.end());
        let (all, mut found) = (records(&self.batches), records(&batches));
        found.retain(|record| record.offset >= start);
        assert!(found.iter().all(|record| *record == all[record.offset.0 as usize]));
        assert_eq!(live(&found), live(&all[start.0 as usize..]));
        let clean = found.iter().filter(|record| record.offset < opened.log.cleaned());
        let keys: Vec<_> = clean.filter_map(|record| record.key.as_ref()).collect();
        assert_eq!(keys.len(), keys.iter().collect::<BTreeSet<_>>().len());
        if start == Offset(0) && !self.was_cut {
            assert_eq!(replay(&batches), replay(&self.batches));
        }
        assert!(opened.heard.borrow().damage.is_empty() && opened.heard.borrow().failure.is_none());
        found
    }

    async fn check_restart(&self, disk: &FaultyDisk) -> Opened {
        let opened = Opened::on(disk).await;
        let Recovered { log_metadata, damage, known_damage, .. } = &opened.recovered;
        assert_eq!((damage, known_damage), (&None, &None));
        assert_eq!(log_metadata.producers, replay(&self.batches).producers);
        assert!(disk.files("compacting").is_empty());
        self.check(&opened, log_metadata.start).await;
        opened
    }
}

/// A stopped log that is compacted in part, so that the next compaction both merges segments and drops tombstones.
async fn half_compacted(seed: u64) -> (FaultyDisk, History) {
    let (disk, mut history) = (FaultyDisk::default(), History::new(seed));
    let opened = Opened::on(&disk).await;
    history.write(&opened, 30, 12).await;
    assert!(opened.log.compact(EAGER, from_now(Duration::ZERO)).await.unwrap());
    history.write(&opened, 45, 8).await;
    opened.log.close().await.unwrap();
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
    fn compaction_changes_nothing_that_a_reader_is_left_with(
        seed: u64, keys in 1..60u32, steps in proptest::collection::vec((0..8u8, 0..40u64), 1..25),
    ) {
        simulate(async {
            let (disk, mut history, mut start) = (FaultyDisk::default(), History::new(seed), Offset(0));
            let mut opened = Opened::on(&disk).await;
            for (kind, amount) in steps {
                match kind {
                    0..3 => history.write(&opened, amount as usize, keys).await,
                    3..6 => {
                        let committed = Offset(history.end().0.saturating_sub(amount)).max(opened.log.cleaned());
                        let terms = Compaction { committed, memory_bytes: amount as usize * 100, ..EAGER };
                        let outcome = opened.log.compact(terms, from_now(HOUR)).await;
                        assert!(matches!(outcome, Ok(_) | Err(CompactError::Read(ReadError::Moved))));
                        assert!(outcome.is_ok() || start > Offset(0));
                        assert!(opened.log.cleaned() <= committed);
                    }
                    6 if seed % 2 == 0 => {
                        start = start.plus(amount).min(history.end());
                        opened.log.advance_start(start);
                    }
                    _ => {
                        let cleaned = opened.log.cleaned();
                        opened.log.close().await.unwrap();
                        opened = history.check_restart(&disk).await;
                        assert_eq!(opened.log.cleaned(), cleaned);
                    }
                }
                history.check(&opened, start).await;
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
            let opened = Opened::on(&disk).await;
            disk.halt_at(disk.changes() + changes);
            let finished = tokio::time::timeout(HOUR, opened.log.compact(EAGER, from_now(HOUR))).await;
            let cuts = (0..3).map(|seed| disk.after_power_cut(changes * 3 + seed));
            for survivor in cuts.chain([disk.after_kill()]) {
                let opened = history.check_restart(&survivor).await;
                opened.log.compact(EAGER, from_now(HOUR)).await.unwrap();
                history.check_restart(&survivor.after_power_cut(changes)).await;
            }
            for more in 0.. {
                let again = disk.after_kill();
                again.halt_at(more);
                if tokio::time::timeout(HOUR, Opened::on(&again)).await.is_ok() {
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
fn whatever_else_befalls_the_log_at_any_step_of_a_compaction_does_no_harm() {
    let (stopped, history) = simulate(half_compacted(2));
    for event in ["read", "append", "cut", "retention", "full", "close", "remove"] {
        for changes in 0.. {
            let was_over = simulate(async {
                let (disk, mut history, mut start) = (stopped.after_kill(), history.clone(), Offset(0));
                let opened = Opened::on(&disk).await;
                let (due, committed) = (disk.changes() + changes, history.batches[65].header.base_offset);
                let compacting = spawn_local(opened.log.compact(Compaction { committed, ..EAGER }, from_now(HOUR)));
                while disk.changes() < due && !compacting.is_finished() {
                    yield_now().await;
                }
                let was_over = compacting.is_finished();
                match event {
                    "read" => drop(history.check(&opened, start).await),
                    "append" => history.write(&opened, 15, 8).await,
                    "cut" => {
                        history.batches.truncate(65);
                        history.was_cut = true;
                        opened.log.truncate(committed);
                        assert!(opened.reaches(|progress| progress.cuts == 1).await);
                    }
                    "retention" => {
                        start = history.batches[40].header.base_offset;
                        opened.log.advance_start(start);
                    }
                    "full" => disk.set_full(true),
                    "close" => drop(opened.log.close().await.unwrap()),
                    _ => opened.log.remove().await.unwrap(),
                }
                match compacting.await.unwrap() {
                    Ok(compacted) => assert!(compacted),
                    Err(CompactError::Write(error)) => assert!(event == "full" && error.is_disk_full()),
                    Err(CompactError::Read(ReadError::Moved)) => assert!(!["read", "append", "full"].contains(&event)),
                    Err(error) => panic!("{event} after {changes}: {error}"),
                }
                assert!(disk.files("compacting").is_empty() && opened.heard.borrow().failure.is_none());
                match event {
                    "remove" => assert!(disk.files("").is_empty()),
                    "close" => drop(history.check_restart(&disk).await),
                    _ => {
                        history.check(&opened, start).await;
                        let survivor = Opened::on(&disk.after_power_cut(changes)).await;
                        assert_eq!(survivor.recovered.damage, None);
                        history.check(&survivor, start).await;
                    }
                }
                was_over
            });
            if was_over {
                break;
            }
        }
    }
}

#[test]
fn with_room_for_six_keys_the_result_is_the_same_and_small_segments_are_merged() {
    simulate(async {
        let (disk, mut history) = (FaultyDisk::default(), History::new(3));
        let opened = Opened::on(&disk).await;
        history.write(&opened, 200, 20).await;
        opened.log.close().await.unwrap();
        let mut results = Vec::new();
        for memory_bytes in [0, 1 << 20] {
            let copy = disk.after_kill();
            let opened = Opened::on(&copy).await;
            assert!(opened.log.compact(Compaction { memory_bytes, ..EAGER }, from_now(HOUR)).await.unwrap());
            assert!(copy.files(".log").len() * 2 < disk.files(".log").len());
            results.push((opened.log.cleaned(), history.check(&opened, Offset(0)).await));
        }
        assert_eq!(results[0], results[1]);
    });
}

#[test]
fn a_tombstone_stays_for_its_time_and_until_every_replica_has_compacted_past_it() {
    simulate(async {
        let (disk, mut history) = (FaultyDisk::default(), History::new(4));
        let opened = Opened::on(&disk).await;
        history.write(&opened, 60, 40).await;
        let terms = Compaction { tombstone_retention: 2 * HOUR, ..EAGER };
        assert!(opened.log.compact(terms, from_now(Duration::ZERO)).await.unwrap());
        opened.log.close().await.unwrap();

        let opened = Opened::on(&disk).await;
        let cleaned = opened.log.cleaned();
        let after = async |terms, wait| {
            let ran = opened.log.compact(terms, from_now(wait)).await.unwrap();
            (ran, tombstones(&history.check(&opened, Offset(0)).await, cleaned))
        };
        let (ran, kept) = after(terms, HOUR).await;
        assert!(!ran && kept.len() > 2);
        assert_eq!(after(Compaction { all_cleaned: kept[0], ..terms }, 3 * HOUR).await, (false, kept.clone()));
        assert_eq!(after(Compaction { all_cleaned: kept[2], ..terms }, 3 * HOUR).await, (true, kept[2..].to_vec()));
        assert_eq!(after(terms, 3 * HOUR).await, (true, Vec::new()));
        assert_eq!(after(terms, 3 * HOUR).await, (false, Vec::new()));
    });
}

#[test]
fn the_ratio_and_the_lags_decide_when_a_log_is_due() {
    simulate(async {
        let (disk, _) = half_compacted(5).await;
        let lazy = Compaction { dirty_ratio: 1.0, all_cleaned: Offset(0), ..EAGER };
        for (terms, due) in [
            (lazy, false),
            (Compaction { dirty_ratio: 0.1, ..lazy }, true),
            (Compaction { max_lag: HOUR / 2, ..lazy }, true),
            (Compaction { min_lag: HOUR / 2, ..EAGER }, true),
            (Compaction { min_lag: 2 * HOUR, ..EAGER }, false),
            (Compaction { committed: Offset(1), ..EAGER }, false),
        ] {
            let opened = Opened::on(&disk.after_kill()).await;
            assert_eq!(opened.log.compact(terms, from_now(HOUR)).await.unwrap(), due, "{terms:?}");
        }
    });
}

#[test]
fn an_idle_log_has_its_last_segment_closed_and_compacted() {
    simulate(async {
        let (disk, mut history) = (FaultyDisk::default(), History::new(6));
        let opened = Opened::on(&disk).await;
        opened.log.configure(LogConfig { segment_age: HOUR, ..LogConfig::default() });
        history.write(&opened, 20, 3).await;
        for (wait, due) in [(HOUR / 2, false), (2 * HOUR, false), (2 * HOUR, true)] {
            assert_eq!(opened.log.compact(EAGER, from_now(wait)).await.unwrap(), due);
            tokio::time::sleep(HOUR).await;
        }
        assert_eq!((opened.log.cleaned(), disk.files(".log").len()), (history.end(), 2));
        let opened = history.check_restart(&disk.after_power_cut(0)).await;
        history.write(&opened, 1, 3).await;
        history.check(&opened, Offset(0)).await;
    });
}

#[test]
fn a_copy_that_ends_at_any_batch_goes_on_from_the_compacted_log() {
    simulate(async {
        let (disk, history) = half_compacted(7).await;
        let leader = Opened::on(&disk).await;
        let terms = Compaction { all_cleaned: Offset(0), ..EAGER };
        assert!(leader.log.compact(terms, from_now(HOUR)).await.unwrap());
        assert!(leader.read_all(Offset(0)).await.unwrap().len() < history.batches.len());
        for held in 0..history.batches.len() {
            let (follower, end) = (Opened::on(&FaultyDisk::default()).await, history.batches[held].header.base_offset);
            let rest = leader.read_all(end).await.unwrap();
            let next = history.batches[held].header.end_offset();
            assert_eq!(leader.log.read(end..next, 1).await.unwrap()[0].header.end_offset(), next);
            history.batches[..held].iter().cloned().chain(rest).for_each(|batch| follower.log.append(batch));
            assert!(follower.reaches(|progress| progress.synced == history.end()).await);
            history.check(&follower, Offset(0)).await;
        }
    });
}

#[test]
fn a_cut_takes_back_how_far_the_log_is_compacted() {
    simulate(async {
        let (disk, _) = half_compacted(8).await;
        let opened = Opened::on(&disk).await;
        opened.log.truncate(Offset(opened.log.cleaned().0 - 1));
        assert!(opened.reaches(|progress| progress.cuts == 1).await);
        let end = opened.progress().written;
        opened.log.append(batch(end, 100, 50, 1, 0));
        assert!(opened.reaches(|progress| progress.synced > end).await);
        assert_eq!(Opened::on(&disk.after_power_cut(0)).await.log.cleaned(), end);
    });
}

#[test]
fn damage_that_a_compaction_meets_is_reported_and_stays_as_it_is() {
    simulate(async {
        let (stopped, _) = half_compacted(9).await;
        // In the first batch's offset, its epoch, and the part that its CRC covers.
        for (file, at) in [(0, 7), (0, 15), (0, 40), (2, 40)] {
            let disk = stopped.after_kill();
            disk.tamper(&disk.files(".log")[file], |bytes| bytes[at] ^= 0x20);
            let opened = Opened::on(&disk).await;
            let outcome = opened.log.compact(EAGER, from_now(HOUR)).await;
            assert!(matches!(outcome, Err(CompactError::Read(ReadError::Damaged(_)))), "{outcome:?}");
            assert_eq!(opened.heard.borrow().damage.len(), 1);
            assert!(!opened.log.compact(EAGER, from_now(HOUR)).await.unwrap());
            assert!(matches!(opened.read_all(Offset(0)).await, Err(ReadError::Damaged(_))));
        }
    });
}
