//! `init`, `certs`, `doctor`, and what else an operator meets before the first record.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};
use std::time::SystemTime;

use abreast_config::NodeConfig;
use abreast_net::certificate::CertificateSubject;
use abreast_net::issue::DAY;
use serde_json::Value;

use crate::harness::*;
use crate::under_load::*;

fn run_in(directory: &Path, line: &str) -> Output {
    let mut command = program(line);
    command.current_dir(directory);
    run(command, b"")
}

/// The verdict and the remedy of each finding of one check.
fn findings(mut command: Command, check: &str) -> Vec<(String, String)> {
    command.arg("--json");
    let output = run(command, b"");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let all = report["findings"].as_array().unwrap();
    assert_eq!(output.status.success(), all.iter().all(|it| it["verdict"] != "failure"));
    let words = |it: &Value| (it["verdict"].as_str().unwrap().to_owned(), format!("{} {}", it["text"], it["remedy"]));
    all.iter().filter(|it| it["check"] == check).map(words).collect()
}

#[test]
fn init_writes_a_secured_cluster_with_its_keys_kept_from_others_and_adds_to_it() {
    let directory = scratch();
    assert!(
        run_in(directory.path(), "init One.example,10.0.0.2:7000 fd00::3 --racks a,b,c --set num.shards=2")
            .status
            .success()
    );
    assert!(run_in(directory.path(), "init --add one.example --days 10").status.success());
    assert!(run_in(directory.path(), "certs issue ann").status.success());
    let path = |name: &str| directory.path().join("abreast-cluster").join(name);
    for secret in ["ca.key", "admin.pem", "node-1/node.key", "node-4/node.key", "../ann.pem"] {
        assert_eq!(path(secret).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{secret}");
    }
    let nodes = [1, 2, 3, 4].map(|id| NodeConfig::load(&path(&format!("node-{id}/node.toml"))).unwrap());
    assert_eq!(
        nodes.each_ref().map(|it| it.node.public_address().to_string()),
        ["one.example:9092", "10.0.0.2:7000", "[fd00::3]:9092", "one.example:9093"]
    );
    assert_eq!(
        nodes.each_ref().map(|it| (it.node.rack.as_deref(), it.node.data_directory.exists())),
        [(Some("a"), true), (Some("b"), true), (Some("c"), true), (None, false)]
    );
    for NodeConfig { node, cluster, .. } in &nodes {
        assert!(node.authentication && node.shards == Some(2) && cluster["min.insync.replicas"] == "2");
        assert!(
            CertificateSubject::in_pem(&std::fs::read(&node.certificate).unwrap())
                .unwrap()
                .is_valid_for(&node.public_address().host)
        );
    }

    assert_eq!([0, 3].map(|at| nodes[at].node.shard_port), [Some(9192), Some(9448)]);
    std::fs::remove_dir_all(path("node-4")).unwrap();
    assert!(run_in(directory.path(), "init --add five.example").status.success());
    assert!(path("node-5").exists() && !path("node-4").exists());

    for (line, problem) in [
        ("init a b c", "is not empty"),
        ("init --dir x a localhost c", "loopback"),
        ("init --dir x a:9092 a:9102", "clashes"),
        ("init --dir x a:9092 a:9192", "clashes"),
        ("init --dir x a b --racks r", "--racks names 1"),
        ("init --dir x a --controllers b,c", "1, 3 or 5"),
        ("init --dir x a --set authentication.enable=false", "allow.anonymous"),
        ("init --dir x a --set num.shard=1", "the nearest is num.shards"),
        ("init --dir x node-2.abreast.internal", "give a node its rights"),
        ("init --dir x a;b", "expected HOST"),
        ("init --dir x --add a", "`abreast init` made"),
        ("certs issue ann", "exists"),
        ("certs issue ../ann", "--out"),
    ] {
        assert_fails(run_in(directory.path(), line), &[problem]);
        assert!(!directory.path().join("x").exists(), "{line}");
    }
}

#[tokio::test]
async fn certificates_are_renewed_under_load_and_bad_ones_are_not_taken_up() {
    let mut cluster = nodes(3).secure().start().await;
    let workload = loaded(&cluster).await;
    let days_left = |node| {
        let mut stream = cluster.tls(&cluster.address(node), None);
        stream.conn.complete_io(&mut stream.sock).unwrap();
        let expires = CertificateSubject::of(&stream.conn.peer_certificates().unwrap()[0]).unwrap().expires;
        expires.duration_since(SystemTime::now()).unwrap().as_secs() / DAY.as_secs() + 1
    };
    std::fs::copy(&cluster.settings(2).certificate, &cluster.settings(1).certificate).unwrap();
    eventually(async || holds(cluster.log(1), |log| log.contains("the certificate in use is kept"))).await;
    assert_eq!(days_left(1), 3650);

    assert!(run_in(&cluster.file(""), "certs renew --dir . --days 20").status.success());
    eventually(async || holds([1, 2, 3].map(days_left), |days| *days == [20; 3])).await;
    eventually(async || holds(cluster.log(1), |log| log.contains("`abreast certs renew` makes a new one"))).await;
    assert_eq!(cluster.reasons("t", "isr_leave").await, []);
    // The others now have to connect to it afresh.
    cluster.stop([1]).await;
    cluster.start([1]).await;
    cluster.succeeds("cluster status --wait", b"");
    assert_nothing_amiss(workload).await;
}

#[tokio::test]
async fn the_doctor_finds_what_is_wrong_and_says_what_to_change() {
    let mut cluster = nodes(3).secure().set_on(2, "num.shards", "2").start().await;
    let file = cluster.nodes.layout.config_file(NodeId(1));
    let doctor = || program(&format!("doctor --config {}", file.display()));
    let verdicts =
        |command, check| findings(command, check).into_iter().map(|(verdict, _)| verdict).collect::<Vec<_>>();
    assert_eq!([verdicts(doctor(), "address"), verdicts(cluster.command("doctor"), "address")], [["ok"; 3]; 2]);
    assert_eq!(
        ["io_uring", "socket_buffers", "certificate", "disk"].map(|check| verdicts(doctor(), check).len()),
        [1; 4]
    );
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 1000 && exec \"$0\" \"$@\"", PROGRAM]).args(doctor().get_args());
    assert!(
        matches!(&findings(limited, "open_files")[..], [(verdict, words)] if verdict == "warning" && words.contains("LimitNOFILE"))
    );

    cluster.kill([2]);
    cluster.admin.alter_settings([]).await.unwrap();
    let silent: Vec<_> =
        findings(doctor(), "address").into_iter().filter(|(verdict, _)| verdict == "failure").collect();
    assert!(silent.len() == 4 && silent.iter().all(|(_, words)| words.contains("node 2 at")), "{silent:?}");

    cluster.stop([1]).await;
    assert!(findings(doctor(), "address")[0].1.contains("not running"));
    let (node, authority) = (cluster.settings(1), cluster.authority());
    for (hosts, expires, verdict, words) in [
        (vec!["127.0.0.1".into()], SystemTime::now() + DAY, "warning", "certs renew"),
        (Vec::new(), SystemTime::now() + 99 * DAY, "failure", "does not name 127.0.0.1"),
        (vec!["127.0.0.1".into()], SystemTime::now() - DAY, "failure", "expired at"),
    ] {
        let issued = authority.issue_node(NodeId(1), &hosts, expires).unwrap();
        std::fs::write(&node.certificate, issued.certificate).and(std::fs::write(&node.key, issued.key)).unwrap();
        let found = findings(doctor(), "certificate").pop().unwrap();
        assert!(found.0 == verdict && found.1.contains(words), "{found:?}");
    }
    assert_fails(run(program(&format!("serve --config {}", file.display())), b""), &["expired at", "certs renew"]);
    std::fs::set_permissions(&node.key, PermissionsExt::from_mode(0o644)).unwrap();
    assert!(findings(doctor(), "key")[0].1.contains("chmod 600"));
}

#[tokio::test]
async fn variables_override_the_file_and_the_log_can_be_json_to_its_last_line() {
    let mut cluster = nodes(1).start().await;
    let serve = |variables: &[(&str, &str)]| {
        let mut command = program("serve --stop-with-parent --config");
        command
            .arg(cluster.file("node-1/node.toml"))
            .env("ABREAST_LOGGING_FORMAT", "json")
            .envs(variables.iter().copied());
        command
    };
    let (second, open, bad) = (
        serve(&[("ABREAST_NUM_SHARD", "2"), ("ABREAST_LOG", "debugg")]),
        serve(&[("ABREAST_HTTP_LISTENER", "0.0.0.0:1")]),
        serve(&[("ABREAST_NUM_SHARDS", "x")]),
    );
    let mut wider = serve(&[("ABREAST_NUM_SHARDS", "2"), ("ABREAST_NUM_PARTITIONS", "7")]);
    let lines: Vec<Value> = String::from_utf8(run(second, b"").stderr)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let said = |level: &str, words: &str| {
        lines.iter().any(|it| it["level"] == level && it["message"].as_str().unwrap().contains(words))
    };
    assert!(
        said("WARN", "the nearest is ABREAST_NUM_SHARDS") && said("ERROR", "in use by another process"),
        "{lines:?}"
    );

    assert!(said("WARN", "debugg"), "{lines:?}");

    cluster.stop([1]).await;
    assert_fails(run(open, b""), &["http.listener is 0.0.0.0:1", "allow.anonymous"]);
    assert_fails(run(bad, b""), &["ABREAST_NUM_SHARDS", "from 1 to 256"]);
    let mut node = wider.stderr(std::process::Stdio::null()).spawn().unwrap();
    let is_changed = |it: &ClusterDescription| {
        it.nodes[0].shards.len() == 2 && it.settings.as_ref().unwrap()["num.partitions"] == "7"
    };
    eventually(async || holds(cluster.admin.describe_cluster().await.unwrap(), is_changed)).await;
    node.kill().and(node.wait()).unwrap();
}

#[test]
fn bash_completes_commands_and_options() {
    let script = r#"eval "$("$0" completions bash)"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                    _abreast abreast "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    let complete =
        |line: &str| Command::new("bash").args(["-c", script, PROGRAM]).args(line.split(' ')).output().unwrap().stdout;
    assert_eq!(
        [complete("abreast cluster sa"), complete("abreast cluster drain --thr")],
        [&b"safe-to-stop\n"[..], b"--throttle\n"]
    );
}

#[tokio::test]
async fn a_node_says_when_its_directory_was_blank() {
    let cluster = nodes(2).start().await;
    assert_eq!([1, 2].map(|node| cluster.log(node).contains("was blank")), [false, true]);
}

#[tokio::test]
async fn json_logs_can_be_filtered_by_node_topic_partition_and_epoch() {
    let mut cluster = nodes(2).set(("logging.format", "json")).start().await;
    cluster.topic("orders", [2, 1], &[]).await;
    cluster.kill([2]);
    let lines = || cluster.log(1).lines().filter_map(|line| serde_json::from_str(line).ok()).collect::<Vec<Value>>();
    let election =
        eventually(async || lines().into_iter().find(|line| line["kind"] == "leader").ok_or("no election")).await;
    let fields = ["topic", "partition", "leader_epoch", "peer"].map(|name| election[name].to_string());
    assert_eq!(fields, ["\"orders\"", "0", "1", "1"]);
    assert!(
        lines().iter().all(|line| line["node"] == 1 && line["timestamp"].is_string() && line["target"].is_string())
    );
}
