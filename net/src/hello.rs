//! The handshake that opens every stream, and the SCRAM login. [`Hello`] and [`HelloReply`] never change, because they are
//! read before a version is agreed.

use abreast_record::{ClusterId, NodeEpoch, NodeId};
use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::{self, FrameReader, Limits, Message, OutgoingFrame};
use crate::level::FeatureLevel;
use crate::scram::{Mechanism, Password};
use crate::transport::{Connection, ReceiveHalf, SendHalf};
use crate::{ErrorCode, NetError, Refusal, tls};

/// The protocol versions that this build speaks. Each feature level has one, and clients of every release are served.
pub const VERSIONS: std::ops::RangeInclusive<u16> = FeatureLevel::FIRST.0..=FeatureLevel::HIGHEST.0;

/// What a stream is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Requests = 1,
    /// Replication to followers that are in sync.
    Replication = 2,
    /// Replication to followers that are out of sync, at a lower priority.
    CatchUp = 3,
    /// Replication to the replicas that a move is adding. This traffic is throttled.
    Move = 4,
    /// A login: two [`LoginStep`]s from the client, each answered with a [`LoginReply`]. Streams that the connection
    /// opens afterwards belong to that user.
    Login = 5,
    /// A node that does not know its cluster's id asks a voter for it. The hello has no claim, and the voter checks that the
    /// certificate is a node's. The voter then sends one frame. Since protocol 2.
    Founding = 6,
}

/// The identity that a node claims in its hello. The node id must match the node's certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct NodeIdentity {
    pub cluster: ClusterId,
    pub node: NodeId,
    pub epoch: NodeEpoch,
}

/// The first frame of a stream, from the side that opens it.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Hello {
    pub oldest_version: u16,
    pub newest_version: u16,
    /// The number of a [`Purpose`].
    pub purpose: u16,
    /// `None` if the sender is a client.
    pub claim: Option<NodeIdentity>,
}

/// The reply to an accepted [`Hello`]: the agreed protocol version, and the identity of the node that replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct HelloReply {
    pub version: u16,
    pub cluster: ClusterId,
    pub node: NodeId,
}

impl Message for Hello {
    const KIND: u16 = 1;
}

impl Message for HelloReply {
    const KIND: u16 = 2;
}

/// A SCRAM message from the client.
#[derive(Archive, Serialize, Deserialize)]
pub struct LoginStep(pub Vec<u8>);

/// A SCRAM message from the node, with the mechanism in use. The node chooses a mechanism for which the user has a
/// password.
#[derive(Archive, Serialize, Deserialize)]
pub struct LoginReply(pub Mechanism, pub Vec<u8>);

impl Message for LoginStep {
    const KIND: u16 = 3;
}

impl Message for LoginReply {
    const KIND: u16 = 4;
}

/// Both directions of a stream, after its hello.
pub struct Stream {
    pub send: SendHalf,
    pub frames: FrameReader,
    /// The protocol version that the hello agreed on: the newest that both sides speak.
    pub version: u16,
}

impl Stream {
    /// Ends the stream, and sends the other side the reason unless the connection is already lost.
    pub async fn refuse(mut self, error: &NetError) {
        let refusal = match error {
            NetError::Refused(refusal) => refusal.clone(),
            NetError::Malformed(_) | NetError::Oversized { .. } => Refusal::new(ErrorCode::InvalidRequest, error),
            NetError::Lost(_) | NetError::Untrusted(_) => return,
        };
        let _ = frame::write(&mut self.send, [OutgoingFrame::of(&refusal)]).await;
    }
}

/// Opens a stream and exchanges the hello. A node passes its `claim`, and a client passes `None`.
pub async fn open(
    connection: &impl Connection,
    purpose: Purpose,
    claim: Option<NodeIdentity>,
) -> Result<(Stream, HelloReply), NetError> {
    let (mut send, receive) = connection.open_stream().await?;
    let hello =
        Hello { oldest_version: *VERSIONS.start(), newest_version: *VERSIONS.end(), purpose: purpose as u16, claim };
    frame::write(&mut send, [OutgoingFrame::of(&hello)]).await?;
    let mut frames = FrameReader::new(receive, Limits::FROM_NODE);
    let welcome: HelloReply = frames.next().await?.decode()?;
    if !VERSIONS.contains(&welcome.version) {
        return Err(NetError::Malformed(format!("protocol version {} was not offered", welcome.version)));
    }
    Ok((Stream { send, frames, version: welcome.version }, welcome))
}

/// Logs a connection in with SCRAM, and checks that the node knows the password too.
pub async fn log_in(connection: &impl Connection, password: &Password) -> Result<(), NetError> {
    let (mut stream, _) = open(connection, Purpose::Login, None).await?;
    let mut exchange = async |message: &str| {
        frame::write(&mut stream.send, [OutgoingFrame::of(&LoginStep(message.into()))]).await?;
        stream.frames.next().await?.decode::<LoginReply>()
    };
    let client_first = password.client_first();
    let LoginReply(mechanism, challenge) = exchange(&client_first).await?;
    let malformed = || NetError::Malformed("the node's challenge is not a valid SCRAM message".into());
    let (proof, expected) = password.prove(mechanism, &client_first, &challenge).ok_or_else(malformed)?;
    match exchange(&proof).await?.1 == expected.as_bytes() {
        true => Ok(()),
        false => Err(NetError::Untrusted("the node did not prove that it knows the password".into())),
    }
}

/// Answers the hello of a new stream. A claim that is returned has been checked against the certificate.
///
/// `admit` can refuse the stream. It is given the stream's purpose, the claim, and the agreed protocol version.
pub async fn accept(
    connection: &impl Connection,
    (send, receive): (impl Into<SendHalf>, impl Into<ReceiveHalf>),
    cluster: ClusterId,
    node: NodeId,
    admit: impl FnOnce(Purpose, Option<NodeIdentity>, u16) -> Result<(), Refusal>,
) -> Result<(Stream, Purpose, Option<NodeIdentity>), NetError> {
    let mut stream =
        Stream { send: send.into(), frames: FrameReader::new(receive, Limits::HELLO), version: *VERSIONS.start() };
    let validation = async {
        let hello: Hello = stream.frames.next().await?.decode()?;
        let purpose = validate_hello(&hello, connection, cluster)?;
        stream.version = hello.newest_version.min(*VERSIONS.end());
        admit(purpose, hello.claim, stream.version)?;
        Ok::<_, NetError>((purpose, hello))
    };
    match validation.await {
        Ok((purpose, hello)) => {
            let welcome = HelloReply { version: stream.version, cluster, node };
            frame::write(&mut stream.send, [OutgoingFrame::of(&welcome)]).await?;
            if purpose != Purpose::Login {
                stream.frames.set_limits(if hello.claim.is_some() { Limits::FROM_NODE } else { Limits::REQUEST });
            }
            Ok((stream, purpose, hello.claim))
        }
        Err(error) => {
            stream.refuse(&error).await;
            Err(error)
        }
    }
}

/// Checks the hello's versions, purpose and claim. Replication needs a claim.
fn validate_hello(hello: &Hello, connection: &impl Connection, cluster: ClusterId) -> Result<Purpose, Refusal> {
    if hello.oldest_version > *VERSIONS.end() || hello.newest_version < *VERSIONS.start() {
        let offered = hello.oldest_version..=hello.newest_version;
        let message = format!("this node speaks protocol versions {VERSIONS:?}, and was offered {offered:?}");
        return Err(Refusal::new(ErrorCode::UnsupportedVersion, message));
    }
    let mut known =
        [Purpose::Requests, Purpose::Replication, Purpose::CatchUp, Purpose::Move, Purpose::Login, Purpose::Founding]
            .into_iter();
    let purpose = known.find(|&purpose| purpose as u16 == hello.purpose);
    let purpose = purpose.ok_or_else(|| {
        Refusal::new(ErrorCode::UnsupportedVersion, "this node does not support the stream's purpose")
    })?;
    match hello.claim {
        None if matches!(purpose, Purpose::Requests | Purpose::Login | Purpose::Founding) => Ok(purpose),
        Some(claim) if tls::peer_is_node(connection, claim.node) => match claim.cluster == cluster {
            true => Ok(purpose),
            false => Err(Refusal::new(
                ErrorCode::InconsistentClusterId,
                format!("this node is in cluster {cluster}, not {}; check cluster.id", claim.cluster),
            )),
        },
        _ => Err(Refusal::new(
            ErrorCode::ClusterAuthorizationFailed,
            "this stream needs the certificate of the node that opens it",
        )),
    }
}
