//! The broker loggers of DescribeConfigs and IncrementalAlterConfigs, with which `kafka-configs` changes a node's log levels.

use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use tracing::level_filters::LevelFilter;

use super::configs::{DELETE, SET};
use super::connection::Connection;
use super::convert::invalid_request;
use super::requests::AlterableConfig;
use crate::access::ResourceRef;
use crate::log_levels::{self, LOGGERS, ROOT};
use crate::metadata::quoted;

const DYNAMIC_BROKER_LOGGER_CONFIG: i8 = 6;
/// Kafka's names of the levels. Abreast has no level above `ERROR`, so `FATAL` logs nothing.
const LEVELS: [(&str, LevelFilter); 7] = [
    ("TRACE", LevelFilter::TRACE),
    ("DEBUG", LevelFilter::DEBUG),
    ("INFO", LevelFilter::INFO),
    ("WARN", LevelFilter::WARN),
    ("ERROR", LevelFilter::ERROR),
    ("OFF", LevelFilter::OFF),
    ("FATAL", LevelFilter::OFF),
];

/// The logger's new level, or `None` if it is to have its parent's.
fn new_level(AlterableConfig { name, operation, value }: &AlterableConfig) -> Result<Option<LevelFilter>, Refusal> {
    let invalid = |message: String| Refusal::new(ErrorCode::InvalidConfig, message);
    if !LOGGERS.contains(&&**name) {
        return Err(invalid(format!("there is no logger {}; the loggers are {}", quoted(name), LOGGERS.join(", "))));
    }
    match (*operation, value.as_deref()) {
        (DELETE, _) if &**name == ROOT => Err(invalid_request("the root logger must have a level")),
        (DELETE, _) => Ok(None),
        (SET, Some(value)) => {
            let level = LEVELS.iter().find(|(known, _)| known.eq_ignore_ascii_case(value));
            let unknown =
                || invalid(format!("{} is none of {}", quoted(value), LEVELS.map(|(name, _)| name).join(", ")));
            level.map(|&(_, level)| Some(level)).ok_or_else(unknown)
        }
        _ => Err(invalid_request("a logger's level can only be set to a value, or deleted")),
    }
}

impl Connection {
    fn check_own_loggers(&self, operation: Operation, node: &str) -> Result<(), Refusal> {
        self.session.check(operation, ResourceRef::Cluster)?;
        match self.session.broker().node_id() {
            own if node == own.to_string() => Ok(()),
            own => Err(invalid_request(format!("this is node {own}, and each node has only its own loggers"))),
        }
    }

    pub(super) fn describe_loggers(&self, node: &str) -> Result<Vec<DescribeConfigsResourceResult>, Refusal> {
        self.check_own_loggers(Operation::DescribeConfigs, node)?;
        let describe = |logger: &'static str| {
            let current = log_levels::get(logger);
            DescribeConfigsResourceResult::default()
                .with_name(logger.into())
                .with_value(LEVELS.into_iter().find(|&(_, level)| level == current).map(|(name, _)| name.into()))
                .with_config_source(DYNAMIC_BROKER_LOGGER_CONFIG)
        };
        Ok(LOGGERS.map(describe).into())
    }

    /// Changes all of the loggers, or none.
    pub(super) fn alter_loggers(&self, node: &str, edits: &[AlterableConfig], dry_run: bool) -> Result<(), Refusal> {
        self.check_own_loggers(Operation::AlterConfigs, node)?;
        let levels = edits.iter().map(new_level).collect::<Result<Vec<_>, _>>()?;
        for (edit, level) in edits.iter().zip(levels).filter(|_| !dry_run) {
            log_levels::set(&edit.name, level);
            tracing::info!("the level of the logger {} is now {}", &*edit.name, log_levels::get(&edit.name));
        }
        Ok(())
    }
}
