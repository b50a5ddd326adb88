//! Checks that each address that the cluster advertises answers from this host, and measures the path MTU to each
//! broker.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use abreast_client::{Client, ErrorCode, ErrorKind, NodeId, Transport};
use abreast_config::NodeConfig;
use abreast_net::quic::{self, MAX_NETWORK_PACKET};
use abreast_net::tls::ClientTls;
use abreast_net::{Dialer, NetError};
use futures_util::StreamExt;
use nix::sys::socket::{getsockopt, sockopt};
use tokio::time::{Instant, sleep, timeout};

use super::{Finding, Verdict};
use crate::cli::options::ConnectionOptions;
use crate::node::{CertificateFiles, read_pem};

const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const SLOW_DNS: Duration = Duration::from_secs(1);
const DNS_REMEDY: &str = "check the name, and the name servers in /etc/resolv.conf";
const MAX_CONCURRENT_PROBES: usize = 64;
/// The size of the IPv4 and UDP headers together.
const HEADERS_LEN: u16 = 28;
/// The search for the path MTU may stop this many bytes below the true value.
const MTU_TOLERANCE: u16 = 100;

/// What a node serves on a port.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PortKind {
    /// The native port of the first shard. The path MTU is measured on this port.
    Broker,
    Kafka,
    Shard,
    Controller,
}

/// One address to probe.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    node: NodeId,
    port: PortKind,
    address: String,
}

/// The addresses to probe, sorted by node.
type Targets = BTreeSet<Target>;

async fn advertised_targets(client: &Client) -> Result<Targets, abreast_client::Error> {
    let admin = client.admin();
    let mut targets = Targets::new();
    for node in admin.describe_cluster().await?.nodes {
        targets.extend([PortKind::Broker, PortKind::Kafka].map(|port| Target {
            node: node.id,
            port,
            address: node.address.clone(),
        }));
        targets.extend(node.shards.into_iter().skip(1).map(|address| Target {
            node: node.id,
            port: PortKind::Shard,
            address,
        }));
    }
    targets.extend(
        admin
            .health()
            .await?
            .nodes
            .into_iter()
            .filter_map(|node| Some(Target { node: node.id, port: PortKind::Controller, address: node.voter? })),
    );
    Ok(targets)
}

pub(super) async fn check_as_client(connection: &ConnectionOptions) -> anyhow::Result<Vec<Finding>> {
    let authority = connection.ca_file.as_deref().map(read_pem).transpose()?;
    let identity = connection.identity()?;
    let tls =
        ClientTls::new(authority.as_deref(), identity.as_ref().map(|(certificate, key)| (&**certificate, &**key)))?;
    let error = match connection.with_client(async |client| Ok(advertised_targets(client).await?)).await {
        // Clients never connect to controller ports, so a firewall may block them. They are not probed. On TCP,
        // a client needs no UDP port either.
        Ok(targets) => {
            let is_used = |target: &Target| match Transport::from(connection.transport) {
                Transport::Tcp => target.port == PortKind::Kafka,
                _ => target.port != PortKind::Controller,
            };
            return Ok(probe_all(tls, targets.into_iter().filter(is_used).collect()).await);
        }
        Err(error) => error,
    };
    let finding = Finding::ok("address", format_args!("{error:#}"));
    Ok(vec![match error.downcast_ref::<abreast_client::Error>().map(abreast_client::Error::kind) {
        Some(ErrorKind::Unreachable) if connection.bootstrap_server == "localhost:9092" => {
            finding.warning("to check a node give --config, and to check a cluster give --bootstrap-server")
        }
        Some(ErrorKind::Unreachable | ErrorKind::TimedOut) => {
            finding.failure("start the nodes, and open their port for UDP as well as TCP")
        }
        Some(ErrorKind::Refused(ErrorCode::NotController)) => {
            finding.failure("run `abreast doctor` on that node's host")
        }
        _ => finding.failure(crate::cli::output::remedy(&error).trim()),
    }])
}

pub(super) async fn check_as_node(config: &NodeConfig) -> anyhow::Result<Vec<Finding>> {
    let node = &config.node;
    // `files::check_node` has already reported any problem with the certificates.
    let Ok(files) = CertificateFiles::read(config) else { return Ok(Vec::new()) };
    let Ok(credentials) = files.load(config).map(|tls| tls.credentials) else { return Ok(Vec::new()) };
    let node_id = node.node_id;
    let own_address = node.public_address().to_string();
    let builder = Client::builder(&own_address)
        .ca_certificate(files.own.authority)
        .client_certificate(files.own.certificate, files.own.key);
    let discovery = async {
        // The probes report a slow name server, which must not look like a node that is down.
        let _ = abreast_net::dns::resolve(&own_address).await;
        let client = builder.connect_timeout(PROBE_TIMEOUT).request_timeout(PROBE_TIMEOUT).connect().await?;
        let targets = advertised_targets(&client).await;
        client.close().await;
        targets
    };
    let discovered = discovery.await;
    let mut findings = Vec::new();
    let mut targets = discovered.clone().unwrap_or_default();
    if let Err(error) = discovered {
        targets.extend(node.voters.iter().map(|voter| Target {
            node: voter.node,
            port: PortKind::Controller,
            address: voter.address.to_string(),
        }));
        let finding = |text: String| Finding::ok("address", text);
        match crate::node::check_ports(config) {
            _ if error.code().is_some() => findings
                .push(finding(error.to_string()).failure("a majority of the voters must run, and reach each other")),
            Ok(()) => {
                findings.push(
                    finding(format!("node {node_id} is not running, and its ports are free"))
                        .warning("start it, and run this again"),
                );
                targets.retain(|target| target.node != node_id);
            }
            Err(cause) => {
                let text = format!(
                    "node {node_id} does not answer at {own_address} ({}), and could not start: {cause:#}",
                    error.message()
                );
                findings.push(finding(text).failure("if it is running, check advertised.listeners and the firewall"));
            }
        }
    }
    findings.extend(probe_all(credentials.trust, targets).await);
    Ok(findings)
}

/// Probes every target. The addresses that answer are merged into one finding for each node.
async fn probe_all(tls: ClientTls, targets: Targets) -> Vec<Finding> {
    let dialer = Dialer::new(tls);
    let probes = futures_util::stream::iter(&targets)
        .map(async |Target { node, port, address }| (*node, probe(&dialer, *node, *port, address).await));
    let outcomes: Vec<(NodeId, Vec<Finding>)> = probes.buffered(MAX_CONCURRENT_PROBES).collect().await;
    dialer.close().await;
    let mut findings = Vec::new();
    for (node, probe_findings) in outcomes {
        for finding in probe_findings {
            let is_reachable = |finding: &Finding| finding.check == "address" && finding.verdict == Verdict::Ok;
            match findings.iter_mut().find(|(earlier_node, earlier)| {
                *earlier_node == node && is_reachable(earlier) && is_reachable(&finding)
            }) {
                Some((_, earlier)) => earlier.text += &format!(", {}", finding.text),
                None if is_reachable(&finding) => findings
                    .push((node, Finding::ok("address", format_args!("node {node} answers at {}", finding.text)))),
                None => findings.push((node, finding)),
            }
        }
    }
    findings.into_iter().map(|(_, finding)| finding).collect()
}

async fn probe(dialer: &Dialer, node: NodeId, port: PortKind, address: &str) -> Vec<Finding> {
    let protocol = if port == PortKind::Kafka { "TCP" } else { "UDP" };
    let began = Instant::now();
    let remotes = match abreast_net::dns::resolve(address).await {
        Ok(remotes) => remotes,
        Err(error) => return vec![Finding::ok("dns", format_args!("node {node}: {error}")).failure(DNS_REMEDY)],
    };
    let slow_dns = (began.elapsed() > SLOW_DNS).then(|| {
        Finding::ok("dns", format_args!("resolving {address} took {} ms", began.elapsed().as_millis()))
            .warning(DNS_REMEDY)
    });
    let connecting = async {
        match port {
            PortKind::Kafka => tokio::net::TcpStream::connect(&remotes[..]).await.map(|_| None).map_err(NetError::lost),
            _ => dialer.connect(address, Some(node)).await.map(Some),
        }
    };
    let failed =
        |error: &NetError| Finding::ok("address", format_args!("node {node} at {protocol} {address}: {error}"));
    match timeout(PROBE_TIMEOUT, connecting).await.unwrap_or_else(|_| Err(NetError::lost("there was no answer"))) {
        Ok(connection) => {
            let mut findings = vec![Finding::ok("address", format_args!("{protocol} {address}"))];
            findings.extend(slow_dns);
            if let Some(connection) = connection.filter(|_| matches!(port, PortKind::Broker)) {
                findings.extend(measure_path(node, &connection).await);
            }
            findings
        }
        Err(error @ NetError::Untrusted(_)) => vec![
            failed(&error)
                .failure("another node is at that address, or its certificate has expired or is of another CA"),
        ],
        Err(error) => vec![failed(&error).failure(format_args!(
            "start the node, check that the name leads to its host, and open that {protocol} port"
        ))],
    }
}

/// The MTU of this host's route to `remote`. It is available only for IPv4.
fn route_mtu(remote: SocketAddr) -> Option<u16> {
    let socket = UdpSocket::bind(("0.0.0.0", 0)).ok()?;
    socket.connect(remote).ok()?;
    Some(getsockopt(&socket, sockopt::IpMtu).ok()?.try_into().unwrap_or(u16::MAX))
}

/// Reports the path MTU to a node that is not on loopback. QUIC discovers the MTU, so this only waits for the result.
async fn measure_path(node: NodeId, connection: &quinn::Connection) -> Option<Finding> {
    let remote = Some(connection.remote_address()).filter(|&remote| !quic::is_loopback(remote))?;
    let route = route_mtu(remote);
    let expected = route.map_or(MAX_NETWORK_PACKET, |mtu| mtu.saturating_sub(HEADERS_LEN).min(MAX_NETWORK_PACKET));
    let deadline = Instant::now() + PROBE_TIMEOUT;
    let current_mtu = || connection.stats().path.current_mtu;
    while current_mtu() + MTU_TOLERANCE < expected && Instant::now() < deadline {
        sleep(Duration::from_millis(20)).await;
    }
    let finding = Finding::ok(
        "path_mtu",
        format_args!("packets of at least {} bytes reach node {node}", current_mtu() + HEADERS_LEN),
    );
    Some(match route {
        Some(mtu) if current_mtu() + MTU_TOLERANCE < expected => finding.warning(format_args!(
            "this host's route takes {mtu}, and something on the way does not; give every host and switch the same MTU"
        )),
        _ if current_mtu() + MTU_TOLERANCE < MAX_NETWORK_PACKET => Finding {
            remedy: Some("with an MTU of 9000 on every host and switch, each byte takes far less CPU".into()),
            ..finding
        },
        _ => finding,
    })
}
