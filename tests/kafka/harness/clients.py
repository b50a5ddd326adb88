"""Runs the client programs, and Abreast's own."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from harness.admin import Record
from harness.installed import ABREAST, GO_CLIENTS, OLD_KAFKA_PYTHON, PRODUCE_JSON, SUITE
from harness.jvm import java
from harness.process import Command, Process, Processes

CLIENTS = ["java", "librdkafka", "kcat", "franz-go", "sarama"]
# Their programs take no option but `group`, and handle only keys and values.
SIMPLE_CLIENTS = ["kafkajs", "kafka-go", "kafka-python", "kafka-python-2.0.2", "aiokafka"]


class Member:
    """A running consumer."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self._events: list[dict[str, Any]] = []

    def events(self, *fields: str) -> list[dict[str, Any]]:
        """The lines so far that have one of these fields."""
        self._events += map(json.loads, self.process.lines[len(self._events) :])
        return [event for event in self._events if any(field in event for field in fields)]

    @property
    def records(self) -> list[Record]:
        return self.events("offset")

    @property
    def changes(self) -> list[dict[str, list[int]]]:
        return self.events("assigned", "revoked")

    @property
    def partitions(self) -> set[int]:
        held: set[int] = set()
        for change in self.changes:
            held = held.difference(change.get("revoked", [])).union(change.get("assigned", []))
        return held

    def await_records(self, count: int) -> list[Record]:
        self.process.wait_for(f"{count} records", lambda: len(self.records) >= count)
        return self.records

    def await_partitions(self, count: int) -> set[int]:
        self.process.wait_for(f"{count} partitions", lambda: len(self.partitions) == count)
        return self.partitions


class Clients:
    def __init__(self, bootstrap: str, processes: Processes) -> None:
        self._bootstrap = bootstrap
        self._processes = processes

    def start(self, client: str, mode: str, topic: str, **options: str) -> Process:
        kafka_python: Command = [sys.executable, SUITE / "clients/kafka_python.py"]
        programs: dict[str, Command] = {
            "java": java("Client"),
            "librdkafka": [sys.executable, SUITE / "clients/librdkafka.py"],
            "kcat": [sys.executable, SUITE / "clients/kcat.py"],
            "franz-go": [GO_CLIENTS, "franz-go"],
            "sarama": [GO_CLIENTS, "sarama"],
            "kafka-go": [GO_CLIENTS, "kafka-go"],
            "kafkajs": ["node", SUITE / "clients/js/client.js"],
            "kafka-python": kafka_python,
            "kafka-python-2.0.2": ["env", f"PYTHONPATH={OLD_KAFKA_PYTHON}", *kafka_python],
            "aiokafka": ["env", f"PYTHONPATH={SUITE}", sys.executable, SUITE / "clients/aio.py"],
        }
        words = [f"{name}={value}" for name, value in options.items()]
        return self._processes.start(f"{client} {mode}", [*programs[client], mode, self._bootstrap, topic, *words])

    def produce(self, client: str, topic: str, records: Iterable[Record], **options: str) -> None:
        """`client` may be "native"."""
        if client == "native":
            command: Command = [PRODUCE_JSON, self._bootstrap, topic, options.get("compression", "none")]
            producer = self._processes.start("native produce", command)
        else:
            producer = self.start(client, "produce", topic, **options)
        producer.write(map(json.dumps, records))
        producer.succeed()

    def join(self, client: str, topic: str, group: str, **options: str) -> Member:
        """`client` may be "native", which reports only records and is stopped by a signal."""
        if client == "native":
            return Member(self.abreast("consume", "--topic", topic, "--group", group, "--from-beginning"))
        return Member(self.start(client, "consume", topic, group=group, **options))

    def abreast(self, *words: str) -> Process:
        command: Command = [ABREAST, *words, "--json", "--bootstrap-server", self._bootstrap]
        return self._processes.start(f"abreast {words[0]}", command)
