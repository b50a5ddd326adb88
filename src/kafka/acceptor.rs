//! Accepting TCP connections on all of a node's listeners, within the node's limits. A Kafka client knows nodes and not
//! shards, so connections are given to the shards in turn, and no single thread carries them all.

use std::cell::Cell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_local;

use super::listener::{Accepted, ConnectionQueue};
use crate::access::ConnectionLimiter;
use crate::broker::{Admission, ClientListener, NodeShared};

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// So that busy clients do not stop replication, this many connections over a limit may try to show that they come from
/// another node.
const SPARE_CONNECTIONS: usize = 64;
const SPARE_CONNECTIONS_PER_ADDRESS: usize = 8;

/// Owns the node's TCP ports for clients, and the sending end of each shard's [`ConnectionQueue`].
pub(crate) struct Acceptor {
    /// In the order of the node's listeners.
    sockets: Vec<std::net::TcpListener>,
    shards: Vec<mpsc::UnboundedSender<Accepted>>,
}

/// What the accepting tasks of all listeners share.
struct Admissions {
    shared: Arc<NodeShared>,
    shards: Vec<mpsc::UnboundedSender<Accepted>>,
    max_connections: usize,
    slots: Arc<Semaphore>,
    spare_slots: Arc<Semaphore>,
    spare_permits: Arc<ConnectionLimiter>,
    last_warning: Cell<Option<Instant>>,
}

impl Acceptor {
    pub fn new(sockets: Vec<std::net::TcpListener>, shards: usize) -> (Acceptor, Vec<ConnectionQueue>) {
        let (shards, queues): (_, Vec<_>) = (0..shards).map(|_| mpsc::unbounded_channel()).unzip();
        (Acceptor { sockets, shards }, queues.into_iter().map(ConnectionQueue).collect())
    }

    /// Starts accepting, in tasks on the calling thread.
    pub fn start(self, shared: Arc<NodeShared>, max_connections: usize) -> std::io::Result<()> {
        let admissions = Rc::new(Admissions {
            shared: shared.clone(),
            shards: self.shards,
            max_connections,
            slots: Arc::new(Semaphore::new(max_connections)),
            spare_slots: Arc::new(Semaphore::new(SPARE_CONNECTIONS)),
            spare_permits: ConnectionLimiter::new(SPARE_CONNECTIONS_PER_ADDRESS),
            last_warning: Cell::new(None),
        });
        for (socket, listener) in self.sockets.into_iter().zip(&shared.listeners) {
            spawn_local(admissions.clone().accept(TcpListener::from_std(socket)?, listener.clone()));
        }
        Ok(())
    }
}

impl Admissions {
    async fn accept(self: Rc<Self>, socket: TcpListener, listener: Arc<ClientListener>) {
        for shard in self.shards.iter().cycle() {
            match socket.accept().await.and_then(|(stream, client)| Ok((stream.into_std()?, client))) {
                Ok((stream, client)) => {
                    if let Some(admission) = self.admit(client, &listener) {
                        let _ = shard.send(Accepted { stream, client, listener: listener.clone(), admission });
                    }
                }
                Err(error) => {
                    self.warn(&error.to_string());
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }

    /// `None` if the connection has to be closed at once.
    fn admit(&self, client: SocketAddr, listener: &ClientListener) -> Option<Admission> {
        let Ok(slot) = self.slots.clone().try_acquire_owned() else {
            self.shared.metrics.refused_connections.inc();
            let problem =
                format!("{} are open; raise max.connections, or the limit on open files", self.max_connections);
            self.warn(&problem);
            return self.admit_as_spare(client, listener, problem);
        };
        let admission = match self.shared.authorizer.admit(client.ip()) {
            Ok(permit) => Admission { slot, permit, over_limit: None },
            Err(reason) => self.admit_as_spare(client, listener, reason)?,
        };
        if !listener.config.uses_tls && !listener.config.requires_login {
            admission.permit.mark_authenticated();
        }
        Some(admission)
    }

    /// Other nodes use only the main listener.
    fn admit_as_spare(&self, client: SocketAddr, listener: &ClientListener, reason: String) -> Option<Admission> {
        let slot = self.spare_slots.clone().try_acquire_owned().ok().filter(|_| listener.config.is_main)?;
        Some(Admission { slot, permit: self.spare_permits.admit(client.ip()).ok()?, over_limit: Some(reason) })
    }

    fn warn(&self, problem: &str) {
        if self.last_warning.get().is_none_or(|last| last.elapsed() > WARNING_INTERVAL) {
            self.last_warning.set(Some(Instant::now()));
            tracing::warn!("Kafka connections are being refused: {problem}");
        }
    }
}
