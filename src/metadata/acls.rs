//! The cluster's ACLs, kept by resource name so that judging a request looks only at those that could apply.

use std::sync::Arc;

use abreast_net::access::{Acl, ResourceKind, WILDCARD};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use super::quoted;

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

pub fn describe_acl(Acl { resource, user, host, operation, allows, .. }: &Acl) -> String {
    let what = match (resource.kind, resource.prefixed) {
        (ResourceKind::Cluster, _) => "the cluster".to_owned(),
        (kind, false) => format!("{kind} {}", quoted(&resource.name)),
        (kind, true) => format!("{kind}s that begin with {}", quoted(&resource.name)),
    };
    let at = if host == WILDCARD { String::new() } else { format!(" at {host}") };
    format!("user {}{at} is {} {operation} on {what}", quoted(user), if *allows { "allowed" } else { "denied" })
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

    /// Those that cover a name. Its prefixes are found by stepping back through the sorted names, past all others.
    pub fn covering<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Acl> {
        let mut rest = name;
        let by_prefix = std::iter::from_fn(move || {
            while !rest.is_empty() {
                let (found, acls) = self.by_name.get_prev(rest)?;
                let shared = found.bytes().zip(rest.bytes()).take_while(|(one, other)| one == other).count();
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

    fn all_of(rules: impl IntoIterator<Item = Acl>) -> Acls {
        Vec::from_iter(rules).into()
    }

    #[test]
    fn the_index_finds_what_a_full_scan_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut name =
            || (0..random.usize(1..5)).map(|_| ['a', 'b', 'é', 'è', '*'][random.usize(..5)]).collect::<String>();
        for _ in 0..200 {
            let resources =
                (0..30).map(|n| if n % 2 == 0 { Resource::group(name()).prefixed() } else { Resource::group(name()) });
            let acls = all_of(resources.map(|resource| Acl::allow("ann", Operation::Read, resource)));
            for asked in (0..30).map(|_| name()) {
                let scanned: OrdSet<Acl> = acls.iter().filter(|acl| acl.resource.covers(&asked)).cloned().collect();
                assert_eq!(acls.covering(&asked).cloned().collect::<OrdSet<Acl>>(), scanned, "{asked}");
            }
        }
    }
}
