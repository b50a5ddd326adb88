//! The order in which a Fetch request reads its partitions.
//!
//! Kafka reads in the order of the request, and clients rely on that: they rotate the order themselves. But this node can
//! send less than the client allows. A client that expects all its partitions to fit would then never get the last ones.

use abreast_record::PartitionId;
use rustc_hash::FxHashMap;

/// For one connection, how many responses in a row each partition was left out of because of the node's own limit.
#[derive(Default)]
pub(super) struct FetchOrder(FxHashMap<PartitionId, u32>);

impl FetchOrder {
    /// Moves the partitions that have waited longest to the front. All others keep the client's order.
    pub fn sort<T>(&self, partitions: &mut [T], id_of: impl Fn(&T) -> PartitionId) {
        if !self.0.is_empty() {
            partitions.sort_by_cached_key(|partition| std::cmp::Reverse(self.0.get(&id_of(partition))));
        }
    }

    /// Call this after each response.
    pub fn record_left_out(&mut self, left_out: impl Iterator<Item = PartitionId>) {
        self.0 = left_out.map(|id| (id, self.0.get(&id).map_or(1, |count| count.saturating_add(1)))).collect();
    }
}
