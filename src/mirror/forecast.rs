//! Estimates how long the copy needs to become level.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The estimate uses the speed over this much time.
const WINDOW: Duration = Duration::from_secs(60);

/// The recent values of the lag, each with its time.
#[derive(Default)]
pub struct Forecast(VecDeque<(Instant, u64)>);

impl Forecast {
    /// Notes the lag. Returns `None` while the lag is unknown, or does not fall.
    pub fn time_left(&mut self, now: Instant, lag: Option<u64>) -> Option<Duration> {
        let lag = lag?;
        while self.0.pop_front_if(|&mut (time, earlier)| now - time > WINDOW || earlier < lag).is_some() {}
        self.0.push_back((now, lag));
        let (began, first) = self.0[0];
        match lag {
            0 => Some(Duration::ZERO),
            _ => Duration::try_from_secs_f64((now - began).as_secs_f64() * lag as f64 / (first - lag) as f64).ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_the_recent_speed_and_is_unknown_unless_the_lag_falls() {
        let (start, mut forecast) = (Instant::now(), Forecast::default());
        let steps = [
            (0, Some(900)),
            (10, Some(800)),
            (11, None),
            (20, Some(5000)),
            (30, Some(5000)),
            (85, Some(2500)),
            (90, Some(0)),
        ];
        let left =
            steps.map(|(at, lag)| forecast.time_left(start + Duration::from_secs(at), lag).map(|time| time.as_secs()));
        assert_eq!(left, [None, Some(80), None, None, None, Some(55), Some(0)]);
    }
}
