//! Which topics the members of a group subscribe to, by name or by pattern.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::TopicId;

use super::assignors::{AssignorInput, AssignorMember};
use super::{ConsumerGroup, ITEM_BYTES, MemberState, RecordKey};
use crate::groups::{Context, MAX_ASSIGNMENT_BYTES};
use crate::metadata::{Image, NamePattern};

/// How often a pattern is matched against all topics again, because the members' rights may have changed. A new topic is
/// matched at the next heartbeat.
const PATTERN_REFRESH_INTERVAL: Duration = Duration::from_secs(600);
/// One heartbeat stops trying a pattern at this [cost](NamePattern::cost), and the next one goes on. That is enough for a
/// usual pattern and 10,000 topics, and keeps the worst pattern from holding up the shard.
const MAX_MATCHING_COST: usize = 500_000_000;
/// The limit on a group's different subscriptions that have a pattern. An assignor lists the topics of each.
const MAX_PATTERN_SUBSCRIPTIONS: usize = 256;

/// The topics that a pattern matches, as far as it has been tried.
pub(super) struct Matches {
    topics: Vec<TopicId>,
    last_tried: TopicId,
}

/// How many members subscribe to each name and each pattern.
#[derive(Default)]
pub(super) struct Subscriptions {
    names: BTreeMap<String, usize>,
    patterns: BTreeMap<String, usize>,
    /// Each pattern together with the names that its members subscribe to.
    with_pattern: BTreeMap<(String, Vec<String>), usize>,
    /// For each pattern, the newest topic that it was tried on, and when it has to be tried on all topics again.
    matched: BTreeMap<String, (TopicId, Instant)>,
    /// The version of the image from which the group's topics were taken. `None` after a change of a subscription.
    image_version: Option<u64>,
}

fn count_down<K: Ord>(counts: &mut BTreeMap<K, usize>, key: &K) {
    match counts.get_mut(key) {
        Some(count @ 2..) => *count -= 1,
        _ => drop(counts.remove(key)),
    }
}

fn pattern_key(member: &MemberState) -> Option<(String, Vec<String>)> {
    (!member.pattern.is_empty()).then(|| (member.pattern.clone(), member.topics.clone()))
}

impl Subscriptions {
    pub fn check_limit(&self, member: &MemberState) -> Result<(), Refusal> {
        let is_new = |key| !self.with_pattern.contains_key(&key);
        if self.with_pattern.len() >= MAX_PATTERN_SUBSCRIPTIONS && pattern_key(member).is_some_and(is_new) {
            let message =
                format!("a group has at most {MAX_PATTERN_SUBSCRIPTIONS} different subscriptions with patterns");
            return Err(Refusal::new(ErrorCode::GroupMaxSizeReached, message));
        }
        Ok(())
    }

    pub fn add(&mut self, member: &MemberState) {
        member.topics.iter().for_each(|name| *self.names.entry(name.clone()).or_default() += 1);
        *self.patterns.entry(member.pattern.clone()).or_default() += 1;
        pattern_key(member).into_iter().for_each(|key| *self.with_pattern.entry(key).or_default() += 1);
        self.image_version = None;
    }

    pub fn remove(&mut self, member: &MemberState) {
        member.topics.iter().for_each(|name| count_down(&mut self.names, name));
        count_down(&mut self.patterns, &member.pattern);
        pattern_key(member).iter().for_each(|key| count_down(&mut self.with_pattern, key));
        self.image_version = None;
    }
}

impl ConsumerGroup {
    /// Tries `pattern` on the topics that are due, and keeps those that the asking member `may_describe`. `None` if the
    /// stored matches are current. Give the result to [`set_matches`](Self::set_matches).
    pub(super) fn find_matches(
        &self,
        context: &Context,
        pattern: &str,
        may_describe: &dyn Fn(&str) -> bool,
    ) -> Result<Option<Matches>, Refusal> {
        let Context { image, now, .. } = *context;
        let tried = self.subscriptions.matched.get(pattern).filter(|(_, due)| now < *due).map(|(topic, _)| *topic);
        if pattern.is_empty() || tried == Some(image.last_topic) {
            return Ok(None);
        }
        let compiled = NamePattern::new(pattern)?;
        let mut found = Vec::new();
        let mut last_tried = image.last_topic;
        let mut cost = 0;
        for (&id, topic) in image.topics.range((tried.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)) {
            found.extend((compiled.is_match(&topic.name) && may_describe(&topic.name)).then_some(id));
            cost += compiled.cost(&topic.name);
            if cost > MAX_MATCHING_COST {
                last_tried = id;
                break;
            }
        }
        let known = self.state.matches.get(pattern);
        let is_untouched = |id: &&TopicId| (Some(**id) <= tried || **id > last_tried) && image.topics.contains_key(id);
        let mut topics: Vec<_> = known.into_iter().flatten().filter(is_untouched).copied().chain(found).collect();
        topics.sort();
        let growth = ITEM_BYTES * topics.len().saturating_sub(known.map_or(0, Vec::len));
        if growth + ITEM_BYTES * self.state.matches.values().map(Vec::len).sum::<usize>() > MAX_ASSIGNMENT_BYTES {
            let message =
                format!("a group's patterns have at most {} matches in all", MAX_ASSIGNMENT_BYTES / ITEM_BYTES);
            return Err(Refusal::new(ErrorCode::GroupMaxSizeReached, message));
        }
        context.check_memory(growth).map(|()| Some(Matches { topics, last_tried }))
    }

    pub(super) fn set_matches(&mut self, context: &Context, pattern: &str, Matches { topics, last_tried }: Matches) {
        let due = self.subscriptions.matched.get(pattern).map(|(_, due)| *due).filter(|due| context.now < *due);
        let due = due.unwrap_or(context.now + PATTERN_REFRESH_INTERVAL);
        self.subscriptions.matched.insert(pattern.to_owned(), (last_tried, due));
        if self.state.matches.get(pattern) != Some(&topics) {
            self.state.matches.insert(pattern.to_owned(), topics);
            self.subscriptions.image_version = None;
            self.raise_epoch();
        }
    }

    /// The existing topics that one member subscribes to.
    pub(super) fn topics_of(&self, image: &Image, member: &MemberState) -> BTreeSet<TopicId> {
        let named = member.topics.iter().filter_map(|name| Some(image.topic_named(name)?.id));
        let matched = self.state.matches.get(&member.pattern).into_iter().flatten();
        named.chain(matched.copied().filter(|id| image.topics.contains_key(id))).collect()
    }

    /// The existing topics that any member subscribes to, with their numbers of partitions.
    pub fn subscribed_topics(&self, image: &Image) -> BTreeMap<TopicId, u32> {
        let named = self.subscriptions.names.keys().filter_map(|name| image.topic_named(name));
        let matched =
            self.subscriptions.patterns.keys().filter_map(|pattern| self.state.matches.get(pattern)).flatten();
        let topics = named.chain(matched.filter_map(|id| image.topics.get(id)));
        topics.map(|topic| (topic.id, topic.partitions.len() as u32)).collect()
    }

    /// Raises the epoch if a subscribed topic has appeared, gone or grown.
    pub(super) fn refresh_topics(&mut self, image: &Image) {
        if self.subscriptions.image_version.replace(image.version) == Some(image.version) {
            return;
        }
        let Subscriptions { patterns, matched, .. } = &mut self.subscriptions;
        matched.retain(|pattern, _| patterns.contains_key(pattern));
        let dropped = self.state.matches.extract_if(.., |pattern, _| !patterns.contains_key(pattern)).count();
        let topics = self.subscribed_topics(image);
        if topics != self.state.topics {
            self.state.topics = topics;
            self.raise_epoch();
        } else if dropped > 0 {
            self.changed.push(RecordKey::Group);
        }
    }

    /// The members are in the order of their ids.
    pub(super) fn assignor_input(&self, image: &Image) -> AssignorInput<'_> {
        let mut subscriptions = Vec::new();
        let mut known = BTreeMap::new();
        let members = self.members.values().map(|member| {
            let state = &member.state;
            let subscription = *known.entry((&state.topics, &state.pattern)).or_insert_with(|| {
                subscriptions.push(self.topics_of(image, state));
                subscriptions.len() - 1
            });
            AssignorMember { instance: state.instance.as_deref(), subscription, target: &state.target }
        });
        AssignorInput { members: members.collect(), subscriptions, topics: &self.state.topics }
    }
}
