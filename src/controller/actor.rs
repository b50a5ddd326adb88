//! The controller actor. It watches whether this voter leads the Raft quorum. While it does, the actor runs a
//! [`Pipeline`]: it passes on requests and the time, writes the change sets to Raft, and sends the responses.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::Overrides;
use abreast_net::rpc::Responder;
use abreast_net::{admin, level};
use abreast_record::{NodeEpoch, NodeId};
use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use openraft::async_runtime::WatchReceiver;
use openraft::{RaftMetrics, ServerState};

use super::decisions::{confirmed_timeout, overdue_after};
use super::doubts::{self, PORT_PROBE_TIMEOUT};
use super::membership::VoterMembership;
use super::pipeline::not_controller;
use super::protocol::{self, Doubt, HeartbeatResponse, NodeProgress, QuorumDescription};
use super::quorum::{Quorum, Types};
use super::{Completion, LastHeartbeats, Pipeline, Request, Response, TakeOver};
use crate::metadata::{Change, ChangeSet, Event, Image};

/// How soon a take-over that failed is tried again.
const TAKE_OVER_RETRY_DELAY: Duration = Duration::from_millis(20);
/// How often the Raft membership is compared with the voters in the metadata.
const VOTERS_INTERVAL: Duration = Duration::from_millis(250);
/// One change set can have an event for each partition of a node. Only this many ordinary ones are logged.
const MAX_LOGGED_EVENTS: usize = 20;

/// A request, the node that sent it, and the way back to that node.
pub(super) struct FromNode {
    pub node: NodeId,
    pub request: Request,
    pub responder: Responder,
    /// What to answer a heartbeat with, if this voter is not the active controller and relays to it.
    pub relay_response: Option<HeartbeatResponse>,
}

/// The active controller asks whether this voter shares a doubt about that process of a node.
pub(super) struct Confirm {
    pub node: NodeId,
    pub epoch: NodeEpoch,
    pub doubt: Doubt,
    pub responder: Responder,
}

/// A node asks the active controller for a [`QuorumDescription`].
pub(super) struct DescribeQuorum(pub Responder);

impl actix::Message for DescribeQuorum {
    type Result = ();
}

impl actix::Message for Confirm {
    type Result = ();
}

impl actix::Message for FromNode {
    type Result = ();
}

/// Runs on every node with the controller role. It owns the pipeline while this node is the active controller.
pub(super) struct ControllerActor {
    quorum: Rc<Quorum>,
    membership: Rc<VoterMembership>,
    file_settings: Overrides,
    /// A Raft leader that has not heard from a majority for this long resigns as the active controller.
    lease: Duration,
    heartbeats: LastHeartbeats,
    /// The doubts that are being checked.
    checking: BTreeSet<(NodeId, Doubt)>,
    pipeline: Option<Pipeline<Responder>>,
    voters_checked: Instant,
    /// Counts this actor's take-overs, so that the outcome of a write is never given to a later pipeline.
    take_overs: u64,
}

fn clock() -> i64 {
    abreast_record::unix_millis(SystemTime::now())
}

fn respond(Completion { caller, outcome }: Completion<Responder>) {
    match outcome {
        Ok(Response::Heartbeat(response)) => protocol::reply(caller, Ok(response)),
        Ok(Response::Registered(epoch)) => protocol::reply(caller, Ok(epoch)),
        Ok(Response::Accepted) => protocol::reply(caller, Ok(())),
        Ok(Response::Admin(outcome)) => caller.reply(Ok(admin::Administered::from(outcome))),
        Ok(Response::Health(health)) => caller.reply(Ok(admin::Health::from(health))),
        Ok(Response::LevelRaised { version }) => caller.reply(Ok(level::LevelRaised { version })),
        Err(refusal) => caller.refuse(refusal),
    }
}

/// The Raft term in which this voter leads a majority, if it does. Stops the process if the Raft log has failed.
fn leading_term(metrics: &RaftMetrics<Types>, lease: Duration) -> Option<u64> {
    match &metrics.running_state {
        Ok(()) => {}
        Err(openraft::errors::Fatal::Stopped) => return None,
        Err(error) => crate::fatal(format_args!("the controller's Raft log failed: {error}")),
    }
    let is_only_voter = metrics.membership_config.voter_ids().count() == 1;
    let has_lease =
        metrics.last_quorum_acked.as_ref().is_some_and(|acked| openraft::Instant::elapsed(&**acked) < lease);
    (metrics.state == ServerState::Leader && (is_only_voter || has_lease)).then_some(metrics.current_term)
}

impl ControllerActor {
    pub fn new(
        quorum: Rc<Quorum>,
        membership: Rc<VoterMembership>,
        file_settings: Overrides,
        election_timeout: Duration,
    ) -> ControllerActor {
        ControllerActor {
            quorum,
            membership,
            file_settings,
            lease: 3 * election_timeout,
            heartbeats: LastHeartbeats::default(),
            checking: BTreeSet::new(),
            pipeline: None,
            voters_checked: Instant::now(),
            take_overs: 0,
        }
    }

    /// There is always one tick that is due, or one wait for leadership or take-over that ends with a tick.
    fn tick(&mut self, context: &mut Context<Self>) {
        let term = leading_term(&self.quorum.raft.metrics().borrow_watched(), self.lease);
        if self.pipeline.as_ref().is_some_and(|pipeline| Some(pipeline.term()) != term) {
            self.resign();
        }
        match (&mut self.pipeline, term) {
            (Some(pipeline), _) => {
                pipeline.set_clock(clock());
                let next_tick = pipeline.on_tick(Instant::now());
                context.run_later(next_tick.saturating_duration_since(Instant::now()), Self::tick);
                if self.voters_checked.elapsed() >= VOTERS_INTERVAL {
                    self.voters_checked = Instant::now();
                    pipeline.on_voters(self.membership.voters(None));
                }
                self.check_doubts(context);
                self.drive(context);
            }
            (None, Some(term)) => self.take_over(term, context),
            (None, None) => self.wait_for_leadership(context),
        }
    }

    fn wait_for_leadership(&mut self, context: &mut Context<Self>) {
        let mut metrics = self.quorum.raft.metrics();
        let lease = self.lease;
        let is_leading = async move {
            while leading_term(&metrics.borrow_watched(), lease).is_none() {
                if metrics.changed().await.is_err() {
                    return leading_term(&metrics.borrow_watched(), lease).is_some();
                }
            }
            true
        };
        context.spawn(is_leading.into_actor(self).map(|is_leading, this, context| {
            if is_leading {
                this.tick(context);
            }
        }));
    }

    fn check_doubts(&mut self, context: &mut Context<Self>) {
        let Some(pipeline) = &self.pipeline else { return };
        let doubts = pipeline.doubts(Instant::now()).filter(|&(node, doubt)| self.checking.insert((node.id, doubt)));
        for (node, doubt) in doubts.map(|(node, doubt)| (node.clone(), doubt)).collect::<Vec<_>>() {
            let (id, epoch) = (node.id, node.epoch);
            let network = self.quorum.network.clone();
            let voters = self.membership.voters(None);
            let is_confirmed = async move { doubts::is_confirmed(&network, &voters, &node, doubt).await };
            context.spawn(is_confirmed.into_actor(self).map(move |is_confirmed, this, context| {
                this.checking.remove(&(id, doubt));
                if let (Some(pipeline), true) = (&mut this.pipeline, is_confirmed) {
                    pipeline.on_confirmed(Instant::now(), id, epoch, doubt);
                    this.drive(context);
                }
            }));
        }
    }

    fn resign(&mut self) {
        let Some(pipeline) = self.pipeline.take() else { return };
        tracing::info!(term = pipeline.term(), "this node is no longer the active controller");
        pipeline.resign().into_iter().for_each(respond);
    }

    /// First commits an entry that changes nothing. Once that is applied, this voter's image holds all that any earlier
    /// controller committed.
    fn take_over(&mut self, term: u64, context: &mut Context<Self>) {
        let barrier = ChangeSet { format: abreast_storage::FIRST_FORMAT, based_on: u64::MAX, changes: Vec::new() };
        let raft = self.quorum.raft.clone();
        let is_written = async move { raft.client_write(barrier).await.is_ok() };
        context.spawn(is_written.into_actor(self).map(move |is_written, this, context| {
            if !is_written {
                context.run_later(TAKE_OVER_RETRY_DELAY, Self::tick);
                return;
            }
            let known = TakeOver {
                node: this.quorum.me.node,
                term,
                image: Image::clone(&this.quorum.applied.image()),
                file_settings: this.file_settings.clone(),
                founding_level: this.quorum.level_mark.get(),
                heartbeats: this.heartbeats.clone(),
            };
            let pipeline = this.pipeline.insert(Pipeline::take_over(Instant::now(), clock(), known));
            this.membership.reset_liveness();
            pipeline.on_voters(this.membership.voters(None));
            this.take_overs += 1;
            this.tick(context);
        }));
    }

    /// Sends the responses that are ready, and starts the next write.
    fn drive(&mut self, context: &mut Context<Self>) {
        let Some(pipeline) = &mut self.pipeline else { return };
        pipeline.take_completions(Instant::now()).into_iter().for_each(respond);
        let Some(set) = pipeline.next_write() else { return };
        let events = set
            .changes
            .iter()
            .filter_map(|change| if let Change::Event(event) = change { Some(event.clone()) } else { None });
        let events: Vec<_> = events.collect();
        let take_overs = self.take_overs;
        let raft = self.quorum.raft.clone();
        let took_effect = async move { raft.client_write(set).await.is_ok_and(|response| response.data) };
        context.spawn(took_effect.into_actor(self).map(move |took_effect, this, context| {
            if took_effect {
                log_events(&events, &this.quorum.applied.image());
            }
            match this.pipeline.as_mut().filter(|_| this.take_overs == take_overs) {
                Some(pipeline) if took_effect => {
                    pipeline.on_committed();
                    this.drive(context);
                }
                Some(_) => this.resign(),
                None => {}
            }
        }));
    }
}

/// `image` is the metadata after the events.
fn log_events(events: &[Arc<Event>], image: &Image) {
    macro_rules! log {
        ($level:ident, $event:expr) => {{
            let Event { partition, node, kind, reason, text, .. } = &**$event;
            let state = partition.as_ref().and_then(|(topic, index)| image.topic_named(topic)?.partitions.get(*index as usize));
            tracing::$level!(
                topic = partition.as_ref().map(|(topic, _)| &**topic),
                partition = partition.as_ref().map(|(_, index)| index),
                leader_epoch = state.map(|state| state.leader_epoch.0),
                peer = node.map(|node| node.0),
                kind = %crate::metadata::json_name(kind),
                reason = %crate::metadata::json_name(reason),
                "{text}"
            )
        }};
    }
    let (alarming, ordinary): (Vec<_>, Vec<_>) = events.iter().partition(|event| event.is_alarming());
    ordinary.iter().take(MAX_LOGGED_EVENTS).for_each(|&event| log!(info, event));
    ordinary.iter().skip(MAX_LOGGED_EVENTS).for_each(|&event| log!(debug, event));
    if ordinary.len() > MAX_LOGGED_EVENTS {
        tracing::info!("there were {} more changes, which `abreast events` lists", ordinary.len() - MAX_LOGGED_EVENTS);
    }
    alarming.iter().for_each(|&event| log!(warn, event));
}

impl Actor for ControllerActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.tick(context);
    }
}

impl Handler<FromNode> for ControllerActor {
    type Result = ();

    fn handle(&mut self, message: FromNode, context: &mut Context<Self>) {
        let FromNode { node, request, responder, relay_response } = message;
        let now = Instant::now();
        if let Request::Heartbeat(heartbeat) = &request {
            self.heartbeats.record(
                now,
                node,
                heartbeat,
                self.quorum.applied.image().cluster_settings().heartbeat_interval,
            );
        }
        match (&mut self.pipeline, &request) {
            (Some(pipeline), _) => {
                pipeline.set_clock(clock());
                if let Request::Admin(_) | Request::RaiseLevel(_) | Request::AlterGroup(_) = request {
                    pipeline.on_voters(self.membership.voters(None));
                }
                pipeline.on_request(now, node, request, responder);
                self.drive(context);
            }
            (None, Request::Heartbeat(heartbeat)) => {
                let voters = if heartbeat.lacks_controller { self.membership.voters(None) } else { Default::default() };
                protocol::reply(responder, Ok(HeartbeatResponse { voters, ..relay_response.unwrap_or_default() }));
            }
            (None, _) => responder.refuse(not_controller(self.quorum.me.node)),
        }
    }
}

impl Handler<DescribeQuorum> for ControllerActor {
    type Result = ();

    fn handle(&mut self, DescribeQuorum(responder): DescribeQuorum, _: &mut Context<Self>) {
        let leader = self.quorum.me.node;
        if self.pipeline.is_none() {
            return responder.refuse(not_controller(leader));
        }
        let version = self.quorum.applied.image().version;
        let now = clock();
        let heard = self.heartbeats.iter().map(|(node, last)| {
            (node, NodeProgress { version: last.version, time: now - last.time.elapsed().as_millis() as i64 })
        });
        let nodes = heard.chain([(leader, NodeProgress { version, time: now })]).collect();
        let term = self.quorum.raft.metrics().borrow_watched().current_term;
        protocol::reply(responder, Ok(QuorumDescription { leader, term, version, nodes }));
    }
}

impl Handler<Confirm> for ControllerActor {
    type Result = ();

    fn handle(&mut self, Confirm { node, epoch, doubt, responder }: Confirm, _: &mut Context<Self>) {
        let image = self.quorum.applied.image();
        let settings = image.cluster_settings();
        let silence = self.heartbeats.silence_of(Instant::now(), node, epoch, settings.heartbeat_interval);
        // The same heartbeat reaches the voters at slightly different times.
        let silence = silence + settings.heartbeat_interval / 4;
        match doubt {
            Doubt::Silent => protocol::reply(responder, Ok(silence >= confirmed_timeout(&settings))),
            // A node that this voter hears is alive, whatever a firewall says about its port.
            Doubt::PortClosed if silence < overdue_after(&settings) => protocol::reply(responder, Ok(false)),
            Doubt::PortClosed => {
                let address =
                    image.nodes.get(&node).filter(|known| known.epoch == epoch).map(|it| it.shards[0].clone());
                let Some(address) = address else { return protocol::reply(responder, Ok(false)) };
                tokio::task::spawn_local(async move {
                    protocol::reply(responder, Ok(doubts::is_port_closed(&address, PORT_PROBE_TIMEOUT).await));
                });
            }
        }
    }
}
