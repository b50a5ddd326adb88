//! The users who have passwords. One who has only a certificate needs no entry.

use std::sync::Arc;

use abreast_net::scram::{DecoySecret, Mechanism, Verifier};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct User {
    verifiers: Vec<Verifier>,
    /// Tells it from any deleted user of the same name.
    serial: u64,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Users {
    by_name: OrdMap<Arc<str>, User>,
    last_serial: u64,
    /// The same on every node, so that none gives away who does not exist by making up another salt than the rest. It
    /// is drawn with the first user.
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

    /// The weakest mechanism first. Empty if there is no such user.
    pub fn get(&self, name: &str) -> &[Verifier] {
        self.by_name.get(name).map_or(&[], |user| &user.verifiers)
    }

    pub(crate) fn serial(&self, name: &str) -> Option<u64> {
        self.by_name.get(name).map(|user| user.serial)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(|name| &**name)
    }

    pub fn set(&mut self, name: Arc<str>, verifiers: Vec<Verifier>) {
        if verifiers.is_empty() {
            return drop(self.by_name.remove(&name));
        }
        let serial = self.serial(&name).unwrap_or(self.last_serial + 1);
        self.last_serial = self.last_serial.max(serial);
        self.by_name.insert(name, User { verifiers, serial });
    }

    /// For this mechanism, or the strongest that the user has, or else a decoy.
    pub(crate) fn verifier(&self, name: &str, mechanism: Option<Mechanism>) -> Verifier {
        // It is made in either case, so that the time taken tells nothing.
        let decoy = Verifier::decoy(mechanism.unwrap_or(Mechanism::Sha512), name, self.decoy_secret.as_ref());
        self.get(name)
            .iter()
            .rfind(|it| mechanism.is_none_or(|wanted| it.mechanism == wanted))
            .cloned()
            .unwrap_or(decoy)
    }
}
