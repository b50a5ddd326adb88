//! What all of a node's threads share. Nothing here is locked on the path of a record.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use abreast_config::NodeConfig;
use abreast_net::Dialer;
use abreast_net::hello::NodeIdentity;
use abreast_net::tls::Credentials;
use abreast_record::{ClusterId, NodeEpoch};
use arc_swap::{ArcSwap, ArcSwapOption};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use super::ClientListener;
use crate::access::{Authorizer, ConnectionPermit, Logins, Meters};
use crate::metrics::Metrics;
use crate::replica::{RecoveryProgress, Throttles};

/// A new connection to one of the node's TCP ports, of which no byte has been read.
pub struct TcpArrival {
    pub stream: TcpStream,
    pub client: SocketAddr,
    pub listener: Arc<ClientListener>,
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
    /// The id in the node's data directory. It differs from `cluster.id` if that is a name.
    pub cluster: ClusterId,
    pub credentials: Credentials,
    /// The CA, and this node's certificate and key, in PEM. With them the mirror is a client of this cluster.
    pub own_pem: ArcSwap<[Vec<u8>; 3]>,
    /// On the node that oversees the mirror, the latest report and its time.
    pub mirror_report: ArcSwapOption<(std::time::Instant, super::MirrorReport)>,
    /// When the certificate in use expires, in Unix seconds.
    pub certificate_expiry: AtomicU64,
    /// In the order of the configuration's listeners, so the main one is first.
    pub listeners: Vec<Arc<ClientListener>>,
    pub http_listener: Arc<ClientListener>,
    pub authorizer: Authorizer,
    pub logins: Logins,
    pub meters: Meters,
    pub metrics: Arc<Metrics>,
    pub throttles: Arc<Throttles>,
    pub recovery: RecoveryProgress,
    pub is_stopping: AtomicBool,
}

impl NodeShared {
    pub fn new(config: NodeConfig, cluster: ClusterId, credentials: Credentials, shards: usize) -> Arc<NodeShared> {
        let metrics = Arc::<Metrics>::default();
        Arc::new(NodeShared {
            cluster,
            credentials,
            own_pem: ArcSwap::default(),
            mirror_report: ArcSwapOption::default(),
            certificate_expiry: AtomicU64::new(0),
            authorizer: Authorizer::new(&config.node, metrics.clone()),
            listeners: config.listeners.iter().cloned().map(ClientListener::new).collect(),
            http_listener: ClientListener::new(config.http_listener()),
            logins: Logins::new(metrics.clone()),
            meters: Meters::default(),
            metrics,
            throttles: Arc::default(),
            recovery: RecoveryProgress::new(shards),
            is_stopping: AtomicBool::new(false),
            config,
        })
    }

    /// How this node introduces itself to other nodes. Only replication links need the epoch, and they fill it in.
    pub fn identity(&self) -> NodeIdentity {
        NodeIdentity { cluster: self.cluster, node: self.config.node.node_id, epoch: NodeEpoch(0) }
    }

    /// A new dialer that connects to other nodes with this node's certificate. It belongs to the thread that first uses it.
    pub fn dialer(&self) -> Dialer {
        Dialer::new(self.credentials.trust.clone())
    }
}
