//! A node's certificate files. The node watches them, so that a renewal needs no restart.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::NodeSettings;
use abreast_net::certificate::CertificateSubject;
use abreast_net::issue::DAY;
use abreast_net::tls::Credentials;
use anyhow::{Context, ensure};

use crate::broker::NodeShared;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FILE_LEN: u64 = 1 << 20;
/// A certificate is due for renewal this long before it expires.
pub const EXPIRY_WARNING_PERIOD: Duration = Duration::from_secs(30 * DAY.as_secs());

/// Reads a PEM file, and fails if it is too long to be one.
pub fn read_pem(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes));
    let len = read.with_context(|| format!("cannot read {path:?}"))?;
    ensure!(len as u64 <= MAX_FILE_LEN, "{path:?} is longer than {MAX_FILE_LEN} bytes");
    Ok(bytes)
}

/// The PEM contents of the CA certificate, the node's certificate and the node's private key.
#[derive(Clone, PartialEq, Eq)]
pub struct CertificateFiles {
    pub authority: Vec<u8>,
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl CertificateFiles {
    pub fn read(settings: &NodeSettings) -> anyhow::Result<CertificateFiles> {
        let authority = read_pem(&settings.authority)?;
        let certificate = read_pem(&settings.certificate)?;
        Ok(CertificateFiles { authority, certificate, key: read_pem(&settings.key)? })
    }

    /// Builds the node's TLS credentials, and returns them with the time at which the certificate expires.
    pub fn credentials(&self, settings: &NodeSettings) -> anyhow::Result<(Credentials, SystemTime)> {
        let expires = CertificateSubject::in_pem(&self.certificate)
            .with_context(|| format!("in {:?}", settings.certificate))?
            .expires;
        ensure!(
            SystemTime::now() <= expires,
            "{:?} expired at {}; `abreast certs renew` makes a new one",
            settings.certificate,
            humantime::format_rfc3339_seconds(expires)
        );
        Ok((Credentials::from_pem(settings.node_id, &self.authority, &self.certificate, &self.key)?, expires))
    }
}

/// Loads the certificate files again whenever they change, and warns daily once the certificate is due for renewal.
/// This runs on a thread of its own, so a slow disk delays nothing else.
pub(super) fn watch(shared: Arc<NodeShared>, mut in_use: CertificateFiles, mut expires: SystemTime) -> ! {
    let settings = &shared.config.node;
    let mut last_problem = None;
    let mut last_expiry_warning = None::<Instant>;
    let mut is_problem_logged = false;
    loop {
        let until = humantime::format_rfc3339_seconds(expires);
        shared.certificate_expiry.store(abreast_record::unix_millis(expires) as u64 / 1000, Relaxed);
        if SystemTime::now() + EXPIRY_WARNING_PERIOD > expires
            && last_expiry_warning.is_none_or(|last| last.elapsed() > DAY)
        {
            last_expiry_warning = Some(Instant::now());
            tracing::warn!("this node's certificate is valid until {until}; `abreast certs renew` makes a new one");
        }
        std::thread::sleep(POLL_INTERVAL);
        let renewal = CertificateFiles::read(settings)
            .and_then(|files| (files != in_use).then(|| Ok((files.credentials(settings)?, files))).transpose());
        let problem = renewal.as_ref().err().map(|error| format!("{error:#}"));
        // The files are replaced one by one, so a problem is logged only if the next poll finds it again.
        is_problem_logged &= problem == last_problem;
        if let Some(problem) = problem.as_ref().filter(|_| problem == last_problem && !is_problem_logged) {
            is_problem_logged = true;
            tracing::warn!("the certificate in use is kept, because the files have changed and {problem}");
        }
        last_problem = problem;
        if let Ok(Some(((credentials, new_expiry), files))) = renewal {
            shared.credentials.renew(&credentials);
            in_use = files;
            expires = new_expiry;
            last_expiry_warning = None;
            tracing::info!(
                "the new certificate is in use, and is valid until {}",
                humantime::format_rfc3339_seconds(expires)
            );
        }
    }
}
