//! The cluster's ACLs, kept by resource name so that judging a request looks only at those that could apply.

use std::net::IpAddr;
use std::sync::Arc;

use abreast_net::access::{Acl, Operation, ResourceKind, WILDCARD};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::controller::shown;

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

/// What one client wants to do.
#[derive(Clone, Copy)]
pub(super) struct Wish<'a> {
    pub user: &'a str,
    pub address: IpAddr,
    pub operation: Operation,
    pub kind: ResourceKind,
}

impl Wish<'_> {
    /// Whether the ACL speaks of it, whatever the resource's name. Only one that allows implies anything further.
    fn meets(&self, acl: &Acl) -> bool {
        use Operation::*;
        let is_implied = matches!(
            (acl.operation, self.operation),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        acl.resource.kind == self.kind
            && (acl.user == self.user || acl.user == WILDCARD)
            && (acl.operation == self.operation || acl.operation == All || (acl.allows && is_implied))
            && (acl.host == WILDCARD || acl.host.parse() == Ok(self.address))
    }
}

pub fn describe_acl(Acl { resource, user, host, operation, allows, .. }: &Acl) -> String {
    let what = match (resource.kind, resource.prefixed) {
        (ResourceKind::Cluster, _) => "the cluster".to_owned(),
        (kind, false) => format!("{kind} {}", shown(&resource.name)),
        (kind, true) => format!("{kind}s that begin with {}", shown(&resource.name)),
    };
    let at = if host == WILDCARD { String::new() } else { format!(" at {host}") };
    format!("user {}{at} is {} {operation} on {what}", shown(user), if *allows { "allowed" } else { "denied" })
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
    fn about<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Acl> {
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

    pub(super) fn grant(&self, wish: Wish<'_>, name: &str) -> bool {
        let mut verdicts = self.about(name).filter(|acl| wish.meets(acl)).map(|acl| acl.allows).peekable();
        verdicts.peek().is_some() && verdicts.all(|allows| allows)
    }

    /// On at least one resource of its kind.
    pub(super) fn grant_anywhere(&self, wish: Wish<'_>) -> bool {
        self.iter().any(|acl| acl.allows && wish.meets(acl) && self.grant(wish, &acl.resource.name))
    }
}

#[cfg(test)]
mod tests {
    use abreast_net::access::Resource;

    use super::*;

    fn wish(operation: Operation) -> Wish<'static> {
        Wish { user: "ann", address: [10, 0, 0, 1].into(), operation, kind: ResourceKind::Topic }
    }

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
                assert_eq!(acls.about(&asked).cloned().collect::<OrdSet<Acl>>(), scanned, "{asked}");
            }
        }
    }

    #[test]
    fn a_denial_outweighs_and_only_an_allowance_implies() {
        use Operation::*;
        let acls = all_of([
            Acl::allow("ann", Read, Resource::topic("sales.").prefixed()),
            Acl::deny("*", Read, Resource::topic("sales.secret")),
            Acl::allow("ann", All, Resource::topic("far")).at([10, 0, 0, 2].into()),
            Acl::allow("ann", All, Resource::topic("near")).at([10, 0, 0, 1].into()),
            Acl::allow("ann", All, Resource::group("*")),
            Acl::allow("bo", All, Resource::topic("*")),
        ]);
        let granted = |name| [Read, Describe, Write].map(|operation| acls.grant(wish(operation), name));
        assert_eq!(granted("sales.east"), [true, true, false]);
        assert_eq!(granted("sales.secret"), [false, true, false]);
        assert_eq!([granted("sales"), granted("far"), granted("near")], [[false; 3], [false; 3], [true; 3]]);
        assert!(acls.grant_anywhere(wish(Write)) && !acls.grant_anywhere(Wish { user: "cy", ..wish(Write) }));
    }
}
