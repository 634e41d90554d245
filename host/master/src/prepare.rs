//! Everything that can be checked before a job starts: its plugins and its checkpoint.

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};
use std::{panic, thread};

use sateen_model::{Mode, Position, Slot};
use sateen_params::checkpoint::Checkpoint;
use sateen_sandbox::{ConfigureError, Plugin, Sandbox, Settings};
use sateen_spec::{
    ActivePlugin, Group, Home, JobFile, Needs, PluginUse, Plugins, Problem, Problems, Role,
    Servers, StoredJob, VOLUME,
};

use crate::{Error, staging};

/// A job that is known to be able to start.
pub struct Prepared {
    pub(crate) file: JobFile,
    pub(crate) stored: StoredJob,
    pub(crate) plugins: Vec<Plugin>,
    /// By optimizer.
    slots: BTreeMap<String, Vec<Slot>>,
    /// A checkpoint on the cluster's volume, which can be looked at only once the master's pod runs.
    pub(crate) distant_resume: Option<PathBuf>,
    /// What the user should know about a resume.
    pub notes: Vec<String>,
}

impl Prepared {
    /// Reads a job file, and compiles and configures its plugins, for a start from nothing or from
    /// the checkpoint `resume`. `sateen` is this binary.
    pub fn check(
        path: &Path,
        overrides: &[String],
        resume: Option<&Path>,
        sateen: &Path,
    ) -> Result<Self, Error> {
        let file = JobFile::load(path, overrides).map_err(Error::bad_input)?;
        let is_distant = |path: &&Path| file.job.kubernetes.is_some() && path.starts_with(VOLUME);
        if let Some(distant) = resume.filter(is_distant) {
            return Ok(Self {
                distant_resume: Some(distant.into()),
                ..Self::of(file, None, sateen)?
            });
        }
        let checkpoint = resume.map(Checkpoint::open).transpose().map_err(Error::bad_input)?;
        let prepared = Self::of(file, checkpoint.as_ref(), sateen)?;
        checkpoint.iter().try_for_each(verify)?;
        Ok(prepared)
    }

    /// Of the checkpoint, it reads only the manifest and the plugins.
    pub(crate) fn of(
        file: JobFile,
        checkpoint: Option<&Checkpoint>,
        sateen: &Path,
    ) -> Result<Self, Error> {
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
        let (plugins, slots, distant_resume, notes) = Default::default();
        let mut prepared = Self { file, stored, plugins, slots, distant_resume, notes };

        let sandbox = Sandbox::new(sateen)?;
        // A job that is refused must not be what creates the home.
        let sandbox = match Home::from_env() {
            Ok(home) if home.path().exists() => sandbox.with_cache(&home.cache()),
            _ => sandbox,
        };
        let checked = job.uses().map(|(role, name, wanted)| {
            prepared.add(&sandbox, Usage { role, name, wanted }, checkpoint)
        });
        let problems = Vec::from_iter(checked.filter_map(Result::err).flat_map(|all| all.0));
        if !problems.is_empty() {
            return Err(Error::bad_input(Problems(problems)));
        }
        checkpoint.map_or(Ok(()), |checkpoint| prepared.resume(checkpoint))?;
        Ok(prepared)
    }

    /// What is allowed, but can hardly be meant.
    pub fn warnings(&self) -> Vec<String> {
        let job = &self.stored.job;
        let is_too_large = |Group { needs: Needs { resources: asks, .. }, .. }: &Group| {
            let lacks = |has: Option<u64>, asked: u64| has.is_some_and(|has| has < asked);
            !job.nodes.is_empty()
                && job.kubernetes.is_none()
                && job
                    .nodes
                    .iter()
                    .all(|it| lacks(it.millicpus, asks.millicpus) || lacks(it.memory, asks.memory))
        };
        let too_large = job.all_groups().filter(is_too_large);
        let pending = too_large.map(|group| {
            format!("no node is large enough for `{}`, so it will stay pending", group.name)
        });
        let fragile = job.kubernetes.iter().filter(|it| it.volume.is_none()).map(|_| {
    "without `cluster.volume`, the job and its checkpoints are lost with the master's pod".into()
});
        pending.chain(fragile).collect()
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
        usage: Usage<'_>,
        resume: Option<&Checkpoint>,
    ) -> Result<(), Problems> {
        let (plugin, given, swapped) = self.choose(usage, resume)?;
        let (Usage { role, name, .. }, file) = (usage, &self.file);
        let loaded =
            sandbox.load_any(&plugin, &[role]).map_err(|why| usage.at(file, &["plugin"], why))?;
        let locate = |error: ConfigureError| match &error {
            ConfigureError::Fault(_) => usage.at(file, &["plugin"], &error),
            ConfigureError::Invalid { parameter, .. }
            | ConfigureError::Unknown { parameter, .. } => {
                usage.at(file, &["params", parameter], &error)
            }
        };
        let refusals =
            given.iter().filter_map(|(name, it)| loaded.signature().accept(name, it).err());
        let problems = Vec::from_iter(refusals.map(locate));
        if !problems.is_empty() {
            return Err(Problems(problems));
        }
        let params = loaded.signature().complete(&given).map_err(locate)?;
        let slots = loaded.check(&params).map_err(locate)?;
        if role == Role::Optimizer {
            self.slots.insert(name.to_owned(), slots);
        }
        let active =
            ActivePlugin { plugin: plugin.name().into(), digest: plugin.digest(), params, swapped };
        self.stored.plugins.set(role, name, active);
        self.plugins.push(plugin);
        Ok(())
    }

    /// The plugin, its values, and whether it came by a swap. While the job file says what it did
    /// when the checkpoint was saved, a swap since then stands.
    fn choose(
        &mut self,
        usage: Usage<'_>,
        resume: Option<&Checkpoint>,
    ) -> Result<(Plugin, Settings, bool), Problem> {
        let Usage { role, name, wanted } = usage;
        let found = Plugin::find(&wanted.plugin, &self.file.job.folder, &[role]);
        if let Some(checkpoint) = resume
            && let Some(held) = checkpoint.manifest().plugins.of(role).get(name)
            && (held.swapped || found.is_err())
        {
            if checkpoint.manifest().declared.get(&role.key(name)) == Some(wanted) {
                self.notes
                    .push(format!("{role} `{name}` goes on as the checkpoint has it: {held}"));
                let plugin =
                    Plugin::read_kept(&held.plugin, &checkpoint.plugin_file(held), &held.digest);
                let plugin = plugin.map_err(|why| usage.at(&self.file, &["plugin"], why))?;
                return Ok((plugin, held.params.clone(), held.swapped));
            }
            self.notes.push(format!(
                "{role} `{name}` has changed in the job file, and replaces the swapped {held}"
            ));
        }
        let plugin = found.map_err(|why| usage.at(&self.file, &["plugin"], why))?;
        if let Some(pinned) = wanted.digest.as_ref().filter(|&pinned| *pinned != plugin.digest()) {
            let (name, digest) = (plugin.name(), plugin.digest());
            let why = format!("plugin `{name}` has the digest {digest}, but is pinned to {pinned}");
            return Err(usage.at(&self.file, &["sha256"], why));
        }
        Ok((plugin, wanted.params.clone(), false))
    }

    /// What to tell a user who starts from nothing, where the job has saved before.
    pub fn earlier_checkpoint(&self) -> Option<String> {
        let checkpoint = Checkpoint::open(self.stored.job.checkpoints.dir.as_ref()?).ok()?;
        let path = checkpoint.path().display();
        Some(format!("starting from step 0; `--resume {path}` would go on from there"))
    }

    fn resume(&mut self, checkpoint: &Checkpoint) -> Result<(), Error> {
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
        let mut start = manifest.position();
        if job.mode == Mode::Sync || start.trainers.len() != job.trainers(|it| it.instances).count()
        {
            if start.trainers.iter().any(|&ended| ended > start.step) {
                notes.push("trainers that were ahead of that step repeat their later steps".into());
            }
            start.trainers.clear();
        }

        self.stored.resume = Some(path::absolute(checkpoint.path())?);
        (self.stored.shards, self.stored.start) = (shards, start);
        self.stored.start_updates = manifest.updates();
        self.notes.splice(..0, notes);
        Ok(())
    }
}

/// On all cores, since a resume waits for it.
fn verify(checkpoint: &Checkpoint) -> Result<(), Error> {
    let shares = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        let start = |nth| scope.spawn(move || checkpoint.verify_share(nth, shares));
        Vec::from_iter((0..shares).map(start)).into_iter().try_for_each(|share| {
            share
                .join()
                .unwrap_or_else(|panic| panic::resume_unwind(panic))
                .map_err(Error::bad_input)
        })
    })
}

/// One use of a plugin in the job file.
#[derive(Clone, Copy)]
struct Usage<'a> {
    role: Role,
    name: &'a str,
    wanted: &'a PluginUse,
}

impl Usage<'_> {
    /// A problem with one of its keys.
    fn at(self, file: &JobFile, key: &[&str], message: impl ToString) -> Problem {
        file.problem(&[&[&format!("{}s", self.role), self.name], key].concat(), message.to_string())
    }
}
