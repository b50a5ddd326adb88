//! The first frame of every stream, and its answer. Neither message will ever change.

use abreast_record::{ClusterId, NodeEpoch, NodeId};
use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::{self, FrameReader, Limits, Message, Outgoing};
use crate::level::FeatureLevel;
use crate::scram::{Mechanism, Password};
use crate::{ErrorCode, NetError, Refusal, tls};

/// The protocol versions that this build speaks. Each feature level has one, and clients of every release are served.
pub const VERSIONS: std::ops::RangeInclusive<u16> = FeatureLevel::FIRST.0..=FeatureLevel::HIGHEST.0;

/// What a stream is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Requests = 1,
    /// Replication of partitions that are in sync.
    Replication = 2,
    /// Replication of the others, at a lower priority.
    CatchUp = 3,
    /// Replication of those that a move is adding, which is throttled.
    Move = 4,
    /// Two [`LoginStep`]s from the client, each answered with a [`LoginReply`]. Later streams are that user's.
    Login = 5,
}

/// Who a node says it is. Its certificate has to agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Claim {
    pub cluster: ClusterId,
    pub node: NodeId,
    pub epoch: NodeEpoch,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Hello {
    pub oldest_version: u16,
    pub newest_version: u16,
    pub purpose: u16,
    /// `None` from a client.
    pub claim: Option<Claim>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Welcome {
    pub version: u16,
    pub cluster: ClusterId,
    pub node: NodeId,
}

impl Message for Hello {
    const KIND: u16 = 1;
}

impl Message for Welcome {
    const KIND: u16 = 2;
}

/// One of SCRAM's messages.
#[derive(Archive, Serialize, Deserialize)]
pub struct LoginStep(pub Vec<u8>);

/// The node chooses the mechanism, from those that the user has a password for.
#[derive(Archive, Serialize, Deserialize)]
pub struct LoginReply(pub Mechanism, pub Vec<u8>);

impl Message for LoginStep {
    const KIND: u16 = 3;
}

impl Message for LoginReply {
    const KIND: u16 = 4;
}

/// Both directions of a QUIC stream, after its hello.
pub struct Stream {
    pub send: quinn::SendStream,
    pub frames: FrameReader,
    /// The protocol version that the hello agreed on: the newest that both sides speak.
    pub version: u16,
}

impl Stream {
    /// Tells the other side why the stream ends, unless it is already gone.
    pub async fn refuse(mut self, error: &NetError) {
        let refusal = match error {
            NetError::Refused(refusal) => refusal.clone(),
            NetError::Malformed(_) | NetError::Oversized { .. } => Refusal::new(ErrorCode::InvalidRequest, error),
            NetError::Lost(_) | NetError::Untrusted(_) => return,
        };
        let _ = frame::write(&mut self.send, [Outgoing::of(&refusal)]).await;
    }
}

pub async fn open(
    connection: &quinn::Connection,
    purpose: Purpose,
    claim: Option<Claim>,
) -> Result<(Stream, Welcome), NetError> {
    let (mut send, receive) = connection.open_bi().await?;
    let hello =
        Hello { oldest_version: *VERSIONS.start(), newest_version: *VERSIONS.end(), purpose: purpose as u16, claim };
    frame::write(&mut send, [Outgoing::of(&hello)]).await?;
    let mut frames = FrameReader::new(receive, Limits::FROM_NODE);
    let welcome: Welcome = frames.next().await?.decode()?;
    if !VERSIONS.contains(&welcome.version) {
        return Err(NetError::Malformed(format!("protocol version {} was not offered", welcome.version)));
    }
    Ok((Stream { send, frames, version: welcome.version }, welcome))
}

pub async fn log_in(connection: &quinn::Connection, password: &Password) -> Result<(), NetError> {
    let (mut stream, _) = open(connection, Purpose::Login, None).await?;
    let mut say = async |message: &str| {
        frame::write(&mut stream.send, [Outgoing::of(&LoginStep(message.into()))]).await?;
        stream.frames.next().await?.decode::<LoginReply>()
    };
    let greeting = password.greet();
    let LoginReply(mechanism, challenge) = say(&greeting).await?;
    let unreadable = || NetError::Malformed("the node's challenge is not SCRAM's".into());
    let (proof, expected) = password.prove(mechanism, &greeting, &challenge).ok_or_else(unreadable)?;
    match say(&proof).await?.1 == expected.as_bytes() {
        true => Ok(()),
        false => Err(NetError::Untrusted("the node did not show that it knows the password".into())),
    }
}

/// Answers the hello of a new stream. A claim that is returned has been checked against the certificate.
///
/// `admit` can refuse the stream. It is given the stream's purpose, the claim, and the agreed protocol version.
pub async fn accept(
    connection: &quinn::Connection,
    (send, receive): (quinn::SendStream, quinn::RecvStream),
    cluster: ClusterId,
    node: NodeId,
    admit: impl FnOnce(Purpose, Option<Claim>, u16) -> Result<(), Refusal>,
) -> Result<(Stream, Purpose, Option<Claim>), NetError> {
    let mut stream = Stream { send, frames: FrameReader::new(receive, Limits::HELLO), version: *VERSIONS.start() };
    let judged = async {
        let hello: Hello = stream.frames.next().await?.decode()?;
        let purpose = judge(&hello, connection, cluster)?;
        stream.version = hello.newest_version.min(*VERSIONS.end());
        admit(purpose, hello.claim, stream.version)?;
        Ok::<_, NetError>((purpose, hello))
    };
    match judged.await {
        Ok((purpose, hello)) => {
            let welcome = Welcome { version: stream.version, cluster, node };
            frame::write(&mut stream.send, [Outgoing::of(&welcome)]).await?;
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

fn judge(hello: &Hello, connection: &quinn::Connection, cluster: ClusterId) -> Result<Purpose, Refusal> {
    if hello.oldest_version > *VERSIONS.end() || hello.newest_version < *VERSIONS.start() {
        let offered = hello.oldest_version..=hello.newest_version;
        let message = format!("this node speaks protocol versions {VERSIONS:?}, and was offered {offered:?}");
        return Err(Refusal::new(ErrorCode::UnsupportedVersion, message));
    }
    let mut known =
        [Purpose::Requests, Purpose::Replication, Purpose::CatchUp, Purpose::Move, Purpose::Login].into_iter();
    let purpose = known.find(|&purpose| purpose as u16 == hello.purpose);
    let purpose =
        purpose.ok_or_else(|| Refusal::new(ErrorCode::UnsupportedVersion, "the stream's purpose is not known here"))?;
    match hello.claim {
        None if matches!(purpose, Purpose::Requests | Purpose::Login) => Ok(purpose),
        Some(claim) if tls::is_node(connection, claim.node) => match claim.cluster == cluster {
            true => Ok(purpose),
            false => Err(Refusal::new(
                ErrorCode::InconsistentClusterId,
                format!("this node is in cluster {cluster}, not {}; check cluster.id", claim.cluster),
            )),
        },
        _ => {
            Err(Refusal::new(ErrorCode::ClusterAuthorizationFailed, "this takes the certificate of the node that asks"))
        }
    }
}
