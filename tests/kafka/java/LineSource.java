import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.source.ExactlyOnceSupport;
import org.apache.kafka.connect.source.SourceConnector;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTask;

/** A source for Kafka Connect. It follows the lines of `file` into `topic`, and its offset is the number of lines sent. */
public final class LineSource extends SourceConnector {
    private static final Map<String, String> PARTITION = Map.of("file", "only");
    private Map<String, String> settings = Map.of();

    @Override
    public String version() {
        return "1";
    }

    @Override
    public ConfigDef config() {
        return new ConfigDef();
    }

    @Override
    public ExactlyOnceSupport exactlyOnceSupport(Map<String, String> given) {
        return ExactlyOnceSupport.SUPPORTED;
    }

    @Override
    public void start(Map<String, String> given) {
        settings = given;
    }

    @Override
    public Class<? extends Task> taskClass() {
        return Reader.class;
    }

    @Override
    public List<Map<String, String>> taskConfigs(int most) {
        return List.of(settings);
    }

    @Override
    public void stop() {}

    /** The connector's one task. */
    public static final class Reader extends SourceTask {
        private Path file;
        private String topic;
        private int sent;

        @Override
        public String version() {
            return "1";
        }

        @Override
        public void start(Map<String, String> given) {
            file = Path.of(given.get("file"));
            topic = given.get("topic");
            Map<String, Object> stored = context.offsetStorageReader().offset(PARTITION);
            sent = stored == null ? 0 : ((Number) stored.get("lines")).intValue();
        }

        @Override
        public List<SourceRecord> poll() throws InterruptedException {
            Thread.sleep(100);
            List<SourceRecord> records = new ArrayList<>();
            try {
                // The last piece is not a whole line yet.
                String[] lines = Files.readString(file).split("\n", -1);
                while (sent < lines.length - 1) {
                    String line = lines[sent++];
                    records.add(new SourceRecord(PARTITION, Map.of("lines", sent), topic, Schema.STRING_SCHEMA, line));
                }
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            return records;
        }

        @Override
        public void stop() {}
    }
}
