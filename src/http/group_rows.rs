//! The groups on the dashboard, as JSON. `null` always means unknown.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use abreast_record::PartitionId;
use serde_json::{Value, json};

use super::known_groups::KnownGroup;
use crate::broker::LeaderLogs;
use crate::groups::GroupProgress;
use crate::metadata::Image;

const MAX_GROUPS: usize = 200;
/// The details of a group show this many of its partitions.
const MAX_PARTITIONS: usize = 500;

/// The partitions in which a group has an offset, or that one of its listed members reads.
pub(super) fn partitions_of(group: &GroupProgress) -> impl Iterator<Item = PartitionId> {
    let assigned = group.member_list.iter().flat_map(|member| member.partitions.iter().copied());
    group.committed().map(|(id, _)| id).chain(assigned)
}

/// One row for each group. The groups whose lag is unknown come first, and then those with the most lag.
pub(super) fn rows(image: &Image, logs: &LeaderLogs, groups: &[GroupProgress], unknown: &[KnownGroup]) -> Vec<Value> {
    let mut totals = Vec::new();
    for group in groups {
        let by_topic = logs.lag_by_topic(image, group);
        let lag: Option<u64> = by_topic.values().map(|total| Some((*total)?.lag)).sum();
        let expired: Option<u64> = by_topic.values().map(|total| Some((*total)?.expired)).sum();
        totals.push((group, !by_topic.is_empty(), lag, expired));
    }
    totals.sort_by_key(|&(group, _, lag, _)| (lag.map(Reverse), &group.name));
    let reported = totals.into_iter().map(|(group, has_offsets, lag, expired)| {
        json!({
            "name": group.name, "state": group.state, "members": group.members, "clients": group.clients,
            "hasOffsets": has_offsets, "lag": lag, "expired": expired,
        })
    });
    let silent = unknown.iter().map(|group| {
        json!({
            "name": group.name, "state": null, "members": null, "clients": [],
            "hasOffsets": true, "lag": null, "expired": null,
        })
    });
    silent.chain(reported).take(MAX_GROUPS).collect()
}

/// A group's members, and its partitions in the same order as the rows.
pub(super) fn details(image: &Image, logs: &LeaderLogs, group: &GroupProgress) -> Value {
    let committed: BTreeMap<_, _> = group.committed().collect();
    let mut readers = BTreeMap::new();
    for member in &group.member_list {
        readers.extend(member.partitions.iter().map(|&id| (id, &member.id)));
    }
    let behind = |id| logs.lag_in(id, *committed.get(&id)?);
    let ids: BTreeSet<_> = partitions_of(group).filter(|&id| image.partition(id).is_some()).collect();
    let mut ids: Vec<_> = ids.into_iter().collect();
    ids.sort_by_cached_key(|&id| (!committed.contains_key(&id), behind(id).map(|behind| Reverse(behind.lag))));
    let partitions = ids.iter().take(MAX_PARTITIONS).map(|&id| {
        json!({
            "topic": image.topic_name(id), "index": id.index, "committed": committed.get(&id),
            "highWatermark": logs.get(id).map(|log| log.high_watermark), "member": readers.get(&id),
            "lag": behind(id).map(|behind| behind.lag), "expired": behind(id).map(|behind| behind.expired),
        })
    });
    let members = group.member_list.iter().map(|member| {
        let with_offsets = member.partitions.iter().filter(|id| committed.contains_key(id));
        let lag: Option<u64> = with_offsets.map(|&id| Some(behind(id)?.lag)).sum();
        json!({"id": member.id, "client": member.client, "host": member.host, "partitions": member.partitions.len(), "lag": lag})
    });
    json!({
        "partitions": partitions.collect::<Vec<_>>(), "partitionCount": ids.len(),
        "members": members.collect::<Vec<_>>(), "memberCount": group.members,
    })
}
