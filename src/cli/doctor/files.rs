//! Checks a node's certificates and data directory.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use abreast_config::{CertificateSource, NodeConfig};
use abreast_net::certificate::CertificateSubject;
use abreast_net::issue::DAY;
use indicatif::DecimalBytes;
use nix::unistd::{AccessFlags, access};

use super::Finding;
use crate::controller::quorum;
use crate::node::{CertificateFiles, EXPIRY_WARNING_PERIOD, read_pem};
use crate::setup::shell_quote;

const RENEW_COMMAND: &str = "abreast certs renew";

fn read_subject(path: &Path) -> anyhow::Result<CertificateSubject> {
    Ok(CertificateSubject::in_pem(&read_pem(path)?)?)
}

/// Checks when a certificate expires. `renew_command` is the command that issues a replacement.
pub(super) fn check_expiry(path: &Path, renew_command: &str) -> Finding {
    let remedy = format!("make a new one with `{renew_command}`, and copy it here");
    let finding = |text: String| Finding::ok("certificate", format_args!("{}: {text}", shell_quote(path)));
    let expires = match read_subject(path) {
        Ok(subject) => subject.expires,
        Err(error) => {
            return finding(format!("{error:#}")).failure(format_args!("run this as the node's user, or {remedy}"));
        }
    };
    let date = humantime::format_rfc3339_seconds(expires);
    match expires.duration_since(SystemTime::now()) {
        Ok(left) => finding(format!("valid until {date}, for {} more days", left.as_secs() / DAY.as_secs()))
            .warning_if(left < EXPIRY_WARNING_PERIOD, remedy),
        Err(_) => finding(format!("expired at {date}")).failure(remedy),
    }
}

pub(super) fn check_node(config: &NodeConfig) -> Vec<Finding> {
    let node = &config.node;
    let has_files = config.certificates == CertificateSource::Files;
    let mut findings = Vec::from_iter(has_files.then(|| check_expiry(&node.certificate, RENEW_COMMAND)));
    let files = CertificateFiles::read(config);
    if let Err(error) =
        files.as_ref().map_err(|error| anyhow::anyhow!("{error:#}")).and_then(|files| files.load(config))
        && findings.iter().all(|finding| finding.verdict != super::Verdict::Failure)
    {
        let remedy =
            "copy ca.pem, node.pem and node.key again from this node's folder, and run this as the node's user";
        findings.push(Finding::ok("certificate", format_args!("{error:#}")).failure(remedy));
    }
    if let Ok(authority) = read_subject(&node.authority)
        && authority.expires < SystemTime::now() + EXPIRY_WARNING_PERIOD
    {
        let text = format!("the CA's is valid until {}", humantime::format_rfc3339_seconds(authority.expires));
        findings.push(
            Finding::ok("certificate", text)
                .warning("add a new CA to every ca.pem, and then issue new certificates from it"),
        );
    }
    for listener in config.listeners.iter().filter(|listener| listener.uses_tls) {
        let host = &listener.advertised.host;
        let own = listener.settings.keystore.as_ref();
        let pem = files.as_ref().ok().and_then(|files| files.certificate_of(listener).ok()).unwrap_or_default();
        if CertificateSubject::in_pem(&pem).is_ok_and(|subject| !subject.is_valid_for(host)) {
            let text = format!("it does not name {host}, so Kafka's clients and browsers will refuse it");
            let remedy = match own {
                Some(path) => format!("replace {} with a certificate that has this name", shell_quote(path)),
                None => format!(
                    "put this advertised.listeners in the node's file in the cluster's folder too, and run `{RENEW_COMMAND}`"
                ),
            };
            findings.push(Finding::ok("certificate", text).failure(remedy));
        }
    }
    if node.key.metadata().is_ok_and(|file| file.permissions().mode() & 0o077 != 0) {
        let key = shell_quote(&node.key);
        findings.push(
            Finding::ok("key", format_args!("other users can read {key}"))
                .warning(format_args!("run `chmod 600 {key}`")),
        );
    }
    findings.push(check_data_directory(&node.data_directory));
    let metadata_directory = node.metadata_directory.as_deref();
    match quorum::check_directory(&node.data_directory, metadata_directory) {
        Ok(_) => findings.extend(metadata_directory.map(check_data_directory)),
        Err(error) => findings.push(
            Finding::ok("disk", format_args!("{error:#}")).failure("correct this, or run this as the node's user"),
        ),
    }
    findings
}

fn check_data_directory(path: &Path) -> Finding {
    // The node creates missing directories, so check the nearest directory that exists.
    let existing = path.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    match access(existing, AccessFlags::W_OK).and_then(|()| nix::sys::statvfs::statvfs(existing)) {
        Ok(space) => {
            let [free, size] = [space.blocks_available(), space.blocks()].map(|blocks| blocks * space.fragment_size());
            Finding::ok(
                "disk",
                format_args!("{} has {} free, of {}", shell_quote(path), DecimalBytes(free), DecimalBytes(size)),
            )
            .warning_if(free < size / 10, "free some space, or lower retention.bytes or retention.ms")
        }
        Err(error) => Finding::ok("disk", format_args!("{} cannot be written to: {error}", shell_quote(existing)))
            .failure("run this as the node's user, or give the directory to that user"),
    }
}
