//! Who may do what, in Kafka's model. The client exposes these types.

use std::fmt;
use std::net::IpAddr;

use rkyv::{Archive, Deserialize, Serialize};

/// As a user, a host or the name of a resource, it stands for all.
pub const WILDCARD: &str = "*";
/// What Kafka's tools call the cluster.
pub const CLUSTER_NAME: &str = "kafka-cluster";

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
        /// Writing to a topic.
        Write,
        /// Creating a topic, or on the cluster, any topic.
        Create,
        /// Deleting a topic or its records, or a group or its offsets.
        Delete,
        /// Adding partitions to a topic. On the cluster: elections, moves, nodes, users and ACLs.
        Alter,
        /// Seeing the resource and its offsets. Allowing `Read`, `Write`, `Delete` or `Alter` allows this too.
        Describe,
        /// Taken from Kafka's tools, and grants nothing: only a node's certificate gives a node's rights.
        ClusterAction,
        /// Seeing settings. Allowing `AlterConfigs` allows this too.
        DescribeConfigs,
        /// Changing settings.
        AlterConfigs,
        /// Getting a producer id, which `Write` on any topic also allows.
        IdempotentWrite,
    }

    /// What a [`Resource`] is.
    #[derive(Copy)]
    pub enum ResourceKind {
        /// A topic.
        Topic,
        /// A consumer group.
        Group,
        /// The cluster as a whole.
        Cluster,
    }

    /// What an [`Acl`] is about.
    pub struct Resource {
        /// A topic, a group or the cluster.
        pub kind: ResourceKind,
        /// Its name, or `*` for all.
        pub name: String,
        /// It stands for all whose names begin with `name`.
        pub prefixed: bool,
    }

    /// One rule of access. What no rule allows is refused, and one that denies outweighs all that allow.
    pub struct Acl {
        /// What it is about.
        pub resource: Resource,
        /// The user's name, or `*` for all.
        pub user: String,
        /// The client's IP address, or `*` for all.
        pub host: String,
        /// What the user does.
        pub operation: Operation,
        /// False if it denies.
        pub allows: bool,
    }
}

impl Operation {
    /// In the order of Kafka's numbers, which begin at 2.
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
        })
    }
}

impl Resource {
    /// One topic, or with `*`, all.
    pub fn topic(name: impl Into<String>) -> Resource {
        Resource { kind: ResourceKind::Topic, name: name.into(), prefixed: false }
    }

    /// One group, or with `*`, all.
    pub fn group(name: impl Into<String>) -> Resource {
        Resource { kind: ResourceKind::Group, name: name.into(), prefixed: false }
    }

    /// The cluster as a whole.
    pub fn cluster() -> Resource {
        Resource { kind: ResourceKind::Cluster, name: CLUSTER_NAME.into(), prefixed: false }
    }

    /// Makes it stand for all whose names begin with this one's.
    #[must_use]
    pub fn prefixed(self) -> Resource {
        Resource { prefixed: true, ..self }
    }

    /// Whether it stands for the resource of its kind with this name.
    pub fn covers(&self, name: &str) -> bool {
        if self.prefixed { name.starts_with(&self.name) } else { self.name == name || self.name == WILDCARD }
    }
}

impl Acl {
    /// Lets a user, or with `*` all users, do this from any address.
    pub fn allow(user: impl Into<String>, operation: Operation, resource: Resource) -> Acl {
        Acl { resource, user: user.into(), host: WILDCARD.into(), operation, allows: true }
    }

    /// Forbids it, whatever other rules allow.
    pub fn deny(user: impl Into<String>, operation: Operation, resource: Resource) -> Acl {
        Acl { allows: false, ..Acl::allow(user, operation, resource) }
    }

    /// Narrows it to clients at one address.
    #[must_use]
    pub fn at(self, host: IpAddr) -> Acl {
        Acl { host: host.to_canonical().to_string(), ..self }
    }
}
