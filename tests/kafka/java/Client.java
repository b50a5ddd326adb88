import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Kafka's Java client, behind the command line that README.md describes. */
public final class Client {
    private static final ObjectMapper JSON = new ObjectMapper();

    public static void main(String[] args) throws Exception {
        Map<String, Object> settings = new HashMap<>(Map.of("bootstrap.servers", args[1]));
        for (String option : List.of(args).subList(3, args.length)) {
            String[] pair = option.split("=", 2);
            switch (pair[0]) {
                case "compression" -> settings.put("compression.type", pair[1]);
                case "idempotent" -> settings.put("enable.idempotence", pair[1]);
                case "group" -> settings.put("group.id", pair[1]);
                case "instance" -> settings.put("group.instance.id", pair[1]);
                case "protocol" -> settings.put("group.protocol", pair[1]);
                case "rack" -> settings.put("client.rack", pair[1]);
                case "cooperative" ->
                    settings.put("partition.assignment.strategy", CooperativeStickyAssignor.class.getName());
                default -> settings.put(pair[0], pair[1]);
            }
        }
        switch (args[0]) {
            case "produce" -> produce(settings, args[2]);
            case "consume" -> consume(settings, args[2]);
            case "transform" -> Transform.run(settings, args[2]);
            default -> throw new IllegalArgumentException("no such mode: " + args[0]);
        }
    }

    private static KafkaProducer<String, String> producer(Map<String, Object> settings) {
        return new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
    }

    private static void produce(Map<String, Object> settings, String topic) throws Exception {
        try (var producer = producer(settings)) {
            List<Future<RecordMetadata>> deliveries = new ArrayList<>();
            var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
            for (String line; (line = input.readLine()) != null; ) {
                deliveries.add(producer.send(parse(topic, line)));
            }
            for (var delivery : deliveries) {
                delivery.get();
            }
        }
    }

    private static ProducerRecord<String, String> parse(String topic, String line) throws IOException {
        JsonNode fields = JSON.readTree(line);
        Long timestamp = fields.has("timestamp") ? fields.get("timestamp").asLong() : null;
        var record = new ProducerRecord<>(
                topic, null, timestamp, fields.path("key").textValue(), fields.path("value").textValue());
        for (JsonNode header : fields.path("headers")) {
            String value = header.get("value").textValue();
            record.headers().add(header.get("name").textValue(), value == null ? null : value.getBytes(UTF_8));
        }
        return record;
    }

    private static void consume(Map<String, Object> settings, String topic) {
        settings.put("auto.offset.reset", "earliest");
        var endOfInput = new FutureTask<>(System.in::readAllBytes);
        var reader = new Thread(endOfInput);
        reader.setDaemon(true);
        reader.start();
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            if (topic.startsWith("^")) {
                consumer.subscribe(new SubscriptionPattern(topic), new Announcer());
            } else {
                consumer.subscribe(List.of(topic), new Announcer());
            }
            while (!endOfInput.isDone()) {
                var records = consumer.poll(Duration.ofMillis(100));
                records.forEach(record -> print(describe(record)));
                if (settings.containsKey("client.rack") && !records.isEmpty()) {
                    consumer.metrics().forEach((name, metric) -> {
                        if (name.name().equals("preferred-read-replica")) {
                            print(event().putPOJO("source", metric.metricValue()));
                        }
                    });
                }
            }
        }
    }

    private static ObjectNode describe(ConsumerRecord<String, String> record) {
        ObjectNode fields = event()
                .put("partition", record.partition())
                .put("offset", record.offset())
                .put("timestamp", record.timestamp())
                .put("key", record.key())
                .put("value", record.value());
        var headers = fields.putArray("headers");
        for (Header header : record.headers()) {
            String value = header.value() == null ? null : new String(header.value(), UTF_8);
            headers.addObject().put("name", header.key()).put("value", value);
        }
        return fields;
    }

    private static final class Announcer implements ConsumerRebalanceListener {
        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
            announce("assigned", partitions);
        }

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
            announce("revoked", partitions);
        }

        private static void announce(String change, Collection<TopicPartition> partitions) {
            print(event().putPOJO(change, partitions.stream().map(TopicPartition::partition).toList()));
        }
    }

    private static ObjectNode event() {
        return JSON.createObjectNode();
    }

    private static void print(ObjectNode event) {
        System.out.println(event);
    }
}
