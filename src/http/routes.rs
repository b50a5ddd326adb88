//! The HTTP routes: the response for each path, and which clients may request it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use abreast_net::{ErrorCode, Refusal};
use base64::Engine;
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde_json::{Value, json};

use super::known_groups::KnownGroups;
use super::{metrics, overview};
use crate::access::Principal;
use crate::access::grant::ClusterGrant;
use crate::broker::Monitor;

pub(super) type Response = hyper::Response<Full<Bytes>>;

const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
/// If a name from the cluster is ever treated as markup, this policy stops it from running a script or loading
/// anything.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                               img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const HOW_TO_LOG_IN: &str = "Log in as a user who may describe the cluster. An administrator makes one with:\n  \
                             abreast users set NAME --generate\n  \
                             abreast acls add --user NAME --operation describe --cluster";
/// The dashboard's files: path, content type and content.
const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/dashboard/style.css", "text/css; charset=utf-8", include_str!("dashboard/style.css")),
    ("/dashboard/main.js", SCRIPT, include_str!("dashboard/main.js")),
    ("/dashboard/grid.js", SCRIPT, include_str!("dashboard/grid.js")),
    ("/dashboard/groups.js", SCRIPT, include_str!("dashboard/groups.js")),
    ("/dashboard/transactions.js", SCRIPT, include_str!("dashboard/transactions.js")),
    ("/dashboard/mirror.js", SCRIPT, include_str!("dashboard/mirror.js")),
    ("/dashboard/status.js", SCRIPT, include_str!("dashboard/status.js")),
    ("/dashboard/plots.js", SCRIPT, include_str!("dashboard/plots.js")),
    ("/dashboard/page.js", SCRIPT, include_str!("dashboard/page.js")),
];

/// What all HTTP connections share.
pub(super) struct ServerState {
    pub monitor: Monitor,
    known_groups: KnownGroups,
    /// Held while statistics are collected from the shards, so that more viewers make pages slower and do not add load.
    stats_lock: tokio::sync::Mutex<()>,
}

impl ServerState {
    pub fn new(monitor: Monitor) -> ServerState {
        ServerState { monitor, known_groups: KnownGroups::default(), stats_lock: tokio::sync::Mutex::default() }
    }

    fn state(&self) -> &'static str {
        let shared = &self.monitor.shared;
        match () {
            () if shared.is_stopping.load(Relaxed) => "stopping",
            () if !shared.recovery.is_done() => "recovering",
            () if self.monitor.is_ready() => "serving",
            () => "joining",
        }
    }

    /// The body of `/health` and `/ready`.
    fn health(&self) -> Value {
        let recovery = &self.monitor.shared.recovery;
        json!({
            "node": self.monitor.node_id(),
            "state": self.state(),
            "controller": self.monitor.active_controller(),
            "recovery": {"logs": recovery.logs_found.load(Relaxed), "recovered": recovery.logs_recovered.load(Relaxed)},
        })
    }

    /// `/ready/replicas`: whether the node again holds its share of every partition and of the quorum, so that the next
    /// node may be restarted. Without a controller, the node cannot know that.
    fn replica_readiness(&self) -> Response {
        let monitor = &self.monitor;
        let me = monitor.node_id();
        let image = monitor.image();
        let held = || image.all_partitions().filter(|(_, state)| state.original_replicas().contains(&me));
        let total = held().count();
        let in_sync = held().filter(|(_, state)| state.isr.contains(&me)).count();
        let is_known = self.state() == "serving" && monitor.active_controller().is_some();
        let mut body = self.health();
        body["replicas"] = if is_known { json!({"total": total, "in_sync": in_sync}) } else { Value::Null };
        respond_to_probe(is_known && in_sync == total && monitor.is_voting_if_voter() && !monitor.is_disk_full(), body)
    }
}

fn respond_to_probe(is_ok: bool, body: Value) -> Response {
    respond(if is_ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, JSON, format!("{body}\n"))
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// The response to plain HTTP on a port that uses TLS.
pub(super) fn use_https() -> Response {
    respond(StatusCode::BAD_REQUEST, TEXT, "This port takes TLS. Use https://, with the cluster's ca.pem.\n")
}

fn with_header(mut response: Response, name: header::HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

fn refusal_response(refusal: &Refusal, is_authenticated: bool) -> Response {
    let text = |status| respond(status, TEXT, format!("{refusal}\n\n{HOW_TO_LOG_IN}\n"));
    match refusal.code() {
        ErrorCode::NotController => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{refusal}\n")),
        ErrorCode::ClusterAuthorizationFailed if is_authenticated => text(StatusCode::FORBIDDEN),
        _ => with_header(
            text(StatusCode::UNAUTHORIZED),
            header::WWW_AUTHENTICATE,
            "Basic realm=\"Abreast\", charset=\"UTF-8\"",
        ),
    }
}

fn user_and_password(authorization: &HeaderValue) -> Option<(String, String)> {
    let (scheme, encoded) = authorization.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(base64::engine::general_purpose::STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = decoded.split_once(':').filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some((user.into(), password.into()))
}

/// Handles the requests of one connection, and remembers who the client is.
pub(super) struct ConnectionHandler {
    server: Rc<ServerState>,
    /// Who the client is without an `Authorization` header: the name in its certificate, or anonymous.
    handshake_principal: Principal,
    /// The last `Authorization` header that was accepted. It is remembered because checking a password is slow.
    cached_login: RefCell<Option<(HeaderValue, Principal)>>,
}

impl ConnectionHandler {
    pub fn new(server: Rc<ServerState>, handshake_principal: Principal) -> ConnectionHandler {
        ConnectionHandler { server, handshake_principal, cached_login: RefCell::default() }
    }

    async fn principal(&self, request: &Request<Incoming>) -> Result<Principal, Refusal> {
        let monitor = &self.server.monitor;
        let authorization =
            request.headers().get(header::AUTHORIZATION).filter(|_| monitor.shared.config.node.authentication);
        let Some(authorization) = authorization else { return Ok(self.handshake_principal.clone()) };
        // One wrong header clears the remembered header, so the timing of this comparison does not help a client to
        // guess it.
        if let Some((cached, principal)) = self.cached_login.take().filter(|(cached, _)| cached == authorization) {
            self.cached_login.replace(Some((cached, principal.clone())));
            return Ok(principal);
        }
        let unreadable = || Refusal::new(ErrorCode::SaslAuthenticationFailed, "only Basic authentication is supported");
        let (user, password) = user_and_password(authorization).ok_or_else(unreadable)?;
        let principal =
            monitor.shared.logins.with_password(&monitor.image(), &self.handshake_principal, &user, &password).await?;
        self.cached_login.replace(Some((authorization.clone(), principal.clone())));
        Ok(principal)
    }

    fn authorize(&self, principal: &Principal) -> Result<ClusterGrant, Refusal> {
        self.server.monitor.shared.authorizer.authorize_cluster(&self.server.monitor.image(), principal)
    }

    pub async fn handle(&self, request: Request<Incoming>) -> Response {
        let server = &self.server;
        let path = request.uri().path();
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return with_header(
                respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "Only GET and HEAD are served.\n"),
                header::ALLOW,
                "GET, HEAD",
            );
        }
        match path {
            "/health" => return respond_to_probe(true, server.health()),
            "/ready" => return respond_to_probe(server.state() == "serving", server.health()),
            "/ready/replicas" => return server.replica_readiness(),
            _ => {}
        }
        let principal = self.principal(&request).await;
        let is_authenticated = principal.as_ref().is_ok_and(|principal| !principal.is_anonymous());
        let grant = match principal.and_then(|principal| self.authorize(&principal)) {
            Ok(grant) => grant,
            Err(refusal) => return refusal_response(&refusal, is_authenticated),
        };
        if let Some(&(_, content_type, text)) = FILES.iter().find(|(file_path, ..)| *file_path == path) {
            return respond(StatusCode::OK, content_type, text);
        }
        let _lock = server.stats_lock.lock().await;
        match path {
            "/metrics" => respond(
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                metrics::render(&server.monitor, grant, &server.known_groups).await,
            ),
            "/dashboard/overview" => respond(
                StatusCode::OK,
                JSON,
                overview::render(
                    &server.monitor,
                    grant,
                    &server.known_groups,
                    request.uri().query().unwrap_or_default(),
                )
                .await,
            ),
            _ => respond(
                StatusCode::NOT_FOUND,
                TEXT,
                "The paths are /, /health, /ready, /ready/replicas and /metrics.\n",
            ),
        }
    }
}
