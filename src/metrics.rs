//! What a node counts as it works. Figures that can be read from the metadata or from replicas are not kept here.
//!
//! A shard counts into its own [`ShardMetrics`], which needs no atomic operation, and adds those counts to the node's
//! [`Metrics`] a few times a second and whenever the metrics are read.

use prometheus::core::{Collector, Metric};
use prometheus::local::{LocalHistogram, LocalIntCounter};
use prometheus::{
    Counter, CounterVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntGauge, IntGaugeVec, Opts, Registry,
};
use serde::{Deserialize, Serialize};

/// The upper bound of each bucket of a latency histogram, except the last bucket, which has no bound.
pub const BOUNDS_MICROS: [u64; 18] = [
    25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    2_500_000, 10_000_000, 30_000_000,
];

/// An empty registry whose metrics are all named `abreast_...`.
pub fn new_registry() -> Registry {
    Registry::new_custom(Some("abreast".into()), None).expect("the prefix is not empty")
}

/// Adds a metric that has just been made to a registry, and returns it.
pub fn register<C: Collector + Clone + 'static>(registry: &Registry, made: prometheus::Result<C>) -> C {
    let metric = made.expect("the names of metrics and labels are valid");
    registry.register(Box::new(metric.clone())).expect("no two metrics have the same name");
    metric
}

/// The counters and histograms of the whole node.
pub struct Metrics {
    pub registry: Registry,
    pub failed_logins: IntCounter,
    pub denied_requests: IntCounter,
    pub refused_connections: IntCounter,
    pub bytes_consumed: IntCounter,
    /// For each kind of quota, in the order of `QuotaKind`.
    pub throttled_seconds: [Counter; 4],
    pub mirror_bytes: IntCounter,
    records_produced: IntCounter,
    bytes_produced: IntCounter,
    replication_sent: IntCounter,
    replication_received: IntCounter,
    replication_links: [IntGauge; 2],
    queue: Histogram,
    disk: Histogram,
    followers: Histogram,
    whole: Histogram,
}

/// What one shard has counted since it last called [`flush`](Self::flush). The histograms are in seconds.
pub struct ShardMetrics {
    pub records_produced: LocalIntCounter,
    pub bytes_produced: LocalIntCounter,
    pub replication_sent: LocalIntCounter,
    pub replication_received: LocalIntCounter,
    /// The whole node's open links to leaders, on QUIC and on TCP.
    pub replication_links: [IntGauge; 2],
    /// From a batch's arrival until its replica takes it.
    pub queue: LocalHistogram,
    /// From then until the leader has written it.
    pub disk: LocalHistogram,
    /// From then until it is committed. Only for `acks=all`.
    pub followers: LocalHistogram,
    /// All three stages together.
    pub whole: LocalHistogram,
}

/// A node's traffic since it started, for the dashboard. Nodes send this to each other as JSON.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MetricsSnapshot {
    pub records_produced: u64,
    pub bytes_produced: u64,
    pub bytes_consumed: u64,
    pub replication_sent: u64,
    pub replication_received: u64,
    pub queue: HistogramSnapshot,
    pub disk: HistogramSnapshot,
    pub followers: HistogramSnapshot,
    pub whole: HistogramSnapshot,
}

/// How many samples fell into each bucket of [`BOUNDS_MICROS`]. The counts are not cumulative.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HistogramSnapshot {
    pub buckets: [u64; BOUNDS_MICROS.len() + 1],
    pub total_micros: u64,
}

impl Default for Metrics {
    fn default() -> Metrics {
        let registry = new_registry();
        let counter = |name, help| register(&registry, IntCounter::new(name, help));
        let bounds = BOUNDS_MICROS.map(|micros| micros as f64 / 1e6);
        let latency = |name, help| HistogramOpts::new(name, help).buckets(bounds.into());
        let stages = latency(
            "produce_stage_seconds",
            "How long a batch waited for its replica, then for the leader's disk, and then for the followers.",
        );
        let stages = register(&registry, HistogramVec::new(stages, &["stage"]));
        let whole = latency("produce_seconds", "How long a batch waited in all the stages together.");
        let links = Opts::new("replication_links", "Open links on which this node fetches from leaders.");
        let links = register(&registry, IntGaugeVec::new(links, &["transport"]));
        let throttled = Opts::new("throttled_seconds_total", "How long connections have waited for their quotas.");
        let throttled = register(&registry, CounterVec::new(throttled, &["quota"]));
        Metrics {
            mirror_bytes: counter(
                "mirror_copied_bytes_total",
                "Bytes of batches that this node has fetched from the mirror's source.",
            ),
            throttled_seconds: ["produce", "fetch", "request", "connection"]
                .map(|kind| throttled.with_label_values(&[kind])),
            replication_links: ["quic", "tcp"].map(|transport| links.with_label_values(&[transport])),
            failed_logins: counter(
                "failed_logins_total",
                "Logins refused for a wrong password or for too many failures.",
            ),
            denied_requests: counter("denied_requests_total", "Requests refused because the user lacked the right."),
            refused_connections: counter(
                "refused_connections_total",
                "Connections over a limit, and failed TLS handshakes on TCP.",
            ),
            records_produced: counter("produced_records_total", "Records that this node appended as a leader."),
            bytes_produced: counter(
                "client_received_bytes_total",
                "Bytes of batches that this node appended as a leader.",
            ),
            bytes_consumed: counter("client_sent_bytes_total", "Bytes of batches read for consumers."),
            replication_sent: counter("replication_sent_bytes_total", "Bytes of batches sent to followers."),
            replication_received: counter(
                "replication_received_bytes_total",
                "Bytes of batches received from leaders.",
            ),
            queue: stages.with_label_values(&["queue"]),
            disk: stages.with_label_values(&["disk"]),
            followers: stages.with_label_values(&["followers"]),
            whole: register(&registry, Histogram::with_opts(whole)),
            registry,
        }
    }
}

impl Metrics {
    pub fn for_shard(&self) -> ShardMetrics {
        ShardMetrics {
            records_produced: self.records_produced.local(),
            bytes_produced: self.bytes_produced.local(),
            replication_sent: self.replication_sent.local(),
            replication_received: self.replication_received.local(),
            replication_links: self.replication_links.clone(),
            queue: self.queue.local(),
            disk: self.disk.local(),
            followers: self.followers.local(),
            whole: self.whole.local(),
        }
    }

    pub fn snapshot(&self) -> MetricsSnapshot {
        MetricsSnapshot {
            records_produced: self.records_produced.get(),
            bytes_produced: self.bytes_produced.get(),
            bytes_consumed: self.bytes_consumed.get(),
            replication_sent: self.replication_sent.get(),
            replication_received: self.replication_received.get(),
            queue: HistogramSnapshot::of(&self.queue),
            disk: HistogramSnapshot::of(&self.disk),
            followers: HistogramSnapshot::of(&self.followers),
            whole: HistogramSnapshot::of(&self.whole),
        }
    }
}

impl ShardMetrics {
    /// Adds the shard's counts to the node's.
    pub fn flush(&self) {
        let counters =
            [&self.records_produced, &self.bytes_produced, &self.replication_sent, &self.replication_received];
        counters.into_iter().for_each(LocalIntCounter::flush);
        [&self.queue, &self.disk, &self.followers, &self.whole].into_iter().for_each(LocalHistogram::flush);
    }
}

impl HistogramSnapshot {
    fn of(histogram: &Histogram) -> HistogramSnapshot {
        let metric = histogram.metric();
        let histogram = metric.get_histogram();
        let up_to = |index: usize| {
            histogram.get_bucket().get(index).map_or(histogram.get_sample_count(), |bucket| bucket.cumulative_count())
        };
        HistogramSnapshot {
            buckets: std::array::from_fn(|index| up_to(index) - index.checked_sub(1).map_or(0, up_to)),
            total_micros: (histogram.get_sample_sum() * 1e6).round() as u64,
        }
    }
}
