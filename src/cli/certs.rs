//! `abreast certs`: renews, issues and revokes the certificates of a cluster's folder, and replaces its CA.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use abreast_client::NodeId;
use abreast_net::certificate::CertificateSubject;
use anyhow::{Context, ensure};
use clap::{ArgGroup, Args, Subcommand, ValueEnum};

use super::init::CertificateOptions;
use super::options::node_config;
use super::output::{self, note};
use crate::node::{OwnCertificate, read_pem};
use crate::setup::{ADMIN_USER, ClusterFolder, shell_quote};

/// The options of `abreast certs`.
#[derive(Args)]
pub(super) struct Certs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    certificates: CertificateOptions,
}

/// The subcommands of `abreast certs`.
#[derive(Subcommand)]
enum Action {
    /// Write a new certificate and key into each node's folder, and for the administrator
    Renew {
        /// Renew only this node's certificate
        #[arg(long, value_name = "N")]
        node: Vec<u32>,
    },
    /// Write one file with a client's certificate and key. The user's ACLs decide what the client may do
    Issue {
        /// The user's name
        user: String,
        /// The file to write [default: USER.pem]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        /// Replace the file if it exists
        #[arg(long)]
        force: bool,
    },
    /// Add a certificate to the revocation list, crl.pem
    #[command(group(ArgGroup::new("certificate").required(true)))]
    Revoke {
        /// A file with the certificate
        #[arg(group = "certificate")]
        file: Option<PathBuf>,
        /// The certificate's serial number, which `abreast certs issue` has printed
        #[arg(long, value_name = "HEX", group = "certificate")]
        serial: Option<String>,
    },
    /// Replace the cluster's CA, in three steps
    ReplaceCa { step: Step },
    /// Print the CA's certificate, which clients need, of the node that this process's environment describes
    ShowCa {
        /// The node's file, if it has one
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
}

/// The steps of `abreast certs replace-ca`, in their order.
#[derive(Clone, Copy, ValueEnum)]
enum Step {
    /// Make a new CA, and add it to ca.pem
    Add,
    /// Sign with the new CA from now on, and renew the certificates of the nodes and of the administrator
    Use,
    /// Remove the old CA from ca.pem
    Finish,
}

impl Certs {
    pub fn run(self) -> anyhow::Result<()> {
        let folder = self.certificates.folder();
        let expires = self.certificates.expiry();
        if let Action::ShowCa { config } = &self.action {
            let authority = OwnCertificate::read(&node_config(config.as_deref())?)?.authority;
            return Ok(output::line(String::from_utf8_lossy(&authority).trim_end())?);
        }
        let authority = folder.authority()?;
        match self.action {
            Action::ShowCa { .. } => unreachable!("it needs no cluster's folder"),
            Action::Issue { user, out, force } => {
                let is_plain = user.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
                ensure!(
                    is_plain || out.is_some(),
                    "{user:?} is not usable as a file name; give a file name with --out"
                );
                let path = out.unwrap_or_else(|| format!("{user}.pem").into());
                ensure!(force || !path.exists(), "{path:?} exists; give another --out, or --force");
                folder.issue_user_certificate(&authority, &user, &path, expires)?;
                report(&path, expires)?;
                let serial = hex::encode(read_subject(&path)?.id.serial);
                note(format_args!("To revoke it: abreast certs revoke --serial {serial}"));
            }
            Action::Renew { node } => renew(&folder, &node, expires)?,
            Action::Revoke { file, serial } => {
                folder.revoke(match file {
                    Some(path) => read_subject(&path)?.id,
                    None => authority.id_for(parse_serial(&serial.unwrap_or_default())?)?,
                })?;
                output::line(format_args!("The certificate is in {}.", shell_quote(folder.revocations_file())))?;
                note("Copy that file to each host, beside ca.pem. A running node loads it within two seconds.");
            }
            Action::ReplaceCa { step: Step::Add } => {
                folder.add_new_authority()?;
                note("Copy ca.pem to every node and every client. Then run `abreast certs replace-ca use`.");
            }
            Action::ReplaceCa { step: Step::Use } => {
                folder.use_new_authority()?;
                renew(&folder, &[], expires)?;
                note("Also issue each client's certificate again. Then run `abreast certs replace-ca finish`.");
            }
            Action::ReplaceCa { step: Step::Finish } => {
                folder.drop_old_authorities()?;
                note("Copy ca.pem to every node and every client. They then refuse new connections with the old CA.");
            }
        }
        Ok(())
    }
}

fn report(path: &Path, expires: SystemTime) -> std::io::Result<()> {
    output::line(format_args!("{} is valid until {}", shell_quote(path), humantime::format_rfc3339_seconds(expires)))
}

fn read_subject(path: &Path) -> anyhow::Result<CertificateSubject> {
    CertificateSubject::in_pem(&read_pem(path)?).with_context(|| format!("in {path:?}"))
}

/// OpenSSL prints a serial number with or without colons.
fn parse_serial(text: &str) -> anyhow::Result<Vec<u8>> {
    let bytes =
        hex::decode(text.trim().replace(':', "")).context("--serial is not a number in pairs of hexadecimal digits")?;
    let serial: Vec<u8> = bytes.into_iter().skip_while(|&byte| byte == 0).collect();
    ensure!((1..=20).contains(&serial.len()), "a serial number has from 1 to 20 bytes");
    Ok(serial)
}

/// With no `chosen` nodes, this renews the certificates of all nodes and of the administrator.
fn renew(folder: &ClusterFolder, chosen: &[u32], expires: SystemTime) -> anyhow::Result<()> {
    let authority = folder.authority()?;
    let mut nodes = folder.nodes()?;
    if let Some(missing) = chosen.iter().find(|&&id| !nodes.contains_key(&NodeId(id))) {
        anyhow::bail!("{:?} has no node {missing}", folder.0);
    }
    nodes.retain(|id, _| chosen.is_empty() || chosen.contains(&id.0));
    for (id, config) in nodes {
        folder.issue_node_certificate(&authority, &config, expires)?;
        report(&folder.node_directory(id).join("node.pem"), expires)?;
    }
    if chosen.is_empty() {
        folder.issue_user_certificate(&authority, ADMIN_USER, &folder.admin_file(), expires)?;
        report(&folder.admin_file(), expires)?;
    }
    folder.write_client_files()?;
    note("Copy each node.pem and node.key to its host. A running node loads them within two seconds.");
    Ok(())
}
