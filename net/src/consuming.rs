//! Calculations for consumers that both the node and the native client make. They are here so that the two agree.

use abreast_record::{NodeId, Offset};

/// The replica that a consumer should read from. That is the leader, unless the leader is outside the consumer's rack
/// and an in-sync follower is inside it. `None` if the partition is offline.
pub fn nearest_replica(leader: Option<NodeId>, isr: &[NodeId], is_in_rack: impl Fn(NodeId) -> bool) -> Option<NodeId> {
    isr.iter().copied().min_by_key(|&node| (!is_in_rack(node), Some(node) != leader))
}

/// How far a group is behind in one partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupLag {
    /// The offsets that the group has yet to read.
    pub lag: u64,
    /// The offsets that were deleted before the group read them.
    pub expired: u64,
}

/// `None` if the committed offset or the high watermark is not known. Without the log's start, nothing counts as expired.
pub fn group_lag(committed: Option<Offset>, start: Option<Offset>, high_watermark: Option<Offset>) -> Option<GroupLag> {
    let next = committed?.max(start.unwrap_or_default());
    Some(GroupLag { lag: high_watermark?.past(next), expired: next.past(committed?) })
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
