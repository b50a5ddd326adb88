//! `abreast mirror verify`: reads the same offsets from both clusters, and compares every record.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use abreast_client::{Client, IsolationLevel, Position};
use abreast_record::{BatchError, BatchKind, Offset, Record, Records, take_kafka_batch};
use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use serde::Serialize;

use crate::cli::output::{self, pluralize};
use crate::metadata::MirrorOptions;
use crate::mirror::source::{Bound, FetchLimits, Source, SourceTopic};
use crate::mirror::{Selection, Status};

const FETCH_BYTES: usize = 4 << 20;

/// The comparison of one topic. `--json` prints these field names.
#[derive(Default, Serialize)]
struct Comparison {
    topic: String,
    /// The records that are equal, of which `aborted` are hidden from `read_committed` consumers on both sides.
    equal: u64,
    aborted: u64,
    /// The records of a compacted topic that only one side still has.
    compacted: u64,
    /// The offsets at the source that are past the end of the copy.
    not_copied: u64,
    /// The offsets at the source that are before the start of the copy, because retention here has removed them.
    deleted_here: u64,
    /// The first difference in each partition that has one.
    differences: Vec<String>,
}

/// Reads one partition of the source, up to its last stable offset at most.
struct SourceReader<'a> {
    source: &'a Source,
    topic: &'a SourceTopic,
    index: u32,
    offsets: std::ops::Range<Offset>,
    /// Each with whether it is aborted.
    records: VecDeque<(Record, bool)>,
}

impl SourceReader<'_> {
    async fn next(&mut self) -> anyhow::Result<Option<(Record, bool)>> {
        while self.records.is_empty() && !self.offsets.is_empty() {
            let (leader, wanted) = self.topic.route(self.index).context("the partition is offline at the source")?;
            let limits = FetchLimits {
                max_bytes: FETCH_BYTES,
                max_partition_bytes: FETCH_BYTES,
                max_wait: Duration::from_millis(100),
            };
            let mut fetched = self.source.fetch(leader, &[(wanted, self.offsets.start)], limits).await?.remove(0)?;
            self.offsets.end = self.offsets.end.min(fetched.stable_end);
            fetched.aborted.sort_by_key(|&(_, first)| std::cmp::Reverse(first));
            let mut aborting = BTreeSet::new();
            loop {
                let (header, batch) = match take_kafka_batch(&mut fetched.batches) {
                    Err(BatchError::Incomplete { .. }) => break,
                    batch => batch?,
                };
                while let Some((producer, _)) = fetched.aborted.pop_if(|(_, first)| *first < header.end_offset()) {
                    aborting.insert(producer);
                }
                if let Some(marker) = header.marker() {
                    aborting.remove(&marker.producer.id);
                } else {
                    let is_aborted = header.kind == BatchKind::Transactional
                        && header.producer.is_some_and(|it| aborting.contains(&it.id));
                    for record in Records::open(&batch.freeze())? {
                        self.records.extend(
                            Some((record?, is_aborted)).filter(|(record, _)| self.offsets.contains(&record.offset)),
                        );
                    }
                }
                self.offsets.start = self.offsets.start.max(header.end_offset());
            }
        }
        Ok(self.records.pop_front())
    }
}

impl Comparison {
    /// Returns the first difference.
    async fn compare(
        &mut self,
        client: &Client,
        mut theirs: SourceReader<'_>,
        is_compacted: bool,
    ) -> anyhow::Result<Option<String>> {
        let open = async |isolation| {
            let builder = client.consumer(&*theirs.topic.name).partitions([theirs.index]).isolation(isolation);
            builder.start(Position::Offset(theirs.offsets.start)).until_end().build().await
        };
        let (mut all, mut committed) =
            (open(IsolationLevel::ReadUncommitted).await?, open(IsolationLevel::ReadCommitted).await?);
        let (mut own, mut next_committed, mut other) =
            (all.try_next().await?, committed.try_next().await?, theirs.next().await?);
        loop {
            own.take_if(|own| own.offset >= theirs.offsets.end);
            let (own_offset, other_offset) =
                (own.as_ref().map(|own| own.offset), other.as_ref().map(|(record, _)| record.offset));
            let Some(offset) = own_offset.into_iter().chain(other_offset).min() else { return Ok(None) };
            while next_committed.as_ref().is_some_and(|record| record.offset < offset) {
                next_committed = committed.try_next().await?;
            }
            let difference = match (
                own.as_ref().filter(|own| own.offset == offset),
                other.as_ref().filter(|(it, _)| it.offset == offset),
            ) {
                (Some(own), Some((record, is_aborted))) => {
                    let is_hidden = next_committed.as_ref().is_none_or(|record| record.offset > offset);
                    let timestamp = abreast_record::unix_millis(own.timestamp);
                    self.equal += 1;
                    self.aborted += u64::from(*is_aborted);
                    match () {
                        () if (&own.key, &own.value) != (&record.key, &record.value) => {
                            Some("has another key or value")
                        }
                        () if own.headers != record.headers || timestamp != record.timestamp.max(0) => {
                            Some("has other headers or another timestamp")
                        }
                        // The copy may not have the marker of its last transactions yet.
                        () if is_hidden != *is_aborted && (*is_aborted || next_committed.is_some()) => {
                            Some("is aborted on only one side")
                        }
                        () => None,
                    }
                }
                _ if is_compacted => {
                    self.compacted += 1;
                    None
                }
                (None, _) => Some("is missing here"),
                (_, None) => Some("is missing at the source"),
            };
            if let Some(difference) = difference {
                return Ok(Some(format!("partition {}: the record at offset {offset} {difference}", theirs.index)));
            }
            if own_offset == Some(offset) {
                own = all.try_next().await?;
            }
            if other_offset == Some(offset) {
                other = theirs.next().await?;
            }
        }
    }

    async fn of(client: &Client, source: &Source, topic: &SourceTopic) -> anyhow::Result<Comparison> {
        let mut comparison = Comparison { topic: topic.name.to_string(), ..Comparison::default() };
        let here = client.admin().describe_topic(&topic.name).await.context("in this cluster")?;
        let cluster = client.admin().describe_cluster().await?.settings.unwrap_or_default();
        let policy =
            here.settings.as_ref().and_then(|own| own.get("cleanup.policy")).or(cluster.get("log.cleanup.policy"));
        let is_compacted = policy.is_some_and(|policy| policy.contains("compact"));
        let starts = source.bounds_of(&[topic], Bound::Start).await.remove(0);
        let ends = source.bounds_of(&[topic], Bound::HighWatermark).await.remove(0);
        for (index, (start, end)) in (0..).zip(starts.into_iter().zip(ends)) {
            let own = here.partitions.get(index as usize).and_then(|own| own.log_start.zip(own.high_watermark));
            let bounds = start
                .zip(end)
                .zip(own)
                .with_context(|| format!("partition {index} is missing or offline on one side"))?;
            let ((start, end), (own_start, own_end)) = bounds;
            comparison.not_copied += end.past(own_end.max(start));
            comparison.deleted_here += own_start.min(end).past(start);
            let offsets = start.max(own_start)..end.min(own_end);
            if !offsets.is_empty() {
                let reader = SourceReader { source, topic, index, offsets, records: VecDeque::new() };
                let difference = comparison.compare(client, reader, is_compacted).await?;
                comparison.differences.extend(difference);
            }
        }
        Ok(comparison)
    }
}

/// `status` says which topics are promoted or stopped, and so will not get the records that they lack.
pub(super) async fn verify(
    client: &Client,
    options: &MirrorOptions,
    status: &Status,
    json: bool,
) -> anyhow::Result<()> {
    let (source, topics) = (Source::new(&options.access, None)?, Selection::of_topics(options)?);
    let metadata = source.metadata(None).await?;
    let mut comparisons = Vec::new();
    for topic in metadata.topics.values().filter(|topic| topics.has(&topic.name)) {
        let failed = |error| Comparison {
            topic: topic.name.to_string(),
            differences: vec![format!("{error:#}")],
            ..Comparison::default()
        };
        let mut comparison = Comparison::of(client, &source, topic).await.unwrap_or_else(failed);
        let is_being_copied = !status.source.is_empty()
            && status.copying(&topics).any(|copying| copying.name == comparison.topic && !copying.is_halted);
        if comparison.not_copied > 0 && !is_being_copied {
            let missing = pluralize(comparison.not_copied, "offset");
            comparison.differences.push(format!("it lacks {missing} of the source, and is no longer being copied"));
        }
        let Comparison { topic, equal, compacted, not_copied, deleted_here, differences, .. } = &comparison;
        if !json {
            let extra = [
                (*compacted, "compacted on only one side"),
                (*not_copied, "not copied yet"),
                (*deleted_here, "already deleted here"),
            ];
            let extra: String =
                extra.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}")).collect();
            let summary = if differences.is_empty() {
                format!("{} equal{extra}", pluralize(*equal, "record"))
            } else {
                differences.join("; ")
            };
            output::line(format_args!("{}: {summary}", output::escape_name(topic)))?;
        }
        comparisons.push(comparison);
    }
    if json {
        output::line(serde_json::json!({"topics": comparisons}))?;
    }
    ensure!(!comparisons.is_empty(), "the source has no such topic");
    let different = comparisons.iter().filter(|comparison| !comparison.differences.is_empty()).count();
    ensure!(different == 0, "the copy differs from the source in {}", pluralize(different as u64, "topic"));
    Ok(())
}
