//! Many producers, each with its own connections, spread over a thread for each core.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::Context;
use futures_util::future::{join_all, try_join_all};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::Barrier;

use super::Bench;
use super::load::Load;
use super::meter::Meter;

struct Crowd {
    bench: Arc<Bench>,
    load: Arc<Load>,
    threads: usize,
    connected: Barrier,
    start: OnceLock<Instant>,
}

pub(super) async fn produce(bench: &Arc<Bench>, load: &Arc<Load>) -> anyhow::Result<Meter> {
    // Each producer has a socket.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(load.producers as usize);
    let (bench, load, connected) = (bench.clone(), load.clone(), Barrier::new(threads));
    let crowd = Arc::new(Crowd { bench, load, threads, connected, start: OnceLock::new() });
    let shares = (0..threads as u64).map(async |thread| {
        let crowd = crowd.clone();
        tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            tokio::task::LocalSet::new().block_on(&runtime, crowd.share(thread))
        })
        .await?
    });
    try_join_all(shares).await?.into_iter().reduce(Meter::plus).context("there are no producers")
}

impl Crowd {
    async fn share(&self, thread: u64) -> anyhow::Result<Meter> {
        let (mut clients, mut producers) = (Vec::new(), Vec::new());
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
