//! Replica placement: choosing the nodes that hold each new partition.

use std::collections::BTreeMap;
use std::ops::Range;

use abreast_record::NodeId;

use crate::metadata::{Image, NodeInfo};

/// Returns the replicas of each partition in `partitions`, with the preferred leader first.
///
/// Leaders are assigned round-robin. The order starts at `first`, or else at the node that is the preferred leader of
/// the fewest partitions. Each further round shifts the followers, so that the load of a failed node spreads over all
/// the other nodes. Followers are spread over racks.
///
/// Inactive nodes are used only if there are too few active nodes. There must be at least `factor` nodes that are not
/// draining.
pub(super) fn assign_replicas(
    image: &Image,
    partitions: Range<u32>,
    factor: usize,
    first: Option<NodeId>,
) -> Vec<Vec<NodeId>> {
    let enough_active = image.assignable_nodes().filter(|node| node.is_active()).count() >= factor;
    let ring = alternate_racks(image.assignable_nodes().filter(|node| node.is_active() || !enough_active));
    let mut leader_counts = BTreeMap::<NodeId, usize>::new();
    image.all_partitions().for_each(|(_, state)| *leader_counts.entry(state.target_replicas()[0]).or_default() += 1);
    let least_loaded = (0..ring.len()).min_by_key(|&index| leader_counts.get(&ring[index].id)).unwrap_or(0);
    let start = ring.iter().position(|node| Some(node.id) == first).unwrap_or(least_loaded);

    let count = ring.len();
    let assign_partition = |partition: usize| {
        let leader = (start + partition) % count;
        let round = partition / count;
        let mut others: Vec<&NodeInfo> =
            (0..count - 1).map(|n| ring[(leader + 1 + (round + n) % (count - 1)) % count]).collect();
        let mut chosen = vec![ring[leader]];
        while chosen.len() < factor {
            let same_rack_count = |&index: &usize| chosen.iter().filter(|node| node.rack == others[index].rack).count();
            chosen.push(others.remove((0..others.len()).min_by_key(same_rack_count).unwrap_or(0)));
        }
        chosen.iter().map(|node| node.id).collect()
    };
    partitions.map(|partition| assign_partition(partition as usize)).collect()
}

/// Orders the nodes by taking the first node of each rack, then the second node of each rack, and so on.
fn alternate_racks<'a>(nodes: impl Iterator<Item = &'a NodeInfo>) -> Vec<&'a NodeInfo> {
    let mut seen = BTreeMap::<&Option<String>, usize>::new();
    let mut ranked: Vec<_> =
        nodes.map(|node| (*seen.entry(&node.rack).and_modify(|count| *count += 1).or_default(), node)).collect();
    ranked.sort_by_key(|&(rank, node)| (rank, &node.rack));
    ranked.into_iter().map(|(_, node)| node).collect()
}
