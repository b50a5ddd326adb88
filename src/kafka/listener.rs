//! Accepting Kafka's TCP connections. A Kafka client knows nodes and not shards, so connections are given to the shards
//! in turn, and no single thread carries them all.
//!
//! The native protocol's TCP transport shares the port. A connection's first byte shows which protocol it speaks.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_net::tcp::MAGIC;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::connection::{self, ConnectionError};
use super::memory::MemoryPools;
use crate::access::ConnectionLimiter;
use crate::broker::{Admission, Broker, NodeShared, TcpArrival};

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// A connection that sends nothing for this long is taken to be Kafka's. A native connection sends its preamble at once.
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(1);
/// So that busy clients do not stop replication, this many connections over a limit may try to show that they come from
/// another node.
const SPARE_CONNECTIONS: usize = 64;
const SPARE_CONNECTIONS_PER_ADDRESS: usize = 8;

/// A connection on its way to the shard that will serve it.
struct Accepted {
    stream: std::net::TcpStream,
    client: SocketAddr,
    /// It also limits the queues.
    admission: Admission,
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
        let [slots, spare_slots] = [max_connections, SPARE_CONNECTIONS].map(|count| Arc::new(Semaphore::new(count)));
        let spare_permits = ConnectionLimiter::new(SPARE_CONNECTIONS_PER_ADDRESS);
        let admit_as_spare = move |client: SocketAddr, reason: String| {
            let slot = spare_slots.clone().try_acquire_owned().ok()?;
            Some(Admission { slot, permit: spare_permits.admit(client.ip()).ok()?, over_limit: Some(reason) })
        };
        let mut last_warning = None::<Instant>;
        spawn_local(async move {
            for shard in self.shards.iter().cycle() {
                let accepted = listener.accept().await.and_then(|(stream, client)| Ok((stream.into_std()?, client)));
                let pass_on = |stream, client, admission: Option<Admission>| {
                    admission.map(|admission| drop(shard.send(Accepted { stream, client, admission })))
                };
                let problem = match (accepted, slots.clone().try_acquire_owned()) {
                    (Ok((stream, client)), Ok(slot)) => {
                        let admission = match shared.authorizer.admit(client.ip()) {
                            Ok(permit) => Some(Admission { slot, permit, over_limit: None }),
                            Err(reason) => admit_as_spare(client, reason),
                        };
                        if !shared.config.node.uses_tls() {
                            // Without TLS, nobody has to log in.
                            admission.iter().for_each(|admission| admission.permit.mark_authenticated());
                        }
                        pass_on(stream, client, admission);
                        continue;
                    }
                    (Ok((stream, client)), Err(_)) => {
                        shared.metrics.refused_connections.inc();
                        let problem =
                            format!("{max_connections} are open; raise max.connections, or the limit on open files");
                        pass_on(stream, client, admit_as_spare(client, problem.clone()));
                        problem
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
    pub async fn run(mut self, broker: Rc<Broker>, serve_native: fn(Rc<Broker>, TcpArrival)) {
        let memory = MemoryPools::new(broker.shared.config.node.kafka_memory_for_one_of(broker.shard_count()));
        while let Some(accepted) = self.0.recv().await {
            let client = accepted.client;
            let serving = serve(broker.clone(), memory.clone(), accepted, serve_native);
            spawn_local(async move {
                if let Err(error) = serving.await {
                    tracing::debug!(%client, "the Kafka connection from {client} ended: {error}");
                }
            });
        }
    }
}

async fn serve(
    broker: Rc<Broker>,
    memory: MemoryPools,
    Accepted { stream, client, admission }: Accepted,
    serve_native: fn(Rc<Broker>, TcpArrival),
) -> Result<(), ConnectionError> {
    let stream = TcpStream::from_std(stream)?;
    let mut first_byte = [0];
    let _ = timeout(FIRST_BYTE_TIMEOUT, stream.peek(&mut first_byte)).await;
    if first_byte[0] == MAGIC[0] {
        serve_native(broker, TcpArrival { stream, client, admission });
        return Ok(());
    }
    match admission {
        Admission { over_limit: Some(reason), .. } => Err(ConnectionError::Refused(reason)),
        Admission { permit, slot: _slot, .. } => connection::serve(broker, memory, stream, client, permit).await,
    }
}
