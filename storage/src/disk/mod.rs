//! The interface between logs and what they are stored on.

mod faulty;
mod real;
mod sync_tracking;
mod uring;

use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::Bytes;
pub use faulty::FaultyDisk;
use futures_util::future::LocalBoxFuture;
pub use real::{Engine, run};
pub use sync_tracking::{SyncTrackingDisk, discard_unsynced};

/// An operation that begins when it is first polled.
pub type Io<T> = LocalBoxFuture<'static, io::Result<T>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Open {
    Existing,
    OrCreate,
    /// An existing file, past the page cache. A write must be of one part, in whole blocks and aligned memory.
    Direct,
}

/// Names become durable only through `sync_dir`, and contents only through [`DiskFile::sync`].
pub trait Disk {
    fn open(&self, path: PathBuf, how: Open) -> Io<Rc<dyn DiskFile>>;
    /// The names in a directory, each with its length in bytes.
    fn list(&self, directory: PathBuf) -> Io<Vec<(String, u64)>>;
    /// Succeeds if the directory is already there.
    fn create_dir(&self, path: PathBuf) -> Io<()>;
    fn remove_file(&self, path: PathBuf) -> Io<()>;
    /// Removes a directory with all that is in it.
    fn remove_dir(&self, path: PathBuf) -> Io<()>;
    fn rename(&self, from: PathBuf, to: PathBuf) -> Io<()>;
    fn sync_dir(&self, path: PathBuf) -> Io<()>;
}

pub trait DiskFile {
    /// Returns fewer than `len` bytes only at the end of the file.
    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes>;
    /// Writes all the parts, end to end.
    fn write(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()>;
    /// Sets blocks aside without changing the file's length.
    fn reserve(self: Rc<Self>, position: u64, len: u64) -> Io<()>;
    fn set_len(self: Rc<Self>, len: u64) -> Io<()>;
    fn sync(self: Rc<Self>) -> Io<()>;
    /// Lets the page cache drop what is synced.
    fn uncache(self: Rc<Self>) -> Io<()>;
}
