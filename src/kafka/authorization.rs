//! What Kafka's protocol needs of the client's rights, beyond the checks in the node's own requests.

use abreast_net::Refusal;
use abreast_net::access::Operation::{self, *};
use abreast_record::PartitionId;

use super::connection::Connection;
use super::convert;
use crate::access::ResourceRef;
use crate::metadata::{Image, Topic, check_topic_name};

impl Connection {
    /// A client that may not describe a topic does not learn whether it exists.
    pub(super) fn topic<'a>(&self, image: &'a Image, name: &str) -> Result<&'a Topic, Refusal> {
        self.session.check(Describe, ResourceRef::Topic(name))?;
        image.find(name)
    }

    /// The same, but it says so if no topic could have the name.
    pub(super) fn topic_named<'a>(&self, image: &'a Image, name: &str) -> Result<&'a Topic, Refusal> {
        self.session.check(Describe, ResourceRef::Topic(name))?;
        image.find(name).map_err(|missing| check_topic_name(name).err().unwrap_or(missing))
    }

    pub(super) fn topic_with_id<'a>(&self, image: &'a Image, id: uuid::Uuid) -> Result<&'a Topic, Refusal> {
        let topic = convert::topic_with_uuid(image, self.session.broker().cluster_id(), id)?;
        self.session.check(Describe, ResourceRef::TopicById(&topic.name)).map(|()| topic)
    }

    pub(super) fn partition(&self, image: &Image, topic: &str, index: i32) -> Result<PartitionId, Refusal> {
        convert::partition_in(self.topic(image, topic)?, index)
    }

    /// What a client that has `asked` is told that it may do, as a bit for each operation.
    pub(super) fn operations(&self, asked: bool, on: ResourceRef<'_>) -> i32 {
        let possible: &[Operation] = match on {
            _ if !asked => return i32::MIN,
            ResourceRef::Cluster if !self.session.may(Describe, on) => &[],
            ResourceRef::Cluster => {
                &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite]
            }
            ResourceRef::Group(_) => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            _ => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
        };
        possible.iter().filter(|&&it| self.session.may(it, on)).map(|&it| 1 << convert::operation_number(it)).sum()
    }
}
