//! What the dashboard shows, as JSON. Only the dashboard of the same release reads this JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use abreast_record::{NodeId, PartitionId};
use futures_util::future::join_all;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::event_lines::event_lines;
use super::filter::Filter;
use super::known_groups::{KnownGroups, coordinator_partitions};
use super::{group_rows, transaction_rows};
use crate::access::grant::ClusterGrant;
use crate::broker::{GroupQuery, LeaderLogs, LogStats, MirrorReport, Monitor, TransactionStats};
use crate::controller::{health, is_under_replicated};
use crate::groups::GroupProgress;
use crate::metadata::{Image, is_internal_topic};
use crate::metrics::{BOUNDS_MICROS, MetricsSnapshot};

const PAGE_LEN: usize = 2000;

/// The query string of `/dashboard/overview`.
#[derive(Default)]
struct Query {
    filter: Filter,
    /// Only partitions that are under-replicated or being reassigned are shown.
    only_unhealthy: bool,
    page: usize,
    /// Runs of similar events are not merged.
    every_event: bool,
    /// The group whose partitions and members are shown.
    group: Option<String>,
}

impl Query {
    fn parse(text: &str) -> Query {
        let mut query = Query::default();
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            match &*name {
                "filter" => query.filter = Filter::new(&value),
                "unwell" => query.only_unhealthy = value == "true",
                "page" => query.page = value.parse().unwrap_or(0),
                "every-event" => query.every_event = value == "true",
                "group" => query.group = Some(value.into_owned()),
                _ => {}
            }
        }
        query
    }

    /// The matching partitions in order of topic name, with the internal topics last.
    fn partitions(&self, image: &Image) -> Vec<PartitionId> {
        let mut topics: Vec<_> = image.topics_by_name().collect();
        topics.sort_by_key(|topic| is_internal_topic(&topic.name));
        let partitions = topics.into_iter().flat_map(|topic| {
            let is_match = self.filter.partitions_of(&topic.name);
            topic.all_partitions().filter(move |(id, _)| is_match(id.index))
        });
        let matching = partitions
            .filter(|(_, state)| !self.only_unhealthy || is_under_replicated(state) || state.moving.is_some());
        matching.map(|(id, _)| id).collect()
    }
}

/// What the brokers have reported for one overview.
#[derive(Default)]
struct Reports {
    logs: FxHashMap<(NodeId, PartitionId), LogStats>,
    /// Only the brokers that answered are here.
    metrics: BTreeMap<NodeId, MetricsSnapshot>,
    dashboard_urls: BTreeMap<NodeId, String>,
    groups: Vec<GroupProgress>,
    groups_left_out: usize,
    loading: BTreeSet<PartitionId>,
    transactions: Vec<TransactionStats>,
    mirror: Option<MirrorReport>,
}

impl Reports {
    /// Asks every broker about its groups, and about its replicas of the `shown` partitions and of the offsets topic.
    async fn collect(
        monitor: &Monitor,
        grant: ClusterGrant,
        image: &Image,
        shown: &[PartitionId],
        query: &Query,
    ) -> Reports {
        let mut logs_by_node: BTreeMap<NodeId, Vec<PartitionId>> =
            image.nodes.keys().map(|&id| (id, Vec::new())).collect();
        for id in shown.iter().copied().chain(coordinator_partitions(image)).collect::<BTreeSet<_>>() {
            let replicas = image.partition(id).into_iter().flat_map(|state| &state.replicas);
            replicas.for_each(|&node| logs_by_node.entry(node).or_default().push(id));
        }
        let groups = GroupQuery::All { members_of: query.group.as_deref() };
        let requests = logs_by_node.iter().map(|(&id, logs)| monitor.node_stats(grant, image, id, logs, groups));
        let mut reports = Reports::default();
        for (&id, stats) in logs_by_node.keys().zip(join_all(requests).await) {
            reports.logs.extend(stats.logs.into_iter().map(|log| ((id, log.partition), log)));
            reports.metrics.extend(stats.metrics.map(|metrics| (id, metrics)));
            reports.dashboard_urls.extend(stats.dashboard_url.map(|url| (id, url)));
            reports.groups.extend(stats.groups);
            reports.groups_left_out += stats.groups_left_out;
            reports.transactions.extend(stats.transactions);
            reports.loading.extend(stats.loading);
            reports.mirror = reports.mirror.or(stats.mirror);
        }
        reports
    }

    fn leader_log(&self, image: &Image, id: PartitionId) -> Option<&LogStats> {
        self.logs.get(&(image.partition(id)?.leader?, id))
    }
}

/// Without a controller the metadata may be out of date, so it says nothing about a replica that does not answer.
fn partition(image: &Image, id: PartitionId, reports: &Reports, has_controller: bool) -> Option<Value> {
    let state = image.partition(id)?;
    let end_on = |node| reports.logs.get(&(node, id)).map(|log| log.end);
    let replicas = state.replicas.iter().map(|&node| {
        let role = match () {
            () if end_on(node).is_none() && (state.isr.contains(&node) || !has_controller) => "unknown",
            () if state.leader == Some(node) => "leader",
            () if state.isr.contains(&node) => "in-sync",
            () if state.is_being_added(node) => "joining",
            () => "out",
        };
        json!({"node": node, "role": role, "end": end_on(node)})
    });
    let condition = match () {
        () if state.isr.iter().any(|&node| end_on(node).is_none()) => "unknown",
        () if state.leader.is_none() => "offline",
        () if !state.has_min_isr() => "below minimum",
        () if is_under_replicated(state) => "under-replicated",
        () if state.moving.is_some() => "moving",
        () => "in sync",
    };
    Some(json!({
        "topic": image.topic_name(id),
        "index": id.index,
        "highWatermark": reports.leader_log(image, id).map(|log| log.high_watermark),
        "condition": condition,
        "replicas": replicas.collect::<Vec<_>>(),
    }))
}

pub(super) async fn render(monitor: &Monitor, grant: ClusterGrant, known_groups: &KnownGroups, query: &str) -> String {
    let image = monitor.image();
    let query = Query::parse(query);
    let matching = query.partitions(&image);
    let page = query.page.min(matching.len().saturating_sub(1) / PAGE_LEN);
    let shown = matching.chunks(PAGE_LEN).nth(page).unwrap_or_default();
    let (reports, releases) =
        tokio::join!(Reports::collect(monitor, grant, &image, shown, &query), monitor.releases(grant, &image));
    let releases: BTreeMap<_, _> = releases.into_iter().collect();

    let has_answered = |node: &NodeId| match image.nodes.get(node) {
        Some(_) => reports.metrics.contains_key(node),
        None => releases[node].is_some(),
    };
    let is_expected = |node: &NodeId| image.is_active(*node) || !image.nodes.contains_key(node);
    let silent: Vec<NodeId> =
        releases.keys().copied().filter(|node| is_expected(node) && !has_answered(node)).collect();
    let health = health(&image, monitor.active_controller(), &silent);
    let has_controller = health.controller.is_some();

    let (answered, silent_coordinators): (Vec<_>, Vec<_>) = coordinator_partitions(&image)
        .partition(|&id| reports.leader_log(&image, id).is_some() && !reports.loading.contains(&id));
    let unknown_groups = known_groups.update(&image, &answered, &reports.groups, &silent_coordinators);
    // A leader that has just failed to answer is not waited for a second time.
    let has_live_leader = |&id: &PartitionId| {
        image.partition(id).and_then(|state| state.leader).is_some_and(|leader| !silent.contains(&leader))
    };
    let read = reports.groups.iter().flat_map(group_rows::partitions_of).filter(has_live_leader).collect();
    let leader_logs = LeaderLogs::fetch(monitor, grant, &image, read).await;
    let selected = reports.groups.iter().find(|group| Some(&group.name) == query.group.as_ref());
    let shown_logs = shown.iter().filter_map(|&id| reports.leader_log(&image, id));

    let overview = json!({
        "cluster": monitor.shared.config.node.cluster_id.to_string(),
        "me": monitor.node_id(),
        "time": abreast_record::unix_millis(SystemTime::now()),
        "controller": health.controller,
        "problems": health.problems,
        "possibleLosses": health.possible_losses,
        "counts": health.partitions,
        "nodes": health.nodes,
        "fullDisks": image.full_disks,
        "featureLevel": image.level,
        "releases": releases,
        "dashboards": reports.dashboard_urls,
        "readings": reports.metrics,
        "bounds": BOUNDS_MICROS,
        "page": page,
        "pageLength": PAGE_LEN,
        "matching": matching.len(),
        "partitions": shown.iter().filter_map(|&id| partition(&image, id, &reports, has_controller)).collect::<Vec<_>>(),
        "groupCount": reports.groups.len() + reports.groups_left_out + unknown_groups.len(),
        "silentCoordinators": silent_coordinators.len(),
        "groups": group_rows::rows(&image, &leader_logs, &reports.groups, &unknown_groups),
        "group": selected.map(|group| group_rows::details(&image, &leader_logs, group)),
        "transactions": transaction_rows::rows(&image, &reports.transactions, shown_logs),
        "mirror": image.mirror.as_ref().map(|mirror| json!({
            "source": mirror.options.access.servers,
            "isPaused": mirror.is_paused,
            "report": reports.mirror.clone().unwrap_or_default(),
        })),
        "events": event_lines(&image, &query.filter, !query.every_event),
    });
    overview.to_string()
}
