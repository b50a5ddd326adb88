//! Deciding one request by the ACLs, as Kafka does: some ACL must allow it, and none may deny it.

use std::net::IpAddr;

use abreast_net::access::{Acl, Operation, ResourceKind, WILDCARD};

use crate::metadata::Acls;

/// One operation that a user wants to do, from one address, on one kind of resource.
#[derive(Clone, Copy)]
pub(super) struct AccessRequest<'a> {
    pub user: &'a str,
    pub address: IpAddr,
    pub operation: Operation,
    pub kind: ResourceKind,
    /// The value of `allow.everyone.if.no.acl.found`.
    pub allows_without_acl: bool,
}

impl AccessRequest<'_> {
    /// Whether the ACL applies to this request, whatever the name of the resource. An ACL that allows an operation also
    /// allows the operations that it implies. An ACL that denies an operation denies only that one.
    fn matches(&self, acl: &Acl) -> bool {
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

    /// Whether the request is allowed on the resource with this name.
    pub fn is_allowed(&self, acls: &Acls, name: &str) -> bool {
        let mut verdicts = acls.covering(name).filter(|acl| self.matches(acl)).map(|acl| acl.allows).peekable();
        match verdicts.peek() {
            Some(_) => verdicts.all(|allows| allows),
            None => self.allows_without_acl && !acls.covering(name).any(|acl| acl.resource.kind == self.kind),
        }
    }

    /// Whether the request is allowed on at least one resource of its kind.
    pub fn is_allowed_anywhere(&self, acls: &Acls) -> bool {
        // No resource has the empty name, so only the ACLs for all names cover it.
        self.is_allowed(acls, "")
            || acls.iter().any(|acl| acl.allows && self.matches(acl) && self.is_allowed(acls, &acl.resource.name))
    }
}

#[cfg(test)]
mod tests {
    use abreast_net::access::Resource;

    use super::*;

    fn request(operation: Operation) -> AccessRequest<'static> {
        AccessRequest {
            user: "ann",
            address: [10, 0, 0, 1].into(),
            operation,
            kind: ResourceKind::Topic,
            allows_without_acl: false,
        }
    }

    #[test]
    fn a_denial_outweighs_and_only_an_allowance_implies() {
        use Operation::*;
        let acls = Acls::from(vec![
            Acl::allow("ann", Read, Resource::topic("sales.").prefixed()),
            Acl::deny("*", Read, Resource::topic("sales.secret")),
            Acl::allow("ann", All, Resource::topic("far")).at([10, 0, 0, 2].into()),
            Acl::allow("ann", All, Resource::topic("near")).at([10, 0, 0, 1].into()),
            Acl::allow("ann", All, Resource::group("*")),
            Acl::allow("bo", All, Resource::topic("*")),
        ]);
        let granted = |name| [Read, Describe, Write].map(|operation| request(operation).is_allowed(&acls, name));
        assert_eq!(granted("sales.east"), [true, true, false]);
        assert_eq!(granted("sales.secret"), [false, true, false]);
        assert_eq!([granted("sales"), granted("far"), granted("near")], [[false; 3], [false; 3], [true; 3]]);
        assert!(request(Write).is_allowed_anywhere(&acls));
        assert!(!AccessRequest { user: "cy", ..request(Write) }.is_allowed_anywhere(&acls));
    }

    #[test]
    fn only_a_resource_with_no_acl_for_anybody_can_be_open_to_all() {
        let open = AccessRequest { allows_without_acl: true, ..request(Operation::Write) };
        let mut acls = Acls::from(vec![
            Acl::allow("bo", Operation::Read, Resource::topic("sales.").prefixed()),
            Acl::allow("bo", Operation::Read, Resource::group("*")),
        ]);
        assert_eq!([open.is_allowed(&acls, "other"), open.is_allowed(&acls, "sales.east")], [true, false]);
        assert!(open.is_allowed_anywhere(&acls));
        acls.insert(Acl::allow("bo", Operation::Read, Resource::topic("*")));
        assert!(!open.is_allowed(&acls, "other") && !open.is_allowed_anywhere(&acls));
    }
}
