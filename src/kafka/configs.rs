//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs.

use std::collections::HashSet;

use crate::controller::AdminChange;
use abreast_config::{Overrides, Scope, Setting, ValueType};
use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::NodeId;
use futures_util::future::join_all;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{
    AlterConfigsResponse, DescribeConfigsResponse, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::connection::Connection;
use super::convert::{self, WAIT_MILLIS};
use super::requests::{
    AlterConfigs, AlteredResource, DescribeConfigs, DescribedResource, Edit, IncrementalAlterConfigs,
};
use crate::access::ResourceRef;
use crate::metadata::{Image, check_topic_name};

// Kinds of resource.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
// Where a value comes from.
const TOPICS_OWN: i8 = 1;
const NODES_OWN: i8 = 2;
const CLUSTERS: i8 = 3;
const FILE: i8 = 4;
const DEFAULT: i8 = 5;
// Operations on a setting.
const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// The response is hundreds of times as long as the request.
const MOST_DESCRIBED: usize = 20_000;

pub(super) struct Described {
    pub name: &'static str,
    setting: &'static Setting,
    read_only: bool,
    /// Each place that gives it a value, the one in force first: the name there, the value and the source.
    layers: Vec<(&'static str, StrBytes, i8)>,
}

impl Described {
    pub fn value(&self) -> Option<StrBytes> {
        self.layers.first().map(|(_, value, _)| value.clone())
    }

    pub fn source(&self) -> i8 {
        self.layers.first().map_or(DEFAULT, |&(.., source)| source)
    }
}

fn values(scope: Scope, layers: &[(&Overrides, i8)]) -> Vec<Described> {
    let describe = |setting: &'static Setting| {
        let set = layers.iter().filter_map(|&(layer, source)| {
            let name = if source == TOPICS_OWN { setting.name } else { setting.cluster_name };
            Some((name, convert::text(layer.get(name)?), source))
        });
        let layers = set.chain(setting.default.map(|value| (setting.cluster_name, value.into(), DEFAULT))).collect();
        Described { name: scope.name_of(setting), setting, read_only: scope == Scope::Node, layers }
    };
    scope.settings().map(describe).collect()
}

pub(super) fn topic_values(image: &Image, own: &Overrides) -> Vec<Described> {
    values(Scope::Topic, &[(own, TOPICS_OWN), (&image.settings, CLUSTERS), (&image.file_settings, FILE)])
}

fn cluster_values(image: &Image, node: Option<NodeId>) -> Vec<Described> {
    let own = node.and_then(|node| image.node_settings.get(&node)).cloned().unwrap_or_default();
    values(Scope::Cluster, &[(&own, NODES_OWN), (&image.settings, CLUSTERS), (&image.file_settings, FILE)])
}

fn unknown_kind() -> Refusal {
    convert::invalid("only topics and brokers have settings")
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

/// What the setting is to become. `None` takes it back to its default.
fn edited(current: &[Described], Edit { name, operation, value }: &Edit) -> Result<Option<String>, Refusal> {
    let value = match (*operation, value) {
        (DELETE, _) => return Ok(None),
        (_, None) => return Err(convert::invalid(format!("{name:?} has no value"))),
        (SET, Some(value)) => return Ok(Some(value.to_string())),
        (APPEND | SUBTRACT, Some(value)) => value,
        _ => return Err(convert::invalid("no such operation on a setting")),
    };
    let list = current.iter().find(|it| it.name == &**name && it.setting.value_type() == ValueType::List);
    let list = list.ok_or_else(|| Refusal::new(ErrorCode::InvalidConfig, format!("{name:?} is not a list")))?;
    let (old, given) = (list.value().unwrap_or_default(), value.split(',').map(str::trim));
    let kept = old.split(',').map(str::trim).filter(|item| !given.clone().any(|other| other == *item));
    Ok(Some(kept.chain(given.clone().filter(|_| *operation == APPEND)).collect::<Vec<_>>().join(",")))
}

impl Connection {
    fn check_settings(&self, operation: Operation, kind: i8, name: &str) -> Result<(), Refusal> {
        self.session.check(operation, if kind == TOPIC { ResourceRef::Topic(name) } else { ResourceRef::Cluster })
    }

    fn values_of(&self, image: &Image, kind: i8, name: &str) -> Result<Vec<Described>, Refusal> {
        self.check_settings(Operation::DescribeConfigs, kind, name)?;
        let me = self.session.broker().node_id();
        match kind {
            TOPIC => Ok(topic_values(image, &check_topic_name(name).and_then(|()| image.find(name))?.overrides)),
            BROKER if name.is_empty() => {
                Ok(cluster_values(image, None).extract_if(.., |it| it.source() == CLUSTERS).collect())
            }
            BROKER if name == me.to_string() => {
                let own = values(Scope::Node, &[(&self.session.broker().shared.config.own, FILE)]);
                Ok(cluster_values(image, Some(me)).into_iter().chain(own).collect())
            }
            BROKER => Err(convert::invalid(format!("this is node {me}, and each node describes only itself"))),
            _ => Err(unknown_kind()),
        }
    }

    pub(super) fn describe_configs(&self, request: DescribeConfigs) -> DescribeConfigsResponse {
        let image = self.session.image();
        let entry = |described: Described| {
            let synonyms = described.layers.iter().filter(|_| request.synonyms).map(|(name, value, source)| {
                DescribeConfigsSynonym::default()
                    .with_name((*name).into())
                    .with_value(Some(value.clone()))
                    .with_source(*source)
            });
            DescribeConfigsResourceResult::default()
                .with_name(described.name.into())
                .with_value(described.value())
                .with_read_only(described.read_only)
                .with_config_source(described.source())
                .with_synonyms(synonyms.collect())
                .with_config_type(type_number(described.setting))
                .with_documentation(request.documentation.then(|| described.setting.explanation.into()))
        };
        let resources = convert::once_each(request.resources, |resource| (resource.kind, resource.name.clone()));
        let results = resources.into_iter().enumerate().map(|(at, (DescribedResource { kind, name, keys }, _))| {
            let found = match at {
                ..MOST_DESCRIBED => self.values_of(&image, kind, &name),
                _ => Err(convert::invalid(format!("one request describes at most {MOST_DESCRIBED} resources"))),
            };
            let keys = keys.unwrap_or_default();
            let is_wanted = |described: &Described| keys.is_empty() || keys.iter().any(|key| &**key == described.name);
            DescribeConfigsResult::default()
                .with_resource_type(kind)
                .with_resource_name(name)
                .with_error_code(convert::code(&found))
                .with_error_message(convert::message(&found))
                .with_configs(found.into_iter().flatten().filter(is_wanted).map(entry).collect())
        });
        DescribeConfigsResponse::default().with_results(results.collect())
    }

    /// With `replace`, whatever the edits leave out goes back to its default.
    async fn alter(&self, resource: &AlteredResource<Edit>, replace: bool, dry_run: bool) -> Result<(), Refusal> {
        self.check_settings(Operation::AlterConfigs, resource.kind, &resource.name)?;
        let (image, mut named, node) = (self.session.image(), HashSet::new(), resource.name.parse().ok().map(NodeId));
        let (scope, current) = match resource.kind {
            TOPIC => (Scope::Topic, topic_values(&image, &image.find(&resource.name)?.overrides)),
            BROKER if resource.name.is_empty() || node.is_some() => (Scope::Cluster, cluster_values(&image, node)),
            BROKER => return Err(convert::invalid("a broker is named by its id")),
            _ => return Err(unknown_kind()),
        };
        let mut settings: Vec<_> = current.iter().filter(|_| replace).map(|it| (it.name.to_owned(), None)).collect();
        for edit in &resource.edits {
            if !named.insert(&edit.name) {
                return Err(convert::invalid(format!("{:?} is given twice", edit.name)));
            }
            // A setting that does not exist is not set, so there is nothing to delete.
            if edit.operation != DELETE || Scope::find(&[scope], &edit.name).is_ok() {
                settings.push((edit.name.to_string(), edited(&current, edit)?));
            }
        }
        let change = match (scope, node) {
            (Scope::Topic, _) => AdminChange::AlterTopic {
                name: resource.name.to_string(),
                partitions: None,
                assignment: Vec::new(),
                settings,
            },
            (_, Some(node)) => AdminChange::AlterNode { node, settings },
            (_, None) => AdminChange::AlterCluster { settings },
        };
        self.change(change, WAIT_MILLIS, dry_run).await.map_err(|refusal| match (scope, refusal.code()) {
            (Scope::Cluster, ErrorCode::InvalidConfig | ErrorCode::ResourceNotFound) => {
                convert::invalid(refusal.message)
            }
            _ => refusal,
        })
    }

    async fn alter_each(
        &self,
        resources: Vec<AlteredResource<Edit>>,
        replace: bool,
        dry_run: bool,
    ) -> impl Iterator<Item = (AlteredResource<Edit>, Result<(), Refusal>)> {
        let resources = convert::once_each(resources, |resource| (resource.kind, resource.name.clone()));
        let altering = resources.into_iter().map(async |(resource, unique)| {
            let outcome = if unique.is_ok() { self.alter(&resource, replace, dry_run).await } else { unique };
            (resource, outcome)
        });
        join_all(altering).await.into_iter()
    }

    pub(super) async fn replace_configs(&self, request: AlterConfigs) -> AlterConfigsResponse {
        let resources = request.resources.into_iter().map(|AlteredResource { kind, name, edits }| {
            let edits = edits.into_iter().map(|it| Edit { name: it.name, operation: SET, value: it.value });
            AlteredResource { kind, name, edits: edits.collect() }
        });
        let results =
            self.alter_each(resources.collect(), true, request.validate_only).await.map(|(resource, outcome)| {
                let result = alter_configs_response::AlterConfigsResourceResponse::default();
                let result = result.with_resource_type(resource.kind).with_resource_name(resource.name);
                result.with_error_code(convert::code(&outcome)).with_error_message(convert::message(&outcome))
            });
        AlterConfigsResponse::default().with_responses(results.collect())
    }

    pub(super) async fn edit_configs(&self, request: IncrementalAlterConfigs) -> IncrementalAlterConfigsResponse {
        let results =
            self.alter_each(request.resources, false, request.validate_only).await.map(|(resource, outcome)| {
                let result = incremental_alter_configs_response::AlterConfigsResourceResponse::default();
                let result = result.with_resource_type(resource.kind).with_resource_name(resource.name);
                result.with_error_code(convert::code(&outcome)).with_error_message(convert::message(&outcome))
            });
        IncrementalAlterConfigsResponse::default().with_responses(results.collect())
    }
}
