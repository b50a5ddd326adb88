//! One client at one shard. Every request of either protocol is a method of this, and begins by checking the client's
//! right to it.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;

use abreast_net::Refusal;
use abreast_net::access::Operation;
use abreast_net::scram::Challenge;
use abreast_record::PartitionId;

use super::Clients;
use crate::access::{Guard, On, Visitor};
use crate::replica::Asked;

pub(crate) struct Visit {
    clients: Rc<Clients>,
    visitor: RefCell<Visitor>,
    /// What [`check_writer`](Self::check_writer) last found, and the version of the metadata.
    is_writer: RefCell<Option<(u64, Result<(), Refusal>)>>,
}

impl Deref for Visit {
    type Target = Clients;

    fn deref(&self) -> &Clients {
        &self.clients
    }
}

impl Visit {
    pub fn new(clients: Rc<Clients>, visitor: Visitor) -> Rc<Visit> {
        Rc::new(Visit { clients, visitor: RefCell::new(visitor), is_writer: RefCell::default() })
    }

    pub fn guard(&self) -> &Guard {
        &self.commons.guard
    }

    pub fn visitor(&self) -> Visitor {
        self.visitor.borrow().clone()
    }

    /// Fails until the client has logged in, if it has to.
    pub fn check_known(&self) -> Result<(), Refusal> {
        self.guard().check_known(&self.control.view.borrow().image, &self.visitor.borrow())
    }

    /// Judges SCRAM's proof, and returns the last message.
    pub async fn log_in(&self, challenge: &Challenge, proof: &[u8]) -> Result<String, Refusal> {
        let (visitor, last) = self.guard().conclude(&self.image(), self.visitor().address, challenge, proof).await?;
        self.visitor.replace(visitor);
        self.is_writer.take();
        Ok(last)
    }

    /// For leaving things out of an answer. What is refused goes through [`check`](Self::check).
    pub fn may(&self, operation: Operation, on: On<'_>) -> bool {
        self.guard().permits(&self.control.view.borrow().image, &self.visitor.borrow(), operation, on)
    }

    pub fn check(&self, operation: Operation, on: On<'_>) -> Result<(), Refusal> {
        self.guard().check(&self.control.view.borrow().image, &self.visitor.borrow(), operation, on)
    }

    /// Whether it may write to any topic. That takes a pass over all the ACLs, so the answer is kept.
    pub(super) fn check_writer(&self) -> Result<(), Refusal> {
        self.check_known()?;
        let (version, mut known) = (self.control.view.borrow().image.version, self.is_writer.borrow_mut());
        known.take_if(|(at, _)| *at != version);
        known.get_or_insert_with(|| (version, self.check(Operation::Write, On::SomeTopic))).1.clone()
    }

    pub(super) fn check_partition(&self, operation: Operation, id: PartitionId) -> Result<(), Refusal> {
        let name = self.control.view.borrow().image.topics.get(&id.topic).map(|topic| topic.name.clone());
        self.check(operation, On::TopicById(&name.ok_or_else(|| self.not_held(id))?))
    }

    /// Asks on another shard, as the same client.
    pub fn ask_shard<T: Send + 'static>(
        &self,
        shard: usize,
        ask: impl AsyncFnOnce(Rc<Visit>) -> Result<T, Refusal> + Send + 'static,
    ) -> Asked<T> {
        let visitor = self.visitor();
        Asked::by(|reply| self.spawn_on(shard, async |clients| reply(ask(Visit::new(clients, visitor)).await)))
    }
}
