//! Accepting Kafka's TCP connections. A Kafka client knows nodes and not shards, so connections are given to the shards
//! in turn, and no single thread carries them all.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::spawn_local;

use super::connection;
use super::memory::MemoryPools;
use crate::broker::{Broker, NodeShared};

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// A connection on its way to the shard that will serve it.
struct Accepted {
    stream: std::net::TcpStream,
    client: SocketAddr,
    /// Counts the connection against `max.connections`, and so also limits the queues.
    permit: OwnedSemaphorePermit,
}

/// Owns the node's Kafka port, and the sending end of each shard's [`ConnectionQueue`].
pub(crate) struct Acceptor {
    listener: std::net::TcpListener,
    shards: Vec<mpsc::UnboundedSender<Accepted>>,
}

/// The connections that one shard has been given and has not started to serve.
pub(crate) struct ConnectionQueue(mpsc::UnboundedReceiver<Accepted>);

impl Acceptor {
    pub fn new(listener: std::net::TcpListener, shards: usize) -> (Acceptor, Vec<ConnectionQueue>) {
        let (shards, queues): (_, Vec<_>) = (0..shards).map(|_| mpsc::unbounded_channel()).unzip();
        (Acceptor { listener, shards }, queues.into_iter().map(ConnectionQueue).collect())
    }

    /// Starts accepting, in a task on the calling thread.
    pub fn start(self, shared: Arc<NodeShared>, max_connections: usize) -> std::io::Result<()> {
        let listener = TcpListener::from_std(self.listener)?;
        let permits = Arc::new(Semaphore::new(max_connections));
        let mut last_warning = None::<Instant>;
        spawn_local(async move {
            for shard in self.shards.iter().cycle() {
                let accepted = listener.accept().await.and_then(|(stream, client)| Ok((stream.into_std()?, client)));
                let problem = match (accepted, permits.clone().try_acquire_owned()) {
                    (Ok((stream, client)), Ok(permit)) => {
                        let _ = shard.send(Accepted { stream, client, permit });
                        continue;
                    }
                    (Ok(_), Err(_)) => {
                        shared.metrics.refused_connections.inc();
                        format!("{max_connections} are open; raise max.connections, or the limit on open files")
                    }
                    (Err(error), _) => {
                        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                        error.to_string()
                    }
                };
                if last_warning.is_none_or(|last| last.elapsed() > WARNING_INTERVAL) {
                    last_warning = Some(Instant::now());
                    tracing::warn!("Kafka connections are being refused: {problem}");
                }
            }
        });
        Ok(())
    }
}

impl ConnectionQueue {
    /// Runs for the life of the shard. The shard's connections share its part of `kafka.memory.bytes`.
    pub async fn run(mut self, broker: Rc<Broker>) {
        let memory = MemoryPools::new(broker.shared.config.node.kafka_memory_bytes / broker.shard_count());
        while let Some(Accepted { stream, client, permit }) = self.0.recv().await {
            let serving = connection::serve(broker.clone(), memory.clone(), stream, client);
            spawn_local(async move {
                if let Err(error) = serving.await {
                    tracing::debug!(%client, "the Kafka connection from {client} ended: {error}");
                }
                drop(permit);
            });
        }
    }
}
