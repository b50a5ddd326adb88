//! What else may happen on a node's host: other programs use the cores or the disk, or a container limits the node.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use abreast::local::LocalCluster;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// The period of Linux's CPU quotas.
const QUOTA_PERIOD: Duration = Duration::from_millis(100);

/// Threads that each repeat one step, until this value is dropped.
#[derive(Default)]
pub struct Neighbours {
    is_stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Neighbours {
    fn repeat(&mut self, mut step: impl FnMut() + Send + 'static) {
        let is_stopping = self.is_stopping.clone();
        self.threads.push(std::thread::spawn(move || {
            while !is_stopping.load(Relaxed) {
                step();
            }
        }));
    }

    pub fn keep_cores_busy(&mut self, threads_per_core: usize) {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        (0..threads_per_core * cores).for_each(|_| self.repeat(std::hint::spin_loop));
    }

    /// Writes 256 MiB to the page cache and syncs it, again and again.
    pub fn fill_write_queue(&mut self) -> anyhow::Result<()> {
        let file: File = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR"))?;
        let block = vec![1; 1 << 20];
        self.repeat(move || {
            (0..256)
                .try_for_each(|index| file.write_all_at(&block, index << 20))
                .and_then(|()| file.sync_data())
                .unwrap()
        });
        Ok(())
    }

    /// Does what a container's CPU quota does, with signals: a node that has used its share of a period is stopped until
    /// the period ends. What it has used beyond its share counts against the next periods.
    pub fn limit_nodes(&mut self, nodes: &LocalCluster, share_of_core: f64) -> anyhow::Result<()> {
        let quota = QUOTA_PERIOD.mul_f64(share_of_core);
        for pid in nodes.running().into_iter().filter_map(|node| nodes.pid(node)) {
            let pid = Pid::from_raw(pid as i32);
            let clock = nix::time::clock_getcpuclockid(pid)?;
            let used = move || clock.now().map_or(Duration::ZERO, Duration::from);
            let mut allowed = used();
            // The periods of different hosts do not begin together.
            std::thread::sleep(QUOTA_PERIOD.mul_f64(fastrand::f64()));
            self.repeat(move || {
                let end = Instant::now() + QUOTA_PERIOD;
                allowed = allowed.min(used()) + quota;
                while Instant::now() < end && used() < allowed {
                    std::thread::sleep(Duration::from_millis(1));
                }
                if used() >= allowed {
                    let _ = kill(pid, Signal::SIGSTOP);
                    std::thread::sleep(end.saturating_duration_since(Instant::now()));
                    let _ = kill(pid, Signal::SIGCONT);
                }
            });
        }
        Ok(())
    }
}

impl Drop for Neighbours {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
