//! Counts records and their latencies, and shows a live progress line.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressFinish};

const REDRAW_INTERVAL: Duration = Duration::from_millis(250);

/// The throughput and latencies of one run. Call `count` for each record and `finish` at the end, and then read the
/// results.
pub(super) struct Meter {
    /// Records that complete before this instant are warm-up, and are not counted.
    measure_from: Instant,
    last_counted: Instant,
    /// How many records were sent, including the warm-up.
    pub sent: u64,
    records: u64,
    bytes: u64,
    /// In microseconds.
    latency: Histogram<u64>,
    progress: ProgressBar,
    next_redraw: Instant,
}

impl Meter {
    pub fn with_progress(measure_from: Instant) -> Meter {
        let progress = ProgressBar::new_spinner().with_message("warming up").with_finish(ProgressFinish::AndClear);
        progress.tick();
        Meter { progress, ..Meter::silent(measure_from) }
    }

    pub fn silent(measure_from: Instant) -> Meter {
        let latency = Histogram::new_with_max(3_600_000_000, 3).expect("the bounds are valid");
        let progress = ProgressBar::hidden();
        Meter {
            measure_from,
            last_counted: measure_from,
            sent: 0,
            records: 0,
            bytes: 0,
            latency,
            progress,
            next_redraw: measure_from + REDRAW_INTERVAL,
        }
    }

    /// Adds the counts of another meter that started at the same instant.
    pub fn merge(mut self, other: Meter) -> Meter {
        self.last_counted = self.last_counted.max(other.last_counted);
        self.sent += other.sent;
        self.records += other.records;
        self.bytes += other.bytes;
        self.latency += other.latency;
        self
    }

    /// Counts a record that completed at `now`. If `due` is given, the latency is measured from that time.
    pub fn count(&mut self, now: Instant, bytes: usize, due: Option<Instant>) {
        if now < self.measure_from {
            return;
        }
        self.last_counted = now;
        self.records += 1;
        self.bytes += bytes as u64;
        if let Some(due) = due {
            self.latency.saturating_record(now.saturating_duration_since(due).as_micros() as u64);
        }
        if now >= self.next_redraw {
            self.next_redraw = now + REDRAW_INTERVAL;
            let tail = self.percentiles().map_or(String::new(), |[_, _, (_, p99), ..]| format!("  p99 {p99:.2} ms"));
            let speed = self.bytes as f64 / 1e6 / self.seconds();
            self.progress.set_message(format!(
                "{:.0} s  {} records  {speed:.1} MB/s{tail}",
                self.seconds(),
                self.records
            ));
        }
    }

    /// Ends the measured time now, for a caller that passed an out-of-date time to `count`.
    pub fn stop_clock(&mut self) {
        self.last_counted = Instant::now();
    }

    pub fn finish(&self) {
        self.progress.finish_and_clear();
    }

    pub fn records(&self) -> u64 {
        self.records
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The measured time, from the end of the warm-up to the last record that was counted.
    pub fn seconds(&self) -> f64 {
        (self.last_counted - self.measure_from).as_secs_f64().max(1e-6)
    }

    /// The latency percentiles by name, in milliseconds. It is `None` if no latency was recorded.
    pub fn percentiles(&self) -> Option<[(&'static str, f64); 5]> {
        let quantiles = [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];
        (!self.latency.is_empty())
            .then(|| quantiles.map(|(name, quantile)| (name, self.latency.value_at_quantile(quantile) as f64 / 1000.0)))
    }
}
