//! Kafka's protocol on TCP, translated to the node's own requests.
//!
//! Requests are decoded here, because no length from a socket may be trusted. Responses are encoded by
//! `kafka-protocol`, but for a fetch's, whose batches are not to be copied.

mod acls;
mod answer;
mod cluster;
mod configs;
mod connection;
mod decode;
mod fetch;
mod fetch_response;
mod group_offsets;
mod groups;
mod login;
mod memory;
mod metadata;
mod moves;
mod offsets;
mod produce;
mod requests;
mod rights;
mod terms;
mod topics;
mod users;

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
pub use decode::DecodeError;
pub(crate) use memory::Memory;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::node::Clients;

const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const WARN_EVERY: Duration = Duration::from_secs(60);

/// Decodes one request, given without its length, and drops it. For tests and fuzzing.
pub fn check_request(frame: &[u8]) -> Result<(), DecodeError> {
    requests::decode(BytesMut::from(frame)).map(drop)
}

/// Deals connections out to the shards in turn, so that no one thread carries them all.
pub(crate) async fn accept(listener: TcpListener, clients: std::rc::Rc<Clients>, max_connections: usize) {
    let (places, mut warned) = (Arc::new(Semaphore::new(max_connections)), None::<std::time::Instant>);
    for shard in (0..clients.shard_count()).cycle() {
        let accepted = listener.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer)));
        let problem = match (accepted, places.clone().try_acquire_owned()) {
            (Ok((stream, peer)), Ok(place)) => {
                clients.spawn_on(shard, async move |clients| {
                    if let Err(error) = connection::serve(clients, stream, peer).await {
                        tracing::debug!("the Kafka connection from {peer} ended: {error}");
                    }
                    drop(place);
                });
                continue;
            }
            (Ok(_), Err(_)) => {
                clients.commons.guard.refused_connections.add(1);
                format!("there are {max_connections}; raise max.connections, or the limit on open files")
            }
            (Err(error), _) => {
                tokio::time::sleep(ACCEPT_RETRY).await;
                error.to_string()
            }
        };
        if warned.is_none_or(|last| last.elapsed() > WARN_EVERY) {
            warned = Some(std::time::Instant::now());
            tracing::warn!("Kafka connections are being refused: {problem}");
        }
    }
}
