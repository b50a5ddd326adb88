//! Making a cluster's certificate authority, and certificates from it.

use abreast_record::{ClusterId, NodeId};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};

use crate::tls::{ANY_NODE, TlsError, node_name, unusable};

/// A certificate and its private key, in PEM.
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

pub struct Authority {
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub fn generate(cluster: ClusterId) -> Result<Authority, TlsError> {
        let failed = unusable("new CA certificate");
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("Abreast cluster {cluster}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate().map_err(&failed)?;
        Ok(Authority {
            certificate: params.self_signed(&key).map_err(&failed)?.pem(),
            issuer: Issuer::new(params, key),
        })
    }

    pub fn issue_node(&self, node: NodeId) -> Result<Issued, TlsError> {
        let failed = unusable("new node certificate");
        let mut params = CertificateParams::new([node_name(node), ANY_NODE.to_owned()]).map_err(&failed)?;
        params.distinguished_name.push(DnType::CommonName, node_name(node));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate().map_err(&failed)?;
        Ok(Issued {
            certificate: params.signed_by(&key, &self.issuer).map_err(&failed)?.pem(),
            key: key.serialize_pem(),
        })
    }
}
