//! The paths that make a failover fast. Each test makes the slow path take far longer than the test may wait.

use std::time::Duration;

use crate::harness::*;

impl Cluster {
    /// The texts of all events of these kinds, for the whole cluster.
    pub async fn event_texts(&self, first: u64, kinds: &[&str]) -> Vec<String> {
        let events = self.admin.events(None, first, Duration::ZERO).await.unwrap().events;
        events.into_iter().filter(|event| kinds.contains(&&*event.kind)).map(|event| event.text).collect()
    }

    pub async fn next_event(&self) -> u64 {
        self.admin.events(None, 0, Duration::ZERO).await.unwrap().next
    }
}

#[tokio::test]
async fn a_killed_controller_is_replaced_on_the_evidence_of_its_closed_port() {
    let mut cluster = nodes(3).set(NO_FENCING).start().await;
    let controller = cluster.controller().await;
    let others: Vec<u32> = (1..=3).filter(|&node| node != controller).collect();
    for &node in &others {
        cluster.stop([node]).await;
        let timeout = pairs(&[("controller.quorum.election.timeout.ms", "60000")]);
        cluster.nodes.layout.set(NodeId(node), &timeout).unwrap();
        cluster.start([node]).await;
        cluster.succeeds("cluster status --wait", b"");
    }
    // Only a voter with the short timeout can have been elected in the meantime.
    assert_eq!(cluster.controller().await, controller);
    cluster.topic("t", [controller, others[0], others[1]], &[]).await;
    cluster.kill([controller]);
    cluster.until_isr("t", [others[0], others[1]]).await;
    cluster.write("t", 0..10).await;
}

#[tokio::test]
async fn a_node_that_a_majority_of_the_voters_miss_is_fenced_before_its_session_times_out() {
    let setup = nodes(2).dedicated(3).set(("broker.heartbeat.interval.ms", "1000"));
    let cluster = setup.set(("broker.session.timeout.ms", "7000")).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.pause(1).await;
    cluster.until_isr("t", [2]).await;
    let events = cluster.admin.events(Some("t"), 0, Duration::ZERO).await.unwrap().events;
    assert!(events.iter().all(|event| event.text.ends_with("node 1 was silent for 4,000 ms")), "{events:?}");
}

#[tokio::test]
async fn nobody_is_fenced_after_all_nodes_were_paused_together() {
    let cluster = nodes(3).start().await;
    cluster.topic("t", [1, 2, 3], &[]).await;
    let first = cluster.next_event().await;
    for round in 0..2 {
        (1..=3).for_each(|node| cluster.nodes.signal(NodeId(node), Signal::SIGSTOP));
        // Longer than the session timeout of these tests.
        tokio::time::sleep(Duration::from_secs(3)).await;
        (1..=3).for_each(|node| cluster.resume(node));
        cluster.admin.create_topic(NewTopic::new(format!("after-{round}")).replication_factor(3)).await.unwrap();
    }
    cluster.write("t", 0..10).await;
    assert_eq!(cluster.event_texts(first, &["node", "leader", "isr_leave"]).await, [""; 0]);
}

#[tokio::test]
async fn a_sole_voter_keeps_its_metadata_when_metadata_log_dir_changes() {
    let mut cluster = nodes(1).start().await;
    let directory = cluster.nodes.layout.node_directory(NodeId(1));
    let places = ["fast", "faster", "data"];
    for (round, place) in places.into_iter().enumerate() {
        cluster.topic(&format!("t{round}"), [1], &[]).await;
        cluster.kill([1]);
        cluster.nodes.layout.set(NodeId(1), &pairs(&[("metadata.log.dir", place)])).unwrap();
        cluster.start([1]).await;
        assert_eq!(cluster.admin.list_topics().await.unwrap().len(), round + 1);
        let holders = places.into_iter().filter(|place| directory.join(place).join("quorum/log").exists());
        assert_eq!(holders.collect::<Vec<_>>(), [place]);
    }
}
