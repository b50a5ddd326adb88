//! Managing users and ACLs.

use abreast_net::admin::{AdminChange, ListAcls, ListUsers};
use abreast_net::scram::{Mechanism, Verifier};

use crate::{Acl, Admin, Error, ErrorKind};

/// A user who has a password. One who logs in with a certificate needs only ACLs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct User {
    /// Without Kafka's `User:` in front.
    pub name: String,
    /// `SCRAM-SHA-256`, `SCRAM-SHA-512` or both.
    pub mechanisms: Vec<String>,
}

impl Admin {
    /// Makes the user, or changes its password, for both of SCRAM's mechanisms. Connections that are open carry on.
    pub async fn set_password(&self, user: &str, password: &str) -> Result<(), Error> {
        if password.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, "the password is empty"));
        }
        let set = Mechanism::BOTH.map(|mechanism| Verifier::new(mechanism, password)).into();
        self.change(AdminChange::AlterUser { name: user.into(), set, delete: Vec::new() }).await
    }

    /// Deletes a user's password. Connections that logged in with it lose their rights, and its ACLs stay.
    pub async fn delete_user(&self, user: &str) -> Result<(), Error> {
        self.change(AdminChange::AlterUser { name: user.into(), set: Vec::new(), delete: Mechanism::BOTH.into() }).await
    }

    /// In order of name.
    pub async fn list_users(&self) -> Result<Vec<User>, Error> {
        let users = self.cluster.ask_current(&ListUsers, |reply| reply.version).await?.users.into_iter();
        let names = |passwords: Vec<(Mechanism, u32)>| passwords.iter().map(|(it, _)| it.name().to_owned()).collect();
        Ok(users.map(|(name, passwords)| User { name, mechanisms: names(passwords) }).collect())
    }

    /// Adds all of these or none. They hold at once, for open connections too.
    pub async fn add_acls(&self, acls: impl IntoIterator<Item = Acl>) -> Result<(), Error> {
        self.change(AdminChange::AlterAcls { add: acls.into_iter().collect(), remove: Vec::new() }).await
    }

    /// Removes exactly these. One that is not there is no error.
    pub async fn remove_acls(&self, acls: impl IntoIterator<Item = Acl>) -> Result<(), Error> {
        self.change(AdminChange::AlterAcls { add: Vec::new(), remove: acls.into_iter().collect() }).await
    }

    /// In order of resource name.
    pub async fn list_acls(&self) -> Result<Vec<Acl>, Error> {
        Ok(self.cluster.ask_current(&ListAcls, |reply| reply.version).await?.acls)
    }
}
