//! `abreast certs`: renews the certificates in a cluster's folder, and issues client certificates.

use std::path::PathBuf;

use abreast_client::NodeId;
use anyhow::ensure;
use clap::{Args, Subcommand};

use super::init::CertificateOptions;
use super::output::{self, note};
use crate::setup::{ADMIN_USER, shell_quote};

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
}

impl Certs {
    pub fn run(self) -> anyhow::Result<()> {
        let folder = self.certificates.folder();
        let expires = self.certificates.expiry();
        let authority = folder.authority()?;
        let until = humantime::format_rfc3339_seconds(expires);
        let report = |path: PathBuf| output::line(format_args!("{} is valid until {until}", shell_quote(path)));
        match self.action {
            Action::Issue { user, out, force } => {
                let is_plain = user.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
                ensure!(
                    is_plain || out.is_some(),
                    "{user:?} is not usable as a file name; give a file name with --out"
                );
                let path = out.unwrap_or_else(|| format!("{user}.pem").into());
                ensure!(force || !path.exists(), "{path:?} exists; give another --out, or --force");
                folder.issue_user_certificate(&authority, &user, &path, expires)?;
                report(path)?;
            }
            Action::Renew { node: chosen } => {
                let mut nodes = folder.nodes()?;
                if let Some(missing) = chosen.iter().find(|&&id| !nodes.contains_key(&NodeId(id))) {
                    anyhow::bail!("{:?} has no node {missing}", folder.0);
                }
                nodes.retain(|id, _| chosen.is_empty() || chosen.contains(&id.0));
                for (id, config) in nodes {
                    folder.issue_node_certificate(&authority, &config.node, expires)?;
                    report(folder.node_directory(id).join("node.pem"))?;
                }
                if chosen.is_empty() {
                    folder.issue_user_certificate(&authority, ADMIN_USER, &folder.admin_file(), expires)?;
                    report(folder.admin_file())?;
                }
                folder.write_client_files()?;
                note("Copy each node.pem and node.key to its host. A running node loads them within two seconds.");
            }
        }
        Ok(())
    }
}
