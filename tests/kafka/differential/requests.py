"""The requests that several scripts make, and the states that they wait for."""

from collections.abc import Iterable, Mapping

from differential.conversation import Conversation, Request
from differential.schema import NO_ID, Json

UNKNOWN_ID = "dW5rbm93bi10b3BpYy1pZA"
TIMEOUT = 15000
LATEST, EARLIEST, MAX_TIMESTAMP = -1, -2, -3

Settings = Mapping[str, str | None]


def configs(settings: Settings) -> list[Json]:
    return [{"name": name, "value": value} for name, value in settings.items()]


def new_topic(name: str, partitions: int = 1, factor: int = 1, settings: Settings | None = None) -> Json:
    return {"name": name, "numPartitions": partitions, "replicationFactor": factor, "configs": configs(settings or {})}


def create_topics(*topics: Json, **fields: object) -> Request:
    return Request("CreateTopics", {"topics": list(topics), "timeoutMs": TIMEOUT, **fields})


def delete_topics(*names: str) -> Request:
    topics = [{"name": name} for name in names]
    return Request("DeleteTopics", {"topics": topics, "topicNames": list(names), "timeoutMs": TIMEOUT})


def metadata(*names: str, **fields: object) -> Request:
    topics = [{"name": name} for name in names]
    return Request("Metadata", {"topics": topics, "allowAutoTopicCreation": False, **fields})


def produce(topic: str, records: bytes | None, partition: int = 0, **fields: object) -> Request:
    topics = [{"name": topic, "partitionData": [{"index": partition, "records": records}]}]
    return Request("Produce", {"acks": -1, "timeoutMs": TIMEOUT, "topicData": topics, **fields})


def position(offset: int, partition: int = 0, **fields: object) -> Json:
    return {"partition": partition, "fetchOffset": offset, "partitionMaxBytes": 1 << 20, **fields}


def fetch(topic: str, topic_id: str, *positions: Json, **fields: object) -> Request:
    topics = [{"topic": topic, "topicId": topic_id, "partitions": list(positions)}]
    return Request("Fetch", {"topics": topics, **fields})


def list_offsets(topic: str, timestamp: int, partitions: Iterable[int] = (0,), epoch: int = -1) -> Request:
    asked = [{"partitionIndex": index, "timestamp": timestamp, "currentLeaderEpoch": epoch} for index in partitions]
    return Request("ListOffsets", {"replicaId": -1, "topics": [{"name": topic, "partitions": asked}]})


def error_codes(value: object) -> set[int]:
    """Every error code anywhere in a response."""
    if isinstance(value, dict):
        own = {value[name] for name in ("errorCode", "partitionErrorCode") if name in value}
        return own | error_codes(list(value.values()))
    return set().union(*map(error_codes, value)) if isinstance(value, list) else set()


def succeeded(response: Json) -> bool:
    return error_codes(response) == {0}


def only(response: Json, field: str, key: str, prefix: str) -> Json:
    """Drops from a listing what other scripts have made."""
    return {**response, field: [item for item in response[field] if item[key].startswith(prefix)]}


def await_topic(broker: Conversation, name: str, partitions: int = 1) -> str:
    """Waits until every partition serves, and returns the topic's id."""
    broker.wait(list_offsets(name, LATEST, range(partitions)), succeeded)
    topic_id = str(broker.wait(metadata(name), succeeded)["topics"][0]["topicId"])
    if topic_id != NO_ID and topic_id not in broker.aliases:
        again = f"<id of {name}>" in broker.aliases.values()
        broker.alias(topic_id, f"{'second ' if again else ''}id of {name}")
    return topic_id


def given_topic(broker: Conversation, name: str, partitions: int = 1, settings: Settings | None = None) -> str:
    """Its records are kept however old their timestamps are, unless `settings` are given."""
    broker.ask(create_topics(new_topic(name, partitions, 1, {"retention.ms": "-1"} if settings is None else settings)))
    return await_topic(broker, name, partitions)
