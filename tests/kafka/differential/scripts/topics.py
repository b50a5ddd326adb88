"""Creating, growing and deleting topics."""

from differential.batches import batch
from differential.conversation import Conversation, Request
from differential.requests import (
    LATEST,
    TIMEOUT,
    UNKNOWN_ID,
    await_topic,
    create_topics,
    delete_topics,
    error_codes,
    fetch,
    given_topic,
    list_offsets,
    metadata,
    new_topic,
    position,
    produce,
)
from differential.schema import Json, versions


def _assigned(name: str, assignment: dict[int, list[int]], partitions: int = -1, factor: int = -1) -> Json:
    replicas = [{"partitionIndex": index, "brokerIds": nodes} for index, nodes in assignment.items()]
    return {**new_topic(name, partitions, factor), "assignments": replicas}


def creating(broker: Conversation) -> None:
    for version in versions("CreateTopics"):
        request = create_topics(new_topic(f"new-{version}", 2, 1, {"retention.ms": "3600000"})).at(version)
        broker.step("plain", request)
        await_topic(broker, f"new-{version}", 2)
        broker.step("exists", request)
    good = {
        "defaults": (new_topic("new-defaults", -1, -1), 1),
        "assigned": (_assigned("new-assigned", {0: [1], 1: [1]}), 2),
        "longest name": (new_topic("n" * 249), 1),
        "compacted": (new_topic("new-compacted", 1, 1, {"cleanup.policy": "compact"}), 1),
        "dotted name": (new_topic("new.dot"), 1),
    }
    for name, (topic, partitions) in good.items():
        broker.step(name, create_topics(topic))
        await_topic(broker, topic["name"], partitions)
        broker.step(name, metadata(topic["name"]))
    for version in (2, 7):
        broker.step("validate only", create_topics(new_topic("new-validated", 3), validateOnly=True).at(version))
    broker.step("validate only, exists", create_topics(new_topic("new-7"), validateOnly=True))
    broker.step("validate only, bad factor", create_topics(new_topic("new-validated", 1, 2), validateOnly=True))
    broker.step("no topics", create_topics())
    broker.step("one good, one bad", create_topics(new_topic("new-good"), new_topic("new-bad", 0)))
    await_topic(broker, "new-good")
    broker.step("only the good one exists", metadata("new-good", "new-bad", "new-validated"))


def creating_wrongly(broker: Conversation) -> None:
    given_topic(broker, "wrong.dot")
    wrong = {
        "factor above the node count": new_topic("wrong", 1, 2),
        "factor 0": new_topic("wrong", 1, 0),
        "factor -2": new_topic("wrong", 1, -2),
        "no partitions": new_topic("wrong", 0),
        "partitions -2": new_topic("wrong", -2),
        "empty name": new_topic(""),
        "name of one dot": new_topic("."),
        "name of two dots": new_topic(".."),
        "name with a space": new_topic("wrong name"),
        "name with a slash": new_topic("wrong/name"),
        "name beyond ASCII": new_topic("wröng"),
        "name too long": new_topic("w" * 250),
        "name that collides in metrics": new_topic("wrong_dot"),
        "unknown setting": new_topic("wrong", 1, 1, {"no.such.setting": "1"}),
        "setting that is not a number": new_topic("wrong", 1, 1, {"retention.ms": "soon"}),
        "setting out of range": new_topic("wrong", 1, 1, {"min.insync.replicas": "0"}),
        "unknown cleanup policy": new_topic("wrong", 1, 1, {"cleanup.policy": "shred"}),
        "null setting": new_topic("wrong", 1, 1, {"retention.ms": None}),
        "assignment and counts": _assigned("wrong", {0: [1]}, 1, 1),
        "assignment to an unknown node": _assigned("wrong", {0: [9]}),
        "assignment to a node twice": _assigned("wrong", {0: [1, 1]}),
        "assignment to no node": _assigned("wrong", {0: []}),
        "assignment with a gap": _assigned("wrong", {0: [1], 2: [1]}),
    }
    for name, topic in wrong.items():
        broker.step(name, create_topics(topic))
    broker.step("factor above the node count", create_topics(new_topic("wrong", 1, 2)).at(2))
    broker.step("a topic twice", create_topics(new_topic("wrong"), new_topic("wrong")))
    broker.step("nothing was created", metadata("wrong"))
    high = new_topic("wrong-isr", 1, 1, {"min.insync.replicas": "2"})
    broker.step("min.insync.replicas above the factor", create_topics(high, validateOnly=True))


def growing(broker: Conversation) -> None:
    def to(count: int, assignment: list[list[int]] | None = None, name: str = "grow") -> Json:
        replicas = None if assignment is None else [{"brokerIds": nodes} for nodes in assignment]
        return {"name": name, "count": count, "assignments": replicas}

    def grow(*topics: Json, **fields: object) -> Request:
        return Request("CreatePartitions", {"topics": list(topics), "timeoutMs": TIMEOUT, **fields})

    given_topic(broker, "grow")
    for version in versions("CreatePartitions"):
        broker.step("one more", grow(to(version + 2)).at(version))
        await_topic(broker, "grow", version + 2)
        broker.step("as many as there are", grow(to(version + 2)).at(version))
    broker.step("fewer", grow(to(1)))
    broker.step("negative", grow(to(-1)))
    broker.step("unknown topic", grow(to(2, name="grow-missing")))
    broker.step("a topic twice", grow(to(8), to(9)))
    broker.step("validate only", grow(to(9), validateOnly=True))
    broker.step("validate only, fewer", grow(to(1), validateOnly=True))
    broker.step("too few assignments", grow(to(7, [[1]])))
    broker.step("assignment to an unknown node", grow(to(6, [[9]])))
    broker.step("assignment to a node twice", grow(to(6, [[1, 1]])))
    broker.step("assigned", grow(to(6, [[1]])))
    await_topic(broker, "grow", 6)
    broker.step("grown", metadata("grow"))


def deleting(broker: Conversation) -> None:
    def delete(*topics: Json) -> Request:
        return Request("DeleteTopics", {"topics": list(topics), "timeoutMs": TIMEOUT})

    for version in versions("DeleteTopics"):
        given_topic(broker, f"gone-{version}")
        broker.step("plain", delete_topics(f"gone-{version}").at(version))
        broker.step("unknown topic", delete_topics("gone-missing").at(version))
    topic_id = given_topic(broker, "gone")
    broker.ask(produce("gone", batch(3)))
    for version in (1, 6):
        broker.step("a topic twice", delete_topics("gone", "gone").at(version))
    broker.step("bad name", delete_topics("gone bad!"))
    broker.step("no topics", delete_topics())
    broker.step("unknown id", delete({"topicId": UNKNOWN_ID}))
    broker.step("name and id", delete({"name": "gone", "topicId": topic_id}))
    broker.step("neither name nor id", delete({}))
    broker.step("an id twice", delete({"topicId": topic_id}, {"topicId": topic_id}))
    broker.step("by id", delete({"topicId": topic_id}))
    broker.settled("deleted", metadata("gone"), lambda response: error_codes(response) == {3})
    broker.settled("deleted", produce("gone", batch()), lambda response: error_codes(response) == {3})

    given_topic(broker, "gone")
    broker.step("created again", metadata("gone"))
    broker.step("created again", list_offsets("gone", LATEST))
    broker.step("by the old id", fetch("gone", topic_id, position(0)))


SCRIPTS = [creating, creating_wrongly, growing, deleting]
