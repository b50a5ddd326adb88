"""Each client, on a cluster that is well."""

import pytest

from harness.admin import place
from harness.clients import CLIENTS, SIMPLE_CLIENTS


def numbered(numbers):
    return [{"key": f"key {number}", "value": f"value {number}"} for number in numbers]


def contents(records):
    return sorted((record["key"], record["value"]) for record in records)


@pytest.mark.parametrize("client", CLIENTS + SIMPLE_CLIENTS)
def test_defaults(client, clients, admin, topic, group):
    # The others ask for a missing topic to be created.
    if client in ("franz-go", "kafka-go"):
        admin.create(topic)
    for records in (numbered(range(500)), numbered(range(500, 600))):
        clients.produce(client, topic, records)
        member = clients.join(client, topic, group)
        member.await_records(len(records))
        member.process.succeed()
        # The second member begins where the first one committed.
        assert contents(member.records) == contents(records)
    assert sum(admin.committed(group, topic)) == 600


@pytest.mark.parametrize("client", ["java", "librdkafka"])
def test_rack(client, clients, admin, topic, group):
    def source():
        return [event["source"] for event in member.events("source")][-1:]

    admin.create(topic, [[1, 2, 3]])
    admin.write(topic, 0, ["before"] * 5)
    member = clients.join(client, topic, group, rack="rack-3")
    member.await_records(5)
    admin.write(topic, 0, ["after"] * 5)
    member.await_records(10)
    member.process.wait_for("reading from node 3", lambda: source() == [3])
    admin.write(topic, 0, ["last"])
    assert sorted(member.await_records(11), key=place) == admin.read(topic)
    assert source() == [3]
    assert admin.topics()[topic][0].leader == 1
