//! The first release and this code in one cluster. `tests/upgrade/run` builds that release and runs these tests.
//!
//! Whatever a later change stores or sends belongs in `workloads.rs`, so that it goes through the upgrade and back.

mod mixed;
mod workloads;

use std::collections::BTreeSet;

use serde_json::json;

use self::mixed::{Binary, MixedCluster};
use self::workloads::Workloads;
use crate::harness::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "tests/upgrade/run runs it"]
async fn a_loaded_cluster_is_upgraded_taken_back_and_upgraded_again() {
    let mut mixed = MixedCluster::found_by_first_release("--nodes 3 --secure").await;
    let mut workloads = Workloads::start(&mixed).await;
    mixed.assert_in_the_way(&[1, 2, 3], &[]);

    // Node 1 is away for so many changes that an old controller has to send it a snapshot.
    mixed.stop(1).await;
    workloads.force_snapshot(&mixed).await;
    mixed.start(1, Binary::New).await;
    workloads.exercise(&mixed).await;
    mixed.assert_in_the_way(&[2, 3], &[]);
    for node in [2, 3] {
        mixed.restart(node, Binary::New).await;
        workloads.exercise(&mixed).await;
    }
    mixed.assert_status(1, &[Binary::New; 3]);

    // The way back. Node 3 opens a snapshot that the new binary wrote, after a crash. Node 2 is sent such a snapshot.
    mixed.stop(2).await;
    workloads.force_snapshot(&mixed).await;
    assert_eq!(formats_in(&mixed.cluster.data(2)), BTreeSet::from([1]));
    mixed.start(2, Binary::Old).await;
    workloads.exercise(&mixed).await;
    mixed.cluster.kill([3]);
    assert_eq!(formats_in(&mixed.cluster.data(3)), BTreeSet::from([1]));
    mixed.start(3, Binary::Old).await;
    workloads.exercise(&mixed).await;
    mixed.assert_status(1, &[Binary::New, Binary::Old, Binary::Old]);

    // Node 2 asks for TCP, which it may use only after the raise.
    mixed.cluster.nodes.layout.set(NodeId(2), &pairs(&[("replication.transport", "tcp")])).unwrap();
    mixed.restart(2, Binary::New).await;
    workloads.exercise(&mixed).await;
    assert!(mixed.cluster.log(2).contains("uses QUIC until `abreast cluster upgrade`"));
    mixed.stop(3).await;
    mixed.assert_in_the_way(&[], &[3]);
    let backup = mixed.cluster.file("backup");
    copy_data(&mixed.cluster.data(3), &backup);
    mixed.start(3, Binary::New).await;
    workloads.assert_level_2_is_refused(&mixed).await;
    assert_eq!(mixed.cluster.json("cluster upgrade"), json!({"previous_feature_level": 1, "feature_level": 2}));
    assert_eq!(mixed.cluster.json("cluster upgrade"), json!({"previous_feature_level": 2, "feature_level": 2}));

    // Even after a crash right after the raise, the old binary refuses the directory before it changes anything.
    mixed.cluster.kill([3]);
    let (data, before) = (mixed.cluster.data(3), files_in(&mixed.cluster.data(3)));
    mixed.assert_old_binary_stops(3, "run a newer Abreast").await;
    assert!(files_in(&data) == before);

    // A directory that has never seen the raise is opened, and then the cluster tells the node to stop. By then that
    // binary has counted the opening in `lock` and removed `clean-stop`. Its records and its metadata are unchanged.
    std::fs::remove_dir_all(&data).unwrap();
    copy_data(&backup, &data);
    mixed.assert_old_binary_stops(3, "the cluster is at feature level 2").await;
    let after = files_in(&data);
    let changed = files_in(&backup).into_iter().filter(|(name, bytes)| after.get(name) != Some(bytes));
    let changed: Vec<_> = changed.map(|(name, _)| name.display().to_string()).collect();
    assert_eq!(changed, ["clean-stop", "lock"]);

    // The new binary takes that directory as what it is: a disk that was restored from an older copy.
    mixed.start(3, Binary::New).await;
    workloads.use_level_2(&mixed).await;
    workloads.exercise(&mixed).await;
    for node in [1, 2] {
        mixed.restart(node, Binary::New).await;
    }
    workloads.exercise(&mixed).await;
    mixed.assert_status(2, &[Binary::New; 3]);
    assert!(mixed.run(Binary::Old, "events", "").contains("the feature level was raised from 1 to 2"));
    workloads.finish(&mixed).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "tests/upgrade/run runs it"]
async fn a_node_that_only_votes_is_shown_and_waited_for() {
    let mut mixed = MixedCluster::found_by_first_release("--nodes 1 --dedicated-controllers 1").await;
    mixed.cluster.topic("t", [1], &[]).await;
    mixed.cluster.write("t", 0..10).await;
    mixed.restart(1, Binary::New).await;
    mixed.assert_status(1, &[Binary::New, Binary::Old]);
    mixed.assert_in_the_way(&[2], &[]);

    mixed.restart(1, Binary::Old).await;
    mixed.restart(2, Binary::New).await;
    mixed.assert_in_the_way(&[1], &[]);

    mixed.restart(1, Binary::New).await;
    assert_eq!(mixed.cluster.json("cluster upgrade")["feature_level"], 2);
    mixed.cluster.kill([2]);
    mixed.assert_old_binary_stops(2, "run a newer Abreast").await;
    mixed.start(2, Binary::New).await;
    mixed.assert_status(2, &[Binary::New; 2]);
    assert_eq!(mixed.cluster.read("t").await, numbers(0..10));
}
