//! A node's controller role: its listener, its Raft instance and its actor. A node that has the role but is not among
//! the voters is a standby, and has nothing to do until it is made a voter.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_config::NodeConfig;
use abreast_net::admin::{Administer, GetHealth};
use abreast_net::frame::Frame;
use abreast_net::hello::{self, NodeIdentity, Purpose};
use abreast_net::level::{GetRelease, RaiseLevel};
use abreast_net::quic::Listener;
use abreast_net::rpc::{Requests, Responder};
use abreast_net::transport::Connection;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::NodeId;
use abreast_storage::directory::DataDirectory;
use actix::{Actor, Addr};
use openraft::async_runtime::WatchReceiver;
use tokio::task::spawn_local;

use super::actor::{Confirm, ControllerActor, DescribeQuorum, FromNode};
use super::client::{Relay, RelayRoute};
use super::founding::{self, Standing};
use super::leader_watch::LeaderWatch;
use super::membership::VoterMembership;
use super::protocol::{self, Control, Heartbeat, Update};
use super::quorum::{self, Founders, Network, Quorum, VoterId};
use super::{AdminChange, AdminRequest, Request};
use crate::metadata::{FeatureLevel, Release, check_node_supports, node_removed};

/// How long a request for metadata changes waits, before it gets an empty response.
const CHANGES_POLL_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a Raft leader that is stopping waits for its successor to be elected.
const LEADER_TRANSFER_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a connection without a node's certificate stays open, so that the client can read the refusal.
const NON_NODE_TIMEOUT: Duration = Duration::from_secs(1);

/// A node's controller role. It owns the controller listener, the node's Raft instance and the controller actor.
pub(crate) struct Voter {
    quorum: Rc<Quorum>,
    membership: Rc<VoterMembership>,
    actor: Addr<ControllerActor>,
    identity: NodeIdentity,
    /// The node's `cluster.id`, and the first voters if it is one of them. Blank nodes ask for both.
    founding: (String, Founders),
    listener: Listener,
    pub(super) relay: Relay,
    /// Holds the lock of the directory that has the Raft log.
    _directory: Arc<DataDirectory>,
}

impl Voter {
    pub async fn start(
        config: &NodeConfig,
        data: &Arc<DataDirectory>,
        listener: Listener,
        network: Network,
    ) -> anyhow::Result<Rc<Voter>> {
        let identity = network.identity;
        let timeout = config.node.election_timeout;
        let directory = quorum::open_directory(data, config.node.metadata_directory.as_deref())?;
        let quorum = Rc::new(Quorum::start(&directory, timeout, network).await?);
        anyhow::ensure!(
            quorum.applied.image().recoveries.iter().all(|recovery| recovery.former_cluster != identity.cluster),
            "`abreast cluster recover` was cut short on this node; run it again"
        );
        let membership = VoterMembership::new(quorum.clone());
        let actor = ControllerActor::new(quorum.clone(), membership.clone(), config.cluster.clone(), timeout).start();
        let watch = LeaderWatch { quorum: quorum.clone(), membership: membership.clone(), election_timeout: timeout };
        spawn_local(watch.run());
        let voter = Rc::new(Voter {
            quorum,
            membership,
            actor,
            identity,
            founding: (config.node.cluster_id.to_string(), founding::founders_of(data)?),
            listener,
            relay: Relay::default(),
            _directory: directory,
        });
        spawn_local(voter.clone().accept());
        Ok(voter)
    }

    pub fn id(&self) -> VoterId {
        self.quorum.me
    }

    /// Whether this node's vote counts. It does not count on a standby, or while the node copies the Raft log again
    /// after losing its disk.
    pub fn is_voting(&self) -> bool {
        self.membership.is_voting()
    }

    /// Closes the listener and stops Raft. A Raft leader first transfers leadership to the live voter with the most
    /// complete log.
    pub async fn stop(&self) {
        let raft = &self.quorum.raft;
        let me = self.quorum.me;
        let progress = raft.metrics().borrow_watched().replication.clone().unwrap_or_default();
        let others =
            progress.into_iter().filter_map(|(id, matched)| Some((matched, self.membership.last_heartbeat(id)?, id)));
        if let Some((.., successor)) = others
            .filter(|&(_, heartbeat_time, id)| {
                id != me && heartbeat_time.elapsed() < self.membership.liveness_timeout()
            })
            .max()
        {
            let _ = raft.trigger().transfer_leader(successor).await;
            let has_new_leader =
                |metrics: &openraft::RaftMetrics<_>| metrics.current_leader.is_some_and(|leader| leader != me);
            let _ = raft.wait(Some(LEADER_TRANSFER_TIMEOUT)).metrics(has_new_leader, "a successor").await;
        }
        self.listener.endpoint.close(0u32.into(), b"stopping");
        let _ = raft.shutdown().await;
    }

    async fn accept(self: Rc<Self>) {
        while let Some(mut incoming) = self.listener.accept().await {
            let voter = self.clone();
            spawn_local(async move {
                let Some(connection) = incoming.handshake().await else { return };
                let subject = connection
                    .peer_certificate()
                    .and_then(|der| abreast_net::certificate::CertificateSubject::of(&der));
                let serving = async {
                    while let Ok(stream) = connection.accept_bi().await {
                        spawn_local(voter.clone().serve(connection.clone(), stream));
                    }
                };
                if subject.is_some_and(|subject| subject.node.is_some()) {
                    drop(incoming);
                    abreast_net::quic::raise_receive_window(&connection);
                    return serving.await;
                }
                let _ = tokio::time::timeout(NON_NODE_TIMEOUT, serving).await;
                connection.close(0u32.into(), b"this is a controller listener, only for nodes");
            });
        }
    }

    /// Serves the requests on one stream.
    async fn serve(self: Rc<Self>, connection: quinn::Connection, stream: (quinn::SendStream, quinn::RecvStream)) {
        let check_peer = |purpose, identity: Option<NodeIdentity>, version| {
            if purpose == Purpose::Founding {
                return Ok(());
            }
            let message = "this is a controller listener, only for nodes; clients use the port in `listeners`";
            let identity = identity.ok_or_else(|| Refusal::new(ErrorCode::ClusterAuthorizationFailed, message))?;
            self.check_version(identity.node, version)
        };
        let hello_exchange = hello::accept(&connection, stream, self.identity.cluster, self.identity.node, check_peer);
        let (stream, node) = match hello_exchange.await {
            Ok((stream, Purpose::Founding, _)) => return founding::tell(&connection, stream, &self.standing()).await,
            Ok((stream, _, Some(identity))) => (stream, identity.node),
            _ => return,
        };
        let mut requests = Requests::new(stream);
        while let Some((frame, responder)) = requests.next().await {
            if self.quorum.applied.image().removed.contains(&node) {
                responder.refuse(node_removed(node));
            } else if let Err(refusal) = self.check_version(node, responder.version()) {
                responder.refuse(refusal);
            } else {
                self.dispatch(node, &frame, responder);
            }
        }
    }

    fn standing(&self) -> Standing {
        let (name, founders) = self.founding.clone();
        let former = self.quorum.applied.image().recoveries.iter().map(|recovery| recovery.former_cluster).collect();
        Standing::Member { name, cluster: self.identity.cluster, founders, former }
    }

    /// Refuses a node whose protocol version shows that it is too old for the cluster. Every voter does this, and not
    /// only the active controller, so that such a node takes no part in Raft and stops at its first contact.
    fn check_version(&self, node: NodeId, version: u16) -> Result<(), Refusal> {
        let level = self.quorum.level_mark.get().max(self.quorum.applied.image().level);
        check_node_supports(node, FeatureLevel::FIRST..=FeatureLevel(version), level)
    }

    fn dispatch(self: &Rc<Self>, node: NodeId, frame: &Frame, responder: Responder) {
        let request = if frame.is::<Administer>() {
            frame.decode().map(|request: Administer| Request::Admin(request.into()))
        } else if frame.is::<GetHealth>() {
            let recently = 3 * self.quorum.applied.image().cluster_settings().heartbeat_interval;
            let voters = self.membership.voters(Some(recently));
            frame.decode().map(|GetHealth { stopping }| Request::Health { stopping, voters })
        } else if frame.is::<RaiseLevel>() {
            frame.decode().map(|RaiseLevel { level, .. }| Request::RaiseLevel(level))
        } else if frame.is::<GetRelease>() {
            return responder.reply(Ok(Release::this_build()));
        } else {
            return match protocol::decode(frame) {
                Ok(control) => self.handle_control(node, control, responder),
                Err(error) => responder.refuse(protocol::refusal(error)),
            };
        };
        if let Some(controller) = self.relay_for(node) {
            return controller.forward(frame.to_outgoing(), responder);
        }
        let voter = self.clone();
        spawn_local(async move {
            let prepare = async {
                let request = request.map_err(protocol::refusal)?;
                if let Request::Admin(AdminRequest { change: AdminChange::SetVoters { voters }, dry_run, .. }) =
                    &request
                {
                    voter.membership.clone().set_voters(voters, *dry_run).await?;
                }
                Ok(request)
            };
            match prepare.await {
                Ok(request) => voter.actor.do_send(FromNode { node, request, responder, relay_response: None }),
                Err(refusal) => responder.refuse(refusal),
            }
        });
    }

    /// The way to the active controller, if this voter relays for the node.
    fn relay_for(&self, node: NodeId) -> Option<RelayRoute> {
        self.relay.route_for(node).filter(|_| !self.quorum.raft.is_leader())
    }

    /// Handles one of the JSON requests that only nodes send.
    fn handle_control(&self, node: NodeId, control: Control, responder: Responder) {
        let quorum = self.quorum.clone();
        let mut relay_response = None;
        let request = match control {
            Control::Raft { to, .. } if to != quorum.me => {
                return responder
                    .refuse(Refusal::new(ErrorCode::NotController, format!("this voter is {}, not {to}", quorum.me)));
            }
            Control::Raft { call, .. } => {
                return drop(spawn_local(async move { call.serve(&quorum, responder).await }));
            }
            Control::Changes { after } => {
                return drop(spawn_local(async move {
                    let update = tokio::time::timeout(CHANGES_POLL_TIMEOUT, quorum.applied.update_after(after)).await;
                    protocol::reply(responder, Ok(update.unwrap_or(Update::Changes(Vec::new()))));
                }));
            }
            Control::Heartbeat(heartbeat) => {
                self.note_voter_heartbeat(node, &heartbeat);
                self.relay.on_heartbeat(node, &heartbeat);
                relay_response = self.relay_for(node).map(|route| route.forward_heartbeat(node, &heartbeat));
                Request::Heartbeat(heartbeat)
            }
            Control::Confirm { node, epoch, doubt } => {
                return self.actor.do_send(Confirm { node, epoch, doubt, responder });
            }
            Control::Relayed { node: origin, request } => {
                return self.handle_relayed(node, origin, *request, responder);
            }
            request @ (Control::AlterGroup(_)
            | Control::AlterQuotas(_)
            | Control::AlterMirror(_)
            | Control::DescribeQuorum)
                if let Some(controller) = self.relay_for(node) =>
            {
                return controller.forward(protocol::encode(&request), responder);
            }
            request if let Some(controller) = self.relay_for(node) => {
                let relayed = Control::Relayed { node, request: Box::new(request) };
                return controller.forward(protocol::encode(&relayed), responder);
            }
            Control::Register(registration) => Request::Register(registration),
            Control::Replicas { epoch, requests } => Request::Replicas(epoch, requests),
            Control::AlterGroup(edits) => Request::AlterGroup(edits),
            Control::AlterQuotas(edits) => Request::AlterQuotas(edits),
            Control::AlterMirror(edit) => Request::AlterMirror(edit),
            Control::DescribeQuorum => return self.actor.do_send(DescribeQuorum(responder)),
        };
        self.actor.do_send(FromNode { node, request, responder, relay_response });
    }

    fn note_voter_heartbeat(&self, node: NodeId, heartbeat: &Heartbeat) {
        if let Some((id, address)) = heartbeat.voter.as_ref().filter(|(id, _)| id.node == node) {
            self.membership.on_heartbeat(*id, address);
        }
    }

    /// Handles a request of `origin` that the voter `relay` has passed on. Only a voter may speak for another node.
    fn handle_relayed(&self, relay: NodeId, origin: NodeId, request: Control, responder: Responder) {
        let image = self.quorum.applied.image();
        if !image.voters.contains_key(&relay) {
            return responder.refuse(Refusal::new(ErrorCode::NotController, format!("node {relay} is not a voter")));
        }
        let request = match request {
            _ if image.removed.contains(&origin) => return responder.refuse(node_removed(origin)),
            Control::Heartbeat(heartbeat) => {
                self.note_voter_heartbeat(origin, &heartbeat);
                Request::Heartbeat(heartbeat)
            }
            Control::Register(registration) => Request::Register(registration),
            Control::Replicas { epoch, requests } => Request::Replicas(epoch, requests),
            _ => return responder.refuse(Refusal::new(ErrorCode::InvalidRequest, "this request cannot be relayed")),
        };
        self.actor.do_send(FromNode { node: origin, request, responder, relay_response: None });
    }
}
