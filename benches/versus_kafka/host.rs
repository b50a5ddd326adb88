//! What Linux says of processes, disks and the network.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::stat::{major, minor};

/// The unit of times in `/proc`, which is part of the kernel's interface.
const TICKS_PER_SECOND: f64 = 100.0;

/// What follows `label` on its line.
fn field(path: &str, label: &str) -> anyhow::Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let found = text.lines().find_map(|line| line.trim_start().strip_prefix(label)?.trim_start().strip_prefix(':'));
    Ok(found.with_context(|| format!("{path} has no {label}"))?.trim().to_owned())
}

fn number(text: &str, index: usize) -> anyhow::Result<f64> {
    Ok(text.split_whitespace().nth(index).context("a line is too short")?.parse()?)
}

fn busy_seconds(stat: &str) -> anyhow::Result<f64> {
    let (_, after_name) = stat.rsplit_once(')').context("a process has no name")?;
    Ok((number(after_name, 11)? + number(after_name, 12)?) / TICKS_PER_SECOND)
}

/// Of all the threads that the process has had, io_uring's workers among them.
pub fn cpu_seconds(pid: u32) -> anyhow::Result<f64> {
    busy_seconds(&fs::read_to_string(format!("/proc/{pid}/stat"))?)
}

/// Of a JVM's compiler threads.
pub fn compiler_seconds(pid: u32) -> anyhow::Result<f64> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let stats = threads.flat_map(|thread| fs::read_to_string(thread.path().join("stat")));
    stats.filter(|stat| stat.contains("CompilerThre")).map(|stat| busy_seconds(&stat)).sum()
}

pub fn resident_mib(pid: u32) -> anyhow::Result<f64> {
    Ok(number(&field(&format!("/proc/{pid}/status"), "VmRSS")?, 0)? / 1024.0)
}

pub fn open_files(pid: u32) -> anyhow::Result<f64> {
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.count() as f64)
}

pub fn loopback_bytes() -> anyhow::Result<f64> {
    number(&field("/proc/self/net/dev", "lo")?, 0)
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn describe() -> anyhow::Result<String> {
    let model = field("/proc/cpuinfo", "model name").unwrap_or_else(|_| std::env::consts::ARCH.into());
    let memory = number(&field("/proc/meminfo", "MemTotal")?, 0)? / f64::from(1 << 20);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(format!("{} cores of {model}, {memory:.0} GiB, Linux {}", cores(), kernel.trim()))
}

/// Files that vanish meanwhile are left out.
fn files_under(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let inside = |entry: fs::DirEntry| match entry.path().is_dir() {
        true => files_under(&entry.path()),
        false => vec![entry.path()],
    };
    entries.flat_map(inside).collect()
}

/// Neither holes nor space reserved past the end of a file count.
pub fn bytes_on_disk(directory: &Path) -> u64 {
    files_under(directory).iter().flat_map(fs::symlink_metadata).map(|file| file.len().min(file.blocks() * 512)).sum()
}

pub fn free_bytes(directory: &Path) -> anyhow::Result<u64> {
    let disk = nix::sys::statvfs::statvfs(directory)?;
    Ok(disk.blocks_available() * disk.fragment_size())
}

/// Writes back what is dirty, and gives the device up to five seconds to finish its discards.
pub fn settle(directory: &Path) -> anyhow::Result<()> {
    nix::unistd::syncfs(File::open(directory)?)?;
    let device = directory.metadata()?.dev();
    let path = format!("/sys/dev/block/{}:{}/stat", major(device), minor(device));
    let busy_millis = || number(&fs::read_to_string(&path).ok()?, 9).ok();
    for _ in 0..50 {
        let before = busy_millis();
        std::thread::sleep(Duration::from_millis(100));
        if before.zip(busy_millis()).is_none_or(|(before, after)| after - before < 25.0) {
            break;
        }
    }
    Ok(())
}

/// Drops these files, and no others, from the page cache.
pub fn evict(directory: &Path) -> anyhow::Result<()> {
    settle(directory)?;
    for file in files_under(directory).iter().flat_map(File::open) {
        posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
    }
    Ok(())
}

pub fn bytes_written(pid: u32) -> anyhow::Result<f64> {
    number(&field(&format!("/proc/{pid}/io"), "write_bytes")?, 0)
}
