//! `abreast produce`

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
use super::options::{AcksOption, CompressionOption, Connection};
use super::output::{self, counted, note};

#[derive(Args)]
pub(super) struct Produce {
    /// The topic to write to
    #[arg(long)]
    topic: String,
    /// Send everything to this partition. Otherwise records go by key, or are spread out
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
    /// When a record counts as sent
    #[arg(long, default_value = "all", allow_hyphen_values = true)]
    acks: AcksOption,
    /// What comes before the first of these in a line is the record's key. For a tab, write $'\t'
    #[arg(long, value_name = "S", value_parser = clap::builder::NonEmptyStringValueParser::new(), allow_hyphen_values = true)]
    key_separator: Option<String>,
    /// A value that is exactly this is sent as null, which in a compacted topic deletes its key
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    null_marker: Option<String>,
    /// Read this file, and not standard input
    #[arg(long, value_name = "F")]
    file: Option<PathBuf>,
    /// How to compress batches
    #[arg(long, default_value = "none")]
    compression: CompressionOption,
    /// Keep a byte order mark at the start, and the CR of CRLF
    #[arg(long)]
    verbatim: bool,
    #[command(flatten)]
    connection: Connection,
}

/// The lines that have been sent, in order, until each is settled.
#[derive(Default)]
struct Tally {
    unsettled: VecDeque<Delivery>,
    settled: u64,
    acked: u64,
    bytes: u64,
    without_key: u64,
}

impl Tally {
    fn next_line(&self) -> u64 {
        self.settled + self.unsettled.len() as u64 + 1
    }

    /// Cancel safe. `None` if nothing is unsettled.
    async fn settle_one(&mut self) -> Option<anyhow::Result<()>> {
        let outcome = self.unsettled.front_mut()?.await;
        self.unsettled.pop_front();
        self.settled += 1;
        Some(outcome.map(|_| self.acked += 1).with_context(|| format!("line {}", self.settled)))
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
        let mut tally = Tally::default();
        let mut outcome = self.send_lines(&producer, input, &mut tally).await;
        let _ = producer.close().await;
        while let Some(settled) = tally.settle_one().await {
            outcome = outcome.and(settled);
        }

        let Tally { acked, settled, bytes, without_key, .. } = tally;
        if without_key > 0 {
            note(format_args!("note: {} had no key separator, and went without a key", counted(without_key, "line")));
        }
        let verb = if matches!(self.acks, AcksOption::None) { "sent" } else { "acked" };
        match &outcome {
            Ok(()) if self.connection.json => {
                output::line(json!({"topic": self.topic, "records": acked, "bytes": bytes}))?
            }
            Ok(()) => note(format_args!("{} {verb}", counted(acked, "record"))),
            Err(_) => note(format_args!("stopped after {}, of which {acked} {verb}", counted(settled, "line"))),
        }
        outcome
    }

    /// Stops at the first failure.
    async fn send_lines(
        &self,
        producer: &Producer,
        input: Box<dyn Read + Send>,
        tally: &mut Tally,
    ) -> anyhow::Result<()> {
        let mut reads = read_lines(input, self.verbatim);
        loop {
            let lines = tokio::select! {
                biased;
                Some(settled) = tally.settle_one() => { settled?; continue }
                lines = reads.recv() => lines,
            };
            let Some(lines) = lines else { return Ok(()) };
            for line in lines.with_context(|| format!("line {}", tally.next_line()))? {
                if tally.next_line() == 1 && (line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff")) {
                    note(
                        "note: the input looks like UTF-16, and is sent as the bytes that it is; convert it to UTF-8 for one record per line",
                    );
                }
                tally.bytes += line.len() as u64;
                let record = self.record(line, tally);
                tally.unsettled.push_back(
                    producer.send(&self.topic, record).await.with_context(|| format!("line {}", tally.next_line()))?,
                );
                if let Some(Some(settled)) = tally.settle_one().now_or_never() {
                    settled?;
                }
            }
        }
    }

    fn record(&self, line: Bytes, tally: &mut Tally) -> Record {
        let split = self
            .key_separator
            .as_ref()
            .map(|separator| (memchr::memmem::find(&line, separator.as_bytes()), separator.len()));
        let of = |value: Bytes| match &self.null_marker {
            Some(marker) if value == marker.as_bytes() => Record::null(),
            _ => Record::new(value),
        };
        let record = match split {
            Some((Some(at), len)) => of(line.slice(at + len..)).key(line.slice(..at)),
            _ => of(line),
        };
        tally.without_key += u64::from(matches!(split, Some((None, _))));
        self.partition.into_iter().fold(record, Record::partition)
    }
}
