"""Sets the scene for tests and looks at the outcome, through librdkafka."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, ConsumerGroupState, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from clients.librdkafka import describe
from harness.cluster import HOST, Cluster
from harness.waiting import PATIENCE, wait_for

Record = dict[str, Any]


@dataclass(frozen=True)
class Partition:
    leader: int
    replicas: list[int]
    isr: list[int]


class Admin:
    def __init__(self, cluster: Cluster, login: Mapping[str, object] | None = None) -> None:
        self._cluster = cluster
        self._settings: dict[str, Any] = {"bootstrap.servers": cluster.bootstrap, "log_level": 0}
        self._settings.update({name: str(value) for name, value in (login or {}).items()})

    def _client(self, node: int | None = None) -> AdminClient:
        """A new one each time, so that it knows nothing stale and is not backing off from a node that was dead."""
        through = {} if node is None else {"bootstrap.servers": f"{HOST}:{self._cluster.port(node)}"}
        return AdminClient({**self._settings, **through})

    def topics(self, node: int | None = None) -> dict[str, list[Partition]]:
        listed = self._client(node).list_topics(timeout=PATIENCE).topics
        return {
            name: [Partition(each.leader, each.replicas, each.isrs) for _, each in sorted(topic.partitions.items())]
            for name, topic in listed.items()
        }

    def cluster_id(self) -> str | None:
        return self._client().list_topics(timeout=PATIENCE).cluster_id

    def await_health(self, *topics: str) -> None:
        """Waits until every node knows all the others and these topics, and sees every replica in sync."""

        def healthy(node: int) -> bool:
            seen = self._client(node).list_topics(timeout=PATIENCE)
            partitions = [each for topic in seen.topics.values() for each in topic.partitions.values()]
            in_sync = all(each.leader > 0 and len(each.isrs) == len(each.replicas) for each in partitions)
            return sorted(seen.brokers) == self._cluster.ids and set(topics) <= seen.topics.keys() and in_sync

        wait_for("a healthy cluster", lambda: all(map(healthy, self._cluster.ids)))

    def create(
        self, topic: str, partitions: int | Sequence[list[int]] = 3, settings: Mapping[str, str] | None = None
    ) -> None:
        """`partitions` is a number, each with a replica on every node, or else the replicas of each."""
        config = dict(settings or {})
        if isinstance(partitions, int):
            new = NewTopic(topic, partitions, len(self._cluster.ids), config=config)
        else:
            new = NewTopic(topic, len(partitions), replica_assignment=list(partitions), config=config)
        client = self._client()
        client.create_topics([new])[topic].result(PATIENCE)
        self.await_health(topic)

    def coordinator(self, group: str) -> int:
        return int(wait_for(f"the coordinator of {group}", lambda: self._group(group)).coordinator.id)

    def shares(self, group: str) -> list[list[int]]:
        """Each member's partitions, or nothing unless the group is stable."""
        found = self._group(group)
        if not found or found.state != ConsumerGroupState.STABLE:
            return []
        return sorted(sorted(each.partition for each in one.assignment.topic_partitions) for one in found.members)

    def group_type(self, group: str) -> str | None:
        found = self._group(group)
        return str(found.type.name) if found else None

    def _group(self, group: str) -> Any:
        client = self._client()
        try:
            return client.describe_consumer_groups([group], request_timeout=10)[group].result(PATIENCE)
        except KafkaException:
            return None

    def committed(self, group: str, topic: str) -> list[int | None]:
        partitions = [TopicPartition(topic, index) for index in range(len(self.topics()[topic]))]
        consumer = Consumer({**self._settings, "group.id": group})
        try:
            return [each.offset if each.offset >= 0 else None for each in consumer.committed(partitions, PATIENCE)]
        finally:
            consumer.close()

    def write(self, topic: str, partition: int, values: Sequence[str], timestamps: Sequence[int] = ()) -> None:
        errors: list[object] = []
        producer = Producer({**self._settings, "enable.idempotence": True})
        for value, timestamp in zip(values, timestamps or [0] * len(values), strict=True):
            producer.produce(
                topic, value, partition=partition, timestamp=timestamp, on_delivery=lambda e, _: errors.append(e)
            )
        producer.flush(PATIENCE)
        assert errors == [None] * len(values)

    def read(self, topic: str, at_least: int = 0, *, committed_only: bool = True) -> list[Record]:
        """The whole log, by partition and offset. A record acked by the leader alone may take a moment to show."""
        unfinished = set(range(len(self.topics()[topic])))
        settings = {"group.id": "unused", "enable.auto.commit": False, "enable.partition.eof": True}
        settings["isolation.level"] = "read_committed" if committed_only else "read_uncommitted"
        consumer = Consumer({**self._settings, **settings, "check.crcs": True, "fetch.wait.max.ms": 20})
        consumer.assign([TopicPartition(topic, index, -2) for index in unfinished])
        records: list[Record] = []
        deadline = time.monotonic() + PATIENCE
        try:
            while unfinished or len(records) < at_least:
                assert time.monotonic() < deadline, f"{topic} has {len(records)} records, and {at_least} were expected"
                if (message := consumer.poll(0.1)) is None:
                    continue
                if (error := message.error()) is None:
                    records.append(describe(message))
                elif error.name() == "_PARTITION_EOF":
                    unfinished -= {message.partition()}
                else:
                    raise KafkaException(error)
        finally:
            consumer.close()
        return sorted(records, key=place)


def place(record: Record) -> tuple[int, int]:
    return record["partition"], record["offset"]
