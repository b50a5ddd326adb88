//! `abreast certs`

use std::path::PathBuf;

use abreast_client::NodeId;
use anyhow::ensure;
use clap::{Args, Subcommand};

use super::init::Issuing;
use super::output::{self, note};
use crate::setup::{ADMIN, shell_word};

#[derive(Args)]
pub(super) struct Certs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    issuing: Issuing,
}

#[derive(Subcommand)]
enum Action {
    /// Write a new certificate and key into each node's folder, and for the administrator
    Renew {
        /// Only this node's
        #[arg(long, value_name = "N")]
        node: Vec<u32>,
    },
    /// Write one file with a client's certificate and key. Its rights are the user's ACLs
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
        let (folder, expires) = (self.issuing.folder(), self.issuing.expiry());
        let (authority, until) = (folder.authority()?, humantime::format_rfc3339_seconds(expires));
        let report = |path: PathBuf| output::line(format_args!("{} is valid until {until}", shell_word(path)));
        match self.action {
            Action::Issue { user, out, force } => {
                let is_plain = user.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
                ensure!(is_plain || out.is_some(), "{user:?} makes no good file name; give one with --out");
                let path = out.unwrap_or_else(|| format!("{user}.pem").into());
                ensure!(force || !path.exists(), "{path:?} exists; give another --out, or --force");
                folder.certify_user(&authority, &user, &path, expires)?;
                report(path)?;
            }
            Action::Renew { node: chosen } => {
                let mut nodes = folder.nodes()?;
                if let Some(missing) = chosen.iter().find(|&&id| !nodes.contains_key(&NodeId(id))) {
                    anyhow::bail!("{:?} has no node {missing}", folder.0);
                }
                nodes.retain(|id, _| chosen.is_empty() || chosen.contains(&id.0));
                for (id, config) in nodes {
                    folder.certify_node(&authority, &config.node, expires)?;
                    report(folder.node_directory(id).join("node.pem"))?;
                }
                if chosen.is_empty() {
                    folder.certify_user(&authority, ADMIN, &folder.admin_file(), expires)?;
                    report(folder.admin_file())?;
                }
                folder.write_client_files()?;
                note("Copy each node.pem and node.key to its host. A running node takes them up within two seconds.");
            }
        }
        Ok(())
    }
}
