//! Renders the catalog as `docs/settings.md`.

use crate::{ClusterSettings, GroupSettings, ListenerSettings, NodeSettings, QuotaSettings, Setting, TopicSettings};

const INTRODUCTION: &str = "\
# Settings

Settings have Kafka's names and defaults wherever Kafka has the setting, except for the heartbeat interval, the session
timeout and the quorum's election timeout, which are far shorter, and the rates of moves and the connections from one
address, which have a limit. `abreast settings` prints this page.

A node's file is TOML in UTF-8, of at most 1 MiB. Keys may be dotted, quoted or grouped in tables, numbers may be in
quotes, and a byte order mark or CRLF line ends make no difference. An unknown name is an error, and all errors are
reported at once. A file whose name ends in `.properties` is read as Kafka reads its `server.properties`.

Either kind of file may have the rest of a Kafka broker's settings:

- `broker.id`, `log.dir`, `log.retention.hours`, `log.retention.minutes`, `log.roll.hours`, `log.roll.jitter.hours` and
  `security.inter.broker.protocol` mean what they mean in Kafka. Kafka's own `authorizer.class.name` means
  `authentication.enable=true`.
- Those of Kafka's threads, buffers and metrics have no effect, and the node lists them once in its log.
- One that asks for something which Abreast does not do is an error that says what to use instead.

A listener setting applies to all listeners. With `listener.name.NAME.` in front, it applies to that one.

An environment variable takes the place of the file's value. Its name is `ABREAST_` and the setting's, in capitals with
`_` for `.`, as in `ABREAST_NUM_SHARDS=4`. An empty one is ignored, and one that names no setting draws a warning. A node
with no file, or with a `.properties` file, also reads [the variables of Kafka's image](containers.md#variables).

The value in force is the first that is set of:

1. the topic's own (`abreast topics alter --topic T --config KEY=VALUE`), or the group's own
   (`kafka-configs --alter --group G --add-config KEY=VALUE`);
2. the cluster's (`abreast configs alter --config KEY=VALUE`);
3. the one in the active controller's file, so give every voter the same;
4. the default.
";

pub fn reference_page() -> String {
    let sections = [
        ("Node", NodeSettings::ALL),
        ("Listener", ListenerSettings::ALL),
        ("Cluster", ClusterSettings::ALL),
        ("Topic", TopicSettings::ALL),
        ("Group", GroupSettings::ALL),
        ("Quota", QuotaSettings::ALL),
    ];
    sections.iter().fold(INTRODUCTION.to_owned(), |page, (title, settings)| {
        let rows: String = settings.iter().map(row).collect();
        format!("{page}\n## {title} settings\n\n| Name | Default | Takes | Meaning |\n|---|---|---|---|\n{rows}")
    })
}

fn row(setting: &Setting) -> String {
    let mut name = format!("`{}`", setting.name);
    if setting.cluster_name != setting.name {
        name += &format!(" (cluster: `{}`)", setting.cluster_name);
    }
    let default =
        setting.default.filter(|default| !default.is_empty()).map_or(String::new(), |default| format!("`{default}`"));
    format!("| {name} | {default} | {} | {} |\n", setting.allowed(), setting.explanation)
}
