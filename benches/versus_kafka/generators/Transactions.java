import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.FutureTask;
import org.HdrHistogram.ConcurrentHistogram;
import org.HdrHistogram.Histogram;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Transactional producers, and a consumer of what they have committed. A record's first byte says if it is aborted. */
final class Transactions {
    private static final int RECORD_BYTES = 1024;

    private final Options options;
    private final Histogram commitMicros = new ConcurrentHistogram(3_600_000_000L, 3);
    private final Histogram wholeMicros = new ConcurrentHistogram(3_600_000_000L, 3);

    Transactions(Options options) {
        this.options = options;
    }

    static String id(int producer) {
        return "bench-" + producer;
    }

    /** Each producer runs one transaction after another, for `seconds` or until it has run `transactions`. */
    Map<String, Object> produce() throws Exception {
        List<KafkaProducer<byte[], byte[]>> producers = new ArrayList<>();
        for (int index = 0; index < options.number("producers", 1); index++) {
            var settings = options.connection();
            settings.put("transactional.id", id(index));
            producers.add(new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer()));
            producers.get(index).initTransactions();
            producers.get(index).partitionsFor(options.text("topic"));
        }
        long start = System.nanoTime();
        List<FutureTask<Void>> tasks = new ArrayList<>();
        for (var producer : producers) {
            int first = tasks.size();
            var task = new FutureTask<Void>(() -> run(producer, first, start), null);
            tasks.add(task);
            new Thread(task).start();
        }
        for (var task : tasks) {
            task.get();
        }
        double seconds = (System.nanoTime() - start) / 1e9;
        producers.forEach(KafkaProducer::close);
        return Map.of(
                "committed", commitMicros.getTotalCount(),
                "seconds", seconds,
                "commit_p99_ms", commitMicros.getValueAtPercentile(99) / 1000.0,
                "longest_ms", wholeMicros.getMaxValue() / 1000.0);
    }

    private void run(KafkaProducer<byte[], byte[]> producer, int firstPartition, long start) {
        String topic = options.text("topic");
        int partitions = producer.partitionsFor(topic).size();
        long end = start + Duration.ofSeconds(options.number("seconds", 3600)).toNanos();
        for (int round = 1; round <= options.number("transactions", Integer.MAX_VALUE) && System.nanoTime() < end; round++) {
            boolean aborts = round % options.number("abort-every", Long.MAX_VALUE) == 0;
            byte[] value = new byte[RECORD_BYTES];
            value[0] = (byte) (aborts ? 1 : 0);
            long began = System.nanoTime();
            producer.beginTransaction();
            for (int record = 0; record < options.number("records", 1); record++) {
                // A transaction writes to two partitions.
                producer.send(new ProducerRecord<>(topic, (firstPartition + round + record % 2) % partitions, null, value));
            }
            if (aborts) {
                producer.flush();
                producer.abortTransaction();
                continue;
            }
            long committing = System.nanoTime();
            producer.commitTransaction();
            commitMicros.recordValue((System.nanoTime() - committing) / 1000);
            wholeMicros.recordValue((System.nanoTime() - began) / 1000);
        }
    }

    /** Reads `records` from the beginning, and fails if one of them was aborted. */
    Map<String, Object> readCommitted() {
        Map<String, Object> settings = new HashMap<>(options.connection());
        settings.put("isolation.level", "read_committed");
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            var partitions = consumer.partitionsFor(options.text("topic")).stream()
                    .map(partition -> new TopicPartition(partition.topic(), partition.partition()))
                    .toList();
            consumer.assign(partitions);
            consumer.seekToBeginning(partitions);
            partitions.forEach(consumer::position);
            long start = System.nanoTime();
            long records = 0;
            while (records < options.number("records", 0)) {
                var polled = consumer.poll(Duration.ofSeconds(1));
                for (var record : polled) {
                    if (record.value()[0] != 0) {
                        throw new IllegalStateException("the consumer was given an aborted record");
                    }
                }
                records += polled.count();
                if (System.nanoTime() - start > options.timeout().toNanos()) {
                    throw new IllegalStateException("the consumer got only " + records + " records");
                }
            }
            return Map.of("bytes", records * RECORD_BYTES, "seconds", (System.nanoTime() - start) / 1e9);
        }
    }
}
