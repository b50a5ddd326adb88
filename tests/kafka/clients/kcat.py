"""kcat, behind the command line that README.md describes. It writes only keys and values, and reports only records."""

import ctypes
import json
import signal
import subprocess
import sys
import threading

OPTIONS = {"compression": "compression.codec", "idempotent": "enable.idempotence", "group": "group.id"}
PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def produce(command: list[str], topic: str) -> int:
    command = [*command, "-P", "-t", topic, "-K", "\t"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, preexec_fn=die_with_parent) as kcat:
        assert kcat.stdin
        for record in map(json.loads, sys.stdin):
            kcat.stdin.write(f"{record['key']}\t{record['value']}\n".encode())
    return kcat.returncode


def consume(command: list[str], topic: str, group: str) -> int:
    command = [*command, "-J", "-u", "-X", "auto.offset.reset=earliest", "-G", group, topic]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=die_with_parent) as kcat:

        def stop_at_end_of_input() -> None:
            sys.stdin.read()
            kcat.terminate()

        threading.Thread(target=stop_at_end_of_input, daemon=True).start()
        assert kcat.stdout
        for message in map(json.loads, kcat.stdout):
            flat = message.get("headers", [])
            headers = [{"name": name, "value": value} for name, value in zip(flat[::2], flat[1::2], strict=True)]
            record = {name: message[name] for name in ("partition", "offset", "key")}
            record |= {"timestamp": message["ts"], "value": message["payload"], "headers": headers}
            print(json.dumps(record), flush=True)
    return kcat.returncode


def main(mode: str, bootstrap: str, topic: str, *options: str) -> int:
    settings = {OPTIONS.get(name, name): value for name, _, value in (option.partition("=") for option in options)}
    # Without -E it ends once every broker has been down, even if never together.
    command = ["kcat", "-E", "-b", bootstrap, *(f"-X{name}={value}" for name, value in settings.items())]
    return produce(command, topic) if mode == "produce" else consume(command, topic, settings["group.id"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
