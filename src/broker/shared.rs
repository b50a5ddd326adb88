//! What all of a node's threads share. Nothing here is locked on the path of a record.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use abreast_config::NodeConfig;
use abreast_net::Dialer;
use abreast_net::hello::NodeIdentity;
use abreast_net::tls::Credentials;
use abreast_record::NodeEpoch;
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::access::{Authorizer, ConnectionPermit, Principal};
use crate::metrics::Metrics;
use crate::replica::{RecoveryProgress, Throttles};

/// A new connection to the node's TCP port, of which no byte has been read.
pub struct TcpArrival {
    pub stream: TcpStream,
    pub client: SocketAddr,
    pub admission: Admission,
}

/// A TCP connection's place within the node's limits, in total and for its address.
pub struct Admission {
    pub slot: OwnedSemaphorePermit,
    pub permit: ConnectionPermit,
    /// Set if the connection is over a limit for clients, and has one of the spare places. It may then stay only if it
    /// comes from another node.
    pub over_limit: Option<String>,
}

/// The settings, credentials, limits and counters of one node. There is one for the whole process.
pub struct NodeShared {
    pub config: NodeConfig,
    pub credentials: Credentials,
    /// When the certificate in use expires, in Unix seconds.
    pub certificate_expiry: AtomicU64,
    pub authorizer: Authorizer,
    pub metrics: Arc<Metrics>,
    pub throttles: Arc<Throttles>,
    pub recovery: RecoveryProgress,
    pub is_stopping: AtomicBool,
}

impl NodeShared {
    pub fn new(config: NodeConfig, credentials: Credentials, shards: usize) -> Arc<NodeShared> {
        let metrics = Arc::<Metrics>::default();
        Arc::new(NodeShared {
            credentials,
            certificate_expiry: AtomicU64::new(0),
            authorizer: Authorizer::new(&config.node, metrics.clone()),
            metrics,
            throttles: Arc::default(),
            recovery: RecoveryProgress::new(shards),
            is_stopping: AtomicBool::new(false),
            config,
        })
    }

    /// How this node introduces itself to other nodes. Only replication links need the epoch, and they fill it in.
    pub fn identity(&self) -> NodeIdentity {
        NodeIdentity { cluster: self.config.node.cluster_id, node: self.config.node.node_id, epoch: NodeEpoch(0) }
    }

    /// A new dialer that connects to other nodes with this node's certificate. It belongs to the thread that first uses it.
    pub fn dialer(&self) -> Dialer {
        Dialer::new(self.credentials.trust.clone())
    }

    /// Does the TLS handshake with a TCP client, and finds out who the client is from its certificate.
    pub async fn accept_tls(
        &self,
        stream: TcpStream,
        address: IpAddr,
        deadline: Instant,
    ) -> io::Result<(TlsStream<TcpStream>, Principal)> {
        let handshake = TlsAcceptor::from(self.credentials.for_tcp()).accept(stream);
        let stream = timeout_at(deadline, handshake).await.unwrap_or_else(|late| Err(late.into()));
        let stream = stream.inspect_err(|_| self.metrics.refused_connections.inc())?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let principal = Principal::new(address, certificate.map(|certificate| &**certificate));
        Ok((stream, principal))
    }
}
