//! Child processes that never outlive the benchmark, and waits that an interrupt ends.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};

pub const PATIENCE: Duration = Duration::from_secs(120);
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Dropping it kills it.
pub struct Process(pub Child);

impl Process {
    #[allow(unsafe_code)]
    pub fn start(command: &mut Command) -> anyhow::Result<Process> {
        // SAFETY: between fork and exec this makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        Ok(Process(command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))?))
    }

    pub fn succeed(command: &mut Command) -> anyhow::Result<()> {
        let status = Process::start(command)?.0.wait()?;
        ensure!(status.success(), "{command:?} failed with {status}");
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn send(pid: u32, signal: Signal) -> anyhow::Result<()> {
    Ok(nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), signal)?)
}

/// From now on SIGINT and SIGTERM make waits fail, so that the data is removed on the way out.
pub fn catch_interrupts() -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mut interrupt, mut terminate) = {
        let _entered = runtime.enter();
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    std::thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        });
        INTERRUPTED.store(true, Ordering::Relaxed);
    });
    Ok(())
}

pub fn check_interrupt() -> anyhow::Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

pub fn wait_for(what: &str, mut done: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    let start = Instant::now();
    while !done()? {
        check_interrupt()?;
        ensure!(start.elapsed() < PATIENCE, "waited {} s for {what}", PATIENCE.as_secs());
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(100)));
    }
    Ok(())
}
