"""What operators' tools and consoles ask: the quorum, features, loggers and the resources that have settings."""

from differential.conversation import Conversation, Request
from differential.requests import TIMEOUT, given_topic, only
from differential.schema import versions

TOPIC, BROKER, LOGGER, CLIENT_METRICS = 2, 4, 8, 16
SET, DELETE, APPEND = range(3)


def quorum(broker: Conversation) -> None:
    def describe(topic: str, partition: int = 0) -> Request:
        topics = [{"topicName": topic, "partitions": [{"partitionIndex": partition}]}]
        return Request("DescribeQuorum", {"topics": topics})

    for version in versions("DescribeQuorum"):
        request = describe("__cluster_metadata").at(version)
        response = broker.ask(request)
        (partition,) = response["topics"][0]["partitions"]
        (voter,) = partition["currentVoters"]
        # The offsets and times are each broker's own, so only what they have to do with each other is compared.
        voter["logEndOffset"] = voter["logEndOffset"] >= partition.pop("highWatermark") > 0
        for name in voter.keys() & {"lastFetchTimestamp", "lastCaughtUpTimestamp"}:
            voter[name] = voter[name] > 0
        partition["leaderEpoch"] = partition["leaderEpoch"] > 0
        broker.record("plain", request, response)
    broker.step("another topic", describe("orders"))
    broker.step("another partition", describe("__cluster_metadata", 1))
    broker.step("an unknown node", Request("UnregisterBroker", {"brokerId": 9}))


def features(broker: Conversation) -> None:
    def update(name: str, level: int, **fields: object) -> Request:
        updates = [{"feature": name, "maxVersionLevel": level, "upgradeType": 1}]
        return Request("UpdateFeatures", {"featureUpdates": updates, "timeoutMs": TIMEOUT, **fields})

    for version in versions("UpdateFeatures"):
        broker.step("no change", update("transaction.version", 2).at(version))
        broker.step("too high", update("transaction.version", 99).at(version))
    broker.step("lower", update("group.version", 0))
    broker.step("unknown feature", update("no.such.version", 1))
    broker.step("validate only", update("group.version", 1, validateOnly=True))


def loggers(broker: Conversation) -> None:
    def change(logger: str, operation: int, value: str | None, node: str = "1") -> Request:
        configs = [{"name": logger, "configOperation": operation, "value": value}]
        resources = [{"resourceType": LOGGER, "resourceName": node, "configs": configs}]
        return Request("IncrementalAlterConfigs", {"resources": resources})

    broker.step("unknown logger", change("no.such.logger", SET, "INFO"))
    broker.step("unknown level", change("root", SET, "LOUD"))
    broker.step("delete the root's level", change("root", DELETE, None))
    broker.step("append", change("root", APPEND, "INFO"))
    broker.step("another node", change("root", SET, "INFO", node="9"))
    resources = [{"resourceType": LOGGER, "resourceName": "9", "configurationKeys": None}]
    broker.step("another node", Request("DescribeConfigs", {"resources": resources}))


def config_resources(broker: Conversation) -> None:
    def listing(*types: int) -> Request:
        return Request("ListConfigResources", {"resourceTypes": list(types)})

    given_topic(broker, "1-with-settings")
    broker.step("clients' metrics", listing().at(0))
    broker.step("nodes", listing(BROKER, LOGGER, CLIENT_METRICS))
    broker.step("unknown type", listing(BROKER, 99))
    for name, request in {"topics": listing(TOPIC), "everything": listing()}.items():
        broker.record(name, request, only(broker.ask(request), "configResources", "resourceName", "1"))


SCRIPTS = [quorum, features, loggers, config_resources]
