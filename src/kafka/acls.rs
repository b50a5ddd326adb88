//! DescribeAcls, CreateAcls and DeleteAcls.

use std::collections::BTreeMap;

use abreast_net::Refusal;
use abreast_net::access::{Acl, Operation, Resource, ResourceKind};
use futures_util::future::join_all;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{CreateAclsResponse, DeleteAclsResponse, DescribeAclsResponse};
use kafka_protocol::protocol::StrBytes;

use super::connection::Connection;
use super::convert::{self, DEFAULT_TIMEOUT_MS};
use super::requests::{AclFields, CreateAcls, DeleteAcls, DescribeAcls};
use crate::access::ResourceRef;
use crate::controller::AdminChange;

/// In a filter, this matches every resource type, pattern type, operation or permission type.
const ANY: i8 = 1;
// Resource types.
const TOPIC: i8 = 2;
const GROUP: i8 = 3;
const CLUSTER: i8 = 4;
const TRANSACTIONAL_ID: i8 = 5;
// Pattern types. `MATCH` is only for filters, and finds every ACL that applies to a name.
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
// Permission types.
const DENY: i8 = 2;
const ALLOW: i8 = 3;

const USER_PREFIX: &str = "User:";
/// The limit on the filters in one DeleteAcls request. Each filter takes a pass over all the ACLs.
const MAX_FILTERS: usize = 1000;

fn resource_type(resource: &Resource) -> i8 {
    match resource.kind {
        ResourceKind::Topic => TOPIC,
        ResourceKind::Group => GROUP,
        ResourceKind::TransactionalId => TRANSACTIONAL_ID,
        _ => CLUSTER,
    }
}

fn pattern_type(resource: &Resource) -> i8 {
    if resource.prefixed { PREFIXED } else { LITERAL }
}

fn permission_type(acl: &Acl) -> i8 {
    if acl.allows { ALLOW } else { DENY }
}

fn principal(acl: &Acl) -> StrBytes {
    convert::text(format_args!("{USER_PREFIX}{}", acl.user))
}

impl AclFields {
    fn to_acl(&self) -> Result<Acl, Refusal> {
        let name = self.resource_name.as_deref().unwrap_or_default();
        let mut resource = match self.resource_type {
            TOPIC => Resource::topic(name),
            GROUP => Resource::group(name),
            CLUSTER => Resource::cluster(),
            TRANSACTIONAL_ID => Resource::transactional_id(name),
            _ => {
                return Err(convert::invalid_request(
                    "only topics, groups, transactional ids and the cluster have ACLs",
                ));
            }
        };
        resource.name = name.into();
        resource.prefixed = self.pattern_type == PREFIXED;
        let user = self.principal.as_deref().and_then(|principal| principal.strip_prefix(USER_PREFIX));
        let user = user.ok_or_else(|| convert::invalid_request("a principal is User:NAME"))?;
        let operation =
            Operation::EACH.iter().copied().find(|&operation| convert::operation_number(operation) == self.operation);
        let mut acl = match (operation, self.pattern_type, self.permission_type) {
            (Some(operation), LITERAL | PREFIXED, ALLOW) => Acl::allow(user, operation, resource),
            (Some(operation), LITERAL | PREFIXED, DENY) => Acl::deny(user, operation, resource),
            _ => {
                return Err(convert::invalid_request(
                    "an ACL has one operation, one permission, and a literal or prefixed name",
                ));
            }
        };
        acl.host = self.host.as_deref().unwrap_or_default().into();
        Ok(acl)
    }

    fn matches(&self, acl: &Acl) -> bool {
        let resource = &acl.resource;
        let name_matches = self
            .resource_name
            .as_deref()
            .is_none_or(|name| if self.pattern_type == MATCH { resource.covers(name) } else { resource.name == name });
        name_matches
            && [ANY, resource_type(resource)].contains(&self.resource_type)
            && [ANY, MATCH, pattern_type(resource)].contains(&self.pattern_type)
            && self.principal.as_deref().is_none_or(|principal| principal.strip_prefix(USER_PREFIX) == Some(&acl.user))
            && self.host.as_deref().is_none_or(|host| {
                host == acl.host || host.parse::<std::net::IpAddr>().is_ok_and(|ip| acl.host.parse() == Ok(ip))
            })
            && [ANY, convert::operation_number(acl.operation)].contains(&self.operation)
            && [ANY, permission_type(acl)].contains(&self.permission_type)
    }
}

impl Connection {
    pub(super) fn describe_acls(&self, DescribeAcls(filter): DescribeAcls) -> DescribeAclsResponse {
        let listed = self.session.describe_cluster();
        let mut by_resource = BTreeMap::<_, Vec<_>>::new();
        for acl in listed.iter().flat_map(|image| image.acls.iter()).filter(|acl| filter.matches(acl)) {
            let described =
                AclDescription::default().with_principal(principal(acl)).with_host(convert::text(&acl.host));
            let described = described.with_operation(convert::operation_number(acl.operation));
            by_resource.entry(&acl.resource).or_default().push(described.with_permission_type(permission_type(acl)));
        }
        let resources = by_resource.into_iter().map(|(resource, acls)| {
            DescribeAclsResource::default()
                .with_resource_type(resource_type(resource))
                .with_resource_name(convert::text(&resource.name))
                .with_pattern_type(pattern_type(resource))
                .with_acls(acls)
        });
        DescribeAclsResponse::default()
            .with_error_code(convert::error_code(&listed))
            .with_error_message(convert::error_message(&listed))
            .with_resources(resources.collect())
    }

    pub(super) async fn create_acls(&self, request: CreateAcls) -> CreateAclsResponse {
        let create = async |fields: &AclFields| {
            let creating = async {
                self.session.check(Operation::Alter, ResourceRef::Cluster)?;
                self.apply_change(
                    AdminChange::AlterAcls { add: vec![fields.to_acl()?], remove: Vec::new() },
                    DEFAULT_TIMEOUT_MS,
                    false,
                )
                .await
            };
            let outcome = creating.await;
            AclCreationResult::default()
                .with_error_code(convert::error_code(&outcome))
                .with_error_message(convert::error_message(&outcome))
        };
        CreateAclsResponse::default().with_results(join_all(request.creations.iter().map(create)).await)
    }

    /// An ACL that matches several filters is listed only under the first of them.
    pub(super) async fn delete_acls(&self, request: DeleteAcls) -> DeleteAclsResponse {
        let mut matched: Vec<Vec<Acl>> = Vec::new();
        let deleting = async {
            self.session.check(Operation::Alter, ResourceRef::Cluster)?;
            if request.filters.len() > MAX_FILTERS {
                return Err(convert::invalid_request(format!("one request has at most {MAX_FILTERS} filters")));
            }
            let mut remaining: Vec<Acl> = self.session.image().acls.iter().cloned().collect();
            for filter in &request.filters {
                matched.push(remaining.extract_if(.., |acl| filter.matches(acl)).collect());
                tokio::task::yield_now().await;
            }
            self.apply_change(
                AdminChange::AlterAcls { add: Vec::new(), remove: matched.concat() },
                DEFAULT_TIMEOUT_MS,
                false,
            )
            .await
        };
        let outcome = deleting.await;
        let describe = |acl: &Acl| {
            DeleteAclsMatchingAcl::default()
                .with_error_message(None)
                .with_resource_type(resource_type(&acl.resource))
                .with_resource_name(convert::text(&acl.resource.name))
                .with_pattern_type(pattern_type(&acl.resource))
                .with_principal(principal(acl))
                .with_host(convert::text(&acl.host))
                .with_operation(convert::operation_number(acl.operation))
                .with_permission_type(permission_type(acl))
        };
        let results = (0..request.filters.len()).map(|index| {
            DeleteAclsFilterResult::default()
                .with_error_code(convert::error_code(&outcome))
                .with_error_message(convert::error_message(&outcome))
                .with_matching_acls(
                    matched.get(index).filter(|_| outcome.is_ok()).into_iter().flatten().map(describe).collect(),
                )
        });
        DeleteAclsResponse::default().with_filter_results(results.collect())
    }
}
