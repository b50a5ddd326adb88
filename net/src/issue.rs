//! Making a cluster's certificate authority, and certificates from it.

use std::time::{Duration, SystemTime};

use abreast_record::{ClusterId, NodeId};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};

use crate::tls::{ANY_NODE, DOMAIN, TlsError, node_name, unusable};

pub const DAY: Duration = Duration::from_secs(86_400);
const AUTHORITY_DAYS: u32 = 30 * 365;

/// A certificate and its private key, in PEM.
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

pub struct Authority {
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

fn terms(name: &str, hosts: Vec<String>, expires: SystemTime) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    // A host whose clock is behind must not find it too new.
    (params.not_before, params.not_after) = ((SystemTime::now().min(expires) - DAY).into(), expires.into());
    Ok(params)
}

impl Authority {
    pub fn generate(cluster: ClusterId) -> Result<Authority, TlsError> {
        let generate = || {
            let mut params =
                terms(&format!("Abreast cluster {cluster}"), Vec::new(), SystemTime::now() + DAY * AUTHORITY_DAYS)?;
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            let key = KeyPair::generate()?;
            Ok(Authority { certificate: params.self_signed(&key)?.pem(), issuer: Issuer::new(params, key) })
        };
        generate().map_err(unusable::<rcgen::Error>("new CA certificate"))
    }

    pub fn from_pem(certificate: String, key: &str) -> Result<Authority, TlsError> {
        let key = KeyPair::from_pem(key).map_err(unusable("CA key"))?;
        let der = crate::tls::certificates(certificate.as_bytes(), "CA certificate")?.swap_remove(0);
        let (_, parsed) = x509_parser::parse_x509_certificate(&der).map_err(unusable("CA certificate"))?;
        if *parsed.public_key().subject_public_key.data != *key.public_key_raw() {
            return Err(unusable("CA key")("it does not belong to the CA certificate"));
        }
        Ok(Authority { issuer: Issuer::from_ca_cert_der(&der, key).map_err(unusable("CA certificate"))?, certificate })
    }

    /// In PEM.
    pub fn key(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    /// `hosts` are the names and addresses by which Kafka's clients and browsers will reach the node.
    pub fn issue_node(&self, node: NodeId, hosts: &[String], expires: SystemTime) -> Result<Issued, TlsError> {
        if let Some(host) = hosts.iter().find(|host| host.to_ascii_lowercase().contains(DOMAIN)) {
            return Err(unusable("host name")(format!("{host} is in {DOMAIN}, whose names give a node its rights")));
        }
        let names = [node_name(node), ANY_NODE.to_owned()].into_iter().chain(hosts.iter().cloned()).collect();
        self.issue(terms(&node_name(node), names, expires), vec![ServerAuth, ClientAuth])
    }

    /// It bears no host name, and so passes for no node, whatever the user is called.
    pub fn issue_user(&self, user: &str, expires: SystemTime) -> Result<Issued, TlsError> {
        self.issue(terms(user, Vec::new(), expires), vec![ClientAuth])
    }

    fn issue(
        &self,
        params: Result<CertificateParams, rcgen::Error>,
        purposes: Vec<rcgen::ExtendedKeyUsagePurpose>,
    ) -> Result<Issued, TlsError> {
        let issue = || {
            let (mut params, key) = (params?, KeyPair::generate()?);
            // Strict verifiers, such as Python's, want to be told which key signed.
            (params.extended_key_usages, params.use_authority_key_identifier_extension) = (purposes, true);
            Ok(Issued { certificate: params.signed_by(&key, &self.issuer)?.pem(), key: key.serialize_pem() })
        };
        issue().map_err(unusable::<rcgen::Error>("new certificate"))
    }
}
