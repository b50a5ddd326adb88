//! Runs many producers, each with its own connections, on one thread for each core.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::Context;
use futures_util::future::{join_all, try_join_all};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::Barrier;

use super::Bench;
use super::load::Load;
use super::meter::Meter;

/// The state that the producer threads share. They all connect first, and then start at the same instant.
struct ParallelRun {
    bench: Arc<Bench>,
    load: Arc<Load>,
    threads: usize,
    connected: Barrier,
    start: OnceLock<Instant>,
}

pub(super) async fn produce(bench: &Arc<Bench>, load: &Arc<Load>) -> anyhow::Result<Meter> {
    // Each producer needs a socket, so raise the limit on open files.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(load.producers as usize);
    let bench = bench.clone();
    let load = load.clone();
    let connected = Barrier::new(threads);
    let run = Arc::new(ParallelRun { bench, load, threads, connected, start: OnceLock::new() });
    let meters = (0..threads as u64).map(async |thread| {
        let run = run.clone();
        tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            tokio::task::LocalSet::new().block_on(&runtime, run.run_thread(thread))
        })
        .await?
    });
    try_join_all(meters).await?.into_iter().reduce(Meter::merge).context("there are no producers")
}

impl ParallelRun {
    /// Connects and runs the producers that belong to this thread.
    async fn run_thread(&self, thread: u64) -> anyhow::Result<Meter> {
        let mut clients = Vec::new();
        let mut producers = Vec::new();
        for index in (thread..self.load.producers).step_by(self.threads) {
            let client = self.bench.connection.connect().await?;
            producers.push((index, self.bench.producer(&client, &self.load.topic).await?));
            clients.push(client);
        }
        self.connected.wait().await;
        let start = *self.start.get_or_init(Instant::now);
        let meter = self.load.clone().produce(producers, start, Meter::silent(self.load.measured_from(start))).await;
        join_all(clients.into_iter().map(abreast_client::Client::close)).await;
        meter
    }
}
