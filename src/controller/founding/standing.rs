//! Asking a voter which cluster it belongs to, and answering that question.

use std::time::Duration;

use abreast_net::certificate::CertificateSubject;
use abreast_net::hello::{self, Purpose, Stream};
use abreast_net::quic::Listener;
use abreast_net::transport::Connection;
use abreast_net::{Dialer, ErrorCode, NetError, Refusal, frame};
use abreast_record::{ClusterId, NodeId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::controller::protocol;
use crate::controller::quorum::{Contact, Contacts, Founders, VoterId};

const QUESTION_TIMEOUT: Duration = Duration::from_secs(2);
/// What a blank voter gives as its cluster's id in a hello.
const NO_CLUSTER: ClusterId = ClusterId(0);

/// What a voter says about itself. `name` is its `cluster.id`. Since level 2.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Standing {
    /// The voter is ready to found a cluster under this identity, together with `voters`.
    Blank { name: String, id: VoterId, voters: Contacts },
    Member {
        name: String,
        cluster: ClusterId,
        /// Empty unless this voter is one of them.
        founders: Founders,
        /// The ids that the cluster had before its quorum was recovered.
        former: Vec<ClusterId>,
    },
}

pub(crate) async fn ask(dialer: &Dialer, voter: &Contact) -> Result<Standing, NetError> {
    let asking = async {
        let connection = dialer.connect(&voter.address, Some(voter.node)).await?;
        let (mut stream, _) = hello::open(&connection, Purpose::Founding, None).await?;
        protocol::decode(&stream.frames.next().await?)
    };
    timeout(QUESTION_TIMEOUT, asking).await.unwrap_or_else(|_| Err(NetError::lost("no answer in time")))
}

/// Asks all these voters at once.
pub(crate) async fn ask_each(dialer: &Dialer, voters: &Contacts) -> Vec<(NodeId, Result<Standing, NetError>)> {
    join_all(voters.iter().map(async |voter| (voter.node, ask(dialer, voter).await))).await
}

/// Answers on a stream of [`Purpose::Founding`], if the other side has a node's certificate.
pub(in crate::controller) async fn tell(connection: &quinn::Connection, mut stream: Stream, standing: &Standing) {
    let subject = connection.peer_certificate().and_then(|der| CertificateSubject::of(&der));
    let answer = match subject.and_then(|subject| subject.node) {
        Some(_) => protocol::encode(standing),
        None => {
            frame::OutgoingFrame::of(&Refusal::new(ErrorCode::ClusterAuthorizationFailed, "only a node may ask this"))
        }
    };
    let _ = frame::write(&mut stream.send, [answer]).await;
}

/// Serves the controller listener of a blank voter. Each connection gets one answer.
pub(super) async fn serve(listener: &Listener, standing: &Standing, me: NodeId) {
    while let Some(mut incoming) = listener.accept().await {
        let standing = standing.clone();
        spawn_local(timeout(QUESTION_TIMEOUT, async move {
            let connection = incoming.handshake().await?;
            let admit = |purpose, _, _| match purpose {
                Purpose::Founding => Ok(()),
                _ => Err(Refusal::new(ErrorCode::NotController, "this voter belongs to no cluster yet")),
            };
            if let Ok((stream, ..)) =
                hello::accept(&connection, connection.accept_bi().await.ok()?, NO_CLUSTER, me, admit).await
            {
                tell(&connection, stream, &standing).await;
            }
            // Closing the connection first would discard the answer.
            Some(connection.closed().await)
        }));
    }
}
