//! The production controller, on a model of the Raft log. A deposed controller keeps making decisions for a while, and
//! its writes can reach the log at any time.

use std::collections::BTreeMap;
use std::time::Duration;

use abreast::controller::protocol::{Doubt, Heartbeat};
use abreast::controller::{AdminChange, AdminRequest, Completion, MovePlan, Pipeline, Request, Response, TakeOver};
use abreast::metadata::{ChangeSet, FeatureLevel, Image, Release};
use abreast_config::{Overrides, Scope};
use abreast_net::Refusal;
use abreast_record::{NodeEpoch, NodeId};

use crate::network::Message;
use crate::world::{CONTROLLER, Event, Partition, World, partition_id};

/// Something that happens to the controller of the given term.
#[derive(Debug)]
pub enum QuorumEvent {
    Tick(u64),
    Commit(u64, ChangeSet),
    Confirmed(u64, NodeId, NodeEpoch, Doubt),
}

/// Who waits for a response of the controller.
enum Caller {
    Registering {
        node: NodeId,
        incarnation: u64,
    },
    Operator {
        token: u64,
    },
    /// The sender does not read the response.
    Nobody,
}

/// When the other voters confirm the active controller's doubts about a node.
#[derive(Clone, Copy)]
pub enum Confirmations {
    Never,
    /// Only if the node really is dead or paused.
    Truthful,
    /// Whatever the state of the node. Safety must not depend on the evidence.
    Always,
}

/// The committed metadata, and the controllers that write to it.
pub struct Quorum {
    /// The committed image of each version.
    pub history: Vec<Image>,
    pub confirmations: Confirmations,
    settings: Overrides,
    strict: bool,
    compacted: bool,
    retention: bool,
    /// The last is the active controller. An earlier one is deposed, and does not know that yet.
    pipelines: Vec<Pipeline<Caller>>,
    /// By the token of the operator's request.
    refusals: BTreeMap<u64, Refusal>,
}

impl Quorum {
    pub fn new(settings: &[(&str, String)]) -> Quorum {
        let checked = settings.iter().map(|(name, value)| Scope::Cluster.check(name, value).unwrap());
        let strict = settings.contains(&("flush.messages", "1".into()));
        let cleanup = settings.iter().rfind(|(name, _)| *name == "cleanup.policy").map_or("delete", |(_, value)| value);
        let settings = checked.map(|(name, value)| (name.to_owned(), value)).collect();
        Quorum {
            history: vec![Image::default()],
            confirmations: Confirmations::Never,
            settings,
            strict,
            compacted: cleanup.contains("compact"),
            retention: cleanup.contains("delete"),
            pipelines: Vec::new(),
            refusals: BTreeMap::new(),
        }
    }

    pub fn image(&self) -> &Image {
        self.history.last().unwrap()
    }

    pub fn is_strict(&self) -> bool {
        self.strict
    }

    pub fn is_compacted(&self) -> bool {
        self.compacted
    }

    pub fn has_retention(&self) -> bool {
        self.retention
    }
}

impl World {
    pub fn change_controller(&mut self) {
        let term = self.unique();
        let known = TakeOver {
            node: CONTROLLER,
            term,
            image: self.quorum.image().clone(),
            file_settings: self.quorum.settings.clone(),
            founding_level: FeatureLevel::HIGHEST,
            heartbeats: Default::default(),
        };
        self.quorum.pipelines.drain(..self.quorum.pipelines.len().saturating_sub(1));
        self.quorum.pipelines.push(Pipeline::take_over(self.now, 0, known));
        self.after(Duration::ZERO, Event::Quorum(QuorumEvent::Tick(term)));
    }

    /// The voters that have the later metadata are down, and another voter's disk has been restored from a copy of this
    /// version. No node may be running.
    pub fn roll_back_metadata(&mut self, version: u64) {
        self.run(1000);
        self.quorum.pipelines.clear();
        self.quorum.history.truncate(version as usize + 1);
        self.change_controller();
    }

    pub fn create_topic(&mut self, assignment: Vec<Vec<NodeId>>) {
        self.administer(AdminChange::CreateTopic {
            name: "t".into(),
            partitions: None,
            replication_factor: None,
            assignment,
            settings: Vec::new(),
        });
    }

    /// Submits the change, and panics if the controller refuses it.
    pub fn administer(&mut self, change: AdminChange) {
        if let Err(token) = self.submit_change(change) {
            panic!("{}", self.await_refusal(token));
        }
    }

    /// Returns at once. If the controller has decided against the change, the error is the request's token.
    pub fn submit_change(&mut self, change: AdminChange) -> Result<(), u64> {
        let token = self.unique();
        let active = self.quorum.pipelines.len() - 1;
        let request = Request::Admin(AdminRequest { token, timeout: Duration::MAX, dry_run: false, change });
        self.quorum.pipelines[active].on_request(self.now, CONTROLLER, request, Caller::Operator { token });
        self.drive(active);
        if self.quorum.pipelines[active].image().tokens.contains(&token) { Ok(()) } else { Err(token) }
    }

    fn await_refusal(&mut self, token: u64) -> Refusal {
        self.run_until(|world| world.quorum.refusals.contains_key(&token));
        self.quorum.refusals[&token].clone()
    }

    pub fn move_partition(&mut self, partition: Partition, nodes: &[NodeId]) {
        self.administer(AdminChange::Reassign {
            plan: MovePlan::Partitions(vec![("t".into(), partition as u32, nodes.into())]),
            throttle: None,
        });
    }

    pub fn submit_cancel(&mut self, partition: Partition) -> Result<(), u64> {
        self.submit_change(AdminChange::Reassign {
            plan: MovePlan::Cancel(Some(("t".into(), partition as u32))),
            throttle: None,
        })
    }

    pub fn cancel_move(&mut self, partition: Partition) -> Result<(), Refusal> {
        self.submit_cancel(partition).map_err(|token| self.await_refusal(token))
    }

    pub fn prefer_leader(&mut self) {
        self.administer(AdminChange::Elect { topic: None, partition: None, unclean: false });
    }

    pub fn at_controller(&mut self, from: NodeId, message: Message) {
        let index = if self.random.u8(..4) == 0 { 0 } else { self.quorum.pipelines.len() - 1 };
        if !matches!(message, Message::Heartbeat { .. }) {
            self.trace(format_args!("controller, from {from}: {message:?}"));
        }
        let (request, caller) = match message {
            Message::Register(registration) => {
                let caller = Caller::Registering { node: from, incarnation: registration.incarnation };
                (Request::Register(registration), caller)
            }
            Message::Heartbeat { epoch, version, leaving } => {
                let release = Some(Release::this_build());
                let heartbeat = Heartbeat { epoch: Some(epoch), version, leaving, release, ..Heartbeat::default() };
                (Request::Heartbeat(heartbeat), Caller::Nobody)
            }
            Message::Request(epoch, partition, request) => {
                (Request::Replicas(epoch, vec![(partition_id(partition), request)]), Caller::Nobody)
            }
            other => panic!("{other:?} is not for the controller"),
        };
        self.quorum.pipelines[index].on_request(self.now, from, request, caller);
        self.drive(index);
    }

    fn check_doubts(&mut self, index: usize) {
        let pipeline = &self.quorum.pipelines[index];
        let is_confirmed = |node, doubt| match (self.quorum.confirmations, &self.nodes[&node].process) {
            (Confirmations::Never, _) => false,
            (Confirmations::Always, _) | (Confirmations::Truthful, None) => true,
            (Confirmations::Truthful, Some(process)) => doubt == Doubt::Silent && process.paused.is_some(),
        };
        let confirmed = pipeline.doubts(self.now).filter(|&(node, doubt)| is_confirmed(node.id, doubt));
        let events = confirmed.map(|(node, doubt)| QuorumEvent::Confirmed(pipeline.term(), node.id, node.epoch, doubt));
        for event in events.collect::<Vec<_>>() {
            let delay = self.latency() * 2;
            self.after(delay, Event::Quorum(event));
        }
    }

    fn drive(&mut self, index: usize) {
        let pipeline = &mut self.quorum.pipelines[index];
        let term = pipeline.term();
        let completions = pipeline.take_completions(self.now);
        if let Some(set) = pipeline.next_write() {
            let delay = self.latency() * 2;
            self.after(delay, Event::Quorum(QuorumEvent::Commit(term, set)));
        }
        self.respond(completions);
    }

    fn respond(&mut self, completions: Vec<Completion<Caller>>) {
        for Completion { caller, outcome } in completions {
            match (caller, outcome) {
                (Caller::Registering { node, incarnation }, Ok(Response::Registered(epoch))) => {
                    self.send(CONTROLLER, node, Message::Registered { incarnation, epoch });
                }
                (Caller::Operator { token }, Err(refusal)) => drop(self.quorum.refusals.insert(token, refusal)),
                _ => {}
            }
        }
    }

    pub fn on_quorum_event(&mut self, event: QuorumEvent) {
        let (QuorumEvent::Tick(term) | QuorumEvent::Commit(term, _) | QuorumEvent::Confirmed(term, ..)) = event;
        let index = self.quorum.pipelines.iter().position(|pipeline| pipeline.term() == term);
        match (event, index) {
            (QuorumEvent::Tick(_) | QuorumEvent::Confirmed(..), None) => {}
            (QuorumEvent::Confirmed(_, node, epoch, doubt), Some(index)) => {
                self.quorum.pipelines[index].on_confirmed(self.now, node, epoch, doubt);
                self.drive(index);
            }
            (QuorumEvent::Tick(_), Some(index)) => {
                let next_tick = self.quorum.pipelines[index].on_tick(self.now);
                self.after(next_tick - self.now, Event::Quorum(QuorumEvent::Tick(term)));
                self.check_doubts(index);
                self.drive(index);
            }
            (QuorumEvent::Commit(_, set), _) => {
                let mut image = self.quorum.image().clone();
                let took_effect = image.apply(&set);
                if took_effect {
                    let version = image.version;
                    for partition in self.partitions() {
                        let state = image.partition(partition_id(partition));
                        self.trace(format_args!("version {version}, partition {partition}: {state:?}"));
                        self.checkers[partition].is_due = true;
                    }
                    self.quorum.history.push(image);
                    self.ids().into_iter().for_each(|node| self.send(CONTROLLER, node, Message::Metadata { version }));
                }
                match index {
                    None => {}
                    Some(index) if took_effect => {
                        self.quorum.pipelines[index].on_committed();
                        self.drive(index);
                    }
                    Some(index) => {
                        let completions = self.quorum.pipelines.remove(index).resign();
                        self.respond(completions);
                        if index == self.quorum.pipelines.len() {
                            self.quorum.pipelines.clear();
                            self.change_controller();
                        }
                    }
                }
            }
        }
    }
}
