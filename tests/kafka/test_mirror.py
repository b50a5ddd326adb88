"""`abreast mirror`, with Kafka 4.4 and Kafka 2.7 as the source. tests/cluster/mirror/ has an Abreast source."""

import contextlib
import json
import os
import re
import subprocess
from collections import Counter, defaultdict

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from harness.admin import Admin
from harness.clients import Clients
from harness.cluster import Abreast
from harness.installed import ABREAST, SUITE
from harness.jvm import java
from harness.sources import PASSWORD, GuardedKafka, OldKafka
from harness.tools import Tools
from harness.waiting import PATIENCE, wait_for

pytestmark = pytest.mark.native

CODECS = ["gzip", "snappy", "lz4", "zstd"]
SHAPES = ["compacted", "cleaned", "transactional", "trimmed", "emptied", "empty", "stamped", "large", *CODECS]


@pytest.fixture(scope="module")
def kafka():
    with GuardedKafka.running(3) as cluster:
        Admin(cluster).await_health()
        yield cluster


@pytest.fixture(scope="module")
def old_kafka():
    with OldKafka.running(1) as cluster:
        Admin(cluster).await_health()
        yield cluster


@pytest.fixture
def target():
    with Abreast.running(3) as cluster:
        Admin(cluster).await_health()
        yield cluster


@pytest.fixture
def mirror(target, processes):
    def run(*words, status=0):
        process = Clients(target.bootstrap, processes).abreast("mirror", *words)
        assert status in (process.finish(), None), process.tail()
        return json.loads(process.lines[0]) if process.lines else "\n".join(process.errors)

    return run


def producer_of(cluster, **settings):
    return Producer({"bootstrap.servers": cluster.bootstrap, "enable.idempotence": True, "log_level": 0, **settings})


def send(producer, topic, numbers, key=str, size=1, has_headers=True):
    errors = []
    for number in numbers:
        value = None if number % 17 == 16 else str(number) * size
        headers = [("number", str(number)), ("none", None)] if has_headers else None
        producer.produce(
            topic,
            value,
            key(number),
            partition=number % 2,
            headers=headers,
            on_delivery=lambda error, _: errors.append(error),
        )
    producer.flush(PATIENCE)
    assert errors == [None] * len(numbers)


def bounds(cluster, topic):
    consumer = Consumer({"bootstrap.servers": cluster.bootstrap, "group.id": "unused", "log_level": 0})
    found = [consumer.get_watermark_offsets(TopicPartition(topic, index), PATIENCE) for index in range(2)]
    consumer.close()
    return found


def trim(source):
    client = AdminClient({"bootstrap.servers": source.bootstrap})
    cuts = [TopicPartition("shape-trimmed", 0, 13), *(TopicPartition("shape-emptied", index, 50) for index in (0, 1))]
    for deletion in client.delete_records(cuts).values():
        deletion.result(PATIENCE)


def fill(source):
    admin, plain = Admin(source), producer_of(source, **{"linger.ms": 1000})
    compacted = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0.01"}
    settings = {
        "compacted": compacted,
        "cleaned": compacted | {"delete.retention.ms": "100"},
        "stamped": {"message.timestamp.type": "LogAppendTime"},
    }
    for shape in SHAPES:
        safe = {"min.insync.replicas": str(min(2, len(source.ids)))}
        admin.create(f"shape-{shape}", 2, safe | settings.get(shape, {}))
    for shape in ("trimmed", "emptied", "stamped"):
        send(plain, f"shape-{shape}", range(100))
    for codec in CODECS:
        send(producer_of(source, **{"compression.type": codec}), f"shape-{codec}", range(200), size=20)
    send(producer_of(source, **{"batch.size": 20_000}), "shape-large", range(1000, 3000), size=500)
    trim(source)

    one, other = (producer_of(source, **{"transactional.id": name}) for name in ("one", "other"))
    for each in (one, other):
        each.init_transactions(PATIENCE)
    for turn in range(4):
        for each in (one, other):
            each.begin_transaction()
            send(each, "shape-transactional", range(10 * turn, 10 * turn + 10))
            for topic in ("shape-compacted", "shape-cleaned"):
                send(each, topic, range(2))
        one.commit_transaction(PATIENCE)
        (other.abort_transaction if turn % 2 else other.commit_transaction)(PATIENCE)

    # Kafka keeps an emptied marker only if it is all that remains of a producer's epoch, as after fencing.
    one.begin_transaction()
    send(one, "shape-cleaned", range(2))
    producer_of(source, **{"transactional.id": "one"}).init_transactions(PATIENCE)

    # The record 101 is a tombstone, and the last one of its key.
    for topic, count in (("shape-compacted", 102), ("shape-cleaned", 100)):
        send(plain, topic, range(count), key=lambda number: str(number % 10))
    fresh = iter(range(1000, 90000, 34))

    def is_compacted(topic, marker_size):
        first = next(fresh)
        send(plain, topic, [first, first + 1])
        is_unique = max(Counter(record["key"] for record in admin.read(topic)).values()) == 1
        return is_unique and (isinstance(source, OldKafka) or marker_size(marker_sizes(source, topic)))

    # The cleaner first makes a marker longer than its 78 bytes, and later leaves only its header.
    wait_for("longer markers", lambda: is_compacted("shape-compacted", lambda sizes: max(sizes, default=0) > 78))
    wait_for("emptied markers", lambda: is_compacted("shape-cleaned", lambda sizes: 61 in sizes))


def marker_sizes(source, topic):
    """The sizes of the control batches in the files of all replicas."""
    sizes = set()
    for file in source.directory.glob(f"node-*/{topic}-[01]/*.log"):
        with contextlib.suppress(FileNotFoundError):
            log = file.read_bytes()
            while len(log) >= 61:
                size = 12 + int.from_bytes(log[8:12])
                sizes |= {size} if log[22] & 0x20 else set()
                log = log[size:]
    return sizes


@pytest.mark.parametrize("release", ["kafka", "old_kafka"])
def test_every_shape_of_topic_is_equal_after_kills_on_both_sides(release, request, target, mirror, processes):
    source = request.getfixturevalue(release)
    there, here = Admin(source), Admin(target)
    fill(source)
    scope = ["--source", source.bootstrap, "--topics", "shape-.*"]
    assert "FAIL" not in str(mirror("check", *scope))
    mirror("start", *scope, "--throttle", "300KB")
    here.await_health("shape-large")

    def large():
        return next(topic for topic in mirror("status", status=None)["topics"] if topic["name"] == "shape-large")

    wait_for("a part of the copy", lambda: all(large()["ends"]))
    assert large()["lag"] > 0
    for cluster, admin in ((target, here), (source, there)):
        cluster.kill(admin.topics()["shape-large"][0].leader)
    for cluster, admin in ((target, here), (source, there)):
        cluster.revive()
        admin.await_health("shape-large")
    # A lone node of Kafka that is killed forgets its latest deletions.
    trim(source)
    mirror("start", *scope)

    # The group's commits now have a leader epoch of the source, which the Java consumer would wait for here.
    member = Clients(source.bootstrap, processes).join("java", "shape-large", "shape-readers")
    send(producer_of(source), "shape-large", range(3000, 3010))
    member.await_records(2010)
    member.process.succeed()
    send(producer_of(source), "shape-large", range(3010, 3020))

    assert mirror("promote") == {"promoted": sorted(f"shape-{shape}" for shape in SHAPES), "warnings": []}
    for topic in (f"shape-{shape}" for shape in SHAPES):
        for committed_only in (True, False):
            assert here.read(topic, committed_only=committed_only) == there.read(topic, committed_only=committed_only)
        assert bounds(target, topic) == bounds(source, topic)
    verified = {topic["topic"]: topic for topic in mirror("verify", *scope)["topics"]}
    assert (verified["shape-transactional"]["equal"], verified["shape-transactional"]["aborted"]) == (80, 20)

    send(producer_of(target), "shape-large", range(3020, 3022))
    moved = Clients(target.bootstrap, processes).join("java", "shape-large", "shape-readers")
    assert sorted(int(record["key"]) for record in moved.await_records(12)) == list(range(3010, 3022))


def test_an_old_message_format_and_a_batch_above_the_limit_stop_their_partitions(old_kafka, mirror):
    admin, most = Admin(old_kafka), 40 << 20
    admin.create("odd-format", 2, {"message.format.version": "0.10.2"})
    admin.create("odd-size", 2, {"max.message.bytes": str(most)})
    send(producer_of(old_kafka, **{"enable.idempotence": False}), "odd-format", range(4), has_headers=False)
    send(producer_of(old_kafka, **{"message.max.bytes": most}), "odd-size", [0], size=33 << 20)
    scope = ["--source", old_kafka.bootstrap, "--topics", "odd-.*"]
    findings = str(mirror("check", *scope, status=3))
    assert "message format 1" in findings
    assert "max.message.bytes" in findings
    mirror("start", *scope)
    causes = ["have message format 1", "and the limit is"]
    wait_for("both to stop", lambda: all(cause in str(mirror("status", status=None)) for cause in causes))
    assert "--force" in mirror("promote", status=1)


def test_a_streams_application_moves_over_with_exact_counts(kafka, target, mirror, processes):
    for topic in ("words", "words-out"):
        Admin(kafka).create(topic, 2)

    def count(cluster, numbers):
        streams = processes.start("streams", [*java("CountWords"), cluster.bootstrap, "words", cluster.directory / "s"])
        producer = producer_of(cluster)
        for number in numbers:
            producer.produce("words", f"every word-{number % 5}", str(number))
        producer.flush(PATIENCE)
        streams.wait_for("the counts", lambda: len(Admin(cluster).read("words-out")) >= 2 * numbers.stop)
        streams.stop()

    mirror("start", "--source", kafka.bootstrap, "--topics", "words.*")
    count(kafka, range(100))
    assert len(mirror("promote")["promoted"]) == 4

    def commits(cluster):
        consumer = Consumer({"bootstrap.servers": cluster.bootstrap, "group.id": "words"})
        found = consumer.committed([TopicPartition("words", index) for index in range(2)], PATIENCE)
        consumer.close()
        return [(each.offset, each.metadata) for each in found]

    assert commits(target) == commits(kafka)
    assert all(metadata for _, metadata in commits(target))
    count(target, range(100, 150))
    counts = defaultdict(list)
    for record in Admin(target).read("words-out"):
        counts[record["key"]].append(int(record["value"]))
    assert counts == {"every": list(range(1, 151)), **{f"word-{word}": list(range(1, 31)) for word in range(5)}}


def test_a_user_who_may_only_read_copies_over_every_protocol(kafka, target, mirror, processes, tmp_path):
    tools, admin = Tools(kafka.bootstrap, processes), Admin(kafka)
    tools.run(f"configs --alter --user mirror --add-config SCRAM-SHA-256=[password={PASSWORD}]")
    allow = "acls --add --allow-principal User:mirror"
    tools.run(f"{allow} --operation Read --operation DescribeConfigs --topic guarded")
    tools.run(f"{allow} --operation Describe --cluster --group *")
    # This waits for every broker, which then also has the user and the ACLs.
    admin.create("guarded", 2)

    def jaas(module):
        entry = f'org.apache.kafka.common.security.{module} required username="mirror" password="{PASSWORD}";'
        return {"sasl.jaas.config": entry}

    trust = {"ssl.truststore.type": "PEM", "ssl.truststore.location": kafka.directory / "broker.crt"}
    pem = {"ssl.ca.location": kafka.directory / "broker.crt", "ssl.key.location": kafka.directory / "mirror.key"}
    logins = [
        ("SSL", {**trust, "ssl.keystore.location": kafka.directory / "mirror.p12", "ssl.keystore.password": PASSWORD}),
        ("SSL", {**pem, "ssl.certificate.location": kafka.directory / "mirror.crt"}),
        ("SASL_SSL", {**trust, "sasl.mechanism": "SCRAM-SHA-256", **jaas("scram.ScramLoginModule")}),
        ("SASL_PLAINTEXT", {"sasl.mechanism": "PLAIN", **jaas("plain.PlainLoginModule")}),
    ]
    for turn, (protocol, settings) in enumerate(logins, 1):
        file = tmp_path / "client.properties"
        lines = {"security.protocol": protocol, **settings}
        file.write_text("".join(f"{name}={value}\n" for name, value in lines.items()))
        scope = ["--source", kafka.address(protocol), "--source-config", file]
        assert "4 ACLs would be copied" in str(mirror("check", *scope))
        mirror("start", *scope)
        Admin(target).await_health("guarded")
        send(producer_of(kafka), "guarded", [turn])
        assert Admin(target).read("guarded", turn) == admin.read("guarded")
    mirror("promote")
    listed = Clients(target.bootstrap, processes).abreast("acls", "list").succeed()
    assert len(json.loads(listed[0])["acls"]) == 4


@pytest.mark.parametrize("client", ["java", "librdkafka"])
def test_a_producer_moves_with_no_stop(client, kafka, target, mirror, processes, topic):
    Admin(kafka).create(topic, 2, {"min.insync.replicas": "2"})
    mirror("start", "--source", kafka.bootstrap, "--topics", topic, "--forward-writes")
    moved = Clients(target.bootstrap, processes).start(client, "produce", topic, idempotent="true")
    sent = []

    def feed():
        sent.append(str(len(sent)))
        moved.write([json.dumps({"key": "same", "value": sent[-1]})])
        return True

    wait_for("forwarded records", lambda: feed() and len(Admin(kafka).read(topic)) > 3)
    promoting = Clients(target.bootstrap, processes).abreast("mirror", "promote")
    wait_for("the promotion", lambda: feed() and not promoting.running)
    promoting.succeed()
    feed()
    moved.succeed()
    here, there = Admin(target).read(topic), Admin(kafka).read(topic)
    assert [record["value"] for record in here] == sent
    assert len(there) < len(here)
    assert here[: len(there)] == there


def test_the_guide_works_word_for_word(old_kafka, target, tmp_path):
    for topic in ("orders", "payments"):
        Admin(old_kafka).create(topic, 2)
        send(producer_of(old_kafka), topic, range(10))
    client = AdminClient({"bootstrap.servers": old_kafka.bootstrap})
    for odd in (name for name in Admin(old_kafka).topics() if name.startswith("odd-")):
        client.delete_topics([odd])[odd].result(PATIENCE)
    wait_for("the deletions", lambda: not any(name.startswith("odd-") for name in Admin(old_kafka).topics()))
    (tmp_path / "client.properties").write_text("security.protocol=PLAINTEXT\n")
    sections = (SUITE.parents[1] / "docs/migrating.md").read_text().split("\n## ")[1:]
    scripts = {part.split("\n")[0]: re.findall(r"```sh\n(.*?)```", part, re.DOTALL) for part in sections}

    def follow(script, cluster):
        script = script.replace("kafka1:9092", old_kafka.bootstrap).replace("main1:9092", target.bootstrap)
        path = f"{ABREAST.parent}:{os.environ['PATH']}"
        environment = {"PATH": path, "ABREAST_BOOTSTRAP_SERVER": cluster.bootstrap}
        done = subprocess.run(
            ["bash", "-ex", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    start, fail_over = scripts.pop("A standby in another region")
    said = follow("".join(block for blocks in scripts.values() for block in blocks), target)
    assert "orders: 10 records equal" in said
    Admin(target).write("payments", 0, ["here"])
    with Abreast.running(1) as standby:
        follow(start, standby)
        expected = Admin(target).read("payments")
        for node in target.ids:
            target.kill(node)
        assert "may lack" in follow(fail_over, standby)
        assert Admin(standby).read("payments") == expected
