"""aiokafka, behind the command line that README.md describes. It writes and reports only keys and values."""

import asyncio
import json
import sys

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from clients.kafka_python import emit, encode


async def produce(bootstrap: str, topic: str) -> None:
    async with AIOKafkaProducer(bootstrap_servers=bootstrap) as producer:
        await asyncio.gather(*[await producer.send(topic, **encode(json.loads(line))) for line in sys.stdin])


async def consume(bootstrap: str, topic: str, group: str) -> None:
    end_of_input = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    consumer = AIOKafkaConsumer(topic, bootstrap_servers=bootstrap, group_id=group, auto_offset_reset="earliest")
    async with consumer:
        while not end_of_input.done():
            for messages in (await consumer.getmany(timeout_ms=100)).values():
                for message in messages:
                    emit(message)


async def main(mode: str, bootstrap: str, topic: str, *options: str) -> None:
    if mode == "produce":
        await produce(bootstrap, topic)
    else:
        await consume(bootstrap, topic, dict(option.split("=", 1) for option in options)["group"])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
