//! `abreast bench`

mod load;
mod meter;

use std::time::Duration;

use abreast_client::{Client, NewTopic, Position};
use anyhow::ensure;
use clap::{Args, Subcommand, value_parser};
use serde_json::json;

use self::load::{Load, Timing};
use self::meter::Meter;
use super::options::{AcksOption, CompressionOption, Connection, interruption, key_value};
use super::output::{self, counted, note};

#[derive(Args)]
pub(super) struct Bench {
    #[command(subcommand)]
    mode: Mode,
    /// Use this existing topic. Otherwise one is made for the run, and deleted after it
    #[arg(long, global = true, conflicts_with_all = ["partitions", "replication_factor", "config"])]
    topic: Option<String>,
    /// Partitions of the topic that is made
    #[arg(long, global = true, value_name = "N", default_value_t = 12)]
    partitions: u32,
    /// Its replication factor [default: 3, or the number of nodes if that is less]
    #[arg(long, global = true, value_name = "N")]
    replication_factor: Option<u32>,
    /// A setting for it
    #[arg(long, global = true, value_name = "KEY=VALUE", value_parser = key_value)]
    config: Vec<(String, String)>,
    /// Bytes in each record's value, which are random
    #[arg(long, global = true, value_name = "BYTES", default_value_t = 1024, value_parser = value_parser!(u32).range(8..=16 << 20))]
    record_size: u32,
    /// When a record counts as sent
    #[arg(long, global = true, default_value = "all", allow_hyphen_values = true)]
    acks: AcksOption,
    /// How to compress batches
    #[arg(long, global = true, default_value = "none")]
    compression: CompressionOption,
    /// Records a second. Latency then counts from when each was due. The default is flat out
    #[arg(long, global = true, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    rate: Option<u64>,
    /// How long to measure
    #[arg(long, global = true, value_name = "SECONDS", default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    duration: u32,
    /// How long to run before measuring
    #[arg(long, global = true, value_name = "SECONDS", default_value_t = 1)]
    warmup: u32,
    /// Measure this many records, with no warm-up, instead of for a time
    #[arg(long, global = true, value_name = "N", conflicts_with_all = ["duration", "warmup"], value_parser = value_parser!(u64).range(1..))]
    records: Option<u64>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, Subcommand)]
enum Mode {
    /// From sending a record to its ack
    Produce,
    /// Reading a backlog from its start. Without --topic, one is written first
    Consume,
    /// From sending a record to a consumer having it
    E2e,
}

impl Bench {
    pub async fn run(self) -> anyhow::Result<()> {
        self.connection.with_client(async |client| self.on_topic(client).await).await
    }

    async fn on_topic(&self, client: &Client) -> anyhow::Result<()> {
        let (admin, interrupted) = (client.admin(), interruption()?);
        let name = self.topic.clone().unwrap_or_else(|| format!("bench-{:08x}", fastrand::u32(..)));
        if self.topic.is_none() {
            let nodes = admin.describe_cluster().await?.nodes.len() as u32;
            let topic = NewTopic::new(&name)
                .partitions(self.partitions)
                .replication_factor(self.replication_factor.unwrap_or(nodes.min(3)));
            admin.create_topic(self.config.iter().fold(topic, |topic, (name, value)| topic.set(name, value))).await?;
        }
        let outcome = tokio::select! {
            outcome = self.measure(client, &name) => outcome,
            () = interrupted => Err(anyhow::anyhow!("interrupted")),
        };
        if self.topic.is_none()
            && let Err(error) = admin.delete_topic(&name).await
        {
            note(format_args!("topic {name} is left behind: {error}"));
        }
        outcome
    }

    async fn measure(&self, client: &Client, topic: &str) -> anyhow::Result<()> {
        let description = client.admin().describe_topic(topic).await?;
        let producer = client.producer().acks(self.acks.into()).compression(self.compression.into());
        let producer = producer.delivery_timeout(self.connection.timeout()).build();
        producer.partition_count(topic).await?;
        let nodes = client.admin().describe_cluster().await?.nodes;
        let io_uring = nodes.iter().all(|node| node.disk_engine.as_deref() != Some("blocking"));
        if !io_uring {
            note(
                "warning: a node is not using io_uring, which will show in these figures; `abreast cluster describe` says which",
            );
        }
        let timing = match self.records {
            Some(records) => Timing::Records(records),
            None => Timing::Period {
                warmup: Duration::from_secs(self.warmup.into()),
                measured: Duration::from_secs(self.duration.into()),
            },
        };
        let load =
            Load { producer, topic: topic.to_owned(), record_size: self.record_size as usize, rate: self.rate, timing };
        let (mode, meter) = match self.mode {
            Mode::Produce => ("produce", load.produce().await?),
            Mode::E2e => {
                ("e2e", load.end_to_end(client.consumer(topic).build().await?, self.connection.timeout()).await?)
            }
            Mode::Consume => {
                if self.topic.is_none() {
                    load.produce().await?;
                }
                (
                    "consume",
                    load::consume(client.consumer(topic).start(Position::Beginning).until_end(), self.records).await?,
                )
            }
        };
        ensure!(meter.records() > 0, "there were no records to measure");
        self.report(mode, &meter, description.partitions.len(), description.partitions[0].replicas.len(), io_uring)
    }

    fn report(
        &self,
        mode: &str,
        meter: &Meter,
        partitions: usize,
        factor: usize,
        io_uring: bool,
    ) -> anyhow::Result<()> {
        let acks =
            clap::ValueEnum::to_possible_value(&self.acks).map(|value| value.get_name().to_owned()).unwrap_or_default();
        let (seconds, latency) = (meter.seconds(), meter.percentiles());
        let (megabytes, records) = (meter.bytes() as f64 / 1e6 / seconds, meter.records() as f64 / seconds);
        if self.connection.json {
            let latency = latency.map(|all| {
                all.iter().map(|(name, millis)| (name.to_string(), json!(millis))).collect::<serde_json::Map<_, _>>()
            });
            return Ok(output::line(json!({
                "mode": mode, "partitions": partitions, "replication_factor": factor, "acks": acks, "rate": self.rate,
                "io_uring": io_uring,
                "record_size": meter.bytes() / meter.records(), "records": meter.records(), "bytes": meter.bytes(), "seconds": seconds,
                "mb_per_second": megabytes, "records_per_second": records, "latency_ms": latency,
            }))?);
        }
        let shape = format!("{}, replication factor {factor}, acks={acks}", counted(partitions as u64, "partition"));
        output::line(format_args!(
            "{mode}: {} of {} bytes in {seconds:.1} s; {shape}",
            counted(meter.records(), "record"),
            meter.bytes() / meter.records()
        ))?;
        output::line(format_args!("throughput  {megabytes:.1} MB/s  {records:.0} records/s"))?;
        if let Some(latency) = latency {
            output::line(format_args!(
                "latency ms  {}",
                latency.map(|(name, millis)| format!("{name} {millis:.2}")).join("  ")
            ))?;
            if self.rate.is_none() {
                note("Flat out, latency is mostly time spent queueing. Use --rate to see it under a steady load.");
            }
        }
        Ok(())
    }
}
