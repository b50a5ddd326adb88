//! `abreast cluster export` and `import`: all of a cluster but its records, as one JSON file.

mod import;

use std::collections::BTreeMap;
use std::path::PathBuf;

use abreast_client::{Acl, Admin, ErrorCode, QuotaEntity};
use abreast_net::scram::Verifier;
use clap::Args;
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

pub(super) use self::import::Import;
use super::output::{self, note, pluralize};
use crate::setup::{SECRET_MODE, write_atomically};

/// The version of the file's format. A later release reads every earlier version.
const FORMAT: u32 = 1;
const GROUPS_AT_ONCE: usize = 16;

type Settings = BTreeMap<String, String>;

/// The file. An unknown field is an error, because what it describes would otherwise be left out unnoticed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Backup {
    format: u32,
    settings: Settings,
    topics: BTreeMap<String, Topic>,
    users: BTreeMap<String, Vec<Verifier>>,
    acls: Vec<Acl>,
    quotas: Vec<(QuotaEntity, Settings)>,
    groups: BTreeMap<String, Group>,
}

/// One topic of a [`Backup`].
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Topic {
    partitions: u32,
    replication_factor: u32,
    #[serde(default)]
    settings: Settings,
}

/// One group of a [`Backup`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Group {
    settings: Settings,
    /// The committed offsets, by topic and partition.
    offsets: BTreeMap<String, BTreeMap<u32, u64>>,
    /// Where those partitions started, if not at 0. A partition that starts earlier has its records at other offsets.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    log_starts: BTreeMap<String, BTreeMap<u32, u64>>,
}

impl Backup {
    /// Fails unless everything could be read.
    async fn of(admin: &Admin) -> anyhow::Result<Backup> {
        let metadata = admin.export_metadata().await?;
        let topics = metadata.topics.into_iter().map(|topic| {
            let settings = topic.settings.into_iter().collect();
            (topic.name, Topic { partitions: topic.partitions, replication_factor: topic.replication_factor, settings })
        });
        let mut groups = BTreeMap::<String, Group>::new();
        for (name, settings) in metadata.group_settings {
            groups.entry(name).or_default().settings = settings.into_iter().collect();
        }
        let describing = futures_util::stream::iter(admin.list_groups().await?).map(async |group| {
            match admin.describe_group(&group.name).await {
                // The group has been deleted in the meantime.
                Err(error) if error.code() == Some(ErrorCode::GroupIdNotFound) => Ok(None),
                described => described.map(Some),
            }
        });
        for group in describing.buffered(GROUPS_AT_ONCE).try_collect::<Vec<_>>().await?.into_iter().flatten() {
            for (partition, offset) in
                group.partitions.iter().filter_map(|partition| Some((partition, partition.committed?)))
            {
                let Group { offsets, log_starts, .. } = groups.entry(group.name.clone()).or_default();
                if let Some(start) = partition.log_start.filter(|start| start.0 > 0) {
                    log_starts.entry(partition.topic.clone()).or_default().insert(partition.partition, start.0);
                }
                offsets.entry(partition.topic.clone()).or_default().insert(partition.partition, offset.0);
            }
        }
        Ok(Backup {
            format: FORMAT,
            settings: metadata.settings.into_iter().collect(),
            topics: topics.collect(),
            users: metadata.users.into_iter().collect(),
            acls: admin.list_acls().await?,
            quotas: admin.list_quotas().await?.into_iter().collect(),
            groups,
        })
    }
}

/// The options of `abreast cluster export`.
#[derive(Args)]
pub(super) struct Export {
    /// The file to write, which only you can read [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

impl Export {
    pub async fn run(self, admin: &Admin) -> anyhow::Result<()> {
        let backup = Backup::of(admin).await?;
        let text = serde_json::to_string_pretty(&backup)?;
        let Some(path) = self.out else { return Ok(output::line(text)?) };
        write_atomically(&path, &format!("{text}\n"), SECRET_MODE)?;
        let counts = [
            (backup.topics.len(), "topic"),
            (backup.users.len(), "user"),
            (backup.acls.len(), "ACL"),
            (backup.groups.len(), "group"),
        ];
        let counts = counts.map(|(count, noun)| pluralize(count as u64, noun));
        note(format_args!("{path:?} has {}, and no records.", counts.join(", ")));
        Ok(())
    }
}
