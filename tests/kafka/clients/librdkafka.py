"""confluent-kafka, behind the command line that README.md describes."""

import itertools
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
    "protocol": "group.protocol",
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


def transform(settings: Settings, topic: str) -> None:
    reading = {"group.id": topic, "auto.offset.reset": "earliest", "enable.auto.commit": False}
    while True:
        consumer = Consumer({**settings, **reading})
        try:
            producer = Producer({**settings, "transactional.id": topic})
            producer.init_transactions()
            consumer.subscribe([topic])
            _copy(consumer, producer, f"{topic}-out")
        except KafkaException as error:
            print("restarting after", error, flush=True)
        consumer.close()


def _copy(consumer: Consumer, producer: Producer, output: str) -> None:
    for round_ in itertools.count(1):
        while not (messages := [each for each in consumer.consume(100, 0.1) if not each.error()]):
            pass
        if round_ % 5 == 0:
            producer.begin_transaction()
            producer.produce(output, "aborted")
            producer.flush()
            producer.abort_transaction()
        producer.begin_transaction()
        for message in messages:
            producer.produce(output, message.value(), message.key())
        positions = consumer.position(consumer.assignment())
        producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())
        producer.commit_transaction()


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
    {"produce": produce, "consume": consume, "transform": transform}[mode](settings, topic)


if __name__ == "__main__":
    main(*sys.argv[1:])
