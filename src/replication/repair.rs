//! What a replica reports to the controller about its own log: that the log is damaged, that it is repaired, or, when
//! the partition has no leader, where it ends.
//!
//! A replica truncates the damage only after the metadata shows that it is damaged and that another replica leads. From
//! then on the controller does not add it to the ISR until it reports the repair. So an ack from before the truncation
//! cannot bring it back into the ISR.

use std::time::{Duration, Instant};

use abreast_storage::Damage;

use super::{Backoff, Effect, LocalReplica, LogReport, ReplicaRequest};
use crate::metadata::FeatureLevel;

const MIN_RESEND_DELAY: Duration = Duration::from_millis(100);
const MAX_RESEND_DELAY: Duration = Duration::from_secs(1);
const MAX_REPORTED_EPOCHS: usize = 32;

/// The known damage of a replica's log, and its pending report to the controller. Call [`update`](Self::update) when
/// the log or the metadata has changed, and at the [`deadline`](Self::deadline).
pub(super) struct RepairState {
    damage: Option<Damage>,
    /// The log has lost its tail, which may have held committed records.
    has_lost_tail: bool,
    sent: Option<Box<SentRequest>>,
}

/// The request that was last sent to the controller. It is repeated until the metadata shows an outcome.
struct SentRequest {
    request: ReplicaRequest,
    resend_at: Instant,
    backoff: Backoff,
}

impl RepairState {
    pub fn new(recovery_damage: Option<Damage>, known: Option<Damage>) -> RepairState {
        RepairState {
            has_lost_tail: recovery_damage.is_some(),
            damage: recovery_damage.into_iter().chain(known).min_by_key(|damage| damage.offset),
            sent: None,
        }
    }

    pub fn can_serve(&self) -> bool {
        !self.has_lost_tail
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.sent.as_ref().map(|sent| sent.resend_at)
    }

    /// A truncation that meets damage removes more than was requested, so the log then has lost its tail.
    pub fn on_damage(&mut self, damage: Damage, is_truncating: bool) {
        self.has_lost_tail |= is_truncating;
        if self.damage.as_ref().is_none_or(|known| damage.offset < known.offset) {
            self.damage = Some(damage);
        }
    }

    pub fn update<W>(&mut self, local: &mut LocalReplica<W>, now: Instant) {
        self.repair(local);
        let Some(request) = self.request(local) else { return self.sent = None };
        self.sent.take_if(|sent| sent.request != request);
        let sent = self.sent.get_or_insert_with(|| {
            Box::new(SentRequest { request, resend_at: now, backoff: Backoff::new(MIN_RESEND_DELAY, MAX_RESEND_DELAY) })
        });
        if now >= sent.resend_at {
            sent.resend_at = now + sent.backoff.next_delay();
            local.effects.push(Effect::ToController(sent.request.clone()));
        }
    }

    fn repair<W>(&mut self, local: &mut LocalReplica<W>) {
        let state = local.state();
        let me = local.me;
        let Some(offset) = self.damage.as_ref().map(|damage| damage.offset) else { return };
        let may_truncate = match state.leader {
            // The controller lets a replica that has lost its tail lead only in an unclean election.
            Some(leader) if leader == me => self.has_lost_tail,
            Some(_) => !state.is_electable(me),
            None => false,
        };
        if state.damaged.contains(&me) && may_truncate && !local.is_truncating() {
            if offset > local.log.start {
                local.truncate(offset)
            } else {
                local.reset(local.log.start, Default::default())
            }
            self.damage = None;
            self.has_lost_tail = false;
        } else if !self.has_lost_tail && offset < local.log.start {
            // Retention has deleted the damaged batch.
            self.damage = None;
        }
    }

    fn request<W>(&self, local: &LocalReplica<W>) -> Option<ReplicaRequest> {
        let state = local.state();
        let log_metadata = &local.log;
        let known_damaged = state.damaged.contains(&local.me);
        match &self.damage {
            Some(damage) if !known_damaged || (self.has_lost_tail && state.is_electable(local.me)) => {
                Some(ReplicaRequest::Resign { broken: self.has_lost_tail, detail: damage.to_string() })
            }
            _ if local.is_truncating() => None,
            None if known_damaged => Some(ReplicaRequest::Repaired { partition_epoch: state.partition_epoch }),
            _ if state.leader.is_some() => None,
            _ => {
                // The report covers only the records that are on disk and before any damage.
                let end = self
                    .damage
                    .as_ref()
                    .map_or(log_metadata.end, |damage| damage.offset)
                    .min(local.stored_end())
                    .clamp(log_metadata.start, log_metadata.end);
                let entries = log_metadata.epochs.entries();
                let used = &entries[..entries.partition_point(|&(_, first)| first < end)];
                let epochs = used[used.len().saturating_sub(MAX_REPORTED_EPOCHS)..].to_vec();
                let start = log_metadata.start;
                let broken = self.damage.is_some();
                let high_watermark =
                    (local.assignment.policy.level >= FeatureLevel(2)).then(|| local.high_watermark.min(end));
                let leader_epoch = state.leader_epoch;
                Some(ReplicaRequest::Report(LogReport { leader_epoch, start, end, epochs, broken, high_watermark }))
            }
        }
    }
}
