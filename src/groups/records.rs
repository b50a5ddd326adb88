//! The records of `__consumer_offsets`. The latest of each key is all that matters, so the log can be compacted.
//!
//! A key is its kind, the partition if it is an offset's, and the group's name. A value is its version and an rkyv
//! archive, so a released struct here never changes. A record with no value deletes its key.

use std::sync::Arc;

use abreast_record::{BatchBuilder, Compression, PartitionId, Record, TopicId};
use bytes::{Buf, BufMut, BytesMut};
use rkyv::rancor::BoxedError;
use rkyv::{Archive, Deserialize, Serialize};

/// Far from the kinds that Kafka uses, so that its tools do not take these records for theirs.
const GROUP: u16 = 0x4100;
const OFFSET: u16 = 0x4101;
const VERSION: u16 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) struct Profile {
    pub instance: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub session_millis: u32,
    pub rebalance_millis: u32,
    /// Each with its metadata, in order of preference.
    pub protocols: Vec<(String, Vec<u8>)>,
    pub assignment: Vec<u8>,
}

/// A generation that has its assignment, or no members.
#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) struct Membership {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub formed_at: i64,
    pub members: Vec<(String, Profile)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) struct Committed {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    pub committed_at: i64,
    pub expires_at: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Group(Option<Membership>),
    /// By topic id, so that a later topic of the same name does not inherit it.
    Offset(PartitionId, Option<Committed>),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the record at offset {0} is not one that this version of Abreast wrote")]
pub struct Unreadable(abreast_record::Offset);

/// One batch, so that the entries take effect together or not at all.
pub(super) fn encode(group: &str, entries: &[Entry], clock: i64) -> BytesMut {
    macro_rules! value {
        ($value:expr) => {
            $value.as_ref().map(|value| {
                rkyv::api::high::to_bytes_in::<_, BoxedError>(value, VERSION.to_be_bytes().to_vec())
                    .expect("a Vec takes any value")
            })
        };
    }
    let mut batch = BatchBuilder::with_capacity(0);
    for entry in entries {
        let mut key = Vec::new();
        let value = match entry {
            Entry::Group(membership) => {
                key.put_u16(GROUP);
                value!(membership)
            }
            Entry::Offset(partition, committed) => {
                key.put_u16(OFFSET);
                key.put_u64(partition.topic.0);
                key.put_u32(partition.index);
                value!(committed)
            }
        };
        key.put_slice(group.as_bytes());
        batch.push(clock, Some(&key), value.as_deref(), &[]);
    }
    batch.finish(Compression::None, None)
}

pub(super) fn decode(record: &Record) -> Result<(Arc<str>, Entry), Unreadable> {
    macro_rules! value {
        ($type:ty) => {
            match record.value.as_deref() {
                Some(value) => {
                    Some(rkyv::from_bytes::<$type, BoxedError>(value.strip_prefix(&VERSION.to_be_bytes())?).ok()?)
                }
                None => None,
            }
        };
    }
    let read = || {
        let mut key = record.key.as_deref()?;
        let entry = match key.try_get_u16().ok()? {
            GROUP => Entry::Group(value!(Membership)),
            OFFSET => {
                let partition = PartitionId { topic: TopicId(key.try_get_u64().ok()?), index: key.try_get_u32().ok()? };
                Entry::Offset(partition, value!(Committed))
            }
            _ => return None,
        };
        Some((str::from_utf8(key).ok()?.into(), entry))
    };
    read().ok_or(Unreadable(record.offset))
}
