//! A node's log: which lines are written to standard error, and in which format.

use std::io::IsTerminal;

use abreast_config::LogFormat;
use abreast_record::NodeId;
use json_subscriber::JsonLayer;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::time::SystemTime;
use tracing_subscriber::prelude::*;

/// Reads the value of `ABREAST_LOG`. `None` if it is not a list of levels and `module=level` pairs.
fn parse_filter(text: &str) -> Option<Targets> {
    // The parser would take a mistyped level for the name of a module, and then log nothing.
    let is_valid =
        text.split(',').all(|part| part.contains('=') || part.parse::<tracing::Level>().is_ok() || part == "off");
    text.parse().ok().filter(|_| is_valid)
}

/// Starts logging for the whole process. In JSON, every line has a `node` field with this node's id.
pub(super) fn start(format: LogFormat, node: NodeId) {
    let requested = std::env::var("ABREAST_LOG").ok();
    let filter = requested.as_deref().and_then(parse_filter);
    let ignored = requested.filter(|_| filter.is_none());
    let filter = filter.unwrap_or_else(|| {
        Targets::new()
            .with_default(LevelFilter::ERROR)
            .with_target("abreast", LevelFilter::INFO)
            .with_target("openraft", LevelFilter::OFF)
    });
    // Errors in writing a line are dropped, because a log on a full disk must not stop the node.
    let layer = match format {
        LogFormat::Text => tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .log_internal_errors(false)
            .with_target(false)
            .with_ansi(std::io::stderr().is_terminal())
            .boxed(),
        LogFormat::Json => {
            let mut json = JsonLayer::stderr();
            json.log_internal_errors(false)
                .with_timer("timestamp", SystemTime)
                .with_level("level")
                .with_target("target")
                .with_flattened_event()
                .add_static_field("node", node.0.into());
            json.boxed()
        }
    };
    tracing_subscriber::registry().with(crate::log_levels::filter(filter)).with(layer).init();
    if let Some(text) = ignored {
        tracing::warn!("ABREAST_LOG={text:?} is ignored; expected a level, such as debug, or abreast=debug");
    }
}
