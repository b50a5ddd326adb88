//! `abreast transactions`: lists, describes and aborts transactions.

use std::time::{Duration, SystemTime};

use abreast_client::{Admin, OpenTransaction, TransactionDescription};
use anyhow::{Context, bail};
use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};

use super::options::ConnectionOptions;
use super::output::{self, comma_list, escape_name, json_or_line};
use crate::setup::shell_quote;

/// The options of `abreast transactions`.
#[derive(Args)]
pub(super) struct Transactions {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The subcommands of `abreast transactions`.
#[derive(Subcommand)]
enum Action {
    /// List the transactional ids
    List {
        /// Only the ids that have an open transaction, the oldest first
        #[arg(long)]
        open: bool,
    },
    /// Show one transactional id, or the open transactions that hold back the readers of one partition
    Describe(Selection),
    /// Abort an id's open transaction and fence its producer, or abort a hanging transaction in one partition
    Abort {
        #[command(flatten)]
        selection: Selection,
        /// With --topic: the first offset of the transaction, as `describe` shows it
        #[arg(
            long,
            value_name = "N",
            conflicts_with = "transactional_id",
            required_unless_present = "transactional_id"
        )]
        start_offset: Option<u64>,
    },
}

/// A transactional id, or a partition.
#[derive(Args)]
#[command(group(ArgGroup::new("subject").required(true)))]
struct Selection {
    /// The producer's transactional id
    #[arg(long, value_name = "ID", group = "subject")]
    transactional_id: Option<String>,
    /// The partition's topic
    #[arg(long, value_name = "T", group = "subject", requires = "partition")]
    topic: Option<String>,
    /// The partition's index
    #[arg(long, value_name = "P", requires = "topic", conflicts_with = "transactional_id")]
    partition: Option<u32>,
}

impl Selection {
    fn partition(&self) -> anyhow::Result<(&str, u32)> {
        self.topic.as_deref().zip(self.partition).context("give --transactional-id, or --topic and --partition")
    }
}

impl Transactions {
    pub async fn run(self) -> anyhow::Result<()> {
        let json = self.connection.json;
        self.connection.with_client(async |client| self.action.run(&client.admin(), json).await).await
    }
}

impl Action {
    async fn run(self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        match self {
            Action::List { open } => list(admin, open, json).await,
            Action::Describe(Selection { transactional_id: Some(id), .. }) => describe(admin, &id, json).await,
            Action::Describe(selection) => describe_partition(admin, selection.partition()?, json).await,
            Action::Abort { selection: Selection { transactional_id: Some(id), .. }, .. } => {
                let state = admin.describe_transaction(&id).await?.state;
                admin.abort_transaction(&id).await?;
                let text = match &*state {
                    "Ongoing" => "had an open transaction, which is now aborted unless its commit arrived first",
                    _ => "had no open transaction",
                };
                let text = format!("{} {text}. Its producer is now fenced.", escape_name(&id));
                Ok(json_or_line(json, json!({"transactional_id": id, "previous_state": state, "fenced": true}), text)?)
            }
            Action::Abort { selection, start_offset } => {
                abort_hanging(admin, selection.partition()?, start_offset.context("give --start-offset")?, json).await
            }
        }
    }
}

fn open_for(transaction: &TransactionDescription) -> Option<Duration> {
    transaction.open_since.map(|since| SystemTime::now().duration_since(since).unwrap_or_default())
}

fn open_for_text(transaction: &TransactionDescription) -> String {
    let text = |age: Duration| humantime::format_duration(Duration::from_secs(age.as_secs())).to_string();
    open_for(transaction).map_or("-".into(), text)
}

fn to_json(transaction: &TransactionDescription) -> Value {
    json!({
        "transactional_id": transaction.id, "state": transaction.state, "producer_id": transaction.producer_id,
        "producer_epoch": transaction.producer_epoch, "timeout_ms": transaction.timeout.as_millis() as u64,
        "open_for_ms": open_for(transaction).map(|age| age.as_millis() as u64),
    })
}

async fn list(admin: &Admin, only_open: bool, json: bool) -> anyhow::Result<()> {
    let mut transactions = admin.list_transactions(only_open).await?;
    if only_open {
        transactions.sort_by_key(|transaction| transaction.open_since);
    }
    if json {
        return Ok(output::line(json!({"transactions": transactions.iter().map(to_json).collect::<Vec<_>>()}))?);
    }
    let rows = transactions.iter().map(|transaction| {
        let TransactionDescription { id, state, producer_id, producer_epoch, .. } = transaction;
        [
            escape_name(id),
            state.clone(),
            producer_id.to_string(),
            producer_epoch.to_string(),
            open_for_text(transaction),
        ]
    });
    Ok(output::table(["Transactional id", "State", "Producer", "Epoch", "Open for"], rows)?)
}

async fn describe(admin: &Admin, id: &str, json: bool) -> anyhow::Result<()> {
    let transaction = admin.describe_transaction(id).await?;
    let mut value = to_json(&transaction);
    value["partitions"] =
        transaction.partitions.iter().map(|(topic, index)| json!({"topic": topic, "partition": index})).collect();
    let text = format!(
        "Transactional id: {}\nState: {}\nProducer: {}, epoch {}\nTimeout: {}\nOpen for: {}\nPartitions: {}",
        escape_name(id),
        transaction.state,
        transaction.producer_id,
        transaction.producer_epoch,
        humantime::format_duration(transaction.timeout),
        open_for_text(&transaction),
        comma_list(transaction.partitions.iter().map(|(topic, index)| format!("{topic}-{index}"))),
    );
    Ok(json_or_line(json, value, text)?)
}

/// A partition's open transactions. Each has the transactional id whose coordinator is going to end it, if there is one.
async fn open_with_owners(
    admin: &Admin,
    (topic, partition): (&str, u32),
) -> anyhow::Result<Vec<(OpenTransaction, Option<TransactionDescription>)>> {
    let before = admin.open_transactions(topic, partition).await?;
    let known = admin.list_transactions(true).await?;
    let mut found = Vec::new();
    for open in before {
        let owner = match known.iter().find(|known| known.producer_id == open.producer_id) {
            Some(known) => Some(admin.describe_transaction(&known.id).await?),
            None => None,
        };
        let has_partition = |owner: &TransactionDescription| owner.partitions.contains(&(topic.to_owned(), partition));
        found.push((open, owner.filter(has_partition)));
    }
    // A transaction that has ended in the meantime must not be shown as one without a coordinator.
    let after = admin.open_transactions(topic, partition).await?;
    found.retain(|(open, _)| after.contains(open));
    Ok(found)
}

async fn describe_partition(admin: &Admin, partition: (&str, u32), json: bool) -> anyhow::Result<()> {
    let found = open_with_owners(admin, partition).await?;
    if json {
        let transactions = found.iter().map(|(open, owner)| {
            json!({
                "start_offset": open.start_offset, "producer_id": open.producer_id, "producer_epoch": open.producer_epoch,
                "transaction": owner.as_ref().map(to_json),
            })
        });
        return Ok(output::line(json!({"open_transactions": transactions.collect::<Vec<_>>()}))?);
    }
    let rows = found.iter().map(|(open, owner)| {
        [
            open.start_offset.to_string(),
            open.producer_id.to_string(),
            open.producer_epoch.to_string(),
            owner.as_ref().map_or("?".into(), |owner| escape_name(&owner.id)),
            owner.as_ref().map_or("?".into(), open_for_text),
        ]
    });
    output::table(["Start offset", "Producer", "Epoch", "Transactional id", "Open for"], rows)?;
    if found.iter().any(|(_, owner)| owner.is_none()) {
        output::note(
            "note: a transaction with the id ? hangs, unless this user may not describe its id; end it with `abreast \
             transactions abort --topic T --partition P --start-offset N`",
        );
    }
    Ok(())
}

async fn abort_hanging(admin: &Admin, (topic, partition): (&str, u32), start: u64, json: bool) -> anyhow::Result<()> {
    let found = open_with_owners(admin, (topic, partition)).await?;
    let open = match found.iter().find(|(open, _)| open.start_offset.0 == start) {
        None => bail!("no open transaction of {topic}-{partition} begins at offset {start}"),
        Some((_, Some(owner))) => bail!(
            "this transaction does not hang, and its coordinator may still commit it; abort it in all its partitions \
             with --transactional-id {}",
            if owner.id.contains(char::is_control) { escape_name(&owner.id) } else { shell_quote(&owner.id) }
        ),
        Some((open, None)) => open,
    };
    admin.abort_in_partition(topic, partition, open).await?;
    let value = json!({"topic": topic, "partition": partition, "start_offset": start, "aborted": true});
    Ok(json_or_line(json, value, format!("Aborted the transaction at offset {start} of {topic}-{partition}"))?)
}
