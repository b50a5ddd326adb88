//! Committed offsets. One changes, and is shown, only once its record is committed.

use std::collections::{BTreeMap, BTreeSet};

use super::messages::{
    ByTopic, CommitRequest, DeleteOffsetsRequest, FetchOffsetsRequest, FetchedOffsets, MemberIdentity, PartitionOffset,
    PartitionOutcomes,
};
use abreast_net::groups::CONSUMER;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::PartitionId;

use super::coordinator::{GroupCoordinator, OnCommit, no_such_group};
use super::group::{Group, Phase, rebalancing};
use super::records::{Committed, Entry};
use super::{Context, MAX_GROUP_BYTES, PendingResponse, at_once};
use crate::metadata::Image;

/// What an offset takes in memory or in a batch, beyond the group's name and its own note.
const OVERHEAD: usize = 96;
const MAX_REQUEST_PARTITIONS: usize = 200_000;
const CLIENTS_SHOWN: usize = 5;

/// What becomes of each partition of a request if its write succeeds, and whether that did.
pub type Verdicts = (PartitionOutcomes, PendingResponse<()>);

/// A group, as the dashboard and the metrics show it.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct GroupProgress {
    pub name: String,
    pub state: String,
    pub members: usize,
    /// The first few of its members' client ids.
    pub clients: Vec<String>,
    pub offsets: Vec<(PartitionId, i64)>,
}

#[derive(Default)]
struct Slot {
    committed: Option<Committed>,
    /// How many writes of it are under way.
    writing: u32,
}

#[derive(Default)]
pub(super) struct Offsets {
    slots: BTreeMap<PartitionId, Slot>,
    note_bytes: usize,
}

impl Offsets {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn weight(&self) -> usize {
        self.slots.len() * OVERHEAD + self.note_bytes
    }

    fn get(&self, partition: PartitionId) -> Option<&Committed> {
        self.slots.get(&partition)?.committed.as_ref()
    }

    pub fn begin_write(&mut self, partition: PartitionId) {
        self.slots.entry(partition).or_default().writing += 1;
    }

    /// `written` is `None` if the write failed.
    pub fn end_write(&mut self, partition: PartitionId, written: Option<Option<Committed>>) {
        let slot = self.slots.entry(partition).or_default();
        slot.writing = slot.writing.saturating_sub(1);
        if let Some(new) = written {
            let note_len = |committed: &Option<Committed>| committed.as_ref().map_or(0, |it| it.metadata.len());
            self.note_bytes = self.note_bytes + note_len(&new) - note_len(&slot.committed);
            slot.committed = new;
        }
        if slot.writing == 0 && slot.committed.is_none() {
            self.slots.remove(&partition);
        }
    }

    /// For all, those whose first commit is under way included.
    pub fn tombstones(&self) -> impl Iterator<Item = Entry> {
        self.slots.keys().map(|&partition| Entry::Offset(partition, None))
    }
}

pub fn locate(image: &Image, topic: &str, index: i32) -> Option<PartitionId> {
    let id = PartitionId { topic: image.topic_named(topic)?.id, index: index.try_into().ok()? };
    image.partition(id).map(|_| id)
}

fn check_count<T>(topics: &ByTopic<T>) -> Result<(), Refusal> {
    if topics.iter().map(|(_, partitions)| partitions.len()).sum::<usize>() <= MAX_REQUEST_PARTITIONS {
        return Ok(());
    }
    Err(Refusal::new(ErrorCode::InvalidRequest, format!("a request names at most {MAX_REQUEST_PARTITIONS} partitions")))
}

pub fn map_by_topic<T, U>(topics: ByTopic<T>, mut judge: impl FnMut(&str, T) -> U) -> ByTopic<U> {
    let topics = topics.into_iter().map(|(topic, items)| {
        let items = items.into_iter().map(|item| judge(&topic, item)).collect();
        (topic, items)
    });
    topics.collect()
}

fn shown(partition: i32, committed: Option<&Committed>) -> PartitionOffset {
    let (offset, leader_epoch, metadata) =
        committed.map_or((-1, -1, String::new()), |it| (it.offset, it.leader_epoch, it.metadata.clone()));
    PartitionOffset { partition, offset, leader_epoch, metadata }
}

impl Group {
    fn check_commit(&mut self, context: &Context, member: &MemberIdentity, generation: i32) -> Result<(), Refusal> {
        if generation < 0 && self.phase == Phase::Empty {
            return Ok(());
        }
        self.hear(context, member, generation)?;
        // While members are still joining, they commit what they are about to give up.
        if matches!(self.phase, Phase::Completing { .. }) { Err(rebalancing()) } else { Ok(()) }
    }

    /// Tombstones for the offsets that nobody has needed for the retention period, and those of deleted topics.
    pub fn expired(&self, context: &Context) -> Vec<Entry> {
        let Context { image, clock, .. } = *context;
        let retention = i64::try_from(context.settings.offsets_retention_minutes * 60_000).unwrap_or(i64::MAX);
        let (in_use, idle_since) = match self.phase {
            Phase::Empty => (Some(BTreeSet::new()), self.formed_at),
            Phase::Stable => (self.subscribed(image), i64::MIN),
            _ => (None, i64::MIN),
        };
        let is_expired = |partition: &PartitionId, committed: &Committed| match image.topics.get(&partition.topic) {
            None => partition.topic <= image.last_topic,
            Some(topic) => {
                let usual = committed.committed_at.max(idle_since).saturating_add(retention);
                in_use.as_ref().is_some_and(|topics| !topics.contains(&*topic.name))
                    && committed.expires_at.unwrap_or(usual) <= clock
            }
        };
        let expired = self.offsets.slots.iter().filter(|(partition, slot)| {
            slot.writing == 0 && slot.committed.as_ref().is_some_and(|committed| is_expired(partition, committed))
        });
        expired.map(|(&partition, _)| Entry::Offset(partition, None)).collect()
    }
}

impl GroupCoordinator {
    pub fn progress(&self) -> impl Iterator<Item = GroupProgress> {
        self.groups.values().map(|group| {
            let clients: BTreeSet<_> = group.members.values().map(|member| &member.profile.client_id).collect();
            let offsets =
                group.offsets.slots.iter().filter_map(|(&id, slot)| Some((id, slot.committed.as_ref()?.offset)));
            GroupProgress {
                name: group.name.to_string(),
                state: format!("{:?}", group.state()),
                members: group.members.len(),
                clients: clients.into_iter().take(CLIENTS_SHOWN).cloned().collect(),
                offsets: offsets.collect(),
            }
        })
    }

    pub fn commit(&mut self, context: &Context, request: CommitRequest) -> Result<Verdicts, Refusal> {
        let CommitRequest { group: name, generation, member, retention_ms, topics } = request;
        check_count(&topics)?;
        self.check_queue()?;
        let (committed_at, mut offsets) = (context.clock, BTreeMap::new());
        let expires_at = retention_ms.map(|millis| committed_at.saturating_add(millis));
        let verdicts = map_by_topic(topics, |topic, PartitionOffset { partition, offset, leader_epoch, metadata }| {
            let outcome = match locate(context.image, topic, partition) {
                None => Err(ErrorCode::UnknownTopicOrPartition),
                Some(_) if metadata.len() > context.settings.offset_metadata_bytes => {
                    Err(ErrorCode::OffsetMetadataTooLarge)
                }
                Some(id) => {
                    offsets.insert(id, Committed { offset, leader_epoch, metadata, committed_at, expires_at });
                    Ok(())
                }
            };
            (partition, outcome)
        });
        if generation < 0 && !offsets.is_empty() {
            self.create(context, &name)?;
        }
        let Some(group) = self.groups.get_mut(name.as_str()) else {
            let gone = Refusal::new(ErrorCode::IllegalGeneration, "there is no such group");
            return if generation < 0 { Ok((verdicts, at_once(()))) } else { Err(gone) };
        };
        group.check_commit(context, &member, generation)?;

        let (mut count, mut growth) = (group.offsets.slots.len(), 0);
        for (&id, new) in &offsets {
            let old = group.offsets.get(id).map(|old| OVERHEAD + old.metadata.len());
            count += usize::from(old.is_none());
            growth += (OVERHEAD + new.metadata.len()).saturating_sub(old.unwrap_or(0));
        }
        if growth > 0 && group.offsets.weight() + growth + count * name.len() > MAX_GROUP_BYTES {
            let message = format!("a group's offsets take at most {MAX_GROUP_BYTES} bytes");
            return Err(Refusal::new(ErrorCode::InvalidCommitOffsetSize, message));
        }
        context.check_memory(growth)?;
        let entries = offsets.into_iter().map(|(id, committed)| Entry::Offset(id, Some(committed)));
        Ok((verdicts, self.write_awaited(context, &name, entries.collect())))
    }

    pub fn fetch_offsets(&self, context: &Context, request: FetchOffsetsRequest) -> Result<FetchedOffsets, Refusal> {
        let offsets = self.groups.get(request.group.as_str()).map(|group| &group.offsets);
        let Some(topics) = request.topics else {
            let mut topics = BTreeMap::<&str, Vec<_>>::new();
            for (id, slot) in offsets.into_iter().flat_map(|offsets| &offsets.slots) {
                if let (Some(topic), Some(committed)) = (context.image.topics.get(&id.topic), &slot.committed) {
                    topics.entry(&topic.name).or_default().push(shown(id.index as i32, Some(committed)));
                }
            }
            let topics = topics.into_iter().map(|(topic, offsets)| (topic.to_owned(), offsets));
            return Ok(FetchedOffsets { topics: topics.collect(), denied: Vec::new() });
        };
        check_count(&topics)?;
        let found = map_by_topic(topics, |topic, index| {
            (index, offsets.zip(locate(context.image, topic, index)).and_then(|(offsets, id)| offsets.get(id)))
        });
        let notes =
            found.iter().flat_map(|(_, found)| found).filter_map(|(_, found)| found.map(|it| it.metadata.len()));
        if notes.sum::<usize>() > 2 * MAX_GROUP_BYTES {
            return Err(Refusal::new(ErrorCode::InvalidRequest, "the request names the same partitions many times"));
        }
        Ok(FetchedOffsets {
            topics: map_by_topic(found, |_, (index, committed)| shown(index, committed)),
            denied: Vec::new(),
        })
    }

    pub fn delete_offsets(&mut self, context: &Context, request: DeleteOffsetsRequest) -> Result<Verdicts, Refusal> {
        check_count(&request.topics)?;
        self.check_queue()?;
        let group = self.groups.get(request.group.as_str()).ok_or_else(no_such_group)?;
        if group.phase != Phase::Empty && group.protocol_type != CONSUMER {
            return Err(Refusal::new(ErrorCode::NonEmptyGroup, "the group has members, and they are not consumers"));
        }
        let (in_use, mut doomed) = (group.subscribed(context.image), BTreeSet::new());
        let verdicts = map_by_topic(request.topics, |topic, index| match locate(context.image, topic, index) {
            None => (index, Err(ErrorCode::UnknownTopicOrPartition)),
            Some(_) if in_use.as_ref().is_none_or(|topics| topics.contains(topic)) => {
                (index, Err(ErrorCode::GroupSubscribedToTopic))
            }
            Some(id) => {
                doomed.extend(group.offsets.slots.contains_key(&id).then_some(id));
                (index, Ok(()))
            }
        });
        let entries = doomed.into_iter().map(|id| Entry::Offset(id, None)).collect();
        Ok((verdicts, self.write_awaited(context, &request.group, entries)))
    }

    pub(super) fn write_awaited(&mut self, context: &Context, name: &str, entries: Vec<Entry>) -> PendingResponse<()> {
        if entries.is_empty() {
            return at_once(());
        }
        let (waiter, later) = tokio::sync::oneshot::channel();
        self.write(context, name, entries, OnCommit::Answer(waiter));
        self.settle(context, name);
        later
    }
}
