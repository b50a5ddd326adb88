//! The limits on open connections from one address.

use std::cell::Cell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use super::lock;

/// The most connections from one address that have not logged in yet.
const MAX_UNAUTHENTICATED: usize = 256;

/// The connections from one address.
#[derive(Clone, Copy, Default)]
struct Counts {
    open: usize,
    unauthenticated: usize,
}

/// Counts the connections of the whole node by address, and gives out a [`ConnectionPermit`] for each.
pub struct ConnectionLimiter {
    max_per_address: usize,
    counts: Mutex<HashMap<IpAddr, Counts>>,
}

/// Counts as one open connection until it is dropped.
pub struct ConnectionPermit {
    limiter: Arc<ConnectionLimiter>,
    address: IpAddr,
    is_authenticated: Cell<bool>,
}

impl ConnectionLimiter {
    pub fn new(max_per_address: usize) -> Arc<ConnectionLimiter> {
        Arc::new(ConnectionLimiter { max_per_address, counts: Mutex::default() })
    }

    /// The error says which limit the address has reached.
    pub fn admit(self: &Arc<Self>, address: IpAddr) -> Result<ConnectionPermit, String> {
        let mut all = lock(&self.counts);
        let counts = all.entry(address).or_default();
        if counts.open >= self.max_per_address {
            return Err(format!("{address} has {} connections, which is max.connections.per.ip", counts.open));
        }
        if counts.unauthenticated >= MAX_UNAUTHENTICATED {
            return Err(format!("{address} has {MAX_UNAUTHENTICATED} connections that have not logged in"));
        }
        counts.open += 1;
        counts.unauthenticated += 1;
        Ok(ConnectionPermit { limiter: self.clone(), address, is_authenticated: Cell::new(false) })
    }
}

impl ConnectionPermit {
    /// To be called when the client has logged in, or does not need to.
    pub fn mark_authenticated(&self) {
        if !self.is_authenticated.replace(true) {
            lock(&self.limiter.counts).entry(self.address).and_modify(|counts| counts.unauthenticated -= 1);
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.mark_authenticated();
        let mut all = lock(&self.limiter.counts);
        if all.entry(self.address).and_modify(|counts| counts.open -= 1).or_default().open == 0 {
            all.remove(&self.address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    #[test]
    fn logging_in_and_leaving_each_make_way_for_another_connection() {
        let limiter = ConnectionLimiter::new(MAX_UNAUTHENTICATED + 1);
        let mut permits: Vec<_> = (0..MAX_UNAUTHENTICATED).map(|_| limiter.admit(HERE).unwrap()).collect();
        assert!(limiter.admit(HERE).err().unwrap().contains("not logged in"));
        permits.iter().for_each(ConnectionPermit::mark_authenticated);
        permits.push(limiter.admit(HERE).unwrap());
        assert!(limiter.admit(HERE).err().unwrap().contains("max.connections.per.ip"));
        permits.clear();
        assert!(lock(&limiter.counts).is_empty());
    }
}
