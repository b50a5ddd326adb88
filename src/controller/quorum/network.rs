//! Raft's calls between voters, over QUIC.

use std::sync::Arc;
use std::time::Duration;

use abreast_net::hello::{self, Claim, Purpose};
use abreast_net::quic::Dialer;
use abreast_net::rpc::{Caller, Responder};
use abreast_net::{ErrorCode, NetError, Refusal};
use openraft::BasicNode;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption, RaftNetworkFactory, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::storage::Snapshot;
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf, VoteOf};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Raft, Types, VoterId};
use crate::controller::Image;
use crate::controller::protocol::{self, Control};

const RETRY: Duration = Duration::from_millis(50);
/// A connection that has answered nothing for this long is replaced: its peer may have restarted.
const STALE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub enum RaftCall {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>, Arc<Image>),
    TransferLeader(TransferLeaderRequest<Types>),
}

impl RaftCall {
    pub async fn serve(self, raft: &Raft, responder: Responder) {
        fn answer(responder: Responder, outcome: Result<impl Serialize, impl ToString>) {
            protocol::answer(responder, outcome.map_err(|error| Refusal::new(ErrorCode::NotController, error)));
        }
        match self {
            RaftCall::Append(call) => answer(responder, raft.append_entries(call).await),
            RaftCall::Vote(call) => answer(responder, raft.vote(call).await),
            RaftCall::PreVote(call) => answer(responder, raft.pre_vote(call).await),
            RaftCall::TransferLeader(call) => answer(responder, raft.handle_transfer_leader(call).await),
            RaftCall::Snapshot(vote, meta, snapshot) => {
                answer(responder, raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await);
            }
        }
    }
}

#[derive(Clone)]
pub struct Network {
    pub dialer: Dialer,
    pub claim: Claim,
}

pub struct VoterLink {
    network: Network,
    target: VoterId,
    address: String,
    caller: Option<Caller>,
    unanswered_since: Option<tokio::time::Instant>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = VoterLink;

    async fn new_client(&mut self, target: VoterId, node: &BasicNode) -> VoterLink {
        VoterLink { network: self.clone(), target, address: node.addr.clone(), caller: None, unanswered_since: None }
    }
}

impl VoterLink {
    async fn call<T: DeserializeOwned>(&mut self, call: RaftCall, option: &RPCOption) -> Result<T, Unreachable<Types>> {
        let patience = option.hard_ttl().max(STALE);
        let outcome = tokio::time::timeout(patience, self.try_call(call)).await;
        outcome.unwrap_or_else(|_| Err(NetError::lost("no answer in time"))).map_err(|error| Unreachable::new(&error))
    }

    async fn try_call<T: DeserializeOwned>(&mut self, call: RaftCall) -> Result<T, NetError> {
        let now = tokio::time::Instant::now();
        let stale = self.unanswered_since.take_if(|since| now >= *since + STALE).is_some();
        self.unanswered_since.get_or_insert(now);
        let caller = match self.caller.take().filter(|caller| !stale && !caller.is_closed()) {
            Some(caller) => caller,
            None => {
                let connection = self.network.dialer.connect(&self.address, Some(self.target.node)).await?;
                Caller::spawn(hello::open(&connection, Purpose::Requests, Some(self.network.claim)).await?.0)
            }
        };
        let reply =
            protocol::ask(self.caller.insert(caller), &Control::Raft { to: self.target, call: Box::new(call) }).await;
        self.unanswered_since = None;
        reply
    }
}

impl RaftNetworkV2<Types> for VoterLink {
    type SnapshotData = Arc<Image>;

    async fn append_entries(
        &mut self,
        call: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        Ok(self.call(RaftCall::Append(call), &option).await?)
    }

    async fn vote(
        &mut self,
        call: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(RaftCall::Vote(call), &option).await?)
    }

    async fn pre_vote(
        &mut self,
        call: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(RaftCall::PreVote(call), &option).await?)
    }

    async fn transfer_leader(
        &mut self,
        call: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.call(RaftCall::TransferLeader(call), &option).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Arc<Image>>,
        cancel: impl Future<Output = ReplicationClosed> + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            reply = self.call(RaftCall::Snapshot(vote, snapshot.meta, snapshot.snapshot), &option) => Ok(reply?),
            closed = cancel => Err(closed.into()),
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(RETRY)))
    }
}
