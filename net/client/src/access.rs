//! The [`Admin`] calls that manage users and ACLs.

use abreast_net::admin::{AdminChange, ListAcls, ListUsers};
use abreast_net::scram::{Mechanism, Verifier};

use crate::{Acl, Admin, Error, ErrorKind};

/// A user who has a password. A user who logs in with a certificate needs only ACLs, and is not listed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct User {
    /// The user's name, without Kafka's `User:` prefix.
    pub name: String,
    /// `SCRAM-SHA-256`, `SCRAM-SHA-512` or both.
    pub mechanisms: Vec<String>,
}

impl Admin {
    /// Creates the user or changes the user's password, for both SCRAM mechanisms. Open connections are not affected.
    pub async fn set_password(&self, user: &str, password: &str) -> Result<(), Error> {
        if password.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, "the password is empty"));
        }
        let set = Mechanism::BOTH.map(|mechanism| Verifier::new(mechanism, password)).into();
        self.change(AdminChange::AlterUser { name: user.into(), set, delete: Vec::new() }).await
    }

    /// Deletes a user's password. Connections that logged in with that password lose their rights. The user's ACLs
    /// stay.
    pub async fn delete_user(&self, user: &str) -> Result<(), Error> {
        self.change(AdminChange::AlterUser { name: user.into(), set: Vec::new(), delete: Mechanism::BOTH.into() }).await
    }

    /// The users who have a password, in order of name.
    pub async fn list_users(&self) -> Result<Vec<User>, Error> {
        let users = self.cluster.call_fresh(&ListUsers, |reply| reply.version).await?.users.into_iter();
        let names = |passwords: Vec<(Mechanism, u32)>| {
            passwords.iter().map(|(mechanism, _)| mechanism.name().to_owned()).collect()
        };
        Ok(users.map(|(name, passwords)| User { name, mechanisms: names(passwords) }).collect())
    }

    /// Adds all of these ACLs, or none of them. They apply at once, also to open connections.
    pub async fn add_acls(&self, acls: impl IntoIterator<Item = Acl>) -> Result<(), Error> {
        self.change(AdminChange::AlterAcls { add: acls.into_iter().collect(), remove: Vec::new() }).await
    }

    /// Removes the ACLs that are exactly equal to these. An ACL that does not exist is ignored.
    pub async fn remove_acls(&self, acls: impl IntoIterator<Item = Acl>) -> Result<(), Error> {
        self.change(AdminChange::AlterAcls { add: Vec::new(), remove: acls.into_iter().collect() }).await
    }

    /// All ACLs, in order of resource name.
    pub async fn list_acls(&self) -> Result<Vec<Acl>, Error> {
        Ok(self.cluster.call_fresh(&ListAcls, |reply| reply.version).await?.acls)
    }
}
