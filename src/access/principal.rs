//! Who is at the other end of a connection.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use abreast_config::Listener;
use abreast_net::certificate::{CertificateId, CertificateSubject};
use abreast_record::NodeId;

use crate::metadata::{ANONYMOUS, check_user_name, quoted};

/// What a client has proved about itself.
#[derive(Clone, Debug)]
pub(super) enum Identity {
    /// The client has shown no certificate and has not logged in.
    Anonymous,
    Node(NodeId),
    Certificate {
        user: Arc<str>,
        id: Arc<CertificateId>,
        expires: SystemTime,
    },
    Password {
        user: Arc<str>,
        /// Tells this user from a later user of the same name.
        serial: u64,
    },
    Token {
        user: Arc<str>,
    },
    /// A user of the listener's `sasl.jaas.config`.
    Jaas {
        user: Arc<str>,
    },
}

/// The other end of a connection: a user, a node or an anonymous client, its address, and the listener that it came by.
#[derive(Clone, Debug)]
pub struct Principal {
    pub(super) identity: Identity,
    pub address: IpAddr,
    pub listener: Arc<Listener>,
    /// When the client connected, or first logged in.
    pub connected_at: Instant,
    /// When the token with which the client has logged in is no longer accepted.
    pub token_expires: Option<SystemTime>,
}

impl Principal {
    pub fn anonymous(address: IpAddr, listener: Arc<Listener>) -> Principal {
        let address = address.to_canonical();
        Principal {
            identity: Identity::Anonymous,
            address,
            listener,
            connected_at: Instant::now(),
            token_expires: None,
        }
    }

    /// `certificate` is the one that the TLS handshake has verified against the cluster's own CA, if the client sent one.
    /// Only that CA can give a node's rights.
    pub fn with_cluster_certificate(self, certificate: Option<&[u8]>) -> Principal {
        let identity = match certificate.and_then(CertificateSubject::of) {
            Some(CertificateSubject { node: Some(node), .. }) => Identity::Node(node),
            Some(CertificateSubject { name: Some(user), id, expires, .. }) => {
                Identity::Certificate { user: user.into(), id: id.into(), expires }
            }
            _ => Identity::Anonymous,
        };
        Principal { identity, ..self }
    }

    /// `certificate` is the one that the listener's TLS handshake has verified, if the client sent one. The error says why
    /// the certificate names no user.
    pub fn with_listener_certificate(self, certificate: Option<&[u8]>) -> Result<Principal, String> {
        let Some(certificate) = certificate.filter(|_| self.listener.takes_certificates) else { return Ok(self) };
        let settings = &self.listener.settings;
        if settings.truststore.is_none() && settings.principal_rules.is_none() {
            return Ok(self.with_cluster_certificate(Some(certificate)));
        }
        let CertificateSubject { distinguished_name, id, expires, .. } =
            CertificateSubject::of(certificate).ok_or("the client's certificate cannot be read")?;
        let user = match &settings.principal_rules {
            Some(rules) => rules.apply(&distinguished_name).ok_or_else(|| {
                format!("no rule of ssl.principal.mapping.rules matches {}", quoted(&distinguished_name))
            })?,
            None => distinguished_name,
        };
        check_user_name(&user)?;
        Ok(Principal { identity: Identity::Certificate { user: user.into(), id: id.into(), expires }, ..self })
    }

    pub fn is_anonymous(&self) -> bool {
        matches!(self.identity, Identity::Anonymous)
    }

    /// The name of the user, which is `ANONYMOUS` before a login. `None` for a node.
    pub fn user_name(&self) -> Option<&str> {
        match &self.identity {
            Identity::Anonymous => Some(ANONYMOUS),
            Identity::Node(_) => None,
            Identity::Certificate { user, .. }
            | Identity::Password { user, .. }
            | Identity::Token { user }
            | Identity::Jaas { user } => Some(user),
        }
    }

    /// The node whose certificate the client has shown, if it has shown a node's.
    pub fn node(&self) -> Option<NodeId> {
        if let Identity::Node(node) = self.identity { Some(node) } else { None }
    }
}
