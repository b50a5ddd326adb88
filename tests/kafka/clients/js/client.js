// KafkaJS, behind the command line that README.md describes. It writes and reports only keys and values.

import { text } from "node:stream/consumers";
import kafkajs from "kafkajs";

const [mode, bootstrap, topic, ...words] = process.argv.slice(2);
/** @type {Record<string, string>} */
const options = Object.fromEntries(words.map((word) => word.split("=")));
// The library logs to standard output, which is for the records.
const logCreator = () => (/** @type {import("kafkajs").LogEntry} */ entry) => console.error(entry.log);
const kafka = new kafkajs.Kafka({ brokers: bootstrap.split(","), logCreator });

/** @returns {Promise<void>} */
async function produce() {
  const producer = kafka.producer();
  await producer.connect();
  const lines = (await text(process.stdin)).split("\n").filter(Boolean);
  await producer.send({ topic, messages: lines.map((line) => JSON.parse(line)) });
  await producer.disconnect();
}

/** @returns {Promise<void>} */
async function consume() {
  const consumer = kafka.consumer({ groupId: options.group, maxWaitTimeInMs: 500 });
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message }) => {
      const [key, value] = [message.key, message.value].map((data) => data?.toString() ?? null);
      console.log(JSON.stringify({ partition, offset: Number(message.offset), key, value }));
    },
  });
  await text(process.stdin);
  await consumer.disconnect();
}

await (mode === "produce" ? produce() : consume());
