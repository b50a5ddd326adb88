//! Commands that reach a cluster only through forwarded TCP ports, as `kubectl port-forward` gives.

use tokio::net::{TcpListener, TcpSocket};

use crate::harness::*;
use crate::namespaces::{drop_packets, filter_packets};

/// The firewall lets only this address connect to the nodes.
const FORWARDER: &str = "127.0.0.2";

/// Returns the address that is forwarded to the node.
async fn forward(cluster: &Cluster, node: u32) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let target = cluster.address(node).parse().unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(format!("{FORWARDER}:0").parse().unwrap()).unwrap();
            let mut node = socket.connect(target).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut node).await });
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs tests/in-namespaces"]
async fn a_command_works_through_forwarded_ports_or_says_which_node_it_cannot_reach() {
    let setup = nodes(2).set(("replication.transport", "quic")).set(("group.initial.rebalance.delay.ms", "0"));
    let cluster = setup.set(("offsets.topic.replication.factor", "2")).start().await;
    let first = forward(&cluster, 1).await;
    let both = format!("{first},{}", forward(&cluster, 2).await);
    let through = |bootstrap: &str, line: &str, input: &[u8]| {
        run(program(&format!("{line} --transport tcp --bootstrap-server {bootstrap}")), input)
    };
    let succeeds = |bootstrap: &str, line: &str, input: &[u8]| {
        let output = through(bootstrap, line, input);
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let ports = [1, 2].map(|node| cluster.settings(node).listener().port.to_string()).join(",");
    for verdict in ["reject", "drop"] {
        filter_packets(&[format!("ip saddr != {FORWARDER} tcp dport {{ {ports} }}")], verdict);
        succeeds(&first, &format!("topics create --topic {verdict} --replica-assignment 1:2,2:1"), b"");
        succeeds(&first, &format!("produce --topic {verdict} --partition 0"), b"a\n");
        let read = format!("consume --topic {verdict} --from-beginning --until-end");
        assert_eq!(succeeds(&first, &format!("{read} --partition 0"), b""), "a\n");

        let to_second = format!("produce --topic {verdict} --partition 1");
        let refused = through(&first, &format!("{to_second} --timeout-ms 5000"), b"lost\n");
        assert_fails(refused, &["node 2 advertises", "forward one to each node"]);
        succeeds(&both, &to_second, b"a\n");
        assert_eq!(succeeds(&both, &format!("{read} --group g"), b""), "a\na\n");
    }
    drop_packets(&[]);
    let on_quic = run(program(&format!("topics list --bootstrap-server {first}")), b"");
    assert_fails(on_quic, &["the port is forwarded", "--transport tcp"]);
}
