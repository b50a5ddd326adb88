"""Kafka's own command-line tools."""

import json
import re

from confluent_kafka import Producer

from harness.waiting import wait_for

TIME = 1_700_000_000_000


def partitions_in(description):
    rows = re.findall(r"Partition: (\d+)\s+Leader: (\w+)\s+Replicas: ([\d,]+)\s+Isr: ([\d,]+)", description)
    return {int(index): (leader, replicas.split(","), sorted(isr.split(","))) for index, leader, replicas, isr in rows}


def rows_of(table, group):
    return sorted(line.split()[1:] for line in table.splitlines() if line.startswith(f"{group} "))


def test_topics(tools, admin):
    created = tools.run("topics --create --topic order-events --partitions 3 --replication-factor 3")
    assert "Created topic order-events." in created
    admin.await_health("order-events")
    assert "order-events" in tools.run("topics --list").splitlines()

    described = tools.run("topics --describe --topic order-events")
    assert re.search(r"Topic: order-events\s+TopicId: [\w-]{22}\s+PartitionCount: 3\s+ReplicationFactor: 3", described)
    partitions = partitions_in(described)
    assert sorted(leader for leader, _, _ in partitions.values()) == ["1", "2", "3"]
    for leader, replicas, isr in partitions.values():
        assert leader == replicas[0]
        assert sorted(replicas) == isr == ["1", "2", "3"]

    tools.run("topics --alter --topic order-events --partitions 5")
    wait_for("five partitions", lambda: len(partitions_in(tools.run("topics --describe --topic order-events"))) == 5)
    tools.run("topics --delete --topic order-events")
    wait_for("the topic to go", lambda: "order-events" not in tools.run("topics --list").splitlines())


def test_topics_refusals(tools, admin, topic):
    refusal = tools.fail(f"topics --create --topic {topic} --partitions 3 --replication-factor 4")
    assert "InvalidReplicationFactorException" in refusal
    assert topic not in admin.topics()
    admin.create(topic)
    assert "TopicExistsException" in tools.fail(f"topics --create --topic {topic}")
    assert "InvalidPartitionsException" in tools.fail(f"topics --alter --topic {topic} --partitions 2")


def test_configs_of_a_topic(tools, admin, topic):
    def own():
        return dict(re.findall(r"(?m)^  (\S+)=(\S*) sensitive", tools.run(f"configs {entity} --describe")))

    entity = f"--entity-type topics --entity-name {topic}"
    admin.create(topic)
    altered = tools.run(f"configs {entity} --alter --add-config retention.ms=3600000,min.insync.replicas=2")
    assert f"Completed updating config for topic {topic}." in altered
    wait_for("both settings", lambda: own() == {"retention.ms": "3600000", "min.insync.replicas": "2"})
    tools.run(f"configs {entity} --alter --delete-config retention.ms")
    wait_for("one setting", lambda: own() == {"min.insync.replicas": "2"})
    assert "  retention.ms=604800000 " in tools.run(f"configs {entity} --describe --all")
    assert "InvalidConfigurationException" in tools.fail(f"configs {entity} --alter --add-config retention.ms=soon")


def test_configs_of_the_cluster(tools, admin, topic):
    entity = "--entity-type brokers --entity-default"
    admin.create(topic)
    altered = tools.run(f"configs {entity} --alter --add-config log.retention.bytes=9000000000")
    assert "Completed updating default config for brokers in the cluster." in altered
    wait_for("the setting", lambda: "log.retention.bytes=9000000000" in tools.run(f"configs {entity} --describe"))
    inherited = f"configs --entity-type topics --entity-name {topic} --describe --all"
    wait_for("the topic to inherit it", lambda: "  retention.bytes=9000000000 " in tools.run(inherited))
    tools.run(f"configs {entity} --alter --delete-config log.retention.bytes")
    wait_for("the setting to go", lambda: "log.retention.bytes" not in tools.run(f"configs {entity} --describe"))


def test_console_producer_and_consumer(tools, admin, topic):
    lines = [f"key {number}\tvalue {number} ✓" for number in range(20)]
    admin.create(topic, 1)
    tools.run(f"console-producer --topic {topic} --reader-property parse.key=true", lines)
    options = "--from-beginning --max-messages 20 --formatter-property print.key=true"
    assert tools.run(f"console-consumer --topic {topic} {options}").splitlines() == lines
    last = tools.run(f"console-consumer --topic {topic} --partition 0 --offset 19 --max-messages 1")
    assert last == "value 19 ✓"


def test_consumer_groups(tools, admin, clients, topic, group):
    admin.create(topic, 2)
    admin.write(topic, 0, ["a"] * 5)
    admin.write(topic, 1, ["b"] * 3)
    member = clients.join("librdkafka", topic, group)
    member.await_records(8)
    assert group in tools.run("consumer-groups --list").splitlines()
    state = tools.run(f"consumer-groups --describe --group {group} --state")
    assert rows_of(state, group)[0][-3:] == ["range", "Stable", "1"]
    members = tools.run(f"consumer-groups --describe --group {group} --members")
    assert [row[-3:] for row in rows_of(members, group)] == [["/127.0.0.1", "rdkafka", "2"]]
    member.process.succeed()

    admin.write(topic, 0, ["c"] * 4)
    lag = tools.run(f"consumer-groups --describe --group {group}")
    assert [row[:5] for row in rows_of(lag, group)] == [[topic, "0", "5", "9", "4"], [topic, "1", "3", "3", "0"]]
    reset = tools.run(f"consumer-groups --reset-offsets --group {group} --topic {topic} --shift-by -2 --execute")
    assert rows_of(reset, group) == [[topic, "0", "3"], [topic, "1", "1"]]
    assert admin.committed(group, topic) == [3, 1]
    assert "Successful" in tools.run(f"consumer-groups --delete-offsets --group {group} --topic {topic}:0")
    assert admin.committed(group, topic) == [None, 1]
    assert "was successful" in tools.run(f"consumer-groups --delete --group {group}")
    assert group not in tools.run("consumer-groups --list").splitlines()


def test_get_offsets_and_delete_records(tools, admin, topic, tmp_path):
    def offsets(time):
        return tools.run(f"get-offsets --topic-partitions {topic} --time {time}").replace(f"{topic}:", "").split()

    admin.create(topic, 2, {"retention.ms": "-1"})
    admin.write(topic, 0, list("abcde"), [TIME + delay for delay in (0, 10, 50, 20, 30)])
    admin.write(topic, 1, ["f"], [TIME + 100])
    assert offsets("earliest") == ["0:0", "1:0"]
    assert offsets("earliest-local") == ["0:0", "1:0"]
    assert offsets("latest") == ["0:5", "1:1"]
    assert offsets(TIME + 5) == ["0:1", "1:0"]
    assert offsets("max-timestamp") == ["0:2", "1:0"]

    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"version": 1, "partitions": [{"topic": topic, "partition": 0, "offset": 3}]}))
    assert f"partition: {topic}-0\tlow_watermark: 3" in tools.run(f"delete-records --offset-json-file {plan}")
    assert offsets("earliest") == ["0:3", "1:0"]
    assert [record["value"] for record in admin.read(topic)] == ["d", "e", "f"]


def test_leader_election(tools, admin, cluster, topic):
    elect = f"leader-election --election-type preferred --topic {topic} --partition 0"
    admin.create(topic, [[3, 1, 2]])
    assert f"Valid replica already elected for partitions {topic}-0" in tools.run(elect)
    cluster.kill(3)
    wait_for("another leader", lambda: admin.topics()[topic][0].leader in (1, 2))
    short = f"topics --describe --topic {topic} --under-replicated-partitions"
    wait_for("a short ISR", lambda: [isr for _, _, isr in partitions_in(tools.run(short)).values()] == [["1", "2"]])
    cluster.revive()
    admin.await_health()
    # The periodic return to preferred leaders may come first.
    assert re.search(rf"(Successfully completed|already elected).* {topic}-0", tools.run(elect))
    wait_for("the preferred leader", lambda: admin.topics()[topic][0].leader == 3, patience=30)


def test_reassign_partitions(tools, admin, topic, tmp_path):
    def reassign(words):
        return tools.run(f"reassign-partitions {words}")

    def replicas():
        return admin.topics()[topic][0].replicas

    admin.create(topic, [[1]])
    admin.write(topic, 0, ["x" * 500_000] * 40)
    written = admin.read(topic)
    topics, plan = tmp_path / "topics.json", tmp_path / "plan.json"
    topics.write_text(json.dumps({"version": 1, "topics": [{"topic": topic}]}))
    plan.write_text(reassign(f"--generate --topics-to-move-json-file {topics} --broker-list 2").splitlines()[-1])
    planned = f"--reassignment-json-file {plan}"

    assert "Successfully started" in reassign(f"--execute {planned} --throttle 1024")
    assert f"{topic}-0: replicas: 2,1. adding: 2. removing: 1." in reassign("--list")
    assert f"{topic}-0 is still in progress" in reassign(f"--verify {planned}")
    assert "Successfully cancelled" in reassign(f"--cancel {planned}")
    wait_for("the old replicas", lambda: replicas() == [1])

    assert "Successfully started" in reassign(f"--execute {planned} --throttle 1024")
    reassign(f"--execute --additional {planned} --throttle 100000000")
    wait_for("the new replicas", lambda: replicas() == [2])
    assert f"{topic}-0 is completed" in reassign(f"--verify {planned}")
    assert "throttled" not in tools.run("configs --entity-type brokers --describe")
    assert admin.read(topic) == written


def test_log_dirs(tools, admin, topic):
    admin.create(topic, [[1, 2]])
    admin.write(topic, 0, ["x" * 1000])
    report = json.loads(tools.run(f"log-dirs --describe --topic-list {topic}").splitlines()[-1])
    held = {node["broker"]: node["logDirs"][0]["partitions"] for node in report["brokers"]}
    assert held[3] == []
    for node in (1, 2):
        assert [(each["partition"], each["size"] > 1000) for each in held[node]] == [(f"{topic}-0", True)]


def test_cluster_id(tools, admin):
    assert tools.run("cluster cluster-id") == f"Cluster ID: {admin.cluster_id()}"


def test_metadata_quorum(tools):
    status = dict(re.findall(r"(?m)^(\w+):\s+(.*)$", tools.run("metadata-quorum describe --status")))
    assert status["LeaderId"] in ("1", "2", "3")
    assert sorted(voter["id"] for voter in json.loads(status["CurrentVoters"])) == [1, 2, 3]
    rows = [line.split() for line in tools.run("metadata-quorum describe --replication").splitlines()[1:]]
    assert sorted(row[-1] for row in rows) == ["Follower", "Follower", "Leader"]


def test_features(tools):
    levels = dict(re.findall(r"Feature: (\S+).*FinalizedVersionLevel: (\S+)", tools.run("features describe")))
    assert (levels["metadata.version"][:2], levels["group.version"], levels["transaction.version"]) == ("4.", "1", "2")


def test_broker_loggers(tools):
    entity = "configs --entity-type broker-loggers --entity-name 2"
    (before,) = re.findall(r"  root=(\w+) ", tools.run(f"{entity} --describe"))
    tools.run(f"{entity} --alter --add-config root=WARN")
    assert "  root=WARN " in tools.run(f"{entity} --describe")
    tools.run(f"{entity} --alter --add-config root={before}")


def test_quotas(tools, admin, topic):
    entity = f"configs --entity-type clients --entity-name {topic}"
    admin.create(topic, 1)
    tools.run(f"{entity} --alter --add-config producer_byte_rate=10000")
    wait_for("the quota", lambda: "producer_byte_rate=10000.0" in tools.run(f"{entity} --describe"))
    # A client may send ten seconds of its quota at once. These are only a few requests more than that.
    load = f"--topic {topic} --num-records 130 --record-size 1000 --throughput -1 --print-metrics"
    produced = tools.run(f"producer-perf-test {load} --command-property client.id={topic}")
    assert float(re.findall(r"produce-throttle-time-max.*: ([\d.]+)", produced)[0]) > 0
    assert len(admin.read(topic)) == 130


def test_perf_tests(tools, admin, topic):
    admin.create(topic)
    produced = tools.run(f"producer-perf-test --topic {topic} --num-records 20000 --record-size 100 --throughput -1")
    assert produced.splitlines()[-1].startswith("20000 records sent")
    heading, figures = tools.run(f"consumer-perf-test --topic {topic} --num-records 20000 --timeout 60000").splitlines()
    assert dict(zip(heading.split(", "), figures.split(", "), strict=True))["data.consumed.in.nMsg"] == "20000"


def test_transactions(tools, cluster, admin, topic):
    def rows(command):
        return [line.split() for line in tools.run(f"transactions {command}").splitlines()[1:]]

    def begin():
        producer = Producer({"bootstrap.servers": cluster.bootstrap, "transactional.id": topic, "log_level": 0})
        producer.init_transactions()
        producer.begin_transaction()
        producer.produce(topic, "open")
        producer.flush()
        return producer

    admin.create(topic, 1)
    partition = f"--topic {topic} --partition 0"
    _first = begin()
    assert [(row[0], row[-1]) for row in rows(f"list --transactional-id-pattern {topic}")] == [(topic, "Ongoing")]
    assert [row[-1] for row in rows(f"describe --transactional-id {topic}")] == [f"{topic}-0"]
    assert [row[-1] for row in rows(f"describe-producers {partition}")] == ["0"]
    assert rows(f"find-hanging {partition} --max-transaction-timeout 0") == []
    tools.run(f"transactions abort {partition} --start-offset 0")
    assert [row[-1] for row in rows(f"describe-producers {partition}")] == ["None"]
    _second = begin()
    tools.run(f"transactions forceTerminateTransaction --transactionalId {topic}")
    admin.write(topic, 0, ["plain"])
    assert [record["value"] for record in admin.read(topic, 1)] == ["plain"]
