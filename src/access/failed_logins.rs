//! The limits on failed logins from one address, which slow down the guessing of passwords.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use lru::LruCache;

use super::lock;

/// Failures are counted in windows of this length.
pub(super) const FAILURE_WINDOW: Duration = Duration::from_secs(60);
/// The failures allowed from one address in one window: first as one user, and then as all users together.
///
/// A client with an old password must not lock out the other clients on its host. So an attempt that is refused for
/// being over the limit is not counted as another failure.
const MAX_FAILURES: [u32; 2] = [10, 100];
/// Beyond this many sources, the one that failed longest ago is forgotten.
const MAX_SOURCES: NonZeroUsize = NonZeroUsize::new(65_536).unwrap();

/// What failures are counted by.
#[derive(PartialEq, Eq, Hash)]
struct Source {
    address: IpAddr,
    /// The hash of one user's name, or `None` for all users together.
    user: Option<u64>,
}

/// The failures of one source since `start`.
struct Window {
    start: Instant,
    failures: u32,
}

/// Remembers the recent failed logins of the whole node.
pub(super) struct FailedLogins {
    windows: Mutex<LruCache<Source, Window>>,
    hasher: RandomState,
}

impl FailedLogins {
    pub fn new() -> FailedLogins {
        FailedLogins { windows: Mutex::new(LruCache::sparse(MAX_SOURCES)), hasher: RandomState::new() }
    }

    /// An IPv6 host can choose the lower half of its address freely, so only the upper half counts.
    fn sources(&self, address: IpAddr, user: &str) -> [Source; 2] {
        let address = match address {
            IpAddr::V6(full) => Ipv6Addr::from_bits(full.to_bits() >> 64 << 64).into(),
            four => four,
        };
        [Source { address, user: Some(self.hasher.hash_one(user)) }, Source { address, user: None }]
    }

    pub fn is_locked_out(&self, now: Instant, address: IpAddr, user: &str) -> bool {
        let windows = lock(&self.windows);
        self.sources(address, user).iter().zip(MAX_FAILURES).any(|(source, limit)| {
            windows.peek(source).is_some_and(|window| window.failures >= limit && now < window.start + FAILURE_WINDOW)
        })
    }

    pub fn record(&self, now: Instant, address: IpAddr, user: &str) {
        let mut windows = lock(&self.windows);
        let new_window = || Window { start: now, failures: 0 };
        for source in self.sources(address, user) {
            let window = windows.get_or_insert_mut(source, new_window);
            if now >= window.start + FAILURE_WINDOW {
                *window = new_window();
            }
            window.failures += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    #[test]
    fn failures_lock_out_one_user_and_then_the_address_until_the_window_ends() {
        let (logins, now) = (FailedLogins::new(), Instant::now());
        (0..9).for_each(|_| logins.record(now, HERE, "ann"));
        assert!(!logins.is_locked_out(now, HERE, "ann"));
        logins.record(now, HERE, "ann");
        assert!(logins.is_locked_out(now, HERE, "ann") && !logins.is_locked_out(now, HERE, "bo"));
        (0..90).for_each(|guess| logins.record(now, HERE, &guess.to_string()));
        assert!(logins.is_locked_out(now, HERE, "bo") && !logins.is_locked_out(now, [127, 0, 0, 2].into(), "ann"));
        assert!(!logins.is_locked_out(now + FAILURE_WINDOW, HERE, "ann"));
    }
}
