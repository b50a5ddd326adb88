//! Tests how the two ends of a stream agree on a protocol version, and that both then keep to that version.

use std::ops::RangeInclusive;
use std::time::SystemTime;

use abreast_net::api::{NewProducer, ProducerGranted};
use abreast_net::frame::{self, FrameReader, Limits, Message, OutgoingFrame};
use abreast_net::hello::{self, Hello, HelloReply, Purpose, Stream, VERSIONS};
use abreast_net::issue::{Authority, DAY};
use abreast_net::level::{GetRelease, Release};
use abreast_net::quic::{self, Listener};
use abreast_net::rpc::{Caller, Requests};
use abreast_net::tls::{ClientTls, Credentials};
use abreast_net::transport::Connection;
use abreast_net::{Dialer, ErrorCode, NetError};
use abreast_record::{ClusterId, NodeId, ProducerId};
use tokio::sync::mpsc;

const CLUSTER: ClusterId = ClusterId(5);
const NODE: NodeId = NodeId(1);
const GRANTED: ProducerGranted = ProducerGranted { id: ProducerId(7) };

/// A connection to a node on loopback that answers `GetRelease` and `NewProducer`.
struct TestNode {
    connection: quinn::Connection,
    /// The kind of each request that reached the node, and the protocol version that the node had for its stream.
    received: mpsc::UnboundedReceiver<(u16, u16)>,
}

impl TestNode {
    async fn start() -> TestNode {
        let authority = Authority::generate(CLUSTER).unwrap();
        let ca = authority.certificate.as_bytes();
        let issued = authority.issue_node(NODE, &[], SystemTime::now() + DAY).unwrap();
        let credentials =
            Credentials::from_pem(NODE, ca, issued.certificate.as_bytes(), issued.key.as_bytes()).unwrap();
        let listener = Listener::new(quic::bind("127.0.0.1:0".parse().unwrap()).unwrap(), &credentials, 100).unwrap();
        let address = listener.endpoint.local_addr().unwrap().to_string();
        let (log, received) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let connection = listener.accept().await.unwrap().handshake().await.unwrap();
            while let Ok(stream) = connection.accept_bi().await {
                if let Ok((stream, ..)) = hello::accept(&connection, stream, CLUSTER, NODE, |_, _, _| Ok(())).await {
                    tokio::spawn(serve(Requests::new(stream), log.clone()));
                }
            }
        });
        let connection = Dialer::new(ClientTls::new(Some(ca), None).unwrap()).connect(&address, None).await.unwrap();
        TestNode { connection, received }
    }

    /// Opens a stream as a client of another release would, with a hello that offers these versions.
    async fn open(&self, offered: RangeInclusive<u16>) -> Result<Stream, NetError> {
        let (mut send, receive) = self.connection.open_stream().await?;
        let hello = Hello {
            oldest_version: *offered.start(),
            newest_version: *offered.end(),
            purpose: Purpose::Requests as u16,
            claim: None,
        };
        frame::write(&mut send, [OutgoingFrame::of(&hello)]).await?;
        let mut frames = FrameReader::new(receive, Limits::FROM_NODE);
        let welcome: HelloReply = frames.next().await?.decode()?;
        Ok(Stream { send, frames, version: welcome.version })
    }
}

async fn serve(mut requests: Requests, log: mpsc::UnboundedSender<(u16, u16)>) {
    while let Some((frame, responder)) = requests.next().await {
        log.send((frame.kind, responder.version())).unwrap();
        if frame.is::<GetRelease>() {
            responder.reply(Ok(Release::this_build()));
        } else {
            responder.reply(Ok(GRANTED));
        }
    }
}

fn is_unsupported<T>(outcome: Result<T, NetError>) -> bool {
    matches!(outcome, Err(NetError::Refused(refusal)) if refusal.code() == ErrorCode::UnsupportedVersion)
}

#[tokio::test]
async fn a_hello_gets_the_newest_version_that_both_sides_speak() {
    let node = TestNode::start().await;
    let newest = *VERSIONS.end();
    assert_eq!(node.open(1..=1).await.unwrap().version, 1);
    assert_eq!(node.open(1..=9).await.unwrap().version, newest);
    assert_eq!(hello::open(&node.connection, Purpose::Requests, None).await.unwrap().0.version, newest);
    assert!(is_unsupported(node.open(newest + 1..=newest + 2).await));
}

#[tokio::test]
async fn a_caller_does_not_send_a_request_that_is_newer_than_its_stream() {
    let mut node = TestNode::start().await;
    let caller = Caller::spawn(node.open(1..=1).await.unwrap());
    assert_eq!(caller.version(), 1);
    assert!(is_unsupported(caller.call(&GetRelease).await));
    assert!(is_unsupported(caller.send_one_way(OutgoingFrame::of(&GetRelease)).await));

    // A stream keeps its order, so a refused request that had been sent would reach the node before this request.
    assert_eq!(caller.call(&NewProducer).await, Ok(GRANTED));
    assert_eq!(node.received.try_recv(), Ok((NewProducer::KIND, 1)));
    assert!(node.received.is_empty());

    let caller = Caller::spawn(node.open(1..=2).await.unwrap());
    assert_eq!(caller.call(&GetRelease).await, Ok(Release::this_build()));
    assert_eq!(node.received.try_recv(), Ok((GetRelease::KIND, 2)));
}
