//! Copies the source's topics, settings, ACLs and committed offsets, and reports the mirror's progress.
//!
//! The active broker with the lowest id does this. Every step is safe to repeat, so two overseers at once do no harm.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_client::Admin;
use abreast_record::PartitionId;
use futures_util::future::{join, join_all};
use tokio::time::sleep;

use super::forecast::Forecast;
use super::offsets::{CopiedEnds, OffsetSync};
use super::source::Source;
use super::{Selection, acls, edit, own_client, status, translate};
use crate::broker::Broker;
use crate::controller::client::MetadataView;
use crate::controller::{MirrorEdit, TopicCopy};
use crate::metadata::{Mirror, quoted};

const INTERVAL: Duration = Duration::from_secs(2);
/// Settings and ACLs seldom change, and asking for them costs the source more.
const SETTINGS_INTERVAL: Duration = Duration::from_secs(10);
const TOPICS_AT_ONCE: usize = 200;

/// Runs for the life of the node's first shard.
pub(super) async fn run(broker: Rc<Broker>) {
    let mut view = broker.controller().view.clone();
    let own_mirror = |view: &MetadataView| {
        view.image.mirror.clone().filter(|_| view.image.mirror_overseer() == Some(broker.node_id()))
    };
    while let Ok(Some(mirror)) = view.wait_for(|view| own_mirror(view).is_some()).await.map(|view| own_mirror(&view)) {
        tokio::select! {
            () = oversee(&broker, &mirror) => {}
            _ = async { view.wait_for(|view| own_mirror(view).as_ref() != Some(&mirror)).await.map(drop) } => {}
        }
        broker.shared.mirror_report.store(None);
    }
}

async fn oversee(broker: &Broker, mirror: &Arc<Mirror>) {
    let (source, client) = loop {
        match async { anyhow::Ok((Source::of_mirror(mirror)?, own_client(broker).await?)) }.await {
            Ok(clients) => break clients,
            Err(error) => tracing::warn!("the mirror cannot start: {error:#}"),
        }
        sleep(SETTINGS_INTERVAL).await;
    };
    let admin = &client.admin();
    let ends = RefCell::default();
    join(watch(broker, &source, admin, &ends), Overseer::default().run(broker, mirror, &source, admin, &ends)).await;
}

/// Publishes the status for the metrics and the dashboard, and raises an alert for a write to the source after a promotion.
async fn watch(broker: &Broker, source: &Source, admin: &Admin, ends: &RefCell<CopiedEnds>) {
    let mut forecast = Forecast::default();
    let mut alerted = BTreeSet::new();
    loop {
        let asked_at = Instant::now();
        let status = status::status(broker, Some(source), admin).await.ok();
        let report = status.as_ref().map(|status| Arc::new((asked_at, status.report(&mut forecast, asked_at))));
        broker.shared.mirror_report.store(report);
        ends.replace(
            status.iter().flat_map(|status| status.copied_ends(&broker.image(), &Selection::default())).collect(),
        );
        for topic in status.iter().flat_map(|status| &status.topics).filter(|topic| topic.is_promoted) {
            if let Some((problem, own)) = topic.problems.first().zip(broker.image().topic_named(&topic.name))
                && !alerted.contains(&own.id)
                && edit(broker, MirrorEdit::Alert(PartitionId { topic: own.id, index: 0 }, problem.clone()))
                    .await
                    .is_ok()
            {
                alerted.insert(own.id);
            }
        }
        sleep(INTERVAL).await;
    }
}

/// What the overseer remembers, so that it sends only what has changed.
#[derive(Default)]
struct Overseer {
    topics: TopicSync,
    offsets: OffsetSync,
    acls_read_at: Option<Instant>,
}

impl Overseer {
    async fn run(
        mut self,
        broker: &Broker,
        mirror: &Mirror,
        source: &Source,
        admin: &Admin,
        ends: &RefCell<CopiedEnds>,
    ) {
        let mut logged = Vec::new();
        if mirror.is_paused {
            return;
        }
        loop {
            let outcomes = [
                self.topics.run(broker, mirror, source).await,
                self.copy_acls(broker, source).await,
                self.copy_offsets(mirror, source, admin, &ends.take()).await,
            ];
            let errors: Vec<_> =
                outcomes.into_iter().filter_map(|outcome| Some(format!("{:#}", outcome.err()?))).collect();
            errors
                .iter()
                .filter(|error| !logged.contains(*error))
                .for_each(|error| tracing::warn!("the mirror will try again: {error}"));
            logged = errors;
            sleep(INTERVAL).await;
        }
    }

    async fn copy_offsets(
        &mut self,
        mirror: &Mirror,
        source: &Source,
        admin: &Admin,
        ends: &CopiedEnds,
    ) -> anyhow::Result<()> {
        if !ends.is_empty() {
            let leftovers =
                self.offsets.run(source, admin, &Selection::new(mirror.options.groups.as_deref())?, ends).await?;
            anyhow::ensure!(leftovers.errors.is_empty(), leftovers.errors.join("; "));
        }
        Ok(())
    }

    async fn copy_acls(&mut self, broker: &Broker, source: &Source) -> anyhow::Result<()> {
        if self.acls_read_at.is_some_and(|time| time.elapsed() < SETTINGS_INTERVAL) {
            return Ok(());
        }
        self.acls_read_at = Some(Instant::now());
        acls::copy(broker, source).await
    }
}

/// Creates the source's topics here, and follows their settings and their numbers of partitions.
#[derive(Default)]
pub(super) struct TopicSync {
    sent: BTreeMap<String, TopicCopy>,
    settings_read_at: Option<Instant>,
}

impl TopicSync {
    /// Goes on after a topic has failed, and then reports the first such failure.
    pub async fn run(&mut self, broker: &Broker, mirror: &Mirror, source: &Source) -> anyhow::Result<()> {
        let selection = Selection::of_topics(&mirror.options)?;
        let metadata = source.metadata(None).await?;
        let reads_all = self.settings_read_at.is_none_or(|time| time.elapsed() > SETTINGS_INTERVAL);
        let image = broker.image();
        let due = metadata
            .topics
            .values()
            .filter(|topic| selection.has(&topic.name) && !image.is_internal_topic(&topic.name));
        let due = due.filter(|topic| match image.topic_named(&topic.name) {
            None => true,
            Some(own) => {
                image
                    .mirrored
                    .get(&own.id)
                    .is_some_and(|mirrored| mirrored.is_copying() && mirrored.source_id == topic.id)
                    && (reads_all || own.partitions.len() < topic.partitions.len())
            }
        });
        let mut outcome = Ok(());
        for topics in due.collect::<Vec<_>>().chunks(TOPICS_AT_ONCE) {
            let mut settings = source.settings(&topics.iter().map(|topic| &*topic.name).collect::<Vec<_>>()).await?;
            let copies = topics.iter().filter_map(|topic| {
                let settings = settings.remove(&*topic.name)?;
                Some((
                    &topic.name,
                    settings.map(|settings| translate::topic(&image, &mirror.source_cluster, topic, &settings)),
                ))
            });
            let sending = copies.map(async |(name, copy)| {
                let send = async {
                    let (copy, notes) = copy?;
                    let is_new = image.topic_named(name).is_none();
                    if is_new || self.sent.get(&**name) != Some(&copy) {
                        edit(broker, MirrorEdit::Topic(copy.clone())).await?;
                        notes
                            .iter()
                            .filter(|_| is_new)
                            .for_each(|note| tracing::warn!("the mirrored topic {}: {note}", quoted(name)));
                    }
                    anyhow::Ok(copy)
                };
                send.await.map_err(|error| error.context(format!("the topic {} cannot be mirrored", quoted(name))))
            });
            for sent in join_all(sending).await {
                outcome = outcome.and(sent.map(|copy| drop(self.sent.insert(copy.name.clone(), copy))));
            }
        }
        self.sent.retain(|name, _| metadata.topics.contains_key(name));
        if reads_all {
            self.settings_read_at = Some(Instant::now());
        }
        outcome
    }
}
