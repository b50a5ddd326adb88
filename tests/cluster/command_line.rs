use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Stdio};

use nix::unistd::Pid;
use serde_json::json;

use crate::harness::*;

/// Ends the process with SIGTERM, however the test ends.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            let _ = nix::sys::signal::kill(Pid::from_raw(self.0.id() as i32), Signal::SIGTERM);
            self.0.wait().unwrap();
        }
    }
}

fn dev(directory: &Path, options: &str) -> Running {
    let mut child = program(&format!("dev {options} --dir"))
        .arg(directory)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(line.starts_with("ready"), "{:?}", child.wait_with_output());
    Running(child)
}

fn pid(directory: &Path, node: u32) -> Pid {
    Pid::from_raw(std::fs::read_to_string(directory.join(format!("node-{node}/pid"))).unwrap().trim().parse().unwrap())
}

#[tokio::test]
async fn a_file_outlives_its_leader_in_a_dev_cluster_which_can_be_reopened() {
    let (directory, ports) = (scratch(), Ports::take());
    let (directory, file) = (directory.path(), concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.lock"));
    let succeeds = |line: &str| {
        let output = run(
            program(&format!("{line} --bootstrap-server localhost:{},localhost:{}", ports.0, ports.0 + 1)),
            &std::fs::read(file).unwrap(),
        );
        assert!(output.status.success(), "{output:?}");
        output.stdout
    };
    let mut cluster = dev(directory, &format!("--port {} --set num.partitions=1", ports.0));
    succeeds("topics create --topic t --replication-factor 3");
    succeeds("produce --topic t");
    nix::sys::signal::kill(pid(directory, 1), Signal::SIGKILL).unwrap();
    assert_eq!(succeeds("consume --topic t --from-beginning --until-end"), std::fs::read(file).unwrap());

    let mut notes = BufReader::new(cluster.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(notes.any(|line| line.contains("abreast serve --config") && line.contains("node-1/node.toml")));
    let revived = Running(
        program("serve --config").arg(directory.join("node-1/node.toml")).stderr(Stdio::null()).spawn().unwrap(),
    );
    eventually(async || {
        holds(std::fs::read_to_string(directory.join("node-1/pid")).unwrap(), |text| {
            text.trim() == revived.0.id().to_string()
        })
    })
    .await;
    let second = pid(directory, 2);
    drop((revived, cluster));
    assert!(nix::sys::signal::kill(second, None).is_err());

    let mut resized = program("dev --nodes 5 --dir");
    resized.arg(directory);
    assert_fails(run(resized, b""), &["holds a cluster with --nodes 3"]);
    let _cluster = dev(directory, "");
    assert_eq!(succeeds("consume --topic t --from-beginning --until-end"), std::fs::read(file).unwrap());
}

#[tokio::test]
async fn describe_shows_leader_replicas_in_order_and_isr_and_null_for_a_frozen_node() {
    let cluster = nodes(3).dedicated(1).set(NO_FENCING).start().await;
    cluster.succeeds("topics --topic t --replica-assignment 3:1:2,2:3:1 --create --config retention.ms=-1", b"");
    cluster.succeeds("produce --topic t --partition 0", b"a\nb\n");
    let table = "\
Topic t: 2 partitions, replication factor 3, retention.ms=-1
Partition  Leader  Replicas  Isr    HW  LEO          Lag
0          3       3,1,2     3,1,2  2   3:2 1:2 2:2  3:0 1:0 2:0
1          2       2,3,1     2,3,1  0   2:0 3:0 1:0  2:0 3:0 1:0
";
    eventually(async || {
        holds(String::from_utf8(cluster.succeeds("topics --describe", b"")).unwrap(), |shown| shown == table)
    })
    .await;
    assert_eq!(cluster.json("topics describe --under-replicated-partitions"), json!({"topics": []}));

    cluster.pause(2).await;
    let topic = cluster.json("topics describe --topic t")["topics"][0].take();
    assert_eq!((&topic["name"], &topic["configs"]), (&json!("t"), &json!({"retention.ms": "-1"})));
    let fields = ["partition", "leader", "leader_epoch", "replicas", "isr", "high_watermark", "log_end_offsets"];
    assert_eq!(
        json!(fields.map(|name| &topic["partitions"][0][name])),
        json!([0, 3, 0, [3, 1, 2], [3, 1, 2], 2, {"1": 2, "2": null, "3": 2}])
    );
    assert_eq!(topic["partitions"][1]["high_watermark"], json!(null));
}

#[tokio::test]
async fn describe_can_show_only_the_partitions_in_trouble() {
    let mut cluster = nodes(2).start().await;
    cluster.topic("well", [1], &[]).await;
    cluster.topic("short", [1, 2], &[]).await;
    cluster.topic("offline", [2], &[]).await;
    cluster.stop([2]).await;
    let names = |filter| {
        cluster.json(filter)["topics"].as_array().unwrap().iter().map(|topic| topic["name"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(names("topics describe --under-replicated-partitions"), ["offline", "short"]);
    assert_eq!(names("topics describe --unavailable-partitions"), ["offline"]);
    assert_eq!(cluster.json("topics describe --topic offline")["topics"][0]["partitions"][0]["leader"], json!(null));
    assert_eq!(names("topics --describe --exclude-internal --topic .*l.*"), ["offline", "well"]);
    assert_eq!(cluster.json("topics --list --topic s.*"), json!({"topics": ["short"]}));
    assert_fails(cluster.run("cluster elect", b""), &["down or out of sync in 1 partition: offline-0"]);
    assert_fails(cluster.run("cluster elect --unclean --topic offline", b""), &["EligibleLeadersNotAvailable"]);
    assert_eq!(cluster.json("topics list"), json!({"topics": ["offline", "short", "well"]}));
}

#[tokio::test]
async fn produce_takes_files_as_people_save_them() {
    let cluster = nodes(1).start().await;
    let input = b"\xef\xbb\xbfone\r\n\r\nk=\xff\xfe=\n\nlast";
    for (topic, options, expected) in [
        ("plain", "", &b"one\n\nk=\xff\xfe=\n\nlast\n"[..]),
        ("verbatim", "--verbatim", b"\xef\xbb\xbfone\r\n\r\nk=\xff\xfe=\n\nlast\n"),
        ("keyed", "--key-separator =", b"one\n\n\xff\xfe=\n\nlast\n"),
    ] {
        cluster.topic(topic, [1], &[]).await;
        cluster.succeeds(&format!("produce --topic {topic} {options}"), input);
        assert_eq!(cluster.succeeds(&format!("consume --topic {topic} --from-beginning --until-end"), b""), expected);
    }
    let record = cluster.json("consume --topic keyed --offset 2 --max-messages 1");
    assert_eq!([&record["offset"], &record["key"], &record["value_base64"]], [&json!(2), &json!("k"), &json!("//49")]);
}

#[tokio::test]
async fn lines_pass_through_as_they_arrive() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let mut producer =
        Running(cluster.command("produce --topic t").stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let mut consumer =
        Running(cluster.command("consume --topic t --from-beginning").stdout(Stdio::piped()).spawn().unwrap());
    let (mut input, mut output) =
        (producer.0.stdin.take().unwrap(), BufReader::new(consumer.0.stdout.take().unwrap()).lines());
    for line in ["first", "second"] {
        writeln!(input, "{line}").unwrap();
        assert_eq!(output.next().unwrap().unwrap(), line);
    }
    drop(input);
    assert!(producer.0.wait().unwrap().success());
}

#[tokio::test]
async fn each_benchmark_counts_its_records_and_removes_its_topic() {
    let cluster = nodes(1).start().await;
    for mode in ["produce", "produce --rate 5000", "consume", "e2e --rate 5000"] {
        let report = cluster.json(&format!("bench {mode} --records 2000 --record-size 100 --partitions 3"));
        assert_eq!([&report["records"], &report["bytes"], &report["partitions"]], [2000, 200_000, 3]);
        assert_eq!(report["io_uring"], tokio_uring::uring_builder().build(2).is_ok());
        assert_eq!(report["latency_ms"]["p99"].is_number(), mode != "consume");
    }
    assert!(cluster.admin.list_topics().await.unwrap().is_empty());
}

#[test]
fn the_settings_page_is_what_the_program_prints() {
    assert_eq!(
        String::from_utf8(run(program("settings"), b"").stdout).unwrap(),
        include_str!("../../docs/settings.md")
    );
}

#[tokio::test]
async fn a_compacted_topic_takes_tombstones_and_names_the_line_that_has_no_key() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[("cleanup.policy", "compact")]).await;
    let produced = cluster.run("produce --topic t --key-separator : --null-marker -", b"a:\nb:-\nc\nd:1\n");
    assert_fails(produced, &["line 3: InvalidRecord", "needs a key"]);
    let shown =
        cluster.succeeds("consume --topic t --from-beginning --until-end --key-separator = --null-marker ?", b"");
    assert_eq!(shown, b"a=\nb=?\n");
}

#[tokio::test]
async fn input_with_cr_line_ends_is_refused_unless_it_is_meant_as_one_record() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    for input in [&b"a\rb\rc\r"[..], b"\xef\xbb\xbfa\rb", &b"a long file\r".repeat(3_000_000)] {
        assert_fails(cluster.run("produce --topic t", input), &["CR line ends", "--verbatim"]);
    }
    cluster.succeeds("produce --topic t --verbatim", b"a\rb");
    assert_eq!(cluster.read("t").await, ["a\rb"]);
    let with_last_lf = cluster.run("produce --topic t", b"a\rb\r\n");
    assert!(String::from_utf8_lossy(&with_last_lf.stderr).contains("CR line ends"), "{with_last_lf:?}");
}
