//! Asking whichever node answers first, so that no dead or frozen one holds a call up.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use abreast_net::api::{GetMetadata, Metadata};
use abreast_net::rpc::Request;
use abreast_record::ClusterId;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::error::from_net;
use crate::streams::{Connections, Streams, Target, lock};
use crate::topic::Watchers;
use crate::{Error, ErrorCode, ErrorKind};

const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

/// How many nodes are asked at first, and how long before one more is.
#[derive(Clone, Copy)]
pub(crate) struct Fanout {
    pub at_once: usize,
    pub then_every: Duration,
}

impl Fanout {
    /// For what a node passes on to the controller.
    pub const PATIENT: Fanout = Fanout { at_once: 1, then_every: Duration::from_millis(500) };
    pub const QUICK: Fanout = Fanout { at_once: 1, then_every: Duration::from_millis(100) };
}

/// The delays between retries. They start at 5 ms and double up to half a second, and they never run out.
pub(crate) fn retry_backoff() -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(5))
        .with_max_delay(MAX_RETRY_DELAY)
        .without_max_times()
        .build()
}

pub(crate) fn next_delay(backoff: &mut ExponentialBackoff) -> Duration {
    backoff.next().unwrap_or(MAX_RETRY_DELAY)
}

/// A deadline that cannot overflow, however long the caller is willing to wait.
pub(crate) fn deadline_in(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(10 * 365 * 86_400))
}

pub(crate) fn millis(duration: Duration) -> u32 {
    duration.as_millis().try_into().unwrap_or(u32::MAX)
}

fn check_version(version: u64, least: u64) -> Result<(), Error> {
    let behind = || Error::refused(ErrorCode::NotController, "the nodes that answer have fallen behind the controller");
    if version < least { Err(behind()) } else { Ok(()) }
}

#[derive(Default)]
struct Known {
    cluster: Option<ClusterId>,
    /// Of the newest metadata seen, or change made. Nothing older is accepted afterwards.
    version: u64,
    /// The order in which to ask.
    targets: Vec<Target>,
}

pub(crate) struct Cluster {
    pub connections: Arc<Connections>,
    /// For requests that are small and answered at once, or parked.
    pub streams: Streams,
    pub request_timeout: Duration,
    pub watchers: Watchers,
    seeds: Vec<Target>,
    known: Mutex<Known>,
}

impl Cluster {
    pub async fn connect(
        connections: Arc<Connections>,
        seeds: Vec<String>,
        timeout: Duration,
        request_timeout: Duration,
    ) -> Result<Arc<Cluster>, Error> {
        let (streams, listed) = (Streams::new(connections.clone(), None), seeds.join(","));
        let seeds: Vec<Target> =
            seeds.into_iter().map(|address| Target { address: address.into(), epoch: None }).collect();
        let known = Mutex::new(Known { targets: seeds.clone(), ..Known::default() });
        let cluster = Cluster { connections, streams, request_timeout, watchers: Watchers::default(), seeds, known };
        let request = GetMetadata { topics: Some(Vec::new()), min_version: 1, max_wait: millis(timeout.mul_f32(0.8)) };
        let asking =
            cluster.ask_once(&request, Fanout { at_once: 8, ..Fanout::QUICK }, |metadata| cluster.learn(metadata));
        let silent = |_| Err(Error::new(ErrorKind::Unreachable, format!("no answer in {} ms", timeout.as_millis())));
        match timeout_at(deadline_in(timeout), asking).await.unwrap_or_else(silent) {
            Ok(_) => Ok(Arc::new(cluster)),
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                let remedy = "check the address, and list several nodes in case one is down";
                Err(Error::new(
                    error.kind(),
                    format!("no Abreast node answers at {listed} ({}); {remedy}", error.message()),
                ))
            }
            Err(error) => Err(error),
        }
    }

    pub async fn close(&self) {
        self.connections.dialer.close().await;
    }

    pub fn version(&self) -> u64 {
        lock(&self.known).version
    }

    pub fn require_version(&self, version: u64) {
        let mut known = lock(&self.known);
        known.version = known.version.max(version);
    }

    /// Takes the list of nodes from a reply, if it is of this cluster.
    pub fn learn(&self, metadata: &Metadata) -> Result<(), Error> {
        let mut known = lock(&self.known);
        if *known.cluster.get_or_insert(metadata.cluster) != metadata.cluster {
            return Err(Error::new(ErrorKind::Unreachable, "the address now belongs to another cluster"));
        }
        if metadata.version < known.version || metadata.nodes.is_empty() {
            return Ok(());
        }
        known.version = metadata.version;
        let mut nodes: Vec<_> = metadata.nodes.iter().collect();
        fastrand::shuffle(&mut nodes);
        nodes.sort_by_key(|node| node.fenced);
        let targets = nodes
            .iter()
            .filter_map(|node| Some(Target { address: node.shards.first()?.as_str().into(), epoch: Some(node.epoch) }));
        let mut targets: Vec<Target> = targets.collect();
        let others: Vec<_> =
            self.seeds.iter().filter(|seed| targets.iter().all(|node| node.address != seed.address)).cloned().collect();
        targets.extend(others);
        // Those that were asked first stay first, so that their connections are used again.
        targets.sort_by_key(|target| known.targets.iter().take(3).position(|old| old == target).unwrap_or(3));
        known.targets = targets;
        Ok(())
    }

    /// The latest metadata that any node has at hand, and none older than this client has already seen.
    pub async fn metadata(&self, topics: Option<Vec<String>>) -> Result<Metadata, Error> {
        let request = GetMetadata { topics, min_version: self.version(), max_wait: 1000 };
        let check = |metadata: &Metadata| {
            check_version(metadata.version, request.min_version).and_then(|()| self.learn(metadata))
        };
        self.ask(&request, Fanout::QUICK, check).await
    }

    /// Asks for a part of the metadata, and takes no reply that is older than what this client has seen.
    pub async fn ask_current<R: Request>(
        &self,
        request: &R,
        version_of: fn(&R::Reply) -> u64,
    ) -> Result<R::Reply, Error> {
        let least = self.version();
        self.ask(request, Fanout::QUICK, |reply| check_version(version_of(reply), least)).await
    }

    /// Keeps asking until the request timeout. The request must bear being carried out more than once.
    pub async fn ask<R: Request>(
        &self,
        request: &R,
        fanout: Fanout,
        check: impl Fn(&R::Reply) -> Result<(), Error>,
    ) -> Result<R::Reply, Error> {
        let (deadline, mut backoff) = (deadline_in(self.request_timeout), retry_backoff());
        let mut last_error =
            Error::new(ErrorKind::TimedOut, format!("no node answered in {} ms", self.request_timeout.as_millis()));
        while let Ok(outcome) = timeout_at(deadline, self.ask_once(request, fanout, &check)).await {
            match outcome {
                Err(error) if error.is_passing() && error.code() != Some(ErrorCode::RequestTimedOut) => {
                    last_error = error
                }
                outcome => return outcome,
            }
            if timeout_at(deadline, sleep(next_delay(&mut backoff))).await.is_err() {
                break;
            }
        }
        Err(last_error)
    }

    /// Asks each node at most once.
    pub async fn ask_once<R: Request>(
        &self,
        request: &R,
        fanout: Fanout,
        check: impl Fn(&R::Reply) -> Result<(), Error>,
    ) -> Result<R::Reply, Error> {
        let mut targets = lock(&self.known).targets.clone().into_iter();
        let ask = |target: Target| async move {
            let reply = async { self.streams.get(&target).await?.call(request).await.map_err(from_net) }.await;
            (target, reply)
        };
        let mut asked: FuturesUnordered<_> = targets.by_ref().take(fanout.at_once).map(ask).collect();
        let mut next_at = Instant::now() + fanout.then_every;
        let mut most_telling = None;
        let mut unreachable = None;
        while !asked.is_empty() {
            tokio::select! {
                Some((target, reply)) = asked.next() => match reply.and_then(|reply| check(&reply).map(|()| reply)) {
                    Ok(reply) => {
                        lock(&self.known).targets.sort_by_key(|other| *other != target);
                        return Ok(reply);
                    }
                    // During a rolling upgrade, another node may be new enough for the request.
                    Err(error) if error.code() == Some(ErrorCode::UnsupportedVersion) => drop(most_telling.get_or_insert(error)),
                    Err(error) if error.code().is_some_and(|code| code != ErrorCode::NotController) => return Err(error),
                    Err(error) if error.kind() == ErrorKind::Unreachable => drop(unreachable.get_or_insert(error)),
                    Err(error) => most_telling = Some(error),
                },
                () = sleep_until(next_at), if targets.len() > 0 => {}
            }
            asked.extend(targets.next().map(ask));
            next_at = Instant::now() + fanout.then_every;
        }
        Err(most_telling.or(unreachable).unwrap_or_else(|| Error::new(ErrorKind::Unreachable, "no node is known")))
    }
}

#[cfg(test)]
mod tests {
    use super::retry_backoff;

    #[test]
    fn retry_delays_double_from_5_ms_to_half_a_second_and_never_run_out() {
        // backon multiplies in `f32`, so a delay can be some nanoseconds off.
        let millis: Vec<f64> = retry_backoff().take(1000).map(|delay| (delay.as_secs_f64() * 1e3).round()).collect();
        assert_eq!(millis[..7], [5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0]);
        assert_eq!(millis[7..], [500.0; 993]);
    }
}
