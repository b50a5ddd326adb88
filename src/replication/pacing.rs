//! Slowing producers for a follower that is outside the ISR and keeps losing ground.
//!
//! Eviction takes away the back-pressure that let a weak follower keep up. Without this, a partition at peak load
//! would quietly run with one copy fewer for good.

use std::time::{Duration, Instant};

use abreast_record::Offset;

use super::leader::Leading;
use super::{Effect, Local, ReplicaRequest};

const SAMPLE_EVERY: Duration = Duration::from_secs(1);
/// How long a follower may fall further behind before producers are made to wait.
const BUDGET: Duration = Duration::from_secs(10);
const ALERT_EVERY: Duration = Duration::from_secs(60);
const DELAYS: std::ops::RangeInclusive<Duration> = Duration::from_millis(2)..=Duration::from_millis(1000);

/// Of one follower.
#[derive(Default)]
pub(super) struct LagTrend {
    /// When it was last looked at, how far it had got, and how far that was behind.
    sample: Option<(Instant, Offset, u64)>,
    /// Since when it has been further behind than it was then.
    losing: Option<(Instant, u64)>,
    alerted: Option<Instant>,
    delay: Duration,
}

impl<W> Leading<W> {
    /// How long each ack is to be held. It doubles every second while a follower loses ground, and then eases off.
    pub fn pace(&mut self, local: &mut Local<W>, now: Instant) -> Duration {
        let mut longest = Duration::ZERO;
        for follower in &mut self.followers {
            // No copy is missing while a newcomer is behind, and its throttle is not the producers'.
            let is_missed = !local.state().isr.contains(&follower.node) && !local.state().is_being_added(follower.node);
            let is_catching_up = is_missed && follower.silent_since.is_none();
            let Some(held) =
                follower.held(local).filter(|_| is_catching_up && local.assignment.policy.stall_timeout.is_some())
            else {
                follower.lag_trend = LagTrend::default();
                continue;
            };
            let (lag_trend, gap) = (&mut follower.lag_trend, local.log.end.past(held));
            let (sampled, held_then, gap_then) = *lag_trend.sample.get_or_insert((now, held, gap));
            if now >= sampled + SAMPLE_EVERY {
                lag_trend.sample = Some((now, held, gap));
                // One that makes no progress at all would gain nothing from a wait.
                let is_moving = held > held_then;
                lag_trend.losing = lag_trend
                    .losing
                    .or(Some((sampled, gap_then)))
                    .filter(|&(_, first_gap)| is_moving && gap > first_gap);
                let over_budget = lag_trend.losing.is_some_and(|(since, _)| now >= since + BUDGET);
                lag_trend.delay = match lag_trend.delay {
                    delay if over_budget && gap >= gap_then => (delay * 2).clamp(*DELAYS.start(), *DELAYS.end()),
                    delay if is_moving && delay >= *DELAYS.start() => delay * 7 / 8,
                    _ => Duration::ZERO,
                };
                if over_budget && lag_trend.alerted.is_none_or(|last| now >= last + ALERT_EVERY) {
                    lag_trend.alerted = Some(now);
                    local
                        .effects
                        .push(Effect::ToController(ReplicaRequest::LosingGround { node: follower.node, records: gap }));
                }
            }
            longest = longest.max(lag_trend.delay);
        }
        longest
    }
}
