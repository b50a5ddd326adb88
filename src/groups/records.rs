//! The records of `__consumer_offsets`. Only the latest record of each key matters, so the log can be compacted.
//!
//! A key holds the kind of record, then the partition of an offset or the id of a member, and then the group's name. A
//! value holds a version number and an rkyv archive, so the fields of a released struct here must never change. A record
//! without a value is a tombstone, which deletes its key.

use std::sync::Arc;

use abreast_record::{BatchBuilder, BatchKind, Compression, PartitionId, ProducerEpoch, Record, TopicId};
use bytes::{Buf, BufMut, BytesMut};
use rkyv::rancor::BoxedError;
use rkyv::{Archive, Deserialize, Serialize};

use super::consumer::{ConsumerGroupState, MemberState};

/// The kinds of key are far from the numbers that Kafka uses, so that Kafka's tools do not mistake these records for
/// their own.
const GROUP_KEY: u16 = 0x4100;
const OFFSET_KEY: u16 = 0x4101;
/// These two are written only at feature level 2. A group uses the consumer protocol for as long as it has the first.
const CONSUMER_GROUP_KEY: u16 = 0x4102;
const CONSUMER_MEMBER_KEY: u16 = 0x4103;
const VALUE_VERSION: u16 = 1;

/// What is stored about one member: the contents of its join request, and its assignment.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) struct MemberProfile {
    /// The `group.instance.id` of a static member.
    pub instance: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout_ms: u32,
    pub rebalance_timeout_ms: u32,
    /// The name and the metadata of each protocol that the member supports, in order of preference.
    pub protocols: Vec<(String, Vec<u8>)>,
    pub assignment: Vec<u8>,
}

/// The stored state of a group. It is written for a generation that has its assignment, or that has no members.
#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) struct GroupMetadata {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    /// When the generation began, in Unix milliseconds.
    pub formed_at: i64,
    /// Each member's id and profile.
    pub members: Vec<(String, MemberProfile)>,
}

/// A group's committed offset in one partition. Times are in Unix milliseconds.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) struct CommittedOffset {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    pub committed_at: i64,
    /// Set if the commit gave a retention time of its own.
    pub expires_at: Option<i64>,
}

/// The contents of one record, without the group's name. `None` is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Group(Option<GroupMetadata>),
    /// The key has the topic's id, so that a later topic of the same name does not inherit the offset.
    Offset(PartitionId, Option<CommittedOffset>),
    ConsumerGroup(Option<ConsumerGroupState>),
    ConsumerMember(String, Option<Box<MemberState>>),
}

/// A record of the offsets topic cannot be decoded. A newer release may have written it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the record at offset {0} is not in a format that this version of Abreast can read")]
pub struct UnreadableRecord(abreast_record::Offset);

/// Encodes the entries as one batch, so that they take effect together or not at all. With a `producer`, the batch
/// belongs to that producer's transaction.
pub(super) fn encode(group: &str, entries: &[Entry], clock: i64, producer: Option<ProducerEpoch>) -> BytesMut {
    macro_rules! value {
        ($value:expr) => {
            $value.as_ref().map(|value| {
                rkyv::api::high::to_bytes_in::<_, BoxedError>(value, VALUE_VERSION.to_be_bytes().to_vec())
                    .expect("a Vec takes any value")
            })
        };
    }
    let mut batch = BatchBuilder::with_capacity(0);
    for entry in entries {
        let mut key = Vec::new();
        let value = match entry {
            Entry::Group(metadata) => {
                key.put_u16(GROUP_KEY);
                value!(metadata)
            }
            Entry::Offset(partition, committed) => {
                key.put_u16(OFFSET_KEY);
                key.put_u64(partition.topic.0);
                key.put_u32(partition.index);
                value!(committed)
            }
            Entry::ConsumerGroup(state) => {
                key.put_u16(CONSUMER_GROUP_KEY);
                value!(state)
            }
            Entry::ConsumerMember(id, state) => {
                key.put_u16(CONSUMER_MEMBER_KEY);
                key.put_u32(id.len() as u32);
                key.put_slice(id.as_bytes());
                value!(state)
            }
        };
        key.put_slice(group.as_bytes());
        batch.push(clock, Some(&key), value.as_deref(), &[]);
    }
    let kind = if producer.is_some() { BatchKind::Transactional } else { BatchKind::Plain };
    batch.finish_as(kind, Compression::None, producer.map(|producer| producer.at_sequence(0))).1
}

/// Returns the group's name, and the entry.
pub(super) fn decode(record: &Record) -> Result<(Arc<str>, Entry), UnreadableRecord> {
    macro_rules! value {
        ($type:ty) => {
            match record.value.as_deref() {
                Some(value) => Some(
                    rkyv::from_bytes::<$type, BoxedError>(value.strip_prefix(&VALUE_VERSION.to_be_bytes())?).ok()?,
                ),
                None => None,
            }
        };
    }
    let read = || {
        let mut key = record.key.as_deref()?;
        let entry = match key.try_get_u16().ok()? {
            GROUP_KEY => Entry::Group(value!(GroupMetadata)),
            OFFSET_KEY => {
                let partition = PartitionId { topic: TopicId(key.try_get_u64().ok()?), index: key.try_get_u32().ok()? };
                Entry::Offset(partition, value!(CommittedOffset))
            }
            CONSUMER_GROUP_KEY => Entry::ConsumerGroup(value!(ConsumerGroupState)),
            CONSUMER_MEMBER_KEY => {
                let len = key.try_get_u32().ok()? as usize;
                Entry::ConsumerMember(str::from_utf8(key.split_off(..len)?).ok()?.into(), value!(Box<MemberState>))
            }
            _ => return None,
        };
        Some((str::from_utf8(key).ok()?.into(), entry))
    };
    read().ok_or(UnreadableRecord(record.offset))
}
