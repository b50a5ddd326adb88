//! Where a node's own certificate comes from: from files, or from a secret.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use abreast_config::{CertificateSource, NodeConfig};
use abreast_net::secret::{certificates_from, random_secret};
use abreast_storage::directory::DataDirectory;
use anyhow::Context;

use super::read_pem;

/// The cluster's CA, and the node's certificate and key, in PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct OwnCertificate {
    pub authority: Vec<u8>,
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

/// The names and addresses that a node's certificate needs for Kafka's clients and browsers.
pub fn host_names(NodeConfig { node, listeners, .. }: &NodeConfig) -> Vec<String> {
    let mut hosts = vec![node.http_address().host, "localhost".into(), "127.0.0.1".into()];
    hosts.extend(listeners.iter().map(|listener| listener.advertised.host.clone()));
    hosts.extend(node.certificate_names.iter().flat_map(|names| names.0.clone()));
    hosts.retain(|host| !["0.0.0.0", "::"].contains(&host.as_str()));
    hosts.sort();
    hosts.dedup();
    hosts
}

/// A node that is the whole cluster draws its secret at its first start.
pub(super) fn draw_secret_if_alone(config: &NodeConfig) -> anyhow::Result<()> {
    let CertificateSource::OwnSecret(path) = &config.certificates else { return Ok(()) };
    if path.exists() {
        return Ok(());
    }
    // Nothing may be written into a directory that holds another program's files.
    DataDirectory::peek(&config.node.data_directory)?;
    let write = || {
        std::fs::create_dir_all(&config.node.data_directory)?;
        let temporary = path.with_extension("new");
        let mut file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
        file.write_all(random_secret().as_bytes())?;
        file.sync_data()?;
        std::fs::rename(temporary, path)
    };
    write().with_context(|| format!("cannot write {path:?}"))
}

impl OwnCertificate {
    pub fn read(config: &NodeConfig) -> anyhow::Result<OwnCertificate> {
        let node = &config.node;
        let secret = match &config.certificates {
            CertificateSource::SharedSecret(secret) => secret.0.clone(),
            CertificateSource::OwnSecret(path) => {
                std::fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?
            }
            CertificateSource::Files => {
                let [authority, certificate, key] =
                    [&node.authority, &node.certificate, &node.key].map(|path| read_pem(path));
                return Ok(OwnCertificate { authority: authority?, certificate: certificate?, key: key? });
            }
        };
        let (authority, issued) = certificates_from(&secret, node.node_id, &host_names(config))?;
        Ok(OwnCertificate {
            authority: authority.into(),
            certificate: issued.certificate.into(),
            key: issued.key.into(),
        })
    }
}
