//! Writes a cluster's folder for `abreast init` and `abreast dev`. The folder holds the certificate authority, the
//! administrator's files, and one subfolder for each node with everything that the node needs.

mod authority;
mod bootstrap;
mod hosts;
pub mod recovery;

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use abreast_config::{NodeConfig, Overrides};
use abreast_net::issue::Authority;
use abreast_record::{ClusterId, NodeId};
use anyhow::{Context, bail};
pub use hosts::{Host, HostPlan, add_nodes, create_cluster};

use crate::node::{host_names, read_pem};

/// The user in the administrator's certificate.
pub const ADMIN_USER: &str = "admin";
/// The settings that turn on authentication and make the administrator a super user.
pub const SECURITY_SETTINGS: [(&str, &str); 2] = [("authentication.enable", "true"), ("super.users", "User:admin")];
pub const SECRET_MODE: u32 = 0o600;
const PUBLIC_MODE: u32 = 0o644;
const KEY_FILE: &str = "ca.key";
const HIGHEST_NODE_ID_FILE: &str = "highest-node-id";
/// The settings that are generated for each node, and so cannot be given one value for all nodes.
pub const PER_NODE_SETTINGS: [&str; 10] = [
    "node.id",
    "cluster.id",
    "process.roles",
    "log.dirs",
    "pid.file",
    "listeners",
    "advertised.listeners",
    "http.listener",
    "controller.quorum.voters",
    "shard.port.base",
];

/// Validates settings that are meant for every node's file, and splits them into node settings and cluster settings.
pub fn split_common_settings(settings: &[(String, String)]) -> anyhow::Result<(Overrides, Overrides)> {
    let (node, cluster) = NodeConfig::split_by_scope(settings)?;
    if let Some(name) = PER_NODE_SETTINGS.iter().find(|&&name| node.contains_key(name)) {
        bail!("{name} cannot be set here, because it differs from node to node");
    }
    Ok((node, cluster))
}

fn id_of_cluster(config: &NodeConfig) -> anyhow::Result<ClusterId> {
    config.node.cluster_id.id().context("in a cluster's folder, cluster.id must be 16 hexadecimal digits")
}

/// Quotes a path or a name, if necessary, so that a shell reads it as one word.
pub fn shell_quote(word: impl AsRef<std::ffi::OsStr>) -> String {
    let text = word.as_ref().to_string_lossy();
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:,".contains(c));
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Escapes a path for use as a value in a Java properties file.
fn escape_property(path: &Path) -> String {
    let escape = |unit: u16| match char::from_u32(unit.into()) {
        Some(plain @ ' '..='~') if plain != '\\' => plain.to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    path.to_string_lossy().encode_utf16().map(escape).collect()
}

/// Replaces the file atomically. The new file is created with `mode`, so other users can never read a key.
pub fn write_atomically(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let temporary = path.with_added_extension("new");
    let write = || {
        let _ = std::fs::remove_file(&temporary);
        let mut file = std::fs::File::options().write(true).create_new(true).mode(mode).open(&temporary)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        std::fs::rename(&temporary, path)
    };
    write().with_context(|| format!("cannot write {path:?}"))
}

/// The path of a cluster's folder, with methods that read and write the files in it.
///
/// [`create`](Self::create) fills a new folder. After that, [`authority`](Self::authority) loads the certificate
/// authority that issues further certificates.
pub struct ClusterFolder(pub PathBuf);

impl ClusterFolder {
    pub fn node_directory(&self, id: NodeId) -> PathBuf {
        self.0.join(format!("node-{id}"))
    }

    pub fn config_file(&self, id: NodeId) -> PathBuf {
        self.node_directory(id).join("node.toml")
    }

    pub fn ca_file(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    /// The file with the administrator's certificate and key. `admin.env` and `admin.properties` are next to it.
    pub fn admin_file(&self) -> PathBuf {
        self.0.join("admin.pem")
    }

    pub fn nodes(&self) -> anyhow::Result<BTreeMap<NodeId, NodeConfig>> {
        let entries = self.0.read_dir().with_context(|| format!("cannot read the cluster's folder {:?}", self.0))?;
        let ids = entries
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node-")?.parse().ok().map(NodeId));
        ids.filter(|&id| self.config_file(id).exists())
            .map(|id| Ok((id, NodeConfig::load(&self.config_file(id))?)))
            .collect()
    }

    pub fn authority(&self) -> anyhow::Result<Authority> {
        let read = |path: &Path| read_pem(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let not_a_cluster_folder =
            || format!("{:?} is not a folder that `abreast init` made; name the cluster's folder with --dir", self.0);
        Ok(Authority::from_pem(
            read(&self.ca_file()).with_context(not_a_cluster_folder)?,
            &read(&self.0.join(KEY_FILE))?,
        )?)
    }

    /// Validates one node's settings in the same way as the node will when it reads its file.
    pub fn validate(&self, id: NodeId, node: &Overrides, cluster: &Overrides) -> anyhow::Result<NodeConfig> {
        Ok(NodeConfig::from_overrides(node, cluster.clone(), &self.node_directory(id))?)
    }

    /// Writes a new cluster whose controller voters are `voters`. Node 1's file is written last, so its presence shows
    /// that every node's file was written.
    pub fn create(&self, nodes: &[NodeConfig], voters: &[NodeId], expires: SystemTime) -> anyhow::Result<()> {
        std::fs::create_dir_all(&self.0).with_context(|| format!("cannot create {:?}", self.0))?;
        let cluster = id_of_cluster(&nodes[0])?;
        let authority = Authority::generate(cluster)?;
        write_atomically(&self.0.join(KEY_FILE), &authority.key(), SECRET_MODE)?;
        write_atomically(&self.ca_file(), &authority.certificate, PUBLIC_MODE)?;
        self.issue_user_certificate(&authority, ADMIN_USER, &self.admin_file(), expires)?;
        bootstrap::bootstrap_quorum(
            cluster,
            &nodes.iter().map(|config| &config.node).filter(|node| voters.contains(&node.node_id)).collect::<Vec<_>>(),
        )?;
        self.write_nodes(&authority, nodes, expires)
    }

    /// The highest id of any node that was ever written here. It is stored so that a removed node's id is not reused.
    fn highest_node_id(&self) -> anyhow::Result<u32> {
        let path = self.0.join(HIGHEST_NODE_ID_FILE);
        let read = || match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(0),
            text => anyhow::Ok(text?.trim().parse()?),
        };
        read().with_context(|| format!("cannot read a node's id from {path:?}"))
    }

    fn write_nodes(&self, authority: &Authority, nodes: &[NodeConfig], expires: SystemTime) -> anyhow::Result<()> {
        nodes.iter().try_for_each(|config| self.issue_node_certificate(authority, config, expires))?;
        let highest = nodes.iter().map(|config| config.node.node_id.0).fold(self.highest_node_id()?, u32::max);
        write_atomically(&self.0.join(HIGHEST_NODE_ID_FILE), &format!("{highest}\n"), PUBLIC_MODE)?;
        for config in nodes.iter().rev() {
            write_atomically(
                &self.config_file(config.node.node_id),
                &NodeConfig::render(&config.own, &config.cluster),
                PUBLIC_MODE,
            )?;
        }
        self.write_client_files()
    }

    pub fn issue_node_certificate(
        &self,
        authority: &Authority,
        config: &NodeConfig,
        expires: SystemTime,
    ) -> anyhow::Result<()> {
        let directory = self.node_directory(config.node.node_id);
        let issued = authority.issue_node(config.node.node_id, &host_names(config), expires)?;
        std::fs::create_dir_all(&directory).with_context(|| format!("cannot create {directory:?}"))?;
        self.copy_trust_to(&directory)?;
        write_atomically(&directory.join("node.key"), &issued.key, SECRET_MODE)?;
        write_atomically(&directory.join("node.pem"), &issued.certificate, PUBLIC_MODE)
    }

    /// Writes the user's key and certificate into one file, which is the form that Kafka clients prefer.
    pub fn issue_user_certificate(
        &self,
        authority: &Authority,
        user: &str,
        path: &Path,
        expires: SystemTime,
    ) -> anyhow::Result<()> {
        crate::metadata::check_user_name(user).map_err(anyhow::Error::msg)?;
        let issued = authority.issue_user(user, expires)?;
        write_atomically(path, &(issued.key + &issued.certificate), SECRET_MODE)
    }

    /// Writes `admin.env` for the administrator's shell and `admin.properties` for Kafka's tools. They describe how to
    /// reach the brokers that are in the folder now.
    pub fn write_client_files(&self) -> anyhow::Result<()> {
        let nodes = self.nodes()?;
        let brokers = nodes.values().filter(|config| config.node.roles.broker);
        let brokers: Vec<_> = brokers.map(|config| &config.listeners[0]).collect();
        let bootstrap = brokers.iter().map(|listener| listener.advertised.to_string()).collect::<Vec<_>>().join(",");
        let ca = std::path::absolute(self.ca_file())?;
        let admin = std::path::absolute(self.admin_file())?;
        let variables = [
            ("BOOTSTRAP_SERVER", shell_quote(bootstrap)),
            ("CA_FILE", shell_quote(&ca)),
            ("CERT_FILE", shell_quote(&admin)),
        ];
        let exports: String =
            variables.iter().map(|(name, value)| format!("export ABREAST_{name}={value}\n")).collect();
        write_atomically(&admin.with_extension("env"), &exports, PUBLIC_MODE)?;
        let properties = format!(
            "security.protocol={}\nssl.truststore.type=PEM\nssl.truststore.location={}\nssl.keystore.type=PEM\nssl.keystore.location={}\n",
            if brokers.iter().any(|listener| listener.uses_tls) { "SSL" } else { "PLAINTEXT" },
            escape_property(&ca),
            escape_property(&admin),
        );
        write_atomically(&admin.with_extension("properties"), &properties, PUBLIC_MODE)
    }
}
