//! Binding a node's ports. This happens before any of the node's threads start.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};

use abreast_config::{Address, Listener, NodeConfig, NodeSettings};
use abreast_net::quic;
use anyhow::{Context, anyhow, ensure};

/// All the sockets that a node listens on, bound but not yet served.
pub(super) struct Sockets {
    pub shards: Vec<UdpSocket>,
    /// The address at which clients and other nodes reach each shard.
    pub advertised: Vec<String>,
    pub controller: Option<UdpSocket>,
    /// One for each of the node's listeners, in their order.
    pub listeners: Vec<TcpListener>,
    pub http: TcpListener,
}

impl Sockets {
    pub fn bind(config: &NodeConfig) -> anyhow::Result<Sockets> {
        let settings = &config.node;
        let addresses = config.listeners.iter().map(|listener| resolve_listener(settings, listener, "listeners"));
        let addresses: Vec<_> = addresses.collect::<Result<_, _>>()?;
        let main = addresses[0];
        let http = resolve_listener(settings, &config.http_listener(), "http.listener")?;
        let public = settings.public_address();
        ensure!(
            !main.ip().is_unspecified() || settings.advertised.is_some() || !public.is_unspecified(),
            "listeners is {}, which nobody can connect to; set advertised.listeners",
            settings.listener(),
        );
        let bind_udp =
            |address, setting| quic::bind(address).map_err(|error| bind_error(error, "UDP", address, setting));
        let bind_tcp = |address, setting| listen(address).map_err(|error| bind_error(error, "TCP", address, setting));
        let count = settings.shards.filter(|_| settings.roles.broker).unwrap_or(1);
        let mut shards = vec![bind_udp(main, "listeners")?];
        let mut advertised = vec![public.to_string()];
        let base = settings.shard_port.map_or(usize::from(main.port()) + 100, usize::from);
        for port in base..base + count - 1 {
            let port = u16::try_from(port).context("the shards' ports run past 65535; lower shard.port.base")?;
            shards.push(bind_udp(SocketAddr::new(main.ip(), port), "shard.port.base")?);
            advertised.push(public.with_port(port).to_string());
        }
        let controller = match (settings.controller_address(), settings.controller_listener()) {
            (None, _) => None,
            (Some(own), None) => Some(bind_udp(SocketAddr::new(main.ip(), own.port), "controller.quorum.voters")?),
            (Some(own), Some(listener)) => Some(bind_udp(resolve(listener, own, "listeners")?, "listeners")?),
        };
        let listeners =
            addresses.into_iter().map(|address| bind_tcp(address, "listeners")).collect::<Result<_, _>>()?;
        Ok(Sockets { shards, advertised, controller, listeners, http: bind_tcp(http, "http.listener")? })
    }
}

/// Without a name, a listener beyond loopback needs authentication or `allow.anonymous`. With a name, it has the security
/// protocol that the operator has asked for.
fn resolve_listener(settings: &NodeSettings, listener: &Listener, setting: &str) -> anyhow::Result<SocketAddr> {
    let address = &listener.address;
    let resolved = resolve(address, &listener.advertised, setting)?;
    ensure!(
        quic::is_loopback(resolved) || listener.name.is_some() || settings.authentication || settings.allow_anonymous,
        "{setting} is {address}, which is not a loopback address, and clients are not authenticated; \
         set authentication.enable = true, or allow.anonymous = true to let in anyone who can reach it",
    );
    Ok(resolved)
}

fn resolve(address: &Address, advertised: &Address, setting: &str) -> anyhow::Result<SocketAddr> {
    let mut resolved = address.resolve().with_context(|| format!("{setting} is {address}"))?;
    // `abreast init` writes 0.0.0.0 for every host name, because it cannot know how that name resolves on its host.
    if resolved.ip() == Ipv4Addr::UNSPECIFIED && has_only_ipv6(advertised) {
        resolved.set_ip(Ipv6Addr::UNSPECIFIED.into());
    }
    Ok(resolved)
}

/// Whether other hosts can reach this address only over IPv6. Debian maps a host's own name to an IPv4 loopback address,
/// so such an address does not count.
fn has_only_ipv6(address: &Address) -> bool {
    let found = (address.host.as_str(), address.port).to_socket_addrs().into_iter().flatten();
    let (ipv6, ipv4): (Vec<_>, Vec<_>) =
        found.filter(|&found| !quic::is_loopback(found)).partition(SocketAddr::is_ipv6);
    !ipv6.is_empty() && ipv4.is_empty()
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    // After a failover all clients connect at once, so the backlog is as long as the kernel allows.
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

fn bind_error(error: std::io::Error, protocol: &str, address: SocketAddr, setting: &str) -> anyhow::Error {
    match error.kind() {
        ErrorKind::AddrInUse => anyhow!("{protocol} port {address} is in use; stop what holds it, or change {setting}"),
        _ => anyhow!("cannot listen on {protocol} {address}, which comes from {setting}: {error}"),
    }
}
