//! Finding out how replicas and groups stand, on this node and on others, for the metrics and the dashboard.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::frame::Frame;
use abreast_net::hello::{self, Purpose};
use abreast_net::quic::Dialer;
use abreast_net::rpc::{Caller, Responder};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{NodeEpoch, NodeId, Offset, PartitionId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use super::clients::refusal;
use super::control::ControlHandle;
use super::siblings::Siblings;
use super::{Clients, Commons, Visit};
use crate::controller::{Image, NodeInfo, protocol};
use crate::groups::Progress;
use crate::replica::Readings;

/// A shard that takes longer is left out.
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_OFFSETS: usize = 200_000;

/// What one shard is asked.
#[derive(Default, Serialize, Deserialize)]
struct Questions {
    logs: Vec<PartitionId>,
    groups: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LogFinding {
    pub partition: PartitionId,
    pub high_watermark: Offset,
    pub end: Offset,
    pub size_bytes: u64,
    /// From a leader: how many records each follower is behind.
    pub lags: Vec<(NodeId, u64)>,
}

/// Of one shard, or all of a node's.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    pub logs: Vec<LogFinding>,
    pub groups: Vec<Progress>,
    pub groups_left_out: usize,
    /// Of the whole node, from its first shard.
    pub readings: Option<Readings>,
}

impl Clients {
    async fn survey(&self, questions: Questions) -> Findings {
        let logs = self.standings(&questions.logs).await.into_iter().map(|standing| LogFinding {
            partition: standing.log.partition,
            high_watermark: standing.log.high_watermark,
            end: standing.log.end,
            size_bytes: standing.log.size_bytes,
            lags: standing.lags,
        });
        let (groups, groups_left_out) =
            if questions.groups { self.groups.progress(MOST_OFFSETS) } else { Default::default() };
        Findings {
            logs: logs.collect(),
            groups,
            groups_left_out,
            readings: (self.shard == 0).then(|| self.commons.readings()),
        }
    }
}

impl Visit {
    pub(super) fn answer_survey(self: Rc<Self>, frame: &Frame, responder: Responder) {
        if self.visitor().node().is_none_or(|node| self.image().removed.contains(&node)) {
            return responder.refuse(Refusal::new(ErrorCode::ClusterAuthorizationFailed, "only a node may ask this"));
        }
        match protocol::read(frame) {
            Ok(questions) => {
                drop(spawn_local(async move { protocol::answer(responder, Ok(self.survey(questions).await)) }))
            }
            Err(error) => responder.refuse(refusal(error)),
        }
    }
}

/// What the HTTP thread is given of the node.
pub(crate) struct Observer {
    pub commons: Arc<Commons>,
    control: ControlHandle,
    siblings: Siblings,
    dialer: Dialer,
    callers: RefCell<BTreeMap<(NodeId, NodeEpoch, usize), Caller>>,
}

impl Observer {
    pub(super) fn new(commons: Arc<Commons>, control: ControlHandle, siblings: Siblings) -> Observer {
        let dialer = Dialer::new(commons.credentials.trust.clone());
        Observer { commons, control, siblings, dialer, callers: RefCell::default() }
    }

    pub fn me(&self) -> NodeId {
        self.commons.config.node.node_id
    }

    pub fn image(&self) -> Arc<Image> {
        self.control.view.borrow().image.clone()
    }

    pub fn active_controller(&self) -> Option<NodeId> {
        self.control.active_node()
    }

    /// A node that holds no partitions is ready while it knows of an active controller.
    pub fn is_ready(&self) -> bool {
        let life = &self.commons.life;
        match self.commons.config.node.roles.broker {
            _ if life.is_stopping() || life.is_recovering() => false,
            true => self.control.view.borrow().is_serving(self.me()) && !self.control.has_hung_shard(),
            false => self.active_controller().is_some(),
        }
    }

    /// Asks each of a node's shards about its part of `logs`, and with `groups`, about those that it coordinates.
    pub async fn survey(&self, image: &Image, node: NodeId, logs: &[PartitionId], groups: bool) -> Findings {
        let other = image.nodes.get(&node).filter(|info| node != self.me() && info.is_active());
        let count = if node == self.me() { self.siblings.len() } else { other.map_or(0, |info| info.shards.len()) };
        let mut questions: Vec<_> = (0..count).map(|_| Questions { logs: Vec::new(), groups }).collect();
        for &id in logs.iter().filter(|_| count > 0) {
            questions[NodeInfo::shard_of(id, count)].logs.push(id);
        }
        self.callers
            .borrow_mut()
            .retain(|(node, epoch, _), _| image.nodes.get(node).is_some_and(|it| it.epoch == *epoch));
        let asked = questions.into_iter().enumerate().map(async |(shard, questions)| {
            let asking = async {
                match other {
                    Some(info) => self.ask_there(info, shard, questions).await,
                    None => self.ask_here(shard, questions).await,
                }
            };
            tokio::time::timeout(PATIENCE, asking).await.ok()?
        });
        join_all(asked).await.into_iter().flatten().fold(Findings::default(), |mut all, found| {
            all.logs.extend(found.logs);
            all.groups.extend(found.groups);
            Findings {
                groups_left_out: all.groups_left_out + found.groups_left_out,
                readings: all.readings.or(found.readings),
                ..all
            }
        })
    }

    async fn ask_here(&self, shard: usize, questions: Questions) -> Option<Findings> {
        let (reply, findings) = oneshot::channel();
        let job = |clients: &Rc<Clients>| {
            let clients = clients.clone();
            spawn_local(async move { drop(reply.send(clients.survey(questions).await)) });
        };
        self.siblings[shard].send(Box::new(job)).ok()?;
        findings.await.ok()
    }

    async fn ask_there(&self, node: &NodeInfo, shard: usize, questions: Questions) -> Option<Findings> {
        // It is put back only if it answers.
        let known = self.callers.borrow_mut().remove(&(node.id, node.epoch, shard));
        let caller = match known.filter(|caller| !caller.is_closed()) {
            Some(caller) => caller,
            None => {
                let connection = self.dialer.connect(&node.shards[shard], Some(node.id)).await.ok()?;
                Caller::spawn(hello::open(&connection, Purpose::Requests, Some(self.commons.claim())).await.ok()?.0)
            }
        };
        let findings = protocol::ask(&caller, &questions).await.ok()?;
        self.callers.borrow_mut().insert((node.id, node.epoch, shard), caller);
        Some(findings)
    }
}
