//! Tests which certificates a node and a client accept, and the limit on new connections from one address.

use std::time::SystemTime;

use abreast_net::hello::{self, NodeIdentity, Purpose};
use abreast_net::issue::{Authority, DAY};
use abreast_net::quic::{self, Listener};
use abreast_net::tls::{ClientTls, Credentials};
use abreast_net::{Dialer, ErrorCode, NetError};
use abreast_record::{ClusterId, NodeEpoch, NodeId};

const CLUSTER: ClusterId = ClusterId(5);

fn credentials(authority: &Authority, node: u32) -> Credentials {
    let issued = authority.issue_node(NodeId(node), &[], SystemTime::now() + DAY).unwrap();
    Credentials::from_pem(
        NodeId(node),
        authority.certificate.as_bytes(),
        issued.certificate.as_bytes(),
        issued.key.as_bytes(),
    )
    .unwrap()
}

fn start_node_1(authority: &Authority) -> String {
    let listener =
        Listener::new(quic::bind("127.0.0.1:0".parse().unwrap()).unwrap(), &credentials(authority, 1), 100).unwrap();
    let address = listener.endpoint.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Some(mut incoming) = listener.accept().await {
            tokio::spawn(async move {
                let Some(connection) = incoming.handshake().await else { return };
                while let Ok(stream) = connection.accept_bi().await {
                    let _ = hello::accept(&connection, stream, CLUSTER, NodeId(1), |_, _, _| Ok(())).await;
                }
            });
        }
    });
    address
}

async fn open_stream(
    address: &str,
    trust: &ClientTls,
    purpose: Purpose,
    claim: Option<(ClusterId, u32)>,
) -> Result<NodeId, NetError> {
    let connection = Dialer::new(trust.clone()).connect(address, None).await?;
    let claim = claim.map(|(cluster, node)| NodeIdentity { cluster, node: NodeId(node), epoch: NodeEpoch(1) });
    Ok(hello::open(&connection, purpose, claim).await?.1.node)
}

fn code(outcome: Result<NodeId, NetError>) -> ErrorCode {
    let Err(NetError::Refused(refusal)) = outcome else { panic!("{outcome:?}") };
    refusal.code()
}

#[tokio::test]
async fn only_a_nodes_own_certificate_gives_its_rights() {
    let authority = Authority::generate(CLUSTER).unwrap();
    let address = start_node_1(&authority);
    let node_2 = credentials(&authority, 2).trust;
    let client = ClientTls::new(Some(authority.certificate.as_bytes()), None).unwrap();
    assert_eq!(open_stream(&address, &node_2, Purpose::Replication, Some((CLUSTER, 2))).await, Ok(NodeId(1)));
    assert_eq!(open_stream(&address, &client, Purpose::Requests, None).await, Ok(NodeId(1)));
    for (trust, claim) in [(&node_2, Some((CLUSTER, 3))), (&client, Some((CLUSTER, 2))), (&client, None)] {
        assert_eq!(
            code(open_stream(&address, trust, Purpose::Replication, claim).await),
            ErrorCode::ClusterAuthorizationFailed
        );
    }
    assert_eq!(
        code(open_stream(&address, &node_2, Purpose::Requests, Some((ClusterId(6), 2))).await),
        ErrorCode::InconsistentClusterId
    );
}

#[tokio::test]
async fn a_node_of_another_authority_or_id_is_not_trusted() {
    let authority = Authority::generate(CLUSTER).unwrap();
    let address = start_node_1(&authority);
    let other_ca = credentials(&Authority::generate(CLUSTER).unwrap(), 2).trust;
    assert!(matches!(open_stream(&address, &other_ca, Purpose::Requests, None).await, Err(NetError::Untrusted(_))));
    let wrong_node = Dialer::new(credentials(&authority, 2).trust).connect(&address, Some(NodeId(3))).await;
    assert!(matches!(wrong_node, Err(NetError::Untrusted(_))));
}

#[tokio::test]
async fn without_an_authority_a_client_reaches_only_loopback() {
    let address = start_node_1(&Authority::generate(CLUSTER).unwrap());
    let unchecked = ClientTls::new(None, None).unwrap();
    assert_eq!(open_stream(&address, &unchecked, Purpose::Requests, None).await, Ok(NodeId(1)));
    // The unspecified address is not loopback by the rule, and would lead to this very listener without it.
    let elsewhere = address.replace("127.0.0.1", "0.0.0.0");
    let outcome = open_stream(&elsewhere, &unchecked, Purpose::Requests, None).await;
    assert!(matches!(outcome, Err(NetError::Untrusted(why)) if why.contains("not a loopback address")));
}

#[tokio::test]
async fn incoming_connections_from_one_address_are_limited() {
    let authority = Authority::generate(CLUSTER).unwrap();
    let socket = quic::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let listener = Listener::new(socket, &credentials(&authority, 1), 10_000).unwrap();
    let address = listener.endpoint.local_addr().unwrap().to_string();
    let (sender, mut accepted) = tokio::sync::mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(incoming) = listener.accept().await {
            sender.send(incoming).ok().unwrap();
        }
    });
    let dialer = Dialer::new(ClientTls::new(Some(authority.certificate.as_bytes()), None).unwrap());
    for _ in 0..256 {
        dialer.connect(&address, None).await.unwrap();
    }
    assert!(dialer.connect(&address, None).await.is_err());
    drop(accepted.recv().await);
    dialer.connect(&address, None).await.unwrap();
}
