//! The assignors, with which a group's leader assigns partitions to members. The members may be Kafka clients, and may
//! subscribe to other topics.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use abreast_net::assignment::Subscription;
use abreast_net::groups::{ByTopic, MemberIdentity};

pub(super) const RANGE: &str = "range";
pub(super) const COOPERATIVE_STICKY: &str = "cooperative-sticky";

/// The number of partitions of each topic.
pub(super) type PartitionCounts = BTreeMap<String, usize>;
/// For each partition of each topic, the index of a member in the list of members.
type Assignees<'a> = BTreeMap<&'a str, Vec<Option<usize>>>;

/// Returns each member's id and assignment.
pub(super) fn assign(
    protocol: &str,
    mut members: Vec<(MemberIdentity, Subscription)>,
    counts: &PartitionCounts,
) -> Vec<(String, ByTopic<i32>)> {
    // Sort by instance id first. A static member's id changes when it restarts, but its assignment should not.
    members.sort_by_key(|(name, _)| (name.instance.is_none(), name.instance.clone(), name.id.clone()));
    let mut subscribers: BTreeMap<&str, BTreeSet<usize>> = BTreeMap::new();
    for (member, (_, subscription)) in members.iter().enumerate() {
        let known = subscription.topics.iter().filter(|&topic| counts.contains_key(topic));
        known.for_each(|topic| _ = subscribers.entry(topic).or_default().insert(member));
    }
    let assignees =
        if protocol == RANGE { range(&subscribers, counts) } else { sticky(&members, &subscribers, counts) };
    let mut assignments = vec![BTreeMap::<String, Vec<i32>>::new(); members.len()];
    for (topic, assignees) in assignees {
        for (member, index) in assignees.into_iter().zip(0..).filter_map(|(member, index)| Some((member?, index))) {
            assignments[member].entry(topic.to_owned()).or_default().push(index);
        }
    }
    members
        .iter()
        .zip(assignments)
        .map(|((name, _), assignment)| (name.id.clone(), assignment.into_iter().collect()))
        .collect()
}

/// Splits each topic into consecutive ranges. If the partitions do not divide evenly, the first members get one more.
fn range<'a>(subscribers: &BTreeMap<&'a str, BTreeSet<usize>>, counts: &PartitionCounts) -> Assignees<'a> {
    let split = |(&topic, subscribers): (&&'a str, &BTreeSet<usize>)| {
        let per_member = counts[topic] / subscribers.len();
        let remainder = counts[topic] % subscribers.len();
        let ranges = subscribers
            .iter()
            .enumerate()
            .map(|(rank, &member)| vec![Some(member); per_member + usize::from(rank < remainder)]);
        (topic, ranges.flatten().collect())
    };
    subscribers.iter().map(split).collect()
}

/// Balances the members' partition counts while moving few partitions. A partition that must move is assigned to nobody
/// while its old owner still reads it. That owner then gives it up and joins again.
fn sticky<'a>(
    members: &[(MemberIdentity, Subscription)],
    subscribers: &BTreeMap<&'a str, BTreeSet<usize>>,
    counts: &PartitionCounts,
) -> Assignees<'a> {
    let mut owners: Assignees = subscribers.keys().map(|&topic| (topic, vec![None; counts[topic]])).collect();
    let mut claimants: Vec<_> = members.iter().map(|(_, subscription)| subscription).enumerate().collect();
    // If two members claim a partition, the claim from the later generation wins.
    claimants.sort_by_key(|(_, subscription)| Reverse(subscription.generation));
    for (member, subscription) in claimants {
        for (topic, indexes) in &subscription.owned {
            let Some(owners) = owners.get_mut(topic.as_str()) else { continue };
            for &index in indexes {
                owners.get_mut(index as usize).into_iter().for_each(|owner| _ = owner.get_or_insert(member));
            }
        }
    }
    let mut assignees = owners.clone();
    let mut loads = vec![0usize; members.len()];
    for (topic, assignees) in &mut assignees {
        assignees.iter_mut().for_each(|assignee| _ = assignee.take_if(|member| !subscribers[topic].contains(member)));
        assignees.iter().flatten().for_each(|&member| loads[member] += 1);
    }
    // Assign the unassigned partitions first. Then move partitions that their assignee does not own yet, and only then
    // partitions that members are already reading.
    for movable in [Movable::Unassigned, Movable::Unowned, Movable::Any] {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (topic, assignees) in &mut assignees {
                for (assignee, owner) in assignees.iter_mut().zip(&owners[topic]) {
                    let Some(&least_loaded) = subscribers[topic].iter().min_by_key(|&&member| loads[member]) else {
                        continue;
                    };
                    let may_move = movable == Movable::Any || (movable == Movable::Unowned && assignee != owner);
                    if assignee.is_none_or(|member| may_move && loads[member] > loads[least_loaded] + 1) {
                        assignee.replace(least_loaded).into_iter().for_each(|member| loads[member] -= 1);
                        loads[least_loaded] += 1;
                        moved = true;
                    }
                }
            }
        }
    }
    for (assignee, owner) in assignees.values_mut().flatten().zip(owners.values().flatten()) {
        assignee.take_if(|member| owner.is_some_and(|owner| owner != *member));
    }
    assignees
}

/// Which partitions one pass of the sticky assignor may assign or move.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Movable {
    Unassigned,
    Unowned,
    Any,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each member is given as its topics, one letter each, and the partitions of `t` that it owns.
    fn assignments(protocol: &str, members: &[(&str, &[i32])]) -> Vec<String> {
        let members = members.iter().zip(0..).map(|(&(topics, owned), generation)| {
            let topics = topics.chars().map(String::from).collect();
            let owned = vec![("t".into(), owned.to_vec())];
            (MemberIdentity { id: generation.to_string(), instance: None }, Subscription { topics, owned, generation })
        });
        let assigned = assign(protocol, members.collect(), &PartitionCounts::from([("t".into(), 5), ("u".into(), 2)]));
        let shown = |(topic, indexes): &(String, Vec<i32>)| format!("{topic}{indexes:?}");
        assigned.into_iter().map(|(_, assignment)| assignment.iter().map(shown).collect()).collect()
    }

    #[test]
    fn range_splits_each_topic_among_its_subscribers() {
        let members: [(&str, &[i32]); 3] = [("tu", &[]), ("tx", &[]), ("u", &[])];
        assert_eq!(assignments(RANGE, &members), ["t[0, 1, 2]u[0]", "t[3, 4]", "u[1]"]);
    }

    #[test]
    fn a_partition_moves_only_after_its_owner_has_given_it_up() {
        assert_eq!(assignments(COOPERATIVE_STICKY, &[("t", &[0, 1, 2, 3, 4]), ("t", &[])]), ["t[2, 3, 4]", ""]);
        assert_eq!(assignments(COOPERATIVE_STICKY, &[("t", &[2, 3, 4]), ("t", &[])]), ["t[2, 3, 4]", "t[0, 1]"]);
    }

    #[test]
    fn stale_and_impossible_claims_count_for_nothing() {
        let members: [(&str, &[i32]); 3] = [("t", &[0, 1, 9, -1]), ("t", &[1, 2]), ("u", &[4])];
        assert_eq!(assignments(COOPERATIVE_STICKY, &members), ["t[0, 3]", "t[1, 2]", "u[0, 1]"]);
    }
}
