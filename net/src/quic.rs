//! QUIC endpoints, tuned for bulk data. Larger packets cost less CPU for each byte, so each connection uses the largest
//! packets that its path allows.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use abreast_record::NodeId;
use aws_lc_rs::hmac;
use quinn::{
    AckFrequencyConfig, Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig, Runtime, TransportConfig, VarInt,
};

use crate::congestion::{CubicThenBbr, PACKETS_PER_ACK};
use crate::socket::GatheringSocket;
use crate::tls::{self, ClientTls, Credentials};
use crate::{NetError, dns};

const MAX_LOOPBACK_PACKET: u16 = 65_000;
/// The most bytes that the kernel returns from one receive, as one packet or as several coalesced packets.
const MAX_DATAGRAM: u16 = 65_527;
/// The maximum packet size outside loopback. With segmentation offload, ten packets go to the kernel at once, and
/// together they must fit in 64 KiB.
pub const MAX_NETWORK_PACKET: u16 = 6_500;
/// A burst of packet loss can look like a smaller path MTU. Large packets are tried again after this interval.
const MTU_RETRY_INTERVAL: Duration = Duration::from_secs(1);
pub const SOCKET_BUFFER: usize = 4 << 20;
/// How many bytes of a stream may be unread before its sender has to wait.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 32 << 20;
/// The receive window of an incoming connection, until [`raise_receive_window`] raises it.
const UNTRUSTED_WINDOW: u32 = 64 << 10;
/// The receive window of an outgoing connection. It covers every stream's own window, so that streams that are not being
/// read, such as those of paused consumers, never block the others.
const DIALLED_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The maximum number of [`IncomingConnection`]s from one IP address. Only a quarter of them are accepted without
/// address validation, so that a sender with a spoofed address cannot use them all.
const MAX_INCOMING_PER_ADDRESS: usize = 256;
pub const MAX_STREAMS: u32 = 256;
/// UDP has no reset, so a dead peer is detected only when nothing arrives for this long. Code that must know sooner has
/// its own timer.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(2);

pub fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn transport(loopback: bool, window: u32) -> Arc<TransportConfig> {
    let max_packet = if loopback { MAX_LOOPBACK_PACKET } else { MAX_NETWORK_PACKET };
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(max_packet);
    if loopback {
        // Probe only the full size. A search needs a dozen probes, whose padding costs 10 ms of CPU for each
        // connection.
        discovery.minimum_change(max_packet / 2).interval(MTU_RETRY_INTERVAL);
    }
    discovery.black_hole_cooldown(MTU_RETRY_INTERVAL);
    let mut config = TransportConfig::default();
    if !loopback {
        // By default every second packet is acknowledged, and each acknowledgement wakes the sender.
        let mut acks = AckFrequencyConfig::default();
        acks.ack_eliciting_threshold((PACKETS_PER_ACK - 1).into());
        config.ack_frequency_config(Some(acks));
    }
    config
        .congestion_controller_factory(Arc::new(CubicThenBbr { has_rare_acks: !loopback, max_probe: max_packet }))
        .mtu_discovery_config(Some(discovery))
        .enable_segmentation_offload(!loopback)
        .initial_rtt(Duration::from_millis(if loopback { 10 } else { 50 }))
        .stream_receive_window(STREAM_WINDOW.into())
        .receive_window(window.into())
        .send_window(CONNECTION_WINDOW.into())
        .max_concurrent_bidi_streams(MAX_STREAMS.into())
        .max_concurrent_uni_streams(VarInt::from_u32(0))
        .datagram_receive_buffer_size(None)
        .keep_alive_interval(Some(KEEP_ALIVE_INTERVAL))
        .max_idle_timeout(IDLE_TIMEOUT.try_into().ok());
    Arc::new(config)
}

/// Binds a UDP socket. This needs no runtime, so a port that is in use is detected before anything else starts.
pub fn bind(address: SocketAddr) -> io::Result<std::net::UdpSocket> {
    let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::DGRAM, None)?;
    // The kernel silently caps both sizes at its own limits.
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
    config.max_udp_payload_size(MAX_DATAGRAM).map_err(io::Error::other)?;
    let runtime = Arc::new(quinn::TokioRuntime);
    Endpoint::new_with_abstract_socket(
        config,
        server,
        Arc::new(GatheringSocket::new(runtime.wrap_udp_socket(socket)?)),
        runtime,
    )
}

/// Accepts QUIC connections on one socket, and limits them in total and for each IP address.
///
/// Call [`accept`](Self::accept), then [`IncomingConnection::handshake`], and then [`raise_receive_window`] once the other side is
/// trusted.
pub struct Listener {
    pub endpoint: Endpoint,
    config: quinn::ServerConfig,
    credentials: Credentials,
    max_connections: usize,
    /// For each IP address, a reference count of its [`IncomingConnection`]s. Each of those holds one strong reference.
    incoming_by_address: Mutex<HashMap<IpAddr, Weak<()>>>,
}

/// A new connection. It counts against the limit of its IP address until this value is dropped.
pub struct IncomingConnection {
    connecting: quinn::Connecting,
    _slot: Arc<()>,
}

impl IncomingConnection {
    /// Completes the TLS handshake. The connection has a small receive window until [`raise_receive_window`] is called.
    pub async fn handshake(&mut self) -> Option<Connection> {
        tokio::time::timeout(HANDSHAKE_TIMEOUT, &mut self.connecting).await.ok()?.ok()
    }
}

/// Raises the connection's receive window, so that the other side can send at full speed.
pub fn raise_receive_window(connection: &Connection) {
    connection.set_receive_window(CONNECTION_WINDOW.into());
}

impl Listener {
    pub fn new(socket: std::net::UdpSocket, credentials: &Credentials, max_connections: usize) -> io::Result<Listener> {
        let mut config = quinn::ServerConfig::with_crypto(credentials.for_quic());
        config.max_incoming(1024).incoming_buffer_size(64 << 10);
        // The stateless reset key stays the same across restarts, so a restarted node can reset the connections of its
        // previous process. Their other ends would otherwise wait for the idle timeout.
        let key = hmac::sign(&credentials.secret, format!("stateless reset {}", socket.local_addr()?).as_bytes());
        let mut endpoint_config = EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, key.as_ref())));
        endpoint_config
            .cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(8)))
            .min_reset_interval(Duration::ZERO);
        let endpoint = endpoint(socket, endpoint_config, Some(config.clone()))?;
        Ok(Listener {
            endpoint,
            config,
            credentials: credentials.clone(),
            max_connections,
            incoming_by_address: Mutex::default(),
        })
    }

    fn reserve_slot(&self, address: IpAddr) -> Arc<()> {
        let mut incoming_by_address = self.incoming_by_address.lock().unwrap_or_else(PoisonError::into_inner);
        if incoming_by_address.len() >= 2 * self.max_connections {
            incoming_by_address.retain(|_, count| count.strong_count() > 0);
        }
        let entry = incoming_by_address.entry(address).or_default();
        let slot = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&slot);
        slot
    }

    /// Waits for a connection that is within the limits. Returns `None` once the endpoint is closed.
    pub async fn accept(&self) -> Option<IncomingConnection> {
        loop {
            let incoming = self.endpoint.accept().await?;
            let slot = self.reserve_slot(incoming.remote_address().ip());
            let open = self.endpoint.open_connections();
            let from_address = Arc::strong_count(&slot);
            if open >= self.max_connections || from_address > MAX_INCOMING_PER_ADDRESS {
                incoming.refuse();
                continue;
            }
            // Near either limit, a client must first prove with a QUIC retry that it owns its address.
            let is_near_limit = open >= self.max_connections / 2 || from_address > MAX_INCOMING_PER_ADDRESS / 4;
            if is_near_limit && !incoming.remote_address_validated() {
                let _ = incoming.retry();
                continue;
            }
            let mut config = self.config.clone();
            config.crypto = self.credentials.for_quic();
            config.transport_config(transport(is_loopback(incoming.remote_address()), UNTRUSTED_WINDOW));
            if let Ok(connecting) = incoming.accept_with(Arc::new(config)) {
                return Some(IncomingConnection { connecting, _slot: slot });
            }
        }
    }
}

/// An endpoint for outgoing connections to addresses of the same IP version as `remote`.
pub(crate) fn dialling_endpoint(remote: SocketAddr) -> io::Result<Endpoint> {
    endpoint(bind(unspecified_address_for(remote))?, EndpointConfig::default(), None)
}

/// If `node` is given, the server's certificate must be that node's.
pub(crate) async fn connect(
    endpoint: &Endpoint,
    trust: &ClientTls,
    remote: SocketAddr,
    node: Option<NodeId>,
) -> Result<Connection, NetError> {
    let mut config = quinn::ClientConfig::new(trust.for_quic());
    config.transport_config(transport(is_loopback(remote), DIALLED_WINDOW));
    let connecting = endpoint.connect_with(config, remote, &tls::server_name(node)).map_err(NetError::lost)?;
    tokio::select! {
        connected = connecting => Ok(connected?),
        () = port_closed(remote) => Err(NetError::lost(format!("nothing listens on UDP {remote}"))),
    }
}

fn unspecified_address_for(remote: SocketAddr) -> SocketAddr {
    if remote.is_ipv6() { (Ipv6Addr::UNSPECIFIED, 0).into() } else { (Ipv4Addr::UNSPECIFIED, 0).into() }
}

/// Resolves if nothing listens at any of the addresses of `HOST:PORT`. Never resolves if that cannot be determined.
pub async fn until_port_closed(address: &str) {
    let remotes = dns::resolve(address).await.unwrap_or_default();
    if futures_util::future::join_all(remotes.into_iter().map(port_closed)).await.is_empty() {
        std::future::pending().await
    }
}

/// Resolves if the host reports by ICMP that nothing listens on the port. Only a connected socket receives that error,
/// and QUIC's socket is not connected, so this uses a socket of its own.
async fn port_closed(remote: SocketAddr) {
    let probe = async {
        let socket = tokio::net::UdpSocket::bind(unspecified_address_for(remote)).await?;
        socket.connect(remote).await?;
        socket.send(&[0]).await?;
        socket.ready(tokio::io::Interest::ERROR).await?;
        socket.take_error()?.map_or(Ok(()), Err)
    };
    if !probe.await.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
        std::future::pending().await
    }
}
