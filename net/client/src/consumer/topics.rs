//! The topics that a consumer reads: some names, or all that match a pattern.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use abreast_net::transactions::is_internal_topic;
use abreast_record::{Offset, PartitionId, TopicId};
use futures_util::StreamExt;
use futures_util::future::{join_all, try_join_all};
use futures_util::stream::FuturesUnordered;
use regex_lite::Regex;
use tokio::time::sleep;

use super::Position;
use super::fetcher::{FetchContext, FetchEvent, FetchSettings};
use crate::streams::lock;
use crate::{Error, ErrorCode, ErrorKind};

/// The client keeps a request for each topic's metadata open, and one connection carries only so many.
const MAX_TOPICS: usize = 5000;
/// How often a pattern is tried on the cluster's topics.
pub(super) const PATTERN_INTERVAL: Duration = Duration::from_secs(5);

/// Which topics to read, as the application has said it.
pub(crate) enum Selection {
    Names(BTreeSet<String>),
    Pattern(String),
}

/// The topics that a consumer reads now. The consumer shares this with its background task.
pub(super) struct Topics {
    pub settings: Arc<FetchSettings>,
    pattern: Option<Regex>,
    open: Mutex<BTreeMap<Arc<str>, Arc<FetchContext>>>,
}

fn check_count(count: usize) -> Result<(), Error> {
    let message = format!("a consumer reads at most {MAX_TOPICS} topics, not {count}");
    if count <= MAX_TOPICS { Ok(()) } else { Err(Error::new(ErrorKind::InvalidInput, message)) }
}

impl Topics {
    /// Fails if a named topic does not exist. A pattern need not match any topic yet.
    pub async fn open(settings: Arc<FetchSettings>, selection: &Selection) -> Result<Topics, Error> {
        let mut topics = Topics { settings, pattern: None, open: Mutex::default() };
        match selection {
            Selection::Names(names) if names.is_empty() => {
                return Err(Error::new(ErrorKind::InvalidInput, "the consumer's list of topics is empty"));
            }
            Selection::Names(names) => {
                check_count(names.len())?;
                try_join_all(names.iter().map(|name| topics.add(name))).await?;
            }
            Selection::Pattern(pattern) => {
                // The pattern is first compiled alone, so that one such as `a)|(b` cannot get out of the brackets.
                let regex = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
                let invalid = |error| {
                    Error::new(
                        ErrorKind::InvalidInput,
                        format!("{pattern:?} is not a regular expression that the consumer takes: {error}"),
                    )
                };
                topics.pattern = Some(regex.map_err(invalid)?);
                topics.refresh().await?;
            }
        }
        Ok(topics)
    }

    async fn add(&self, name: &str) -> Result<(), Error> {
        let view = self.settings.cluster.watch(name).await?;
        let topic = view.borrow().topic()?.id;
        let context = FetchContext { settings: self.settings.clone(), name: name.into(), topic, view };
        lock(&self.open).insert(context.name.clone(), Arc::new(context));
        Ok(())
    }

    pub fn is_pattern(&self) -> bool {
        self.pattern.is_some()
    }

    /// In the order of their names.
    pub fn all(&self) -> Vec<Arc<FetchContext>> {
        lock(&self.open).values().cloned().collect()
    }

    pub fn by_id(&self) -> BTreeMap<TopicId, Arc<FetchContext>> {
        lock(&self.open).values().map(|context| (context.topic, context.clone())).collect()
    }

    pub fn named(&self, name: &str) -> Option<Arc<FetchContext>> {
        lock(&self.open).get(name).cloned()
    }

    /// The consumer's topic, if it was made for exactly one.
    pub fn only(&self) -> Option<Arc<FetchContext>> {
        let open = lock(&self.open);
        open.values().next().filter(|_| open.len() == 1 && !self.is_pattern()).cloned()
    }

    /// Drops the topics that are gone, and opens those that the pattern now matches.
    pub async fn refresh(&self) -> Result<(), Error> {
        let Some(pattern) = &self.pattern else { return Ok(()) };
        let listed = self.settings.cluster.metadata(None).await?.topics.into_iter();
        let matching = listed.filter(|topic| !is_internal_topic(&topic.name) && pattern.is_match(&topic.name));
        let matching: BTreeMap<_, _> = matching.map(|topic| (topic.name, topic.id)).collect();
        check_count(matching.len())?;
        lock(&self.open).retain(|name, context| matching.get(&**name) == Some(&context.topic));
        let added =
            join_all(matching.keys().filter(|name| self.named(name).is_none()).map(|name| self.add(name))).await;
        // A topic may have been deleted since it was listed.
        let is_gone = |error: &Error| error.code() == Some(ErrorCode::UnknownTopicOrPartition);
        added.into_iter().filter(|outcome| !outcome.as_ref().is_err_and(is_gone)).collect()
    }

    /// For every partition of every topic, the offset of the position that `position_in` gives for it.
    pub async fn resolve_all(
        &self,
        position_in: impl Fn(&str, u32) -> Position,
    ) -> Result<BTreeMap<PartitionId, Offset>, Error> {
        let topics = self.all();
        let lookups = topics.iter().map(|topic| {
            topic.resolve_all(
                (0..topic.partition_count()).map(|index| (index, position_in(&topic.name, index))).collect(),
            )
        });
        Ok(try_join_all(lookups.collect::<Vec<_>>()).await?.into_iter().flatten().collect())
    }

    /// Tells the reader of each partition that is added, and of each topic that a pattern gains or loses. `counts` has
    /// the number of partitions that the reader already has in each topic. This runs until it is aborted.
    pub async fn follow(self: Arc<Self>, mut counts: BTreeMap<TopicId, u32>) {
        let send = |event| drop(self.settings.events.send(event));
        loop {
            let topics = self.by_id();
            counts.extract_if(.., |id, _| !topics.contains_key(id)).for_each(|(id, _)| send(FetchEvent::TopicGone(id)));
            let mut growing: FuturesUnordered<_> = topics
                .values()
                .map(|topic| wait_for_partitions(topic, counts.get(&topic.topic).copied().unwrap_or(0)))
                .collect();
            let following = async {
                while let Some((topic, added)) = growing.next().await {
                    counts.insert(topic.topic, added.end);
                    growing.push(wait_for_partitions(topic, added.end));
                    send(FetchEvent::PartitionsAdded(topic.clone(), added));
                }
                std::future::pending().await
            };
            tokio::select! {
                () = following => {}
                () = self.wait_for_other_topics(&topics) => {}
            }
        }
    }

    /// Returns once the topics that match the pattern are not the `known` ones. Without a pattern it never returns.
    pub async fn wait_for_other_topics(&self, known: &BTreeMap<TopicId, Arc<FetchContext>>) {
        while self.is_pattern() {
            sleep(PATTERN_INTERVAL).await;
            // If no node answers, the fetchers report that. Any other error is the reader's to report.
            if let Some(error) = self.refresh().await.err().filter(|error| !error.is_retriable()) {
                drop(self.settings.events.send(FetchEvent::PatternFailed(error)));
                break;
            }
            if !self.by_id().keys().eq(known.keys()) {
                return;
            }
        }
        std::future::pending().await
    }
}

/// Waits until the topic has more than `known` partitions, and returns the further ones.
async fn wait_for_partitions(topic: &Arc<FetchContext>, known: u32) -> (&Arc<FetchContext>, Range<u32>) {
    let mut view = topic.view.clone();
    loop {
        view.mark_unchanged();
        let added = known..topic.partition_count();
        if !added.is_empty() {
            return (topic, added);
        }
        if view.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}
