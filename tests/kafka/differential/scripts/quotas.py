"""Describing and changing client quotas. No quota here applies to the test's own connection."""

from collections.abc import Mapping

from differential.conversation import Conversation, Request
from differential.schema import versions

EXACT, DEFAULT, ANY = range(3)
LARGE = 1e12


def _alter(entity: Mapping[str, str | None], *quotas: tuple[str, float | None], **fields: object) -> Request:
    parts = [{"entityType": kind, "entityName": name} for kind, name in entity.items()]
    ops = [{"key": key, "value": value or 0.0, "remove": value is None} for key, value in quotas]
    return Request("AlterClientQuotas", {"entries": [{"entity": parts, "ops": ops}], **fields})


def _describe(*filters: tuple[str, int, str | None], strict: bool = False) -> Request:
    components = [{"entityType": kind, "matchType": match, "match": name} for kind, match, name in filters]
    return Request("DescribeClientQuotas", {"components": components, "strict": strict})


def client_quotas(broker: Conversation) -> None:
    entities: list[tuple[dict[str, str | None], str]] = [
        ({"user": "quinn"}, "producer_byte_rate"),
        ({"user": "quinn", "client-id": "app"}, "consumer_byte_rate"),
        ({"user": "quinn", "client-id": None}, "request_percentage"),
        ({"user": None, "client-id": "app"}, "producer_byte_rate"),
        ({"client-id": "app"}, "producer_byte_rate"),
        ({"ip": "10.0.0.1"}, "connection_creation_rate"),
    ]
    quinn = {"user": "quinn"}
    for version in versions("AlterClientQuotas"):
        broker.step("plain", _alter(quinn, ("consumer_byte_rate", LARGE)).at(version))
    for entity, key in entities:
        broker.step(f"set for {entity}", _alter(entity, (key, 12.5 if key == "request_percentage" else 2048.0)))
    broker.settled("everything", _describe(), lambda response: len(response["entries"]) == len(entities))
    for name, request in {
        "a user": _describe(("user", EXACT, "quinn")),
        "a user, strict": _describe(("user", EXACT, "quinn"), strict=True),
        "any user": _describe(("user", ANY, None)),
        "the default user": _describe(("user", DEFAULT, None)),
        "a pair": _describe(("user", ANY, None), ("client-id", EXACT, "app"), strict=True),
        "any address": _describe(("ip", ANY, None)),
        "nothing, strict": _describe(strict=True),
        "unknown type": _describe(("planet", ANY, None)),
        "a type twice": _describe(("user", ANY, None), ("user", ANY, None)),
        "exact with no name": _describe(("user", EXACT, None)),
        "any with a name": _describe(("user", ANY, "quinn")),
        "a user and an address": _describe(("user", ANY, None), ("ip", ANY, None)),
        "validate only": _alter(quinn, ("producer_byte_rate", 1.0), validateOnly=True),
        "unknown quota": _alter(quinn, ("no_such_rate", 1.0)),
        "negative": _alter(quinn, ("producer_byte_rate", -1.0)),
        "a fraction of a byte": _alter(quinn, ("producer_byte_rate", 1.5)),
        "a quota twice": _alter(quinn, ("producer_byte_rate", 1.0), ("producer_byte_rate", 2.0)),
        "connections of a user": _alter(quinn, ("connection_creation_rate", 1.0)),
        "bytes of an address": _alter({"ip": "10.0.0.1"}, ("producer_byte_rate", 1.0)),
        "an address with a user": _alter({"ip": "10.0.0.1", "user": "quinn"}, ("connection_creation_rate", 1.0)),
        "unknown entity": _alter({"planet": "mars"}, ("producer_byte_rate", 1.0)),
        "no entity": _alter({}, ("producer_byte_rate", 1.0)),
    }.items():
        broker.step(name, request)
    broker.step("unchanged", _describe())
    entities.append(({"user": "quinn"}, "consumer_byte_rate"))
    for entity, key in entities:
        broker.step(f"remove {key} for {entity}", _alter(entity, (key, None)))
    broker.settled("all removed", _describe(), lambda response: not response["entries"])


SCRIPTS = [client_quotas]
