//! Counting records and their latencies, with a live line of progress.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressFinish};

const REDRAW: Duration = Duration::from_millis(250);

pub(super) struct Meter {
    /// What is done before this is warm-up.
    from: Instant,
    last: Instant,
    /// Warm-up included.
    pub sent: u64,
    records: u64,
    bytes: u64,
    /// In microseconds.
    latency: Histogram<u64>,
    progress: ProgressBar,
    next_redraw: Instant,
}

impl Meter {
    pub fn starting(from: Instant) -> Meter {
        let progress = ProgressBar::new_spinner().with_message("warming up").with_finish(ProgressFinish::AndClear);
        progress.tick();
        Meter { progress, ..Meter::silent(from) }
    }

    pub fn silent(from: Instant) -> Meter {
        let latency = Histogram::new_with_max(3_600_000_000, 3).expect("the bounds are valid");
        let progress = ProgressBar::hidden();
        Meter { from, last: from, sent: 0, records: 0, bytes: 0, latency, progress, next_redraw: from + REDRAW }
    }

    /// Joins two that started together.
    pub fn plus(mut self, other: Meter) -> Meter {
        self.last = self.last.max(other.last);
        self.sent += other.sent;
        self.records += other.records;
        self.bytes += other.bytes;
        self.latency += other.latency;
        self
    }

    /// Counts a record that is done now, and was due at `due`.
    pub fn count(&mut self, now: Instant, bytes: usize, due: Option<Instant>) {
        if now < self.from {
            return;
        }
        (self.last, self.records, self.bytes) = (now, self.records + 1, self.bytes + bytes as u64);
        if let Some(due) = due {
            self.latency.saturating_record(now.saturating_duration_since(due).as_micros() as u64);
        }
        if now >= self.next_redraw {
            self.next_redraw = now + REDRAW;
            let tail = self.percentiles().map_or(String::new(), |[_, _, (_, p99), ..]| format!("  p99 {p99:.2} ms"));
            let speed = self.bytes as f64 / 1e6 / self.seconds();
            self.progress.set_message(format!(
                "{:.0} s  {} records  {speed:.1} MB/s{tail}",
                self.seconds(),
                self.records
            ));
        }
    }

    /// The last record was done only now.
    pub fn stop_clock(&mut self) {
        self.last = Instant::now();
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

    /// Up to the last record that was counted.
    pub fn seconds(&self) -> f64 {
        (self.last - self.from).as_secs_f64().max(1e-6)
    }

    /// In milliseconds.
    pub fn percentiles(&self) -> Option<[(&'static str, f64); 5]> {
        let quantiles = [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];
        (!self.latency.is_empty())
            .then(|| quantiles.map(|(name, at)| (name, self.latency.value_at_quantile(at) as f64 / 1000.0)))
    }
}
