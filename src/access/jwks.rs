//! The public keys of an issuer of tokens, which the node reads from a file or a URL when it needs them.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_config::KeySource;
use anyhow::{Context, ensure};
use arc_swap::ArcSwapOption;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use tokio::sync::{Mutex, OwnedMutexGuard};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const MAX_JWKS_BYTES: u64 = 1 << 20;
/// Less than the time that a client has for its login.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(4);
/// Anybody can send a token with an unknown key, so the keys are read no more often than this.
const MIN_READ_INTERVAL: Duration = Duration::from_secs(1);
/// While the issuer is down, only one login in this time waits for it.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// The keys from one reading.
struct KeySet {
    keys: Vec<Jwk>,
    read_at: Instant,
}

/// Owns the issuer's keys that were last read. If they cannot be read again, the old ones stay in use.
pub(super) struct IssuerKeys {
    source: KeySource,
    max_age: Duration,
    current: Arc<ArcSwapOption<KeySet>>,
    /// The earliest time for the next reading. The lock is held during a reading.
    next_read: Arc<Mutex<Instant>>,
}

impl IssuerKeys {
    pub fn new(source: KeySource, max_age: Duration) -> IssuerKeys {
        IssuerKeys { source, max_age, current: Arc::default(), next_read: Arc::new(Mutex::new(Instant::now())) }
    }

    /// Reads the keys if they have never been read.
    pub async fn load(&self) -> Result<(), &'static str> {
        if self.current.load().is_none() {
            self.read_again(self.next_read.clone().lock_owned().await).await;
        }
        self.current.load().as_ref().map(drop).ok_or("the node cannot read the issuer's keys; its log says why")
    }

    /// The keys with this id, or all keys for a token that names none. The error says why there is none.
    pub async fn find(&self, id: Option<&str>) -> Result<Vec<Jwk>, &'static str> {
        let matching = || -> Vec<Jwk> {
            let set = self.current.load_full();
            let keys = set.iter().flat_map(|set| &set.keys);
            keys.filter(|key| id.is_none() || key.common.key_id.as_deref() == id).cloned().collect()
        };
        let is_old = self.current.load().as_ref().is_some_and(|set| set.read_at.elapsed() >= self.max_age);
        if matching().is_empty() {
            self.read_again(self.next_read.clone().lock_owned().await).await;
        } else if is_old && let Ok(next_read) = self.next_read.clone().try_lock_owned() {
            self.read_again(next_read).await;
        }
        Some(matching()).filter(|keys| !keys.is_empty()).ok_or("the issuer has no key with the token's kid")
    }

    /// The reading goes on if the caller is cancelled.
    async fn read_again(&self, mut next_read: OwnedMutexGuard<Instant>) {
        if Instant::now() < *next_read {
            return;
        }
        let (source, current) = (self.source.clone(), self.current.clone());
        let reading = tokio::task::spawn_blocking(move || match read_keys(&source) {
            Ok(keys) => {
                current.store(Some(Arc::new(KeySet { keys, read_at: Instant::now() })));
                *next_read = Instant::now() + MIN_READ_INTERVAL;
            }
            Err(error) => {
                tracing::warn!("cannot read the keys at sasl.oauthbearer.jwks.endpoint.url: {error:#}");
                *next_read = Instant::now() + RETRY_INTERVAL;
            }
        });
        let _ = reading.await;
    }
}

/// Leaves out the keys that are not public keys for signatures, and those of unknown kinds.
fn read_keys(source: &KeySource) -> anyhow::Result<Vec<Jwk>> {
    #[derive(serde::Deserialize)]
    struct Jwks {
        keys: Vec<serde_json::Value>,
    }
    let reader: Box<dyn Read> = match source {
        KeySource::File(path) => Box::new(std::fs::File::open(path).with_context(|| format!("cannot open {path:?}"))?),
        KeySource::Url(url) => Box::new(download(url)?),
    };
    let text = std::io::read_to_string(reader.take(MAX_JWKS_BYTES + 1))?;
    ensure!(text.len() as u64 <= MAX_JWKS_BYTES, "the keys are longer than {MAX_JWKS_BYTES} bytes");
    let jwks: Jwks = serde_json::from_str(text.trim_start_matches('\u{feff}')).context("this is not a JWKS")?;
    let is_usable = |key: &Jwk| {
        key.common.public_key_use.as_ref().is_none_or(|usage| *usage == PublicKeyUse::Signature)
            && !matches!(key.algorithm, AlgorithmParameters::OctetKey(_))
    };
    Ok(jwks.keys.into_iter().filter_map(|key| serde_json::from_value(key).ok()).filter(is_usable).collect())
}

/// Trusts the machine's CAs, or those in `SSL_CERT_FILE`. A redirect never leads from https to http.
fn download(url: &str) -> anyhow::Result<impl Read + use<>> {
    let authorities = rustls_native_certs::load_native_certs().certs;
    let authorities = authorities.iter().map(|der| Certificate::from_der(der).to_owned());
    let provider = Arc::new(tokio_rustls::rustls::crypto::aws_lc_rs::default_provider());
    let tls =
        TlsConfig::builder().root_certs(RootCerts::from(authorities)).unversioned_rustls_crypto_provider(provider);
    let config = ureq::Agent::config_builder().tls_config(tls.build()).timeout_global(Some(DOWNLOAD_TIMEOUT));
    let agent = config.https_only(url.starts_with("https:")).build().new_agent();
    Ok(agent.get(url).call()?.into_body().into_reader())
}
