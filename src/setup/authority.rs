//! Changes to what a cluster trusts: revoking a certificate, and replacing the CA.
//!
//! The CA is replaced in three steps, and the nodes get the new files after each. So at every moment, each node trusts
//! the certificates of all others.

use std::path::{Path, PathBuf};

use abreast_net::certificate::CertificateId;
use abreast_net::issue::Authority;
use anyhow::{Context, ensure};

use super::{ClusterFolder, KEY_FILE, PUBLIC_MODE, SECRET_MODE, write_atomically};
use crate::node::{REVOCATIONS_FILE, read_pem};

/// The key of the new CA, between the first and the second step.
const NEXT_KEY_FILE: &str = "ca.next.key";

fn read_text(path: &Path) -> anyhow::Result<String> {
    Ok(String::from_utf8_lossy(&read_pem(path)?).into_owned())
}

impl ClusterFolder {
    pub fn revocations_file(&self) -> PathBuf {
        self.0.join(REVOCATIONS_FILE)
    }

    /// Copies the CAs' certificates, and the revocation lists if there are any, into a node's folder.
    pub(super) fn copy_trust_to(&self, directory: &Path) -> anyhow::Result<()> {
        write_atomically(&directory.join("ca.pem"), &read_text(&self.ca_file())?, PUBLIC_MODE)?;
        if self.revocations_file().exists() {
            write_atomically(&directory.join(REVOCATIONS_FILE), &read_text(&self.revocations_file())?, PUBLIC_MODE)?;
        }
        Ok(())
    }

    fn publish(&self, path: &Path, text: &str) -> anyhow::Result<()> {
        write_atomically(path, text, PUBLIC_MODE)?;
        self.nodes()?.into_keys().try_for_each(|node| self.copy_trust_to(&self.node_directory(node)))
    }

    pub fn revoke(&self, certificate: CertificateId) -> anyhow::Result<()> {
        let path = self.revocations_file();
        let lists = if path.exists() { read_pem(&path)? } else { Vec::new() };
        self.publish(&path, &self.authority()?.revoke(&lists, certificate)?)
    }

    /// The first step: nodes are to trust a new CA beside the old one. Repeating it keeps the new CA.
    pub fn add_new_authority(&self) -> anyhow::Result<()> {
        let old = self.authority()?;
        if self.next_authority().is_ok() {
            return self.publish(&self.ca_file(), &old.certificate);
        }
        let cluster = super::id_of_cluster(self.nodes()?.values().next().context("the folder has no node")?)?;
        let new = Authority::generate_successor(cluster)?;
        write_atomically(&self.0.join(NEXT_KEY_FILE), &new.key(), SECRET_MODE)?;
        self.publish(&self.ca_file(), &format!("{}\n{}", old.certificate.trim_end(), new.certificate))
    }

    fn next_authority(&self) -> anyhow::Result<Authority> {
        Ok(Authority::from_pem(read_text(&self.ca_file())?, &read_text(&self.0.join(NEXT_KEY_FILE))?)?)
    }

    /// The second step: the new CA signs from now on, and the old one's key is gone.
    pub fn use_new_authority(&self) -> anyhow::Result<()> {
        self.next_authority().context("there is no new CA; begin with `abreast certs replace-ca add`")?;
        std::fs::rename(self.0.join(NEXT_KEY_FILE), self.0.join(KEY_FILE)).context("cannot replace the CA's key")
    }

    /// The last step: nodes are to trust only the CA that signs.
    pub fn drop_old_authorities(&self) -> anyhow::Result<()> {
        ensure!(
            self.next_authority().is_err(),
            "the new CA is not in use yet; run `abreast certs replace-ca use` first"
        );
        self.publish(&self.ca_file(), &self.authority()?.own_certificate())
    }
}
