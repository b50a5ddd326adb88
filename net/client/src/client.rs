//! Connecting to a cluster.

use std::sync::Arc;
use std::time::Duration;

use abreast_net::quic::Dialer;
use abreast_net::scram::Password;
use abreast_net::tls::Trust;

use crate::cluster::Cluster;
use crate::streams::Connections;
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
    authority: Option<Vec<u8>>,
    /// A certificate and its key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
    password: Option<Arc<Password>>,
    connect_timeout: Duration,
    request_timeout: Duration,
}

impl Client {
    /// Connects with the default settings. See [`builder`](Self::builder).
    pub async fn connect(bootstrap: impl Into<String>) -> Result<Client, Error> {
        Client::builder(bootstrap).connect().await
    }

    /// `bootstrap` is one or more `HOST:PORT`, separated by commas. One live node among them is enough.
    pub fn builder(bootstrap: impl Into<String>) -> ClientBuilder {
        let (connect_timeout, request_timeout) = (Duration::from_secs(5), Duration::from_secs(30));
        ClientBuilder {
            bootstrap: bootstrap.into(),
            authority: None,
            identity: None,
            password: None,
            connect_timeout,
            request_timeout,
        }
    }

    /// Begins a [`Producer`](crate::Producer).
    pub fn producer(&self) -> ProducerBuilder {
        ProducerBuilder::new(self.cluster.clone())
    }

    /// Begins a [`Consumer`](crate::Consumer) of one topic.
    pub fn consumer(&self, topic: impl Into<String>) -> ConsumerBuilder {
        ConsumerBuilder::new(self.cluster.clone(), topic.into())
    }

    /// For topics, settings and the state of the cluster.
    pub fn admin(&self) -> Admin {
        Admin::new(self.cluster.clone())
    }

    /// Closes the connections at once, for every clone. Nodes otherwise notice a vanished client after ten seconds.
    /// Close producers first.
    pub async fn close(self) {
        self.cluster.close().await;
    }
}

impl ClientBuilder {
    /// The cluster's CA certificate, in PEM. Without it the client checks nothing, and reaches only loopback addresses.
    pub fn ca_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.authority = Some(pem.into());
        self
    }

    /// Logs in with a certificate from the cluster's CA, whose common name is the user. Both are in PEM, and a file that
    /// holds the two can be given for each.
    pub fn client_certificate(mut self, certificate: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.identity = Some((certificate.into(), key.into()));
        self
    }

    /// Logs in by SCRAM, so the password itself is never sent. It takes the place of a client certificate.
    pub fn password(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.password = Some(Arc::new(Password::new(user.into(), password.into())));
        self
    }

    /// How long [`connect`](Self::connect) waits for a node. The default is 5 seconds.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// How long any other call keeps trying, deliveries apart. The default is 30 seconds.
    pub fn request_timeout(mut self, timeout: Duration) -> Self {
        self.request_timeout = timeout;
        self
    }

    /// Returns once a node has answered.
    pub async fn connect(self) -> Result<Client, Error> {
        let trust = Trust::new(
            self.authority.as_deref(),
            self.identity.as_ref().map(|(certificate, key)| (&**certificate, &**key)),
        );
        let trust = trust.map_err(|error| Error::new(ErrorKind::Untrusted, error))?;
        let seeds = self.bootstrap.split(',').map(str::trim).filter(|seed| !seed.is_empty()).map(check_address);
        let seeds: Vec<String> = seeds.collect::<Result<_, _>>()?;
        if seeds.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, "there is no bootstrap address; give HOST:PORT"));
        }
        let connections = Connections::new(Dialer::new(trust), self.password);
        Ok(Client { cluster: Cluster::connect(connections, seeds, self.connect_timeout, self.request_timeout).await? })
    }
}

fn check_address(address: &str) -> Result<String, Error> {
    // Kafka's tools take a listener's name in front, as in `PLAINTEXT://`.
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

/// It shows no key and no password.
impl std::fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ClientBuilder").field("bootstrap", &self.bootstrap).finish_non_exhaustive()
    }
}
