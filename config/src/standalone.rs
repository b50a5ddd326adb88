//! What a node needs if `abreast init` has not written its files: defaults for the settings that `init` would give it, and
//! a source of certificates.

use std::path::{Path, PathBuf};

use crate::file::read_text;
use crate::given::GivenSettings;
use crate::{Address, ConfigError, ListenerAddresses, NodeSettings, Overrides, Secret, Voter};

const VOTERS: &str = "controller.quorum.voters";
const DEFAULT_CLUSTER_NAME: &str = "abreast";
/// Anybody who is shown a node's certificate can test guesses of the secret, so it must not be a short word.
const MIN_SECRET_LEN: usize = 16;
const OWN_SECRET_FILE: &str = "secret";

/// Where a node gets its own certificate, and the CA of the other nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CertificateSource {
    /// `ssl.ca.location`, `ssl.certificate.location` and `ssl.key.location`.
    Files,
    /// `cluster.secret`.
    SharedSecret(Secret),
    /// The node is the whole cluster. It draws a secret, and keeps it in this file.
    OwnSecret(PathBuf),
}

fn conflict(message: &str) -> ConfigError {
    ConfigError::Conflict(message.into())
}

impl NodeSettings {
    /// Whether this node is a broker that founds a cluster with no other voter.
    pub fn founds_alone(&self) -> bool {
        self.cluster_id.id().is_none() && self.roles.broker && self.roles.controller && self.voters.len() == 1
    }

    /// `own` has the node's settings as text.
    pub(crate) fn certificate_source(&self, own: &Overrides) -> Result<CertificateSource, ConfigError> {
        let read = |path: &Path| read_text(path).map_err(|problem| ConfigError::File { path: path.into(), problem });
        let names_files = ["ssl.certificate.location", "ssl.key.location"].iter().any(|name| own.contains_key(*name));
        let secret = match (&self.secret, &self.secret_file) {
            (Some(_), Some(_)) => return Err(conflict("set only one of cluster.secret and cluster.secret.file")),
            (Some(secret), None) => secret.clone(),
            (None, Some(path)) => Secret(read(path)?.trim().into()),
            _ if self.cluster_id.id().is_some() || names_files || self.certificate.exists() => {
                return Ok(CertificateSource::Files);
            }
            _ if self.founds_alone() => {
                return Ok(CertificateSource::OwnSecret(self.data_directory.join(OWN_SECRET_FILE)));
            }
            _ => {
                return Err(conflict(
                    "nodes must be able to recognise each other; give every node the same cluster.secret, for example the \
                     output of `openssl rand -hex 32` in the variable ABREAST_CLUSTER_SECRET",
                ));
            }
        };
        match () {
            () if names_files => {
                Err(conflict("a node has either cluster.secret or ssl.certificate.location, and not both"))
            }
            () if secret.0.len() < MIN_SECRET_LEN => Err(ConfigError::Conflict(format!(
                "cluster.secret must have at least {MIN_SECRET_LEN} random characters"
            ))),
            () => Ok(CertificateSource::SharedSecret(secret)),
        }
    }
}

impl GivenSettings {
    /// Fills in what Kafka's image or its `kafka-storage format` would add. With no voters, the node is a cluster of one.
    pub fn add_standalone_defaults(&mut self) -> Result<(), ConfigError> {
        let node = &mut self.node;
        node.entry("cluster.id".into()).or_insert(DEFAULT_CLUSTER_NAME.into());
        let advertised = node.get("advertised.listeners").and_then(|text| text.parse::<ListenerAddresses>().ok());
        if let Some(listeners) = advertised.and_then(|advertised| advertised.on_any_host()) {
            node.entry("listeners".into()).or_insert(listeners);
        }
        if let Some(voters) = node.get(VOTERS) {
            // So all the pods of one StatefulSet can have the same variables.
            let id = node.get("node.id").and_then(|id| id.parse().ok());
            if voters.split(',').filter_map(|voter| voter.parse::<Voter>().ok()).all(|voter| Some(voter.node.0) != id) {
                node.entry("process.roles".into()).or_insert("broker".into());
            }
            return Ok(());
        }
        node.entry("node.id".into()).or_insert("1".into());
        let any_voter = Overrides::from([(VOTERS.into(), "0@localhost:1".into())]);
        let settings = NodeSettings::read(&[node, &any_voter])?;
        let trusts_others = ["cluster.secret", "cluster.secret.file", "ssl.certificate.location"]
            .iter()
            .any(|name| node.contains_key(*name));
        let address = own_controller_address(&settings, self.bootstrap_servers.as_deref(), trusts_others)?;
        node.insert(VOTERS.into(), format!("{}@{address}", settings.node_id));
        Ok(())
    }
}

/// Fails if anything suggests that the cluster has other voters, because each of them would then found a cluster of its own.
fn own_controller_address(
    settings: &NodeSettings,
    bootstrap_servers: Option<&str>,
    trusts_others: bool,
) -> Result<Address, ConfigError> {
    let port = settings.listener().port.saturating_add(20);
    let listener =
        settings.controller_listener().cloned().unwrap_or(Address { host: settings.listener().host.clone(), port });
    let on_loopback = Address { host: "127.0.0.1".into(), port: listener.port };
    let is_own = |address: &Address| {
        settings.advertised_controller() == Some(address)
            || *address == listener
            || (address.is_loopback() && address.port == listener.port)
    };
    match bootstrap_servers.map(str::parse::<Address>) {
        Some(Ok(address)) if settings.roles.controller && is_own(&address) => Ok(address),
        Some(_) => Err(conflict(
            "controller.quorum.bootstrap.servers can name only this node itself; give the controllers with their ids in \
             controller.quorum.voters",
        )),
        None if !settings.roles.controller || trusts_others => Err(ConfigError::Missing(VOTERS)),
        None => Ok(if listener.is_unspecified() { on_loopback } else { listener }),
    }
}
