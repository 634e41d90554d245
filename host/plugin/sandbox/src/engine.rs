//! The WebAssembly engine, and the clock that interrupts its guests.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use sateen_model::Role;
use wasmtime::component::Component;
use wasmtime::{Config, Engine};

use crate::cache::Cache;
use crate::linked::{Kind, Linked};
use crate::loaded::role_of;
use crate::{HandlerPlugin, LoadError, Loaded, OptimizerPlugin, PlacementPlugin, Plugin, compiler};

/// How often a running guest's CPU time is looked at.
const TICK: Duration = Duration::from_millis(100);

/// Loads plugins. A process needs only one.
pub struct Sandbox {
    engine: Engine,
    compiler: PathBuf,
    cache: Option<Cache>,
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
        Ok(Self { engine, compiler: sateen.to_owned(), cache: None })
    }

    /// Caches machine code in `folder`, if that is or can be made private to this user.
    pub fn with_cache(self, folder: &Path) -> Self {
        Self { cache: Some(Cache::new(folder, &self.engine)), ..self }
    }

    /// Loads a plugin that is of one of `roles`.
    pub fn load_any(&self, plugin: &Plugin, roles: &[Role]) -> Result<Loaded, LoadError> {
        Loaded::new(plugin, &self.compile(plugin)?, roles)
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
        let component = self.compile(plugin)?;
        role_of(&component, &[K::ROLE]).map_err(|reason| plugin.refuse(reason))?;
        Linked::new(plugin, &component)
    }

    fn compile(&self, plugin: &Plugin) -> Result<Component, LoadError> {
        compiler::compile(&self.engine, &self.compiler, self.cache.as_ref(), plugin)
            .map_err(|reason| plugin.refuse(reason))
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
