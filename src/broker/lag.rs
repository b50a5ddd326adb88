//! How far groups are behind. A group's offsets are with its coordinator, and the high watermarks with each leader.

use std::collections::{BTreeMap, BTreeSet};

use abreast_net::consuming::{GroupLag, group_lag};
use abreast_record::{NodeId, Offset, PartitionId};
use futures_util::future::join_all;
use rustc_hash::FxHashMap;

use super::{GroupQuery, LogStats, Monitor};
use crate::access::grant::ClusterGrant;
use crate::groups::GroupProgress;
use crate::metadata::Image;

/// What the leaders of some partitions have reported about their logs. A partition is missing if it has no leader, or if
/// its leader did not answer.
pub struct LeaderLogs(FxHashMap<PartitionId, LogStats>);

impl LeaderLogs {
    /// Asks the leader of each of these partitions.
    pub async fn fetch(
        monitor: &Monitor,
        grant: ClusterGrant,
        image: &Image,
        ids: BTreeSet<PartitionId>,
    ) -> LeaderLogs {
        let mut by_leader = BTreeMap::<NodeId, Vec<PartitionId>>::new();
        for id in ids {
            if let Some(leader) = image.partition(id).and_then(|state| state.leader) {
                by_leader.entry(leader).or_default().push(id);
            }
        }
        let reports =
            by_leader.iter().map(|(&leader, logs)| monitor.node_stats(grant, image, leader, logs, GroupQuery::None));
        let logs = join_all(reports).await.into_iter().flat_map(|report| report.logs);
        LeaderLogs(logs.map(|log| (log.partition, log)).collect())
    }

    pub fn get(&self, id: PartitionId) -> Option<&LogStats> {
        self.0.get(&id)
    }

    /// The lag of a group that has committed this offset. `None` if it is unknown.
    pub fn lag_in(&self, id: PartitionId, committed: Offset) -> Option<GroupLag> {
        let log = self.get(id)?;
        group_lag(Some(committed), log.start, Some(log.high_watermark))
    }

    /// A group's lag by topic. A topic's lag is `None` if the lag in any of its partitions is unknown.
    pub fn lag_by_topic<'a>(&self, image: &'a Image, group: &GroupProgress) -> BTreeMap<&'a str, Option<GroupLag>> {
        let mut lags = BTreeMap::new();
        for (id, committed) in group.committed() {
            let Some(topic) = image.topics.get(&id.topic) else { continue };
            let total = lags.entry(&*topic.name).or_insert(Some(GroupLag::default()));
            *total = total
                .zip(self.lag_in(id, committed))
                .map(|(total, more)| GroupLag { lag: total.lag + more.lag, expired: total.expired + more.expired });
        }
        lags
    }
}
