//! `abreast cluster export` and `import`.

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn an_export_is_imported_whole_and_changes_nothing_that_exists() {
    let setup = || nodes(1).secure().set(("offsets.topic.num.partitions", "2")).start();
    let (source, target) = tokio::join!(setup(), setup());
    source.topic("t", [1], &[("retention.ms", "12345678")]).await;
    source.write("t", 0..5).await;
    source.admin.set_password("ann", "her password").await.unwrap();
    source.admin.reset_group_offsets("g", vec![("t".into(), 0, Offset(3))]).await.unwrap();
    source
        .admin
        .alter_group_settings("g", [("consumer.session.timeout.ms".into(), Some("50000".into()))])
        .await
        .unwrap();
    source.succeeds("acls add --user ann --producer --topic t", b"");
    source.succeeds("quotas alter --user ann --client-defaults --config producer_byte_rate=1000000", b"");
    source.succeeds("configs alter --config num.partitions=4", b"");
    let file = source.file("backup.json");
    source.succeeds(&format!("cluster export --out {}", file.display()), b"");
    let exported = std::fs::read_to_string(&file).unwrap();
    assert!(!exported.contains("her password") && !exported.contains("__consumer_offsets"));
    std::fs::write(&file, format!("\u{feff}{}", exported.replace('\n', "\r\n"))).unwrap();

    let import = |options: &str| target.json(&format!("cluster import {} {options}", file.display()));
    let empty = target.json("cluster export");
    assert_eq!((import("--dry-run")["added"].as_array().unwrap().len(), target.json("cluster export")), (6, empty));
    assert!(import("")["left_out"][0].as_str().unwrap().starts_with("1 offset of group \"g\""));
    let ann = Client::builder(target.address(1)).password("ann", "her password").connect().await.unwrap();
    target.write_with(ann.producer(), "t", &numbers(0..5)).await.unwrap();
    assert_eq!(import("")["added"], json!(["1 offset of group \"g\" in topic \"t\""]));
    assert_eq!(target.json("cluster export"), serde_json::from_str::<serde_json::Value>(&exported).unwrap());

    let mut trimmed: serde_json::Value = serde_json::from_str(&exported).unwrap();
    source.admin.delete_records("t", 0, Some(Offset(2))).await.unwrap();
    trimmed["groups"] = json!({"later": source.json("cluster export")["groups"]["g"]});
    std::fs::write(&file, trimmed.to_string()).unwrap();
    assert!(import("--dry-run")["left_out"][0].as_str().unwrap().contains("could skip records"));
    std::fs::write(&file, &exported).unwrap();

    target.succeeds("configs alter --config num.partitions=5", b"");
    target.admin.reset_group_offsets("g", vec![("t".into(), 0, Offset(5))]).await.unwrap();
    let changed = target.json("cluster export");
    assert_eq!((import("")["different"].as_array().unwrap().len(), target.json("cluster export")), (2, changed));
    assert!(ann.admin().export_metadata().await.is_err());

    for (text, cause) in [
        (r#"{"format": 2}"#, "has format 2"),
        (r#"{"format": 1, "topic": {}}"#, "unknown field `topic`"),
        ("topics", "not a file from"),
        (
            r#"{"format": 1, "topics": {"wide": {"partitions": 1, "replication_factor": 3, "settings": {"min.insync.replicas": "2"}}}}"#,
            "1 item could not be added",
        ),
    ] {
        std::fs::write(&file, text).unwrap();
        assert_fails(target.run(&format!("cluster import {}", file.display()), b""), &[cause]);
    }
    assert_eq!(import("--max-replication-factor 1")["added"], json!(["topic \"wide\""]));
}
