//! `abreast quotas`: changes and lists client quotas.

use abreast_client::{Admin, QuotaEntity, QuotaName};
use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};

use super::options::{ConnectionOptions, parse_key_value};
use super::output::{self, comma_list, json_or_line};

/// The options of `abreast quotas`.
#[derive(Args)]
pub(super) struct Quotas {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The subcommands of `abreast quotas`.
#[derive(Subcommand)]
enum Action {
    /// Set or remove the quotas of a user, a client id, both together, or an IP address
    Alter(Alter),
    /// List all quotas
    List,
}

/// The options of `abreast quotas alter`.
#[derive(Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true)))]
#[command(group(ArgGroup::new("entity").required(true).multiple(true)))]
struct Alter {
    /// For this user
    #[arg(long, value_name = "NAME", group = "entity")]
    user: Option<String>,
    /// For each user that has no quota of its own
    #[arg(long, group = "entity", conflicts_with = "user")]
    user_defaults: bool,
    /// For this client id
    #[arg(long, value_name = "ID", group = "entity")]
    client: Option<String>,
    /// For each client id that has no quota of its own
    #[arg(long, group = "entity", conflicts_with = "client")]
    client_defaults: bool,
    /// For this IP address
    #[arg(long, value_name = "ADDRESS", group = "entity")]
    ip: Option<String>,
    /// For each IP address that has no quota of its own
    #[arg(long, group = "entity", conflicts_with = "ip")]
    ip_defaults: bool,
    /// A quota: producer_byte_rate, consumer_byte_rate, request_percentage, or for an address connection_creation_rate
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value, group = "change")]
    config: Vec<(String, String)>,
    /// Remove this quota
    #[arg(long, value_name = "KEY", group = "change")]
    delete_config: Vec<String>,
}

/// As in Kafka's protocol, a default has the name `null`.
fn entity_json(entity: &QuotaEntity) -> Value {
    let parts = entity.parts().map(|(kind, name)| match name {
        QuotaName::Named(name) => (kind, json!(name)),
        QuotaName::Default => (kind, Value::Null),
    });
    parts.collect()
}

impl Quotas {
    pub async fn run(self) -> anyhow::Result<()> {
        let json = self.connection.json;
        anyhow::ensure!(
            self.connection.client_id == abreast_net::quotas::DEFAULT_CLIENT_ID,
            "--client-id is this command's own id; name the client id of a quota with --client"
        );
        let work = async |client: &abreast_client::Client| match self.action {
            Action::Alter(alter) => alter.run(&client.admin(), json).await,
            Action::List => list(&client.admin(), json).await,
        };
        self.connection.with_client(work).await
    }
}

impl Alter {
    async fn run(self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        let name = |name: Option<String>, is_default: bool| {
            name.map(QuotaName::Named).or(is_default.then_some(QuotaName::Default))
        };
        let mut entity = QuotaEntity::default();
        entity.user =
            name(self.user.map(|user| user.strip_prefix("User:").unwrap_or(&user).to_owned()), self.user_defaults);
        entity.client_id = name(self.client, self.client_defaults);
        entity.ip = name(self.ip, self.ip_defaults);
        let removed = self.delete_config.into_iter().map(|name| (name, None));
        let set = self.config.into_iter().map(|(name, value)| (name, Some(value)));
        admin.alter_quotas(entity.clone(), removed.chain(set)).await?;
        let text = format!("The quotas of {entity} are altered.");
        Ok(json_or_line(json, json!({"entity": entity_json(&entity), "altered": true}), text)?)
    }
}

async fn list(admin: &Admin, json: bool) -> anyhow::Result<()> {
    let entities = admin.list_quotas().await?.into_iter();
    if json {
        let entities = entities.map(|(entity, quotas)| json!({"entity": entity_json(&entity), "configs": quotas}));
        return Ok(output::line(json!({"quotas": entities.collect::<Vec<_>>()}))?);
    }
    let rows = entities.map(|(entity, quotas)| {
        [entity.to_string(), comma_list(quotas.iter().map(|(name, value)| format!("{name}={value}")))]
    });
    Ok(output::table(["Entity", "Quotas"], rows)?)
}
