//! `/metrics`, in Prometheus's text format. `docs/monitoring.md` lists the metrics.
//!
//! The node's own counters are in `crate::metrics`. The rest are read for each scrape, from the metadata and the shards.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use abreast_record::NodeId;
use prometheus::core::{AtomicU64, GenericGaugeVec};
use prometheus::{IntCounterVec, Opts, Registry, TextEncoder};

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

pub(super) async fn render(monitor: &Monitor, grant: ClusterGrant) -> String {
    let image = monitor.image();
    let scrape = Scrape(new_registry());
    add_node(&scrape, monitor).await;
    // A node without metadata would report zeros, which would look like good news.
    if image.version > 0 {
        add_cluster(&scrape, &image);
        add_events(&scrape, &image);
        let me = monitor.node_id();
        let held: Vec<_> =
            image.all_partitions().filter(|(_, state)| state.replicas.contains(&me)).map(|(id, _)| id).collect();
        let stats = monitor.node_stats(grant, &image, me, &held, true).await;
        add_lag(&scrape, &image, &stats, &HighWatermarks::fetch(monitor, grant, &image, &stats.groups).await);
    }
    let mut families = [scrape.0.gather(), monitor.shared.metrics.registry.gather()].concat();
    // The library sorts labels by name. This series was released with `topic` first, and scripts may match on its text.
    let replica_lags = families.iter_mut().filter(|family| family.name() == "abreast_replica_lag_records");
    for metric in replica_lags.flat_map(|family| family.mut_metric()) {
        let labels = metric.take_label().into_iter().rev().collect();
        metric.set_label(labels);
    }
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

fn add_lag(scrape: &Scrape, image: &Image, stats: &ShardStats, high_watermarks: &HighWatermarks) {
    let log_size: u64 = stats.logs.iter().map(|log| log.size_bytes).sum();
    scrape.gauge("log_size_bytes", "The size of this node's replicas.", log_size);

    let mut follower_lags = BTreeMap::<(&str, NodeId), u64>::new();
    for log in &stats.logs {
        let Some(topic) = image.topics.get(&log.partition.topic) else { continue };
        log.lags.iter().for_each(|&(follower, lag)| *follower_lags.entry((&topic.name, follower)).or_default() += lag);
    }
    let help = "How far a follower is behind, summed over the partitions that this node leads.";
    let replica_lag = scrape.gauges("replica_lag_records", help, &["topic", "replica"]);
    for ((topic, follower), lag) in follower_lags {
        replica_lag.with_label_values(&[topic, &follower.to_string()]).set(lag);
    }

    let group_lag = scrape.gauges(
        "group_lag_records",
        "How far a group that this node coordinates is behind.",
        &["group", "topic"],
    );
    let members = scrape.gauges("group_members", "The members of a group that this node coordinates.", &["group"]);
    for group in &stats.groups {
        members.with_label_values(&[&group.name]).set(group.members as u64);
        for (topic, lag) in high_watermarks.lag_of(image, group) {
            group_lag.with_label_values(&[&group.name, topic]).set(lag);
        }
    }
    scrape.gauge(
        "groups_left_out",
        "Groups that are not reported, because there are too many.",
        stats.groups_left_out as u64,
    );
}
