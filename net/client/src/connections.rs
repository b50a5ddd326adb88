//! Opens connections to shards, and logs them in.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use abreast_net::hello::{self, Purpose};
use abreast_net::scram::Password;
use abreast_net::transport::{Connection, Transport};
use abreast_net::{Dialer, NetError};
use abreast_record::NodeId;
use futures_util::future::FusedFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::timeout;

use crate::streams::{Slots, Target, lock};

/// How long a node's advertised address has for itself, before the bootstrap addresses are tried too.
const FORWARDING_DELAY: Duration = Duration::from_millis(300);

/// The client's connections: one for each shard on QUIC, and one for each stream on TCP. If there is a password, each
/// connection logs in when it is opened.
///
/// A bootstrap address may be a forwarded TCP port, from which the advertised addresses cannot be reached. So on TCP, a
/// node whose advertised address fails is also looked for behind the bootstrap addresses.
pub(crate) struct Connections {
    pub dialer: Dialer,
    pub transport: Transport,
    pub client_id: String,
    password: Option<Arc<Password>>,
    slots: Slots<quinn::Connection>,
    /// Each bootstrap address, with the node that last answered there on TCP.
    bootstrap: Mutex<BTreeMap<String, Option<NodeId>>>,
    /// Whether any node has answered on TCP at its advertised address.
    has_reached_advertised: AtomicBool,
}

impl Connections {
    pub fn new(
        dialer: Dialer,
        transport: Transport,
        client_id: String,
        password: Option<Arc<Password>>,
        bootstrap: &[String],
    ) -> Arc<Connections> {
        Arc::new(Connections {
            dialer,
            transport,
            client_id,
            password,
            slots: Slots::new(),
            bootstrap: Mutex::new(bootstrap.iter().map(|address| (address.clone(), None)).collect()),
            has_reached_advertised: AtomicBool::new(false),
        })
    }

    pub async fn open_stream(&self, target: &Target) -> Result<hello::Stream, NetError> {
        match (self.transport, target.node) {
            (Transport::Tcp, Some(node)) => self.open_tcp_to_node(node, target).await,
            (Transport::Tcp, None) => Ok(self.open_tcp(&target.node_address, target.shard).await?.0),
            _ => self.open_quic(target).await,
        }
    }

    async fn open_quic(&self, target: &Target) -> Result<hello::Stream, NetError> {
        let slot = self.slots.get(target);
        let mut slot = slot.lock().await;
        // The connection goes back into the slot only if the node answers the hello.
        let connection = match slot.take().filter(|connection| connection.close_reason().is_none()) {
            Some(connection) => connection,
            None => self.log_in(self.dialer.connect(&target.address, None).await?).await?,
        };
        let (stream, _) = hello::open(&connection, Purpose::Requests, None).await?;
        *slot = Some(connection);
        Ok(stream)
    }

    /// Returns the stream, and the node that has answered.
    async fn open_tcp(&self, address: &str, shard: u16) -> Result<(hello::Stream, NodeId), NetError> {
        let connection = self.log_in(self.dialer.connect_tcp(address, shard, None).await?).await?;
        let (stream, reply) = hello::open(&connection, Purpose::Requests, None).await?;
        if let Some(node) = lock(&self.bootstrap).get_mut(address) {
            *node = Some(reply.node);
        }
        Ok((stream, reply.node))
    }

    async fn open_tcp_to_node(&self, node: NodeId, target: &Target) -> Result<hello::Stream, NetError> {
        let mut advertised = pin!(async {
            let (stream, answered) = self.open_tcp(&target.node_address, target.shard).await?;
            if answered != node {
                return Err(NetError::lost(format!(
                    "node {answered} answers at {}, not node {node}",
                    target.node_address
                )));
            }
            self.has_reached_advertised.store(true, Ordering::Relaxed);
            Ok(stream)
        });
        let mut forwarded = pin!(self.open_through_bootstrap(node, target).fuse());
        let outcome = match timeout(FORWARDING_DELAY, &mut advertised).await {
            Ok(outcome) => outcome,
            Err(_) => tokio::select! {
                outcome = advertised => outcome,
                Some(stream) = &mut forwarded => Ok(stream),
            },
        };
        match outcome {
            Err(error @ (NetError::Lost(_) | NetError::Untrusted(_))) => {
                let stream = if forwarded.is_terminated() { None } else { forwarded.await };
                stream.ok_or_else(|| self.explain(error, target))
            }
            outcome => outcome,
        }
    }

    /// Tries the bootstrap addresses, except those that are known to lead to another node.
    async fn open_through_bootstrap(&self, node: NodeId, target: &Target) -> Option<hello::Stream> {
        let mut addresses = lock(&self.bootstrap).clone();
        addresses.retain(|address, known| *address != *target.node_address && known.is_none_or(|known| known == node));
        let mut attempts: FuturesUnordered<_> =
            addresses.keys().map(|address| self.open_tcp(address, target.shard)).collect();
        while let Some(attempt) = attempts.next().await {
            if let Some((stream, _)) = attempt.ok().filter(|(_, answered)| *answered == node) {
                return Some(stream);
            }
        }
        None
    }

    /// If no advertised address has ever answered, the likely cause is a forwarded port. This adds the remedy for that.
    fn explain(&self, mut error: NetError, target: &Target) -> NetError {
        if let (NetError::Lost(cause) | NetError::Untrusted(cause), Some(node)) = (&mut error, target.node)
            && !self.has_reached_advertised.load(Ordering::Relaxed)
        {
            *cause += &format!(
                "; node {node} advertises {}, and no bootstrap address leads to it. If you use a forwarded port, \
                 forward one to each node, and list them all as bootstrap addresses",
                target.node_address
            );
        }
        error
    }

    async fn log_in<C: Connection>(&self, connection: C) -> Result<C, NetError> {
        if let Some(password) = &self.password {
            hello::log_in(&connection, password).await?;
        }
        Ok(connection)
    }

    pub fn no_answer_from(&self, target: &Target) -> NetError {
        match self.transport {
            Transport::Tcp => {
                self.explain(NetError::lost(format!("no answer from TCP {}", target.node_address)), target)
            }
            _ => NetError::lost(format!("no answer from UDP {}", target.address)),
        }
    }
}
