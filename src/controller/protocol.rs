//! What nodes ask of the controller voters. These are few and change shape often, so they travel as JSON, which
//! can gain fields, in the payload of one kind of frame.

use std::sync::Arc;

use abreast_net::frame::{Frame, Message, Outgoing};
use abreast_net::rpc::{Caller, Responder};
use abreast_net::{NetError, Refusal};
use abreast_record::{NodeEpoch, PartitionId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::quorum::{RaftCall, VoterId};
use super::{ChangeSet, Image, Registration, Voters};
use crate::replication::ReplicaRequest;

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Json;

impl Message for Json {
    const KIND: u16 = 20;
}

#[derive(Serialize, Deserialize)]
pub enum Control {
    Raft {
        to: VoterId,
        call: Box<RaftCall>,
    },
    /// Answered with a [`Pulse`], by every voter.
    Heartbeat(Heartbeat),
    /// Answered with the node's epoch.
    Register(Registration),
    /// Answered with an [`Update`], once there is a later version or a second has passed.
    Changes {
        after: u64,
    },
    /// Answered at once, and with nothing. The metadata shows the outcome.
    Replicas {
        epoch: NodeEpoch,
        requests: Vec<(PartitionId, ReplicaRequest)>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heartbeat {
    /// `None` from a node that holds no partitions, has yet to see its registration, or has a hung shard.
    pub epoch: Option<NodeEpoch>,
    /// Of the node's metadata.
    pub version: u64,
    pub leaving: bool,
    /// From a node with the controller role: its Raft identity, and the address of its controller listener.
    pub voter: Option<(VoterId, String)>,
    /// It knows of no active controller.
    pub is_lost: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pulse {
    /// The Raft term, if this voter is the active controller.
    pub active_term: Option<u64>,
    /// Every active node has metadata of at least this version.
    pub seen_by_all: u64,
    /// For a node that is lost: the voters as this one knows them, which may have changed while that was away.
    #[serde(default, skip_serializing_if = "Voters::is_empty")]
    pub voters: Voters,
}

#[derive(Serialize, Deserialize)]
pub enum Update {
    Changes(Vec<Arc<ChangeSet>>),
    Whole(Arc<Image>),
}

fn payload(value: &impl Serialize) -> Vec<bytes::Bytes> {
    vec![serde_json::to_vec(value).expect("control messages have plain keys and no fallible fields").into()]
}

pub fn read<T: DeserializeOwned>(frame: &Frame) -> Result<T, NetError> {
    frame.access::<Json>()?;
    serde_json::from_slice(&frame.payload).map_err(|error| NetError::Malformed(error.to_string()))
}

pub async fn ask<T: DeserializeOwned>(caller: &Caller, request: &impl Serialize) -> Result<T, NetError> {
    read(&caller.send(Outgoing::new(&Json, payload(request))).await?)
}

pub fn answer(responder: Responder, outcome: Result<impl Serialize, Refusal>) {
    match outcome {
        Ok(value) => responder.reply_with(&Json, payload(&value), None),
        Err(refusal) => responder.refuse(refusal),
    }
}
