//! What Kafka's protocol needs of the client's rights, beyond the checks in the node's own requests.

use abreast_net::Refusal;
use abreast_net::access::Operation::{self, *};
use abreast_record::PartitionId;

use super::connection::Connection;
use super::terms;
use crate::access::On;
use crate::controller::{Image, Topic, check_name};

impl Connection {
    /// A client that may not describe a topic does not learn whether it exists.
    pub(super) fn topic<'a>(&self, image: &'a Image, name: &str) -> Result<&'a Topic, Refusal> {
        self.visit.check(Describe, On::Topic(name))?;
        image.find(name)
    }

    /// The same, but it says so if no topic could have the name.
    pub(super) fn topic_named<'a>(&self, image: &'a Image, name: &str) -> Result<&'a Topic, Refusal> {
        self.visit.check(Describe, On::Topic(name))?;
        image.find(name).map_err(|missing| check_name(name).err().unwrap_or(missing))
    }

    pub(super) fn topic_with_id<'a>(&self, image: &'a Image, id: uuid::Uuid) -> Result<&'a Topic, Refusal> {
        let topic = terms::topic_with_uuid(image, self.visit.claim.cluster, id)?;
        self.visit.check(Describe, On::TopicById(&topic.name)).map(|()| topic)
    }

    pub(super) fn partition(&self, image: &Image, topic: &str, index: i32) -> Result<PartitionId, Refusal> {
        terms::partition_in(self.topic(image, topic)?, index)
    }

    /// What a client that has `asked` is told that it may do, as a bit for each operation.
    pub(super) fn operations(&self, asked: bool, on: On<'_>) -> i32 {
        let possible: &[Operation] = match on {
            _ if !asked => return i32::MIN,
            On::Cluster if !self.visit.may(Describe, on) => &[],
            On::Cluster => &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite],
            On::Group(_) => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            _ => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
        };
        possible.iter().filter(|&&it| self.visit.may(it, on)).map(|&it| 1 << terms::operation_number(it)).sum()
    }
}
