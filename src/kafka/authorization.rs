//! The authorization checks that Kafka's protocol needs in addition to the checks in `ClientSession`.

use abreast_net::Refusal;
use abreast_net::access::Operation::{self, *};
use abreast_record::PartitionId;

use super::connection::Connection;
use super::convert;
use crate::access::ResourceRef;
use crate::metadata::{Image, Topic, check_topic_name};

impl Connection {
    /// Finds a topic by name. A client that may not describe the topic does not learn whether it exists.
    pub(super) fn topic<'a>(&self, image: &'a Image, name: &str) -> Result<&'a Topic, Refusal> {
        self.session.check(Describe, ResourceRef::Topic(name))?;
        image.find_topic(name)
    }

    /// Like [`Self::topic`], but an illegal topic name gets its own error.
    pub(super) fn topic_checking_name<'a>(&self, image: &'a Image, name: &str) -> Result<&'a Topic, Refusal> {
        self.session.check(Describe, ResourceRef::Topic(name))?;
        image.find_topic(name).map_err(|missing| check_topic_name(name).err().unwrap_or(missing))
    }

    pub(super) fn topic_with_id<'a>(&self, image: &'a Image, id: uuid::Uuid) -> Result<&'a Topic, Refusal> {
        let topic = convert::topic_with_uuid(image, self.session.broker().cluster_id(), id)?;
        self.session.check(Describe, ResourceRef::TopicById(&topic.name)).map(|()| topic)
    }

    pub(super) fn partition(&self, image: &Image, topic: &str, index: i32) -> Result<PartitionId, Refusal> {
        convert::partition_in(self.topic(image, topic)?, index)
    }

    /// The operations that the client may perform on `resource`, with one bit for each. If the client did not request
    /// them, the result is `i32::MIN`, which Kafka uses for "omitted".
    pub(super) fn authorized_operations(&self, is_requested: bool, resource: ResourceRef<'_>) -> i32 {
        let possible: &[Operation] = match resource {
            _ if !is_requested => return i32::MIN,
            ResourceRef::Cluster if !self.session.may(Describe, resource) => &[],
            ResourceRef::Cluster => {
                &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite]
            }
            ResourceRef::Group(_) => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            _ => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
        };
        possible
            .iter()
            .filter(|&&operation| self.session.may(operation, resource))
            .map(|&operation| 1 << convert::operation_number(operation))
            .sum()
    }
}
