//! DescribeAcls, CreateAcls and DeleteAcls.

use std::collections::BTreeMap;

use crate::controller::AdminChange;
use abreast_net::Refusal;
use abreast_net::access::{Acl, Operation, Resource, ResourceKind};
use futures_util::future::join_all;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{CreateAclsResponse, DeleteAclsResponse, DescribeAclsResponse};
use kafka_protocol::protocol::StrBytes;

use super::connection::Connection;
use super::convert::{self, WAIT_MILLIS};
use super::requests::{AclFields, CreateAcls, DeleteAcls, DescribeAcls};
use crate::access::ResourceRef;

/// In a filter, for any of the numbers below.
const ANY: i8 = 1;
// Kinds of resource.
const TOPIC: i8 = 2;
const GROUP: i8 = 3;
const CLUSTER: i8 = 4;
// Kinds of pattern. The first is for filters, and finds all that bear on a name.
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
// Permissions.
const DENY: i8 = 2;
const ALLOW: i8 = 3;

const USER: &str = "User:";
/// Each is a pass over all the ACLs.
const MOST_FILTERS: usize = 1000;

fn kind_number(resource: &Resource) -> i8 {
    match resource.kind {
        ResourceKind::Topic => TOPIC,
        ResourceKind::Group => GROUP,
        _ => CLUSTER,
    }
}

fn pattern_number(resource: &Resource) -> i8 {
    if resource.prefixed { PREFIXED } else { LITERAL }
}

fn permission_number(acl: &Acl) -> i8 {
    if acl.allows { ALLOW } else { DENY }
}

fn principal(acl: &Acl) -> StrBytes {
    convert::text(format_args!("{USER}{}", acl.user))
}

impl AclFields {
    fn to_acl(&self) -> Result<Acl, Refusal> {
        let name = self.name.as_deref().unwrap_or_default();
        let mut resource = match self.kind {
            TOPIC => Resource::topic(name),
            GROUP => Resource::group(name),
            CLUSTER => Resource::cluster(),
            _ => return Err(convert::invalid("only topics, groups and the cluster have ACLs")),
        };
        (resource.name, resource.prefixed) = (name.into(), self.pattern == PREFIXED);
        let user = self.principal.as_deref().and_then(|principal| principal.strip_prefix(USER));
        let user = user.ok_or_else(|| convert::invalid("a principal is User:NAME"))?;
        let operation = Operation::EACH.iter().copied().find(|&it| convert::operation_number(it) == self.operation);
        let mut acl = match (operation, self.pattern, self.permission) {
            (Some(operation), LITERAL | PREFIXED, ALLOW) => Acl::allow(user, operation, resource),
            (Some(operation), LITERAL | PREFIXED, DENY) => Acl::deny(user, operation, resource),
            _ => {
                return Err(convert::invalid(
                    "an ACL has one operation, one permission, and a literal or prefixed name",
                ));
            }
        };
        acl.host = self.host.as_deref().unwrap_or_default().into();
        Ok(acl)
    }

    fn finds(&self, acl: &Acl) -> bool {
        let resource = &acl.resource;
        let is_named = self
            .name
            .as_deref()
            .is_none_or(|name| if self.pattern == MATCH { resource.covers(name) } else { resource.name == name });
        is_named
            && [ANY, kind_number(resource)].contains(&self.kind)
            && [ANY, MATCH, pattern_number(resource)].contains(&self.pattern)
            && self.principal.as_deref().is_none_or(|principal| principal.strip_prefix(USER) == Some(&acl.user))
            && self.host.as_deref().is_none_or(|host| {
                host == acl.host || host.parse::<std::net::IpAddr>().is_ok_and(|ip| acl.host.parse() == Ok(ip))
            })
            && [ANY, convert::operation_number(acl.operation)].contains(&self.operation)
            && [ANY, permission_number(acl)].contains(&self.permission)
    }
}

impl Connection {
    pub(super) fn describe_acls(&self, DescribeAcls(filter): DescribeAcls) -> DescribeAclsResponse {
        let (listed, mut by_resource) = (self.session.describe_cluster(), BTreeMap::<_, Vec<_>>::new());
        for acl in listed.iter().flat_map(|image| image.acls.iter()).filter(|acl| filter.finds(acl)) {
            let described =
                AclDescription::default().with_principal(principal(acl)).with_host(convert::text(&acl.host));
            let described = described.with_operation(convert::operation_number(acl.operation));
            by_resource.entry(&acl.resource).or_default().push(described.with_permission_type(permission_number(acl)));
        }
        let resources = by_resource.into_iter().map(|(resource, acls)| {
            DescribeAclsResource::default()
                .with_resource_type(kind_number(resource))
                .with_resource_name(convert::text(&resource.name))
                .with_pattern_type(pattern_number(resource))
                .with_acls(acls)
        });
        DescribeAclsResponse::default()
            .with_error_code(convert::code(&listed))
            .with_error_message(convert::message(&listed))
            .with_resources(resources.collect())
    }

    pub(super) async fn create_acls(&self, request: CreateAcls) -> CreateAclsResponse {
        let create = async |fields: &AclFields| {
            let creating = async {
                self.session.check(Operation::Alter, ResourceRef::Cluster)?;
                self.change(
                    AdminChange::AlterAcls { add: vec![fields.to_acl()?], remove: Vec::new() },
                    WAIT_MILLIS,
                    false,
                )
                .await
            };
            let outcome = creating.await;
            AclCreationResult::default()
                .with_error_code(convert::code(&outcome))
                .with_error_message(convert::message(&outcome))
        };
        CreateAclsResponse::default().with_results(join_all(request.acls.iter().map(create)).await)
    }

    /// An ACL that several filters find is shown under the first.
    pub(super) async fn delete_acls(&self, request: DeleteAcls) -> DeleteAclsResponse {
        let mut found: Vec<Vec<Acl>> = Vec::new();
        let deleting = async {
            self.session.check(Operation::Alter, ResourceRef::Cluster)?;
            if request.filters.len() > MOST_FILTERS {
                return Err(convert::invalid(format!("one request has at most {MOST_FILTERS} filters")));
            }
            let mut left: Vec<Acl> = self.session.image().acls.iter().cloned().collect();
            for filter in &request.filters {
                found.push(left.extract_if(.., |acl| filter.finds(acl)).collect());
                tokio::task::yield_now().await;
            }
            self.change(AdminChange::AlterAcls { add: Vec::new(), remove: found.concat() }, WAIT_MILLIS, false).await
        };
        let outcome = deleting.await;
        let shown = |acl: &Acl| {
            DeleteAclsMatchingAcl::default()
                .with_error_message(None)
                .with_resource_type(kind_number(&acl.resource))
                .with_resource_name(convert::text(&acl.resource.name))
                .with_pattern_type(pattern_number(&acl.resource))
                .with_principal(principal(acl))
                .with_host(convert::text(&acl.host))
                .with_operation(convert::operation_number(acl.operation))
                .with_permission_type(permission_number(acl))
        };
        let results = (0..request.filters.len()).map(|at| {
            DeleteAclsFilterResult::default()
                .with_error_code(convert::code(&outcome))
                .with_error_message(convert::message(&outcome))
                .with_matching_acls(
                    found.get(at).filter(|_| outcome.is_ok()).into_iter().flatten().map(shown).collect(),
                )
        });
        DeleteAclsResponse::default().with_filter_results(results.collect())
    }
}
