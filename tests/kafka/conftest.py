"""Options and fixtures. Tests share one cluster of three nodes, and each has topics and groups of its own."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import pytest

from differential.relay import Relay
from harness.admin import Admin
from harness.clients import Clients
from harness.cluster import Abreast, Cluster, Kafka
from harness.process import Processes
from harness.tools import Tools

BROKERS: dict[str, type[Cluster]] = {"abreast": Abreast, "kafka": Kafka}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--broker", choices=list(BROKERS), default="abreast", help="the broker under test")
    parser.addoption("--transcripts", type=Path, help="a folder to write the differential test's transcripts to")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("native") and item.config.getoption("broker") != "abreast":
        pytest.skip("needs Abreast's own protocol")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for name, fixture in getattr(item, "funcargs", {}).items():
            # `cluster` is `three_nodes` again.
            if isinstance(fixture, Cluster | Processes) and name != "cluster":
                report.sections.append((f"last output of {name}", fixture.report()))
    return report


@pytest.fixture(scope="session")
def broker(pytestconfig: pytest.Config) -> type[Cluster]:
    return BROKERS[pytestconfig.getoption("broker")]


@pytest.fixture(scope="session")
def three_nodes(broker: type[Cluster]) -> Iterator[Cluster]:
    with broker.running(3) as cluster:
        Admin(cluster).await_health()
        yield cluster


@pytest.fixture
def cluster(three_nodes: Cluster) -> Iterator[Cluster]:
    """Whole at the start of a test, whatever the last one did to it."""
    if three_nodes.revive():
        Admin(three_nodes).await_health()
    yield three_nodes
    report = three_nodes.report()
    crashed = three_nodes.crashed()
    for node in crashed:
        three_nodes.kill(node)
    assert not crashed, report


@pytest.fixture
def processes() -> Iterator[Processes]:
    with closing(Processes()) as started:
        yield started


@pytest.fixture
def admin(cluster: Cluster) -> Admin:
    return Admin(cluster)


@pytest.fixture
def clients(cluster: Cluster, processes: Processes) -> Clients:
    return Clients(cluster.bootstrap, processes)


@pytest.fixture
def tools(cluster: Cluster, processes: Processes) -> Tools:
    return Tools(cluster.bootstrap, processes)


@pytest.fixture(scope="session")
def relay() -> Iterator[Relay]:
    with Relay.running() as running:
        yield running


@pytest.fixture
def topic(request: pytest.FixtureRequest) -> str:
    """A name that no other test uses. The topic does not exist yet."""
    return re.sub(r"[^a-zA-Z0-9]+", "-", request.node.name.removeprefix("test_")).strip("-")


@pytest.fixture
def group(topic: str) -> str:
    return f"{topic}-readers"
