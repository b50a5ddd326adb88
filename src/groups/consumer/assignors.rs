//! The assignors, which give each subscribed partition to exactly one of its topic's subscribers.

use std::collections::{BTreeMap, BTreeSet};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{PartitionId, TopicId};
use rkyv::{Archive, Deserialize, Serialize};

use crate::metadata::quoted;

/// After this many steps, `uniform` stops improving the balance. Only a large group with very many different
/// subscriptions gets there. The assignment is valid all the same, and the shard is not held up for long.
const MAX_BALANCING_STEPS: usize = 2_000_000;

/// A way to share partitions among members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(in crate::groups) enum Assignor {
    /// Evens out the members' totals, and moves as few partitions as that allows.
    Uniform,
    /// Gives the subscribers of each topic consecutive ranges, so that topics of equal size are shared in the same way.
    Range,
}

/// What an assignor knows of a group.
pub(super) struct AssignorInput<'a> {
    /// The number of partitions of each topic that is in some subscription.
    pub topics: &'a BTreeMap<TopicId, u32>,
    /// The different subscriptions. Most groups have only one.
    pub subscriptions: Vec<BTreeSet<TopicId>>,
    pub members: Vec<AssignorMember<'a>>,
}

/// What an assignor knows of a member.
pub(super) struct AssignorMember<'a> {
    pub instance: Option<&'a str>,
    /// An index into [`AssignorInput::subscriptions`].
    pub subscription: usize,
    /// The member's target so far.
    pub target: &'a BTreeSet<PartitionId>,
}

impl Assignor {
    pub fn named(name: &str) -> Result<Assignor, Refusal> {
        [Assignor::Uniform, Assignor::Range].into_iter().find(|assignor| assignor.name() == name).ok_or_else(|| {
            let message = format!("there is no assignor {}; the assignors are uniform and range", quoted(name));
            Refusal::new(ErrorCode::UnsupportedAssignor, message)
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Assignor::Uniform => "uniform",
            Assignor::Range => "range",
        }
    }

    /// The new target of each member, in the order of the input.
    pub(super) fn assign(self, input: &AssignorInput) -> Vec<BTreeSet<PartitionId>> {
        match self {
            Assignor::Uniform => Uniform::assign(input),
            Assignor::Range => assign_ranges(input),
        }
    }
}

impl AssignorInput<'_> {
    /// For each topic, the subscriptions that have it.
    fn subscriptions_by_topic(&self) -> BTreeMap<TopicId, Vec<usize>> {
        let mut by_topic = BTreeMap::<_, Vec<_>>::new();
        for (subscription, topics) in self.subscriptions.iter().enumerate() {
            topics.iter().for_each(|&topic| by_topic.entry(topic).or_default().push(subscription));
        }
        by_topic
    }

    fn partition_count(&self, topic: TopicId) -> u32 {
        self.topics.get(&topic).copied().unwrap_or(0)
    }
}

fn assign_ranges(input: &AssignorInput) -> Vec<BTreeSet<PartitionId>> {
    // Static members come first, so that their ranges do not depend on member ids, which change with each restart.
    let rank = |&member: &usize| (input.members[member].instance.is_none(), input.members[member].instance, member);
    let mut by_subscription = vec![Vec::new(); input.subscriptions.len()];
    input.members.iter().enumerate().for_each(|(index, member)| by_subscription[member.subscription].push(index));
    by_subscription.iter_mut().for_each(|members| members.sort_by_key(rank));

    let mut targets = vec![BTreeSet::new(); input.members.len()];
    for (topic, subscriptions) in input.subscriptions_by_topic() {
        let count = input.partition_count(topic) as usize;
        // With more subscribers than partitions, only the first ones get any.
        let first_members = subscriptions.iter().flat_map(|&index| by_subscription[index].iter().take(count));
        let mut members: Vec<_> = first_members.copied().collect();
        members.sort_by_key(rank);
        let mut partitions = (0..count as u32).map(|index| PartitionId { topic, index });
        for (position, &member) in members.iter().enumerate() {
            let share = count / members.len() + usize::from(position < count % members.len());
            targets[member].extend(partitions.by_ref().take(share));
        }
    }
    targets
}

/// The work of the `uniform` assignor.
struct Uniform<'a> {
    input: &'a AssignorInput<'a>,
    targets: Vec<BTreeSet<PartitionId>>,
    /// For each subscription, its members as pairs of their number of partitions and their index.
    loads: Vec<BTreeSet<(usize, usize)>>,
    steps: usize,
}

impl Uniform<'_> {
    fn assign(input: &AssignorInput) -> Vec<BTreeSet<PartitionId>> {
        let loads = vec![BTreeSet::new(); input.subscriptions.len()];
        let mut work = Uniform { input, targets: Vec::new(), loads, steps: 0 };
        let mut kept = BTreeSet::new();
        for (index, member) in input.members.iter().enumerate() {
            let topics = &input.subscriptions[member.subscription];
            let is_valid = |id: &PartitionId| topics.contains(&id.topic) && id.index < input.partition_count(id.topic);
            let target: BTreeSet<_> =
                member.target.iter().copied().filter(|id| is_valid(id) && kept.insert(*id)).collect();
            work.loads[member.subscription].insert((target.len(), index));
            work.targets.push(target);
        }
        // The topics with the least choice of members go first.
        let mut topics: Vec<_> = input.subscriptions_by_topic().into_iter().collect();
        topics.sort_by_cached_key(|(_, subscriptions)| {
            subscriptions.iter().map(|&index| work.loads[index].len()).sum::<usize>()
        });
        for (topic, subscriptions) in topics {
            let partitions = (0..input.partition_count(topic)).map(|index| PartitionId { topic, index });
            work.share(partitions.filter(|id| !kept.contains(id)), &subscriptions);
        }
        while work.balance() {}
        work.targets
    }

    fn change_target(&mut self, member: usize, change: impl FnOnce(&mut BTreeSet<PartitionId>) -> bool) {
        let loads = &mut self.loads[self.input.members[member].subscription];
        loads.remove(&(self.targets[member].len(), member));
        change(&mut self.targets[member]);
        loads.insert((self.targets[member].len(), member));
    }

    /// Gives each partition to the member of these subscriptions that has the fewest.
    fn share(&mut self, partitions: impl Iterator<Item = PartitionId>, subscriptions: &[usize]) {
        let mut lightest: BTreeSet<_> =
            subscriptions.iter().filter_map(|&index| self.loads[index].first().copied()).collect();
        for partition in partitions {
            let Some((_, member)) = lightest.pop_first() else { return };
            self.change_target(member, |target| target.insert(partition));
            lightest.extend(self.loads[self.input.members[member].subscription].first());
        }
    }

    /// Moves partitions away from the members that have the most. Returns whether any partition has moved.
    fn balance(&mut self) -> bool {
        let mut donors: BTreeSet<_> = self.loads.iter().flatten().copied().collect();
        let mut has_moved = false;
        while let Some((_, donor)) = donors.pop_last().filter(|_| self.steps < MAX_BALANCING_STEPS) {
            let Some((partition, taker)) = self.find_move(donor) else { continue };
            donors.remove(&(self.targets[taker].len(), taker));
            self.change_target(donor, |target| target.remove(&partition));
            self.change_target(taker, |target| target.insert(partition));
            donors.extend([donor, taker].map(|member| (self.targets[member].len(), member)));
            has_moved = true;
        }
        has_moved
    }

    /// One of the donor's partitions, and the lightest member that can take it and has at least two fewer.
    fn find_move(&mut self, donor: usize) -> Option<(PartitionId, usize)> {
        let target = &self.targets[donor];
        let mut takers: Vec<_> =
            self.loads.iter().filter_map(BTreeSet::first).filter(|(load, _)| load + 1 < target.len()).collect();
        takers.sort();
        self.steps += self.loads.len();
        takers.into_iter().find_map(|&(_, taker)| {
            let topics = &self.input.subscriptions[self.input.members[taker].subscription];
            let mut candidates = target.iter().rev().inspect(|_| self.steps += 1);
            candidates.find(|id| topics.contains(&id.topic)).map(|&partition| (partition, taker))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assign(
        assignor: Assignor,
        topics: &BTreeMap<TopicId, u32>,
        subscriptions: &[BTreeSet<TopicId>],
        members: &[(usize, Option<&str>, BTreeSet<PartitionId>)],
    ) -> Vec<BTreeSet<PartitionId>> {
        let members = members.iter().map(|(subscription, instance, target)| AssignorMember {
            instance: *instance,
            subscription: *subscription,
            target,
        });
        assignor.assign(&AssignorInput { topics, subscriptions: subscriptions.to_vec(), members: members.collect() })
    }

    #[test]
    fn range_gives_the_remainder_to_the_first_members_and_static_members_are_first() {
        let topics = BTreeMap::from([(TopicId(1), 5), (TopicId(2), 2)]);
        let members = [None, Some("b"), Some("a")].map(|instance| (0, instance, BTreeSet::new()));
        let targets = assign(Assignor::Range, &topics, &[topics.keys().copied().collect()], &members);
        let shown: Vec<Vec<_>> =
            targets.iter().map(|target| target.iter().map(|id| (id.topic.0, id.index)).collect()).collect();
        assert_eq!(shown, [vec![(1, 4)], vec![(1, 2), (1, 3), (2, 1)], vec![(1, 0), (1, 1), (2, 0)]]);
    }

    #[test]
    fn every_partition_gets_one_subscriber_and_uniform_is_even_with_the_fewest_moves() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let topics: BTreeMap<_, _> = (1..random.u64(2..6)).map(|id| (TopicId(id), random.u32(1..20))).collect();
            let mut subscriptions = vec![topics.keys().copied().collect::<BTreeSet<_>>()];
            subscriptions.extend((0..seed % 3).map(|_| topics.keys().copied().filter(|_| random.bool()).collect()));
            let all =
                topics.iter().flat_map(|(&topic, &count)| (0..count).map(move |index| PartitionId { topic, index }));
            let count = subscriptions.len() + random.usize(..8);
            let mut members: Vec<_> =
                (0..count).map(|index| (index % subscriptions.len(), None, BTreeSet::new())).collect();
            let busy = random.usize(1..count + 3);
            for partition in all.clone() {
                members.get_mut(random.usize(..busy)).map(|member| member.2.insert(partition));
            }
            for assignor in [Assignor::Range, Assignor::Uniform] {
                let targets = assign(assignor, &topics, &subscriptions, &members);
                let mut given: Vec<_> = targets.iter().flatten().copied().collect();
                given.sort();
                assert_eq!(given, all.clone().collect::<Vec<_>>(), "seed {seed}");
                for (member, target) in members.iter().zip(&targets) {
                    assert!(target.iter().all(|id| subscriptions[member.0].contains(&id.topic)), "seed {seed}");
                    let could_take = |(other, theirs): (&(usize, _, _), &BTreeSet<_>)| {
                        theirs.len() + 1 < target.len()
                            && target.iter().any(|id| subscriptions[other.0].contains(&id.topic))
                    };
                    assert!(
                        assignor == Assignor::Range || !members.iter().zip(&targets).any(could_take),
                        "seed {seed}"
                    );
                }
                if assignor == Assignor::Uniform && subscriptions.len() == 1 {
                    let (quota, extra) = (given.len() / count, given.len() % count);
                    let above = members.iter().filter(|member| member.2.len() > quota).count();
                    let most = members.iter().map(|member| member.2.len().min(quota)).sum::<usize>() + above.min(extra);
                    let kept: usize =
                        members.iter().zip(&targets).map(|(old, new)| old.2.intersection(new).count()).sum();
                    assert_eq!(kept, most, "seed {seed}");
                }
            }
        }
    }
}
