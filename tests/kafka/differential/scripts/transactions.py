"""Transactions, under both versions of their protocol."""

from dataclasses import dataclass

from differential.batches import TIME, TRANSACTIONAL, batch
from differential.conversation import Conversation, Request
from differential.members import Member, await_coordinator, find_coordinator
from differential.requests import (
    LATEST,
    error_codes,
    fetch,
    given_topic,
    list_offsets,
    only,
    position,
    produce,
    succeeded,
)
from differential.schema import Json, versions

_RETRIABLE = {14, 15, 16, 19, 51}


def _is_final(response: Json) -> bool:
    return not error_codes(response) & _RETRIABLE


@dataclass
class _Producer:
    """Keeps the id and epoch that it was last given. With `is_v2` it uses version 2 of the transaction protocol."""

    broker: Conversation
    name: str
    is_v2: bool = False
    id: int = -1
    epoch: int = -1

    def start(self, **fields: object) -> "_Producer":
        self.broker.wait(find_coordinator(self.name, kind=1), succeeded)
        self.learn(self.broker.wait(self.init(**fields), succeeded))
        return self

    def learn(self, response: Json) -> None:
        if succeeded(response) and "producerEpoch" in response:
            self.id, self.epoch = response["producerId"], response["producerEpoch"]
            self.broker.alias(self.id, self.name)

    def step(self, name: str, request: Request) -> Json:
        """Like a client, repeats a request while the coordinator is busy."""
        return self.broker.settled(f"{name} ({self.name})", request, _is_final)

    def finish(self, name: str, *, commits: bool, version: int | None = None) -> None:
        request = self.end(commits=commits)
        self.learn(self.step(name, request if version is None else request.at(version)))
        self.await_end()

    def await_end(self) -> None:
        self.broker.wait(self.describe(), lambda response: "Complete" in str(response))

    def init(self, **fields: object) -> Request:
        return Request("InitProducerId", {"transactionalId": self.name, "transactionTimeoutMs": 60000, **fields})

    def add(self, topic: str, *partitions: int, **fields: object) -> Request:
        who = {f"v3AndBelow{name[0].upper()}{name[1:]}": value for name, value in {**self._who(), **fields}.items()}
        topics = [{"name": topic, "partitions": list(partitions)}]
        return Request("AddPartitionsToTxn", {**who, "v3AndBelowTopics": topics})

    def add_group(self, group: str, **fields: object) -> Request:
        return Request("AddOffsetsToTxn", {**self._who(), "groupId": group, **fields})

    def write(self, topic: str, sequence: int, partition: int = 0, *, epoch: int | None = None) -> Request:
        records = batch(2, flags=TRANSACTIONAL, producer=(self.id, self.epoch if epoch is None else epoch, sequence))
        return produce(topic, records, partition, transactionalId=self.name).at(12 if self.is_v2 else 11)

    def open_in(self, topic: str, sequence: int = 0) -> None:
        if not self.is_v2:
            self.broker.wait(self.add(topic, 0), succeeded)
        self.broker.wait(self.write(topic, sequence), succeeded)

    def commit_offset(self, group: str, topic: str, offset: int, **fields: object) -> Request:
        topics = [{"name": topic, "partitions": [{"partitionIndex": 0, "committedOffset": offset}]}]
        body = {**self._who(), "groupId": group, "topics": topics, **fields}
        return Request("TxnOffsetCommit", body, 5 if self.is_v2 else 4)

    def end(self, *, commits: bool, **fields: object) -> Request:
        return Request("EndTxn", {**self._who(), "committed": commits, **fields}, 5 if self.is_v2 else 4)

    def describe(self) -> Request:
        return Request("DescribeTransactions", {"transactionalIds": [self.name]})

    def _who(self) -> Json:
        return {"transactionalId": self.name, "producerId": self.id, "producerEpoch": self.epoch}


def _stable_offset(topic: str, timestamp: int = LATEST) -> Request:
    return Request("ListOffsets", {**list_offsets(topic, timestamp).body, "isolationLevel": 1})


def _producers(topic: str, *partitions: int) -> Request:
    return Request("DescribeProducers", {"topics": [{"name": topic, "partitionIndexes": list(partitions)}]})


def starting_a_producer(broker: Conversation) -> None:
    given_topic(broker, "started")
    producer = _Producer(broker, "starts").start()
    for version in range(1, 6):
        broker.step("of a transactional id", find_coordinator("starts", kind=1).at(version))
    for version in versions("InitProducerId"):
        producer.learn(producer.step("again", producer.init().at(version)))
    for timeout in (0, -1, 900001):
        producer.step(f"timeout {timeout}", producer.init(transactionTimeoutMs=timeout))
    named = producer.init(producerId=producer.id, producerEpoch=producer.epoch)
    producer.learn(producer.step("naming the current epoch", named))
    producer.step("the same once more", named)
    for version in (3, 4):
        producer.step("naming an old epoch", producer.init(producerId=producer.id, producerEpoch=0).at(version))
    producer.step("naming another id", producer.init(producerId=producer.id + 1000, producerEpoch=0))
    producer.step("before any transaction", producer.describe())

    producer.open_in("started")
    old = _Producer(broker, "starts", id=producer.id, epoch=producer.epoch)
    producer.learn(producer.step("taking over an open transaction", producer.init()))
    broker.step("what the abort has left", _producers("started", 0))
    old.step("fenced write", old.write("started", 2))
    for version in (1, 2):
        old.step("fenced", old.add("started", 0).at(version))
        old.step("fenced", old.add_group("started").at(version))
        old.step("fenced", old.end(commits=True).at(version))


def first_transaction_protocol(broker: Conversation) -> None:
    given_topic(broker, "v1", 2)
    producer = _Producer(broker, "v1").start()
    for commits in (True, False):
        producer.step(f"nothing open, commit={commits}", producer.end(commits=commits))
    for version in (3, 10, 11):
        producer.step("no partition added", producer.write("v1", 0).at(version))
    for version in versions("AddPartitionsToTxn"):
        producer.step("plain", producer.add("v1", 0).at(version))
    producer.step("one unknown partition", producer.add("v1", 1, 7))
    producer.step("unknown topic", producer.add("v1-missing", 0))
    producer.step("unknown id", producer.add("v1", 0, transactionalId="v1-missing"))
    producer.step("wrong producer id", producer.add("v1", 0, producerId=producer.id + 1000))
    producer.step("another partition is added", producer.write("v1", 0, 1))
    producer.step("added", producer.write("v1", 0))
    producer.step("repeated", producer.write("v1", 0))
    producer.step("after a gap", producer.write("v1", 7))
    producer.step("outside the transaction", produce("v1", batch(producer=(producer.id, producer.epoch, 2))))
    producer.step("open", producer.describe())
    producer.step("unknown id", producer.end(commits=True, transactionalId="v1-missing"))
    for version in range(5):
        if version:
            producer.open_in("v1", 2 * version)
        producer.finish("commit", commits=True, version=version)
    producer.step("the commit again", producer.end(commits=True))
    producer.step("an abort after the commit", producer.end(commits=False))
    producer.step("a late batch", producer.write("v1", 10))
    producer.step("ended", producer.describe())


def second_transaction_protocol(broker: Conversation) -> None:
    given_topic(broker, "v2", 2)
    producer = _Producer(broker, "v2", is_v2=True).start()
    producer.step("commit of nothing", producer.end(commits=True))
    producer.finish("abort of nothing", commits=False)
    producer.step("not from sequence 0", producer.write("v2", 4))
    for partition in (0, 1):
        producer.step(f"adds partition {partition}", producer.write("v2", 0, partition))
    producer.step("open", producer.describe())
    old = producer.epoch
    producer.finish("commit", commits=True)
    producer.step("the commit again", producer.end(commits=True, producerEpoch=old))
    producer.step("an abort after the commit", producer.end(commits=False, producerEpoch=old))
    producer.step("two epochs back", producer.end(commits=True, producerEpoch=old - 1))
    producer.step("a late batch", producer.write("v2", 2, epoch=old))
    producer.step("the sequence goes on", producer.write("v2", 2))
    producer.step("the sequence starts again", producer.write("v2", 0))
    producer.step("a late commit", producer.end(commits=True, producerEpoch=old))
    producer.finish("abort", commits=False)
    producer.step("ended", producer.describe())


def reading_committed(broker: Conversation) -> None:
    # Markers are years newer than the records. Kafka would begin a segment for them, and a fetch reads only one.
    topic_id = given_topic(broker, "isolated", 1, {"retention.ms": "-1", "segment.ms": str(1 << 60)})

    def read(name: str, offset: int = 0) -> None:
        for level in (0, 1):
            broker.step(f"{name}, level {level}", fetch("isolated", topic_id, position(offset), isolationLevel=level))
        broker.step(f"{name}, stable end", _stable_offset("isolated"))

    one, other = _Producer(broker, "isolated-1").start(), _Producer(broker, "isolated-2", is_v2=True).start()
    one.open_in("isolated")
    other.open_in("isolated")
    broker.ask(produce("isolated", batch(time=TIME + 100)))
    read("two open")
    broker.step("a time past the stable end", _stable_offset("isolated", TIME + 50))
    broker.step("two open", _producers("isolated", 0, 7))
    broker.step("unknown topic", _producers("isolated-missing", 0))
    one.finish("abort", commits=False)
    read("the first is aborted")
    read("past the stable end", 4)
    other.finish("commit", commits=True)
    one.open_in("isolated", 2)
    one.finish("commit", commits=True)
    read("all have ended")
    read("after the abort marker", 6)
    broker.step("oldest version", fetch("isolated", topic_id, position(0), isolationLevel=1).at(4))
    broker.step("none open", _producers("isolated", 0))


def offsets_in_transactions(broker: Conversation) -> None:
    def committed(*, stable: bool) -> Request:
        group = {"groupId": "pending", "topics": [{"name": "pending", "partitionIndexes": [0]}]}
        return Request("OffsetFetch", {"groups": [group], "requireStable": stable})

    given_topic(broker, "pending")
    await_coordinator(broker, "pending")
    producer = _Producer(broker, "pending-1").start()
    for version in (3, 4):
        producer.step("the group is not added", producer.commit_offset("pending", "pending", 1).at(version))
    for version in versions("AddOffsetsToTxn"):
        producer.step("plain", producer.add_group("pending").at(version))
    for version in range(5):
        producer.step("plain", producer.commit_offset("pending", "pending", version).at(version))
    producer.step("unknown topic", producer.commit_offset("pending", "pending-missing", 1))
    for stable in (False, True):
        broker.step(f"open, stable={stable}", committed(stable=stable))
    producer.finish("commit", commits=True)
    broker.step("committed", committed(stable=True))

    member = Member(broker, "pending", "member")
    member.settle_alone()
    producer = _Producer(broker, "pending-2", is_v2=True).start()
    for name, id_, generation in [
        ("an unknown member", "stranger", member.generation),
        ("an old generation", member.id, member.generation - 1),
        ("no member", "", -1),
        ("the member", member.id, member.generation),
    ]:
        producer.step(
            name, producer.commit_offset("pending", "pending", 9, memberId=id_, generationIdOrMemberEpoch=generation)
        )
    producer.finish("abort", commits=False)
    broker.step("aborted", committed(stable=True))


def administering_transactions(broker: Conversation) -> None:
    def listing(name: str, version: int = 2, **fields: object) -> None:
        request = Request("ListTransactions", fields, version)
        broker.record(name, request, only(broker.ask(request), "transactionStates", "transactionalId", "listed"))

    def abort(name: str, partition: int = 0, **fields: object) -> None:
        topics = [{"name": "listed", "partitionIndexes": [partition]}]
        marker = {"producerId": open_.id, "producerEpoch": open_.epoch, "coordinatorEpoch": 0, "topics": topics}
        broker.step(name, Request("WriteTxnMarkers", {"markers": [{**marker, **fields}]}))

    given_topic(broker, "listed")
    _Producer(broker, "listed-empty").start()
    open_ = _Producer(broker, "listed-open").start().start()
    open_.open_in("listed")
    for version in versions("ListTransactions"):
        listing("all", version)
    listing("by state", stateFilters=["Ongoing", "Nonsense"])
    listing("by producer id", producerIdFilters=[open_.id])
    listing("by age", durationFilter=3_600_000)
    listing("by pattern", transactionalIdPattern=".*-empty")
    listing("by a bad pattern", transactionalIdPattern="(")
    broker.step("unknown and empty", Request("DescribeTransactions", {"transactionalIds": ["listed-missing", ""]}))
    abort("an old epoch", producerEpoch=0)
    abort("an unknown partition", 7)
    abort("a hanging transaction", coordinatorEpoch=5)
    broker.step("after the abort", _stable_offset("listed"))
    abort("an old coordinator", coordinatorEpoch=4)


SCRIPTS = [
    starting_a_producer,
    first_transaction_protocol,
    second_transaction_protocol,
    reading_committed,
    offsets_in_transactions,
    administering_transactions,
]
