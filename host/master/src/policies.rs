//! Runs the placement policies, off the thread that answers commands.

use std::collections::BTreeMap;
use std::sync::Arc;

use sateen_cluster::Cluster;
use sateen_sandbox::placement::{Policy, Ranking, Request};
use sateen_sandbox::{Plugin, Sandbox};
use sateen_spec::{ActivePlugin, JobDir};

use crate::master::{Master, off_thread};

/// Each is loaded for its first question, and taken out of here while it answers one.
pub(crate) type Policies = BTreeMap<String, Policy>;

/// Loads the job's own copies of its plugins.
#[derive(Clone)]
pub(crate) struct Loader {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) dir: JobDir,
}

impl Loader {
    pub(crate) fn read(&self, active: &ActivePlugin) -> Result<Plugin, String> {
        let path = self.dir.plugin_file(&active.digest);
        Plugin::read_kept(&active.plugin, &path, &active.digest).map_err(|error| error.to_string())
    }

    fn policy(&self, active: &ActivePlugin) -> Result<Policy, String> {
        let plugin =
            self.sandbox.load_placement(&self.read(active)?).map_err(|error| error.to_string())?;
        plugin.configure(&active.params).map_err(|error| error.to_string())
    }
}

impl<C: Cluster> Master<C> {
    pub(crate) async fn rank(&self, name: &str, request: Request) -> Result<Ranking, String> {
        let loaded = self.policies.borrow_mut().remove(name);
        let mut policy = match loaded {
            Some(policy) => policy,
            None => {
                let (loader, active) =
                    (self.loader.clone(), self.book.borrow().plugins.placements[name].clone());
                off_thread(move || loader.policy(&active)).await?
            }
        };
        let place = move || Ok::<_, String>((policy.place(request), policy));
        let (ranking, policy) = off_thread(place).await?;
        self.policies.borrow_mut().insert(name.to_owned(), policy);
        ranking.map_err(|fault| fault.to_string())
    }
}
