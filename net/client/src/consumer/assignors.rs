//! How a group's leader shares out partitions. The members may be Kafka's clients, and may read other topics.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use abreast_net::assignment::Subscription;
use abreast_net::groups::{ByTopic, MemberName};

pub(super) const RANGE: &str = "range";
pub(super) const COOPERATIVE_STICKY: &str = "cooperative-sticky";

/// The number of partitions of each topic.
pub(super) type Counts = BTreeMap<String, usize>;
/// For each partition of each topic, a member by its place in the list.
type Holders<'a> = BTreeMap<&'a str, Vec<Option<usize>>>;

/// Each member's id and share.
pub(super) fn assign(
    protocol: &str,
    mut members: Vec<(MemberName, Subscription)>,
    counts: &Counts,
) -> Vec<(String, ByTopic<i32>)> {
    // A static member's id changes when it restarts, and its share should not.
    members.sort_by_key(|(name, _)| (name.instance.is_none(), name.instance.clone(), name.id.clone()));
    let mut readers: BTreeMap<&str, BTreeSet<usize>> = BTreeMap::new();
    for (place, (_, subscription)) in members.iter().enumerate() {
        let known = subscription.topics.iter().filter(|&topic| counts.contains_key(topic));
        known.for_each(|topic| _ = readers.entry(topic).or_default().insert(place));
    }
    let holders = if protocol == RANGE { range(&readers, counts) } else { sticky(&members, &readers, counts) };
    let mut shares = vec![BTreeMap::<String, Vec<i32>>::new(); members.len()];
    for (topic, holders) in holders {
        for (place, index) in holders.into_iter().zip(0..).filter_map(|(place, index)| Some((place?, index))) {
            shares[place].entry(topic.to_owned()).or_default().push(index);
        }
    }
    members.iter().zip(shares).map(|((name, _), share)| (name.id.clone(), share.into_iter().collect())).collect()
}

/// Each topic is cut into consecutive runs, and the first members get one more.
fn range<'a>(readers: &BTreeMap<&'a str, BTreeSet<usize>>, counts: &Counts) -> Holders<'a> {
    let cut = |(&topic, readers): (&&'a str, &BTreeSet<usize>)| {
        let (each, spare) = (counts[topic] / readers.len(), counts[topic] % readers.len());
        let runs = readers.iter().enumerate().map(|(rank, &place)| vec![Some(place); each + usize::from(rank < spare)]);
        (topic, runs.flatten().collect())
    };
    readers.iter().map(cut).collect()
}

/// Evens out the load while moving few partitions. One that moves is given to nobody while a member still reads it;
/// that member then gives it up and joins again.
fn sticky<'a>(
    members: &[(MemberName, Subscription)],
    readers: &BTreeMap<&'a str, BTreeSet<usize>>,
    counts: &Counts,
) -> Holders<'a> {
    let mut owners: Holders = readers.keys().map(|&topic| (topic, vec![None; counts[topic]])).collect();
    let mut claimants: Vec<_> = members.iter().map(|(_, subscription)| subscription).enumerate().collect();
    // Of two claims, the later generation's stands.
    claimants.sort_by_key(|(_, subscription)| Reverse(subscription.generation));
    for (place, subscription) in claimants {
        for (topic, indexes) in &subscription.owned {
            let Some(owners) = owners.get_mut(topic.as_str()) else { continue };
            for &index in indexes {
                owners.get_mut(index as usize).into_iter().for_each(|owner| _ = owner.get_or_insert(place));
            }
        }
    }
    let (mut holders, mut loads) = (owners.clone(), vec![0usize; members.len()]);
    for (topic, holders) in &mut holders {
        holders.iter_mut().for_each(|holder| _ = holder.take_if(|place| !readers[topic].contains(place)));
        holders.iter().flatten().for_each(|&place| loads[place] += 1);
    }
    // Free partitions go first, then those that are new to their holder, and only then what members have been reading.
    for movable in [Movable::Free, Movable::Unowned, Movable::Any] {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (topic, holders) in &mut holders {
                for (holder, owner) in holders.iter_mut().zip(&owners[topic]) {
                    let Some(&lightest) = readers[topic].iter().min_by_key(|&&place| loads[place]) else { continue };
                    let may_move = movable == Movable::Any || (movable == Movable::Unowned && holder != owner);
                    if holder.is_none_or(|place| may_move && loads[place] > loads[lightest] + 1) {
                        holder.replace(lightest).into_iter().for_each(|place| loads[place] -= 1);
                        loads[lightest] += 1;
                        moved = true;
                    }
                }
            }
        }
    }
    for (holder, owner) in holders.values_mut().flatten().zip(owners.values().flatten()) {
        holder.take_if(|place| owner.is_some_and(|owner| owner != *place));
    }
    holders
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Movable {
    Free,
    Unowned,
    Any,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each member is its topics, one letter each, and the partitions of `t` that it owns.
    fn shares(protocol: &str, members: &[(&str, &[i32])]) -> Vec<String> {
        let members = members.iter().zip(0..).map(|(&(topics, owned), generation)| {
            let (topics, owned) = (topics.chars().map(String::from).collect(), vec![("t".into(), owned.to_vec())]);
            (MemberName { id: generation.to_string(), instance: None }, Subscription { topics, owned, generation })
        });
        let assigned = assign(protocol, members.collect(), &Counts::from([("t".into(), 5), ("u".into(), 2)]));
        let shown = |(topic, indexes): &(String, Vec<i32>)| format!("{topic}{indexes:?}");
        assigned.into_iter().map(|(_, share)| share.iter().map(shown).collect()).collect()
    }

    #[test]
    fn range_cuts_each_topic_among_those_that_read_it() {
        let members: [(&str, &[i32]); 3] = [("tu", &[]), ("tx", &[]), ("u", &[])];
        assert_eq!(shares(RANGE, &members), ["t[0, 1, 2]u[0]", "t[3, 4]", "u[1]"]);
    }

    #[test]
    fn a_partition_moves_only_after_its_owner_has_given_it_up() {
        assert_eq!(shares(COOPERATIVE_STICKY, &[("t", &[0, 1, 2, 3, 4]), ("t", &[])]), ["t[2, 3, 4]", ""]);
        assert_eq!(shares(COOPERATIVE_STICKY, &[("t", &[2, 3, 4]), ("t", &[])]), ["t[2, 3, 4]", "t[0, 1]"]);
    }

    #[test]
    fn stale_and_impossible_claims_count_for_nothing() {
        let members: [(&str, &[i32]); 3] = [("t", &[0, 1, 9, -1]), ("t", &[1, 2]), ("u", &[4])];
        assert_eq!(shares(COOPERATIVE_STICKY, &members), ["t[0, 3]", "t[1, 2]", "u[0, 1]"]);
    }
}
