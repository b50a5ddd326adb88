//! The feature level and the protocol version, as far as one binary can show them. `upgrade.rs` runs two releases.

use abreast_net::frame::{self, FrameReader, Limits, Message, OutgoingFrame};
use abreast_net::hello::{self, Hello, HelloReply, NodeIdentity, Purpose};
use abreast_net::level::{FeatureLevel, GetRelease, RaiseLevel};
use abreast_net::peer::{
    Ack, Cursor, FollowerEntry, FollowerMessage, FromFollower, FromLeader, LeaderMessage, Position,
};
use abreast_net::rpc::Caller;
use abreast_net::tls::ClientTls;
use abreast_net::transport::{Connection, SendHalf};
use abreast_net::{Dialer, Refusal, api};
use abreast_record::{NodeEpoch, PartitionId, TopicId};
use serde_json::{Value, json};

use crate::harness::*;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Connects with the certificate of node 2.
async fn connect_as_node(cluster: &Cluster, address: &str) -> (quinn::Connection, NodeIdentity) {
    let settings = cluster.settings(2);
    let [authority, certificate, key] =
        [&settings.authority, &settings.certificate, &settings.key].map(|path| std::fs::read(path).unwrap());
    let dialer = Dialer::new(ClientTls::new(Some(&authority), Some((&certificate, &key))).unwrap());
    let identity = NodeIdentity { cluster: settings.cluster_id.id().unwrap(), node: NodeId(2), epoch: NodeEpoch(1) };
    (dialer.connect(address, None).await.unwrap(), identity)
}

/// Sends the hello of the first release.
async fn open_version_1(connection: &quinn::Connection, claim: Option<NodeIdentity>) -> (SendHalf, FrameReader) {
    let (mut send, receive) = connection.open_stream().await.unwrap();
    let hello = Hello { oldest_version: 1, newest_version: 1, purpose: Purpose::Requests as u16, claim };
    frame::write(&mut send, [OutgoingFrame::of(&hello)]).await.unwrap();
    (send, FrameReader::new(receive, Limits::FROM_NODE))
}

#[tokio::test]
async fn a_new_cluster_is_at_the_highest_level_and_shows_each_nodes_version() {
    let mut cluster = nodes(2).dedicated(1).start().await;
    let highest = FeatureLevel::HIGHEST.0;
    assert_eq!(cluster.json("cluster upgrade"), json!({"previous_feature_level": highest, "feature_level": highest}));
    let status = cluster.json("cluster status --wait");
    let versions = |status: &Value| {
        status["nodes"].as_array().unwrap().iter().map(|node| node["version"].clone()).collect::<Vec<_>>()
    };
    assert_eq!((&status["feature_level"], versions(&status)), (&json!(highest), vec![json!(VERSION); 3]));

    cluster.kill([2]);
    let status: Value = serde_json::from_slice(&cluster.run("cluster status --json", b"").stdout).unwrap();
    assert_eq!(versions(&status), [json!(VERSION), Value::Null, json!(VERSION)]);
    // There is nothing to raise, so a dead node is not in the way.
    assert!(String::from_utf8(cluster.succeeds("cluster upgrade", b"")).unwrap().contains("already"));
    assert_eq!(formats_in(&cluster.data(2)).last(), Some(&highest.into()));

    let beyond = RaiseLevel { level: FeatureLevel(highest + 1), timeout: 30_000 };
    let refusal = Caller::spawn(cluster.raw(1).await).call(&beyond).await.unwrap_err().to_string();
    assert!(
        ["FeatureUpdateFailed", "node 1 runs", "node 2", "node 3 runs"].iter().all(|words| refusal.contains(words)),
        "{refusal}"
    );
}

#[tokio::test]
async fn version_1_is_served_to_a_client_and_refused_to_a_node() {
    let cluster = nodes(2).start().await;
    let (connection, identity) = connect_as_node(&cluster, &cluster.address(1)).await;
    let (mut send, mut frames) = open_version_1(&connection, None).await;
    assert_eq!(frames.next().await.unwrap().decode::<HelloReply>().unwrap().version, 1);
    frame::write(&mut send, [OutgoingFrame::of(&GetRelease).with_id(1)]).await.unwrap();
    assert_eq!(frames.next().await.unwrap().decode::<Refusal>().unwrap().code(), ErrorCode::UnsupportedVersion);
    frame::write(&mut send, [OutgoingFrame::of(&api::GetNodeStatus).with_id(2)]).await.unwrap();
    assert_eq!(frames.next().await.unwrap().decode::<api::NodeStatus>().unwrap().version, VERSION);

    for address in [cluster.address(1), cluster.settings(1).controller_address().unwrap().to_string()] {
        let (connection, _) = connect_as_node(&cluster, &address).await;
        let (_send, mut frames) = open_version_1(&connection, Some(identity)).await;
        let refusal = frames.next().await.unwrap().decode::<Refusal>().unwrap();
        assert_eq!(refusal.code(), ErrorCode::StaleBrokerEpoch);
        assert!(refusal.message.contains("start it with a newer Abreast"), "{refusal}");
    }
}

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct OfALaterRelease<const KIND: u16>;

impl<const KIND: u16> Message for OfALaterRelease<KIND> {
    const KIND: u16 = KIND;
    const VERSION: u16 = 9;
}

#[tokio::test]
async fn an_unknown_message_ends_neither_a_request_stream_nor_a_replication_link() {
    let cluster = nodes(2).start().await;
    let caller = Caller::spawn(cluster.raw(1).await);
    let known_kinds = [
        OutgoingFrame::of(&OfALaterRelease::<{ api::Produce::KIND }>),
        OutgoingFrame::of(&OfALaterRelease::<{ api::Fetch::KIND }>),
    ];
    for request in known_kinds {
        let refusal = caller.send(request).await.unwrap().decode::<Refusal>().unwrap();
        assert_eq!(refusal.code(), ErrorCode::UnsupportedVersion);
    }
    assert!(caller.call(&api::GetNodeStatus).await.unwrap().serving);

    let (connection, identity) = connect_as_node(&cluster, &cluster.address(1)).await;
    let (mut link, _) = hello::open(&connection, Purpose::Replication, Some(identity)).await.unwrap();
    let position = Position { offset: Offset(0), last_epoch: None, restarted: false };
    let fetch = FollowerEntry {
        partition: PartitionId { topic: TopicId(77), index: 0 },
        cursor: Cursor::default(),
        message: FollowerMessage::Fetch { position, ack: Ack::default() },
    };
    let frames = [OutgoingFrame::of(&OfALaterRelease::<12>), OutgoingFrame::of(&FromFollower(vec![fetch]))];
    frame::write(&mut link.send, frames).await.unwrap();
    let FromLeader(entries) = link.frames.next().await.unwrap().decode().unwrap();
    assert_eq!(entries[0].message, LeaderMessage::NotLeader);
}
