//! Resolving host names, in a way that survives a slow name server.
//!
//! If the first name server is silent, each lookup takes five seconds. That is longer than any attempt to connect. So a
//! lookup runs on a thread of its own and outlives the attempt that began it, and the next attempt uses its result.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use lru::LruCache;
use tokio::sync::watch;

use crate::NetError;

const MAX_HOSTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_ADDRESSES: usize = 8;
/// A result is used without a new lookup for this long.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// If a host has a result from before, that result is used once the new lookup has taken this long.
const REFRESH_WAIT: Duration = Duration::from_millis(100);
/// A lookup that takes longer is logged.
const SLOW_LOOKUP: Duration = Duration::from_secs(1);

static RESOLVER: LazyLock<Resolver> =
    LazyLock::new(|| Resolver::new(|host| Ok((host, 0).to_socket_addrs()?.map(|address| address.ip()).collect())));

/// The addresses of `HOST:PORT`. There is at least one. It is cancel safe: the lookup goes on.
pub async fn resolve(address: &str) -> Result<Vec<SocketAddr>, NetError> {
    RESOLVER.resolve(address).await
}

/// What is known about one host name.
#[derive(Default)]
struct Host {
    /// The result of the last lookup that succeeded.
    addresses: Vec<IpAddr>,
    /// Why the last lookup failed, if it did.
    error: Option<String>,
    finished: Option<Instant>,
    /// When the lookup that is running began.
    running_since: Option<Instant>,
    was_slow: bool,
}

/// Owns the results for the hosts that the process has dialled. At most one lookup runs for each host.
struct Resolver {
    look_up: fn(&str) -> io::Result<Vec<IpAddr>>,
    hosts: Mutex<LruCache<String, watch::Sender<Host>>>,
}

impl Resolver {
    fn new(look_up: fn(&str) -> io::Result<Vec<IpAddr>>) -> Resolver {
        Resolver { look_up, hosts: Mutex::new(LruCache::new(MAX_HOSTS)) }
    }

    async fn resolve(&self, address: &str) -> Result<Vec<SocketAddr>, NetError> {
        if let Ok(literal) = address.parse() {
            return Ok(vec![literal]);
        }
        let parts = address.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse::<u16>().ok()?)));
        let (name, port) = parts.ok_or_else(|| NetError::lost(format!("{address} is not HOST:PORT")))?;
        let mut host = self.begin_lookup(name);
        let give_up_at = {
            let host = host.borrow();
            host.running_since.filter(|_| !host.addresses.is_empty()).map(|since| since + REFRESH_WAIT)
        };
        let finished = async { drop(host.wait_for(|host| host.running_since.is_none()).await) };
        match give_up_at {
            Some(time) => drop(tokio::time::timeout_at(time.into(), finished).await),
            None => finished.await,
        }
        let host = host.borrow();
        if host.addresses.is_empty() {
            return Err(NetError::lost(describe_failure(name, host.error.as_deref().unwrap_or("it has no address"))));
        }
        Ok(host.addresses.iter().map(|&ip| SocketAddr::new(ip, port)).collect())
    }

    /// Starts a lookup, unless one is running or has just finished.
    fn begin_lookup(&self, name: &str) -> watch::Receiver<Host> {
        let mut hosts = self.hosts.lock().unwrap_or_else(PoisonError::into_inner);
        let sender = hosts.get_or_insert(name.to_owned(), watch::Sender::default).clone();
        let host = sender.subscribe();
        if host.borrow().running_since.is_some()
            || host.borrow().finished.is_some_and(|time| time.elapsed() < FRESH_FOR)
        {
            return host;
        }
        sender.send_modify(|host| host.running_since = Some(Instant::now()));
        let look_up = self.look_up;
        let own_name = name.to_owned();
        let own_sender = sender.clone();
        // Tokio's blocking pool does not do here, because a runtime waits for that pool before the program can end.
        let spawned = std::thread::Builder::new().name("dns".into()).spawn(move || {
            let outcome = look_up(&own_name);
            own_sender.send_modify(|host| host.finish_lookup(&own_name, outcome));
        });
        if let Err(error) = spawned {
            sender.send_modify(|host| host.finish_lookup(name, Err(error)));
        }
        host
    }
}

impl Host {
    /// Stores the outcome. A problem is logged when it begins, and not for each lookup.
    fn finish_lookup(&mut self, name: &str, outcome: io::Result<Vec<IpAddr>>) {
        let took = self.running_since.take().map_or(Duration::ZERO, |since| since.elapsed());
        if !std::mem::replace(&mut self.was_slow, took > SLOW_LOOKUP) && self.was_slow {
            tracing::warn!(
                "DNS took {:.1} s for {name}; check the name servers in /etc/resolv.conf",
                took.as_secs_f32()
            );
        }
        self.finished = Some(Instant::now());
        let error = outcome.as_ref().err().map(ToString::to_string);
        if let Some(cause) = error.as_deref().filter(|_| error != self.error) {
            tracing::warn!("{}", describe_failure(name, cause));
        }
        self.error = error;
        if let Ok(addresses) = outcome {
            self.addresses = addresses.into_iter().take(MAX_ADDRESSES).collect();
        }
    }
}

fn describe_failure(name: &str, cause: &str) -> String {
    format!("DNS cannot resolve {name}: {cause}")
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_slow_lookup_outlives_its_caller_and_its_result_serves_while_the_next_one_hangs() {
        static NAME_SERVER: Mutex<()> = Mutex::new(());
        static LOOKUPS: AtomicU8 = AtomicU8::new(0);
        let resolver = Resolver::new(|_| {
            drop(NAME_SERVER.lock());
            Ok(vec![[10, 0, 0, LOOKUPS.fetch_add(1, SeqCst) + 1].into()])
        });
        let resolved = async |address| resolver.resolve(address).await.unwrap()[0].to_string();
        let silence = || {
            let (end, ended) = std::sync::mpsc::channel::<()>();
            let (begin, began) = std::sync::mpsc::channel();
            std::thread::spawn(move || drop((NAME_SERVER.lock(), begin.send(()), ended.recv())));
            began.recv().map(|()| end).unwrap()
        };

        let silent = silence();
        assert!((0..3).all(|_| resolver.resolve("host:1").now_or_never().is_none()));
        drop(silent);
        assert_eq!(resolved("host:2").await, "10.0.0.1:2");

        let silent = silence();
        tokio::time::sleep(FRESH_FOR).await;
        assert_eq!(resolved("host:2").await, "10.0.0.1:2");
        drop(silent);
        while resolved("host:2").await == "10.0.0.1:2" {
            tokio::task::yield_now().await;
        }
    }

    #[tokio::test]
    async fn a_failure_names_dns_and_an_ip_address_needs_no_lookup() {
        let resolver = Resolver::new(|_| Err(io::Error::other("no such name")));
        let error = resolver.resolve("host:1").await.unwrap_err().to_string();
        assert!(error.contains("DNS cannot resolve host: no such name"), "{error}");
        assert_eq!(resolver.resolve("[::1]:7").await.unwrap(), ["[::1]:7".parse::<SocketAddr>().unwrap()]);
    }
}
