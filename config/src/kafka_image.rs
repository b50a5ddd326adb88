//! What the environment variables of Kafka's container image mean.

use std::path::Path;
use std::sync::LazyLock;

use regex_lite::Regex;

use crate::file::read_text;
use crate::jaas;

pub(crate) const PREFIX: &str = "KAFKA_";
/// The image reads this file if it is mounted.
pub(crate) const MOUNTED_FILE: &str = "/mnt/shared/config/server.properties";
/// The variables that end in `_FILENAME` or `_CREDENTIALS` name files in this directory.
const SECRETS_DIRECTORY: &str = "/etc/kafka/secrets";
const JAAS_OPTION: &str = "-Djava.security.auth.login.config=";

/// Whether the variable is one of those that Kubernetes adds for each service, such as `KAFKA_PORT`.
pub(crate) fn is_service_link(variable: &str) -> bool {
    static ENDING: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"_(PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?|SERVICE_HOST|SERVICE_PORT_\w+)$")
            .expect("the pattern is fixed")
    });
    ENDING.is_match(variable)
}

pub(crate) fn is_kafkas(variable: &str) -> bool {
    variable.starts_with(PREFIX) || variable == "CLUSTER_ID"
}

/// The settings that a variable stands for. One that is for the JVM or for the image's scripts stands for none.
pub(crate) fn settings_for(variable: &str, value: &str) -> Result<Vec<(String, String)>, String> {
    let name = variable.strip_prefix(PREFIX).unwrap_or(variable);
    // The image writes `_` as `__` and `-` as `___`. Those occur only in names of listeners, where a dot means the same.
    let words: Vec<_> = name.split('_').filter(|word| !word.is_empty()).collect();
    let setting = words.join(".").to_lowercase();
    let secret_file = Path::new(SECRETS_DIRECTORY).join(value);
    let read = |path: &Path| read_text(path).map_err(|problem| format!("cannot read {path:?}: {problem}"));
    Ok(match words[..] {
        ["OPTS"] => match value.split_whitespace().find_map(|option| option.strip_prefix(JAAS_OPTION)) {
            Some(path) => jaas::settings_in_file(&read(Path::new(path))?),
            None => Vec::new(),
        },
        ["SSL", "KEYSTORE" | "TRUSTSTORE", "FILENAME"] => {
            vec![(setting.replace("filename", "location"), secret_file.to_string_lossy().into_owned())]
        }
        ["SSL", "KEYSTORE" | "TRUSTSTORE" | "KEY", "CREDENTIALS"] => {
            vec![(setting.replace("credentials", "password"), read(&secret_file)?)]
        }
        [.., "OPTS"] | ["VERSION" | "HOME" | "DEBUG"] | ["JMX" | "LOG4J", ..] | ["TOOLS", "LOG4J", ..] => Vec::new(),
        _ => vec![(setting, value.into())],
    })
}
