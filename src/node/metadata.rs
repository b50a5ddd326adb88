//! The metadata as clients are shown it.

use std::collections::BTreeSet;

use abreast_config::Overrides;
use abreast_net::access::Operation;
use abreast_net::groups::OFFSETS_TOPIC;
use abreast_net::{Refusal, api};

use super::Visit;
use crate::access::On;
use crate::controller::{Image, NodeInfo, Topic};

impl Visit {
    /// Waits, and then returns what builds the reply.
    pub(super) async fn metadata(&self, request: api::GetMetadata) -> Result<impl FnOnce() -> api::Metadata, Refusal> {
        let view = self.view_when(request.max_wait, |view| view.image.version >= request.min_version.max(1)).await?;
        self.check_known()?;
        Ok(move || self.describe(&view.image, request))
    }

    pub(super) async fn events(&self, request: api::GetEvents) -> Result<impl FnOnce() -> api::Events, Refusal> {
        let check = || match &request.topic {
            Some(topic) if !self.may(Operation::Describe, On::Cluster) => {
                self.check(Operation::Describe, On::Topic(topic))
            }
            _ => self.check(Operation::Describe, On::Cluster),
        };
        check()?;
        let view = self.view_when(request.max_wait, |view| view.image.event_count > request.from).await?;
        check()?;
        Ok(move || events(&view.image, &request))
    }

    fn describe(&self, image: &Image, request: api::GetMetadata) -> api::Metadata {
        let mut metadata = api::Metadata {
            cluster: self.claim.cluster,
            version: image.version,
            controller: self.active_controller(),
            possible_losses: image.possible_losses(),
            nodes: Vec::new(),
            settings: None,
            topics: Vec::new(),
            denied: Vec::new(),
        };
        if image.version < request.min_version {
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
        metadata.settings = self.may(Operation::DescribeConfigs, On::Cluster).then(|| {
            let in_force =
                image.file_settings.iter().chain(&*image.settings).map(|(name, value)| (name.clone(), value.clone()));
            in_force.collect::<Overrides>().into_iter().collect()
        });
        let topics: Vec<&Topic> = match request.topics {
            None => {
                image.topics_by_name().filter(|topic| self.may(Operation::Describe, On::Topic(&topic.name))).collect()
            }
            Some(names) => {
                // A native client finds its group's coordinator from where the offsets topic is.
                let is_shown =
                    |name: &String| name == OFFSETS_TOPIC || self.check(Operation::Describe, On::Topic(name)).is_ok();
                let shown: Vec<String>;
                (shown, metadata.denied) = names.into_iter().collect::<BTreeSet<_>>().into_iter().partition(is_shown);
                shown.iter().filter_map(|name| image.topic_named(name)).collect()
            }
        };
        let describe =
            |topic: &Topic| describe_topic(image, topic, self.may(Operation::DescribeConfigs, On::Topic(&topic.name)));
        metadata.topics = topics.into_iter().map(describe).collect();
        metadata
    }
}

fn describe_topic(image: &Image, topic: &Topic, with_settings: bool) -> api::TopicMetadata {
    let partitions = topic.each_partition().map(|(id, state)| api::PartitionMetadata {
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
        // That one refuses every write, and says so.
        needs_keys: settings.cleanup.compact && &*topic.name != OFFSETS_TOPIC,
        partitions: partitions.collect(),
    }
}

/// A topic's events are those of its partitions.
fn events(image: &Image, request: &api::GetEvents) -> api::Events {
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
