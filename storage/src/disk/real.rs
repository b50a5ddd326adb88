//! The real file system. File contents go through io_uring where it is allowed, and through a pool of blocking
//! threads where it is not. Directory operations always use the pool.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::FutureExt;
use nix::fcntl::{FallocateFlags, PosixFadviseAdvice, fallocate, posix_fadvise};
use tokio::sync::Semaphore;

use super::uring::{self, UringFile};
use super::{Disk, DiskFile, IoFuture, OpenMode};

/// The maximum number of blocking threads that one disk uses at a time.
const MAX_POOL_THREADS: usize = 16;
const DEFAULT_KERNEL_WORKERS: u32 = 128;

/// How file contents are read, written and synced.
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

/// Runs `work` on this thread, in a runtime that supports local tasks. `work` is given a disk and the engine that the
/// disk uses. If io_uring is wanted but not available, this logs a warning and uses the blocking pool.
pub fn run<T>(wanted: Engine, work: impl AsyncFnOnce(Rc<dyn Disk>, Engine) -> T) -> io::Result<T> {
    run_with_workers(wanted, DEFAULT_KERNEL_WORKERS, work)
}

/// Like [`run`], but io_uring starts at most `max_workers` kernel threads.
pub fn run_with_workers<T>(
    wanted: Engine,
    max_workers: u32,
    work: impl AsyncFnOnce(Rc<dyn Disk>, Engine) -> T,
) -> io::Result<T> {
    let disk = |engine| Rc::new(RealDisk { engine, pool: BlockingPool(Rc::new(Semaphore::new(MAX_POOL_THREADS))) });
    if wanted == Engine::IoUring {
        match uring::runtime(max_workers) {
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

/// Runs blocking calls on tokio's blocking threads, at most [`MAX_POOL_THREADS`] at a time.
#[derive(Clone)]
pub(super) struct BlockingPool(Rc<Semaphore>);

impl BlockingPool {
    pub fn run<T: Send + 'static>(&self, call: impl FnOnce() -> io::Result<T> + Send + 'static) -> IoFuture<T> {
        let permits = self.0.clone();
        async move {
            let _permit = permits.acquire().await;
            tokio::task::spawn_blocking(call).await?
        }
        .boxed_local()
    }
}

/// The real file system.
struct RealDisk {
    engine: Engine,
    pool: BlockingPool,
}

impl Disk for RealDisk {
    fn open(&self, path: PathBuf, mode: OpenMode) -> IoFuture<Rc<dyn DiskFile>> {
        let engine = self.engine;
        let pool = self.pool.clone();
        let create = mode == OpenMode::OrCreate;
        let mut options = File::options();
        options.read(true).write(true).create(create).truncate(false);
        options.custom_flags(if mode == OpenMode::Direct { libc::O_DIRECT } else { 0 });
        let opened = pool.run(move || options.open(path));
        async move {
            Ok(match engine {
                Engine::IoUring => Rc::new(UringFile::new(opened.await?, pool)) as Rc<dyn DiskFile>,
                Engine::BlockingPool => Rc::new(PoolFile { file: Arc::new(opened.await?), pool }),
            })
        }
        .boxed_local()
    }

    fn list(&self, directory: PathBuf) -> IoFuture<Vec<(String, u64)>> {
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

    fn modified(&self, path: PathBuf) -> IoFuture<SystemTime> {
        self.pool.run(move || path.metadata()?.modified())
    }

    fn create_dir(&self, path: PathBuf) -> IoFuture<()> {
        self.pool.run(move || std::fs::create_dir_all(path))
    }

    fn remove_file(&self, path: PathBuf) -> IoFuture<()> {
        self.pool.run(move || std::fs::remove_file(path))
    }

    fn remove_dir(&self, path: PathBuf) -> IoFuture<()> {
        self.pool.run(move || std::fs::remove_dir_all(path))
    }

    fn rename(&self, from: PathBuf, to: PathBuf) -> IoFuture<()> {
        self.pool.run(move || std::fs::rename(from, to))
    }

    fn sync_dir(&self, path: PathBuf) -> IoFuture<()> {
        self.pool.run(move || File::open(path)?.sync_all())
    }
}

/// A file whose operations all run on the blocking pool.
struct PoolFile {
    file: Arc<File>,
    pool: BlockingPool,
}

impl PoolFile {
    fn run<T: Send + 'static>(&self, call: impl FnOnce(&File) -> io::Result<T> + Send + 'static) -> IoFuture<T> {
        let file = self.file.clone();
        self.pool.run(move || call(&file))
    }
}

/// Reads a file from a given position, without using the file's own cursor.
struct ReadAt<'a>(&'a File, u64);

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

impl DiskFile for PoolFile {
    fn read(self: Rc<Self>, position: u64, len: usize) -> IoFuture<Bytes> {
        self.run(move |file| {
            let mut buffer = Vec::with_capacity(len);
            ReadAt(file, position).take(len as u64).read_to_end(&mut buffer)?;
            Ok(buffer.into())
        })
    }

    fn write(self: Rc<Self>, position: u64, parts: Vec<Bytes>) -> IoFuture<()> {
        self.run(move |file| match parts.as_slice() {
            [only] => file.write_all_at(only, position),
            many => file.write_all_at(&many.concat(), position),
        })
    }

    fn preallocate(self: Rc<Self>, position: u64, len: u64) -> IoFuture<()> {
        self.run(move |file| Ok(fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, position as _, len as _)?))
    }

    fn set_len(self: Rc<Self>, len: u64) -> IoFuture<()> {
        self.run(move |file| file.set_len(len))
    }

    fn sync(self: Rc<Self>) -> IoFuture<()> {
        self.run(File::sync_data)
    }

    fn drop_page_cache(self: Rc<Self>, before: Option<u64>) -> IoFuture<()> {
        self.run(move |file| drop_page_cache(file, before))
    }
}

/// Advises the kernel to drop the file's synced pages, so that the next read comes from the disk.
pub fn drop_page_cache(file: &File, before: Option<u64>) -> io::Result<()> {
    // A length of zero means the whole file.
    let len = before.map_or(0, |before| before.max(1));
    Ok(posix_fadvise(file, 0, len as _, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}
