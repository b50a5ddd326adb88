import java.util.HashMap;
import java.util.Map;
import org.HdrHistogram.Histogram;

/** Counts records and their latencies, on one thread. Times are those of System.nanoTime. */
final class Meter {
    private final long from;
    private final Histogram micros = new Histogram(3_600_000_000L, 3);
    private long last;
    private long records;
    private long bytes;

    /** What is done before `from` is warm-up. */
    Meter(long from) {
        this.from = from;
        last = from;
    }

    void count(long now, int size) {
        if (now >= from) {
            last = now;
            records++;
            bytes += size;
        }
    }

    void count(long now, int size, long due) {
        count(now, size);
        if (now >= from) {
            micros.recordValue(Math.max(0, now - due) / 1000);
        }
    }

    void add(Meter other) {
        last = Math.max(last, other.last);
        records += other.records;
        bytes += other.bytes;
        micros.add(other.micros);
    }

    Map<String, Object> result(long sent) {
        Map<String, Object> result = new HashMap<>(
                Map.of("sent", sent, "records", records, "bytes", bytes, "seconds", (last - from) / 1e9));
        if (micros.getTotalCount() > 0) {
            result.put("latency_ms", Map.of("p50", millis(50), "p99", millis(99), "max", millis(100)));
        }
        return result;
    }

    private double millis(double percentile) {
        return micros.getValueAtPercentile(percentile) / 1000.0;
    }
}
