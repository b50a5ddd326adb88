"""Every client reads compacted, trimmed and compressed logs, from every offset.

Each log is written to one partition for each offset that a reader can start at, and a group has committed that offset.
So one run of a client covers them all.
"""

import itertools
import time
from contextlib import closing
from typing import NamedTuple

import pytest
from confluent_kafka import Consumer, TopicPartition

from differential.batches import CODECS, batch, record
from differential.conversation import Conversation, Request
from differential.requests import produce
from harness.admin import Admin, place
from harness.clients import CLIENTS, SIMPLE_CLIENTS
from harness.waiting import wait_for

# Kafka never compacts the last segment, so it cannot have a log that ends in a removed tombstone.
pytestmark = pytest.mark.native

COMPACTED = {
    "cleanup.policy": "compact,delete",
    "retention.ms": "-1",
    "segment.bytes": "16384",
    "max.compaction.lag.ms": "1",
    "delete.retention.ms": "0",
}


class Log(NamedTuple):
    """Each word is a batch, and each letter is the key of a record. A capital letter is a tombstone."""

    words: str
    value_bytes: int = 10
    is_idempotent: bool = False
    is_compressed: bool = False
    start: int = 0

    @property
    def keys(self):
        return self.words.replace(" ", "")

    def survivors(self):
        last = {key.lower(): offset for offset, key in enumerate(self.keys)}
        return sorted(offset for offset in last.values() if self.keys[offset].islower() and offset >= self.start)

    def batches(self, codecs):
        sequence = 0
        for word, codec in zip(self.words.split(), itertools.cycle(codecs if self.is_compressed else ["none"])):
            value = b"v" * self.value_bytes
            records = [
                record(at, value if key.islower() else None, key=key.lower().encode()) for at, key in enumerate(word)
            ]
            yield batch(records, codec=codec, producer=(7, 0, sequence) if self.is_idempotent else (-1, -1, -1))
            sequence += len(word)


LOGS = [
    Log("a b c d e f g h d", value_bytes=3900),
    Log("a k k k", is_idempotent=True),
    Log("a b B"),
    Log("a A"),
    Log("ak kbk ck dkK eE", is_compressed=True),
    Log("abkc k dk k", is_idempotent=True, is_compressed=True, start=2),
]
READS = [(log, offset) for log in LOGS for offset in range(log.start, len(log.keys) + 1)]


def write_logs(cluster, relay, topic, codecs):
    admin = Admin(cluster)
    admin.create(topic, [[1, 2]] * len(READS), COMPACTED)
    with closing(Conversation(relay, cluster.port(1))) as broker:
        for partition, (log, _) in enumerate(READS):
            for each in log.batches(codecs):
                broker.wait(produce(topic, each, partition), is_written)
        starts = [{"partitionIndex": partition, "offset": log.start} for partition, (log, _) in enumerate(READS)]
        broker.ask(Request("DeleteRecords", {"topics": [{"name": topic, "partitions": starts}], "timeoutMs": 60000}))
    compacted = [(partition, offset) for partition, (log, _) in enumerate(READS) for offset in log.survivors()]
    wait_for("compaction", lambda: list(map(place, admin.read(topic))) == compacted)


def is_written(response):
    return response["responses"][0]["partitionResponses"][0]["errorCode"] == 0


def commit_starts(cluster, topic, group):
    consumer = Consumer({"bootstrap.servers": cluster.bootstrap, "group.id": group, "log_level": 0})
    offsets = [TopicPartition(topic, partition, offset) for partition, (_, offset) in enumerate(READS)]
    assert not any(each.error for each in consumer.commit(offsets=offsets, asynchronous=False))
    consumer.close()


@pytest.mark.parametrize("client", [*CLIENTS, *SIMPLE_CLIENTS, "native"])
def test_from_every_offset(client, cluster, relay, clients, topic, group):
    # KafkaJS has no other codec built in.
    write_logs(cluster, relay, topic, ["gzip"] if client == "kafkajs" else CODECS[1:])
    commit_starts(cluster, topic, group)
    expected = [
        (partition, offset, log.keys[offset])
        for partition, (log, first) in enumerate(READS)
        for offset in log.survivors()
        if offset >= first
    ]
    member = clients.join(client, topic, group)
    member.await_records(len(expected))
    # The client gets a response or two at the end of each log, and must still go on from there.
    time.sleep(1.5)
    with closing(Conversation(relay, cluster.port(1))) as broker:
        for partition, (log, _) in enumerate(READS):
            broker.wait(produce(topic, batch([record(0, b"last", key=b"z")]), partition), is_written)
            expected.append((partition, len(log.keys), "z"))
    member.await_records(len(expected))
    assert sorted((*place(each), each["key"]) for each in member.records) == sorted(expected)
