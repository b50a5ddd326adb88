//! A node's controller role: its listener, its place in the quorum, and its actor. One that is not among the voters
//! stands by, with nothing to do.

use std::rc::Rc;
use std::time::Duration;

use abreast_config::NodeConfig;
use abreast_net::admin::{AdminChange, Administer, GetHealth};
use abreast_net::frame::Frame;
use abreast_net::hello::{self, Claim};
use abreast_net::quic::Listener;
use abreast_net::rpc::{Requests, Responder};
use abreast_net::{ErrorCode, NetError, Refusal, tls};
use abreast_record::NodeId;
use abreast_storage::directory::DataDirectory;
use actix::{Actor, Addr};
use openraft::async_runtime::WatchReceiver;
use tokio::task::spawn_local;

use super::actor::{ControllerActor, FromNode, Request};
use super::protocol::{self, Control, Update};
use super::quorum::{Network, Quorum, VoterId};
use super::roster::Roster;

const CHANGES_WAIT: Duration = Duration::from_secs(1);
const HAND_OVER_WAIT: Duration = Duration::from_millis(500);
/// How long one that is no node may stay, to be told so.
const STRANGER_WAIT: Duration = Duration::from_secs(1);

pub struct Voter {
    quorum: Rc<Quorum>,
    roster: Rc<Roster>,
    actor: Addr<ControllerActor>,
    claim: Claim,
    listener: Listener,
}

impl Voter {
    pub async fn start(
        config: &NodeConfig,
        directory: &DataDirectory,
        listener: Listener,
        network: Network,
    ) -> anyhow::Result<Rc<Voter>> {
        let (claim, timeout) = (network.claim, config.node.election_timeout);
        let quorum = Rc::new(Quorum::start(directory, timeout, network).await?);
        let roster = Roster::new(quorum.clone());
        let actor = ControllerActor::new(quorum.clone(), roster.clone(), config.cluster.clone(), timeout).start();
        let voter = Rc::new(Voter { quorum, roster, actor, claim, listener });
        spawn_local(voter.clone().accept());
        Ok(voter)
    }

    pub fn id(&self) -> VoterId {
        self.quorum.me
    }

    /// Whether its vote counts, which it does not while it stands by, or refills after losing its disk.
    pub fn is_voting(&self) -> bool {
        self.roster.is_voting()
    }

    /// Hands Raft leadership to the most current of the others, if this voter has it, and leaves.
    pub async fn stop(&self) {
        let (raft, me) = (&self.quorum.raft, self.quorum.me);
        let progress = raft.metrics().borrow_watched().replication.clone().unwrap_or_default();
        let others = progress.into_iter().filter_map(|(id, matched)| Some((matched, self.roster.last_heard(id)?, id)));
        if let Some((.., successor)) =
            others.filter(|&(_, heard, id)| id != me && heard.elapsed() < self.roster.patience()).max()
        {
            let _ = raft.trigger().transfer_leader(successor).await;
            let moved = |metrics: &openraft::RaftMetrics<_>| metrics.current_leader.is_some_and(|leader| leader != me);
            let _ = raft.wait(Some(HAND_OVER_WAIT)).metrics(moved, "a successor").await;
        }
        self.listener.endpoint.close(0u32.into(), b"stopping");
        let _ = raft.shutdown().await;
    }

    async fn accept(self: Rc<Self>) {
        while let Some(mut arrival) = self.listener.accept().await {
            let voter = self.clone();
            spawn_local(async move {
                let Some(connection) = arrival.handshake().await else { return };
                let holder = tls::peer_certificate(&connection)
                    .and_then(|der| abreast_net::certificate::CertificateSubject::of(&der));
                let serving = async {
                    while let Ok(stream) = connection.accept_bi().await {
                        spawn_local(voter.clone().serve(connection.clone(), stream));
                    }
                };
                if holder.is_some_and(|holder| holder.node.is_some()) {
                    drop(arrival);
                    abreast_net::quic::welcome(&connection);
                    return serving.await;
                }
                let _ = tokio::time::timeout(STRANGER_WAIT, serving).await;
                connection.close(0u32.into(), b"this is a controller listener, for nodes alone");
            });
        }
    }

    async fn serve(self: Rc<Self>, connection: quinn::Connection, stream: (quinn::SendStream, quinn::RecvStream)) {
        let admit = |_, claim: Option<Claim>, _| {
            let message = "this is a controller listener, for nodes alone; clients use the port in `listeners`";
            claim.map(drop).ok_or_else(|| Refusal::new(ErrorCode::ClusterAuthorizationFailed, message))
        };
        let greeting = hello::accept(&connection, stream, self.claim.cluster, self.claim.node, admit);
        let Ok((stream, _, Some(Claim { node, .. }))) = greeting.await else { return };
        let mut requests = Requests::new(stream);
        while let Some((frame, responder)) = requests.next().await {
            if self.quorum.applied.image().removed.contains(&node) {
                responder.refuse(super::removed(node));
            } else {
                self.dispatch(node, &frame, responder);
            }
        }
    }

    fn dispatch(self: &Rc<Self>, node: NodeId, frame: &Frame, responder: Responder) {
        let unreadable = |error| match error {
            NetError::Refused(refusal) => refusal,
            error => Refusal::new(ErrorCode::InvalidRequest, error),
        };
        let request = if frame.is::<Administer>() {
            frame.decode().map(Request::Administer)
        } else if frame.is::<GetHealth>() {
            frame.decode().map(Request::Health)
        } else {
            return match protocol::read(frame) {
                Ok(control) => self.control(node, control, responder),
                Err(error) => responder.refuse(unreadable(error)),
            };
        };
        let voter = self.clone();
        spawn_local(async move {
            let prepare = async {
                let request = request.map_err(unreadable)?;
                if let Request::Administer(Administer { change: AdminChange::SetVoters { voters }, dry_run, .. }) =
                    &request
                {
                    voter.roster.clone().appoint(voters, *dry_run).await?;
                }
                Ok(request)
            };
            match prepare.await {
                Ok(request) => voter.actor.do_send(FromNode { node, request, responder }),
                Err(refusal) => responder.refuse(refusal),
            }
        });
    }

    fn control(&self, node: NodeId, control: Control, responder: Responder) {
        let quorum = self.quorum.clone();
        let request = match control {
            Control::Raft { to, .. } if to != quorum.me => {
                return responder
                    .refuse(Refusal::new(ErrorCode::NotController, format!("this voter is {}, not {to}", quorum.me)));
            }
            Control::Raft { call, .. } => {
                return drop(spawn_local(async move { call.serve(&quorum.raft, responder).await }));
            }
            Control::Changes { after } => {
                return drop(spawn_local(async move {
                    let update = tokio::time::timeout(CHANGES_WAIT, quorum.applied.after(after)).await;
                    protocol::answer(responder, Ok(update.unwrap_or(Update::Changes(Vec::new()))));
                }));
            }
            Control::Heartbeat(beat) => {
                if let Some((id, address)) = beat.voter.as_ref().filter(|(id, _)| id.node == node) {
                    self.roster.hear(*id, address);
                }
                Request::Heartbeat(beat)
            }
            Control::Register(registration) => Request::Register(registration),
            Control::Replicas { epoch, requests } => Request::Replicas(epoch, requests),
        };
        self.actor.do_send(FromNode { node, request, responder });
    }
}
