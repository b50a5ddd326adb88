//! What each path answers, and to whom.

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
use serde_json::json;

use super::{metrics, overview};
use crate::access::Principal;
use crate::access::grant::ClusterGrant;
use crate::broker::Monitor;

pub(super) type Response = hyper::Response<Full<Bytes>>;

const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Should a name ever be taken for markup, it can neither run a script nor load anything.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const FILES: [(&str, &str, &str); 6] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/dashboard/style.css", "text/css; charset=utf-8", include_str!("dashboard/style.css")),
    ("/dashboard/main.js", SCRIPT, include_str!("dashboard/main.js")),
    ("/dashboard/grid.js", SCRIPT, include_str!("dashboard/grid.js")),
    ("/dashboard/plots.js", SCRIPT, include_str!("dashboard/plots.js")),
    ("/dashboard/page.js", SCRIPT, include_str!("dashboard/page.js")),
];

pub(super) struct Site {
    pub node: Monitor,
    /// Held while shards are asked, so that more viewers make for slower pages and not for more load.
    surveying: tokio::sync::Mutex<()>,
}

impl Site {
    pub fn new(node: Monitor) -> Site {
        Site { node, surveying: tokio::sync::Mutex::default() }
    }

    fn state(&self) -> &'static str {
        let shared = &self.node.shared;
        match () {
            () if shared.is_stopping.load(Relaxed) => "stopping",
            () if !shared.recovery.is_done() => "recovering",
            () if self.node.is_ready() => "serving",
            () => "joining",
        }
    }

    fn health(&self, status: StatusCode) -> Response {
        let recovery = &self.node.shared.recovery;
        let body = json!({
            "node": self.node.node_id(),
            "state": self.state(),
            "controller": self.node.active_controller(),
            "recovery": {"logs": recovery.logs_found.load(Relaxed), "recovered": recovery.logs_recovered.load(Relaxed)},
        });
        respond(status, JSON, format!("{body}\n"))
    }
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

pub(super) fn use_https() -> Response {
    respond(StatusCode::BAD_REQUEST, TEXT, "This port takes TLS. Use https://, with the cluster's ca.pem.\n")
}

fn with(mut response: Response, name: header::HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

fn refuse(refusal: &Refusal, is_authenticated: bool) -> Response {
    let text = |status| respond(status, TEXT, format!("{refusal}\n"));
    match refusal.code() {
        ErrorCode::NotController => text(StatusCode::SERVICE_UNAVAILABLE),
        ErrorCode::ClusterAuthorizationFailed if is_authenticated => text(StatusCode::FORBIDDEN),
        _ => {
            with(text(StatusCode::UNAUTHORIZED), header::WWW_AUTHENTICATE, "Basic realm=\"Abreast\", charset=\"UTF-8\"")
        }
    }
}

fn user_and_password(given: &HeaderValue) -> Option<(String, String)> {
    let (scheme, encoded) = given.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(base64::engine::general_purpose::STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = decoded.split_once(':').filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some((user.into(), password.into()))
}

/// One connection.
pub(super) struct Client {
    site: Rc<Site>,
    by_handshake: Principal,
    /// The last header that was right, since checking a password takes long.
    logged_in: RefCell<Option<(HeaderValue, Principal)>>,
}

impl Client {
    pub fn new(site: Rc<Site>, by_handshake: Principal) -> Client {
        Client { site, by_handshake, logged_in: RefCell::default() }
    }

    async fn principal(&self, request: &Request<Incoming>) -> Result<Principal, Refusal> {
        let node = &self.site.node;
        let given = request.headers().get(header::AUTHORIZATION).filter(|_| node.shared.config.node.authentication);
        let Some(given) = given else { return Ok(self.by_handshake.clone()) };
        // After one wrong try nothing is remembered, so the comparison's timing is of no use.
        if let Some((known, principal)) = self.logged_in.take().filter(|(known, _)| known == given) {
            self.logged_in.replace(Some((known, principal.clone())));
            return Ok(principal);
        }
        let unreadable = || Refusal::new(ErrorCode::SaslAuthenticationFailed, "only Basic authentication is taken");
        let (user, password) = user_and_password(given).ok_or_else(unreadable)?;
        let principal =
            node.shared.authorizer.log_in(&node.image(), self.by_handshake.address, &user, &password).await?;
        self.logged_in.replace(Some((given.clone(), principal.clone())));
        Ok(principal)
    }

    fn authorize(&self, principal: &Principal) -> Result<ClusterGrant, Refusal> {
        self.site.node.shared.authorizer.authorize_cluster(&self.site.node.image(), principal)
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Response {
        let (site, path) = (&self.site, request.uri().path());
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return with(
                respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "Only GET and HEAD are served.\n"),
                header::ALLOW,
                "GET, HEAD",
            );
        }
        match path {
            "/ready" if site.state() != "serving" => return site.health(StatusCode::SERVICE_UNAVAILABLE),
            "/health" | "/ready" => return site.health(StatusCode::OK),
            _ => {}
        }
        let principal = self.principal(&request).await;
        let is_authenticated = principal.as_ref().is_ok_and(|principal| !principal.is_anonymous());
        let grant = match principal.and_then(|principal| self.authorize(&principal)) {
            Ok(grant) => grant,
            Err(refusal) => return refuse(&refusal, is_authenticated),
        };
        if let Some(&(_, kind, text)) = FILES.iter().find(|(known, ..)| *known == path) {
            return respond(StatusCode::OK, kind, text);
        }
        let _turn = site.surveying.lock().await;
        match path {
            "/metrics" => respond(
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                metrics::render(&site.node, grant).await,
            ),
            "/dashboard/overview" => respond(
                StatusCode::OK,
                JSON,
                overview::render(&site.node, grant, request.uri().query().unwrap_or_default()).await,
            ),
            _ => respond(StatusCode::NOT_FOUND, TEXT, "There are /, /health, /ready and /metrics.\n"),
        }
    }
}
