//! Who votes. It knows which controllers have been heard, and changes the Raft membership: at an operator's word, or
//! for a voter that has come back with a new identity.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::NodeId;
use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers};
use tokio::task::spawn_local;

use super::quorum::{Quorum, VoterId};
use crate::metadata::{VoterInfo, Voters};

/// A controller that has not been heard for this long, and for three heartbeats, is taken to be gone.
const GONE_AFTER: Duration = Duration::from_secs(2);
const CHANGE_WAIT: Duration = Duration::from_secs(60);

pub(super) struct VoterMembership {
    quorum: Rc<Quorum>,
    /// When each controller last sent a heartbeat, and the address that it gave.
    heard: RefCell<BTreeMap<VoterId, (Instant, String)>>,
    /// Silence is counted from no earlier than this.
    listening_since: Cell<Instant>,
    changing: Cell<bool>,
}

impl VoterMembership {
    pub fn new(quorum: Rc<Quorum>) -> Rc<VoterMembership> {
        let (heard, changing) = Default::default();
        Rc::new(VoterMembership { quorum, heard, listening_since: Cell::new(Instant::now()), changing })
    }

    /// Nodes send heartbeats only to voters, so one that has just become one may have heard nobody yet.
    pub fn listen_afresh(&self) {
        self.listening_since.set(Instant::now());
    }

    /// Each voter with its address, those that a change has yet to drop included.
    fn members(&self) -> BTreeMap<VoterId, String> {
        let stored = self.quorum.raft.metrics().borrow_watched().membership_config.clone();
        stored.voter_ids().filter_map(|id| Some((id, stored.get_node(&id)?.addr.clone()))).collect()
    }

    /// The voters that a half-done change leads to.
    fn unfinished(&self) -> Option<BTreeSet<VoterId>> {
        let stored = self.quorum.raft.metrics().borrow_watched().membership_config.clone();
        stored.membership().get_joint_config().get(1).cloned()
    }

    pub fn is_voting(&self) -> bool {
        self.unfinished().is_none() && self.members().contains_key(&self.quorum.me)
    }

    pub fn last_heard(&self, id: VoterId) -> Option<Instant> {
        self.heard.borrow().get(&id).map(|&(at, _)| at)
    }

    pub fn patience(&self) -> Duration {
        GONE_AFTER.max(3 * self.quorum.applied.image().cluster_settings().heartbeat_interval)
    }

    fn is_gone(&self, id: VoterId) -> bool {
        self.last_heard(id).unwrap_or(self.listening_since.get()).max(self.listening_since.get()).elapsed()
            > self.patience()
    }

    /// With `within`, a voter is live only if it has been heard that recently, and otherwise unless it is gone.
    pub fn voters(&self, within: Option<Duration>) -> Voters {
        let mut voters = Voters::new();
        for (id, address) in self.members() {
            let is_live = match within {
                Some(within) => self.last_heard(id).is_some_and(|at| at.elapsed() <= within),
                None => !self.is_gone(id),
            };
            if is_live || !voters.contains_key(&id.node) {
                voters.insert(id.node, VoterInfo { address, is_live });
            }
        }
        voters
    }

    /// A voter that comes back with a new identity learns the log, and then takes its old self's place.
    pub fn hear(self: &Rc<Self>, id: VoterId, address: &str) {
        let members = self.members();
        if self.heard.borrow_mut().insert(id, (Instant::now(), address.into())).is_none() {
            self.heard
                .borrow_mut()
                .retain(|other, _| other.node != id.node || *other == id || members.contains_key(other));
        }
        if self.changing.get() || !self.quorum.raft.is_leader() {
            return;
        }
        let wanted = match (self.unfinished(), members.get(&id)) {
            (Some(wanted), _) => wanted,
            (None, Some(known)) if known != address => members.into_keys().collect(),
            (None, None) if members.keys().any(|&old| old.node == id.node && self.is_gone(old)) => {
                members.into_keys().filter(|other| other.node != id.node).chain([id]).collect()
            }
            _ => return,
        };
        let changing = self.clone().change(wanted);
        spawn_local(async move { changing.await.inspect_err(|refusal| tracing::warn!("{}", refusal.message)) });
    }

    /// Returns once these nodes, and no others, vote.
    pub async fn appoint(self: Rc<Self>, nodes: &[NodeId], dry_run: bool) -> Result<(), Refusal> {
        if self.changing.get() || self.unfinished().is_some() || !self.quorum.raft.is_leader() {
            return Err(Refusal::new(ErrorCode::NotController, "this voter cannot change the voters now"));
        }
        let invalid = |message: String| Refusal::new(ErrorCode::InvalidRequest, message);
        if ![1, 3, 5].contains(&nodes.len()) || nodes.iter().collect::<BTreeSet<_>>().len() != nodes.len() {
            return Err(invalid("the voters are 1, 3 or 5 different nodes".into()));
        }
        let (members, image, patience) = (self.members(), self.quorum.applied.image(), self.patience());
        let is_there = |id: &VoterId| self.last_heard(*id).is_some_and(|at| at.elapsed() <= patience);
        let identify = |&node: &NodeId| {
            let known: Vec<VoterId> = self.heard.borrow().keys().copied().collect();
            let standing_by =
                known.into_iter().find(|id| id.node == node && is_there(id) && !image.removed.contains(&node));
            members.keys().copied().find(|id| id.node == node).or(standing_by).ok_or_else(|| {
                invalid(format!(
                    "node {node} is not heard as a controller; it must be running, with controller in process.roles"
                ))
            })
        };
        let wanted: BTreeSet<VoterId> = nodes.iter().map(identify).collect::<Result<_, _>>()?;
        if 2 * wanted.iter().filter(|id| is_there(id)).count() <= wanted.len() {
            return Err(invalid(format!("a majority of {nodes:?} must be running")));
        }
        if dry_run || wanted.iter().eq(members.keys()) { Ok(()) } else { self.change(wanted).await }
    }

    fn change(self: Rc<Self>, wanted: BTreeSet<VoterId>) -> impl Future<Output = Result<(), Refusal>> {
        self.changing.set(true);
        async move {
            let (raft, members) = (&self.quorum.raft, self.members());
            let changing = async {
                for &id in &wanted {
                    let heard = self.heard.borrow().get(&id).map(|(_, address)| address.clone());
                    match (members.get(&id), heard) {
                        // Each call names the identity that it is for, so a wrong address reaches no other voter.
                        (Some(known), Some(address)) if *known != address => {
                            let moved = ChangeMembers::SetNodes([(id, BasicNode::new(address))].into());
                            raft.change_membership(moved, false).await?;
                        }
                        (None, Some(address)) => drop(raft.add_learner(id, BasicNode::new(address), true).await?),
                        _ => {}
                    }
                }
                raft.change_membership(ChangeMembers::ReplaceAllVoters(wanted.clone()), false).await
            };
            let outcome = tokio::time::timeout(CHANGE_WAIT, changing).await;
            self.changing.set(false);
            let names = wanted.iter().map(VoterId::to_string).collect::<Vec<_>>().join(", ");
            let cause = match outcome {
                Ok(Ok(_)) => {
                    tracing::info!("the voters are now {names}");
                    return Ok(());
                }
                Ok(Err(error)) => error.to_string(),
                Err(_) => "a new one has not caught up".into(),
            };
            Err(Refusal::new(ErrorCode::NotController, format!("the voters could not yet become {names}: {cause}")))
        }
    }
}
