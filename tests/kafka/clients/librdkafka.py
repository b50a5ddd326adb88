"""confluent-kafka, behind the command line that README.md describes."""

import json
import sys
import threading
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

Settings = dict[str, Any]

OPTIONS = {
    "compression": "compression.type",
    "idempotent": "enable.idempotence",
    "group": "group.id",
    "instance": "group.instance.id",
    "rack": "client.rack",
}


def produce(settings: Settings, topic: str) -> None:
    def delivered(error: KafkaError | None, _: Message) -> None:
        if error:
            raise KafkaException(error)

    producer = Producer(settings)
    for line in sys.stdin:
        record = json.loads(line)
        producer.produce(
            topic,
            key=record.get("key"),
            value=record.get("value"),
            headers=[(header["name"], header["value"]) for header in record.get("headers", [])],
            timestamp=record.get("timestamp", 0),
            on_delivery=delivered,
        )
        producer.poll(0)
    producer.flush()


def transact(settings: Settings, topic: str) -> None:
    try:
        Producer({**settings, "transactional.id": topic}).init_transactions(60)
        emit(outcome="accepted")
    except KafkaException as exception:
        error = exception.args[0]
        emit(outcome="timed out" if error.retriable() else "refused", error=str(error))


def consume(settings: Settings, topic: str) -> None:
    def report_source(statistics: str) -> None:
        if partition := json.loads(statistics)["topics"].get(topic, {}).get("partitions", {}).get("0"):
            emit(source=partition["broker"])

    def assigned(_: Consumer, partitions: list[TopicPartition]) -> None:
        emit(assigned=[each.partition for each in partitions])

    def revoked(_: Consumer, partitions: list[TopicPartition]) -> None:
        emit(revoked=[each.partition for each in partitions])

    if "client.rack" in settings:
        settings |= {"statistics.interval.ms": 100, "stats_cb": report_source}
    reader = threading.Thread(target=sys.stdin.read, daemon=True)
    reader.start()
    consumer = Consumer({**settings, "auto.offset.reset": "earliest"})
    consumer.subscribe([topic], on_assign=assigned, on_revoke=revoked)
    while reader.is_alive():
        if (message := consumer.poll(0.1)) is None:
            continue
        if message.error():
            print(message.error(), file=sys.stderr)
        else:
            emit(**describe(message))
    consumer.close()


def describe(message: Message) -> dict[str, Any]:
    headers = message.headers() or []
    assert isinstance(headers, list)
    return {
        "partition": message.partition(),
        "offset": message.offset(),
        "timestamp": message.timestamp()[1],
        "key": _text(message.key()),
        "value": _text(message.value()),
        "headers": [{"name": name, "value": _text(value)} for name, value in headers],
    }


def _text(data: str | bytes | None) -> str | None:
    return data.decode() if isinstance(data, bytes) else data


def emit(**event: object) -> None:
    print(json.dumps(event), flush=True)


def main(mode: str, bootstrap: str, topic: str, *options: str) -> None:
    settings: Settings = {"bootstrap.servers": bootstrap}
    for name, _, value in (option.partition("=") for option in options):
        if name == "cooperative":
            settings["partition.assignment.strategy"] = "cooperative-sticky"
        else:
            settings[OPTIONS.get(name, name)] = value
    {"produce": produce, "consume": consume, "transact": transact}[mode](settings, topic)


if __name__ == "__main__":
    main(*sys.argv[1:])
