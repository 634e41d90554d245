//! The parts of a master, put together. Each part depends only on those that are built before it.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use sateen_machine::own_binary;
use sateen_model::Levels;
use sateen_sandbox::Sandbox;
use sateen_spec::MASTER;

use crate::commands::Commands;
use crate::core::Core;
use crate::handlers::Handlers;
use crate::links::Links;
use crate::loader::Loader;
use crate::policies::Policies;
use crate::registry::Registry;
use crate::rewinds::Rewinds;
use crate::saves::Saves;
use crate::secrets::SecretChanges;
use crate::swaps::Swaps;
use crate::tickets::TicketChanges;

pub(crate) struct Master {
    pub(crate) core: Rc<Core>,
    pub(crate) saves: Rc<Saves>,
    pub(crate) rewinds: Rc<Rewinds>,
    pub(crate) swaps: Rc<Swaps>,
    pub(crate) commands: Rc<Commands>,
    pub(crate) handlers: Rc<Handlers>,
    pub(crate) links: Rc<Links>,
    pub(crate) policies: Policies,
    pub(crate) registry: Registry,
}

impl Master {
    pub(crate) fn new(core: Core, set_own_levels: Box<dyn Fn(&Levels)>) -> io::Result<Self> {
        set_own_levels(&core.state.borrow().levels.of(MASTER));
        let sandbox = Arc::new(Sandbox::new(own_binary()?)?.with_cache(&core.dir.cache()));
        let (loader, core) =
            (Loader { sandbox: sandbox.clone(), dir: core.dir.clone() }, Rc::new(core));
        let saves = Rc::new(Saves::new(core.clone()));
        let rewinds = Rc::new(Rewinds::new(core.clone(), saves.clone()));
        let swaps = Rc::new(Swaps::new(core.clone(), sandbox));
        let links = Rc::new(Links::new(core.clone(), rewinds.clone()));
        let commands = Rc::new(Commands {
            core: core.clone(),
            saves: saves.clone(),
            swaps: swaps.clone(),
            secrets: SecretChanges::new(core.clone()),
            tickets: TicketChanges { core: core.clone(), links: links.clone() },
            set_own_levels,
        });
        let handlers = Rc::new(Handlers::new(commands.clone(), loader.clone()));
        let (policies, registry) =
            (Policies::new(core.clone(), loader), Registry::new(core.clone()));
        Ok(Self { core, saves, rewinds, swaps, commands, handlers, links, policies, registry })
    }
}
