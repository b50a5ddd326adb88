//! Whether each address that the cluster gives out answers from here, and how large a packet gets there.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use abreast_client::{Client, ErrorCode, ErrorKind, NodeId};
use abreast_config::NodeSettings;
use abreast_net::NetError;
use abreast_net::quic::{self, Dialer, MAX_NETWORK_PACKET};
use abreast_net::tls::ClientTls;
use futures_util::StreamExt;
use nix::sys::socket::{getsockopt, sockopt};
use tokio::time::{Instant, sleep, timeout};

use super::{Finding, Verdict};
use crate::cli::options::Connection;
use crate::node::{CertificateFiles, read_pem};

const PATIENCE: Duration = Duration::from_secs(3);
const AT_ONCE: usize = 64;
/// IPv4's and UDP's.
const HEADERS: u16 = 28;
/// The search for the largest packet stops this close to it.
const TOLERANCE: u16 = 100;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Port {
    /// The first shard, whose path is also measured.
    Broker,
    Kafka,
    Shard,
    Controller,
}

type Targets = BTreeSet<(NodeId, Port, String)>;

async fn advertised(client: &Client) -> Result<Targets, abreast_client::Error> {
    let (admin, mut targets) = (client.admin(), Targets::new());
    for node in admin.describe_cluster().await?.nodes {
        targets.extend([Port::Broker, Port::Kafka].map(|port| (node.id, port, node.address.clone())));
        targets.extend(node.shards.into_iter().skip(1).map(|address| (node.id, Port::Shard, address)));
    }
    targets.extend(
        admin.health().await?.nodes.into_iter().filter_map(|node| Some((node.id, Port::Controller, node.voter?))),
    );
    Ok(targets)
}

pub(super) async fn as_client(connection: &Connection) -> anyhow::Result<Vec<Finding>> {
    let (authority, identity) = (connection.ca_file.as_deref().map(read_pem).transpose()?, connection.identity()?);
    let trust =
        ClientTls::new(authority.as_deref(), identity.as_ref().map(|(certificate, key)| (&**certificate, &**key)))?;
    let error = match connection.with_client(async |client| Ok(advertised(client).await?)).await {
        // Clients have no business with the controllers, so a firewall may well be in the way.
        Ok(targets) => {
            return Ok(probe_all(
                trust,
                targets.into_iter().filter(|(_, port, _)| *port != Port::Controller).collect(),
            )
            .await);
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

pub(super) async fn as_node(node: &NodeSettings) -> anyhow::Result<Vec<Finding>> {
    // What is wrong with the certificates has been said.
    let Ok(files) = CertificateFiles::read(node) else { return Ok(Vec::new()) };
    let Ok((credentials, _)) = files.credentials(node) else { return Ok(Vec::new()) };
    let (me, own) = (node.node_id, node.public_address().to_string());
    let builder =
        Client::builder(&own).ca_certificate(files.authority).client_certificate(files.certificate, files.key);
    let asking = async {
        let client = builder.connect_timeout(PATIENCE).request_timeout(PATIENCE).connect().await?;
        let targets = advertised(&client).await;
        client.close().await;
        targets
    };
    let (known, mut findings) = (asking.await, Vec::new());
    let mut targets = known.clone().unwrap_or_default();
    if let Err(error) = known {
        targets.extend(node.voters.iter().map(|voter| (voter.node, Port::Controller, voter.address.to_string())));
        let finding = |text: String| Finding::ok("address", text);
        match crate::node::check_ports(node) {
            _ if error.code().is_some() => findings
                .push(finding(error.to_string()).failure("a majority of the voters must run, and reach each other")),
            Ok(()) => {
                findings.push(
                    finding(format!("node {me} is not running, and its ports are free"))
                        .warning("start it, and run this again"),
                );
                targets.retain(|(id, ..)| *id != me);
            }
            Err(cause) => {
                let text =
                    format!("node {me} does not answer at {own} ({}), and could not start: {cause:#}", error.message());
                findings.push(finding(text).failure("if it is running, check advertised.listeners and the firewall"));
            }
        }
    }
    findings.extend(probe_all(credentials.trust, targets).await);
    Ok(findings)
}

/// What answers is summed up in one finding for each node.
async fn probe_all(trust: ClientTls, targets: Targets) -> Vec<Finding> {
    let dialer = Dialer::new(trust);
    let probes = futures_util::stream::iter(&targets)
        .map(async |(node, port, address)| (*node, probe(&dialer, *node, *port, address).await));
    let outcomes: Vec<(NodeId, Vec<Finding>)> = probes.buffered(AT_ONCE).collect().await;
    dialer.close().await;
    let mut findings = Vec::new();
    for (node, found) in outcomes {
        for finding in found {
            let is_answer = |it: &Finding| it.check == "address" && it.verdict == Verdict::Ok;
            match findings.iter_mut().find(|(of, earlier)| *of == node && is_answer(earlier) && is_answer(&finding)) {
                Some((_, earlier)) => earlier.text += &format!(", {}", finding.text),
                None if is_answer(&finding) => findings
                    .push((node, Finding::ok("address", format_args!("node {node} answers at {}", finding.text)))),
                None => findings.push((node, finding)),
            }
        }
    }
    findings.into_iter().map(|(_, finding)| finding).collect()
}

async fn probe(dialer: &Dialer, node: NodeId, port: Port, address: &str) -> Vec<Finding> {
    let protocol = if port == Port::Kafka { "TCP" } else { "UDP" };
    let connecting = async {
        match port {
            Port::Kafka => tokio::net::TcpStream::connect(address).await.map(|_| None).map_err(NetError::lost),
            _ => dialer.connect(address, Some(node)).await.map(Some),
        }
    };
    let failed =
        |error: &NetError| Finding::ok("address", format_args!("node {node} at {protocol} {address}: {error}"));
    match timeout(PATIENCE, connecting).await.unwrap_or_else(|_| Err(NetError::lost("there was no answer"))) {
        Ok(connection) => {
            let mut findings = vec![Finding::ok("address", format_args!("{protocol} {address}"))];
            if let Some(connection) = connection.filter(|_| matches!(port, Port::Broker)) {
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

/// The largest packet that this host's route takes. The kernel tells it only for IPv4.
fn route_mtu(remote: SocketAddr) -> Option<u16> {
    let socket = UdpSocket::bind(("0.0.0.0", 0)).ok()?;
    socket.connect(remote).ok()?;
    Some(getsockopt(&socket, sockopt::IpMtu).ok()?.try_into().unwrap_or(u16::MAX))
}

/// QUIC searches for the largest packet that arrives, so this only waits for its result.
async fn measure_path(node: NodeId, connection: &quinn::Connection) -> Option<Finding> {
    let remote = Some(connection.remote_address()).filter(|&remote| !quic::is_loopback(remote))?;
    let route = route_mtu(remote);
    let hoped = route.map_or(MAX_NETWORK_PACKET, |mtu| mtu.saturating_sub(HEADERS).min(MAX_NETWORK_PACKET));
    let (deadline, found) = (Instant::now() + PATIENCE, || connection.stats().path.current_mtu);
    while found() + TOLERANCE < hoped && Instant::now() < deadline {
        sleep(Duration::from_millis(20)).await;
    }
    let finding =
        Finding::ok("path_mtu", format_args!("packets of at least {} bytes reach node {node}", found() + HEADERS));
    Some(match route {
        Some(mtu) if found() + TOLERANCE < hoped => finding.warning(format_args!(
            "this host's route takes {mtu}, and something on the way does not; give every host and switch the same MTU"
        )),
        _ if found() + TOLERANCE < MAX_NETWORK_PACKET => Finding {
            remedy: Some("with an MTU of 9000 on every host and switch, each byte takes far less CPU".into()),
            ..finding
        },
        _ => finding,
    })
}
