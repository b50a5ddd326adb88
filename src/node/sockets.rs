//! Binding a node's ports, before anything else starts.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, UdpSocket};

use abreast_config::NodeSettings;
use abreast_net::quic;
use anyhow::{Context, anyhow, ensure};

pub(super) struct Sockets {
    pub shards: Vec<UdpSocket>,
    /// Where others are to reach each shard.
    pub advertised: Vec<String>,
    pub controller: Option<UdpSocket>,
    pub kafka: TcpListener,
}

impl Sockets {
    pub fn bind(settings: &NodeSettings) -> anyhow::Result<Sockets> {
        let listener = settings.listener.resolve().with_context(|| format!("listeners is {}", settings.listener))?;
        ensure!(
            quic::is_loopback(listener) || settings.allow_anonymous,
            "listeners is {}, which is not a loopback address, and clients are not authenticated; \
             set allow.anonymous = true to let in anyone who can reach it",
            settings.listener,
        );
        ensure!(
            !listener.ip().is_unspecified() || settings.advertised.is_some(),
            "listeners is {}, which nobody can connect to; set advertised.listeners",
            settings.listener,
        );
        let bind = |port: u16, setting: &str| {
            let address = SocketAddr::new(listener.ip(), port);
            quic::bind(address).map_err(|error| explain(error, "UDP", address, setting))
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count = if settings.roles.broker { settings.shards.unwrap_or(cores.min(256)) } else { 1 };
        let public = settings.advertised.as_ref().unwrap_or(&settings.listener);
        let (mut shards, mut advertised) = (vec![bind(listener.port(), "listeners")?], vec![public.to_string()]);
        let base = settings.shard_port.map_or(usize::from(listener.port()) + 100, usize::from);
        for port in base..base + count - 1 {
            let port = u16::try_from(port).context("the shards' ports run past 65535; lower shard.port.base")?;
            shards.push(bind(port, "shard.port.base")?);
            advertised.push(public.with_port(port).to_string());
        }
        let own_entry = settings.voters.iter().find(|voter| voter.node == settings.node_id);
        let controller = own_entry.map(|voter| bind(voter.address.port, "controller.quorum.voters")).transpose()?;
        let kafka = listen(listener).map_err(|error| explain(error, "TCP", listener, "listeners"))?;
        Ok(Sockets { shards, advertised, controller, kafka })
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    // After a failover all clients connect at once. The kernel caps this at its own limit.
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

fn explain(error: std::io::Error, protocol: &str, address: SocketAddr, setting: &str) -> anyhow::Error {
    match error.kind() {
        ErrorKind::AddrInUse => anyhow!("{protocol} port {address} is in use; stop what holds it, or change {setting}"),
        _ => anyhow!("cannot listen on {protocol} {address}, which comes from {setting}: {error}"),
    }
}
