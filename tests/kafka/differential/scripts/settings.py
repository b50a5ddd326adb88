"""Describing and changing the settings of topics and of the cluster."""

from differential.batches import CODECS, batch, record
from differential.conversation import Condition, Conversation, Request
from differential.requests import (
    Settings,
    configs,
    create_topics,
    error_codes,
    fetch,
    given_topic,
    new_topic,
    position,
    produce,
)
from differential.schema import Json, versions

TOPIC, BROKER = 2, 4
SET, DELETE, APPEND, SUBTRACT = range(4)

Change = tuple[str, int, str | None]


def _resource(name: str, kind: int = TOPIC) -> Json:
    return {"resourceType": kind, "resourceName": name}


def _describe(resource: Json, *keys: str, **fields: object) -> Request:
    return Request("DescribeConfigs", {"resources": [{**resource, "configurationKeys": list(keys) or None}], **fields})


def _replace(resource: Json, settings: Settings, **fields: object) -> Request:
    return Request("AlterConfigs", {"resources": [{**resource, "configs": configs(settings)}], **fields})


def _change(resource: Json, *changes: Change, **fields: object) -> Request:
    listed = [{"name": name, "configOperation": operation, "value": value} for name, operation, value in changes]
    return Request("IncrementalAlterConfigs", {"resources": [{**resource, "configs": listed}], **fields})


def _twice(request: Request) -> Request:
    return Request(request.api, {**request.body, "resources": request.body["resources"] * 2})


def _shows(name: str, value: str | None) -> Condition:
    return lambda response: {c["name"]: c["value"] for c in response["results"][0]["configs"]}.get(name) == value


def describing_settings(broker: Conversation) -> None:
    topic = _resource("described")
    given_topic(broker, "described", 1, {"retention.ms": "3600000"})
    for version in versions("DescribeConfigs"):
        broker.step("two keys", _describe(topic, "retention.ms", "max.message.bytes").at(version))
        broker.step("unknown topic", _describe(_resource("described-missing")).at(version))
    broker.step("all keys", _describe(topic))
    broker.step("synonyms", _describe(topic, "retention.ms", "max.message.bytes", includeSynonyms=True))
    broker.step("documentation", _describe(topic, "retention.ms", includeDocumentation=True))
    broker.step("unknown key", _describe(topic, "no.such.setting"))
    broker.step("bad name", _describe(_resource("described bad!")))
    broker.step("a node", _describe(_resource("1", BROKER), "num.partitions", "message.max.bytes"))
    broker.step("another node", _describe(_resource("9", BROKER), "num.partitions"))
    broker.step("a node that is not a number", _describe(_resource("one", BROKER), "num.partitions"))
    broker.step("the cluster", _describe(_resource("", BROKER)))
    broker.step("unknown kind of resource", _describe(_resource("described", 99)))
    broker.step("no resources", Request("DescribeConfigs"))


def replacing_settings(broker: Conversation) -> None:
    topic = _resource("replaced")
    described = _describe(topic, "retention.ms", "retention.bytes")
    given_topic(broker, "replaced", 1, {"retention.bytes": "5000000"})
    for version in versions("AlterConfigs"):
        value = str(3600000 + version)
        broker.step("plain", _replace(topic, {"retention.ms": value}).at(version))
        broker.settled(f"replaced by v{version}", described, _shows("retention.ms", value))
    broker.step("validate only", _replace(topic, {"retention.ms": "1"}, validateOnly=True))
    broker.step("unknown setting", _replace(topic, {"no.such.setting": "1"}))
    broker.step("bad value", _replace(topic, {"retention.ms": "soon"}))
    broker.step("null value", _replace(topic, {"retention.ms": None}))
    broker.step("unknown topic", _replace(_resource("replaced-missing"), {"retention.ms": "1"}))
    broker.step("unknown kind of resource", _replace(_resource("replaced", 99), {"retention.ms": "1"}))
    broker.step("unchanged", described)
    broker.step("with nothing", _replace(topic, {}))
    broker.settled("back at the defaults", described, _shows("retention.ms", "604800000"))


def changing_settings(broker: Conversation) -> None:
    topic = _resource("changed")
    described = _describe(topic, "retention.ms", "retention.bytes", "cleanup.policy")
    given_topic(broker, "changed", 1, {"retention.bytes": "5000000"})
    for version in versions("IncrementalAlterConfigs"):
        value = str(3600000 + version)
        broker.step("set", _change(topic, ("retention.ms", SET, value)).at(version))
        broker.settled(f"set by v{version}", described, _shows("retention.ms", value))
    wrong: dict[str, list[Change]] = {
        "unknown setting": [("no.such.setting", SET, "1")],
        "bad value": [("retention.ms", SET, "soon")],
        "out of range": [("min.insync.replicas", SET, "0")],
        "null value": [("retention.ms", SET, None)],
        "a setting twice": [("retention.ms", SET, "1"), ("retention.ms", SET, "2")],
        "one good, one bad": [("retention.ms", SET, "1"), ("retention.bytes", SET, "many")],
        "append to a number": [("retention.ms", APPEND, "1")],
        "unknown operation": [("retention.ms", 9, "1")],
        "delete what is not set": [("segment.ms", DELETE, None)],
        "delete an unknown setting": [("no.such.setting", DELETE, None)],
    }
    for name, changes in wrong.items():
        broker.step(name, _change(topic, *changes))
    one: Change = ("retention.ms", SET, "1")
    broker.step("validate only", _change(topic, one, validateOnly=True))
    broker.step("validate only, bad value", _change(topic, ("retention.ms", SET, "soon"), validateOnly=True))
    broker.step("unknown topic", _change(_resource("changed-missing"), one))
    broker.step("a topic twice", _twice(_change(topic, one)))
    broker.step("unknown kind of resource", _change(_resource("changed", 99), one))
    broker.step("unchanged", described)
    broker.step("delete", _change(topic, ("retention.ms", DELETE, None)))
    broker.settled("deleted", described, _shows("retention.ms", "604800000"))
    broker.step("append", _change(topic, ("cleanup.policy", APPEND, "compact")))
    broker.settled("appended", described, lambda response: not _shows("cleanup.policy", "delete")(response))
    broker.step("subtract", _change(topic, ("cleanup.policy", SUBTRACT, "delete")))
    broker.settled("subtracted", described, _shows("cleanup.policy", "compact"))


def cluster_settings(broker: Conversation) -> None:
    cluster, name, value = _resource("", BROKER), "log.retention.bytes", "9000000000"
    inherited = _describe(_resource("inheriting"), "retention.bytes", includeSynonyms=True)
    given_topic(broker, "inheriting")
    broker.step("set", _change(cluster, (name, SET, value)))
    broker.settled("the cluster's", _describe(cluster), _shows(name, value))
    broker.settled("a node's", _describe(_resource("1", BROKER), name, includeSynonyms=True), _shows(name, value))
    broker.settled("a topic's", inherited, _shows("retention.bytes", value))
    broker.step("bad value", _change(cluster, (name, SET, "many")))
    broker.step("fixed setting", _change(cluster, ("node.id", SET, "5")))
    broker.step("another node", _change(_resource("9", BROKER), (name, SET, value)))
    broker.step("delete", _change(cluster, (name, DELETE, None)))
    broker.settled("the cluster's, deleted", _describe(cluster), _shows(name, None))
    broker.settled("a topic's, deleted", inherited, _shows("retention.bytes", "-1"))


def every_topic_setting(broker: Conversation) -> None:
    """Each setting that a broker describes is given back to it, as a Terraform file does."""
    given_topic(broker, "defaults", 1, {})
    described = broker.ask(_describe(_resource("defaults")))["results"][0]["configs"]
    defaults = {each["name"]: each["value"] or "" for each in described if each["name"] != "replica.stall.time.max.ms"}
    creation = create_topics(new_topic("defaults-again", 1, 1, defaults))
    broker.record("with every default", creation, {"errors": sorted(error_codes(broker.ask(creation))), **defaults})
    for name, value in [("compression.gzip.level", "0"), ("compression.lz4.level", "18"), ("local.retention.ms", "-3")]:
        broker.step(f"{name} out of range", _change(_resource("defaults"), (name, SET, value)))
    broker.step("tiered storage", _change(_resource("defaults"), ("remote.storage.enable", SET, "true")))
    broker.step("no cleanup", _change(_resource("defaults"), ("cleanup.policy", SET, "")))


def settings_on_records(broker: Conversation) -> None:
    topic_id = given_topic(broker, "recoded", 1, {"retention.ms": "-1", "compression.type": "uncompressed"})
    for codec in CODECS:
        broker.step(codec, produce("recoded", batch(2, codec=codec)))
    broker.step("what was stored", fetch("recoded", topic_id, position(0)))

    given_topic(broker, "recent", 1, {"message.timestamp.before.max.ms": "3600000"})
    broker.step("too old", produce("recent", batch(2)))
    broker.step("no timestamp", produce("recent", batch(time=-1)))

    given_topic(broker, "short", 1, {"retention.ms": "-1", "max.decompressed.message.bytes": "100"})
    for codec in ("none", "gzip"):
        for size in (90, 200):
            broker.step(f"{size} bytes, {codec}", produce("short", batch([record(0, bytes(size))], codec=codec)))


SCRIPTS = [
    every_topic_setting,
    settings_on_records,
    describing_settings,
    replacing_settings,
    changing_settings,
    cluster_settings,
]
