//! How far groups are behind. Their offsets are with the coordinator, and the high watermarks with each leader.

use std::collections::{BTreeMap, BTreeSet};

use abreast_record::{NodeId, Offset, PartitionId};
use futures_util::future::join_all;
use rustc_hash::FxHashMap;

use crate::controller::Image;
use crate::groups::Progress;
use crate::node::Observer;

pub(super) struct HighWatermarks(FxHashMap<PartitionId, Offset>);

impl HighWatermarks {
    /// Of the partitions that these groups have offsets in.
    pub async fn ask(node: &Observer, image: &Image, groups: &[Progress]) -> HighWatermarks {
        let mut by_leader = BTreeMap::<NodeId, Vec<PartitionId>>::new();
        for id in groups.iter().flat_map(|group| &group.offsets).map(|&(id, _)| id).collect::<BTreeSet<_>>() {
            if let Some(leader) = image.partition(id).and_then(|state| state.leader) {
                by_leader.entry(leader).or_default().push(id);
            }
        }
        let found = join_all(by_leader.iter().map(|(&leader, logs)| node.survey(image, leader, logs, false))).await;
        HighWatermarks(
            found.into_iter().flat_map(|found| found.logs).map(|log| (log.partition, log.high_watermark)).collect(),
        )
    }

    /// In records, by topic. A partition whose leader did not tell adds nothing.
    pub fn lag_of<'a>(&self, image: &'a Image, group: &Progress) -> BTreeMap<&'a str, u64> {
        let mut lags = BTreeMap::new();
        for (id, committed) in &group.offsets {
            if let (Some(topic), Some(end), Ok(committed)) =
                (image.topics.get(&id.topic), self.0.get(id), u64::try_from(*committed))
            {
                *lags.entry(&*topic.name).or_default() += end.past(Offset(committed));
            }
        }
        lags
    }
}
