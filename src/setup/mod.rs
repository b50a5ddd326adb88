//! A cluster's folder, as `abreast init` and `abreast dev` write it: its certificate authority, its administrator's
//! files, and a folder for each node that holds all that the node needs.

mod founding;
mod hosts;

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use abreast_config::{NodeConfig, NodeSettings, Overrides};
use abreast_net::issue::Authority;
use abreast_record::NodeId;
use anyhow::{Context, bail};
pub use hosts::{Host, Hosts, add_nodes, new_cluster};

use crate::node::read_pem;

/// The user in the administrator's certificate.
pub const ADMIN: &str = "admin";
/// What makes a cluster secure.
pub const SECURE: [(&str, &str); 2] = [("authentication.enable", "true"), ("super.users", "User:admin")];
const SECRET: u32 = 0o600;
const HIGHEST_ID: &str = "highest-node-id";
const PUBLIC: u32 = 0o644;
/// These differ from node to node.
pub const RESERVED: [&str; 10] = [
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

/// Checks settings that are meant for every node's file, and sorts them into the node's and the cluster's.
pub fn common_settings(settings: &[(String, String)]) -> anyhow::Result<(Overrides, Overrides)> {
    let (node, cluster) = NodeConfig::split_by_scope(settings)?;
    if let Some(name) = RESERVED.iter().find(|&&name| node.contains_key(name)) {
        bail!("{name} cannot be set here, because it differs from node to node");
    }
    Ok((node, cluster))
}

/// A path or a name as one word of a shell command.
pub fn shell_word(word: impl AsRef<std::ffi::OsStr>) -> String {
    let text = word.as_ref().to_string_lossy();
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:,".contains(c));
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// As a value in one of Java's properties files.
fn property(path: &Path) -> String {
    let escape = |unit: u16| match char::from_u32(unit.into()) {
        Some(plain @ ' '..='~') if plain != '\\' => plain.to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    path.to_string_lossy().encode_utf16().map(escape).collect()
}

/// Replaces the file at once and whole. It has its mode from the start, so a key is never open to others.
fn write(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let draft = path.with_added_extension("new");
    let write = || {
        let _ = std::fs::remove_file(&draft);
        let mut file = std::fs::File::options().write(true).create_new(true).mode(mode).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        std::fs::rename(&draft, path)
    };
    write().with_context(|| format!("cannot write {path:?}"))
}

pub struct Folder(pub PathBuf);

impl Folder {
    pub fn node_directory(&self, id: NodeId) -> PathBuf {
        self.0.join(format!("node-{id}"))
    }

    pub fn config_file(&self, id: NodeId) -> PathBuf {
        self.node_directory(id).join("node.toml")
    }

    pub fn ca_file(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    /// The administrator's certificate and key. Beside it, the same name ends in `env` and in `properties`.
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
        let not_one = || format!("{:?} is not a folder that `abreast init` made; give that with --dir", self.0);
        Ok(Authority::from_pem(read(&self.ca_file()).with_context(not_one)?, &read(&self.0.join("ca.key"))?)?)
    }

    /// Checks one node's settings, as they will be read from its file.
    pub fn check(&self, id: NodeId, node: &Overrides, cluster: &Overrides) -> anyhow::Result<NodeConfig> {
        Ok(NodeConfig::from_overrides(node, cluster.clone(), &self.node_directory(id))?)
    }

    /// Makes a new cluster, in which the nodes in `voters` vote. Node 1's file is written last.
    pub fn found(&self, nodes: &[NodeConfig], voters: &[NodeId], expires: SystemTime) -> anyhow::Result<()> {
        std::fs::create_dir_all(&self.0).with_context(|| format!("cannot create {:?}", self.0))?;
        let authority = Authority::generate(nodes[0].node.cluster_id)?;
        write(&self.0.join("ca.key"), &authority.key(), SECRET)?;
        write(&self.ca_file(), &authority.certificate, PUBLIC)?;
        self.certify_user(&authority, ADMIN, &self.admin_file(), expires)?;
        founding::found(
            &nodes.iter().map(|config| &config.node).filter(|node| voters.contains(&node.node_id)).collect::<Vec<_>>(),
        )?;
        self.add(&authority, nodes, expires)
    }

    /// Of any node that has been written, so that a removed node's id is not given again.
    fn highest_id(&self) -> anyhow::Result<u32> {
        let path = self.0.join(HIGHEST_ID);
        let read = || match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(0),
            text => anyhow::Ok(text?.trim().parse()?),
        };
        read().with_context(|| format!("cannot read a node's id from {path:?}"))
    }

    fn add(&self, authority: &Authority, nodes: &[NodeConfig], expires: SystemTime) -> anyhow::Result<()> {
        nodes.iter().try_for_each(|config| self.certify_node(authority, &config.node, expires))?;
        let highest = nodes.iter().map(|config| config.node.node_id.0).fold(self.highest_id()?, u32::max);
        write(&self.0.join(HIGHEST_ID), &format!("{highest}\n"), PUBLIC)?;
        for config in nodes.iter().rev() {
            write(&self.config_file(config.node.node_id), &NodeConfig::render(&config.own, &config.cluster), PUBLIC)?;
        }
        self.write_client_files()
    }

    pub fn certify_node(&self, authority: &Authority, node: &NodeSettings, expires: SystemTime) -> anyhow::Result<()> {
        let mut hosts =
            vec![node.public_address().host.clone(), node.http_address().host, "localhost".into(), "127.0.0.1".into()];
        hosts.retain(|host| !["0.0.0.0", "::"].contains(&host.as_str()));
        hosts.sort();
        hosts.dedup();
        let (directory, issued) =
            (self.node_directory(node.node_id), authority.issue_node(node.node_id, &hosts, expires)?);
        std::fs::create_dir_all(&directory).with_context(|| format!("cannot create {directory:?}"))?;
        write(&directory.join("ca.pem"), &authority.certificate, PUBLIC)?;
        write(&directory.join("node.key"), &issued.key, SECRET)?;
        write(&directory.join("node.pem"), &issued.certificate, PUBLIC)
    }

    /// One file holds the key and the certificate, as Kafka's clients like it.
    pub fn certify_user(
        &self,
        authority: &Authority,
        user: &str,
        path: &Path,
        expires: SystemTime,
    ) -> anyhow::Result<()> {
        crate::metadata::check_user_name(user).map_err(anyhow::Error::msg)?;
        let issued = authority.issue_user(user, expires)?;
        write(path, &(issued.key + &issued.certificate), SECRET)
    }

    /// What the administrator's shell and Kafka's tools need to reach the nodes that are in the folder now.
    pub fn write_client_files(&self) -> anyhow::Result<()> {
        let nodes = self.nodes()?;
        let brokers: Vec<_> = nodes.values().map(|config| &config.node).filter(|node| node.roles.broker).collect();
        let bootstrap = brokers.iter().map(|node| node.public_address().to_string()).collect::<Vec<_>>().join(",");
        let (ca, admin) = (std::path::absolute(self.ca_file())?, std::path::absolute(self.admin_file())?);
        let variables = [
            ("BOOTSTRAP_SERVER", shell_word(bootstrap)),
            ("CA_FILE", shell_word(&ca)),
            ("CERT_FILE", shell_word(&admin)),
        ];
        let exports: String =
            variables.iter().map(|(name, value)| format!("export ABREAST_{name}={value}\n")).collect();
        write(&admin.with_extension("env"), &exports, PUBLIC)?;
        let properties = format!(
            "security.protocol={}\nssl.truststore.type=PEM\nssl.truststore.location={}\nssl.keystore.type=PEM\nssl.keystore.location={}\n",
            if brokers.iter().any(|node| node.uses_tls()) { "SSL" } else { "PLAINTEXT" },
            property(&ca),
            property(&admin),
        );
        write(&admin.with_extension("properties"), &properties, PUBLIC)
    }
}
