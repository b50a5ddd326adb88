//! A company's own PKI, for the tests: a root CA, and an intermediate CA that issues certificates.

use std::time::SystemTime;

use abreast_net::certificate::CertificateSubject;
use abreast_net::issue::DAY;
use rcgen::*;

use crate::credentials::Pem;

pub struct Company {
    pub root: String,
    intermediate: String,
    issuer: Issuer<'static, KeyPair>,
}

fn params(subject: &[(DnType, &str)], hosts: &[&str]) -> CertificateParams {
    let mut params = CertificateParams::new(hosts.iter().map(|&host| host.into()).collect::<Vec<String>>()).unwrap();
    params.distinguished_name = DistinguishedName::new();
    subject.iter().for_each(|(kind, value)| params.distinguished_name.push(kind.clone(), *value));
    params
}

impl Company {
    pub fn new() -> Company {
        let [(root, root_key), (intermediate, key)] = ["Root", "Intermediate"].map(|name| {
            let mut params = params(&[(DnType::CommonName, name)], &[]);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            (params, KeyPair::generate().unwrap())
        });
        Company {
            root: root.self_signed(&root_key).unwrap().pem(),
            intermediate: intermediate.signed_by(&key, &Issuer::new(root, root_key)).unwrap().pem(),
            issuer: Issuer::new(intermediate, key),
        }
    }

    /// The key, the certificate and the intermediate. The subject is `CN=name,OU=unit,O=Shop`.
    pub fn issue(&self, name: &str, unit: &str, hosts: &[&str]) -> Pem {
        let subject =
            [(DnType::OrganizationName, "Shop"), (DnType::OrganizationalUnitName, unit), (DnType::CommonName, name)];
        let key = KeyPair::generate().unwrap();
        let certificate = params(&subject, hosts).signed_by(&key, &self.issuer).unwrap();
        (key.serialize_pem() + &certificate.pem() + &self.intermediate).into_bytes()
    }

    /// A CRL with this one certificate.
    pub fn revoke(&self, certificate: &Pem) -> String {
        let now = SystemTime::now();
        let serial_number = CertificateSubject::in_pem(certificate).unwrap().id.serial.into();
        let list = CertificateRevocationListParams {
            this_update: now.into(),
            next_update: (now + DAY).into(),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: vec![RevokedCertParams {
                serial_number,
                revocation_time: now.into(),
                reason_code: None,
                invalidity_date: None,
            }],
            key_identifier_method: KeyIdMethod::Sha256,
        };
        list.signed_by(&self.issuer).unwrap().pem().unwrap()
    }
}
