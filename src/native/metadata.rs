//! The native requests for the metadata and for its history of events.

use std::collections::BTreeSet;
use std::rc::Rc;

use abreast_config::Overrides;
use abreast_net::access::Operation;
use abreast_net::{Refusal, api};

use super::duration;
use crate::access::ResourceRef;
use crate::broker::ClientSession;
use crate::metadata::{Event, Image, NodeInfo, Topic, is_internal_topic, json_name};

/// Waits for the requested version, and then returns a function that builds the response.
pub(super) async fn metadata(
    session: Rc<ClientSession>,
    request: api::GetMetadata,
) -> Result<impl FnOnce() -> api::Metadata, Refusal> {
    let image = session.wait_for_metadata(request.min_version, duration(request.max_wait)).await?;
    Ok(move || describe(&session, &image, request))
}

/// Waits for an event, and then returns a function that builds the response.
pub(super) async fn events(
    session: Rc<ClientSession>,
    request: api::GetEvents,
) -> Result<impl FnOnce() -> api::Events, Refusal> {
    let image = session.wait_for_events(request.topic.as_deref(), request.from, duration(request.max_wait)).await?;
    Ok(move || list_events(&image, &request))
}

fn describe(session: &ClientSession, image: &Image, request: api::GetMetadata) -> api::Metadata {
    let mut metadata = api::Metadata {
        cluster: session.broker().cluster_id(),
        version: image.version,
        controller: session.broker().active_controller(),
        possible_losses: image.possible_losses(),
        nodes: Vec::new(),
        settings: None,
        topics: Vec::new(),
        denied: Vec::new(),
    };
    if image.version < request.min_version {
        return metadata;
    }
    let listener = session.listener();
    let describe_node = |node: &NodeInfo| api::NodeMetadata {
        id: node.id,
        epoch: node.epoch,
        rack: node.rack.clone(),
        // On TCP, one address leads to all of a node's shards.
        shards: match listener.extra_name().and_then(|name| node.listeners.get(name)) {
            Some(address) => vec![address.clone(); node.shards.len()],
            None => node.shards.clone(),
        },
        fenced: !node.is_active(),
    };
    metadata.nodes = image.nodes.values().map(describe_node).collect();
    metadata.settings = session.may(Operation::DescribeConfigs, ResourceRef::Cluster).then(|| {
        let in_force =
            image.file_settings.iter().chain(&*image.settings).map(|(name, value)| (name.clone(), value.clone()));
        in_force.collect::<Overrides>().into_iter().collect()
    });
    let topics: Vec<&Topic> = match request.topics {
        None => session.visible_topics(image).collect(),
        Some(names) => {
            // Every client may see the offsets topic, because a native client finds its group's coordinator from that
            // topic's leaders.
            let is_shown = |name: &String| {
                image.is_internal_topic(name) || session.check(Operation::Describe, ResourceRef::Topic(name)).is_ok()
            };
            let shown: Vec<String>;
            (shown, metadata.denied) = names.into_iter().collect::<BTreeSet<_>>().into_iter().partition(is_shown);
            shown.iter().filter_map(|name| image.topic_named(name)).collect()
        }
    };
    let describe = |topic: &Topic| {
        describe_topic(image, topic, session.may(Operation::DescribeConfigs, ResourceRef::Topic(&topic.name)))
    };
    metadata.topics = topics.into_iter().map(describe).collect();
    metadata
}

fn describe_topic(image: &Image, topic: &Topic, with_settings: bool) -> api::TopicMetadata {
    let partitions = topic.all_partitions().map(|(id, state)| api::PartitionMetadata {
        leader: state.leader,
        leader_epoch: state.leader_epoch,
        replicas: state.replicas.iter().map(|&node| (node, image.shard_on(node, id))).collect(),
        isr: state.isr.clone(),
        eligible: state.elr.clone(),
        min_isr: state.min_isr,
        adding: state.adding(),
        removing: state.removing(),
    });
    let settings = image.topic_settings(&topic.overrides);
    api::TopicMetadata {
        id: topic.id,
        name: topic.name.to_string(),
        settings: with_settings.then(|| Overrides::clone(&topic.overrides).into_iter().collect()),
        max_batch_bytes: settings.max_batch_bytes as u32,
        // The offsets topic refuses every write. A client should get that error from the node, and not a local error
        // about missing keys.
        needs_keys: settings.cleanup.compact && !is_internal_topic(&topic.name),
        partitions: partitions.collect(),
    }
}

/// Lists the requested events. The events of a topic are the events of its partitions.
fn list_events(image: &Image, request: &api::GetEvents) -> api::Events {
    let matching = image.numbered_events(request.from).filter(|(_, event)| {
        let topic = event.partition.as_ref().map(|(topic, _)| &**topic);
        request.topic.as_deref().is_none_or(|requested| topic == Some(requested))
    });
    api::Events {
        events: matching.map(|(number, event)| describe_event(event, number)).collect(),
        next: image.event_count.max(request.from),
    }
}

fn describe_event(event: &Event, number: u64) -> api::Event {
    api::Event {
        number,
        time: event.time,
        partition: event.partition.as_ref().map(|(topic, index)| (topic.to_string(), *index)),
        node: event.node,
        kind: json_name(event.kind),
        reason: json_name(event.reason),
        text: event.text.clone(),
    }
}
