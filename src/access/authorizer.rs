//! Deciding each request of a client.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use abreast_config::NodeSettings;
use abreast_net::access::{CLUSTER_NAME, Operation, ResourceKind};
use abreast_net::certificate::CertificateId;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{NodeId, PartitionId};
use arc_swap::ArcSwap;

use super::acls::AccessRequest;
use super::connections::ConnectionLimiter;
use super::grant::{ClusterGrant, GroupGrant, MarkerGrant, NodeGrant, PartitionGrant, Right, TransactionGrant};
use super::principal::Identity;
use super::{ConnectionPermit, Principal};
use crate::metadata::{ANONYMOUS, Image, Topic, node_removed, quoted};
use crate::metrics::Metrics;

/// A connection that must log in is closed if it has not done so in this time.
pub const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The resource that an operation is on.
#[derive(Clone, Copy)]
pub enum ResourceRef<'a> {
    Cluster,
    Topic(&'a str),
    /// A topic that the client named by its id. An id is easy to guess, so a refusal does not show the topic's name.
    TopicById(&'a str),
    Group(&'a str),
    TransactionalId(&'a str),
    /// At least one topic, whichever that is.
    SomeTopic,
}

/// Decides who may connect to a node and what each client may do. A node has one, which all its threads share.
///
/// It owns the node's access settings and its limits by address. Users and ACLs are part of the metadata, so each call
/// is given the current [`Image`].
pub struct Authorizer {
    node: NodeId,
    is_enforcing: bool,
    allows_without_acl: bool,
    super_users: Vec<String>,
    connections: Arc<ConnectionLimiter>,
    revoked: ArcSwap<HashSet<CertificateId>>,
    metrics: Arc<Metrics>,
}

pub(super) fn unauthenticated(message: impl ToString) -> Refusal {
    Refusal::new(ErrorCode::SaslAuthenticationFailed, message)
}

impl Authorizer {
    pub fn new(settings: &NodeSettings, metrics: Arc<Metrics>) -> Authorizer {
        Authorizer {
            node: settings.node_id,
            is_enforcing: settings.authentication,
            allows_without_acl: settings.allow_without_acl,
            super_users: settings.super_users.clone().map(|users| users.0).unwrap_or_default(),
            connections: ConnectionLimiter::new(settings.max_connections_per_address),
            revoked: ArcSwap::default(),
            metrics,
        }
    }

    /// Counts a new connection. The error says which limit its address has reached.
    pub fn admit(&self, address: IpAddr) -> Result<ConnectionPermit, String> {
        self.connections.admit(address.to_canonical()).inspect_err(|_| self.metrics.refused_connections.inc())
    }

    /// The user whose ACLs apply, or `None` if the principal may do anything.
    ///
    /// The credential is checked again on every call, so the open connections of a deleted user lose their rights too.
    fn user<'a>(&self, image: &Image, principal: &'a Principal) -> Result<Option<&'a str>, Refusal> {
        let requires_login = principal.listener.requires_login;
        let user = match &principal.identity {
            _ if !self.is_enforcing && !requires_login => return Ok(None),
            Identity::Node(node) if image.removed.contains(node) => {
                return Err(unauthenticated(node_removed(*node).message));
            }
            Identity::Node(_) => return Ok(None),
            Identity::Anonymous if requires_login => {
                return Err(unauthenticated("this cluster takes a client certificate, or a user and password"));
            }
            Identity::Anonymous => ANONYMOUS,
            Identity::Certificate { expires, .. } if SystemTime::now() > *expires => {
                return Err(unauthenticated("the client's certificate has expired"));
            }
            Identity::Certificate { id, .. } if self.revoked.load().contains(&**id) => {
                return Err(unauthenticated("the client's certificate has been revoked"));
            }
            Identity::Password { user, serial } if image.users.serial(user) != Some(*serial) => {
                return Err(unauthenticated(format!("user {} has been deleted", quoted(user))));
            }
            Identity::Certificate { user, .. }
            | Identity::Password { user, .. }
            | Identity::Token { user }
            | Identity::Jaas { user } => user,
        };
        Ok(Some(user).filter(|user| self.is_enforcing && !self.super_users.iter().any(|name| name == user)))
    }

    /// From now on, the open connections with these certificates have no rights.
    pub fn set_revoked(&self, certificates: HashSet<CertificateId>) {
        self.revoked.store(Arc::new(certificates));
    }

    /// Fails if the principal has to log in first, or if its credential is no longer valid.
    pub fn check_authenticated(&self, image: &Image, principal: &Principal) -> Result<(), Refusal> {
        self.user(image, principal).map(drop)
    }

    /// For leaving things out of a response. A request that is to be refused goes through [`check`](Self::check).
    pub fn permits(
        &self,
        image: &Image,
        principal: &Principal,
        operation: Operation,
        resource: ResourceRef<'_>,
    ) -> bool {
        let user = match self.user(image, principal) {
            Ok(Some(user)) => user,
            // Until this node has metadata, it cannot know whether the other node has been removed.
            Ok(None) if self.is_enforcing && principal.node().is_some() => return check_has_metadata(image).is_ok(),
            other => return other.is_ok(),
        };
        // A node without metadata has no ACLs only because it does not know them yet.
        let allows_without_acl = self.allows_without_acl && image.version > 0;
        let request = |kind| AccessRequest { user, address: principal.address, operation, kind, allows_without_acl };
        match resource {
            ResourceRef::Cluster => request(ResourceKind::Cluster).is_allowed(&image.acls, CLUSTER_NAME),
            ResourceRef::Topic(name) | ResourceRef::TopicById(name) => {
                request(ResourceKind::Topic).is_allowed(&image.acls, name)
            }
            ResourceRef::Group(name) => request(ResourceKind::Group).is_allowed(&image.acls, name),
            ResourceRef::TransactionalId(id) => request(ResourceKind::TransactionalId).is_allowed(&image.acls, id),
            ResourceRef::SomeTopic => request(ResourceKind::Topic).is_allowed_anywhere(&image.acls),
        }
    }

    /// Like [`permits`](Self::permits), but a denial is counted, logged and explained.
    pub fn check(
        &self,
        image: &Image,
        principal: &Principal,
        operation: Operation,
        resource: ResourceRef<'_>,
    ) -> Result<(), Refusal> {
        if self.permits(image, principal, operation, resource) {
            return Ok(());
        }
        let user = quoted(self.user(image, principal)?.unwrap_or_default());
        check_has_metadata(image)?;
        let (code, what) = match resource {
            ResourceRef::Cluster => (ErrorCode::ClusterAuthorizationFailed, "the cluster".to_owned()),
            ResourceRef::Topic(name) => (ErrorCode::TopicAuthorizationFailed, format!("topic {}", quoted(name))),
            ResourceRef::TopicById(_) => (ErrorCode::TopicAuthorizationFailed, "this topic".to_owned()),
            ResourceRef::Group(name) => (ErrorCode::GroupAuthorizationFailed, format!("group {}", quoted(name))),
            ResourceRef::TransactionalId(id) => {
                (ErrorCode::TransactionalIdAuthorizationFailed, format!("transactional id {}", quoted(id)))
            }
            ResourceRef::SomeTopic => (ErrorCode::ClusterAuthorizationFailed, "any topic".to_owned()),
        };
        self.metrics.denied_requests.inc();
        let message = format!("user {user} is not allowed {operation} on {what}");
        tracing::debug!(client = %principal.address, "{message}");
        Err(Refusal::new(code, message))
    }

    pub fn authorize_partition<R: Right>(
        &self,
        image: &Image,
        principal: &Principal,
        topic: &Topic,
        index: u32,
    ) -> Result<PartitionGrant<R>, Refusal> {
        self.check(image, principal, R::OPERATION, ResourceRef::TopicById(&topic.name))?;
        Ok(PartitionGrant::new(PartitionId { topic: topic.id, index }))
    }

    pub fn authorize_group<R: Right>(
        &self,
        image: &Image,
        principal: &Principal,
        group: &str,
    ) -> Result<GroupGrant<R>, Refusal> {
        self.check(image, principal, R::OPERATION, ResourceRef::Group(group)).map(|()| GroupGrant::new(group))
    }

    pub fn authorize_transaction<R: Right>(
        &self,
        image: &Image,
        principal: &Principal,
        id: &str,
    ) -> Result<TransactionGrant<R>, Refusal> {
        self.check(image, principal, R::OPERATION, ResourceRef::TransactionalId(id)).map(|()| TransactionGrant::new(id))
    }

    pub fn authorize_markers(&self, image: &Image, principal: &Principal) -> Result<MarkerGrant, Refusal> {
        self.check(image, principal, Operation::Alter, ResourceRef::Cluster).map(|()| MarkerGrant(()))
    }

    /// For a request that this node sends to itself, as it would to another node.
    pub fn authorize_self(&self) -> NodeGrant {
        NodeGrant(self.node)
    }

    pub fn authorize_cluster(&self, image: &Image, principal: &Principal) -> Result<ClusterGrant, Refusal> {
        self.check(image, principal, Operation::Describe, ResourceRef::Cluster).map(|()| ClusterGrant(()))
    }

    /// This takes a node's certificate even where clients need no credential. No ACL gives a client a node's rights.
    pub fn authorize_node(&self, image: &Image, principal: &Principal) -> Result<NodeGrant, Refusal> {
        let node = principal.node().filter(|node| !image.removed.contains(node));
        node.map(NodeGrant)
            .ok_or_else(|| Refusal::new(ErrorCode::ClusterAuthorizationFailed, "only a node may ask this"))
    }
}

/// A node without metadata knows no users or ACLs. The client is then told to try again, and not that it has no right.
pub(super) fn check_has_metadata(image: &Image) -> Result<(), Refusal> {
    if image.version > 0 {
        Ok(())
    } else {
        Err(Refusal::new(ErrorCode::NotController, "the node has not yet reached a controller"))
    }
}
