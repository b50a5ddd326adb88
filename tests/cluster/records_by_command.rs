//! Copying, choosing, printing and deleting records with the command line.

use serde_json::{Value, json};

use crate::harness::*;

const TIME: u64 = 1_700_000_000_000;

async fn cluster() -> Cluster {
    let cluster = nodes(1).set(("log.retention.ms", "-1")).start().await;
    for (name, partitions) in [("t", 2), ("copy", 2), ("small", 1)] {
        cluster.admin.create_topic(NewTopic::new(name).partitions(partitions)).await.unwrap();
    }
    cluster
}

fn lines(records: impl IntoIterator<Item = Value>) -> Vec<u8> {
    records.into_iter().flat_map(|record| format!("{record}\n").into_bytes()).collect()
}

/// Ten records in partition 0 of `t`, a second apart.
fn write_ten(cluster: &Cluster) {
    let records = (0..10).map(|n| json!({"value": n.to_string(), "partition": 0, "timestamp": TIME + n * 1000}));
    cluster.succeeds("produce --topic t --input-format json", &lines(records));
}

fn read_json(cluster: &Cluster, topic: &str) -> Vec<Value> {
    let output = cluster.succeeds(&format!("consume --topic {topic} --from-beginning --until-end --json"), b"");
    let mut records: Vec<Value> =
        serde_json::Deserializer::from_slice(&output).into_iter().map(Result::unwrap).collect();
    records.sort_by_key(|record| record["partition"].as_u64());
    records
}

#[tokio::test]
async fn json_copies_every_part_of_a_record() {
    let cluster = cluster().await;
    let headers =
        json!([{"name": "h", "value": "1"}, {"name": "h", "value": null}, {"name": "é", "value_base64": "/w=="}]);
    let records = [
        json!({"partition": 0, "offset": 0, "timestamp": TIME, "key": "k", "value": "a\nb\r\n\0", "headers": headers}),
        json!({"partition": 0, "offset": 1, "timestamp": 1, "key": "", "value": null, "headers": []}),
        json!({"partition": 1, "offset": 0, "timestamp": TIME, "key_base64": "gA==", "value_base64": "/wA=", "headers": []}),
        json!({"partition": 1, "offset": 1, "timestamp": TIME, "key": null, "value": "", "headers": []}),
    ];
    let as_saved_on_windows = records.iter().fold("\u{feff}".to_owned(), |text, line| format!("{text}{line}\r\n\r\n"));
    cluster.succeeds("produce --topic t --input-format JSON", as_saved_on_windows.as_bytes());
    let printed = cluster.succeeds("consume --include t --from-beginning --until-end --json", b"");
    cluster.succeeds("produce --topic copy --input-format json", &printed);
    assert_eq!(read_json(&cluster, "copy"), records);

    let to_small = "produce --topic small --input-format json";
    assert_fails(cluster.run(to_small, &lines([records[2].clone()])), &["line 1", "partition 1", "--partitioner"]);
    cluster.succeeds(&format!("{to_small} --partitioner java"), &printed);
    assert_eq!(read_json(&cluster, "small").len(), 4);
    let as_text = cluster.run("produce --topic small", &printed);
    assert!(as_text.status.success() && String::from_utf8(as_text.stderr).unwrap().contains("add --input-format json"));
}

#[tokio::test]
async fn a_bad_line_of_json_is_named_and_stops_the_input() {
    let cluster = cluster().await;
    let bad_lines = [
        ("plain text", "each line must be one record in JSON"),
        (r#"{"key": "k"}"#, "no value"),
        (r#"{"kye": "k", "value": "v"}"#, "unknown field `kye`"),
        (r#"{"value": {"a": 1}}"#, "expected a string"),
        (r#"{"value": "v", "value_base64": "AA=="}"#, "both"),
        (r#"{"value": "v", "headers": [{"name": "h", "value_base64": "?"}]}"#, "not Base64"),
    ];
    for (line, cause) in bad_lines {
        let input = format!("{{\"value\": \"before\"}}\n\n{line}\n{{\"value\": \"after\"}}\n");
        assert_fails(cluster.run("produce --topic small --input-format json", input.as_bytes()), &["line 3", cause]);
    }
    assert_eq!(cluster.read("small").await, ["before"; 6]);
}

#[tokio::test]
async fn consume_reads_a_range_and_prints_it_in_a_format() {
    let cluster = cluster().await;
    write_ten(&cluster);
    let read = |options: &str| {
        String::from_utf8(cluster.succeeds(&format!("consume --topic t --partition 0 {options}"), b"")).unwrap()
    };
    assert_eq!(read("--last 3 --until-end --format %s"), "789");
    assert_eq!(read("--last 99 --until-offset 2 --format %s"), "01");
    assert_eq!(read(&format!("--since {} --until 2023-11-14T23:13:25+01:00 --format %s", TIME + 2000)), "234");
    assert_eq!(read("--since 1h --until-end"), "");
    let record = json!({"partition": 0, "timestamp": TIME, "value": "é", "headers": [{"name": "a", "value": "1"}, {"name": "b"}]});
    cluster.succeeds("produce --topic t --input-format json", &lines([record]));
    assert_eq!(
        read(r"--last 1 --until-end --null-marker - --format %t/%p/%o@%T\t%k(%K)%s(%S)[%h]%%\\\n"),
        format!("t/0/10@{TIME}\t-(-1)é(2)[a=1,b=-]%\\\n")
    );
    assert_fails(cluster.run("consume --topic t --format %x", b""), &["%x has no meaning", "%s value"]);
}

#[tokio::test]
async fn records_are_deleted_by_offset_by_time_or_all() {
    let cluster = cluster().await;
    write_ten(&cluster);
    let delete = |options: &str| cluster.json(&format!("topics delete-records {options}"))["partitions"][0].take();
    let left = || read_json(&cluster, "t").len();
    assert_eq!(
        delete("--topic t --all --dry-run"),
        json!({"topic": "t", "partition": 0, "old_start": 0, "new_start": 10})
    );
    assert_fails(cluster.run("topics delete-records --topic t --before-offset 2", b""), &["t-1 ends at offset 0"]);
    assert_eq!(left(), 10);
    assert_eq!((&delete("--topic t:0 --before-offset 2")["new_start"], left()), (&json!(2), 8));
    assert_eq!((&delete("--topic t:0 --before-offset 1")["new_start"], left()), (&json!(2), 8));
    assert_eq!((&delete(&format!("--topic t --before {}", TIME + 4500))["new_start"], left()), (&json!(5), 5));
    assert_eq!((&delete("--topic t --all")["new_start"], left()), (&json!(10), 0));
}
