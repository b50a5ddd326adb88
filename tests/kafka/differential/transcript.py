"""Runs a script against a broker, and compares the outcome with another's."""

import json
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from differential import schema
from differential.conversation import Conversation
from differential.masking import mask
from differential.relay import Relay

Script = Callable[[Conversation], None]


@dataclass(frozen=True)
class Difference:
    step: str
    field: str
    expected: object
    found: object


class Transcript:
    def __init__(self, script: Script, relay: Relay, port: int) -> None:
        conversation = Conversation(relay, port)
        self.failure: str | None = None
        try:
            script(conversation)
        except (LookupError, TimeoutError, RuntimeError):
            # The steps so far probably show why the script could not go on.
            self.failure = traceback.format_exc(limit=-3)
        finally:
            conversation.close()
        self.steps = conversation.steps
        self._aliases = conversation.aliases

    def lines(self) -> Iterator[str]:
        """Each step's name, request and response, with tabs between. A request shows only the fields that were set."""
        for name, step in self.steps.items():
            request = schema.trim(step.request.api, step.request.chosen_version, step.request.body)
            shown = [mask(message, self._aliases, keep_text=True) for message in (request, step.response)]
            yield "\t".join([name, *map(compact, shown)])

    def differences(self, other: "Transcript") -> Iterator[Difference]:
        for name, step in self.steps.items():
            if name in other.steps:
                expected, found = mask(step.response, self._aliases), mask(other.steps[name].response, other._aliases)
                yield from _compare(name, "", expected, found)


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _compare(step: str, field: str, expected: object, found: object) -> Iterator[Difference]:
    if isinstance(expected, dict) and isinstance(found, dict) and ("outcome" in expected) == ("outcome" in found):
        for name in expected | found:
            yield from _compare(step, f"{field}.{name}", expected.get(name, "<absent>"), found.get(name, "<absent>"))
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for index, (one, other) in enumerate(zip(expected, found, strict=True)):
            yield from _compare(step, f"{field}.{index}", one, other)
    elif expected != found:
        yield Difference(step, field.removeprefix("."), expected, found)
