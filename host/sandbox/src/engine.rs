//! The WebAssembly engine, and the clock that interrupts its guests.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use wasmtime::{Config, Engine};

use crate::linked::{Kind, Linked};
use crate::{HandlerPlugin, LoadError, OptimizerPlugin, PlacementPlugin, Plugin, compiler};

/// How often a running guest's CPU time is looked at.
const TICK: Duration = Duration::from_millis(100);

/// Loads plugins. A process needs only one.
pub struct Sandbox {
    engine: Engine,
    compiler: PathBuf,
}

impl Sandbox {
    /// `sateen` is this version's binary, which compiles components in child processes.
    pub fn new(sateen: &Path) -> io::Result<Self> {
        let engine = new_engine().map_err(|error| io::Error::other(error.to_string()))?;
        let weak = engine.weak();
        thread::Builder::new().name("sandbox-clock".into()).spawn(move || {
            while let Some(engine) = weak.upgrade() {
                engine.increment_epoch();
                drop(engine);
                thread::sleep(TICK);
            }
        })?;
        Ok(Self { engine, compiler: sateen.to_owned() })
    }

    pub fn load_optimizer(&self, plugin: &Plugin) -> Result<OptimizerPlugin, LoadError> {
        self.load(plugin).map(OptimizerPlugin)
    }

    pub fn load_placement(&self, plugin: &Plugin) -> Result<PlacementPlugin, LoadError> {
        self.load(plugin).map(PlacementPlugin)
    }

    pub fn load_handler(&self, plugin: &Plugin) -> Result<HandlerPlugin, LoadError> {
        self.load(plugin).map(HandlerPlugin)
    }

    fn load<K: Kind>(&self, plugin: &Plugin) -> Result<Linked<K>, LoadError> {
        let component = compiler::compile(&self.engine, &self.compiler, plugin.bytes());
        Linked::new(plugin, &component.map_err(|reason| plugin.refuse(reason))?)
    }
}

pub(crate) fn new_engine() -> wasmtime::Result<Engine> {
    let mut config = Config::new();
    config.epoch_interruption(true);
    // Otherwise a plugin could compute different bits on different processors. NaNs need no such
    // care, since none is ever stored.
    config.relaxed_simd_deterministic(true);
    Engine::new(&config)
}
