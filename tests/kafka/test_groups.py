"""Groups of more than one member."""

import json

import pytest

from harness.waiting import wait_for

PARTITIONS = {0, 1, 2, 3}


def who_reads(admin, topic, value, *members):
    """Writes to every partition, and returns the partitions on which each member got it."""

    def got():
        return [{record["partition"] for record in member.records if record["value"] == value} for member in members]

    for partition in PARTITIONS:
        admin.write(topic, partition, [value])
    wait_for(f"{value!r} to be read", lambda: set().union(*got()) == PARTITIONS)
    return got()


def await_shares(admin, group, *sizes):
    wait_for(f"shares of {sizes}", lambda: [len(share) for share in admin.shares(group)] == list(sizes))


# When franz-go's leader restarts, its group rebalances, under Kafka too.
@pytest.mark.parametrize("client", ["java", "librdkafka"])
def test_static_member_restarts_unnoticed(client, clients, admin, topic, group):
    admin.create(topic, 4)
    leader = clients.join(client, topic, group, instance="one")
    leader.await_partitions(4)
    other = clients.join(client, topic, group, instance="two")
    shares = [leader.await_partitions(2), other.await_partitions(2)]
    assert who_reads(admin, topic, "before", leader, other) == shares
    changes = other.changes

    leader.process.kill()
    restarted = clients.join(client, topic, group, instance="one")
    assert restarted.await_partitions(2) == shares[0]
    assert who_reads(admin, topic, "after", restarted, other) == shares
    assert other.changes == changes


@pytest.mark.parametrize("client", ["java", "librdkafka", "franz-go"])
def test_cooperative_member_keeps_its_share(client, clients, admin, topic, group):
    admin.create(topic, 4)
    first = clients.join(client, topic, group, cooperative="true")
    first.await_partitions(4)
    second = clients.join(client, topic, group, cooperative="true")
    moved = second.await_partitions(2)
    assert who_reads(admin, topic, "shared", first, second) == [PARTITIONS - moved, moved]
    second.process.succeed()
    first.await_partitions(4)
    assert who_reads(admin, topic, "alone", first) == [PARTITIONS]
    assert {partition for change in first.changes for partition in change.get("revoked", [])} == moved


@pytest.mark.parametrize(
    ("leader", "later"),
    [
        ("java", "librdkafka"),
        ("sarama", "kcat"),
        *[pytest.param("native", other, marks=pytest.mark.native) for other in ("java", "librdkafka")],
        *[pytest.param(other, "native", marks=pytest.mark.native) for other in ("java", "librdkafka")],
    ],
)
def test_mixed_group(leader, later, clients, admin, topic, group):
    def stop(client, member):
        if client == "native":
            member.process.stop()
        else:
            member.process.succeed()

    admin.create(topic, 4)
    first = clients.join(leader, topic, group)
    assert who_reads(admin, topic, "alone", first) == [PARTITIONS]
    second = clients.join(later, topic, group)
    await_shares(admin, group, 2, 2)
    assert sorted(map(sorted, who_reads(admin, topic, "shared", first, second))) == admin.shares(group)
    if "native" in (leader, later):
        (line,) = clients.abreast("groups", "describe", "--group", group).succeed()
        (described,) = json.loads(line)["groups"]
        assert len(described["members"]) == 2

    stop(leader, first)
    await_shares(admin, group, 4)
    assert who_reads(admin, topic, "left", second) == [PARTITIONS]
    stop(later, second)
    # Each committed before it gave a partition up, so nothing was read twice.
    assert len(first.records) + len(second.records) == 12
    assert admin.committed(group, topic) == [3, 3, 3, 3]


@pytest.mark.parametrize(
    ("classic", "newer"),
    [("java", "librdkafka"), ("librdkafka", "franz-go"), pytest.param("native", "java", marks=pytest.mark.native)],
)
def test_live_group_changes_its_protocol_and_back(classic, newer, clients, admin, topic, group):
    def has_type(name):
        wait_for(f"a group of type {name}", lambda: admin.group_type(group) == name)

    admin.create(topic, 4)
    first = clients.join(classic, topic, group)
    assert who_reads(admin, topic, "alone", first) == [PARTITIONS]
    second = clients.join(newer, topic, group, protocol="consumer")
    has_type("CONSUMER")
    moved = second.await_partitions(2)
    assert who_reads(admin, topic, "shared", first, second) == [PARTITIONS - moved, moved]
    second.process.succeed()
    has_type("CLASSIC")
    await_shares(admin, group, 4)
    assert who_reads(admin, topic, "back", first) == [PARTITIONS]
    assert len(first.records) + len(second.records) == 12


def test_consumer_protocol_keeps_shares_through_a_kill(clients, cluster, admin, tools, topic, group):
    admin.create(topic, 4)
    members = [
        clients.join(client, f"^{topic}(-more)?", group, protocol="consumer") for client in ("java", "librdkafka")
    ]
    await_shares(admin, group, 2, 2)
    shares = [member.await_partitions(2) for member in members]
    assert who_reads(admin, topic, "before", *members) == shares
    changes = [member.changes for member in members]
    cluster.kill(admin.coordinator(group))
    assert who_reads(admin, topic, "after", *members) == shares
    cluster.revive()
    admin.await_health()
    assert [member.changes for member in members] == changes

    admin.create(f"{topic}-more", 2)
    await_shares(admin, group, 3, 3)
    described = tools.run(f"consumer-groups --describe --group {group} --state --verbose")
    assert "uniform" in described and "Stable" in described
    tools.run(f"configs --alter --group {group} --add-config consumer.session.timeout.ms=50000")
    wait_for("the setting", lambda: "timeout.ms=50000" in tools.run(f"configs --describe --group {group}"))
