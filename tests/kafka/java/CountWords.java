import java.util.Arrays;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;

/**
 * A Kafka Streams application with a repartition and a state store: {@code CountWords BOOTSTRAP TOPIC STATE_DIRECTORY}.
 * It writes each new count of a word in TOPIC to TOPIC-out.
 */
public final class CountWords {
    private CountWords() {}

    public static void main(String[] args) {
        var settings = new Properties();
        settings.putAll(Map.of(
                "bootstrap.servers", args[0],
                "application.id", args[1],
                "state.dir", args[2],
                "processing.guarantee", "exactly_once_v2",
                "default.key.serde", Serdes.StringSerde.class,
                "default.value.serde", Serdes.StringSerde.class,
                "replication.factor", 3,
                "topic.min.insync.replicas", 2,
                // With no cache, every count is written. A restart need not wait for the killed process's session.
                "statestore.cache.max.bytes", 0,
                "group.instance.id", "only"));
        var builder = new StreamsBuilder();
        builder.<String, String>stream(args[1])
                .flatMapValues(line -> Arrays.asList(line.split(" ")))
                .groupBy((key, word) -> word)
                .count()
                .toStream()
                .mapValues(count -> count.toString())
                .to(args[1] + "-out");
        var streams = new KafkaStreams(builder.build(), settings);
        streams.setUncaughtExceptionHandler(error -> StreamThreadExceptionResponse.SHUTDOWN_CLIENT);
        streams.start();
    }
}
