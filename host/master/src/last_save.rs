//! The save with which a job ends. While it fails, the servers stay, since they alone have the model.

use std::time::Duration;

use sateen_model::{Mode, Refusal};
use tokio::time::{Instant, timeout_at};

use crate::Event;
use crate::master::Master;
use crate::save::Occasion;

/// Between two attempts, in case someone makes room and says nothing.
const RETRY: Duration = Duration::from_secs(10);
/// The pause is at least this many times as long as the attempt, which fills the disk each time.
const RETRY_FACTOR: u32 = 10;

/// A new master forgets this, and tries anew.
#[derive(Default)]
pub(crate) struct LastSave {
    /// Why the last attempt has failed, and what to do about it.
    trouble: Option<String>,
    stop: Stop,
    is_saved_on_request: bool,
}

/// `sateen stop` repeats its command until the job has ended, and so can be told of a failure.
#[derive(Default, PartialEq)]
enum Stop {
    #[default]
    Unasked,
    AwaitsAttempt,
    HasFailed,
}

impl LastSave {
    pub(crate) fn trouble(&self) -> Option<String> {
        self.trouble.clone()
    }

    /// Fails once for each attempt that has failed since it was last called, and else asks for one.
    pub(crate) fn hear_stop(&mut self) -> Result<(), Refusal> {
        let has_failed = self.stop == Stop::HasFailed;
        self.stop = if has_failed { Stop::Unasked } else { Stop::AwaitsAttempt };
        self.trouble().filter(|_| has_failed).map_or(Ok(()), |it| Err(Refusal::Failed(it)))
    }

    pub(crate) fn hear_saved(&mut self) {
        self.is_saved_on_request = self.trouble.is_some();
    }

    /// Returns whether this was the first failure.
    fn fail(&mut self, trouble: String) -> bool {
        if self.stop == Stop::AwaitsAttempt {
            self.stop = Stop::HasFailed;
        }
        self.trouble.replace(trouble).is_none()
    }
}

impl Master {
    pub(crate) async fn save_last(&self, has_completed: bool) -> Result<(), String> {
        let is_called_off = self.until(|planner| Ok((!planner.is_saving_last()).then_some(())));
        let saved = tokio::select! {
            saved = self.save_if_worthwhile(has_completed) => saved,
            _ = is_called_off => Err("the last checkpoint was not saved".into()),
        };
        self.last_save.take();
        saved
    }

    async fn save_if_worthwhile(&self, mut has_completed: bool) -> Result<(), String> {
        let _after_periodic = self.saving_periodically.lock().await;
        // Servers that give no review cannot save either, and that is waited out below.
        if let Ok(review) = self.review().await {
            has_completed = has_completed && self.accepts_completion(&review);
            let start = &self.stored.start;
            let is_unchanged = match self.stored.job.mode {
                Mode::Sync => (review.step, review.amendments) == (start.step, start.amendments),
                // Pushes are applied before their step ends, but not worth keeping if it was refused.
                _ => review.refusal.is_some() && !self.has_stepped(&review),
            };
            if !has_completed && is_unchanged && self.is_start_readable().await {
                return Ok(());
            }
        }
        self.save_patiently(if has_completed { Occasion::Completion } else { Occasion::BreakOff })
            .await
    }

    /// Saves to the job's folder of checkpoints, or else to its state folder, or waits for room.
    pub(crate) async fn save_patiently(&self, occasion: Occasion) -> Result<(), String> {
        let (name, patience) = (&self.stored.job.name, self.stored.job.timeout);
        let (folder, fallback, mut deadline) =
            (self.own_checkpoints(), self.dir.checkpoints(), None);
        loop {
            let began = Instant::now();
            let Err(error) = self.save(&folder, occasion, None).await else { return Ok(()) };
            let reason = format!("the last checkpoint could not be saved: {error}");
            if folder != fallback
                && let Ok(saved) = self.save(&fallback, occasion, None).await
            {
                return saved.map_or(Ok(()), |it| {
                    Err(format!("{reason}; it is in {} instead", it.display()))
                });
            }
            let deadline = *deadline.get_or_insert(Instant::now() + patience);
            let left = Duration::from_secs(
                deadline.duration_since(Instant::now()).as_secs_f64().round() as u64,
            );
            if Instant::now() < deadline {
                let advice = format!(
                    "The servers keep the model for another {} (`training.timeout`). Make room, or save it \
                     elsewhere with `sateen checkpoint save {name} DIR`",
                    humantime::format_duration(left)
                );
                if self.last_save.borrow_mut().fail(format!("{reason}. {advice}")) {
                    self.record(Event::CheckpointFailed { reason: format!("{error}. {advice}") });
                }
                self.await_next_attempt(
                    deadline.min(Instant::now() + RETRY.max(began.elapsed() * RETRY_FACTOR)),
                )
                .await;
            } else if !self.last_save.borrow().is_saved_on_request {
                return Err(reason);
            }
            if self.last_save.borrow().is_saved_on_request {
                return Ok(());
            }
        }
    }

    async fn await_next_attempt(&self, due: Instant) {
        let has_news = self.until(|_| {
            let LastSave { stop, is_saved_on_request, .. } = &*self.last_save.borrow();
            Ok((*is_saved_on_request || *stop == Stop::AwaitsAttempt).then_some(()))
        });
        let _ = timeout_at(due, has_news).await;
    }
}
