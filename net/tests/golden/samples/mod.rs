//! The sample values, in one module for each group of messages.
//!
//! Within a struct, every field has a different value, so that swapping two fields of one type changes the bytes. Each
//! `Option` appears as `Some` and as `None`. A function that lists an enum's values gives every variant, and
//! `enums.rs` checks that. rkyv stores a string of up to 8 bytes inline, so there are both short and long strings.

pub mod admin;
pub mod api;
mod assignment;
mod backup;
pub mod groups;
pub mod hello;
mod level;
pub mod peer;
pub mod quotas;
mod transactions;

use abreast_record::{NodeId, PartitionId, TopicId};

use crate::sample::Sample;

/// The samples of the messages that a protocol version added.
pub fn added_in(protocol: u16) -> Vec<Sample> {
    let groups: &[fn() -> Vec<Sample>] = match protocol {
        1 => &[hello::samples, peer::samples, api::samples, admin::samples, groups::samples, assignment::samples],
        2 => &[level::samples, transactions::samples, quotas::samples, backup::samples],
        _ => panic!("protocol {protocol} has no samples; add a module for its messages"),
    };
    groups.iter().flat_map(|samples| samples()).collect()
}

/// Values of an enum, each with the last part of its sample's name.
pub type Variants<T> = Vec<(&'static str, T)>;

fn partition(topic: u64, index: u32) -> PartitionId {
    PartitionId { topic: TopicId(topic), index }
}

fn nodes<const N: usize>(ids: [u32; N]) -> Vec<NodeId> {
    ids.map(NodeId).into()
}
