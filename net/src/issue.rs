//! Creates a cluster's certificate authority (CA), and issues certificates from it.

use std::time::{Duration, SystemTime};

use abreast_record::{ClusterId, NodeId};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};

use crate::tls::{ANY_NODE, DOMAIN, TlsError, node_name, unusable};

pub const DAY: Duration = Duration::from_secs(86_400);
const CA_VALIDITY_DAYS: u32 = 30 * 365;

/// A certificate and its private key, in PEM.
pub struct IssuedCertificate {
    pub certificate: String,
    pub key: String,
}

/// A cluster's CA: its certificate in PEM, and the key that signs node and user certificates.
pub struct Authority {
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

fn certificate_params(name: &str, hosts: Vec<String>, expires: SystemTime) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    // The certificate is backdated by a day, so that a host whose clock is behind still accepts it.
    params.not_before = (SystemTime::now().min(expires) - DAY).into();
    params.not_after = expires.into();
    Ok(params)
}

impl Authority {
    pub fn generate(cluster: ClusterId) -> Result<Authority, TlsError> {
        let generate = || {
            let mut params = certificate_params(
                &format!("Abreast cluster {cluster}"),
                Vec::new(),
                SystemTime::now() + DAY * CA_VALIDITY_DAYS,
            )?;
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

    /// The CA's private key, in PEM.
    pub fn key(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    /// `hosts` are the names and addresses by which Kafka's clients and browsers will reach the node.
    pub fn issue_node(
        &self,
        node: NodeId,
        hosts: &[String],
        expires: SystemTime,
    ) -> Result<IssuedCertificate, TlsError> {
        if let Some(host) = hosts.iter().find(|host| host.to_ascii_lowercase().contains(DOMAIN)) {
            return Err(unusable("host name")(format!("{host} is in {DOMAIN}, whose names give a node its rights")));
        }
        let names = [node_name(node), ANY_NODE.to_owned()].into_iter().chain(hosts.iter().cloned()).collect();
        self.issue(certificate_params(&node_name(node), names, expires), vec![ServerAuth, ClientAuth])
    }

    /// A user's certificate has no host name, so it cannot be mistaken for a node's, whatever the user's name is.
    pub fn issue_user(&self, user: &str, expires: SystemTime) -> Result<IssuedCertificate, TlsError> {
        self.issue(certificate_params(user, Vec::new(), expires), vec![ClientAuth])
    }

    fn issue(
        &self,
        params: Result<CertificateParams, rcgen::Error>,
        purposes: Vec<rcgen::ExtendedKeyUsagePurpose>,
    ) -> Result<IssuedCertificate, TlsError> {
        let issue = || {
            let mut params = params?;
            let key = KeyPair::generate()?;
            // Strict verifiers, such as Python's, require the identifier of the key that signed the certificate.
            params.use_authority_key_identifier_extension = true;
            params.extended_key_usages = purposes;
            Ok(IssuedCertificate { certificate: params.signed_by(&key, &self.issuer)?.pem(), key: key.serialize_pem() })
        };
        issue().map_err(unusable::<rcgen::Error>("new certificate"))
    }
}
