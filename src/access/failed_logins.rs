//! Slows down the guessing of passwords, and locks nobody out.
//!
//! Behind address translation, many clients share one address, and often one user. So a wrong password must not block the
//! right one. Instead, each failure makes all later logins from its address wait a little. A right password waits as long
//! as a wrong one, so a guesser cannot tell them apart by hanging up early.

use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use lru::LruCache;

use super::lock;

/// How much later each failure makes the next turn. One address can therefore try ten passwords a second.
const FAILURE_DELAY: Duration = Duration::from_millis(100);
/// A login that would wait longer is refused, and its password is not checked. A client waits for its own failure before
/// it tries again, so this takes 50 connections that fail at the same time.
const MAX_WAIT: Duration = Duration::from_secs(5);
/// Beyond this many addresses, the one that failed longest ago is forgotten.
const MAX_ADDRESSES: NonZeroUsize = NonZeroUsize::new(65_536).unwrap();

/// For each address with recent failures, the time until which its logins wait. A node has one.
pub(super) struct FailedLogins(Mutex<LruCache<IpAddr, Instant>>);

/// An IPv6 host can choose the lower half of its address freely, so only the upper half counts.
fn source_of(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(full) => Ipv6Addr::from_bits(full.to_bits() >> 64 << 64).into(),
        four => four,
    }
}

impl FailedLogins {
    pub fn new() -> FailedLogins {
        FailedLogins(Mutex::new(LruCache::sparse(MAX_ADDRESSES)))
    }

    /// When a successful login from this address may be answered. `None` if it may be answered at once.
    pub fn next_turn(&self, now: Instant, address: IpAddr) -> Option<Instant> {
        lock(&self.0).peek(&source_of(address)).copied().filter(|&turn| turn > now)
    }

    /// Whether a further login from this address would have to wait for too long.
    pub fn is_overloaded(&self, now: Instant, address: IpAddr) -> bool {
        self.next_turn(now, address).is_some_and(|turn| turn >= now + MAX_WAIT)
    }

    /// Returns when the failure may be answered.
    pub fn record(&self, now: Instant, address: IpAddr) -> Instant {
        let mut turns = lock(&self.0);
        let turn = turns.get_or_insert_mut(source_of(address), || now);
        *turn = now.max(*turn) + FAILURE_DELAY;
        *turn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    #[test]
    fn a_client_that_fails_for_ever_delays_its_neighbours_by_one_turn() {
        let (logins, mut now) = (FailedLogins::new(), Instant::now());
        for _ in 0..10_000 {
            let answered = logins.record(now, HERE);
            assert_eq!(logins.next_turn(now, HERE), Some(now + FAILURE_DELAY));
            now = answered;
        }
    }

    #[test]
    fn guesses_side_by_side_are_no_faster_and_then_are_refused() {
        let (logins, now) = (FailedLogins::new(), Instant::now());
        for count in 1..=50 {
            assert!(!logins.is_overloaded(now, HERE));
            logins.record(now, HERE);
            assert_eq!(logins.next_turn(now, HERE), Some(now + count * FAILURE_DELAY));
        }
        assert!(logins.is_overloaded(now, HERE));
        assert_eq!([logins.next_turn(now, [127, 0, 0, 2].into()), logins.next_turn(now + MAX_WAIT, HERE)], [None; 2]);
    }
}
