"""Versions, metadata and descriptions of the cluster."""

from differential.batches import batch
from differential.conversation import Conversation, Request
from differential.requests import TIMEOUT, UNKNOWN_ID, await_topic, given_topic, metadata, only, produce
from differential.schema import Json, versions

API_VERSIONS = Request("ApiVersions", {"clientSoftwareName": "relay", "clientSoftwareVersion": "1.0"})


def api_versions(broker: Conversation) -> None:
    for version in versions("ApiVersions"):
        broker.step("plain", API_VERSIONS.at(version))
    broker.step("claiming version 99", API_VERSIONS, claimed=99)
    broker.step("after an unknown version", API_VERSIONS)
    broker.step("bad software name", Request("ApiVersions", {**API_VERSIONS.body, "clientSoftwareName": "a b!"}))
    broker.step("claiming version 99", metadata(), claimed=99, on="too new")
    broker.step("claiming version 2", produce("versions", batch()).at(3), claimed=2, on="too old")


def topic_metadata(broker: Conversation) -> None:
    topic_id = given_topic(broker, "meta", 2)
    for version in versions("Metadata"):
        broker.step("one topic", metadata("meta").at(version))
    for name, request in [
        ("all topics", metadata().at(0)),
        ("all topics", metadata(topics=None).at(1)),
        ("all topics", metadata(topics=None)),
    ]:
        broker.record(name, request, only(broker.ask(request), "topics", "name", "meta"))
    for version in (1, 12):
        broker.step("no topics", metadata().at(version))
    for version in (4, 9, 12):
        broker.step("unknown topic", metadata("meta", "meta-missing").at(version))
        broker.step("bad name", metadata("meta bad!").at(version))
    broker.step("empty name", metadata(""))
    broker.step("a topic twice", metadata("meta", "meta"))
    broker.step("by id", metadata(topics=[{"topicId": topic_id, "name": None}]))
    broker.step("by unknown id", metadata(topics=[{"topicId": UNKNOWN_ID, "name": None}]))
    broker.step("by id too early", metadata(topics=[{"topicId": topic_id, "name": None}]).at(10), on="early")
    operations = {"includeTopicAuthorizedOperations": True, "includeClusterAuthorizedOperations": True}
    for version in (8, 12):
        broker.step("authorized operations", metadata("meta", **operations).at(version))


def auto_creation(broker: Conversation) -> None:
    for version in (0, 4, 12):
        name = f"auto-{version}"
        broker.step("first mention", metadata(name, allowAutoTopicCreation=True).at(version))
        await_topic(broker, name)
        broker.step("once created", metadata(name).at(version))
    broker.step("bad name", metadata("auto bad!", allowAutoTopicCreation=True))
    broker.step("a write creates nothing", produce("auto-written", batch()))
    broker.step("after that write", metadata("auto-written"))


def partition_pages(broker: Conversation) -> None:
    def describe(*names: str, **fields: object) -> Request:
        return Request("DescribeTopicPartitions", {"topics": [{"name": name} for name in names], **fields})

    given_topic(broker, "pages-a", 3)
    given_topic(broker, "pages-b", 2)
    broker.step("two topics", describe("pages-b", "pages-a"))
    broker.step("unknown topic", describe("pages-a", "pages-missing"))
    broker.step("a page that ends inside a topic", describe("pages-a", "pages-b", responsePartitionLimit=2))
    broker.step("a page that ends with a topic", describe("pages-a", "pages-b", responsePartitionLimit=3))
    broker.step("the next page", describe("pages-a", "pages-b", cursor={"topicName": "pages-a", "partitionIndex": 2}))


def describe_cluster(broker: Conversation) -> None:
    for version in versions("DescribeCluster"):
        broker.step("plain", Request("DescribeCluster", version=version))
    broker.step("authorized operations", Request("DescribeCluster", {"includeClusterAuthorizedOperations": True}))
    broker.step("controllers", Request("DescribeCluster", {"endpointType": 2}))
    broker.step("unknown endpoint type", Request("DescribeCluster", {"endpointType": 9}))


def log_dirs(broker: Conversation) -> None:
    def describe(topic: str, *partitions: int) -> Request:
        return Request("DescribeLogDirs", {"topics": [{"topic": topic, "partitions": list(partitions)}]})

    given_topic(broker, "dirs", 2)
    broker.ask(produce("dirs", batch(3)))
    for version in versions("DescribeLogDirs"):
        broker.step("two partitions", describe("dirs", 0, 1).at(version))
    broker.step("one partition and an unknown one", describe("dirs", 1, 7))
    broker.step("unknown topic", describe("dirs-missing", 0))
    broker.step("no topics", Request("DescribeLogDirs", {"topics": []}))
    everything = Request("DescribeLogDirs", {"topics": None})
    response = broker.ask(everything)
    results = [only(result, "topics", "name", "dirs") for result in response["results"]]
    broker.record("all topics", everything, {**response, "results": results})


def elections(broker: Conversation) -> None:
    def elect(topic: str, *partitions: int, kind: int = 0) -> Request:
        asked = [{"topic": topic, "partitions": list(partitions)}]
        return Request("ElectLeaders", {"electionType": kind, "topicPartitions": asked, "timeoutMs": TIMEOUT})

    given_topic(broker, "elect", 2)
    for version in versions("ElectLeaders"):
        broker.step("not needed", elect("elect", 0, 1).at(version))
        broker.step("unknown topic", elect("elect-missing", 0).at(version))
    broker.step("unclean and not needed", elect("elect", 0, kind=1))
    broker.step("unknown partition", elect("elect", 0, 7))
    broker.step("unknown kind", elect("elect", 0, kind=9))
    everything = Request("ElectLeaders", {"topicPartitions": None, "timeoutMs": TIMEOUT})
    broker.record("all", everything, only(broker.ask(everything), "replicaElectionResults", "topic", "elect"))


def reassigning(broker: Conversation) -> None:
    def assign(topic: str, partition: int, replicas: list[int] | None) -> Request:
        topics = [{"name": topic, "partitions": [{"partitionIndex": partition, "replicas": replicas}]}]
        return Request("AlterPartitionReassignments", {"topics": topics, "timeoutMs": TIMEOUT})

    given_topic(broker, "move")
    for version in versions("AlterPartitionReassignments"):
        broker.step("to where it is", assign("move", 0, [1]).at(version))
    for name, request in {
        "unknown topic": assign("move-missing", 0, [1]),
        "unknown partition": assign("move", 7, [1]),
        "unknown node": assign("move", 0, [9]),
        "a node twice": assign("move", 0, [1, 1]),
        "no nodes": assign("move", 0, []),
        "nothing to cancel": assign("move", 0, None),
    }.items():
        broker.step(name, request)

    cases: dict[str, list[Json] | None] = {
        "all": None,
        "one topic": [{"name": "move", "partitionIndexes": [0, 7]}],
        "unknown topic": [{"name": "move-missing", "partitionIndexes": [0]}],
    }
    for name, topics in cases.items():
        broker.step(name, Request("ListPartitionReassignments", {"topics": topics}))


SCRIPTS = [
    api_versions,
    topic_metadata,
    auto_creation,
    partition_pages,
    describe_cluster,
    log_dirs,
    elections,
    reassigning,
]
