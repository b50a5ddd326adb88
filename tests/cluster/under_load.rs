use abreast::chaos::Workload;

use crate::harness::*;

pub async fn loaded(cluster: &Cluster) -> Workload {
    let topic = NewTopic::new("t").partitions(3).replication_factor(3).set("min.insync.replicas", 2);
    cluster.admin.create_topic(topic).await.unwrap();
    let workload = Workload::start(&cluster.client, "t").await.unwrap();
    acks_resume(&workload).await;
    workload
}

pub async fn acks_resume(workload: &Workload) {
    tokio::time::timeout(PATIENCE, workload.progress()).await.unwrap().unwrap();
}

pub async fn until_all_in_sync(cluster: &Cluster) {
    let in_sync =
        |topic: &TopicDescription| topic.partitions.iter().all(|partition| partition.isr == partition.replicas);
    eventually(async || holds(cluster.admin.describe_topic("t").await.unwrap(), in_sync)).await;
}

pub async fn assert_nothing_amiss(workload: Workload) {
    let findings = workload.finish(PATIENCE).await.unwrap();
    assert!(findings.is_clean(), "{findings:?}");
}

#[tokio::test]
async fn a_rolling_restart_shows_a_client_no_error_and_needs_no_fencing() {
    let mut cluster = nodes(3).set(NO_FENCING).start().await;
    let workload = loaded(&cluster).await;
    for node in [1, 2, 3, 1, 2, 3] {
        cluster.stop([node]).await;
        acks_resume(&workload).await;
        cluster.start([node]).await;
        until_all_in_sync(&cluster).await;
    }
    assert_nothing_amiss(workload).await;
    assert!(cluster.reasons("t", "leader").await.iter().all(|(_, reason)| reason == "shutdown"));
}

#[test]
fn a_short_chaos_run_fires_every_fault_and_loses_nothing() {
    for (option, kinds) in [("", 13), ("--sync --set replication.transport=tcp", 14)] {
        let (directory, ports) = (scratch(), Ports::take());
        let mut command = program(&format!("chaos --duration 1 --json --port {} {option} --dir", ports.0));
        command.arg(directory.path().join("chaos"));
        let output = run(command, b"");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        let fired = report["faults"].as_object().unwrap().values().filter(|count| count.as_u64() > Some(0)).count();
        assert_eq!((fired, &report["records"]["lost"]), (kinds, &0.into()));
        assert!(
            ["committed", "aborted"].iter().all(|outcome| report["transfers"][outcome].as_u64() > Some(0)),
            "{report}"
        );
        assert!(
            report["records"]["acked"].as_u64() > Some(0)
                && (report["discarded_bytes"].as_u64() > Some(0) || !option.is_empty())
        );
    }
}

#[test]
fn chaos_will_not_touch_a_directory_that_exists() {
    let (directory, mut command) = (scratch(), program("chaos --dir"));
    command.arg(directory.path());
    assert_fails(run(command, b""), &["wipes disks"]);
}

#[tokio::test]
async fn a_node_that_leads_many_partitions_hands_them_over_a_few_at_a_time() {
    let mut cluster = nodes(2).dedicated(1).set(NO_FENCING).start().await;
    cluster.admin.create_topic(NewTopic::new("t").assignment(vec![ids([1, 2]); 120])).await.unwrap();
    cluster.stop([1]).await;
    let events = cluster.admin.events(Some("t"), 0, std::time::Duration::ZERO).await.unwrap().events;
    let moved_first = events.iter().take_while(|event| event.kind == "leader").count();
    assert!((50..=100).contains(&moved_first), "{moved_first}");
    let partitions = cluster.admin.describe_topic("t").await.unwrap().partitions;
    assert!(partitions.iter().all(|partition| partition.leader == Some(NodeId(2)) && partition.isr == ids([2])));
}
