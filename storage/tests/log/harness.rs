//! Helpers that the log tests share.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use abreast_record::*;
use abreast_storage::disk::{Disk, FaultyDisk};
use abreast_storage::*;

pub const ID: PartitionId = PartitionId { topic: TopicId(1), index: 0 };

pub fn small_segments() -> LogConfig {
    LogConfig { segment_bytes: 4000, index_interval_bytes: 300, ..LogConfig::default() }
}

/// Runs with a virtual clock, which jumps whenever every task is waiting.
pub fn simulate<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, test)
}

/// Record `n` of the batch has the timestamp `time + n`.
pub fn batch(base: Offset, epoch: u32, count: u32, size: usize, time: i64) -> Batch {
    let mut builder = BatchBuilder::with_capacity(0);
    for n in 0..count {
        builder.push(time + i64::from(n), None, Some(&vec![(base.0 as u8) ^ (epoch as u8) | 1; size]), &[]);
    }
    let producer = ProducerStamp { id: ProducerId(7), epoch: 0, first_sequence: base.0 as u32 };
    let mut bytes = builder.finish(Compression::None, Some(producer));
    stamp(&mut bytes, base, LeaderEpoch(epoch));
    Batch { header: BatchHeader::parse(&bytes).unwrap(), bytes: bytes.freeze() }
}

/// What a log has reported through its callback.
#[derive(Default)]
pub struct Reports {
    pub progress: Progress,
    pub damage: Vec<Damage>,
    pub failure: Option<StorageError>,
}

/// An open log, with its store, the result of its recovery, and its reports.
pub struct TestLog {
    pub store: Rc<Store>,
    pub log: Log,
    pub recovered: RecoveredLog,
    pub reports: Rc<RefCell<Reports>>,
}

impl TestLog {
    pub async fn on(disk: &FaultyDisk) -> TestLog {
        TestLog::at(Rc::new(disk.clone()), Path::new("/")).await
    }

    pub async fn at(disk: Rc<dyn Disk>, root: &Path) -> TestLog {
        let store = Store::new(
            disk,
            root,
            StoreLimits { open_files: 3, tail_cache_bytes: 3000, unwritten_bytes: 5000, direct_writes: true },
        );
        let reports = Rc::new(RefCell::new(Reports::default()));
        let sink = reports.clone();
        let report = move |report| match report {
            Report::Progress(progress) => sink.borrow_mut().progress = progress,
            Report::Damaged(damage) => sink.borrow_mut().damage.push(damage),
            Report::Failed(error) => sink.borrow_mut().failure = Some(error),
        };
        let (log, recovered) = Log::open(&store, ID, report).await.unwrap();
        log.configure(small_segments());
        log.cache_tail(true);
        let end = recovered.log_metadata.end;
        reports.borrow_mut().progress =
            Progress { truncations: 0, written: end, synced: end, strict: recovered.strict };
        TestLog { store, log, recovered, reports }
    }

    pub fn progress(&self) -> Progress {
        self.reports.borrow().progress
    }

    /// Waits until the log's progress meets `condition`. Returns false if that takes more than a minute.
    pub async fn wait_for(&self, condition: impl Fn(Progress) -> bool) -> bool {
        for _ in 0..6000 {
            if condition(self.progress()) {
                return true;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        false
    }

    /// Appends batches of two records each, and waits until they are synced.
    pub async fn fill(&self, count: u64) -> Vec<Batch> {
        let start = self.progress().written;
        let batches: Vec<_> = (0..count).map(|n| batch(start.plus(2 * n), 1, 2, 200, 1000 * n as i64)).collect();
        batches.iter().for_each(|batch| self.log.append(batch.clone()));
        assert!(self.wait_for(|progress| progress.synced == start.plus(2 * count)).await);
        batches
    }

    pub async fn read_all(&self, mut from: Offset) -> Result<Vec<Batch>, ReadError> {
        let mut all: Vec<Batch> = Vec::new();
        loop {
            let more = self.log.read(from..Offset(u64::MAX), 1500).await?;
            let Some(last) = more.last() else { return Ok(all) };
            from = last.header.end_offset();
            all.extend(more);
        }
    }
}
