//! `/metrics`, in Prometheus's text format. `docs/monitoring.md` lists them.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use abreast_net::admin::NodeState;
use abreast_record::NodeId;
use prometheus::TextEncoder;
use prometheus::proto::{self, MetricFamily, MetricType};

use super::lag::HighWatermarks;
use crate::controller::{Image, Kind, Reason, health, json_name};
use crate::node::{Findings, Observer};
use crate::replica::{BOUNDS_MICROS, Spread};

const DISK_WAIT: Duration = Duration::from_secs(1);

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
struct Page(Vec<MetricFamily>);

impl Page {
    fn add(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<(Labels, proto::Metric)>) {
        let labelled = metrics.into_iter().map(|(labels, mut metric)| {
            let pairs = labels.into_iter().map(|(name, value)| {
                let mut pair = proto::LabelPair::default();
                pair.set_name(name.into());
                pair.set_value(value);
                pair
            });
            metric.set_label(pairs.collect());
            metric
        });
        let mut family = MetricFamily::default();
        family.set_name(format!("abreast_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(labelled.collect());
        self.0.extend(Some(family).filter(|family| !family.get_metric().is_empty()));
    }

    /// It is a counter if its name ends in `_total`, and otherwise a gauge.
    fn each(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let metrics = values.into_iter().map(|(labels, value)| {
            let (mut metric, mut counter, mut gauge) = <(proto::Metric, proto::Counter, proto::Gauge)>::default();
            counter.set_value(value as f64);
            gauge.set_value(value as f64);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            (labels, metric)
        });
        self.add(
            name,
            help,
            if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE },
            metrics.collect(),
        );
    }

    fn one(&mut self, name: &str, help: &str, value: impl Into<u64>) {
        self.each(name, help, [(Labels::new(), value.into())]);
    }

    fn spreads<const N: usize>(&mut self, name: &str, help: &str, spreads: [(Labels, Spread); N]) {
        let metrics = spreads.map(|(labels, spread)| {
            let buckets = BOUNDS_MICROS.iter().enumerate().map(|(at, &bound)| {
                let mut bucket = proto::Bucket::default();
                bucket.set_upper_bound(bound as f64 / 1e6);
                bucket.set_cumulative_count(spread.buckets[..=at].iter().sum());
                bucket
            });
            let (mut metric, mut histogram) = <(proto::Metric, proto::Histogram)>::default();
            histogram.set_bucket(buckets.collect());
            histogram.set_sample_count(spread.buckets.iter().sum());
            histogram.set_sample_sum(spread.total_micros as f64 / 1e6);
            metric.set_histogram(histogram);
            (labels, metric)
        });
        self.add(name, help, MetricType::HISTOGRAM, metrics.into());
    }
}

pub(super) async fn render(node: &Observer) -> String {
    let (image, mut page) = (node.image(), Page::default());
    of_node(&mut page, node).await;
    of_traffic(&mut page, node);
    // Before it has any metadata, zeros would pass for good news.
    if image.version > 0 {
        of_cluster(&mut page, &image);
        let held: Vec<_> =
            image.each_partition().filter(|(_, state)| state.replicas.contains(&node.me())).map(|(id, _)| id).collect();
        let found = node.survey(&image, node.me(), &held, true).await;
        of_lag(&mut page, &image, &found, &HighWatermarks::ask(node, &image, &found.groups).await);
    }
    TextEncoder::new().encode_to_string(&page.0).expect("every family has a name and a metric")
}

async fn of_node(page: &mut Page, node: &Observer) {
    let (commons, controller) = (&node.commons, node.active_controller());
    let about = vec![("node", node.me().to_string()), ("version", env!("CARGO_PKG_VERSION").into())];
    page.each("info", "Always 1.", [(about, 1)]);
    page.one("ready", "Whether this node serves.", node.is_ready());
    page.one("controller_known", "Whether this node reaches an active controller.", controller.is_some());
    page.one("controller_active", "Whether this node is the active controller.", controller == Some(node.me()));
    let expiry = commons.certificate_expiry.load(Relaxed);
    page.one("certificate_expiry_timestamp_seconds", "When this node's certificate expires.", expiry);
    page.one(
        "failed_logins_total",
        "Logins with a wrong password, or after too many.",
        commons.guard.failed_logins.get(),
    );
    page.one("denied_requests_total", "Things asked for without the right.", commons.guard.denied_requests.get());
    let refused = commons.guard.refused_connections.get();
    page.one("refused_connections_total", "Connections over a limit, and failed TLS handshakes on TCP.", refused);

    let path = commons.config.node.data_directory.clone();
    let looking = tokio::task::spawn_blocking(move || nix::sys::statvfs::statvfs(&path));
    if let Ok(Ok(Ok(space))) = tokio::time::timeout(DISK_WAIT, looking).await {
        page.one("disk_size_bytes", "Of the data directory's file system.", space.blocks() * space.fragment_size());
        page.one("disk_free_bytes", "What is left of that.", space.blocks_available() * space.fragment_size());
    }
}

fn of_traffic(page: &mut Page, node: &Observer) {
    let readings = node.commons.readings();
    page.one("produced_records_total", "Records that this node appended as a leader.", readings.records_produced);
    page.one("client_received_bytes_total", "Their batches' bytes.", readings.bytes_produced);
    page.one("client_sent_bytes_total", "Bytes of batches read for consumers.", readings.bytes_consumed);
    page.one("replication_sent_bytes_total", "Bytes of batches sent to followers.", readings.replication_sent);
    page.one("replication_received_bytes_total", "Bytes of batches taken from leaders.", readings.replication_received);
    let stages = [("queue", readings.queue), ("disk", readings.disk), ("followers", readings.followers)];
    let stages = stages.map(|(stage, spread)| (vec![("stage", stage.into())], spread));
    page.spreads(
        "produce_stage_seconds",
        "A batch's wait for its replica, then the leader's disk, then the followers.",
        stages,
    );
    page.spreads("produce_seconds", "All of those together.", [(Labels::new(), readings.whole)]);
}

fn of_cluster(page: &mut Page, image: &Image) {
    let health = health(image, None);
    let counts = health.partitions;
    page.one("partitions", "In the cluster.", counts.total);
    page.one("under_replicated_partitions", "With a replica out of sync.", counts.under_replicated);
    page.one("at_min_isr_partitions", "Under-replicated, with exactly min.insync.replicas in sync.", counts.at_minimum);
    page.one("under_min_isr_partitions", "With fewer in sync, so that acks=all fails.", counts.under_minimum);
    page.one("offline_partitions", "With no leader.", counts.offline);
    page.one("moving_partitions", "With a move under way.", counts.moving);
    let in_state = |state: NodeState| {
        (vec![("state", state.to_string())], health.nodes.iter().filter(|node| node.state == state).count() as u64)
    };
    page.each(
        "nodes",
        "In the cluster, by state.",
        [NodeState::Active, NodeState::Starting, NodeState::Stopped, NodeState::Silent].map(in_state),
    );
    page.one("voters", "Controller voters.", image.voters.len() as u64);
    page.one(
        "live_voters",
        "Those that the active controller hears.",
        image.voters.values().filter(|it| it.is_live).count() as u64,
    );

    let all = |kind| image.tallies.get(&kind).map_or(0, |by_reason| by_reason.values().sum::<u64>());
    // A series that began at 1 would hide its first rise.
    let by_reason = |kind, usual: &[Reason]| {
        let mut counts: BTreeMap<Reason, u64> = usual.iter().map(|&reason| (reason, 0)).collect();
        counts.extend(image.tallies.get(&kind).into_iter().flatten());
        counts.into_iter().map(|(reason, count)| (vec![("reason", json_name(reason))], count))
    };
    use Reason::*;
    let shrinks = by_reason(Kind::IsrLeave, &[Stalled, Lagged, Silent, Fenced, Restarted, Damaged, Shutdown, Moved]);
    page.each("isr_shrinks_total", "Replicas that have left an ISR.", shrinks);
    page.one("isr_expands_total", "Replicas that have joined one.", all(Kind::IsrJoin));
    let elections = by_reason(Kind::Leader, &[Fenced, HandedOver, Shutdown, Preferred, LogsCompared, UncleanElection]);
    page.each("leader_elections_total", "Changes of a partition's leader.", elections);
    page.one("controller_elections_total", "Changes of the active controller.", all(Kind::Controller));
    page.one("possible_losses_total", "Elections that may have lost committed records.", image.possible_losses());
    page.one("damaged_replicas_total", "Reports of damage on a disk.", all(Kind::Damage));
}

fn of_lag(page: &mut Page, image: &Image, found: &Findings, ends: &HighWatermarks) {
    page.one("log_size_bytes", "Of this node's replicas.", found.logs.iter().map(|log| log.size_bytes).sum::<u64>());
    let mut replicas = BTreeMap::<(&str, NodeId), u64>::new();
    for log in &found.logs {
        let Some(topic) = image.topics.get(&log.partition.topic) else { continue };
        log.lags.iter().for_each(|&(follower, lag)| *replicas.entry((&topic.name, follower)).or_default() += lag);
    }
    let replicas = replicas
        .into_iter()
        .map(|((topic, node), lag)| (vec![("topic", topic.into()), ("replica", node.to_string())], lag));
    page.each(
        "replica_lag_records",
        "How far a follower is behind, over the partitions that this node leads.",
        replicas,
    );

    let lags = found.groups.iter().flat_map(|group| {
        ends.lag_of(image, group)
            .into_iter()
            .map(|(topic, lag)| (vec![("group", group.name.clone()), ("topic", topic.into())], lag))
    });
    page.each("group_lag_records", "How far a group that this node coordinates is behind.", lags);
    let members = found.groups.iter().map(|group| (vec![("group", group.name.clone())], group.members as u64));
    page.each("group_members", "Its members.", members);
    page.one("groups_left_out", "Groups past the limit of what is reported.", found.groups_left_out as u64);
}
