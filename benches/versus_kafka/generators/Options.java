import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** A command's options, which are those of `abreast bench`. */
final class Options {
    private final Map<String, String> values = new HashMap<>();

    Options(List<String> words) {
        for (int at = 0; at < words.size(); at++) {
            String name = words.get(at).substring(2);
            values.put(name, List.of("keyed", "defaults").contains(name) ? "" : words.get(++at));
        }
    }

    boolean has(String name) {
        return values.containsKey(name);
    }

    String text(String name) {
        return Objects.requireNonNull(values.get(name), "--" + name + " is needed");
    }

    long number(String name, long otherwise) {
        return has(name) ? Long.parseLong(text(name)) : otherwise;
    }

    Duration timeout() {
        return Duration.ofMillis(number("timeout-ms", 120_000));
    }

    /** Unless it keeps its defaults, a client gets socket buffers that Linux sizes, and retries that add little to a stall. */
    Map<String, Object> connection() {
        Map<String, Object> settings = new HashMap<>(Map.of("bootstrap.servers", text("bootstrap-server")));
        if (!has("defaults")) {
            settings.putAll(Map.of(
                    "send.buffer.bytes", -1,
                    "receive.buffer.bytes", -1,
                    "retry.backoff.ms", 20,
                    "retry.backoff.max.ms", 100,
                    "reconnect.backoff.max.ms", 100,
                    "enable.metrics.push", false));
        }
        if (has("ca-file")) {
            settings.putAll(Map.of(
                    "security.protocol", "SSL",
                    "ssl.truststore.type", "PEM",
                    "ssl.truststore.location", text("ca-file"),
                    "ssl.endpoint.identification.algorithm", ""));
        }
        return settings;
    }
}
