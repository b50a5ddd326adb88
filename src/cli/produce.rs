//! `abreast produce`: sends each line of its input as a record.

use std::collections::VecDeque;
use std::io::{IsTerminal, Read};
use std::path::PathBuf;

use abreast_client::{Client, Delivery, Producer, Record};
use anyhow::Context;
use bytes::Bytes;
use clap::Args;
use futures_util::FutureExt;
use serde_json::json;

use super::lines::read_lines;
use super::options::{AcksOption, CompressionOption, ConnectionOptions};
use super::output::{self, note, pluralize};

/// The options of `abreast produce`.
#[derive(Args)]
pub(super) struct Produce {
    /// The topic to write to
    #[arg(long)]
    topic: String,
    /// Send every record to this partition. Otherwise records are partitioned by key, or spread out if they have no key
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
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

/// The deliveries that are still pending, in input order, and the counts for the final report.
#[derive(Default)]
struct Progress {
    pending: VecDeque<Delivery>,
    /// The lines that were acked or that failed.
    completed: u64,
    acked: u64,
    bytes: u64,
    without_key: u64,
}

impl Progress {
    fn next_line(&self) -> u64 {
        self.completed + self.pending.len() as u64 + 1
    }

    /// Waits for the oldest pending delivery. Returns `None` if no delivery is pending. It is cancel safe.
    async fn complete_oldest(&mut self) -> Option<anyhow::Result<()>> {
        let outcome = self.pending.front_mut()?.await;
        self.pending.pop_front();
        self.completed += 1;
        Some(outcome.map(|_| self.acked += 1).with_context(|| format!("line {}", self.completed)))
    }
}

impl Produce {
    pub async fn run(self) -> anyhow::Result<()> {
        let input: Box<dyn Read + Send> = match self.file.as_ref().filter(|path| path.as_os_str() != "-") {
            Some(path) if path.is_dir() => anyhow::bail!("{path:?} is a directory; --file takes one file"),
            Some(path) => Box::new(std::fs::File::open(path).with_context(|| format!("cannot open {path:?}"))?),
            None => Box::new(std::io::stdin()),
        };
        self.connection.with_client(async |client| self.produce(client, input).await).await
    }

    async fn produce(&self, client: &Client, input: Box<dyn Read + Send>) -> anyhow::Result<()> {
        let builder = client.producer().acks(self.acks.into()).compression(self.compression.into());
        let producer = builder.delivery_timeout(self.connection.timeout()).build();
        producer.partition_count(&self.topic).await?;
        if self.file.is_none() && std::io::stdin().is_terminal() {
            note("Each line that you type is a record. Ctrl-D ends.");
        }
        let mut progress = Progress::default();
        let mut outcome = self.send_lines(&producer, input, &mut progress).await;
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
        input: Box<dyn Read + Send>,
        progress: &mut Progress,
    ) -> anyhow::Result<()> {
        let mut reads = read_lines(input, self.verbatim);
        loop {
            let lines = tokio::select! {
                biased;
                Some(completed) = progress.complete_oldest() => { completed?; continue }
                lines = reads.recv() => lines,
            };
            let Some(lines) = lines else { return Ok(()) };
            for line in lines.with_context(|| format!("line {}", progress.next_line()))? {
                if progress.next_line() == 1 && (line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff")) {
                    note(
                        "note: the input looks like UTF-16, and is sent unchanged; convert it to UTF-8 for one record per line",
                    );
                }
                if progress.next_line() == 1 && !self.verbatim && line.contains(&b'\r') {
                    note(
                        "note: line 1 has a CR, which does not end a record; if the input has CR line ends, convert it with `tr '\\r' '\\n'`",
                    );
                }
                progress.bytes += line.len() as u64;
                let record = self.record(line, progress);
                progress.pending.push_back(
                    producer
                        .send(&self.topic, record)
                        .await
                        .with_context(|| format!("line {}", progress.next_line()))?,
                );
                if let Some(Some(completed)) = progress.complete_oldest().now_or_never() {
                    completed?;
                }
            }
        }
    }

    fn record(&self, line: Bytes, progress: &mut Progress) -> Record {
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
