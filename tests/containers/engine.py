"""What a container engine does for the image, made from namespaces: a bridge, names, published ports and volumes."""

import itertools
import json
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NETWORK = "172.30.0"
# Runs as the first process of a container, with the host name, the volume, two paths inside, and the command.
PREPARE = """set -e
hostname "$1"
mount -t tmpfs none /var/lib
mkdir -p "$3"
mount --bind "$2" "$3"
cd "$4"
shift 4
exec "$@"
"""


def system(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout


def instruction(name: str) -> str:
    """The arguments of the Dockerfile's last instruction of this name."""
    return str(re.findall(rf"^{name} (.*)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[-1])


@dataclass
class Container:
    """One container, which keeps its volume from one start to the next."""

    name: str
    variables: Mapping[str, str]
    # For each port on the host's loopback, the container's port.
    ports: Mapping[int, int] = field(default_factory=dict)
    aliases: Sequence[str] = ()
    arguments: Sequence[str] | None = None
    address: str = ""
    process: subprocess.Popen[bytes] | None = None


class Engine:
    """Runs containers. Each start gets a new address, and the names of a stopped container do not resolve."""

    def __init__(self, directory: Path) -> None:
        if "ABREAST_IN_NAMESPACES" not in os.environ:
            raise RuntimeError("run this through tests/containers/run")
        self.directory = directory
        self.running: dict[str, Container] = {}
        self.numbers = itertools.count(2)
        (directory / "abreast").symlink_to(os.environ["ABREAST"])
        (directory / "hosts").touch()
        # With no name server, no lookup leaves the namespace.
        (directory / "nsswitch.conf").write_text("hosts: files\n")
        for name in ["hosts", "nsswitch.conf"]:
            system("mount", "--bind", directory / name, f"/etc/{name}")
        system("mount", "-t", "tmpfs", "none", "/run")
        for line in ["link set lo up", "link add bridge0 up type bridge", f"address add {NETWORK}.1/24 dev bridge0"]:
            system("ip", *line.split())
        Path("/proc/sys/net/ipv4/conf/bridge0/route_localnet").write_text("1")
        self.publish()

    def publish(self) -> None:
        """Makes the names and the published ports lead to the containers that run now."""
        containers = self.running.values()
        names = [f"{each.address} {each.name} {' '.join(each.aliases)}\n" for each in containers]
        with (self.directory / "hosts").open("r+") as hosts:
            # One write of a fixed length, so that no lookup sees an empty file.
            hosts.write("".join(["127.0.0.1 localhost\n", *names]).ljust(4000, "\n"))
        rules = "".join(
            f"ip daddr 127.0.0.1 tcp dport {outer} dnat to {each.address}:{inner}; "
            for each in containers
            for outer, inner in each.ports.items()
        )
        system(
            "nft",
            f"flush ruleset; table ip ports {{ chain leaving {{ type nat hook output priority -100; {rules} }}; "
            "chain routed { type nat hook postrouting priority 100; "
            "ip saddr 127.0.0.1 oifname bridge0 masquerade; }; }",
        )

    def environment(self, container: Container) -> list[str]:
        return [
            "env",
            "-i",
            f"PATH={self.directory}",
            *(f"{name}={value}" for name, value in container.variables.items()),
        ]

    def volume(self, container: Container) -> Path:
        return self.directory / f"{container.name}.volume"

    def log(self, container: Container) -> str:
        return (self.directory / f"{container.name}.log").read_text()

    def start(self, container: Container) -> None:
        number = next(self.numbers)
        container.address, namespace = f"{NETWORK}.{number}", f"container{number}"
        for line in [
            f"netns add {namespace}",
            f"link add veth{number} up master bridge0 type veth peer name eth0 netns {namespace}",
            f"-n {namespace} address add {container.address}/24 dev eth0",
            f"-n {namespace} link set eth0 up",
            f"-n {namespace} link set lo up",
        ]:
            system("ip", *line.split())
        self.running[container.name] = container
        self.publish()
        self.volume(container).mkdir(exist_ok=True)
        isolate = [
            "nsenter",
            f"--net=/run/netns/{namespace}",
            "unshare",
            "--uts",
            "--pid",
            "--kill-child",
            "--mount-proc",
        ]
        prepare = [
            "sh",
            "-c",
            PREPARE,
            "-",
            container.name,
            str(self.volume(container)),
            *map(instruction, ["VOLUME", "WORKDIR"]),
        ]
        command = [*json.loads(instruction("ENTRYPOINT")), *(container.arguments or json.loads(instruction("CMD")))]
        with (self.directory / f"{container.name}.log").open("a") as log:
            container.process = subprocess.Popen(
                [*isolate, *prepare, *self.environment(container), *command], stderr=log
            )

    def first_process(self, container: Container) -> int:
        pid = container.process and container.process.pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def execute(self, container: Container, *command: str) -> str:
        """Runs a command in the container, with its variables."""
        target = str(self.first_process(container))
        return system(
            "nsenter", "-t", target, "--mount", "--net", "--uts", "--wd", *self.environment(container), *command
        )

    def stop(self, container: Container, how: signal.Signals = signal.SIGTERM) -> int | None:
        """Returns the exit code. The container's address then leads nowhere."""
        process = container.process
        if process and process.poll() is None:
            os.kill(self.first_process(container), how)
        code = process.wait(60) if process else None
        number = container.address.rpartition(".")[2]
        system("ip", "link", "delete", f"veth{number}")
        system("ip", "netns", "delete", f"container{number}")
        del self.running[container.name]
        self.publish()
        return code

    def close(self) -> None:
        for container in list(self.running.values()):
            self.stop(container, signal.SIGKILL)
        system("ip", "link", "delete", "bridge0")
        system("umount", "/etc/hosts", "/etc/nsswitch.conf")
