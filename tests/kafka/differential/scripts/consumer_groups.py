"""Groups of the consumer protocol (KIP-848)."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from differential.conversation import Conversation, Request
from differential.members import Member, await_coordinator, delete_groups, describe_groups
from differential.requests import TIMEOUT, configs, given_topic, only, succeeded
from differential.schema import Json, versions

_GROUP = 32


@dataclass
class _Consumer:
    """Keeps the epoch and the partitions that it was last given. Keyword arguments override fields of a request."""

    broker: Conversation
    group: str
    id: str
    topics: Sequence[str]
    instance: str | None = None
    epoch: int = 0
    owned: list[Json] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.broker.alias(self.id, self.id)

    def short(self, **fields: object) -> Request:
        who = {"groupId": self.group, "memberId": self.id, "instanceId": self.instance, "memberEpoch": self.epoch}
        return Request("ConsumerGroupHeartbeat", {**who, **fields})

    def full(self, **fields: object) -> Request:
        # Only with `range` is it certain which member gets which partition.
        wishes = {"rebalanceTimeoutMs": 60000, "subscribedTopicNames": list(self.topics), "serverAssignor": "range"}
        return self.short(**{**wishes, "topicPartitions": self.owned, **fields})

    def beat(self, name: str, request: Request | None = None) -> None:
        self.learn(self.broker.step(f"{name} ({self.id})", request or self.full()))

    def learn(self, response: Json) -> None:
        if succeeded(response):
            self.epoch = response["memberEpoch"]
            self.owned = (response["assignment"] or {"topicPartitions": self.owned})["topicPartitions"]

    def commit(self, topic: str, partition: int, epoch: int) -> Request:
        member = Member(self.broker, self.group, self.id, id=self.id, generation=epoch)
        return member.commit(topic, {"partitionIndex": partition, "committedOffset": 1})


def _describe(*groups: str, **fields: object) -> Request:
    return Request("ConsumerGroupDescribe", {"groupIds": list(groups), **fields})


def _subscription(topic: str) -> bytes:
    return struct.pack(">hih", 0, 1, len(topic)) + topic.encode() + struct.pack(">i", -1)


def _assignment(topic: str, *partitions: int, user_data: bytes = b"") -> bytes:
    indexes = struct.pack(f">i{len(partitions)}i", len(partitions), *partitions)
    return _subscription(topic)[:-4] + indexes + struct.pack(">i", len(user_data)) + user_data


def _await_coordinator_metadata(broker: Conversation, label: str) -> None:
    """Kafka shows a change in its answers before its group coordinator has it. It applies one change after another, so
    once a later change shows, the coordinator has the earlier ones."""
    given_topic(broker, f"after-{label}")


def _given(broker: Conversation, name: str, partitions: int) -> None:
    given_topic(broker, name, partitions)
    _await_coordinator_metadata(broker, name)
    await_coordinator(broker, name)


def reconciling(broker: Conversation) -> None:
    _given(broker, "shared", 4)
    one, two = (_Consumer(broker, "shared", name, ["shared"]) for name in ("one", "two"))
    one.beat("joins")
    one.beat("nothing has changed", one.short())
    two.beat("joins", two.full(rackId="east").at(0))
    for version in versions("ConsumerGroupDescribe"):
        broker.step("reconciling", _describe("shared", includeAuthorizedOperations=True).at(version))
    kept = one.owned
    one.beat("is told to release", one.short())
    one.beat("says nothing of its partitions", one.short())
    one.beat("still has them", one.short(topicPartitions=kept))
    two.beat("waits", two.short())
    before = one.epoch
    one.beat("has released", one.short(topicPartitions=one.owned))
    one.beat("has missed that answer", one.full(memberEpoch=before))
    one.beat("an old epoch with too much", one.full(memberEpoch=before, topicPartitions=kept))
    one.beat("an epoch of the future", one.full(memberEpoch=99))
    two.beat("takes over", two.short())
    broker.step("stable", _describe("shared"))
    broker.step("in the classic way", describe_groups("shared"))
    for name, fields in {
        "all": {},
        "consumer": {"typesFilter": ["CONSUMER"]},
        "classic": {"typesFilter": ["classic"]},
    }.items():
        request = Request("ListGroups", fields)
        broker.record(name, request, only(broker.ask(request), "groups", "groupId", "shared"))

    for name, epoch, partition in [
        ("current", one.epoch, 3),
        ("old, held", before, 0),
        ("old, gone", before, 3),
        ("future", 99, 0),
    ]:
        broker.step(f"epoch {name}", one.commit("shared", partition, epoch))
    broker.step("too old a version", one.commit("shared", 0, one.epoch).at(8))
    broker.step("from outside", _Consumer(broker, "shared", "", []).commit("shared", 0, -1))
    for name, member, epoch in [
        ("member", "one", one.epoch),
        ("stale", "one", before),
        ("stranger", "nobody", 1),
        ("tool", None, -1),
    ]:
        group = {"groupId": "shared", "memberId": member, "memberEpoch": epoch, "topics": None}
        broker.step(name, Request("OffsetFetch", {"groups": [group]}))
    topics = [{"name": "shared", "partitions": [{"partitionIndex": 0}]}]
    broker.step("subscribed", Request("OffsetDelete", {"groupId": "shared", "topics": topics}))
    broker.step("with members", delete_groups("shared"))

    broker.ask(
        Request(
            "CreatePartitions", {"topics": [{"name": "shared", "count": 5, "assignments": None}], "timeoutMs": TIMEOUT}
        )
    )
    one.learn(broker.settled("the topic has grown", one.full(), lambda response: response["memberEpoch"] > one.epoch))
    two.beat("leaves", two.short(memberEpoch=-1))
    one.beat("gets all", one.short())
    one.beat("unsubscribes", one.short(subscribedTopicNames=[]))
    one.beat("has released all", one.short(topicPartitions=[]))
    one.beat("leaves", one.short(memberEpoch=-1))
    broker.step("empty", _describe("shared"))
    broker.step("empty", delete_groups("shared"))
    broker.step("deleted", _describe("shared"))


def heartbeating_wrongly(broker: Conversation) -> None:
    _given(broker, "wrong", 1)
    member = _Consumer(broker, "wrong", "member", ["wrong"])
    wrong: dict[str, Json] = {
        "no group": {"groupId": ""},
        "no member id": {"memberId": ""},
        "empty instance id": {"instanceId": ""},
        "empty rack": {"rackId": ""},
        "no rebalance timeout": {"rebalanceTimeoutMs": -1},
        "no list of partitions": {"topicPartitions": None},
        "no subscription": {"subscribedTopicNames": None},
        "unknown assignor": {"serverAssignor": "sticky"},
        "bad pattern": {"subscribedTopicRegex": "("},
        "pause of a dynamic member": {"memberEpoch": -2},
        "epoch -3": {"memberEpoch": -3},
        "unknown group": {"memberEpoch": 1},
        "leaving an unknown group": {"memberEpoch": -1},
    }
    for name, fields in wrong.items():
        broker.step(name, member.full(**fields))
    broker.step("unknown and empty", _describe("wrong", ""))
    broker.step("unknown group", member.commit("wrong", 0, 1))
    broker.step("the broker makes the id", member.full(memberId="", subscribedTopicNames=["wrong-missing"]).at(0))
    for epoch in (1, -1):
        broker.step(f"unknown member at epoch {epoch}", member.full(memberEpoch=epoch))


def static_consumers_and_patterns(broker: Conversation) -> None:
    _given(broker, "fixed", 2)
    old, new = (_Consumer(broker, "fixed", name, ["fixed"], "instance") for name in ("old", "new"))
    old.beat("joins")
    new.beat("too early")
    new.beat("under the wrong id", new.full(memberEpoch=old.epoch))
    old.beat("pauses", old.short(memberEpoch=-2))
    broker.step("paused", _describe("fixed"))
    new.beat("inherits")
    broker.step("removed by its instance id", Member(broker, "fixed", "operator", "instance").leave())
    new.beat("was removed")

    def has_topics(count: int, name: str, request: Request) -> None:
        """Kafka matches a pattern in the background, so its epochs depend on timing."""
        response = broker.ask(request)
        reader.learn(response)
        while len(reader.owned) != count and succeeded(response):
            request = reader.full(**pattern)
            response = broker.wait(request, lambda seen: seen["memberEpoch"] != reader.epoch or not succeeded(seen))
            reader.learn(response)
        broker.record(name, request, {**response, "memberEpoch": None})

    reader = _Consumer(broker, "fixed", "reader", [])
    pattern: Json = {"subscribedTopicRegex": "fixe.(-more)?", "serverAssignor": None}
    given_topic(broker, "fixed-more")
    given_topic(broker, "fixed-more-not")
    has_topics(2, "a pattern matches whole names", reader.full(**pattern))


def converting_groups(broker: Conversation) -> None:
    _given(broker, "mixed", 2)
    join: Json = {"protocolType": "consumer", "protocols": [{"name": "range", "metadata": _subscription("mixed")}]}

    def settle(member: Member, share: bytes) -> None:
        member.obtain_id(**join)
        member.learn(broker.ask(member.join(**join)))
        broker.ask(member.sync({member.id: share}))

    classic = Member(broker, "mixed", "classic")
    settle(classic, _assignment("mixed", 0, 1))
    # Its id is after the classic member's, whatever the broker has made up.
    consumer = _Consumer(broker, "mixed", "~consumer", ["mixed"])
    consumer.beat("not a join", consumer.full(memberEpoch=1))
    broker.step("classic", _describe("mixed"))
    consumer.beat("converts the group")
    broker.step("mixed", _describe("mixed"))
    broker.step("must join", classic.heartbeat())
    classic.learn(broker.step("owns nothing", classic.join(**join)))
    broker.step("an old generation", classic.sync(generationId=1))
    broker.step("another protocol", classic.sync(protocolName="other"))
    broker.step("its share", classic.sync())
    broker.step("stable", classic.heartbeat())
    broker.step("old version", classic.commit("mixed", {"partitionIndex": 0, "committedOffset": 1}).at(8))
    broker.step("old generation", classic.commit("mixed", {"partitionIndex": 0}, generationIdOrMemberEpoch=1))
    broker.step("another type", Member(broker, "mixed", "stranger").join())
    broker.step("a new member", Member(broker, "mixed", "newcomer").join(**join))
    consumer.beat("its share", consumer.short())
    consumer.beat("leaves", consumer.short(memberEpoch=-1))
    broker.step("classic again", _describe("mixed"))
    broker.step("after the downgrade", classic.heartbeat())
    broker.ask(classic.leave())
    _Consumer(broker, "mixed", "later", ["mixed"]).beat("takes an empty classic group")

    await_coordinator(broker, "mixed-custom", "mixed-scripted")
    settle(Member(broker, "mixed-custom", "custom"), _assignment("mixed", 0, user_data=b"its own"))
    Member(broker, "mixed-scripted", "scripted").settle_alone()
    for group in ("mixed-custom", "mixed-scripted"):
        _Consumer(broker, group, f"joins {group}", ["mixed"]).beat("cannot convert")


def group_settings(broker: Conversation) -> None:
    def alter(name: str, settings: dict[str, str | None], group: str = "tuned") -> None:
        edits = [{**entry, "configOperation": int(entry["value"] is None)} for entry in configs(settings)]
        resource = {"resourceType": _GROUP, "resourceName": group, "configs": edits}
        broker.step(name, Request("IncrementalAlterConfigs", {"resources": [resource]}))

    _given(broker, "tuned", 1)
    interval, timeout = "consumer.heartbeat.interval.ms", "consumer.session.timeout.ms"
    resource = {"resourceType": _GROUP, "resourceName": "tuned", "configurationKeys": [interval, timeout]}
    describe = Request("DescribeConfigs", {"resources": [resource]})
    alter("set", {interval: "7000", timeout: "50000"})
    broker.settled("set", describe, lambda response: "7000" in str(response))
    _await_coordinator_metadata(broker, "settings")
    _Consumer(broker, "tuned", "member", ["tuned"]).beat("has the group's interval")
    alter("too long", {timeout: "60001"})
    alter("too short", {interval: "10"})
    alter("not a number", {interval: "often"})
    alter("unknown", {"consumer.nonsense": "1"})
    alter("no name", {interval: "7000"}, "")
    alter("delete", {timeout: None})
    broker.settled("deleted", describe, lambda response: "50000" not in str(response))


SCRIPTS = [reconciling, heartbeating_wrongly, static_consumers_and_patterns, converting_groups, group_settings]
