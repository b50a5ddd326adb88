//! A controller voter: its listener, its place in the quorum, and its actor.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast_config::NodeConfig;
use abreast_net::api::Administer;
use abreast_net::frame::Frame;
use abreast_net::hello::{self, Claim};
use abreast_net::quic::Listener;
use abreast_net::rpc::{Requests, Responder};
use abreast_net::{ErrorCode, NetError, Refusal};
use abreast_record::NodeId;
use abreast_storage::directory::DataDirectory;
use actix::{Actor, Addr};
use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers};
use tokio::task::spawn_local;

use super::actor::{ControllerActor, FromNode, Request};
use super::protocol::{self, Control, Update};
use super::quorum::{Network, Quorum, VoterId};

const CHANGES_WAIT: Duration = Duration::from_secs(1);
/// A voter's place goes to a new identity of the same node only once the old one has been silent this long.
const REPLACE_AFTER: Duration = Duration::from_secs(2);
const HAND_OVER_WAIT: Duration = Duration::from_millis(500);

pub struct Voter {
    quorum: Rc<Quorum>,
    actor: Addr<ControllerActor>,
    claim: Claim,
    started: Instant,
    /// When each member of the quorum last sent a heartbeat.
    heard: RefCell<BTreeMap<VoterId, Instant>>,
    replacing: Cell<bool>,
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
        for other in config.node.voters.iter().filter(|voter| voter.node != claim.node) {
            network.befriend(other.node, &other.address.to_string());
        }
        let quorum = Rc::new(Quorum::start(directory, timeout, network).await?);
        let actor = ControllerActor::new(quorum.clone(), config.cluster.clone(), timeout).start();
        let (heard, replacing) = Default::default();
        let voter = Rc::new(Voter { quorum, actor, claim, started: Instant::now(), heard, replacing, listener });
        spawn_local(voter.clone().accept());
        Ok(voter)
    }

    pub fn id(&self) -> VoterId {
        self.quorum.me
    }

    /// Whether its vote counts, which it does not while it refills after losing its disk.
    pub fn is_voting(&self) -> bool {
        let stored = self.quorum.raft.metrics().borrow_watched().membership_config.clone();
        matches!(&stored.membership().get_joint_config()[..], [voters] if voters.contains(&self.quorum.me))
    }

    /// Hands Raft leadership to the most current of the others, if this voter has it, and leaves.
    pub async fn stop(&self) {
        let (raft, me) = (&self.quorum.raft, self.quorum.me);
        let progress = raft.metrics().borrow_watched().replication.clone().unwrap_or_default();
        let is_alive = |id: &VoterId| self.heard.borrow().get(id).is_some_and(|heard| heard.elapsed() < REPLACE_AFTER);
        let others = progress.into_iter().filter(|(id, _)| *id != me && is_alive(id));
        if let Some((successor, _)) =
            others.max_by_key(|&(id, matched)| (matched, self.heard.borrow().get(&id).copied()))
        {
            let _ = raft.trigger().transfer_leader(successor).await;
            let moved = |metrics: &openraft::RaftMetrics<_>| metrics.current_leader.is_some_and(|leader| leader != me);
            let _ = raft.wait(Some(HAND_OVER_WAIT)).metrics(moved, "a successor").await;
        }
        self.listener.endpoint.close(0u32.into(), b"stopping");
        let _ = raft.shutdown().await;
    }

    async fn accept(self: Rc<Self>) {
        while let Some(connecting) = self.listener.accept().await {
            let voter = self.clone();
            spawn_local(async move {
                let Ok(connection) = connecting.await else { return };
                while let Ok(stream) = connection.accept_bi().await {
                    spawn_local(voter.clone().serve(connection.clone(), stream));
                }
            });
        }
    }

    async fn serve(self: Rc<Self>, connection: quinn::Connection, stream: (quinn::SendStream, quinn::RecvStream)) {
        let Ok((stream, _, claim)) = hello::accept(&connection, stream, self.claim.cluster, self.claim.node).await
        else {
            return;
        };
        let Some(Claim { node, .. }) = claim else {
            let message = "this is a controller listener, for nodes alone; clients use the port in `listeners`";
            return stream.refuse(&Refusal::new(ErrorCode::ClusterAuthorizationFailed, message).into()).await;
        };
        let mut requests = Requests::new(stream);
        while let Some((frame, responder)) = requests.next().await {
            self.dispatch(node, &frame, responder);
        }
    }

    fn dispatch(self: &Rc<Self>, node: NodeId, frame: &Frame, responder: Responder) {
        let control = match frame.is::<Administer>() {
            true => frame.decode().map(Err),
            false => protocol::read::<Control>(frame).map(Ok),
        };
        let quorum = self.quorum.clone();
        let request = match control {
            Err(NetError::Refused(refusal)) => return responder.refuse(refusal),
            Err(error) => return responder.refuse(Refusal::new(ErrorCode::InvalidRequest, error)),
            Ok(Err(administer)) => Request::Administer(administer),
            Ok(Ok(Control::Raft { to, .. })) if to != quorum.me => {
                return responder
                    .refuse(Refusal::new(ErrorCode::NotController, format!("this voter is {}, not {to}", quorum.me)));
            }
            Ok(Ok(Control::Raft { call, .. })) => {
                return drop(spawn_local(async move { call.serve(&quorum.raft, responder).await }));
            }
            Ok(Ok(Control::Changes { after })) => {
                return drop(spawn_local(async move {
                    let update = tokio::time::timeout(CHANGES_WAIT, quorum.applied.after(after)).await;
                    protocol::answer(responder, Ok(update.unwrap_or(Update::Changes(Vec::new()))));
                }));
            }
            Ok(Ok(Control::Heartbeat(beat))) => {
                if let Some((id, address)) = beat.voter.as_ref().filter(|(id, _)| id.node == node) {
                    self.hear_voter(*id, address);
                }
                Request::Heartbeat(beat)
            }
            Ok(Ok(Control::Register(registration))) => Request::Register(registration),
            Ok(Ok(Control::Replicas { epoch, requests })) => Request::Replicas(epoch, requests),
        };
        self.actor.do_send(FromNode { node, request, responder });
    }

    /// A voter that comes back with a new identity learns the log, and then takes its old self's place.
    fn hear_voter(self: &Rc<Self>, id: VoterId, address: &str) {
        let raft = self.quorum.raft.clone();
        let stored = raft.metrics().borrow_watched().membership_config.clone();
        let (voters, is_joint): (BTreeSet<VoterId>, _) =
            (stored.voter_ids().collect(), stored.membership().get_joint_config().len() > 1);
        if voters.contains(&id) {
            self.heard.borrow_mut().insert(id, Instant::now());
        }
        let silent = |old: &VoterId| self.heard.borrow().get(old).unwrap_or(&self.started).elapsed() > REPLACE_AFTER;
        let Some(old) = voters.iter().copied().find(|old| old.node == id.node && *old != id && silent(old)) else {
            return;
        };
        // A change that a leader left half done shows both identities, and is finished the same way.
        if (voters.contains(&id) && !is_joint) || !raft.is_leader() || self.replacing.replace(true) {
            return;
        }
        let (voter, node) = (self.clone(), BasicNode::new(address));
        let wanted = voters.into_iter().filter(|other| other.node != id.node).chain([id]).collect();
        spawn_local(async move {
            let replace = async {
                if !is_joint {
                    raft.add_learner(id, node, true).await?;
                }
                raft.change_membership(ChangeMembers::ReplaceAllVoters(wanted), false).await
            };
            match tokio::time::timeout(Duration::from_secs(60), replace).await {
                Ok(Ok(_)) => tracing::info!("voter {id} has refilled, and replaces {old}"),
                Ok(Err(error)) => tracing::warn!("voter {id} could not yet replace {old}: {error}"),
                Err(_) => tracing::warn!("voter {id} has not yet caught up enough to replace {old}"),
            }
            voter.replacing.set(false);
        });
    }
}
