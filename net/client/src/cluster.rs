//! Sends the requests that any node can answer. When a node is slow, the request also goes to the next node, so a dead
//! or frozen node does not block a call.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use abreast_net::api::{GetMetadata, Metadata};
use abreast_net::rpc::Request;
use abreast_net::transport::Transport;
use abreast_record::ClusterId;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::connections::Connections;
use crate::error::from_net;
use crate::streams::{Streams, Target, lock};
use crate::topic::Watchers;
use crate::{Error, ErrorCode, ErrorKind};

const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

/// How a request is spread over the nodes.
#[derive(Clone, Copy)]
pub(crate) struct Fanout {
    /// How many nodes get the request at the start.
    pub initial: usize,
    /// How long to wait for a reply before one more node gets the request.
    pub hedge_delay: Duration,
}

impl Fanout {
    /// For requests that a node forwards to the controller.
    pub const FORWARDED: Fanout = Fanout { initial: 1, hedge_delay: Duration::from_millis(500) };
    /// For requests that a node usually answers at once.
    pub const DIRECT: Fanout = Fanout { initial: 1, hedge_delay: Duration::from_millis(100) };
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

/// The deadline after `timeout`. A very long timeout is capped at ten years, so that the sum cannot overflow.
pub(crate) fn deadline_in(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(10 * 365 * 86_400))
}

pub(crate) fn millis(duration: Duration) -> u32 {
    duration.as_millis().try_into().unwrap_or(u32::MAX)
}

fn check_version(version: u64, min_version: u64) -> Result<(), Error> {
    let behind =
        || Error::refused(ErrorCode::NotController, "the nodes that answered have older metadata than the controller");
    if version < min_version { Err(behind()) } else { Ok(()) }
}

/// Waits until one of the addresses is resolved, or all have failed. The attempts to connect then report any failure.
async fn wait_for_dns(addresses: &[String], timeout: Duration) -> Result<(), Error> {
    let mut lookups: FuturesUnordered<_> = addresses.iter().map(|address| abreast_net::dns::resolve(address)).collect();
    let resolving = async { while let Some(Err(_)) = lookups.next().await {} };
    timeout_at(deadline_in(timeout), resolving).await.map_err(|_| {
        let message = format!("DNS gave no answer for {} in {} ms", addresses.join(","), timeout.as_millis());
        Error::new(ErrorKind::Unreachable, message)
    })
}

/// What the client has learned about the cluster from replies.
#[derive(Default)]
struct ClusterState {
    cluster: Option<ClusterId>,
    /// The newest metadata version that this client has seen, or has caused by a change. Older replies are rejected.
    version: u64,
    /// The nodes, in the order in which to try them.
    targets: Vec<Target>,
}

/// The state that a [`Client`](crate::Client) and everything made from it share: the connections, the list of nodes,
/// and the watched topics.
pub(crate) struct Cluster {
    pub connections: Arc<Connections>,
    /// For small requests, which are either answered at once or long-polled.
    pub streams: Streams,
    pub request_timeout: Duration,
    pub watchers: Watchers,
    seeds: Vec<Target>,
    state: Mutex<ClusterState>,
}

impl Cluster {
    pub async fn connect(
        connections: Arc<Connections>,
        seeds: Vec<String>,
        timeout: Duration,
        request_timeout: Duration,
    ) -> Result<Arc<Cluster>, Error> {
        let streams = Streams::new(connections.clone(), None);
        let bootstrap_list = seeds.join(",");
        wait_for_dns(&seeds, timeout.max(request_timeout)).await?;
        let seeds: Vec<Target> = seeds.into_iter().map(Target::bootstrap).collect();
        let state = Mutex::new(ClusterState { targets: seeds.clone(), ..ClusterState::default() });
        let cluster = Cluster { connections, streams, request_timeout, watchers: Watchers::default(), seeds, state };
        let request = GetMetadata { topics: Some(Vec::new()), min_version: 1, max_wait: millis(timeout.mul_f32(0.8)) };
        let attempts = cluster
            .try_nodes(&request, Fanout { initial: 8, ..Fanout::DIRECT }, |metadata| cluster.update_nodes(metadata));
        let timed_out = |_| Err(Error::new(ErrorKind::Unreachable, format!("no answer in {} ms", timeout.as_millis())));
        match timeout_at(deadline_in(timeout), attempts).await.unwrap_or_else(timed_out) {
            Ok(_) => Ok(Arc::new(cluster)),
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                let mut remedy = String::from("check the address, and list several nodes in case one is down");
                if cluster.connections.transport == Transport::Quic {
                    remedy += ". If UDP is blocked, or the port is forwarded, use the TCP transport, which on the command \
                         line is --transport tcp";
                }
                Err(Error::new(
                    error.kind(),
                    format!("no Abreast node answers at {bootstrap_list} ({}); {remedy}", error.message()),
                ))
            }
            Err(error) => Err(error),
        }
    }

    pub async fn close(&self) {
        self.connections.dialer.close().await;
    }

    pub fn version(&self) -> u64 {
        lock(&self.state).version
    }

    pub fn require_version(&self, version: u64) {
        let mut state = lock(&self.state);
        state.version = state.version.max(version);
    }

    /// Updates the list of nodes from a reply. Fails if the reply is from another cluster.
    pub fn update_nodes(&self, metadata: &Metadata) -> Result<(), Error> {
        let mut state = lock(&self.state);
        if *state.cluster.get_or_insert(metadata.cluster) != metadata.cluster {
            return Err(Error::new(ErrorKind::Unreachable, "the node at this address now belongs to another cluster"));
        }
        if metadata.version < state.version || metadata.nodes.is_empty() {
            return Ok(());
        }
        state.version = metadata.version;
        let mut nodes: Vec<_> = metadata.nodes.iter().collect();
        fastrand::shuffle(&mut nodes);
        nodes.sort_by_key(|node| node.fenced);
        let targets = nodes.iter().filter_map(|node| Target::shard_of(node, 0));
        let mut targets: Vec<Target> = targets.collect();
        let others: Vec<_> =
            self.seeds.iter().filter(|seed| targets.iter().all(|node| node.address != seed.address)).cloned().collect();
        targets.extend(others);
        // The first three nodes keep their order, so that their connections are used again.
        targets.sort_by_key(|target| state.targets.iter().take(3).position(|old| old == target).unwrap_or(3));
        state.targets = targets;
        Ok(())
    }

    /// Gets metadata from any node. The result is never older than what this client has already seen.
    pub async fn metadata(&self, topics: Option<Vec<String>>) -> Result<Metadata, Error> {
        let request = GetMetadata { topics, min_version: self.version(), max_wait: 1000 };
        let check = |metadata: &Metadata| {
            check_version(metadata.version, request.min_version).and_then(|()| self.update_nodes(metadata))
        };
        self.call(&request, Fanout::DIRECT, check).await
    }

    /// Requests a part of the metadata, and rejects replies that are older than what this client has already seen.
    pub async fn call_fresh<R: Request>(
        &self,
        request: &R,
        version_of: fn(&R::Reply) -> u64,
    ) -> Result<R::Reply, Error> {
        let min_version = self.version();
        self.call(request, Fanout::DIRECT, |reply| check_version(version_of(reply), min_version)).await
    }

    /// Sends a request, and retries it until the request timeout. The request must be safe to carry out more than once.
    /// `check` can reject a reply.
    pub async fn call<R: Request>(
        &self,
        request: &R,
        fanout: Fanout,
        check: impl Fn(&R::Reply) -> Result<(), Error>,
    ) -> Result<R::Reply, Error> {
        let deadline = deadline_in(self.request_timeout);
        let mut backoff = retry_backoff();
        let mut last_error =
            Error::new(ErrorKind::TimedOut, format!("no node answered in {} ms", self.request_timeout.as_millis()));
        while let Ok(outcome) = timeout_at(deadline, self.try_nodes(request, fanout, &check)).await {
            match outcome {
                Err(error) if error.is_retriable() && error.code() != Some(ErrorCode::RequestTimedOut) => {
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

    /// Sends the request to each node at most once, and returns the first reply that passes `check`.
    pub async fn try_nodes<R: Request>(
        &self,
        request: &R,
        fanout: Fanout,
        check: impl Fn(&R::Reply) -> Result<(), Error>,
    ) -> Result<R::Reply, Error> {
        let mut targets = lock(&self.state).targets.clone().into_iter();
        let call_node = |target: Target| async move {
            let caller = self.streams.get(&target).await;
            let is_too_old = caller.as_ref().is_ok_and(|caller| caller.version() < R::SINCE);
            let reply = async { caller?.call(request).await.map_err(from_net) }.await;
            (target, is_too_old, reply)
        };
        let mut in_flight: FuturesUnordered<_> = targets.by_ref().take(fanout.initial).map(call_node).collect();
        let mut next_hedge_at = Instant::now() + fanout.hedge_delay;
        let mut best_error = None;
        let mut unreachable = None;
        while !in_flight.is_empty() {
            tokio::select! {
                Some((target, is_too_old, reply)) = in_flight.next() => match reply.and_then(|reply| check(&reply).map(|()| reply)) {
                    Ok(reply) => {
                        lock(&self.state).targets.sort_by_key(|other| *other != target);
                        return Ok(reply);
                    }
                    // During a rolling upgrade, another node may be new enough for the request.
                    Err(error) if is_too_old => drop(best_error.get_or_insert(error)),
                    Err(error) if error.code().is_some_and(|code| code != ErrorCode::NotController) => return Err(error),
                    Err(error) if error.kind() == ErrorKind::Unreachable => drop(unreachable.get_or_insert(error)),
                    Err(error) => best_error = Some(error),
                },
                () = sleep_until(next_hedge_at), if targets.len() > 0 => {}
            }
            in_flight.extend(targets.next().map(call_node));
            next_hedge_at = Instant::now() + fanout.hedge_delay;
        }
        Err(best_error.or(unreachable).unwrap_or_else(|| Error::new(ErrorKind::Unreachable, "no node is known")))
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
