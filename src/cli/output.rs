//! Prints text, tables and JSON, and suggests remedies for errors.

use std::fmt::Display;
use std::io::{self, Write};

use abreast_client::{ErrorCode, ErrorKind};

pub(super) use crate::metadata::pluralize;

pub(super) fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// Prints a message for the user on standard error, and ignores a failure to write.
pub(super) fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub(super) fn json_or_line(json: bool, value: serde_json::Value, text: impl Display) -> io::Result<()> {
    if json { line(value) } else { line(text) }
}

/// Prints rows under their headings, each column as wide as its widest cell.
pub(super) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = std::iter::once(headings.map(str::to_owned)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let mut out = io::BufWriter::new(io::stdout().lock());
    for row in rows {
        let cells: Vec<String> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    out.flush()
}

/// Joins the items with commas. An empty list is shown as `-`.
pub(super) fn comma_list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "-".into() } else { items.join(",") }
}

/// Escapes a name that a client chose, so that it cannot send control sequences to the terminal.
pub(super) fn escape_name(name: &str) -> String {
    if name.is_empty() { "-".into() } else { name.escape_debug().to_string() }
}

pub(super) fn or_unknown(value: Option<impl Display>) -> String {
    value.map_or("?".into(), |value| value.to_string())
}

pub(super) fn warn_no_controller() {
    note(
        "warning: no controller is active, so this information may be out of date; a majority of the controller voters must be running",
    );
}

/// The line to print after an error that a command or an option can fix, with a leading newline. It is empty for other
/// errors. `abreast doctor` also prints these remedies, on standard output.
pub(super) fn remedy(error: &anyhow::Error) -> String {
    let Some(error) = error.downcast_ref::<abreast_client::Error>() else { return String::new() };
    let remedy = match error.kind() {
        ErrorKind::Unreachable => "`abreast doctor --bootstrap-server HOST:PORT,HOST:PORT` tries each address.",
        ErrorKind::Untrusted => {
            "Give the cluster's CA certificate with --ca-file. A --cert-file must be from that CA, and not have expired."
        }
        ErrorKind::TimedOut => "`abreast cluster status` shows which nodes are up, and --timeout-ms waits longer.",
        ErrorKind::Refused(code) => match code {
            ErrorCode::UnknownTopicOrPartition => {
                "`abreast topics describe` shows what exists, and `abreast topics create` makes a topic."
            }
            ErrorCode::TopicAlreadyExists => "Choose another name, or pass --if-not-exists.",
            ErrorCode::InvalidReplicationFactor => {
                "Each replica needs a node of its own, and `abreast cluster status` shows the nodes."
            }
            ErrorCode::InvalidConfig => "`abreast settings` lists every setting and its range.",
            ErrorCode::MessageTooLarge => {
                "Raise the limit with `abreast topics alter --topic T --config max.message.bytes=N`."
            }
            ErrorCode::NotEnoughReplicas | ErrorCode::NotEnoughReplicasAfterAppend | ErrorCode::OffsetNotAvailable => {
                "Bring a missing replica back; `abreast topics describe` shows which replicas are missing."
            }
            ErrorCode::LeaderNotAvailable => {
                "Bring the partition's nodes back, or accept losing records with `abreast cluster elect --unclean --topic T`."
            }
            ErrorCode::OffsetOutOfRange | ErrorCode::LogTruncated => {
                "Choose an --offset within the log, or use --from-beginning."
            }
            ErrorCode::GroupIdNotFound => "`abreast groups list` shows which groups exist.",
            ErrorCode::TransactionalIdNotFound => "`abreast transactions list` shows which ids exist.",
            ErrorCode::NonEmptyGroup | ErrorCode::GroupSubscribedToTopic => {
                "Stop its consumers first; `abreast groups describe --members` shows them. A static member, or one that \
                 was killed, stays until its session ends, which takes 45 seconds by default."
            }
            ErrorCode::CoordinatorNotAvailable | ErrorCode::CoordinatorLoadInProgress => {
                "`abreast topics describe --under-replicated-partitions` shows which replicas are missing."
            }
            ErrorCode::SaslAuthenticationFailed => {
                "Log in with --cert-file, or with --username and --password-file. `abreast users set` changes a password."
            }
            ErrorCode::TopicAuthorizationFailed
            | ErrorCode::GroupAuthorizationFailed
            | ErrorCode::TransactionalIdAuthorizationFailed
            | ErrorCode::ClusterAuthorizationFailed => {
                "An administrator can allow it with `abreast acls add`, unless `abreast acls list` shows a denial."
            }
            ErrorCode::FencedInstanceId => "Give each running consumer an --instance-id of its own.",
            _ => return String::new(),
        },
        _ => return String::new(),
    };
    format!("\n{remedy}")
}
