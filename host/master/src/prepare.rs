//! Everything that can be checked before a job starts: its plugins and its checkpoint.

use std::collections::BTreeMap;
use std::path::{self, Path};

use sateen_model::{Mode, Position, Slot};
use sateen_params::checkpoint::Checkpoint;
use sateen_sandbox::{ConfigureError, LoadError, Plugin, Role, Sandbox, Settings, Signature};
use sateen_spec::{
    ActivePlugin, Group, JobFile, Needs, PluginUse, Plugins, Problem, Problems, Servers, StoredJob,
    suggest,
};

use crate::{Error, staging};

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
            plugins: Plugins::default(),
            resume: None,
            start: Position::default(),
            start_updates: 0,
        };
        let mut prepared = Self { file, stored, plugins: Vec::new(), slots: BTreeMap::new() };

        let sandbox = Sandbox::new(sateen)?;
        let mut problems = Vec::new();
        for (role, uses) in [
            (Role::Optimizer, &job.optimizers),
            (Role::Placement, &job.placements),
            (Role::Handler, &job.handlers),
        ] {
            let checked =
                uses.iter().map(|(name, wanted)| prepared.add(&sandbox, role, name, wanted));
            problems.extend(checked.filter_map(Result::err).flat_map(|problems| problems.0));
        }
        if problems.is_empty() { Ok(prepared) } else { Err(Error::bad_input(Problems(problems))) }
    }

    /// What is allowed, but can hardly be meant.
    pub fn warnings(&self) -> Vec<String> {
        let job = &self.stored.job;
        let is_too_large = |Group { needs: Needs { resources: asks, .. }, .. }: &Group| {
            let lacks = |has: Option<u64>, asked: u64| has.is_some_and(|has| has < asked);
            !job.nodes.is_empty()
                && job
                    .nodes
                    .iter()
                    .all(|it| lacks(it.millicpus, asks.millicpus) || lacks(it.memory, asks.memory))
        };
        let too_large = job.all_groups().filter(is_too_large);
        too_large
            .map(|group| {
                format!("no node is large enough for `{}`, so it will stay pending", group.name)
            })
            .collect()
    }

    /// Tries out the groups' files, as starting the job would.
    pub fn check_files(&self) -> Result<(), Error> {
        staging::gather_files(&self.file, tempfile::tempdir()?.path()).map_err(Error::bad_input)
    }

    pub fn stored(&self) -> &StoredJob {
        &self.stored
    }

    fn add(
        &mut self,
        sandbox: &Sandbox,
        role: Role,
        name: &str,
        wanted: &PluginUse,
    ) -> Result<(), Problems> {
        let (table, all) = match role {
            Role::Optimizer => ("optimizers", &mut self.stored.plugins.optimizers),
            Role::Placement => ("placements", &mut self.stored.plugins.placements),
            Role::Handler => ("handlers", &mut self.stored.plugins.handlers),
        };
        let usage = Usage { file: &self.file, table, name, wanted };
        let plugin = find_plugin(&wanted.plugin, role, &self.file.job.folder)
            .map_err(|why| usage.at_plugin(why))?;
        let params = match role {
            Role::Placement => {
                usage
                    .configure(
                        sandbox.load_placement(&plugin),
                        |it| it.signature(),
                        |it, params| it.configure(params),
                    )?
                    .0
            }
            Role::Handler => {
                usage
                    .configure(
                        sandbox.load_handler(&plugin),
                        |it| it.signature(),
                        |it, params| it.configure(params),
                    )?
                    .0
            }
            Role::Optimizer => {
                let (params, optimizer) = usage.configure(
                    sandbox.load_optimizer(&plugin),
                    |it| it.signature(),
                    |it, params| it.configure(params),
                )?;
                self.slots.insert(name.to_owned(), optimizer.slots().to_vec());
                params
            }
        };
        all.insert(
            name.to_owned(),
            ActivePlugin { plugin: wanted.plugin.clone(), digest: plugin.digest(), params },
        );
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

/// One use of a plugin, and where the job file has it.
struct Usage<'a> {
    file: &'a JobFile,
    table: &'a str,
    name: &'a str,
    wanted: &'a PluginUse,
}

impl Usage<'_> {
    fn at_plugin(&self, message: impl ToString) -> Problem {
        self.file.problem(&[self.table, self.name, "plugin"], message.to_string())
    }

    fn locate(&self, error: &ConfigureError, hint: &str) -> Problem {
        match error {
            ConfigureError::Fault(fault) => self.at_plugin(fault),
            ConfigureError::Invalid { parameter, .. }
            | ConfigureError::Unknown { parameter, .. } => self
                .file
                .problem(&[self.table, self.name, "params", parameter], format!("{error}{hint}")),
        }
    }

    /// Returns every parameter's value, and the configured plugin.
    fn configure<P, T>(
        &self,
        loaded: Result<P, LoadError>,
        signature: impl Fn(&P) -> &Signature,
        configure: impl FnOnce(P, &Settings) -> Result<T, ConfigureError>,
    ) -> Result<(Settings, T), Problems> {
        let loaded = loaded.map_err(|error| self.at_plugin(error))?;
        let signature = signature(&loaded);
        let refusal = |(parameter, value): (&String, _)| {
            let error = signature.accept(parameter, value).err()?;
            let known = signature.parameters().iter().map(|declared| declared.name.as_str());
            let hint = matches!(error, ConfigureError::Unknown { .. })
                .then(|| format!("; {}", suggest(parameter, known)));
            Some(self.locate(&error, &hint.unwrap_or_default()))
        };
        let problems: Vec<Problem> = self.wanted.params.iter().filter_map(refusal).collect();
        if !problems.is_empty() {
            return Err(Problems(problems));
        }
        let configured = signature
            .complete(&self.wanted.params)
            .and_then(|params| configure(loaded, &params).map(|it| (params, it)));
        configured.map_err(|error| self.locate(&error, "").into())
    }
}

fn find_plugin(name: &str, role: Role, folder: &Path) -> Result<Plugin, String> {
    if name.contains('/') || name.ends_with(".wasm") {
        return Plugin::read(name, &folder.join(name)).map_err(|error| error.to_string());
    }
    Plugin::bundled(name)
        .filter(|_| Plugin::bundled_names(role).any(|known| known == name))
        .ok_or_else(|| {
            format!(
                "no plugin `{name}` of this kind is bundled, and it is no path to a .wasm file; {}",
                suggest(name, Plugin::bundled_names(role))
            )
        })
}
