//! Reading and writing a node's file. It is TOML, in which `a.b = 1`, `"a.b" = "1"`, and `b = 1` under `[a]` all mean the
//! same. A file whose name ends in `.properties` is read as Java reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

use crate::given::GivenSettings;
use crate::listeners::LISTENER_PREFIX;
use crate::{
    CertificateSource, ClusterSettings, ConfigError, Environment, Listener, ListenerSettings, NodeSettings, Overrides,
    Scope, kafka_image,
};

const MAX_FILE_LEN: u64 = 1 << 20;

/// A node's validated configuration, from its file and its environment variables.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeConfig {
    pub node: NodeSettings,
    /// The listeners for clients. The first is the main one.
    pub listeners: Vec<Listener>,
    pub certificates: CertificateSource,
    /// The node settings that were set explicitly, as text.
    pub own: Overrides,
    /// The cluster settings that were set explicitly. They take effect while this node is the active controller.
    pub cluster: Overrides,
    /// The names of Kafka's settings that were given, and have no effect here.
    pub without_effect: BTreeSet<String>,
}

impl NodeConfig {
    pub fn load(path: &Path) -> Result<NodeConfig, ConfigError> {
        NodeConfig::load_with(path, &Environment::default())
    }

    pub fn load_with(path: &Path, environment: &Environment) -> Result<NodeConfig, ConfigError> {
        let mut given = read_file(path)?;
        given.overlay(&environment.given);
        let config = NodeConfig::from_given(given, is_properties(path), path.parent().unwrap_or(Path::new("")));
        config.map_err(|error| ConfigError::File { path: path.to_owned(), problem: error.to_string() })
    }

    /// The configuration of a process that has these environment variables, and perhaps a file. A node with a TOML file
    /// ignores the variables of Kafka's image.
    pub fn for_process(
        path: Option<&Path>,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<(NodeConfig, Environment), ConfigError> {
        let path = path.or_else(|| Some(Path::new(kafka_image::MOUNTED_FILE)).filter(|path| path.exists()));
        let environment = match path.is_none_or(is_properties) {
            true => Environment::read_with_kafkas(variables.into_iter().collect())?,
            false => Environment::read(variables)?,
        };
        let config = match path {
            Some(path) => NodeConfig::load_with(path, &environment)?,
            None => NodeConfig::from_given(environment.given.clone(), true, Path::new(""))?,
        };
        Ok((config, environment))
    }

    fn from_given(mut given: GivenSettings, is_standalone: bool, directory: &Path) -> Result<NodeConfig, ConfigError> {
        if is_standalone {
            given.add_standalone_defaults()?;
        }
        let config = NodeConfig::from_overrides(&given.node, given.cluster, directory)?;
        Ok(NodeConfig { without_effect: given.without_effect, ..config })
    }

    /// Reads a file, and returns its node settings and its cluster settings. Each value is checked, but conflicts
    /// between settings are not.
    pub fn load_overrides(path: &Path) -> Result<(Overrides, Overrides), ConfigError> {
        read_file(path).map(|given| (given.node, given.cluster))
    }

    /// Checks names and values, and returns the node settings and the cluster settings separately.
    pub fn split_by_scope(pairs: &[(String, String)]) -> Result<(Overrides, Overrides), ConfigError> {
        GivenSettings::from_pairs(pairs).map(|given| (given.node, given.cluster))
    }

    pub fn from_overrides(
        own: &Overrides,
        mut cluster: Overrides,
        directory: &Path,
    ) -> Result<NodeConfig, ConfigError> {
        let mut node = NodeSettings::read(&[own])?;
        check_data_directory(&node.data_directory, directory).map_err(ConfigError::Conflict)?;
        let paths = [&mut node.data_directory, &mut node.authority, &mut node.certificate, &mut node.key];
        let optional_paths =
            [&mut node.pid_file, &mut node.metadata_directory, &mut node.revocations, &mut node.secret_file];
        for path in paths.into_iter().chain(optional_paths.into_iter().flatten()) {
            *path = directory.join(&*path);
        }
        check_voters(&node).map_err(ConfigError::Conflict)?;
        if node.founds_alone() {
            cluster.entry("offsets.topic.replication.factor".into()).or_insert("1".into());
        }
        ClusterSettings::check(&[&cluster])?;
        node.add_missing_main_listener();
        let listeners = node.resolve_listeners(own, directory)?;
        let certificates = node.certificate_source(own)?;
        Ok(NodeConfig { node, listeners, certificates, own: own.clone(), cluster, without_effect: BTreeSet::new() })
    }

    /// HTTP follows the rules of the one-address form, with none of the listeners' settings.
    pub fn http_listener(&self) -> Listener {
        let defaults = ListenerSettings::read(&[]).expect("every setting of a listener is optional");
        Listener::unnamed(&self.node, self.node.http_address(), defaults)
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
        for (name, value) in node.iter().filter(|(name, _)| name.starts_with(LISTENER_PREFIX)) {
            text += &format!("{} = {}\n", toml::Value::from(name.as_str()), toml::Value::from(value.as_str()));
        }
        text.trim_end().to_owned() + "\n"
    }
}

fn is_properties(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("properties"))
}

/// Reads a small file that a person may have written. The byte order mark is removed.
pub(crate) fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes));
    if read.map_err(|error| error.to_string())? as u64 > MAX_FILE_LEN {
        return Err(format!("it is longer than {MAX_FILE_LEN} bytes"));
    }
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    Ok(text.ok_or("it is not UTF-8 text; save it as UTF-8")?.trim_start_matches('\u{feff}').into())
}

fn read_file(path: &Path) -> Result<GivenSettings, ConfigError> {
    let read = || {
        // Text that is pasted from a web page can contain no-break spaces, which look like ordinary spaces.
        let text = read_text(path)?.replace('\u{a0}', " ");
        let pairs = if is_properties(path) { parse_properties(&text)? } else { parse_toml(&text)? };
        GivenSettings::from_pairs(&pairs).map_err(|error| error.to_string())
    };
    read().map_err(|problem| ConfigError::File { path: path.to_owned(), problem })
}

fn parse_toml(text: &str) -> Result<Vec<(String, String)>, String> {
    let mut pairs = Vec::new();
    // The parser's whole message quotes the line, which may have a password.
    let describe = |error: toml::de::Error| {
        let line =
            text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count() + 1;
        format!("TOML parse error at line {line}: {}", error.message())
    };
    flatten("", text.parse().map_err(describe)?, &mut pairs);
    Ok(pairs)
}

/// As in Kafka, the last line of a name counts. An empty value means that the setting is not set, except for a list that
/// may be empty.
fn parse_properties(text: &str) -> Result<Vec<(String, String)>, String> {
    let pairs = properties_in(text)?;
    let is_unset = |name: &str, value: &str| {
        value.trim().is_empty() && name != "log.cleanup.policy" && GivenSettings::is_known(name)
    };
    Ok(pairs.into_iter().filter(|(name, value)| !is_unset(name, value)).collect())
}

fn properties_in(text: &str) -> Result<BTreeMap<String, String>, String> {
    let mut pairs = BTreeMap::new();
    let mut lines = java_properties::PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8);
    lines.read_into(|name, value| drop(pairs.insert(name, value))).map_err(|error| error.to_string())?;
    Ok(pairs)
}

/// Reads any file of Java properties, such as a Kafka client's.
pub fn read_properties(path: &Path) -> Result<BTreeMap<String, String>, ConfigError> {
    read_text(path)
        .and_then(|text| properties_in(&text))
        .map_err(|problem| ConfigError::File { path: path.into(), problem })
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
