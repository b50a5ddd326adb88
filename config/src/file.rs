//! Reading and writing a node's TOML file. `a.b = 1`, `"a.b" = "1"`, and `b = 1` under `[a]` all mean the same.

use std::io::Read;
use std::path::Path;

use crate::{ClusterSettings, ConfigError, Environment, NodeSettings, Overrides, Scope};

const MAX_FILE_LEN: u64 = 1 << 20;

/// A node's validated configuration, from its file and its environment variables.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeConfig {
    pub node: NodeSettings,
    /// The node settings that were set explicitly, as text.
    pub own: Overrides,
    /// The cluster settings that were set explicitly. They take effect while this node is the active controller.
    pub cluster: Overrides,
}

impl NodeConfig {
    pub fn load(path: &Path) -> Result<NodeConfig, ConfigError> {
        NodeConfig::load_with(path, &Environment::default())
    }

    pub fn load_with(path: &Path, environment: &Environment) -> Result<NodeConfig, ConfigError> {
        let (mut node, mut cluster) = NodeConfig::load_overrides(path)?;
        node.extend(environment.node.clone());
        cluster.extend(environment.cluster.clone());
        NodeConfig::from_overrides(&node, cluster, path.parent().unwrap_or(Path::new("")))
            .map_err(|error| ConfigError::File { path: path.to_owned(), problem: error.to_string() })
    }

    /// Reads a file, and returns its node settings and its cluster settings. Each value is checked, but conflicts
    /// between settings are not.
    pub fn load_overrides(path: &Path) -> Result<(Overrides, Overrides), ConfigError> {
        let file_error = |problem: String| ConfigError::File { path: path.to_owned(), problem };
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes));
        if read.map_err(|error| file_error(error.to_string()))? as u64 > MAX_FILE_LEN {
            return Err(file_error(format!("it is longer than {MAX_FILE_LEN} bytes")));
        }
        let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| file_error("it is not UTF-8 text; save it as UTF-8".into()))?;
        // Text that is pasted from a web page can contain no-break spaces, which look like ordinary spaces.
        let text = text.replace('\u{a0}', " ");
        let table = text
            .trim_start_matches('\u{feff}')
            .parse()
            .map_err(|error: toml::de::Error| file_error(error.to_string()))?;
        let mut pairs = Vec::new();
        flatten("", table, &mut pairs);
        NodeConfig::split_by_scope(&pairs).map_err(|error| file_error(error.to_string()))
    }

    /// Checks names and values, and returns the node settings and the cluster settings separately.
    pub fn split_by_scope(pairs: &[(String, String)]) -> Result<(Overrides, Overrides), ConfigError> {
        let mut node = Overrides::new();
        let mut cluster = Overrides::new();
        for (name, value) in pairs {
            let (scope, _) = Scope::find(&[Scope::Node, Scope::Cluster], name.trim())?;
            let (name, value) = scope.check(name, value)?;
            if (if scope == Scope::Node { &mut node } else { &mut cluster }).insert(name.into(), value).is_some() {
                return Err(ConfigError::Repeated(name));
            }
        }
        Ok((node, cluster))
    }

    pub fn from_overrides(own: &Overrides, cluster: Overrides, directory: &Path) -> Result<NodeConfig, ConfigError> {
        let mut node = NodeSettings::read(&[own])?;
        check_data_directory(&node.data_directory, directory).map_err(ConfigError::Conflict)?;
        let paths = [&mut node.data_directory, &mut node.authority, &mut node.certificate, &mut node.key];
        for path in paths.into_iter().chain(&mut node.pid_file).chain(&mut node.metadata_directory) {
            *path = directory.join(&*path);
        }
        check_voters(&node).map_err(ConfigError::Conflict)?;
        ClusterSettings::check(&[&cluster])?;
        Ok(NodeConfig { node, own: own.clone(), cluster })
    }

    /// Returns the text of a config file with these settings. Each setting has its explanation as a comment.
    pub fn render(node: &Overrides, cluster: &Overrides) -> String {
        let mut text = String::new();
        for (scope, overrides) in [(Scope::Node, node), (Scope::Cluster, cluster)] {
            for setting in scope.settings() {
                let name = scope.name_of(setting);
                let Some(value) = overrides.get(name) else { continue };
                let is_bare =
                    value.parse::<bool>().is_ok() || value.parse::<i64>().is_ok_and(|n| n.to_string() == *value);
                let value = if is_bare { value.clone() } else { toml::Value::from(value.as_str()).to_string() };
                text += &format!("# {}\n{name} = {value}\n\n", setting.explanation);
            }
        }
        text.trim_end().to_owned() + "\n"
    }
}

/// Refuses a list of directories, which Kafka allows. As one path, the list would put the data on another disk. A node
/// that already keeps its data under such a name still starts.
fn check_data_directory(path: &Path, base: &Path) -> Result<(), String> {
    if !path.to_string_lossy().contains(',') || base.join(path).join("identity").exists() {
        return Ok(());
    }
    Err(format!(
        "log.dirs is {path:?}, which is a list, and a node has only one data directory; give one path, and use RAID or \
         LVM to combine disks"
    ))
}

fn check_voters(node: &NodeSettings) -> Result<(), String> {
    let mut ids: Vec<_> = node.voters.iter().map(|voter| voter.node).collect();
    ids.sort();
    ids.dedup();
    if ids.len() != node.voters.len() {
        return Err("controller.quorum.voters names a node twice".into());
    }
    match (node.roles.controller, ids.contains(&node.node_id)) {
        (true, false) => {
            Err(format!("process.roles has controller, but controller.quorum.voters lacks node {}", node.node_id))
        }
        (false, true) => {
            Err(format!("controller.quorum.voters has node {}, but process.roles lacks controller", node.node_id))
        }
        _ => Ok(()),
    }
}

fn flatten(prefix: &str, table: toml::Table, pairs: &mut Vec<(String, String)>) {
    for (key, value) in table {
        match value {
            toml::Value::Table(inner) => flatten(&format!("{prefix}{key}."), inner, pairs),
            value => pairs.push((format!("{prefix}{key}"), as_text(value))),
        }
    }
}

fn as_text(value: toml::Value) -> String {
    match value {
        toml::Value::String(text) => text,
        toml::Value::Array(items) => items.into_iter().map(as_text).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}
