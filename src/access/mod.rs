//! Who a client is, and what it may do. The native protocol, Kafka's and HTTP all ask the one [`Guard`].

mod acls;
mod gate;
mod users;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::NodeSettings;
use abreast_net::access::{CLUSTER_NAME, Operation, ResourceKind};
use abreast_net::certificate::CertificateSubject;
use abreast_net::scram::{Challenge, Greeting, Mechanism};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::NodeId;
pub use acls::{Acls, describe_acl};
pub use gate::Place;
pub use users::{Users, check_user_name};

use self::acls::Wish;
use self::gate::{FAILURE_WINDOW, Gate};
use crate::controller::{Image, shown};
use crate::replica::Counter;

pub const ANONYMOUS: &str = "ANONYMOUS";
/// A connection that must log in is closed if it has not by then.
pub const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
const FAILURE_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
enum Who {
    /// It has shown nothing.
    Stranger,
    Node(NodeId),
    Certified {
        user: Arc<str>,
        expires: SystemTime,
    },
    LoggedIn {
        user: Arc<str>,
        serial: u64,
    },
}

/// The other end of a connection.
#[derive(Clone, Debug)]
pub struct Visitor {
    who: Who,
    pub address: IpAddr,
}

impl Visitor {
    /// `certificate` is the one that the TLS handshake has verified, if it met one.
    pub fn new(address: IpAddr, certificate: Option<&[u8]>) -> Visitor {
        let who = match certificate.and_then(CertificateSubject::of) {
            Some(CertificateSubject { node: Some(node), .. }) => Who::Node(node),
            Some(CertificateSubject { name: Some(user), expires, .. }) => Who::Certified { user: user.into(), expires },
            _ => Who::Stranger,
        };
        Visitor { who, address: address.to_canonical() }
    }

    pub fn is_stranger(&self) -> bool {
        matches!(self.who, Who::Stranger)
    }

    pub fn node(&self) -> Option<NodeId> {
        if let Who::Node(node) = self.who { Some(node) } else { None }
    }
}

/// What an operation is on.
#[derive(Clone, Copy)]
pub enum On<'a> {
    Cluster,
    Topic(&'a str),
    /// The client gave only its id, which is easy to guess, and so is not told its name.
    TopicById(&'a str),
    Group(&'a str),
    /// At least one.
    SomeTopic,
}

pub struct Guard {
    is_enforcing: bool,
    allows_anonymous: bool,
    super_users: Vec<String>,
    gate: Arc<Gate>,
    pub failed_logins: Counter,
    pub refused_connections: Counter,
    pub denied_requests: Counter,
}

fn unauthenticated(message: impl ToString) -> Refusal {
    Refusal::new(ErrorCode::SaslAuthenticationFailed, message)
}

impl Guard {
    pub fn new(settings: &NodeSettings) -> Guard {
        Guard {
            is_enforcing: settings.authentication,
            allows_anonymous: settings.allow_anonymous,
            super_users: settings.super_users.clone().map(|users| users.0).unwrap_or_default(),
            gate: Gate::new(settings.max_connections_per_address),
            failed_logins: Counter::default(),
            refused_connections: Counter::default(),
            denied_requests: Counter::default(),
        }
    }

    pub fn admit(&self, address: IpAddr) -> Result<Place, String> {
        self.gate.admit(address.to_canonical()).inspect_err(|_| self.refused_connections.add(1))
    }

    /// The user whose ACLs apply, or `None` if the visitor may do anything. It holds only for as long as what the
    /// visitor has shown does, so a deleted user's open connections lose their rights too.
    fn user<'a>(&self, image: &Image, visitor: &'a Visitor) -> Result<Option<&'a str>, Refusal> {
        let user = match &visitor.who {
            _ if !self.is_enforcing => return Ok(None),
            Who::Node(node) if image.removed.contains(node) => {
                return Err(unauthenticated(crate::controller::removed(*node).message));
            }
            Who::Node(_) => return Ok(None),
            Who::Stranger if self.allows_anonymous => ANONYMOUS,
            Who::Stranger => {
                return Err(unauthenticated("this cluster takes a client certificate, or a user and password"));
            }
            Who::Certified { expires, .. } if SystemTime::now() > *expires => {
                return Err(unauthenticated("the client's certificate has expired"));
            }
            Who::LoggedIn { user, serial } if image.users.serial(user) != Some(*serial) => {
                return Err(unauthenticated(format!("user {} has been deleted", shown(user))));
            }
            Who::Certified { user, .. } | Who::LoggedIn { user, .. } => user,
        };
        Ok(Some(user).filter(|user| !self.super_users.iter().any(|name| name == user)))
    }

    /// Fails for a visitor who has to log in first.
    pub fn check_known(&self, image: &Image, visitor: &Visitor) -> Result<(), Refusal> {
        self.user(image, visitor).map(drop)
    }

    pub fn permits(&self, image: &Image, visitor: &Visitor, operation: Operation, on: On<'_>) -> bool {
        let user = match self.user(image, visitor) {
            Ok(Some(user)) => user,
            // It may be one that has been removed.
            Ok(None) if self.is_enforcing && visitor.node().is_some() => return check_started(image).is_ok(),
            unbound => return unbound.is_ok(),
        };
        let wish = |kind| Wish { user, address: visitor.address, operation, kind };
        match on {
            On::Cluster => image.acls.grant(wish(ResourceKind::Cluster), CLUSTER_NAME),
            On::Topic(name) | On::TopicById(name) => image.acls.grant(wish(ResourceKind::Topic), name),
            On::Group(name) => image.acls.grant(wish(ResourceKind::Group), name),
            On::SomeTopic => image.acls.grant_anywhere(wish(ResourceKind::Topic)),
        }
    }

    pub fn check(&self, image: &Image, visitor: &Visitor, operation: Operation, on: On<'_>) -> Result<(), Refusal> {
        if self.permits(image, visitor, operation, on) {
            return Ok(());
        }
        let user = shown(self.user(image, visitor)?.unwrap_or_default());
        check_started(image)?;
        let (code, what) = match on {
            On::Cluster => (ErrorCode::ClusterAuthorizationFailed, "the cluster".to_owned()),
            On::Topic(name) => (ErrorCode::TopicAuthorizationFailed, format!("topic {}", shown(name))),
            On::TopicById(_) => (ErrorCode::TopicAuthorizationFailed, "this topic".to_owned()),
            On::Group(name) => (ErrorCode::GroupAuthorizationFailed, format!("group {}", shown(name))),
            On::SomeTopic => (ErrorCode::ClusterAuthorizationFailed, "any topic".to_owned()),
        };
        self.denied_requests.add(1);
        let message = format!("user {user} is not allowed {operation} on {what}");
        tracing::debug!("{message}, and asked from {}", visitor.address);
        Err(Refusal::new(code, message))
    }

    /// Answers SCRAM's first message. With no `mechanism` asked for, it takes the strongest that the user has.
    pub fn challenge(&self, image: &Image, mechanism: Option<Mechanism>, message: &[u8]) -> Result<Challenge, Refusal> {
        check_started(image)?;
        let greeting = Greeting::parse(message).ok_or_else(|| unauthenticated("the first message is not SCRAM's"))?;
        let verifier = image.users.verifier(&greeting.user, mechanism);
        Ok(greeting.challenge(verifier))
    }

    /// Judges its second. Returns who the visitor now is, and the last message for it.
    pub async fn conclude(
        &self,
        image: &Image,
        address: IpAddr,
        challenge: &Challenge,
        message: &[u8],
    ) -> Result<(Visitor, String), Refusal> {
        let user = &challenge.greeting.user;
        // The password may have changed since the challenge.
        let is_current = || image.users.get(user).contains(&challenge.verifier);
        self.attempt(image, address, user, || challenge.judge(message).filter(|_| is_current())).await
    }

    /// For HTTP, where the password itself arrives.
    pub async fn log_in(&self, image: &Image, address: IpAddr, user: &str, password: &str) -> Result<Visitor, Refusal> {
        check_started(image)?;
        let accepts = || image.users.verifier(user, None).accepts(password).then_some(());
        Ok(self.attempt(image, address, user, accepts).await?.0)
    }

    async fn attempt<T>(
        &self,
        image: &Image,
        address: IpAddr,
        user: &str,
        prove: impl FnOnce() -> Option<T>,
    ) -> Result<(Visitor, T), Refusal> {
        let (now, address) = (Instant::now(), address.to_canonical());
        let message = if self.gate.is_barred(now, address, user) {
            format!("too many logins from {address} have failed; wait {} seconds", FAILURE_WINDOW.as_secs())
        } else if let Some((proven, serial)) = prove().zip(image.users.serial(user)) {
            return Ok((Visitor { who: Who::LoggedIn { user: user.into(), serial }, address }, proven));
        } else {
            self.gate.note_failure(now, address, user);
            // A name that is nobody's may be a password that was typed in its place.
            let name = if image.users.get(user).is_empty() {
                "an unknown user".into()
            } else {
                format!("user {}", shown(user))
            };
            tracing::warn!("a login from {address} as {name} failed");
            "the user or the password is wrong".into()
        };
        self.failed_logins.add(1);
        tokio::time::sleep(FAILURE_DELAY).await;
        Err(unauthenticated(message))
    }
}

/// Without metadata a node knows no users or ACLs, which is no reason to tell a client that it has no right.
fn check_started(image: &Image) -> Result<(), Refusal> {
    if image.version > 0 {
        Ok(())
    } else {
        Err(Refusal::new(ErrorCode::NotController, "the node has not yet reached a controller"))
    }
}
