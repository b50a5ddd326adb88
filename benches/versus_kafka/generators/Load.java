import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.ByteBufferDeserializer;

/** The loads of `abreast bench`, on Kafka's Java client. At a fixed rate, latency counts from when a record was due. */
final class Load {
    private static final long SECOND = 1_000_000_000;
    /** Every generator sleeps in steps of this at least. */
    private static final long TICK = 1_000_000;
    private static final int RANDOM_POOL = 4 << 20;
    private static final int KEYS = 1 << 16;
    private static final Duration POLL = Duration.ofMillis(100);

    private final Options options;
    private final String topic;
    private final int size;
    private final int producers;
    private final long rate;
    private final long warmup;
    private final byte[][] values;
    private final byte[][] keys;
    private final AtomicReference<Exception> failure = new AtomicReference<>();

    Load(Options options) {
        this.options = options;
        topic = options.text("topic");
        size = (int) options.number("record-size", 1024);
        producers = (int) options.number("producers", 1);
        rate = options.number("rate", 0);
        warmup = options.number("warmup", 0) * SECOND;
        values = random(RANDOM_POOL / size + 1, size);
        keys = options.has("keyed") ? random(KEYS, 8) : new byte[1][];
    }

    private static byte[][] random(int count, int length) {
        byte[][] all = new byte[count][length];
        Random random = new Random();
        for (byte[] one : all) {
            random.nextBytes(one);
        }
        return all;
    }

    private static <T> Future<T> inThread(Callable<T> work) {
        FutureTask<T> task = new FutureTask<>(work);
        new Thread(task).start();
        return task;
    }

    private KafkaProducer<byte[], byte[]> producer() {
        Map<String, Object> settings = options.connection();
        settings.put("buffer.memory", options.text("memory-bytes"));
        if (!options.has("defaults")) {
            settings.putAll(Map.of(
                    "acks", options.text("acks"),
                    "enable.idempotence", options.text("acks").equals("all"),
                    "batch.size", options.text("batch-bytes"),
                    "linger.ms", options.text("linger-ms"),
                    "max.request.size", 8 << 20,
                    "max.block.ms", options.timeout().toMillis()));
        }
        var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
        producer.partitionsFor(topic);
        return producer;
    }

    /** Sends every nth record, from number `index`. With no meter, each value begins with its due time instead. */
    private long send(KafkaProducer<byte[], byte[]> producer, int index, long start, Meter meter) throws Exception {
        long records = options.number("records", Long.MAX_VALUE);
        long end = options.has("records") ? Long.MAX_VALUE : start + warmup + options.number("duration", 10) * SECOND;
        Callback untimed = (stored, error) -> {
            if (error != null) {
                failure.compareAndSet(null, error);
            } else if (meter != null) {
                meter.count(System.nanoTime(), size);
            }
        };
        long sent = 0;
        for (long number = index; number < records && failure.get() == null; number += producers, sent++) {
            long now = System.nanoTime();
            long due = rate == 0 ? now : start + (long) (number * 1e9 / rate);
            if (due >= end) {
                break;
            }
            for (; due > now; now = System.nanoTime()) {
                LockSupport.parkNanos(Math.max(due - now, TICK));
            }
            byte[] value = values[(int) (number % values.length)];
            if (meter == null) {
                ByteBuffer.wrap(value).putLong(due);
            }
            Callback callback = rate == 0 || meter == null ? untimed : (stored, error) -> {
                if (error != null) {
                    failure.compareAndSet(null, error);
                } else {
                    meter.count(System.nanoTime(), size, due);
                }
            };
            producer.send(new ProducerRecord<>(topic, keys[(int) (number % keys.length)], value), callback);
        }
        producer.flush();
        if (failure.get() != null) {
            throw failure.get();
        }
        return sent;
    }

    Map<String, Object> produce() throws Exception {
        List<KafkaProducer<byte[], byte[]>> all = new ArrayList<>();
        while (all.size() < producers) {
            all.add(producer());
        }
        long start = System.nanoTime();
        List<Meter> meters = new ArrayList<>();
        List<Future<Long>> shares = new ArrayList<>();
        for (var producer : all) {
            int index = meters.size();
            Meter meter = new Meter(start + warmup);
            meters.add(meter);
            shares.add(inThread(() -> send(producer, index, start, meter)));
        }
        long sent = 0;
        for (Future<Long> share : shares) {
            sent += share.get();
        }
        all.forEach(KafkaProducer::close);
        Meter total = new Meter(start + warmup);
        meters.forEach(total::add);
        return total.result(sent);
    }

    /** Values are views of what was fetched, and are not copied. */
    private KafkaConsumer<ByteBuffer, ByteBuffer> consumer() {
        Map<String, Object> settings = options.connection();
        // With the defaults, the socket buffer is that of kafka-consumer-perf-test.
        settings.putAll(options.has("defaults")
                ? Map.of("receive.buffer.bytes", 2 << 20)
                : Map.of("max.poll.records", 10_000, "max.partition.fetch.bytes", 4 << 20));
        var consumer = new KafkaConsumer<>(settings, new ByteBufferDeserializer(), new ByteBufferDeserializer());
        consumer.assign(consumer.partitionsFor(topic).stream().map(it -> new TopicPartition(topic, it.partition())).toList());
        return consumer;
    }

    Map<String, Object> consume() {
        var consumer = consumer();
        Map<TopicPartition, Long> ends = new HashMap<>(consumer.endOffsets(consumer.assignment()));
        consumer.beginningOffsets(consumer.assignment()).forEach(consumer::seek);
        long heard = System.nanoTime();
        Meter meter = new Meter(heard);
        while (!ends.isEmpty()) {
            ConsumerRecords<ByteBuffer, ByteBuffer> records = consumer.poll(POLL);
            long now = System.nanoTime();
            records.forEach(record -> meter.count(now, record.serializedValueSize()));
            heard = records.isEmpty() ? heard : now;
            if (now - heard > options.timeout().toNanos()) {
                throw new IllegalStateException("the consumer never reached " + ends);
            }
            ends.entrySet().removeIf(end -> consumer.position(end.getKey()) >= end.getValue());
        }
        consumer.close();
        return meter.result(0);
    }

    /** Fails unless every record arrives, once. */
    Map<String, Object> endToEnd() throws Exception {
        var consumer = consumer();
        consumer.endOffsets(consumer.assignment()).forEach(consumer::seek);
        var producer = producer();
        long start = System.nanoTime();
        Meter meter = new Meter(start + warmup);
        Future<Long> sent = inThread(() -> send(producer, 0, start, null));
        long received = 0;
        for (long heard = start; System.nanoTime() - heard < options.timeout().toNanos(); ) {
            for (ConsumerRecord<ByteBuffer, ByteBuffer> record : consumer.poll(POLL)) {
                heard = System.nanoTime();
                meter.count(heard, record.serializedValueSize(), record.value().getLong());
                received++;
            }
            if (sent.isDone() && received >= sent.get()) {
                break;
            }
        }
        if (received != sent.get()) {
            throw new IllegalStateException(received + " of " + sent.get() + " records reached the consumer");
        }
        producer.close();
        consumer.close();
        return meter.result(received);
    }
}
