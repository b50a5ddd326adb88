//! A disk in memory, for tests. It knows which bytes and names were synced, and can lose the rest, fill up, stop
//! at a chosen write, or rot.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use futures_util::FutureExt;

use super::{Disk, DiskFile, Io, Open};

/// The unit that a power cut keeps or loses whole.
const SECTOR: usize = 512;

#[derive(Clone, Default)]
struct Contents {
    current: Vec<u8>,
    synced: Vec<u8>,
}

#[derive(Clone)]
enum Entry {
    Directory,
    File(Rc<RefCell<Contents>>),
}

#[derive(Default)]
struct State {
    names: BTreeMap<PathBuf, Entry>,
    synced_names: BTreeMap<PathBuf, Entry>,
    changes: u64,
    halt_at: Option<u64>,
    full: bool,
    failing_syncs: bool,
    bytes_read: u64,
}

/// Its root, `/`, always exists.
#[derive(Clone, Default)]
pub struct FaultyDisk(Rc<RefCell<State>>);

impl FaultyDisk {
    /// How many changes have been made, syncs included.
    pub fn changes(&self) -> u64 {
        self.0.borrow().changes
    }

    pub fn bytes_read(&self) -> u64 {
        self.0.borrow().bytes_read
    }

    /// Once this many changes have been made, no further one ever finishes.
    pub fn halt_at(&self, changes: u64) {
        self.0.borrow_mut().halt_at = Some(changes);
    }

    /// While full, no file can be made or grow.
    pub fn set_full(&self, full: bool) {
        self.0.borrow_mut().full = full;
    }

    pub fn fail_syncs(&self) {
        self.0.borrow_mut().failing_syncs = true;
    }

    /// The files whose names end in `suffix`, in order.
    pub fn files(&self, suffix: &str) -> Vec<PathBuf> {
        self.0.borrow().names.keys().filter(|path| path.to_string_lossy().ends_with(suffix)).cloned().collect()
    }

    /// Changes a file behind its owner's back.
    pub fn tamper(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
        let Some(Entry::File(contents)) = self.0.borrow().names.get(path).cloned() else { panic!("no file {path:?}") };
        let contents = &mut *contents.borrow_mut();
        change(&mut contents.current);
        contents.synced.clone_from(&contents.current);
    }

    /// What a new process finds after this one is killed: everything written, and no more of it synced.
    pub fn after_kill(&self) -> FaultyDisk {
        let state = self.0.borrow();
        let mut copies = BTreeMap::new();
        let mut copy = |names: &BTreeMap<PathBuf, Entry>| {
            let each = names.iter().map(|(path, entry)| match entry {
                Entry::Directory => (path.clone(), Entry::Directory),
                Entry::File(contents) => {
                    let copy = copies.entry(Rc::as_ptr(contents)).or_insert_with(|| Rc::new((**contents).clone()));
                    (path.clone(), Entry::File(copy.clone()))
                }
            });
            each.collect()
        };
        let (names, synced_names) = (copy(&state.names), copy(&state.synced_names));
        FaultyDisk(Rc::new(RefCell::new(State { names, synced_names, full: state.full, ..State::default() })))
    }

    /// What a new process finds after a power cut. The seed decides which unsynced names and sectors survive.
    pub fn after_power_cut(&self, seed: u64) -> FaultyDisk {
        let mut random = fastrand::Rng::with_seed(seed);
        let survival = [0.0, 0.5, 0.95][random.usize(..3)];
        let state = self.0.borrow();
        let mut names = BTreeMap::new();
        for path in state.names.keys().chain(state.synced_names.keys()).collect::<BTreeSet<_>>() {
            let source = if random.f64() < survival { &state.names } else { &state.synced_names };
            let entry = match source.get(path).filter(|_| has_parent(&names, path)) {
                None => continue,
                Some(Entry::Directory) => Entry::Directory,
                Some(Entry::File(contents)) => {
                    let bytes = contents.borrow().torn(&mut random, survival);
                    Entry::File(Rc::new(RefCell::new(Contents { current: bytes.clone(), synced: bytes })))
                }
            };
            names.insert(path.clone(), entry);
        }
        FaultyDisk(Rc::new(RefCell::new(State { synced_names: names.clone(), names, ..State::default() })))
    }

    fn look<T: 'static>(&self, look: impl FnOnce(&mut State) -> io::Result<T> + 'static) -> Io<T> {
        let disk = self.clone();
        async move {
            tokio::task::yield_now().await;
            look(&mut disk.0.borrow_mut())
        }
        .boxed_local()
    }

    fn change<T: 'static>(&self, change: impl FnOnce(&mut State) -> io::Result<T> + 'static) -> Io<T> {
        let attempt = self.look(|state| {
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

fn has_parent(names: &BTreeMap<PathBuf, Entry>, path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent == Path::new("/") || names.contains_key(parent))
}

impl Contents {
    fn torn(&self, random: &mut fastrand::Rng, survival: f64) -> Vec<u8> {
        let (old, new) = (self.synced.len(), self.current.len());
        let mut bytes = self.synced.clone();
        bytes.resize([old, new, random.usize(old.min(new)..=old.max(new))][random.usize(..3)], 0);
        for (kept, written) in bytes.chunks_mut(SECTOR).zip(self.current.chunks(SECTOR)) {
            if random.f64() < survival {
                let len = kept.len().min(written.len());
                kept[..len].copy_from_slice(&written[..len]);
            }
        }
        bytes
    }
}

impl State {
    fn room(&self) -> io::Result<()> {
        if self.full { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn create(&mut self, path: &Path, entry: Entry) -> io::Result<()> {
        if !has_parent(&self.names, path) {
            return Err(ErrorKind::NotFound.into());
        }
        if !self.names.contains_key(path) {
            self.room()?;
            self.names.insert(path.to_owned(), entry);
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        if self.failing_syncs { Err(io::Error::from_raw_os_error(libc::EIO)) } else { Ok(()) }
    }
}

impl Disk for FaultyDisk {
    fn open(&self, path: PathBuf, how: Open) -> Io<Rc<dyn DiskFile>> {
        let disk = self.clone();
        let open = move |state: &mut State| {
            if how == Open::OrCreate {
                state.create(&path, Entry::File(Rc::default()))?;
            }
            let Some(Entry::File(contents)) = state.names.get(&path).cloned() else {
                return Err(ErrorKind::NotFound.into());
            };
            Ok(Rc::new(FaultyFile { disk, contents }) as Rc<dyn DiskFile>)
        };
        if how == Open::OrCreate { self.change(open) } else { self.look(open) }
    }

    fn list(&self, directory: PathBuf) -> Io<Vec<(String, u64)>> {
        self.look(move |state| {
            if !has_parent(&state.names, &directory.join("any")) {
                return Err(ErrorKind::NotFound.into());
            }
            let inside = state.names.iter().filter(|(path, _)| path.parent() == Some(&directory));
            let named = inside.map(|(path, entry)| {
                let len = if let Entry::File(contents) = entry { contents.borrow().current.len() } else { 0 };
                (path.file_name().unwrap_or_default().to_string_lossy().into_owned(), len as u64)
            });
            Ok(named.collect())
        })
    }

    fn create_dir(&self, path: PathBuf) -> Io<()> {
        self.change(move |state| state.create(&path, Entry::Directory))
    }

    fn remove_file(&self, path: PathBuf) -> Io<()> {
        self.change(move |state| state.names.remove(&path).map(drop).ok_or(ErrorKind::NotFound.into()))
    }

    fn remove_dir(&self, path: PathBuf) -> Io<()> {
        self.change(move |state| {
            state.names.remove(&path).ok_or(ErrorKind::NotFound)?;
            state.names.retain(|name, _| !name.starts_with(&path));
            Ok(())
        })
    }

    fn rename(&self, from: PathBuf, to: PathBuf) -> Io<()> {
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

    fn sync_dir(&self, path: PathBuf) -> Io<()> {
        self.change(move |state| {
            state.sync()?;
            state.synced_names.retain(|name, _| name.parent() != Some(&path));
            let inside = state.names.iter().filter(|(name, _)| name.parent() == Some(&path));
            state.synced_names.extend(inside.map(|(name, entry)| (name.clone(), entry.clone())));
            Ok(())
        })
    }
}

struct FaultyFile {
    disk: FaultyDisk,
    contents: Rc<RefCell<Contents>>,
}

impl DiskFile for FaultyFile {
    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        self.disk.clone().look(move |state| {
            let contents = self.contents.borrow();
            let rest = contents.current.get(position as usize..).unwrap_or_default();
            state.bytes_read += rest.len().min(len) as u64;
            Ok(Bytes::copy_from_slice(&rest[..rest.len().min(len)]))
        })
    }

    fn write(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()> {
        self.disk.clone().change(move |state| {
            let (bytes, current) = (parts.concat(), &mut self.contents.borrow_mut().current);
            let range = position as usize..position as usize + bytes.len();
            if range.end > current.len() {
                state.room()?;
                current.resize(range.end, 0);
            }
            current[range].copy_from_slice(&bytes);
            Ok(())
        })
    }

    fn reserve(self: Rc<Self>, _: u64, _: u64) -> Io<()> {
        self.disk.look(|state| state.room())
    }

    fn uncache(self: Rc<Self>) -> Io<()> {
        self.disk.look(|_| Ok(()))
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        self.disk.clone().change(move |_| {
            self.contents.borrow_mut().current.resize(len as usize, 0);
            Ok(())
        })
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        self.disk.clone().change(move |state| {
            state.sync()?;
            let contents = &mut *self.contents.borrow_mut();
            contents.synced.clone_from(&contents.current);
            Ok(())
        })
    }
}
