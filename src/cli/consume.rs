//! `abreast consume`: prints the records of topics, alone or as a member of a consumer group.

use std::io::{self, BufWriter, Write};
use std::pin::pin;
use std::time::{Duration, SystemTime};

use abreast_client::{Client, ConsumedRecord, Consumer, ConsumerBuilder, IsolationLevel, Offset, Position};
use clap::{ArgGroup, Args};
use futures_util::{FutureExt, TryStreamExt};
use serde_json::json;
use tokio::time::timeout;

use super::options::{ConnectionOptions, shutdown_signal};
use super::record_format::RecordFormat;
use super::record_json::to_json;
use super::time::parse_time;
use crate::metadata::{NamePattern, is_internal_topic};

/// While no record comes, the consumer may still pass markers and aborted records. They are marked as done this often.
const IDLE_FLUSH_INTERVAL: Duration = Duration::from_secs(1);

/// The options of `abreast consume`.
#[derive(Args)]
#[command(group(ArgGroup::new("topics").required(true)))]
pub(super) struct Consume {
    /// The topic to read. Repeat the option to read several
    #[arg(long, group = "topics")]
    topic: Vec<String>,
    /// Read all the topics whose whole name matches this regular expression, also those that are made later
    #[arg(long, value_name = "PATTERN", group = "topics", conflicts_with_all = ["partition", "offset"])]
    include: Option<String>,
    /// Read only this partition
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
    /// Share the partitions with this group's other members, resume from its offsets, and commit what is printed
    #[arg(long, value_name = "G", conflicts_with_all = ["partition", "offset"])]
    group: Option<String>,
    /// Be a static member of the group, which can be restarted without a rebalance
    #[arg(long, value_name = "ID", requires = "group")]
    instance_id: Option<String>,
    /// Start at the oldest record. The default is to wait for new records
    #[arg(long, group = "start")]
    from_beginning: bool,
    /// Start at this offset
    #[arg(long, value_name = "N", group = "start")]
    offset: Option<u64>,
    /// Start at the first record of this time or later: 1h for an hour ago, 2030-01-31T12:00:00 in UTC, the same with an
    /// offset such as +01:00, or Unix milliseconds
    #[arg(long, value_name = "TIME", group = "start", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Start this many offsets before the end of each partition
    #[arg(long, value_name = "N", group = "start")]
    last: Option<u64>,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    max_messages: Option<u64>,
    /// Stop at the offset that was the high watermark when the command started
    #[arg(long, group = "end")]
    until_end: bool,
    /// Stop before the first record of this time or later, or else at the end. TIME is as for --since
    #[arg(long, value_name = "TIME", group = "end", value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Stop before this offset in each partition, and wait for it if it has not been written yet
    #[arg(long, value_name = "N", group = "end")]
    until_offset: Option<u64>,
    /// With read_committed, leave out the records of aborted transactions, and wait at those of open ones
    #[arg(long, value_name = "LEVEL", default_value = "read_uncommitted", value_parser = parse_isolation)]
    isolation_level: IsolationLevel,
    /// Read from an in-sync replica with this broker.rack, where there is one
    #[arg(long)]
    rack: Option<String>,
    /// Print each record's key, followed by this separator, before its value
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    key_separator: Option<String>,
    /// Print this text for a null value. The default is to print nothing
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    null_marker: Option<String>,
    /// Print this for each record, such as '%p %o %k %s\n'. The fields are %s value, %k key, %h headers, %t topic,
    /// %p partition, %o offset, %T timestamp, and %S and %K for the lengths of value and key
    #[arg(long, value_name = "FORMAT", value_parser = RecordFormat::parse, allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["key_separator", "json"])]
    format: Option<RecordFormat>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

fn parse_isolation(text: &str) -> Result<IsolationLevel, &'static str> {
    match &*text.trim().to_ascii_lowercase().replace('-', "_") {
        "read_uncommitted" => Ok(IsolationLevel::ReadUncommitted),
        "read_committed" => Ok(IsolationLevel::ReadCommitted),
        _ => Err("the level is read_uncommitted or read_committed"),
    }
}

impl Consume {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut out = BufWriter::with_capacity(256 << 10, io::stdout().lock());
        let outcome = self.connection.with_client(async |client| self.consume(client, &mut out).await).await;
        outcome.and(out.flush().map_err(Into::into))
    }

    async fn consume(&self, client: &Client, out: &mut impl Write) -> anyhow::Result<()> {
        let start = match (self.offset, self.since, self.last) {
            (Some(offset), ..) => Position::Offset(Offset(offset)),
            (_, Some(time), _) => Position::Time(time),
            (.., Some(count)) => Position::BeforeEnd(count),
            _ if self.from_beginning => Position::Beginning,
            _ => Position::End,
        };
        let end = match (self.until_offset, self.until) {
            (Some(offset), _) => Some(Position::Offset(Offset(offset))),
            (_, Some(time)) => Some(Position::Time(time)),
            _ => self.until_end.then_some(Position::End),
        };
        if (self.until_end || self.until.is_some()) && start == Position::End && self.group.is_none() {
            super::output::note(
                "note: the consumer starts at the end and stops there; add --from-beginning to read what is stored",
            );
        }
        if let Some(Ok(pattern)) = self.include.as_deref().map(NamePattern::new)
            && !client
                .admin()
                .list_topics()
                .await?
                .iter()
                .any(|name| pattern.is_match(name) && !is_internal_topic(name))
        {
            super::output::note("note: no topic matches --include yet");
        }
        let builder = match &self.include {
            Some(pattern) => client.consumer_of_pattern(pattern),
            None => client.consumer_of_topics(&self.topic),
        };
        let mut builder = builder.start(start).isolation(self.isolation_level);
        if let Some(rack) = &self.rack {
            if !client.admin().describe_cluster().await?.nodes.iter().any(|node| node.rack.as_ref() == Some(rack)) {
                super::output::note(format_args!("note: no node has broker.rack={rack}, so this reads from leaders"));
            }
            builder = builder.rack(rack);
        }
        if let Some(partition) = self.partition {
            builder = builder.partitions([partition]);
        }
        if let Some(end) = end {
            builder = builder.until(end);
        }
        let Some(group) = &self.group else { return self.print_all(&mut builder.build().await?, out).await };

        let mut interrupted = pin!(shutdown_signal()?);
        builder = self.instance_id.iter().fold(builder.group(group).manual_commit(), ConsumerBuilder::instance_id);
        let mut consumer = tokio::select! {
            built = builder.build() => built?,
            () = &mut interrupted => return Ok(()),
        };
        let printed = tokio::select! {
            printed = self.print_all(&mut consumer, out) => printed,
            () = interrupted => Ok(()),
        };
        // After a failure to print, the records since the last flush may not have been written, so they are not
        // committed.
        let was_written = !printed.as_ref().is_err_and(anyhow::Error::is::<io::Error>);
        let flushed = if was_written { flush(&consumer, out) } else { Ok(()) };
        let closed = consumer.close().await;
        printed.and(flushed.map_err(Into::into))?;
        Ok(closed?)
    }

    /// Prints records until the limit or the end. It is cancel safe, because it waits only after it has printed every
    /// record that it has received.
    async fn print_all(&self, consumer: &mut Consumer, out: &mut impl Write) -> anyhow::Result<()> {
        for _ in 0..self.max_messages.unwrap_or(u64::MAX) {
            let next = match consumer.try_next().now_or_never() {
                Some(next) => next,
                None => loop {
                    flush(consumer, out)?;
                    if let Ok(next) = timeout(IDLE_FLUSH_INTERVAL, consumer.try_next()).await {
                        break next;
                    }
                },
            };
            let Some(record) = next? else { break };
            self.print(&record, out)?;
        }
        Ok(())
    }

    fn print(&self, record: &ConsumedRecord, out: &mut impl Write) -> io::Result<()> {
        if self.connection.json {
            let mut object = to_json(record);
            if self.topic.len() != 1 {
                object["topic"] = json!(&*record.topic);
            }
            return writeln!(out, "{object}");
        }
        let null_marker = self.null_marker.as_deref().unwrap_or_default().as_bytes();
        if let Some(format) = &self.format {
            return format.write(record, null_marker, out);
        }
        if let (Some(separator), Some(key)) = (&self.key_separator, &record.key) {
            out.write_all(key)?;
            out.write_all(separator.as_bytes())?;
        }
        out.write_all(record.value.as_deref().unwrap_or(null_marker))?;
        out.write_all(b"\n")
    }
}

/// Flushes the output, and then marks the printed records as done. A record's offset may be committed only after the
/// record has left this process.
fn flush(consumer: &Consumer, out: &mut impl Write) -> io::Result<()> {
    out.flush().map(|()| consumer.mark_done())
}
