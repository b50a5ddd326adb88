//! Requests that concern all the groups of one shard.

use std::collections::BTreeSet;

use abreast_net::Refusal;
use abreast_record::PartitionId;

use super::{GroupCoordinator, GroupProgress, ListedGroups, partition_of};
use crate::coordinator::CoordinatorRuntime;

/// In a report of progress, a group counts as at least this many offsets.
const MIN_OFFSETS_PER_GROUP: usize = 40;

/// The group coordinators of one shard.
pub type GroupCoordinators = CoordinatorRuntime<GroupCoordinator>;

/// What one shard reports of its groups.
#[derive(Default)]
pub struct ShardProgress {
    pub groups: Vec<GroupProgress>,
    /// How many groups did not fit into the report.
    pub left_out: usize,
    /// The partitions of the offsets topic that the shard leads, and whose groups it has not loaded yet.
    pub loading: Vec<PartitionId>,
}

impl GroupCoordinators {
    /// The groups that are in one of these states, named in any letter case. With no states, all groups are listed.
    pub fn list(&self, states: &[String]) -> Result<ListedGroups, Refusal> {
        let wanted: BTreeSet<_> = states.iter().map(|state| state.trim().to_ascii_lowercase()).collect();
        let mut listed = ListedGroups::default();
        let mut not_loaded = None;
        self.for_each(|id, coordinator| match coordinator {
            Ok(coordinator) => {
                listed.groups.extend(coordinator.list());
                listed.partitions.push(id.index);
            }
            Err(refusal) => not_loaded = Some(refusal.clone()),
        });
        listed
            .groups
            .retain(|group| wanted.is_empty() || wanted.contains(&format!("{:?}", group.state).to_lowercase()));
        not_loaded.map_or(Ok(listed), Err)
    }

    /// The progress of as many loaded groups as fit into `max_offsets`. The group `members_of` is always included, with
    /// its members.
    pub fn progress(&self, max_offsets: usize, members_of: Option<&str>) -> ShardProgress {
        let image = self.image();
        let mut progress = ShardProgress::default();
        let mut offset_count = 0;
        self.for_each(|id, coordinator| {
            let Ok(coordinator) = coordinator else { return progress.loading.push(id) };
            let has_named = members_of.is_some_and(|name| partition_of(&image, name) == Some(id));
            let shown_before = progress.groups.len();
            for group in coordinator.progress(&image, members_of) {
                offset_count += group.offsets.len().max(MIN_OFFSETS_PER_GROUP);
                if offset_count <= max_offsets || members_of == Some(&group.name) {
                    progress.groups.push(group);
                } else if !has_named {
                    break;
                }
            }
            progress.left_out += coordinator.groups.len() - (progress.groups.len() - shown_before);
        });
        progress
    }
}
