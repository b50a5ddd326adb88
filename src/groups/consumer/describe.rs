//! A group of the consumer protocol, as operators and their tools are shown it.

use abreast_net::assignment::{Subscription, encode_assignment};
use abreast_net::groups::CONSUMER;
use abreast_record::PartitionId;

use super::ConsumerGroup;
use crate::groups::{
    ByTopic, DescribedConsumer, DescribedConsumerGroup, DescribedGroup, DescribedMember, GroupType, MemberIdentity,
};
use crate::metadata::Image;

/// Groups sorted partitions under the names of their topics. Deleted topics are left out.
pub(super) fn with_names<'a>(image: &Image, partitions: impl IntoIterator<Item = &'a PartitionId>) -> ByTopic<i32> {
    let partitions: Vec<_> = partitions.into_iter().collect();
    let topics = partitions.chunk_by(|one, next| one.topic == next.topic).filter_map(|ids| {
        let topic = image.topics.get(&ids.first()?.topic)?;
        Some((topic.name.to_string(), ids.iter().map(|id| id.index as i32).collect()))
    });
    topics.collect()
}

impl ConsumerGroup {
    pub fn describe(&self) -> DescribedConsumerGroup {
        let members = self.members.iter().map(|(id, member)| {
            let state = &member.state;
            DescribedConsumer {
                name: MemberIdentity { id: id.clone(), instance: state.instance.clone() },
                protocol: if state.classic.is_some() { GroupType::Classic } else { GroupType::Consumer },
                rack: state.rack.clone(),
                epoch: state.epoch,
                client_id: state.client_id.clone(),
                client_host: state.client_host.clone(),
                topics: state.topics.clone(),
                pattern: state.pattern.clone(),
                assigned: state.assigned.keys().copied().collect(),
                target: state.target.iter().copied().collect(),
            }
        });
        DescribedConsumerGroup {
            state: self.group_state(),
            epoch: self.state.epoch,
            target_epoch: self.state.target_epoch,
            assignor: self.assignor().name(),
            members: members.collect(),
        }
    }

    /// The group in the form of the classic protocol, which is all that the native protocol has.
    pub fn describe_as_classic(&self, image: &Image) -> DescribedGroup {
        let members = self.members.iter().map(|(id, member)| {
            let state = &member.state;
            DescribedMember {
                name: MemberIdentity { id: id.clone(), instance: state.instance.clone() },
                client_id: state.client_id.clone(),
                client_host: state.client_host.clone(),
                metadata: Subscription::encode(&state.topics.iter().map(String::as_str).collect::<Vec<_>>()),
                assignment: encode_assignment(&with_names(image, state.assigned.keys())),
            }
        });
        DescribedGroup {
            group_type: GroupType::Consumer,
            state: self.group_state(),
            generation: self.state.epoch,
            protocol_type: CONSUMER.into(),
            protocol: self.assignor().name().into(),
            members: members.collect(),
        }
    }

    /// The client id of each member.
    pub fn client_ids(&self) -> impl Iterator<Item = &String> {
        self.members.values().map(|member| &member.state.client_id)
    }
}
