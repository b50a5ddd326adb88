//! What all of a node's threads share. Nothing here is locked on the path of a record.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use abreast_config::NodeConfig;
use abreast_net::hello::Claim;
use abreast_net::tls::Credentials;
use abreast_record::NodeEpoch;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::access::{Guard, Visitor};
use crate::replica::{Counter, Meters, Readings, Throttles};

pub(crate) struct Commons {
    pub config: NodeConfig,
    pub credentials: Credentials,
    /// When the certificate in use expires, in Unix seconds.
    pub certificate_expiry: AtomicU64,
    pub guard: Guard,
    /// One for each shard.
    pub(super) meters: Vec<Arc<Meters>>,
    pub(super) throttles: Arc<Throttles>,
    pub life: Life,
}

/// How far start-up and shutdown have got.
#[derive(Default)]
pub(crate) struct Life {
    pub logs_found: Counter,
    pub logs_recovered: Counter,
    pub(super) shards_recovering: AtomicUsize,
    pub(super) is_stopping: AtomicBool,
}

impl Life {
    pub fn is_recovering(&self) -> bool {
        self.shards_recovering.load(Relaxed) > 0
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }
}

impl Commons {
    pub(super) fn new(config: NodeConfig, credentials: Credentials, shards: usize) -> Arc<Commons> {
        Arc::new(Commons {
            credentials,
            certificate_expiry: AtomicU64::new(0),
            guard: Guard::new(&config.node),
            meters: (0..shards).map(|_| Arc::default()).collect(),
            throttles: Arc::default(),
            life: Life { shards_recovering: AtomicUsize::new(shards), ..Life::default() },
            config,
        })
    }

    /// Without the epoch, which only replication needs.
    pub(super) fn claim(&self) -> Claim {
        Claim { cluster: self.config.node.cluster_id, node: self.config.node.node_id, epoch: NodeEpoch(0) }
    }

    /// Does the TLS handshake of a TCP client.
    pub async fn secure(
        &self,
        stream: TcpStream,
        address: IpAddr,
        deadline: Instant,
    ) -> io::Result<(TlsStream<TcpStream>, Visitor)> {
        let handshake = TlsAcceptor::from(self.credentials.for_tcp()).accept(stream);
        let stream = timeout_at(deadline, handshake).await.unwrap_or_else(|late| Err(late.into()));
        let stream = stream.inspect_err(|_| self.guard.refused_connections.add(1))?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let visitor = Visitor::new(address, certificate.map(|certificate| &**certificate));
        Ok((stream, visitor))
    }

    pub fn readings(&self) -> Readings {
        Readings::of(self.meters.iter().map(|meters| &**meters))
    }
}
