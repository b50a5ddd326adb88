"""Idempotent producers and their groups, while leaders and coordinators are killed.

All the clients go through the same failures at once, and are then judged one by one.
"""

import json
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from itertools import pairwise

import pytest

from harness.admin import Admin, place
from harness.clients import CLIENTS, Clients
from harness.process import Processes

MOST_RECORDS = 50_000


class Stream:
    """One client's producer and consumer. Values count up from 0. The topic and the group have the same name."""

    def __init__(self, client, clients, admin):
        self.name = f"failover-{client}"
        admin.create(self.name, 2, {"min.insync.replicas": "2"})
        self.producer = clients.start(client, "produce", self.name, idempotent="true")
        self.member = clients.join(client, self.name, self.name)
        self.sent = 0
        self.trouble = None
        self._enough = threading.Event()
        self._feeder = threading.Thread(target=self._feed, daemon=True)
        self._feeder.start()

    def _feed(self):
        with suppress(BrokenPipeError):
            while self.sent < MOST_RECORDS and not self._enough.wait(0.04):
                numbers = range(self.sent, self.sent + 4)
                self.producer.write(json.dumps({"key": f"key {n % 16}", "value": str(n)}) for n in numbers)
                self.sent += 4

    def await_flow(self):
        """Waits until both partitions deliver records that are not yet written."""

        def flowing():
            assert self.producer.running, "the producer ended"
            return len({each["partition"] for each in self.member.records if int(each["value"]) >= mark}) == 2

        mark = self.sent
        self.attempt(lambda: self.member.process.wait_for("records to flow", flowing))

    def finish(self):
        def everything():
            return len({record["value"] for record in self.member.records}) >= self.sent

        self.stop_feeding()
        self._feeder.join(90)
        self.attempt(self.producer.succeed)
        self.attempt(lambda: self.member.process.wait_for("the last record", everything))
        self.attempt(self.member.process.succeed)

    def stop_feeding(self):
        self._enough.set()

    def attempt(self, action):
        """One client's trouble does not keep the others from being judged."""
        if self.trouble is None:
            try:
                action()
            except (AssertionError, TimeoutError) as error:
                self.trouble = f"{error}\n{self.producer.tail()}\n{self.member.process.tail()}"


def roles(admin, streams):
    """The node in each role."""
    topics = admin.topics()
    held = {(each.name, "coordinator"): admin.coordinator(each.name) for each in streams}
    return held | {(each.name, index): topics[each.name][index].leader for each in streams for index in (0, 1)}


def kill_every_role(cluster, admin, streams):
    spared = set(roles(admin, streams))
    while spared:
        held = {role: node for role, node in roles(admin, streams).items() if role in spared}
        ((victim, _),) = Counter(held.values()).most_common(1)
        # With a follower frozen, the leader dies with writes that are replicated but not acked, which are sent again.
        with cluster.frozen(victim % 3 + 1):
            time.sleep(0.15)
            cluster.kill(victim)
        spared -= {role for role, node in held.items() if node == victim}
        for stream in streams:
            stream.await_flow()
        cluster.revive()
        admin.await_health()


@pytest.fixture(scope="module")
def streams(three_nodes):
    admin = Admin(three_nodes)
    three_nodes.revive()
    admin.await_health()
    with closing(Processes()) as processes:
        streams = {client: Stream(client, Clients(three_nodes.bootstrap, processes), admin) for client in CLIENTS}
        try:
            for stream in streams.values():
                stream.await_flow()
            kill_every_role(three_nodes, admin, streams.values())
        finally:
            for stream in streams.values():
                stream.stop_feeding()
        for stream in streams.values():
            stream.finish()
    return streams


@pytest.mark.parametrize("client", CLIENTS)
def test_nothing_is_lost_repeated_or_reordered(client, streams, admin):
    stream = streams[client]
    if stream.trouble:
        pytest.fail(stream.trouble, pytrace=False)

    log = admin.read(stream.name)
    copies = Counter(int(record["value"]) for record in log)
    assert [(number, copies[number]) for number in range(stream.sent) if copies[number] != 1][:10] == []
    assert len(log) == stream.sent
    ends = []
    for partition in (0, 1):
        stored = [record for record in log if record["partition"] == partition]
        assert [record["offset"] for record in stored] == list(range(len(stored)))
        numbers = [int(record["value"]) for record in stored]
        assert [pair for pair in pairwise(numbers) if pair[0] > pair[1]][:10] == []
        ends.append(len(stored))

    # A group may go back to its last commit, but it skips nothing.
    stored_at = {place(record): record for record in log}
    reached = [0, 0]
    for record in stream.member.records:
        partition, offset = place(record)
        assert offset <= reached[partition]
        assert record == stored_at[partition, offset]
        reached[partition] = max(reached[partition], offset + 1)
    assert reached == ends
    assert admin.committed(stream.name, stream.name) == ends
