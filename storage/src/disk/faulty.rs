//! An in-memory disk for tests. It tracks which bytes and directory entries are synced. A test can make it lose
//! unsynced data, become full, halt at a chosen write, or corrupt a file.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::FutureExt;

use super::{Disk, DiskFile, IoFuture, OpenMode};

/// A power cut keeps or loses each sector as a whole.
const SECTOR_BYTES: usize = 512;

/// A file's bytes as they are now, and as they were at the last sync.
#[derive(Clone, Default)]
struct FileContents {
    current: Vec<u8>,
    synced: Vec<u8>,
    /// The bytes that a failed sync did not write. Like Linux, the disk keeps them in `current` and never writes them.
    abandoned: Range<usize>,
    modified: Option<SystemTime>,
    /// Every read, write and sync of the file fails.
    is_broken: bool,
}

/// What a path refers to.
#[derive(Clone)]
enum DirEntry {
    Directory,
    File(Rc<RefCell<FileContents>>),
}

/// The directory tree, now and as it is synced, and the faults that are switched on.
#[derive(Default)]
struct DiskState {
    names: BTreeMap<PathBuf, DirEntry>,
    synced_names: BTreeMap<PathBuf, DirEntry>,
    changes: u64,
    halt_at: Option<u64>,
    full: bool,
    copy_on_write: bool,
    failing_syncs: bool,
    bytes_read: u64,
}

/// An in-memory disk that injects faults. Clones share the same contents. The root directory, `/`, always exists.
#[derive(Clone, Default)]
pub struct FaultyDisk(Rc<RefCell<DiskState>>);

impl FaultyDisk {
    /// How many changes have been made, syncs included.
    pub fn changes(&self) -> u64 {
        self.0.borrow().changes
    }

    pub fn bytes_read(&self) -> u64 {
        self.0.borrow().bytes_read
    }

    /// Halts the disk once [`changes`](Self::changes) reaches this number. No later change ever finishes.
    pub fn halt_at(&self, changes: u64) {
        self.0.borrow_mut().halt_at = Some(changes);
    }

    /// While the disk is full, no file can be created or grow.
    pub fn set_full(&self, full: bool) {
        self.0.borrow_mut().full = full;
    }

    /// From now on, overwriting a part of a file needs free space too, as on btrfs and ZFS.
    pub fn use_copy_on_write(&self) {
        self.0.borrow_mut().copy_on_write = true;
    }

    /// Makes all I/O on this file fail, as bad sectors would. A new file with the same name works.
    pub fn break_file(&self, path: &Path) {
        self.contents(path).borrow_mut().is_broken = true;
    }

    fn contents(&self, path: &Path) -> Rc<RefCell<FileContents>> {
        match self.0.borrow().names.get(path) {
            Some(DirEntry::File(contents)) => contents.clone(),
            _ => panic!("no file {path:?}"),
        }
    }

    pub fn fail_syncs(&self) {
        self.0.borrow_mut().failing_syncs = true;
    }

    /// The files whose names end in `suffix`, in order.
    pub fn files(&self, suffix: &str) -> Vec<PathBuf> {
        self.0.borrow().names.keys().filter(|path| path.to_string_lossy().ends_with(suffix)).cloned().collect()
    }

    /// Changes a file's bytes directly and durably, as corruption of the disk would.
    pub fn tamper(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
        let contents = self.contents(path);
        let contents = &mut *contents.borrow_mut();
        change(&mut contents.current);
        contents.synced.clone_from(&contents.current);
    }

    /// Returns the disk as a new process would find it after this process is killed. Everything written is still there,
    /// and unsynced data is still unsynced.
    pub fn after_kill(&self) -> FaultyDisk {
        let state = self.0.borrow();
        let mut copies = BTreeMap::new();
        let mut copy = |names: &BTreeMap<PathBuf, DirEntry>| {
            let entries = names.iter().map(|(path, entry)| match entry {
                DirEntry::Directory => (path.clone(), DirEntry::Directory),
                DirEntry::File(contents) => {
                    let copy = copies.entry(Rc::as_ptr(contents)).or_insert_with(|| Rc::new((**contents).clone()));
                    (path.clone(), DirEntry::File(copy.clone()))
                }
            });
            entries.collect()
        };
        let names = copy(&state.names);
        let synced_names = copy(&state.synced_names);
        let DiskState { full, copy_on_write, .. } = *state;
        let after = DiskState { names, synced_names, full, copy_on_write, ..DiskState::default() };
        FaultyDisk(Rc::new(RefCell::new(after)))
    }

    /// Returns the disk as a new process would find it after a power cut. The seed decides which unsynced directory
    /// entries and sectors survive.
    pub fn after_power_cut(&self, seed: u64) -> FaultyDisk {
        let mut random = fastrand::Rng::with_seed(seed);
        let survival_rate = [0.0, 0.5, 0.95][random.usize(..3)];
        let state = self.0.borrow();
        let mut names = BTreeMap::new();
        for path in state.names.keys().chain(state.synced_names.keys()).collect::<BTreeSet<_>>() {
            let source = if random.f64() < survival_rate { &state.names } else { &state.synced_names };
            let entry = match source.get(path).filter(|_| has_parent(&names, path)) {
                None => continue,
                Some(DirEntry::Directory) => DirEntry::Directory,
                Some(DirEntry::File(contents)) => {
                    let bytes = contents.borrow().after_power_cut(&mut random, survival_rate);
                    let after = FileContents { current: bytes.clone(), synced: bytes, ..FileContents::default() };
                    DirEntry::File(Rc::new(RefCell::new(after)))
                }
            };
            names.insert(path.clone(), entry);
        }
        FaultyDisk(Rc::new(RefCell::new(DiskState { synced_names: names.clone(), names, ..DiskState::default() })))
    }

    /// Runs an operation on the disk's state, after yielding once so that other tasks can run.
    fn access<T: 'static>(&self, access: impl FnOnce(&mut DiskState) -> io::Result<T> + 'static) -> IoFuture<T> {
        let disk = self.clone();
        async move {
            tokio::task::yield_now().await;
            access(&mut disk.0.borrow_mut())
        }
        .boxed_local()
    }

    /// Like [`access`](Self::access), but counts as a change, and never finishes if the disk has halted.
    fn change<T: 'static>(&self, change: impl FnOnce(&mut DiskState) -> io::Result<T> + 'static) -> IoFuture<T> {
        let attempt = self.access(|state| {
            if state.halt_at.is_some_and(|at| state.changes >= at) {
                return Ok(None);
            }
            state.changes += 1;
            change(state).map(Some)
        });
        async move {
            match attempt.await? {
                Some(done) => Ok(done),
                None => std::future::pending().await,
            }
        }
        .boxed_local()
    }
}

fn has_parent(names: &BTreeMap<PathBuf, DirEntry>, path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent == Path::new("/") || names.contains_key(parent))
}

impl FileContents {
    fn check_sectors(&self) -> io::Result<()> {
        if self.is_broken { Err(io::Error::from_raw_os_error(libc::EIO)) } else { Ok(()) }
    }

    fn after_power_cut(&self, random: &mut fastrand::Rng, survival_rate: f64) -> Vec<u8> {
        let old = self.synced.len();
        let new = self.current.len();
        let mut bytes = self.synced.clone();
        bytes.resize([old, new, random.usize(old.min(new)..=old.max(new))][random.usize(..3)], 0);
        for (kept, written) in bytes.chunks_mut(SECTOR_BYTES).zip(self.current.chunks(SECTOR_BYTES)) {
            if random.f64() < survival_rate {
                let len = kept.len().min(written.len());
                kept[..len].copy_from_slice(&written[..len]);
            }
        }
        bytes
    }
}

impl DiskState {
    fn check_space(&self) -> io::Result<()> {
        if self.full { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn create(&mut self, path: &Path, entry: DirEntry) -> io::Result<()> {
        if !has_parent(&self.names, path) {
            return Err(ErrorKind::NotFound.into());
        }
        if !self.names.contains_key(path) {
            self.check_space()?;
            self.names.insert(path.to_owned(), entry);
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        if self.failing_syncs { Err(io::Error::from_raw_os_error(libc::EIO)) } else { Ok(()) }
    }
}

impl Disk for FaultyDisk {
    fn open(&self, path: PathBuf, mode: OpenMode) -> IoFuture<Rc<dyn DiskFile>> {
        let disk = self.clone();
        let open = move |state: &mut DiskState| {
            if mode == OpenMode::OrCreate {
                state.create(&path, DirEntry::File(Rc::default()))?;
            }
            let Some(DirEntry::File(contents)) = state.names.get(&path).cloned() else {
                return Err(ErrorKind::NotFound.into());
            };
            Ok(Rc::new(FaultyFile { disk, contents }) as Rc<dyn DiskFile>)
        };
        if mode == OpenMode::OrCreate { self.change(open) } else { self.access(open) }
    }

    fn list(&self, directory: PathBuf) -> IoFuture<Vec<(String, u64)>> {
        self.access(move |state| {
            if !has_parent(&state.names, &directory.join("any")) {
                return Err(ErrorKind::NotFound.into());
            }
            let inside = state.names.iter().filter(|(path, _)| path.parent() == Some(&directory));
            let named = inside.map(|(path, entry)| {
                let len = if let DirEntry::File(contents) = entry { contents.borrow().current.len() } else { 0 };
                (path.file_name().unwrap_or_default().to_string_lossy().into_owned(), len as u64)
            });
            Ok(named.collect())
        })
    }

    fn modified(&self, path: PathBuf) -> IoFuture<SystemTime> {
        self.access(move |state| match state.names.get(&path) {
            Some(DirEntry::File(contents)) => Ok(contents.borrow().modified.unwrap_or_else(SystemTime::now)),
            _ => Err(ErrorKind::NotFound.into()),
        })
    }

    fn create_dir(&self, path: PathBuf) -> IoFuture<()> {
        self.change(move |state| state.create(&path, DirEntry::Directory))
    }

    fn remove_file(&self, path: PathBuf) -> IoFuture<()> {
        self.change(move |state| state.names.remove(&path).map(drop).ok_or(ErrorKind::NotFound.into()))
    }

    fn remove_dir(&self, path: PathBuf) -> IoFuture<()> {
        self.change(move |state| {
            state.names.remove(&path).ok_or(ErrorKind::NotFound)?;
            state.names.retain(|name, _| !name.starts_with(&path));
            Ok(())
        })
    }

    fn rename(&self, from: PathBuf, to: PathBuf) -> IoFuture<()> {
        self.change(move |state| {
            let entry = state.names.remove(&from).ok_or(ErrorKind::NotFound)?;
            let inside: Vec<_> = state.names.extract_if(.., |name, _| name.starts_with(&from)).collect();
            for (name, entry) in inside {
                state.names.insert(to.join(name.strip_prefix(&from).unwrap_or(&name)), entry);
            }
            state.names.insert(to, entry);
            Ok(())
        })
    }

    fn sync_dir(&self, path: PathBuf) -> IoFuture<()> {
        self.change(move |state| {
            state.sync()?;
            state.synced_names.retain(|name, _| name.parent() != Some(&path));
            let inside = state.names.iter().filter(|(name, _)| name.parent() == Some(&path));
            state.synced_names.extend(inside.map(|(name, entry)| (name.clone(), entry.clone())));
            Ok(())
        })
    }
}

/// An open file of a [`FaultyDisk`].
struct FaultyFile {
    disk: FaultyDisk,
    contents: Rc<RefCell<FileContents>>,
}

impl DiskFile for FaultyFile {
    fn read(self: Rc<Self>, position: u64, len: usize) -> IoFuture<Bytes> {
        self.disk.clone().access(move |state| {
            let contents = self.contents.borrow();
            contents.check_sectors()?;
            let rest = contents.current.get(position as usize..).unwrap_or_default();
            state.bytes_read += rest.len().min(len) as u64;
            Ok(Bytes::copy_from_slice(&rest[..rest.len().min(len)]))
        })
    }

    fn write(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> IoFuture<()> {
        self.disk.clone().change(move |state| {
            let bytes = parts.concat();
            let contents = &mut *self.contents.borrow_mut();
            contents.check_sectors()?;
            let range = position as usize..position as usize + bytes.len();
            if range.end > contents.current.len() || state.copy_on_write {
                state.check_space()?;
                contents.current.resize(range.end.max(contents.current.len()), 0);
            }
            contents.current[range].copy_from_slice(&bytes);
            contents.modified = Some(SystemTime::now());
            Ok(())
        })
    }

    fn preallocate(self: Rc<Self>, _: u64, _: u64) -> IoFuture<()> {
        self.disk.access(|state| state.check_space())
    }

    fn drop_page_cache(self: Rc<Self>, _: Option<u64>) -> IoFuture<()> {
        self.disk.clone().access(move |_| {
            let contents = &mut *self.contents.borrow_mut();
            contents.current[std::mem::take(&mut contents.abandoned)].fill(0);
            Ok(())
        })
    }

    fn set_len(self: Rc<Self>, len: u64) -> IoFuture<()> {
        self.disk.clone().change(move |_| {
            self.contents.borrow_mut().current.resize(len as usize, 0);
            Ok(())
        })
    }

    fn sync(self: Rc<Self>) -> IoFuture<()> {
        self.disk.clone().change(move |state| {
            let contents = &mut *self.contents.borrow_mut();
            contents.check_sectors()?;
            let appended = contents.synced.len().min(contents.current.len())..contents.current.len();
            state.sync().inspect_err(|_| contents.abandoned = appended)?;
            contents.synced.clone_from(&contents.current);
            contents
                .synced
                .iter_mut()
                .take(contents.abandoned.end)
                .skip(contents.abandoned.start)
                .for_each(|it| *it = 0);
            Ok(())
        })
    }
}
