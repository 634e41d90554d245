//! How much a job's processes should log.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// The least severe kind of line that is logged. `Error` sorts lowest, and `Trace` highest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display,
)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.to_lowercase().as_str() {
            "error" => Self::Error,
            "warn" | "warning" => Self::Warn,
            "info" => Self::Info,
            "debug" => Self::Debug,
            "trace" => Self::Trace,
            _ => return Err(format!("`{text}` is not error, warn, info, debug or trace")),
        })
    }
}

/// A process's log levels. As text they read `info,db=debug`, as `RUST_LOG` does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Levels {
    /// The level of any logger that has none of its own.
    pub default: Level,
    /// The levels of single loggers, by the program's own names for them.
    pub loggers: BTreeMap<String, Level>,
}

impl FromStr for Levels {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut levels = Self::default();
        for part in text.split(',') {
            match part.split_once('=') {
                Some((logger, level)) => _ = levels.loggers.insert(logger.into(), level.parse()?),
                None => levels.default = part.parse()?,
            }
        }
        Ok(levels)
    }
}

impl fmt::Display for Levels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.default.fmt(f)?;
        self.loggers.iter().try_for_each(|(logger, level)| write!(f, ",{logger}={level}"))
    }
}
