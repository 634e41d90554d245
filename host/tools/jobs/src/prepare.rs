//! Everything that can be checked before a job starts: its plugins and its checkpoint.

mod resuming;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use sateen_checkpoint::Checkpoint;
use sateen_job_file::JobFile;
use sateen_job_folder::Home;
use sateen_machine::{at_path, own_binary};
use sateen_model::{ActivePlugin, Error, Lineage, Plugins, Position, Role, Slot};
use sateen_sandbox::{ConfigureError, Plugin, Sandbox, Settings};
use sateen_spec::{Group, Needs, PluginUse, Servers, StoredJob};
use sateen_text::{Problem, Problems};

use crate::{Resume, staging};

/// A job that has passed its checks, and is ready to start.
pub struct Prepared {
    pub(crate) file: JobFile,
    pub(crate) stored: StoredJob,
    pub(crate) plugins: Vec<Plugin>,
    /// The slots of each optimizer, by the optimizer's name.
    pub(crate) slots: BTreeMap<String, Vec<Slot>>,
    /// A checkpoint that only the cluster has, so it is checked once the master's pod runs.
    pub(crate) distant_resume: Option<Resume>,
    /// What the user should know about a resume.
    pub notes: Vec<String>,
}

impl Prepared {
    /// Reads a job file, and compiles and configures its plugins, for a fresh start or a `resume`.
    pub fn check(
        path: &Path,
        overrides: &[String],
        resume: Option<&Resume>,
    ) -> Result<Self, Error> {
        Self::check_file(JobFile::load(path, overrides).map_err(Error::bad_input)?, resume)
    }

    pub fn check_file(file: JobFile, resume: Option<&Resume>) -> Result<Self, Error> {
        let Some(resume) = resume else { return Self::of(file, None) };
        if sateen_cluster::is_distant(&file.job, &resume.from) {
            return Ok(Self { distant_resume: Some(resume.clone()), ..Self::of(file, None)? });
        }
        let checkpoint =
            Checkpoint::open_for(&resume.from, &file.job.name).map_err(Error::bad_input)?;
        let prepared = Self::of(file, Some((&checkpoint, resume)))?;
        checkpoint.verify_on_all_cores().map_err(|damage| {
            Error::BadInput(format!("{damage}; to go on from an earlier checkpoint, name that one"))
        })?;
        Ok(prepared)
    }

    /// Prepares a loaded job file. Of a checkpoint, it reads only the manifest and the plugins.
    pub(crate) fn of(file: JobFile, resume: Option<(&Checkpoint, &Resume)>) -> Result<Self, Error> {
        let checkpoint = resume.map(|(checkpoint, _)| checkpoint);
        let job = file.job.clone();
        for tls in job.coordination.zookeeper.iter().flat_map(|it| &it.tls) {
            for path in tls.identity.iter().flatten().chain([&tls.authority]) {
                File::open(path).map_err(at_path(path)).map_err(|why| {
                    Error::bad_input(Problems::from(
                        file.problem(&["coordination", "tls"], why.to_string()),
                    ))
                })?;
            }
        }
        let shards = job.servers.as_ref().map_or(0, Servers::fresh_shards);
        let stored = StoredJob {
            job: job.clone(),
            shards,
            plugins: Plugins::default(),
            resume: None,
            start: Position::default(),
            start_updates: 0,
            renamed: BTreeMap::new(),
            lineage: Lineage::default().continued_by(fastrand::u64(..)),
        };
        let mut prepared = Self {
            file,
            stored,
            plugins: Default::default(),
            slots: Default::default(),
            distant_resume: Default::default(),
            notes: Default::default(),
        };

        let sandbox = Sandbox::new(own_binary()?)?;
        // A job that is refused must not be what creates the home.
        let sandbox = match Home::from_env() {
            Ok(home) if home.path().exists() => sandbox.with_cache(&home.cache()),
            _ => sandbox,
        };
        let checked = job.uses().map(|(role, name, wanted)| {
            prepared.add(&sandbox, PluginEntry { role, name, wanted }, checkpoint)
        });
        let problems = Vec::from_iter(checked.filter_map(Result::err).flat_map(|all| all.0));
        if !problems.is_empty() {
            return Err(Error::bad_input(Problems(problems)));
        }
        resume.map_or(Ok(()), |(checkpoint, how)| prepared.resume(checkpoint, how))?;
        Ok(prepared)
    }

    /// Warnings about settings that are allowed, but probably a mistake.
    pub fn warnings(&self) -> Vec<String> {
        let job = &self.stored.job;
        let is_too_large = |Group { needs: Needs { resources: asks, .. }, .. }: &Group| {
            let lacks = |has: Option<u64>, asked: u64| has.is_some_and(|has| has < asked);
            !job.nodes.is_empty()
                && job.is_local()
                && job
                    .nodes
                    .iter()
                    .all(|it| lacks(it.millicpus, asks.millicpus) || lacks(it.memory, asks.memory))
        };
        let too_large = job.all_groups().filter(is_too_large);
        let pending = too_large.map(|group| {
            format!("no node is large enough for `{}`, so it will stay pending", group.name)
        });
        pending.collect()
    }

    /// Stages the groups' files in a temporary folder, to find the errors that a start would.
    pub fn check_files(&self) -> Result<(), Error> {
        staging::gather_files(&self.file, tempfile::tempdir()?.path()).map_err(Error::bad_input)
    }

    pub fn stored(&self) -> &StoredJob {
        &self.stored
    }

    fn add(
        &mut self,
        sandbox: &Sandbox,
        entry: PluginEntry<'_>,
        resume: Option<&Checkpoint>,
    ) -> Result<(), Problems> {
        let (plugin, given, swapped) = self.choose(entry, resume)?;
        let (PluginEntry { role, name, .. }, file) = (entry, &self.file);
        let loaded =
            sandbox.load_any(&plugin, &[role]).map_err(|why| entry.at(file, &["plugin"], why))?;
        let locate = |error: ConfigureError| match &error {
            ConfigureError::Fault(_) => entry.at(file, &["plugin"], &error),
            ConfigureError::Invalid { parameter, .. }
            | ConfigureError::Unknown { parameter, .. } => {
                entry.at(file, &["params", parameter], &error)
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
        let active = ActivePlugin::new(plugin.name(), plugin.digest(), &given, params);
        self.stored.plugins.set(role, name, ActivePlugin { swapped, ..active });
        self.plugins.push(plugin);
        Ok(())
    }

    /// Returns the plugin, its given values, and whether it came by a swap. A resume keeps a swapped
    /// plugin, unless its entry in the job file has changed since the checkpoint was saved.
    fn choose(
        &mut self,
        entry: PluginEntry<'_>,
        resume: Option<&Checkpoint>,
    ) -> Result<(Plugin, Settings, bool), Problem> {
        let PluginEntry { role, name, wanted } = entry;
        let folder = &self.file.job.folder;
        let found = sateen_kit::find(&wanted.plugin, folder, &[role]);
        // A mistake in a source that is there must not pass for a file that has gone.
        let has_source =
            Plugin::python_file(&wanted.plugin).is_some_and(|it| folder.join(it.0).exists());
        if let Some(checkpoint) = resume
            && let Some(held) = checkpoint.manifest().plugins.of(role).get(name)
            && (held.swapped || (found.is_err() && !has_source))
        {
            if checkpoint.manifest().declared.get(&role.key(name)) == Some(wanted) {
                let is_edited = Path::new(&wanted.plugin).ends_with(&held.plugin)
                    && found.as_ref().is_ok_and(|it| it.digest() != held.digest);
                let edits = if is_edited {
                    "; its file has changed since, so swap that in to use it"
                } else {
                    ""
                };
                self.notes.push(format!(
                    "{role} `{name}` goes on as the checkpoint has it: {held}{edits}"
                ));
                let plugin =
                    Plugin::read_kept(&held.plugin, &checkpoint.plugin_file(held), &held.digest);
                let plugin = plugin.map_err(|why| entry.at(&self.file, &["plugin"], why))?;
                return Ok((plugin, held.given(), held.swapped));
            }
            self.notes.push(format!(
                "{role} `{name}` has changed in the job file, and replaces the swapped {held}"
            ));
        }
        let plugin = found.map_err(|why| entry.at(&self.file, &["plugin"], why))?;
        if let Some(pinned) = wanted.digest.as_ref().filter(|&pinned| *pinned != plugin.digest()) {
            let (name, digest) = (plugin.name(), plugin.digest());
            let why = format!("plugin `{name}` has the digest {digest}, but is pinned to {pinned}");
            return Err(entry.at(&self.file, &["sha256"], why));
        }
        Ok((plugin, wanted.params.clone(), false))
    }
}

/// One use of a plugin in the job file.
#[derive(Clone, Copy)]
struct PluginEntry<'a> {
    role: Role,
    name: &'a str,
    wanted: &'a PluginUse,
}

impl PluginEntry<'_> {
    /// A problem with one of this entry's keys.
    fn at(self, file: &JobFile, key: &[&str], message: impl ToString) -> Problem {
        file.problem(&[&[&format!("{}s", self.role), self.name], key].concat(), message.to_string())
    }
}
