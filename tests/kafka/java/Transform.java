import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The `transform` mode of README.md, with Kafka's Java client. */
final class Transform {
    private Transform() {}

    static void run(Map<String, Object> given, String topic) {
        Map<String, Object> settings = new HashMap<>(given);
        settings.putAll(Map.of("transactional.id", topic, "group.id", topic, "isolation.level", "read_committed"));
        settings.putAll(Map.of("auto.offset.reset", "earliest", "enable.auto.commit", false));
        while (true) {
            try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
                    var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
                producer.initTransactions();
                consumer.subscribe(List.of(topic));
                copy(consumer, producer, topic + "-out");
            } catch (KafkaException error) {
                System.out.println("restarting after " + error);
            }
        }
    }

    private static void copy(
            KafkaConsumer<String, String> consumer, KafkaProducer<String, String> producer, String output) {
        for (int round = 1; ; ) {
            var records = consumer.poll(Duration.ofMillis(100));
            if (records.isEmpty()) {
                continue;
            }
            if (round++ % 5 == 0) {
                producer.beginTransaction();
                producer.send(new ProducerRecord<>(output, "aborted"));
                producer.flush();
                producer.abortTransaction();
            }
            producer.beginTransaction();
            records.forEach(record -> producer.send(new ProducerRecord<>(output, record.key(), record.value())));
            producer.sendOffsetsToTransaction(records.nextOffsets(), consumer.groupMetadata());
            producer.commitTransaction();
        }
    }
}
