//! What a job goes on from: `--resume` and `--warm-start`, with `--rename` and `--drop`.

use std::collections::BTreeMap;
use std::path::{self, PathBuf};
use std::{panic, thread};

use sateen_model::{Mode, Position};
use sateen_params::checkpoint::{Checkpoint, CheckpointError, Manifest};
use sateen_spec::{Problems, choices};

use crate::{Error, Prepared};

#[derive(Clone, Debug)]
pub struct Resume {
    /// A checkpoint, or a folder of them.
    pub from: PathBuf,
    /// The data is new, so every position in it begins anew.
    pub is_warm_start: bool,
    /// Old and new names. In these and in `drops`, a closing `*` stands for the rest of a name.
    pub renames: Vec<(String, String)>,
    pub drops: Vec<String>,
}

/// What a closing `*` of `pattern` stands for in `name`, if that matches.
fn rest_of<'a>(name: &'a str, pattern: &str) -> Option<&'a str> {
    match pattern.strip_suffix('*') {
        Some(start) => name.strip_prefix(start),
        None => (name == pattern).then_some(""),
    }
}

impl Resume {
    /// The stored parameters that get another name, or with `None` are left out. Of several options
    /// that match a name, the one that spells out most of it decides.
    fn renamed(&self, manifest: &Manifest) -> Result<BTreeMap<String, Option<String>>, String> {
        let names = || manifest.model().map(|saved| saved.parameter.name());
        let renames = self.renames.iter().map(|(old, new)| (old.as_str(), Some(new.as_str())));
        let rules =
            Vec::from_iter(renames.chain(self.drops.iter().map(|old| (old.as_str(), None))));
        for (place, &(old, new)) in rules.iter().enumerate() {
            let option = new.map_or(format!("--drop {old}"), |new| format!("--rename {old}={new}"));
            if new.is_some_and(|new| new.ends_with('*') != old.ends_with('*')) {
                return Err(format!("`{option}` needs a closing * on both sides, or on neither"));
            }
            if rules[..place].iter().any(|earlier| earlier.0 == old && earlier.1 != new) {
                return Err(format!("`{option}` contradicts another option for `{old}`"));
            }
            if !names().any(|name| rest_of(name, old).is_some()) {
                return Err(format!("`{option}` matches no parameter; {}", choices(old, names())));
            }
        }
        let (mut renamed, mut taken) = (BTreeMap::new(), BTreeMap::new());
        for parameter in manifest.model().map(|saved| &saved.parameter) {
            let name = parameter.name();
            let matching =
                rules.iter().filter_map(|&(old, new)| Some((rest_of(name, old)?, old, new)));
            let new = match matching.min_by_key(|(rest, old, _)| (rest.len(), old.ends_with('*'))) {
                Some((rest, _, new)) => {
                    new.map(|it| format!("{}{rest}", it.strip_suffix('*').unwrap_or(it)))
                }
                None => Some(name.to_owned()),
            };
            if let Some(new) = &new {
                parameter
                    .renamed(new)
                    .map_err(|why| format!("`{name}` cannot be renamed: {why}"))?;
                if let Some(other) = taken.insert(new.clone(), name) {
                    return Err(format!(
                        "`{other}` and `{name}` would both be called `{new}`; `--drop` leaves one out"
                    ));
                }
            }
            if new.as_deref() != Some(name) {
                renamed.insert(name.to_owned(), new);
            }
        }
        Ok(renamed)
    }
}

impl Prepared {
    /// What to tell a user who starts from nothing, where the job has saved before.
    pub fn earlier_checkpoint(&self, default_folder: PathBuf) -> Option<String> {
        let job = &self.stored.job;
        let folder = job.checkpoints.dir.clone().unwrap_or(default_folder);
        let own = Checkpoint::open_for(&folder, &job.name).ok();
        let own = own.filter(|it| it.manifest().job == job.name)?;
        let path = own.path().display();
        Some(format!(
            "starting from step 0; `--resume {path}` would go on from there, as would `--warm-start` for new data"
        ))
    }

    pub(crate) fn resume(&mut self, checkpoint: &Checkpoint, how: &Resume) -> Result<(), Error> {
        let (manifest, shown) = (checkpoint.manifest(), checkpoint.path().display());
        self.check_shards(checkpoint)?;
        let renamed =
            how.renamed(manifest).map_err(|why| Error::BadInput(format!("{shown}: {why}")))?;

        let verb = if how.is_warm_start { "starting on new data" } else { "resuming" };
        let mut notes = vec![format!("{verb} at step {} from {shown}", manifest.step)];
        if manifest.job != self.stored.job.name {
            notes.push(format!("that is a checkpoint of the job `{}`", manifest.job));
        }
        for saved in manifest.parameters() {
            let (parameter, optimizer) = (&saved.parameter, saved.parameter.optimizer());
            match renamed.get(parameter.name()) {
                Some(Some(new)) => notes.push(format!("{parameter} is renamed to `{new}`")),
                Some(None) => {
                    notes.push(format!("{parameter} is left out"));
                    continue;
                }
                None => {}
            }
            if !parameter.is_trained() {
                continue;
            }
            let Some(slots) = self.slots.get(optimizer) else {
                let message =
                    format!("{parameter} in {shown} needs an optimizer named `{optimizer}`");
                return Err(self.refuse(&["optimizers"], message));
            };
            let fresh = Vec::from_iter(saved.fresh(slots));
            notes.extend(
                fresh.iter().map(|it| format!("slot `{}` of {parameter} starts fresh", it.name)),
            );
            if fresh.is_empty() {
                self.stored.start_updates = self.stored.start_updates.saturating_add(saved.updates);
            }
        }
        if manifest.seed != self.stored.job.seed {
            notes.push(format!(
                "the seed was {}, so rows that were never pushed to change their values",
                manifest.seed
            ));
        }

        self.stored.start = self.start(manifest, how, &mut notes);
        self.stored.resume = Some(path::absolute(checkpoint.path())?);
        self.stored.lineage = manifest.lineage.continued_by(fastrand::u64(..));
        (self.stored.shards, self.stored.renamed) = (manifest.shards(), renamed);
        self.notes.splice(..0, notes);
        Ok(())
    }

    fn refuse(&self, key: &[&str], message: String) -> Error {
        Error::bad_input(Problems::from(self.file.problem(key, message)))
    }

    fn check_shards(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        let (shards, shown) = (checkpoint.manifest().shards(), checkpoint.path().display());
        match &self.stored.job.servers {
            None => Err(self.refuse(&[], "a job without servers has nothing to resume".into())),
            Some(servers) if servers.shards.is_some_and(|wanted| wanted != shards) => Err(self
                .refuse(
                    &["servers", "shards"],
                    format!("{shown} has {shards} shards, and a job keeps its number"),
                )),
            Some(servers) if servers.instances > shards => Err(self.refuse(
                &["servers", "instances"],
                format!("{shown} has only {shards} shards to give to servers"),
            )),
            Some(_) => Ok(()),
        }
    }

    fn start(&self, manifest: &Manifest, how: &Resume, notes: &mut Vec<String>) -> Position {
        let (job, mut start) = (&self.stored.job, manifest.position());
        if how.is_warm_start {
            (start.first_step, start.trainers, start.pieces) =
                (start.step, Vec::new(), BTreeMap::new());
        }
        if job.mode == Mode::Sync || start.trainers.len() != job.trainers(|it| it.instances).count()
        {
            if start.trainers.iter().any(|&ended| ended > start.step) {
                notes.push("trainers that were ahead of that step repeat their later steps".into());
            }
            start.trainers.clear();
        }
        start
    }
}

/// Reads every file on all cores, for when nothing trains and something waits for the answer.
pub(crate) fn verify_quickly(checkpoint: &Checkpoint) -> Result<(), CheckpointError> {
    let shares = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        let start = |nth| scope.spawn(move || checkpoint.verify_share(nth, shares));
        let mut started = Vec::from_iter((0..shares).map(start)).into_iter();
        started.try_for_each(|it| it.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
}
