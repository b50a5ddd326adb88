//! Derives the keys of a cluster's CA and of its nodes from a secret that the nodes share.
//!
//! Nodes of different releases must get the same CA from the same secret. So this derivation, and the CA's name, must never
//! change.

use std::num::NonZeroU32;
use std::time::SystemTime;

use abreast_record::NodeId;
use aws_lc_rs::encoding::{AsDer, Pkcs8V1Der};
use aws_lc_rs::{agreement, hmac, pbkdf2};
use rcgen::KeyPair;

use crate::issue::{Authority, CA_VALIDITY_DAYS, DAY, IssuedCertificate};
use crate::tls::{TlsError, unusable};

/// Makes each guess of a weak secret cost about as much as it costs a node to start.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
const AUTHORITY_NAME: &str = "Abreast cluster of a shared secret";

/// 256 random bits, as text.
pub fn random_secret() -> String {
    let mut bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut bytes).expect("the kernel gives random bytes");
    base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes)
}

fn key_for(master: &hmac::Key, purpose: &str) -> Result<KeyPair, TlsError> {
    let mut scalar = hmac::sign(master, purpose.as_bytes()).as_ref().to_vec();
    // A key of P-256 must be below the curve's order.
    scalar[0] &= 0x7f;
    let key = agreement::PrivateKey::from_private_key(&agreement::ECDH_P256, &scalar).map_err(unusable("secret"))?;
    let der: Pkcs8V1Der = key.as_der().map_err(unusable("secret"))?;
    KeyPair::try_from(der.as_ref()).map_err(unusable("secret"))
}

/// Returns the CA's certificate in PEM, and the certificate of `node` for `hosts`. The node's key is the same at each start.
pub fn certificates_from(
    secret: &str,
    node: NodeId,
    hosts: &[String],
) -> Result<(String, IssuedCertificate), TlsError> {
    let mut master = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ITERATIONS, AUTHORITY_NAME.as_bytes(), secret.as_bytes(), &mut master);
    let master = hmac::Key::new(hmac::HMAC_SHA256, &master);
    let authority = Authority::with_key(AUTHORITY_NAME, key_for(&master, "authority")?)?;
    let key = key_for(&master, &format!("node {node}"))?;
    let issued = authority.issue_node_with_key(node, hosts, SystemTime::now() + DAY * (CA_VALIDITY_DAYS - 1), key)?;
    Ok((authority.certificate, issued))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::Credentials;

    #[test]
    fn only_the_same_secret_gives_the_same_authority() {
        let derive = |secret, node| certificates_from(secret, NodeId(node), &[]).unwrap();
        let [(authority, first), (_, again), (_, second), (_, stranger)] =
            [derive("one", 1), derive("one", 1), derive("one", 2), derive("two", 2)];
        let is_trusted = |issued: &IssuedCertificate| {
            Credentials::from_pem(NodeId(2), authority.as_bytes(), issued.certificate.as_bytes(), issued.key.as_bytes())
                .is_ok()
        };
        assert!(is_trusted(&second) && !is_trusted(&stranger));
        assert!(first.key == again.key && first.key != second.key);
        let subject = crate::certificate::CertificateSubject::in_pem(authority.as_bytes()).unwrap();
        assert_eq!(subject.name.as_deref(), Some("Abreast cluster of a shared secret"));
        let der = pem::parse(&authority).unwrap().into_contents();
        let (_, parsed) = x509_parser::parse_x509_certificate(&der).unwrap();
        assert_eq!(parsed.public_key().subject_public_key.data[..5], [4, 53, 240, 195, 138]);
        let public_key = KeyPair::from_pem(&first.key).unwrap().public_key_raw()[..5].to_vec();
        assert_eq!(public_key, [4, 163, 22, 77, 108]);
    }
}
