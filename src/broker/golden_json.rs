//! Pins the JSON that nodes send to each other: the controller's messages, Raft's, and the shards' statistics. The rkyv
//! messages are pinned in `net/tests/golden/`.
//!
//! Each released value must be read, and written again to the same bytes. So a field that is renamed, dropped, moved or
//! added fails here.

use abreast_record::NodeEpoch;
use openraft::raft as library;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::stats::{ShardStats, StatsRequest};
use crate::controller::protocol::{self, Control, HeartbeatResponse, Update};
use crate::controller::quorum::{RaftCall, Types, format};
use crate::metadata::{Change, EventKind, NodeStatus, Reason};
use crate::replication::{RemovalReason, ReplicaRequest};

const LEVEL_1: &str = include_str!("../../tests/fixtures/json-1.txt");

fn samples() -> impl Iterator<Item = (&'static str, &'static str)> {
    LEVEL_1.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_once(' ').unwrap())
}

fn rewrite<T: Serialize + DeserializeOwned>(json: &str, convert: impl FnOnce(T) -> T) -> String {
    serde_json::to_string(&convert(serde_json::from_str(json).unwrap())).unwrap()
}

/// Converts one of our Raft types to openraft's and back.
fn through<Library: From<Own>, Own: From<Library>>(own: Own) -> Own {
    Library::from(own).into()
}

fn through_openraft(control: Control) -> Control {
    use openraft::type_config::alias::{SnapshotMetaOf, VoteOf};
    let Control::Raft { to, call } = control else { return control };
    let call = match *call {
        RaftCall::Append(call) => RaftCall::Append(through::<library::AppendEntriesRequest<Types>, _>(call)),
        RaftCall::Vote(call) => RaftCall::Vote(through::<library::VoteRequest<Types>, _>(call)),
        RaftCall::PreVote(call) => RaftCall::PreVote(through::<library::VoteRequest<Types>, _>(call)),
        RaftCall::Snapshot(vote, meta, image) => {
            RaftCall::Snapshot(through::<VoteOf<Types>, _>(vote), through::<SnapshotMetaOf<Types>, _>(meta), image)
        }
        RaftCall::TransferLeader(call) => {
            RaftCall::TransferLeader(through::<library::TransferLeaderRequest<Types>, _>(call))
        }
    };
    Control::Raft { to, call: Box::new(call) }
}

#[test]
fn every_released_message_is_read_and_written_again_unchanged() {
    use std::convert::identity;
    for (name, json) in samples() {
        let rewritten = match name {
            "Control" => rewrite(json, through_openraft),
            "HeartbeatResponse" => rewrite::<HeartbeatResponse>(json, identity),
            "NodeEpoch" => rewrite::<NodeEpoch>(json, identity),
            "Update" => rewrite::<Update>(json, identity),
            "Change" => rewrite::<Change>(json, identity),
            "AppendResponse" => rewrite(json, through::<library::AppendEntriesResponse<Types>, format::AppendResponse>),
            "VoteResponse" => rewrite(json, through::<library::VoteResponse<Types>, format::VoteResponse>),
            "SnapshotResponse" => rewrite::<format::SnapshotResponse>(json, identity),
            "TransferResponse" => rewrite::<format::TransferResponse>(json, |response| {
                response.map_err(through::<library::TransferLeaderError<Types>, _>)
            }),
            "StatsRequest" => rewrite::<StatsRequest>(json, identity),
            "ShardStats" => rewrite::<ShardStats>(json, identity),
            other => panic!("{other} is not a known type"),
        };
        assert_eq!(rewritten, json);
    }
}

#[test]
fn the_frame_around_the_json_is_unchanged() {
    let bytes: Vec<u8> = protocol::encode(&NodeEpoch(2)).with_id(7).into_parts().flatten().collect();
    assert_eq!(bytes, [0, 0, 0, 0, 0, 0, 0, 1, 0, 20, 0, 1, 0, 0, 0, 7, b'2']);
}

#[test]
fn every_released_change_is_of_level_1() {
    for (_, json) in samples().filter(|&(name, _)| name == "Change") {
        assert!(serde_json::from_str::<Change>(json).unwrap().level().is_first(), "{json}");
    }
}

/// The variants of an enum that the first release does not have. serde names all variants when it meets an unknown one.
fn unreleased<T: DeserializeOwned>() -> Vec<String> {
    let error = serde_json::from_str::<T>("\"?\"").err().unwrap().to_string();
    let variants: Vec<_> = error.split('`').skip(3).step_by(2).map(String::from).collect();
    assert!(variants.len() > 1, "{error}");
    variants.into_iter().filter(|name| !LEVEL_1.contains(&format!("\"{name}\""))).collect()
}

/// A node of the first release fails on a variant that it does not know. Add a variant here only once you have made sure
/// that it is sent at no lower level than the one that brought it.
#[test]
fn the_variants_that_are_new_since_level_1_are_known() {
    assert_eq!(
        unreleased::<Change>(),
        ["Level", "DiskFull", "GroupSettings", "Quotas", "Mirror", "MirroredTopic", "MirroredAcl"]
    );
    assert_eq!(unreleased::<Reason>(), ["truncated", "disk_full", "disk_freed", "source"]);
    assert_eq!(unreleased::<ReplicaRequest>(), ["LeaderLacks"]);
    assert_eq!(unreleased::<EventKind>(), ["upgrade", "mirror"]);
    assert_eq!(
        unreleased::<Control>(),
        ["Confirm", "Relayed", "AlterGroup", "AlterQuotas", "DescribeQuorum", "AlterMirror"]
    );
    assert_eq!(unreleased::<abreast_net::access::ResourceKind>(), ["TransactionalId"]);
    let unchanged = [
        unreleased::<NodeStatus>(),
        unreleased::<Update>(),
        unreleased::<RaftCall>(),
        unreleased::<format::AppendResponse>(),
        unreleased::<format::TransferError>(),
        unreleased::<RemovalReason>(),
        unreleased::<crate::replication::HandOverReason>(),
        unreleased::<abreast_net::access::Operation>(),
    ];
    assert_eq!(unchanged.concat(), Vec::<String>::new());
}
