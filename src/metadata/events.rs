//! The history of what the controller decided, and why.

use std::sync::Arc;

use abreast_record::NodeId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Milliseconds since the Unix epoch.
    pub time: i64,
    pub partition: Option<(Arc<str>, u32)>,
    pub node: Option<NodeId>,
    pub kind: EventKind,
    pub reason: Reason,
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
}

/// The name that JSON output uses.
pub fn json_name(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}

pub(crate) fn behind(records: u64) -> String {
    format!("{} record{} behind", with_commas(records), if records == 1 { "" } else { "s" })
}

/// With commas between the thousands.
pub(crate) fn with_commas(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", with_commas(number / 1000), number % 1000) }
}

impl Event {
    /// Whether an operator should look into it.
    pub fn is_alarming(&self) -> bool {
        matches!(self.kind, EventKind::PossibleLoss | EventKind::Damage | EventKind::Alert)
    }
}
