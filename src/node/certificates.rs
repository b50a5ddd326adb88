//! A node's certificate files. The node watches them, so that a renewal needs no restart.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::{CertificateSource, ClientAuth, Listener, NodeConfig, NodeSettings, Secret, StoreFormat};
use abreast_net::certificate::{CertificateId, CertificateSubject, revoked_certificates};
use abreast_net::issue::DAY;
use abreast_net::keystore;
use abreast_net::listener_tls::ListenerTls;
use abreast_net::tls::Credentials;
use anyhow::{Context, ensure};
use tokio_rustls::rustls::ServerConfig;

use super::OwnCertificate;
use crate::broker::NodeShared;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FILE_LEN: u64 = 1 << 20;
const MAX_REVOCATIONS_LEN: u64 = 16 << 20;
/// Without `ssl.crl.location`, the revocation lists are in this file, beside the CA's certificate.
pub const REVOCATIONS_FILE: &str = "crl.pem";
/// A certificate is due for renewal this long before it expires.
pub const EXPIRY_WARNING_PERIOD: Duration = Duration::from_secs(30 * DAY.as_secs());

/// Reads a PEM file, and fails if it is too long to be one.
pub fn read_pem(path: &Path) -> anyhow::Result<Vec<u8>> {
    read_up_to(path, MAX_FILE_LEN)
}

fn read_up_to(path: &Path, max_len: u64) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(max_len + 1).read_to_end(&mut bytes));
    let len = read.with_context(|| format!("cannot read {path:?}"))?;
    ensure!(len as u64 <= max_len, "{path:?} is longer than {max_len} bytes");
    Ok(bytes)
}

/// The contents of all of a node's certificates, keys and revocation lists.
#[derive(Clone, PartialEq, Eq)]
pub struct CertificateFiles {
    pub own: OwnCertificate,
    revocations: Vec<u8>,
    /// The files that the listeners' own settings name.
    of_listeners: BTreeMap<PathBuf, Vec<u8>>,
}

/// All that a node makes from its certificate files.
pub struct LoadedTls {
    pub credentials: Credentials,
    own: OwnCertificate,
    /// For each listener, and then for HTTP. `None` for one without TLS.
    listeners: Vec<Option<ServerConfig>>,
    revoked: HashSet<CertificateId>,
    /// When the first of the node's and the listeners' certificates expires.
    expires: SystemTime,
}

/// Fails if the first certificate in the file has expired.
fn expiry(pem: &[u8], path: &Path, remedy: &str) -> anyhow::Result<SystemTime> {
    let expires = CertificateSubject::in_pem(pem).with_context(|| format!("in {path:?}"))?.expires;
    ensure!(
        SystemTime::now() <= expires,
        "{path:?} expired at {}; {remedy}",
        humantime::format_rfc3339_seconds(expires)
    );
    Ok(expires)
}

fn read_revocations(node: &NodeSettings) -> anyhow::Result<Vec<u8>> {
    let default_list = Some(node.authority.with_file_name(REVOCATIONS_FILE)).filter(|path| path.exists());
    let revocations = node.revocations.clone().or(default_list).map(|path| read_up_to(&path, MAX_REVOCATIONS_LEN));
    Ok(revocations.transpose()?.unwrap_or_default())
}

/// The password of a store in PKCS #12. `None` if the store is in PEM.
fn pkcs12_password(format: Option<StoreFormat>, password: &Option<Secret>) -> Option<&str> {
    let password = password.as_ref().map(|password| password.0.as_str());
    format.map_or(password, |format| (format == StoreFormat::Pkcs12).then(|| password.unwrap_or_default()))
}

impl CertificateFiles {
    pub fn read(config: &NodeConfig) -> anyhow::Result<CertificateFiles> {
        CertificateFiles::read_beside(OwnCertificate::read(config)?, config)
    }

    /// A certificate that is made from a secret never changes.
    fn read_again(&self, config: &NodeConfig) -> anyhow::Result<CertificateFiles> {
        match config.certificates {
            CertificateSource::Files => CertificateFiles::read(config),
            _ => CertificateFiles::read_beside(self.own.clone(), config),
        }
    }

    fn read_beside(own: OwnCertificate, config: &NodeConfig) -> anyhow::Result<CertificateFiles> {
        let with_tls = config.listeners.iter().filter(|listener| listener.uses_tls).map(|listener| &listener.settings);
        let paths = with_tls.flat_map(|settings| [&settings.keystore, &settings.keystore_key, &settings.truststore]);
        Ok(CertificateFiles {
            own,
            revocations: read_revocations(&config.node)?,
            of_listeners: paths
                .flatten()
                .map(|path| Ok((path.clone(), read_pem(path)?)))
                .collect::<anyhow::Result<_>>()?,
        })
    }

    pub fn load(&self, config: &NodeConfig) -> anyhow::Result<LoadedTls> {
        let node = &config.node;
        let OwnCertificate { authority, certificate, key } = &self.own;
        let mut expires = expiry(certificate, &node.certificate, "`abreast certs renew` makes a new one")?;
        let credentials = Credentials::with_revocations(node.node_id, authority, &self.revocations, certificate, key)?;
        let mut listeners = Vec::new();
        for listener in config.listeners.iter().chain([&config.http_listener()]) {
            let tls = listener.uses_tls.then(|| self.listener_tls(listener, &mut expires)).transpose();
            listeners.push(tls.with_context(|| format!("in the files of the listener on {}", listener.address))?);
        }
        Ok(LoadedTls {
            credentials,
            own: self.own.clone(),
            listeners,
            revoked: revoked_certificates(&self.revocations)?.into_iter().collect(),
            expires,
        })
    }

    /// The listener's certificate in PEM. Where that comes from a keystore, the key may be there too.
    pub fn certificate_of(&self, Listener { settings, .. }: &Listener) -> anyhow::Result<Vec<u8>> {
        let Some(path) = &settings.keystore else { return Ok(self.own.certificate.clone()) };
        match pkcs12_password(settings.keystore_format, &settings.keystore_password) {
            Some(password) => {
                keystore::identity_as_pem(&self.of_listeners[path], password).with_context(|| format!("in {path:?}"))
            }
            None => {
                let pem = &self.of_listeners[path];
                ensure!(
                    CertificateSubject::in_pem(pem).is_ok(),
                    "{path:?} holds no PEM certificate; for a Java keystore, set ssl.keystore.password"
                );
                Ok(pem.clone())
            }
        }
    }

    /// Where the listener has no file of its own, it uses the node's. `expires` is lowered to its certificate's end.
    fn listener_tls(&self, listener: &Listener, expires: &mut SystemTime) -> anyhow::Result<ServerConfig> {
        let Listener { settings, client_auth, .. } = listener;
        let certificate = &self.certificate_of(listener)?;
        let mut key = &self.own.key;
        if let Some(path) = &settings.keystore {
            *expires = expiry(certificate, path, "get a new one from its CA")?.min(*expires);
            key = settings.keystore_key.as_ref().map_or(certificate, |path| &self.of_listeners[path]);
        }
        let authority =
            match (&settings.truststore, pkcs12_password(settings.truststore_format, &settings.truststore_password)) {
                (None, _) => &self.own.authority,
                (Some(path), None) => &self.of_listeners[path],
                (Some(path), Some(password)) => &keystore::authorities_as_pem(&self.of_listeners[path], password)
                    .with_context(|| format!("in {path:?}"))?,
            };
        let tls = ListenerTls {
            certificate,
            key,
            client_authority: (*client_auth != ClientAuth::None).then_some(authority.as_slice()),
            requires_certificate: *client_auth == ClientAuth::Required,
            revocations: &self.revocations,
            tls_1_2: settings.tls_versions.tls_1_2,
            tls_1_3: settings.tls_versions.tls_1_3,
        };
        Ok(tls.build()?)
    }

    /// Applies new revocation lists although some other file cannot be used.
    fn install_only_revocations(&mut self, shared: &NodeShared, revocations: Vec<u8>) {
        let Ok(revoked) = revoked_certificates(&revocations) else { return };
        shared.authorizer.set_revoked(revoked.into_iter().collect());
        self.revocations = revocations;
        if let Ok(tls) = self.load(&shared.config) {
            tls.install(shared);
        }
    }
}

impl LoadedTls {
    /// Makes the node use all this for new connections. Returns when the first of the certificates expires.
    pub(super) fn install(self, shared: &NodeShared) -> SystemTime {
        shared.credentials.renew(&self.credentials);
        shared.own_pem.store(Arc::new([self.own.authority, self.own.certificate, self.own.key]));
        for (listener, tls) in shared.listeners.iter().chain([&shared.http_listener]).zip(self.listeners) {
            listener.tls.store(tls.map(Arc::new));
        }
        shared.authorizer.set_revoked(self.revoked);
        self.expires
    }
}

/// Loads the certificate files again whenever they change, and warns daily once the certificate is due for renewal.
/// This runs on a thread of its own, so a slow disk delays nothing else.
pub(super) fn watch(shared: Arc<NodeShared>, mut in_use: CertificateFiles, mut expires: SystemTime) -> ! {
    let config = &shared.config;
    let mut last_problem = None;
    let mut last_expiry_warning = None::<Instant>;
    let mut is_problem_logged = false;
    let mut had_revocations = !in_use.revocations.is_empty();
    loop {
        let until = humantime::format_rfc3339_seconds(expires);
        shared.certificate_expiry.store(abreast_record::unix_millis(expires) as u64 / 1000, Relaxed);
        if SystemTime::now() + EXPIRY_WARNING_PERIOD > expires
            && last_expiry_warning.is_none_or(|last| last.elapsed() > DAY)
        {
            last_expiry_warning = Some(Instant::now());
            tracing::warn!(
                "a certificate is valid until {until}; if it is the node's own, `abreast certs renew` makes a new one"
            );
        }
        std::thread::sleep(POLL_INTERVAL);
        let revocations = read_revocations(&config.node).unwrap_or_default();
        // A list is empty or missing for a moment while it is being copied. That must not let revoked certificates in.
        if std::mem::replace(&mut had_revocations, !revocations.is_empty()) && revocations.is_empty() {
            continue;
        }
        let is_new = |files: &CertificateFiles| *files != in_use && files.revocations == revocations;
        let renewal = in_use
            .read_again(config)
            .and_then(|files| is_new(&files).then(|| Ok((files.load(config)?, files))).transpose());
        if renewal.is_err() && !revocations.is_empty() && revocations != in_use.revocations {
            in_use.install_only_revocations(&shared, revocations);
        }
        let problem = renewal.as_ref().err().map(|error| format!("{error:#}"));
        // The files are replaced one by one, so a problem is logged only if the next poll finds it again.
        is_problem_logged &= problem == last_problem;
        if let Some(problem) = problem.as_ref().filter(|_| problem == last_problem && !is_problem_logged) {
            is_problem_logged = true;
            tracing::warn!("the certificate in use is kept, because the files have changed and {problem}");
        }
        last_problem = problem;
        if let Ok(Some((tls, files))) = renewal {
            expires = tls.install(&shared);
            in_use = files;
            last_expiry_warning = None;
            tracing::info!(
                "the new certificate is in use, and is valid until {}",
                humantime::format_rfc3339_seconds(expires)
            );
        }
    }
}
