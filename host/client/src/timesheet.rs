//! Measures the time that a trainer spends in its calls to the servers, for `sateen status`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sateen_model::{READ_EVERY, Reading};
use sateen_protocol::Pushes;
use tokio::time::sleep;

use crate::session::Session;

/// Waits that overlap are told twice, and must not pile up.
const MOST_UNTOLD: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(crate) enum Task {
    Pull,
    /// It includes the end of a step, and the wait for a piece.
    Push,
}

/// Calls that nest or overlap count once, as the task of the first.
#[derive(Default)]
pub(crate) struct Timesheet(Mutex<State>);

#[derive(Default)]
struct State {
    calls: usize,
    current: Option<(Task, Instant)>,
    /// By task, since the last reading.
    spent: [Duration; 2],
    /// Waits for other trainers are told once they are over, so a long one fills several readings.
    untold_waits: Duration,
    has_finished: bool,
}

pub(crate) struct Timed<'a>(&'a Timesheet);

impl State {
    fn book(&mut self) {
        if let Some((task, since)) = &mut self.current {
            let now = Instant::now();
            self.spent[*task as usize] += now - std::mem::replace(since, now);
        }
    }
}

impl Timesheet {
    /// The time until the returned value is dropped counts as `task`.
    #[must_use]
    pub(crate) fn time(&self, task: Task) -> Timed<'_> {
        let state = &mut *self.0.lock();
        state.calls += 1;
        state.current.get_or_insert_with(|| (task, Instant::now()));
        Timed(self)
    }

    pub(crate) fn note_wait(&self, wait: Duration) {
        let state = &mut *self.0.lock();
        state.untold_waits = state.untold_waits.saturating_add(wait).min(MOST_UNTOLD);
    }

    pub(crate) fn finish(&self) {
        self.0.lock().has_finished = true;
    }

    pub(crate) async fn keep_telling(&self, session: &Session, trainer: Arc<Pushes>) {
        let (mut last, mut has_finished) = ((Instant::now(), trainer.step()), false);
        while !has_finished {
            sleep(READ_EVERY).await;
            let (since, step) = std::mem::replace(&mut last, (Instant::now(), trainer.step()));
            let (elapsed, steps) = (last.0 - since, last.1.saturating_sub(step));
            let reading = {
                let state = &mut *self.0.lock();
                state.book();
                has_finished = state.has_finished;
                let [pulls, pushes] = std::mem::take(&mut state.spent);
                let others = state.untold_waits.min(elapsed.saturating_sub(pulls + pushes));
                state.untold_waits -= others;
                Reading::Trainer { elapsed, pulls, pushes, others, steps }
            };
            session.tell_reading(if has_finished { Reading::Finished } else { reading }).await;
        }
    }
}

impl Drop for Timed<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.0.lock();
        state.calls -= 1;
        if state.calls == 0 {
            state.book();
            state.current = None;
        }
    }
}
