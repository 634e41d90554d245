//! A read-only model in this process, from a checkpoint or from a running job.

mod following;
mod opened;
mod shown;
mod snapshot;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sateen_model::{Dtype, ParameterId};
use sateen_serving::{Choice, Draft};

use crate::{Address, Error, Result};
use following::Following;
use opened::Opened;
use shown::Shown;
pub use snapshot::Snapshot;

/// How long a follower waits for an answer that a caller has asked for.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// How long it waits for trainers that have taken no step yet to open a parameter.
const OPENING_LIMIT: Duration = Duration::from_secs(60);
/// A follower that has shown nothing newer for this long says so.
const OVERDUE: Duration = Duration::from_secs(2);

/// Opens a checkpoint, or the newest in a folder, with all tables as they are stored.
///
/// ```no_run
/// # fn main() -> Result<(), sateen_client::Error> {
/// let model = sateen_client::open("checkpoints")?;
/// let snapshot = model.snapshot();
/// let (rows, bias) = (snapshot.pull("users", &[7, 42])?, snapshot.dense("bias")?);
/// # Ok(())
/// # }
/// ```
pub fn open(dir: impl AsRef<Path>) -> Result<Model> {
    ModelOptions::default().open(dir)
}

/// Follows the job of this name under `SATEEN_HOME`, with all tables as they are stored.
pub fn follow(job: &str) -> Result<Model> {
    ModelOptions::default().follow(&Address::Name(job.into()))
}

/// What a [`Model`] keeps.
#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    tables: Option<Vec<String>>,
    dtype: Option<Dtype>,
}

impl ModelOptions {
    /// Keeps only these tables, and all dense tensors.
    #[must_use]
    pub fn tables(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { tables: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Keeps all rows as this type.
    #[must_use]
    pub fn dtype(self, dtype: Dtype) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// As [`open`].
    pub fn open(&self, dir: impl AsRef<Path>) -> Result<Model> {
        let (shown, dir) = (Arc::<Shown>::default(), std::path::absolute(dir).map_err(Error::io)?);
        let mut opened = Opened::new(dir, self.draft());
        opened.refresh(&shown)?;
        self.checked(Model { shown, source: Source::Opened(opened.into()).into() })
    }

    /// As [`follow`]. It returns once it has a whole step, or the last checkpoint of a job that has ended.
    pub fn follow(&self, job: &Address) -> Result<Model> {
        let shown = Arc::<Shown>::default();
        let following = Following::start(job.fixed()?, self.draft(), shown.clone())?;
        shown.wait(Duration::MAX, |it| it.confirmed.is_some() || it.problem.is_some())?;
        if let Some(error) = shown.read(|it| it.problem.clone().filter(|_| it.confirmed.is_none()))
        {
            return Err(error);
        }
        self.checked(Model { shown, source: Source::Following(following).into() })
    }

    fn draft(&self) -> Draft {
        let tables =
            self.tables.as_ref().map(|all| all.iter().map(|it| ParameterId::of(it)).collect());
        Draft::new(Choice { tables, dtype: self.dtype })
    }

    fn checked(&self, model: Model) -> Result<Model> {
        for name in self.tables.iter().flatten() {
            model.snapshot_with(name)?.dim(name)?;
        }
        Ok(model)
    }
}

/// A model's weights in this process, from [`open`] or [`follow`]. Any thread can read it, and no
/// lookup waits for a disk or the network. A follower ends when its last clone is dropped.
#[derive(Clone)]
pub struct Model {
    shown: Arc<Shown>,
    source: Arc<Source>,
}

#[expect(clippy::large_enum_variant, reason = "a model has one, behind a pointer")]
enum Source {
    Opened(Mutex<Opened>),
    Following(Following),
}

impl Model {
    /// The latest state. Take one for each request, so that all its lookups see the same step.
    pub fn snapshot(&self) -> Snapshot {
        self.shown.read(|it| Snapshot(it.snapshot.clone()))
    }

    /// As [`Self::snapshot`]. If that lacks the parameter `name`, a follower first asks the job, and
    /// before the job's first step it waits up to a minute for the trainers to open it.
    pub fn snapshot_with(&self, name: &str) -> Result<Snapshot> {
        if !self.snapshot().0.knows(name) && matches!(*self.source, Source::Following(_)) {
            self.refresh()?;
            self.shown.wait(OPENING_LIMIT, |it| {
                it.snapshot.knows(name) || it.snapshot.revision().step > 0 || it.problem.is_some()
            })?;
        }
        Ok(self.snapshot())
    }

    /// The number of steps that the latest state has had.
    pub fn step(&self) -> u64 {
        self.snapshot().step()
    }

    /// For a follower, the time since its state was last known to be the job's latest. For a
    /// checkpoint, the time since it was saved.
    pub fn age(&self) -> Duration {
        self.shown.read(|it| it.confirmed.map_or(Duration::ZERO, |(at, age)| age + at.elapsed()))
    }

    /// Why a follower is not fresh, such as that the job has ended. `None` while it is.
    pub fn problem(&self) -> Option<String> {
        let is_overdue = matches!(*self.source, Source::Following(_)) && self.age() > OVERDUE;
        let problem = self.shown.read(|it| it.problem.as_ref().map(Error::to_string));
        problem
            .or_else(|| is_overdue.then(|| "the job's servers have not sent a newer step".into()))
    }

    /// The checkpoint that the latest state is from, unless it is from the job's servers.
    pub fn checkpoint(&self) -> Option<PathBuf> {
        self.shown.read(|it| it.checkpoint.as_ref().map(|(path, _)| path.clone()))
    }

    /// The trainers' notes in that checkpoint, by name.
    pub fn notes(&self) -> BTreeMap<String, String> {
        self.shown.read(|it| it.checkpoint.iter().flat_map(|(_, notes)| notes.clone()).collect())
    }

    /// Takes up the folder's newest checkpoint of the same job, and returns whether the state has
    /// changed. After an error it has not. Lookups go on meanwhile.
    ///
    /// A follower instead waits up to five seconds until it has all that the job had done before.
    pub fn refresh(&self) -> Result<bool> {
        let (before, now) = (self.shown.read(|it| Arc::downgrade(&it.snapshot)), Instant::now());
        match &*self.source {
            Source::Opened(opened) => opened.lock().refresh(&self.shown)?,
            Source::Following(following) => {
                following.hurry();
                let is_later =
                    |confirmed: Option<(Instant, _)>| confirmed.is_some_and(|it| it.0 >= now);
                self.shown
                    .wait(ANSWER_LIMIT, |it| is_later(it.confirmed) || it.problem.is_some())?;
            }
        }
        Ok(self.shown.read(|it| Arc::as_ptr(&it.snapshot) != before.as_ptr()))
    }

    /// Waits until a follower has had `step` steps, and returns its step. That is lower if `limit`
    /// has passed, or if this is no follower.
    pub fn wait_for_step(&self, step: u64, limit: Duration) -> Result<u64> {
        let limit =
            if matches!(*self.source, Source::Following(_)) { limit } else { Duration::ZERO };
        self.shown.wait(limit, |it| it.snapshot.revision().step >= step).map(|()| self.step())
    }
}
