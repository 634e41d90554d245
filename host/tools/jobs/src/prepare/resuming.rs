//! Fits a job to the checkpoint that it resumes from.

use std::collections::BTreeMap;
use std::path;

use sateen_checkpoint::{Checkpoint, Manifest};
use sateen_job_folder::Home;
use sateen_model::{Error, Mode, Position};
use sateen_text::Problems;

use super::Prepared;
use crate::Resume;

impl Prepared {
    /// A hint for a user who starts afresh, if the job has saved a checkpoint before.
    pub fn earlier_checkpoint(&self, home: &Home) -> Option<String> {
        let job = &self.stored.job;
        let folder = home.dir_for(&job.name).checkpoints_of(job);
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
        let mut notes = vec![format!("{verb} at step {} from {shown}", manifest.position.step)];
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
        let (job, mut start) = (&self.stored.job, manifest.position.clone());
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
