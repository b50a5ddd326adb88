//! `abreast mirror check`: what a mirror would copy, and what would not carry over. It changes nothing in either cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use indicatif::DecimalBytes;
use serde::{Deserialize, Serialize};

use super::batches::take_batch;
use super::source::{Bound, FetchLimits, Metadata, Source, SourceAcl, SourceGroup, SourceTopic};
use super::{GROUPS_HIDDEN, NOTHING_SELECTED, Selection, translate};
use crate::access::grant::ClusterGrant;
use crate::broker::Broker;
use crate::controller::{MAX_CLUSTER_PARTITIONS, MAX_TOPIC_PARTITIONS};
use crate::metadata::{ANONYMOUS, Image, MirrorOptions, pluralize, quoted};

const TOPICS_AT_ONCE: usize = 200;
const PROBES_AT_ONCE: usize = 4;

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// Something will differ, or needs a step by hand.
    Warning,
    /// Some records will not be copied.
    Failure,
}

/// One line of the check. `--json` prints these field names.
#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub text: String,
}

/// The findings so far, and what they are about.
struct Check<'a> {
    image: &'a Image,
    source: &'a Source,
    metadata: &'a Metadata,
    findings: Vec<Finding>,
}

pub(super) async fn check(
    broker: &Broker,
    grant: ClusterGrant,
    options: &MirrorOptions,
) -> anyhow::Result<Vec<Finding>> {
    let source = &Source::new(&options.access, None)?;
    let metadata = &source.metadata(None).await?;
    let image = &*broker.image();
    let selection = Selection::of_topics(options)?;
    let topics: Vec<_> = metadata.topics.values().filter(|topic| selection.has(&topic.name)).collect();
    let mut check = Check { image, source, metadata, findings: Vec::new() };
    if topics.is_empty() && options.topics.is_some() {
        check.add(Verdict::Failure, NOTHING_SELECTED);
    }
    let factors = check.topics(&topics).await?;
    if let lone @ 1.. = factors.values().filter(|&&factor| factor == 1).count() {
        let text =
            "would have one replica, and so be offline while its node is down; default.replication.factor raises that";
        check.add(Verdict::Warning, format_args!("{} {text}", pluralize(lone as u64, "topic")));
    }
    check.records(&topics).await;
    check.disks(broker, grant, &factors).await;
    let acls = source.acls().await;
    let group_count = check.groups(&Selection::new(options.groups.as_deref())?).await;
    match acls {
        Ok(acls) => check.access(&acls).await,
        Err(error) => {
            check.add(if group_count == 0 { Verdict::Failure } else { Verdict::Warning }, GROUPS_HIDDEN);
            check.add(Verdict::Warning, format_args!("no ACL would be copied: {error:#}"));
        }
    }
    check.add(
        Verdict::Warning,
        "quotas, the settings of brokers and groups, and open transactions are not copied. Clients that use Kerberos or \
         delegation tokens need another way to log in",
    );
    check.findings.sort_by_key(|finding| finding.verdict);
    Ok(check.findings)
}

impl Check<'_> {
    fn add(&mut self, verdict: Verdict, text: impl ToString) {
        self.findings.push(Finding { verdict, text: text.to_string() });
    }

    fn add_for(&mut self, verdict: Verdict, topic: &SourceTopic, text: impl std::fmt::Display) {
        self.add(verdict, format_args!("the topic {}: {text:#}", quoted(&topic.name)));
    }

    /// Returns the replication factor that each topic which is not here yet would get.
    async fn topics(&mut self, topics: &[&SourceTopic]) -> anyhow::Result<BTreeMap<String, u32>> {
        let Metadata { cluster, brokers, .. } = self.metadata;
        let partitions: usize = topics.iter().map(|topic| topic.partitions.len()).sum();
        let text = format!(
            "the cluster {} has {}, and {} with {}",
            quoted(cluster),
            pluralize(brokers.len() as u64, "broker"),
            pluralize(topics.len() as u64, "selected topic"),
            pluralize(partitions as u64, "partition")
        );
        self.add(if topics.is_empty() { Verdict::Warning } else { Verdict::Ok }, text);
        let mut total = self.image.all_partitions().count();
        let mut factors = BTreeMap::new();
        for topics in topics.chunks(TOPICS_AT_ONCE) {
            let mut settings =
                self.source.settings(&topics.iter().map(|topic| &*topic.name).collect::<Vec<_>>()).await?;
            for topic in topics {
                let own = self.image.topic_named(&topic.name).map(|own| self.image.mirrored.contains_key(&own.id));
                match settings.remove(&*topic.name) {
                    _ if own == Some(false) => self.add_for(
                        Verdict::Failure,
                        topic,
                        "this cluster has its own; delete that, or leave it out with --exclude-topics",
                    ),
                    _ if topic.partitions.len() > MAX_TOPIC_PARTITIONS as usize => self.add_for(
                        Verdict::Failure,
                        topic,
                        format_args!("it has more than {MAX_TOPIC_PARTITIONS} partitions"),
                    ),
                    Some(Ok(settings)) => {
                        let (copy, notes) = translate::topic(self.image, cluster, topic, &settings);
                        notes.into_iter().for_each(|note| self.add_for(Verdict::Warning, topic, note));
                        if own.is_none() {
                            total += topic.partitions.len();
                            factors.insert(copy.name, copy.replication_factor);
                        }
                    }
                    _ => self.add_for(
                        Verdict::Failure,
                        topic,
                        "its settings cannot be read; give the mirror's user DescribeConfigs on it",
                    ),
                }
            }
        }
        if total > MAX_CLUSTER_PARTITIONS {
            self.add(
                Verdict::Failure,
                format_args!("this cluster would have {total} partitions, and its limit is {MAX_CLUSTER_PARTITIONS}"),
            );
        }
        if topics.iter().any(|topic| topic.id == [0; 16]) {
            self.add(
                Verdict::Warning,
                "the source has no topic ids, so do not delete a topic there and create it again while it is mirrored",
            );
        }
        Ok(factors)
    }

    /// Reads the oldest batch of each topic's first partition. If any batch has an old format, that one most likely has.
    async fn records(&mut self, topics: &[&SourceTopic]) {
        let source = self.source;
        let starts = source.bounds_of(topics, Bound::Start).await;
        let probes = futures_util::stream::iter(topics.iter().zip(starts)).map(async |(topic, starts)| {
            let probe = async {
                let offline = "a partition has no leader that this node can reach";
                let (Some((leader, wanted)), Some(starts)) =
                    (topic.route(0), starts.into_iter().collect::<Option<Vec<_>>>())
                else {
                    anyhow::bail!(offline)
                };
                let limits = FetchLimits { max_bytes: 1, max_partition_bytes: 1, max_wait: Duration::ZERO };
                take_batch(
                    &mut source.fetch(leader, &[(wanted, starts[0])], limits).await?.remove(0)?.batches,
                    starts[0],
                )?;
                Ok(())
            };
            (topic, probe.await)
        });
        for (topic, outcome) in probes.buffered(PROBES_AT_ONCE).collect::<Vec<_>>().await {
            outcome.unwrap_or_else(|error| {
                self.add_for(Verdict::Failure, topic, error.context("its records cannot be read"))
            });
        }
    }

    async fn disks(&mut self, broker: &Broker, grant: ClusterGrant, factors: &BTreeMap<String, u32>) {
        let mut sizes = BTreeMap::<_, u64>::new();
        for replicas in join_all(self.metadata.brokers.values().map(|broker| self.source.sizes(broker))).await {
            match replicas {
                Ok(replicas) if replicas.is_empty() => {}
                Ok(replicas) => replicas.into_iter().for_each(|(partition, size)| {
                    let largest = sizes.entry(partition).or_default();
                    *largest = size.max(*largest);
                }),
                Err(error) => {
                    return self.add(Verdict::Warning, format_args!("the size of the topics is unknown: {error:#}"));
                }
            }
        }
        if sizes.is_empty() && !factors.is_empty() {
            return self.add(
                Verdict::Warning,
                "the size of the topics is unknown; give the mirror's user Describe on the cluster",
            );
        }
        let copies = sizes.iter().filter_map(|((topic, _), &size)| Some((size, *factors.get(topic)?)));
        let (once, all) = copies.fold((0u64, 0u64), |(once, all), (size, factor)| {
            (once.saturating_add(size), all.saturating_add(size.saturating_mul(factor.into())))
        });
        let for_each = all / self.image.assignable_nodes().count().max(1) as u64;
        let asking = self.image.nodes.values().map(async |node| (broker.free_space(grant, node).await, node.id));
        let (free, node) = match join_all(asking).await.into_iter().min() {
            Some((Some(free), node)) => (free, node),
            _ => {
                return self
                    .add(Verdict::Warning, "a node here does not answer, so it is unknown whether the disks suffice");
            }
        };
        let [once, needed, available] = [once, for_each, free].map(DecimalBytes);
        let text = format!(
            "the new topics have {once}. With replicas that is about {needed} for each node, and node {} has the least room, {available}",
            node
        );
        match for_each {
            _ if for_each > free => {
                self.add(Verdict::Failure, format_args!("{text}; add disks or nodes, or select fewer topics"))
            }
            _ if for_each > free / 10 * 8 => {
                self.add(Verdict::Warning, format_args!("{text}, which leaves little room"))
            }
            _ => self.add(Verdict::Ok, text),
        }
    }

    /// Returns how many groups would be copied.
    async fn groups(&mut self, selection: &Selection) -> u64 {
        let mut count = 0u64;
        for groups in join_all(self.metadata.brokers.values().map(|broker| self.source.groups(broker))).await {
            let groups = groups.inspect_err(|error| {
                self.add(Verdict::Failure, format_args!("the groups cannot be listed: {error:#}"))
            });
            for SourceGroup { name: group, protocol, .. } in
                groups.into_iter().flatten().filter(|it| selection.has(&it.name))
            {
                match protocol.as_str() {
                    "share" => self.add(
                        Verdict::Warning,
                        format_args!("the group {} is a share group, which Abreast lacks", quoted(&group)),
                    ),
                    "streams" => self.add(
                        Verdict::Warning,
                        format_args!("the group {} needs group.protocol=classic here", quoted(&group)),
                    ),
                    _ => count += 1,
                }
            }
        }
        self.add(Verdict::Ok, format_args!("the offsets of {} would be copied", pluralize(count, "group")));
        count
    }

    async fn access(&mut self, acls: &[SourceAcl]) {
        let mut users: BTreeSet<_> = self.source.users().await.unwrap_or_default().into_iter().collect();
        let mut count = 0u64;
        for acl in acls {
            match translate::acl(acl) {
                Ok(acl) => {
                    count += 1;
                    users.insert(acl.user);
                }
                Err(cause) => {
                    let verdict = if acl.permission == 3 { Verdict::Warning } else { Verdict::Failure };
                    self.add(
                        verdict,
                        format_args!(
                            "an ACL of {} on {} is left out, because {cause}",
                            quoted(&acl.principal),
                            quoted(&acl.name)
                        ),
                    );
                }
            }
        }
        self.add(Verdict::Ok, format_args!("{} would be copied", pluralize(count, "ACL")));
        for user in users
            .iter()
            .filter(|user| !["*", ANONYMOUS].contains(&user.as_str()) && self.image.users.get(user).is_empty())
        {
            let remedy = match user.contains('=') {
                true => {
                    "is a certificate's subject, so its listener needs ssl.truststore.location and the source's ssl.principal.mapping.rules"
                }
                false => {
                    "needs a password here, because passwords cannot be read from the source; use `abreast users set`"
                }
            };
            self.add(Verdict::Warning, format_args!("the user {} {remedy}", quoted(user)));
        }
    }
}
