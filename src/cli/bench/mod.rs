//! `abreast bench`: measures a cluster's throughput and latency.

mod load;
mod meter;
mod parallel;
mod pending;

use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_client::{Client, NewTopic, Position, Producer};
use anyhow::ensure;
use clap::{Args, Subcommand, value_parser};
use serde_json::json;

use self::load::{Load, RunLength};
use self::meter::Meter;
use super::options::{AcksOption, CompressionOption, ConnectionOptions, parse_key_value, shutdown_signal};
use super::output::{self, note, pluralize};

/// The options of `abreast bench`.
#[derive(Args)]
pub(super) struct Bench {
    #[command(subcommand)]
    mode: Mode,
    /// Use this existing topic. Otherwise a temporary topic is created for the run, and deleted afterwards
    #[arg(long, global = true, conflicts_with_all = ["partitions", "replication_factor", "config"])]
    topic: Option<String>,
    /// The number of partitions of the temporary topic
    #[arg(long, global = true, value_name = "N", default_value_t = 12)]
    partitions: u32,
    /// The replication factor of the temporary topic [default: 3, or the number of nodes if that is less]
    #[arg(long, global = true, value_name = "N")]
    replication_factor: Option<u32>,
    /// A setting for the temporary topic
    #[arg(long, global = true, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    config: Vec<(String, String)>,
    /// The size of each record's value. Values are random bytes
    #[arg(long, global = true, value_name = "BYTES", default_value_t = 1024, value_parser = value_parser!(u32).range(8..=16 << 20))]
    record_size: u32,
    /// Give each record a random key of 8 bytes
    #[arg(long, global = true)]
    keyed: bool,
    /// How many producers share the load, each with its own connections. Not for e2e
    #[arg(long, global = true, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=10_000))]
    producers: u64,
    /// The size at which a batch is full [default: 262144]
    #[arg(long, global = true, value_name = "BYTES")]
    batch_bytes: Option<usize>,
    /// How long a batch that is not full waits for more records [default: 1]
    #[arg(long, global = true, value_name = "N")]
    linger_ms: Option<u64>,
    /// The most bytes of undelivered records that each producer may hold [default: 33554432]
    #[arg(long, global = true, value_name = "BYTES")]
    memory_bytes: Option<usize>,
    /// When a record counts as sent
    #[arg(long, global = true, default_value = "all", allow_hyphen_values = true)]
    acks: AcksOption,
    /// How to compress batches
    #[arg(long, global = true, default_value = "none")]
    compression: CompressionOption,
    /// Records per second. Latency is then measured from when each record was due. The default is as fast as possible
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
    connection: ConnectionOptions,
}

/// The subcommands of `abreast bench`, which choose what is measured.
#[derive(Clone, Copy, Subcommand)]
enum Mode {
    /// Measure from sending a record until its ack
    Produce,
    /// Measure reading a backlog from its start. Without --topic, a backlog is written first
    Consume,
    /// Measure from sending a record until a consumer receives it
    E2e,
}

impl Bench {
    pub async fn run(self) -> anyhow::Result<()> {
        ensure!(self.producers == 1 || !matches!(self.mode, Mode::E2e), "e2e has one producer; drop --producers");
        let bench = Arc::new(self);
        bench.connection.with_client(async |client| bench.run_on_topic(client).await).await
    }

    async fn run_on_topic(self: &Arc<Self>, client: &Client) -> anyhow::Result<()> {
        let admin = client.admin();
        let interrupted = shutdown_signal()?;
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
            note(format_args!("topic {name} could not be deleted: {error}"));
        }
        outcome
    }

    /// Builds a producer that has already fetched the metadata of `topic`.
    async fn producer(&self, client: &Client, topic: &str) -> anyhow::Result<Producer> {
        let mut builder = client.producer().acks(self.acks.into()).compression(self.compression.into());
        if let Some(bytes) = self.batch_bytes {
            builder = builder.batch_bytes(bytes);
        }
        if let Some(millis) = self.linger_ms {
            builder = builder.linger(Duration::from_millis(millis));
        }
        if let Some(bytes) = self.memory_bytes {
            builder = builder.memory_bytes(bytes);
        }
        let producer = builder.delivery_timeout(self.connection.timeout()).build();
        producer.partition_count(topic).await?;
        Ok(producer)
    }

    async fn produce(self: &Arc<Self>, client: &Client, load: Arc<Load>) -> anyhow::Result<Meter> {
        if self.producers > 1 {
            return parallel::produce(self, &load).await;
        }
        let producer = self.producer(client, &load.topic).await?;
        let start = Instant::now();
        let meter = Meter::with_progress(load.measured_from(start));
        load.produce(vec![(0, producer)], start, meter).await
    }

    async fn measure(self: &Arc<Self>, client: &Client, topic: &str) -> anyhow::Result<()> {
        let description = client.admin().describe_topic(topic).await?;
        let nodes = client.admin().describe_cluster().await?.nodes;
        let io_uring = nodes.iter().all(|node| node.disk_engine.as_deref() != Some("blocking"));
        if !io_uring {
            note(
                "warning: a node is not using io_uring, which will show in these figures; `abreast cluster describe` says which",
            );
        }
        let length = match self.records {
            Some(records) => RunLength::Records(records),
            None => RunLength::Period {
                warmup: Duration::from_secs(self.warmup.into()),
                measured: Duration::from_secs(self.duration.into()),
            },
        };
        let Bench { keyed, producers, rate, .. } = **self;
        let record_size = self.record_size as usize;
        let pool = load::random_pool(self.record_size as usize);
        let load = Arc::new(Load { topic: topic.to_owned(), record_size, keyed, producers, rate, length, pool });
        let (mode, meter) = match self.mode {
            Mode::Produce => ("produce", self.produce(client, load).await?),
            Mode::E2e => {
                let producer = self.producer(client, topic).await?;
                let consumer = client.consumer(topic).build().await?;
                ("e2e", load.end_to_end(producer, consumer, self.connection.timeout()).await?)
            }
            Mode::Consume => {
                if self.topic.is_none() {
                    self.produce(client, load).await?;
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
        let seconds = meter.seconds();
        let latency = meter.percentiles();
        let megabytes = meter.bytes() as f64 / 1e6 / seconds;
        let records = meter.records() as f64 / seconds;
        if self.connection.json {
            let latency = latency.map(|percentiles| {
                percentiles
                    .iter()
                    .map(|(name, millis)| (name.to_string(), json!(millis)))
                    .collect::<serde_json::Map<_, _>>()
            });
            return Ok(output::line(json!({
                "mode": mode, "partitions": partitions, "replication_factor": factor, "acks": acks, "rate": self.rate,
                "io_uring": io_uring, "producers": self.producers, "sent": meter.sent,
                "record_size": meter.bytes() / meter.records(), "records": meter.records(), "bytes": meter.bytes(), "seconds": seconds,
                "mb_per_second": megabytes, "records_per_second": records, "latency_ms": latency,
            }))?);
        }
        let setup = format!("{}, replication factor {factor}, acks={acks}", pluralize(partitions as u64, "partition"));
        output::line(format_args!(
            "{mode}: {} of {} bytes in {seconds:.1} s; {setup}",
            pluralize(meter.records(), "record"),
            meter.bytes() / meter.records()
        ))?;
        output::line(format_args!("throughput  {megabytes:.1} MB/s  {records:.0} records/s"))?;
        if let Some(latency) = latency {
            output::line(format_args!(
                "latency ms  {}",
                latency.map(|(name, millis)| format!("{name} {millis:.2}")).join("  ")
            ))?;
            if self.rate.is_none() {
                note("At full speed, latency is mostly queueing time. Use --rate to measure a steady load.");
            }
        }
        Ok(())
    }
}
