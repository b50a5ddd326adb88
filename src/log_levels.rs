//! The levels of the node's own log, which an operator can change while the node runs.
//!
//! A logger is a module of the code, with `.` in place of `::`. A logger with no level of its own has its parent's.

use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::{Registry, reload};

/// The parent of all other loggers.
pub const ROOT: &str = "root";
/// The loggers that an operator can name.
pub const LOGGERS: [&str; 15] = [
    ROOT,
    "abreast",
    "abreast.access",
    "abreast.controller",
    "abreast.coordinator",
    "abreast.http",
    "abreast.kafka",
    "abreast.native",
    "abreast.node",
    "abreast.replica",
    "abreast_net",
    "abreast_storage",
    "openraft",
    "quinn",
    "rustls",
];

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// Returns the filter for the process's log. It starts as `initial`, and [`set`] changes it.
pub fn filter(initial: Targets) -> reload::Layer<Targets, Registry> {
    let (filter, handle) = reload::Layer::new(initial);
    let _ = FILTER.set(handle);
    filter
}

fn target_of(logger: &str) -> String {
    logger.replace('.', "::")
}

/// The level that is in force for a logger.
pub fn get(logger: &str) -> LevelFilter {
    use tracing::Level;
    let target = target_of(logger);
    let most_verbose = |targets: &Targets| {
        let levels = [Level::TRACE, Level::DEBUG, Level::INFO, Level::WARN, Level::ERROR];
        levels.into_iter().find(|level| targets.would_enable(&target, level))
    };
    FILTER.get().and_then(|filter| filter.with_current(most_verbose).ok()?).into()
}

/// Sets a logger's level until the process ends. With `None`, the logger gets its parent's level.
pub fn set(logger: &str, level: Option<LevelFilter>) {
    let target = target_of(logger);
    let change = |targets: &mut Targets| {
        let default = if logger == ROOT { level } else { targets.default_level() };
        let others = targets.iter().filter(|(other, _)| *other != target);
        let own = level.filter(|_| logger != ROOT).map(|level| (&*target, level));
        *targets = Targets::new().with_targets(others.chain(own)).with_default(default.unwrap_or(LevelFilter::OFF));
    };
    let _ = FILTER.get().map(|filter| filter.modify(change));
}
