//! Sets up a process: its open files and its log.

use std::{env, io};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sateen_model::{Level, Levels};
use sateen_spec::var;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{fmt, reload};

/// The limit on open files. A master needs a few for each container, and a log reader one.
const OPEN_FILES: u64 = 65_536;

pub fn allow_many_files() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current.is_some_and(|current| current < OPEN_FILES) {
        let current = Some(maximum.unwrap_or(OPEN_FILES).min(OPEN_FILES));
        // If this fails, a large job says that it has too many files open.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}

/// Logs to standard error, where a shim adds the time. Returns a function that changes the levels.
pub fn start_logging() -> impl Fn(&Levels) + Send {
    let first = env::var(var::LOG).ok().and_then(|text| text.parse().ok()).unwrap_or_default();
    let (filter, handle) = reload::Layer::new(targets(&first));
    let lines = fmt::layer().with_writer(io::stderr).without_time().with_target(false);
    tracing_subscriber::registry().with(filter).with(lines).init();
    // Reloading fails only if the subscriber is gone, and this one is global.
    move |levels| drop(handle.reload(targets(levels)))
}

/// A logger is a crate or a module, such as `sateen_wire`.
fn targets(levels: &Levels) -> Targets {
    let filter = |level: Level| match level {
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
        Level::Trace => LevelFilter::TRACE,
    };
    let loggers = levels.loggers.iter().map(|(logger, &level)| (logger, filter(level)));
    // The ZooKeeper client logs every attempt to connect, and Sateen already logs the outcome.
    let zookeeper = filter(if levels.default > Level::Info { Level::Info } else { Level::Error });
    let targets = Targets::new().with_target("zookeeper_client", zookeeper);
    targets.with_default(filter(levels.default)).with_targets(loggers)
}
