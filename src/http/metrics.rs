//! `/metrics`, in Prometheus's text format. `docs/monitoring.md` lists the metrics.
//!
//! The node's own counters are in `crate::metrics`. The rest are read for each scrape, from the metadata and the shards.
//! A gauge whose value cannot be known at the moment is NaN, so that nobody takes it for good news.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use abreast_net::consuming::GroupLag;
use abreast_record::NodeId;
use prometheus::core::{Collector, Metric};
use prometheus::proto::{LabelPair, MetricFamily};
use prometheus::{Gauge, GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};
use rustc_hash::FxHashMap;

use super::known_groups::{KnownGroup, KnownGroups, coordinator_partitions};
use crate::access::grant::ClusterGrant;
use crate::broker::{GroupQuery, LeaderLogs, MirrorReport, Monitor, ShardStats};
use crate::controller::{NodeState, health};
use crate::metadata::{EventKind, Image, Reason, Release, json_name};
use crate::metrics::{new_registry, register};

/// If the file system does not report its free space in this time, that metric is left out.
const DISK_TIMEOUT: Duration = Duration::from_secs(1);

/// The metrics of one scrape.
struct Scrape(Registry);

impl Scrape {
    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        register(&self.0, GaugeVec::new(Opts::new(name, help), labels))
    }

    fn counters(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        register(&self.0, IntCounterVec::new(Opts::new(name, help), labels))
    }

    fn gauge(&self, name: &str, help: &str, value: impl Into<u64>) {
        self.gauge_if_known(name, help, Some(value.into()));
    }

    fn gauge_if_known(&self, name: &str, help: &str, value: Option<u64>) {
        self.gauges(name, help, &[]).with_label_values::<&str>(&[]).set(or_nan(value));
    }

    fn counter(&self, name: &str, help: &str, value: u64) {
        self.counters(name, help, &[]).with_label_values::<&str>(&[]).inc_by(value);
    }
}

fn or_nan(value: Option<u64>) -> f64 {
    value.map_or(f64::NAN, |value| value as f64)
}

/// A family of gauges with two labels, or `None` if it has no series.
///
/// The library's `GaugeVec` does not do here. It joins a series' label values with no separator, so it takes group `a1`
/// with topic `b` for group `a` with topic `1b`. It also sorts the labels, which would change the released text.
fn gauges_with_two_labels(
    name: &str,
    help: &str,
    labels: [&str; 2],
    series: impl IntoIterator<Item = ([String; 2], Option<u64>)>,
) -> Option<MetricFamily> {
    let gauge = Gauge::new(format!("abreast_{name}"), help).expect("the name is valid");
    let label_pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    let metrics = series.into_iter().map(|(label_values, value)| {
        gauge.set(or_nan(value));
        let mut metric = gauge.metric();
        metric.set_label(labels.into_iter().zip(label_values).map(label_pair).collect());
        metric
    });
    let mut family = gauge.collect().pop()?;
    family.set_metric(metrics.collect());
    Some(family).filter(|family| !family.get_metric().is_empty())
}

pub(super) async fn render(monitor: &Monitor, grant: ClusterGrant, known_groups: &KnownGroups) -> String {
    let image = monitor.image();
    let scrape = Scrape(new_registry());
    let mut lag_families = Vec::new();
    add_node(&scrape, monitor).await;
    // A node without metadata would report zeros, which would look like good news.
    if image.version > 0 {
        add_cluster(&scrape, &image, monitor.active_controller().is_some());
        add_events(&scrape, &image);
        let me = monitor.node_id();
        let held: Vec<_> =
            image.all_partitions().filter(|(_, state)| state.replicas.contains(&me)).map(|(id, _)| id).collect();
        let stats = monitor.node_stats(grant, &image, me, &held, GroupQuery::All { members_of: None }).await;
        let log_size = stats.logs.iter().map(|log| log.size_bytes).sum();
        let log_size = Some(log_size).filter(|_| stats.logs.len() == held.len());
        scrape.gauge_if_known("log_size_bytes", "The size of this node's replicas.", log_size);
        lag_families.extend(replica_lags(&image, me, &stats));
        add_transactions(&scrape, &stats, stats.logs.len() == held.len());
        if image.mirror_overseer() == Some(me) {
            add_mirror(&scrape, stats.mirror.as_ref());
        }

        let read = stats.groups.iter().flat_map(|group| group.committed()).map(|(id, _)| id);
        let logs =
            LeaderLogs::fetch(monitor, grant, &image, read.chain(coordinator_partitions(&image)).collect()).await;
        let (mut answered, silent): (Vec<_>, Vec<_>) =
            coordinator_partitions(&image).partition(|&id| logs.get(id).is_some() && !stats.loading.contains(&id));
        answered.retain(|&id| image.partition(id).is_some_and(|state| state.leader == Some(me)));
        let unknown = known_groups.update(&image, &answered, &stats.groups, &silent);
        let help =
            "Partitions of the offsets topic whose coordinator does not answer, so that their groups are unknown.";
        scrape.gauge("silent_coordinators", help, silent.len() as u64);
        add_groups(&scrape, &stats, &unknown);
        lag_families.extend(group_lags(&image, &stats, &logs, &unknown));
    }
    let families = [scrape.0.gather(), lag_families, monitor.shared.metrics.registry.gather()].concat();
    TextEncoder::new().encode_to_string(&families).expect("every family has a name and a metric")
}

async fn add_node(scrape: &Scrape, monitor: &Monitor) {
    let me = monitor.node_id();
    let controller = monitor.active_controller();
    let info = scrape.gauges("info", "This node's id and version. The value is always 1.", &["node", "version"]);
    info.with_label_values(&[me.to_string(), Release::this_build().version]).set(1.0);
    scrape.gauge("ready", "Whether this node serves.", monitor.is_ready());
    scrape.gauge("controller_known", "Whether this node reaches an active controller.", controller.is_some());
    scrape.gauge("controller_active", "Whether this node is the active controller.", controller == Some(me));
    scrape.gauge("disk_full", "Whether this node refuses writes because its disk is full.", monitor.is_disk_full());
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

/// Without a controller, the metadata does not show which nodes and replicas have failed since.
fn add_cluster(scrape: &Scrape, image: &Image, has_controller: bool) {
    let health = health(image, None, &[]);
    let counts = health.partitions;
    let if_current = |count: usize| has_controller.then_some(count as u64);
    scrape.gauge("partitions", "Partitions in the cluster.", counts.total);
    let conditions = [
        ("under_replicated_partitions", "Partitions with a replica out of sync.", counts.under_replicated),
        (
            "at_min_isr_partitions",
            "Under-replicated partitions with exactly min.insync.replicas in sync.",
            counts.at_minimum,
        ),
        (
            "under_min_isr_partitions",
            "Partitions with fewer than min.insync.replicas in sync, where acks=all fails.",
            counts.under_minimum,
        ),
        ("offline_partitions", "Partitions with no leader.", counts.offline),
        ("moving_partitions", "Partitions whose replicas are being moved.", counts.moving),
    ];
    conditions
        .into_iter()
        .for_each(|(name, help, count)| scrape.gauge_if_known(name, help, if_current(count as usize)));
    let nodes = scrape.gauges("nodes", "Nodes in the cluster, by state.", &["state"]);
    for state in [NodeState::Active, NodeState::Starting, NodeState::Stopped, NodeState::Silent] {
        let count = health.nodes.iter().filter(|node| node.state == state).count();
        nodes.with_label_values(&[json_name(state)]).set(or_nan(if_current(count)));
    }
    scrape.gauge("voters", "Controller voters.", image.voters.len() as u64);
    let live_voters = if_current(image.voters.values().filter(|voter| voter.is_live).count());
    scrape.gauge_if_known("live_voters", "Controller voters that the active controller hears from.", live_voters);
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
    scrape.counter(
        "possible_losses_total",
        "Times that a partition may have lost committed records.",
        image.possible_losses(),
    );
    scrape.counter("damaged_replicas_total", "Reports of damage on a disk.", total(EventKind::Damage));
}

fn add_groups(scrape: &Scrape, stats: &ShardStats, unknown: &[KnownGroup]) {
    let members = scrape.gauges("group_members", "The members of a group that this node coordinates.", &["group"]);
    stats.groups.iter().for_each(|group| members.with_label_values(&[&group.name]).set(group.members as f64));
    unknown.iter().for_each(|group| members.with_label_values(&[&group.name]).set(f64::NAN));
    scrape.gauge(
        "groups_left_out",
        "Groups that are not reported, because there are too many.",
        stats.groups_left_out as u64,
    );
}

fn add_mirror(scrape: &Scrape, report: Option<&MirrorReport>) {
    let gauge =
        |name, help, value: fn(&MirrorReport) -> Option<u64>| scrape.gauge_if_known(name, help, report.and_then(value));
    gauge("mirror_lag_records", "How many of the source's offsets the mirror has yet to copy.", |report| report.lag);
    gauge("mirror_source_records", "How many offsets the mirrored topics have at the source.", |report| report.total);
    gauge("mirror_remaining_seconds", "How long the mirror needs to become level.", |report| report.seconds_left);
    gauge("mirror_problems", "How many problems `abreast mirror status` lists.", |report| Some(report.problem_count));
    let lags = scrape.gauges("mirror_topic_lag_records", "The lag of one mirrored topic.", &["topic"]);
    for topic in report.iter().flat_map(|report| &report.topics) {
        lags.with_label_values(&[&topic.name]).set(or_nan(topic.lag));
    }
}

/// A hanging transaction has no coordinator, so the replicas' own view counts too.
fn add_transactions(scrape: &Scrape, stats: &ShardStats, is_complete: bool) {
    let in_replicas = stats.logs.iter().filter_map(|log| Some(log.blocker?.seen_for_ms));
    let oldest_ms = stats.transactions.iter().map(|open| open.age_ms).chain(in_replicas).max().unwrap_or(0);
    let help = "The age of the oldest open transaction that this node coordinates or has records of.";
    scrape.gauge_if_known("oldest_open_transaction_seconds", help, is_complete.then_some(oldest_ms / 1000));
}

fn replica_lags(image: &Image, me: NodeId, stats: &ShardStats) -> Option<MetricFamily> {
    let logs: FxHashMap<_, _> = stats.logs.iter().map(|log| (log.partition, log)).collect();
    let mut lags = BTreeMap::<(&str, NodeId), Option<u64>>::new();
    for (id, state) in image.all_partitions().filter(|(_, state)| state.leader == Some(me)) {
        for &follower in state.replicas.iter().filter(|&&node| node != me) {
            let reported = logs.get(&id).and_then(|log| log.lags.iter().find(|&&(node, _)| node == follower));
            let total = lags.entry((image.topic_name(id), follower)).or_insert(Some(0));
            *total = total.zip(reported).map(|(total, (_, lag))| total + lag);
        }
    }
    let series = lags.into_iter().map(|((topic, follower), lag)| ([topic.into(), follower.to_string()], lag));
    let help = "How far a follower is behind, summed over the partitions that this node leads.";
    gauges_with_two_labels("replica_lag_records", help, ["topic", "replica"], series)
}

fn group_lags(image: &Image, stats: &ShardStats, logs: &LeaderLogs, unknown: &[KnownGroup]) -> Vec<MetricFamily> {
    let mut lags = Vec::new();
    for group in &stats.groups {
        lags.extend(logs.lag_by_topic(image, group).into_iter().map(|(topic, lag)| ([&*group.name, topic], lag)));
    }
    for group in unknown {
        let topics = group.topics.iter().filter_map(|id| image.topics.get(id));
        lags.extend(topics.map(|topic| ([&*group.name, &*topic.name], None)));
    }
    let family = |name, help, value: fn(GroupLag) -> u64| {
        let series = lags.iter().map(|&(labels, lag)| (labels.map(String::from), lag.map(value)));
        gauges_with_two_labels(name, help, ["group", "topic"], series)
    };
    let lag = family("group_lag_records", "How far a group that this node coordinates is behind.", |it| it.lag);
    let expired =
        family("group_expired_records", "Records that were deleted before the group read them.", |it| it.expired);
    lag.into_iter().chain(expired).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_whose_label_values_join_to_the_same_text_stay_apart() {
        let series = [(["t1".into(), "1".into()], Some(5)), (["t".into(), "11".into()], None)];
        let family = gauges_with_two_labels("lag", "Help.", ["topic", "replica"], series).unwrap();
        let text = TextEncoder::new().encode_to_string(&[family]).unwrap();
        let lines: Vec<_> = text.lines().skip(1).collect();
        let expected = [
            "# TYPE abreast_lag gauge",
            r#"abreast_lag{topic="t1",replica="1"} 5"#,
            r#"abreast_lag{topic="t",replica="11"} NaN"#,
        ];
        assert_eq!(lines, expected);
    }
}
