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

const FROM_KAFKA: &str = "\
# Copied from a broker.
process.roles=broker,controller
broker.id=1
cluster.id=00000000000000aa
controller.quorum.voters=1@broker:9093
listeners=OUT_SIDE://:9094, CONTROLLER://:9093, \\
    inside://10.0.0.1:9092
advertised.listeners=OUT_SIDE://kafka.example:443
listener.security.protocol.map=CONTROLLER:PLAINTEXT,INSIDE:SSL,OUT_SIDE:SASL_SSL
inter.broker.listener.name=INSIDE
controller.listener.names=CONTROLLER
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
ssl.client.auth=required
ssl.enabled.protocols=TLSv1.2,TLSv1.1,TLSv1
listener.name.out_side.sasl.enabled.mechanisms=PLAIN
listener.name.out_side.ssl.keystore.location=outside.pem
listener.name.out_side.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
super.users=
num.io.threads : 8
log.dir=/data/é
log.retention.hours=1
log.retention.minutes=2
log.roll.hours=1
log.roll.hours=2
";

fn load_properties(directory: &tempfile::TempDir, text: &str) -> Result<NodeConfig, String> {
    let path = directory.path().join("server.properties");
    std::fs::write(&path, text).unwrap();
    NodeConfig::load(&path).map_err(|error| error.to_string())
}

#[test]
fn a_file_from_kafka_means_what_it_means_there() {
    let directory = tempfile::tempdir().unwrap();
    let config = load_properties(&directory, FROM_KAFKA).unwrap();
    assert_eq!((config.node.node_id.0, config.node.data_directory.to_str()), (1, Some("/data/é")));
    assert_eq!([&config.cluster["log.retention.ms"], &config.cluster["log.roll.ms"]], ["120000", "7200000"]);
    assert!(
        config.node.authentication
            && config.without_effect.len() == 2
            && config.without_effect.contains("num.io.threads")
    );
    let [inside, outside] = &config.listeners[..] else { panic!("{:?}", config.listeners) };
    assert_eq!([inside.advertised.to_string(), outside.advertised.to_string()], ["10.0.0.1:9092", "kafka.example:443"]);
    assert_eq!((inside.extra_name(), inside.client_auth, inside.requires_login), (None, ClientAuth::Required, true));
    assert_eq!(
        (outside.extra_name(), outside.client_auth, outside.requires_login),
        (Some("OUT_SIDE"), ClientAuth::None, true)
    );
    assert_eq!((&inside.mechanisms[..], &outside.mechanisms[..]), (&[][..], &[SaslMechanism::Plain][..]));
    assert_eq!(
        (&inside.settings.keystore, &outside.settings.keystore),
        (&None, &Some(directory.path().join("outside.pem")))
    );
    assert_eq!(inside.settings.tls_versions, TlsVersions { tls_1_2: true, tls_1_3: false });

    assert_eq!(
        load_properties(
            &directory,
            &format!("\u{feff}{}", FROM_KAFKA.replace('\n', "\r\n\r\n").replace("\\\r\n", "\\"))
        )
        .unwrap(),
        config
    );
    let as_toml = load(&directory, NodeConfig::render(&config.own, &config.cluster)).unwrap();
    assert_eq!(NodeConfig { without_effect: config.without_effect.clone(), ..as_toml }, config);
}

#[test]
fn all_faults_of_a_file_are_reported_at_once_and_no_secret_with_them() {
    let directory = tempfile::tempdir().unwrap();
    let faults = [
        ("num.partition=3", "the nearest is num.partitions"),
        ("no.value.at.all", "there is no setting \"no.value.at.all\""),
        ("zookeeper.connect=zk:2181", "in place of ZooKeeper"),
        ("ssl.keystore.key=hunter2", "only from files"),
        (
            "listener.name.inside.plain.sasl.jaas.config=x.Krb5LoginModule required user_a=\"hunter2\";",
            "it takes a PlainLoginModule",
        ),
        ("listener.name.inside.max.connections=5", "for a single listener"),
        ("sasl.enabled.mechanisms=GSSAPI", "PLAIN or OAUTHBEARER"),
        ("log.roll.jitter.hours=soon", "log.roll.jitter.hours cannot be"),
        ("node.id=2", "node.id is set twice"),
    ];
    let error =
        load_properties(&directory, &(FROM_KAFKA.to_owned() + &faults.map(|(line, _)| line).join("\n"))).unwrap_err();
    assert!(error.contains("9 settings are wrong") && !error.contains("hunter2"), "{error}");
    assert!(faults.iter().all(|(_, cause)| error.contains(cause)), "{error}");
}

#[test]
fn settings_that_name_listeners_must_agree() {
    let directory = tempfile::tempdir().unwrap();
    for (line, cause) in [
        ("listener.security.protocol.map=INSIDE:SSL", "no protocol for the listener OUT_SIDE"),
        ("inter.broker.listener.name=CONTROLLER", "no listener for clients"),
        ("advertised.listeners=kafka.example:443", "the name of one of the listeners"),
        ("controller.quorum.voters=1@broker:9095", "but controller.quorum.voters has broker:9095"),
        ("listener.name.outside.ssl.client.auth=none", "a listener that is not in listeners"),
        ("listener.name.out_side.sasl.enabled.mechanisms=OAUTHBEARER", "needs sasl.oauthbearer.jwks.endpoint.url"),
        ("listeners=A://:1,a://:2", "different names"),
        ("listeners=CONTROLLER://:9093", "needs one for clients"),
    ] {
        let error = load_properties(&directory, &format!("{FROM_KAFKA}{line}")).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_one_address_form_never_takes_a_password_in_clear_beyond_loopback() {
    let directory = tempfile::tempdir().unwrap();
    let takes_plain = |extra: &str| {
        load(&directory, format!("{CLEAN}{extra}")).unwrap().listeners[0].mechanisms.contains(&SaslMechanism::Plain)
    };
    let remote = "listeners = \"10.0.0.1:9092\"\nsasl.enabled.mechanisms = \"PLAIN\"\n";
    assert_eq!(
        [takes_plain(""), takes_plain(remote), takes_plain(&format!("{remote}ssl.enable = true"))],
        [true, false, true]
    );
}

#[test]
fn a_setting_is_checked_in_its_scope() {
    assert_eq!(Scope::Cluster.check("retention.ms", "+05"), Ok(("log.retention.ms", "5".into())));
    assert_eq!(Scope::Topic.check("unclean.leader.election.enable", "TRUE").unwrap().1, "true");
    let refusal = |name, value| Scope::Topic.check(name, value).unwrap_err().to_string();
    assert!(refusal("min.insync.replica", "2").ends_with("the nearest is min.insync.replicas"));
    assert!(refusal("retention.ms", "-2").contains("or -1"));
    assert!(refusal("log.retention.hours", "2").ends_with("here, use log.retention.ms"));
    assert!(refusal("num.partitions", "2").contains("is a cluster setting"));
}

#[test]
fn a_hint_never_leads_to_a_setting_with_another_meaning() {
    let hint = |name| match Scope::Cluster.check(name, "1").unwrap_err() {
        ConfigError::Unknown { nearest, .. } => nearest,
        other => panic!("{other}"),
    };
    for name in ["log.retention.mb", "retention.s", "group.min.size", "max.insync.replicas", "retention", "remote.ms"] {
        assert_eq!(hint(name), None, "{name}");
    }
    for name in ["retension.ms", "Retention.MS", "retention_ms", "retnetion.ms"] {
        assert_eq!(hint(name), Some("retention.ms"), "{name}");
    }
}

#[test]
fn a_new_value_of_a_released_setting_needs_level_2() {
    let level = |name, value| Scope::Cluster.level_of(name, value);
    assert_eq!([level("compression.type", "producer"), level("compression.type", "zstd")], [1, 2]);
    assert_eq!([level("log.cleanup.policy", "compact"), level("log.cleanup.policy", "")], [1, 2]);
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

#[test]
fn a_listeners_name_never_hides_its_setting() {
    let directory = tempfile::tempdir().unwrap();
    let file = "listeners=INSIDE_METRICS://:1,A://:2,A_PLAIN://:3\n\
                listener.security.protocol.map=INSIDE_METRICS:SSL,A:SASL_SSL,A_PLAIN:SASL_SSL\n\
                listener.name.inside_metrics.ssl.client.auth=required\n\
                listener.name.a_plain.connections.max.reauth.ms=7\n\
                listener.name.a.scram-sha-512.connections.max.reauth.ms=9\n";
    let [metrics, a, a_plain] = &load_properties(&directory, file).unwrap().listeners[..] else { panic!() };
    assert!(metrics.requires_login && !metrics.takes_passwords());
    assert_eq!([a, a_plain].map(|listener| listener.settings.max_session.as_millis()), [9, 7]);
}
