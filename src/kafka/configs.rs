//! DescribeConfigs, AlterConfigs, IncrementalAlterConfigs and ListConfigResources.

use std::collections::{BTreeSet, HashSet};

use abreast_config::{Overrides, Scope, Setting, ValueType};
use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::NodeId;
use futures_util::future::join_all;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{
    AlterConfigsResponse, DescribeConfigsResponse, IncrementalAlterConfigsResponse, ListConfigResourcesResponse,
    alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::connection::Connection;
use super::convert::{self, DEFAULT_TIMEOUT_MS};
use super::requests::{
    AlterConfigs, AlterConfigsResource, AlterableConfig, DescribeConfigs, DescribeConfigsResource,
    IncrementalAlterConfigs, ListConfigResources,
};
use crate::access::ResourceRef;
use crate::controller::{AdminChange, GroupEdits};
use crate::metadata::{Image, check_topic_name};

// Kafka's resource types.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;
// Kafka's config sources, which say where a value comes from.
const DYNAMIC_TOPIC_CONFIG: i8 = 1;
const DYNAMIC_BROKER_CONFIG: i8 = 2;
const DYNAMIC_DEFAULT_BROKER_CONFIG: i8 = 3;
const STATIC_BROKER_CONFIG: i8 = 4;
const DEFAULT_CONFIG: i8 = 5;
const DYNAMIC_GROUP_CONFIG: i8 = 8;
// The operations of IncrementalAlterConfigs.
pub(super) const SET: i8 = 0;
pub(super) const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// The limit on the resources in one DescribeConfigs request, whose response is hundreds of times as long as the
/// request.
const MAX_DESCRIBED_RESOURCES: usize = 20_000;

/// One setting of a topic, a group or a broker, as DescribeConfigs shows it.
pub(super) struct DescribedConfig {
    pub name: &'static str,
    setting: &'static Setting,
    read_only: bool,
    /// Every value that is given for the setting. The first is the value in force.
    synonyms: Vec<Synonym>,
}

/// The value that one source gives to a setting, and the setting's name in that source.
struct Synonym {
    name: &'static str,
    value: StrBytes,
    source: i8,
}

impl DescribedConfig {
    pub fn value(&self) -> Option<StrBytes> {
        self.synonyms.first().map(|synonym| synonym.value.clone())
    }

    pub fn source(&self) -> i8 {
        self.synonyms.first().map_or(DEFAULT_CONFIG, |synonym| synonym.source)
    }
}

/// Describes every setting of `scope`. `layers` pairs each set of overrides with its source, highest priority first.
fn configs_in(scope: Scope, layers: &[(&Overrides, i8)]) -> Vec<DescribedConfig> {
    let describe = |setting: &'static Setting| {
        let set = layers.iter().filter(|_| !setting.is_hidden()).filter_map(|&(layer, source)| {
            let name = if matches!(source, DYNAMIC_TOPIC_CONFIG | DYNAMIC_GROUP_CONFIG) {
                setting.name
            } else {
                setting.cluster_name
            };
            Some(Synonym { name, value: convert::text(layer.get(name)?), source })
        });
        let default = setting.default.map(|value| Synonym {
            name: setting.cluster_name,
            value: value.into(),
            source: DEFAULT_CONFIG,
        });
        let synonyms = set.chain(default).collect();
        DescribedConfig { name: scope.name_of(setting), setting, read_only: scope == Scope::Node, synonyms }
    };
    scope.settings().map(describe).collect()
}

pub(super) fn topic_configs(image: &Image, overrides: &Overrides) -> Vec<DescribedConfig> {
    configs_in(
        Scope::Topic,
        &[
            (overrides, DYNAMIC_TOPIC_CONFIG),
            (&image.settings, DYNAMIC_DEFAULT_BROKER_CONFIG),
            (&image.file_settings, STATIC_BROKER_CONFIG),
        ],
    )
}

fn group_configs(image: &Image, group: &str) -> Vec<DescribedConfig> {
    let overrides = image.group_overrides.get(group).cloned().unwrap_or_default();
    configs_in(
        Scope::Group,
        &[
            (&overrides, DYNAMIC_GROUP_CONFIG),
            (&image.settings, DYNAMIC_DEFAULT_BROKER_CONFIG),
            (&image.file_settings, STATIC_BROKER_CONFIG),
        ],
    )
}

fn cluster_configs(image: &Image, node: Option<NodeId>) -> Vec<DescribedConfig> {
    let overrides = node.and_then(|node| image.node_settings.get(&node)).cloned().unwrap_or_default();
    configs_in(
        Scope::Cluster,
        &[
            (&overrides, DYNAMIC_BROKER_CONFIG),
            (&image.settings, DYNAMIC_DEFAULT_BROKER_CONFIG),
            (&image.file_settings, STATIC_BROKER_CONFIG),
        ],
    )
}

fn unknown_resource_type() -> Refusal {
    convert::invalid_request("only topics, groups and brokers have settings")
}

fn type_number(setting: &Setting) -> i8 {
    match setting.value_type() {
        ValueType::Switch => 1,
        ValueType::Text => 2,
        ValueType::Int => 3,
        ValueType::Long => 5,
        ValueType::Ratio => 6,
        ValueType::List => 7,
    }
}

/// The new value of a setting. `None` resets the setting to its default.
fn new_value(
    current: &[DescribedConfig],
    AlterableConfig { name, operation, value }: &AlterableConfig,
) -> Result<Option<String>, Refusal> {
    let value = match (*operation, value) {
        (DELETE, _) => return Ok(None),
        (_, None) => return Err(convert::invalid_request(format!("{name:?} has no value"))),
        (SET, Some(value)) => return Ok(Some(value.to_string())),
        (APPEND | SUBTRACT, Some(value)) => value,
        _ => return Err(convert::invalid_request("there is no such operation on a setting")),
    };
    let list = current.iter().find(|config| config.name == &**name && config.setting.value_type() == ValueType::List);
    let list = list.ok_or_else(|| Refusal::new(ErrorCode::InvalidConfig, format!("{name:?} is not a list")))?;
    let old = list.value().unwrap_or_default();
    let given = value.split(',').map(str::trim);
    let kept = old.split(',').map(str::trim).filter(|item| !given.clone().any(|other| other == *item));
    Ok(Some(kept.chain(given.clone().filter(|_| *operation == APPEND)).collect::<Vec<_>>().join(",")))
}

impl Connection {
    fn authorize_configs(&self, operation: Operation, resource_type: i8, name: &str) -> Result<(), Refusal> {
        let resource = match resource_type {
            TOPIC => ResourceRef::Topic(name),
            GROUP => ResourceRef::Group(name),
            _ => ResourceRef::Cluster,
        };
        self.session.check(operation, resource)
    }

    fn resource_configs(&self, image: &Image, resource_type: i8, name: &str) -> Result<Vec<DescribedConfig>, Refusal> {
        self.authorize_configs(Operation::DescribeConfigs, resource_type, name)?;
        let node_id = self.session.broker().node_id();
        match resource_type {
            TOPIC => Ok(topic_configs(image, &check_topic_name(name).and_then(|()| image.find_topic(name))?.overrides)),
            GROUP if name.is_empty() => Err(convert::invalid_request("the group's name is empty")),
            GROUP => Ok(group_configs(image, name)),
            BROKER if name.is_empty() => Ok(cluster_configs(image, None)
                .extract_if(.., |config| config.source() == DYNAMIC_DEFAULT_BROKER_CONFIG)
                .collect()),
            BROKER if name == node_id.to_string() => {
                let node_configs =
                    configs_in(Scope::Node, &[(&self.session.broker().shared.config.own, STATIC_BROKER_CONFIG)]);
                Ok(cluster_configs(image, Some(node_id)).into_iter().chain(node_configs).collect())
            }
            BROKER => {
                Err(convert::invalid_request(format!("this is node {node_id}, and each node describes only itself")))
            }
            _ => Err(unknown_resource_type()),
        }
    }

    pub(super) fn describe_configs(&self, request: DescribeConfigs) -> DescribeConfigsResponse {
        let image = self.session.image();
        let entry = |config: DescribedConfig| {
            let synonyms =
                config.synonyms.iter().filter(|_| request.include_synonyms).map(|Synonym { name, value, source }| {
                    DescribeConfigsSynonym::default()
                        .with_name((*name).into())
                        .with_value(Some(value.clone()))
                        .with_source(*source)
                });
            DescribeConfigsResourceResult::default()
                .with_name(config.name.into())
                .with_value(config.value())
                .with_read_only(config.read_only)
                .with_config_source(config.source())
                .with_synonyms(synonyms.collect())
                .with_config_type(type_number(config.setting))
                .with_documentation(request.include_documentation.then(|| config.setting.explanation.into()))
        };
        let resources = convert::deduplicate(request.resources, |resource| {
            (resource.resource_type, resource.resource_name.clone())
        });
        let results = resources.into_iter().enumerate().map(
            |(index, (DescribeConfigsResource { resource_type, resource_name, configuration_keys }, _))| {
                let found = match index {
                    ..MAX_DESCRIBED_RESOURCES if resource_type == BROKER_LOGGER => {
                        self.describe_loggers(&resource_name)
                    }
                    ..MAX_DESCRIBED_RESOURCES => self
                        .resource_configs(&image, resource_type, &resource_name)
                        .map(|configs| configs.into_iter().map(entry).collect()),
                    _ => Err(convert::invalid_request(format!(
                        "one request describes at most {MAX_DESCRIBED_RESOURCES} resources"
                    ))),
                };
                let keys = configuration_keys.unwrap_or_default();
                let is_requested =
                    |config: &DescribeConfigsResourceResult| keys.is_empty() || keys.contains(&config.name);
                DescribeConfigsResult::default()
                    .with_resource_type(resource_type)
                    .with_resource_name(resource_name)
                    .with_error_code(convert::error_code(&found))
                    .with_error_message(convert::error_message(&found))
                    .with_configs(found.into_iter().flatten().filter(is_requested).collect())
            },
        );
        DescribeConfigsResponse::default().with_results(results.collect())
    }

    /// The names of the resources of one type that have settings.
    fn config_resource_names(image: &Image, resource_type: i8) -> Result<Vec<StrBytes>, Refusal> {
        Ok(match resource_type {
            TOPIC => image.topics_by_name().map(|topic| convert::text(&topic.name)).collect(),
            BROKER | BROKER_LOGGER => image.nodes.keys().map(convert::text).collect(),
            CLIENT_METRICS => Vec::new(),
            GROUP => image.group_overrides.keys().map(convert::text).collect(),
            _ => return Err(Refusal::new(ErrorCode::UnsupportedVersion, "there is no such type of resource")),
        })
    }

    /// Version 0 lists only the subscriptions to clients' metrics, of which there are none.
    pub(super) fn list_config_resources(
        &self,
        version: i16,
        request: ListConfigResources,
    ) -> ListConfigResourcesResponse {
        let types: BTreeSet<i8> = match &request.resource_types[..] {
            _ if version == 0 => [CLIENT_METRICS].into(),
            [] => [TOPIC, BROKER, BROKER_LOGGER, GROUP].into(),
            types => types.iter().copied().collect(),
        };
        let listed = self.session.describe_cluster_configs().and_then(|image| {
            let mut resources = Vec::new();
            for resource_type in types {
                let resource = ConfigResource::default().with_resource_type(resource_type);
                let names = Connection::config_resource_names(&image, resource_type)?;
                resources.extend(names.into_iter().map(|name| resource.clone().with_resource_name(name)));
            }
            Ok(resources)
        });
        ListConfigResourcesResponse::default()
            .with_error_code(convert::error_code(&listed))
            .with_config_resources(listed.unwrap_or_default())
    }

    /// With `replace`, every setting that the request leaves out is reset to its default.
    async fn alter_resource(
        &self,
        resource: &AlterConfigsResource<AlterableConfig>,
        replace: bool,
        dry_run: bool,
    ) -> Result<(), Refusal> {
        if resource.resource_type == BROKER_LOGGER && !replace {
            return self.alter_loggers(&resource.resource_name, &resource.configs, dry_run);
        }
        self.authorize_configs(Operation::AlterConfigs, resource.resource_type, &resource.resource_name)?;
        let image = self.session.image();
        let mut seen = HashSet::new();
        let node = resource.resource_name.parse().ok().map(NodeId);
        let (scope, current) = match resource.resource_type {
            TOPIC => (Scope::Topic, topic_configs(&image, &image.find_topic(&resource.resource_name)?.overrides)),
            GROUP => (Scope::Group, group_configs(&image, &resource.resource_name)),
            BROKER if resource.resource_name.is_empty() || node.is_some() => {
                (Scope::Cluster, cluster_configs(&image, node))
            }
            BROKER => return Err(convert::invalid_request("a broker is named by its id")),
            _ => return Err(unknown_resource_type()),
        };
        let mut settings: Vec<_> =
            current.iter().filter(|_| replace).map(|config| (config.name.to_owned(), None)).collect();
        for edit in &resource.configs {
            if !seen.insert(&edit.name) {
                return Err(convert::invalid_request(format!("{:?} is given twice", edit.name)));
            }
            // Deleting an unknown setting is not an error: it has no value, so there is nothing to delete.
            if edit.operation != DELETE || Scope::find(&[scope], &edit.name).is_ok() {
                settings.push((edit.name.to_string(), new_value(&current, edit)?));
            }
        }
        let change = match (scope, node) {
            (Scope::Group, _) => {
                let edits = GroupEdits { group: resource.resource_name.to_string(), settings, dry_run };
                return self.session.alter_group_settings(edits, convert::duration(DEFAULT_TIMEOUT_MS)).await;
            }
            (Scope::Topic, _) => AdminChange::AlterTopic {
                name: resource.resource_name.to_string(),
                partitions: None,
                assignment: Vec::new(),
                settings,
            },
            (_, Some(node)) => AdminChange::AlterNode { node, settings },
            (_, None) => AdminChange::AlterCluster { settings },
        };
        self.apply_change(change, DEFAULT_TIMEOUT_MS, dry_run).await.map_err(|refusal| match (scope, refusal.code()) {
            (Scope::Cluster, ErrorCode::InvalidConfig | ErrorCode::ResourceNotFound) => {
                convert::invalid_request(refusal.message)
            }
            _ => refusal,
        })
    }

    async fn alter_resources(
        &self,
        resources: Vec<AlterConfigsResource<AlterableConfig>>,
        replace: bool,
        dry_run: bool,
    ) -> impl Iterator<Item = (AlterConfigsResource<AlterableConfig>, Result<(), Refusal>)> {
        let resources =
            convert::deduplicate(resources, |resource| (resource.resource_type, resource.resource_name.clone()));
        let altering = resources.into_iter().map(async |(resource, unique)| {
            let outcome = if unique.is_ok() { self.alter_resource(&resource, replace, dry_run).await } else { unique };
            (resource, outcome)
        });
        join_all(altering).await.into_iter()
    }

    pub(super) async fn alter_configs(&self, request: AlterConfigs) -> AlterConfigsResponse {
        let resources =
            request.resources.into_iter().map(|AlterConfigsResource { resource_type, resource_name, configs }| {
                let configs = configs.into_iter().map(|config| AlterableConfig {
                    name: config.name,
                    operation: SET,
                    value: config.value,
                });
                AlterConfigsResource { resource_type, resource_name, configs: configs.collect() }
            });
        let results =
            self.alter_resources(resources.collect(), true, request.validate_only).await.map(|(resource, outcome)| {
                let result = alter_configs_response::AlterConfigsResourceResponse::default();
                let result =
                    result.with_resource_type(resource.resource_type).with_resource_name(resource.resource_name);
                result
                    .with_error_code(convert::error_code(&outcome))
                    .with_error_message(convert::error_message(&outcome))
            });
        AlterConfigsResponse::default().with_responses(results.collect())
    }

    pub(super) async fn incremental_alter_configs(
        &self,
        request: IncrementalAlterConfigs,
    ) -> IncrementalAlterConfigsResponse {
        let results =
            self.alter_resources(request.resources, false, request.validate_only).await.map(|(resource, outcome)| {
                let result = incremental_alter_configs_response::AlterConfigsResourceResponse::default();
                let result =
                    result.with_resource_type(resource.resource_type).with_resource_name(resource.resource_name);
                result
                    .with_error_code(convert::error_code(&outcome))
                    .with_error_message(convert::error_message(&outcome))
            });
        IncrementalAlterConfigsResponse::default().with_responses(results.collect())
    }
}
