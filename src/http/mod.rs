//! The HTTP server for health checks, metrics and the dashboard. It has a thread of its own, so that it responds while
//! the shards recover.
//!
//! No route changes anything. `/health` and the two `/ready` routes are open to everyone, and the other routes need `Describe` on the
//! cluster.

mod event_lines;
mod filter;
mod group_rows;
mod known_groups;
mod metrics;
mod overview;
mod routes;
mod transaction_rows;

use std::convert::Infallible;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use self::routes::{ConnectionHandler, ServerState};
use crate::access::LOGIN_TIMEOUT;
use crate::broker::Monitor;

pub const MAX_CONNECTIONS: usize = 128;
const MAX_CONNECTIONS_PER_ADDRESS: usize = 32;
const MAX_HEAD_BYTES: usize = 16 << 10;
/// How long a request's headers may take to arrive, and how long a connection's last response may take to leave.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Every connection is closed after this long, even an active one, so that no client keeps a connection slot forever.
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(300);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// A connection that is being served, which counts against the connection limits.
struct OpenConnection {
    address: IpAddr,
    task: JoinHandle<()>,
}

/// Starts the HTTP thread, which runs until the process ends.
pub fn spawn(listener: std::net::TcpListener, monitor: Monitor) -> std::io::Result<()> {
    let serving = move || {
        let Err(error) = crate::block_on(accept(listener, monitor));
        crate::fatal(format_args!("cannot serve HTTP: {error}"))
    };
    std::thread::Builder::new().name("http".into()).spawn(serving).map(drop)
}

async fn accept(listener: std::net::TcpListener, monitor: Monitor) -> anyhow::Result<Infallible> {
    let listener = TcpListener::from_std(listener)?;
    let server = Rc::new(ServerState::new(monitor));
    let mut open = Vec::<OpenConnection>::new();
    loop {
        let Ok((stream, client)) = listener.accept().await else {
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        open.retain(|connection| !connection.task.is_finished());
        let server = server.clone();
        let address = client.ip();
        let count = |address| open.iter().filter(|connection| connection.address == address).count();
        let refused = &server.monitor.shared.metrics.refused_connections;
        if count(address) >= MAX_CONNECTIONS_PER_ADDRESS {
            refused.inc();
            continue;
        }
        // Idle connections must not keep a health check out. So at the limit, the address with the most connections
        // loses its oldest one.
        if open.len() >= MAX_CONNECTIONS
            && let Some(evicted) = (0..open.len()).rev().max_by_key(|&index| count(open[index].address))
        {
            refused.inc();
            open.remove(evicted).task.abort();
        }
        let serving = async move {
            if let Err(error) = serve_connection(&server, stream, address).await {
                tracing::debug!(client = %client, "the HTTP connection from {client} ended: {error}");
            }
        };
        open.push(OpenConnection { address, task: tokio::task::spawn_local(serving) });
    }
}

/// Admits a client, does the TLS handshake if the node uses TLS, and serves requests until the connection ends.
async fn serve_connection(server: &Rc<ServerState>, stream: TcpStream, address: IpAddr) -> anyhow::Result<()> {
    let shared = &server.monitor.shared;
    let permit = shared.authorizer.admit(address).map_err(anyhow::Error::msg)?;
    permit.mark_authenticated();
    stream.set_nodelay(true)?;
    if !shared.config.node.uses_tls() {
        return serve_requests(ConnectionHandler::new(server.clone(), shared.http_listener.anonymous(address)), stream)
            .await;
    }
    let deadline = Instant::now() + LOGIN_TIMEOUT;
    let refused = &shared.metrics.refused_connections;
    let mut first_byte = [0];
    timeout_at(deadline, stream.peek(&mut first_byte)).await.inspect_err(|_| refused.inc())??;
    // An HTTP method starts with a capital letter, and a TLS record does not.
    if first_byte[0].is_ascii_uppercase() {
        refused.inc();
        let service = service_fn(|_| async { Ok::<_, Infallible>(routes::use_https()) });
        let serving = http_builder().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        return Ok(timeout(REQUEST_TIMEOUT, serving).await??);
    }
    let (stream, principal) =
        shared.http_listener.accept_tls(stream, address, deadline).await.inspect_err(|_| refused.inc())?;
    serve_requests(ConnectionHandler::new(server.clone(), principal), stream).await
}

fn http_builder() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    builder
}

async fn serve_requests(handler: ConnectionHandler, stream: impl AsyncRead + AsyncWrite + Unpin) -> anyhow::Result<()> {
    let handler = &handler;
    let service = service_fn(|request| async move { Ok::<_, Infallible>(handler.handle(request).await) });
    let mut connection = std::pin::pin!(http_builder().serve_connection(TokioIo::new(stream), service));
    if let Ok(result) = timeout(MAX_CONNECTION_AGE, connection.as_mut()).await {
        return Ok(result?);
    }
    connection.as_mut().graceful_shutdown();
    Ok(timeout(REQUEST_TIMEOUT, connection).await??)
}
