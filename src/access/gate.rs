//! Limits on connections and failed logins, by address. Its locks are taken only to connect and to log in.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Connections from one address that have yet to log in.
const MAX_UNPROVEN: usize = 256;
pub(super) const FAILURE_WINDOW: Duration = Duration::from_secs(60);
/// From one address within the window: as one user, and in all. One client with an old password must not shut out the
/// others on its host, so a try that is turned away does not count.
const MAX_FAILURES: [u32; 2] = [10, 100];
const MAX_REMEMBERED: usize = 65_536;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy, Default)]
struct Connections {
    open: usize,
    unproven: usize,
}

/// An address, and the hash of a user's name or none for all.
type Culprit = (IpAddr, Option<u64>);

pub(super) struct Gate {
    most_per_address: usize,
    connections: Mutex<HashMap<IpAddr, Connections>>,
    /// When each one's window began, and its failures since.
    failures: Mutex<HashMap<Culprit, (Instant, u32)>>,
    hasher: RandomState,
}

/// One connection, for as long as it is held.
pub struct Place {
    gate: Arc<Gate>,
    address: IpAddr,
    is_proven: std::cell::Cell<bool>,
}

impl Gate {
    pub fn new(most_per_address: usize) -> Arc<Gate> {
        let (connections, failures, hasher) = Default::default();
        Arc::new(Gate { most_per_address, connections, failures, hasher })
    }

    pub fn admit(self: &Arc<Self>, address: IpAddr) -> Result<Place, String> {
        let mut connections = lock(&self.connections);
        let known = connections.entry(address).or_default();
        if known.open >= self.most_per_address {
            return Err(format!("{address} has {} connections, which is max.connections.per.ip", known.open));
        }
        if known.unproven >= MAX_UNPROVEN {
            return Err(format!("{address} has {MAX_UNPROVEN} connections that have not logged in"));
        }
        (known.open, known.unproven) = (known.open + 1, known.unproven + 1);
        Ok(Place { gate: self.clone(), address, is_proven: false.into() })
    }

    /// An IPv6 host can choose the lower half of its address at will.
    fn culprits(&self, address: IpAddr, user: &str) -> [Culprit; 2] {
        let address = match address {
            IpAddr::V6(full) => Ipv6Addr::from_bits(full.to_bits() >> 64 << 64).into(),
            four => four,
        };
        [(address, Some(self.hasher.hash_one(user))), (address, None)]
    }

    pub fn is_barred(&self, now: Instant, address: IpAddr, user: &str) -> bool {
        let failures = lock(&self.failures);
        self.culprits(address, user).iter().zip(MAX_FAILURES).any(|(culprit, most)| {
            failures.get(culprit).is_some_and(|&(since, count)| count >= most && now < since + FAILURE_WINDOW)
        })
    }

    pub fn note_failure(&self, now: Instant, address: IpAddr, user: &str) {
        let mut failures = lock(&self.failures);
        if failures.len() >= MAX_REMEMBERED {
            let mut starts: Vec<Instant> = failures.values().map(|&(since, _)| since).collect();
            let (_, &mut median, _) = starts.select_nth_unstable(MAX_REMEMBERED / 2);
            failures.retain(|_, (since, _)| *since > median);
        }
        for culprit in self.culprits(address, user) {
            let (since, count) = failures.entry(culprit).or_insert((now, 0));
            (*since, *count) = if now < *since + FAILURE_WINDOW { (*since, *count + 1) } else { (now, 1) };
        }
    }
}

impl Place {
    /// The client has logged in, or need not.
    pub fn prove(&self) {
        if !self.is_proven.replace(true) {
            lock(&self.gate.connections).entry(self.address).and_modify(|known| known.unproven -= 1);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.prove();
        let mut connections = lock(&self.gate.connections);
        if connections.entry(self.address).and_modify(|known| known.open -= 1).or_default().open == 0 {
            connections.remove(&self.address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    #[test]
    fn failures_bar_one_user_and_then_the_address_until_the_window_ends() {
        let (gate, now) = (Gate::new(1), Instant::now());
        (0..9).for_each(|_| gate.note_failure(now, HERE, "ann"));
        assert!(!gate.is_barred(now, HERE, "ann"));
        gate.note_failure(now, HERE, "ann");
        assert!(gate.is_barred(now, HERE, "ann") && !gate.is_barred(now, HERE, "bo"));
        (0..90).for_each(|guess| gate.note_failure(now, HERE, &guess.to_string()));
        assert!(gate.is_barred(now, HERE, "bo") && !gate.is_barred(now, [127, 0, 0, 2].into(), "ann"));
        assert!(!gate.is_barred(now + FAILURE_WINDOW, HERE, "ann"));
    }

    #[test]
    fn a_place_is_given_back_by_logging_in_and_by_leaving() {
        let gate = Gate::new(MAX_UNPROVEN + 1);
        let mut places: Vec<_> = (0..MAX_UNPROVEN).map(|_| gate.admit(HERE).unwrap()).collect();
        assert!(gate.admit(HERE).err().unwrap().contains("not logged in"));
        places.iter().for_each(Place::prove);
        places.push(gate.admit(HERE).unwrap());
        assert!(gate.admit(HERE).err().unwrap().contains("max.connections.per.ip"));
        places.clear();
        assert!(lock(&gate.connections).is_empty());
    }
}
