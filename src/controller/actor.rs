//! The controller actor. On the Raft leader it feeds requests and the time to the pure decisions, commits their
//! changes one set at a time, and holds each answer back until what it rests on is committed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::Overrides;
use abreast_net::admin::{Administer, Administered, GetHealth, Health};
use abreast_net::rpc::Responder;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{NodeEpoch, NodeId, PartitionId};
use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use openraft::ServerState;
use openraft::async_runtime::WatchReceiver;

use super::events::Kind;
use super::metadata::Change;
use super::protocol::{self, Heartbeat, Pulse};
use super::quorum::Quorum;
use super::roster::Roster;
use super::{ChangeSet, Controller, Draft, Reason, Registration, administer, health};
use crate::replication::ReplicaRequest;

/// How long the answer to an operator waits for every node to have the change.
const SPREAD_WAIT: Duration = Duration::from_secs(1);
const PROBE_WAIT: Duration = Duration::from_millis(200);
const ROLL_CALL: Duration = Duration::from_millis(250);

pub(super) enum Request {
    Heartbeat(Heartbeat),
    Register(Registration),
    Replicas(NodeEpoch, Vec<(PartitionId, ReplicaRequest)>),
    Administer(Administer),
    Health(GetHealth),
}

pub(super) struct FromNode {
    pub node: NodeId,
    pub request: Request,
    pub responder: Responder,
}

impl actix::Message for FromNode {
    type Result = ();
}

type Answer = Box<dyn FnOnce(Responder, &mut Active)>;

struct Held {
    version: u64,
    responder: Responder,
    answer: Answer,
}

struct Active {
    term: u64,
    controller: Controller,
    draft: Draft,
    /// The version of this controller's own first change. Until that is committed, it does not claim to be active.
    first_version: u64,
    committed: u64,
    writing: bool,
    held: VecDeque<Held>,
    /// The version of each node's metadata.
    seen: BTreeMap<NodeId, u64>,
    spreading: VecDeque<(Administered, Instant, Responder)>,
}

pub(super) struct ControllerActor {
    quorum: Rc<Quorum>,
    roster: Rc<Roster>,
    file_settings: Overrides,
    /// A leader that has not heard from a majority for this long stands down.
    lease: Duration,
    taking_over: bool,
    /// When each node last sent a heartbeat, which every voter notes whether or not it is active.
    heard: BTreeMap<NodeId, Instant>,
    /// Nodes whose ports are being tried.
    probing: BTreeSet<NodeId>,
    active: Option<Active>,
    last_roll_call: Instant,
    /// Tells apart the times that this actor has been active.
    reign: u64,
}

fn not_controller(node: NodeId) -> Refusal {
    Refusal::new(ErrorCode::NotController, format!("node {node} is not the active controller"))
}

impl Active {
    fn seen_by_all(&self) -> u64 {
        let active = self.draft.image().nodes.values().filter(|node| node.is_active());
        active.map(|node| self.seen.get(&node.id).copied().unwrap_or(0)).fold(self.committed, u64::min)
    }

    fn hold(&mut self, responder: Responder, answer: impl FnOnce(Responder, &mut Active) + 'static) {
        self.held.push_back(Held { version: self.draft.version(), responder, answer: Box::new(answer) });
    }

    fn release(&mut self, now: Instant) {
        let committed = self.committed;
        while let Some(held) = self.held.pop_front_if(|held| held.version <= committed) {
            (held.answer)(held.responder, self);
        }
        let seen = self.seen_by_all();
        while let Some((done, _, responder)) =
            self.spreading.pop_front_if(|(done, by, _)| done.version <= seen || now >= *by)
        {
            responder.reply(Ok(done));
        }
    }

    /// Copies the Raft membership into the metadata, with who is heard.
    fn note_voters(&mut self, roster: &Roster) {
        let (old, new) = (self.draft.image().voters.clone(), roster.voters(None));
        if *old == new {
            return;
        }
        for node in old.keys().chain(new.keys()).copied().collect::<BTreeSet<_>>() {
            let (reason, words) = match [&*old, &new].map(|voters| voters.get(&node).map(|voter| voter.is_live)) {
                [None, Some(_)] => (Reason::Requested, "is a voter"),
                [Some(_), None] => (Reason::Removed, "is no longer a voter"),
                [Some(true), Some(false)] => (Reason::Silent, "has stopped voting"),
                [Some(false), Some(true)] => (Reason::Returned, "votes again"),
                _ => continue,
            };
            self.draft.note(None, Some(node), Kind::Voter, reason, format!("node {node} {words}"));
        }
        self.draft.push(Change::Voters(new));
    }

    fn health(&self, roster: &Roster, now: Instant, me: NodeId, stopping: Option<NodeId>) -> Result<Health, Refusal> {
        let image = self.draft.image();
        let lately = 3 * image.cluster_settings().heartbeat_interval;
        let is_leaving = |node| self.controller.is_leaving(image, node);
        let is_heard = |node| self.controller.silence(node, now) <= lately && !is_leaving(node);
        let mut voters = roster.voters(Some(lately));
        voters.iter_mut().for_each(|(&node, voter)| voter.is_live &= Some(node) == stopping || !is_leaving(node));
        let objections = stopping.map(|node| health::objections(image, &voters, node, is_heard));
        Ok(Health { objections: objections.transpose()?.unwrap_or_default(), ..health::health(image, Some(me)) })
    }

    fn handle(&mut self, now: Instant, me: NodeId, roster: &Roster, FromNode { node, request, responder }: FromNode) {
        if let Request::Administer(_) = request {
            self.note_voters(roster);
        }
        let (controller, draft) = (&mut self.controller, &mut self.draft);
        match request {
            Request::Heartbeat(beat) => {
                let outcome =
                    beat.epoch.map_or(Ok(()), |epoch| controller.heartbeat(draft, now, node, epoch, beat.leaving));
                let image = draft.image();
                if beat.voter.is_some() && !image.controllers.contains(&node) && !image.removed.contains(&node) {
                    draft.push(Change::Controller(node));
                }
                self.seen.insert(node, beat.version);
                let active_term = (self.committed >= self.first_version).then_some(self.term);
                match outcome {
                    Ok(()) => {
                        let pulse = Pulse { active_term, seen_by_all: self.seen_by_all(), ..Pulse::default() };
                        protocol::answer(responder, Ok(pulse));
                    }
                    Err(refusal) => self.hold(responder, |responder, _| responder.refuse(refusal)),
                }
            }
            Request::Register(registration) => {
                let outcome = controller.register(draft, now, node, registration);
                self.hold(responder, |responder, _| protocol::answer(responder, outcome));
            }
            Request::Replicas(epoch, requests) => {
                requests
                    .into_iter()
                    .for_each(|(id, request)| controller.replica_request(draft, now, node, epoch, id, request));
                protocol::answer(responder, Ok(()));
            }
            Request::Administer(request) => {
                let mut scratch = request.dry_run.then(|| Draft::new(draft.image().clone()));
                let outcome = administer(controller, scratch.as_mut().unwrap_or(draft), request.token, request.change);
                let version = draft.version();
                self.hold(responder, move |responder, active| match outcome {
                    Ok(moves) => {
                        active.spreading.push_back((Administered { version, moves }, now + SPREAD_WAIT, responder))
                    }
                    Err(refusal) => responder.refuse(refusal),
                });
            }
            Request::Health(GetHealth { stopping }) => {
                let outcome = self.health(roster, now, me, stopping);
                self.hold(responder, |responder, _| responder.reply(outcome));
            }
        }
    }
}

impl ControllerActor {
    pub fn new(
        quorum: Rc<Quorum>,
        roster: Rc<Roster>,
        file_settings: Overrides,
        election_timeout: Duration,
    ) -> ControllerActor {
        ControllerActor {
            quorum,
            roster,
            file_settings,
            lease: 3 * election_timeout,
            taking_over: false,
            heard: BTreeMap::new(),
            probing: BTreeSet::new(),
            active: None,
            last_roll_call: Instant::now(),
            reign: 0,
        }
    }

    /// The term in which this voter leads a majority, if it does.
    fn leading_term(&self) -> Option<u64> {
        let metrics = self.quorum.raft.metrics();
        let metrics = metrics.borrow_watched();
        match &metrics.running_state {
            Ok(()) | Err(openraft::errors::Fatal::Stopped) => {}
            Err(error) => crate::fatal(format_args!("the controller's Raft log failed: {error}")),
        }
        // A lone voter has nobody to hear from.
        let alone = metrics.membership_config.voter_ids().count() == 1;
        let followed = alone
            || metrics
                .last_quorum_acked
                .as_ref()
                .is_some_and(|acked| openraft::Instant::elapsed(&**acked) < self.lease);
        (metrics.state == ServerState::Leader && followed).then_some(metrics.current_term)
    }

    fn tick(&mut self, context: &mut Context<Self>) {
        let term = self.leading_term();
        if self.active.as_ref().is_some_and(|active| Some(active.term) != term) {
            self.stand_down();
        }
        match (&mut self.active, term) {
            (Some(active), _) => {
                active.draft.time = abreast_record::unix_millis(SystemTime::now());
                active.controller.tick(&mut active.draft, Instant::now());
                if self.last_roll_call.elapsed() >= ROLL_CALL {
                    self.last_roll_call = Instant::now();
                    active.note_voters(&self.roster);
                }
                self.probe_suspects(context);
                self.commit(context);
            }
            (None, Some(term)) if !self.taking_over => self.take_over(term, context),
            _ => {}
        }
    }

    /// A host says at once when nothing listens on a port, which is far sooner than a session runs out.
    fn probe_suspects(&mut self, context: &mut Context<Self>) {
        let Some(active) = &self.active else { return };
        let suspects =
            active.controller.suspects(&active.draft, Instant::now()).filter(|node| !self.probing.contains(&node.id));
        for (id, epoch, address) in
            suspects.map(|node| (node.id, node.epoch, node.shards[0].clone())).collect::<Vec<_>>()
        {
            self.probing.insert(id);
            let closed = async move {
                tokio::time::timeout(PROBE_WAIT, abreast_net::quic::until_closed(&address)).await.is_ok()
            };
            context.spawn(closed.into_actor(self).map(move |closed, this, context| {
                this.probing.remove(&id);
                if let (Some(active), true) = (&mut this.active, closed) {
                    active.controller.found_dead(&mut active.draft, Instant::now(), id, epoch);
                    this.commit(context);
                }
            }));
        }
    }

    fn stand_down(&mut self) {
        let Some(active) = self.active.take() else { return };
        tracing::info!("no longer the active controller");
        active.held.into_iter().for_each(|held| held.responder.refuse(not_controller(self.quorum.me.node)));
        active.spreading.into_iter().for_each(|(done, _, responder)| responder.reply(Ok(done)));
    }

    /// Commits an entry that changes nothing, after which the image holds all that any controller committed.
    fn take_over(&mut self, term: u64, context: &mut Context<Self>) {
        self.taking_over = true;
        let barrier = ChangeSet { format: abreast_storage::FIRST_FORMAT, based_on: u64::MAX, changes: Vec::new() };
        let raft = self.quorum.raft.clone();
        let written = async move { raft.client_write(barrier).await.is_ok() };
        context.spawn(written.into_actor(self).map(move |written, this, context| {
            this.taking_over = false;
            if !written {
                return;
            }
            let mut draft = Draft::new((*this.quorum.applied.image()).clone());
            draft.time = abreast_record::unix_millis(SystemTime::now());
            let controller = Controller::take_over(
                &mut draft,
                Instant::now(),
                this.quorum.me.node,
                this.file_settings.clone(),
                &this.heard,
            );
            let (first_version, committed) = (draft.version(), draft.image().version);
            let (held, seen, spreading) = Default::default();
            this.active = Some(Active {
                term,
                controller,
                draft,
                first_version,
                committed,
                writing: false,
                held,
                seen,
                spreading,
            });
            this.roster.listen_afresh();
            this.active.iter_mut().for_each(|active| active.note_voters(&this.roster));
            this.reign += 1;
            this.commit(context);
        }));
    }

    /// Whatever is decided while one write is out goes into the next.
    fn commit(&mut self, context: &mut Context<Self>) {
        let Some(active) = &mut self.active else { return };
        active.release(Instant::now());
        let Some(set) = (!active.writing).then(|| active.draft.take()).flatten() else { return };
        active.writing = true;
        let events = set
            .changes
            .iter()
            .filter_map(|change| if let Change::Event(event) = change { Some(event.clone()) } else { None });
        let (events, version, reign): (Vec<_>, _, _) = (events.collect(), set.based_on + 1, self.reign);
        let raft = self.quorum.raft.clone();
        let written = async move { raft.client_write(set).await.is_ok_and(|response| response.data) };
        context.spawn(written.into_actor(self).map(move |took_effect, this, context| {
            if took_effect {
                log_events(&events);
            }
            match &mut this.active {
                Some(active) if this.reign == reign && took_effect => {
                    (active.committed, active.writing) = (version, false)
                }
                Some(_) if this.reign == reign => this.stand_down(),
                _ => return,
            }
            this.commit(context);
        }));
    }
}

fn log_events(events: &[std::sync::Arc<super::Event>]) {
    const MOST: usize = 20;
    let (alarming, ordinary): (Vec<_>, Vec<_>) = events.iter().partition(|event| event.is_alarming());
    ordinary.iter().take(MOST).for_each(|event| tracing::info!("{}", event.text));
    if ordinary.len() > MOST {
        tracing::info!("and {} more changes, which `abreast events` lists", ordinary.len() - MOST);
    }
    alarming.iter().for_each(|event| tracing::warn!("{}", event.text));
}

impl Actor for ControllerActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        fn again(actor: &mut ControllerActor, context: &mut Context<ControllerActor>) {
            actor.tick(context);
            context.run_later(Controller::TICK, again);
        }
        again(self, context);
    }
}

impl Handler<FromNode> for ControllerActor {
    type Result = ();

    fn handle(&mut self, message: FromNode, context: &mut Context<Self>) {
        if let Request::Heartbeat(_) = message.request {
            self.heard.insert(message.node, Instant::now());
        }
        match (&mut self.active, &message.request) {
            (Some(active), _) => {
                active.draft.time = abreast_record::unix_millis(SystemTime::now());
                active.handle(Instant::now(), self.quorum.me.node, &self.roster, message);
                self.commit(context);
            }
            (None, Request::Heartbeat(beat)) => {
                let voters = if beat.is_lost { self.roster.voters(None) } else { Default::default() };
                protocol::answer(message.responder, Ok(Pulse { voters, ..Pulse::default() }));
            }
            (None, _) => message.responder.refuse(not_controller(self.quorum.me.node)),
        }
    }
}
