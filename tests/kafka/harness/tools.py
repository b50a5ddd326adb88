"""Runs Kafka's command-line tools, whose shell scripts only start these classes."""

import shlex
from collections.abc import Iterable

from harness.jvm import CLASS_ARCHIVE, java
from harness.process import Process, Processes

_MAIN_CLASSES = {
    "acls": "AclCommand",
    "cluster": "ClusterTool",
    "configs": "ConfigCommand",
    "console-consumer": "consumer.ConsoleConsumer",
    "console-producer": "ConsoleProducer",
    "consumer-groups": "consumer.group.ConsumerGroupCommand",
    "consumer-perf-test": "ConsumerPerformance",
    "delete-records": "DeleteRecordsCommand",
    "features": "FeatureCommand",
    "get-offsets": "GetOffsetShell",
    "leader-election": "LeaderElectionCommand",
    "log-dirs": "LogDirsCommand",
    "metadata-quorum": "MetadataQuorumCommand",
    "producer-perf-test": "ProducerPerformance",
    "reassign-partitions": "reassign.ReassignPartitionsCommand",
    "topics": "TopicCommand",
    "transactions": "TransactionsCommand",
}


class Tools:
    """A command is written as for the shell, without the `kafka-` before it or `--bootstrap-server` after it."""

    def __init__(self, bootstrap: str, processes: Processes) -> None:
        self._bootstrap = bootstrap
        self._processes = processes

    def run(self, command: str, lines: Iterable[str] = ()) -> str:
        """Returns standard output."""
        process = self._start(command)
        process.write(lines)
        return "\n".join(process.succeed())

    def fail(self, command: str) -> str:
        """Returns both standard output and standard error."""
        process = self._start(command)
        assert process.finish() != 0, f"kafka-{command} succeeded\n{process.tail()}"
        return "\n".join(process.lines + process.errors)

    def _start(self, command: str) -> Process:
        tool, *words = shlex.split(command)
        jvm = java(f"org.apache.kafka.tools.{_MAIN_CLASSES[tool]}", write_archive=not CLASS_ARCHIVE.exists())
        server = ["--bootstrap-server", self._bootstrap]
        words = server + words if tool in ("features", "metadata-quorum", "transactions") else words + server
        return self._processes.start(f"kafka-{command}", [*jvm, *words])
