"""Kafka's clients log in with tokens, on a named listener of a node that runs from a `server.properties`."""

import time
import tomllib

import pytest

from harness.clients import Clients
from harness.cluster import HOST, Abreast
from harness.issuer import running_issuer

pytestmark = pytest.mark.native

SESSION_SECONDS = 2
OAUTH = "org.apache.kafka.common.security.oauthbearer"


def flatten(table, prefix=""):
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


@pytest.fixture(scope="module")
def issuer(tmp_path_factory):
    with running_issuer(tmp_path_factory.mktemp("issuer")) as url:
        yield url


@pytest.fixture(scope="module")
def node(issuer):
    class WithTokens(Abreast):
        def _serve(self, node):
            *command, toml = super()._serve(node)
            settings = dict(flatten(tomllib.loads(toml.read_text()))) | {
                "listeners": f"PLAINTEXT://{HOST}:{self.port(node)},TOKENS://{HOST}:{self.port(node) + 70}",
                "listener.security.protocol.map": "TOKENS:SASL_PLAINTEXT",
                "listener.name.tokens.sasl.enabled.mechanisms": "OAUTHBEARER",
                "listener.name.tokens.oauthbearer.sasl.jaas.config": f"{OAUTH}.OAuthBearerLoginModule required;",
                "listener.name.tokens.oauthbearer.connections.max.reauth.ms": SESSION_SECONDS * 1000,
                "sasl.oauthbearer.jwks.endpoint.url": issuer,
                "sasl.oauthbearer.expected.issuer": "shop",
                "sasl.oauthbearer.expected.audience": "kafka",
                "num.io.threads": 8,
            }
            properties = toml.with_name("server.properties")
            properties.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
            return [*command, properties]

    with WithTokens.running(1) as cluster:
        yield cluster


@pytest.mark.parametrize("client", ["java", "librdkafka"])
def test_a_client_goes_on_after_its_first_login_has_ended(client, node, issuer, processes, monkeypatch, topic, group):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={issuer}")
    of_client = {
        "java": {
            "sasl.login.callback.handler.class": f"{OAUTH}.OAuthBearerLoginCallbackHandler",
            "sasl.jaas.config": f'{OAUTH}.OAuthBearerLoginModule required clientId="app" clientSecret="secret";',
        },
        "librdkafka": {
            "sasl.oauthbearer.method": "oidc",
            "sasl.oauthbearer.client.id": "app",
            "sasl.oauthbearer.client.secret": "secret",
        },
    }
    common = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "OAUTHBEARER"}
    options = {**common, "sasl.oauthbearer.token.endpoint.url": issuer, **of_client[client]}
    clients = Clients(f"{HOST}:{node.port(1) + 70}", processes)
    clients.produce(client, topic, [{"value": "first"}], **options)
    member = clients.join(client, topic, group, **options)
    member.await_records(1)
    time.sleep(SESSION_SECONDS)
    clients.produce(client, topic, [{"value": "second"}], **options)
    assert [record["value"] for record in member.await_records(2)] == ["first", "second"]
    member.process.succeed()
