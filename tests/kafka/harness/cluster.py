"""Clusters on loopback, of Abreast or of Apache Kafka. Nodes count from 1, and node N is in rack `rack-N`."""

import random
import shutil
import signal
import socket
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness.installed import ABREAST
from harness.jvm import java
from harness.process import Command, Process, Processes

HOST = "127.0.0.1"
_PORTS = 100
_QUICK_GROUPS = {
    "group.initial.rebalance.delay.ms": 0,
    "group.consumer.assignment.interval.ms": 0,
    "group.consumer.heartbeat.interval.ms": 500,
    "group.consumer.min.heartbeat.interval.ms": 500,
    "offsets.topic.num.partitions": 3,
    "transaction.state.log.num.partitions": 3,
}


class Cluster(ABC):
    def __init__(self, size: int, directory: Path) -> None:
        self.ids = list(range(1, size + 1))
        self.directory = directory
        self._first_port = _free_ports()
        self._processes = Processes()
        self._nodes: dict[int, Process] = {}

    @classmethod
    @contextmanager
    def running(cls, size: int) -> Iterator["Cluster"]:
        cluster = cls(size, Path(tempfile.mkdtemp(prefix="abreast-kafka-")))
        try:
            cluster._found()
            cluster.revive()
            yield cluster
        finally:
            cluster._processes.close()
            shutil.rmtree(cluster.directory)

    @abstractmethod
    def _found(self) -> None:
        """Writes every node's settings and first data."""

    @abstractmethod
    def _serve(self, node: int) -> Command: ...

    def port(self, node: int) -> int:
        return self._first_port + node - 1

    @property
    def bootstrap(self) -> str:
        return ",".join(f"{HOST}:{self.port(node)}" for node in self.ids)

    def kill(self, node: int) -> None:
        self._nodes.pop(node).kill()

    @contextmanager
    def frozen(self, node: int) -> Iterator[None]:
        self._nodes[node].send(signal.SIGSTOP)
        try:
            yield
        finally:
            self._nodes[node].send(signal.SIGCONT)

    def revive(self) -> list[int]:
        """Starts the nodes that have not been started or were killed, and returns them once they take connections."""
        absent = [node for node in self.ids if node not in self._nodes]
        for node in absent:
            self._nodes[node] = self._processes.start(f"{type(self).__name__} node {node}", self._serve(node))
        for node in absent:
            self._await_port(node)
        return absent

    def _await_port(self, node: int) -> None:
        def listens() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex((HOST, self.port(node))) == 0

        self._nodes[node].wait_for(f"node {node} to listen", listens)

    def crashed(self) -> list[int]:
        return [node for node, process in self._nodes.items() if not process.running]

    def report(self) -> str:
        return "\n".join(f"--- {process.name}\n{process.tail()}" for process in self._nodes.values())


class Abreast(Cluster):
    _flags: tuple[str, ...] = ()

    def _found(self) -> None:
        # Tests share their cores with several JVMs, which must not get a node fenced.
        settings = {"broker.session.timeout.ms": 2500, "num.shards": 3, "log.cleaner.backoff.ms": 200, **_QUICK_GROUPS}
        options = [f"--nodes={len(self.ids)}", *(f"--set={name}={value}" for name, value in settings.items())]
        dev = self._processes.start(
            "abreast dev", [ABREAST, "dev", "--dir", self.directory, "--port", self._first_port, *self._flags, *options]
        )
        try:
            dev.wait_for("the cluster to be ready", lambda: any(line.startswith("ready") for line in dev.lines))
        finally:
            dev.stop()
        for node in self.ids:
            self._config(node).write_text(f'"broker.rack" = "rack-{node}"\n{self._config(node).read_text()}')

    def _serve(self, node: int) -> Command:
        return [ABREAST, "serve", "--config", self._config(node)]

    def _config(self, node: int) -> Path:
        return self.directory / f"node-{node}/node.toml"


class Secured(Abreast):
    """With TLS and authentication. `ca.pem` and the administrator's files are in `directory`."""

    _flags = ("--secure",)


class Kafka(Cluster):
    def _found(self) -> None:
        formatting = []
        for node in self.ids:
            self._config(node).write_text("".join(f"{name}={value}\n" for name, value in self._settings(node).items()))
            command: Command = [
                *java("kafka.tools.StorageTool"),
                *["format", "--cluster-id", "YWJyZWFzdC1rYWZrYS0wMQ", "--config", str(self._config(node))],
                # With this feature on, Kafka gives the cluster a min.insync.replicas that nobody set.
                *["--feature", "eligible.leader.replicas.version=0"],
            ]
            formatting.append(self._processes.start("kafka-storage", command))
        for process in formatting:
            process.succeed()

    def _settings(self, node: int) -> dict[str, object]:
        def controller(node: int) -> str:
            return f"{HOST}:{self.port(node) + 20}"

        return {
            "node.id": node,
            "process.roles": "broker,controller",
            "log.dirs": self.directory / f"node-{node}",
            "listeners": f"PLAINTEXT://{HOST}:{self.port(node)},CONTROLLER://{controller(node)}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{voter}@{controller(voter)}" for voter in self.ids),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "broker.rack": f"rack-{node}",
            "replica.selector.class": "org.apache.kafka.common.replica.RackAwareReplicaSelector",
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 4000,
            **_QUICK_GROUPS,
            "group.consumer.assignor.offload.enable": "false",
            "transaction.state.log.replication.factor": len(self.ids),
            "transaction.state.log.min.isr": min(2, len(self.ids)),
            "offsets.topic.replication.factor": len(self.ids),
            "log.cleaner.dedupe.buffer.size": 4 << 20,
        }

    def _serve(self, node: int) -> Command:
        return [*java("kafka.Kafka"), self._config(node)]

    def _config(self, node: int) -> Path:
        return self.directory / f"node-{node}.properties"


def _free_ports() -> int:
    """The first of a run of ports, below those that Linux hands to outgoing connections."""
    for first in random.sample(range(12000, 32000, _PORTS), 50):
        try:
            with ExitStack() as held:
                for port in range(first, first + _PORTS):
                    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                        held.enter_context(socket.socket(type=kind)).bind((HOST, port))
        except OSError:
            continue
        return first
    raise OSError(f"found no {_PORTS} free ports in a row")
