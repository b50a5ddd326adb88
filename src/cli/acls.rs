//! `abreast acls`: adds, removes and lists ACLs.

use std::net::IpAddr;

use abreast_client::{Acl, Client, Operation, Resource, ResourceKind};
use anyhow::ensure;
use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;

use super::options::ConnectionOptions;
use super::output::{self, escape_name, note};

/// The options of `abreast acls`.
#[derive(Args)]
pub(super) struct Acls {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The subcommands of `abreast acls`.
#[derive(Subcommand)]
enum Action {
    /// Allow, or deny, each of the operations on each of the resources
    #[command(after_help = "Examples:\n  abreast acls add --user shop --producer --topic orders\n  \
                            abreast acls add --user billing --consumer --topic orders --group billing\n  \
                            abreast acls add --user grafana --operation describe --cluster")]
    Add(AclOptions),
    /// Remove the ACLs that `add` creates with the same options
    Remove(AclOptions),
    /// List the ACLs
    List {
        /// Only the ACLs that apply to this user
        #[arg(long)]
        user: Option<String>,
        /// Only the ACLs that cover this topic
        #[arg(long)]
        topic: Option<String>,
        /// Only the ACLs that cover this group
        #[arg(long, conflicts_with = "topic")]
        group: Option<String>,
    },
}

/// The options that describe a set of ACLs to add or remove.
#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true).multiple(true)), group(ArgGroup::new("where").required(true).multiple(true)))]
struct AclOptions {
    /// The user's name, or '*' for all
    #[arg(long, required = true)]
    user: Vec<String>,
    /// all, read, write, create, delete, alter, describe, describe-configs or alter-configs
    #[arg(long, value_parser = parse_operation, value_delimiter = ',', group = "what")]
    operation: Vec<Operation>,
    /// What a producer needs: write, describe and create on the topics, and write and describe on the transactional ids
    #[arg(long, group = "what", requires = "topic")]
    producer: bool,
    /// What a consumer needs: read and describe on the topics, and read on the groups
    #[arg(long, group = "what", requires = "topic")]
    consumer: bool,
    /// A topic, or '*' for all
    #[arg(long, group = "where")]
    topic: Vec<String>,
    /// A consumer group, or '*' for all
    #[arg(long, group = "where")]
    group: Vec<String>,
    /// A transactional id, or '*' for all
    #[arg(long, value_name = "ID", group = "where")]
    transactional_id: Vec<String>,
    /// The cluster as a whole
    #[arg(long, group = "where")]
    cluster: bool,
    /// Treat the names of topics, groups and transactional ids as prefixes
    #[arg(long)]
    prefixed: bool,
    /// Only for clients at this address
    #[arg(long, value_name = "IP")]
    host: Option<IpAddr>,
    /// Deny the operations, even if other ACLs allow them
    #[arg(long)]
    deny: bool,
}

fn parse_operation(text: &str) -> Result<Operation, &'static str> {
    let is_match = |known: &Operation| known.to_string().eq_ignore_ascii_case(&text.trim().replace(['-', '_'], ""));
    Operation::EACH.iter().copied().find(is_match).ok_or("--help lists the operations")
}

fn user_name(principal: &str) -> &str {
    principal.strip_prefix("User:").unwrap_or(principal)
}

impl AclOptions {
    fn acls(&self) -> anyhow::Result<Vec<Acl>> {
        use Operation::*;
        let topics = self.topic.iter().map(Resource::topic);
        let named = topics
            .chain(self.group.iter().map(Resource::group))
            .chain(self.transactional_id.iter().map(Resource::transactional_id))
            .map(|resource| if self.prefixed && resource.name != "*" { resource.prefixed() } else { resource });
        let mut acls = Vec::new();
        for resource in named.chain(self.cluster.then(Resource::cluster)) {
            let presets: &[(bool, &[Operation])] = match resource.kind {
                ResourceKind::Topic => {
                    &[(self.producer, &[Write, Describe, Create]), (self.consumer, &[Read, Describe])]
                }
                ResourceKind::Group => &[(self.consumer, &[Read])],
                ResourceKind::TransactionalId => &[(self.producer, &[Write, Describe])],
                _ => &[],
            };
            let operations: Vec<_> = presets
                .iter()
                .filter(|(is_selected, _)| *is_selected)
                .flat_map(|(_, operations)| *operations)
                .chain(&self.operation)
                .collect();
            ensure!(!operations.is_empty(), "give an --operation for the {}", resource.kind);
            for (user, &operation) in
                self.user.iter().flat_map(|user| operations.iter().map(move |&operation| (user_name(user), operation)))
            {
                let acl = if self.deny { Acl::deny } else { Acl::allow }(user, operation, resource.clone());
                acls.push(self.host.into_iter().fold(acl, Acl::at));
            }
        }
        acls.sort();
        acls.dedup();
        Ok(acls)
    }
}

impl Acls {
    pub async fn run(self) -> anyhow::Result<()> {
        let work = async |client: &Client| {
            let admin = client.admin();
            let acls = match self.action {
                Action::Add(options) => {
                    let added = options.acls()?;
                    admin.add_acls(added.clone()).await?;
                    if options.consumer && options.group.is_empty() {
                        note("note: reading as a member of a group also needs an ACL with --group");
                    }
                    added
                }
                Action::Remove(options) => {
                    let mut removed = admin.list_acls().await?;
                    let named = options.acls()?;
                    removed.retain(|acl| named.contains(acl));
                    ensure!(!removed.is_empty(), "there is no such ACL; `abreast acls list` shows the existing ACLs");
                    admin.remove_acls(removed.clone()).await?;
                    note("These ACLs are removed:");
                    removed
                }
                Action::List { user, topic, group } => {
                    let mut acls = admin.list_acls().await?;
                    let resource = topic.map(Resource::topic).or(group.map(Resource::group));
                    acls.retain(|acl| {
                        user.as_ref().is_none_or(|user| [user_name(user), "*"].contains(&acl.user.as_str()))
                    });
                    acls.retain(|acl| {
                        resource.as_ref().is_none_or(|resource| {
                            resource.kind == acl.resource.kind && acl.resource.covers(&resource.name)
                        })
                    });
                    acls
                }
            };
            Ok(print(acls, self.connection.json)?)
        };
        self.connection.with_client(work).await
    }
}

fn print(acls: Vec<Acl>, json: bool) -> std::io::Result<()> {
    let permission = |acl: &Acl| if acl.allows { "allow" } else { "deny" };
    if json {
        let acls = acls.iter().map(|acl| {
            json!({
                "user": acl.user, "host": acl.host, "permission": permission(acl), "operation": acl.operation.to_string(),
                "resource": acl.resource.kind.to_string(), "name": acl.resource.name, "prefixed": acl.resource.prefixed,
            })
        });
        return output::line(json!({"acls": acls.collect::<Vec<_>>()}));
    }
    let rows = acls.iter().map(|acl| {
        let resource = match &acl.resource {
            Resource { kind: ResourceKind::Cluster, .. } => "cluster".into(),
            Resource { kind, name, prefixed: true, .. } => format!("{kind} prefix {}", escape_name(name)),
            Resource { kind, name, .. } => format!("{kind} {}", escape_name(name)),
        };
        [escape_name(&acl.user), permission(acl).into(), acl.operation.to_string(), resource, acl.host.clone()]
    });
    output::table(["User", "Permission", "Operation", "Resource", "Host"], rows)
}
