//! Which nodes hold a new partition.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::metadata::{Image, NodeInfo};
use abreast_record::NodeId;

/// Leaders go round the nodes from `first`, or else from the node that leads least. Each further pass shifts which
/// nodes follow, so that a dead node's load falls on all the others. Inactive nodes are used only if the active ones
/// are too few. There must be at least `factor` nodes that are not draining.
pub(super) fn place(image: &Image, partitions: Range<u32>, factor: usize, first: Option<NodeId>) -> Vec<Vec<NodeId>> {
    let enough_active = image.assignable_nodes().filter(|node| node.is_active()).count() >= factor;
    let ring = alternate_racks(image.assignable_nodes().filter(|node| node.is_active() || !enough_active));
    let mut led = BTreeMap::<NodeId, usize>::new();
    image.all_partitions().for_each(|(_, state)| *led.entry(state.target_replicas()[0]).or_default() += 1);
    let least_led = (0..ring.len()).min_by_key(|&at| led.get(&ring[at].id)).unwrap_or(0);
    let start = ring.iter().position(|node| Some(node.id) == first).unwrap_or(least_led);

    let count = ring.len();
    let place_one = |partition: usize| {
        let (leader, pass) = ((start + partition) % count, partition / count);
        let mut others: Vec<&NodeInfo> =
            (0..count - 1).map(|n| ring[(leader + 1 + (pass + n) % (count - 1)) % count]).collect();
        let mut chosen = vec![ring[leader]];
        while chosen.len() < factor {
            let rack_mates = |&at: &usize| chosen.iter().filter(|node| node.rack == others[at].rack).count();
            chosen.push(others.remove((0..others.len()).min_by_key(rack_mates).unwrap_or(0)));
        }
        chosen.iter().map(|node| node.id).collect()
    };
    partitions.map(|partition| place_one(partition as usize)).collect()
}

/// The first node of each rack, then the second of each, and so on.
fn alternate_racks<'a>(nodes: impl Iterator<Item = &'a NodeInfo>) -> Vec<&'a NodeInfo> {
    let mut seen = BTreeMap::<&Option<String>, usize>::new();
    let mut ranked: Vec<_> =
        nodes.map(|node| (*seen.entry(&node.rack).and_modify(|count| *count += 1).or_default(), node)).collect();
    ranked.sort_by_key(|&(rank, node)| (rank, &node.rack));
    ranked.into_iter().map(|(_, node)| node).collect()
}
