//! `abreast cluster import`: adds to a cluster what a backup has and the cluster lacks.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use abreast_client::{Admin, Error, NewTopic, Offset};
use anyhow::{Context, ensure};
use clap::Args;
use serde::Serialize;

use super::{Backup, FORMAT, Group, Settings};
use crate::cli::output::{self, pluralize};

const MAX_FILE_LEN: u64 = 1 << 30;
const ACLS_AT_ONCE: usize = 500;

/// The options of `abreast cluster import`.
#[derive(Args)]
#[command(after_help = "Nothing that the cluster already has is changed, so the command is safe to repeat.")]
pub(in crate::cli) struct Import {
    /// A file that `abreast cluster export` has written
    file: PathBuf,
    /// Give the new topics at most this many replicas and this min.insync.replicas, as for a smaller cluster
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_replication_factor: Option<u32>,
    /// Also commit offsets in partitions that do not have their records at the old offsets. A group may then skip records
    #[arg(long)]
    all_offsets: bool,
    /// Only say what would be added
    #[arg(long)]
    dry_run: bool,
}

/// What became of each thing in the backup that the cluster did not already have. `--json` prints these field names.
#[derive(Default, Serialize)]
struct Report {
    added: Vec<String>,
    /// The cluster has another value, which stays.
    different: Vec<String>,
    left_out: Vec<String>,
    failed: Vec<String>,
    dry_run: bool,
}

impl Report {
    async fn add(&mut self, what: String, change: impl Future<Output = Result<(), Error>>) {
        match if self.dry_run { Ok(()) } else { change.await } {
            Ok(()) => self.added.push(what),
            Err(error) => self.failed.push(format!("{what}: {error}")),
        }
    }

    /// Whether the cluster lacks the thing. If it has another value, that is noted.
    fn is_missing<T: PartialEq>(&mut self, what: &str, present: Option<&T>, wanted: &T) -> bool {
        self.different.extend(present.filter(|&present| present != wanted).map(|_| what.to_owned()));
        present.is_none()
    }

    /// `change` gets those of the `wanted` settings that are not `present`.
    async fn add_settings(
        &mut self,
        owner: &str,
        present: Option<&Settings>,
        wanted: &Settings,
        change: impl AsyncFnOnce(Vec<(String, Option<String>)>) -> Result<(), Error>,
    ) {
        let mut missing = wanted.clone();
        missing.retain(|name, value| {
            self.is_missing(&format!("{name:?} of {owner}"), present.and_then(|it| it.get(name)), value)
        });
        if !missing.is_empty() {
            let what = format!("{} of {owner}", pluralize(missing.len() as u64, "setting"));
            self.add(what, change(missing.into_iter().map(|(name, value)| (name, Some(value))).collect())).await;
        }
    }

    fn print(&self) -> std::io::Result<()> {
        let added = if self.dry_run { "Would add" } else { "Added" };
        let sections = [
            (added, &self.added),
            ("Kept the cluster's own", &self.different),
            ("Left out", &self.left_out),
            ("Failed to add", &self.failed),
        ];
        let mut lines = sections
            .iter()
            .flat_map(|(label, items)| items.iter().map(move |item| format!("{label} {item}")))
            .peekable();
        if lines.peek().is_none() {
            return output::line("The cluster already has all that the file has.");
        }
        lines.try_for_each(output::line)
    }
}

fn read(path: &Path) -> anyhow::Result<Backup> {
    #[derive(serde::Deserialize)]
    struct Version {
        format: u32,
    }
    let text = std::io::read_to_string(std::fs::File::open(path)?.take(MAX_FILE_LEN + 1))?;
    ensure!(text.len() as u64 <= MAX_FILE_LEN, "it is longer than {MAX_FILE_LEN} bytes");
    let text = text.trim_start_matches('\u{feff}');
    let Version { format } = serde_json::from_str(text).context("it is not a file from `abreast cluster export`")?;
    ensure!(format == FORMAT, "it has format {format}, and this release reads format {FORMAT}");
    Ok(serde_json::from_str(text)?)
}

impl Import {
    pub async fn run(self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        let wanted = read(&self.file).with_context(|| format!("cannot read {:?}", self.file))?;
        let present = Backup::of(admin).await?;
        let mut report = Report { dry_run: self.dry_run, ..Report::default() };
        report
            .add_settings("the cluster", Some(&present.settings), &wanted.settings, async |edits| {
                admin.alter_settings(edits).await
            })
            .await;
        for (name, mut topic) in wanted.topics {
            let what = format!("topic {name:?}");
            topic.replication_factor = topic.replication_factor.min(self.max_replication_factor.unwrap_or(u32::MAX));
            if let Some(max) = self.max_replication_factor
                && let Some(value) = topic
                    .settings
                    .get_mut("min.insync.replicas")
                    .filter(|value| value.parse().is_ok_and(|min: u32| min > max))
            {
                *value = max.to_string();
            }
            if report.is_missing(&what, present.topics.get(&name), &topic) {
                let new = NewTopic::new(name).partitions(topic.partitions).replication_factor(topic.replication_factor);
                report
                    .add(
                        what,
                        admin.create_topic(topic.settings.iter().fold(new, |new, (name, value)| new.set(name, value))),
                    )
                    .await;
            }
        }
        for (name, group) in &wanted.groups {
            self.add_group(admin, &mut report, name, present.groups.get(name).unwrap_or(&Group::default()), group)
                .await?;
        }
        for (name, verifiers) in wanted.users {
            let what = format!("user {name:?}");
            if report.is_missing(&what, present.users.get(&name), &verifiers) {
                report.add(what, admin.set_verifiers(&name, verifiers)).await;
            }
        }
        // An ACL that denies goes first, so that nobody has too many rights in between.
        let present_acls: BTreeSet<_> = present.acls.into_iter().collect();
        let mut acls: Vec<_> = wanted.acls.into_iter().filter(|acl| !present_acls.contains(acl)).collect();
        acls.sort_by_key(|acl| acl.allows);
        for acls in acls.chunks(ACLS_AT_ONCE) {
            let failures = report.failed.len();
            report.add(pluralize(acls.len() as u64, "ACL"), admin.add_acls(acls.to_vec())).await;
            if report.failed.len() > failures {
                break;
            }
        }
        for (entity, quotas) in wanted.quotas {
            let own = present.quotas.iter().find(|(other, _)| *other == entity).map(|(_, quotas)| quotas);
            let owner = format!("the quota for {entity}");
            report.add_settings(&owner, own, &quotas, async |edits| admin.alter_quotas(entity, edits).await).await;
        }
        if json { output::line(serde_json::to_value(&report)?) } else { report.print() }?;
        ensure!(report.failed.is_empty(), "{} could not be added", pluralize(report.failed.len() as u64, "item"));
        Ok(())
    }

    async fn add_group(
        &self,
        admin: &Admin,
        report: &mut Report,
        name: &str,
        present: &Group,
        wanted: &Group,
    ) -> anyhow::Result<()> {
        let owner = format!("group {name:?}");
        let change = async |edits| admin.alter_group_settings(name, edits).await;
        report.add_settings(&owner, Some(&present.settings), &wanted.settings, change).await;
        for (topic, offsets) in &wanted.offsets {
            let what = |count: usize| format!("{} of {owner} in topic {topic:?}", pluralize(count as u64, "offset"));
            let own = |partition| present.offsets.get(topic).and_then(|offsets| offsets.get(partition));
            let different =
                offsets.iter().filter(|&(partition, offset)| own(partition).is_some_and(|own| own != offset)).count();
            report.different.extend((different > 0).then(|| what(different)));
            let partitions = match admin.describe_topic(topic).await {
                Err(error) if error.code() == Some(abreast_client::ErrorCode::UnknownTopicOrPartition) => Vec::new(),
                described => described?.partitions,
            };
            let has_same_offsets = |partition: u32, offset: Offset| {
                let old_start =
                    wanted.log_starts.get(topic).and_then(|starts| starts.get(&partition)).map_or(0, |&start| start);
                let [start, end] =
                    partitions.get(partition as usize).map_or([None; 2], |it| [it.log_start, it.high_watermark]);
                offset <= end.unwrap_or_default() && start.unwrap_or_default().0 >= old_start
            };
            let missing = offsets.iter().filter(|(partition, _)| own(partition).is_none());
            let (usable, unusable): (Vec<_>, Vec<_>) = missing
                .map(|(&partition, &offset)| (topic.clone(), partition, Offset(offset)))
                .partition(|&(_, partition, offset)| self.all_offsets || has_same_offsets(partition, offset));
            if !unusable.is_empty() {
                let remedy = "the partitions do not have their records at the old offsets, so the group could skip records. Import again when they have, or add --all-offsets";
                report.left_out.push(format!("{}: {remedy}", what(unusable.len())));
            }
            if !usable.is_empty() {
                report.add(what(usable.len()), admin.reset_group_offsets(name, usable)).await;
            }
        }
        Ok(())
    }
}
