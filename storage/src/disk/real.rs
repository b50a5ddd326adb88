//! The real file system. File contents go through io_uring where it is allowed, and through a pool of blocking
//! threads where it is not. Directory operations always use the pool.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use nix::fcntl::{FallocateFlags, PosixFadviseAdvice, fallocate, posix_fadvise};
use tokio::sync::Semaphore;

use super::uring::{self, UringFile};
use super::{Disk, DiskFile, Io, Open};

/// The most blocking threads that one disk keeps busy.
const POOL_THREADS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    IoUring,
    BlockingPool,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Engine::IoUring => "io_uring",
            Engine::BlockingPool => "blocking",
        }
    }
}

/// Runs `work` on this thread, with local tasks and a disk. If io_uring is wanted and forbidden, it warns and uses
/// the pool; `work` is told which it got.
pub fn run<T>(wanted: Engine, work: impl AsyncFnOnce(Rc<dyn Disk>, Engine) -> T) -> io::Result<T> {
    let disk = |engine| Rc::new(RealDisk { engine, pool: Pool(Rc::new(Semaphore::new(POOL_THREADS))) });
    if wanted == Engine::IoUring {
        match uring::runtime() {
            Ok(runtime) => return Ok(runtime.block_on(work(disk(Engine::IoUring), Engine::IoUring))),
            Err(error) => tracing::warn!(
                "io_uring is not available ({error}), so disk I/O goes through blocking threads, which is slower; \
                 in a container, allow the io_uring system calls"
            ),
        }
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(tokio::task::LocalSet::new().block_on(&runtime, work(disk(Engine::BlockingPool), Engine::BlockingPool)))
}

#[derive(Clone)]
pub(super) struct Pool(Rc<Semaphore>);

impl Pool {
    pub fn run<T: Send + 'static>(&self, call: impl FnOnce() -> io::Result<T> + Send + 'static) -> Io<T> {
        let threads = self.0.clone();
        async move {
            let _thread = threads.acquire().await;
            tokio::task::spawn_blocking(call).await?
        }
        .boxed_local()
    }
}

struct RealDisk {
    engine: Engine,
    pool: Pool,
}

impl Disk for RealDisk {
    fn open(&self, path: PathBuf, how: Open) -> Io<Rc<dyn DiskFile>> {
        let (engine, pool) = (self.engine, self.pool.clone());
        let create = how == Open::OrCreate;
        let mut options = File::options();
        options.read(true).write(true).create(create).truncate(false);
        options.custom_flags(if how == Open::Direct { libc::O_DIRECT } else { 0 });
        let opened = pool.run(move || options.open(path));
        async move {
            Ok(match engine {
                Engine::IoUring => Rc::new(UringFile::new(opened.await?, pool)) as Rc<dyn DiskFile>,
                Engine::BlockingPool => Rc::new(PoolFile { file: Arc::new(opened.await?), pool }),
            })
        }
        .boxed_local()
    }

    fn list(&self, directory: PathBuf) -> Io<Vec<(String, u64)>> {
        self.pool.run(move || {
            let mut names = Vec::new();
            for entry in std::fs::read_dir(directory)? {
                let entry = entry?;
                match entry.metadata() {
                    Ok(metadata) => names.push((entry.file_name().to_string_lossy().into_owned(), metadata.len())),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(names)
        })
    }

    fn create_dir(&self, path: PathBuf) -> Io<()> {
        self.pool.run(move || std::fs::create_dir_all(path))
    }

    fn remove_file(&self, path: PathBuf) -> Io<()> {
        self.pool.run(move || std::fs::remove_file(path))
    }

    fn remove_dir(&self, path: PathBuf) -> Io<()> {
        self.pool.run(move || std::fs::remove_dir_all(path))
    }

    fn rename(&self, from: PathBuf, to: PathBuf) -> Io<()> {
        self.pool.run(move || std::fs::rename(from, to))
    }

    fn sync_dir(&self, path: PathBuf) -> Io<()> {
        self.pool.run(move || File::open(path)?.sync_all())
    }
}

struct PoolFile {
    file: Arc<File>,
    pool: Pool,
}

impl PoolFile {
    fn run<T: Send + 'static>(&self, call: impl FnOnce(&File) -> io::Result<T> + Send + 'static) -> Io<T> {
        let file = self.file.clone();
        self.pool.run(move || call(&file))
    }
}

struct ReadAt<'a>(&'a File, u64);

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

impl DiskFile for PoolFile {
    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        self.run(move |file| {
            let mut buffer = Vec::with_capacity(len);
            ReadAt(file, position).take(len as u64).read_to_end(&mut buffer)?;
            Ok(buffer.into())
        })
    }

    fn write(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> Io<()> {
        self.run(move |file| match parts.as_slice() {
            [only] => file.write_all_at(only, position),
            many => file.write_all_at(&many.concat(), position),
        })
    }

    fn reserve(self: Rc<Self>, position: u64, len: u64) -> Io<()> {
        self.run(move |file| Ok(fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, position as _, len as _)?))
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        self.run(move |file| file.set_len(len))
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        self.run(File::sync_data)
    }

    fn uncache(self: Rc<Self>) -> Io<()> {
        self.run(uncache)
    }
}

pub(super) fn uncache(file: &File) -> io::Result<()> {
    Ok(posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}
