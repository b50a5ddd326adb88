//! What nodes send to the controller voters.
//!
//! These messages are JSON, in the payload of one kind of frame. A reader ignores a field that it does not know, but
//! refuses a variant that it does not know. So a new variant may be sent only at the feature level that brought it.

use std::collections::BTreeMap;
use std::sync::Arc;

use abreast_net::frame::{Frame, Message, OutgoingFrame};
use abreast_net::rpc::Responder;
use abreast_net::{ErrorCode, NetError, Refusal};
use abreast_record::{NodeEpoch, NodeId, PartitionId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::quorum::{RaftCall, VoterId};
use super::{GroupEdits, MirrorEdit, QuotaEdits, Registration};
use crate::metadata::{ChangeSet, Image, Release, Voters};
use crate::replication::ReplicaRequest;

/// The header of a frame whose payload is JSON.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Json;

impl Message for Json {
    const KIND: u16 = 20;
}

/// A request to a voter's controller listener.
#[derive(Serialize, Deserialize)]
pub(crate) enum Control {
    Raft {
        to: VoterId,
        call: Box<RaftCall>,
    },
    /// Every voter answers with a [`HeartbeatResponse`].
    Heartbeat(Heartbeat),
    /// The response is the node's new epoch.
    Register(Registration),
    /// The response is an [`Update`]. It comes once there is a later version of the metadata, or after a second.
    Changes {
        after: u64,
    },
    /// The response comes at once, and is empty. The replicas learn the outcome from the metadata.
    Replicas {
        epoch: NodeEpoch,
        requests: Vec<(PartitionId, ReplicaRequest)>,
    },
    /// From the active controller to another voter. The response says whether that voter shares the doubt. Since
    /// level 2.
    Confirm {
        node: NodeId,
        epoch: NodeEpoch,
        doubt: Doubt,
    },
    /// From a voter to the active controller: a request of a node that cannot reach the active controller itself. The
    /// response is that of the request. Since level 2.
    Relayed {
        node: NodeId,
        request: Box<Control>,
    },
    /// The response is the native message `Administered`. Since level 2.
    AlterGroup(GroupEdits),
    /// The response is the native message `Administered`. Since level 2.
    AlterQuotas(QuotaEdits),
    /// The response is a [`QuorumDescription`]. Since level 2.
    DescribeQuorum,
    /// The response is the native message `Administered`. Since level 2.
    AlterMirror(MirrorEdit),
}

/// How far each node has got in the metadata, as the active controller sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuorumDescription {
    pub leader: NodeId,
    pub term: u64,
    /// The latest committed version of the metadata.
    pub version: u64,
    /// The nodes from which the active controller has had a heartbeat.
    pub nodes: BTreeMap<NodeId, NodeProgress>,
}

/// What a node's latest heartbeat has said.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NodeProgress {
    /// The version of the node's metadata.
    pub version: u64,
    /// When the heartbeat arrived, in Unix milliseconds.
    pub time: i64,
}

/// A reason to fence a node before its session has timed out. It counts only if a majority of the voters share it, so
/// that a fault between two nodes fences neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Doubt {
    /// The node's host answers that nothing listens on the node's port.
    PortClosed,
    /// The node has missed several heartbeats in a row.
    Silent,
}

/// What every node sends to every voter, once in each `broker.heartbeat.interval.ms`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Heartbeat {
    /// `None` from a node that is not a broker, has not yet seen its own registration, or has a hung shard.
    pub epoch: Option<NodeEpoch>,
    /// The version of the node's metadata.
    pub version: u64,
    /// The node has been asked to stop.
    pub leaving: bool,
    /// From a node with the controller role: its Raft identity, and the address of its controller listener.
    pub voter: Option<(VoterId, String)>,
    /// The node knows of no active controller.
    #[serde(rename = "is_lost")]
    pub lacks_controller: bool,
    /// The node's binary, and the feature levels that it supports. The first release sends none, and ignores this
    /// field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<Release>,
    /// A log on the node waits for disk space. Since level 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_disk_full: bool,
    /// No active controller has answered the node's last heartbeat. A voter that reaches the active controller then
    /// passes on the node's requests. Since level 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wants_relay: bool,
}

/// A voter's response to a [`Heartbeat`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HeartbeatResponse {
    /// The Raft term, if this voter is the active controller or relays to it.
    pub active_term: Option<u64>,
    /// The active controller, if this voter relays the node's requests to it. Since level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relays_to: Option<NodeId>,
    /// Every active broker has metadata of at least this version.
    pub seen_by_all: u64,
    /// The voters as this voter knows them. They are sent only to a node that knows of no active controller, because
    /// they may have changed while that node was away.
    #[serde(default, skip_serializing_if = "Voters::is_empty")]
    pub voters: Voters,
}

/// What brings a node's metadata up to date.
#[derive(Serialize, Deserialize)]
pub(crate) enum Update {
    Changes(Vec<Arc<ChangeSet>>),
    Whole(Arc<Image>),
}

fn payload(value: &impl Serialize) -> Vec<bytes::Bytes> {
    vec![serde_json::to_vec(value).expect("control messages have plain keys and no fallible fields").into()]
}

pub(crate) fn encode(value: &impl Serialize) -> OutgoingFrame {
    OutgoingFrame::new(&Json, payload(value))
}

pub(crate) fn decode<T: DeserializeOwned>(frame: &Frame) -> Result<T, NetError> {
    frame.access::<Json>()?;
    serde_json::from_slice(&frame.payload).map_err(|error| NetError::Malformed(error.to_string()))
}

pub(crate) fn reply(responder: Responder, outcome: Result<impl Serialize, Refusal>) {
    match outcome {
        Ok(value) => responder.reply_with(&Json, payload(&value), None),
        Err(refusal) => responder.refuse(refusal),
    }
}

/// What a client is told when its request could not be read, or could not be passed on to the controller.
pub(crate) fn refusal(error: NetError) -> Refusal {
    match error {
        NetError::Refused(refusal) => refusal,
        NetError::Lost(_) => Refusal::new(ErrorCode::NotController, error),
        _ => Refusal::new(ErrorCode::InvalidRequest, error),
    }
}
