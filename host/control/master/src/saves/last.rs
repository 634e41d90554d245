//! A job's final save. While it fails, the servers stay up, since they alone have the model.

use std::time::Duration;

use sateen_planner::saves::{Occasion, is_unchanged};
use sateen_status::Event;
use tokio::time::{Instant, timeout_at};

use super::Saves;

/// The pause between two attempts, in case someone frees disk space without telling the master.
const RETRY: Duration = Duration::from_secs(10);
/// The pause is at least this many times as long as the attempt, which fills the disk each time.
const RETRY_FACTOR: u32 = 10;

impl Saves {
    pub(crate) async fn save_last(&self, has_completed: bool) -> Result<(), String> {
        let is_called_off =
            self.core.until(|planner| Ok((!planner.is_saving_last()).then_some(())));
        let saved = tokio::select! {
            saved = self.save_if_worthwhile(has_completed) => saved,
            _ = is_called_off => Err("the last checkpoint was not saved".into()),
        };
        self.last.take();
        saved
    }

    async fn save_if_worthwhile(&self, mut has_completed: bool) -> Result<(), String> {
        let _after_periodic = self.periodic.lock().await;
        // Servers that give no review cannot save either, and that is waited out below.
        if let Ok(review) = self.core.review().await {
            has_completed = has_completed && self.core.accepts_completion(&review);
            if !has_completed
                && is_unchanged(&self.core.stored, &review)
                && self.is_start_readable().await
            {
                return Ok(());
            }
        }
        self.save_patiently(if has_completed { Occasion::Completion } else { Occasion::BreakOff })
            .await
    }

    /// Saves to the job's folder of checkpoints, or else to its state folder, or waits for room.
    pub(crate) async fn save_patiently(&self, occasion: Occasion) -> Result<(), String> {
        let (name, patience) = (&self.core.stored.job.name, self.core.stored.job.timeout);
        let (folder, fallback, mut deadline) =
            (self.core.own_checkpoints(), self.core.dir.checkpoints(), None);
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
                if self.last.borrow_mut().fail(format!("{reason}. {advice}")) {
                    self.core
                        .record(Event::CheckpointFailed { reason: format!("{error}. {advice}") });
                }
                self.await_next_attempt(
                    deadline.min(Instant::now() + RETRY.max(began.elapsed() * RETRY_FACTOR)),
                )
                .await;
            } else if !self.last.borrow().is_saved_on_request {
                return Err(reason);
            }
            if self.last.borrow().is_saved_on_request {
                return Ok(());
            }
        }
    }

    async fn await_next_attempt(&self, due: Instant) {
        let has_news = self.core.until(|_| Ok(self.last.borrow().has_news().then_some(())));
        let _ = timeout_at(due, has_news).await;
    }
}
