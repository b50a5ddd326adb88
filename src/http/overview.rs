//! What the dashboard shows, as JSON. Only the dashboard of the same release reads this JSON.

use std::collections::BTreeMap;
use std::time::SystemTime;

use abreast_record::{NodeId, PartitionId};
use futures_util::future::join_all;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::access::grant::ClusterGrant;
use crate::broker::{HighWatermarks, LogStats, Monitor};
use crate::controller::{health, is_under_replicated};
use crate::groups::GroupProgress;
use crate::metadata::{Image, OFFSETS_TOPIC};
use crate::metrics::BOUNDS_MICROS;

const PAGE_LEN: usize = 2000;
const MAX_GROUPS: usize = 200;
const MAX_EVENTS: usize = 2000;

/// The query string of `/dashboard/overview`.
#[derive(Default)]
struct Query {
    /// Only topics whose names contain this text are shown.
    filter: String,
    /// Only partitions that are under-replicated or being reassigned are shown.
    only_unhealthy: bool,
    page: usize,
    /// The number of the first event that the page does not have yet.
    events_from: u64,
}

impl Query {
    fn parse(text: &str) -> Query {
        let mut query = Query::default();
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            match &*name {
                "filter" => query.filter = value.into_owned(),
                "unwell" => query.only_unhealthy = value == "true",
                "page" => query.page = value.parse().unwrap_or(0),
                "events" => query.events_from = value.parse().unwrap_or(0),
                _ => {}
            }
        }
        query
    }

    /// The matching partitions in order of topic name, with the offsets topic last.
    fn partitions(&self, image: &Image) -> Vec<PartitionId> {
        let mut topics: Vec<_> =
            image.topics_by_name().filter(|topic| topic.name.contains(self.filter.trim())).collect();
        topics.sort_by_key(|topic| &*topic.name == OFFSETS_TOPIC);
        let partitions = topics.into_iter().flat_map(|topic| topic.all_partitions());
        let matching = partitions
            .filter(|(_, state)| !self.only_unhealthy || is_under_replicated(state) || state.moving.is_some());
        matching.map(|(id, _)| id).collect()
    }
}

fn partition(image: &Image, id: PartitionId, logs: &FxHashMap<(NodeId, PartitionId), LogStats>) -> Option<Value> {
    let topic = image.topics.get(&id.topic)?;
    let state = image.partition(id)?;
    let replicas = state.replicas.iter().map(|&node| {
        let role = match () {
            () if state.leader == Some(node) => "leader",
            () if state.isr.contains(&node) => "in-sync",
            () if state.is_being_added(node) => "joining",
            () => "out",
        };
        json!({"node": node, "role": role, "end": logs.get(&(node, id)).map(|log| log.end)})
    });
    Some(json!({
        "topic": topic.name,
        "index": id.index,
        "highWatermark": state.leader.and_then(|leader| logs.get(&(leader, id))).map(|log| log.high_watermark),
        "isOffline": state.leader.is_none(),
        "isBelowMinimum": !state.has_min_isr(),
        "replicas": replicas.collect::<Vec<_>>(),
    }))
}

/// The groups with the most lag, in descending order of lag.
async fn groups(monitor: &Monitor, grant: ClusterGrant, image: &Image, groups: &[GroupProgress]) -> Vec<Value> {
    let high_watermarks = HighWatermarks::fetch(monitor, grant, image, groups).await;
    let mut lagging: Vec<_> = groups.iter().map(|group| (group, high_watermarks.lag_of(image, group))).collect();
    lagging.sort_by_cached_key(|(group, lags)| (std::cmp::Reverse(lags.values().sum::<u64>()), &group.name));
    let shown = lagging.into_iter().take(MAX_GROUPS).map(|(group, lags)| {
        json!({
            "name": group.name,
            "state": group.state,
            "members": group.members,
            "clients": group.clients,
            "lags": lags,
        })
    });
    shown.collect()
}

/// The events from number `from` on, newest first.
fn events(image: &Image, from: u64) -> Vec<Value> {
    let latest = image.events.iter().rev().take(MAX_EVENTS.min(image.event_count.saturating_sub(from) as usize));
    let shown = latest.map(
        |event| json!({"time": event.time, "kind": event.kind, "text": event.text, "isAlarming": event.is_alarming()}),
    );
    shown.collect()
}

pub(super) async fn render(monitor: &Monitor, grant: ClusterGrant, query: &str) -> String {
    let image = monitor.image();
    let query = Query::parse(query);
    let matching = query.partitions(&image);
    let health = health(&image, monitor.active_controller());
    let page = query.page.min(matching.len().saturating_sub(1) / PAGE_LEN);
    let shown = matching.chunks(PAGE_LEN).nth(page).unwrap_or_default();

    let mut logs_by_node: BTreeMap<NodeId, Vec<PartitionId>> = image.nodes.keys().map(|&id| (id, Vec::new())).collect();
    for &id in shown {
        image
            .partition(id)
            .iter()
            .flat_map(|state| &state.replicas)
            .for_each(|&node| logs_by_node.entry(node).or_default().push(id));
    }
    let requests = join_all(logs_by_node.iter().map(|(&id, logs)| monitor.node_stats(grant, &image, id, logs, true)));
    let (node_stats, releases) = tokio::join!(requests, monitor.releases(grant, &image));
    let releases: BTreeMap<_, _> = releases.into_iter().collect();
    let mut logs = FxHashMap::default();
    let mut metrics_by_node = BTreeMap::new();
    let mut progress = Vec::new();
    let mut groups_left_out = 0;
    for (&id, stats) in logs_by_node.keys().zip(node_stats) {
        logs.extend(stats.logs.into_iter().map(|log| ((id, log.partition), log)));
        metrics_by_node.extend(stats.metrics.map(|metrics| (id, metrics)));
        progress.extend(stats.groups);
        groups_left_out += stats.groups_left_out;
    }
    let overview = json!({
        "cluster": monitor.shared.config.node.cluster_id.to_string(),
        "me": monitor.node_id(),
        "time": abreast_record::unix_millis(SystemTime::now()),
        "controller": health.controller,
        "problems": health.problems,
        "counts": health.partitions,
        "nodes": health.nodes,
        "featureLevel": image.level,
        "releases": releases,
        "readings": metrics_by_node,
        "bounds": BOUNDS_MICROS,
        "page": page,
        "pageLength": PAGE_LEN,
        "matching": matching.len(),
        "partitions": shown.iter().filter_map(|&id| partition(&image, id, &logs)).collect::<Vec<_>>(),
        "groupCount": progress.len() + groups_left_out,
        "groups": groups(monitor, grant, &image, &progress).await,
        "events": events(&image, query.events_from),
        "eventCount": image.event_count,
    });
    overview.to_string()
}
