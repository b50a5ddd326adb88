import java.util.Map;
import java.util.stream.IntStream;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** A consumer of a topic's first `partitions`, of which only partition 0 gets records: one at a time, `records` in all. */
final class Follower {
    private Follower() {}

    static Map<String, Object> run(Options options) throws Exception {
        String topic = options.text("topic");
        var partitions = IntStream.range(0, (int) options.number("partitions", 1))
                .mapToObj(index -> new TopicPartition(topic, index))
                .toList();
        var settings = options.connection();
        settings.put("linger.ms", 0);
        try (var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
                var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.assign(partitions);
            consumer.position(partitions.get(0));
            for (long sent = 0; sent < options.number("records", 1); sent++) {
                producer.send(new ProducerRecord<>(topic, 0, null, new byte[100]));
                if (consumer.poll(options.timeout()).isEmpty()) {
                    throw new IllegalStateException("record " + sent + " did not arrive");
                }
            }
        }
        return Map.of();
    }
}
