//! The cluster's ACLs. They are indexed by resource name, so that authorizing a request reads only the ACLs that could
//! apply to it.

use std::sync::Arc;

use abreast_net::access::{Acl, ResourceKind, WILDCARD};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use super::quoted;

/// A set of ACLs, indexed by resource name. In JSON it is a plain list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Acl>", into = "Vec<Acl>")]
pub struct Acls {
    by_name: OrdMap<Arc<str>, OrdSet<Acl>>,
    len: usize,
}

impl From<Vec<Acl>> for Acls {
    fn from(list: Vec<Acl>) -> Acls {
        let mut acls = Acls::default();
        list.into_iter().for_each(|acl| acls.insert(acl));
        acls
    }
}

impl From<Acls> for Vec<Acl> {
    fn from(acls: Acls) -> Vec<Acl> {
        acls.iter().cloned().collect()
    }
}

/// Describes an ACL in a sentence, for operators.
pub fn describe_acl(Acl { resource, user, host, operation, allows, .. }: &Acl) -> String {
    let target = match (resource.kind, resource.prefixed) {
        (ResourceKind::Cluster, _) => "the cluster".to_owned(),
        (kind, false) => format!("{kind} {}", quoted(&resource.name)),
        (kind, true) => format!("{kind}s that begin with {}", quoted(&resource.name)),
    };
    let host_clause = if host == WILDCARD { String::new() } else { format!(" at {host}") };
    format!(
        "user {}{host_clause} is {} {operation} on {target}",
        quoted(user),
        if *allows { "allowed" } else { "denied" }
    )
}

impl Acls {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        self.by_name.values().flatten()
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        self.by_name.get(&*acl.resource.name).is_some_and(|acls| acls.contains(acl))
    }

    pub fn insert(&mut self, acl: Acl) {
        self.len +=
            usize::from(self.by_name.entry(acl.resource.name.as_str().into()).or_default().insert(acl).is_none());
    }

    pub fn remove(&mut self, acl: &Acl) {
        let Some(acls) = self.by_name.get_mut(&*acl.resource.name) else { return };
        self.len -= usize::from(acls.remove(acl).is_some());
        if acls.is_empty() {
            self.by_name.remove(&*acl.resource.name);
        }
    }

    /// The ACLs whose resource name matches `name`: exactly, as a prefix, or as the wildcard.
    ///
    /// The prefixes of `name` are found by searching backwards through the sorted names. Each step shortens the search
    /// key to the part that can still match, which skips the unrelated names.
    pub fn covering<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Acl> {
        let mut rest = name;
        let by_prefix = std::iter::from_fn(move || {
            while !rest.is_empty() {
                let (found, acls) = self.by_name.get_prev(rest)?;
                let shared = found.bytes().zip(rest.bytes()).take_while(|(left, right)| left == right).count();
                let is_prefix = shared == found.len();
                rest = &rest[..rest.floor_char_boundary(shared.saturating_sub(is_prefix.into()))];
                if is_prefix {
                    return Some(acls);
                }
            }
            None
        });
        by_prefix.chain(self.by_name.get(WILDCARD)).flatten().filter(move |acl| acl.resource.covers(name))
    }
}

#[cfg(test)]
mod tests {
    use abreast_net::access::{Operation, Resource};

    use super::*;

    fn acls_of(acls: impl IntoIterator<Item = Acl>) -> Acls {
        Vec::from_iter(acls).into()
    }

    #[test]
    fn the_index_finds_what_a_full_scan_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut name =
            || (0..random.usize(1..5)).map(|_| ['a', 'b', 'é', 'è', '*'][random.usize(..5)]).collect::<String>();
        for _ in 0..200 {
            let resources =
                (0..30).map(|n| if n % 2 == 0 { Resource::group(name()).prefixed() } else { Resource::group(name()) });
            let acls = acls_of(resources.map(|resource| Acl::allow("ann", Operation::Read, resource)));
            for requested in (0..30).map(|_| name()) {
                let scanned: OrdSet<Acl> = acls.iter().filter(|acl| acl.resource.covers(&requested)).cloned().collect();
                assert_eq!(acls.covering(&requested).cloned().collect::<OrdSet<Acl>>(), scanned, "{requested}");
            }
        }
    }
}
