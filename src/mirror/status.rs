//! How far the mirror has got. Both clusters are asked afresh, and what either does not say stays unknown.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use abreast_client::{Admin, TopicDescription};
use abreast_record::Offset;
use futures_util::future::join;
use serde::{Deserialize, Serialize};

use super::offsets::CopiedEnds;
use super::source::{Bound, Source, SourceTopic};
use super::{Forecast, NOTHING_SELECTED, Selection};
use crate::broker::{Broker, MirrorLag, MirrorReport};
use crate::metadata::{Image, MirrorState, MirroredTopic, Topic, quoted};

/// For the metrics and the dashboard. The topics with the most lag are reported.
const MAX_REPORTED_TOPICS: usize = 200;
const MAX_REPORTED_PROBLEMS: usize = 20;

/// The state of the mirror. `abreast mirror status --json` prints these field names.
#[derive(Serialize, Deserialize)]
pub struct Status {
    /// The source's addresses. Empty if the cluster has no mirror.
    pub source: Vec<String>,
    pub is_paused: bool,
    pub forwards: bool,
    /// The options of `abreast mirror start`. The throttle is in bytes a second.
    pub topics_pattern: Option<String>,
    pub excluded_topics_pattern: Option<String>,
    pub groups_pattern: Option<String>,
    pub throttle: Option<u64>,
    /// The source has not answered, so it may also have topics that are not listed.
    pub is_source_unknown: bool,
    pub topics: Vec<TopicStatus>,
    /// The selected topics of the source that have not been created here yet.
    pub missing: Vec<String>,
    /// Those that concern no mirrored topic.
    pub problems: Vec<String>,
}

/// One topic of a [`Status`].
#[derive(Serialize, Deserialize)]
pub struct TopicStatus {
    pub name: String,
    pub is_promoted: bool,
    /// The copy cannot become level until an operator does something.
    pub is_halted: bool,
    /// The copy of a partition has reached a transaction that is still open at the source.
    pub waits_for_transaction: bool,
    /// How many offsets the source has that are not yet committed here. `None` if that is unknown for any partition.
    pub lag: Option<u64>,
    /// How many offsets the source has.
    pub total: Option<u64>,
    /// The high watermark of each partition, here and at the source.
    pub ends: Vec<Option<Offset>>,
    pub source_ends: Vec<Option<Offset>>,
    pub problems: Vec<String>,
}

impl Status {
    pub fn all_problems(&self) -> impl Iterator<Item = String> {
        let of_topics = self
            .topics
            .iter()
            .flat_map(|topic| topic.problems.iter().map(|problem| format!("{}: {problem}", topic.name)));
        self.problems.iter().cloned().chain(of_topics)
    }

    /// The selected topics that have not been promoted.
    pub fn copying<'a>(&'a self, selection: &'a Selection) -> impl Iterator<Item = &'a TopicStatus> {
        self.topics.iter().filter(|topic| !topic.is_promoted && selection.has(&topic.name))
    }

    /// The sum over the selected topics that are being copied. `None` if it is unknown for any of them.
    pub fn sum(&self, selection: &Selection, count: fn(&TopicStatus) -> Option<u64>) -> Option<u64> {
        let sum = self.copying(selection).try_fold(0u64, |sum, topic| Some(sum.saturating_add(count(topic)?)));
        sum.filter(|_| !self.is_source_unknown && self.first_missing(selection).is_none())
    }

    pub fn first_missing(&self, selection: &Selection) -> Option<&str> {
        self.missing.iter().map(String::as_str).find(|name| selection.has(name))
    }

    pub(super) fn report(&self, forecast: &mut Forecast, now: Instant) -> MirrorReport {
        let all = &Selection::default();
        let lag = self.sum(all, |topic| topic.lag);
        let topics =
            self.copying(all).map(|topic| MirrorLag { name: topic.name.clone(), lag: topic.lag, total: topic.total });
        let mut topics: Vec<_> = topics.collect();
        topics.sort_by_key(|topic| std::cmp::Reverse(topic.lag.unwrap_or(u64::MAX)));
        topics.truncate(MAX_REPORTED_TOPICS);
        MirrorReport {
            lag,
            total: self.sum(all, |topic| topic.total),
            seconds_left: forecast.time_left(now, lag).map(|time| time.as_secs_f64().ceil() as u64),
            topics,
            problem_count: self.all_problems().count() as u64,
            problems: self.all_problems().take(MAX_REPORTED_PROBLEMS).collect(),
        }
    }

    /// An end is left out if the source's offsets may not mean the same records as the offsets here.
    pub(super) fn copied_ends(&self, image: &Image, selection: &Selection) -> CopiedEnds {
        let ends_of = |topic: &TopicStatus| {
            let halted = &image.mirrored.get(&image.topic_named(&topic.name)?.id)?.halted;
            let ends = (0..).zip(topic.ends.iter().zip(&topic.source_ends));
            let ends = ends.map(|(index, (own, source))| own.filter(|_| own <= source && !halted.contains_key(&index)));
            Some((topic.name.clone(), ends.collect()))
        };
        self.copying(selection).filter_map(ends_of).collect()
    }
}

/// A source topic with the start and the high watermark of each partition.
struct Bounds<'a> {
    topic: &'a SourceTopic,
    starts: Vec<Option<Offset>>,
    ends: Vec<Option<Offset>>,
}

pub(super) async fn status(broker: &Broker, source: Option<&Source>, admin: &Admin) -> anyhow::Result<Status> {
    let image = broker.image();
    let mirror = image.mirror.as_deref();
    // The ends here are read first, so that the lag is never too low.
    let here: BTreeMap<_, _> =
        admin.describe_topics().await?.into_iter().map(|topic| (topic.name.clone(), topic)).collect();
    let mut problems = Vec::new();
    let metadata = match source {
        Some(source) => source.metadata(None).await.inspect_err(|error| problems.push(format!("{error:#}"))).ok(),
        None => None,
    };
    let selection = mirror.map(|mirror| Selection::of_topics(&mirror.options)).transpose()?.unwrap_or_default();
    let has_pattern = mirror.is_some_and(|mirror| mirror.options.topics.is_some());
    if has_pattern && metadata.as_ref().is_some_and(|it| !it.topics.keys().any(|name| selection.has(name))) {
        problems.push(NOTHING_SELECTED.into());
    }
    let mut at_source = Vec::new();
    let mut missing = Vec::new();
    for topic in metadata
        .iter()
        .flat_map(|metadata| metadata.topics.values())
        .filter(|topic| !image.is_internal_topic(&topic.name))
    {
        match image.topic_named(&topic.name).map(|own| image.mirrored.contains_key(&own.id)) {
            Some(true) => at_source.push(topic),
            _ if !selection.has(&topic.name) => {}
            Some(false) => problems.push(format!(
                "the topic {} is not mirrored, because this cluster has its own; see --exclude-topics",
                quoted(&topic.name)
            )),
            None => missing.push(topic.name.to_string()),
        }
    }
    let describe = |name: &String| {
        format!("the topic {} has not been created here yet; if that lasts, see `abreast mirror check`", quoted(name))
    };
    problems.extend(missing.iter().map(describe));
    let (starts, ends) = match source {
        Some(source) => {
            join(source.bounds_of(&at_source, Bound::Start), source.bounds_of(&at_source, Bound::HighWatermark)).await
        }
        None => Default::default(),
    };
    let stable_ends = match source {
        Some(source) => source.bounds_of(&at_source, Bound::LastStable).await,
        None => Vec::new(),
    };
    let stable_ends: BTreeMap<_, _> = at_source.iter().map(|topic| &topic.name).zip(stable_ends).collect();
    let bounds = at_source
        .into_iter()
        .zip(starts)
        .zip(ends)
        .map(|((topic, starts), ends)| (&*topic.name, Bounds { topic, starts, ends }));
    let bounds: BTreeMap<_, _> = bounds.collect();
    let mut topics = Vec::new();
    for topic in image.topics_by_name() {
        let Some(mirrored) = image.mirrored.get(&topic.id) else { continue };
        let is_of_this_mirror = mirror.is_some_and(|mirror| mirror.source_cluster == mirrored.source_cluster);
        if !is_of_this_mirror && !mirrored.is_copying() {
            continue;
        }
        let is_same = |bounds: &&Bounds| [bounds.topic.id, [0; 16]].contains(&mirrored.source_id);
        let mut status =
            topic_status(topic, mirrored, here.get(&*topic.name), bounds.get(&*topic.name).filter(is_same));
        if mirrored.is_copying() && metadata.is_some() {
            if status.source_ends.is_empty() {
                status.problems.push("the source no longer has this topic, or does not show it".into());
            } else if !selection.has(&topic.name) {
                status.problems.push("the mirror no longer selects this topic".into());
            }
            let mut ends =
                stable_ends.get(&topic.name).into_iter().flatten().zip(&status.ends).zip(&status.source_ends);
            status.waits_for_transaction =
                ends.any(|((stable, own), end)| stable.is_some() && stable == own && stable < end);
            status.is_halted |= !status.problems.is_empty();
            status.problems.extend(tombstone_warning(&image, admin, topic, &status).await);
        }
        topics.push(status);
    }
    Ok(Status {
        source: mirror.map(|mirror| mirror.options.access.servers.clone()).unwrap_or_default(),
        is_paused: mirror.is_some_and(|mirror| mirror.is_paused),
        forwards: mirror.is_some_and(|mirror| mirror.options.forwards),
        topics_pattern: mirror.and_then(|mirror| mirror.options.topics.clone()),
        excluded_topics_pattern: mirror.and_then(|mirror| mirror.options.excluded_topics.clone()),
        groups_pattern: mirror.and_then(|mirror| mirror.options.groups.clone()),
        throttle: mirror.and_then(|mirror| mirror.options.throttle),
        is_source_unknown: source.is_some() && metadata.is_none(),
        topics,
        missing,
        problems,
    })
}

fn topic_status(
    topic: &Topic,
    mirrored: &MirroredTopic,
    here: Option<&TopicDescription>,
    source: Option<&Bounds>,
) -> TopicStatus {
    let ends: Vec<_> =
        here.iter().flat_map(|here| &here.partitions).map(|partition| partition.high_watermark).collect();
    let sum = |count: &dyn Fn(usize, Offset, Offset) -> Option<u64>| {
        let each = source?.starts.iter().zip(&source?.ends).enumerate();
        each.map(|(index, (start, end))| count(index, (*start)?, (*end)?))
            .try_fold(0u64, |sum, count| Some(sum.saturating_add(count?)))
    };
    let mut problems: Vec<_> =
        mirrored.halted.iter().map(|(index, reason)| format!("partition {index} has stopped: {reason}")).collect();
    // The offsets before the source's start are not work to be done, but the log here still has to get past them.
    let lag_of = |index: usize, start: Offset, end: Offset| {
        let own = (*ends.get(index)?).filter(|&own| own <= end)?;
        Some(end.past(own.max(start)).max(u64::from(own < end)))
    };
    let mut lag = sum(&lag_of).filter(|_| problems.is_empty());
    if let MirrorState::Promoted { source_ends } = &mirrored.state {
        let late = source
            .iter()
            .flat_map(|source| &source.ends)
            .zip(source_ends)
            .filter_map(|(now, then)| Some((*now)?.past(*then)));
        let late = late.fold(0, u64::saturating_add);
        lag = None;
        problems = Vec::from_iter((late > 0).then(|| {
            format!("something has written to the source after the promotion; the number of offsets that are only there is {late}")
        }));
    }
    TopicStatus {
        name: topic.name.to_string(),
        is_promoted: !mirrored.is_copying(),
        is_halted: !mirrored.halted.is_empty(),
        waits_for_transaction: false,
        lag,
        total: sum(&|_, start, end| Some(end.past(start))),
        source_ends: source.map(|source| source.ends.clone()).unwrap_or_default(),
        ends,
        problems,
    }
}

/// The source removes a tombstone after `delete.retention.ms`. A copy that is further behind would keep the deleted key.
async fn tombstone_warning(image: &Image, admin: &Admin, topic: &Topic, status: &TopicStatus) -> Option<String> {
    let settings = image.topic_settings(&topic.overrides);
    let is_behind = |&(index, own): &(usize, &Option<Offset>)| {
        *own > Some(Offset(0)) && status.source_ends.get(index).is_some_and(|end| end > own)
    };
    let behind: Vec<_> = status.ends.iter().enumerate().filter(is_behind).map(|(index, _)| index as u32).collect();
    if !settings.cleanup.compact || behind.is_empty() {
        return None;
    }
    let limit = settings.tombstone_retention.min(Duration::from_secs(u32::MAX.into())) / 2;
    let since = abreast_client::Position::Time(SystemTime::now().checked_sub(limit)?);
    let first_recent = admin.find_offsets(&topic.name, behind, since).await.ok()?;
    let (index, _) = first_recent.into_iter().find(|&(index, found)| Some(found) >= status.ends[index as usize])?;
    Some(format!(
        "the copy of partition {index} is behind by more than half of delete.retention.ms, so it may miss deletions of keys; \
         raise that setting at the source"
    ))
}
