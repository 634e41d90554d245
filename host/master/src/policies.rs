//! Runs the placement policies, off the thread that answers commands.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use sateen_sandbox::handler::Handler;
use sateen_sandbox::placement::{Policy, Ranking, Request};
use sateen_sandbox::{Plugin, Sandbox};
use sateen_spec::{ActivePlugin, JobDir, Role};

use crate::master::{Master, off_thread};

/// Each is loaded for its first question, and taken out of here while it answers one.
pub(crate) type Policies = BTreeMap<String, (ActivePlugin, Policy)>;

/// Loads the job's own copies of its plugins.
#[derive(Clone)]
pub(crate) struct Loader {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) dir: JobDir,
}

impl Loader {
    fn read(&self, active: &ActivePlugin) -> Result<Plugin, String> {
        let path = self.dir.plugin_file(&active.digest);
        Plugin::read_kept(&active.plugin, &path, &active.digest).map_err(|error| error.to_string())
    }

    pub(crate) fn handler(&self, active: &ActivePlugin) -> Result<Handler, String> {
        let plugin =
            self.sandbox.load_handler(&self.read(active)?).map_err(|error| error.to_string())?;
        plugin.configure(&active.params).map_err(|error| error.to_string())
    }

    fn policy(&self, active: &ActivePlugin) -> Result<Policy, String> {
        let plugin =
            self.sandbox.load_placement(&self.read(active)?).map_err(|error| error.to_string())?;
        plugin.configure(&active.params).map_err(|error| error.to_string())
    }
}

impl Master {
    /// The answer is that of the plugin which the policy has when it comes.
    pub(crate) async fn rank(&self, name: &str, request: Request) -> Result<Ranking, String> {
        let active = || self.book.borrow().plugins.placements[name].clone();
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
        let (loaded, loader) = (self.policies.borrow_mut().remove(name), self.loader.clone());
        let place = move || {
            let loaded = loaded.filter(|(own, _)| *own == active).map(|(_, policy)| Ok(policy));
            let mut policy = loaded.unwrap_or_else(|| loader.policy(&active))?;
            let began = Instant::now();
            Ok::<_, String>((policy.place(request), began.elapsed(), (active, policy)))
        };
        let (ranking, spent, loaded) = off_thread(place).await?;
        self.count_calls(Role::Placement, name, 1, spent);
        self.policies.borrow_mut().insert(name.to_owned(), loaded);
        ranking.map_err(|fault| fault.to_string())
    }
}
