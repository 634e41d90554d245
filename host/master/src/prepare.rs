//! Everything that can be checked before a job starts: its plugins and its checkpoint.

use std::collections::BTreeMap;
use std::path::{self, Path};

use sateen_model::{Mode, Position, Slot};
use sateen_params::checkpoint::Checkpoint;
use sateen_sandbox::{ConfigureError, Plugin, Sandbox};
use sateen_spec::{
    ActivePlugin, JobFile, PluginUse, Problem, Problems, Servers, StoredJob, suggest,
};

use crate::Error;

/// A job that is known to be able to start.
pub struct Prepared {
    pub(crate) file: JobFile,
    pub(crate) stored: StoredJob,
    pub(crate) plugins: Vec<Plugin>,
    /// By optimizer.
    slots: BTreeMap<String, Vec<Slot>>,
}

impl Prepared {
    /// Reads a job file, and compiles and configures its plugins. `sateen` is this binary.
    pub fn check(path: &Path, overrides: &[String], sateen: &Path) -> Result<Self, Error> {
        let file = JobFile::load(path, overrides).map_err(Error::bad_input)?;
        let job = file.job.clone();
        let shards = job.servers.as_ref().map_or(0, Servers::fresh_shards);
        let stored = StoredJob {
            job: job.clone(),
            shards,
            optimizers: BTreeMap::new(),
            resume: None,
            start: Position::default(),
            start_updates: 0,
        };
        let mut prepared = Self { file, stored, plugins: Vec::new(), slots: BTreeMap::new() };

        let sandbox = Sandbox::new(sateen)?;
        let checked = job
            .optimizers
            .iter()
            .map(|(name, wanted)| prepared.add_optimizer(&sandbox, name, wanted));
        let problems: Vec<Problem> =
            checked.filter_map(Result::err).flat_map(|problems| problems.0).collect();
        if problems.is_empty() { Ok(prepared) } else { Err(Error::bad_input(Problems(problems))) }
    }

    pub fn stored(&self) -> &StoredJob {
        &self.stored
    }

    fn add_optimizer(
        &mut self,
        sandbox: &Sandbox,
        name: &str,
        wanted: &PluginUse,
    ) -> Result<(), Problems> {
        let at_plugin =
            |message: String| self.file.problem(&["optimizers", name, "plugin"], message);
        let plugin = find_plugin(&wanted.plugin, &self.file.job.folder).map_err(at_plugin)?;
        let loaded =
            sandbox.load_optimizer(&plugin).map_err(|error| at_plugin(error.to_string()))?;

        let locate = |error: ConfigureError| {
            let (parameter, hint) = match &error {
                ConfigureError::Fault(fault) => return at_plugin(fault.to_string()),
                ConfigureError::Invalid { parameter, .. } => (parameter, String::new()),
                ConfigureError::Unknown { parameter, .. } => {
                    let known = loaded.parameters().iter().map(|declared| declared.name.as_str());
                    (parameter, format!("; {}", suggest(parameter, known)))
                }
            };
            self.file.problem(&["optimizers", name, "params", parameter], format!("{error}{hint}"))
        };
        let refused = wanted
            .params
            .iter()
            .filter_map(|(parameter, value)| loaded.accept(parameter, value).err());
        let problems: Vec<Problem> = refused.map(locate).collect();
        if !problems.is_empty() {
            return Err(Problems(problems));
        }
        let optimizer = loaded.configure(&wanted.params).map_err(locate)?;

        let params = optimizer.settings().clone();
        let active =
            ActivePlugin { plugin: wanted.plugin.clone(), digest: plugin.digest(), params };
        self.stored.optimizers.insert(name.to_owned(), active);
        self.slots.insert(name.to_owned(), optimizer.slots().to_vec());
        self.plugins.push(plugin);
        Ok(())
    }

    /// What to tell a user who starts from nothing, where the job has saved before.
    pub fn earlier_checkpoint(&self) -> Option<String> {
        let checkpoint = Checkpoint::open(self.stored.job.checkpoints.dir.as_ref()?).ok()?;
        let path = checkpoint.path().display();
        Some(format!("starting from step 0; `--resume {path}` would go on from there"))
    }

    /// Makes the job start from a checkpoint. Returns what the user should know about the result.
    pub fn resume(&mut self, path: &Path) -> Result<Vec<String>, Error> {
        let checkpoint = Checkpoint::open(path).map_err(Error::bad_input)?;
        let (manifest, shown) = (checkpoint.manifest(), checkpoint.path().display());
        let refuse = |key: &[&str], message: String| {
            Error::bad_input(Problems::from(self.file.problem(key, message)))
        };

        let shards = manifest.shards();
        match &self.stored.job.servers {
            None => return Err(refuse(&[], "a job without servers has nothing to resume".into())),
            Some(servers) if servers.shards.is_some_and(|wanted| wanted != shards) => {
                return Err(refuse(
                    &["servers", "shards"],
                    format!("{shown} has {shards} shards, and a job keeps its number"),
                ));
            }
            Some(servers) if servers.instances > shards => {
                return Err(refuse(
                    &["servers", "instances"],
                    format!("{shown} has only {shards} shards to give to servers"),
                ));
            }
            Some(_) => {}
        }
        let mut notes = vec![format!("resuming at step {} from {shown}", manifest.step)];
        for saved in manifest.parameters() {
            let (parameter, optimizer) = (&saved.parameter, saved.parameter.optimizer());
            let Some(slots) = self.slots.get(optimizer) else {
                let message =
                    format!("{parameter} in {shown} needs an optimizer named `{optimizer}`");
                return Err(refuse(&["optimizers"], message));
            };
            notes.extend(
                saved
                    .fresh(slots)
                    .map(|slot| format!("slot `{}` of {parameter} starts fresh", slot.name)),
            );
        }
        if manifest.seed != self.stored.job.seed {
            notes.push(format!(
                "the seed was {}, so rows that were never pushed to change their values",
                manifest.seed
            ));
        }
        let job = &self.stored.job;
        let mut start = Position { step: manifest.step, trainers: manifest.trainers.clone() };
        if job.mode == Mode::Sync || start.trainers.len() != job.trainers().count() {
            if start.trainers.iter().any(|&ended| ended > start.step) {
                notes.push("trainers that were ahead of that step repeat their later steps".into());
            }
            start.trainers.clear();
        }
        checkpoint.verify().map_err(Error::bad_input)?;
        self.stored.resume = Some(path::absolute(checkpoint.path())?);
        (self.stored.shards, self.stored.start) = (shards, start);
        self.stored.start_updates = manifest.updates();
        Ok(notes)
    }
}

fn find_plugin(name: &str, folder: &Path) -> Result<Plugin, String> {
    if name.contains('/') || name.ends_with(".wasm") {
        return Plugin::read(name, &folder.join(name)).map_err(|error| error.to_string());
    }
    Plugin::bundled(name).ok_or_else(|| {
        format!(
            "no plugin `{name}` is bundled, and it is no path to a .wasm file; {}",
            suggest(name, Plugin::bundled_names())
        )
    })
}
