//! Tests of loading, validating and resolving settings.

use std::time::Duration;

use abreast_config::*;

const CLEAN: &str = "node.id = 1\ncluster.id = \"00000000000000aa\"\ncontroller.quorum.voters = \"1@localhost:9093\"\nmin.insync.replicas = 2\n";

fn load(directory: &tempfile::TempDir, text: impl AsRef<[u8]>) -> Result<NodeConfig, String> {
    let path = directory.path().join("node.toml");
    std::fs::write(&path, text).unwrap();
    NodeConfig::load(&path).map_err(|error| error.to_string())
}

#[test]
fn a_file_reads_the_same_however_it_is_spelled() {
    let directory = tempfile::tempdir().unwrap();
    let clean = load(&directory, CLEAN).unwrap();
    assert_eq!(clean.node.data_directory, directory.path().join("data"));
    assert_eq!(clean.cluster["min.insync.replicas"], "2");
    let (node, cluster) = NodeConfig::load_overrides(&directory.path().join("node.toml")).unwrap();
    for variant in [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace(' ', "\u{a0}"),
        CLEAN.replace("node.id = 1", "\"node.id\" = \" 1\""),
        CLEAN.replace("\"1@localhost:9093\"", "[\"1@localhost:9093\"]"),
        CLEAN.replace("min.insync.replicas = 2\n", "[min.insync]\nreplicas = '2'"),
        NodeConfig::render(&node, &cluster),
    ] {
        assert_eq!(load(&directory, &variant).as_ref(), Ok(&clean), "{variant}");
    }
}

#[test]
fn a_bad_file_names_its_fault() {
    let directory = tempfile::tempdir().unwrap();
    for (extra, expected) in [
        ("num.shard = 2", "the nearest is num.shards"),
        ("num.shards = 0", "from 1 to 256"),
        ("num.shards = 1.5", "cannot be \"1.5\""),
        ("listeners = \"9092\"", "HOST:PORT"),
        ("\"node.id\" = 2", "node.id is set twice"),
        ("process.roles = \"broker\"", "process.roles lacks controller"),
        ("broker.heartbeat.interval.ms = 500", "at least twice"),
        ("broker.rack = ", "line 5"),
    ] {
        let error = load(&directory, format!("{CLEAN}{extra}\n")).unwrap_err();
        assert!(error.contains(expected) && error.contains("node.toml"), "{error}");
    }
    assert!(load(&directory, "").unwrap_err().contains("node.id must be set"));
    assert!(load(&directory, b"\xff\xfen\0").unwrap_err().contains("UTF-8"));
}

#[test]
fn a_setting_is_checked_in_its_scope() {
    assert_eq!(Scope::Cluster.check("retention.ms", "+05"), Ok(("log.retention.ms", "5".into())));
    assert_eq!(Scope::Topic.check("unclean.leader.election.enable", "TRUE").unwrap().1, "true");
    let refusal = |name, value| Scope::Topic.check(name, value).unwrap_err().to_string();
    assert!(refusal("min.insync.replica", "2").ends_with("the nearest is min.insync.replicas"));
    assert!(refusal("retention.ms", "-2").contains("or -1"));
    assert!(refusal("num.partitions", "2").contains("is a cluster setting"));
}

#[test]
fn a_topic_falls_back_to_the_cluster_and_then_to_the_default() {
    let topic = Overrides::from([("retention.ms".into(), "-1".into())]);
    let cluster = Overrides::from([("log.retention.ms".into(), "7".into()), ("log.roll.ms".into(), "9".into())]);
    let settings = TopicSettings::resolve(&[&topic, &cluster]);
    assert_eq!(
        (settings.retention_age, settings.segment_age, settings.min_in_sync),
        (None, Duration::from_millis(9), 1)
    );
}

#[test]
fn every_default_is_in_range() {
    for scope in [Scope::Node, Scope::Cluster] {
        for (name, default) in scope.settings().filter_map(|setting| Some((setting.name, setting.default?))) {
            assert_eq!(scope.check(name, default).unwrap().1, default);
        }
    }
}

#[test]
fn the_sample_file_loads() {
    let sample = load(&tempfile::tempdir().unwrap(), include_str!("../node.sample.toml")).unwrap();
    assert_eq!(sample.node.voters.len(), 3);
}

#[test]
fn the_environment_overrides_the_file() {
    let read =
        |pairs: &[(&str, &str)]| Environment::read(pairs.iter().map(|(name, value)| (name.into(), value.into())));
    let directory = tempfile::tempdir().unwrap();
    load(&directory, CLEAN).unwrap();
    let environment = read(&[
        ("ABREAST_MIN_INSYNC_REPLICAS", "3"),
        ("ABREAST_SUPER_USERS", "User:ann; bo"),
        ("ABREAST_NODE_ID", ""),
        ("ABREAST_NUM_SHARD", "2"),
        ("HOME", "/"),
    ])
    .unwrap();
    let config = NodeConfig::load_with(&directory.path().join("node.toml"), &environment).unwrap();
    assert_eq!((&*config.cluster["min.insync.replicas"], config.node.node_id.0, config.node.shards), ("3", 1, None));
    assert_eq!(config.node.super_users.unwrap().0, ["ann", "bo"]);
    assert_eq!(environment.unknown, [("ABREAST_NUM_SHARD".into(), Some("ABREAST_NUM_SHARDS".into()))].into());
    let error = read(&[("ABREAST_NUM_SHARDS", "many")]).unwrap_err().to_string();
    assert!(error.contains("ABREAST_NUM_SHARDS") && error.contains("from 1 to 256"), "{error}");
}

#[test]
fn a_list_of_data_directories_is_refused_unless_that_very_path_holds_data() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("with,comma");
    std::fs::create_dir_all(folder.join("a,b")).unwrap();
    let load = |directories: &str| {
        let common = "node.id = 1\ncluster.id = \"0000000000000001\"\ncontroller.quorum.voters = \"1@localhost:1\"";
        std::fs::write(folder.join("node.toml"), format!("{common}\nlog.dirs = {directories}")).unwrap();
        NodeConfig::load(&folder.join("node.toml")).map(|config| config.node.data_directory)
    };
    for list in [r#""/a,/b""#, r#"["/a", "/b"]"#, r#""/a, /b""#, r#""a,b""#] {
        assert!(load(list).unwrap_err().to_string().contains("only one data directory"), "{list}");
    }
    std::fs::write(folder.join("a,b/identity"), "").unwrap();
    assert_eq!([load(r#""a,b""#).unwrap(), load(r#""a""#).unwrap()], [folder.join("a,b"), folder.join("a")]);
}
