"""Where Abreast differs from Kafka on purpose. docs/kafka-compatibility.md gives the reasons."""

from fnmatch import fnmatchcase
from typing import NamedTuple
from unittest.mock import ANY

from differential.schema import NO_ID
from differential.transcript import Difference


class Deliberate(NamedTuple):
    """`step` and the fields are as a failure shows them, and may have `*` in them. The values are Abreast's."""

    script: str
    step: str
    fields: dict[str, object]

    def covers(self, difference: Difference) -> bool:
        is_listed = (fnmatchcase(difference.field, f) and difference.found == v for f, v in self.fields.items())
        return fnmatchcase(difference.step, self.step) and any(is_listed)


# These are refused before they reach a replica.
MALFORMED_BATCHES = [
    "*count*",
    "no records in the batch",
    "record cut short",
    "base offset 5",
    "unknown codec",
    "not *",
    "control batch",
    "producer without a sequence",
]
# The scripts in which a transaction's batch fails its verification.
UNVERIFIED_BATCHES = ["starting_a_producer", "first_transaction_protocol", "second_transaction_protocol"]

# An entry that covers no difference is a failure too.
DELIBERATE = [
    # Topics
    Deliberate("auto_creation", "*: first mention", {"*.errorCode": 0, "*.partitions": [ANY], "*.topicId": ANY}),
    Deliberate("creating", "*: validate only", {"*.topicId": NO_ID}),
    Deliberate("creating_wrongly", "*: name that collides in metrics", {"*.errorCode": 0, "topics.0.[cnrt]*": ANY}),
    Deliberate("creating_wrongly", "*: min.insync.replicas above *", {"*.errorCode": 40, "topics.0.[cnrt]*": ANY}),
    # Settings
    Deliberate("describing_settings", "*: synonyms", {"*.configs.1.synonyms": [ANY, ANY]}),
    Deliberate("describing_settings", "*: a node", {"*.configs.1.readOnly": False}),
    # A precise error where Kafka has none
    Deliberate("changing_settings", "*: unknown operation", {"*.errorCode": 42}),
    Deliberate("producing_wrongly", "*: unknown codec", {"*.errorCode": 87}),
    Deliberate("producing_wrongly", "*: not *", {"*.errorCode": 87}),
    # Batches
    Deliberate("producing_oddities", "*: offsets out of order", {"*.errorCode": 87, "*.baseOffset": -1}),
    Deliberate("idempotence", "*: duplicate six batches back", {"*.errorCode": 0, "*.baseOffset": 2}),
    Deliberate("idempotence", "*", {"*.logAppendTimeMs": -1}),
    Deliberate("first_transaction_protocol", "*: repeated *", {"*.logAppendTimeMs": -1}),
    # What comes with an error
    *[Deliberate("producing_wrongly", f"*: {step}", {"*.logStartOffset": -1}) for step in MALFORMED_BATCHES],
    Deliberate("producing_oddities", "*: offsets out of order", {"*.logStartOffset": -1}),
    *[Deliberate(script, "Produce *", {"*.logStartOffset": 0}) for script in UNVERIFIED_BATCHES],
    Deliberate("fetching", "*: unknown *", {"*.abortedTransactions": None}),
    Deliberate("fetch_sessions", "*: adds an unknown partition", {"*.abortedTransactions": None}),
    Deliberate("deleting", "*: by the old id", {"*.abortedTransactions": None}),
    Deliberate("topic_metadata", "*: by id too early", {"brokers": [ANY], "clusterId": ANY, "controllerId": 1}),
    Deliberate("changing_settings", "*: a topic twice", {"responses": [ANY]}),
    Deliberate("listing_offsets", "*: a partition twice", {"topics.0.partitions": [ANY, ANY]}),
    # Groups
    Deliberate("rebalancing", "DescribeGroups *: while joining", {"*.memberAssignment": ""}),
]
