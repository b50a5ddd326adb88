//! Who is at the other end of a connection.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use abreast_net::certificate::CertificateSubject;
use abreast_record::NodeId;

/// What a client has proved about itself.
#[derive(Clone, Debug)]
pub(super) enum Identity {
    /// The client has shown no certificate and has not logged in.
    Anonymous,
    Node(NodeId),
    Certificate {
        user: Arc<str>,
        expires: SystemTime,
    },
    Password {
        user: Arc<str>,
        /// Tells this user from a later user of the same name.
        serial: u64,
    },
}

/// The other end of a connection: a user, a node or an anonymous client, and its address.
#[derive(Clone, Debug)]
pub struct Principal {
    pub(super) identity: Identity,
    pub address: IpAddr,
    /// When the client connected, or logged in.
    pub connected_at: std::time::Instant,
}

impl Principal {
    /// `certificate` is the client certificate that the TLS handshake verified, if the client sent one.
    pub fn new(address: IpAddr, certificate: Option<&[u8]>) -> Principal {
        let identity = match certificate.and_then(CertificateSubject::of) {
            Some(CertificateSubject { node: Some(node), .. }) => Identity::Node(node),
            Some(CertificateSubject { name: Some(user), expires, .. }) => {
                Identity::Certificate { user: user.into(), expires }
            }
            _ => Identity::Anonymous,
        };
        Principal { identity, address: address.to_canonical(), connected_at: std::time::Instant::now() }
    }

    pub fn is_anonymous(&self) -> bool {
        matches!(self.identity, Identity::Anonymous)
    }

    /// The node whose certificate the client has shown, if it has shown a node's.
    pub fn node(&self) -> Option<NodeId> {
        if let Identity::Node(node) = self.identity { Some(node) } else { None }
    }
}
