"""Producing, with and without idempotence."""

from differential.batches import CODECS, CONTROL, TIME, TRANSACTIONAL, batch, record
from differential.conversation import Conversation, Request
from differential.requests import LATEST, fetch, given_topic, list_offsets, metadata, position, produce
from differential.schema import versions


def producing(broker: Conversation) -> None:
    topic_id = given_topic(broker, "written", 2)
    for version in versions("Produce"):
        broker.step("two records", produce("written", batch(2)).at(version))
    for codec in CODECS:
        broker.step(codec, produce("written", batch(2, codec=codec), 1))
    broker.step("zstd too early", produce("written", batch(2, codec="zstd"), 1).at(6))
    broker.step("zstd", produce("written", batch(2, codec="zstd"), 1).at(7))
    broker.step("acks 1", produce("written", batch(), acks=1))
    broker.step("null value", produce("written", batch([record(0, None, key=b"key")])))
    broker.step("no timestamp", produce("written", batch(time=-1)))
    broker.step("what was stored", fetch("written", topic_id, position(16), position(0, 1)))

    several = [
        {"name": "written", "partitionData": [{"index": index, "records": batch()} for index in (0, 1, 7)]},
        {"name": "written-missing", "partitionData": [{"index": 0, "records": batch()}]},
    ]
    broker.step("several partitions", produce("", None, topicData=several))
    broker.step("no topics", produce("", None, topicData=[]))

    in_flight = [produce("written", batch(count), acks=acks) for count, acks in [(1, -1), (2, 1), (3, -1)]]
    for request in [*in_flight, metadata("written")]:
        broker.send(request)
    for index, request in enumerate([*in_flight, metadata("written")]):
        broker.receive(f"in flight together, {index}", request)


def producing_without_acks(broker: Conversation) -> None:
    given_topic(broker, "unacked")
    broker.send(produce("unacked", batch(3), acks=0), silent=True)
    broker.step("after acks 0", produce("unacked", batch()))
    for name, request in [
        ("an unknown topic", produce("unacked-missing", batch(), acks=0)),
        ("a bad CRC", produce("unacked", batch(crc_error=1), acks=0)),
    ]:
        broker.step(f"acks 0 and {name}", request, on=name)
    broker.step("the end", list_offsets("unacked", LATEST))


def producing_wrongly(broker: Conversation) -> None:
    given_topic(broker, "refused", 1, {"max.message.bytes": "1000", "retention.ms": "-1"})
    two = [record(0, b"a"), record(1, b"b")]
    wrong = {
        "bad CRC": batch(crc_error=1),
        "oversized": batch([record(0, b"x" * 2000)]),
        "two batches": batch() + batch(),
        "count too high": batch(2, count=3),
        "count too low": batch(2, count=1),
        "count too high, compressed": batch(2, count=3, codec="gzip"),
        "count too low, compressed": batch(2, count=1, codec="gzip"),
        "absurd count": batch(2, count=2**31 - 1),
        "negative count": batch(2, count=-1),
        "count against the last offset": batch(2, last_delta=5),
        "no records in the batch": batch(0),
        "no batch": b"",
        "cut short": batch(3)[:-5],
        "half a header": batch()[:30],
        "record cut short": batch([two[0], two[1][:-2]]),
        "base offset 5": batch(base_offset=5),
        "magic 1": batch(magic=1),
        "magic 3": batch(magic=3),
        "unknown codec": batch(flags=7),
        "not gzip": batch(flags=1),
        "not snappy": batch(flags=2),
        "not lz4": batch(flags=3),
        "not zstd": batch(flags=4),
        "control batch": batch(flags=CONTROL),
        "transactional batch": batch(flags=TRANSACTIONAL, producer=(77, 0, 0)),
        "producer without a sequence": batch(producer=(77, 0, -1)),
    }
    for name, records in wrong.items():
        broker.step(name, produce("refused", records))
    for version in (3, 8):
        for name in ("bad CRC", "oversized", "two batches", "count too high"):
            broker.step(name, produce("refused", wrong[name]).at(version))
    for version in (3, 11):
        broker.step("unknown topic", produce("refused-missing", batch()).at(version))
        broker.step("unknown partition", produce("refused", batch(), 7).at(version))
        broker.step("acks 2", produce("refused", batch(), acks=2).at(version))
    broker.step("negative partition", produce("refused", batch(), -1))
    broker.step("bad name", produce("refused bad!", batch()))
    broker.step("acks -2", produce("refused", batch(), acks=-2))
    broker.step("nothing was stored", list_offsets("refused", LATEST))
    broker.step("small once compressed", produce("refused", batch([record(0, b"x" * 2000)], codec="gzip")))

    given_topic(broker, "refused-compacted", 1, {"cleanup.policy": "compact"})
    broker.step("compacted, no key", produce("refused-compacted", batch([record(0, b"a", key=b"k"), two[1]])))
    some_keyless = [record(index, b"a", key=b"k" if index % 10 else None) for index in range(100)]
    for codec in ("none", "gzip"):
        broker.step(
            f"compacted, ten with no key, {codec}", produce("refused-compacted", batch(some_keyless, codec=codec))
        )
    one_late = [*some_keyless, record(100, b"a", key=b"k", delay=TIME * 9)]
    broker.step("compacted, no key and too late", produce("refused-compacted", batch(one_late, max_time=TIME * 10)))
    broker.step("compacted, tombstone", produce("refused-compacted", batch([record(0, None, key=b"k")])))


def producing_oddities(broker: Conversation) -> None:
    topic_id = given_topic(broker, "odd")
    broker.step("max timestamp too low", produce("odd", batch([record(0, b"a", delay=50)], max_time=TIME)))
    broker.step("what was stored", fetch("odd", topic_id, position(0)))
    broker.step("by its time", list_offsets("odd", TIME + 50))
    broker.step("centuries ahead", produce("odd", batch(time=TIME * 10)))
    broker.step("offsets out of order", produce("odd", batch([record(1, b"b"), record(0, b"a")])))


def idempotence(broker: Conversation) -> None:
    def init(**fields: object) -> Request:
        return Request("InitProducerId", {"transactionalId": None, "transactionTimeoutMs": 60000, **fields})

    def new_producer(name: str) -> int:
        producer = int(broker.wait(init(), lambda response: response["errorCode"] == 0)["producerId"])
        broker.alias(producer, name)
        return producer

    topic_id = given_topic(broker, "once", 2)
    first, second = new_producer("first producer"), new_producer("second producer")
    for version in versions("InitProducerId"):
        broker.step("plain", init().at(version))
    broker.step("with an id and epoch", init(producerId=first, producerEpoch=0))
    broker.step("with an id and no epoch", init(producerId=first))
    broker.step("empty transactional id", init(transactionalId=""))

    def write(name: str, epoch: int, sequence: int, count: int = 1, producer: int = first, partition: int = 0) -> None:
        broker.step(name, produce("once", batch(count, producer=(producer, epoch, sequence)), partition))

    write("first", 0, 0, 2)
    write("first again", 0, 0, 2)
    write("second", 0, 2)
    write("first once more", 0, 0, 2)
    write("gap", 0, 5)
    write("overlap", 0, 1, 3)
    write("same sequence, other count", 0, 2, 2)
    for sequence in range(3, 8):
        write(f"sequence {sequence}", 0, sequence)
    write("duplicate five batches back", 0, 3)
    write("duplicate six batches back", 0, 2)
    write("new epoch, not from 0", 1, 8)
    write("new epoch", 1, 0)
    write("stale epoch", 0, 8)
    write("duplicate from the stale epoch", 0, 7)
    write("unknown producer, not from 0", 0, 5, producer=second)
    write("empty partition, not from 0", 0, 5, producer=second, partition=1)
    write("sequences are per partition", 1, 0, partition=1)
    broker.step("what was stored", fetch("once", topic_id, position(0), position(0, 1)))


SCRIPTS = [producing, producing_without_acks, producing_wrongly, producing_oddities, idempotence]
