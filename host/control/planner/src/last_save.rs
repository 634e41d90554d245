//! Decides when a job's failed last save is retried, and what a user who stops the job is told.

use sateen_model::Refusal;

/// The retry state of the last save. It is not stored, so a new master starts afresh.
#[derive(Default)]
pub struct LastSave {
    /// Why the last attempt has failed, and what to do about it.
    trouble: Option<String>,
    stop: Stop,
    /// The user has saved the model elsewhere meanwhile.
    pub is_saved_on_request: bool,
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
    pub fn trouble(&self) -> Option<String> {
        self.trouble.clone()
    }

    /// Handles a stop: reports a failed attempt that a stop awaited, once, or else asks for one.
    pub fn hear_stop(&mut self) -> Result<(), Refusal> {
        let has_failed = self.stop == Stop::HasFailed;
        self.stop = if has_failed { Stop::Unasked } else { Stop::AwaitsAttempt };
        self.trouble().filter(|_| has_failed).map_or(Ok(()), |it| Err(Refusal::Failed(it)))
    }

    pub fn hear_saved(&mut self) {
        self.is_saved_on_request = self.trouble.is_some();
    }

    /// Whether to try again before the pause is over.
    pub fn has_news(&self) -> bool {
        self.is_saved_on_request || self.stop == Stop::AwaitsAttempt
    }

    /// Records a failed attempt. Returns whether it was the first failure.
    pub fn fail(&mut self, trouble: String) -> bool {
        if self.stop == Stop::AwaitsAttempt {
            self.stop = Stop::HasFailed;
        }
        self.trouble.replace(trouble).is_none()
    }
}
