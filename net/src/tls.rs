//! Who is trusted. A node's certificate comes from the cluster's own authority and bears two names: one that all
//! nodes share, which clients check, and one with its id, which other nodes check.

use std::sync::Arc;

use ::aws_lc_rs::hmac;
use abreast_record::NodeId;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

const ALPN: &[u8] = b"abreast";
pub const ANY_NODE: &str = "node.abreast.internal";

pub fn node_name(node: NodeId) -> String {
    format!("node-{node}.abreast.internal")
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("the {what} cannot be used: {cause}")]
pub struct TlsError {
    what: &'static str,
    cause: String,
}

pub(crate) fn unusable<E: ToString>(what: &'static str) -> impl Fn(E) -> TlsError {
    move |cause| TlsError { what, cause: cause.to_string() }
}

/// AES-128-GCM comes first, as the fastest suite on every CPU with AES instructions.
fn provider() -> Arc<CryptoProvider> {
    use aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256};
    let fastest = if has_only_narrow_vaes() {
        rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256
    } else {
        TLS13_AES_128_GCM_SHA256
    };
    let cipher_suites = vec![fastest, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() })
}

/// aws-lc uses the vector AES instructions only together with AVX-512. Without that, ring's use of them is faster.
fn has_only_narrow_vaes() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn certificates(pem: &[u8], what: &'static str) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(unusable(what))?;
    if found.is_empty() { Err(unusable(what)("it holds no PEM certificate")) } else { Ok(found) }
}

fn roots(authority_pem: &[u8]) -> Result<Arc<RootCertStore>, TlsError> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(authority_pem, "CA certificate")? {
        roots.add(certificate).map_err(unusable("CA certificate"))?;
    }
    Ok(Arc::new(roots))
}

fn bears_name(certificate: &CertificateDer<'_>, node: NodeId) -> bool {
    let (Ok(parsed), Ok(name)) = (webpki::EndEntityCert::try_from(certificate), ServerName::try_from(node_name(node)))
    else {
        return false;
    };
    parsed.verify_is_valid_for_subject_name(&name).is_ok()
}

/// Whether the other side proved in the handshake that it is this node.
pub fn is_node(connection: &quinn::Connection, node: NodeId) -> bool {
    let chain =
        connection.peer_identity().and_then(|identity| identity.downcast::<Vec<CertificateDer<'static>>>().ok());
    chain.is_some_and(|chain| chain.first().is_some_and(|certificate| bears_name(certificate, node)))
}

/// What the connecting side checks and presents.
#[derive(Clone)]
pub struct Trust {
    pub(crate) config: Arc<QuicClientConfig>,
    pub(crate) verifies: bool,
}

impl Trust {
    /// For a client, which accepts any node of this authority.
    pub fn authority(authority_pem: &[u8]) -> Result<Trust, TlsError> {
        Trust::new(client_builder()?.with_root_certificates(roots(authority_pem)?).with_no_client_auth(), true)
    }

    /// For a client with no authority to check against. It can connect only to loopback addresses.
    pub fn loopback_only() -> Result<Trust, TlsError> {
        let builder =
            client_builder()?.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(provider())));
        Trust::new(builder.with_no_client_auth(), false)
    }

    fn new(mut config: ClientConfig, verifies: bool) -> Result<Trust, TlsError> {
        config.alpn_protocols = vec![ALPN.to_vec()];
        Ok(Trust { config: Arc::new(config.try_into().map_err(unusable("TLS library"))?), verifies })
    }
}

fn client_builder() -> Result<rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier>, TlsError> {
    ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(unusable("TLS library"))
}

/// A node's certificate and key, for both accepting and connecting.
#[derive(Clone)]
pub struct Credentials {
    pub(crate) server: Arc<QuicServerConfig>,
    /// The same for every process of this node, and known to no other.
    pub(crate) secret: hmac::Key,
    pub trust: Trust,
}

impl Credentials {
    pub fn from_pem(node: NodeId, authority: &[u8], certificate: &[u8], key: &[u8]) -> Result<Credentials, TlsError> {
        let (roots, chain) = (roots(authority)?, certificates(certificate, "node certificate")?);
        let key = PrivateKeyDer::from_pem_slice(key).map_err(unusable("node key"))?;
        let secret = hmac::Key::new(hmac::HMAC_SHA256, key.secret_der());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).allow_unauthenticated();
        let verifier = verifier.build().map_err(unusable("CA certificate"))?;
        verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now()).map_err(unusable("node certificate"))?;
        if !bears_name(&chain[0], node) {
            return Err(unusable("node certificate")(format!("it was not issued to node {node}")));
        }
        let server = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let server = server.map_err(unusable("TLS library"))?.with_client_cert_verifier(verifier);
        let mut server = server.with_single_cert(chain.clone(), key.clone_key()).map_err(unusable("node key"))?;
        server.alpn_protocols = vec![ALPN.to_vec()];
        let client = client_builder()?.with_root_certificates(roots).with_client_auth_cert(chain, key);
        Ok(Credentials {
            secret,
            server: Arc::new(server.try_into().map_err(unusable("TLS library"))?),
            trust: Trust::new(client.map_err(unusable("node key"))?, true)?,
        })
    }
}

#[derive(Debug)]
struct AnyCertificate(Arc<CryptoProvider>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.0.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.0.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
