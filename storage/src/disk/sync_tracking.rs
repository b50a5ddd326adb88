//! A real disk that notes beside each segment how much of it has been synced. `kill -9` leaves the page cache alone,
//! so a test that wants a power cut discards the rest itself. The notes owe nothing to the log's own bookkeeping.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use futures_util::FutureExt;

use super::{Disk, DiskFile, Io, Open};

pub struct SyncTrackingDisk(pub Rc<dyn Disk>);

fn note_of(segment: &Path) -> Option<PathBuf> {
    segment.extension().is_some_and(|extension| extension == "log").then(|| segment.with_extension("synced"))
}

/// Damages each segment under `partitions` past its synced length, as a power cut may. Their node must be dead.
/// Returns how many bytes were lost.
pub fn discard_unsynced(partitions: &Path, random: &mut fastrand::Rng) -> io::Result<u64> {
    let mut lost = 0;
    for partition in partitions.read_dir()? {
        for entry in partition?.path().read_dir()? {
            let path = entry?.path();
            let Some(note) = note_of(&path) else { continue };
            let file = std::fs::File::options().write(true).open(&path)?;
            let len = file.metadata()?.len();
            let synced = std::fs::read(note)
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
    fn open(&self, path: PathBuf, how: Open) -> Io<Rc<dyn DiskFile>> {
        let opening = self.0.open(path.clone(), how);
        let Some(note) = note_of(&path) else { return opening };
        async move { Ok(Rc::new(WitnessedFile { file: opening.await?, path, note }) as Rc<dyn DiskFile>) }.boxed_local()
    }

    fn list(&self, directory: PathBuf) -> Io<Vec<(String, u64)>> {
        self.0.list(directory)
    }

    fn create_dir(&self, path: PathBuf) -> Io<()> {
        self.0.create_dir(path)
    }

    fn remove_file(&self, path: PathBuf) -> Io<()> {
        let (note, removing) = (note_of(&path), self.0.remove_file(path));
        removing.inspect(|_| note.into_iter().for_each(|note| drop(std::fs::remove_file(note)))).boxed_local()
    }

    fn remove_dir(&self, path: PathBuf) -> Io<()> {
        self.0.remove_dir(path)
    }

    fn rename(&self, from: PathBuf, to: PathBuf) -> Io<()> {
        // Compaction puts one wholly synced segment in the place of another.
        let noted = note_of(&to).map_or(Ok(()), |note| std::fs::write(note, u64::MAX.to_be_bytes()));
        let renaming = self.0.rename(from, to);
        async move { noted.and(renaming.await) }.boxed_local()
    }

    fn sync_dir(&self, path: PathBuf) -> Io<()> {
        self.0.sync_dir(path)
    }
}

struct WitnessedFile {
    file: Rc<dyn DiskFile>,
    path: PathBuf,
    note: PathBuf,
}

impl DiskFile for WitnessedFile {
    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        self.file.clone().read(position, len)
    }

    fn write(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()> {
        self.file.clone().write(position, parts)
    }

    fn reserve(self: Rc<Self>, position: u64, len: u64) -> Io<()> {
        self.file.clone().reserve(position, len)
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        self.file.clone().set_len(len)
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        async move {
            let len = self.path.metadata()?.len();
            self.file.clone().sync().await?;
            std::fs::File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(&self.note)?
                .write_all_at(&len.to_be_bytes(), 0)
        }
        .boxed_local()
    }

    fn uncache(self: Rc<Self>) -> Io<()> {
        self.file.clone().uncache()
    }
}
