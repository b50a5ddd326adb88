//! What the logs of one thread share, and the limits on it: open files, cached tails, unwritten bytes and
//! operations in flight.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use abreast_record::{Offset, PartitionId};
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, Semaphore};

use crate::StorageError;
use crate::disk::{Disk, DiskFile, Open};
use crate::error::{Context, optional};
use crate::log::{Fitness, Shared};

/// A log's directory is renamed to end in this before it is removed, so that half of one is never opened.
pub(crate) const REMOVED: &str = "removed";

#[derive(Clone, Copy, Debug)]
pub struct StoreLimits {
    /// Files kept open between uses. Operations in flight can hold [`Store::BUSY_FILES`] more.
    pub open_files: usize,
    pub tail_cache_bytes: usize,
    /// Above this, [`Store::wait_for_write_capacity`] waits.
    pub unwritten_bytes: usize,
    /// Whether appends may go past the page cache.
    pub direct_writes: bool,
}

impl Default for StoreLimits {
    fn default() -> StoreLimits {
        StoreLimits { open_files: 256, tail_cache_bytes: 32 << 20, unwritten_bytes: 16 << 20, direct_writes: true }
    }
}

/// Names an open file. Never reused, so a handle to a deleted file cannot be taken for its successor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct FileKey(u64);

impl FileKey {
    /// For the same file, opened in another way.
    pub fn twin(self) -> FileKey {
        FileKey(!self.0)
    }
}

struct OpenFile {
    file: Rc<dyn DiskFile>,
    last_use: u64,
}

struct CachedRun {
    log: Weak<Shared>,
    end: Offset,
    bytes: usize,
}

pub struct Store {
    pub(crate) disk: Rc<dyn Disk>,
    pub(crate) root: PathBuf,
    limits: StoreLimits,
    counter: Cell<u64>,
    files: RefCell<FxHashMap<FileKey, OpenFile>>,
    cached: RefCell<VecDeque<CachedRun>>,
    cached_bytes: Cell<usize>,
    unwritten_bytes: Cell<usize>,
    full_logs: Cell<usize>,
    room: Notify,
    pub(crate) direct: Fitness,
    pub(crate) writes: Semaphore,
    pub(crate) reads: Semaphore,
    pub(crate) syncs: Semaphore,
    pub(crate) background_syncs: Semaphore,
    pub(crate) expansions: Semaphore,
}

impl Store {
    /// A write can hold its file open twice.
    pub const BUSY_FILES: usize = 2 * 64 + 16 + 48;

    pub fn new(disk: Rc<dyn Disk>, root: &Path, limits: StoreLimits) -> Rc<Store> {
        Rc::new(Store {
            disk,
            root: root.to_owned(),
            limits,
            counter: Cell::new(0),
            files: RefCell::default(),
            cached: RefCell::default(),
            cached_bytes: Cell::new(0),
            unwritten_bytes: Cell::new(0),
            full_logs: Cell::new(0),
            room: Notify::new(),
            direct: Fitness::new(limits.direct_writes),
            writes: Semaphore::new(64),
            reads: Semaphore::new(16),
            syncs: Semaphore::new(48),
            background_syncs: Semaphore::new(8),
            expansions: Semaphore::new(1),
        })
    }

    /// The logs on disk for which `is_mine` holds. It also finishes removing those that were on their way out.
    pub async fn logs(&self, is_mine: impl Fn(PartitionId) -> bool) -> Result<Vec<PartitionId>, StorageError> {
        let mut found = Vec::new();
        for (name, _) in self.disk.list(self.root.clone()).await.doing("list", &self.root)? {
            let (stem, extension) = name.split_once('.').unwrap_or((&name, ""));
            match (PartitionId::parse(stem).filter(|&id| is_mine(id)), extension) {
                (Some(id), "") => found.push(id),
                (Some(_), REMOVED) => {
                    let path = self.root.join(&name);
                    optional(self.disk.remove_dir(path.clone()).await.doing("remove", path))?;
                }
                _ => {}
            }
        }
        Ok(found)
    }

    /// Waits until the disk has caught up enough to take more. On a full disk it does not wait, so that callers
    /// get as far as [`is_full`](Self::is_full) and refuse.
    pub async fn wait_for_write_capacity(&self) {
        while self.unwritten_bytes.get() > self.limits.unwritten_bytes && !self.is_full() {
            self.room.notified().await;
        }
    }

    /// Whether some log is waiting for disk space.
    pub fn is_full(&self) -> bool {
        self.full_logs.get() > 0
    }

    pub(crate) fn count_full(&self, change: isize) {
        self.full_logs.update(|count| count.saturating_add_signed(change));
        self.room.notify_waiters();
    }

    pub(crate) fn count_unwritten(&self, change: isize) {
        let before = self.unwritten_bytes.replace(self.unwritten_bytes.get().saturating_add_signed(change));
        if before > self.limits.unwritten_bytes && self.unwritten_bytes.get() <= self.limits.unwritten_bytes {
            self.room.notify_waiters();
        }
    }

    /// Charges newly cached batches to the budget, and evicts the oldest of any log to pay for them.
    pub(crate) fn count_cached(&self, log: &Rc<Shared>, end: Offset, bytes: usize) {
        let mut cached = self.cached.borrow_mut();
        cached.push_back(CachedRun { log: Rc::downgrade(log), end, bytes });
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

    fn tick(&self) -> u64 {
        self.counter.update(|count| count + 1);
        self.counter.get()
    }

    pub(crate) fn new_key(&self) -> FileKey {
        FileKey(self.tick())
    }

    pub(crate) async fn file(
        &self,
        key: FileKey,
        how: Open,
        path: impl FnOnce() -> PathBuf,
    ) -> Result<Rc<dyn DiskFile>, StorageError> {
        if let Some(open) = self.files.borrow_mut().get_mut(&key) {
            open.last_use = self.tick();
            return Ok(open.file.clone());
        }
        let path = path();
        let file = self.disk.open(path.clone(), how).await.doing("open", path)?;
        let mut files = self.files.borrow_mut();
        files.insert(key, OpenFile { file: file.clone(), last_use: self.tick() });
        if files.len() > self.limits.open_files {
            let mut uses: Vec<u64> = files.values().map(|open| open.last_use).collect();
            let (_, &mut newest_closed, _) = uses.select_nth_unstable(files.len() / 8);
            files.retain(|_, open| open.last_use > newest_closed);
        }
        Ok(file)
    }

    pub(crate) fn close_file(&self, key: FileKey) {
        self.files.borrow_mut().remove(&key);
    }
}
