//! `abreast mirror`: copies a Kafka or Abreast cluster into this one, offsets and all.

mod properties;
mod verify;

use std::time::{Duration, Instant};

use abreast_client::{Admin, Client};
use anyhow::{bail, ensure};
use clap::{Args, Subcommand};
use indicatif::{DecimalBytes, HumanDuration, ProgressBar, ProgressStyle};
use serde::de::DeserializeOwned;
use serde_json::json;

use self::properties::SourceOptions;
use super::moves::parse_rate;
use super::options::ConnectionOptions;
use super::output::{self, json_or_line, note, or_unknown, pluralize};
use crate::metadata::MirrorOptions;
use crate::mirror::{COMMAND_TIMEOUT, Command, Finding, Forecast, Promotion, Selection, Status, TopicStatus, Verdict};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Without a terminal there is no progress bar, and a line is printed this often instead.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// The copy counts as level when it has all that the source had this long ago. So producers need not stop for it.
const LEVEL_WITHIN: Duration = Duration::from_secs(2);

/// A topic that is new at the source is waited for this long. After that, it counts as one that cannot be created.
const CREATION_TIMEOUT: Duration = Duration::from_secs(15);

/// The options of `abreast mirror`.
#[derive(Args)]
pub(super) struct Mirror {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The options that name some of the source's topics.
#[derive(Args)]
struct SourceTopics {
    #[command(flatten)]
    source: SourceOptions,
    /// Only the topics whose whole name matches this regular expression
    #[arg(long, value_name = "PATTERN")]
    topics: Option<String>,
    /// Not the topics whose whole name matches this regular expression
    #[arg(long, value_name = "PATTERN")]
    exclude_topics: Option<String>,
}

/// The options that say what to copy.
#[derive(Args)]
struct Scope {
    #[command(flatten)]
    source_topics: SourceTopics,
    /// Only the offsets of the groups whose whole name matches this regular expression
    #[arg(long, value_name = "PATTERN")]
    groups: Option<String>,
}

/// The subcommands of `abreast mirror`.
#[derive(Subcommand)]
enum Action {
    /// Say what would be copied, and what would not carry over. This only reads. Exits 3 if something cannot be copied
    Check(Scope),
    /// Copy the source's topics, ACLs and offsets, and go on copying. To change an option, run it again with all of them
    Start {
        #[command(flatten)]
        scope: Scope,
        /// The most bytes per second to fetch from the source, such as 100MB
        #[arg(long, value_name = "RATE", value_parser = parse_rate)]
        throttle: Option<u64>,
        /// Pass writes to the mirrored topics on to the source, so that producers can move one at a time. This WRITES to the source
        #[arg(long)]
        forward_writes: bool,
    },
    /// Show the lag and any problems. Exits 3 if there is a problem
    Status {
        /// Show the progress until the copy is level with the source
        #[arg(long)]
        wait: bool,
    },
    /// Wait until the copy is level, copy the groups' offsets once more, and let the topics take writes
    Promote {
        /// Only the topics whose whole name matches this regular expression
        #[arg(long, value_name = "PATTERN")]
        topics: Option<String>,
        /// Do not wait, because the source is gone. What has not been copied is then missing for good
        #[arg(long)]
        force: bool,
    },
    /// Copy nothing for now
    Pause,
    /// Go on after a pause, and try the stopped partitions again
    Resume,
    /// End the mirror, and forget its login. Topics that were not promoted stay read-only
    Stop,
    /// Read both clusters, and compare every record
    Verify(SourceTopics),
}

impl SourceTopics {
    fn options(self) -> anyhow::Result<MirrorOptions> {
        let (topics, excluded_topics) = (self.topics, self.exclude_topics);
        Ok(MirrorOptions { access: self.source.access()?, topics, excluded_topics, ..MirrorOptions::default() })
    }
}

impl Scope {
    fn options(self) -> anyhow::Result<MirrorOptions> {
        Ok(MirrorOptions { groups: self.groups, ..self.source_topics.options()? })
    }
}

async fn ask<T: DeserializeOwned>(admin: &Admin, command: Command) -> anyhow::Result<T> {
    Ok(serde_json::from_slice(&admin.mirror_request(serde_json::to_vec(&command)?).await?)?)
}

impl Mirror {
    pub async fn run(mut self) -> anyhow::Result<()> {
        self.connection.raise_timeout(COMMAND_TIMEOUT + Duration::from_secs(10));
        self.connection.with_client(async |client| self.action.run(client, self.connection.json).await).await
    }
}

impl Action {
    async fn run(self, client: &Client, json: bool) -> anyhow::Result<()> {
        let admin = &client.admin();
        let (command, text) = match self {
            Action::Check(scope) => return check(admin, scope.options()?, json).await,
            Action::Status { wait } => return status(admin, wait, json).await,
            Action::Promote { topics, force } => return promote(admin, topics, force, json).await,
            Action::Verify(topics) => {
                let options = topics.options()?;
                return verify::verify(client, &options, &ask(admin, Command::Status).await?, json).await;
            }
            Action::Start { scope, throttle, forward_writes } => {
                return start(admin, MirrorOptions { throttle, forwards: forward_writes, ..scope.options()? }, json)
                    .await;
            }
            Action::Pause => (Command::Pause, "The mirror is paused."),
            Action::Resume => (Command::Resume, "The mirror runs."),
            Action::Stop => (
                Command::Stop,
                "This cluster has no mirror now. Any topic that was not promoted stays read-only until `promote --force`.",
            ),
        };
        ask::<()>(admin, command).await?;
        Ok(json_or_line(json, json!({"done": true}), text)?)
    }
}

async fn start(admin: &Admin, options: MirrorOptions, json: bool) -> anyhow::Result<()> {
    ask::<()>(admin, Command::Start(options)).await?;
    let status: Status = ask(admin, Command::Status).await?;
    let problems = status.problems.iter().map(|problem| format!("Problem: {problem}\n"));
    let text = format!(
        "{}\n{}`abreast mirror status --wait` shows its progress.",
        describe_mirror(&status),
        problems.collect::<String>()
    );
    Ok(json_or_line(json, json!({"done": true, "problems": status.problems}), text)?)
}

/// The mirror's state, with its options.
fn describe_mirror(status: &Status) -> String {
    if status.source.is_empty() {
        return "This cluster has no mirror.".into();
    }
    let patterns = [
        ("--topics", &status.topics_pattern),
        ("--exclude-topics", &status.excluded_topics_pattern),
        ("--groups", &status.groups_pattern),
    ];
    let patterns = patterns.iter().filter_map(|(name, pattern)| Some(format!(", {name} {:?}", pattern.as_ref()?)));
    format!(
        "The mirror of {} {}, with {}{}{}.",
        status.source.join(","),
        if status.is_paused { "is paused" } else { "runs" },
        status.throttle.map_or("no throttle".into(), |rate| format!("a throttle of {}/s", DecimalBytes(rate))),
        patterns.collect::<String>(),
        if status.forwards { ", and forwards writes there" } else { "" }
    )
}

async fn check(admin: &Admin, options: MirrorOptions, json: bool) -> anyhow::Result<()> {
    let findings: Vec<Finding> = ask(admin, Command::Check(options)).await?;
    let describe = |Finding { verdict, text }: &Finding| match verdict {
        Verdict::Ok => format!("ok    {text}"),
        Verdict::Warning => format!("WARN  {text}"),
        Verdict::Failure => format!("FAIL  {text}"),
    };
    json_or_line(json, json!({"findings": findings}), findings.iter().map(describe).collect::<Vec<_>>().join("\n"))?;
    ensure!(findings.iter().all(|finding| finding.verdict != Verdict::Failure), super::NegativeAnswer);
    Ok(())
}

/// The lag and the time left, or why they are unknown.
fn describe_progress(status: &Status, selection: &Selection, forecast: &mut Forecast) -> String {
    let lag = status.sum(selection, |topic| topic.lag);
    let left = forecast
        .time_left(Instant::now(), lag)
        .map_or("an unknown time".into(), |time| HumanDuration(time).to_string());
    let waiting = status.copying(selection).find(|topic| topic.waits_for_transaction);
    match lag {
        Some(lag) if let Some(topic) = waiting => {
            format!(
                "The lag is {}. The copy of {} waits for an open transaction at the source.",
                pluralize(lag, "offset"),
                topic.name
            )
        }
        Some(0) => "The copy is level with the source.".into(),
        Some(lag) => format!("The lag is {}, with {left} to go.", pluralize(lag, "offset")),
        None => format!(
            "The lag is unknown: {}.",
            status.all_problems().next().unwrap_or("a partition has no leader".into())
        ),
    }
}

/// A bar and a percentage.
fn describe_copied(topic: &TopicStatus) -> Option<String> {
    let (lag, total) = topic.lag.zip(topic.total)?;
    let percent = 100 - (100 * u128::from(lag)).div_ceil(total.max(lag).max(1).into());
    Some(format!("[{:.<20}] {percent}%", "#".repeat(percent as usize / 5)))
}

/// Whether the copy has all that the source had at the time of `earlier`.
fn has_reached(now: &Status, earlier: &Status, selection: &Selection) -> bool {
    let reached = |(now, earlier): (&TopicStatus, &TopicStatus)| {
        now.name == earlier.name
            && now.lag.is_some()
            && earlier.lag.is_some()
            && now.ends.iter().zip(&earlier.source_ends).all(|(own, source)| own >= source)
    };
    now.topics.len() == earlier.topics.len() && now.copying(selection).zip(earlier.copying(selection)).all(reached)
}

/// Returns early if the copy cannot become level by itself.
async fn wait_until_level(admin: &Admin, selection: &Selection) -> anyhow::Result<Status> {
    let bar = ProgressBar::new(1).with_style(ProgressStyle::with_template("{wide_bar} {percent}% {msg}")?);
    let mut next_report = Instant::now() + LEVEL_WITHIN;
    let mut missing_since = None;
    let mut forecast = Forecast::default();
    let mut earlier = None::<(Instant, Status)>;
    let status = loop {
        let status: Status = ask(admin, Command::Status).await?;
        let lag = status.sum(selection, |topic| topic.lag);
        let is_stuck =
            status.is_paused || status.source.is_empty() || status.copying(selection).any(|topic| topic.is_halted);
        let is_following = earlier
            .as_ref()
            .is_some_and(|(time, earlier)| time.elapsed() <= LEVEL_WITHIN && has_reached(&status, earlier, selection));
        missing_since = status.first_missing(selection).map(|_| missing_since.unwrap_or_else(Instant::now));
        let is_over = match missing_since {
            Some(time) => time.elapsed() > CREATION_TIMEOUT,
            None => is_stuck || is_following || lag == Some(0),
        };
        if is_over {
            break status;
        }
        if let Some((lag, total)) = lag.zip(status.sum(selection, |topic| topic.total)) {
            bar.set_length(total);
            bar.set_position(total.saturating_sub(lag));
        }
        let message = describe_progress(&status, selection, &mut forecast);
        if bar.is_hidden() && Instant::now() > next_report {
            next_report = Instant::now() + REPORT_INTERVAL;
            note(&message);
        }
        bar.set_message(message);
        earlier = Some((Instant::now(), status));
        tokio::time::sleep(POLL_INTERVAL).await;
    };
    bar.finish_and_clear();
    Ok(status)
}

async fn status(admin: &Admin, wait: bool, json: bool) -> anyhow::Result<()> {
    let all = &Selection::default();
    let mut status: Status =
        if wait { wait_until_level(admin, all).await? } else { ask(admin, Command::Status).await? };
    // The speed takes two looks.
    let mut forecast = Forecast::default();
    let lag = status.sum(all, |topic| topic.lag);
    if !json && !wait && lag > Some(0) {
        forecast.time_left(Instant::now(), lag);
        tokio::time::sleep(LEVEL_WITHIN).await;
        status = ask(admin, Command::Status).await?;
    }
    if json {
        output::line(json!(status))?;
    } else {
        output::line(describe_mirror(&status))?;
        let row = |topic: &TopicStatus| match topic.is_promoted {
            true => [topic.name.clone(), "promoted".into(), String::new(), String::new()],
            false => [topic.name.clone(), "mirrored".into(), or_unknown(describe_copied(topic)), or_unknown(topic.lag)],
        };
        if !status.topics.is_empty() {
            output::table(["Topic", "State", "Copied", "Lag"], status.topics.iter().map(row))?;
        }
        if !status.source.is_empty() && status.copying(all).next().is_some() {
            output::line(describe_progress(&status, all, &mut forecast))?;
        }
        status.all_problems().try_for_each(|problem| output::line(format_args!("Problem: {problem}")))?;
    }
    ensure!(
        status.all_problems().next().is_none() && !(wait && (status.is_paused || status.source.is_empty())),
        super::NegativeAnswer
    );
    Ok(())
}

/// Waits for the backlog here, where the progress can be shown. The node waits only for the last records.
async fn prepare_promotion(admin: &Admin, selection: &Selection) -> anyhow::Result<()> {
    let status: Status = ask(admin, Command::Status).await?;
    let mut names = status.topics.iter().map(|topic| &topic.name).chain(&status.missing);
    ensure!(status.source.is_empty() || names.any(|name| selection.has(name)), "no mirrored topic is selected");
    ensure!(!status.is_source_unknown, "{}; if the source is gone, add --force", status.problems.join("; "));
    let status = wait_until_level(admin, selection).await?;
    if let Some(TopicStatus { name, problems, .. }) = status.copying(selection).find(|topic| topic.is_halted) {
        let pattern = regex_lite::escape(name);
        bail!("{name}: {}. To promote only this topic as it is, use --force --topics '{pattern}'", problems.join("; "));
    }
    Ok(())
}

async fn promote(admin: &Admin, topics: Option<String>, force: bool, json: bool) -> anyhow::Result<()> {
    if !force {
        prepare_promotion(admin, &Selection::new(topics.as_deref())?).await?;
    }
    let promotion: Promotion = ask(admin, Command::Promote { topics, force }).await?;
    let mut lines: Vec<_> = promotion.warnings.iter().map(|warning| format!("Warning: {warning}.")).collect();
    let watching = if force { "" } else { " The mirror still watches the source for late writes." };
    lines.push(format!("Promoted {}.{watching}", pluralize(promotion.promoted.len() as u64, "topic")));
    Ok(json_or_line(json, json!(promotion), lines.join("\n"))?)
}
