//! ACLs, as in Kafka's model of authorization. `abreast-client` re-exports these types.

use std::fmt;
use std::net::IpAddr;

use rkyv::{Archive, Deserialize, Serialize};

/// Matches every user, every host or every resource name.
pub const WILDCARD: &str = "*";
/// The resource name of the cluster in Kafka's tools.
pub const CLUSTER_NAME: &str = "kafka-cluster";

/// Derives the traits of a type that is both sent on the wire and stored in the cluster's metadata.
macro_rules! stored {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Archive, Serialize, Deserialize)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        $item
    )*};
}

stored! {
    /// What an [`Acl`] allows or denies.
    #[derive(Copy)]
    pub enum Operation {
        /// Every operation.
        All,
        /// Reading a topic's records, or being a member of a group and committing its offsets.
        Read,
        /// Writing to a topic, or using a transactional id.
        Write,
        /// Creating a topic. On the cluster: creating any topic.
        Create,
        /// Deleting a topic or its records, or a group or its offsets.
        Delete,
        /// Adding partitions to a topic. On the cluster: holding elections, and changing moves, nodes, users and ACLs.
        Alter,
        /// Seeing the resource and its offsets. Allowing `Read`, `Write`, `Delete` or `Alter` allows this too.
        Describe,
        /// Accepted because Kafka's tools use it, but grants nothing. Only a node's certificate gives a node's rights.
        ClusterAction,
        /// Seeing settings. Allowing `AlterConfigs` allows this too.
        DescribeConfigs,
        /// Changing settings.
        AlterConfigs,
        /// Getting a producer id, which `Write` on any topic also allows.
        IdempotentWrite,
    }

    /// The type of a [`Resource`].
    #[derive(Copy)]
    pub enum ResourceKind {
        /// A topic.
        Topic,
        /// A consumer group.
        Group,
        /// The cluster as a whole.
        Cluster,
        /// A transactional id. It needs feature level 2, and is never sent to a client of the first release.
        TransactionalId,
    }

    /// The topics, groups, transactional ids or cluster that an [`Acl`] applies to.
    pub struct Resource {
        /// The type of the resource.
        pub kind: ResourceKind,
        /// The resource's name, or `*` for every resource of this kind.
        pub name: String,
        /// If true, `name` is a prefix, and matches every resource whose name starts with it.
        pub prefixed: bool,
    }

    /// One access control entry. An operation is refused unless an ACL allows it, and an ACL that denies it overrides
    /// every ACL that allows it.
    pub struct Acl {
        /// The resource that the ACL applies to.
        pub resource: Resource,
        /// The user's name, or `*` for every user.
        pub user: String,
        /// The client's IP address, or `*` for every address.
        pub host: String,
        /// The operation that is allowed or denied.
        pub operation: Operation,
        /// True if the ACL allows the operation, and false if it denies the operation.
        pub allows: bool,
    }
}

impl Operation {
    /// Every operation, in the order of Kafka's codes, which start at 2.
    #[doc(hidden)]
    pub const EACH: &[Operation] = {
        use Operation::*;
        &[
            All,
            Read,
            Write,
            Create,
            Delete,
            Alter,
            Describe,
            ClusterAction,
            DescribeConfigs,
            AlterConfigs,
            IdempotentWrite,
        ]
    };
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl fmt::Display for ResourceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            ResourceKind::Topic => "topic",
            ResourceKind::Group => "group",
            ResourceKind::Cluster => "cluster",
            ResourceKind::TransactionalId => "transactional id",
        })
    }
}

impl Resource {
    /// One topic, or every topic if the name is `*`.
    pub fn topic(name: impl Into<String>) -> Resource {
        Resource { kind: ResourceKind::Topic, name: name.into(), prefixed: false }
    }

    /// One group, or every group if the name is `*`.
    pub fn group(name: impl Into<String>) -> Resource {
        Resource { kind: ResourceKind::Group, name: name.into(), prefixed: false }
    }

    /// One transactional id, or every transactional id if the name is `*`.
    pub fn transactional_id(name: impl Into<String>) -> Resource {
        Resource { kind: ResourceKind::TransactionalId, name: name.into(), prefixed: false }
    }

    /// The cluster as a whole.
    pub fn cluster() -> Resource {
        Resource { kind: ResourceKind::Cluster, name: CLUSTER_NAME.into(), prefixed: false }
    }

    /// Treats the name as a prefix, which matches every resource whose name starts with it.
    #[must_use]
    pub fn prefixed(self) -> Resource {
        Resource { prefixed: true, ..self }
    }

    /// Whether this matches the resource of the same kind that has this name.
    pub fn covers(&self, name: &str) -> bool {
        if self.prefixed { name.starts_with(&self.name) } else { self.name == name || self.name == WILDCARD }
    }
}

impl Acl {
    /// Allows a user the operation, from any address. The user `*` means every user.
    pub fn allow(user: impl Into<String>, operation: Operation, resource: Resource) -> Acl {
        Acl { resource, user: user.into(), host: WILDCARD.into(), operation, allows: true }
    }

    /// Denies a user the operation, even if other ACLs allow it.
    pub fn deny(user: impl Into<String>, operation: Operation, resource: Resource) -> Acl {
        Acl { allows: false, ..Acl::allow(user, operation, resource) }
    }

    /// Limits the ACL to clients at one IP address.
    #[must_use]
    pub fn at(self, host: IpAddr) -> Acl {
        Acl { host: host.to_canonical().to_string(), ..self }
    }
}
