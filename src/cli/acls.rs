//! `abreast acls`

use std::net::IpAddr;

use abreast_client::{Acl, Client, Operation, Resource, ResourceKind};
use anyhow::ensure;
use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;

use super::options::Connection;
use super::output::{self, note, printable};

#[derive(Args)]
pub(super) struct Acls {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Action {
    /// Allow, or deny, each of the operations on each of the resources
    #[command(after_help = "Examples:\n  abreast acls add --user shop --producer --topic orders\n  \
                            abreast acls add --user billing --consumer --topic orders --group billing\n  \
                            abreast acls add --user grafana --operation describe --cluster")]
    Add(Rules),
    /// Remove what `add` with the same options adds
    Remove(Rules),
    /// List the ACLs
    List {
        /// Only those that apply to this user
        #[arg(long)]
        user: Option<String>,
        /// Only those that cover this topic
        #[arg(long)]
        topic: Option<String>,
        /// Only those that cover this group
        #[arg(long, conflicts_with = "topic")]
        group: Option<String>,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").required(true).multiple(true)), group(ArgGroup::new("where").required(true).multiple(true)))]
struct Rules {
    /// The user's name, or '*' for all
    #[arg(long, required = true)]
    user: Vec<String>,
    /// all, read, write, create, delete, alter, describe, describe-configs or alter-configs
    #[arg(long, value_parser = operation, value_delimiter = ',', group = "what")]
    operation: Vec<Operation>,
    /// What a producer needs: write, describe and create on the topics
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
    /// The cluster as a whole
    #[arg(long, group = "where")]
    cluster: bool,
    /// The topics and groups stand for all whose names begin so
    #[arg(long)]
    prefixed: bool,
    /// Only for clients at this address
    #[arg(long, value_name = "IP")]
    host: Option<IpAddr>,
    /// Forbid it, whatever other ACLs allow
    #[arg(long)]
    deny: bool,
}

fn operation(text: &str) -> Result<Operation, &'static str> {
    let is_it = |known: &Operation| known.to_string().eq_ignore_ascii_case(&text.trim().replace(['-', '_'], ""));
    Operation::EACH.iter().copied().find(is_it).ok_or("--help lists the operations")
}

fn user_name(given: &str) -> &str {
    given.strip_prefix("User:").unwrap_or(given)
}

impl Rules {
    fn acls(&self) -> anyhow::Result<Vec<Acl>> {
        use Operation::*;
        let topics = self.topic.iter().map(Resource::topic);
        let named = topics
            .chain(self.group.iter().map(Resource::group))
            .map(|it| if self.prefixed && it.name != "*" { it.prefixed() } else { it });
        let mut acls = Vec::new();
        for resource in named.chain(self.cluster.then(Resource::cluster)) {
            let usual: &[(bool, &[Operation])] = match resource.kind {
                ResourceKind::Topic => {
                    &[(self.producer, &[Write, Describe, Create]), (self.consumer, &[Read, Describe])]
                }
                ResourceKind::Group => &[(self.consumer, &[Read])],
                _ => &[],
            };
            let operations: Vec<_> =
                usual.iter().filter(|(is_asked, _)| *is_asked).flat_map(|(_, it)| *it).chain(&self.operation).collect();
            ensure!(!operations.is_empty(), "give an --operation for the {}", resource.kind);
            for (user, &operation) in
                self.user.iter().flat_map(|user| operations.iter().map(move |&it| (user_name(user), it)))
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
                Action::Add(rules) => {
                    let added = rules.acls()?;
                    admin.add_acls(added.clone()).await?;
                    if rules.consumer && rules.group.is_empty() {
                        note("note: reading as a member of a group also takes --group");
                    }
                    added
                }
                Action::Remove(rules) => {
                    let (mut doomed, named) = (admin.list_acls().await?, rules.acls()?);
                    doomed.retain(|acl| named.contains(acl));
                    ensure!(!doomed.is_empty(), "there is no such ACL; `abreast acls list` shows those that there are");
                    admin.remove_acls(doomed.clone()).await?;
                    note("These are removed:");
                    doomed
                }
                Action::List { user, topic, group } => {
                    let (mut acls, about) =
                        (admin.list_acls().await?, topic.map(Resource::topic).or(group.map(Resource::group)));
                    acls.retain(|acl| {
                        user.as_ref().is_none_or(|user| [user_name(user), "*"].contains(&acl.user.as_str()))
                    });
                    acls.retain(|acl| {
                        about.as_ref().is_none_or(|it| it.kind == acl.resource.kind && acl.resource.covers(&it.name))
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
            Resource { kind, name, prefixed: true, .. } => format!("{kind} prefix {}", printable(name)),
            Resource { kind, name, .. } => format!("{kind} {}", printable(name)),
        };
        [printable(&acl.user), permission(acl).into(), acl.operation.to_string(), resource, acl.host.clone()]
    });
    output::table(["User", "Permission", "Operation", "Resource", "Host"], rows)
}
