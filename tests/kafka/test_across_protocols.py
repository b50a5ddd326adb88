"""What one client writes, another reads, over either protocol."""

import json
import re
from contextlib import closing

import pytest

from differential.batches import CODECS, TIME
from differential.conversation import Conversation
from differential.masking import mask
from differential.requests import fetch, position
from differential.schema import NO_ID
from harness.clients import CLIENTS
from harness.cluster import Abreast

NATIVE = pytest.param("native", marks=pytest.mark.native)
KEPT = {"retention.ms": "-1"}
# Some clients leave a batch as it is if compression would not make it smaller.
COMPRESSIBLE = "the same words again, " * 200


def awkward(codec):
    repeated = [{"name": "h", "value": "1"}, {"name": "é", "value": None}, {"name": "h", "value": ""}]
    return [
        {"key": codec, "value": COMPRESSIBLE, "headers": [{"name": "codec", "value": codec}], "timestamp": TIME + 500},
        {"key": None, "value": "no key", "headers": [], "timestamp": TIME},
        {"key": "no value", "value": None, "headers": [], "timestamp": TIME + 900},
        {"key": "", "value": "", "headers": repeated, "timestamp": TIME + 1},
        {"key": "ключ", "value": "line\nbreak ✓", "headers": [], "timestamp": 1},
    ]


def stored(records):
    return [{**record, "partition": 0, "offset": offset} for offset, record in enumerate(records)]


def read_natively(clients, topic):
    reader = clients.abreast("consume", "--topic", topic, "--from-beginning", "--until-end")
    return [json.loads(line) for line in reader.succeed()]


def stored_codecs(relay, cluster, topic):
    with closing(Conversation(relay, cluster.port(1))) as broker:
        response = mask(broker.ask(fetch(topic, NO_ID, position(0)).at(12)), {})
    return {CODECS[int(flags) & 7] for flags in re.findall(r"flags=(\d+)", str(response))}


@pytest.mark.parametrize("writer", [*CLIENTS, NATIVE])
def test_every_codec_is_written(writer, clients, admin, cluster, relay, topic):
    admin.create(topic, [[1]], KEPT)
    written = []
    for codec in CODECS:
        records = [{"key": codec, "value": COMPRESSIBLE}] if writer == "kcat" else awkward(codec)
        clients.produce(writer, topic, records, compression=codec)
        written += records

    log = admin.read(topic, len(written))
    assert [{field: record[field] for field in stored(written)[0]} for record in log] == stored(written)
    assert stored_codecs(relay, cluster, topic) == set(CODECS)
    if isinstance(cluster, Abreast):
        assert read_natively(clients, topic) == log


@pytest.mark.parametrize("writer", ["franz-go", NATIVE])
def test_every_codec_is_read(writer, clients, admin, topic):
    admin.create(topic, 1, KEPT)
    for codec in CODECS:
        clients.produce(writer, topic, awkward(codec), compression=codec)
    written = stored([record for codec in CODECS for record in awkward(codec)])
    members = {reader: clients.join(reader, topic, f"{topic}-{reader}") for reader in CLIENTS}
    for reader, member in members.items():
        assert member.await_records(len(written)) == written, reader


@pytest.mark.parametrize("writer", ["franz-go", NATIVE])
def test_keys_land_where_java_puts_them(writer, clients, admin, topic):
    keys = ["", "ключ", *("k" * length for length in range(1, 9)), *(f"customer-{number}" for number in range(200))]
    admin.create(topic, 7)
    for client in ("java", writer):
        clients.produce(client, topic, [{"key": key, "value": client} for key in keys])
    log = admin.read(topic, 2 * len(keys))
    java, other = ({r["key"]: r["partition"] for r in log if r["value"] == client} for client in ("java", writer))
    assert set(java.values()) == set(range(7))
    assert other == java


@pytest.mark.native
def test_keys_land_where_librdkafka_puts_them(clients, admin, topic):
    keys = ["ключ", *(f"customer-{number}" for number in range(200))]
    admin.create(topic, 7)
    clients.produce("librdkafka", topic, [{"key": key, "value": "theirs"} for key in keys])
    producer = clients.abreast("produce", "--topic", topic, "--input-format", "json", "--partitioner", "librdkafka")
    producer.write(json.dumps({"key": key, "value": "ours"}) for key in keys)
    producer.succeed()
    log = admin.read(topic, 2 * len(keys))
    theirs, ours = ({r["key"]: r["partition"] for r in log if r["value"] == who} for who in ("theirs", "ours"))
    assert set(theirs.values()) == set(range(7))
    assert ours == theirs


def test_what_the_leader_compresses_is_read(clients, admin, cluster, relay, topic):
    records = awkward("none")
    admin.create(topic, [[1]], {**KEPT, "compression.type": "lz4", "compression.lz4.level": "17"})
    clients.produce("franz-go", topic, records, compression="gzip")
    assert stored_codecs(relay, cluster, topic) == {"lz4"}
    members = {reader: clients.join(reader, topic, f"{topic}-{reader}") for reader in CLIENTS}
    for reader, member in members.items():
        assert member.await_records(len(records)) == stored(records), reader
