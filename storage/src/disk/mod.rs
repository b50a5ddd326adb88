//! The interface between logs and the file system. Tests replace the real file system with [`FaultyDisk`].

mod faulty;
mod real;
mod sync_tracking;
mod uring;

use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::SystemTime;

use bytes::Bytes;
pub use faulty::FaultyDisk;
use futures_util::future::LocalBoxFuture;
pub use real::{Engine, drop_page_cache, run, run_with_workers};
pub use sync_tracking::{SyncTrackingDisk, discard_unsynced};

/// A disk operation. It starts when it is first polled.
pub type IoFuture<T> = LocalBoxFuture<'static, io::Result<T>>;

/// How [`Disk::open`] opens a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    Existing,
    OrCreate,
    /// An existing file, for direct I/O. Each write must have one part, consist of whole blocks, and be aligned in
    /// memory.
    Direct,
}

/// A file system. Directory entries become durable only through [`sync_dir`](Self::sync_dir), and file contents only
/// through [`DiskFile::sync`].
pub trait Disk {
    fn open(&self, path: PathBuf, mode: OpenMode) -> IoFuture<Rc<dyn DiskFile>>;
    /// The names in a directory, each with its length in bytes.
    fn list(&self, directory: PathBuf) -> IoFuture<Vec<(String, u64)>>;
    /// When a file was last changed.
    fn modified(&self, path: PathBuf) -> IoFuture<SystemTime>;
    /// Succeeds if the directory is already there.
    fn create_dir(&self, path: PathBuf) -> IoFuture<()>;
    fn remove_file(&self, path: PathBuf) -> IoFuture<()>;
    /// Removes a directory and everything in it.
    fn remove_dir(&self, path: PathBuf) -> IoFuture<()>;
    fn rename(&self, from: PathBuf, to: PathBuf) -> IoFuture<()>;
    fn sync_dir(&self, path: PathBuf) -> IoFuture<()>;
}

/// An open file on a [`Disk`]. It closes when the last reference to it is dropped.
pub trait DiskFile {
    /// Returns fewer than `len` bytes only at the end of the file.
    fn read(self: Rc<Self>, position: u64, len: usize) -> IoFuture<Bytes>;
    /// Writes all the parts, one directly after another.
    fn write(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> IoFuture<()>;
    /// Allocates disk blocks without changing the file's length.
    fn preallocate(self: Rc<Self>, position: u64, len: u64) -> IoFuture<()>;
    fn set_len(self: Rc<Self>, len: u64) -> IoFuture<()>;
    fn sync(self: Rc<Self>) -> IoFuture<()>;
    /// Advises the kernel to drop the file's synced pages from the page cache. With `before`, only the pages that end
    /// at or before that position are dropped.
    fn drop_page_cache(self: Rc<Self>, before: Option<u64>) -> IoFuture<()>;
}
