//! Tests that need a real file system: both I/O engines, and the data directory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use abreast_record::*;
use abreast_storage::directory::{CleanStop, DataDirectory};
use abreast_storage::disk::{self, Engine, OpenMode};
use abreast_storage::{FIRST_FORMAT, LogConfig, NEWEST_FORMAT, StorageError, sealed};
use bytes::Bytes;
use futures_util::FutureExt;

use crate::harness::*;

fn kernel_allows_io_uring() -> bool {
    tokio_uring::uring_builder().build(2).is_ok()
}

#[test]
fn both_engines_write_truncate_reopen_and_remove() {
    for wanted in [Engine::IoUring, Engine::BlockingPool] {
        let root = tempfile::tempdir().unwrap();
        disk::run(wanted, async |disk, engine| {
            assert_eq!(engine, if kernel_allows_io_uring() { wanted } else { Engine::BlockingPool });
            let test_log = TestLog::at(disk.clone(), root.path()).await;
            let written = test_log.fill(40).await;
            test_log.log.truncate(Offset(50));
            assert!(test_log.wait_for(|progress| progress.truncations == 1).await);
            test_log.log.close().await.unwrap();

            let test_log = TestLog::at(disk, root.path()).await;
            assert_eq!(test_log.read_all(Offset(0)).await.unwrap(), written[..25]);
            assert_eq!(test_log.store.logs(|_| true).await.unwrap(), [ID]);
            test_log.log.remove().await.unwrap();
            assert_eq!(root.path().read_dir().unwrap().count(), 0);
        })
        .unwrap();
    }
}

#[test]
fn large_appends_that_nobody_reads_leave_the_same_file() {
    for wanted in [Engine::IoUring, Engine::BlockingPool] {
        let root = tempfile::tempdir().unwrap();
        disk::run(wanted, async |disk, _| {
            let test_log = TestLog::at(disk.clone(), root.path()).await;
            test_log.log.configure(LogConfig::default());
            test_log.log.cache_tail(false);
            let mut written = Vec::new();
            for (epoch, sizes) in [(1, vec![300_001, 10, 131_072, 700_000]), (2, vec![200_000, 1, 555_555])] {
                for size in sizes {
                    let end = Offset(written.len() as u64);
                    written.push(batch(end, epoch, 1, size, 0));
                    test_log.log.append(written.last().unwrap().clone());
                    assert!(test_log.wait_for(|progress| progress.written == end.plus(1)).await);
                    assert_eq!(test_log.read_all(Offset(0)).await.unwrap(), written);
                }
                written.pop();
                test_log.log.truncate(Offset(written.len() as u64));
                assert!(test_log.wait_for(|progress| progress.truncations == u64::from(epoch)).await);
            }
            test_log.log.close().await.unwrap();
            let file = std::fs::read(root.path().join(ID.to_string()).join(format!("{:020}.log", 0))).unwrap();
            assert!(file == written.iter().map(|batch| &batch.bytes[..]).collect::<Vec<_>>().concat());
        })
        .unwrap();
    }
}

#[test]
fn a_write_of_many_parts_lands_while_its_thread_never_parks() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("file");
    disk::run(Engine::IoUring, async |disk, _| {
        let file = disk.open(path.clone(), OpenMode::OrCreate).await.unwrap();
        let parts: Vec<Bytes> = (0..3000u32).map(|n| Bytes::from(n.to_be_bytes().to_vec())).collect();
        let mut write = file.clone().write(0, parts.clone());
        assert!((&mut write).now_or_never().is_none());
        let deadline = Instant::now() + Duration::from_secs(60);
        while path.metadata().unwrap().len() == 0 {
            assert!(Instant::now() < deadline, "the write was never submitted");
            // Other tasks get their turn, and the thread does not park.
            tokio::task::yield_now().await;
        }
        write.await.unwrap();
        assert_eq!(file.read(0, 20_000).await.unwrap(), parts.concat());
    })
    .unwrap();
}

#[test]
fn a_sync_does_not_take_the_threads_only_kernel_worker() {
    disk::run(Engine::IoUring, async |_, engine| {
        let mut limits = [0, 0];
        let queried = tokio_uring::uring_builder()
            .build(1)
            .and_then(|ring| ring.submitter().register_iowq_max_workers(&mut limits));
        assert_eq!(queried.ok().map(|()| limits[0]), (engine == Engine::IoUring).then_some(128));
    })
    .unwrap();
}

#[test]
fn a_data_directory_serves_one_process_of_one_node_of_one_cluster() {
    let root = tempfile::tempdir().unwrap();
    let open = |cluster, node| DataDirectory::open(root.path(), ClusterId(cluster), NodeId(node));
    let refusal = |cluster, node| open(cluster, node).unwrap_err().to_string();
    let first = open(1, 1).unwrap();
    assert!(refusal(1, 1).contains("in use by another process"));
    let identity = first.identity();
    let marker = CleanStop { node_epoch: NodeEpoch(4), log_ends: vec![(ID, Offset(9))] };
    first.mark_clean_stop(&marker).unwrap();
    drop(first);
    assert!(refusal(2, 1).contains("another cluster"));
    assert!(refusal(1, 2).contains("belongs to node 1"));
    let second = open(1, 1).unwrap();
    assert_eq!((second.identity(), second.open_count()), (identity, 2));
    assert_eq!([second.take_clean_stop().unwrap(), second.take_clean_stop().unwrap()], [Some(marker), None]);
}

#[test]
fn a_directory_of_other_files_is_refused_untouched() {
    let root = tempfile::tempdir().unwrap();
    std::fs::write(root.path().join("thesis.tex"), "").unwrap();
    let error = DataDirectory::open(root.path(), ClusterId(1), NodeId(1)).unwrap_err();
    assert!(error.to_string().contains("thesis.tex"));
    assert_eq!(root.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_raised_format_survives_reopening_and_is_never_lowered() {
    let root = tempfile::tempdir().unwrap();
    let open = || DataDirectory::open(root.path(), ClusterId(1), NodeId(1)).unwrap();
    let directory = open();
    let identity = directory.identity();
    assert_eq!(directory.format(), 1);
    drop(directory);

    let directory = open();
    assert_eq!(directory.format(), 1);
    directory.raise_format(NEWEST_FORMAT).unwrap();
    assert_eq!(directory.format(), NEWEST_FORMAT);
    directory.raise_format(FIRST_FORMAT).unwrap();
    assert_eq!(directory.format(), NEWEST_FORMAT);
    drop(directory);

    let directory = open();
    assert_eq!(directory.format(), NEWEST_FORMAT);
    assert_eq!(directory.identity(), identity);
}

/// The modification time and the contents of every file and directory under `directory`.
fn snapshot(directory: &Path) -> BTreeMap<PathBuf, (SystemTime, Vec<u8>)> {
    let mut files = BTreeMap::new();
    for entry in directory.read_dir().unwrap() {
        let path = entry.unwrap().path();
        let modified = path.metadata().unwrap().modified().unwrap();
        if path.is_dir() {
            files.extend(snapshot(&path));
            files.insert(path, (modified, Vec::new()));
        } else {
            let contents = std::fs::read(&path).unwrap();
            files.insert(path, (modified, contents));
        }
    }
    files
}

#[test]
fn a_directory_of_a_newer_format_is_refused_untouched() {
    let root = tempfile::tempdir().unwrap();
    let open = || DataDirectory::open(root.path(), ClusterId(1), NodeId(1));
    let directory = open().unwrap();
    sealed::save(&directory.quorum().join("snapshot"), FIRST_FORMAT, &"metadata").unwrap();
    directory.mark_clean_stop(&CleanStop { node_epoch: NodeEpoch(4), log_ends: Vec::new() }).unwrap();
    directory.raise_format(NEWEST_FORMAT + 1).unwrap();
    // A successful open would refill the reserve, which the snapshot would show.
    directory.reserve().release();
    drop(directory);

    let before = snapshot(root.path());
    let error = open().unwrap_err();
    assert!(matches!(error, StorageError::NewerFormat { found, .. } if found == NEWEST_FORMAT + 1), "{error}");
    assert_eq!(snapshot(root.path()), before);
}
