//! The controller, over a model of the Raft log. A deposed controller goes on deciding for a while, and its writes
//! can land at any time.

use std::time::Duration;

use abreast::controller::{ChangeSet, Controller, Draft, Image, administer};
use abreast_config::{Overrides, Scope};
use abreast_net::Refusal;
use abreast_net::admin::{AdminChange, Plan};
use abreast_record::NodeId;

use crate::network::Message;
use crate::world::{CONTROLLER, Event, PARTITION, World};

#[derive(Debug)]
pub enum QuorumEvent {
    Tick(u64),
    Commit(u64, ChangeSet),
}

struct Reign {
    number: u64,
    controller: Controller,
    draft: Draft,
    writing: bool,
    /// Answers that wait for a version to be committed.
    held: Vec<(u64, NodeId, Message)>,
}

pub struct Quorum {
    /// The committed image of each version.
    pub history: Vec<Image>,
    settings: Overrides,
    strict: bool,
    /// The active controller is the last.
    reigns: Vec<Reign>,
}

impl Quorum {
    pub fn new(settings: &[(&str, String)]) -> Quorum {
        let checked = settings.iter().map(|(name, value)| Scope::Cluster.check(name, value).unwrap());
        let strict = settings.contains(&("flush.messages", "1".into()));
        let settings = checked.map(|(name, value)| (name.to_owned(), value)).collect();
        Quorum { history: vec![Image::default()], settings, strict, reigns: Vec::new() }
    }

    pub fn image(&self) -> &Image {
        self.history.last().unwrap()
    }

    pub fn is_strict(&self) -> bool {
        self.strict
    }
}

impl World {
    pub fn change_controller(&mut self) {
        let (number, mut draft) = (self.unique(), Draft::new(self.quorum.image().clone()));
        let controller =
            Controller::take_over(&mut draft, self.now, CONTROLLER, self.quorum.settings.clone(), &Default::default());
        self.quorum.reigns.drain(..self.quorum.reigns.len().saturating_sub(1));
        self.quorum.reigns.push(Reign { number, controller, draft, writing: false, held: Vec::new() });
        self.after(Duration::ZERO, Event::Quorum(QuorumEvent::Tick(number)));
    }

    pub fn create_partition(&mut self) {
        let (name, assignment) = ("t".into(), vec![self.ids()]);
        self.administer(AdminChange::CreateTopic {
            name,
            partitions: None,
            replication_factor: None,
            assignment,
            settings: Vec::new(),
        });
    }

    pub fn administer(&mut self, change: AdminChange) {
        self.try_to_administer(change).unwrap();
    }

    fn try_to_administer(&mut self, change: AdminChange) -> Result<(), Refusal> {
        let (token, reign) = (self.unique(), self.quorum.reigns.last_mut().unwrap());
        administer(&reign.controller, &mut reign.draft, token, change)?;
        self.commit(self.quorum.reigns.len() - 1);
        Ok(())
    }

    pub fn move_to(&mut self, nodes: &[NodeId]) {
        self.administer(AdminChange::Reassign {
            plan: Plan::Partitions(vec![("t".into(), 0, nodes.into())]),
            throttle: None,
        });
    }

    pub fn cancel_move(&mut self) -> Result<(), Refusal> {
        self.try_to_administer(AdminChange::Reassign { plan: Plan::Cancel(Some(("t".into(), 0))), throttle: None })
    }

    pub fn prefer_leader(&mut self) {
        self.administer(AdminChange::Elect { topic: None, partition: None, unclean: false });
    }

    pub fn at_controller(&mut self, from: NodeId, message: Message) {
        let at = if self.random.u8(..4) == 0 { 0 } else { self.quorum.reigns.len() - 1 };
        if !matches!(message, Message::Heartbeat { .. }) {
            self.trace(format_args!("controller, from {from}: {message:?}"));
        }
        let Reign { controller, draft, held, .. } = &mut self.quorum.reigns[at];
        match message {
            Message::Register(registration) => {
                let incarnation = registration.incarnation;
                if let Ok(epoch) = controller.register(draft, self.now, from, registration) {
                    held.push((draft.version(), from, Message::Registered { incarnation, epoch }));
                }
            }
            Message::Heartbeat { epoch, leaving } => _ = controller.heartbeat(draft, self.now, from, epoch, leaving),
            Message::Request(epoch, request) => {
                controller.replica_request(draft, self.now, from, epoch, PARTITION, request)
            }
            other => panic!("{other:?} is not for the controller"),
        }
        self.commit(at);
    }

    fn commit(&mut self, at: usize) {
        let reign = &mut self.quorum.reigns[at];
        if reign.writing {
            return;
        }
        let (number, committed) = (reign.number, reign.draft.image().version);
        let released: Vec<_> = reign.held.extract_if(.., |(version, ..)| *version <= committed).collect();
        if let Some(set) = reign.draft.take() {
            reign.writing = true;
            let delay = self.latency() * 2;
            self.after(delay, Event::Quorum(QuorumEvent::Commit(number, set)));
        }
        released.into_iter().for_each(|(_, node, message)| self.send(CONTROLLER, node, message));
    }

    pub fn on_quorum_event(&mut self, event: QuorumEvent) {
        let (QuorumEvent::Tick(number) | QuorumEvent::Commit(number, _)) = event;
        let at = self.quorum.reigns.iter().position(|reign| reign.number == number);
        match (event, at) {
            (QuorumEvent::Tick(_), None) => {}
            (QuorumEvent::Tick(_), Some(at)) => {
                let Reign { controller, draft, .. } = &mut self.quorum.reigns[at];
                controller.tick(draft, self.now);
                self.after(Controller::TICK, Event::Quorum(QuorumEvent::Tick(number)));
                self.commit(at);
            }
            (QuorumEvent::Commit(_, set), _) => {
                let mut image = self.quorum.image().clone();
                let took_effect = image.apply(&set);
                if took_effect {
                    self.trace(format_args!("version {}: {:?}", image.version, image.partition(PARTITION)));
                    let version = image.version;
                    self.quorum.history.push(image);
                    self.ids().into_iter().for_each(|node| self.send(CONTROLLER, node, Message::Metadata { version }));
                }
                match at {
                    None => {}
                    Some(at) if took_effect => {
                        self.quorum.reigns[at].writing = false;
                        self.commit(at);
                    }
                    Some(at) if at + 1 < self.quorum.reigns.len() => drop(self.quorum.reigns.remove(at)),
                    Some(_) => {
                        self.quorum.reigns.clear();
                        self.change_controller();
                    }
                }
            }
        }
    }
}
