//! Raft's calls between voters, over QUIC.
//!
//! On a link with a long round trip, a handshake takes more time than Raft allows for a heartbeat. So connections are
//! opened in the background, and stay open between calls.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::hello::{self, NodeIdentity, Purpose};
use abreast_net::rpc::{Caller, Responder};
use abreast_net::{Dialer, ErrorCode, NetError, Refusal};
use abreast_record::NodeId;
use openraft::BasicNode;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption, RaftNetworkFactory, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::storage::Snapshot;
use openraft::type_config::alias::{LogIdOf, SnapshotOf, VoteOf};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::heartbeat::HeartbeatSender;
use super::restart::{self, RestartGuard};
use super::{Quorum, Types, VoterId, format};
use crate::controller::LevelMark;
use crate::controller::protocol::{self, Control};
use crate::metadata::{FeatureLevel, Image};

const RETRY_DELAY: Duration = Duration::from_millis(50);
/// How long a call waits for a connection, and the least time that it waits for a response. A connection that gives no
/// response in time is replaced, because its peer may have restarted.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A voter's node id, and one address of its controller listener. In JSON it is a list of those two values.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(NodeId, String)", into = "(NodeId, String)")]
pub(crate) struct Contact {
    pub node: NodeId,
    pub address: String,
}

/// A set of contacts, in which one voter may have several addresses.
pub(crate) type Contacts = BTreeSet<Contact>;

impl From<(NodeId, String)> for Contact {
    fn from((node, address): (NodeId, String)) -> Contact {
        Contact { node, address }
    }
}

impl From<Contact> for (NodeId, String) {
    fn from(contact: Contact) -> (NodeId, String) {
        (contact.node, contact.address)
    }
}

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
    pub async fn serve(self, quorum: &Quorum, responder: Responder) {
        fn reply(responder: Responder, outcome: Result<impl Serialize, impl ToString>) {
            protocol::reply(responder, outcome.map_err(|error| Refusal::new(ErrorCode::NotController, error)));
        }
        let Quorum { raft, network, lease, .. } = quorum;
        let is_pre_vote = matches!(self, RaftCall::PreVote(_));
        match self {
            RaftCall::Append(call) => {
                let call = AppendEntriesRequest::from(call);
                if call.vote.leader_id.term >= raft.metrics().borrow_watched().current_term {
                    lease.renew(call.vote.leader_id.node_id);
                }
                restart::check_applied_entries(raft, &call);
                let last = call.entries.last().map(|entry| entry.log_id).or(call.prev_log_id);
                let covers_committed = last >= call.leader_commit && call.leader_commit.is_some();
                let outcome = raft.append_entries(call).await;
                if covers_committed && matches!(outcome, Ok(AppendEntriesResponse::Success)) {
                    network.restart_guard.mark_caught_up();
                }
                reply(responder, outcome.map(format::AppendResponse::from))
            }
            RaftCall::Vote(call) | RaftCall::PreVote(call) => {
                let call = VoteRequest::from(call);
                if is_pre_vote && call.vote.leader_id.term != restart::SURVEY_TERM && lease.holds() {
                    return responder
                        .refuse(Refusal::new(ErrorCode::NotController, "this voter still hears the leader"));
                }
                if let Err(refusal) = network.restart_guard.check_candidate(network, &call).await {
                    return responder.refuse(refusal);
                }
                let outcome = if is_pre_vote { raft.pre_vote(call).await } else { raft.vote(call).await };
                reply(responder, outcome.map(format::VoteResponse::from))
            }
            RaftCall::TransferLeader(call) => {
                lease.end();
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

/// Which of the two connections to a voter carries a call. Log entries and snapshots have a connection of their own,
/// so that no heartbeat or vote waits behind them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ConnectionKind {
    Control,
    Entries,
}

/// An open connection to a voter, and the request stream on it.
#[derive(Clone)]
struct VoterConnection {
    connection: quinn::Connection,
    caller: Caller,
}

/// The current connection of one reconnecting task, or `None` while that task is connecting. The task ends once every
/// receiver is dropped.
type ConnectionWatch = watch::Receiver<Option<VoterConnection>>;

/// What a node needs to reach the voters. It owns Raft's connections, which all of its clones share.
#[derive(Clone)]
pub struct Network {
    pub dialer: Dialer,
    pub identity: NodeIdentity,
    pub level_mark: LevelMark,
    pub(super) restart_guard: Rc<RestartGuard>,
    connections: Rc<RefCell<BTreeMap<(Contact, ConnectionKind), ConnectionWatch>>>,
}

impl Network {
    pub fn new(dialer: Dialer, identity: NodeIdentity, level_mark: LevelMark) -> Network {
        Network { dialer, identity, level_mark, restart_guard: Rc::default(), connections: Rc::default() }
    }

    pub(super) fn client(&self, target: VoterId, node: &BasicNode) -> VoterClient {
        let contact = Contact { node: target.node, address: node.addr.clone() };
        VoterClient { network: self.clone(), target, contact, heartbeats: HeartbeatSender::new() }
    }

    /// Connects to the other voters in advance, so that an election does not wait for a handshake. Connections to any
    /// other address are dropped.
    pub fn connect_to_voters(&self, voters: &Contacts) {
        self.connections.borrow_mut().retain(|(contact, _), _| voters.contains(contact));
        for contact in voters.iter().filter(|contact| contact.node != self.identity.node) {
            for kind in [ConnectionKind::Control, ConnectionKind::Entries] {
                self.watch_connection(contact, kind);
            }
        }
    }

    /// Starts the task that keeps this connection open, unless that task is already running.
    fn watch_connection(&self, contact: &Contact, kind: ConnectionKind) -> ConnectionWatch {
        let mut connections = self.connections.borrow_mut();
        let receiver = connections.entry((contact.clone(), kind)).or_insert_with(|| {
            let (sender, receiver) = watch::channel(None);
            spawn_local(self.clone().keep_connected(contact.clone(), sender));
            receiver
        });
        receiver.clone()
    }

    /// Sends a request that is not Raft's to another voter. Only nodes at `level` understand the request.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        contact: &Contact,
        request: &Control,
        level: FeatureLevel,
    ) -> Result<T, NetError> {
        self.call(contact, ConnectionKind::Control, request, level, RESPONSE_TIMEOUT).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        contact: &Contact,
        kind: ConnectionKind,
        request: &Control,
        level: FeatureLevel,
        limit: Duration,
    ) -> Result<T, NetError> {
        let mut current = self.watch_connection(contact, kind);
        let response_timeout = limit.max(RESPONSE_TIMEOUT);
        let open =
            timeout(RESPONSE_TIMEOUT, current.wait_for(Option::is_some)).await.ok().and_then(|open| open.ok()?.clone());
        let VoterConnection { connection, caller } = open.ok_or_else(|| NetError::lost("there is no connection"))?;
        // A voter that is too old for the cluster is sent nothing at all, so that it does not even store a vote.
        let request = protocol::encode(request).needing_version(level.max(self.level_mark.get()).0);
        // The caller may give up sooner. The request runs in a task of its own, so that a connection that gives no
        // response is still closed.
        let task = spawn_local(async move {
            let outcome = timeout(response_timeout, caller.send(request)).await;
            let outcome = outcome.unwrap_or_else(|_| Err(NetError::lost("no answer in time")));
            if let Err(NetError::Lost(_)) = outcome {
                connection.close(0u32.into(), b"no answer");
            }
            outcome
        });
        protocol::decode(&task.await.unwrap_or_else(|error| Err(NetError::lost(error)))?)
    }

    async fn keep_connected(self, contact: Contact, current: watch::Sender<Option<VoterConnection>>) {
        while !current.is_closed() {
            let open = async {
                let connection = self.dialer.connect(&contact.address, Some(contact.node)).await?;
                let (stream, _) = hello::open(&connection, Purpose::Requests, Some(self.identity)).await?;
                Ok::<_, NetError>((connection, Caller::spawn(stream)))
            };
            if let Ok(Ok((connection, caller))) = timeout(CONNECT_TIMEOUT, open).await {
                current.send_replace(Some(VoterConnection { connection: connection.clone(), caller }));
                tokio::select! {
                    _ = connection.closed() => {}
                    () = current.closed() => {}
                }
                current.send_replace(None);
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}

/// Sends Raft's calls to one other voter.
pub struct VoterClient {
    network: Network,
    target: VoterId,
    contact: Contact,
    /// A heartbeat's content is the leader's vote, and the last entry that the leader knows this voter to have.
    heartbeats: HeartbeatSender<(VoteOf<Types>, Option<LogIdOf<Types>>)>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = VoterClient;

    async fn new_client(&mut self, target: VoterId, node: &BasicNode) -> VoterClient {
        self.client(target, node)
    }
}

impl VoterClient {
    pub(super) async fn send_pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        limit: Duration,
    ) -> Result<VoteResponse<Types>, Unreachable<Types>> {
        self.call::<format::VoteResponse>(RaftCall::PreVote(request.into()), limit).await.map(Into::into)
    }

    async fn check_own_candidacy(&self, request: &VoteRequest<Types>) -> Result<(), Unreachable<Types>> {
        let checked = self.network.restart_guard.check_candidate(&self.network, request).await;
        checked.map_err(|refusal| Unreachable::new(&NetError::from(refusal)))
    }

    fn call<T: DeserializeOwned>(
        &self,
        call: RaftCall,
        limit: Duration,
    ) -> impl Future<Output = Result<T, Unreachable<Types>>> + use<T> {
        let kind = match &call {
            RaftCall::Append(append) if !append.entries.is_empty() => ConnectionKind::Entries,
            RaftCall::Snapshot(..) => ConnectionKind::Entries,
            _ => ConnectionKind::Control,
        };
        let level = call.level();
        let request = Control::Raft { to: self.target, call: Box::new(call) };
        let network = self.network.clone();
        let contact = self.contact.clone();
        async move { network.call(&contact, kind, &request, level, limit).await.map_err(|error| Unreachable::new(&error)) }
    }
}

impl RaftNetworkV2<Types> for VoterClient {
    type SnapshotData = Arc<Image>;

    async fn append_entries(
        &mut self,
        call: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        // Only an elected leader sends this call.
        self.network.restart_guard.mark_caught_up();
        let heartbeat = call.entries.is_empty().then_some((call.vote, call.prev_log_id));
        let calling = self.call::<format::AppendResponse>(RaftCall::Append(call.into()), option.hard_ttl());
        let answer = async { Ok(calling.await?.into()) };
        match heartbeat {
            Some(content) => self.heartbeats.send(content, option.soft_ttl(), answer).await,
            None => answer.await,
        }
    }

    async fn vote(
        &mut self,
        call: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.check_own_candidacy(&call).await?;
        Ok(self.call::<format::VoteResponse>(RaftCall::Vote(call.into()), option.hard_ttl()).await?.into())
    }

    async fn pre_vote(
        &mut self,
        call: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.check_own_candidacy(&call).await?;
        let response = self.send_pre_vote(call.clone(), option.hard_ttl()).await?;
        Ok(self.network.restart_guard.skip_terms(&call, response))
    }

    async fn transfer_leader(
        &mut self,
        call: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let response: format::TransferResponse =
            self.call(RaftCall::TransferLeader(call.into()), option.hard_ttl()).await?;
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
            response = self.call::<format::SnapshotResponse>(call, option.hard_ttl()) => Ok(SnapshotResponse::new(response?.vote.into())),
            closed = cancel => Err(closed.into()),
        }
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(RETRY_DELAY)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_contact_keeps_its_released_json() {
        let json = r#"[3,"host:9093"]"#;
        let contact: Contact = serde_json::from_str(json).unwrap();
        assert_eq!((contact.node, contact.address.as_str()), (NodeId(3), "host:9093"));
        assert_eq!(serde_json::to_string(&contact).unwrap(), json);
    }
}
