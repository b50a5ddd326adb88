//! What the dashboard shows, as JSON. Only the dashboard of the same version reads it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use crate::metadata::OFFSETS_TOPIC;
use abreast_record::{NodeId, PartitionId};
use futures_util::future::join_all;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::access::grant::ClusterGrant;
use crate::broker::{HighWatermarks, LogStats, Monitor};
use crate::controller::{health, is_under_replicated};
use crate::groups::GroupProgress;
use crate::metadata::Image;
use crate::metrics::BOUNDS_MICROS;

const PAGE_LEN: usize = 2000;
const MOST_GROUPS: usize = 200;
const MOST_EVENTS: usize = 2000;

#[derive(Default)]
struct Query {
    /// Part of a topic's name.
    filter: String,
    only_unwell: bool,
    page: usize,
    events_from: u64,
}

impl Query {
    fn parse(text: &str) -> Query {
        let mut query = Query::default();
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            match &*name {
                "filter" => query.filter = value.into_owned(),
                "unwell" => query.only_unwell = value == "true",
                "page" => query.page = value.parse().unwrap_or(0),
                "events" => query.events_from = value.parse().unwrap_or(0),
                _ => {}
            }
        }
        query
    }

    /// In order of name, with the cluster's own topic last.
    fn partitions(&self, image: &Image) -> Vec<PartitionId> {
        let mut topics: Vec<_> =
            image.topics_by_name().filter(|topic| topic.name.contains(self.filter.trim())).collect();
        topics.sort_by_key(|topic| &*topic.name == OFFSETS_TOPIC);
        let partitions = topics.into_iter().flat_map(|topic| topic.all_partitions());
        let wanted =
            partitions.filter(|(_, state)| !self.only_unwell || is_under_replicated(state) || state.moving.is_some());
        wanted.map(|(id, _)| id).collect()
    }
}

fn partition(image: &Image, id: PartitionId, logs: &FxHashMap<(NodeId, PartitionId), LogStats>) -> Option<Value> {
    let (topic, state) = (image.topics.get(&id.topic)?, image.partition(id)?);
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

/// The furthest behind first.
async fn groups(node: &Monitor, grant: ClusterGrant, image: &Image, groups: &[GroupProgress]) -> Vec<Value> {
    let ends = HighWatermarks::fetch(node, grant, image, groups).await;
    let mut lagging: Vec<_> = groups.iter().map(|group| (group, ends.lag_of(image, group))).collect();
    lagging.sort_by_cached_key(|(group, lags)| (std::cmp::Reverse(lags.values().sum::<u64>()), &group.name));
    let shown = lagging.into_iter().take(MOST_GROUPS).map(|(group, lags)| {
        json!({"name": group.name, "state": group.state, "members": group.members, "clients": group.clients, "lags": lags})
    });
    shown.collect()
}

fn events(image: &Image, from: u64) -> Vec<Value> {
    let latest = image.events.iter().rev().take(MOST_EVENTS.min(image.event_count.saturating_sub(from) as usize));
    latest
        .map(|it| json!({"time": it.time, "kind": it.kind, "text": it.text, "isAlarming": it.is_alarming()}))
        .collect()
}

pub(super) async fn render(node: &Monitor, grant: ClusterGrant, query: &str) -> String {
    let (image, query) = (node.image(), Query::parse(query));
    let (matching, health) = (query.partitions(&image), health(&image, node.active_controller()));
    let page = query.page.min(matching.len().saturating_sub(1) / PAGE_LEN);
    let shown = matching.chunks(PAGE_LEN).nth(page).unwrap_or_default();

    let mut asked: BTreeMap<NodeId, Vec<PartitionId>> = image.nodes.keys().map(|&id| (id, Vec::new())).collect();
    for &id in shown {
        image
            .partition(id)
            .iter()
            .flat_map(|state| &state.replicas)
            .for_each(|&holder| asked.entry(holder).or_default().push(id));
    }
    let stats = join_all(asked.iter().map(|(&id, logs)| node.node_stats(grant, &image, id, logs, true)));
    let (findings, releases) = tokio::join!(stats, node.releases(grant, &image));
    let releases: BTreeMap<_, _> = releases.into_iter().collect();
    let (mut logs, mut readings, mut progress, mut left_out) = (FxHashMap::default(), BTreeMap::new(), Vec::new(), 0);
    for (&id, found) in asked.keys().zip(findings) {
        logs.extend(found.logs.into_iter().map(|log| ((id, log.partition), log)));
        readings.extend(found.metrics.map(|it| (id, it)));
        progress.extend(found.groups);
        left_out += found.groups_left_out;
    }
    let overview = json!({
        "cluster": node.shared.config.node.cluster_id.to_string(),
        "me": node.node_id(),
        "time": abreast_record::unix_millis(SystemTime::now()),
        "controller": health.controller,
        "problems": health.problems,
        "counts": health.partitions,
        "nodes": health.nodes,
        "featureLevel": image.level,
        "releases": releases,
        "readings": readings,
        "bounds": BOUNDS_MICROS,
        "page": page,
        "pageLength": PAGE_LEN,
        "matching": matching.len(),
        "partitions": shown.iter().filter_map(|&id| partition(&image, id, &logs)).collect::<Vec<_>>(),
        "groupCount": progress.len() + left_out,
        "groups": groups(node, grant, &image, &progress).await,
        "events": events(&image, query.events_from),
        "eventCount": image.event_count,
    });
    overview.to_string()
}
