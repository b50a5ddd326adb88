//! The users who have passwords. A user who authenticates only with a certificate needs no entry.

use std::sync::Arc;

use abreast_net::scram::{DecoySecret, Mechanism, Verifier};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

/// One user's SCRAM credentials, with at most one verifier for each mechanism.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct User {
    verifiers: Vec<Verifier>,
    /// A number that distinguishes this user from any deleted user of the same name.
    serial: u64,
}

/// The users and their SCRAM credentials, by name. `Debug` shows only the names.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Users {
    by_name: OrdMap<Arc<str>, User>,
    last_serial: u64,
    /// The secret from which the salts of unknown users are derived. Every node uses the same secret, because different
    /// salts from different nodes would reveal that a user does not exist. The controller creates the secret together
    /// with the first user.
    pub(crate) decoy_secret: Option<DecoySecret>,
}

impl std::fmt::Debug for Users {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.by_name.keys()).finish()
    }
}

impl Users {
    pub(crate) fn len(&self) -> usize {
        self.by_name.len()
    }

    /// The user's verifiers, the weakest mechanism first. Empty if there is no such user.
    pub fn get(&self, name: &str) -> &[Verifier] {
        self.by_name.get(name).map_or(&[], |user| &user.verifiers)
    }

    pub(crate) fn serial(&self, name: &str) -> Option<u64> {
        self.by_name.get(name).map(|user| user.serial)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(|name| &**name)
    }

    /// Replaces the user's verifiers. An empty list deletes the user.
    pub fn set(&mut self, name: Arc<str>, verifiers: Vec<Verifier>) {
        if verifiers.is_empty() {
            return drop(self.by_name.remove(&name));
        }
        let serial = self.serial(&name).unwrap_or(self.last_serial + 1);
        self.last_serial = self.last_serial.max(serial);
        self.by_name.insert(name, User { verifiers, serial });
    }

    /// The user's verifier for `mechanism`, or the strongest verifier if no mechanism is given. If there is no such
    /// verifier, returns a decoy.
    pub(crate) fn verifier(&self, name: &str, mechanism: Option<Mechanism>) -> Verifier {
        // The decoy is computed even when it is not needed, so that timing does not reveal whether the user exists.
        let decoy = Verifier::decoy(mechanism.unwrap_or(Mechanism::Sha512), name, self.decoy_secret.as_ref());
        self.get(name)
            .iter()
            .rfind(|verifier| mechanism.is_none_or(|wanted| verifier.mechanism == wanted))
            .cloned()
            .unwrap_or(decoy)
    }
}
