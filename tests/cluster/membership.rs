//! Changing which nodes make up a cluster, and asking whether it can spare one.

use crate::harness::*;
use crate::under_load::*;

impl Cluster {
    /// Gives a node the controller role, so that it stands by.
    async fn promote(&mut self, node: u32) {
        self.stop([node]).await;
        let voters = self.settings(node).voters.iter().map(|voter| format!("{}@{}", voter.node, voter.address));
        let own = self.settings(node).listener().with_port(self.settings(node).listener().port + 20);
        let voters = voters.chain([format!("{node}@{own}")]).collect::<Vec<_>>().join(",");
        let settings = pairs(&[("process.roles", "broker,controller"), ("controller.quorum.voters", &voters)]);
        self.nodes.layout.set(NodeId(node), &settings).unwrap();
        self.start([node]).await;
    }

    async fn voters(&self) -> Vec<NodeId> {
        self.admin
            .health()
            .await
            .unwrap()
            .nodes
            .iter()
            .filter(|node| node.voter.is_some())
            .map(|node| node.id)
            .collect()
    }

    fn exit_code(&self, line: &str) -> (i32, String) {
        let output = self.run(line, b"");
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    }
}

#[tokio::test]
async fn the_active_controller_is_replaced_drained_and_removed_under_load_and_cannot_come_back() {
    let mut cluster = nodes(4).secure().start().await;
    let (workload, old) = (loaded(&cluster).await, cluster.controller().await);
    assert_fails(cluster.run(&format!("cluster remove {old}"), b""), &["replace-voter"]);
    assert_fails(cluster.run(&format!("cluster replace-voter {old} 4"), b""), &["process.roles"]);
    cluster.promote(4).await;
    cluster.succeeds(&format!("cluster replace-voter {old} 4"), b"");
    let others: Vec<_> = ids([1, 2, 3, 4]).into_iter().filter(|node| node.0 != old).collect();
    assert_eq!(cluster.voters().await, others);
    assert_eq!(
        cluster.admin.remove_node(NodeId(old)).await.unwrap_err().code(),
        Some(ErrorCode::ReassignmentInProgress)
    );

    cluster.succeeds(&format!("cluster remove {old}"), b"");
    assert!(eventually(async || cluster.nodes.reap().pop().ok_or("it still runs")).await.1.success());
    assert_eq!(cluster.admin.health().await.unwrap().nodes.iter().map(|node| node.id).collect::<Vec<_>>(), others);
    let mut again = program("serve --config");
    again.arg(cluster.nodes.layout.config_file(NodeId(old)));
    assert_fails(run(again, b""), &["has been removed from the cluster"]);
    let read = |path| std::fs::read(path).unwrap();
    let as_it = cluster
        .stranger()
        .client_certificate(read(&cluster.settings(old).certificate), read(&cluster.settings(old).key));
    assert_eq!(as_it.connect().await.unwrap_err().code(), Some(ErrorCode::SaslAuthenticationFailed));

    // The new voter's vote is needed now.
    cluster.kill([others[0].0]);
    cluster.admin.alter_topic("t", TopicChange::new().set("retention.ms", -1)).await.unwrap();
    acks_resume(&workload).await;
    assert_nothing_amiss(workload).await;
}

#[tokio::test]
async fn nodes_find_the_voters_when_none_in_their_files_is_left() {
    let mut cluster = nodes(3).dedicated(1).start().await;
    cluster.topic("t", [1, 3], &[]).await;
    cluster.promote(2).await;
    cluster.stop([3]).await;
    cluster.succeeds("cluster set-voters 2", b"");
    // Node 3 was away, and is told by the old voter.
    cluster.start([3]).await;
    cluster.succeeds("cluster remove 4", b"");
    eventually(async || cluster.nodes.reap().pop().ok_or("it still runs")).await;
    cluster.stop([1, 3]).await;
    cluster.stop([2]).await;
    let impostor = std::net::UdpSocket::bind(cluster.settings(4).controller_address().unwrap().to_string()).unwrap();
    cluster.start([1, 2, 3]).await;
    cluster.write("t", 0..5).await;
    assert_eq!((cluster.controller().await, cluster.read("t").await), (2, numbers(0..5)));
    impostor.set_nonblocking(true).unwrap();
    assert!(impostor.recv(&mut [0]).is_err(), "a node called the removed voter");
    assert_fails(cluster.run("cluster set-voters 1,2", b""), &["1, 3 or 5"]);
}

#[tokio::test]
async fn a_dead_voter_is_replaced_and_a_dead_node_removed() {
    let mut cluster = nodes(4).start().await;
    cluster.topic("t", [1, 2, 3], &[("min.insync.replicas", "2")]).await;
    cluster.write("t", 0..50).await;
    cluster.promote(4).await;
    cluster.kill([1]);
    eventually(async || {
        holds(cluster.admin.health().await.unwrap(), |it| it.controller.is_some_and(|node| node.0 != 1))
    })
    .await;
    cluster.succeeds("cluster replace-voter 1 4", b"");
    cluster.succeeds("cluster remove 1", b"");
    cluster.succeeds("cluster status --wait", b"");
    cluster.until_identical([2, 3, 4], "1-0").await;
}

#[tokio::test]
async fn a_draining_node_takes_no_new_replicas_until_that_is_cancelled() {
    let cluster = nodes(3).start().await;
    cluster.topic("everywhere", [1, 2, 3], &[]).await;
    assert_fails(cluster.run("cluster drain 3", b""), &["everywhere needs 3 nodes"]);
    cluster.admin.delete_topic("everywhere").await.unwrap();
    cluster.topic("t", [3], &[]).await;
    cluster.write("t", 0..100).await;
    cluster.succeeds("cluster drain 3 --throttle 1 --no-wait", b"");
    cluster.admin.create_topic(NewTopic::new("new").partitions(6).replication_factor(2)).await.unwrap();
    assert_eq!(cluster.admin.health().await.unwrap().nodes[2].replicas, 1);
    assert_fails(cluster.run("topics create --topic x --replica-assignment 3", b""), &["being drained"]);
    cluster.succeeds("cluster drain 3 --cancel", b"");
    assert_eq!(cluster.partition("t").await.replicas, ids([3]));
    cluster.topic("x", [3], &[]).await;
}

#[tokio::test]
async fn status_and_safe_to_stop_answer_by_exit_code() {
    let mut cluster = nodes(3).start().await;
    cluster.topic("t", [1, 2, 3], &[("min.insync.replicas", "2")]).await;
    assert!(cluster.exit_code("cluster status --wait").1.starts_with("Healthy: 3 nodes, 1 partition"));
    assert_eq!(cluster.exit_code("cluster safe-to-stop 2 --wait").0, 0);
    assert_eq!(cluster.exit_code("cluster status --nodes 4").0, 3);
    assert_eq!(cluster.exit_code("cluster safe-to-stop 9").0, 1);

    cluster.stop([3]).await;
    eventually(async || {
        holds(cluster.exit_code("cluster safe-to-stop 2"), |(_, said)| said.contains("1 of the 3 controller voters"))
    })
    .await;
    let (code, said) = cluster.exit_code("cluster safe-to-stop 2");
    assert!(code == 3 && said.contains("below min.insync.replicas: t-0"), "{said}");
    let (code, said) = cluster.exit_code("cluster status --json");
    let status: serde_json::Value = serde_json::from_str(&said).unwrap();
    assert_eq!(
        (code, &status["partitions"]["under_replicated"], &status["nodes"][2]["state"]),
        (3, &1.into(), &"stopped".into())
    );
    assert_eq!(cluster.exit_code("cluster safe-to-stop 3 --wait").0, 0);

    cluster.start([3]).await;
    assert_eq!(cluster.exit_code("cluster safe-to-stop 2 --wait").0, 0);
    cluster.topic("lone", [2], &[]).await;
    assert!(cluster.exit_code("cluster safe-to-stop 2").1.contains("would have no leader: lone-0"));
    cluster.kill([2, 3]);
    eventually(async || {
        holds(cluster.exit_code("cluster status"), |(code, said)| *code == 3 && said.contains("no controller"))
    })
    .await;
    assert_eq!(cluster.exit_code("cluster safe-to-stop 1").0, 3);
}

#[tokio::test]
async fn safe_to_stop_counts_a_stopping_node_as_gone_and_a_silent_one_as_needed() {
    let mut cluster = nodes(3).dedicated(1).start().await;
    let topic = NewTopic::new("t").partitions(600).replication_factor(3).set("min.insync.replicas", 2);
    let admin = cluster.admin.clone();
    admin.create_topic(topic).await.unwrap();
    let ask_once_it_hands_over = async {
        let led = async || admin.health().await.unwrap().nodes[0].leaders;
        eventually(async || holds(led().await, |&count| count < 200)).await;
        admin.reasons_not_to_stop(NodeId(2)).await.unwrap()
    };
    let (_, reasons) = tokio::join!(cluster.stop([1]), ask_once_it_hands_over);
    assert!(reasons[0].starts_with("600 partitions would be below"), "{reasons:?}");

    cluster.admin.delete_topic("t").await.unwrap();
    cluster.topic("lone", [2], &[]).await;
    cluster.pause(2).await;
    eventually(async || holds(admin.health().await.unwrap().offline, |&count| count == 1)).await;
    assert_eq!(admin.reasons_not_to_stop(NodeId(2)).await.unwrap(), ["1 partition would have no leader: lone-0"]);
}

#[tokio::test]
async fn a_replaced_voter_stands_by_and_cannot_be_replaced_again() {
    let mut cluster = nodes(4).start().await;
    cluster.promote(4).await;
    cluster.succeeds("cluster replace-voter 1 4", b"");
    for wrong in ["1 4", "99 2", "2 3"] {
        assert_fails(cluster.run(&format!("cluster replace-voter {wrong}"), b""), &["the voters are 2,3,4"]);
    }
    cluster.succeeds("cluster replace-voter 4 1", b"");
    assert_eq!(cluster.voters().await, ids([1, 2, 3]));
}
