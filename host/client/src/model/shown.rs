//! What a model shows, as its readers share it with whoever keeps it fresh.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use sateen_checkpoint::{Checkpoint, MANIFEST};
use sateen_serving::Snapshot;

use crate::waiting::within;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Shown {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) snapshot: Arc<Snapshot>,
    /// A time, and the age that the snapshot had then. `None` before the first one.
    pub(super) confirmed: Option<(Instant, Duration)>,
    pub(super) problem: Option<Error>,
    /// The checkpoint that the snapshot is from, with its notes.
    pub(super) checkpoint: Option<(PathBuf, BTreeMap<String, String>)>,
}

impl Shown {
    pub(super) fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.state.lock())
    }

    pub(super) fn wait(&self, limit: Duration, holds: impl Fn(&State) -> bool) -> Result<()> {
        let wait = |limit| {
            let mut state = self.state.lock();
            self.changed.wait_while_for(&mut state, |it| !holds(it), limit);
            holds(&state).then_some(())
        };
        within(limit, wait).map(drop)
    }

    fn replace(&self, state: State) {
        // The old snapshot may have much to free, which no reader should wait for.
        let _old = std::mem::replace(&mut *self.state.lock(), state);
        self.changed.notify_all();
    }

    /// Shows what the job had at the time `as_of`.
    pub(super) fn show_live(&self, snapshot: Arc<Snapshot>, as_of: Instant) {
        self.replace(State {
            snapshot,
            confirmed: Some((as_of, Duration::ZERO)),
            ..State::default()
        });
    }

    pub(super) fn show_saved(
        &self,
        snapshot: Arc<Snapshot>,
        from: &Checkpoint,
        problem: Option<Error>,
    ) {
        let saved = from.path().join(MANIFEST).metadata().and_then(|it| it.modified());
        let age = saved.ok().and_then(|at| at.elapsed().ok()).unwrap_or_default();
        let checkpoint = Some((from.path().into(), from.manifest().position.notes.clone()));
        self.replace(State {
            snapshot,
            confirmed: Some((Instant::now(), age)),
            problem,
            checkpoint,
        });
    }

    pub(super) fn set_problem(&self, problem: Error) {
        self.state.lock().problem = Some(problem);
        self.changed.notify_all();
    }
}
