//! Opening connections to nodes, over QUIC or TCP.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use abreast_record::NodeId;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use quinn::{Endpoint, VarInt};
use tokio::sync::OnceCell;

use crate::tcp::{TcpConnection, WeakConnection};
use crate::tls::ClientTls;
use crate::{NetError, dns, quic};

/// Opens outgoing connections. Clones share their UDP sockets, and are closed together.
#[derive(Clone)]
pub struct Dialer {
    trust: ClientTls,
    /// One endpoint for IPv4 and one for IPv6, each created when first needed.
    endpoints: Arc<[OnceCell<Endpoint>; 2]>,
    /// `None` once the dialer is closed.
    tcp_connections: Arc<Mutex<Option<Vec<WeakConnection>>>>,
}

impl Dialer {
    pub fn new(trust: ClientTls) -> Dialer {
        Dialer { trust, endpoints: Arc::default(), tcp_connections: Arc::new(Mutex::new(Some(Vec::new()))) }
    }

    /// Connects over QUIC to `HOST:PORT`. If `node` is given, the server's certificate must be that node's.
    pub async fn connect(&self, address: &str, node: Option<NodeId>) -> Result<quinn::Connection, NetError> {
        let connect = |remote: SocketAddr| async move {
            let slot = &self.endpoints[usize::from(remote.is_ipv6())];
            let endpoint = slot.get_or_try_init(async || quic::dialling_endpoint(remote)).await?;
            quic::connect(endpoint, &self.trust, remote, node).await
        };
        self.try_all_addresses(address, connect).await
    }

    /// Like [`connect`](Self::connect), over TCP. `address` is that of the node's first shard, whichever `shard` is.
    pub async fn connect_tcp(
        &self,
        address: &str,
        shard: u16,
        node: Option<NodeId>,
    ) -> Result<TcpConnection, NetError> {
        let connect = |remote| TcpConnection::connect(&self.trust, remote, shard, node);
        let connection = self.try_all_addresses(address, connect).await?;
        let mut all = self.tcp_connections.lock().unwrap_or_else(PoisonError::into_inner);
        let all = all.as_mut().ok_or_else(|| NetError::lost("the connections have been closed"))?;
        if all.len() == all.capacity() {
            all.retain(WeakConnection::is_open);
        }
        all.push(connection.downgrade());
        Ok(connection)
    }

    /// Tries all of the host's addresses at once.
    async fn try_all_addresses<T, F: Future<Output = Result<T, NetError>>>(
        &self,
        address: &str,
        connect: impl Fn(SocketAddr) -> F,
    ) -> Result<T, NetError> {
        let remotes = dns::resolve(address).await?;
        if let Some(remote) = remotes.iter().find(|&&remote| !self.trust.verifies_server && !quic::is_loopback(remote))
        {
            return Err(NetError::Untrusted(format!(
                "{remote} is not a loopback address, so connecting to it needs the cluster's CA certificate"
            )));
        }
        let mut attempts: FuturesUnordered<F> = remotes.into_iter().map(connect).collect();
        loop {
            match attempts.next().await {
                Some(Err(NetError::Lost(_))) if !attempts.is_empty() => {}
                outcome => return outcome.expect("the last attempt's outcome is returned"),
            }
        }
    }

    /// Closes every connection, and waits briefly so that QUIC's close frames are sent.
    pub async fn close(&self) {
        let tcp_connections = self.tcp_connections.lock().unwrap_or_else(PoisonError::into_inner).take();
        tcp_connections.iter().flatten().for_each(WeakConnection::close);
        for endpoint in self.endpoints.iter().filter_map(OnceCell::get) {
            endpoint.close(VarInt::from_u32(0), b"");
            let _ = tokio::time::timeout(Duration::from_millis(5), endpoint.wait_idle()).await;
        }
    }
}
