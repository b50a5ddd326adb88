//! Raft's calls between voters, over QUIC.
//!
//! Raft gives a heartbeat less time than a handshake takes on a long link, so connections outlive calls.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::hello::{self, NodeIdentity, Purpose};
use abreast_net::quic::Dialer;
use abreast_net::rpc::{Caller, Responder};
use abreast_net::{ErrorCode, NetError, Refusal};
use abreast_record::NodeId;
use openraft::BasicNode;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption, RaftNetworkFactory, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::storage::Snapshot;
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::{Raft, Types, VoterId, format};
use crate::controller::LevelMark;
use crate::controller::protocol::{self, Control};
use crate::metadata::{FeatureLevel, Image};

const RETRY: Duration = Duration::from_millis(50);
/// A connection that has answered nothing for this long is replaced: its peer may have restarted.
const STALE: Duration = Duration::from_secs(1);

/// One of Raft's requests from one voter to another.
#[derive(Serialize, Deserialize)]
pub(crate) enum RaftCall {
    Append(format::AppendRequest),
    Vote(format::VoteRequest),
    PreVote(format::VoteRequest),
    Snapshot(format::Vote, format::SnapshotMeta, Arc<Image>),
    TransferLeader(format::TransferRequest),
}

impl RaftCall {
    /// Gives the call to this voter's Raft instance, and sends back its response.
    pub async fn serve(self, raft: &Raft, responder: Responder) {
        fn reply(responder: Responder, outcome: Result<impl Serialize, impl ToString>) {
            protocol::reply(responder, outcome.map_err(|error| Refusal::new(ErrorCode::NotController, error)));
        }
        match self {
            RaftCall::Append(call) => {
                reply(responder, raft.append_entries(call.into()).await.map(format::AppendResponse::from))
            }
            RaftCall::Vote(call) => reply(responder, raft.vote(call.into()).await.map(format::VoteResponse::from)),
            RaftCall::PreVote(call) => {
                reply(responder, raft.pre_vote(call.into()).await.map(format::VoteResponse::from))
            }
            RaftCall::TransferLeader(call) => {
                let outcome = raft.handle_transfer_leader(call.into()).await;
                reply(responder, outcome.map(|response| response.map_err(format::TransferError::from)));
            }
            RaftCall::Snapshot(vote, meta, snapshot) => {
                let outcome = raft.install_full_snapshot(vote.into(), Snapshot { meta: meta.into(), snapshot }).await;
                reply(responder, outcome.map(|response| format::SnapshotResponse { vote: response.vote.into() }));
            }
        }
    }

    /// The lowest feature level that has everything in this call.
    fn level(&self) -> FeatureLevel {
        match self {
            RaftCall::Append(call) => {
                call.entries.iter().map(|entry| FeatureLevel(entry.format() as u16)).max().unwrap_or_default()
            }
            RaftCall::Snapshot(_, _, image) => image.level,
            RaftCall::Vote(_) | RaftCall::PreVote(_) | RaftCall::TransferLeader(_) => FeatureLevel::FIRST,
        }
    }
}

/// Entries have a connection of their own, so that no heartbeat or vote waits behind them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Quick,
    Entries,
}

type Line = watch::Receiver<Option<(quinn::Connection, Caller)>>;
type Lines = BTreeMap<(NodeId, String, Lane), Line>;

#[derive(Clone)]
pub struct Network {
    pub dialer: Dialer,
    pub identity: NodeIdentity,
    pub level_mark: LevelMark,
    lines: Rc<RefCell<Lines>>,
}

impl Network {
    pub fn new(dialer: Dialer, identity: NodeIdentity, level_mark: LevelMark) -> Network {
        Network { dialer, identity, level_mark, lines: Rc::default() }
    }

    /// Connects to the other voters ahead of need, so that an election waits for no handshake, and lets go of the rest.
    pub fn connect_to_voters(&self, voters: &BTreeSet<(NodeId, String)>) {
        self.lines.borrow_mut().retain(|(node, address, _), _| voters.contains(&(*node, address.clone())));
        for (node, address) in voters.iter().filter(|(node, _)| *node != self.identity.node) {
            [Lane::Quick, Lane::Entries].into_iter().for_each(|lane| drop(self.line(*node, address, lane)));
        }
    }

    fn line(&self, node: NodeId, address: &str, lane: Lane) -> Line {
        let mut lines = self.lines.borrow_mut();
        let line = lines.entry((node, address.to_owned(), lane)).or_insert_with(|| {
            let (connected, line) = watch::channel(None);
            spawn_local(self.clone().keep_connected(node, address.to_owned(), connected));
            line
        });
        line.clone()
    }

    async fn keep_connected(
        self,
        node: NodeId,
        address: String,
        connected: watch::Sender<Option<(quinn::Connection, Caller)>>,
    ) {
        while !connected.is_closed() {
            let open = async {
                let connection = self.dialer.connect(&address, Some(node)).await?;
                let (stream, _) = hello::open(&connection, Purpose::Requests, Some(self.identity)).await?;
                Ok::<_, NetError>((connection, Caller::spawn(stream)))
            };
            if let Ok(Ok((connection, caller))) = timeout(2 * STALE, open).await {
                connected.send_replace(Some((connection.clone(), caller)));
                tokio::select! {
                    _ = connection.closed() => {}
                    () = connected.closed() => {}
                }
                connected.send_replace(None);
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

pub struct VoterLink {
    network: Network,
    target: VoterId,
    address: String,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = VoterLink;

    async fn new_client(&mut self, target: VoterId, node: &BasicNode) -> VoterLink {
        VoterLink { network: self.clone(), target, address: node.addr.clone() }
    }
}

impl VoterLink {
    async fn call<T: DeserializeOwned>(&mut self, call: RaftCall, option: &RPCOption) -> Result<T, Unreachable<Types>> {
        let lane = match &call {
            RaftCall::Append(append) if !append.entries.is_empty() => Lane::Entries,
            RaftCall::Snapshot(..) => Lane::Entries,
            _ => Lane::Quick,
        };
        let (mut line, patience) =
            (self.network.line(self.target.node, &self.address, lane), option.hard_ttl().max(STALE));
        let open = timeout(STALE, line.wait_for(Option::is_some)).await.ok().and_then(|open| open.ok()?.clone());
        let (connection, caller) = open.ok_or_else(|| Unreachable::new(&NetError::lost("there is no connection")))?;
        // A voter that is too old for the cluster is sent nothing at all, so that it does not even store a vote.
        let level = call.level().max(self.network.level_mark.get());
        let request =
            protocol::encode(&Control::Raft { to: self.target, call: Box::new(call) }).needing_version(level.0);
        // In a task of its own, which goes on to judge the connection after Raft has given up on the call.
        let asking = spawn_local(async move {
            let outcome = timeout(patience, caller.send(request)).await;
            let outcome = outcome.unwrap_or_else(|_| Err(NetError::lost("no answer in time")));
            if let Err(NetError::Lost(_)) = outcome {
                connection.close(0u32.into(), b"no answer");
            }
            outcome
        });
        let response = asking.await.unwrap_or_else(|error| Err(NetError::lost(error)));
        response.and_then(|frame| protocol::decode(&frame)).map_err(|error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for VoterLink {
    type SnapshotData = Arc<Image>;

    async fn append_entries(
        &mut self,
        call: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        Ok(self.call::<format::AppendResponse>(RaftCall::Append(call.into()), &option).await?.into())
    }

    async fn vote(
        &mut self,
        call: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call::<format::VoteResponse>(RaftCall::Vote(call.into()), &option).await?.into())
    }

    async fn pre_vote(
        &mut self,
        call: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call::<format::VoteResponse>(RaftCall::PreVote(call.into()), &option).await?.into())
    }

    async fn transfer_leader(
        &mut self,
        call: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let response: format::TransferResponse = self.call(RaftCall::TransferLeader(call.into()), &option).await?;
        Ok(response.map_err(Into::into))
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Arc<Image>>,
        cancel: impl Future<Output = ReplicationClosed> + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let call = RaftCall::Snapshot(vote.into(), snapshot.meta.into(), snapshot.snapshot);
        tokio::select! {
            response = self.call::<format::SnapshotResponse>(call, &option) => Ok(SnapshotResponse::new(response?.vote.into())),
            closed = cancel => Err(closed.into()),
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(RETRY)))
    }
}
