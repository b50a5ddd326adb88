//! `abreast events`: prints the controller's events, such as changes of leader and ISR.

use std::time::Duration;

use abreast_client::{Client, Event};
use abreast_net::transactions::is_internal_topic;
use clap::Args;
use serde_json::json;

use super::options::ConnectionOptions;
use super::output::json_or_line;

/// The options of `abreast events`.
#[derive(Args)]
pub(super) struct Events {
    /// Only the events of this topic
    #[arg(long)]
    topic: Option<String>,
    /// Keep printing new events as they happen
    #[arg(long)]
    follow: bool,
    /// Leave out the events of __consumer_offsets
    #[arg(long)]
    exclude_internal: bool,
    #[command(flatten)]
    connection: ConnectionOptions,
}

impl Events {
    pub async fn run(self) -> anyhow::Result<()> {
        self.connection.with_client(async |client| self.print(client).await).await
    }

    async fn print(&self, client: &Client) -> anyhow::Result<()> {
        let admin = client.admin();
        let topic = self.topic.as_deref();
        let mut page = admin.events(topic, 0, Duration::ZERO).await?;
        if let (Some(topic), true) = (topic, page.events.is_empty()) {
            // This fails if the topic does not exist, so that a misspelt name does not look like a topic with no
            // events.
            admin.describe_topic(topic).await?;
        }
        loop {
            let is_internal =
                |event: &Event| event.partition.as_ref().is_some_and(|(topic, _)| is_internal_topic(topic));
            let mut shown = page.events.iter().filter(|event| !(self.exclude_internal && is_internal(event)));
            shown.try_for_each(|event| print_event(event, self.connection.json))?;
            if !self.follow {
                return Ok(());
            }
            page = admin.events(topic, page.next, Duration::from_secs(10)).await?;
        }
    }
}

fn print_event(event: &Event, json: bool) -> std::io::Result<()> {
    let time = humantime::format_rfc3339_millis(event.time.max(std::time::UNIX_EPOCH)).to_string();
    let (topic, partition) = event.partition.clone().unzip();
    let value = json!({
        "number": event.number, "time": time, "topic": topic, "partition": partition,
        "node": event.node, "kind": event.kind, "reason": event.reason, "text": event.text,
    });
    json_or_line(json, value, format_args!("{time}  {}", event.text))
}
