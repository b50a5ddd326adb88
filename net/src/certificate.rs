//! Reads a certificate's names and expiry, and the entries of revocation lists. Nothing here verifies a signature: the TLS
//! handshake does that.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use abreast_record::NodeId;
use x509_parser::asn1_rs::ToDer;
use x509_parser::extensions::GeneralName;
use x509_parser::x509::{AttributeTypeAndValue, X509Name};

use crate::tls::{TlsError, certificates, node_name, revocation_lists, unusable};

/// The attributes that have a short name in a distinguished name, by their object identifiers.
const ATTRIBUTE_NAMES: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

/// How a revocation list names a certificate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CertificateId {
    /// The issuer's name, in DER.
    pub issuer: Vec<u8>,
    /// With no leading zeros.
    pub serial: Vec<u8>,
}

/// The certificates that the CRLs in a PEM file revoke.
pub fn revoked_certificates(pem: &[u8]) -> Result<Vec<CertificateId>, TlsError> {
    let mut all = Vec::new();
    for der in revocation_lists(pem)? {
        let (_, list) = x509_parser::parse_x509_crl(&der).map_err(unusable("revocation list"))?;
        let serials = list.iter_revoked_certificates().map(|revoked| revoked.serial().to_bytes_be());
        all.extend(serials.map(|serial| CertificateId { issuer: list.issuer().as_raw().into(), serial }));
    }
    Ok(all)
}

/// Whom a certificate was issued to, and when it expires.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertificateSubject {
    /// The subject's common name. In a client's certificate, this is the user's name.
    pub name: Option<String>,
    /// The whole subject, as Java writes it in the form of RFC 2253.
    pub distinguished_name: String,
    pub id: CertificateId,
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

/// Special characters are escaped, so that no value can pass for a further attribute.
fn attribute_text(attribute: &AttributeTypeAndValue<'_>) -> String {
    let id = attribute.attr_type().to_id_string();
    let name = ATTRIBUTE_NAMES.iter().find(|(known, _)| *known == id).map(|(_, name)| *name);
    let (Some(name), Ok(value)) = (name, attribute.as_str()) else {
        let der = attribute.attr_value().to_der_vec().unwrap_or_default();
        return der.iter().fold(format!("{}=#", name.unwrap_or(&id)), |text, byte| format!("{text}{byte:02x}"));
    };
    let inner = value.len() - value.trim_start_matches(' ').len()..value.trim_end_matches(' ').len();
    value.char_indices().fold(format!("{name}="), |mut text, (at, character)| {
        text.extend((",=+<>#;\"\\".contains(character) || !inner.contains(&at)).then_some('\\'));
        text.push(character);
        text
    })
}

fn distinguished_name(name: &X509Name<'_>) -> String {
    let mut parts: Vec<_> =
        name.iter().map(|part| part.iter().map(attribute_text).collect::<Vec<_>>().join("+")).collect();
    parts.reverse();
    parts.join(",")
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
            distinguished_name: distinguished_name(parsed.subject()),
            id: CertificateId { issuer: parsed.issuer().as_raw().into(), serial: parsed.serial.to_bytes_be() },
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
