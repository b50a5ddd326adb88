//! File I/O through io_uring.
//!
//! tokio-uring submits its queue to the kernel only when the thread parks or the queue is full, so a busy thread would
//! never start its writes. To avoid that, the submission queue holds only one entry, and a no-op is pushed after each
//! operation. The no-op finds the queue full, which submits the operation.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use tokio_uring::buf::BoundedBuf;

use super::real::BlockingPool;
use super::{DiskFile, IoFuture};

/// The kernel's limit on the buffers of one vectored write.
const MAX_PARTS: usize = 1024;

/// The maximum number of kernel worker threads that run the blocking operations of one thread.
const MAX_KERNEL_WORKERS: u32 = 128;

pub(super) fn runtime() -> io::Result<tokio_uring::Runtime> {
    // The kernel limits a thread's workers to the number of entries in the thread's first ring. With only one worker,
    // every write would wait behind every sync. The limit belongs to the thread, so a temporary ring can raise it.
    let _ = tokio_uring::uring_builder()
        .build(MAX_KERNEL_WORKERS)?
        .submitter()
        .register_iowq_max_workers(&mut [MAX_KERNEL_WORKERS, 0]);
    let mut ring = tokio_uring::uring_builder();
    tokio_uring::Runtime::new(tokio_uring::builder().entries(1).uring_builder(ring.setup_cqsize(4096)))
}

/// Runs `operation`, and submits it to the kernel without waiting for the thread to park.
async fn submit_now<T>(operation: impl Future<Output = T>) -> T {
    let mut operation = pin!(operation);
    if let Poll::Ready(done) = std::future::poll_fn(|context| Poll::Ready(operation.as_mut().poll(context))).await {
        return done;
    }
    let _ = tokio_uring::no_op().now_or_never();
    operation.await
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
                    submit_now(self.file.read_at(buffer.slice(filled..len), position + filled as u64)).await;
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
                (count, parts) = submit_now(self.file.writev_at(parts, position)).await;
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
        async move { submit_now(self.file.fallocate(position, len, libc::FALLOC_FL_KEEP_SIZE)).await }.boxed_local()
    }

    fn set_len(self: Rc<Self>, len: u64) -> IoFuture<()> {
        self.on_pool(move |file| file.set_len(len))
    }

    fn drop_page_cache(self: Rc<Self>) -> IoFuture<()> {
        self.on_pool(super::real::drop_page_cache)
    }

    fn sync(self: Rc<Self>) -> IoFuture<()> {
        async move { submit_now(self.file.sync_data()).await }.boxed_local()
    }
}
