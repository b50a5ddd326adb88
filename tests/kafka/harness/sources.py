"""Clusters of Apache Kafka that a mirror copies."""

import socket

from harness.cluster import HOST, Cluster, Kafka
from harness.jvm import old_java
from harness.process import Command
from harness.waiting import wait_for

PASSWORD = "correct-horse"
_QUICK_CLEANING = {"log.cleaner.backoff.ms": 200, "log.cleaner.dedupe.buffer.size": 4 << 20}
_SECURITY = "org.apache.kafka.common.security"
# How far each listener's port is above the node's plaintext port.
_LISTENERS = {"SSL": 30, "SASL_SSL": 40, "SASL_PLAINTEXT": 50}


class GuardedKafka(Kafka):
    """Has a listener of each protocol. Its clients' certificate is `mirror.pem`, also in `mirror.p12`."""

    def _found(self) -> None:
        for name in ("broker", "mirror"):
            key, certificate = self.directory / f"{name}.key", self.directory / f"{name}.crt"
            self._openssl(
                *["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", f"/CN={name}"],
                *["-addext", f"subjectAltName=IP:{HOST}", "-addext", "basicConstraints=critical,CA:FALSE"],
                *["-keyout", str(key), "-out", str(certificate)],
            )
            (self.directory / f"{name}.pem").write_text(key.read_text() + certificate.read_text())
        files = ["-in", str(self.directory / "mirror.pem"), "-out", str(self.directory / "mirror.p12")]
        self._openssl("pkcs12", "-export", *files, "-passout", f"pass:{PASSWORD}")
        super()._found()

    def _openssl(self, *words: str) -> None:
        self._processes.start("openssl", ["openssl", *words]).succeed()

    def _settings(self, node: int) -> dict[str, object]:
        settings = super()._settings(node)
        listeners = "".join(f",{name}://{self.address(name, node)}" for name in _LISTENERS)
        protocols = ",".join(f"{name}:{name}" for name in ["PLAINTEXT", *_LISTENERS])
        return {
            **settings,
            **_QUICK_CLEANING,
            "listeners": f"{settings['listeners']}{listeners}",
            "listener.security.protocol.map": f"CONTROLLER:PLAINTEXT,{protocols}",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.directory / "broker.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.directory / "mirror.crt",
            "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
            "listener.name.ssl.ssl.client.auth": "required",
            "listener.name.sasl_ssl.sasl.enabled.mechanisms": "SCRAM-SHA-256",
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": f"{_SECURITY}.scram.ScramLoginModule required;",
            "listener.name.sasl_plaintext.sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_plaintext.plain.sasl.jaas.config": (
                f'{_SECURITY}.plain.PlainLoginModule required user_mirror="{PASSWORD}";'
            ),
        }

    def address(self, protocol: str, node: int = 1) -> str:
        return f"{HOST}:{self.port(node) + _LISTENERS[protocol]}"


class OldKafka(Cluster):
    """Kafka 2.7, with one ZooKeeper."""

    def _found(self) -> None:
        self._zookeeper_port = self.port(1) + 20
        zookeeper = {
            "dataDir": self.directory / "zookeeper",
            "clientPortAddress": HOST,
            "clientPort": self._zookeeper_port,
            "tickTime": 500,
            "admin.enableServer": "false",
            "4lw.commands.whitelist": "dump",
        }
        self._write("zookeeper", zookeeper)
        for node in self.ids:
            settings = {
                "broker.id": node,
                "log.dirs": self.directory / f"node-{node}",
                "listeners": f"PLAINTEXT://{HOST}:{self.port(node)}",
                "zookeeper.connect": f"{HOST}:{self._zookeeper_port}",
                "zookeeper.session.timeout.ms": 4000,
                "zookeeper.connection.timeout.ms": 60000,
                "group.initial.rebalance.delay.ms": 0,
                "transaction.state.log.min.isr": 1,
                **{f"{name}.num.partitions": 1 for name in ("offsets.topic", "transaction.state.log")},
                **{f"{name}.replication.factor": len(self.ids) for name in ("offsets.topic", "transaction.state.log")},
                **_QUICK_CLEANING,
            }
            self._write(f"node-{node}", settings)
        server = old_java("org.apache.zookeeper.server.ZooKeeperServerMain")
        self._processes.start("ZooKeeper", [*server, self.directory / "zookeeper.properties"])

    def _write(self, file: str, settings: dict[str, object]) -> None:
        lines = "".join(f"{name}={value}\n" for name, value in settings.items())
        (self.directory / f"{file}.properties").write_text(lines)

    def _serve(self, node: int) -> Command:
        return [*old_java("kafka.Kafka"), self.directory / f"node-{node}.properties"]

    def kill(self, node: int) -> None:
        """Returns when ZooKeeper has forgotten the node. Before that, the node could not start again."""

        def is_forgotten() -> bool:
            with socket.create_connection((HOST, self._zookeeper_port)) as connection:
                connection.sendall(b"dump")
                return f"/brokers/ids/{node}" not in connection.makefile().read()

        super().kill(node)
        wait_for("the node's session to end", is_forgotten)
