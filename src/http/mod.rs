//! Health, metrics and the dashboard, on a thread of their own so that they answer while the shards recover.
//!
//! Nothing here changes anything. `/health` and `/ready` are open to all, and the rest takes `Describe` on the cluster.

mod metrics;
mod overview;
mod routes;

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

use self::routes::{Client, Site};
use crate::access::{LOGIN_TIMEOUT, Principal};
use crate::broker::Monitor;

pub const MAX_CONNECTIONS: usize = 128;
const MAX_CONNECTIONS_PER_ADDRESS: usize = 32;
const MAX_HEAD_BYTES: usize = 16 << 10;
/// For a request to arrive, and for the last response to leave.
const PATIENCE: Duration = Duration::from_secs(30);
/// However it behaves, a connection gives up its place after this long.
const LIFETIME: Duration = Duration::from_secs(300);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub fn spawn(listener: std::net::TcpListener, monitor: Monitor) -> std::io::Result<()> {
    let serving = move || {
        let Err(error) = crate::block_on(accept(listener, monitor));
        crate::fatal(format_args!("cannot serve HTTP: {error}"))
    };
    std::thread::Builder::new().name("http".into()).spawn(serving).map(drop)
}

async fn accept(listener: std::net::TcpListener, monitor: Monitor) -> anyhow::Result<Infallible> {
    let (listener, site) = (TcpListener::from_std(listener)?, Rc::new(Site::new(monitor)));
    let mut open = Vec::<(IpAddr, JoinHandle<()>)>::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        open.retain(|(_, task)| !task.is_finished());
        let (site, address) = (site.clone(), peer.ip());
        let count = |address| open.iter().filter(|(other, _)| *other == address).count();
        let refused = &site.node.shared.metrics.refused_connections;
        if count(address) >= MAX_CONNECTIONS_PER_ADDRESS {
            refused.inc();
            continue;
        }
        // Idle connections must not keep a health check out.
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest_of_greediest) = (0..open.len()).rev().max_by_key(|&at| count(open[at].0))
        {
            refused.inc();
            open.remove(oldest_of_greediest).1.abort();
        }
        let serving = async move {
            if let Err(error) = receive(&site, stream, address).await {
                tracing::debug!(client = %peer, "the HTTP connection from {peer} ended: {error}");
            }
        };
        open.push((address, tokio::task::spawn_local(serving)));
    }
}

async fn receive(site: &Rc<Site>, stream: TcpStream, address: IpAddr) -> anyhow::Result<()> {
    let shared = &site.node.shared;
    let permit = shared.authorizer.admit(address).map_err(anyhow::Error::msg)?;
    permit.mark_authenticated();
    stream.set_nodelay(true)?;
    if !shared.config.node.uses_tls() {
        return converse(Client::new(site.clone(), Principal::new(address, None)), stream).await;
    }
    let (deadline, refused) = (Instant::now() + LOGIN_TIMEOUT, &shared.metrics.refused_connections);
    let mut first = [0];
    timeout_at(deadline, stream.peek(&mut first)).await.inspect_err(|_| refused.inc())??;
    // A method begins with a capital, and a TLS record does not.
    if first[0].is_ascii_uppercase() {
        refused.inc();
        let service = service_fn(|_| async { Ok::<_, Infallible>(routes::use_https()) });
        return Ok(
            timeout(PATIENCE, server().keep_alive(false).serve_connection(TokioIo::new(stream), service)).await??
        );
    }
    let (stream, principal) = shared.accept_tls(stream, address, deadline).await?;
    converse(Client::new(site.clone(), principal), stream).await
}

fn server() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEAD_BYTES);
    builder
}

async fn converse(client: Client, stream: impl AsyncRead + AsyncWrite + Unpin) -> anyhow::Result<()> {
    let client = &client;
    let service = service_fn(|request| async move { Ok::<_, Infallible>(client.answer(request).await) });
    let mut connection = std::pin::pin!(server().serve_connection(TokioIo::new(stream), service));
    if let Ok(ended) = timeout(LIFETIME, connection.as_mut()).await {
        return Ok(ended?);
    }
    connection.as_mut().graceful_shutdown();
    Ok(timeout(PATIENCE, connection).await??)
}
