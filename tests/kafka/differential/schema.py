"""Fits a request to a version, by the message schemas in Kafka's client jar."""

import base64
import functools
import json
import re
import zipfile
from typing import Any

from harness.installed import JARS

Json = dict[str, Any]

NO_ID = "A" * 22

# What Abreast serves. It also advertises Produce from version 0, which older librdkafka needs in order to compress.
SERVED = {
    "ApiVersions": (0, 4),
    "Metadata": (0, 12),
    "Produce": (3, 12),
    "Fetch": (4, 16),
    "ListOffsets": (1, 10),
    "InitProducerId": (0, 5),
    "OffsetForLeaderEpoch": (2, 4),
    "FindCoordinator": (0, 5),
    "JoinGroup": (0, 9),
    "SyncGroup": (0, 5),
    "Heartbeat": (0, 4),
    "LeaveGroup": (0, 5),
    "OffsetCommit": (2, 9),
    "OffsetFetch": (1, 9),
    "DescribeGroups": (0, 5),
    "ListGroups": (0, 5),
    "DeleteGroups": (0, 2),
    "OffsetDelete": (0, 0),
    "ConsumerGroupHeartbeat": (0, 1),
    "ConsumerGroupDescribe": (0, 1),
    "AddPartitionsToTxn": (0, 3),
    "AddOffsetsToTxn": (0, 4),
    "EndTxn": (0, 5),
    "TxnOffsetCommit": (0, 5),
    "WriteTxnMarkers": (1, 1),
    "DescribeProducers": (0, 0),
    "DescribeTransactions": (0, 0),
    "ListTransactions": (0, 2),
    "CreateTopics": (2, 7),
    "DeleteTopics": (1, 6),
    "CreatePartitions": (0, 3),
    "DescribeConfigs": (1, 4),
    "AlterConfigs": (0, 2),
    "IncrementalAlterConfigs": (0, 1),
    "ElectLeaders": (0, 2),
    "DescribeLogDirs": (1, 4),
    "DescribeCluster": (0, 2),
    "DescribeTopicPartitions": (0, 0),
    "DeleteRecords": (0, 2),
    "ListPartitionReassignments": (0, 0),
    "AlterPartitionReassignments": (0, 1),
    "SaslHandshake": (0, 1),
    "SaslAuthenticate": (0, 2),
    "DescribeAcls": (1, 3),
    "CreateAcls": (1, 3),
    "DeleteAcls": (1, 3),
    "DescribeClientQuotas": (0, 1),
    "AlterClientQuotas": (0, 1),
    "DescribeQuorum": (0, 2),
    "UpdateFeatures": (0, 2),
    "UnregisterBroker": (0, 0),
    "ListConfigResources": (0, 1),
    "DescribeUserScramCredentials": (0, 0),
    "AlterUserScramCredentials": (0, 0),
}


def versions(api: str) -> range:
    lowest, highest = SERVED[api]
    return range(lowest, highest + 1)


def api_key(api: str) -> int:
    return int(_schema(api)["apiKey"])


def trim(api: str, version: int, body: Json) -> Json:
    """Drops the fields that this version lacks. A field that no version has is an error."""
    return _fit(_schema(api)["fields"], version, body, complete=False)


def complete(api: str, version: int, body: Json) -> Json:
    """Also adds the defaults, and writes bytes as Kafka's JSON converters expect them."""
    return _fit(_schema(api)["fields"], version, body, complete=True)


@functools.cache
def _schema(api: str) -> Json:
    with zipfile.ZipFile(next(JARS.glob("kafka-clients-*.jar"))) as jar:
        text = jar.read(f"common/message/{api}Request.json").decode()
    return dict(json.loads(re.sub(r"(?m)^\s*//.*$", "", text)))


def _fit(fields: list[Json], version: int, body: Json, *, complete: bool) -> Json:
    named = {field["name"][0].lower() + field["name"][1:]: field for field in fields}
    if unknown := body.keys() - named.keys():
        raise ValueError(f"no such fields: {unknown}")
    fitted = {}
    for name, field in named.items():
        if not _includes(field["versions"], version):
            continue
        if name not in body:
            if complete and "tag" not in field:
                fitted[name] = _default(field)
            continue
        value = body[name]
        if isinstance(value, list) and "fields" in field:
            value = [_fit(field["fields"], version, item, complete=complete) for item in value]
        elif isinstance(value, bytes) and complete:
            value = base64.b64encode(value).decode()
        fitted[name] = value
    return fitted


def _includes(span: str, version: int) -> bool:
    if span.endswith("+"):
        return version >= int(span[:-1])
    lowest, _, highest = span.partition("-")
    return int(lowest) <= version <= int(highest or lowest)


def _default(field: Json) -> object:
    kind, default = field["type"], str(field.get("default", ""))
    if default == "null":
        return None
    if kind.startswith("[]"):
        return []
    if kind.startswith("int"):
        return int(default or "0", 0)
    return {"bool": default.lower() == "true", "uuid": NO_ID}.get(kind, default)
