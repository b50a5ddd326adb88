//! A real disk for tests, which records how much of each segment has been synced.
//!
//! `kill -9` does not lose the page cache, so a test that simulates a power cut must discard the unsynced bytes itself.
//! The synced length is kept in a `.synced` sidecar file beside each segment. It is measured here, independently of
//! what the log believes it has synced.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use futures_util::FutureExt;

use super::{Disk, DiskFile, IoFuture, OpenMode};

/// Wraps a real disk, and updates a segment's sidecar file whenever the segment is synced.
pub struct SyncTrackingDisk(pub Rc<dyn Disk>);

/// The path of a segment's sidecar file, or `None` if the file is not a segment.
fn sidecar_path(segment: &Path) -> Option<PathBuf> {
    segment.extension().is_some_and(|extension| extension == "log").then(|| segment.with_extension("synced"))
}

/// Damages the unsynced part of each segment under `partitions`, as a power cut could. The node that owns the segments
/// must not be running. Returns how many bytes were lost.
pub fn discard_unsynced(partitions: &Path, random: &mut fastrand::Rng) -> io::Result<u64> {
    let mut lost = 0;
    for partition in partitions.read_dir()? {
        for entry in partition?.path().read_dir()? {
            let path = entry?.path();
            let Some(sidecar) = sidecar_path(&path) else { continue };
            let file = std::fs::File::options().write(true).open(&path)?;
            let len = file.metadata()?.len();
            let synced = std::fs::read(sidecar)
                .ok()
                .and_then(|bytes| Some(u64::from_be_bytes(bytes.try_into().ok()?)))
                .unwrap_or(0)
                .min(len);
            let kept = if random.bool() { synced } else { random.u64(synced..=len) };
            file.set_len(kept)?;
            if random.bool() {
                // The length reached the disk, and the data did not.
                file.set_len(len)?;
            }
            lost += len - kept;
        }
    }
    Ok(lost)
}

impl Disk for SyncTrackingDisk {
    fn open(&self, path: PathBuf, mode: OpenMode) -> IoFuture<Rc<dyn DiskFile>> {
        let opening = self.0.open(path.clone(), mode);
        let Some(sidecar) = sidecar_path(&path) else { return opening };
        async move { Ok(Rc::new(SyncTrackingFile { file: opening.await?, path, sidecar }) as Rc<dyn DiskFile>) }
            .boxed_local()
    }

    fn list(&self, directory: PathBuf) -> IoFuture<Vec<(String, u64)>> {
        self.0.list(directory)
    }

    fn modified(&self, path: PathBuf) -> IoFuture<std::time::SystemTime> {
        self.0.modified(path)
    }

    fn create_dir(&self, path: PathBuf) -> IoFuture<()> {
        self.0.create_dir(path)
    }

    fn remove_file(&self, path: PathBuf) -> IoFuture<()> {
        let sidecar = sidecar_path(&path);
        let removing = self.0.remove_file(path);
        removing.inspect(|_| sidecar.into_iter().for_each(|sidecar| drop(std::fs::remove_file(sidecar)))).boxed_local()
    }

    fn remove_dir(&self, path: PathBuf) -> IoFuture<()> {
        self.0.remove_dir(path)
    }

    fn rename(&self, from: PathBuf, to: PathBuf) -> IoFuture<()> {
        // Only compaction renames a file to a segment's name, and it syncs the whole file first.
        let recorded = sidecar_path(&to).map_or(Ok(()), |sidecar| std::fs::write(sidecar, u64::MAX.to_be_bytes()));
        let renaming = self.0.rename(from, to);
        async move { recorded.and(renaming.await) }.boxed_local()
    }

    fn sync_dir(&self, path: PathBuf) -> IoFuture<()> {
        self.0.sync_dir(path)
    }
}

/// An open segment of a [`SyncTrackingDisk`].
struct SyncTrackingFile {
    file: Rc<dyn DiskFile>,
    path: PathBuf,
    sidecar: PathBuf,
}

impl DiskFile for SyncTrackingFile {
    fn read(self: Rc<Self>, position: u64, len: usize) -> IoFuture<Bytes> {
        self.file.clone().read(position, len)
    }

    fn write(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> IoFuture<()> {
        self.file.clone().write(position, parts)
    }

    fn preallocate(self: Rc<Self>, position: u64, len: u64) -> IoFuture<()> {
        self.file.clone().preallocate(position, len)
    }

    fn set_len(self: Rc<Self>, len: u64) -> IoFuture<()> {
        self.file.clone().set_len(len)
    }

    fn sync(self: Rc<Self>) -> IoFuture<()> {
        async move {
            let len = self.path.metadata()?.len();
            self.file.clone().sync().await?;
            std::fs::File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(&self.sidecar)?
                .write_all_at(&len.to_be_bytes(), 0)
        }
        .boxed_local()
    }

    fn drop_page_cache(self: Rc<Self>, before: Option<u64>) -> IoFuture<()> {
        self.file.clone().drop_page_cache(before)
    }
}
