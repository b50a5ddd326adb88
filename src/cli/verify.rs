//! `abreast verify`: compares the replicas of each partition of a topic by checksum.

use abreast_client::{Client, Verification};
use anyhow::ensure;
use clap::Args;
use serde_json::json;

use super::options::ConnectionOptions;
use super::output::{self, note, pluralize};

/// The options of `abreast verify`.
#[derive(Args)]
pub(super) struct Verify {
    /// The topic whose replicas to compare
    #[arg(long)]
    topic: String,
    #[command(flatten)]
    connection: ConnectionOptions,
}

fn verdict(partition: &Verification) -> &'static str {
    match partition.replicas.iter().all(|(_, checksum)| checksum.is_ok()) {
        true if partition.is_sound() => "same",
        true => "different",
        false => "unread",
    }
}

impl Verify {
    pub async fn run(self) -> anyhow::Result<()> {
        self.connection.with_client(async |client| self.verify(client).await).await
    }

    async fn verify(&self, client: &Client) -> anyhow::Result<()> {
        let partitions = client.admin().verify_topic(&self.topic).await?;
        if self.connection.json {
            output::line(
                json!({"topic": self.topic, "partitions": partitions.iter().map(partition_json).collect::<Vec<_>>()}),
            )?;
        } else {
            output::table(["Partition", "From", "Until", "Checksums", "Result"], partitions.iter().map(partition_row))?;
        }
        for partition in &partitions {
            for (node, error) in
                partition.replicas.iter().filter_map(|(node, checksum)| Some((node, checksum.as_ref().err()?)))
            {
                note(format_args!("{}-{} on node {node}: {error}", self.topic, partition.partition));
            }
        }
        let failed = partitions.iter().filter(|partition| !partition.is_sound()).count();
        ensure!(failed == 0, "the replicas of {} differ or could not be read", pluralize(failed as u64, "partition"));
        Ok(())
    }
}

fn partition_row(partition: &Verification) -> [String; 5] {
    let checksums = partition.replicas.iter().map(|(node, checksum)| {
        checksum.as_ref().map_or(format!("{node}:?"), |checksum| format!("{node}:{checksum:08x}"))
    });
    let from = partition.offsets.start.to_string();
    let until = partition.offsets.end.to_string();
    let result = format!("{}{}", verdict(partition), if partition.by_key { ", by key" } else { "" });
    [partition.partition.to_string(), from, until, checksums.collect::<Vec<_>>().join(" "), result]
}

fn partition_json(partition: &Verification) -> serde_json::Value {
    let replicas = partition.replicas.iter().map(|(node, checksum)| {
        json!({"node": node, "checksum": checksum.as_ref().ok().map(|checksum| format!("{checksum:08x}")), "error": checksum.as_ref().err().map(ToString::to_string)})
    });
    json!({
        "partition": partition.partition, "from": partition.offsets.start, "until": partition.offsets.end,
        "result": verdict(partition), "by_key": partition.by_key, "replicas": replicas.collect::<Vec<_>>(),
    })
}
