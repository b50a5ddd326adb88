//! The groups that this node has last seen. While a coordinator is silent, its groups are shown as unknown, and do not
//! vanish.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use abreast_record::{PartitionId, TopicId};

use crate::groups::{GroupProgress, partition_of};
use crate::metadata::{Image, OFFSETS_TOPIC};

/// A group that some coordinator has reported.
#[derive(Clone)]
pub(super) struct KnownGroup {
    pub name: String,
    /// The topics in which the group had offsets.
    pub topics: BTreeSet<TopicId>,
}

/// The groups in the last report of each coordinator, by its partition of the offsets topic.
#[derive(Default)]
pub(super) struct KnownGroups(RefCell<BTreeMap<PartitionId, Vec<KnownGroup>>>);

/// The partitions of the offsets topic. Each has one coordinator, which is its leader.
pub(super) fn coordinator_partitions(image: &Image) -> impl Iterator<Item = PartitionId> {
    image.topic_named(OFFSETS_TOPIC).into_iter().flat_map(|topic| topic.all_partitions()).map(|(id, _)| id)
}

impl KnownGroups {
    /// Stores that the `answered` coordinators have exactly the `reported` groups. Returns the groups that the `silent`
    /// coordinators had when they last answered.
    pub fn update(
        &self,
        image: &Image,
        answered: &[PartitionId],
        reported: &[GroupProgress],
        silent: &[PartitionId],
    ) -> Vec<KnownGroup> {
        let mut known = self.0.borrow_mut();
        known.retain(|&id, _| image.partition(id).is_some());
        let mut fresh: BTreeMap<_, _> = answered.iter().map(|&id| (id, Vec::new())).collect();
        for group in reported {
            let Some(id) = partition_of(image, &group.name) else { continue };
            let topics = group.offsets.iter().map(|(id, _)| id.topic).collect();
            fresh.entry(id).or_default().push(KnownGroup { name: group.name.clone(), topics });
        }
        let unknown = silent.iter().filter(|id| !fresh.contains_key(id)).filter_map(|id| known.get(id));
        let unknown = unknown.flatten().cloned().collect();
        known.extend(fresh);
        unknown
    }
}
