//! Runs the placement policies, off the thread that answers commands.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use sateen_model::placement::{Ranking, Request};
use sateen_model::{ActivePlugin, Role};
use sateen_sandbox::Policy;
use sateen_wire::off_thread;

use crate::core::Core;
use crate::loader::Loader;

pub(crate) struct Policies {
    core: Rc<Core>,
    loader: Loader,
    /// The loaded policies. Each is loaded for its first call, and taken out while a call runs.
    loaded: RefCell<BTreeMap<String, (ActivePlugin, Policy)>>,
}

impl Policies {
    pub(crate) fn new(core: Rc<Core>, loader: Loader) -> Self {
        Self { core, loader, loaded: RefCell::default() }
    }

    /// Has a policy rank the nodes. If its plugin is swapped meanwhile, the new one is asked.
    pub(crate) async fn rank(&self, name: &str, request: Request) -> Result<Ranking, String> {
        let active = || self.core.state.borrow().plugins.placements[name].clone();
        loop {
            let asked = active();
            let ranking = self.ask_policy(name, asked.clone(), request.clone()).await;
            if asked == active() {
                return ranking;
            }
        }
    }

    async fn ask_policy(
        &self,
        name: &str,
        active: ActivePlugin,
        request: Request,
    ) -> Result<Ranking, String> {
        let (loaded, loader) = (self.loaded.borrow_mut().remove(name), self.loader.clone());
        let place = move || {
            let loaded = loaded.filter(|(own, _)| *own == active).map(|(_, policy)| Ok(policy));
            let mut policy = loaded.unwrap_or_else(|| loader.policy(&active))?;
            let began = Instant::now();
            Ok::<_, String>((policy.place(request), began.elapsed(), (active, policy)))
        };
        let (ranking, spent, loaded) = off_thread(place).await?;
        self.core.count_calls(Role::Placement, name, 1, spent);
        self.loaded.borrow_mut().insert(name.to_owned(), loaded);
        ranking.map_err(|fault| fault.to_string())
    }
}
