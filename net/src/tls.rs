//! TLS configuration. A node's certificate is issued by the cluster's own CA, and has two names. All nodes share the
//! first name, and clients verify it. The second name contains the node's id, and other nodes verify it.

use std::sync::{Arc, PoisonError, RwLock};

use ::aws_lc_rs::hmac;
use abreast_record::NodeId;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ClientCertVerifierBuilder, WebPkiClientVerifier};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

use crate::transport::Connection;

const ALPN: &[u8] = b"abreast";
pub(crate) const DOMAIN: &str = "abreast.internal";
/// The name that every node's certificate has.
pub const ANY_NODE: &str = "node.abreast.internal";

/// The name that only this node's certificate has.
pub fn node_name(node: NodeId) -> String {
    format!("node-{node}.{DOMAIN}")
}

/// The name that the server's certificate must have: that of `node`, or else that of any node.
pub(crate) fn server_name(node: Option<NodeId>) -> String {
    node.map_or(ANY_NODE.to_owned(), node_name)
}

/// A certificate, key or host name that cannot be used, and the reason.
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
pub(crate) fn provider() -> Arc<CryptoProvider> {
    use aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256};
    let fastest = if has_vaes_without_avx512() {
        rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256
    } else {
        TLS13_AES_128_GCM_SHA256
    };
    let mut cipher_suites = vec![fastest, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256];
    // Some Kafka clients still default to TLS 1.2.
    cipher_suites.extend(aws_lc_rs::DEFAULT_CIPHER_SUITES.iter().filter(|suite| suite.tls13().is_none()));
    Arc::new(CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() })
}

/// aws-lc uses the vector AES instructions only together with AVX-512. On a CPU that has them without AVX-512, ring is
/// faster.
fn has_vaes_without_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn strip_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

/// The parser's error is discarded, because its text may quote the key.
pub(crate) fn private_key(pem: &[u8], what: &'static str) -> Result<PrivateKeyDer<'static>, TlsError> {
    PrivateKeyDer::from_pem_slice(strip_bom(pem)).map_err(|_| unusable(what)("it holds no unencrypted PEM private key"))
}

pub(crate) fn certificates(pem: &[u8], what: &'static str) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(strip_bom(pem)).collect::<Result<_, _>>().map_err(unusable(what))?;
    if found.is_empty() { Err(unusable(what)("it holds no PEM certificate")) } else { Ok(found) }
}

/// The revocation lists (CRLs) in a PEM file, which may have none.
pub(crate) fn revocation_lists(pem: &[u8]) -> Result<Vec<CertificateRevocationListDer<'static>>, TlsError> {
    let lists: Result<Vec<_>, _> = CertificateRevocationListDer::pem_slice_iter(strip_bom(pem)).collect();
    let lists = lists.map_err(unusable("revocation list"))?;
    let is_other_data = lists.is_empty() && !strip_bom(pem).trim_ascii().is_empty();
    if is_other_data { Err(unusable("revocation list")("it holds no CRL in PEM")) } else { Ok(lists) }
}

/// Accepts the client certificates that come from these CAs and have not been revoked. A CA need not have a list.
pub(crate) fn client_verifier(authority: &[u8], revocations: &[u8]) -> Result<ClientCertVerifierBuilder, TlsError> {
    let builder = WebPkiClientVerifier::builder_with_provider(roots(authority)?, provider());
    Ok(builder.with_crls(revocation_lists(revocations)?).allow_unknown_revocation_status())
}

fn roots(authority_pem: &[u8]) -> Result<Arc<RootCertStore>, TlsError> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(authority_pem, "CA certificate")? {
        roots.add(certificate).map_err(unusable("CA certificate"))?;
    }
    Ok(Arc::new(roots))
}

fn has_node_name(certificate: &CertificateDer<'_>, node: NodeId) -> bool {
    let (Ok(parsed), Ok(name)) = (webpki::EndEntityCert::try_from(certificate), ServerName::try_from(node_name(node)))
    else {
        return false;
    };
    parsed.verify_is_valid_for_subject_name(&name).is_ok()
}

/// Whether the other side's certificate was issued to this node.
pub fn peer_is_node(connection: &impl Connection, node: NodeId) -> bool {
    connection.peer_certificate().is_some_and(|certificate| has_node_name(&certificate, node))
}

/// A shared value that can be replaced for all clones at once. It is read only when a connection is made.
struct Renewable<T>(Arc<RwLock<Arc<T>>>);

impl<T> Clone for Renewable<T> {
    fn clone(&self) -> Renewable<T> {
        Renewable(self.0.clone())
    }
}

impl<T> Renewable<T> {
    fn new(value: T) -> Renewable<T> {
        Renewable(Arc::new(RwLock::new(Arc::new(value))))
    }

    fn get(&self) -> Arc<T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn replace_with(&self, newer: &Renewable<T>) {
        let value = newer.get();
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = value;
    }
}

/// The TLS configuration of the side that connects: the CA that it trusts, and its own certificate if it has one.
#[derive(Clone)]
pub struct ClientTls {
    quic: Renewable<QuicClientConfig>,
    tcp: Renewable<ClientConfig>,
    /// False if there is no CA. The server's certificate is then not verified, so only loopback addresses are allowed.
    pub(crate) verifies_server: bool,
}

impl ClientTls {
    /// Trusts every node whose certificate is from the CA `authority`. Without a CA, only loopback addresses can be
    /// reached. `identity` is a certificate and its key. All three are in PEM.
    pub fn new(authority: Option<&[u8]>, identity: Option<(&[u8], &[u8])>) -> Result<ClientTls, TlsError> {
        ClientTls::with_revocations(authority, &[], identity)
    }

    fn with_revocations(
        authority: Option<&[u8]>,
        revocations: &[u8],
        identity: Option<(&[u8], &[u8])>,
    ) -> Result<ClientTls, TlsError> {
        let builder =
            ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&rustls::version::TLS13]);
        let builder = builder.map_err(unusable("TLS library"))?;
        let builder = match authority {
            Some(authority) => {
                let verifier = WebPkiServerVerifier::builder_with_provider(roots(authority)?, provider());
                let verifier = verifier.with_crls(revocation_lists(revocations)?).allow_unknown_revocation_status();
                builder.with_webpki_verifier(verifier.build().map_err(unusable("revocation list"))?)
            }
            None => builder.dangerous().with_custom_certificate_verifier(Arc::new(AcceptAnyCertificate(provider()))),
        };
        let mut config = match identity {
            Some((certificate, key)) => builder
                .with_client_auth_cert(certificates(certificate, "certificate")?, private_key(key, "key")?)
                .map_err(unusable("key"))?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![ALPN.to_vec()];
        let quic = Renewable::new(config.clone().try_into().map_err(unusable("TLS library"))?);
        Ok(ClientTls { quic, tcp: Renewable::new(without_resumption(config)), verifies_server: authority.is_some() })
    }

    pub(crate) fn for_quic(&self) -> Arc<QuicClientConfig> {
        self.quic.get()
    }

    pub(crate) fn for_tcp(&self) -> Arc<ClientConfig> {
        self.tcp.get()
    }
}

/// A resumed session would skip the check of the certificate. A session of QUIC must not be resumed on TCP either.
fn without_resumption(mut config: ClientConfig) -> ClientConfig {
    config.resumption = rustls::client::Resumption::disabled();
    config
}

/// A node's certificate and key, for both accepting and connecting.
#[derive(Clone)]
pub struct Credentials {
    quic: Renewable<QuicServerConfig>,
    native_tcp: Renewable<ServerConfig>,
    /// Derived from the node's private key. So it stays the same when the node restarts, and no other node knows it.
    pub(crate) secret: hmac::Key,
    pub trust: ClientTls,
}

impl Credentials {
    pub fn from_pem(node: NodeId, authority: &[u8], certificate: &[u8], key: &[u8]) -> Result<Credentials, TlsError> {
        Credentials::with_revocations(node, authority, &[], certificate, key)
    }

    /// `revocations` has the CRLs of any of the CAs, in PEM.
    pub fn with_revocations(
        node: NodeId,
        authority: &[u8],
        revocations: &[u8],
        certificate: &[u8],
        key: &[u8],
    ) -> Result<Credentials, TlsError> {
        let chain = certificates(certificate, "node certificate")?;
        let private = private_key(key, "node key")?;
        let verifier = client_verifier(authority, revocations)?.allow_unauthenticated();
        let verifier = verifier.build().map_err(unusable("revocation list"))?;
        verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now()).map_err(unusable("node certificate"))?;
        if !has_node_name(&chain[0], node) {
            return Err(unusable("node certificate")(format!("it was not issued to node {node}")));
        }
        let native = || {
            let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
            let builder = builder.map_err(unusable("TLS library"))?.with_client_cert_verifier(verifier.clone());
            let mut config =
                builder.with_single_cert(chain.clone(), private.clone_key()).map_err(unusable("node key"))?;
            config.alpn_protocols = vec![ALPN.to_vec()];
            Ok(config)
        };
        Ok(Credentials {
            quic: Renewable::new(native()?.try_into().map_err(unusable("TLS library"))?),
            native_tcp: Renewable::new(native()?),
            secret: hmac::Key::new(hmac::HMAC_SHA256, private.secret_der()),
            trust: ClientTls::with_revocations(Some(authority), revocations, Some((certificate, key)))?,
        })
    }

    /// Replaces the certificate, key and CA in every clone. New connections use them, and open connections are not
    /// affected.
    pub fn renew(&self, newer: &Credentials) {
        self.quic.replace_with(&newer.quic);
        self.native_tcp.replace_with(&newer.native_tcp);
        self.trust.quic.replace_with(&newer.trust.quic);
        self.trust.tcp.replace_with(&newer.trust.tcp);
    }

    pub(crate) fn for_quic(&self) -> Arc<QuicServerConfig> {
        self.quic.get()
    }

    pub(crate) fn for_native_tcp(&self) -> Arc<ServerConfig> {
        self.native_tcp.get()
    }
}

/// A verifier that accepts every server certificate. It is used only on loopback, when no CA is given.
#[derive(Debug)]
struct AcceptAnyCertificate(Arc<CryptoProvider>);

impl ServerCertVerifier for AcceptAnyCertificate {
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
