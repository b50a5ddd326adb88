//! Copies the committed offsets of the source's groups.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use abreast_client::{Admin, ErrorCode};
use abreast_record::Offset;
use futures_util::future::join_all;

use super::Selection;
use super::source::{Source, SourceCommit, SourceGroup};
use crate::metadata::quoted;

/// Offsets that have not changed are copied again this often. Otherwise they would expire here, where their group has no
/// members, while the source keeps them.
const REFRESH_INTERVAL: Duration = Duration::from_secs(600);

/// For each topic whose offsets are to be copied, the high watermark of each partition here, where that is known.
pub(super) type CopiedEnds = BTreeMap<String, Vec<Option<Offset>>>;

/// What one pass has not copied.
#[derive(Default)]
pub(super) struct Leftovers {
    /// The groups that have members here, or have read further here than at the source. Their offsets are their own.
    pub moved: Vec<String>,
    /// The groups that have offsets in these topics, and still have members at the source.
    pub active: Vec<String>,
    pub errors: Vec<String>,
}

/// Remembers the source's offsets that have been dealt with, by group, topic and partition.
#[derive(Default)]
pub(super) struct OffsetSync {
    done: HashMap<String, HashMap<(String, u32), Offset>>,
    refreshed_at: Option<Instant>,
}

impl OffsetSync {
    /// Whether the last pass has found any group.
    pub fn has_groups(&self) -> bool {
        !self.done.is_empty()
    }

    pub async fn run(
        &mut self,
        source: &Source,
        admin: &Admin,
        groups: &Selection,
        ends: &CopiedEnds,
    ) -> anyhow::Result<Leftovers> {
        let metadata = source.metadata(Some(&[])).await?;
        let read_broker = async |broker: &String| {
            let mut all = Vec::new();
            for group in source.groups(broker).await? {
                if groups.has(&group.name) && group.protocol != "share" {
                    all.push((source.committed(broker, &group.name).await, group));
                }
            }
            anyhow::Ok(all)
        };
        let mut leftovers = Leftovers::default();
        let mut earlier = std::mem::take(&mut self.done);
        let refreshes = self.refreshed_at.is_none_or(|time| time.elapsed() > REFRESH_INTERVAL);
        if refreshes {
            self.refreshed_at = Some(Instant::now());
        }
        for of_broker in join_all(metadata.brokers.values().map(read_broker)).await {
            for (committed, SourceGroup { name: group, has_members, .. }) in
                of_broker.inspect_err(|error| leftovers.errors.push(format!("{error:#}"))).unwrap_or_default()
            {
                if has_members && committed.iter().flatten().any(|commit| ends.contains_key(&commit.topic)) {
                    leftovers.active.push(group.clone());
                }
                let mut done = earlier.remove(&group).unwrap_or_default();
                let copying =
                    async { anyhow::Ok(copy_group(admin, &group, committed?, ends, &mut done, refreshes).await?) };
                match copying.await {
                    Ok(true) => {}
                    Ok(false) => leftovers.moved.push(group.clone()),
                    Err(error) => leftovers.errors.push(format!("the group {}: {error:#}", quoted(&group))),
                }
                self.done.insert(group, done);
            }
        }
        Ok(leftovers)
    }
}

/// Returns false if the group keeps offsets of its own here.
///
/// An offset that is ahead of the copy is held back at the copy's end. An offset here moves back only if it is still the one
/// that was last copied, so the progress of a consumer that has already moved over is kept.
async fn copy_group(
    admin: &Admin,
    group: &str,
    mut committed: Vec<SourceCommit>,
    ends: &CopiedEnds,
    done: &mut HashMap<(String, u32), Offset>,
    refreshes: bool,
) -> Result<bool, abreast_client::Error> {
    let key = |commit: &SourceCommit| (commit.topic.clone(), commit.index);
    committed.retain_mut(|commit| {
        let Some(end) = ends.get(&commit.topic).and_then(|ends| *ends.get(commit.index as usize)?) else {
            return false;
        };
        if commit.offset > end {
            (commit.offset, commit.metadata) = (end, String::new());
        }
        refreshes || done.get(&key(commit)) != Some(&commit.offset)
    });
    if committed.is_empty() {
        return Ok(true);
    }
    let here = match admin.describe_group(group).await {
        Ok(described) if !described.members.is_empty() => return Ok(false),
        Ok(described) => described.partitions,
        Err(error) if error.code() == Some(ErrorCode::GroupIdNotFound) => Vec::new(),
        Err(error) => return Err(error),
    };
    let here: HashMap<_, _> =
        here.into_iter().filter_map(|it| Some(((it.topic, it.partition), it.committed?))).collect();
    let (due, kept): (Vec<_>, Vec<_>) = committed.into_iter().partition(|commit| {
        let last_copied = done.get(&key(commit));
        let is_news = last_copied != Some(&commit.offset);
        here.get(&key(commit)).is_none_or(|own| is_news && *own <= commit.offset || last_copied == Some(own))
    });
    if !due.is_empty() {
        let offsets = due.iter().map(|it| (it.topic.clone(), it.index, it.offset, it.metadata.clone()));
        match admin.import_group_offsets(group, offsets.collect()).await {
            Err(error) if error.code() == Some(ErrorCode::NonEmptyGroup) => return Ok(false),
            outcome => outcome?,
        }
    }
    done.extend(due.iter().map(|commit| (key(commit), commit.offset)));
    Ok(kept.is_empty())
}
