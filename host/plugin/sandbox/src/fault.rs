//! How a plugin's failure is reported.

use std::fmt;

use wasmtime::{Trap, WasmBacktrace};

use crate::ConfigureError;
use crate::guest::one_line;

/// A call that trapped, broke a limit or gave bad output. Nothing of its output was kept.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Fault {
    plugin: String,
    cause: String,
    /// The guest's functions, innermost first.
    backtrace: Vec<String>,
}

/// An error of the host's own checks, which aborts the guest. Its text follows the plugin's name.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Violation(pub(crate) String);

impl Fault {
    /// `last_words` is what the guest last logged in this call, such as a panic's message.
    pub(crate) fn new(plugin: &str, error: &wasmtime::Error, last_words: Option<String>) -> Self {
        let cause = match (error.downcast_ref::<Violation>(), error.downcast_ref::<Trap>()) {
            (Some(violation), _) => violation.to_string(),
            (None, Some(trap)) => {
                let words = last_words.map(|words| format!(" after logging \"{words}\""));
                let trap = trap.to_string().replace("wasm trap: ", "");
                format!("trapped{}: {trap}", words.unwrap_or_default())
            }
            (None, None) => format!("failed: {}", one_line(&error.root_cause().to_string())),
        };
        let frames = error.downcast_ref::<WasmBacktrace>().map_or(&[][..], WasmBacktrace::frames);
        let backtrace = frames.iter().map(|frame| match frame.func_name() {
            Some(name) => one_line(&format!("{:#}", rustc_demangle::demangle(name))),
            None => format!("function {}", frame.func_index()),
        });
        Self { plugin: plugin.to_owned(), cause, backtrace: backtrace.collect() }
    }
}

impl From<ConfigureError> for Fault {
    /// For an instance that is recreated, with settings that the plugin has accepted before.
    fn from(error: ConfigureError) -> Self {
        match error {
            ConfigureError::Fault(fault) => fault,
            ConfigureError::Unknown { ref plugin, .. }
            | ConfigureError::Invalid { ref plugin, .. } => Self {
                plugin: plugin.clone(),
                cause: format!("failed: {error}"),
                backtrace: vec![],
            },
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plugin `{}` {}", self.plugin, self.cause)?;
        self.backtrace.iter().try_for_each(|function| write!(f, "\n    in {function}"))
    }
}
