//! Makes mirrored topics take writes, once they have all that the source has.

use std::time::{Duration, Instant, SystemTime};

use abreast_client::Admin;
use abreast_record::TopicId;
use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::offsets::{Leftovers, OffsetSync};
use super::source::Source;
use super::status::{Status, status};
use super::{GROUPS_HIDDEN, Selection, acls, edit, overseer, own_client};
use crate::broker::Broker;
use crate::controller::MirrorEdit;
use crate::metadata::{Image, Mirror, quoted};

/// The source's ends must stand still for this long. With forwarding, producers wait meanwhile, so the time is shorter.
const QUIET_PERIOD: Duration = Duration::from_secs(2);
const QUIET_PERIOD_WHILE_FORWARDING: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long the copy gets to become level, and the source to become quiet.
const LEVEL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a forced promotion waits for a first answer of the source.
const FORCED_WAIT: Duration = Duration::from_secs(3);
const MAX_ATTEMPTS: usize = 3;
/// If the promotion fails and cannot say so, forwarding goes on after this long.
const MAX_DRAINING: Duration = Duration::from_secs(25);

/// What a promotion has done. `abreast mirror promote --json` prints these field names.
#[derive(Serialize, Deserialize)]
pub struct Promotion {
    pub promoted: Vec<String>,
    /// What may be missing here, or was left as it is.
    pub warnings: Vec<String>,
}

/// Fails if the pattern is one topic's name, and its dots also match another topic that would be promoted. Whoever typed
/// `orders.eu` has hardly meant `orders-eu` too, and a promotion cannot be undone.
fn select(image: &Image, pattern: Option<&str>) -> anyhow::Result<Selection> {
    let selection = Selection::new(pattern)?;
    let Some(name) = pattern.filter(|name| image.topic_named(name).is_some()) else { return Ok(selection) };
    for other in image.topics_by_name().filter(|other| *other.name != *name && selection.has(&other.name)) {
        ensure!(
            !image.mirrored.get(&other.id).is_some_and(|mirrored| mirrored.is_copying()),
            "--topics is a regular expression, so {name} also matches the topic {}. To promote only {name}, use --topics '{}'",
            other.name,
            regex_lite::escape(name)
        );
    }
    Ok(selection)
}

pub(super) async fn promote(broker: &Broker, pattern: Option<&str>, force: bool) -> anyhow::Result<Promotion> {
    let selection = &select(&broker.image(), pattern)?;
    let admin = own_client(broker).await?.admin();
    let mirror = broker.image().mirror.clone();
    let source = mirror.as_deref().map(Source::of_mirror).transpose()?;
    let link = mirror.as_deref().zip(source.as_ref());
    if force {
        return force_promotion(broker, &admin, link, selection).await;
    }
    let (mirror, source) =
        link.context("this cluster has no mirror; start one, or add --force to promote the topics of a stopped one")?;
    ensure!(!mirror.is_paused, "the mirror is paused; resume it first");
    // A topic or a partition that is new at the source must be here too. If one cannot be, the status shows it.
    let _ = overseer::TopicSync::default().run(broker, mirror, source).await;
    let promoter = Promoter { broker, admin: &admin, mirror, source, selection };
    // Most offsets are copied before the producers have to wait.
    let mut offsets = OffsetSync::default();
    let before = status(broker, Some(source), &admin).await?;
    if let Some(name) = before.first_missing(selection) {
        bail!(
            "the topic {} has not been created here; see `abreast mirror check`, or leave it out with --topics",
            quoted(name)
        );
    }
    promoter.copy_offsets(&mut offsets, &before).await?;
    let may_hide_groups = source.acls().await.is_err();
    ensure!(
        !may_hide_groups || offsets.has_groups() || mirror.options.groups.is_some(),
        "{GROUPS_HIDDEN}. It shows none. Give the user that right, or start the mirror with --groups if there are none"
    );
    let acl_warning = acls::copy(broker, source).await.err().map(|error| format!("the ACLs may be old: {error:#}"));
    let topics = ids_of(broker, &before, selection);
    let drain = async |time: Duration| match mirror.options.forwards {
        true => {
            edit(
                broker,
                MirrorEdit::Drain {
                    topics: topics.clone(),
                    until: abreast_record::unix_millis(SystemTime::now() + time),
                },
            )
            .await
        }
        false => Ok(()),
    };
    drain(MAX_DRAINING).await?;
    let outcome = promoter.promote_when_level(&mut offsets).await;
    if outcome.is_err() {
        let _ = drain(Duration::ZERO).await;
    }
    let mut promotion = outcome?;
    promotion.warnings.extend(acl_warning.into_iter().chain(may_hide_groups.then(|| GROUPS_HIDDEN.into())));
    Ok(promotion)
}

fn ids_of(broker: &Broker, status: &Status, selection: &Selection) -> Vec<TopicId> {
    let image = broker.image();
    status.copying(selection).filter_map(|topic| Some(image.topic_named(&topic.name)?.id)).collect()
}

/// Returns the names of the topics.
async fn commit_promotion(broker: &Broker, status: &Status, selection: &Selection) -> anyhow::Result<Vec<String>> {
    let image = broker.image();
    let topics = status.copying(selection).filter_map(|topic| {
        let source_ends = topic.source_ends.iter().copied().collect::<Option<_>>().unwrap_or_default();
        Some((topic.name.clone(), (image.topic_named(&topic.name)?.id, source_ends)))
    });
    let (names, topics) = topics.unzip();
    edit(broker, MirrorEdit::Promote(topics)).await?;
    Ok(names)
}

fn describe_leftovers(Leftovers { moved, active, .. }: &Leftovers) -> impl Iterator<Item = String> {
    let moved =
        moved.iter().map(|group| (group, "has members here or has read further here, so it keeps its own offsets"));
    let active =
        active.iter().map(|group| (group, "still has members at the source, which get no new records; move them"));
    moved.chain(active).map(|(group, text)| format!("the group {} {text}", quoted(group)))
}

/// One promotion while the source can be reached.
struct Promoter<'a> {
    broker: &'a Broker,
    admin: &'a Admin,
    mirror: &'a Mirror,
    source: &'a Source,
    selection: &'a Selection,
}

impl Promoter<'_> {
    async fn copy_offsets(&self, offsets: &mut OffsetSync, status: &Status) -> anyhow::Result<Leftovers> {
        let groups = Selection::new(self.mirror.options.groups.as_deref())?;
        let ends = status.copied_ends(&self.broker.image(), self.selection);
        let leftovers = offsets.run(self.source, self.admin, &groups, &ends).await?;
        ensure!(
            leftovers.errors.is_empty(),
            "the groups' offsets cannot all be copied: {}",
            leftovers.errors.join("; ")
        );
        Ok(leftovers)
    }

    async fn promote_when_level(&self, offsets: &mut OffsetSync) -> anyhow::Result<Promotion> {
        for _ in 0..MAX_ATTEMPTS {
            let level = self.wait_until_level().await?;
            let leftovers = self.copy_offsets(offsets, &level).await?;
            // With many groups, that step takes a while.
            let after = status(self.broker, Some(self.source), self.admin).await?;
            let (before, after) = (level.copying(self.selection), after.copying(self.selection));
            if before.map(|topic| &topic.source_ends).eq(after.map(|topic| &topic.source_ends)) {
                let warnings = describe_leftovers(&leftovers).chain(level.problems.iter().cloned()).collect();
                return Ok(Promotion {
                    promoted: commit_promotion(self.broker, &level, self.selection).await?,
                    warnings,
                });
            }
        }
        bail!(
            "each time that the groups' offsets were copied, the source took writes or did not answer; stop its producers"
        )
    }

    /// Returns a status in which no selected topic has lag, and whose ends at the source have stood still for a while.
    async fn wait_until_level(&self) -> anyhow::Result<Status> {
        let quiet_period = if self.mirror.options.forwards { QUIET_PERIOD_WHILE_FORWARDING } else { QUIET_PERIOD };
        let began = Instant::now();
        let mut unchanged_since = began;
        let mut written = Vec::new();
        let mut last = None::<Status>;
        loop {
            let now = status(self.broker, Some(self.source), self.admin).await?;
            let before = |name: &str| last.iter().flat_map(|last| &last.topics).find(|topic| topic.name == name);
            let moved = now
                .copying(self.selection)
                .filter(|topic| before(&topic.name).is_none_or(|old| old.source_ends != topic.source_ends));
            let moved: Vec<_> = moved.map(|topic| quoted(&topic.name)).collect();
            if !moved.is_empty() {
                (unchanged_since, written) = (Instant::now(), moved);
            }
            let behind = now.copying(self.selection).find(|topic| topic.lag != Some(0));
            let is_quiet = unchanged_since.elapsed() >= quiet_period;
            if behind.is_none() && is_quiet {
                return Ok(now);
            }
            match behind.filter(|topic| is_quiet || topic.lag.is_none()) {
                _ if began.elapsed() < LEVEL_TIMEOUT => {}
                None => {
                    bail!("something still writes to the source's {}; stop those producers first", written.join(", "))
                }
                Some(topic) if topic.lag.is_some() => {
                    bail!(
                        "the copy of {} is not level with the source, where a transaction may be open",
                        quoted(&topic.name)
                    )
                }
                Some(topic) => {
                    let causes: Vec<_> = now.problems.iter().chain(&topic.problems).cloned().collect();
                    bail!(
                        "the lag of {} is unknown; if the source is gone, add --force. {}",
                        quoted(&topic.name),
                        causes.join("; ")
                    )
                }
            }
            last = Some(now);
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// Copies the offsets if that is still possible, and says what may be missing.
async fn force_promotion(
    broker: &Broker,
    admin: &Admin,
    link: Option<(&Mirror, &Source)>,
    selection: &Selection,
) -> anyhow::Result<Promotion> {
    let reach = async {
        let (mirror, source) = link.context("the mirror has been stopped")?;
        timeout(FORCED_WAIT, source.metadata(Some(&[]))).await.ok().context("the source does not answer")??;
        anyhow::Ok((mirror, source))
    };
    let link = reach.await;
    let now = status(broker, link.as_ref().ok().map(|&(_, source)| source), admin).await?;
    ensure!(now.topics.iter().any(|topic| selection.has(&topic.name)), "no mirrored topic is selected");
    let missing = now.missing.iter().filter(|name| selection.has(name));
    let mut warnings: Vec<_> = missing.map(|name| format!("{} has not been created here", quoted(name))).collect();
    for topic in now.copying(selection) {
        let ends: Vec<_> = topic.ends.iter().map(|end| end.map_or("unknown".into(), |end| end.to_string())).collect();
        let from = format!("its partitions end here at {}", ends.join(", "));
        warnings.extend(match topic.lag {
            Some(0) => None,
            Some(lag) => Some(format!("{} lacks {lag} of the source's offsets; {from}", quoted(&topic.name))),
            None => Some(format!("{} may lack the source's latest records; {from}", quoted(&topic.name))),
        });
    }
    let copying = async {
        let (mirror, source) = link?;
        Promoter { broker, admin, mirror, source, selection }.copy_offsets(&mut OffsetSync::default(), &now).await
    };
    match copying.await {
        Ok(leftovers) => {
            warnings.extend(describe_leftovers(&leftovers));
            let ends = now.copied_ends(&broker.image(), selection);
            let left_out = ends.iter().filter(|(_, ends)| ends.is_empty() || ends.contains(&None));
            warnings.extend(left_out.map(|(name, _)| {
                format!("the groups' offsets may be old or missing in the stopped partitions of {}", quoted(name))
            }));
        }
        Err(error) => {
            warnings.push(format!("the groups' offsets may be old, so consumers may read records again: {error:#}"))
        }
    }
    Ok(Promotion { promoted: commit_promotion(broker, &now, selection).await?, warnings })
}
