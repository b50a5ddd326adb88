"""Committed offsets."""

import struct

from differential.batches import batch
from differential.conversation import Conversation, Request
from differential.members import Member, await_coordinator, await_state, delete_groups, describe_groups
from differential.requests import delete_topics, given_topic, produce
from differential.schema import Json, versions


def _at(offset: int, partition: int = 0, note: str | None = "", epoch: int = -1) -> Json:
    place = {"partitionIndex": partition, "committedOffset": offset}
    return {**place, "committedMetadata": note, "committedLeaderEpoch": epoch}


def _committed(group: str, topic: str | None = None, *partitions: int, **fields: object) -> Request:
    topics = None if topic is None else [{"name": topic, "partitionIndexes": list(partitions)}]
    asked = {"groupId": group, "topics": topics}
    return Request("OffsetFetch", {**asked, "groups": [asked], **fields})


def committing(broker: Conversation) -> None:
    given_topic(broker, "marked", 3)
    await_coordinator(broker, "marks", "marks-missing", "")
    outsider = Member(broker, "marks", "outsider")
    for version in versions("OffsetCommit"):
        broker.step("plain", outsider.commit("marked", _at(version, 0, f"note {version}", 0)).at(version))
        broker.step(f"committed by v{version}", _committed("marks", "marked", 0))
    broker.step("null note", outsider.commit("marked", _at(5, 1, None)))
    for version in versions("OffsetFetch"):
        broker.step("two set, one not", _committed("marks", "marked", 0, 1, 2).at(version))
    for version in (2, 7, 8):
        broker.step("all", _committed("marks").at(version))
        broker.step("all of an unknown group", _committed("marks-missing").at(version))
    for version in (1, 8):
        broker.step("unknown group", _committed("marks-missing", "marked", 0).at(version))
        broker.step("unknown topic", _committed("marks", "marked-missing", 0).at(version))
        broker.step("unknown partition", _committed("marks", "marked", 7).at(version))
    groups = [{"groupId": group, "topics": None} for group in ("marks", "marks-missing")]
    broker.step("two groups", Request("OffsetFetch", {"groups": groups}))
    broker.step("no topics", Request("OffsetFetch", {"groups": [{"groupId": "marks", "topics": []}]}))
    broker.step("stable only", _committed("marks", "marked", 0, requireStable=True))
    broker.step("a group of offsets alone", describe_groups("marks"))

    for version in (2, 8):
        broker.step("unknown topic", outsider.commit("marked-missing", _at(1)).at(version))
        broker.step("one unknown partition", outsider.commit("marked", _at(1), _at(1, 7)).at(version))
    broker.step("note too long", outsider.commit("marked", _at(2, 0, "n" * 4097), _at(2, 1)))
    broker.step("a partition twice", outsider.commit("marked", _at(3, 2), _at(4, 2)))
    broker.step("after those", _committed("marks"))
    broker.step("negative offset", outsider.commit("marked", _at(-5)))
    broker.step("negative offset", _committed("marks", "marked", 0))
    broker.step("no topics", outsider.commit("marked", topics=[]))
    broker.step("empty group name", outsider.commit("marked", _at(1), groupId=""))
    broker.step("empty group name", _committed("", "marked", 0))
    generation = outsider.commit("marked", _at(1), groupId="marks-missing", generationIdOrMemberEpoch=3)
    broker.step("a generation of an unknown group", generation)
    broker.step("the internal topic", produce("__consumer_offsets", batch()))

    broker.step("with offsets", delete_groups("marks"))
    broker.step("of a deleted group", _committed("marks"))


def committing_as_a_member(broker: Conversation) -> None:
    given_topic(broker, "owned")
    await_coordinator(broker, "owners")
    member = Member(broker, "owners", "member", "instance")
    member.learn(broker.ask(member.join()))
    broker.step("before the sync", member.commit("owned", _at(1)))
    broker.ask(member.sync({member.id: b"all"}))
    broker.step("stable", member.commit("owned", _at(2)))
    wrong: dict[str, Json] = {
        "wrong generation": {"generationIdOrMemberEpoch": 7},
        "unknown member": {"memberId": "nobody", "groupInstanceId": None},
        "fenced": {"memberId": "nobody"},
        "unknown instance": {"groupInstanceId": "other"},
        "an outsider": {"memberId": "", "groupInstanceId": None, "generationIdOrMemberEpoch": -1},
    }
    for name, fields in wrong.items():
        broker.step(name, member.commit("owned", _at(99), **fields))
    for name in ("wrong generation", "unknown member", "an outsider"):
        broker.step(name, member.commit("owned", _at(99), **wrong[name]).at(2))
    broker.step("only the member's counts", _committed("owners"))
    broker.send(Member(broker, "owners", "newcomer", "newcomer").join(), on="newcomer")
    await_state(broker, "owners", "PreparingRebalance")
    broker.step("while joining", member.commit("owned", _at(3)))
    broker.step("while joining", _committed("owners"))


def deleting_offsets(broker: Conversation) -> None:
    def delete(group: str, topic: str, *partitions: int) -> Request:
        topics = [{"name": topic, "partitions": [{"partitionIndex": index} for index in partitions]}]
        return Request("OffsetDelete", {"groupId": group, "topics": topics})

    await_coordinator(broker, "forget", "forget-missing", "forget-other", "")
    member = Member(broker, "forget", "member")
    for topic in ("followed", "dropped", "doomed"):
        given_topic(broker, topic, 2)
        broker.ask(member.commit(topic, _at(1), _at(2, 1)))
    broker.step("plain", delete("forget", "dropped", 0))
    broker.step("again", delete("forget", "dropped", 0))
    broker.step("unknown partition", delete("forget", "dropped", 7))
    broker.step("unknown topic", delete("forget", "dropped-missing", 0))
    broker.step("unknown group", delete("forget-missing", "dropped", 0))
    broker.step("empty group name", delete("", "dropped", 0))
    broker.step("one is gone", _committed("forget"))

    subscription = struct.pack(">hih8si", 0, 1, 8, b"followed", 0)
    member.settle_alone(protocolType="consumer", protocols=[{"name": "range", "metadata": subscription}])
    broker.step("a topic that a member reads", delete("forget", "followed", 0))
    broker.step("a topic that no member reads", delete("forget", "dropped", 1))
    Member(broker, "forget-other", "other").settle_alone()
    broker.step("a busy group of another type", delete("forget-other", "dropped", 0))

    broker.ask(delete_topics("doomed"))
    broker.settled("of a deleted topic", _committed("forget"), lambda response: "doomed" not in str(response))


SCRIPTS = [committing, committing_as_a_member, deleting_offsets]
