//! The set of Raft voters. It changes when an operator asks for that, and when a voter returns with a new identity or a
//! new address.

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

/// A controller counts as dead once it has sent no heartbeat for this long, and for three heartbeat intervals.
const MIN_LIVENESS_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest that a change of voters may take, including the time for new voters to catch up.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(60);

/// The latest heartbeat from a node with the controller role.
struct LastHeartbeat {
    time: Instant,
    /// The address of the node's controller listener.
    address: String,
}

/// Tracks which controllers are alive, and changes the Raft membership while this voter is the Raft leader.
///
/// Call [`on_heartbeat`](Self::on_heartbeat) for every heartbeat from a node with the controller role, and
/// [`reset_liveness`](Self::reset_liveness) when this voter becomes the active controller.
pub(super) struct VoterMembership {
    quorum: Rc<Quorum>,
    heartbeats: RefCell<BTreeMap<VoterId, LastHeartbeat>>,
    /// Silence before this time does not count towards the liveness timeout.
    tracking_since: Cell<Instant>,
    is_changing: Cell<bool>,
}

impl VoterMembership {
    pub fn new(quorum: Rc<Quorum>) -> Rc<VoterMembership> {
        Rc::new(VoterMembership {
            quorum,
            heartbeats: RefCell::default(),
            tracking_since: Cell::new(Instant::now()),
            is_changing: Cell::new(false),
        })
    }

    /// Restarts the liveness timeout of every controller. Nodes send heartbeats only to voters, so a node that has just
    /// become a voter may not have received any yet.
    pub fn reset_liveness(&self) {
        self.tracking_since.set(Instant::now());
    }

    /// Each voter with its address. During a change, this includes the voters that are being removed.
    fn members(&self) -> BTreeMap<VoterId, String> {
        let stored = self.quorum.raft.metrics().borrow_watched().membership_config.clone();
        stored.voter_ids().filter_map(|id| Some((id, stored.get_node(&id)?.addr.clone()))).collect()
    }

    /// The new set of voters, if Raft is in a joint configuration because a change is half done.
    fn joint_target(&self) -> Option<BTreeSet<VoterId>> {
        let stored = self.quorum.raft.metrics().borrow_watched().membership_config.clone();
        stored.membership().get_joint_config().get(1).cloned()
    }

    pub fn is_voting(&self) -> bool {
        self.joint_target().is_none() && self.members().contains_key(&self.quorum.me)
    }

    pub fn last_heartbeat(&self, id: VoterId) -> Option<Instant> {
        self.heartbeats.borrow().get(&id).map(|heartbeat| heartbeat.time)
    }

    pub fn liveness_timeout(&self) -> Duration {
        MIN_LIVENESS_TIMEOUT.max(3 * self.quorum.applied.image().cluster_settings().heartbeat_interval)
    }

    fn is_dead(&self, id: VoterId) -> bool {
        self.last_heartbeat(id).unwrap_or(self.tracking_since.get()).max(self.tracking_since.get()).elapsed()
            > self.liveness_timeout()
    }

    /// The voters as the metadata shows them. With `within`, a voter is live only if its last heartbeat is at most that
    /// old. Without it, a voter is live until its liveness timeout ends.
    pub fn voters(&self, within: Option<Duration>) -> Voters {
        let mut voters = Voters::new();
        for (id, address) in self.members() {
            let is_live = match within {
                Some(within) => self.last_heartbeat(id).is_some_and(|time| time.elapsed() <= within),
                None => !self.is_dead(id),
            };
            if is_live || !voters.contains_key(&id.node) {
                voters.insert(id.node, VoterInfo { address, is_live });
            }
        }
        voters
    }

    /// Records a controller's heartbeat. On the Raft leader, this also starts any change that is due: it finishes a
    /// change that is half done, stores a voter's new address, or replaces a dead voter with the same node's new
    /// identity.
    pub fn on_heartbeat(self: &Rc<Self>, id: VoterId, address: &str) {
        let members = self.members();
        if self
            .heartbeats
            .borrow_mut()
            .insert(id, LastHeartbeat { time: Instant::now(), address: address.into() })
            .is_none()
        {
            self.heartbeats
                .borrow_mut()
                .retain(|other, _| other.node != id.node || *other == id || members.contains_key(other));
        }
        if self.is_changing.get() || !self.quorum.raft.is_leader() {
            return;
        }
        let target = match (self.joint_target(), members.get(&id)) {
            (Some(target), _) => target,
            (None, Some(known)) if known != address => members.into_keys().collect(),
            (None, None) if members.keys().any(|&old| old.node == id.node && self.is_dead(old)) => {
                members.into_keys().filter(|other| other.node != id.node).chain([id]).collect()
            }
            _ => return,
        };
        let change = self.clone().change_voters(target);
        spawn_local(async move { change.await.inspect_err(|refusal| tracing::warn!("{}", refusal.message)) });
    }

    /// Makes exactly these nodes the voters, and returns once the change is committed.
    pub async fn set_voters(self: Rc<Self>, nodes: &[NodeId], dry_run: bool) -> Result<(), Refusal> {
        if self.is_changing.get() || self.joint_target().is_some() || !self.quorum.raft.is_leader() {
            return Err(Refusal::new(ErrorCode::NotController, "this voter cannot change the voters now"));
        }
        let invalid = |message: String| Refusal::new(ErrorCode::InvalidRequest, message);
        if ![1, 3, 5].contains(&nodes.len()) || nodes.iter().collect::<BTreeSet<_>>().len() != nodes.len() {
            return Err(invalid("the voters must be 1, 3 or 5 different nodes".into()));
        }
        let members = self.members();
        let image = self.quorum.applied.image();
        let timeout = self.liveness_timeout();
        let is_running = |id: &VoterId| self.last_heartbeat(*id).is_some_and(|time| time.elapsed() <= timeout);
        let voter_id_of = |&node: &NodeId| {
            let known: Vec<VoterId> = self.heartbeats.borrow().keys().copied().collect();
            let standby =
                known.into_iter().find(|id| id.node == node && is_running(id) && !image.removed.contains(&node));
            members.keys().copied().find(|id| id.node == node).or(standby).ok_or_else(|| {
                invalid(format!(
                    "node {node} sends no controller heartbeats; it must be running, with controller in process.roles"
                ))
            })
        };
        let target: BTreeSet<VoterId> = nodes.iter().map(voter_id_of).collect::<Result<_, _>>()?;
        if 2 * target.iter().filter(|id| is_running(id)).count() <= target.len() {
            return Err(invalid(format!("a majority of {nodes:?} must be running")));
        }
        if dry_run || target.iter().eq(members.keys()) { Ok(()) } else { self.change_voters(target).await }
    }

    /// Changes the voters to `target`. A new voter first catches up as a learner. `is_changing` is set before the
    /// future is first polled, so that no second change can start in between.
    fn change_voters(self: Rc<Self>, target: BTreeSet<VoterId>) -> impl Future<Output = Result<(), Refusal>> {
        self.is_changing.set(true);
        async move {
            let raft = &self.quorum.raft;
            let members = self.members();
            let change = async {
                for &id in &target {
                    let announced = self.heartbeats.borrow().get(&id).map(|heartbeat| heartbeat.address.clone());
                    match (members.get(&id), announced) {
                        // Each Raft request names the identity that it is for. So even with a wrong address, no other
                        // voter accepts the request.
                        (Some(known), Some(address)) if *known != address => {
                            let moved = ChangeMembers::SetNodes([(id, BasicNode::new(address))].into());
                            raft.change_membership(moved, false).await?;
                        }
                        (None, Some(address)) => drop(raft.add_learner(id, BasicNode::new(address), true).await?),
                        _ => {}
                    }
                }
                raft.change_membership(ChangeMembers::ReplaceAllVoters(target.clone()), false).await
            };
            let outcome = tokio::time::timeout(CHANGE_TIMEOUT, change).await;
            self.is_changing.set(false);
            let names = target.iter().map(VoterId::to_string).collect::<Vec<_>>().join(", ");
            let cause = match outcome {
                Ok(Ok(_)) => {
                    tracing::info!("the voters are now {names}");
                    return Ok(());
                }
                Ok(Err(error)) => error.to_string(),
                Err(_) => "a new voter has not caught up".into(),
            };
            Err(Refusal::new(
                ErrorCode::NotController,
                format!("the voters could not be changed to {names} yet: {cause}"),
            ))
        }
    }
}
