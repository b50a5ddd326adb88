//! `abreast configs`: shows and changes the settings of the cluster or of a topic.

use abreast_client::{Admin, TopicChange};
use abreast_config::{Overrides, Scope};
use anyhow::Context;
use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;

use super::options::{ConnectionOptions, parse_key_value};
use super::output::{self, json_or_line};

/// The options of `abreast configs`.
#[derive(Args)]
pub(super) struct Configs {
    #[command(subcommand)]
    action: Action,
    /// Use this topic's settings instead of the cluster's
    #[arg(long, global = true)]
    topic: Option<String>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The subcommands of `abreast configs`.
#[derive(Subcommand)]
enum Action {
    /// Show the current value of each setting, and where the value comes from
    Describe,
    /// Change settings, at once and on every node
    #[command(group(ArgGroup::new("change").required(true).multiple(true)))]
    Alter {
        /// A setting and its new value
        #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value, group = "change")]
        config: Vec<(String, String)>,
        /// A setting to reset to its default
        #[arg(long, value_name = "KEY", group = "change")]
        delete_config: Vec<String>,
    },
}

impl Configs {
    pub async fn run(self) -> anyhow::Result<()> {
        let Configs { action, topic, connection } = self;
        let work = async |client: &abreast_client::Client| {
            let Action::Alter { config, delete_config } = action else {
                return describe(&client.admin(), topic, connection.json).await;
            };
            if let Some(topic) = &topic {
                let change = delete_config.into_iter().fold(TopicChange::new(), TopicChange::unset);
                client
                    .admin()
                    .alter_topic(
                        topic,
                        config.into_iter().fold(change, |change, (name, value)| change.set(name, value)),
                    )
                    .await?;
            } else {
                let removals = delete_config.into_iter().map(|name| (name, None));
                client
                    .admin()
                    .alter_settings(removals.chain(config.into_iter().map(|(name, value)| (name, Some(value)))))
                    .await?;
            }
            Ok(json_or_line(connection.json, json!({"topic": topic, "altered": true}), "The settings are changed.")?)
        };
        connection.with_client(work).await
    }
}

async fn describe(admin: &Admin, topic: Option<String>, json: bool) -> anyhow::Result<()> {
    let not_allowed = |resource| format!("this user is not allowed DescribeConfigs on the {resource}");
    let cluster = admin.describe_cluster().await?.settings.with_context(|| not_allowed("cluster"))?;
    let (scope, overrides) = match &topic {
        Some(name) => (Scope::Topic, admin.describe_topic(name).await?.settings.with_context(|| not_allowed("topic"))?),
        None => (Scope::Cluster, Overrides::new()),
    };
    let rows = scope.settings().map(|setting| {
        let sources =
            [(overrides.contains_key(setting.name), "topic"), (cluster.contains_key(setting.cluster_name), "cluster")];
        let source = sources.iter().find(|(set, _)| *set).map_or("default", |(_, source)| source);
        [scope.name_of(setting), setting.value_in(&[&overrides, &cluster]).unwrap_or_default(), source]
            .map(str::to_owned)
    });
    if !json {
        return Ok(output::table(["Setting", "Value", "Source"], rows)?);
    }
    let configs: Vec<_> =
        rows.map(|[name, value, source]| json!({"name": name, "value": value, "source": source})).collect();
    Ok(output::line(json!({"topic": topic, "configs": configs}))?)
}
