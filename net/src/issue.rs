//! Creates a cluster's certificate authority (CA), and issues and revokes certificates with it.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use abreast_record::{ClusterId, NodeId};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, DnType, IsCa, Issuer, KeyIdMethod, KeyPair,
    KeyUsagePurpose, RevokedCertParams,
};

use crate::certificate::{CertificateId, CertificateSubject, revoked_certificates};
use crate::tls::{ANY_NODE, DOMAIN, TlsError, certificates, node_name, revocation_lists, unusable};

pub const DAY: Duration = Duration::from_secs(86_400);
pub(crate) const CA_VALIDITY_DAYS: u32 = 30 * 365;

/// A certificate and its private key, in PEM.
pub struct IssuedCertificate {
    pub certificate: String,
    pub key: String,
}

/// A cluster's CA: its certificate in PEM, and the key that signs node and user certificates.
pub struct Authority {
    /// While the CA is being replaced, this has both the old and the new one.
    pub certificate: String,
    /// In DER.
    own_certificate: Vec<u8>,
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

fn new_key() -> Result<KeyPair, TlsError> {
    KeyPair::generate().map_err(unusable("new key"))
}

impl Authority {
    pub fn generate(cluster: ClusterId) -> Result<Authority, TlsError> {
        Authority::generate_named(format!("Abreast cluster {cluster}"))
    }

    /// A CA to replace the cluster's first. Its name differs, because some clients choose among CAs by name alone.
    pub fn generate_successor(cluster: ClusterId) -> Result<Authority, TlsError> {
        Authority::generate_named(format!(
            "Abreast cluster {cluster}, {}",
            abreast_record::unix_millis(SystemTime::now())
        ))
    }

    fn generate_named(name: String) -> Result<Authority, TlsError> {
        Authority::with_key(&name, new_key()?)
    }

    pub(crate) fn with_key(name: &str, key: KeyPair) -> Result<Authority, TlsError> {
        let sign = || {
            let mut params = certificate_params(name, Vec::new(), SystemTime::now() + DAY * CA_VALIDITY_DAYS)?;
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            Ok(params.self_signed(&key)?.pem())
        };
        Authority::from_pem(sign().map_err(unusable::<rcgen::Error>("new CA certificate"))?, &key.serialize_pem())
    }

    /// `certificate` may hold several CAs. The one that `key` belongs to signs.
    pub fn from_pem(certificate: String, key: &str) -> Result<Authority, TlsError> {
        let key = KeyPair::from_pem(key).map_err(unusable("CA key"))?;
        for der in certificates(certificate.as_bytes(), "CA certificate")? {
            let (_, parsed) = x509_parser::parse_x509_certificate(&der).map_err(unusable("CA certificate"))?;
            if *parsed.public_key().subject_public_key.data == *key.public_key_raw() {
                let issuer = Issuer::from_ca_cert_der(&der, key).map_err(unusable("CA certificate"))?;
                return Ok(Authority { certificate, own_certificate: der.to_vec(), issuer });
            }
        }
        Err(unusable("CA key")("it does not belong to the CA certificate"))
    }

    /// The certificate of the CA that signs, in PEM, without the others.
    pub fn own_certificate(&self) -> String {
        pem::encode_config(
            &pem::Pem::new("CERTIFICATE", &*self.own_certificate),
            pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
        )
    }

    fn subject(&self) -> Result<CertificateSubject, TlsError> {
        CertificateSubject::of(&self.own_certificate).ok_or_else(|| unusable("CA certificate")("it is not X.509"))
    }

    /// The id that a certificate from this CA has, if it has this serial number.
    pub fn id_for(&self, serial: Vec<u8>) -> Result<CertificateId, TlsError> {
        Ok(CertificateId { issuer: self.subject()?.id.issuer, serial })
    }

    /// Adds a certificate to this CA's list in a PEM file of CRLs, and returns the new text of that file.
    pub fn revoke(&self, lists: &[u8], id: CertificateId) -> Result<String, TlsError> {
        let subject = self.subject()?;
        if id.issuer != subject.id.issuer {
            return Err(unusable("certificate")("it is not from the cluster's present CA"));
        }
        let mut text = String::new();
        for der in revocation_lists(lists)? {
            let (_, list) = x509_parser::parse_x509_crl(&der).map_err(unusable("revocation list"))?;
            if list.issuer().as_raw() != id.issuer {
                text += &pem::encode(&pem::Pem::new("X509 CRL", der.to_vec()));
            }
        }
        let own = revoked_certificates(lists)?.into_iter().filter(|old| old.issuer == id.issuer).map(|old| old.serial);
        let serials: BTreeSet<_> = own.chain([id.serial.clone()]).collect();
        let now = SystemTime::now();
        let entry = |serial: Vec<u8>| RevokedCertParams {
            serial_number: serial.into(),
            revocation_time: now.into(),
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: (now - DAY).into(),
            next_update: subject.expires.into(),
            crl_number: (serials.len() as u64).into(),
            issuing_distribution_point: None,
            revoked_certs: serials.into_iter().map(entry).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        // The CAs of the first release do not have the key usage for CRLs. Nodes do not ask for it, but rcgen would. So the
        // signer here has the CA's name and key, and no key usages.
        let name = subject.name.unwrap_or_default();
        let sign =
            || list.signed_by(&Issuer::new(certificate_params(&name, Vec::new(), now)?, self.issuer.key()))?.pem();
        Ok(text + &sign().map_err(unusable::<rcgen::Error>("new revocation list"))?)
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
        self.issue_node_with_key(node, hosts, expires, new_key()?)
    }

    pub(crate) fn issue_node_with_key(
        &self,
        node: NodeId,
        hosts: &[String],
        expires: SystemTime,
        key: KeyPair,
    ) -> Result<IssuedCertificate, TlsError> {
        if let Some(host) = hosts.iter().find(|host| host.to_ascii_lowercase().contains(DOMAIN)) {
            return Err(unusable("host name")(format!("{host} is in {DOMAIN}, whose names give a node its rights")));
        }
        let names = [node_name(node), ANY_NODE.to_owned()].into_iter().chain(hosts.iter().cloned()).collect();
        self.issue(certificate_params(&node_name(node), names, expires), vec![ServerAuth, ClientAuth], key)
    }

    /// A user's certificate has no host name, so it cannot be mistaken for a node's, whatever the user's name is.
    pub fn issue_user(&self, user: &str, expires: SystemTime) -> Result<IssuedCertificate, TlsError> {
        self.issue(certificate_params(user, Vec::new(), expires), vec![ClientAuth], new_key()?)
    }

    fn issue(
        &self,
        params: Result<CertificateParams, rcgen::Error>,
        purposes: Vec<rcgen::ExtendedKeyUsagePurpose>,
        key: KeyPair,
    ) -> Result<IssuedCertificate, TlsError> {
        let issue = || {
            let mut params = params?;
            // Strict verifiers, such as Python's, require the identifier of the key that signed the certificate.
            params.use_authority_key_identifier_extension = true;
            params.extended_key_usages = purposes;
            Ok(IssuedCertificate { certificate: params.signed_by(&key, &self.issuer)?.pem(), key: key.serialize_pem() })
        };
        issue().map_err(unusable::<rcgen::Error>("new certificate"))
    }
}
