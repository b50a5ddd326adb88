"""Fetching, finding offsets, and deleting records."""

from differential.batches import TIME, batch, record
from differential.conversation import Conversation, Request
from differential.requests import (
    EARLIEST,
    LATEST,
    MAX_TIMESTAMP,
    TIMEOUT,
    UNKNOWN_ID,
    fetch,
    given_topic,
    list_offsets,
    position,
    produce,
)
from differential.schema import Json, versions


def _given_records(broker: Conversation, topic: str) -> str:
    """Partition 0 has offsets 0-8, in three batches whose times are not in order. Partition 1 is empty."""
    topic_id = given_topic(broker, topic, 2)
    for start, delays, codec in [(0, (0, 10, 20), "none"), (100, (0, 400, 20), "gzip"), (200, (0, 10, 20), "none")]:
        records = [record(index, b"value", delay=delay) for index, delay in enumerate(delays)]
        time = TIME + start
        broker.ask(produce(topic, batch(records, time=time, max_time=time + max(delays), codec=codec)))
    return topic_id


def fetching(broker: Conversation) -> None:
    topic_id = _given_records(broker, "read")

    def read(*positions: Json, **fields: object) -> Request:
        return fetch("read", topic_id, *positions, **fields)

    for version in versions("Fetch"):
        broker.step("from the start", read(position(0), position(0, 1)).at(version))
    for version in (4, 12, 16):
        for name, request in {
            "inside a batch": read(position(4)),
            "at the end": read(position(9)),
            "beyond the end": read(position(10)),
            "negative offset": read(position(-1)),
            "unknown partition": read(position(6), position(0, 7)),
            "unknown topic": fetch("read-missing", UNKNOWN_ID, position(0)),
            "read committed": read(position(6), isolationLevel=1),
        }.items():
            broker.step(name, request.at(version))
    for version in (9, 12, 16):
        broker.step("current epoch", read(position(6, currentLeaderEpoch=0)).at(version))
        broker.step("future epoch", read(position(6, currentLeaderEpoch=5)).at(version))
    broker.step("last fetched epoch agrees", read(position(6, lastFetchedEpoch=0)))
    broker.step("last fetched epoch, beyond its end", read(position(20, lastFetchedEpoch=0)))
    broker.step("partition limit below one batch", read(position(0, partitionMaxBytes=1)))
    broker.step("partition limit inside the second batch", read(position(0, partitionMaxBytes=120)))
    broker.step("response limit below one batch", read(position(0), maxBytes=1))
    broker.step("limits of 0", read(position(0, partitionMaxBytes=0), maxBytes=0))
    broker.step("no topics", read(topics=[]))
    broker.step("own rack", read(position(6), rackId="rack-1"))
    broker.step("unknown rack", read(position(6), rackId="elsewhere"))
    for version in (7, 16):
        broker.step("unknown session", read(position(6), sessionId=12345, sessionEpoch=3).at(version))
    broker.step("closing an unknown session", read(position(6), sessionId=12345, sessionEpoch=-1))

    broker.ask(produce("read", batch(2, codec="zstd"), 1))
    broker.step("response limit spent on the first partition", read(position(0), position(0, 1), maxBytes=1))
    broker.step("response limit, first partition at its end", read(position(9), position(0, 1), maxBytes=1))
    for version in (9, 10):
        broker.step("zstd", read(position(0, 1)).at(version))


def long_polling(broker: Conversation) -> None:
    topic_id = given_topic(broker, "polled", 2)

    def poll(*positions: Json, wait: int = 60000, least: int = 1) -> Request:
        """By default it waits for longer than the relay does."""
        return fetch("polled", topic_id, *positions, maxWaitMs=wait, minBytes=least)

    broker.step("nothing comes", poll(position(0), wait=100))
    broker.step("no bytes are asked for", poll(position(0), least=0))
    broker.step("an error does not wait", poll(position(0), position(5, 1)))
    waiting = poll(position(0), position(0, 1))
    broker.send(waiting, on="waiting")
    broker.ask(produce("polled", batch(2), 1))
    broker.receive("woken by a write", waiting, on="waiting")
    broker.step("too little comes", poll(position(0, 1), wait=100, least=100000))
    waiting = poll(position(0, 1), least=len(batch(2)) + 1)
    broker.send(waiting, on="waiting")
    broker.ask(produce("polled", batch(2), 1))
    broker.receive("woken once there is enough", waiting, on="waiting")


def listing_offsets(broker: Conversation) -> None:
    _given_records(broker, "listed")
    for version in versions("ListOffsets"):
        for name, timestamp in [("earliest", EARLIEST), ("latest", LATEST), ("by time", TIME + 5)]:
            broker.step(name, list_offsets("listed", timestamp, (0, 1)).at(version))
    for delay in (-TIME, 0, 20, 21, 110, 210, 500, 501):
        broker.step(f"time {delay:+}", list_offsets("listed", TIME + delay))
    for version in (6, 7):
        broker.step("max timestamp", list_offsets("listed", MAX_TIMESTAMP, (0, 1)).at(version))
    for version in (1, 4, 7):
        broker.step("unknown topic", list_offsets("listed-missing", LATEST).at(version))
        broker.step("unknown partition", list_offsets("listed", LATEST, (0, 7)).at(version))
        broker.step("a partition twice", list_offsets("listed", LATEST, (0, 0)).at(version))
    for version in (7, 8, 9):
        broker.step("earliest local", list_offsets("listed", -4, (0, 1)).at(version))
        broker.step("latest tiered", list_offsets("listed", -5, (0, 1)).at(version))
    broker.step("query from a later version", list_offsets("listed", -6))
    broker.step("unknown query", list_offsets("listed", -99))
    broker.step("current epoch", list_offsets("listed", LATEST, epoch=0))
    broker.step("future epoch", list_offsets("listed", LATEST, epoch=5))
    broker.step("read committed", Request("ListOffsets", {**list_offsets("listed", LATEST).body, "isolationLevel": 1}))


def leader_epochs(broker: Conversation) -> None:
    def end_of(epoch: int, partition: int = 0, current: int = -1, topic: str = "epochs") -> Request:
        asked = [{"partition": partition, "leaderEpoch": epoch, "currentLeaderEpoch": current}]
        return Request("OffsetForLeaderEpoch", {"replicaId": -1, "topics": [{"topic": topic, "partitions": asked}]})

    _given_records(broker, "epochs")
    for version in versions("OffsetForLeaderEpoch"):
        broker.step("current", end_of(0, current=0).at(version))
        broker.step("unknown topic", end_of(0, topic="epochs-missing").at(version))
    broker.step("empty partition", end_of(0, 1))
    broker.step("later epoch", end_of(5))
    broker.step("no epoch", end_of(-1))
    broker.step("future current epoch", end_of(0, current=5))
    broker.step("unknown partition", end_of(0, 7))


def deleting_records(broker: Conversation) -> None:
    def delete(offset: int, partition: int = 0, topic: str = "trimmed") -> Request:
        topics = [{"name": topic, "partitions": [{"partitionIndex": partition, "offset": offset}]}]
        return Request("DeleteRecords", {"topics": topics, "timeoutMs": TIMEOUT})

    topic_id = _given_records(broker, "trimmed")
    for version in versions("DeleteRecords"):
        broker.step("plain", delete(version + 2).at(version))
        broker.step("beyond the end", delete(10).at(version))
    broker.step("before the start", delete(1))
    broker.step("negative offset", delete(-2))
    broker.step("empty partition", delete(0, 1))
    broker.step("unknown partition", delete(0, 7))
    broker.step("unknown topic", delete(0, topic="trimmed-missing"))
    broker.step("earliest", list_offsets("trimmed", EARLIEST))
    broker.step("time of a deleted record", list_offsets("trimmed", TIME))
    broker.step("a deleted record", fetch("trimmed", topic_id, position(3)))
    broker.step("the first that is left", fetch("trimmed", topic_id, position(4)))
    broker.step("up to the high watermark", delete(-1))
    broker.step("earliest of none", list_offsets("trimmed", EARLIEST))
    broker.step("after deleting all", produce("trimmed", batch()))
    broker.step("after deleting all", fetch("trimmed", topic_id, position(9)))

    given_topic(broker, "trimmed-compacted", 1, {"cleanup.policy": "compact"})
    broker.step("compacted topic", delete(0, topic="trimmed-compacted"))


SCRIPTS = [fetching, long_polling, listing_offsets, leader_epochs, deleting_records]
