//! The history of what the controller decided, and why.

use std::sync::Arc;

use abreast_record::NodeId;
use serde::{Deserialize, Serialize};

/// One entry of the cluster's history, as `abreast events` lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Milliseconds since the Unix epoch.
    pub time: i64,
    /// The topic's name and the partition's index, if the event is about a partition.
    pub partition: Option<(Arc<str>, u32)>,
    pub node: Option<NodeId>,
    pub kind: EventKind,
    pub reason: Reason,
    /// A sentence for operators.
    pub text: String,
}

/// What changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Controller,
    Node,
    IsrJoin,
    IsrLeave,
    Leader,
    Offline,
    PossibleLoss,
    Damage,
    Alert,
    Move,
    Voter,
    Access,
    /// The feature level was raised.
    Upgrade,
    /// The mirror, or a mirrored topic, changed its state.
    Mirror,
}

/// Why it changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Elected,
    Started,
    Restarted,
    Returned,
    Fenced,
    Shutdown,
    CaughtUp,
    Lagged,
    Silent,
    Stalled,
    LosingGround,
    HandedOver,
    Preferred,
    LogsCompared,
    UncleanElection,
    Damaged,
    Repaired,
    Settings,
    Requested,
    Moved,
    Cancelled,
    Removed,
    /// A follower had to truncate records that it knew to be committed.
    Truncated,
    DiskFull,
    DiskFreed,
    /// Something happened at the mirror's source.
    Source,
}

/// The name of an enum variant in JSON output.
pub fn json_name(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}

/// Describes a follower's lag, such as `1,200 records behind`.
pub(crate) fn records_behind(records: u64) -> String {
    format!("{} record{} behind", with_commas(records), if records == 1 { "" } else { "s" })
}

/// Formats a number with commas between the thousands.
pub(crate) fn with_commas(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", with_commas(number / 1000), number % 1000) }
}

impl Event {
    /// Whether an operator should investigate the event.
    pub fn is_alarming(&self) -> bool {
        matches!(self.kind, EventKind::PossibleLoss | EventKind::Damage | EventKind::Alert)
    }
}
