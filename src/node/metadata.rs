//! The metadata as clients are shown it.

use std::collections::BTreeSet;

use abreast_config::Overrides;
use abreast_net::api;
use abreast_net::groups::OFFSETS_TOPIC;
use abreast_record::{ClusterId, NodeId};

use crate::controller::{Image, NodeInfo, Topic};

pub(super) fn describe(
    image: &Image,
    cluster: ClusterId,
    controller: Option<NodeId>,
    request: api::GetMetadata,
) -> api::Metadata {
    let Image { version, possible_losses, .. } = *image;
    let mut metadata = api::Metadata {
        cluster,
        version,
        controller,
        possible_losses,
        nodes: Vec::new(),
        settings: Vec::new(),
        topics: Vec::new(),
    };
    if version < request.min_version {
        return metadata;
    }
    let describe_node = |node: &NodeInfo| api::NodeMetadata {
        id: node.id,
        epoch: node.epoch,
        rack: node.rack.clone(),
        shards: node.shards.clone(),
        fenced: !node.is_active(),
    };
    metadata.nodes = image.nodes.values().map(describe_node).collect();
    let in_force: Overrides =
        image.file_settings.iter().chain(&*image.settings).map(|(name, value)| (name.clone(), value.clone())).collect();
    metadata.settings = in_force.into_iter().collect();
    let topics: Vec<&Topic> = match request.topics {
        None => image.topics_by_name().collect(),
        Some(names) => {
            names.iter().collect::<BTreeSet<_>>().into_iter().filter_map(|name| image.topic_named(name)).collect()
        }
    };
    metadata.topics = topics.into_iter().map(|topic| describe_topic(image, topic)).collect();
    metadata
}

fn describe_topic(image: &Image, topic: &Topic) -> api::TopicMetadata {
    let partitions = topic.each_partition().map(|(id, state)| {
        let shard_on = |node| image.nodes.get(node).map_or(0, |node| NodeInfo::shard_of(id, node.shards.len()) as u16);
        api::PartitionMetadata {
            leader: state.leader,
            leader_epoch: state.leader_epoch,
            replicas: state.replicas.iter().map(|node| (*node, shard_on(node))).collect(),
            isr: state.isr.clone(),
            eligible: state.elr.clone(),
            min_isr: state.min_isr,
        }
    });
    let settings = image.topic_settings(&topic.overrides);
    api::TopicMetadata {
        id: topic.id,
        name: topic.name.to_string(),
        settings: Overrides::clone(&topic.overrides).into_iter().collect(),
        max_batch_bytes: settings.max_batch_bytes as u32,
        // That one refuses every write, and says so.
        needs_keys: settings.cleanup.compact && &*topic.name != OFFSETS_TOPIC,
        partitions: partitions.collect(),
    }
}

/// A topic's events are those of its partitions.
pub(super) fn events(image: &Image, request: &api::GetEvents) -> api::Events {
    let numbered = image.events.iter().zip(image.event_count - image.events.len() as u64..);
    let wanted = numbered.filter(|&(event, number)| {
        let topic = event.partition.as_ref().map(|(topic, _)| &**topic);
        number >= request.from && request.topic.as_deref().is_none_or(|wanted| topic == Some(wanted))
    });
    api::Events {
        events: wanted.map(|(event, number)| event.to_wire(number)).collect(),
        next: image.event_count.max(request.from),
    }
}
