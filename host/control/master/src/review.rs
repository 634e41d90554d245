//! Reports how a resumed job's trainers fit its checkpoint, and fails a silently wrong resume.

use std::time::Duration;

use sateen_model::{Refusal, Reply, Request, Review};
use sateen_planner::Input;
use sateen_status::Event;
use sateen_wire::Link;
use tokio::time::sleep;

use crate::core::Core;

/// The roster is polled, since a parameter can be opened at any step and nothing tells the master.
const REVIEW_EVERY: Duration = Duration::from_millis(250);

impl Core {
    pub(crate) async fn keep_reviewing(&self) {
        while self.stored.resume.is_some() && self.await_servers().await.is_ok() {
            // Servers that cannot answer are replaced, or end the job.
            let _ = self.review().await;
            sleep(REVIEW_EVERY).await;
        }
    }

    fn has_stepped(&self, review: &Review) -> bool {
        self.stored.start.is_before(review.step, &review.trainers)
    }

    pub(crate) async fn ask_for_review(&self) -> Result<Review, Refusal> {
        match self.on_roster(async |it| it.ask(&Request::Review).await).await? {
            Reply::Review(review) => Ok(*review),
            _ => Err(Refusal::Failed("the servers gave no review".into())),
        }
    }

    /// Asks the roster for its review, and acts on the findings.
    pub(crate) async fn review(&self) -> Result<Review, Refusal> {
        let review = self.ask_for_review().await?;
        match &review.refusal {
            Some(reason) => self.observe(Input::Fail(reason.clone())),
            // Until a step has counted, the trainers may still be opening their parameters.
            None if review.step > self.stored.start.step && self.has_stepped(&review) => {
                self.tell_of_parameters(&review);
            }
            None => {}
        }
        Ok(review)
    }

    fn tell_of_parameters(&self, Review { new, unused, .. }: &Review) {
        let now = [new.clone(), unused.clone()];
        let told = std::mem::replace(&mut self.state.borrow_mut().run.changed_parameters, now);
        let has_more =
            |now: &[String], told: &[String]| now.iter().any(|it| told.binary_search(it).is_err());
        if has_more(new, &told[0]) || has_more(unused, &told[1]) {
            self.record(Event::ParametersChanged { new: new.clone(), unused: unused.clone() });
        }
    }

    /// Whether a job whose groups have all completed counts as completed. If not, it fails.
    pub(crate) fn accepts_completion(&self, review: &Review) -> bool {
        if review.refusal.is_some() || self.stored.resume.is_none() {
            return review.refusal.is_none();
        }
        let Some(name) = &review.finished_pieces else {
            // Trainers that keep notes know for themselves which data is new.
            if !self.has_stepped(review) && self.stored.start.notes.is_empty() {
                self.record(Event::NothingTrained { step: review.step });
            }
            return true;
        };
        self.observe(Input::Fail(format!(
            "nothing was trained, because the checkpoint has finished the pieces `{name}`. For new data, \
             run the job with `--warm-start` in place of `--resume`; for the same data, raise `epochs`"
        )));
        false
    }
}
