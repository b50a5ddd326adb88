"""The image's entry point, with the variables of the compose file, the Helm chart, and Kafka's kind of examples."""

import json
import os
import re
import signal
import ssl
import subprocess
import time
import urllib.request

import pytest
import yaml
from confluent_kafka import Consumer, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from engine import ROOT, Container, Engine, system

CLUSTER_ID = "q1Sh-9_ISia_zwGINzRvyQ"
SECRET = "a secret for the tests"


@pytest.fixture
def engine(tmp_path):
    engine = Engine(tmp_path)
    yield engine
    engine.close()
    for log in sorted(tmp_path.glob("*.log")):
        print(f"--- {log.name}\n{log.read_text()}")


def eventually(look):
    deadline = time.monotonic() + 90
    while True:
        try:
            return look()
        except (OSError, ValueError, AssertionError, subprocess.CalledProcessError, KafkaException):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def write(client, value):
    producer = Producer({**client, "transactional.id": "writer"})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce("notes", value)
    producer.commit_transaction(60)


def read(client, count):
    """The next values of one group, which commits its offset."""
    consumer = Consumer({**client, "group.id": "readers", "auto.offset.reset": "earliest"})
    consumer.subscribe(["notes"])
    values = [message.value().decode() for message in consumer.consume(count, 60)]
    consumer.close()
    return values


def assert_round_trip(client):
    write(client, "hello")
    assert read(client, 1) == ["hello"]


def sole_node(protocol="PLAINTEXT", **variables):
    base = {
        "CLUSTER_ID": CLUSTER_ID,
        "KAFKA_NODE_ID": "1",
        "KAFKA_PROCESS_ROLES": "broker,controller",
        "KAFKA_CONTROLLER_QUORUM_VOTERS": "1@broker:29093",
        "KAFKA_CONTROLLER_LISTENER_NAMES": "CONTROLLER",
        "KAFKA_LISTENERS": "CONTROLLER://:29093,FROM_HOST://:9092,IN-NETWORK://:19092",
        "KAFKA_ADVERTISED_LISTENERS": "FROM_HOST://localhost:7000,IN-NETWORK://broker:19092",
        "KAFKA_LISTENER_SECURITY_PROTOCOL_MAP": f"CONTROLLER:PLAINTEXT,FROM_HOST:{protocol},IN-NETWORK:{protocol}",
        "KAFKA_INTER_BROKER_LISTENER_NAME": "IN-NETWORK",
        "KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS": "0",
        "KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR": "1",
        "KAFKA_HEAP_OPTS": "-Xmx1G",
        "KAFKA_PORT": "tcp://10.0.0.1:9092",
    }
    return Container("broker", base | variables, {7000: 9092})


def test_a_sole_node_serves_groups_and_transactions_through_a_published_port(engine):
    node, client = sole_node(), {"bootstrap.servers": "localhost:7000"}
    engine.start(node)
    assert_round_trip(client)
    assert AdminClient(client).list_topics(timeout=60).cluster_id == CLUSTER_ID
    assert engine.stop(node) == 0
    engine.start(node)
    write(client, "again")
    assert read(client, 1) == ["again"]
    assert "notes" in engine.execute(node, "abreast", "topics", "list", "--as-node")
    assert "names no setting" not in engine.log(node) and "needs no login" in engine.log(node)


def test_one_variable_is_enough(engine):
    engine.start(Container("one", {"KAFKA_ADVERTISED_LISTENERS": "PLAINTEXT://localhost:9092"}, {9092: 9092}))
    assert_round_trip({"bootstrap.servers": "localhost:9092"})


def test_a_sole_node_takes_java_keystores(engine, tmp_path):
    def keytool(store, *options):
        system("keytool", "-keystore", tmp_path / store, "-storepass", "changeit", "-noprompt", *options)

    for name in ["server", "client"]:
        subject = ["-dname", f"CN={name}", "-ext", "SAN=dns:localhost"]
        keytool(f"{name}.jks", "-genkeypair", "-alias", name, "-keyalg", "RSA", *subject)
        keytool(f"{name}.jks", "-exportcert", "-alias", name, "-rfc", "-file", tmp_path / f"{name}.pem")
    keytool("trust.jks", "-importcert", "-alias", "client", "-file", tmp_path / "client.pem")
    (tmp_path / "password").write_text("changeit\n")
    files = {"KEYSTORE_FILENAME": "server.jks", "TRUSTSTORE_FILENAME": "trust.jks"}
    files |= {f"{store}_CREDENTIALS": "password" for store in ["KEYSTORE", "KEY", "TRUSTSTORE"]}
    variables = {f"KAFKA_SSL_{name}": str(tmp_path / file) for name, file in files.items()}
    node = sole_node("SSL", KAFKA_SSL_CLIENT_AUTH="required", **variables)
    engine.start(node)
    client = {"bootstrap.servers": "localhost:7000", "security.protocol": "SSL"}
    client["ssl.ca.location"] = str(tmp_path / "server.pem")
    identity = {"ssl.keystore.location": str(tmp_path / "client.jks"), "ssl.keystore.password": "changeit"}
    assert_round_trip(client | identity)
    with pytest.raises(KafkaException):
        AdminClient(client).list_topics(timeout=2)

    engine.stop(node)
    export = ["-export", "-nokeys", "-in", tmp_path / "client.pem", "-passout", "pass:changeit"]
    system("openssl", "pkcs12", *export, "-out", tmp_path / "trust.jks")
    engine.start(node)
    assert "notes" in AdminClient(client | identity).list_topics(timeout=60).topics
    engine.stop(node)
    keytool("old.jks", "-storetype", "JKS", "-importcert", "-alias", "client", "-file", tmp_path / "client.pem")
    for changed, cause in [
        ({"KAFKA_SSL_TRUSTSTORE_FILENAME": str(tmp_path / "old.jks")}, "keytool -importkeystore"),
        ({"KAFKA_SSL_KEYSTORE_CREDENTIALS": str(tmp_path / "client.pem")}, "password is wrong"),
    ]:
        node = sole_node("SSL", **(variables | changed))
        engine.start(node)
        assert node.process.wait(60) == 1 and cause in engine.log(node)
        engine.stop(node)


def test_a_sole_node_takes_the_users_of_a_jaas_file(engine, tmp_path):
    module = "org.apache.kafka.common.security.plain.PlainLoginModule"
    (tmp_path / "jaas").write_text(f'KafkaServer {{\r\n {module} required\r\n user_ann="her password";\r\n}};\r\n')
    options = f"-Xss1m -Djava.security.auth.login.config={tmp_path}/jaas"
    engine.start(sole_node("SASL_PLAINTEXT", KAFKA_OPTS=options, KAFKA_SASL_ENABLED_MECHANISMS="PLAIN"))
    client = {"bootstrap.servers": "localhost:7000", "security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN"}
    assert_round_trip(client | {"sasl.username": "ann", "sasl.password": "her password"})
    with pytest.raises(KafkaException):
        AdminClient(client | {"sasl.username": "ann", "sasl.password": "wrong"}).list_topics(timeout=2)


def test_controllers_and_brokers_in_containers_of_their_own(engine):
    common = {
        "CLUSTER_ID": CLUSTER_ID,
        "ABREAST_CLUSTER_SECRET": SECRET,
        "KAFKA_CONTROLLER_QUORUM_VOTERS": "1@node1:9093,2@node2:9093,3@node3:9093",
        "KAFKA_CONTROLLER_LISTENER_NAMES": "CONTROLLER",
        "KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR": "1",
        "KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR": "1",
    }
    role = {"KAFKA_PROCESS_ROLES": "controller", "KAFKA_LISTENERS": "CONTROLLER://:9093"}
    controllers = [Container(f"node{id}", common | role | {"KAFKA_NODE_ID": str(id)}) for id in [1, 2, 3]]
    engine.start(controllers[0])

    def is_waiting():
        assert "waits to join" in engine.log(controllers[0])

    eventually(is_waiting)
    assert engine.stop(controllers[0]) == 0
    role = {"KAFKA_PROCESS_ROLES": "broker", "KAFKA_LISTENERS": "PLAINTEXT://:9092", "KAFKA_NODE_ID": "4"}
    for container in [Container("node4", common | role), *controllers]:
        engine.start(container)
    assert_round_trip({"bootstrap.servers": "node4:9092"})


def test_the_compose_file_keeps_its_records_while_every_address_changes(engine):
    command = ["docker-compose", "--file", ROOT / "packaging/compose.yaml", "config", "--format", "json"]
    services = json.loads(system("env", f"ABREAST_CLUSTER_SECRET={SECRET}", *command))["services"].values()
    nodes = [
        Container(it["hostname"], it["environment"], {int(port["published"]): port["target"] for port in it["ports"]})
        for it in services
    ]
    health_check = next(iter(services))["healthcheck"]["test"][1:]
    client = {"bootstrap.servers": "localhost:19092"}

    def until_healthy():
        for node in nodes:
            eventually(lambda node=node: engine.execute(node, *health_check, "--nodes", "3"))

    for node in nodes:
        engine.start(node)
    until_healthy()
    for node in nodes:
        write(client, node.name)
        engine.stop(node, signal.SIGKILL)
        engine.start(node)
        until_healthy()
    assert [engine.stop(node) for node in nodes] == [0, 0, 0]
    for node in nodes:
        engine.start(node)
    until_healthy()
    assert read(client, 3) == [node.name for node in nodes]


def render(*values):
    command = ["helm", "template", "kafka", ROOT / "packaging/helm", "--namespace", "shop", "--kube-version", "1.28.0"]
    return [it for it in yaml.safe_load_all(system(*command, *(f"--set={value}" for value in values))) if it]


def pods_of(stateful_set, secret_directory):
    """Fills in the variables as the kubelet does."""
    [container] = stateful_set["spec"]["template"]["spec"]["containers"]
    [mount] = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "secret"]
    for index in range(stateful_set["spec"]["replicas"]):
        name = f"{stateful_set['metadata']['name']}-{index}"
        fields = {"metadata.name": name, "metadata.labels['apps.kubernetes.io/pod-index']": str(index)}
        variables = {"KAFKA_PORT": "tcp://10.0.0.1:9092"}
        for it in container["env"]:
            value = it["value"] if "value" in it else fields[it["valueFrom"]["fieldRef"]["fieldPath"]]
            value = re.sub(r"\$\((\w+)\)", lambda found, known=variables: known[found[1]], value)
            variables[it["name"]] = value.replace(mount, str(secret_directory))
        service = stateful_set["spec"]["serviceName"]
        yield Container(name, variables, aliases=[f"{name}.{service}.shop.svc.cluster.local", service])


def probe(pod, stateful_set, kind):
    get = stateful_set["spec"]["template"]["spec"]["containers"][0][kind]["httpGet"]
    url = f"{get['scheme'].lower()}://{pod.address}:{get['port']}{get['path']}"
    handlers = [urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=ssl._create_unverified_context())]
    assert urllib.request.build_opener(*handlers).open(url, timeout=10).status == 200


def start_release(engine, tmp_path, objects):
    (tmp_path / "secret").write_text(SECRET)
    [stateful_set] = [it for it in objects if it["kind"] == "StatefulSet"]
    pods = list(pods_of(stateful_set, tmp_path))

    def until_ready():
        for pod in pods:
            for kind in ["startupProbe", "livenessProbe", "readinessProbe"]:
                eventually(lambda pod=pod, kind=kind: probe(pod, stateful_set, kind))

    for pod in pods:
        engine.start(pod)
    until_ready()
    return pods, until_ready


def test_the_chart_founds_a_secured_cluster_that_survives_a_rollout_and_a_lost_volume(engine, tmp_path):
    objects = render("replicas=4", "external.address=$(POD_NAME):9094")
    assert [it["spec"]["maxUnavailable"] for it in objects if it["kind"] == "PodDisruptionBudget"] == [1]
    pods, until_ready = start_release(engine, tmp_path, objects)

    def abreast(line):
        return engine.execute(pods[0], "abreast", *line.split())

    (tmp_path / "ca.pem").write_text(abreast("certs show-ca"))
    client = {"bootstrap.servers": "kafka:9092", "security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512"}
    client |= {"sasl.username": "shop", "sasl.password": abreast("users set shop --generate").strip()}
    client["ssl.ca.location"] = str(tmp_path / "ca.pem")
    abreast("topics create --topic notes")
    abreast("acls add --user shop --producer --topic notes --transactional-id writer")
    abreast("acls add --user shop --consumer --topic notes --group readers")
    for pod in reversed(pods):
        write(client, pod.name)
        assert engine.stop(pod) == 0
        if pod is pods[1]:
            os.rename(engine.volume(pod), tmp_path / "lost")
        engine.start(pod)
        until_ready()
    outside = client | {"bootstrap.servers": "kafka-1:9094"}
    assert read(outside, 4) == [pod.name for pod in reversed(pods)]
    brokers = AdminClient(outside).list_topics(timeout=60).brokers
    assert {id: f"{it.host}:{it.port}" for id, it in brokers.items()} == dict(
        zip(range(4), (f"{pod.name}:9094" for pod in pods), strict=True)
    )


def test_the_chart_runs_one_open_node(engine, tmp_path):
    start_release(engine, tmp_path, render("voters=1", "replicas=1", "protocol=PLAINTEXT"))
    assert_round_trip({"bootstrap.servers": "kafka:9092"})
