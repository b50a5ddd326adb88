//! QUIC endpoints, tuned for bulk data. Packet size decides the cost per byte, so each connection gets the largest
//! that its path may take.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use abreast_record::NodeId;
use aws_lc_rs::hmac;
use quinn::{Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig, Runtime, TransportConfig, VarInt};

use crate::NetError;
use crate::socket::Compact;
use crate::tls::{self, Credentials, Trust};

const LOOPBACK_PACKET: u16 = 65_000;
/// The most that the kernel hands over at once, whether as one packet or as several joined.
const LARGEST_DATAGRAM: u16 = 65_527;
/// With segmentation offload, ten packets go to the kernel at once, and together they must fit in 64 KiB.
pub const NETWORK_PACKET: u16 = 6_500;
/// After a burst of loss that looked like a smaller path, large packets are tried again this soon.
const RETRY_LARGE: Duration = Duration::from_secs(1);
pub const SOCKET_BUFFER: usize = 4 << 20;
/// How much of a stream may be unread before its sender has to wait.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 32 << 20;
/// Until a caller is known to be welcome.
const STRANGER_WINDOW: u32 = 64 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Arrivals from one address. Only a quarter may come without proof that the address is theirs, which keeps a forger
/// from using them up.
const MAX_ARRIVALS: usize = 256;
pub const MAX_STREAMS: u32 = 256;
/// UDP has no reset, so a dead peer is noticed by its silence. Callers that must know sooner keep their own timers.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEP_ALIVE: Duration = Duration::from_secs(2);

pub fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn transport(loopback: bool, window: u32) -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    if loopback {
        // One probe of the full size. A search takes a dozen, whose padding costs 10 ms of CPU for each connection.
        discovery.upper_bound(LOOPBACK_PACKET).minimum_change(LOOPBACK_PACKET / 2).interval(RETRY_LARGE);
    } else {
        discovery.upper_bound(NETWORK_PACKET);
    }
    discovery.black_hole_cooldown(RETRY_LARGE);
    let mut config = TransportConfig::default();
    config
        .mtu_discovery_config(Some(discovery))
        .enable_segmentation_offload(!loopback)
        .initial_rtt(Duration::from_millis(if loopback { 10 } else { 50 }))
        .stream_receive_window(STREAM_WINDOW.into())
        .receive_window(window.into())
        .send_window(CONNECTION_WINDOW.into())
        .max_concurrent_bidi_streams(MAX_STREAMS.into())
        .max_concurrent_uni_streams(VarInt::from_u32(0))
        .datagram_receive_buffer_size(None)
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_idle_timeout(IDLE_TIMEOUT.try_into().ok());
    Arc::new(config)
}

/// Needs no runtime, so that a port in use is found before anything else starts.
pub fn bind(address: SocketAddr) -> io::Result<std::net::UdpSocket> {
    let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::DGRAM, None)?;
    // The kernel silently caps both at its own limits.
    socket.set_recv_buffer_size(SOCKET_BUFFER)?;
    socket.set_send_buffer_size(SOCKET_BUFFER)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

fn endpoint(
    socket: std::net::UdpSocket,
    mut config: EndpointConfig,
    server: Option<quinn::ServerConfig>,
) -> io::Result<Endpoint> {
    config.max_udp_payload_size(LARGEST_DATAGRAM).map_err(io::Error::other)?;
    let runtime = Arc::new(quinn::TokioRuntime);
    Endpoint::new_with_abstract_socket(config, server, Arc::new(Compact(runtime.wrap_udp_socket(socket)?)), runtime)
}

pub struct Listener {
    pub endpoint: Endpoint,
    config: quinn::ServerConfig,
    credentials: Credentials,
    max_connections: usize,
    /// Each [`Arrival`] holds one count of its address's.
    arrivals: Mutex<HashMap<IpAddr, Weak<()>>>,
}

/// A caller that counts against its address's limit until this is dropped.
pub struct Arrival {
    connecting: quinn::Connecting,
    _counted: Arc<()>,
}

impl Arrival {
    /// The connection takes little until it is [welcomed](welcome).
    pub async fn handshake(&mut self) -> Option<Connection> {
        tokio::time::timeout(HANDSHAKE_TIMEOUT, &mut self.connecting).await.ok()?.ok()
    }
}

/// Lets a caller send at full speed.
pub fn welcome(connection: &Connection) {
    connection.set_receive_window(CONNECTION_WINDOW.into());
}

impl Listener {
    pub fn new(socket: std::net::UdpSocket, credentials: &Credentials, max_connections: usize) -> io::Result<Listener> {
        let mut config = quinn::ServerConfig::with_crypto(credentials.for_quic());
        config.max_incoming(1024).incoming_buffer_size(64 << 10);
        // With a key that outlives the process, a restarted node can reset its predecessor's connections, whose other
        // ends would otherwise wait out the idle timeout.
        let key = hmac::sign(&credentials.secret, format!("stateless reset {}", socket.local_addr()?).as_bytes());
        let mut resetting = EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, key.as_ref())));
        resetting
            .cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(8)))
            .min_reset_interval(Duration::ZERO);
        let endpoint = endpoint(socket, resetting, Some(config.clone()))?;
        Ok(Listener { endpoint, config, credentials: credentials.clone(), max_connections, arrivals: Mutex::default() })
    }

    fn count(&self, address: IpAddr) -> Arc<()> {
        let mut arrivals = self.arrivals.lock().unwrap_or_else(PoisonError::into_inner);
        if arrivals.len() >= 2 * self.max_connections {
            arrivals.retain(|_, count| count.strong_count() > 0);
        }
        let known = arrivals.entry(address).or_default();
        let counted = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&counted);
        counted
    }

    /// `None` once the endpoint is closed.
    pub async fn accept(&self) -> Option<Arrival> {
        loop {
            let incoming = self.endpoint.accept().await?;
            let counted = self.count(incoming.remote_address().ip());
            let (open, from_there) = (self.endpoint.open_connections(), Arc::strong_count(&counted));
            if open >= self.max_connections || from_there > MAX_ARRIVALS {
                incoming.refuse();
                continue;
            }
            // Once places run short, one goes only to a client that has shown that its address is its own.
            let is_short = open >= self.max_connections / 2 || from_there > MAX_ARRIVALS / 4;
            if is_short && !incoming.remote_address_validated() {
                let _ = incoming.retry();
                continue;
            }
            let mut config = self.config.clone();
            config.crypto = self.credentials.for_quic();
            config.transport_config(transport(is_loopback(incoming.remote_address()), STRANGER_WINDOW));
            if let Ok(connecting) = incoming.accept_with(Arc::new(config)) {
                return Some(Arrival { connecting, _counted: counted });
            }
        }
    }
}

/// Makes outgoing connections.
#[derive(Clone)]
pub struct Dialer {
    trust: Trust,
    /// One for each address family, made when first needed.
    endpoints: Arc<[tokio::sync::OnceCell<Endpoint>; 2]>,
}

impl Dialer {
    pub fn new(trust: Trust) -> Dialer {
        Dialer { trust, endpoints: Arc::default() }
    }

    /// Connects to `HOST:PORT`, trying all of the host's addresses at once. With `node` given, only that node will do.
    pub async fn connect(&self, address: &str, node: Option<NodeId>) -> Result<Connection, NetError> {
        let found =
            tokio::net::lookup_host(address).await.map_err(|error| NetError::lost(format!("{address}: {error}")))?;
        let attempts: Vec<_> = found.take(8).map(|remote| Box::pin(self.connect_to(remote, node))).collect();
        if attempts.is_empty() {
            return Err(NetError::lost(format!("{address} has no IP address")));
        }
        let mut attempts: futures_util::stream::FuturesUnordered<_> = attempts.into_iter().collect();
        loop {
            match futures_util::StreamExt::next(&mut attempts).await {
                Some(Err(NetError::Lost(_))) if !attempts.is_empty() => {}
                outcome => return outcome.expect("the last attempt's outcome is returned"),
            }
        }
    }

    async fn connect_to(&self, remote: SocketAddr, node: Option<NodeId>) -> Result<Connection, NetError> {
        if !self.trust.verifies && !is_loopback(remote) {
            return Err(NetError::Untrusted(format!(
                "{remote} is not a loopback address, so it takes the cluster's CA certificate"
            )));
        }
        let made = self.endpoints[usize::from(remote.is_ipv6())]
            .get_or_try_init(async || endpoint(bind(any_port_towards(remote))?, EndpointConfig::default(), None));
        let endpoint = made.await.map_err(NetError::lost)?;
        let mut config = quinn::ClientConfig::new(self.trust.for_quic());
        config.transport_config(transport(is_loopback(remote), CONNECTION_WINDOW));
        let name = node.map_or(tls::ANY_NODE.to_owned(), tls::node_name);
        let connecting = endpoint.connect_with(config, remote, &name).map_err(NetError::lost)?;
        tokio::select! {
            connected = connecting => Ok(connected?),
            () = port_closed(remote) => Err(NetError::lost(format!("nothing listens on UDP {remote}"))),
        }
    }

    /// Closes every connection, and gives the goodbyes a moment to leave.
    pub async fn close(&self) {
        for endpoint in self.endpoints.iter().filter_map(tokio::sync::OnceCell::get) {
            endpoint.close(VarInt::from_u32(0), b"");
            let _ = tokio::time::timeout(Duration::from_millis(5), endpoint.wait_idle()).await;
        }
    }
}

fn any_port_towards(remote: SocketAddr) -> SocketAddr {
    if remote.is_ipv6() { (Ipv6Addr::UNSPECIFIED, 0).into() } else { (Ipv4Addr::UNSPECIFIED, 0).into() }
}

/// Ends if nothing listens at any of the addresses of `HOST:PORT`, and never if that cannot be told.
pub async fn until_closed(address: &str) {
    let remotes: Vec<_> = tokio::net::lookup_host(address).await.into_iter().flatten().take(8).collect();
    if futures_util::future::join_all(remotes.into_iter().map(port_closed)).await.is_empty() {
        std::future::pending().await
    }
}

/// Ends if the host says that nothing listens on the port. Only a connected socket hears that, which QUIC's is not.
async fn port_closed(remote: SocketAddr) {
    let probe = async {
        let socket = tokio::net::UdpSocket::bind(any_port_towards(remote)).await?;
        socket.connect(remote).await?;
        socket.send(&[0]).await?;
        socket.ready(tokio::io::Interest::ERROR).await?;
        socket.take_error()?.map_or(Ok(()), Err)
    };
    if !probe.await.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
        std::future::pending().await
    }
}
