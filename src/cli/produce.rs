//! `abreast produce`: sends each line of its input as a record.

use std::collections::VecDeque;
use std::io::{IsTerminal, Read};
use std::path::PathBuf;

use abreast_client::{Client, Delivery, Partitioner, Producer, Record};
use abreast_record::MAX_BATCH_LEN;
use anyhow::{Context, ensure};
use bytes::Bytes;
use clap::{Args, ValueEnum};
use futures_util::FutureExt;
use serde_json::json;

use super::lines::read_lines;
use super::options::{AcksOption, CompressionOption, ConnectionOptions};
use super::output::{self, note, pluralize};
use super::record_json::{from_json, is_consumed_record};

/// JSON writes a control character as six bytes, such as `\u0000`.
const MAX_JSON_GROWTH: usize = 6;

/// The options of `abreast produce`.
#[derive(Args)]
pub(super) struct Produce {
    /// The topic to write to
    #[arg(long)]
    topic: String,
    /// Send every record to this partition. Otherwise records are partitioned by key, or spread out if they have no key
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
    /// Choose each record's partition from its key as this client does, also if its JSON names a partition [default: java]
    #[arg(long, value_name = "CLIENT", ignore_case = true, conflicts_with = "partition")]
    partitioner: Option<PartitionerOption>,
    /// What each line of the input is
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    input_format: InputFormat,
    /// When a record counts as sent
    #[arg(long, default_value = "all", allow_hyphen_values = true)]
    acks: AcksOption,
    /// Split each line into key and value at the first occurrence of this text. For a tab, write $'\t'
    #[arg(long, value_name = "S", value_parser = clap::builder::NonEmptyStringValueParser::new(), allow_hyphen_values = true)]
    key_separator: Option<String>,
    /// Send a value that equals this text as null. In a compacted topic, a null value deletes its key
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    null_marker: Option<String>,
    /// Read this file instead of standard input
    #[arg(long, value_name = "F")]
    file: Option<PathBuf>,
    /// How to compress batches
    #[arg(long, default_value = "none")]
    compression: CompressionOption,
    /// Keep a byte order mark at the start, and treat every CR as part of its record
    #[arg(long)]
    verbatim: bool,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The values of `--input-format`.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum InputFormat {
    /// A value, or a key and a value
    Text,
    /// A record with its key, headers, timestamp and partition, as `consume --json` prints it
    Json,
}

/// The values of `--partitioner`.
#[derive(Clone, Copy, ValueEnum)]
enum PartitionerOption {
    /// Kafka's Java producer, which uses murmur2
    Java,
    /// librdkafka and the clients that are built on it, which use CRC-32
    Librdkafka,
}

/// The deliveries that are still pending, in input order, and the counts for the final report.
#[derive(Default)]
struct Progress {
    /// Each with the number of its line.
    pending: VecDeque<(u64, Delivery)>,
    lines_read: u64,
    /// The lines that were acked or that failed.
    completed: u64,
    acked: u64,
    bytes: u64,
    without_key: u64,
}

impl Progress {
    /// Waits for the oldest pending delivery. Returns `None` if no delivery is pending. It is cancel safe.
    async fn complete_oldest(&mut self) -> Option<anyhow::Result<()>> {
        let outcome = (&mut self.pending.front_mut()?.1).await;
        let (line, _) = self.pending.pop_front()?;
        self.completed += 1;
        Some(outcome.map(|_| self.acked += 1).with_context(|| format!("line {line}")))
    }
}

impl Produce {
    pub async fn run(self) -> anyhow::Result<()> {
        ensure!(
            self.input_format == InputFormat::Text
                || (self.key_separator.is_none() && self.null_marker.is_none() && !self.verbatim),
            "--key-separator, --null-marker and --verbatim are for text, and not for --input-format json"
        );
        let input: Box<dyn Read + Send> = match self.file.as_ref().filter(|path| path.as_os_str() != "-") {
            Some(path) if path.is_dir() => anyhow::bail!("{path:?} is a directory; --file takes one file"),
            Some(path) => Box::new(std::fs::File::open(path).with_context(|| format!("cannot open {path:?}"))?),
            None => Box::new(std::io::stdin()),
        };
        self.connection.with_client(async |client| self.produce(client, input).await).await
    }

    async fn produce(&self, client: &Client, input: Box<dyn Read + Send>) -> anyhow::Result<()> {
        let builder = client.producer().acks(self.acks.into()).compression(self.compression.into());
        let partitioner = match self.partitioner {
            Some(PartitionerOption::Librdkafka) => Partitioner::LIBRDKAFKA,
            Some(PartitionerOption::Java) | None => Partitioner::JAVA,
        };
        let producer = builder.partitioner(partitioner).delivery_timeout(self.connection.timeout()).build();
        let partition_count = producer.partition_count(&self.topic).await?;
        if self.file.is_none() && std::io::stdin().is_terminal() {
            note("Each line that you type is a record. Ctrl-D ends.");
        }
        let mut progress = Progress::default();
        let mut outcome = self.send_lines(&producer, partition_count, input, &mut progress).await;
        let _ = producer.close().await;
        while let Some(completed) = progress.complete_oldest().await {
            outcome = outcome.and(completed);
        }

        let Progress { acked, completed, bytes, without_key, .. } = progress;
        if without_key > 0 {
            note(format_args!("note: {} had no key separator, and went without a key", pluralize(without_key, "line")));
        }
        let verb = if matches!(self.acks, AcksOption::None) { "sent" } else { "acked" };
        match &outcome {
            Ok(()) if self.connection.json => {
                output::line(json!({"topic": self.topic, "records": acked, "bytes": bytes}))?
            }
            Ok(()) => note(format_args!("{} {verb}", pluralize(acked, "record"))),
            Err(_) => note(format_args!("stopped after {}, of which {acked} {verb}", pluralize(completed, "line"))),
        }
        outcome
    }

    /// Sends every line of `input`, and stops at the first failure.
    async fn send_lines(
        &self,
        producer: &Producer,
        partition_count: u32,
        input: Box<dyn Read + Send>,
        progress: &mut Progress,
    ) -> anyhow::Result<()> {
        // No topic accepts a longer record, so reading fails instead of buffering more of a line.
        let max_line_len = MAX_BATCH_LEN * if self.input_format == InputFormat::Json { MAX_JSON_GROWTH } else { 1 };
        let mut reads = read_lines(input, self.verbatim, max_line_len);
        loop {
            let lines = tokio::select! {
                biased;
                Some(completed) = progress.complete_oldest() => { completed?; continue }
                lines = reads.recv() => lines,
            };
            let Some(lines) = lines else { return Ok(()) };
            for line in lines.with_context(|| format!("line {}", progress.lines_read + 1))? {
                progress.lines_read += 1;
                let number = progress.lines_read;
                let at_line = || format!("line {number}");
                progress.bytes += line.len() as u64;
                let record = match self.input_format {
                    InputFormat::Json if line.trim_ascii().is_empty() => continue,
                    InputFormat::Json => self.record_from_json(&line, partition_count).with_context(at_line)?,
                    InputFormat::Text => {
                        if number == 1 {
                            self.note_likely_mistakes(&line);
                        }
                        self.record_from_text(line, progress)
                    }
                };
                progress.pending.push_back((number, producer.send(&self.topic, record).await.with_context(at_line)?));
                if let Some(Some(completed)) = progress.complete_oldest().now_or_never() {
                    completed?;
                }
            }
        }
    }

    fn note_likely_mistakes(&self, first_line: &[u8]) {
        if first_line.starts_with(b"\xff\xfe") || first_line.starts_with(b"\xfe\xff") {
            note(
                "note: the input looks like UTF-16, and is sent unchanged; convert it to UTF-8 for one record per line",
            );
        }
        if !self.verbatim && first_line.contains(&b'\r') {
            note(
                "note: line 1 has a CR, which does not end a record; if the input has CR line ends, convert it with `tr '\\r' '\\n'`",
            );
        }
        if is_consumed_record(first_line) {
            note(
                "note: the input looks like the output of `consume --json`, and each whole line is sent as a value; to \
                 copy the records, add --input-format json",
            );
        }
    }

    fn record_from_json(&self, line: &[u8], partition_count: u32) -> anyhow::Result<Record> {
        let (record, named) = from_json(line)?;
        let named = named.filter(|_| self.partition.is_none() && self.partitioner.is_none());
        if let Some(partition) = named {
            ensure!(
                partition < partition_count,
                "the record is for partition {partition}, and topic {:?} has {}; add partitions, or add --partitioner \
                 to choose a partition from each key",
                self.topic,
                pluralize(partition_count, "partition")
            );
        }
        Ok(self.partition.or(named).into_iter().fold(record, Record::partition))
    }

    fn record_from_text(&self, line: Bytes, progress: &mut Progress) -> Record {
        let split = self
            .key_separator
            .as_ref()
            .map(|separator| (memchr::memmem::find(&line, separator.as_bytes()), separator.len()));
        let from_value = |value: Bytes| match &self.null_marker {
            Some(marker) if value == marker.as_bytes() => Record::null(),
            _ => Record::new(value),
        };
        let record = match split {
            Some((Some(index), len)) => from_value(line.slice(index + len..)).key(line.slice(..index)),
            _ => from_value(line),
        };
        progress.without_key += u64::from(matches!(split, Some((None, _))));
        self.partition.into_iter().fold(record, Record::partition)
    }
}
