//! Decides which of its files a group of trainers reads, from what it has read before.
//!
//! A round is some epochs over one list of files, split in one way. Every trainer decides for
//! itself whenever it starts, so deciding again must leave a round as it is.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;

use sateen_model::mix;
use serde::{Deserialize, Serialize};

use crate::paths;
use crate::schema::FileColumns;

/// The advice that ends every refusal to resume.
pub(crate) const WARM_START_ADVICE: &str = "or train all the given files from their start, finished ones too, with `sateen run --warm-start DIR`";
/// With more finished files than this, a warm start forgets them all, as a note's size is limited.
const MAX_REMEMBERED: usize = 100_000;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct History {
    /// The epochs that files have had, by the files' fingerprints.
    finished: BTreeMap<u64, u64>,
    pub(crate) round: Option<Round>,
    /// The columns of the last training file before this round, and of the last in this round.
    pub(crate) before: Option<Rc<FileColumns>>,
    pub(crate) last: Option<Rc<FileColumns>>,
    /// The column that each option has referred to, as in [`crate::schema::ModelColumns::meant`].
    pub(crate) meant: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Round {
    /// Rounds count from 1. Round 0 is the one that a model without a record was in.
    pub(crate) number: u64,
    first_step: u64,
    /// The id of the last run that had work left in this round.
    run: u64,
    /// A hash of all the files that were given, which may be more than `files`.
    given: u64,
    files: Vec<u64>,
    /// A short name for the files, for use in messages.
    name: String,
    /// The epochs that the files had before this round, and those that they have after it.
    pub(crate) done: u64,
    pub(crate) epochs: u64,
    pub(crate) split: Split,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Split {
    /// Pieces, whose position the job keeps. `finished` counts the epochs known to have ended.
    Pieces { size: u64, finished: u64 },
    /// Fixed shares. `steps` is the length of an epoch, known just before its last step is taken.
    Shares { batch_size: usize, steps: Option<u64>, readers: Vec<Option<Cursor>> },
}

/// A reader's position: at its own `step` it had taken `taken` steps, with a goal of `epochs`.
///
/// Each reader has its own, since outside sync mode they begin a round at different steps.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) step: u64,
    pub(crate) taken: u64,
    pub(crate) epochs: u64,
}

/// What a starting trainer is asked to do, and where the job stands.
pub(crate) struct Task<'a> {
    /// The given files, and their fingerprints.
    pub(crate) paths: &'a [PathBuf],
    pub(crate) files: &'a [u64],
    pub(crate) epochs: u64,
    pub(crate) split: Split,
    pub(crate) run: u64,
    pub(crate) first_step: u64,
    /// The steps that all trainers have ended.
    pub(crate) step: u64,
}

impl Task<'_> {
    fn places(&self, is_wanted: impl Fn(&u64) -> bool) -> Vec<usize> {
        (0..self.files.len()).filter(|&at| is_wanted(&self.files[at])).collect()
    }

    fn files_at(&self, places: &[usize]) -> Vec<u64> {
        places.iter().map(|&at| self.files[at]).collect()
    }

    fn name(&self, places: &[usize]) -> String {
        paths::name(&Vec::from_iter(places.iter().map(|&at| self.paths[at].clone())))
    }

    fn hash(&self) -> u64 {
        self.files.iter().fold(0, |hash, file| mix(hash ^ file))
    }

    fn round(&self, number: u64, places: &[usize], done: u64) -> Round {
        let (&Self { run, first_step, epochs, .. }, split) = (self, self.split.clone());
        let (files, name) = (self.files_at(places), self.name(places));
        Round { number, first_step, run, given: self.hash(), files, name, done, epochs, split }
    }
}

impl Split {
    /// The options that a saved position depends on, as text for messages and comparison.
    fn options(&self) -> String {
        match self {
            Self::Pieces { .. } => "--pieces".into(),
            Self::Shares { batch_size, readers, .. } => {
                format!("--batch-size {batch_size}, instances = {} and no --pieces", readers.len())
            }
        }
    }
}

impl Round {
    /// The steps of this round that a reader has taken at `step`. A job goes on stepping after a
    /// reader's last epoch if another group has more to do.
    pub(crate) fn taken(&self, cursor: Option<Cursor>, step: u64) -> u64 {
        let Some(Cursor { step: then, taken, epochs }) = cursor else { return 0 };
        (taken + step.saturating_sub(then)).min(self.steps_to(epochs)).max(taken)
    }

    fn steps_to(&self, epochs: u64) -> u64 {
        let Split::Shares { steps: Some(steps), .. } = self.split else { return u64::MAX };
        steps.saturating_mul(epochs.saturating_sub(self.done))
    }

    /// Whether files can be appended, which moves no position until a reader has seen the end.
    fn can_grow_to(&self, files: &[u64]) -> bool {
        let is_open = matches!(self.split, Split::Shares { steps: None, .. });
        is_open && self.done == 0 && files.starts_with(&self.files)
    }

    /// Whether no reader has anything left to do at `step`.
    pub(crate) fn is_through(&self, step: u64) -> bool {
        self.all_readers(step, |taken, goal| taken >= goal)
    }

    /// Whether every reader is exactly at the end. With `--epochs` lowered below its position, a
    /// round is through but not finished, so raising them again resumes at the right place.
    fn is_finished(&self, step: u64) -> bool {
        self.all_readers(step, |taken, goal| taken == goal)
    }

    fn all_readers(&self, step: u64, holds: fn(u64, u64) -> bool) -> bool {
        match &self.split {
            Split::Pieces { finished, .. } => *finished >= self.epochs,
            Split::Shares { readers, .. } => {
                readers.iter().all(|&it| holds(self.taken(it, step), self.steps_to(self.epochs)))
            }
        }
    }
}

impl History {
    pub(crate) fn has_finished(&self, file: u64) -> bool {
        self.finished.contains_key(&file)
    }

    pub(crate) fn has_begun(&self, files: &[u64]) -> bool {
        let begun = BTreeSet::from_iter(self.round.iter().flat_map(|round| &round.files));
        files.iter().any(|file| begun.contains(file) || self.finished.contains_key(file))
    }

    /// Makes round 0 for a model without a record. Such a model kept only a position, so the task's
    /// files are taken to be the ones that it was reading.
    pub(crate) fn adopt(&mut self, task: &Task<'_>) {
        let mut round = Round { run: 0, ..task.round(0, &task.places(|_| true), 0) };
        if let Split::Shares { readers, .. } = &mut round.split {
            readers.fill(Some(Cursor { step: 0, taken: 0, epochs: task.epochs }));
        }
        self.round = Some(round);
    }

    /// Returns the indices in the task of the round's files, after beginning a round if one is due.
    /// It returns none if all the files have had their epochs.
    pub(crate) fn plan(&mut self, task: &Task<'_>) -> Result<Vec<usize>, String> {
        let Some(round) = &mut self.round else { return self.begin(task) };
        let files = BTreeSet::from_iter(round.files.iter().copied());
        let own = task.places(|it| files.contains(it));
        let has_own = task.files_at(&own) == round.files;
        if round.run == task.run {
            // A pattern can match more by now than it did for the first trainer.
            let why = || format!("{} has changed while the job was running", round.name);
            return has_own.then_some(own).ok_or_else(why);
        }
        let due = task.places(|it| files.contains(it) || !self.finished.contains_key(it));
        let has_files = has_own && due == own;
        let has_split = round.split.options() == task.split.options();
        let is_warm = round.first_step != task.first_step;
        let is_finished = round.is_finished(task.step);
        let is_repeated = round.given == task.hash() && round.epochs == task.epochs;
        let is_extended = own.len() == task.files.len() && round.epochs < task.epochs;
        if !is_warm && has_files && has_split && (!is_finished || is_repeated || is_extended) {
            (round.given, round.epochs) = (task.hash(), task.epochs);
            if !round.is_through(task.step) {
                round.run = task.run;
            }
            return Ok(own);
        }
        if !is_warm && has_split && round.can_grow_to(&task.files_at(&due)) {
            *round = Round { split: round.split.clone(), ..task.round(round.number, &due, 0) };
            return Ok(due);
        }
        if is_finished {
            self.finished.extend(round.files.iter().map(|&file| (file, round.epochs)));
        } else if !is_warm && task.step > task.first_step {
            let (Round { name, epochs, .. }, options) = (&*round, round.split.options());
            let why = match has_files {
                true => format!("its position holds only with {options}; resume with those"),
                false if has_own => "more files are given now; finish it without them first".into(),
                false => "these files are others, or have changed; resume with the same, or from an earlier checkpoint".into(),
            };
            return Err(format!(
                "the model has not finished {name} with --epochs {epochs}, and {why}, {WARM_START_ADVICE}"
            ));
        }
        if is_warm {
            task.files.iter().for_each(|file| _ = self.finished.remove(file));
            if self.finished.len() > MAX_REMEMBERED {
                self.finished.clear();
            }
        } else if is_finished && is_repeated {
            return Ok(Vec::new());
        }
        self.begin(task)
    }

    /// Begins a round over the files that are new, or else over those that lack some epochs.
    fn begin(&mut self, task: &Task<'_>) -> Result<Vec<usize>, String> {
        let had = |file: &u64| self.finished.get(file).copied().unwrap_or(0);
        let done = task.files.iter().map(had).min().unwrap_or(0);
        let due = task.places(|it| had(it) == done && done < task.epochs);
        let ahead = task.places(|it| (done + 1..task.epochs).contains(&had(it)));
        if done > 0 && !ahead.is_empty() {
            let [due, ahead] = [due, ahead].map(|places| task.name(&places));
            return Err(format!(
                "the model has had fewer epochs of {due} than of {ahead}; give either alone, {WARM_START_ADVICE}"
            ));
        }
        if !due.is_empty() {
            let number = self.round.as_ref().map_or(1, |round| round.number + 1);
            (self.round, self.before) = (Some(task.round(number, &due, done)), self.last.clone());
        }
        Ok(due)
    }
}
