"""What a script uses to talk to one broker, and the record of what was said."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from differential import schema
from differential.relay import Relay
from differential.schema import SERVED, Json

Condition = Callable[[Json], object]

_PATIENCE = 20.0


@dataclass(frozen=True)
class Request:
    """`body` may have the fields of any version. The version is the highest that is served, unless `at` sets it."""

    api: str
    body: Json = field(default_factory=dict)
    version: int | None = None

    def at(self, version: int) -> "Request":
        return Request(self.api, self.body, version)

    @property
    def chosen_version(self) -> int:
        return SERVED[self.api][1] if self.version is None else self.version


@dataclass
class Step:
    request: Request
    response: Json


class Conversation:
    def __init__(self, relay: Relay, port: int) -> None:
        self.steps: dict[str, Step] = {}
        self.aliases: dict[object, str] = {}
        self._relay = relay
        self._port = port
        self._connections: set[str] = set()

    def step(self, name: str, request: Request, *, on: str = "main", claimed: int | None = None) -> Json:
        """Sends a request and records the response. `claimed` is a version to put in the header instead."""
        self.send(request, on=on, claimed=claimed)
        return self.receive(name, request, on=on)

    def settled(self, name: str, request: Request, condition: Condition) -> Json:
        """For effects that show a little after they are acknowledged: records the first response that has them."""
        return self.record(name, request, self._poll(request, condition))

    def wait(self, request: Request, condition: Condition) -> Json:
        """Waits for a state that later steps need, and records nothing."""
        response = self._poll(request, condition)
        if not condition(response):
            raise TimeoutError(f"{request} is still answered with {response}")
        return response

    def ask(self, request: Request) -> Json:
        """Records nothing."""
        self.send(request)
        return self._response("main")

    def send(self, request: Request, *, on: str = "main", claimed: int | None = None, silent: bool = False) -> None:
        api, version = request.api, request.chosen_version
        body = schema.complete(api, version, request.body)
        self._connections.add(on)
        self._relay.ask(
            "send", on, port=self._port, key=schema.api_key(api), version=version, body=body, claimed=claimed,
            silent=silent,
        )  # fmt: skip

    def receive(self, name: str, request: Request, *, on: str = "main") -> Json:
        return self.record(name, request, self._response(on))

    def record(self, name: str, request: Request, response: Json) -> Json:
        label = f"{request.api} v{request.chosen_version}: {name}"
        if label in self.steps:
            raise ValueError(f"two steps are called {label!r}")
        self.steps[label] = Step(request, response)
        return response

    def alias(self, value: object, name: str) -> None:
        """Names an id that the broker made up, so that it can be compared wherever it appears."""
        self.aliases[value] = f"<{name}>"

    def close(self) -> None:
        for connection in self._connections:
            self._relay.ask("close", connection)

    def _response(self, connection: str) -> Json:
        answer = self._relay.ask("receive", connection)
        return dict(answer.get("response", answer))

    def _poll(self, request: Request, condition: Condition) -> Json:
        deadline = time.monotonic() + _PATIENCE
        while not condition(response := self.ask(request)) and time.monotonic() < deadline:
            time.sleep(0.02)
        return response
