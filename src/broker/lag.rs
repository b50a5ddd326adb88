//! How far groups are behind. A group's offsets are with its coordinator, and the high watermarks with each leader.

use std::collections::{BTreeMap, BTreeSet};

use abreast_net::consuming::group_lag;
use abreast_record::{NodeId, Offset, PartitionId};
use futures_util::future::join_all;
use rustc_hash::FxHashMap;

use super::Monitor;
use crate::access::grant::ClusterGrant;
use crate::groups::GroupProgress;
use crate::metadata::Image;

/// The high watermarks of the partitions that some groups read, as far as their leaders reported them.
pub struct HighWatermarks(FxHashMap<PartitionId, Offset>);

impl HighWatermarks {
    /// Asks the leader of each partition in which one of these groups has an offset.
    pub async fn fetch(
        monitor: &Monitor,
        grant: ClusterGrant,
        image: &Image,
        groups: &[GroupProgress],
    ) -> HighWatermarks {
        let mut by_leader = BTreeMap::<NodeId, Vec<PartitionId>>::new();
        for id in groups.iter().flat_map(|group| &group.offsets).map(|&(id, _)| id).collect::<BTreeSet<_>>() {
            if let Some(leader) = image.partition(id).and_then(|state| state.leader) {
                by_leader.entry(leader).or_default().push(id);
            }
        }
        let reports = by_leader.iter().map(|(&leader, logs)| monitor.node_stats(grant, image, leader, logs, false));
        let logs = join_all(reports).await.into_iter().flat_map(|report| report.logs);
        HighWatermarks(logs.map(|log| (log.partition, log.high_watermark)).collect())
    }

    /// A group's lag in records, by topic. A partition whose leader did not report adds nothing.
    pub fn lag_of<'a>(&self, image: &'a Image, group: &GroupProgress) -> BTreeMap<&'a str, u64> {
        let mut lags = BTreeMap::new();
        for (id, committed) in &group.offsets {
            let lag = group_lag(u64::try_from(*committed).ok().map(Offset), self.0.get(id).copied());
            if let (Some(topic), Some(lag)) = (image.topics.get(&id.topic), lag) {
                *lags.entry(&*topic.name).or_default() += lag;
            }
        }
        lags
    }
}
