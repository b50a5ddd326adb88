//! A node whose data directory is put back from a copy that was taken while it ran.

use crate::harness::*;

const STRICT: [(&str, &str); 2] = [("min.insync.replicas", "2"), ("flush.messages", "1")];

impl Cluster {
    async fn back_up(&self, node: u32) {
        self.pause(node).await;
        copy_data(&self.data(node), &self.file("copy"));
        self.resume(node);
    }

    fn restore(&self, node: u32) {
        std::fs::remove_dir_all(self.data(node)).unwrap();
        std::fs::rename(self.file("copy"), self.data(node)).unwrap();
    }

    async fn until_healthy(&self) {
        eventually(async || holds(self.admin.health().await.unwrap().problems, Vec::is_empty)).await;
    }
}

async fn with_a_copy_of(node: u32) -> Cluster {
    let cluster = nodes(3).start().await;
    cluster.topic("t", [1, 2, 3], &STRICT).await;
    cluster.write("t", 0..50).await;
    cluster.write("t", 50..100).await;
    cluster.back_up(node).await;
    cluster
}

#[tokio::test]
async fn a_restored_replica_does_not_lead_and_the_good_copies_stay() {
    let mut cluster = with_a_copy_of(1).await;
    cluster.write("t", 100..200).await;
    cluster.stop([3]).await;
    cluster.kill([1, 2]);
    cluster.restore(1);
    cluster.start([1, 3]).await;
    cluster.start([2]).await;
    cluster.until_level("t").await;
    assert_eq!(cluster.read("t").await, numbers(0..200));
}

#[tokio::test]
async fn a_restored_node_that_has_long_waited_for_a_quorum_is_not_taken_for_a_duplicate() {
    let mut cluster = with_a_copy_of(1).await;
    cluster.kill([1, 2, 3]);
    cluster.restore(1);
    cluster.nodes.start(NodeId(1)).unwrap();
    // This is longer than a node insists when it is told that it is already running.
    tokio::time::sleep(std::time::Duration::from_secs(7)).await;
    cluster.start([2, 3]).await;
    cluster.until_healthy().await;
}

#[tokio::test]
async fn records_survive_when_a_restored_voter_and_one_that_is_behind_take_the_metadata_back() {
    let mut cluster = with_a_copy_of(1).await;
    cluster.kill([3]);
    cluster.write("t", 100..200).await;
    cluster.kill([1, 2]);
    cluster.restore(1);
    cluster.start([1, 3]).await;
    cluster.until("t", |partition| partition.leader.is_none()).await;
    cluster.start([2]).await;
    cluster.until_level("t").await;
    cluster.write("t", 200..210).await;
    assert_eq!(cluster.read("t").await, numbers(0..210));
}

#[tokio::test]
async fn a_restored_voter_does_not_elect_one_that_is_behind_while_the_voter_with_the_changes_answers() {
    let mut cluster = with_a_copy_of(1).await;
    cluster.kill([3]);
    cluster.topic("later", [2], &[]).await;
    cluster.kill([1, 2]);
    cluster.restore(1);
    // Node 2 answers, but would not call an election for a minute. The others have seconds to elect each other.
    let set_timeout = |cluster: &mut Cluster, millis: &str| {
        let setting = ("controller.quorum.election.timeout.ms".to_owned(), millis.to_owned());
        cluster.nodes.layout.set(NodeId(2), &[setting]).unwrap();
    };
    set_timeout(&mut cluster, "60000");
    cluster.nodes.start(NodeId(2)).unwrap();
    eventually(async || std::net::TcpStream::connect(cluster.http(2))).await;
    [1, 3].into_iter().for_each(|node| cluster.nodes.start(NodeId(node)).unwrap());
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    assert!(cluster.get(2, "/health").1.contains(r#""controller":null"#));
    cluster.kill([1, 2, 3]);
    set_timeout(&mut cluster, "300");
    cluster.start([2, 1]).await;
    assert_eq!(cluster.partition("later").await.replicas, ids([2]));
}

#[tokio::test]
async fn a_controller_that_stays_active_refills_a_restored_voter() {
    let mut cluster = nodes(3).start().await;
    let restored = cluster.controller().await % 3 + 1;
    cluster.back_up(restored).await;
    cluster.topic("t", [1, 2, 3], &STRICT).await;
    cluster.write("t", 0..10).await;
    cluster.kill([restored]);
    cluster.restore(restored);
    cluster.start([restored]).await;
    cluster.until_healthy().await;
    // The quorum now needs the restored voter.
    cluster.kill([restored % 3 + 1]);
    cluster.topic("later", [restored], &[]).await;
    assert_eq!((cluster.read("t").await, cluster.nodes.reap().len()), (numbers(0..10), 0));
}
