"""Hides what two correct brokers need not agree on."""

import base64
import json
from typing import Any

from differential import batches
from differential.schema import NO_ID, Json

# Free text, which may be missing too.
TEXT = {"errorMessage", "batchIndexErrorMessage", "documentation"}
# What the broker offers, which has a test of its own, and Kafka's internal feature levels.
_OFFERS = {"apiKeys", "supportedFeatures", "finalizedFeatures", "finalizedFeaturesEpoch", "zkMigrationReady"}
# Made up by the broker. Only whether there is one can be compared, unless the script has given it a name.
_IDS = {"topicId", "memberId", "leader", "producerId"}
_LOCAL = {"clusterId", "port", "logDir", "totalBytes", "usableBytes", "transactionStartTimeMs", "lastTimestamp"}
_ABSENT = [None, "", -1, NO_ID]
_BYTES = {"assignment", "memberMetadata", "memberAssignment"}
# Settings that both brokers have, with the same default. Each has others.
_SHARED_SETTINGS = {
    *["cleanup.policy", "flush.messages", "flush.ms", "index.interval.bytes", "max.message.bytes"],
    *["min.insync.replicas", "retention.bytes", "retention.ms", "segment.bytes", "segment.ms"],
    *["unclean.leader.election.enable", "log.retention.bytes", "message.max.bytes", "num.partitions"],
    *["consumer.heartbeat.interval.ms", "consumer.session.timeout.ms"],
}
_NAMES = [
    "name",
    "topic",
    "topicId",
    "groupId",
    "key",
    "resourceType",
    "resourceName",
    "memberId",
    "transactionalId",
    "producerId",
]
_NUMBERS = ["partitionIndex", "partition", "partitionId", "index"]


def mask(message: Json, aliases: dict[object, str], *, keep_text: bool = False) -> Json:
    """Also sorts lists, whose order Kafka mostly takes from a hash table."""

    def masked(name: str, value: Any) -> object:
        if isinstance(value, dict):
            return mask(value, aliases, keep_text=keep_text)
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            if name == "configs" and all("configSource" in item for item in value):
                value = [item for item in value if item["name"] in _SHARED_SETTINGS]
            items = [mask(item, aliases, keep_text=keep_text) for item in value]
            return items if name == "synonyms" else sorted(items, key=_identity)
        if name == "records" and value is not None:
            return batches.describe(value if isinstance(value, bytes) else base64.b64decode(value))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if value is not None and (name in _BYTES or (name == "metadata" and "memberId" in message)):
            return base64.b64decode(value).decode(errors="replace")
        if name in _IDS and value not in _ABSENT:
            return aliases.get(value, f"<{name}>")
        if name == "sessionId":
            return value != 0
        if name == "partitions" and isinstance(value, list):
            return sorted(value)
        if name in _LOCAL and value not in _ABSENT:
            return f"<{name}>"
        return value

    hidden = _OFFERS if keep_text else _OFFERS | TEXT
    return {name: masked(name, value) for name, value in message.items() if name not in hidden}


def _identity(item: Json) -> tuple[list[str], list[int], str]:
    names = [str(item.get(name)) for name in _NAMES]
    return names, [item.get(name, 0) for name in _NUMBERS], json.dumps(item, sort_keys=True)
