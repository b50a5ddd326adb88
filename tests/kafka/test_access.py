"""Kafka's clients and tools on a cluster with TLS and authentication."""

import json

import pytest

from harness.admin import Admin
from harness.clients import Clients
from harness.cluster import Secured
from harness.installed import ABREAST
from harness.tools import Tools

pytestmark = pytest.mark.native

PASSWORD = "correct-horse"


@pytest.fixture(scope="module")
def secured():
    with Secured.running(3) as cluster:
        yield cluster


@pytest.fixture
def abreast(secured, processes):
    def run(*words, lines=()):
        access = ["--bootstrap-server", secured.bootstrap, "--cert-file", secured.directory / "admin.pem"]
        where = ["--dir", secured.directory] if words[0] == "certs" else access
        process = processes.start(f"abreast {words[0]}", [ABREAST, *words, *where])
        process.write(lines)
        return process.succeed()

    run("cluster", "status", "--wait")
    return run


def settings(client, login, directory, user, password=PASSWORD):
    """`login` is "certificate" or a SASL mechanism with a password."""
    ca, pem = directory / "ca.pem", directory / f"{user}.pem"
    if client in ("franz-go", "sarama"):
        by_certificate, by_password = {"certificate": pem}, {"username": user, "password": password}
        return {"ca": ca, **(by_certificate if login == "certificate" else by_password)}
    if client == "java":
        trust = {"ssl.truststore.type": "PEM", "ssl.truststore.location": ca}
        by_certificate = {"ssl.keystore.type": "PEM", "ssl.keystore.location": pem}
        module = "org.apache.kafka.common.security." + (
            "plain.PlainLoginModule" if login == "PLAIN" else "scram.ScramLoginModule"
        )
        by_password = {"sasl.jaas.config": f'{module} required username="{user}" password="{password}";'}
    else:
        trust = {"ssl.ca.location": ca}
        by_certificate = {"ssl.certificate.location": pem, "ssl.key.location": pem}
        by_password = {"sasl.username": user, "sasl.password": password}
    if login == "certificate":
        return {"security.protocol": "SSL", **trust, **by_certificate}
    return {"security.protocol": "SASL_SSL", "sasl.mechanism": login, **trust, **by_password}


@pytest.mark.parametrize(
    ("client", "login"),
    [
        *[(client, "certificate") for client in ("java", "librdkafka", "kcat", "franz-go", "sarama")],
        *[(client, "SCRAM-SHA-256") for client in ("java", "librdkafka", "kcat")],
        *[(client, "PLAIN") for client in ("java", "librdkafka")],
        *[(client, "SCRAM-SHA-512") for client in ("java", "librdkafka", "franz-go")],
    ],
)
def test_a_client_logs_in(client, login, secured, abreast, processes, topic, group):
    user, clients = topic, Clients(secured.bootstrap, processes)
    if login == "certificate":
        abreast("certs", "issue", user, "--out", secured.directory / f"{user}.pem")
    else:
        abreast("users", "set", user, lines=[PASSWORD])
    abreast("acls", "add", "--user", user, "--producer", "--consumer", "--topic", topic, "--group", group)
    # A node that shows the topic also has the user and the ACLs.
    abreast("topics", "create", "--topic", topic)
    Admin(secured, settings("librdkafka", "certificate", secured.directory, "admin")).await_health(topic)

    options = settings(client, login, secured.directory, user)
    clients.produce(client, topic, [{"key": "k", "value": "v"}], **options)
    member = clients.join(client, topic, group, **options)
    assert [record["value"] for record in member.await_records(1)] == ["v"]
    member.process.succeed()


def test_tools_manage_users_and_acls(secured, abreast, processes, topic, tmp_path):
    def as_cy(password):
        properties = tmp_path / f"{password}.properties"
        pairs = settings("java", "SCRAM-SHA-512", secured.directory, "cy", password).items()
        properties.write_text("".join(f"{name}={value}\n" for name, value in pairs))
        return f"--command-config {properties}"

    def acls_of_cy():
        return json.loads(abreast("acls", "list", "--user", "cy", "--json")[0])["acls"]

    tools = Tools(secured.bootstrap, processes)
    as_admin = f"--command-config {secured.directory}/admin.properties"
    user, acl = f"{as_admin} --entity-type users --entity-name cy", f"--allow-principal User:cy --topic {topic}"
    tools.run(f"configs {user} --alter --add-config SCRAM-SHA-512=[password={PASSWORD}]")
    assert "SCRAM-SHA-512=iterations=4096" in tools.run(f"configs {user} --describe")
    assert "SaslAuthenticationException" in tools.fail(f"topics {as_cy('wrong')} --list")
    assert "TopicAuthorizationException" in tools.fail(f"topics {as_cy(PASSWORD)} --create --topic {topic}")

    tools.run(f"acls {as_admin} --add {acl} --producer")
    assert "principal=User:cy, host=*, operation=WRITE" in tools.run(f"acls {as_admin} --list --topic {topic}")
    assert len(acls_of_cy()) == 3
    tools.run(f"topics {as_cy(PASSWORD)} --create --topic {topic}")
    assert tools.run(f"topics {as_cy(PASSWORD)} --list") == topic
    assert "ClusterAuthorizationException" in tools.fail(f"acls {as_cy(PASSWORD)} --list")

    tools.run(f"acls {as_admin} --remove --force {acl} --producer")
    assert acls_of_cy() == []
    tools.run(f"configs {user} --alter --delete-config SCRAM-SHA-512")
    assert "SaslAuthenticationException" in tools.fail(f"topics {as_cy(PASSWORD)} --list")
