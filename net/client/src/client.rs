//! The [`Client`], and the builder that connects it to a cluster.

use std::sync::Arc;
use std::time::Duration;

use abreast_net::Dialer;
use abreast_net::quotas::{DEFAULT_CLIENT_ID, MAX_CLIENT_ID_LEN};
use abreast_net::scram::Password;
use abreast_net::tls::ClientTls;
use abreast_net::transport::Transport;

use crate::cluster::Cluster;
use crate::connections::Connections;
use crate::consumer::Selection;
use crate::{Admin, ConsumerBuilder, Error, ErrorKind, ProducerBuilder};

/// A handle to one cluster. Clones, and everything made from them, share its connections.
#[derive(Clone)]
pub struct Client {
    cluster: Arc<Cluster>,
}

/// Settings for a [`Client`].
#[derive(Clone)]
#[must_use]
pub struct ClientBuilder {
    bootstrap: String,
    ca_certificate: Option<Vec<u8>>,
    /// A certificate and its key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
    password: Option<Arc<Password>>,
    client_id: String,
    transport: Transport,
    connect_timeout: Duration,
    request_timeout: Duration,
}

impl Client {
    /// Connects with the default settings. See [`builder`](Self::builder).
    pub async fn connect(bootstrap: impl Into<String>) -> Result<Client, Error> {
        Client::builder(bootstrap).connect().await
    }

    /// Starts building a client. `bootstrap` is one or more `HOST:PORT`, separated by commas. One live node among them
    /// is enough.
    pub fn builder(bootstrap: impl Into<String>) -> ClientBuilder {
        ClientBuilder {
            bootstrap: bootstrap.into(),
            ca_certificate: None,
            identity: None,
            password: None,
            client_id: DEFAULT_CLIENT_ID.into(),
            transport: Transport::default(),
            connect_timeout: Duration::from_secs(5),
            request_timeout: Duration::from_secs(30),
        }
    }

    /// Starts building a [`Producer`](crate::Producer).
    pub fn producer(&self) -> ProducerBuilder {
        ProducerBuilder::new(self.cluster.clone())
    }

    /// Starts building a [`Consumer`](crate::Consumer) of one topic.
    pub fn consumer(&self, topic: impl Into<String>) -> ConsumerBuilder {
        self.consumer_of_topics([topic])
    }

    /// Returns a builder for a consumer of several topics. All of them must exist.
    pub fn consumer_of_topics(&self, topics: impl IntoIterator<Item: Into<String>>) -> ConsumerBuilder {
        ConsumerBuilder::new(self.cluster.clone(), Selection::Names(topics.into_iter().map(Into::into).collect()))
    }

    /// Returns a builder for a consumer of all the topics whose whole name matches a regular expression, except the
    /// internal ones. The consumer looks for new topics every five seconds, and reads them from their beginning. It
    /// drops a deleted topic with no error.
    pub fn consumer_of_pattern(&self, pattern: impl Into<String>) -> ConsumerBuilder {
        ConsumerBuilder::new(self.cluster.clone(), Selection::Pattern(pattern.into()))
    }

    /// Returns a handle for managing topics and settings, and for inspecting the cluster.
    pub fn admin(&self) -> Admin {
        Admin::new(self.cluster.clone())
    }

    /// Closes the connections at once, for every clone. Close all producers first. Without this call, nodes notice only
    /// after ten seconds that the client has gone.
    pub async fn close(self) {
        self.cluster.close().await;
    }
}

impl ClientBuilder {
    /// The cluster's CA certificate, in PEM. Without it, the client does not verify the nodes' certificates, and
    /// connects only to loopback addresses.
    pub fn ca_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.ca_certificate = Some(pem.into());
        self
    }

    /// Logs in with a certificate from the cluster's CA. The certificate's common name is the user's name. The
    /// certificate and the key are in PEM. If one file holds both, pass its content as both arguments.
    pub fn client_certificate(mut self, certificate: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.identity = Some((certificate.into(), key.into()));
        self
    }

    /// Logs in with SCRAM, so the password itself is never sent. Use this instead of a client certificate.
    pub fn password(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.password = Some(Arc::new(Password::new(user.into(), password.into())));
        self
    }

    /// A name for this application, of up to 255 bytes. Quotas can be set for it, and descriptions of groups show it for
    /// each member. The default is `abreast`.
    pub fn client_id(mut self, id: impl Into<String>) -> Self {
        self.client_id = id.into();
        self
    }

    /// Whether to reach the nodes over QUIC, which is the default, or over TCP. On TCP, a bootstrap address may be a
    /// forwarded port. The client then uses that address for the node behind it.
    pub fn transport(mut self, transport: Transport) -> Self {
        self.transport = transport;
        self
    }

    /// How long [`connect`](Self::connect) waits for a node. The default is 5 seconds.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// How long every other call keeps retrying. The default is 30 seconds. Records use the producer's
    /// [`delivery_timeout`](ProducerBuilder::delivery_timeout) instead.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.request_timeout = timeout;
        self
    }

    /// Connects, and returns once a node has answered.
    pub async fn connect(self) -> Result<Client, Error> {
        let trust = ClientTls::new(
            self.ca_certificate.as_deref(),
            self.identity.as_ref().map(|(certificate, key)| (&**certificate, &**key)),
        );
        let trust = trust.map_err(|error| Error::new(ErrorKind::Untrusted, error))?;
        let seeds = self.bootstrap.split(',').map(str::trim).filter(|seed| !seed.is_empty()).map(check_address);
        let seeds: Vec<String> = seeds.collect::<Result<_, _>>()?;
        if seeds.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, "there is no bootstrap address; give HOST:PORT"));
        }
        if self.client_id.len() > MAX_CLIENT_ID_LEN {
            let message =
                format!("the client id has {} bytes, and the limit is {MAX_CLIENT_ID_LEN}", self.client_id.len());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let connections = Connections::new(Dialer::new(trust), self.transport, self.client_id, self.password, &seeds);
        Ok(Client { cluster: Cluster::connect(connections, seeds, self.connect_timeout, self.request_timeout).await? })
    }
}

fn check_address(address: &str) -> Result<String, Error> {
    // Kafka's tools accept a listener name before the address, as in `PLAINTEXT://`.
    let address = address.split_once("://").map_or(address, |(_, rest)| rest);
    match address.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok_and(|port| port > 0) => {
            Ok(address.to_owned())
        }
        _ => Err(Error::new(ErrorKind::InvalidInput, format!("the bootstrap address {address:?} is not HOST:PORT"))),
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

/// Leaves out the key and the password.
impl std::fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ClientBuilder").field("bootstrap", &self.bootstrap).finish_non_exhaustive()
    }
}
