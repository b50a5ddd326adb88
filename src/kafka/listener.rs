//! Starting to serve the TCP connections that a shard has been given.
//!
//! The native protocol's TCP transport shares its ports with Kafka's protocol. A connection's first byte shows which of the
//! two it speaks.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::tcp::MAGIC;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::connection::{self, ConnectionError};
use super::memory::MemoryPools;
use crate::broker::{Admission, Broker, ClientListener, TcpArrival};

/// A connection that sends nothing for this long is taken to be Kafka's. A native connection sends its preamble at once.
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(1);

/// A connection on its way to the shard that will serve it.
pub(super) struct Accepted {
    pub stream: std::net::TcpStream,
    pub client: SocketAddr,
    pub listener: Arc<ClientListener>,
    /// It also limits the queues.
    pub admission: Admission,
}

/// The connections that one shard has been given and has not started to serve.
pub(crate) struct ConnectionQueue(pub(super) mpsc::UnboundedReceiver<Accepted>);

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
    Accepted { stream, client, listener, admission }: Accepted,
    serve_native: fn(Rc<Broker>, TcpArrival),
) -> Result<(), ConnectionError> {
    let stream = TcpStream::from_std(stream)?;
    let mut first_byte = [0];
    let _ = timeout(FIRST_BYTE_TIMEOUT, stream.peek(&mut first_byte)).await;
    if first_byte[0] == MAGIC[0] {
        serve_native(broker, TcpArrival { stream, client, listener, admission });
        return Ok(());
    }
    match admission {
        Admission { over_limit: Some(reason), .. } => Err(ConnectionError::Refused(reason)),
        Admission { permit, slot: _slot, .. } => {
            connection::serve(broker, memory, stream, client, listener, permit).await
        }
    }
}
