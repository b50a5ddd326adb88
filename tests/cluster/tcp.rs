//! The TCP transport. Node 2 of most other tests' clusters replicates over it too.

use std::io::{Read, Write};

use abreast_net::hello::{self, NodeIdentity, Purpose};
use abreast_net::tls::ClientTls;
use abreast_net::{Dialer, NetError, tcp};
use abreast_record::NodeEpoch;
use futures_util::TryStreamExt;

use crate::credentials::connect;
use crate::harness::*;
use crate::under_load::*;

const TCP: (&str, &str) = ("replication.transport", "tcp");

impl Cluster {
    /// Waits until the node has links to leaders, and all of them use this transport.
    pub async fn until_links_use(&self, node: u32, transport: &str) {
        let in_use = || {
            let metrics = self.get(node, "/metrics").1;
            let open = metrics.lines().filter(|line| !line.ends_with(" 0"));
            let labels = open.filter_map(|line| line.strip_prefix("abreast_replication_links{transport=\""));
            labels.map(|rest| rest.split('"').next().unwrap().to_owned()).collect::<Vec<_>>()
        };
        eventually(async || holds(in_use(), |in_use| *in_use == [transport])).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn nodes_change_their_transport_one_by_one_under_load() {
    let mut cluster = nodes(3).set(("replication.transport", "quic")).start().await;
    let workload = loaded(&cluster).await;
    for (node, transport) in [(1, "tcp"), (2, "tcp"), (3, "tcp"), (1, "quic")] {
        cluster.stop([node]).await;
        cluster.nodes.layout.set(NodeId(node), &pairs(&[("replication.transport", transport)])).unwrap();
        cluster.start([node]).await;
        until_all_in_sync(&cluster).await;
        cluster.until_links_use(node, transport).await;
        acks_resume(&workload).await;
    }
    assert_nothing_amiss(workload).await;
}

#[tokio::test]
async fn a_client_logs_in_reaches_every_shard_and_outlives_a_leader() {
    let mut cluster = nodes(3).secure().set(TCP).set(("super.users", "User:admin;User:ann")).start().await;
    cluster.admin.set_password("ann", "right").await.unwrap();
    let with_password = |password| cluster.stranger().transport(Transport::Tcp).password("ann", password).connect();
    let client = eventually(async || with_password("right").await).await;
    assert_eq!(with_password("wrong").await.unwrap_err().code(), Some(ErrorCode::SaslAuthenticationFailed));

    client.admin().create_topic(NewTopic::new("t").partitions(12).replication_factor(3)).await.unwrap();
    let producer = client.producer().build();
    for round in 0..2 {
        for partition in 0..12 {
            producer.send("t", Record::new(vec![round; 600_000]).partition(partition)).await.unwrap();
        }
        producer.flush().await.unwrap();
        cluster.kill([2]);
    }
    let consumer = client.consumer("t").start(Position::Beginning).until_end().build().await.unwrap();
    let records: Vec<_> = consumer.try_collect().await.unwrap();
    assert_eq!(records.len(), 24);
    assert!(records.iter().all(|record| record.value == Some(vec![record.offset.0 as u8; 600_000].into())));
}

#[tokio::test]
async fn the_rules_of_trust_are_those_of_quic() {
    let cluster = Cluster::with_secrets().await;
    let authority = std::fs::read(cluster.file("ca.pem")).unwrap();
    let open = async |authority: &[u8], pem: Option<&[u8]>, node, purpose, claim| {
        let dialer = Dialer::new(ClientTls::new(Some(authority), pem.map(|pem| (pem, pem))).unwrap());
        let connection = dialer.connect_tcp(&cluster.address(1), 0, node).await?;
        hello::open(&connection, purpose, claim).await.map(drop)
    };
    let admin = cluster.certificate("admin");
    assert_eq!(open(&authority, Some(&admin), Some(NodeId(1)), Purpose::Requests, None).await, Ok(()));

    let claim =
        NodeIdentity { cluster: cluster.settings(1).cluster_id.id().unwrap(), node: NodeId(1), epoch: NodeEpoch(1) };
    let named_as_node = cluster.certificate("node-1.abreast.internal");
    for (pem, purpose, claim) in [
        (None, Purpose::Requests, None),
        (Some(&admin[..]), Purpose::Replication, None),
        (Some(&admin[..]), Purpose::Replication, Some(claim)),
        (Some(&named_as_node[..]), Purpose::Replication, Some(claim)),
    ] {
        let outcome = open(&authority, pem, None, purpose, claim).await;
        assert!(matches!(outcome, Err(NetError::Refused(_))), "{purpose:?}: {outcome:?}");
    }

    let mut untrusted = vec![open(&authority, Some(&admin), Some(NodeId(2)), Purpose::Requests, None).await];
    for (_, pem) in cluster.bad_certificates() {
        untrusted.push(open(&authority, Some(&pem), None, Purpose::Requests, None).await);
    }
    let other = abreast_net::issue::Authority::generate(claim.cluster).unwrap().certificate;
    untrusted.push(open(other.as_bytes(), Some(&admin), None, Purpose::Requests, None).await);
    assert!(untrusted.iter().all(|outcome| matches!(outcome, Err(NetError::Untrusted(_)))), "{untrusted:?}");
}

#[tokio::test]
async fn a_bad_preamble_ends_only_its_own_connection() {
    let cluster = nodes(1).start().await;
    let preamble = |shard: u16| [&tcp::MAGIC[..], &shard.to_be_bytes()].concat();
    for bytes in [b"\xAB-------".to_vec(), preamble(3), preamble(u16::MAX), [preamble(2), vec![7; 100]].concat()] {
        let mut stream = connect(&cluster.address(1));
        stream.write_all(&bytes).unwrap();
        let ended = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(ended, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ended:?}");
    }
    cluster.succeeds("topics list --transport TCP", b"");
}

#[tokio::test]
async fn clients_that_use_up_the_connections_do_not_stop_replication() {
    for limit in ["max.connections", "max.connections.per.ip"] {
        let cluster = nodes(2).set(TCP).set((limit, "20")).start().await;
        cluster.topic("first", [1], &[]).await;
        cluster.write("first", 0..1).await;
        let _idle: Vec<_> = (0..20).map(|_| connect(&cluster.address(1))).collect();
        let with_tcp = || cluster.run("produce --topic first --transport tcp --timeout-ms 500", b"x");
        eventually(async || holds(with_tcp(), |output| !output.status.success())).await;
        cluster.topic("t", [1, 2], &[]).await;
        cluster.until_links_use(2, "tcp").await;
    }
}
