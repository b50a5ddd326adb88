//! TLS for Kafka's clients and for HTTP. A listener may have a certificate of its own, and trust CAs of its own.

use rustls::ServerConfig;
use rustls::version::{TLS12, TLS13};
use x509_parser::x509::X509Version;

use crate::tls::{TlsError, certificates, client_verifier, private_key, provider, unusable};

/// What a listener's TLS is made from. All the files are in PEM.
pub struct ListenerTls<'a> {
    /// The listener's certificate, followed by its intermediates.
    pub certificate: &'a [u8],
    pub key: &'a [u8],
    /// The CAs of clients' certificates. `None` if clients are not asked for a certificate.
    pub client_authority: Option<&'a [u8]>,
    pub requires_certificate: bool,
    pub revocations: &'a [u8],
    pub tls_1_2: bool,
    pub tls_1_3: bool,
}

impl ListenerTls<'_> {
    pub fn build(&self) -> Result<ServerConfig, TlsError> {
        let versions = [(self.tls_1_3, &TLS13), (self.tls_1_2, &TLS12)];
        let versions: Vec<_> = versions.into_iter().filter_map(|(is_on, version)| is_on.then_some(version)).collect();
        let builder = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&versions);
        let builder = builder.map_err(unusable("TLS library"))?;
        let builder = match self.client_authority {
            None => builder.with_no_client_auth(),
            Some(authority) => {
                let verifier = client_verifier(authority, self.revocations)?;
                let verifier = if self.requires_certificate { verifier } else { verifier.allow_unauthenticated() };
                builder.with_client_cert_verifier(verifier.build().map_err(unusable("revocation list"))?)
            }
        };
        let chain = certificates(self.certificate, "certificate")?;
        if x509_parser::parse_x509_certificate(&chain[0]).is_ok_and(|(_, parsed)| parsed.version() != X509Version::V3) {
            return Err(unusable("certificate")(
                "it is not of X.509 version 3; sign it with extensions, such as subjectAltName",
            ));
        }
        builder.with_single_cert(chain, private_key(self.key, "key")?).map_err(unusable("key"))
    }
}

/// TLS for this node as a client of Kafka's protocol. `identity` is a certificate with its key, in PEM.
pub fn client_config(roots: rustls::RootCertStore, identity: Option<&[u8]>) -> Result<rustls::ClientConfig, TlsError> {
    let builder = rustls::ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(unusable("TLS library"))?.with_root_certificates(roots);
    let Some(identity) = identity else { return Ok(builder.with_no_client_auth()) };
    let chain = certificates(identity, "client certificate")?;
    builder.with_client_auth_cert(chain, private_key(identity, "client's key")?).map_err(unusable("client's key"))
}

/// The CAs in a PEM file.
pub fn authorities_in(pem: &[u8]) -> Result<Vec<rustls::pki_types::CertificateDer<'static>>, TlsError> {
    certificates(pem, "truststore")
}
