//! Delays that double after each failure.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// An endless series of delays from `backon`, without jitter, so that the simulator can replay a run.
pub struct Backoff(Box<ExponentialBackoff>);

impl Backoff {
    pub fn new(first: Duration, max: Duration) -> Backoff {
        let builder = ExponentialBuilder::new().with_min_delay(first).with_max_delay(max).without_max_times();
        Backoff(Box::new(builder.build()))
    }

    pub fn next_delay(&mut self) -> Duration {
        self.0.next().expect("the number of delays is not limited")
    }
}
