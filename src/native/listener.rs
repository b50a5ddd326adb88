//! A shard's native connections, on QUIC and on TCP. It finds out who has connected, and what each stream is for.

use std::rc::Rc;
use std::time::Duration;

use abreast_net::frame::{self, OutgoingFrame};
use abreast_net::hello::{self, LoginReply, LoginStep, NodeIdentity, Purpose, Stream};
use abreast_net::quic::{self, Listener};
use abreast_net::tcp::{self, TcpConnection};
use abreast_net::transport::{self, Connection as _, ReceiveHalf, SendHalf};
use abreast_net::{ErrorCode, NetError, Refusal};
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::dispatch;
use crate::access::{ConnectionPermit, LOGIN_TIMEOUT};
use crate::broker::{Admission, Broker, ClientSession, TcpArrival};
use crate::metadata::{FeatureLevel, check_node_supports, node_removed};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// For a TCP connection that is over a limit for clients. A follower does not wait longer either.
const SPARE_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// One connection, from a client or from another node. Each of its streams has a task that holds this.
struct Connection<T> {
    transport: T,
    session: Rc<ClientSession>,
    /// `None` for another node, because the limits on connections apply only to clients.
    permit: Option<ConnectionPermit>,
}

/// Runs until the listener's endpoint is closed.
pub async fn accept(listener: Listener, broker: Rc<Broker>) {
    while let Some(mut arrival) = listener.accept().await {
        let broker = broker.clone();
        spawn_local(async move {
            if let Some(quic) = arrival.handshake().await {
                drop(arrival);
                serve_connection(broker, quic).await;
            }
        });
    }
}

async fn serve_connection(broker: Rc<Broker>, quic: quinn::Connection) {
    let principal = broker.shared.listeners[0]
        .anonymous(quic.remote_address().ip())
        .with_cluster_certificate(quic.peer_certificate().as_deref());
    let permit = match principal.node().is_none().then(|| broker.shared.authorizer.admit(principal.address)).transpose()
    {
        Ok(permit) => permit,
        Err(reason) => return quic.close(0u32.into(), reason.as_bytes()),
    };
    if permit.is_some()
        && let Err(reason) = broker.wait_for_connection_quota(principal.address).await
    {
        return quic.close(0u32.into(), reason.as_bytes());
    }
    let connection =
        Rc::new(Connection { transport: quic.clone(), session: ClientSession::new(broker, principal), permit });
    if connection.lift_limits_if_authenticated() {
        quic::raise_receive_window(&quic);
    }
    let streams = async {
        while let Ok((send, receive)) = quic.accept_bi().await {
            let connection = connection.clone();
            spawn_local(async move {
                if connection.serve_stream((send.into(), receive.into())).await == StreamEnd::LoggedIn {
                    quic::raise_receive_window(&connection.transport);
                }
            });
        }
    };
    tokio::select! {
        () = streams => {}
        () = connection.until_login_is_overdue() => quic.close(0u32.into(), b"the client did not log in in time"),
    }
}

/// Serves a TCP connection on the shard that its preamble names.
pub fn serve_tcp(broker: Rc<Broker>, TcpArrival { mut stream, client, listener, admission }: TcpArrival) {
    let deadline =
        Instant::now() + if admission.over_limit.is_some() { SPARE_HANDSHAKE_TIMEOUT } else { HELLO_TIMEOUT };
    spawn_local(async move {
        let Ok(Ok(shard)) = timeout_at(deadline, tcp::read_preamble(&mut stream)).await else { return };
        let Some(stream) = stream.into_std().ok().filter(|_| shard < broker.shard_count()) else { return };
        broker.spawn_on_shard(shard, async move |broker| {
            if let Ok(stream) = TcpStream::from_std(stream) {
                serve_tcp_on_this_shard(broker, TcpArrival { stream, client, listener, admission }, deadline).await;
            }
        });
    });
}

async fn serve_tcp_on_this_shard(broker: Rc<Broker>, arrival: TcpArrival, handshake_deadline: Instant) {
    let handshake = TcpConnection::accept(arrival.stream, &broker.shared.credentials);
    let Ok(Ok(tcp)) = timeout_at(handshake_deadline, handshake).await else {
        return broker.shared.metrics.refused_connections.inc();
    };
    let principal =
        arrival.listener.anonymous(arrival.client.ip()).with_cluster_certificate(tcp.peer_certificate().as_deref());
    // The limits on connections apply only to clients.
    let (permit, _slot) = match Some(arrival.admission).filter(|_| principal.node().is_none()) {
        None => (None, None),
        Some(Admission { over_limit: Some(_), .. }) => return,
        Some(Admission { permit, slot, .. }) => (Some(permit), Some(slot)),
    };
    if permit.is_some() && broker.wait_for_connection_quota(principal.address).await.is_err() {
        return;
    }
    let connection = Connection { transport: tcp, session: ClientSession::new(broker, principal), permit };
    connection.lift_limits_if_authenticated();
    let streams = async {
        // Only a login is followed by another stream.
        while connection.serve_stream(connection.transport.halves()).await == StreamEnd::LoggedIn {}
    };
    tokio::select! {
        () = streams => {}
        () = connection.until_login_is_overdue() => {}
    }
}

/// How a stream has ended.
#[derive(PartialEq, Eq)]
enum StreamEnd {
    LoggedIn,
    Closed,
}

impl<T: transport::Connection> Connection<T> {
    /// Lifts the limits that apply to a connection until it has logged in. Returns whether it has, or need not.
    fn lift_limits_if_authenticated(&self) -> bool {
        let is_authenticated = self.session.check_authenticated().is_ok();
        self.permit.iter().filter(|_| is_authenticated).for_each(ConnectionPermit::mark_authenticated);
        is_authenticated
    }

    async fn until_login_is_overdue(&self) {
        sleep(LOGIN_TIMEOUT).await;
        if self.session.check_authenticated().is_ok() {
            std::future::pending::<()>().await;
        }
    }

    /// A client may speak any protocol version. Another node must speak the version of the cluster's feature level.
    fn admit_stream(&self, purpose: Purpose, identity: Option<NodeIdentity>, version: u16) -> Result<(), Refusal> {
        if let Some(NodeIdentity { node, .. }) = identity {
            let image = self.session.image();
            if image.removed.contains(&node) {
                return Err(node_removed(node));
            }
            check_node_supports(node, FeatureLevel::FIRST..=FeatureLevel(version), image.level)?;
        }
        match purpose {
            Purpose::Login => Ok(()),
            Purpose::Founding => {
                Err(Refusal::new(ErrorCode::NotController, "this port is for clients, and is no controller's"))
            }
            _ => self.session.check_authenticated(),
        }
    }

    async fn serve_stream(&self, stream: (SendHalf, ReceiveHalf)) -> StreamEnd {
        let broker = self.session.broker();
        let admit = |purpose, identity, version| self.admit_stream(purpose, identity, version);
        let greeting = hello::accept(&self.transport, stream, broker.cluster_id(), broker.node_id(), admit);
        match timeout(HELLO_TIMEOUT, greeting).await {
            Ok(Ok((stream, Purpose::Requests, _))) => {
                self.session.charging_time(dispatch::serve_requests(&self.session, stream)).await
            }
            Ok(Ok((mut stream, Purpose::Login, _))) => match timeout(LOGIN_TIMEOUT, self.log_in(&mut stream)).await {
                Ok(Ok(())) if self.lift_limits_if_authenticated() => return StreamEnd::LoggedIn,
                Ok(Err(error)) => stream.refuse(&error).await,
                _ => {}
            },
            Ok(Ok((stream, purpose, Some(follower)))) => self.session.serve_follower(stream, purpose, follower).await,
            _ => {}
        }
        StreamEnd::Closed
    }

    async fn log_in(&self, stream: &mut Stream) -> Result<(), NetError> {
        let LoginStep(greeting) = stream.frames.next().await?.decode()?;
        self.session.broker().first_image().await?;
        if !self.session.listener().takes_passwords() {
            return Err(Refusal::new(
                ErrorCode::UnsupportedSaslMechanism,
                "this listener takes no passwords from native clients; log in with a certificate",
            )
            .into());
        }
        let challenge = self.session.begin_scram(None, &greeting)?;
        let reply = |message: &str| [OutgoingFrame::of(&LoginReply(challenge.verifier.mechanism, message.into()))];
        frame::write(&mut stream.send, reply(&challenge.message)).await?;
        let LoginStep(proof) = stream.frames.next().await?.decode()?;
        let (principal, last_message) = self.session.finish_scram(&challenge, &proof).await?;
        self.session.set_principal(principal);
        frame::write(&mut stream.send, reply(&last_message)).await
    }
}
