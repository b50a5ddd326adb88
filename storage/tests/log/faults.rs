use std::time::Duration;

use abreast_record::*;
use abreast_storage::disk::{Disk, FaultyDisk};
use abreast_storage::*;

use crate::harness::*;

async fn closed_log(batches: u64) -> (FaultyDisk, Vec<Batch>) {
    let disk = FaultyDisk::default();
    let opened = Opened::on(&disk).await;
    let written = opened.fill(batches).await;
    opened.log.close().await.unwrap();
    (disk, written)
}

#[test]
fn a_torn_tail_is_cut() {
    simulate(async {
        let (disk, written) = closed_log(3).await;
        disk.tamper(&disk.files(".log")[0], |bytes| bytes.extend(&batch(Offset(6), 1, 2, 200, 0).bytes[..100]));
        let opened = Opened::on(&disk).await;
        assert!(opened.recovered.torn && opened.recovered.damage.is_none());
        assert_eq!(opened.read_all(Offset(0)).await.unwrap(), written);
        assert!(!Opened::on(&disk.after_power_cut(0)).await.recovered.torn);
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
            let opened = Opened::on(&disk).await;
            assert_eq!(opened.log.read(Offset(0)..Offset(6), 9999).await.unwrap(), written[..1]);
            assert!(
                matches!(opened.log.read(Offset(2)..Offset(6), 9999).await, Err(ReadError::Damaged(_))),
                "byte {at}"
            );
            assert_eq!(opened.heard.borrow().damage[0].offset, Offset(2));
        }
    });
}

#[test]
fn damage_found_at_start_is_kept_until_the_owner_cuts_it() {
    simulate(async {
        let (disk, written) = closed_log(30).await;
        let segments = disk.files(".log");
        disk.tamper(&segments[1], |bytes| bytes.truncate(700));
        for _ in 0..2 {
            let opened = Opened::on(&disk).await;
            assert_eq!(opened.recovered.damage.as_ref().unwrap().offset, Offset(18));
            opened.log.close().await.unwrap();
            assert_eq!(disk.files(".log"), segments);
        }
        let opened = Opened::on(&disk).await;
        opened.log.truncate(Offset(18));
        assert!(opened.reaches(|progress| progress.cuts == 1).await);
        let repaired = Opened::on(&disk.after_power_cut(0)).await;
        assert_eq!(repaired.recovered.damage, None);
        assert_eq!(repaired.read_all(Offset(0)).await.unwrap(), written[..9]);
    });
}

#[test]
fn damage_that_a_read_met_is_remembered_until_it_is_cut() {
    simulate(async {
        let (disk, _) = closed_log(3).await;
        disk.tamper(&disk.files(".log")[0], |bytes| bytes[600] ^= 1);
        let opened = Opened::on(&disk).await;
        opened.read_all(Offset(0)).await.unwrap_err();
        tokio::time::sleep(Duration::from_millis(10)).await;
        let disk = disk.after_power_cut(0);
        let opened = Opened::on(&disk).await;
        assert_eq!(opened.recovered.known_damage.as_ref().map(|damage| damage.offset), Some(Offset(2)));
        opened.log.truncate(Offset(2));
        assert!(opened.reaches(|progress| progress.cuts == 1).await);
        assert_eq!(Opened::on(&disk.after_power_cut(0)).await.recovered.known_damage, None);
    });
}

#[test]
fn a_full_disk_can_be_freed_of_the_very_segment_that_is_being_written() {
    simulate(async {
        let disk = FaultyDisk::default();
        let opened = Opened::on(&disk).await;
        opened.fill(2).await;
        disk.set_full(true);
        opened.log.append(batch(Offset(4), 1, 1, 1, 0));
        opened.log.advance_start(Offset(4));
        assert!(!opened.reaches(|progress| progress.written > Offset(4)).await);
        assert!(disk.files(".log").is_empty());
    });
}

#[test]
fn a_directory_that_the_disk_had_no_room_to_fill_opens_as_empty() {
    simulate(async {
        let disk = FaultyDisk::default();
        disk.create_dir("/1-0".into()).await.unwrap();
        disk.set_full(true);
        assert_eq!(Opened::on(&disk).await.log.close().await.unwrap(), Offset(0));
    });
}

#[test]
fn a_missing_segment_is_damage() {
    simulate(async {
        let (disk, _) = closed_log(30).await;
        for (segment, offset) in disk.files(".log").into_iter().zip([0, 16, 32, 48]) {
            let disk = disk.after_kill();
            disk.remove_file(segment).await.unwrap();
            assert_eq!(Opened::on(&disk).await.recovered.damage.unwrap().offset, Offset(offset));
        }
    });
}

#[test]
fn indexes_and_the_summary_can_be_lost_or_damaged() {
    simulate(async {
        let (disk, written) = closed_log(30).await;
        let log_metadata = Opened::on(&disk).await.recovered.log_metadata;
        for file in [disk.files(".index"), disk.files("summary"), disk.files("checkpoint")].concat() {
            let (damaged, emptied) = (disk.after_kill(), disk.after_kill());
            damaged.tamper(&file, |bytes| bytes[30] ^= 1);
            emptied.tamper(&file, Vec::clear);
            for disk in [damaged, emptied] {
                let opened = Opened::on(&disk).await;
                assert_eq!((&opened.recovered.log_metadata, &opened.recovered.damage), (&log_metadata, &None));
                for (n, batch) in written.iter().enumerate() {
                    assert_eq!(
                        opened.log.read(Offset(2 * n as u64 + 1)..log_metadata.end, 1).await.unwrap(),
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
        let opened = Opened::on(&disk).await;
        opened.log.configure(LogConfig::default());
        opened.fill(2000).await;
        tokio::time::sleep(Duration::from_secs(40)).await;
        opened.fill(10).await;
        let disk = disk.after_kill();
        let reopened = Opened::on(&disk).await;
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
        let opened = Opened::on(&disk).await;
        let mut written = opened.fill(20).await;
        disk.set_full(true);
        written.push(batch(Offset(40), 1, 2, 9000, 0));
        opened.log.append(written[20].clone());
        opened.store.wait_for_write_capacity().await;
        assert!(opened.store.is_full());
        assert_eq!(opened.read_all(Offset(0)).await.unwrap(), written);
        opened.log.advance_start(Offset(16));
        assert!(!opened.reaches(|progress| progress.written > Offset(40)).await);
        assert_eq!(disk.files(".log").len(), 2);
        assert_eq!(Opened::on(&disk.after_kill()).await.read_all(Offset(16)).await.unwrap(), written[8..20]);

        disk.set_full(false);
        assert!(opened.reaches(|progress| progress.synced == Offset(42)).await);
        assert!(!opened.store.is_full() && opened.heard.borrow().failure.is_none());
    });
}

#[test]
fn a_failed_sync_ends_the_log_and_is_never_counted() {
    simulate(async {
        let disk = FaultyDisk::default();
        let opened = Opened::on(&disk).await;
        opened.fill(1).await;
        disk.fail_syncs();
        opened.log.append(batch(Offset(2), 1, 1, 1, 0));
        assert!(!opened.reaches(|progress| progress.synced > Offset(2)).await);
        assert!(opened.log.close().await.unwrap_err().to_string().contains("an earlier write or sync failed"));
        assert!(opened.heard.borrow().failure.as_ref().unwrap().to_string().contains("cannot sync"));
    });
}

#[test]
fn a_strict_log_syncs_at_once_and_says_so_after_a_power_cut() {
    simulate(async {
        let disk = FaultyDisk::default();
        let opened = Opened::on(&disk).await;
        let never = Duration::from_secs(86_400);
        opened.log.configure(LogConfig { sync_records: 1, sync_interval: never, ..small_segments() });
        opened.fill(1).await;
        opened.fill(1).await;
        let survivor = Opened::on(&disk.after_power_cut(0)).await.recovered;
        assert_eq!((survivor.strict, survivor.log_metadata.end), (true, Offset(4)));

        opened.log.configure(small_segments());
        assert!(opened.reaches(|progress| !progress.strict).await);
        assert!(!Opened::on(&disk.after_power_cut(0)).await.recovered.strict);
    });
}

#[test]
fn an_empty_log_takes_the_whole_batch_that_its_start_falls_in() {
    simulate(async {
        let disk = FaultyDisk::default();
        let opened = Opened::on(&disk).await;
        opened.log.reset(Offset(105), Producers::default());
        assert!(opened.reaches(|progress| progress.cuts == 1).await);
        let straddling = batch(Offset(100), 1, 10, 5, 0);
        opened.log.append(straddling.clone());
        assert!(opened.reaches(|progress| progress.synced == Offset(110)).await);
        let reopened = Opened::on(&disk.after_power_cut(0)).await;
        assert_eq!(reopened.recovered.log_metadata.start, Offset(105));
        assert_eq!(reopened.read_all(Offset(105)).await.unwrap(), [straddling]);
    });
}

#[test]
fn producers_are_remembered_after_their_batches_are_deleted_or_the_log_is_reset() {
    simulate(async {
        let disk = FaultyDisk::default();
        let opened = Opened::on(&disk).await;
        let last = opened.fill(30).await.pop().unwrap().header;
        opened.log.advance_start(Offset(60));
        tokio::time::sleep(Duration::from_millis(10)).await;
        assert!(disk.files(".log").is_empty());
        let producers = Opened::on(&disk.after_power_cut(0)).await.recovered.log_metadata.producers;
        assert_eq!(producers.check(&last), Sequenced::Duplicate(Offset(58)));

        let other = FaultyDisk::default();
        let opened = Opened::on(&other).await;
        opened.log.reset(Offset(60), Producers::from_markers(&producers.to_markers()));
        assert!(opened.reaches(|progress| progress.cuts == 1).await);
        assert_eq!(Opened::on(&other.after_power_cut(0)).await.recovered.log_metadata.producers, producers);
    });
}

#[test]
fn retention_takes_whole_old_segments_below_the_limit() {
    simulate(async {
        let opened = Opened::on(&FaultyDisk::default()).await;
        let len = opened.fill(30).await[0].bytes.len() as u64;
        let point = |retention, limit| opened.log.retention_point(retention, 30_000, Offset(limit)).0;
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
        let opened = Opened::on(&FaultyDisk::default()).await;
        opened.log.configure(LogConfig { sync_interval: Duration::from_secs(3600), ..LogConfig::default() });
        opened.log.append(batch(Offset(0), 1, 1, 7 << 20, 0));
        assert!(!opened.reaches(|progress| progress.synced > Offset(0)).await);
        opened.log.append(batch(Offset(1), 1, 1, 1 << 20, 0));
        assert!(opened.reaches(|progress| progress.synced == Offset(2)).await);
    })
}

#[test]
fn a_crash_or_a_full_disk_inside_a_direct_append_loses_nothing_synced() {
    let batches: Vec<_> = (0..3).map(|n| batch(Offset(n), 1, 1, 140_001, 0)).collect();
    let following = async |disk: &FaultyDisk| {
        let opened = Opened::on(disk).await;
        opened.log.configure(LogConfig { sync_records: 1, ..LogConfig::default() });
        opened.log.cache_tail(false);
        opened.log.append(batches[0].clone());
        assert!(opened.reaches(|progress| progress.synced == Offset(1)).await);
        opened
    };
    simulate(async {
        let mut ends = std::collections::BTreeSet::new();
        for steps in 0..12 {
            let disk = FaultyDisk::default();
            let opened = following(&disk).await;
            disk.halt_at(disk.changes() + steps);
            for next in &batches[1..] {
                opened.log.append(next.clone());
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            for after in (0..8).map(|seed| disk.after_power_cut(seed)).chain([disk.after_kill()]) {
                let reopened = Opened::on(&after).await;
                let found = reopened.read_all(Offset(0)).await.unwrap();
                assert!(reopened.recovered.damage.is_none());
                assert!(found.len() as u64 >= opened.progress().synced.0 && batches.starts_with(&found));
                ends.insert(found.len());
            }
        }
        assert_eq!(ends, [1, 2, 3].into());

        let disk = FaultyDisk::default();
        let opened = following(&disk).await;
        disk.set_full(true);
        opened.log.append(batches[1].clone());
        assert!(!opened.reaches(|progress| progress.written > Offset(1)).await);
        disk.set_full(false);
        assert!(opened.reaches(|progress| progress.synced == Offset(2)).await);
        assert!(opened.log.read_stored(Offset(0)..Offset(2), 1 << 20).await.unwrap() == batches[..2]);
    })
}
