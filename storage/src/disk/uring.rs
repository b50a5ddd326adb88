//! Files on io_uring.
//!
//! tokio-uring hands its queue to the kernel only when the thread parks or the queue is full, so a busy thread would
//! never write. The queue here holds one entry, and a no-op pushed after each operation forces that one out.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use tokio_uring::buf::BoundedBuf;

use super::real::Pool;
use super::{DiskFile, Io};

/// The kernel's limit on the buffers of one vectored write.
const MAX_PARTS: usize = 1024;

/// The kernel threads that may do one thread's blocking operations.
const WORKERS: u32 = 128;

pub(super) fn runtime() -> io::Result<tokio_uring::Runtime> {
    // The kernel gives a thread no more workers than its first ring has entries. With only one, every write would
    // wait behind every sync. The limit belongs to the thread, so any ring can raise it.
    let _ = tokio_uring::uring_builder().build(WORKERS)?.submitter().register_iowq_max_workers(&mut [WORKERS, 0]);
    let mut ring = tokio_uring::uring_builder();
    tokio_uring::Runtime::new(tokio_uring::builder().entries(1).uring_builder(ring.setup_cqsize(4096)))
}

async fn submitted<T>(operation: impl Future<Output = T>) -> T {
    let mut operation = pin!(operation);
    if let Poll::Ready(done) = std::future::poll_fn(|context| Poll::Ready(operation.as_mut().poll(context))).await {
        return done;
    }
    let _ = tokio_uring::no_op().now_or_never();
    operation.await
}

pub(super) struct UringFile {
    file: tokio_uring::fs::File,
    pool: Pool,
}

impl UringFile {
    pub fn new(file: std::fs::File, pool: Pool) -> UringFile {
        UringFile { file: tokio_uring::fs::File::from_std(file), pool }
    }

    /// For calls that tokio-uring has no operation for.
    #[allow(unsafe_code)]
    fn on_pool(&self, call: impl FnOnce(&std::fs::File) -> io::Result<()> + Send + 'static) -> Io<()> {
        // SAFETY: `self.file` keeps the descriptor open for the whole of this statement.
        let copy = unsafe { BorrowedFd::borrow_raw(self.file.as_raw_fd()) }.try_clone_to_owned();
        self.pool.run(move || call(&copy?.into()))
    }
}

impl DiskFile for UringFile {
    fn read(self: Rc<Self>, position: u64, len: usize) -> Io<Bytes> {
        async move {
            let mut buffer = Vec::with_capacity(len);
            while buffer.len() < len {
                let filled = buffer.len();
                let (count, slice) =
                    submitted(self.file.read_at(buffer.slice(filled..len), position + filled as u64)).await;
                buffer = slice.into_inner();
                if count? == 0 {
                    break;
                }
            }
            Ok(buffer.into())
        }
        .boxed_local()
    }

    fn write(self: Rc<Self>, mut position: u64, mut parts: Vec<Bytes>) -> Io<()> {
        async move {
            parts.retain(|part| !part.is_empty());
            while !parts.is_empty() {
                let mut later = parts.split_off(parts.len().min(MAX_PARTS));
                let count;
                (count, parts) = submitted(self.file.writev_at(parts, position)).await;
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
                parts.append(&mut later);
            }
            Ok(())
        }
        .boxed_local()
    }

    fn reserve(self: Rc<Self>, position: u64, len: u64) -> Io<()> {
        async move { submitted(self.file.fallocate(position, len, libc::FALLOC_FL_KEEP_SIZE)).await }.boxed_local()
    }

    fn set_len(self: Rc<Self>, len: u64) -> Io<()> {
        self.on_pool(move |file| file.set_len(len))
    }

    fn uncache(self: Rc<Self>) -> Io<()> {
        self.on_pool(super::real::uncache)
    }

    fn sync(self: Rc<Self>) -> Io<()> {
        async move { submitted(self.file.sync_data()).await }.boxed_local()
    }
}
