//! What a running node has for each of its listeners.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use abreast_config::{Listener, SaslMechanism};
use arc_swap::ArcSwapOption;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::server::TlsStream;

use crate::access::{Principal, TokenVerifier};

/// One listener of a running node. It owns the listener's TLS configuration and its verifier of tokens.
pub struct ClientListener {
    pub config: Arc<Listener>,
    /// It is set before the first connection is accepted, and replaced when the certificate files change.
    pub tls: ArcSwapOption<ServerConfig>,
    /// `None` unless the listener offers OAUTHBEARER.
    pub tokens: Option<TokenVerifier>,
}

impl ClientListener {
    pub fn new(config: Listener) -> Arc<ClientListener> {
        let takes_tokens = config.mechanisms.contains(&SaslMechanism::OAuthBearer);
        let tokens = TokenVerifier::new(&config.settings).filter(|_| takes_tokens);
        Arc::new(ClientListener { config: Arc::new(config), tls: ArcSwapOption::empty(), tokens })
    }

    /// A client that has just connected, and has not shown who it is.
    pub fn anonymous(&self, address: IpAddr) -> Principal {
        Principal::anonymous(address, self.config.clone())
    }

    /// Does the TLS handshake with a client of Kafka's protocol or of HTTP, and finds out who it is from its certificate.
    pub async fn accept_tls(
        &self,
        stream: TcpStream,
        address: IpAddr,
        deadline: Instant,
    ) -> io::Result<(TlsStream<TcpStream>, Principal)> {
        let config = self.tls.load_full().ok_or_else(|| io::Error::other("the listener has no TLS"))?;
        let stream = timeout_at(deadline, TlsAcceptor::from(config).accept(stream)).await??;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let principal = self.anonymous(address).with_listener_certificate(certificate.map(|der| &**der));
        let principal =
            principal.inspect_err(|reason| tracing::warn!(client = %address, "{address} is refused: {reason}"));
        Ok((stream, principal.map_err(io::Error::other)?))
    }
}
