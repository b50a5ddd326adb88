//! Proof that a request has passed the [`Authorizer`](super::Authorizer).
//!
//! Only this module and the authorizer can make a grant, and the broker's router reaches no replica and no coordinator
//! without one. So a request that forgets to check the client's rights, or checks the wrong right, does not compile.

use std::marker::PhantomData;
use std::sync::Arc;

use abreast_net::access::Operation;
use abreast_record::{NodeId, PartitionId};

/// An [`Operation`] on a topic, as a type.
pub trait Right {
    const OPERATION: Operation;
}

macro_rules! rights {
    ($($name:ident),*) => {$(
        #[doc = concat!("The right to do [`Operation::", stringify!($name), "`].")]
        pub enum $name {}

        impl Right for $name {
            const OPERATION: Operation = Operation::$name;
        }
    )*};
}

rights!(Read, Write, Describe, Delete);

/// A client has the right `R` on the topic of one partition.
pub struct PartitionGrant<R: Right> {
    partition: PartitionId,
    right: PhantomData<R>,
}

impl<R: Right> PartitionGrant<R> {
    pub(super) fn new(partition: PartitionId) -> PartitionGrant<R> {
        PartitionGrant { partition, right: PhantomData }
    }

    pub fn partition(&self) -> PartitionId {
        self.partition
    }
}

/// A client has the right `R` on one consumer group.
pub struct GroupGrant<R: Right> {
    group: String,
    right: PhantomData<R>,
}

impl<R: Right> GroupGrant<R> {
    pub(super) fn new(group: &str) -> GroupGrant<R> {
        GroupGrant { group: group.to_owned(), right: PhantomData }
    }

    pub fn group(&self) -> &str {
        &self.group
    }
}

/// A client has the right `R` on one transactional id.
pub struct TransactionGrant<R: Right> {
    id: Arc<str>,
    right: PhantomData<R>,
}

impl<R: Right> TransactionGrant<R> {
    pub(super) fn new(id: &str) -> TransactionGrant<R> {
        TransactionGrant { id: id.into(), right: PhantomData }
    }

    pub fn id(&self) -> &Arc<str> {
        &self.id
    }
}

/// A client may write markers to any partition, because it is a node or may alter the cluster.
pub struct MarkerGrant(pub(super) ());

/// A client may describe the cluster, which includes the status of every replica and the progress of every group.
#[derive(Clone, Copy)]
pub struct ClusterGrant(pub(super) ());

impl ClusterGrant {
    pub fn describe(self, partition: PartitionId) -> PartitionGrant<Describe> {
        PartitionGrant::new(partition)
    }
}

/// The client is a node of this cluster, and so may replicate any partition.
pub struct NodeGrant(pub(super) NodeId);

impl NodeGrant {
    pub fn node(&self) -> NodeId {
        self.0
    }

    pub fn markers(&self) -> MarkerGrant {
        MarkerGrant(())
    }

    /// A node asks about a transaction only for a client whose right to the id it has checked.
    pub fn transaction(&self, id: &str) -> TransactionGrant<Write> {
        TransactionGrant::new(id)
    }

    pub fn cluster(&self) -> ClusterGrant {
        ClusterGrant(())
    }
}
