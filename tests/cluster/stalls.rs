use std::time::Duration;

use futures_util::TryStreamExt;

use crate::harness::*;

#[tokio::test]
async fn a_frozen_follower_is_evicted_early_from_all_of_a_leaders_partitions_but_those_that_opt_out() {
    let cluster = nodes(3).dedicated(1).set(NO_FENCING).set(("replica.lag.time.max.ms", "600000")).start().await;
    let early = [("replica.stall.time.max.ms", "250")];
    cluster.topic("busy", [1, 2, 3], &early).await;
    cluster.topic("idle", [1, 2, 3], &early).await;
    cluster.topic("pair", [1, 3], &early).await;
    cluster.topic("patient", [1, 2, 3], &[]).await;
    cluster.pause(3).await;
    cluster.write("busy", 0..10).await;
    for (topic, is_evicted) in [("busy", true), ("idle", true), ("pair", false), ("patient", false)] {
        assert_eq!(
            cluster.reasons(topic, "isr_leave").await,
            Vec::from_iter(is_evicted.then(|| because(3, "stalled")))
        );
    }
    let shown = String::from_utf8(cluster.succeeds("events --topic idle", b"")).unwrap();
    assert!(shown.contains("node 3 left the ISR of idle-0: node 3 held back busy-0 for "), "{shown}");
    cluster.resume(3);
    cluster.until_level("busy").await;
    cluster.until_level("idle").await;
}

#[tokio::test]
async fn a_killed_leader_is_replaced_on_the_evidence_of_its_closed_port() {
    let mut cluster = nodes(2).dedicated(1).set(NO_FENCING).start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.kill([1]);
    cluster.until_isr("t", [2]).await;
    let events = cluster.admin.events(Some("t"), 0, Duration::ZERO).await.unwrap().events;
    assert!(events.iter().all(|event| event.text.ends_with("node 1's port is closed")), "{events:?}");
}

#[tokio::test]
async fn a_consumer_reads_from_the_follower_in_its_rack_and_goes_back_to_the_leader_without_it() {
    let setup = nodes(2).dedicated(1).set(NO_FENCING).set_on(1, "broker.rack", "far").set_on(2, "broker.rack", "near");
    let mut cluster = setup.start().await;
    cluster.topic("t", [1, 2], &[]).await;
    cluster.write_with(cluster.client.producer().batch_bytes(1), "t", &numbers(0..300)).await.unwrap();
    eventually(async || {
        holds(cluster.admin.verify_topic("t").await.unwrap(), |found| found[0].offsets.end == Offset(300))
    })
    .await;
    let builder = cluster.client.consumer("t").rack("near").start(Position::Beginning).fetch_bytes(1).memory_bytes(1);
    let mut consumer = builder.build().await.unwrap();
    let mut expect = async |range| {
        for number in numbers(range) {
            assert_eq!(
                text(tokio::time::timeout(PATIENCE, consumer.try_next()).await.unwrap().unwrap().unwrap()),
                number
            );
        }
    };
    expect(0..1).await;
    cluster.pause(1).await;
    expect(1..150).await;
    cluster.resume(1);
    cluster.kill([2]);
    cluster.write("t", 300..310).await;
    expect(150..310).await;
}

#[test]
fn the_demo_shows_both_faults_and_loses_nothing() {
    let (directory, ports) = (scratch(), Ports::take());
    let mut command = program(&format!("demo --port {} --dir", ports.0));
    command.arg(directory.path().join("demo"));
    let output = run(command, b"");
    let shown = String::from_utf8_lossy(&output.stdout);
    let expected = [
        "node 3 left the ISR",
        "node 3 joined the ISR",
        "leads orders-0",
        "leader killed",
        "acked: 0 lost, 0 duplicated",
    ];
    assert!(output.status.success() && expected.iter().all(|words| shown.contains(words)), "{output:?}");
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}
