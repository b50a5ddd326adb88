//! A shard's QUIC listener. It finds out who has connected, and what each stream of the connection is for.

use std::rc::Rc;
use std::time::Duration;

use abreast_net::frame::{self, OutgoingFrame};
use abreast_net::hello::{self, LoginReply, LoginStep, NodeIdentity, Purpose, Stream};
use abreast_net::quic::{self, Listener};
use abreast_net::{NetError, Refusal, tls};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::dispatch;
use crate::access::{ConnectionPermit, LOGIN_TIMEOUT, Principal};
use crate::broker::{Broker, ClientSession};
use crate::metadata::{FeatureLevel, check_node_supports, node_removed};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// One QUIC connection, from a client or from another node. Each of its streams has a task that holds this.
struct Connection {
    quic: quinn::Connection,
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
    let principal = Principal::new(quic.remote_address().ip(), tls::peer_certificate(&quic).as_deref());
    let permit = match principal.node().is_none().then(|| broker.shared.authorizer.admit(principal.address)).transpose()
    {
        Ok(permit) => permit,
        Err(reason) => return quic.close(0u32.into(), reason.as_bytes()),
    };
    let connection = Rc::new(Connection { quic, session: ClientSession::new(broker, principal), permit });
    if connection.session.check_authenticated().is_ok() {
        connection.mark_authenticated();
    }
    let streams = async {
        while let Ok(stream) = connection.quic.accept_bi().await {
            spawn_local(connection.clone().serve_stream(stream));
        }
    };
    let login_timed_out = async {
        sleep(LOGIN_TIMEOUT).await;
        if connection.session.check_authenticated().is_ok() {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        () = streams => {}
        () = login_timed_out => connection.quic.close(0u32.into(), b"the client did not log in in time"),
    }
}

impl Connection {
    /// Lifts the limits that apply to a connection until it has logged in.
    fn mark_authenticated(&self) {
        quic::raise_receive_window(&self.quic);
        self.permit.iter().for_each(ConnectionPermit::mark_authenticated);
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
        if purpose == Purpose::Login { Ok(()) } else { self.session.check_authenticated() }
    }

    async fn serve_stream(self: Rc<Self>, stream: (quinn::SendStream, quinn::RecvStream)) {
        let broker = self.session.broker();
        let admit = |purpose, identity, version| self.admit_stream(purpose, identity, version);
        let greeting = hello::accept(&self.quic, stream, broker.cluster_id(), broker.node_id(), admit);
        match timeout(HELLO_TIMEOUT, greeting).await {
            Ok(Ok((stream, Purpose::Requests, _))) => dispatch::serve_requests(&self.session, stream).await,
            Ok(Ok((mut stream, Purpose::Login, _))) => match timeout(LOGIN_TIMEOUT, self.log_in(&mut stream)).await {
                Ok(Ok(())) => self.mark_authenticated(),
                Ok(Err(error)) => stream.refuse(&error).await,
                Err(_) => {}
            },
            Ok(Ok((stream, purpose, Some(follower)))) => self.session.serve_follower(stream, purpose, follower).await,
            _ => {}
        }
    }

    async fn log_in(&self, stream: &mut Stream) -> Result<(), NetError> {
        let LoginStep(greeting) = stream.frames.next().await?.decode()?;
        self.session.broker().first_image().await?;
        let challenge = self.session.begin_login(None, &greeting)?;
        let reply = |message: &str| [OutgoingFrame::of(&LoginReply(challenge.verifier.mechanism, message.into()))];
        frame::write(&mut stream.send, reply(&challenge.message)).await?;
        let LoginStep(proof) = stream.frames.next().await?.decode()?;
        frame::write(&mut stream.send, reply(&self.session.finish_login(&challenge, &proof).await?)).await
    }
}
