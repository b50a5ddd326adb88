use std::time::{Duration, Instant};

use abreast_record::*;
use abreast_storage::LogConfig;
use abreast_storage::directory::{CleanStop, DataDirectory};
use abreast_storage::disk::{self, Engine, Open};
use bytes::Bytes;
use futures_util::FutureExt;

use crate::harness::*;

fn kernel_allows_io_uring() -> bool {
    tokio_uring::uring_builder().build(2).is_ok()
}

#[test]
fn both_engines_write_cut_reopen_and_remove() {
    for wanted in [Engine::IoUring, Engine::BlockingPool] {
        let root = tempfile::tempdir().unwrap();
        disk::run(wanted, async |disk, engine| {
            assert_eq!(engine, if kernel_allows_io_uring() { wanted } else { Engine::BlockingPool });
            let opened = Opened::at(disk.clone(), root.path()).await;
            let written = opened.fill(40).await;
            opened.log.truncate(Offset(50));
            assert!(opened.reaches(|progress| progress.cuts == 1).await);
            opened.log.close().await.unwrap();

            let opened = Opened::at(disk, root.path()).await;
            assert_eq!(opened.read_all(Offset(0)).await.unwrap(), written[..25]);
            assert_eq!(opened.store.logs(|_| true).await.unwrap(), [ID]);
            opened.log.remove().await.unwrap();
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
            let opened = Opened::at(disk.clone(), root.path()).await;
            opened.log.configure(LogConfig::default());
            opened.log.cache_tail(false);
            let mut written = Vec::new();
            for (epoch, sizes) in [(1, vec![300_001, 10, 131_072, 700_000]), (2, vec![200_000, 1, 555_555])] {
                for size in sizes {
                    let end = Offset(written.len() as u64);
                    written.push(batch(end, epoch, 1, size, 0));
                    opened.log.append(written.last().unwrap().clone());
                    assert!(opened.reaches(|progress| progress.written == end.plus(1)).await);
                    assert_eq!(opened.read_all(Offset(0)).await.unwrap(), written);
                }
                written.pop();
                opened.log.truncate(Offset(written.len() as u64));
                assert!(opened.reaches(|progress| progress.cuts == u64::from(epoch)).await);
            }
            opened.log.close().await.unwrap();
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
        let file = disk.open(path.clone(), Open::OrCreate).await.unwrap();
        let parts: Vec<Bytes> = (0..3000u32).map(|n| Bytes::from(n.to_be_bytes().to_vec())).collect();
        let mut write = file.clone().write(0, parts.clone());
        assert!((&mut write).now_or_never().is_none());
        let deadline = Instant::now() + Duration::from_secs(60);
        while path.metadata().unwrap().len() == 0 {
            assert!(Instant::now() < deadline, "the write was never submitted");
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
        let asked = tokio_uring::uring_builder()
            .build(1)
            .and_then(|ring| ring.submitter().register_iowq_max_workers(&mut limits));
        assert_eq!(asked.ok().map(|()| limits[0]), (engine == Engine::IoUring).then_some(128));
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
    let (identity, mark) = (first.identity(), CleanStop { node_epoch: NodeEpoch(4), log_ends: vec![(ID, Offset(9))] });
    first.mark_clean_stop(&mark).unwrap();
    drop(first);
    assert!(refusal(2, 1).contains("another cluster"));
    assert!(refusal(1, 2).contains("belongs to node 1"));
    let second = open(1, 1).unwrap();
    assert_eq!((second.identity(), second.opening()), (identity, 2));
    assert_eq!([second.take_clean_stop().unwrap(), second.take_clean_stop().unwrap()], [Some(mark), None]);
}

#[test]
fn a_directory_of_other_files_is_refused_untouched() {
    let root = tempfile::tempdir().unwrap();
    std::fs::write(root.path().join("thesis.tex"), "").unwrap();
    let error = DataDirectory::open(root.path(), ClusterId(1), NodeId(1)).unwrap_err();
    assert!(error.to_string().contains("thesis.tex"));
    assert_eq!(root.path().read_dir().unwrap().count(), 1);
}
