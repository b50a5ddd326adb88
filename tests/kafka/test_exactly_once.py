"""Exactly-once applications, while every node is killed in turn, and then the applications themselves.

All the applications go through the same failures at once, and are then judged one by one.
"""

import json
import threading
import urllib.request
from collections import Counter, defaultdict
from contextlib import closing, suppress

import pytest
from confluent_kafka import Producer

from harness.admin import Admin
from harness.clients import Clients
from harness.cluster import HOST
from harness.jvm import java
from harness.process import Processes
from harness.waiting import wait_for

LOOPS = ["java", "java-consumer-protocol", "librdkafka", "franz-go", "sarama"]
APPLICATIONS = [*LOOPS, "streams", "connect"]
MOST_RECORDS = 20_000


class Run:
    """The applications and their input. Each reads the topic `once-NAME`, or a file, and writes to `once-NAME-out`."""

    def __init__(self, cluster, processes):
        self.cluster, self.processes, self.admin = cluster, processes, Admin(cluster)
        self.file = cluster.directory / "connect-input.txt"
        self.file.touch()
        self.connect_port = cluster.port(1) + 60
        for name in APPLICATIONS:
            for topic in (f"once-{name}", f"once-{name}-out"):
                self.admin.create(topic, 2, {"min.insync.replicas": "2"})
        self.running = {name: self.start(name) for name in APPLICATIONS}
        self.trouble = {}
        self.sent = 0
        self.enough = threading.Event()
        self.feeder = threading.Thread(target=self.feed, daemon=True)

    def start(self, name):
        bootstrap, directory = self.cluster.bootstrap, self.cluster.directory
        if name == "streams":
            return self.processes.start(name, [*java("CountWords"), bootstrap, "once-streams", directory / "streams"])
        if name == "connect":
            worker = java("org.apache.kafka.connect.cli.ConnectDistributed")
            return self.processes.start(name, [*worker, self.write_worker_settings()])
        client, _, protocol = name.partition("-consumer-")
        options = {"protocol": "consumer"} if protocol else {}
        return Clients(bootstrap, self.processes).start(client, "transform", f"once-{name}", **options)

    def write_worker_settings(self):
        settings = {
            "bootstrap.servers": self.cluster.bootstrap,
            "group.id": "once-connect",
            "exactly.once.source.support": "enabled",
            "listeners": f"http://{HOST}:{self.connect_port}",
            "plugin.discovery": "service_load",
            "scheduled.rebalance.max.delay.ms": 0,
            **{f"{part}.converter": "org.apache.kafka.connect.storage.StringConverter" for part in ("key", "value")},
            **{f"{kind}.storage.topic": f"once-connect-{kind}" for kind in ("config", "offset", "status")},
            **{f"{kind}.storage.partitions": 1 for kind in ("offset", "status")},
        }
        path = self.cluster.directory / "connect.properties"
        path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return path

    def create_connector(self):
        def created():
            with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request):
                return True

        settings = {"connector.class": "LineSource", "file": str(self.file), "topic": "once-connect-out"}
        request = urllib.request.Request(
            f"http://{HOST}:{self.connect_port}/connectors/lines/config",
            json.dumps({**settings, "exactly.once.support": "required"}).encode(),
            {"Content-Type": "application/json"},
            method="PUT",
        )
        self.running["connect"].wait_for("the connector to be created", created)

    def feed(self):
        producer = Producer({"bootstrap.servers": self.cluster.bootstrap, "enable.idempotence": True, "log_level": 0})
        while self.sent < MOST_RECORDS and not self.enough.wait(0.1):
            for name in LOOPS:
                producer.produce(f"once-{name}", str(self.sent), f"key {self.sent % 8}")
            producer.produce("once-streams", f"every word-{self.sent % 5}", f"key {self.sent % 8}")
            with self.file.open("a") as file:
                file.write(f"{self.sent}\n")
            self.sent += 1
        producer.flush()

    def progress(self, name):
        records = self.admin.read(f"once-{name}-out")
        # Streams counts two words for each record. Their tasks commit one by one.
        return len(records) // 2 if name == "streams" else len(records)

    def await_output(self):
        """Waits until each application has committed all its input so far. One's trouble does not stop the others."""
        mark = self.sent
        for name, process in self.running.items():
            try:
                if name not in self.trouble:
                    process.wait_for(f"{mark} records", lambda name=name: self.progress(name) >= max(mark, 1))
            except (AssertionError, TimeoutError) as error:
                self.trouble[name] = f"{error}\n{process.tail()}"


@pytest.fixture(scope="module")
def run(three_nodes):
    three_nodes.revive()
    Admin(three_nodes).await_health()
    with closing(Processes()) as processes:
        run = Run(three_nodes, processes)
        run.create_connector()
        run.feeder.start()
        try:
            run.await_output()
            # No node takes leadership back in this time, so every leader and every coordinator is killed.
            for node in three_nodes.ids:
                three_nodes.kill(node)
                run.await_output()
                three_nodes.revive()
                run.admin.await_health()
            for name in ("streams", "connect"):
                run.running[name].kill()
                run.running[name] = run.start(name)
            killed_at = run.sent
            wait_for("more input", lambda: run.sent > killed_at + 10)
        finally:
            run.enough.set()
        run.feeder.join(90)
        run.await_output()
    return run


def output_of(run, name):
    if name in run.trouble:
        pytest.fail(run.trouble[name], pytrace=False)
    return run.admin.read(f"once-{name}-out")


@pytest.mark.parametrize("name", [*LOOPS, "connect"])
def test_every_record_is_copied_once(name, run):
    copies = Counter(record["value"] for record in output_of(run, name))
    assert copies == Counter(map(str, range(run.sent)))


@pytest.mark.parametrize("name", LOOPS)
def test_the_loop_has_left_aborted_records(name, run):
    assert len(run.admin.read(f"once-{name}-out", committed_only=False)) > len(output_of(run, name))


def test_streams_counts_exactly(run):
    counts = defaultdict(list)
    for record in output_of(run, "streams"):
        counts[record["key"]].append(int(record["value"]))
    expected = Counter(word for number in range(run.sent) for word in ("every", f"word-{number % 5}"))
    assert counts == {word: list(range(1, count + 1)) for word, count in expected.items()}
