//! Calculations for consumers that both the node and the native client make. They are here so that the two agree.

use abreast_record::{NodeId, Offset};

/// The replica that a consumer should read from. That is the leader, unless the leader is outside the consumer's rack
/// and an in-sync follower is inside it. `None` if the partition is offline.
pub fn nearest_replica(leader: Option<NodeId>, isr: &[NodeId], is_in_rack: impl Fn(NodeId) -> bool) -> Option<NodeId> {
    isr.iter().copied().min_by_key(|&node| (!is_in_rack(node), Some(node) != leader))
}

/// How many offsets of one partition a group has yet to read. `None` if either position is not known.
pub fn group_lag(committed: Option<Offset>, high_watermark: Option<Offset>) -> Option<u64> {
    Some(high_watermark?.past(committed?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_is_chosen_only_if_it_is_in_the_rack_and_the_leader_is_not() {
        let isr = [NodeId(1), NodeId(2), NodeId(3)];
        let nearest = |rack: &[u32]| nearest_replica(Some(NodeId(2)), &isr, |node| rack.contains(&node.0));
        assert_eq!([nearest(&[]), nearest(&[4]), nearest(&[1, 2])], [Some(NodeId(2)); 3]);
        assert_eq!([nearest(&[1, 3]), nearest(&[3])], [Some(NodeId(1)), Some(NodeId(3))]);
        assert_eq!(nearest_replica(None, &[], |_| true), None);
    }
}
