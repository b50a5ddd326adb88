"""Child processes whose output is kept."""

import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar

from harness.waiting import PATIENCE, wait_for

T = TypeVar("T")
Command = Sequence[str | int | Path]


class Process:
    """`lines` and `errors` grow as the process writes to standard output and standard error."""

    def __init__(self, name: str, command: Command) -> None:
        self.name = name
        self.lines: list[str] = []
        self.errors: list[str] = []
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(
            [str(word) for word in command], stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8", errors="replace"
        )
        assert self._child.stdin
        self._input = self._child.stdin
        self._readers = [
            threading.Thread(target=_collect, args=pair, daemon=True)
            for pair in [(self._child.stdout, self.lines), (self._child.stderr, self.errors)]
        ]
        for reader in self._readers:
            reader.start()

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def write(self, lines: Iterable[str]) -> None:
        self._input.writelines(f"{line}\n" for line in lines)
        self._input.flush()

    def wait_for(self, what: str, probe: Callable[[], T | None]) -> T:
        """Fails at once if the process ends first."""

        def checked() -> T | None:
            if self.running:
                return probe()
            status = self.finish()
            found = probe()
            assert found, f"{self.name} ended with status {status} before {what}\n{self.tail()}"
            return found

        return wait_for(what, checked)

    def finish(self) -> int:
        """Ends the input and waits for the exit status."""
        with suppress(BrokenPipeError):
            self._input.close()
        status = self._child.wait(PATIENCE)
        for reader in self._readers:
            reader.join(PATIENCE)
        return status

    def succeed(self) -> list[str]:
        status = self.finish()
        assert status == 0, f"{self.name} ended with status {status}\n{self.tail()}"
        return self.lines

    def send(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        self.send(how)
        return self.finish()

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def tail(self, count: int = 30) -> str:
        return "\n".join(line[:300] for line in self.lines[-5:] + self.errors[-count:])


def _collect(stream: IO[str], lines: list[str]) -> None:
    with stream:
        for line in stream:
            lines.append(line.removesuffix("\n"))


class Processes:
    """Starts processes, and kills those that are left."""

    def __init__(self) -> None:
        self._started: list[Process] = []

    def start(self, name: str, command: Command) -> Process:
        self._started.append(Process(name, command))
        return self._started[-1]

    def report(self) -> str:
        return "\n".join(f"--- {process.name}\n{process.tail()}" for process in self._started[-12:])

    def close(self) -> None:
        for process in self._started:
            process.kill()
