//! One client at one shard: who it is, and what it may do.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use abreast_config::Listener;
use abreast_net::Refusal;
use abreast_net::access::Operation;
use abreast_net::hello::{NodeIdentity, Purpose, Stream};
use abreast_record::PartitionId;

use super::Broker;
use super::quotas::SessionQuotas;
use super::router::not_held;
use crate::access::grant::{ClusterGrant, GroupGrant, MarkerGrant, NodeGrant, PartitionGrant, Right, TransactionGrant};
use crate::access::{Authorizer, Principal, ResourceRef};
use crate::metadata::{Image, Topic};
use crate::replica::ReplyFuture;

/// One connection's view of the broker. It owns the connection's [`Principal`], which changes when the client logs in.
///
/// Every request of either protocol is a method of this type, in `records.rs`, `groups.rs`, `transactions.rs` or `admin.rs`. Each begins by
/// checking the client's right to it.
pub struct ClientSession {
    pub(super) broker: Rc<Broker>,
    principal: RefCell<Principal>,
    pub(super) quotas: RefCell<SessionQuotas>,
    /// The version of the metadata at the last [`check_writes_some_topic`](Self::check_writes_some_topic), and the result.
    writes_some_topic: RefCell<Option<(u64, Result<(), Refusal>)>>,
}

impl ClientSession {
    pub fn new(broker: Rc<Broker>, principal: Principal) -> Rc<ClientSession> {
        Rc::new(ClientSession {
            broker,
            principal: RefCell::new(principal),
            quotas: RefCell::default(),
            writes_some_topic: RefCell::default(),
        })
    }

    pub fn broker(&self) -> &Broker {
        &self.broker
    }

    pub fn image(&self) -> Arc<Image> {
        self.broker.image()
    }

    pub fn principal(&self) -> Principal {
        self.principal.borrow().clone()
    }

    fn with_authorizer<T>(&self, decide: impl FnOnce(&Authorizer, &Image, &Principal) -> T) -> T {
        decide(&self.broker.shared.authorizer, &self.image(), &self.principal.borrow())
    }

    /// Fails until the client has logged in, if it has to.
    pub fn check_authenticated(&self) -> Result<(), Refusal> {
        self.with_authorizer(Authorizer::check_authenticated)
    }

    /// Makes the session that of a client that has logged in.
    pub fn set_principal(&self, principal: Principal) {
        self.principal.replace(principal);
        self.writes_some_topic.take();
        self.quotas.borrow_mut().forget_meters();
    }

    /// The listener that the client came by.
    pub fn listener(&self) -> Arc<Listener> {
        self.principal.borrow().listener.clone()
    }

    /// For leaving things out of a response. A request that is to be refused goes through [`check`](Self::check).
    pub fn may(&self, operation: Operation, resource: ResourceRef<'_>) -> bool {
        self.with_authorizer(|authorizer, image, principal| authorizer.permits(image, principal, operation, resource))
    }

    pub fn check(&self, operation: Operation, resource: ResourceRef<'_>) -> Result<(), Refusal> {
        self.with_authorizer(|authorizer, image, principal| authorizer.check(image, principal, operation, resource))
    }

    /// The topics that the client may describe, in order of name.
    pub fn visible_topics<'a>(&self, image: &'a Image) -> impl Iterator<Item = &'a Topic> {
        image.topics_by_name().filter(|topic| self.may(Operation::Describe, ResourceRef::Topic(&topic.name)))
    }

    /// Fails unless the client may write to at least one topic. That takes a pass over all the ACLs, so the result is
    /// kept until the metadata changes.
    pub(super) fn check_writes_some_topic(&self) -> Result<(), Refusal> {
        self.check_authenticated()?;
        let version = self.image().version;
        let mut cached = self.writes_some_topic.borrow_mut();
        cached.take_if(|(cached_version, _)| *cached_version != version);
        cached.get_or_insert_with(|| (version, self.check(Operation::Write, ResourceRef::SomeTopic))).1.clone()
    }

    pub(super) fn authorize_partition<R: Right>(&self, id: PartitionId) -> Result<PartitionGrant<R>, Refusal> {
        self.with_authorizer(|authorizer, image, principal| {
            let topic = image.topics.get(&id.topic).ok_or_else(|| not_held(image, self.broker.node_id(), id))?;
            authorizer.authorize_partition(image, principal, topic, id.index)
        })
    }

    pub(super) fn authorize_group<R: Right>(&self, group: &str) -> Result<GroupGrant<R>, Refusal> {
        self.with_authorizer(|authorizer, image, principal| authorizer.authorize_group(image, principal, group))
    }

    pub(super) fn authorize_transaction<R: Right>(&self, id: &str) -> Result<TransactionGrant<R>, Refusal> {
        self.with_authorizer(|authorizer, image, principal| authorizer.authorize_transaction(image, principal, id))
    }

    pub(super) fn authorize_markers(&self) -> Result<MarkerGrant, Refusal> {
        self.with_authorizer(Authorizer::authorize_markers)
    }

    pub(super) fn authorize_cluster(&self) -> Result<ClusterGrant, Refusal> {
        self.with_authorizer(Authorizer::authorize_cluster)
    }

    pub(super) fn authorize_node(&self) -> Result<NodeGrant, Refusal> {
        self.with_authorizer(Authorizer::authorize_node)
    }

    /// Serves a replication link from another node, until the link ends.
    pub async fn serve_follower(&self, stream: Stream, purpose: Purpose, follower: NodeIdentity) {
        match self.authorize_node() {
            Ok(grant) => self.broker.router.serve_follower(grant, stream, purpose, follower).await,
            Err(refusal) => stream.refuse(&refusal.into()).await,
        }
    }

    /// Runs `request` on another shard, with a session for the same client.
    pub fn on_shard<T: Send + 'static>(
        &self,
        shard: usize,
        request: impl AsyncFnOnce(Rc<ClientSession>) -> Result<T, Refusal> + Send + 'static,
    ) -> ReplyFuture<T> {
        let principal = self.principal();
        ReplyFuture::new(|reply| {
            self.broker
                .spawn_on_shard(shard, async |broker| reply(request(ClientSession::new(broker, principal)).await))
        })
    }
}
