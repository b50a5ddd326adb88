//! A node's certificate files, which are watched so that renewing them takes no restart.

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

const LOOK_EVERY: Duration = Duration::from_secs(1);
const MAX_FILE_LEN: u64 = 1 << 20;
/// A certificate is due for renewal this long before it expires.
pub const NOTICE: Duration = Duration::from_secs(30 * DAY.as_secs());

pub fn read_pem(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes));
    let len = read.with_context(|| format!("cannot read {path:?}"))?;
    ensure!(len as u64 <= MAX_FILE_LEN, "{path:?} is longer than {MAX_FILE_LEN} bytes");
    Ok(bytes)
}

#[derive(Clone, PartialEq, Eq)]
pub struct CertificateFiles {
    pub authority: Vec<u8>,
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl CertificateFiles {
    pub fn read(settings: &NodeSettings) -> anyhow::Result<CertificateFiles> {
        let (authority, certificate) = (read_pem(&settings.authority)?, read_pem(&settings.certificate)?);
        Ok(CertificateFiles { authority, certificate, key: read_pem(&settings.key)? })
    }

    /// With when they expire.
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

/// Runs on a thread of its own, which a slow disk can hold up without harm.
pub(super) fn watch(shared: Arc<NodeShared>, mut in_use: CertificateFiles, mut expires: SystemTime) -> ! {
    let (settings, mut last_problem, mut warned) = (&shared.config.node, None, None::<Instant>);
    let mut has_told = false;
    loop {
        let until = humantime::format_rfc3339_seconds(expires);
        shared.certificate_expiry.store(abreast_record::unix_millis(expires) as u64 / 1000, Relaxed);
        if SystemTime::now() + NOTICE > expires && warned.is_none_or(|at| at.elapsed() > DAY) {
            warned = Some(Instant::now());
            tracing::warn!("this node's certificate is valid until {until}; `abreast certs renew` makes a new one");
        }
        std::thread::sleep(LOOK_EVERY);
        let renewal = CertificateFiles::read(settings)
            .and_then(|files| (files != in_use).then(|| Ok((files.credentials(settings)?, files))).transpose());
        let problem = renewal.as_ref().err().map(|error| format!("{error:#}"));
        // The files are replaced one by one, so a mismatch counts only if it is still there at the next look.
        has_told &= problem == last_problem;
        if let Some(problem) = problem.as_ref().filter(|_| problem == last_problem && !has_told) {
            has_told = true;
            tracing::warn!("the certificate in use is kept, because the files have changed and {problem}");
        }
        last_problem = problem;
        if let Ok(Some(((credentials, new_expiry), files))) = renewal {
            shared.credentials.renew(&credentials);
            (in_use, expires, warned) = (files, new_expiry, None);
            tracing::info!(
                "the new certificate is in use, and is valid until {}",
                humantime::format_rfc3339_seconds(expires)
            );
        }
    }
}
