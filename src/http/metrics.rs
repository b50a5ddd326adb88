//! `/metrics`, in Prometheus's text format. `docs/monitoring.md` lists the metrics.
//!
//! The node's own counters are in `crate::metrics`. The rest are read for each scrape, from the metadata and the shards.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use abreast_record::NodeId;
use prometheus::core::{AtomicU64, Collector, GenericGaugeVec, Metric};
use prometheus::proto::{LabelPair, MetricFamily};
use prometheus::{Gauge, IntCounterVec, Opts, Registry, TextEncoder};

use crate::access::grant::ClusterGrant;
use crate::broker::{HighWatermarks, Monitor, ShardStats};
use crate::controller::{NodeState, health};
use crate::metadata::{EventKind, Image, Reason, Release, json_name};
use crate::metrics::{new_registry, register};

/// If the file system does not report its free space in this time, that metric is left out.
const DISK_TIMEOUT: Duration = Duration::from_secs(1);

/// The metrics of one scrape.
struct Scrape(Registry);

impl Scrape {
    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> GenericGaugeVec<AtomicU64> {
        register(&self.0, GenericGaugeVec::new(Opts::new(name, help), labels))
    }

    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        register(&self.0, IntCounterVec::new(Opts::new(name, help), labels))
    }

    fn gauge(&self, name: &str, help: &str, value: impl Into<u64>) {
        self.gauges(name, help, &[]).with_label_values::<&str>(&[]).set(value.into());
    }

    fn counter(&self, name: &str, help: &str, value: u64) {
        self.counters(name, help, &[]).with_label_values::<&str>(&[]).inc_by(value);
    }
}

/// A family of gauges with two labels, or `None` if it has no series.
///
/// The library's `GaugeVec` does not do here. It joins a series' label values with no separator, so it takes group `a1`
/// with topic `b` for group `a` with topic `1b`. It also sorts the labels, which would change the released text.
fn gauges_with_two_labels(
    name: &str,
    help: &str,
    labels: [&str; 2],
    series: impl IntoIterator<Item = ([String; 2], u64)>,
) -> Option<MetricFamily> {
    let gauge = Gauge::new(format!("abreast_{name}"), help).expect("the name is valid");
    let label_pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    let metrics = series.into_iter().map(|(label_values, value)| {
        gauge.set(value as f64);
        let mut metric = gauge.metric();
        metric.set_label(labels.into_iter().zip(label_values).map(label_pair).collect());
        metric
    });
    let mut family = gauge.collect().pop()?;
    family.set_metric(metrics.collect());
    Some(family).filter(|family| !family.get_metric().is_empty())
}

pub(super) async fn render(monitor: &Monitor, grant: ClusterGrant) -> String {
    let image = monitor.image();
    let scrape = Scrape(new_registry());
    let mut lag_families = Vec::new();
    add_node(&scrape, monitor).await;
    // A node without metadata would report zeros, which would look like good news.
    if image.version > 0 {
        add_cluster(&scrape, &image);
        add_events(&scrape, &image);
        let me = monitor.node_id();
        let held: Vec<_> =
            image.all_partitions().filter(|(_, state)| state.replicas.contains(&me)).map(|(id, _)| id).collect();
        let stats = monitor.node_stats(grant, &image, me, &held, true).await;
        add_shard_stats(&scrape, &stats);
        lag_families.extend(replica_lags(&image, &stats));
        let high_watermarks = HighWatermarks::fetch(monitor, grant, &image, &stats.groups).await;
        lag_families.extend(group_lags(&image, &stats, &high_watermarks));
    }
    let families = [scrape.0.gather(), lag_families, monitor.shared.metrics.registry.gather()].concat();
    TextEncoder::new().encode_to_string(&families).expect("every family has a name and a metric")
}

async fn add_node(scrape: &Scrape, monitor: &Monitor) {
    let me = monitor.node_id();
    let controller = monitor.active_controller();
    let info = scrape.gauges("info", "This node's id and version. The value is always 1.", &["node", "version"]);
    info.with_label_values(&[me.to_string(), Release::this_build().version]).set(1);
    scrape.gauge("ready", "Whether this node serves.", monitor.is_ready());
    scrape.gauge("controller_known", "Whether this node reaches an active controller.", controller.is_some());
    scrape.gauge("controller_active", "Whether this node is the active controller.", controller == Some(me));
    let expiry = monitor.shared.certificate_expiry.load(Relaxed);
    scrape.gauge("certificate_expiry_timestamp_seconds", "When this node's certificate expires.", expiry);

    let path = monitor.shared.config.node.data_directory.clone();
    let space = tokio::task::spawn_blocking(move || nix::sys::statvfs::statvfs(&path));
    if let Ok(Ok(Ok(space))) = tokio::time::timeout(DISK_TIMEOUT, space).await {
        let bytes = |blocks| blocks * space.fragment_size();
        scrape.gauge("disk_size_bytes", "The size of the data directory's file system.", bytes(space.blocks()));
        scrape.gauge("disk_free_bytes", "The free space on that file system.", bytes(space.blocks_available()));
    }
}

fn add_cluster(scrape: &Scrape, image: &Image) {
    let health = health(image, None);
    let counts = health.partitions;
    scrape.gauge("partitions", "Partitions in the cluster.", counts.total);
    scrape.gauge("under_replicated_partitions", "Partitions with a replica out of sync.", counts.under_replicated);
    scrape.gauge(
        "at_min_isr_partitions",
        "Under-replicated partitions with exactly min.insync.replicas in sync.",
        counts.at_minimum,
    );
    scrape.gauge(
        "under_min_isr_partitions",
        "Partitions with fewer than min.insync.replicas in sync, where acks=all fails.",
        counts.under_minimum,
    );
    scrape.gauge("offline_partitions", "Partitions with no leader.", counts.offline);
    scrape.gauge("moving_partitions", "Partitions whose replicas are being moved.", counts.moving);
    let nodes = scrape.gauges("nodes", "Nodes in the cluster, by state.", &["state"]);
    for state in [NodeState::Active, NodeState::Starting, NodeState::Stopped, NodeState::Silent] {
        nodes
            .with_label_values(&[json_name(state)])
            .set(health.nodes.iter().filter(|node| node.state == state).count() as u64);
    }
    scrape.gauge("voters", "Controller voters.", image.voters.len() as u64);
    let live_voters = image.voters.values().filter(|voter| voter.is_live).count();
    scrape.gauge("live_voters", "Controller voters that the active controller hears from.", live_voters as u64);
}

fn add_events(scrape: &Scrape, image: &Image) {
    use Reason::*;
    let total = |kind| image.events_by_kind.get(&kind).map_or(0, |by_reason| by_reason.values().sum());
    // The usual reasons are reported from 0, because Prometheus would not see the first rise of a series that began at 1.
    let by_reason = |name, help, kind, usual: &[Reason]| {
        let counters = scrape.counters(name, help, &["reason"]);
        let counted = image.events_by_kind.get(&kind).into_iter().flatten().map(|(&reason, &count)| (reason, count));
        for (reason, count) in usual.iter().map(|&reason| (reason, 0)).chain(counted) {
            counters.with_label_values(&[json_name(reason)]).inc_by(count);
        }
    };
    let usual = [Stalled, Lagged, Silent, Fenced, Restarted, Damaged, Shutdown, Moved];
    by_reason("isr_shrinks_total", "Replicas that have left an ISR.", EventKind::IsrLeave, &usual);
    scrape.counter("isr_expands_total", "Replicas that have joined an ISR.", total(EventKind::IsrJoin));
    let usual = [Fenced, HandedOver, Shutdown, Preferred, LogsCompared, UncleanElection];
    by_reason("leader_elections_total", "Changes of a partition's leader.", EventKind::Leader, &usual);
    scrape.counter("controller_elections_total", "Changes of the active controller.", total(EventKind::Controller));
    scrape.counter("possible_losses_total", "Elections that may have lost committed records.", image.possible_losses());
    scrape.counter("damaged_replicas_total", "Reports of damage on a disk.", total(EventKind::Damage));
}

fn add_shard_stats(scrape: &Scrape, stats: &ShardStats) {
    let log_size: u64 = stats.logs.iter().map(|log| log.size_bytes).sum();
    scrape.gauge("log_size_bytes", "The size of this node's replicas.", log_size);
    let members = scrape.gauges("group_members", "The members of a group that this node coordinates.", &["group"]);
    for group in &stats.groups {
        members.with_label_values(&[&group.name]).set(group.members as u64);
    }
    scrape.gauge(
        "groups_left_out",
        "Groups that are not reported, because there are too many.",
        stats.groups_left_out as u64,
    );
}

fn replica_lags(image: &Image, stats: &ShardStats) -> Option<MetricFamily> {
    let mut lags = BTreeMap::<(&str, NodeId), u64>::new();
    for log in &stats.logs {
        let Some(topic) = image.topics.get(&log.partition.topic) else { continue };
        log.lags.iter().for_each(|&(follower, lag)| *lags.entry((&topic.name, follower)).or_default() += lag);
    }
    let series = lags.into_iter().map(|((topic, follower), lag)| ([topic.into(), follower.to_string()], lag));
    let help = "How far a follower is behind, summed over the partitions that this node leads.";
    gauges_with_two_labels("replica_lag_records", help, ["topic", "replica"], series)
}

fn group_lags(image: &Image, stats: &ShardStats, high_watermarks: &HighWatermarks) -> Option<MetricFamily> {
    let series = stats.groups.iter().flat_map(|group| {
        let lags = high_watermarks.lag_of(image, group).into_iter();
        lags.map(|(topic, lag)| ([group.name.to_string(), topic.to_string()], lag))
    });
    let help = "How far a group that this node coordinates is behind.";
    gauges_with_two_labels("group_lag_records", help, ["group", "topic"], series)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_whose_label_values_join_to_the_same_text_stay_apart() {
        let series = [(["t1".into(), "1".into()], 5), (["t".into(), "11".into()], 7)];
        let family = gauges_with_two_labels("lag", "Help.", ["topic", "replica"], series).unwrap();
        let text = TextEncoder::new().encode_to_string(&[family]).unwrap();
        let lines: Vec<_> = text.lines().skip(1).collect();
        let expected = [
            "# TYPE abreast_lag gauge",
            r#"abreast_lag{topic="t1",replica="1"} 5"#,
            r#"abreast_lag{topic="t",replica="11"} 7"#,
        ];
        assert_eq!(lines, expected);
    }
}
