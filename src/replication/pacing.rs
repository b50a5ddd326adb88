//! Slows the producers for a follower that is outside the ISR and keeps falling further behind.
//!
//! Eviction removes the back-pressure that let a slow follower keep up. Without pacing, a partition at peak load would
//! permanently run with one replica fewer, and nobody would notice.

use std::time::{Duration, Instant};

use abreast_record::Offset;

use super::leader::LeaderState;
use super::{Effect, LocalReplica, ReplicaRequest};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a follower may fall further behind before producers are made to wait.
const GRACE_PERIOD: Duration = Duration::from_secs(10);
const ALERT_INTERVAL: Duration = Duration::from_secs(60);
const DELAYS: std::ops::RangeInclusive<Duration> = Duration::from_millis(2)..=Duration::from_millis(1000);

/// Whether one follower's lag is growing, and the delay that producers get because of it.
#[derive(Default)]
pub(super) struct LagTrend {
    /// The previous sample. One is taken every [`SAMPLE_INTERVAL`].
    sample: Option<LagSample>,
    /// The sample since which the lag has been greater than it was in that sample.
    growing_since: Option<LagSample>,
    last_alert: Option<Instant>,
    delay: Duration,
}

/// A follower's position at one time.
#[derive(Clone, Copy)]
struct LagSample {
    time: Instant,
    stored_end: Offset,
    /// In records.
    lag: u64,
}

impl<W> LeaderState<W> {
    /// Returns how long to delay each response to a producer. The delay doubles every second while a follower's lag
    /// grows, and then falls gradually.
    pub fn pace(&mut self, local: &mut LocalReplica<W>, now: Instant) -> Duration {
        let mut max_delay = Duration::ZERO;
        for follower in &mut self.followers {
            // A replica that a move is adding does not replace a missing replica, and the move's throttle must not slow
            // the producers.
            let is_missing =
                !local.state().isr.contains(&follower.node) && !local.state().is_being_added(follower.node);
            let is_catching_up = is_missing && follower.silent_since.is_none();
            let Some(stored_end) = follower
                .stored_end(local)
                .filter(|_| is_catching_up && local.assignment.policy.stall_timeout.is_some())
            else {
                follower.lag_trend = LagTrend::default();
                continue;
            };
            let lag_trend = &mut follower.lag_trend;
            let lag = local.log.end.past(stored_end);
            let sample = LagSample { time: now, stored_end, lag };
            let previous = *lag_trend.sample.get_or_insert(sample);
            if now >= previous.time + SAMPLE_INTERVAL {
                lag_trend.sample = Some(sample);
                // A follower that makes no progress at all would gain nothing from slower producers.
                let has_advanced = stored_end > previous.stored_end;
                lag_trend.growing_since =
                    lag_trend.growing_since.or(Some(previous)).filter(|first| has_advanced && lag > first.lag);
                let is_overdue = lag_trend.growing_since.is_some_and(|first| now >= first.time + GRACE_PERIOD);
                lag_trend.delay = match lag_trend.delay {
                    delay if is_overdue && lag >= previous.lag => (delay * 2).clamp(*DELAYS.start(), *DELAYS.end()),
                    delay if has_advanced && delay >= *DELAYS.start() => delay * 7 / 8,
                    _ => Duration::ZERO,
                };
                if is_overdue && lag_trend.last_alert.is_none_or(|last| now >= last + ALERT_INTERVAL) {
                    lag_trend.last_alert = Some(now);
                    local
                        .effects
                        .push(Effect::ToController(ReplicaRequest::LosingGround { node: follower.node, records: lag }));
                }
            }
            max_delay = max_delay.max(lag_trend.delay);
        }
        max_delay
    }
}
