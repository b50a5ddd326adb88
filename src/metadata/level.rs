//! Which feature level each part of the metadata needs.
//!
//! The matches here list every variant, so that nobody can add a change or an event without choosing its level. The
//! controller commits no change that is above the cluster's level, because a node of an older release could not read
//! it.

use abreast_config::{Overrides, Scope};
use abreast_net::access::{Acl, ResourceKind};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::NodeId;

use super::{Change, EventKind, FeatureLevel, Image, OFFSETS_TOPIC, Reason, TRANSACTIONS_TOPIC};

const _: () = assert!(FeatureLevel::HIGHEST.0 as u32 == abreast_storage::NEWEST_FORMAT);

/// The lowest level at which the metadata may hold this value of a cluster or topic setting.
pub fn setting_level(name: &str, value: &str) -> FeatureLevel {
    FeatureLevel(Scope::Cluster.level_of(name, value))
}

/// The lowest level at which the metadata may hold this ACL.
pub fn acl_level(acl: &Acl) -> FeatureLevel {
    FeatureLevel(if acl.resource.kind == ResourceKind::TransactionalId { 2 } else { 1 })
}

fn settings_level(settings: &Overrides) -> FeatureLevel {
    settings.iter().map(|(name, value)| setting_level(name, value)).max().unwrap_or_default()
}

impl Change {
    /// The lowest feature level at which every node can read and apply this change.
    pub fn level(&self) -> FeatureLevel {
        match self {
            Change::FileSettings(settings)
            | Change::Settings(settings)
            | Change::NodeSettings(_, settings)
            | Change::Topic { overrides: settings, .. } => settings_level(settings),
            Change::Event(event) => event.kind.level().max(event.reason.level()),
            Change::Partition(_, state) if !state.intact.is_empty() || state.possible_loss_epoch.is_some() => {
                FeatureLevel(2)
            }
            Change::Node(node) if !node.listeners.is_empty() => FeatureLevel(2),
            Change::AddAcl(acl) | Change::RemoveAcl(acl) => acl_level(acl),
            Change::Node(_)
            | Change::DeleteTopic(_)
            | Change::Partition(..)
            | Change::Token(_)
            | Change::Voters(_)
            | Change::Controller(_)
            | Change::Draining(..)
            | Change::RemoveNode(_)
            | Change::Throttle(_)
            | Change::User(..)
            | Change::DecoySecret(_) => FeatureLevel(1),
            Change::Level(_)
            | Change::DiskFull(..)
            | Change::GroupSettings(..)
            | Change::Quotas(..)
            | Change::Mirror(_)
            | Change::MirroredTopic(..)
            | Change::MirroredAcl(_) => FeatureLevel(2),
        }
    }
}

impl EventKind {
    fn level(self) -> FeatureLevel {
        use EventKind::*;
        match self {
            Controller | Node | IsrJoin | IsrLeave | Leader | Offline | PossibleLoss | Damage | Alert | Move
            | Voter | Access => FeatureLevel(1),
            Upgrade | Mirror => FeatureLevel(2),
        }
    }
}

impl Reason {
    fn level(self) -> FeatureLevel {
        use Reason::*;
        match self {
            Elected | Started | Restarted | Returned | Fenced | Shutdown | CaughtUp | Lagged | Silent | Stalled
            | LosingGround | HandedOver | Preferred | LogsCompared | UncleanElection | Damaged | Repaired
            | Settings | Requested | Moved | Cancelled | Removed => FeatureLevel(1),
            Truncated | DiskFull | DiskFreed | Source => FeatureLevel(2),
        }
    }
}

impl Image {
    /// Whether only coordinators may write to the topic. Below level 2, `__transaction_state` is a name like any other.
    pub fn is_internal_topic(&self, name: &str) -> bool {
        name == OFFSETS_TOPIC || (name == TRANSACTIONS_TOPIC && !self.level.is_first())
    }

    /// Fails, with the command to run, if `feature` needs a higher level than the cluster has.
    pub fn require_level(&self, needed: FeatureLevel, feature: &str) -> Result<(), Refusal> {
        if needed <= self.level {
            return Ok(());
        }
        // A node that has just started knows no level yet. The client must try again, and not give up.
        if self.version == 0 {
            return Err(Refusal::new(ErrorCode::NotController, "the node has not yet reached a controller"));
        }
        let message = format!(
            "{feature} needs feature level {needed}, and the cluster is at level {}; once every node runs the new \
             binary, run `abreast cluster upgrade`",
            self.level
        );
        Err(Refusal::new(ErrorCode::UnsupportedVersion, message))
    }
}

/// Refuses a node whose binary does not support the cluster's `level`.
///
/// The code is `StaleBrokerEpoch`, because that is the one refusal at which a node of the first release stops and logs
/// the message.
pub fn check_node_supports(
    node: NodeId,
    supported: std::ops::RangeInclusive<FeatureLevel>,
    level: FeatureLevel,
) -> Result<(), Refusal> {
    let problem = if level > *supported.end() {
        format!("supports feature levels only up to {}; start it with a newer Abreast", supported.end())
    } else if level < *supported.start() {
        format!(
            "needs at least level {}; start it with an older Abreast, and run `abreast cluster upgrade`",
            supported.start()
        )
    } else {
        return Ok(());
    };
    let message = format!("the cluster is at feature level {level}, and the binary of node {node} {problem}");
    Err(Refusal::new(ErrorCode::StaleBrokerEpoch, message))
}
