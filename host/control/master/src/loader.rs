//! Loads the job's own copies of its plugins.

use std::sync::Arc;

use sateen_job_folder::JobDir;
use sateen_model::ActivePlugin;
use sateen_sandbox::handler::Handler;
use sateen_sandbox::{Plugin, Policy, Sandbox};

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

    pub(crate) fn policy(&self, active: &ActivePlugin) -> Result<Policy, String> {
        let plugin =
            self.sandbox.load_placement(&self.read(active)?).map_err(|error| error.to_string())?;
        plugin.configure(&active.params).map_err(|error| error.to_string())
    }
}
