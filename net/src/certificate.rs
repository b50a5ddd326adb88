//! Reads a certificate's names and expiry. Nothing here verifies the certificate: the TLS handshake does that.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use abreast_record::NodeId;
use x509_parser::extensions::GeneralName;

use crate::tls::{TlsError, certificates, node_name, unusable};

/// Whom a certificate was issued to, and when it expires.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertificateSubject {
    /// The subject's common name. In a client's certificate, this is the user's name.
    pub name: Option<String>,
    /// The node id. It is read only from the subject alternative name that nodes verify, and never from the common
    /// name.
    pub node: Option<NodeId>,
    /// The host names and IP addresses that the certificate is valid for.
    pub hosts: Vec<String>,
    pub expires: SystemTime,
}

fn host(name: &GeneralName<'_>) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
        GeneralName::IPAddress(bytes) => {
            let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            Some(ipv4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
        }
        _ => None,
    }
}

fn parse_node_name(host: &str) -> Option<NodeId> {
    let id = NodeId(host.strip_prefix("node-")?.split('.').next()?.parse().ok()?);
    (node_name(id) == host).then_some(id)
}

impl CertificateSubject {
    pub fn of(der: &[u8]) -> Option<CertificateSubject> {
        let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
        let names = parsed.subject_alternative_name().ok()?;
        let hosts: Vec<String> = names.iter().flat_map(|names| &names.value.general_names).filter_map(host).collect();
        let seconds = u64::try_from(parsed.validity().not_after.timestamp()).unwrap_or(0);
        Some(CertificateSubject {
            name: parsed.subject().iter_common_name().next().and_then(|name| name.as_str().ok()).map(str::to_owned),
            node: hosts.iter().find_map(|host| parse_node_name(host)),
            expires: SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))?,
            hosts,
        })
    }

    /// Reads the first certificate in a PEM file.
    pub fn in_pem(pem: &[u8]) -> Result<CertificateSubject, TlsError> {
        CertificateSubject::of(&certificates(pem, "certificate")?[0])
            .ok_or_else(|| unusable("certificate")("it is not X.509"))
    }

    pub fn is_valid_for(&self, host: &str) -> bool {
        let host = host.parse::<IpAddr>().map_or_else(|_| host.to_ascii_lowercase(), |ip| ip.to_string());
        let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
        self.hosts.iter().any(|valid| *valid == host || Some(valid) == wildcard.as_ref())
    }
}
