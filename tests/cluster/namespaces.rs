//! Tests that mount a file system, or drop or delay packets. `tests/in-namespaces` runs them in namespaces of their own.

#[path = "../support/line.rs"]
mod line;

use std::io::Read;
use std::process::Command;
use std::time::Duration;

use self::line::Line;
use crate::harness::*;
use crate::under_load::*;

fn system(program: &str, arguments: &[&str]) {
    assert!(std::env::var_os(line::INSIDE).is_some(), "run this through tests/in-namespaces");
    let output = Command::new(program).args(arguments).output().unwrap();
    assert!(output.status.success(), "{program} {arguments:?}: {output:?}");
}

fn ports_of(cluster: &Cluster, node: u32) -> String {
    line::ports_of(&cluster.nodes, NodeId(node)).unwrap().iter().map(u16::to_string).collect::<Vec<_>>().join(",")
}

/// Replaces all rules with these, each of which drops what it matches.
pub fn drop_packets(matches: &[String]) {
    filter_packets(matches, "drop");
}

pub fn filter_packets(matches: &[String], verdict: &str) {
    let rules: String = matches.iter().map(|matching| format!("{matching} {verdict}; ")).collect();
    system(
        "nft",
        &[&format!(
            "flush ruleset; table ip faults {{ chain arriving {{ type filter hook input priority 0; {rules} }}; }}"
        )],
    );
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn nothing_is_lost_through_partitions_and_packet_loss_on_quic() {
    partitions_and_packet_loss("quic").await;
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn nothing_is_lost_through_partitions_and_packet_loss_on_tcp() {
    partitions_and_packet_loss("tcp").await;
}

async fn partitions_and_packet_loss(transport: &str) {
    let cluster = nodes(3).set(("replica.stall.time.max.ms", "250")).set(("replica.lag.time.max.ms", "5000"));
    let cluster = cluster.set(("replication.transport", transport)).start().await;
    let workload = loaded(&cluster).await;
    let between =
        |from, to| format!("th sport {{ {} }} th dport {{ {} }}", ports_of(&cluster, from), ports_of(&cluster, to));
    for (victim, one, other, both_ways) in [(1, 2, 3, true), (2, 3, 1, false), (3, 1, 2, true), (1, 2, 3, false)] {
        // Clients still reach the victim, which goes on believing that it leads.
        let mut rules = vec![between(victim, one), between(victim, other)];
        rules.extend([between(one, victim), between(other, victim)].into_iter().filter(|_| both_ways));
        drop_packets(&rules);
        let is_out = |topic: &TopicDescription| {
            topic.partitions.iter().all(|partition| !partition.isr.contains(&NodeId(victim)))
        };
        eventually(async || holds(cluster.admin.describe_topic("t").await.unwrap(), is_out)).await;
        acks_resume(&workload).await;
        drop_packets(&[]);
        until_all_in_sync(&cluster).await;
    }

    drop_packets(&["meta l4proto { udp, tcp } numgen random mod 100 < 10".into()]);
    let target = workload.acked() + 5000;
    eventually(async || holds(workload.acked(), |&acked| acked >= target)).await;
    drop_packets(&[]);
    until_all_in_sync(&cluster).await;
    assert_nothing_amiss(workload).await;
    cluster.succeeds("verify --topic t", b"");
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn a_firewall_between_a_node_and_the_controller_fences_nobody() {
    for verdict in ["reject", "drop"] {
        let mut cluster = nodes(3).dedicated(3).start().await;
        cluster.topic("t", [1, 2, 3], &[]).await;
        let controller = cluster.controller().await;
        let first = cluster.next_event().await;
        let port = cluster.settings(controller).controller_address().unwrap().port;
        let rules = [
            format!("udp sport {{ {} }} udp dport {port}", ports_of(&cluster, 1)),
            // The controller's probes come from a new port each time.
            format!(
                "udp dport {} udp sport != {{ {} }} udp length 9",
                cluster.settings(1).listener().port,
                ports_of(&cluster, 1)
            ),
        ];
        filter_packets(&rules, verdict);
        // Twice the session timeout.
        tokio::time::sleep(Duration::from_secs(5)).await;
        assert_eq!(cluster.event_texts(first, &["node", "leader", "isr_leave"]).await, [""; 0]);

        // The node still learns of changes, and its own requests still reach the controller.
        cluster.topic("later", [1, 2, 3], &[]).await;
        cluster.kill([2]);
        cluster.until_isr("later", [1, 3]).await;
        cluster.start([2]).await;
        cluster.write("later", 0..10).await;
        cluster.until_level("later").await;
        assert_eq!(cluster.partition("t").await.leader, Some(NodeId(1)));
        drop_packets(&[]);
    }
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn voters_that_are_cut_off_from_the_controller_one_after_the_other_depose_nobody() {
    let cluster = nodes(3).start().await;
    cluster.topic("t", [1, 2, 3], &[]).await;
    let controller = cluster.controller().await;
    let first = cluster.next_event().await;
    let to_controller_port = |from, to| {
        let port = cluster.settings(to).controller_address().unwrap().port;
        format!("udp sport {{ {} }} udp dport {port}", ports_of(&cluster, from))
    };
    for voter in (1..=3).filter(|&node| node != controller) {
        filter_packets(&[to_controller_port(voter, controller), to_controller_port(controller, voter)], "reject");
        // Longer than the session timeout, and than Raft's own timer.
        tokio::time::sleep(Duration::from_secs(4)).await;
        cluster.write("t", 0..10).await;
        drop_packets(&[]);
        cluster.succeeds("cluster status --wait", b"");
        // The controller must hear this voter again before it loses the other one.
        for round in 0..30 {
            cluster.admin.alter_topic("t", TopicChange::new().set("segment.ms", 100_000 + round)).await.unwrap();
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    assert_eq!(cluster.event_texts(first, &["controller", "node", "leader", "isr_leave"]).await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn the_controller_stays_while_every_answer_to_its_raft_heartbeats_is_late() {
    // Raft's heartbeats are then 400 ms apart, and a round trip takes 440 ms.
    let line = Line::open(Duration::from_millis(220), 0.0).unwrap();
    let cluster = nodes(3).set(NO_FENCING).set(("controller.quorum.election.timeout.ms", "600")).start().await;
    cluster.topic("t", [1, 2, 3], &[]).await;
    let first = cluster.next_event().await;
    for node in 1..=3 {
        let port = cluster.settings(node).controller_address().unwrap().port;
        line.divert(&format!("dport {port}")).unwrap();
        line.divert(&format!("sport {port}")).unwrap();
    }
    // Over twice the time after which a controller that hears no majority resigns.
    tokio::time::sleep(Duration::from_secs(4)).await;
    cluster.admin.alter_topic("t", TopicChange::new().set("segment.ms", 100_000)).await.unwrap();
    assert_eq!(cluster.event_texts(first, &["controller"]).await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn a_full_disk_refuses_writes_while_reads_retention_and_restart_go_on() {
    let mut cluster = nodes(1).set(("log.retention.check.interval.ms", "100")).start().await;
    cluster.stop([1]).await;
    let (data, copy) =
        (cluster.data(1).display().to_string(), cluster.data(1).with_extension("copy").display().to_string());
    system("mv", &[&data, &copy]);
    system("mount", &["--mkdir", "-t", "tmpfs", "-o", "size=48m", "small", &data]);
    system("cp", &["-a", &format!("{copy}/."), &data]);
    cluster.start([1]).await;
    cluster.topic("t", [1], &[("segment.bytes", "1000000")]).await;

    let producer = cluster.client.producer().delivery_timeout(Duration::from_secs(3)).build();
    let write = async || producer.send("t", Record::new(vec![b'x'; 100_000])).await?.await;
    let mut acked = 0;
    while write().await.is_ok() {
        acked += 1;
    }
    let refused = write().await.unwrap_err();
    assert!(refused.to_string().contains("disk is full") && !refused.may_have_landed(), "{refused}");
    assert!(acked > 100 && cluster.records("t").await.len() == acked);
    let status =
        eventually(async || holds(cluster.run("cluster status", b""), |output| !output.status.success())).await;
    assert!(String::from_utf8_lossy(&status.stdout).contains("node 1's disk is full"), "{status:?}");
    // Something else takes the last of the room.
    std::io::copy(&mut std::io::repeat(1), &mut std::fs::File::create(cluster.data(1).join("other")).unwrap())
        .unwrap_err();

    cluster.stop([1]).await;
    cluster.start([1]).await;
    assert_eq!(cluster.reasons("t", "possible_loss").await, []);
    cluster.kill([1]);
    cluster.start([1]).await;
    assert_eq!(cluster.records("t").await.len(), acked);
    cluster.admin.alter_topic("t", TopicChange::new().set("retention.bytes", 5_000_000)).await.unwrap();
    eventually(async || write().await).await;
    cluster.succeeds("cluster status --wait", b"");
    let events = cluster.admin.events(None, 0, Duration::ZERO).await.unwrap().events;
    let of_disk: Vec<_> = events.iter().map(|event| &*event.reason).filter(|it| it.starts_with("disk_")).collect();
    assert!(matches!(of_disk[..], ["disk_full", .., "disk_freed"]), "{of_disk:?}");
    cluster.stop([1]).await;
    system("umount", &[&data]);
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn a_cluster_forms_and_serves_over_long_lossy_links() {
    let line = Line::open(Duration::from_millis(20), 0.01).unwrap();
    line.divert("dport 1-65534").unwrap();
    let cluster = nodes(3).start().await;
    assert_nothing_amiss(loaded(&cluster).await).await;
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn a_follower_that_is_a_second_late_is_evicted_early_unless_the_topic_opts_out() {
    for transport in ["quic", "tcp"] {
        late_follower(transport).await;
    }
}

async fn late_follower(transport: &str) {
    let line = Line::open(Duration::from_secs(1), 0.0).unwrap();
    let cluster = nodes(3).dedicated(1).set(NO_FENCING).set(("replication.transport", transport)).start().await;
    cluster.topic("early", [1, 2, 3], &[("replica.stall.time.max.ms", "250")]).await;
    cluster.topic("patient", [1, 2, 3], &[]).await;
    // Both partitions must have their links before the follower's ports are looked up.
    cluster.write("early", 0..1).await;
    cluster.write("patient", 0..1).await;
    line.divert_replication(&cluster.nodes, NodeId(1), NodeId(3)).unwrap();
    let writing = async || {
        cluster.write("early", 0..1).await;
        holds(cluster.reasons("early", "isr_leave").await, |reasons| !reasons.is_empty())
    };
    assert_eq!(eventually(writing).await, [because(3, "stalled")]);
    cluster.write("patient", 1..3).await;
    assert_eq!(cluster.partition("patient").await.log_ends[&NodeId(3)], Some(Offset(3)));
    assert_eq!(cluster.reasons("patient", "isr_leave").await, []);
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn records_flow_on_tcp_where_udp_reaches_only_the_controllers() {
    let cluster = nodes(3).set(("replication.transport", "tcp")).start().await;
    let controllers = [1, 2, 3].map(|node| cluster.settings(node).controller_address().unwrap().port.to_string());
    drop_packets(&[format!("udp sport != {{ {0} }} udp dport != {{ {0} }}", controllers.join(","))]);
    let with_tcp = |line: &str, input| cluster.succeeds(&format!("{line} --transport tcp"), input);
    with_tcp("topics create --topic t --partitions 6 --replication-factor 3 --config min.insync.replicas=3", b"");
    with_tcp("produce --topic t", b"one\n");
    assert_eq!(with_tcp("consume --topic t --from-beginning --until-end", b""), b"one\n");
    assert_fails(cluster.run("topics list --timeout-ms 500", b""), &["TCP transport"]);
    with_tcp("doctor", b"");
    drop_packets(&[]);
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn a_follower_that_cannot_reach_the_tcp_port_says_so_and_uses_quic_until_it_can() {
    let cluster = nodes(2).set(("replication.transport", "tcp")).start().await;
    drop_packets(&[format!("tcp dport {}", cluster.settings(1).listener().port)]);
    cluster.topic("t", [1, 2], &[("min.insync.replicas", "2")]).await;
    cluster.write("t", 0..10).await;
    cluster.until_links_use(2, "quic").await;
    assert!(cluster.log(2).contains("check the firewall"));
    drop_packets(&[]);
    cluster.until_links_use(2, "tcp").await;
}

/// While this is held, whoever else opens the file waits.
fn lease(path: &std::path::Path) -> std::process::Child {
    let script = r#"open(my $f, "+<", $ARGV[0]) or die; $SIG{IO} = "IGNORE"; fcntl($f, 1024, 1) or die; $| = 1; print "x"; <STDIN>"#;
    let (mut perl, piped) = (std::process::Command::new("perl"), std::process::Stdio::piped);
    let mut holder = perl.args(["-e", script]).arg(path).stdin(piped()).stdout(piped()).spawn().unwrap();
    holder.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    holder
}

#[tokio::test]
#[ignore = "needs Perl, and is run by tests/in-namespaces"]
async fn health_is_up_with_progress_while_a_log_is_slow_to_recover() {
    let mut cluster = nodes(1).start().await;
    for topic in ["a", "b", "c"] {
        cluster.topic(topic, [1], &[]).await;
        cluster.write(topic, 0..1).await;
    }
    cluster.stop([1]).await;
    let mut holder = lease(&cluster.data(1).join("partitions/2-0/checkpoint"));
    cluster.nodes.start(NodeId(1)).unwrap();
    eventually(async || std::net::TcpStream::connect(cluster.http(1))).await;
    let expected = r#"{"controller":1,"node":1,"recovery":{"logs":3,"recovered":2},"state":"recovering"}"#;
    eventually(async || holds(cluster.get(1, "/health"), |(status, body)| (*status, body.trim()) == (200, expected)))
        .await;
    assert_eq!(cluster.get(1, "/ready").0, 503);
    holder.wait().unwrap();
    eventually(async || holds(cluster.get(1, "/ready"), |(status, body)| *status == 200 && body.contains("serving")))
        .await;
}

/// Puts a file over one of the system's, until this is dropped.
struct Overlay(&'static str, #[expect(dead_code)] tempfile::TempDir);

impl Overlay {
    fn new(path: &'static str, text: &str) -> Overlay {
        let directory = scratch();
        let file = directory.path().join("file");
        std::fs::write(&file, text).unwrap();
        system("mount", &["--bind", file.to_str().unwrap(), path]);
        Overlay(path, directory)
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        system("umount", &[self.0]);
    }
}

/// Answers every question for an IPv4 address with 127.0.0.1, and any other question with no address.
fn serve_names(socket: std::net::UdpSocket) {
    let mut buffer = [0; 512];
    while let Ok((len, client)) = socket.recv_from(&mut buffer) {
        let mut answer = buffer[..len].to_vec();
        let is_ipv4 = answer.ends_with(&[0, 1, 0, 1]);
        answer[2..8].copy_from_slice(&[0x81, 0x80, 0, 1, 0, is_ipv4.into()]);
        answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1].into_iter().filter(|_| is_ipv4));
        socket.send_to(&answer, client).unwrap();
    }
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn a_node_joins_and_a_client_connects_although_the_first_name_server_is_silent() {
    let _settings = Overlay::new("/etc/resolv.conf", "nameserver 127.0.0.53\nnameserver 127.0.0.54\n");
    let [_silent, working] =
        ["127.0.0.53:53", "127.0.0.54:53"].map(|address| std::net::UdpSocket::bind(address).unwrap());
    std::thread::spawn(|| serve_names(working));
    let mut cluster = nodes(2).dedicated(1).start().await;
    cluster.topic("t", [1, 2], &[("min.insync.replicas", "2")]).await;
    let names = [1, 2].map(|node| cluster.address(node).replace("127.0.0.1", &format!("node-{node}.test")));
    cluster.stop([1, 2]).await;
    for (node, name) in [1, 2].into_iter().zip(&names) {
        cluster.nodes.layout.set(NodeId(node), &pairs(&[("advertised.listeners", name)])).unwrap();
        cluster.nodes.start(NodeId(node)).unwrap();
    }
    let output = run(program(&format!("cluster status --wait=60 --bootstrap-server {}", names[0])), b"");
    assert!(output.status.success(), "{output:?}");
    let output = run(program(&format!("produce --topic t --bootstrap-server {}", names[0])), b"x");
    assert!(output.status.success(), "{output:?}");
    assert!((cluster.log(1) + &cluster.log(2)).contains("DNS took"));
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn a_host_whose_name_has_only_an_ipv6_address_is_reachable() {
    let _hosts = Overlay::new("/etc/hosts", "127.0.0.1 localhost\nfd00::7 six.test\n");
    system("ip", &["address", "add", "fd00::7/128", "dev", "lo", "nodad"]);
    let directory = scratch();
    let in_directory = |line| {
        let mut command = program(line);
        command.current_dir(directory.path());
        command
    };
    assert!(run(in_directory("init six.test --dir c"), b"").status.success());
    let mut node = in_directory("serve --config c/node-1/node.toml").spawn().unwrap();
    let status = "cluster status --wait=60 --bootstrap-server six.test:9092 --ca-file c/ca.pem --cert-file c/admin.pem";
    let output = run(in_directory(status), b"");
    let tcp = ["six.test:9092", "six.test:9102"].map(|address| std::net::TcpStream::connect(address).is_ok());
    node.kill().and(node.wait()).unwrap();
    assert!(output.status.success() && tcp == [true; 2], "{output:?}");
}
