//! Nodes that are started as Kafka's image is, or from Kafka's own file.

use std::path::Path;

use abreast_config::*;

const SECRET: &str = "ABREAST_CLUSTER_SECRET=0123456789abcdef";
const THREE: &str =
    "KAFKA_NODE_ID=2 CLUSTER_ID=q1Sh-9_ISia_zwGINzRvyQ KAFKA_CONTROLLER_QUORUM_VOTERS=1@a:9093,2@b:9093,3@c:9093";

fn start(file: Option<&Path>, variables: &str) -> Result<(NodeConfig, Environment), String> {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    NodeConfig::for_process(file, pairs.map(|(name, value)| (name.into(), value.into())))
        .map_err(|error| error.to_string())
}

fn with_file(name: &str, text: &str, variables: &str) -> Result<NodeConfig, String> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join(name), text).unwrap();
    start(Some(&directory.path().join(name)), variables).map(|(config, _)| config)
}

#[test]
fn with_nothing_set_a_node_is_a_cluster_of_one_on_loopback() {
    let (config, _) = start(None, "").unwrap();
    assert!(config.node.founds_alone() && config.node.listener().is_loopback());
    assert_eq!(config.certificates, CertificateSource::OwnSecret("data/secret".into()));
    assert_eq!(config.cluster["offsets.topic.replication.factor"], "1");
    let (config, _) = start(None, "KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://localhost:9000").unwrap();
    assert_eq!(config.node.listener().to_string(), "0.0.0.0:9000");
}

#[test]
fn variables_that_are_no_settings_do_no_harm() {
    let others = "KAFKA_HEAP_OPTS=-Xmx1G KAFKA_PORT=tcp://10.0.0.1:9092 KAFKA_PORT_9092_TCP_ADDR=10.0.0.1 KAFKA_OPTS=-Da=b \
                  KAFKA_ZOOKEEPER_SERVICE_HOST=10.0.0.2 KAFKA_SERVICE_PORT_CLIENT=1 ABREAST_PORT=tcp://h:1 KAFKA_JMX_PORT=1 \
                  KAFKA_LOG4J_LOGGERS=a=b KAFKA_NUM_PARTITION=3 ABREAST_LOG_DIR=/var/log";
    let (config, environment) = start(None, others).unwrap();
    assert_eq!(config, start(None, "").unwrap().0);
    let hints: Vec<_> =
        environment.unknown.iter().map(|(name, nearest)| (&**name, nearest.as_deref().unwrap())).collect();
    assert_eq!(hints, [("ABREAST_LOG_DIR", "ABREAST_LOG_DIRS"), ("KAFKA_NUM_PARTITION", "KAFKA_NUM_PARTITIONS")]);
    let error = start(None, "KAFKA_ZOOKEEPER_CONNECT=zk:2181 KAFKA_NUM_PARTITIONS=many").unwrap_err();
    assert!(error.contains("KAFKA_ZOOKEEPER_CONNECT") && error.contains("KAFKA_NUM_PARTITIONS"), "{error}");
}

#[test]
fn several_nodes_need_a_secret_that_is_never_shown() {
    assert!(start(None, THREE).unwrap_err().contains("ABREAST_CLUSTER_SECRET"));
    assert!(
        start(None, &format!("{THREE} ABREAST_CLUSTER_SECRET=hunter2")).is_err_and(|error| !error.contains("hunter2"))
    );
    for trust in [SECRET, "ABREAST_SSL_CERTIFICATE_LOCATION=node.pem"] {
        assert!(start(None, trust).unwrap_err().contains("controller.quorum.voters must be set"));
    }
    let error = with_file("node.toml", "node.id = 1\ncluster.secret = hunter2", "").unwrap_err();
    assert!(error.contains("line 2") && !error.contains("hunter2"), "{error}");
    let (config, _) = start(None, &format!("{THREE} {SECRET}")).unwrap();
    assert!(!config.cluster.contains_key("offsets.topic.replication.factor"));

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}0123456789abcdef\r\n\r\n").unwrap();
    let (from_file, _) =
        start(None, &format!("{THREE} ABREAST_CLUSTER_SECRET_FILE={}", file.path().display())).unwrap();
    assert_eq!(from_file.certificates, config.certificates);
}

#[test]
fn a_node_that_is_only_a_controller_needs_no_other_listener() {
    let controller = "KAFKA_PROCESS_ROLES=controller KAFKA_LISTENERS=CONTROLLER://:9093 \
                      KAFKA_CONTROLLER_LISTENER_NAMES=CONTROLLER KAFKA_INTER_BROKER_LISTENER_NAME=PLAINTEXT";
    let (config, _) = start(None, &format!("{THREE} {SECRET} {controller}")).unwrap();
    assert_eq!(config.node.listener().to_string(), "127.0.0.1:10093");
}

#[test]
fn kafkas_variables_count_beside_its_own_file_and_not_beside_toml() {
    let variables = "KAFKA_NUM_PARTITIONS=7 KAFKA_LOG_RETENTION_HOURS=1 KAFKA_NUM_SHARDS=2 ABREAST_NUM_SHARDS=3";
    let config = with_file("server.properties", "num.partitions=2\nlog.retention.ms=5", variables).unwrap();
    assert_eq!(
        [&config.cluster["num.partitions"], &config.cluster["log.retention.ms"], &config.own["num.shards"]],
        ["7", "5", "3"]
    );
    let config =
        with_file("node.toml", include_str!("../node.sample.toml"), &format!("{variables} KAFKA_NODE_ID=x")).unwrap();
    assert!(!config.cluster.contains_key("num.partitions") && config.node.shards == Some(3));
}

#[test]
fn bootstrap_servers_found_a_cluster_only_if_they_name_the_node_itself() {
    let file = |servers: &str| {
        format!(
            "node.id=4\nlisteners=PLAINTEXT://:9092,CONTROLLER://:9093\ncontroller.listener.names=CONTROLLER\n\
                 advertised.listeners=CONTROLLER://me:9093\ncontroller.quorum.bootstrap.servers={servers}"
        )
    };
    for servers in ["me:9093", "localhost:9093"] {
        assert_eq!(
            with_file("a.properties", &file(servers), "").unwrap().own["controller.quorum.voters"],
            format!("4@{servers}")
        );
    }
    for servers in ["other:9093", "me:9093,other:9093", "localhost:9094"] {
        assert!(with_file("a.properties", &file(servers), "").unwrap_err().contains("with their ids"), "{servers}");
    }
}
