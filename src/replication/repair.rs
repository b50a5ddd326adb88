//! What a replica must tell the controller about its own log: that it is damaged, that it is repaired, or, when the
//! partition has no leader, how far it reaches.
//!
//! Damage is cut away only after the metadata shows this replica as damaged and another as leader. From then on the
//! controller lets it into no ISR until it reports the repair, so no ack from before the cut can bring it back.

use std::time::{Duration, Instant};

use abreast_storage::Damage;

use super::{Backoff, Effect, Local, LogReport, ReplicaRequest};

const FIRST_REPEAT: Duration = Duration::from_millis(100);
const LONGEST_REPEAT: Duration = Duration::from_secs(1);
const REPORTED_EPOCHS: usize = 32;

pub(super) struct RepairState {
    damage: Option<Damage>,
    /// The log has lost its end, and with it perhaps committed records.
    broken: bool,
    sent: Option<Box<SentRequest>>,
}

/// The request that was last sent to the controller. It is repeated until the metadata shows an outcome.
struct SentRequest {
    request: ReplicaRequest,
    repeat_at: Instant,
    backoff: Backoff,
}

impl RepairState {
    pub fn new(broken_at: Option<Damage>, known: Option<Damage>) -> RepairState {
        let broken = broken_at.is_some();
        RepairState {
            broken,
            damage: broken_at.into_iter().chain(known).min_by_key(|damage| damage.offset),
            sent: None,
        }
    }

    pub fn can_serve(&self) -> bool {
        !self.broken
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.sent.as_ref().map(|sent| sent.repeat_at)
    }

    /// Damage that a cut meets stops the cut short of where it should end.
    pub fn on_damage(&mut self, damage: Damage, during_cut: bool) {
        self.broken |= during_cut;
        if self.damage.as_ref().is_none_or(|known| damage.offset < known.offset) {
            self.damage = Some(damage);
        }
    }

    pub fn review<W>(&mut self, local: &mut Local<W>, now: Instant) {
        self.repair(local);
        let Some(request) = self.request(local) else { return self.sent = None };
        self.sent.take_if(|sent| sent.request != request);
        let sent = self.sent.get_or_insert_with(|| {
            Box::new(SentRequest { request, repeat_at: now, backoff: Backoff::new(FIRST_REPEAT, LONGEST_REPEAT) })
        });
        if now >= sent.repeat_at {
            sent.repeat_at = now + sent.backoff.next_delay();
            local.effects.push(Effect::ToController(sent.request.clone()));
        }
    }

    fn repair<W>(&mut self, local: &mut Local<W>) {
        let (state, me) = (local.state(), local.me);
        let Some(offset) = self.damage.as_ref().map(|damage| damage.offset) else { return };
        let may_cut = match state.leader {
            // The controller lets a broken log lead only when told to accept the loss.
            Some(leader) if leader == me => self.broken,
            Some(_) => !state.is_electable(me),
            None => false,
        };
        if state.damaged.contains(&me) && may_cut && !local.is_truncating() {
            if offset > local.log.start {
                local.truncate(offset)
            } else {
                local.reset(local.log.start, Default::default())
            }
            (self.damage, self.broken) = (None, false);
        } else if !self.broken && offset < local.log.start {
            // Retention has taken it.
            self.damage = None;
        }
    }

    fn request<W>(&self, local: &Local<W>) -> Option<ReplicaRequest> {
        let (state, log_metadata) = (local.state(), &local.log);
        let known_damaged = state.damaged.contains(&local.me);
        match &self.damage {
            Some(damage) if !known_damaged || (self.broken && state.is_electable(local.me)) => {
                Some(ReplicaRequest::Resign { broken: self.broken, detail: damage.to_string() })
            }
            _ if local.is_truncating() => None,
            None if known_damaged => Some(ReplicaRequest::Repaired { partition_epoch: state.partition_epoch }),
            _ if state.leader.is_some() => None,
            _ => {
                // Only what is on disk, and before any damage, can be offered.
                let end = self
                    .damage
                    .as_ref()
                    .map_or(log_metadata.end, |damage| damage.offset)
                    .min(local.held())
                    .clamp(log_metadata.start, log_metadata.end);
                let entries = log_metadata.epochs.entries();
                let used = &entries[..entries.partition_point(|&(_, first)| first < end)];
                let epochs = used[used.len().saturating_sub(REPORTED_EPOCHS)..].to_vec();
                let (start, broken) = (log_metadata.start, self.damage.is_some());
                Some(ReplicaRequest::Report(LogReport { leader_epoch: state.leader_epoch, start, end, epochs, broken }))
            }
        }
    }
}
