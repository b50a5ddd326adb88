//! CreateTopics, CreatePartitions and DeleteTopics.

use std::time::Duration;

use abreast_config::{Overrides, Scope};
use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use futures_util::future::join_all;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{CreatePartitionsResponse, CreateTopicsResponse, DeleteTopicsResponse, TopicName};
use uuid::Uuid;

use super::configs::topic_configs;
use super::connection::Connection;
use super::convert::{self, deduplicate, nodes};
use super::requests::{
    CreatableTopic, CreatePartitions, CreatePartitionsTopic, CreateTopics, DeletableTopic, DeleteTopics,
};
use crate::access::ResourceRef;
use crate::controller::{AdminChange, AdminRequest};

/// Some clients send a timeout of 0, and only mean that they do not want to wait for leaders to be elected.
const MIN_TIMEOUT: Duration = Duration::from_secs(5);

fn to_create_change(topic: &mut CreatableTopic) -> Result<AdminChange, Refusal> {
    // -1 means the default. Any other negative number becomes 0, which is refused later.
    let count = |number: i32| (number != -1).then(|| convert::non_negative(number));
    let partitions = count(topic.num_partitions);
    let replication_factor = count(topic.replication_factor.into());
    if !topic.assignments.is_empty() && partitions.or(replication_factor).is_some() {
        return Err(convert::invalid_request(
            "give an assignment, or numbers of partitions and replicas, but not both",
        ));
    }
    topic.assignments.sort_by_key(|partition| partition.index);
    if !topic.assignments.iter().map(|partition| partition.index).eq(0..topic.assignments.len() as i32) {
        return Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, "partitions must count up from 0"));
    }
    let settings = topic.configs.iter().map(|setting| match &setting.value {
        Some(value) => Ok((setting.name.to_string(), Some(value.to_string()))),
        None => Err(Refusal::new(ErrorCode::InvalidConfig, format!("{:?} has no value", setting.name))),
    });
    Ok(AdminChange::CreateTopic {
        name: topic.name.to_string(),
        partitions,
        replication_factor,
        assignment: topic.assignments.iter().map(|partition| nodes(&partition.broker_ids)).collect(),
        settings: settings.collect::<Result<_, _>>()?,
    })
}

impl Connection {
    /// Sends a change to the controller, and returns once this node's metadata shows the change.
    pub(super) async fn apply_change(
        &self,
        change: AdminChange,
        timeout_ms: i32,
        dry_run: bool,
    ) -> Result<(), Refusal> {
        let timeout = convert::duration(timeout_ms).max(MIN_TIMEOUT);
        self.session.administer(AdminRequest { dry_run, ..AdminRequest::new(change, timeout) }).await.map(drop)
    }

    pub(super) async fn create_topics(&self, request: CreateTopics) -> CreateTopicsResponse {
        let create = async |(mut topic, unique): (CreatableTopic, Result<(), Refusal>)| {
            let change = unique.and_then(|()| to_create_change(&mut topic));
            let outcome = async { self.apply_change(change?, request.timeout_ms, request.validate_only).await }.await;
            let result = CreatableTopicResult::default().with_name(TopicName(topic.name.clone()));
            let result = result
                .with_error_code(convert::error_code(&outcome))
                .with_error_message(convert::error_message(&outcome));
            if outcome.is_ok() { self.describe_created(&topic, result) } else { result }
        };
        let topics = deduplicate(request.topics, |topic| topic.name.clone());
        CreateTopicsResponse::default().with_topics(join_all(topics.into_iter().map(create)).await)
    }

    /// Adds the new topic's details to `result`. They come from the request, because a topic that was only validated is
    /// not in the metadata.
    fn describe_created(&self, topic: &CreatableTopic, result: CreatableTopicResult) -> CreatableTopicResult {
        if !self.session.may(Operation::DescribeConfigs, ResourceRef::Topic(&topic.name)) {
            return result.with_topic_config_error_code(ErrorCode::TopicAuthorizationFailed.number());
        }
        let image = self.session.image();
        let cluster = self.session.broker().cluster_id();
        let defaults = image.cluster_settings();
        let (count, factor) = match topic.assignments.first() {
            Some(first) => (topic.assignments.len() as i32, first.broker_ids.len() as i16),
            None => (defaults.partitions as i32, defaults.replication_factor as i16),
        };
        let overrides =
            topic.configs.iter().filter_map(|config| Scope::Topic.check(&config.name, config.value.as_ref()?).ok());
        let overrides: Overrides = overrides.map(|(name, value)| (name.to_owned(), value)).collect();
        let settings = topic_configs(&image, &overrides).into_iter().map(|config| {
            let setting = CreatableTopicConfigs::default().with_name(config.name.into());
            setting.with_value(config.value()).with_config_source(config.source())
        });
        result
            .with_topic_id(
                image.topic_named(&topic.name).map_or(Uuid::nil(), |topic| convert::topic_uuid(cluster, topic.id)),
            )
            .with_num_partitions(if topic.num_partitions > 0 { topic.num_partitions } else { count })
            .with_replication_factor(if topic.replication_factor > 0 { topic.replication_factor } else { factor })
            .with_configs(Some(settings.collect()))
    }

    pub(super) async fn create_partitions(&self, request: CreatePartitions) -> CreatePartitionsResponse {
        let grow = async |(topic, unique): (CreatePartitionsTopic, Result<(), Refusal>)| {
            let growing = async {
                unique?;
                let mut assignment = Vec::new();
                if let Some(added) = &topic.assignments {
                    let image = self.session.image();
                    assignment
                        .extend(self.topic(&image, &topic.name)?.partitions.iter().map(|state| state.replicas.clone()));
                    assignment.extend(added.iter().map(|replicas| nodes(&replicas.broker_ids)));
                }
                let name = topic.name.to_string();
                let partitions = Some(convert::non_negative(topic.count));
                let change = AdminChange::AlterTopic { name, partitions, assignment, settings: Vec::new() };
                self.apply_change(change, request.timeout_ms, request.validate_only).await
            };
            let outcome = growing.await;
            let result = CreatePartitionsTopicResult::default().with_name(TopicName(topic.name));
            result.with_error_code(convert::error_code(&outcome)).with_error_message(convert::error_message(&outcome))
        };
        let topics = deduplicate(request.topics, |topic| topic.name.clone());
        CreatePartitionsResponse::default().with_results(join_all(topics.into_iter().map(grow)).await)
    }

    pub(super) async fn delete_topics(&self, request: DeleteTopics) -> DeleteTopicsResponse {
        let image = self.session.image();
        let cluster = self.session.broker().cluster_id();
        let delete = async |(DeletableTopic { name, id }, unique): (DeletableTopic, Result<(), Refusal>)| {
            let target = unique.and_then(|()| match &name {
                Some(name) if id.is_nil() => Ok((name.to_string(), None)),
                None if !id.is_nil() => {
                    self.topic_with_id(&image, id).map(|topic| (topic.name.to_string(), Some(topic.id)))
                }
                _ => Err(convert::invalid_request("give a topic's name or its id, and not both")),
            });
            let existing = target.as_ref().ok().and_then(|(name, _)| self.topic(&image, name).ok());
            let change = target.map(|(name, id)| AdminChange::DeleteTopic { name, id });
            let outcome = async { self.apply_change(change?, request.timeout_ms, false).await }.await;
            DeletableTopicResult::default()
                .with_name(existing.map(|topic| convert::topic_name(&topic.name)).or(name.map(TopicName)))
                .with_topic_id(existing.map_or(id, |topic| convert::topic_uuid(cluster, topic.id)))
                .with_error_code(convert::error_code(&outcome))
                .with_error_message(convert::error_message(&outcome))
        };
        let named = request.topic_names.into_iter().map(|name| DeletableTopic { name: Some(name), id: Uuid::nil() });
        let topics = deduplicate(named.chain(request.topics).collect(), |topic| (topic.name.clone(), topic.id));
        DeleteTopicsResponse::default().with_responses(join_all(topics.into_iter().map(delete)).await)
    }
}
