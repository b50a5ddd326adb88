//! The resources that the logs of one thread share, and the limits on them: open files, cached batches, unwritten bytes
//! and disk operations in flight.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::time::Duration;

use abreast_record::{Offset, PartitionId};
use lru::LruCache;
use rustc_hash::FxBuildHasher;
use tokio::sync::{Notify, Semaphore};

use crate::disk::{Disk, DiskFile, OpenMode};
use crate::error::{IoContext, ignore_not_found};
use crate::log::{DirectIoBreaker, LogInner};
use crate::{BackgroundScheduler, Reserve, StorageError};

/// A log's directory is given this extension before it is deleted, so that a partly deleted log is never opened.
pub(crate) const REMOVED_EXTENSION: &str = "removed";

/// The limits that apply to all the logs of one [`Store`] together.
#[derive(Clone, Copy, Debug)]
pub struct StoreLimits {
    /// The maximum number of files that stay open between uses. Operations in flight can hold [`Store::MAX_IN_FLIGHT_FILES`]
    /// more.
    pub open_files: usize,
    /// The memory for written batches that are cached for readers.
    pub tail_cache_bytes: usize,
    /// While more than this many bytes are queued for writing, [`Store::wait_for_write_capacity`] waits.
    pub unwritten_bytes: usize,
    /// Whether appends may use direct I/O, which bypasses the page cache.
    pub direct_writes: bool,
}

impl Default for StoreLimits {
    fn default() -> StoreLimits {
        StoreLimits { open_files: 256, tail_cache_bytes: 32 << 20, unwritten_bytes: 16 << 20, direct_writes: true }
    }
}

/// The key of a file in the cache of open files. Keys are never reused, so the handle of a deleted file cannot be
/// mistaken for a new file with the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct FileKey(u64);

impl FileKey {
    /// The key of the same file when it is opened for direct I/O.
    pub fn for_direct_io(self) -> FileKey {
        FileKey(!self.0)
    }
}

/// The batches that one write added to a log's tail cache.
struct CachedBatches {
    log: Weak<LogInner>,
    end: Offset,
    bytes: usize,
}

/// The resources that all the logs of one thread share: the disk, the cache of open files, the memory budgets, and the
/// permits that limit disk operations in flight.
///
/// Create one store for each shard, list the logs on disk with [`logs`](Self::logs), and open each with
/// [`Log::open`](crate::Log::open).
pub struct Store {
    pub(crate) disk: Rc<dyn Disk>,
    pub(crate) root: PathBuf,
    pub(crate) reserve: OnceCell<Reserve>,
    limits: StoreLimits,
    last_file_key: Cell<u64>,
    files: RefCell<LruCache<FileKey, Rc<dyn DiskFile>, FxBuildHasher>>,
    /// The contents of the tail caches of all logs, oldest first.
    cached: RefCell<VecDeque<CachedBatches>>,
    cached_bytes: Cell<usize>,
    unwritten_bytes: Cell<usize>,
    /// How many logs are waiting for disk space.
    full_logs: Cell<usize>,
    write_capacity_changed: Notify,
    pub background: BackgroundScheduler,
    pub(crate) direct_io: DirectIoBreaker,
    pub(crate) write_permits: Semaphore,
    pub(crate) read_permits: Semaphore,
    pub(crate) sync_permits: Semaphore,
    pub(crate) background_sync_permits: Semaphore,
    /// Limits the batches that timestamp searches decode on blocking threads.
    pub(crate) decode_permits: Semaphore,
}

const CREDIT_CHECK_INTERVAL: Duration = Duration::from_millis(2);
const MAX_CONCURRENT_WRITES: usize = 64;
const MAX_CONCURRENT_READS: usize = 16;
const MAX_CONCURRENT_SYNCS: usize = 48;
const MAX_CONCURRENT_BACKGROUND_SYNCS: usize = 8;

impl Store {
    /// The maximum number of files that operations in flight hold open. A write can hold its file open twice, once for
    /// buffered and once for direct I/O.
    pub const MAX_IN_FLIGHT_FILES: usize = 2 * MAX_CONCURRENT_WRITES + MAX_CONCURRENT_READS + MAX_CONCURRENT_SYNCS;

    pub fn new(disk: Rc<dyn Disk>, root: &Path, limits: StoreLimits) -> Rc<Store> {
        Rc::new(Store {
            disk,
            root: root.to_owned(),
            reserve: OnceCell::new(),
            limits,
            last_file_key: Cell::new(0),
            files: RefCell::new(LruCache::unbounded_with_hasher(FxBuildHasher)),
            cached: RefCell::default(),
            cached_bytes: Cell::new(0),
            unwritten_bytes: Cell::new(0),
            full_logs: Cell::new(0),
            write_capacity_changed: Notify::new(),
            background: BackgroundScheduler::default(),
            direct_io: DirectIoBreaker::new(limits.direct_writes),
            write_permits: Semaphore::new(MAX_CONCURRENT_WRITES),
            read_permits: Semaphore::new(MAX_CONCURRENT_READS),
            sync_permits: Semaphore::new(MAX_CONCURRENT_SYNCS),
            background_sync_permits: Semaphore::new(MAX_CONCURRENT_BACKGROUND_SYNCS),
            decode_permits: Semaphore::new(1),
        })
    }

    /// Lets checkpoints use the reserved space when the disk is full. The store's disk must be the real file system.
    pub fn use_reserve(&self, reserve: Reserve) {
        let _ = self.reserve.set(reserve);
    }

    /// Lists the logs on disk for which `is_wanted` is true. Also finishes deleting any such log whose deletion was
    /// interrupted.
    pub async fn logs(&self, is_wanted: impl Fn(PartitionId) -> bool) -> Result<Vec<PartitionId>, StorageError> {
        let mut found = Vec::new();
        for (name, _) in self.disk.list(self.root.clone()).await.context("list", &self.root)? {
            let (stem, extension) = name.split_once('.').unwrap_or((&name, ""));
            match (PartitionId::parse(stem).filter(|&id| is_wanted(id)), extension) {
                (Some(id), "") => found.push(id),
                (Some(_), REMOVED_EXTENSION) => {
                    let path = self.root.join(&name);
                    ignore_not_found(self.disk.remove_dir(path.clone()).await.context("remove", path))?;
                }
                _ => {}
            }
        }
        Ok(found)
    }

    /// Waits until the bytes queued for writing are within their limit. On a full disk it returns at once, so that the
    /// caller can check [`is_full`](Self::is_full) and refuse the write.
    pub async fn wait_for_write_capacity(&self) {
        while self.unwritten_bytes.get() > self.limits.unwritten_bytes && !self.is_full() {
            self.write_capacity_changed.notified().await;
        }
    }

    /// Like [`wait_for_write_capacity`](Self::wait_for_write_capacity), for a follower that catches up and has just
    /// queued `bytes`. Beside live writes it leaves most of the capacity to those, so that they never wait for its.
    pub async fn wait_for_background_write_capacity(&self, bytes: usize) {
        // Live writes alone may keep the queue above the lower limit. They then earn the credit that ends this wait.
        while self.unwritten_bytes.get() > self.background_limit() && !self.is_full() && !self.background.admit(bytes) {
            let _ = tokio::time::timeout(CREDIT_CHECK_INTERVAL, self.write_capacity_changed.notified()).await;
        }
        self.wait_for_write_capacity().await;
    }

    fn background_limit(&self) -> usize {
        self.limits.unwritten_bytes / 8
    }

    /// Whether some log is waiting for disk space.
    pub fn is_full(&self) -> bool {
        self.full_logs.get() > 0
    }

    pub(crate) fn adjust_full_logs(&self, change: isize) {
        self.full_logs.update(|count| count.saturating_add_signed(change));
        self.write_capacity_changed.notify_waiters();
    }

    pub(crate) fn adjust_unwritten_bytes(&self, change: isize) {
        let before = self.unwritten_bytes.replace(self.unwritten_bytes.get().saturating_add_signed(change));
        let has_fallen_within = |limit| before > limit && self.unwritten_bytes.get() <= limit;
        if has_fallen_within(self.limits.unwritten_bytes) || has_fallen_within(self.background_limit()) {
            self.write_capacity_changed.notify_waiters();
        }
    }

    /// Counts newly cached batches against the tail cache's budget. While the budget is exceeded, evicts the oldest
    /// cached batches, whichever log they belong to.
    pub(crate) fn add_cached_bytes(&self, log: &Rc<LogInner>, end: Offset, bytes: usize) {
        let mut cached = self.cached.borrow_mut();
        cached.push_back(CachedBatches { log: Rc::downgrade(log), end, bytes });
        self.cached_bytes.update(|total| total + bytes);
        while self.cached_bytes.get() > self.limits.tail_cache_bytes
            && let Some(oldest) = cached.pop_front()
        {
            self.cached_bytes.update(|total| total - oldest.bytes);
            if let Some(log) = oldest.log.upgrade() {
                log.evict(oldest.end);
            }
        }
    }

    pub(crate) fn new_key(&self) -> FileKey {
        self.last_file_key.update(|key| key + 1);
        FileKey(self.last_file_key.get())
    }

    /// Returns the open file with this key, and opens it if it is not cached. That may evict the least recently used
    /// file, which closes when the last operation on it ends.
    pub(crate) async fn file(
        &self,
        key: FileKey,
        mode: OpenMode,
        path: impl FnOnce() -> PathBuf,
    ) -> Result<Rc<dyn DiskFile>, StorageError> {
        if let Some(file) = self.files.borrow_mut().get(&key) {
            return Ok(file.clone());
        }
        let path = path();
        let file = self.disk.open(path.clone(), mode).await.context("open", path)?;
        let mut files = self.files.borrow_mut();
        files.put(key, file.clone());
        if files.len() > self.limits.open_files {
            files.pop_lru();
        }
        Ok(file)
    }

    /// Makes this file the next to be closed. A log's other files are used far less often than its last segment, so they
    /// must not push the segments of other logs out of the cache.
    pub(crate) fn demote_file(&self, key: FileKey) {
        self.files.borrow_mut().demote(&key);
    }

    pub(crate) fn close_file(&self, key: FileKey) {
        self.files.borrow_mut().pop(&key);
    }
}
