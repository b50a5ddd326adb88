//! File I/O through io_uring.
//!
//! tokio-uring submits its queue to the kernel only when the thread parks or the queue is full, so a busy thread would
//! never start its writes. To avoid that, a task submits the queue once the tasks that are ready have had their turn.
//! Their operations then take one system call, and wake one kernel worker.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};
use std::task::Poll;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use tokio_uring::buf::BoundedBuf;

use super::real::BlockingPool;
use super::{DiskFile, IoFuture};

/// The kernel's limit on the buffers of one vectored write.
const MAX_PARTS: usize = 1024;

const QUEUE_ENTRIES: u32 = 256;

thread_local! {
    /// The descriptor of this thread's ring.
    static RING: Cell<RawFd> = const { Cell::new(-1) };
    static IS_SUBMISSION_DUE: Cell<bool> = const { Cell::new(false) };
}

/// At most `max_workers` kernel threads run the blocking operations of this thread.
pub(super) fn runtime(max_workers: u32) -> io::Result<tokio_uring::Runtime> {
    // tokio-uring does not tell its ring's descriptor. So rings are made one at a time, and each looks for the new one.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    // The kernel limits a thread's workers to four for each core. With too few, writes would wait behind syncs. The
    // limit belongs to the thread, so a temporary ring can set it.
    let _ = tokio_uring::uring_builder().build(1)?.submitter().register_iowq_max_workers(&mut [max_workers, 0]);
    let before = open_rings()?;
    let mut ring = tokio_uring::uring_builder();
    let runtime = tokio_uring::Runtime::new(
        tokio_uring::builder().entries(QUEUE_ENTRIES).uring_builder(ring.setup_cqsize(4096)),
    )?;
    let new = open_rings()?.into_iter().find(|ring| !before.contains(ring));
    RING.set(new.ok_or_else(|| io::Error::other("the ring is not listed in /proc/self/fd"))?.0);
    IS_SUBMISSION_DUE.set(false);
    Ok(runtime)
}

/// The descriptor and the inode of each of the process's rings.
fn open_rings() -> io::Result<Vec<(RawFd, u64)>> {
    let paths = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.path());
    let rings = paths.filter(|path| path.read_link().is_ok_and(|target| target.as_os_str() == "anon_inode:[io_uring]"));
    Ok(rings
        .filter_map(|path| Some((path.file_name()?.to_str()?.parse().ok()?, path.metadata().ok()?.ino())))
        .collect())
}

/// Runs `operation`, and has it submitted without waiting for the thread to park.
async fn submit_soon<T>(operation: impl Future<Output = T>) -> T {
    let mut operation = pin!(operation);
    if let Poll::Ready(done) = std::future::poll_fn(|context| Poll::Ready(operation.as_mut().poll(context))).await {
        return done;
    }
    if !IS_SUBMISSION_DUE.replace(true) {
        tokio::task::spawn_local(async {
            while !submit_queue() {
                tokio::task::yield_now().await;
            }
            IS_SUBMISSION_DUE.set(false);
        });
    }
    operation.await
}

/// Returns false if the kernel is short of memory or of space for completions, and the call has to be repeated.
#[allow(unsafe_code)]
fn submit_queue() -> bool {
    // SAFETY: The call has no pointer. The ring is open, because its runtime is running this task. The kernel takes only
    // the entries that tokio-uring has finished, as it would when the thread parks.
    let submitted = unsafe { libc::syscall(libc::SYS_io_uring_enter, RING.get(), QUEUE_ENTRIES, 0, 0, 0usize, 0usize) };
    submitted >= 0
        || !matches!(io::Error::last_os_error().raw_os_error(), Some(libc::EAGAIN | libc::EBUSY | libc::EINTR))
}

/// A file whose operations use io_uring where tokio-uring supports them.
pub(super) struct UringFile {
    file: tokio_uring::fs::File,
    pool: BlockingPool,
}

impl UringFile {
    pub fn new(file: std::fs::File, pool: BlockingPool) -> UringFile {
        UringFile { file: tokio_uring::fs::File::from_std(file), pool }
    }

    /// Runs `call` on the blocking pool. This is for system calls that tokio-uring does not support.
    #[allow(unsafe_code)]
    fn on_pool(&self, call: impl FnOnce(&std::fs::File) -> io::Result<()> + Send + 'static) -> IoFuture<()> {
        // SAFETY: `self.file` keeps the descriptor open for the whole of this statement.
        let copy = unsafe { BorrowedFd::borrow_raw(self.file.as_raw_fd()) }.try_clone_to_owned();
        self.pool.run(move || call(&copy?.into()))
    }
}

impl DiskFile for UringFile {
    fn read(self: Rc<Self>, position: u64, len: usize) -> IoFuture<Bytes> {
        async move {
            let mut buffer = Vec::with_capacity(len);
            while buffer.len() < len {
                let filled = buffer.len();
                let (count, slice) =
                    submit_soon(self.file.read_at(buffer.slice(filled..len), position + filled as u64)).await;
                buffer = slice.into_inner();
                if count? == 0 {
                    break;
                }
            }
            Ok(buffer.into())
        }
        .boxed_local()
    }

    fn write(self: Rc<Self>, mut position: u64, mut parts: Vec<Bytes>) -> IoFuture<()> {
        async move {
            parts.retain(|part| !part.is_empty());
            while !parts.is_empty() {
                let mut remaining = parts.split_off(parts.len().min(MAX_PARTS));
                let count;
                (count, parts) = submit_soon(self.file.writev_at(parts, position)).await;
                let mut count = count?;
                if count == 0 {
                    return Err(io::ErrorKind::WriteZero.into());
                }
                position += count as u64;
                parts.retain_mut(|part| {
                    let written = count.min(part.len());
                    part.advance(written);
                    count -= written;
                    !part.is_empty()
                });
                parts.append(&mut remaining);
            }
            Ok(())
        }
        .boxed_local()
    }

    fn preallocate(self: Rc<Self>, position: u64, len: u64) -> IoFuture<()> {
        async move { submit_soon(self.file.fallocate(position, len, libc::FALLOC_FL_KEEP_SIZE)).await }.boxed_local()
    }

    fn set_len(self: Rc<Self>, len: u64) -> IoFuture<()> {
        self.on_pool(move |file| file.set_len(len))
    }

    fn drop_page_cache(self: Rc<Self>, before: Option<u64>) -> IoFuture<()> {
        self.on_pool(move |file| super::real::drop_page_cache(file, before))
    }

    fn sync(self: Rc<Self>) -> IoFuture<()> {
        async move { submit_soon(self.file.sync_data()).await }.boxed_local()
    }
}
