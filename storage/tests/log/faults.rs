//! Tests of how a log handles torn writes, damaged files, a full disk and failed syncs.

use std::time::Duration;

use abreast_record::*;
use abreast_storage::disk::{Disk, FaultyDisk};
use abreast_storage::*;

use crate::harness::*;

async fn closed_log(batches: u64) -> (FaultyDisk, Vec<Batch>) {
    let disk = FaultyDisk::default();
    let test_log = TestLog::on(&disk).await;
    let written = test_log.fill(batches).await;
    test_log.log.close().await.unwrap();
    (disk, written)
}

#[test]
fn a_torn_tail_is_truncated() {
    simulate(async {
        let (disk, written) = closed_log(3).await;
        disk.tamper(&disk.files(".log")[0], |bytes| bytes.extend(&batch(Offset(6), 1, 2, 200, 0).bytes[..100]));
        let test_log = TestLog::on(&disk).await;
        assert!(test_log.recovered.torn && test_log.recovered.damage.is_none());
        assert_eq!(test_log.read_all(Offset(0)).await.unwrap(), written);
        assert!(!TestLog::on(&disk.after_power_cut(0)).await.recovered.torn);
    });
}

#[test]
fn damage_to_any_byte_of_a_synced_batch_is_never_served() {
    simulate(async {
        let (disk, written) = closed_log(3).await;
        let len = written[0].bytes.len();
        for at in len..2 * len {
            let disk = disk.after_kill();
            disk.tamper(&disk.files(".log")[0], |bytes| bytes[at] ^= 0x10);
            let test_log = TestLog::on(&disk).await;
            assert_eq!(test_log.log.read(Offset(0)..Offset(6), 9999).await.unwrap(), written[..1]);
            assert!(
                matches!(test_log.log.read(Offset(2)..Offset(6), 9999).await, Err(ReadError::Damaged(_))),
                "byte {at}"
            );
            assert_eq!(test_log.reports.borrow().damage[0].offset, Offset(2));
        }
    });
}

#[test]
fn damage_found_at_start_is_kept_until_the_owner_truncates_it() {
    simulate(async {
        let (disk, written) = closed_log(30).await;
        let segments = disk.files(".log");
        disk.tamper(&segments[1], |bytes| bytes.truncate(700));
        for _ in 0..2 {
            let test_log = TestLog::on(&disk).await;
            assert_eq!(test_log.recovered.damage.as_ref().unwrap().offset, Offset(18));
            test_log.log.close().await.unwrap();
            assert_eq!(disk.files(".log"), segments);
        }
        let test_log = TestLog::on(&disk).await;
        test_log.log.truncate(Offset(18));
        assert!(test_log.wait_for(|progress| progress.truncations == 1).await);
        let repaired = TestLog::on(&disk.after_power_cut(0)).await;
        assert_eq!(repaired.recovered.damage, None);
        assert_eq!(repaired.read_all(Offset(0)).await.unwrap(), written[..9]);
    });
}

#[test]
fn damage_that_a_read_found_is_remembered_until_it_is_truncated() {
    simulate(async {
        let (disk, _) = closed_log(3).await;
        disk.tamper(&disk.files(".log")[0], |bytes| bytes[600] ^= 1);
        let test_log = TestLog::on(&disk).await;
        test_log.read_all(Offset(0)).await.unwrap_err();
        tokio::time::sleep(Duration::from_millis(10)).await;
        let disk = disk.after_power_cut(0);
        let test_log = TestLog::on(&disk).await;
        assert_eq!(test_log.recovered.known_damage.as_ref().map(|damage| damage.offset), Some(Offset(2)));
        test_log.log.truncate(Offset(2));
        assert!(test_log.wait_for(|progress| progress.truncations == 1).await);
        assert_eq!(TestLog::on(&disk.after_power_cut(0)).await.recovered.known_damage, None);
    });
}

#[test]
fn on_a_full_disk_retention_can_delete_the_active_segment() {
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        test_log.fill(2).await;
        disk.set_full(true);
        test_log.log.append(batch(Offset(4), 1, 1, 1, 0));
        test_log.log.advance_start(Offset(4));
        assert!(!test_log.wait_for(|progress| progress.written > Offset(4)).await);
        assert!(disk.files(".log").is_empty());
    });
}

#[test]
fn a_directory_left_empty_by_a_full_disk_opens_as_an_empty_log() {
    simulate(async {
        let disk = FaultyDisk::default();
        disk.create_dir("/1-0".into()).await.unwrap();
        disk.set_full(true);
        assert_eq!(TestLog::on(&disk).await.log.close().await.unwrap(), Offset(0));
    });
}

#[test]
fn a_missing_segment_is_damage() {
    simulate(async {
        let (disk, _) = closed_log(30).await;
        for (segment, offset) in disk.files(".log").into_iter().zip([0, 16, 32, 48]) {
            let disk = disk.after_kill();
            disk.remove_file(segment).await.unwrap();
            assert_eq!(TestLog::on(&disk).await.recovered.damage.unwrap().offset, Offset(offset));
        }
    });
}

#[test]
fn indexes_and_the_summary_can_be_lost_or_damaged() {
    simulate(async {
        let (disk, written) = closed_log(30).await;
        let log_metadata = TestLog::on(&disk).await.recovered.log_metadata;
        for file in [disk.files(".index"), disk.files("summary"), disk.files("checkpoint")].concat() {
            let damaged = disk.after_kill();
            let emptied = disk.after_kill();
            damaged.tamper(&file, |bytes| bytes[30] ^= 1);
            emptied.tamper(&file, Vec::clear);
            for disk in [damaged, emptied] {
                let test_log = TestLog::on(&disk).await;
                assert_eq!((&test_log.recovered.log_metadata, &test_log.recovered.damage), (&log_metadata, &None));
                for (n, batch) in written.iter().enumerate() {
                    assert_eq!(
                        test_log.log.read(Offset(2 * n as u64 + 1)..log_metadata.end, 1).await.unwrap(),
                        std::slice::from_ref(batch)
                    );
                }
            }
        }
    });
}

#[test]
fn a_restart_reads_the_tail_and_not_the_log() {
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        test_log.log.configure(LogConfig::default());
        test_log.fill(2000).await;
        tokio::time::sleep(Duration::from_secs(40)).await;
        test_log.fill(10).await;
        let disk = disk.after_kill();
        let reopened = TestLog::on(&disk).await;
        assert_eq!(reopened.recovered.log_metadata.end, Offset(4020));
        assert!(disk.bytes_read() < 10_000, "read {} of {} bytes", disk.bytes_read(), reopened.log.size_bytes());
        for offset in [1, 777, 2048, 3999] {
            let before = disk.bytes_read();
            let read = reopened.log.read(Offset(offset)..Offset(4020), 1).await.unwrap();
            assert_eq!(read[0].header.base_offset, Offset(offset & !1));
            assert!(disk.bytes_read() - before < 20_000);
        }
    });
}

#[test]
fn on_a_full_disk_writes_wait_while_reads_and_retention_go_on() {
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        let mut written = test_log.fill(20).await;
        disk.set_full(true);
        written.push(batch(Offset(40), 1, 2, 9000, 0));
        test_log.log.append(written[20].clone());
        test_log.store.wait_for_write_capacity().await;
        assert!(test_log.store.is_full());
        assert_eq!(test_log.read_all(Offset(0)).await.unwrap(), written);
        test_log.log.advance_start(Offset(16));
        assert!(!test_log.wait_for(|progress| progress.written > Offset(40)).await);
        assert_eq!(disk.files(".log").len(), 2);
        assert_eq!(TestLog::on(&disk.after_kill()).await.read_all(Offset(16)).await.unwrap(), written[8..20]);

        disk.set_full(false);
        assert!(test_log.wait_for(|progress| progress.synced == Offset(42)).await);
        assert!(!test_log.store.is_full() && test_log.reports.borrow().failure.is_none());
    });
}

#[test]
fn a_failed_sync_ends_the_log_and_is_never_counted() {
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        test_log.fill(1).await;
        disk.fail_syncs();
        test_log.log.append(batch(Offset(2), 1, 1, 1, 0));
        assert!(!test_log.wait_for(|progress| progress.synced > Offset(2)).await);
        assert!(test_log.log.close().await.unwrap_err().to_string().contains("an earlier write or sync failed"));
        assert!(test_log.reports.borrow().failure.as_ref().unwrap().to_string().contains("cannot sync"));
    });
}

#[test]
fn a_strict_log_syncs_at_once_and_says_so_after_a_power_cut() {
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        let never = Duration::from_secs(86_400);
        test_log.log.configure(LogConfig { sync_records: 1, sync_interval: never, ..small_segments() });
        test_log.fill(1).await;
        test_log.fill(1).await;
        let survivor = TestLog::on(&disk.after_power_cut(0)).await.recovered;
        assert_eq!((survivor.strict, survivor.log_metadata.end), (true, Offset(4)));

        test_log.log.configure(small_segments());
        assert!(test_log.wait_for(|progress| !progress.strict).await);
        assert!(!TestLog::on(&disk.after_power_cut(0)).await.recovered.strict);
    });
}

#[test]
fn an_empty_log_takes_the_whole_batch_that_its_start_falls_in() {
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        test_log.log.reset(Offset(105), ProducerStates::default());
        assert!(test_log.wait_for(|progress| progress.truncations == 1).await);
        let straddling = batch(Offset(100), 1, 10, 5, 0);
        test_log.log.append(straddling.clone());
        assert!(test_log.wait_for(|progress| progress.synced == Offset(110)).await);
        let reopened = TestLog::on(&disk.after_power_cut(0)).await;
        assert_eq!(reopened.recovered.log_metadata.start, Offset(105));
        assert_eq!(reopened.read_all(Offset(105)).await.unwrap(), [straddling]);
    });
}

#[test]
fn producers_are_remembered_after_their_batches_are_deleted_or_the_log_is_reset() {
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        let last = test_log.fill(30).await.pop().unwrap().header;
        test_log.log.advance_start(Offset(60));
        tokio::time::sleep(Duration::from_millis(10)).await;
        assert!(disk.files(".log").is_empty());
        let producers = TestLog::on(&disk.after_power_cut(0)).await.recovered.log_metadata.producers;
        assert_eq!(producers.check(&last), SequenceCheck::Duplicate(Offset(58)));

        let other = FaultyDisk::default();
        let test_log = TestLog::on(&other).await;
        test_log.log.reset(Offset(60), ProducerStates::from_batches(&producers.to_batches()));
        assert!(test_log.wait_for(|progress| progress.truncations == 1).await);
        assert_eq!(TestLog::on(&other.after_power_cut(0)).await.recovered.log_metadata.producers, producers);
    });
}

#[test]
fn retention_takes_whole_old_segments_below_the_limit() {
    simulate(async {
        let test_log = TestLog::on(&FaultyDisk::default()).await;
        let len = test_log.fill(30).await[0].bytes.len() as u64;
        let point = |retention, limit| test_log.log.retention_start_offset(retention, 30_000, Offset(limit)).0;
        let by_age = |seconds| Retention { age: Some(Duration::from_secs(seconds)), bytes: None };
        let by_size = |batches| Retention { age: None, bytes: Some(batches * len) };
        assert_eq!(
            [point(by_age(25), 60), point(by_age(10), 60), point(by_age(0), 60), point(by_age(0), 47)],
            [0, 32, 60, 32]
        );
        assert_eq!([point(by_size(23), 60), point(by_size(22), 60), point(Retention::default(), 60)], [0, 16, 0]);
    });
}

#[test]
fn a_burst_is_synced_without_waiting_for_the_interval() {
    simulate(async {
        let test_log = TestLog::on(&FaultyDisk::default()).await;
        test_log.log.configure(LogConfig { sync_interval: Duration::from_secs(3600), ..LogConfig::default() });
        test_log.log.append(batch(Offset(0), 1, 1, 7 << 20, 0));
        assert!(!test_log.wait_for(|progress| progress.synced > Offset(0)).await);
        test_log.log.append(batch(Offset(1), 1, 1, 1 << 20, 0));
        assert!(test_log.wait_for(|progress| progress.synced == Offset(2)).await);
    })
}

#[test]
fn a_crash_or_a_full_disk_inside_a_direct_append_loses_nothing_synced() {
    let batches: Vec<_> = (0..3).map(|n| batch(Offset(n), 1, 1, 140_001, 0)).collect();
    let open_follower = async |disk: &FaultyDisk| {
        let test_log = TestLog::on(disk).await;
        test_log.log.configure(LogConfig { sync_records: 1, ..LogConfig::default() });
        test_log.log.cache_tail(false);
        test_log.log.append(batches[0].clone());
        assert!(test_log.wait_for(|progress| progress.synced == Offset(1)).await);
        test_log
    };
    simulate(async {
        let mut ends = std::collections::BTreeSet::new();
        for steps in 0..12 {
            let disk = FaultyDisk::default();
            let test_log = open_follower(&disk).await;
            disk.halt_at(disk.changes() + steps);
            for next in &batches[1..] {
                test_log.log.append(next.clone());
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            for after in (0..8).map(|seed| disk.after_power_cut(seed)).chain([disk.after_kill()]) {
                let reopened = TestLog::on(&after).await;
                let found = reopened.read_all(Offset(0)).await.unwrap();
                assert!(reopened.recovered.damage.is_none());
                assert!(found.len() as u64 >= test_log.progress().synced.0 && batches.starts_with(&found));
                ends.insert(found.len());
            }
        }
        assert_eq!(ends, [1, 2, 3].into());

        let disk = FaultyDisk::default();
        let test_log = open_follower(&disk).await;
        disk.set_full(true);
        test_log.log.append(batches[1].clone());
        assert!(!test_log.wait_for(|progress| progress.written > Offset(1)).await);
        disk.set_full(false);
        assert!(test_log.wait_for(|progress| progress.synced == Offset(2)).await);
        assert!(test_log.log.read_stored(Offset(0)..Offset(2), 1 << 20).await.unwrap() == batches[..2]);
    })
}

#[test]
fn a_restart_after_a_failed_sync_counts_only_what_is_on_the_disk() {
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        let written = test_log.fill(2).await;
        disk.fail_syncs();
        test_log.log.append(batch(Offset(4), 1, 1, 1, 0));
        assert!(!test_log.wait_for(|progress| progress.synced > Offset(4)).await);

        let disk = disk.after_kill();
        assert_eq!(TestLog::on(&disk).await.recovered.log_metadata.end, Offset(4));
        let later = TestLog::on(&disk.after_power_cut(0)).await;
        assert_eq!((later.read_all(Offset(0)).await.unwrap(), later.recovered.damage), (written, None));
    });
}

#[test]
fn a_full_copy_on_write_disk_neither_ends_the_log_nor_keeps_it_from_opening() {
    simulate(async {
        let disk = FaultyDisk::default();
        disk.use_copy_on_write();
        let test_log = TestLog::on(&disk).await;
        let written = test_log.fill(20).await;
        test_log.log.append(batch(Offset(40), 1, 1, 1, 0));
        assert!(test_log.wait_for(|progress| progress.written == Offset(41)).await);
        disk.set_full(true);
        test_log.log.store_high_watermark(Offset(41));
        test_log.log.advance_start(Offset(16));
        tokio::time::sleep(Duration::from_secs(60)).await;
        assert!(test_log.reports.borrow().failure.is_none());

        let reopened = TestLog::on(&disk.after_kill()).await;
        assert_eq!(reopened.read_all(Offset(0)).await.unwrap()[..20], written);
        assert_eq!(reopened.log.close().await.unwrap(), Offset(41));

        disk.set_full(false);
        tokio::time::sleep(Duration::from_secs(60)).await;
        assert_eq!(disk.files(".log").len(), 2);
        assert_eq!(TestLog::on(&disk.after_power_cut(0)).await.recovered.log_metadata.start, Offset(16));
    });
}

#[test]
fn an_io_error_on_a_file_that_can_be_rebuilt_does_not_end_the_log() {
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        let written = test_log.fill(30).await;
        test_log.log.advance_start(Offset(16));
        test_log.log.close().await.unwrap();
        for file in [disk.files(".index"), disk.files("summary"), disk.files("checkpoint")].concat() {
            for breaks_while_open in [false, true] {
                let disk = disk.after_kill();
                if !breaks_while_open {
                    disk.break_file(&file);
                }
                let test_log = TestLog::on(&disk).await;
                assert_eq!(test_log.recovered.damage, None, "{file:?}");
                if breaks_while_open {
                    disk.break_file(&file);
                }
                let all = [&written[8..], &test_log.fill(3).await].concat();
                test_log.log.close().await.unwrap();
                let reopened = TestLog::on(&disk.after_kill()).await;
                assert_eq!(reopened.recovered.log_metadata.start, Offset(16), "{file:?}");
                assert_eq!(reopened.read_all(Offset(16)).await.unwrap(), all, "{file:?}");
            }
        }
    });
}

#[test]
fn an_idle_log_is_opened_and_closed_without_a_write_or_a_sync() {
    simulate(async {
        let disk = closed_log(30).await.0.after_kill();
        let test_log = TestLog::on(&disk).await;
        tokio::time::sleep(Duration::from_secs(60)).await;
        assert_eq!((test_log.log.close().await.unwrap(), disk.changes()), (Offset(60), 0));
    });
}

#[test]
fn records_without_timestamps_age_from_the_last_write_to_their_segment() {
    let now = || unix_millis(std::time::SystemTime::now());
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        let mut last_write = 0;
        for offset in 0..2 {
            std::thread::sleep(Duration::from_millis(20));
            last_write = now();
            test_log.log.append(batch(Offset(offset), 1, 1, 1, -1));
            assert!(test_log.wait_for(|progress| progress.written > Offset(offset)).await);
        }
        test_log.log.close().await.unwrap();
        let written_by = now();
        std::thread::sleep(Duration::from_millis(20));
        let retention = Retention { age: Some(Duration::from_secs(6)), bytes: None };
        for log in [test_log.log, TestLog::on(&disk.after_kill()).await.log] {
            let starts = [last_write + 6000, written_by + 6001]
                .map(|time| log.retention_start_offset(retention, time, Offset(2)));
            assert_eq!(starts, [Offset(0), Offset(2)]);
        }
    });
}

#[test]
fn an_expired_producer_stays_forgotten_after_a_restart() {
    simulate(async {
        let disk = FaultyDisk::default();
        let test_log = TestLog::on(&disk).await;
        let last = test_log.fill(3).await.pop().unwrap().header;
        for (offset, expected) in [(5, SequenceCheck::Duplicate(Offset(4))), (6, SequenceCheck::Next)] {
            test_log.log.expire_producers(Offset(offset));
            tokio::time::sleep(Duration::from_secs(40)).await;
            assert_eq!(TestLog::on(&disk.after_kill()).await.recovered.log_metadata.producers.check(&last), expected);
        }
    });
}
