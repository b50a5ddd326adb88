//! Committed offsets. An offset changes, and clients see its new value, only once its record is committed to the log.

use std::collections::{BTreeMap, BTreeSet};

use abreast_net::assignment::decode_assignment;
use abreast_net::groups::CONSUMER;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{Offset, PartitionId, ProducerEpoch};

use super::coordinator::{GroupCoordinator, OnCommit, no_such_group};
use super::group::{Group, Phase, rebalancing};
use super::messages::{
    ByTopic, CommitRequest, DeleteOffsetsRequest, FetchOffsetsRequest, FetchedOffsets, MemberIdentity, PartitionOffset,
    PartitionOutcomes,
};
use super::offset_store::{OFFSET_OVERHEAD, OffsetState};
use super::records::{CommittedOffset, Entry};
use super::{Context, MAX_GROUP_BYTES, PendingResponse, ready_response};
use crate::metadata::Image;
use crate::replication::TransactionContext;

const MAX_REQUEST_PARTITIONS: usize = 200_000;
const MAX_CLIENTS_SHOWN: usize = 5;
const MAX_MEMBERS_SHOWN: usize = 1000;

/// The result of a request that writes offsets. The outcomes of the partitions hold only if the write succeeds, and the
/// pending response says whether it did.
pub type PendingOutcomes = (PartitionOutcomes, PendingResponse<()>);

/// A group, as the dashboard and the metrics show it.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct GroupProgress {
    pub name: String,
    pub state: String,
    pub members: usize,
    /// The first few client ids of the group's members.
    pub clients: Vec<String>,
    pub offsets: Vec<(PartitionId, i64)>,
    /// The first [`MAX_MEMBERS_SHOWN`] members, if the request asked for the members of this group. Since level 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub member_list: Vec<MemberProgress>,
}

impl GroupProgress {
    /// The committed offsets. A client can commit a negative number, which means that there is no offset.
    pub fn committed(&self) -> impl Iterator<Item = (PartitionId, Offset)> {
        self.offsets.iter().filter_map(|&(id, offset)| Some((id, Offset(offset.try_into().ok()?))))
    }
}

/// A member of a group, as the dashboard shows it.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct MemberProgress {
    pub id: String,
    pub client: String,
    pub host: String,
    /// Empty during a rebalance, and in a group that does not consume.
    pub partitions: Vec<PartitionId>,
}

/// The id of the partition with this topic name and index, if the partition exists.
pub fn find_partition_id(image: &Image, topic: &str, index: i32) -> Option<PartitionId> {
    let id = PartitionId { topic: image.topic_named(topic)?.id, index: index.try_into().ok()? };
    image.partition(id).map(|_| id)
}

/// The ids of those of the partitions that exist.
pub(super) fn partition_ids(image: &Image, topics: &ByTopic<i32>) -> BTreeSet<PartitionId> {
    let ids = topics
        .iter()
        .flat_map(|(topic, indexes)| indexes.iter().map(move |&index| find_partition_id(image, topic, index)));
    ids.flatten().collect()
}

fn check_partition_count<T>(topics: &ByTopic<T>) -> Result<(), Refusal> {
    if topics.iter().map(|(_, partitions)| partitions.len()).sum::<usize>() <= MAX_REQUEST_PARTITIONS {
        return Ok(());
    }
    Err(Refusal::new(ErrorCode::InvalidRequest, format!("a request names at most {MAX_REQUEST_PARTITIONS} partitions")))
}

/// Converts each item. `convert` is given the name of the item's topic too.
pub fn map_by_topic<T, U>(topics: ByTopic<T>, mut convert: impl FnMut(&str, T) -> U) -> ByTopic<U> {
    let topics = topics.into_iter().map(|(topic, items)| {
        let items = items.into_iter().map(|item| convert(&topic, item)).collect();
        (topic, items)
    });
    topics.collect()
}

/// An offset as a response shows it. As in Kafka, -1 means that nothing is committed.
fn to_partition_offset(partition: i32, committed: Option<&CommittedOffset>) -> PartitionOffset {
    let (offset, leader_epoch, metadata) =
        committed.map_or((-1, -1, String::new()), |found| (found.offset, found.leader_epoch, found.metadata.clone()));
    PartitionOffset { partition, offset, leader_epoch, metadata }
}

impl Group {
    fn check_commit(&mut self, context: &Context, member: &MemberIdentity, generation: i32) -> Result<(), Refusal> {
        if generation < 0 && self.phase == Phase::Empty {
            return Ok(());
        }
        self.check_and_renew_session(context, member, generation)?;
        // A commit is allowed while a rebalance is being prepared, because members then commit the partitions that they
        // are about to give up.
        if matches!(self.phase, Phase::Completing { .. }) { Err(rebalancing()) } else { Ok(()) }
    }

    /// Tombstones for the offsets of deleted topics, and for the offsets whose retention has ended and whose topic no
    /// member subscribes to. Retention counts from the commit, or from when the group became empty if that is later.
    pub fn expired_offsets(&self, context: &Context) -> Vec<Entry> {
        let Context { image, clock, .. } = *context;
        let retention = i64::try_from(context.settings.offsets_retention_minutes * 60_000).unwrap_or(i64::MAX);
        let (in_use, idle_since) = match self.phase {
            _ if self.is_empty() => (Some(BTreeSet::new()), self.formed_at),
            Phase::Empty | Phase::Stable => (self.subscribed_topics(image), i64::MIN),
            _ => (None, i64::MIN),
        };
        let is_expired = |partition: &PartitionId, committed: &CommittedOffset| match image.topics.get(&partition.topic)
        {
            None => partition.topic <= image.last_topic,
            Some(topic) => {
                let default_expiry = committed.committed_at.max(idle_since).saturating_add(retention);
                in_use.as_ref().is_some_and(|topics| !topics.contains(&*topic.name))
                    && committed.expires_at.unwrap_or(default_expiry) <= clock
            }
        };
        let expired = self.offsets.iter().filter(|(partition, state)| {
            !state.is_changing() && state.committed.as_ref().is_some_and(|committed| is_expired(partition, committed))
        });
        expired.map(|(partition, _)| Entry::Offset(partition, None)).collect()
    }
}

fn list_members(image: &Image, group: &Group) -> Vec<MemberProgress> {
    let members = group.describe(image).members.into_iter().take(MAX_MEMBERS_SHOWN).map(|member| {
        let topics = decode_assignment(&member.assignment).filter(|_| group.protocol_type == CONSUMER);
        let partitions = partition_ids(image, &topics.unwrap_or_default()).into_iter().collect();
        MemberProgress { id: member.name.id, client: member.client_id, host: member.client_host, partitions }
    });
    members.collect()
}

impl GroupCoordinator {
    /// The progress of each group. Only the group that is named `members_of` lists its members.
    pub fn progress(&self, image: &Image, members_of: Option<&str>) -> impl Iterator<Item = GroupProgress> {
        self.groups.values().map(move |group| {
            let classic = group.members.values().map(|member| &member.profile.client_id);
            let clients: Vec<_> =
                classic.chain(group.consumer.iter().flat_map(|consumer| consumer.client_ids())).collect();
            let offsets = group.offsets.iter().filter_map(|(id, state)| Some((id, state.committed.as_ref()?.offset)));
            GroupProgress {
                name: group.name.to_string(),
                state: format!("{:?}", group.state()),
                members: clients.len(),
                clients: BTreeSet::from_iter(clients).into_iter().take(MAX_CLIENTS_SHOWN).cloned().collect(),
                offsets: offsets.collect(),
                member_list: if members_of == Some(&group.name) { list_members(image, group) } else { Vec::new() },
            }
        })
    }

    pub fn commit(&mut self, context: &Context, request: CommitRequest) -> Result<PendingOutcomes, Refusal> {
        let CommitRequest {
            group: name,
            generation,
            member,
            knows_member_epochs,
            retention_ms,
            topics,
            mut transaction,
        } = request;
        transaction.iter_mut().for_each(|(_, transaction)| transaction.has_sequence = false);
        if transaction.as_ref().is_some_and(|(producer, _)| !producer.is_valid()) {
            return Err(Refusal::new(ErrorCode::InvalidProducerIdMapping, "no producer has this id and epoch"));
        }
        check_partition_count(&topics)?;
        self.check_pending_writes()?;
        let committed_at = context.clock;
        let mut offsets = BTreeMap::new();
        let expires_at = retention_ms.map(|millis| committed_at.saturating_add(millis));
        let outcomes = map_by_topic(topics, |topic, PartitionOffset { partition, offset, leader_epoch, metadata }| {
            let outcome = match find_partition_id(context.image, topic, partition) {
                None => Err(ErrorCode::UnknownTopicOrPartition),
                Some(_) if metadata.len() > context.settings.offset_metadata_bytes => {
                    Err(ErrorCode::OffsetMetadataTooLarge)
                }
                Some(id) => {
                    offsets.insert(id, CommittedOffset { offset, leader_epoch, metadata, committed_at, expires_at });
                    Ok(())
                }
            };
            (partition, outcome)
        });
        if generation < 0 && !offsets.is_empty() {
            self.create(context, &name)?;
        }
        let Some(group) = self.groups.get_mut(name.as_str()) else {
            let code = if knows_member_epochs { ErrorCode::GroupIdNotFound } else { ErrorCode::IllegalGeneration };
            let no_group = Refusal::new(code, "there is no such group");
            return if generation < 0 { Ok((outcomes, ready_response(()))) } else { Err(no_group) };
        };
        let partitions = offsets.keys().copied();
        match (&transaction, &group.consumer) {
            (Some(_), _) => group.check_transactional_commit(&member, generation, partitions)?,
            (None, Some(consumer)) => consumer.check_commit(&member.id, generation, knows_member_epochs, partitions)?,
            (None, None) => group.check_commit(context, &member, generation)?,
        }

        let mut count = group.offsets.len();
        let mut growth = 0;
        for (&id, new) in &offsets {
            let old = group.offsets.get(id).and_then(|state| state.committed.as_ref());
            let old = old.map(|old| OFFSET_OVERHEAD + old.metadata.len());
            count += usize::from(old.is_none());
            growth += (OFFSET_OVERHEAD + new.metadata.len()).saturating_sub(old.unwrap_or(0));
        }
        if growth > 0 && group.offsets.memory_bytes() + growth + count * name.len() > MAX_GROUP_BYTES {
            let message = format!("a group's offsets take at most {MAX_GROUP_BYTES} bytes");
            return Err(Refusal::new(ErrorCode::InvalidCommitOffsetSize, message));
        }
        context.check_memory(growth)?;
        let entries = offsets.into_iter().map(|(id, committed)| Entry::Offset(id, Some(committed)));
        Ok((outcomes, self.write_and_respond(context, &name, entries.collect(), transaction)))
    }

    pub fn fetch_offsets(&self, context: &Context, request: FetchOffsetsRequest) -> Result<FetchedOffsets, Refusal> {
        let group = self.groups.get(request.group.as_str());
        if let Some((consumer, (id, epoch))) = group.and_then(|group| group.consumer.as_ref()).zip(request.member) {
            consumer.check_fetch(&id, epoch)?;
        }
        let offsets = group.map(|group| &group.offsets);
        let found: ByTopic<(i32, Option<&OffsetState>)> = match request.topics {
            Some(topics) => {
                check_partition_count(&topics)?;
                map_by_topic(topics, |topic, index| {
                    let id = find_partition_id(context.image, topic, index);
                    (index, offsets.zip(id).and_then(|(offsets, id)| offsets.get(id)))
                })
            }
            None => {
                let mut topics = BTreeMap::<&str, Vec<_>>::new();
                for (id, state) in offsets.into_iter().flat_map(|offsets| offsets.iter()) {
                    if let Some(topic) = context.image.topics.get(&id.topic).filter(|_| state.committed.is_some()) {
                        topics.entry(&topic.name).or_default().push((id.index as i32, Some(state)));
                    }
                }
                topics.into_iter().map(|(topic, states)| (topic.to_owned(), states)).collect()
            }
        };
        let mut unstable = ByTopic::new();
        let found: ByTopic<_> = found
            .into_iter()
            .filter_map(|(topic, mut states)| {
                let is_unstable = |(_, state): &mut (i32, Option<&OffsetState>)| {
                    request.requires_stable && state.is_some_and(|state| !state.is_stable())
                };
                let indexes: Vec<_> = states.extract_if(.., is_unstable).map(|(index, _)| index).collect();
                let is_emptied = states.is_empty() && !indexes.is_empty();
                unstable.extend((!indexes.is_empty()).then(|| (topic.clone(), indexes)));
                let committed =
                    states.into_iter().map(|(index, state)| (index, state.and_then(|state| state.committed.as_ref())));
                (!is_emptied).then(|| (topic, committed.collect()))
            })
            .collect();
        let metadata_lens = found
            .iter()
            .flat_map(|(_, found)| found)
            .filter_map(|(_, found)| found.map(|committed| committed.metadata.len()));
        if metadata_lens.sum::<usize>() > 2 * MAX_GROUP_BYTES {
            return Err(Refusal::new(ErrorCode::InvalidRequest, "the request names the same partitions many times"));
        }
        Ok(FetchedOffsets {
            topics: map_by_topic(found, |_, (index, committed)| to_partition_offset(index, committed)),
            denied: Vec::new(),
            unstable,
        })
    }

    pub fn delete_offsets(
        &mut self,
        context: &Context,
        request: DeleteOffsetsRequest,
    ) -> Result<PendingOutcomes, Refusal> {
        check_partition_count(&request.topics)?;
        self.check_pending_writes()?;
        let group = self.groups.get(request.group.as_str()).ok_or_else(no_such_group)?;
        if group.phase != Phase::Empty && group.protocol_type != CONSUMER {
            return Err(Refusal::new(ErrorCode::NonEmptyGroup, "the group has members, and they are not consumers"));
        }
        let in_use = group.subscribed_topics(context.image);
        let mut to_delete = BTreeSet::new();
        let outcomes =
            map_by_topic(request.topics, |topic, index| match find_partition_id(context.image, topic, index) {
                None => (index, Err(ErrorCode::UnknownTopicOrPartition)),
                Some(_) if in_use.as_ref().is_none_or(|topics| topics.contains(topic)) => {
                    (index, Err(ErrorCode::GroupSubscribedToTopic))
                }
                Some(id) => {
                    to_delete.extend(group.offsets.get(id).map(|_| id));
                    (index, Ok(()))
                }
            });
        let entries = to_delete.into_iter().map(|id| Entry::Offset(id, None)).collect();
        Ok((outcomes, self.write_and_respond(context, &request.group, entries, None)))
    }

    /// Writes the entries. The response comes once they are committed, or the write has failed.
    pub(super) fn write_and_respond(
        &mut self,
        context: &Context,
        name: &str,
        entries: Vec<Entry>,
        transaction: Option<(ProducerEpoch, TransactionContext)>,
    ) -> PendingResponse<()> {
        if entries.is_empty() {
            return ready_response(());
        }
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.write(context, name, entries, transaction, OnCommit::Respond(sender));
        self.after_change(context, name);
        receiver
    }
}
