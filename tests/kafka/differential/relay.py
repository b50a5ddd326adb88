"""The other end of `java/Relay.java`."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from differential.schema import Json
from harness.jvm import java


class Relay:
    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        self._child = child

    @classmethod
    @contextmanager
    def running(cls) -> Iterator["Relay"]:
        with subprocess.Popen(java("Relay"), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            yield cls(child)

    def ask(self, op: str, connection: str, **arguments: object) -> Json:
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write(json.dumps({"op": op, "connection": connection, **arguments}).encode() + b"\n")
        self._child.stdin.flush()
        answer: Json = json.loads(self._child.stdout.readline())
        if "error" in answer:
            raise RuntimeError(f"the relay could not {op}: {answer['error']}")
        return answer
