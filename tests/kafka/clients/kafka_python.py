"""kafka-python, behind the command line that README.md describes. It writes and reports only keys and values."""

import json
import sys
import threading
from typing import Any

from kafka import KafkaConsumer, KafkaProducer


def encode(record: dict[str, Any]) -> dict[str, bytes]:
    return {field: record[field].encode() for field in ("key", "value") if record.get(field) is not None}


def emit(message: Any) -> None:
    key, value = (None if data is None else data.decode() for data in (message.key, message.value))
    print(
        json.dumps({"partition": message.partition, "offset": message.offset, "key": key, "value": value}), flush=True
    )


def produce(bootstrap: str, topic: str) -> None:
    producer = KafkaProducer(bootstrap_servers=bootstrap.split(","))
    for delivery in [producer.send(topic, **encode(json.loads(line))) for line in sys.stdin]:
        delivery.get()
    producer.close()


def consume(bootstrap: str, topic: str, group: str) -> None:
    reader = threading.Thread(target=sys.stdin.read, daemon=True)
    reader.start()
    consumer = KafkaConsumer(
        topic, bootstrap_servers=bootstrap.split(","), group_id=group, auto_offset_reset="earliest"
    )
    # Without an initial rebalance delay, version 3.0.13 may assign partitions before it has metadata, and then joins
    # again. If a poll times out during that second join, the client hangs for ever, on Kafka too. This fetches the
    # metadata first.
    consumer.topics()
    while reader.is_alive():
        for messages in consumer.poll(100).values():
            for message in messages:
                emit(message)
    consumer.close()


def main(mode: str, bootstrap: str, topic: str, *options: str) -> None:
    if mode == "produce":
        produce(bootstrap, topic)
    else:
        consume(bootstrap, topic, dict(option.split("=", 1) for option in options)["group"])


if __name__ == "__main__":
    main(*sys.argv[1:])
