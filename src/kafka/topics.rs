//! CreateTopics, CreatePartitions and DeleteTopics.

use std::time::Duration;

use crate::controller::{AdminChange, AdminRequest};
use abreast_config::{Overrides, Scope};
use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use futures_util::future::join_all;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{CreatePartitionsResponse, CreateTopicsResponse, DeleteTopicsResponse, TopicName};
use uuid::Uuid;

use super::configs::topic_values;
use super::connection::Connection;
use super::convert::{self, nodes, once_each};
use super::requests::{CreatePartitions, CreateTopics, DeleteTopics, DoomedTopic, GrownTopic, NewTopic};
use crate::access::ResourceRef;

/// Some clients give no time at all, and mean that they do not want to wait for leaders to be elected.
const MIN_TIMEOUT: Duration = Duration::from_secs(5);

fn creation(topic: &mut NewTopic) -> Result<AdminChange, Refusal> {
    // -1 asks for the default. Any other negative number is as wrong as 0.
    let count = |number: i32| (number != -1).then(|| convert::non_negative(number));
    let (partitions, replication_factor) = (count(topic.partitions), count(topic.factor.into()));
    if !topic.assignment.is_empty() && partitions.or(replication_factor).is_some() {
        return Err(convert::invalid("give an assignment, or numbers of partitions and replicas, but not both"));
    }
    topic.assignment.sort_by_key(|partition| partition.index);
    if !topic.assignment.iter().map(|partition| partition.index).eq(0..topic.assignment.len() as i32) {
        return Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, "partitions must count up from 0"));
    }
    let settings = topic.settings.iter().map(|setting| match &setting.value {
        Some(value) => Ok((setting.name.to_string(), Some(value.to_string()))),
        None => Err(Refusal::new(ErrorCode::InvalidConfig, format!("{:?} has no value", setting.name))),
    });
    Ok(AdminChange::CreateTopic {
        name: topic.name.to_string(),
        partitions,
        replication_factor,
        assignment: topic.assignment.iter().map(|partition| nodes(&partition.nodes)).collect(),
        settings: settings.collect::<Result<_, _>>()?,
    })
}

impl Connection {
    /// Returns once this node's metadata shows the change.
    pub(super) async fn change(&self, change: AdminChange, timeout: i32, dry_run: bool) -> Result<(), Refusal> {
        let timeout = convert::duration(timeout).max(MIN_TIMEOUT);
        self.session.administer(AdminRequest { dry_run, ..AdminRequest::new(change, timeout) }).await.map(drop)
    }

    pub(super) async fn create_topics(&self, request: CreateTopics) -> CreateTopicsResponse {
        let create = async |(mut topic, unique): (NewTopic, Result<(), Refusal>)| {
            let change = unique.and_then(|()| creation(&mut topic));
            let outcome = async { self.change(change?, request.timeout, request.validate_only).await }.await;
            let result = CreatableTopicResult::default().with_name(TopicName(topic.name.clone()));
            let result = result.with_error_code(convert::code(&outcome)).with_error_message(convert::message(&outcome));
            if outcome.is_ok() { self.describe_created(&topic, result) } else { result }
        };
        let topics = once_each(request.topics, |topic| topic.name.clone());
        CreateTopicsResponse::default().with_topics(join_all(topics.into_iter().map(create)).await)
    }

    /// From the request, since a topic that was only validated is not in the metadata.
    fn describe_created(&self, topic: &NewTopic, result: CreatableTopicResult) -> CreatableTopicResult {
        if !self.session.may(Operation::DescribeConfigs, ResourceRef::Topic(&topic.name)) {
            return result.with_topic_config_error_code(ErrorCode::TopicAuthorizationFailed.number());
        }
        let (image, cluster) = (self.session.image(), self.session.broker().cluster_id());
        let defaults = image.cluster_settings();
        let (count, factor) = match topic.assignment.first() {
            Some(first) => (topic.assignment.len() as i32, first.nodes.len() as i16),
            None => (defaults.partitions as i32, defaults.replication_factor as i16),
        };
        let own = topic.settings.iter().filter_map(|it| Scope::Topic.check(&it.name, it.value.as_ref()?).ok());
        let own: Overrides = own.map(|(name, value)| (name.to_owned(), value)).collect();
        let settings = topic_values(&image, &own).into_iter().map(|described| {
            let setting = CreatableTopicConfigs::default().with_name(described.name.into());
            setting.with_value(described.value()).with_config_source(described.source())
        });
        result
            .with_topic_id(image.topic_named(&topic.name).map_or(Uuid::nil(), |it| convert::topic_uuid(cluster, it.id)))
            .with_num_partitions(if topic.partitions > 0 { topic.partitions } else { count })
            .with_replication_factor(if topic.factor > 0 { topic.factor } else { factor })
            .with_configs(Some(settings.collect()))
    }

    pub(super) async fn create_partitions(&self, request: CreatePartitions) -> CreatePartitionsResponse {
        let grow = async |(topic, unique): (GrownTopic, Result<(), Refusal>)| {
            let growing = async {
                unique?;
                let mut assignment = Vec::new();
                if let Some(added) = &topic.assignment {
                    let image = self.session.image();
                    assignment
                        .extend(self.topic(&image, &topic.name)?.partitions.iter().map(|state| state.replicas.clone()));
                    assignment.extend(added.iter().map(|replicas| nodes(&replicas.nodes)));
                }
                let (name, partitions) = (topic.name.to_string(), Some(convert::non_negative(topic.count)));
                let change = AdminChange::AlterTopic { name, partitions, assignment, settings: Vec::new() };
                self.change(change, request.timeout, request.validate_only).await
            };
            let outcome = growing.await;
            let result = CreatePartitionsTopicResult::default().with_name(TopicName(topic.name));
            result.with_error_code(convert::code(&outcome)).with_error_message(convert::message(&outcome))
        };
        let topics = once_each(request.topics, |topic| topic.name.clone());
        CreatePartitionsResponse::default().with_results(join_all(topics.into_iter().map(grow)).await)
    }

    pub(super) async fn delete_topics(&self, request: DeleteTopics) -> DeleteTopicsResponse {
        let (image, cluster) = (self.session.image(), self.session.broker().cluster_id());
        let delete = async |(DoomedTopic { name, id }, unique): (DoomedTopic, Result<(), Refusal>)| {
            let target = unique.and_then(|()| match &name {
                Some(name) if id.is_nil() => Ok((name.to_string(), None)),
                None if !id.is_nil() => {
                    self.topic_with_id(&image, id).map(|topic| (topic.name.to_string(), Some(topic.id)))
                }
                _ => Err(convert::invalid("give a topic's name or its id, and not both")),
            });
            let known = target.as_ref().ok().and_then(|(name, _)| self.topic(&image, name).ok());
            let change = target.map(|(name, id)| AdminChange::DeleteTopic { name, id });
            let outcome = async { self.change(change?, request.timeout, false).await }.await;
            DeletableTopicResult::default()
                .with_name(known.map(|topic| convert::topic_name(&topic.name)).or(name.map(TopicName)))
                .with_topic_id(known.map_or(id, |topic| convert::topic_uuid(cluster, topic.id)))
                .with_error_code(convert::code(&outcome))
                .with_error_message(convert::message(&outcome))
        };
        let named = request.names.into_iter().map(|name| DoomedTopic { name: Some(name), id: Uuid::nil() });
        let topics = once_each(named.chain(request.topics).collect(), |topic| (topic.name.clone(), topic.id));
        DeleteTopicsResponse::default().with_responses(join_all(topics.into_iter().map(delete)).await)
    }
}
